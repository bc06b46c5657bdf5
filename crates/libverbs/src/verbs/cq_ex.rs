//! The extended CQ, whose completions are read one field at a time.

use std::ffi::c_int;
use std::time::SystemTime;

use softib_abi::*;
use softib_adapter::fabric::{Note, timestamp};
use softib_adapter::member::{Completion, PollError};

use super::cq::{self, Cq, completion_to_c};
use super::domains::Pd;
use super::object::Object;
use super::{argument, null_on_failure, require, unsupported};
use crate::instrumentation;

const TIMESTAMPS: u64 =
    IBV_WC_EX_WITH_COMPLETION_TIMESTAMP | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK;

/// The completion between `start_poll` or `next_poll` and the following call.
#[derive(Default)]
pub struct Current {
    wc: ibv_wc,
    timestamp: u64,
}

/// The reader of one field.
macro_rules! reader {
    ($type:ty, |$current:ident| $value:expr) => {{
        unsafe extern "C" fn read(cq: *mut ibv_cq_ex) -> $type {
            // SAFETY: the caller is between `start_poll` and `end_poll` of this CQ.
            unsafe { Object::<Cq>::trusted(cq).current.with(|$current| $value) }.unwrap_or_default()
        }
        Some(read)
    }};
}

/// `ibv_create_cq_ex`.
pub unsafe extern "C" fn create_cq_ex(
    context: *mut ibv_context,
    attributes: *mut ibv_cq_init_attr_ex,
) -> *mut ibv_cq_ex {
    null_on_failure(verb!(ibv_create_cq_ex), || {
        // SAFETY: the caller passes valid attributes.
        let attributes = unsafe { argument(attributes) }?;
        require(
            attributes.comp_mask & !(IBV_CQ_INIT_ATTR_MASK_FLAGS | IBV_CQ_INIT_ATTR_MASK_PD) == 0,
            "unknown comp_mask",
        )?;
        let flags = if attributes.comp_mask & IBV_CQ_INIT_ATTR_MASK_FLAGS != 0 {
            attributes.flags
        } else {
            0
        };
        for (name, surplus) in [
            ("wc_flags", attributes.wc_flags & !(IBV_WC_STANDARD_FLAGS | TIMESTAMPS)),
            ("flags", (flags & !IBV_CREATE_CQ_ATTR_SINGLE_THREADED).into()),
        ] {
            if surplus != 0 {
                return Err(unsupported(&format!("{name} {surplus:#x}")));
            }
        }
        if attributes.comp_mask & IBV_CQ_INIT_ATTR_MASK_PD != 0 {
            require(
                Object::<Pd>::live(attributes.parent_domain)?.is_parent_domain(),
                "parent_domain is a plain PD",
            )?;
        }
        let public = ibv_cq_ex {
            context,
            channel: attributes.channel,
            cq_context: attributes.cq_context,
            cqe: attributes.cqe as c_int,
            start_poll: Some(start_poll),
            next_poll: Some(next_poll),
            end_poll: Some(end_poll),
            read_opcode: reader!(u32, |current| current.wc.opcode),
            read_vendor_err: reader!(u32, |current| current.wc.vendor_err),
            read_byte_len: reader!(u32, |current| current.wc.byte_len),
            read_imm_data: reader!(u32, |current| current.wc.imm_data),
            read_qp_num: reader!(u32, |current| current.wc.qp_num),
            read_src_qp: reader!(u32, |current| current.wc.src_qp),
            read_wc_flags: reader!(u32, |current| current.wc.wc_flags),
            read_slid: reader!(u32, |current| current.wc.slid.into()),
            read_sl: reader!(u8, |current| current.wc.sl),
            read_dlid_path_bits: reader!(u8, |current| current.wc.dlid_path_bits),
            read_completion_ts: reader!(u64, |current| current.timestamp),
            read_completion_wallclock_ns: reader!(u64, |current| wall_clock(current.timestamp)),
            ..ibv_cq_ex::default()
        };
        cq::create(public, attributes.comp_vector, attributes.wc_flags & TIMESTAMPS != 0)
    })
}

fn wall_clock(then: u64) -> u64 {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
    now.wrapping_sub(timestamp().wrapping_sub(then))
}

unsafe extern "C" fn start_poll(
    pointer: *mut ibv_cq_ex,
    attributes: *mut ibv_poll_cq_attr,
) -> c_int {
    // SAFETY: the caller passes a CQ and valid attributes. It calls `end_poll` only after success.
    unsafe {
        if attributes.as_ref().is_some_and(|attributes| attributes.comp_mask != 0) {
            return libc::EINVAL;
        }
        match instrumentation::object::<Cq, _>(pointer) {
            Ok(cq) => cq.current.begin(),
            Err(failure) => return failure.errno,
        }
        let result = next_poll(pointer);
        if result != 0 {
            end_poll(pointer);
        }
        result
    }
}

unsafe extern "C" fn next_poll(pointer: *mut ibv_cq_ex) -> c_int {
    // SAFETY: the caller passes a CQ.
    let cq = unsafe { Object::<Cq>::trusted(pointer) };
    let poll = |current: &mut Current| {
        let mut store = |_, wc: ibv_wc, completion: &Completion| {
            let timestamp = if let Note::Timestamp(time) = completion.cqe.note { time } else { 0 };
            *current = Current { wc, timestamp };
            cq.update(|public| (public.wr_id, public.status) = (wc.wr_id, wc.status));
        };
        if instrumentation::is_wanted() {
            // SAFETY: the caller passes a CQ.
            unsafe { instrumentation::poll(pointer.cast(), 1, store) }
                .map_err(|failure| failure.errno)
        } else {
            cq.queue
                .poll(1, |index, completion| store(index, completion_to_c(completion), completion))
                .map_err(|error| match error {
                    PollError::Inherited => libc::EINVAL,
                    PollError::DaemonGone => error.errno(),
                })
        }
    };
    // SAFETY: the caller is between `start_poll` and `end_poll`.
    match unsafe { cq.current.with(poll) }.unwrap_or(Err(libc::EINVAL)) {
        Ok(0) => libc::ENOENT,
        Ok(_) => 0,
        Err(errno) => errno,
    }
}

unsafe extern "C" fn end_poll(pointer: *mut ibv_cq_ex) {
    // SAFETY: the caller passes the CQ whose poll it started.
    unsafe { Object::<Cq>::trusted(pointer).current.end() }
}
