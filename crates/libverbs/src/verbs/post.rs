//! Posting lists of work requests.

use std::ffi::c_int;

use softib_abi::*;
use softib_adapter::fabric::Request;
use softib_adapter::member::ReceivePosting;
use softib_transport::{Access, Binding, Opcode, PostError, QpType, SendFlags, Sge};

use super::address::Ah;
use super::memory::Mw;
use super::object::Object;
use super::qp::Qp;
use super::srq::Srq;

const _: () = assert!(
    size_of::<Sge>() == size_of::<ibv_sge>()
        && std::mem::offset_of!(Sge, key) == std::mem::offset_of!(ibv_sge, lkey)
);

#[cold]
pub fn post_errno(error: PostError) -> c_int {
    match error {
        PostError::Full => libc::ENOMEM,
        PostError::Unsupported => libc::EOPNOTSUPP,
        _ => libc::EINVAL,
    }
}

/// # Safety
/// `list` has `count` entries, if that is positive.
#[inline]
pub unsafe fn sges<'a>(list: *const ibv_sge, count: isize) -> Result<&'a [Sge], PostError> {
    match count {
        0 => Ok(&[]),
        // SAFETY: the caller's promise; both structs have the same layout.
        1.. if !list.is_null() => {
            Ok(unsafe { std::slice::from_raw_parts(list.cast(), count as usize) })
        }
        _ => Err(PostError::Invalid),
    }
}

/// Inline means nothing for a request that sends no bytes.
#[inline]
pub fn send_flags(qp: &Qp, opcode: Opcode, flags: u32) -> SendFlags {
    let mut flags = SendFlags::from_bits_truncate(flags as u8) | qp.implied;
    if opcode.fetches() || opcode.is_local() {
        flags.remove(SendFlags::INLINE);
    }
    flags
}

/// # Safety
/// `ah` is null or an address handle.
#[inline]
pub unsafe fn datagram_operands(
    ah: *mut ibv_ah,
    qpn: u32,
    qkey: u32,
) -> Result<[u64; 4], PostError> {
    if ah.is_null() {
        return Err(PostError::Invalid);
    }
    // SAFETY: the caller's promise.
    Ok(Request::datagram_operands(&unsafe { Object::<Ah>::trusted(ah) }.address, qpn, qkey))
}

/// Fills in a request that binds a window of the given type.
///
/// # Safety
/// `mw` is null or a window; so is the region in `info`.
pub unsafe fn set_binding(
    request: &mut Request,
    mw: *mut ibv_mw,
    type_: u32,
    new_key: u32,
    info: &ibv_mw_bind_info,
) -> Result<(), PostError> {
    // SAFETY: the caller's promise.
    let (window, region) = unsafe { (mw.as_ref(), info.mr.as_ref()) };
    window.filter(|window| window.type_ == type_).ok_or(PostError::Invalid)?;
    let access = u8::try_from(info.mw_access_flags)
        .ok()
        .and_then(Access::from_bits)
        .ok_or(PostError::Invalid)?;
    let region_key = region.map_or(0, |region| region.lkey);
    // SAFETY: it is a window.
    request.immediate = unsafe { Object::<Mw>::trusted(mw) }.handle;
    request.operands = Request::bind_operands(&Binding {
        new_key,
        region_key,
        iova: info.addr,
        length: info.length,
        access,
    });
    Ok(())
}

/// # Safety
/// `wr` is valid for its opcode. Older headers end the struct before `bind_mw`.
#[inline]
unsafe fn request_from_c<'a>(
    qp: &Qp,
    wr: *const ibv_send_wr,
) -> Result<(Request, &'a [Sge]), PostError> {
    // SAFETY: the caller's promise; the opcode and the QP's type select each union's member.
    unsafe {
        let opcode = Opcode::from_code((*wr).opcode).ok_or(match (*wr).opcode {
            IBV_WR_TSO if qp.queues.qp_type == QpType::Ud => PostError::Unsupported,
            IBV_WR_ATOMIC_WRITE if qp.queues.qp_type == QpType::Rc => PostError::Unsupported,
            _ => PostError::Opcode,
        })?;
        let (flags, target) = (send_flags(qp, opcode, (*wr).send_flags), &(*wr).wr);
        let mut request = Request {
            wr_id: (*wr).wr_id,
            opcode,
            flags,
            immediate: (*wr).imm_data,
            operands: [0; 4],
        };
        match opcode {
            _ if opcode.is_send() && qp.queues.qp_type == QpType::Ud => {
                request.operands =
                    datagram_operands(target.ud.ah, target.ud.remote_qpn, target.ud.remote_qkey)?;
            }
            Opcode::Send | Opcode::SendWithImmediate | Opcode::SendWithInvalidate => {}
            Opcode::Write | Opcode::WriteWithImmediate | Opcode::Read => {
                request.operands =
                    Request::memory_operands(target.rdma.remote_addr, target.rdma.rkey);
            }
            Opcode::CompareSwap | Opcode::FetchAdd => {
                let ibv_send_wr_atomic { remote_addr, compare_add, swap, rkey } = target.atomic;
                request.operands = Request::atomic_operands(remote_addr, rkey, compare_add, swap);
            }
            Opcode::LocalInvalidate => return Ok((request, &[])),
            Opcode::BindWindow => {
                let bind = &(*wr).bind_mw;
                return set_binding(
                    &mut request,
                    bind.mw,
                    IBV_MW_TYPE_2,
                    bind.rkey,
                    &bind.bind_info,
                )
                .map(|()| (request, &[][..]));
            }
        }
        Ok((request, sges((*wr).sg_list, (*wr).num_sge as isize)?))
    }
}

/// Reports the request at which a list failed.
///
/// # Safety
/// `bad` is null or valid.
#[cold]
unsafe fn refuse<T>(error: PostError, wr: *mut T, bad: *mut *mut T) -> c_int {
    // SAFETY: the caller's promise.
    if let Some(bad) = unsafe { bad.as_mut() } {
        *bad = wr;
    }
    post_errno(error)
}

pub unsafe extern "C" fn post_send(
    qp: *mut ibv_qp,
    mut wr: *mut ibv_send_wr,
    bad: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: the caller passes a QP and a valid list, whose buffers are ours until they complete.
    unsafe {
        let qp = Object::<Qp>::trusted(qp);
        let outcome = qp.queues.begin_sends().and_then(|mut posting| {
            while !wr.is_null() {
                let (request, list) = request_from_c(qp, wr)?;
                posting.post(&request, list)?;
                wr = (*wr).next;
            }
            Ok(())
        });
        outcome.map_or_else(|error| refuse(error, wr, bad), |()| 0)
    }
}

pub unsafe extern "C" fn bind_mw(
    qp: *mut ibv_qp,
    mw: *mut ibv_mw,
    bind: *mut ibv_mw_bind,
) -> c_int {
    // SAFETY: the header's inline function has used all three pointers already.
    unsafe {
        let (qp, opcode) = (Object::<Qp>::trusted(qp), Opcode::BindWindow);
        let new_key = (*mw).rkey & !0xff | (*mw).rkey.wrapping_add(1) & 0xff;
        let mut request = Request {
            wr_id: (*bind).wr_id,
            opcode,
            flags: send_flags(qp, opcode, (*bind).send_flags),
            ..Request::default()
        };
        set_binding(&mut request, mw, IBV_MW_TYPE_1, new_key, &(*bind).bind_info)
            .and_then(|()| qp.queues.begin_sends()?.post(&request, &[]))
            .map(|()| (*mw).rkey = new_key)
            .map_or_else(post_errno, |()| 0)
    }
}

/// # Safety
/// `wr` is a valid list, whose buffers are ours until they complete.
#[inline]
unsafe fn post_receives(
    posting: Result<ReceivePosting<'_>, PostError>,
    mut wr: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe {
        let outcome = posting.and_then(|mut posting| {
            while let Some(receive) = wr.as_ref() {
                posting.post(receive.wr_id, sges(receive.sg_list, receive.num_sge as isize)?)?;
                wr = receive.next;
            }
            Ok(())
        });
        outcome.map_or_else(|error| refuse(error, wr, bad), |()| 0)
    }
}

pub unsafe extern "C" fn post_recv(
    qp: *mut ibv_qp,
    wr: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the caller passes a QP and a valid list.
    unsafe { post_receives(Object::<Qp>::trusted(qp).queues.begin_receives(), wr, bad) }
}

pub unsafe extern "C" fn post_srq_recv(
    srq: *mut ibv_srq,
    wr: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the caller passes an SRQ and a valid list.
    unsafe { post_receives(Object::<Srq>::trusted(srq).queue.begin_posting(), wr, bad) }
}
