//! Owners for the verbs objects of an rsocket.

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::os::fd::{BorrowedFd, RawFd};
use std::ptr;

use rustix::fs::OFlags;
use rustix::io::Errno;
use rustix::mm::{self, MapFlags, ProtFlags};
use softib_abi::*;
use softib_preload::errno;

use super::ffi::*;
use super::{Result, checked, to_errno};

pub fn created<T>(pointer: *mut T) -> Result<*mut T> {
    if pointer.is_null() { Err(to_errno(errno::get())) } else { Ok(pointer) }
}

/// The result of a verb that returns an errno.
pub fn succeeded(code: c_int) -> Result<()> {
    if code == 0 { Ok(()) } else { Err(to_errno(code)) }
}

/// Makes a channel's descriptor non-blocking.
///
/// # Safety
/// `channel` is open.
pub unsafe fn never_block(channel: RawFd) -> Result<()> {
    // SAFETY: the caller's promise.
    rustix::fs::fcntl_setfl(unsafe { BorrowedFd::borrow_raw(channel) }, OFlags::NONBLOCK)
}

/// Owns a memory region.
pub struct Region(*mut ibv_mr);

impl Region {
    pub fn new(pd: *mut ibv_pd, start: *mut c_void, length: usize, access: u32) -> Result<Self> {
        // SAFETY: the PD is open, and registering reads no byte.
        created(unsafe { ibv_reg_mr(pd, start, length, access as _) }).map(Self)
    }

    pub fn public(&self) -> ibv_mr {
        // SAFETY: it lives until the drop.
        unsafe { *self.0 }
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: it is ours, and this is its last use.
        unsafe { ibv_dereg_mr(self.0) };
    }
}

struct Pages(*mut c_void, usize);

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: they are ours, and no longer registered.
        let _ = unsafe { mm::munmap(self.0, self.1) };
    }
}

/// Registered pages. Its owner borrows only those bytes that the protocol keeps from the device.
pub struct Memory {
    pub region: Region,
    pages: Pages,
}

impl Memory {
    pub fn new(pd: *mut ibv_pd, length: usize, access: u32) -> Result<Self> {
        let rights = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping replaces nothing.
        let start =
            unsafe { mm::mmap_anonymous(ptr::null_mut(), length, rights, MapFlags::PRIVATE) };
        let pages = Pages(start?, length);
        Ok(Self {
            region: Region::new(pd, pages.0, length, access | IBV_ACCESS_LOCAL_WRITE)?,
            pages,
        })
    }

    /// Cut short at the end of the pages.
    pub fn bytes(&mut self, range: Range<usize>) -> &mut [u8] {
        let range = range.start.min(self.pages.1)..range.end.min(self.pages.1);
        // SAFETY: the range is within the pages, which live as long as `self`.
        unsafe {
            std::slice::from_raw_parts_mut(self.pages.0.cast::<u8>().add(range.start), range.len())
        }
    }

    /// The scatter/gather entry for a range of it.
    pub fn piece(&self, range: Range<usize>) -> ibv_sge {
        let addr = (self.pages.0.expose_provenance() + range.start) as u64;
        ibv_sge { addr, length: range.len() as u32, lkey: self.region.public().lkey }
    }
}

/// A CQ with a channel of its own.
pub struct Completions {
    channel: *mut ibv_comp_channel,
    pub cq: *mut ibv_cq,
}

impl Completions {
    pub fn new(context: *mut ibv_context, depth: u32) -> Result<Self> {
        // SAFETY: the device is open.
        let channel = created(unsafe { ibv_create_comp_channel(context) })?;
        let mut this = Self { channel, cq: ptr::null_mut() };
        // SAFETY: the channel has just been opened.
        unsafe { never_block(this.descriptor()) }?;
        // SAFETY: the device and the channel are open.
        this.cq = created(unsafe {
            ibv_create_cq(context, depth as c_int, ptr::null_mut(), channel, 0)
        })?;
        Ok(this)
    }

    /// The attributes of a QP that uses this CQ for everything, and signals every request.
    pub fn qp_attributes(&self, qp_type: u32, sends: u32, receives: u32) -> ibv_qp_init_attr {
        let cap = ibv_qp_cap {
            max_send_wr: sends,
            max_recv_wr: receives,
            max_send_sge: 1,
            max_recv_sge: 1,
            max_inline_data: 0,
        };
        ibv_qp_init_attr {
            send_cq: self.cq,
            recv_cq: self.cq,
            cap,
            qp_type,
            sq_sig_all: 1,
            ..Default::default()
        }
    }

    pub fn descriptor(&self) -> RawFd {
        // SAFETY: it lives until the drop.
        unsafe { (*self.channel).fd }
    }

    /// Polls one completion.
    pub fn next(&self) -> Result<Option<ibv_wc>> {
        let mut completion = ibv_wc::default();
        // SAFETY: the CQ is live, and there is room for one.
        let count = checked(unsafe { ibv_poll_cq(self.cq, 1, &mut completion) })?;
        Ok((count > 0).then_some(completion))
    }

    /// Asks for an event at the next completion.
    pub fn arm(&self) -> Result<()> {
        // SAFETY: the CQ is live.
        succeeded(unsafe { ibv_req_notify_cq(self.cq, 0) })
    }

    /// Takes and acknowledges the CQ's event. True if there was an event, after which the CQ is no
    /// longer armed.
    pub fn take_event(&self) -> Result<bool> {
        let mut cq = ptr::null_mut();
        let mut context = ptr::null_mut();
        // SAFETY: the channel is live, and there is room for both results.
        match checked(unsafe { ibv_get_cq_event(self.channel, &mut cq, &mut context) }) {
            // SAFETY: it is our CQ.
            Ok(_) => unsafe { ibv_ack_cq_events(cq, 1) },
            Err(Errno::AGAIN) => return Ok(false),
            Err(error) => return Err(error),
        }
        Ok(true)
    }
}

impl Drop for Completions {
    fn drop(&mut self) {
        // SAFETY: both are ours, and this is their last use.
        unsafe {
            if !self.cq.is_null() {
                ibv_destroy_cq(self.cq);
            }
            ibv_destroy_comp_channel(self.channel);
        }
    }
}

/// Posts a send request with one scatter/gather entry, or none if that is empty.
///
/// # Safety
/// `qp` is live, `request` is valid but for its list, and `piece` outlives the request.
pub unsafe fn post_send(
    qp: *mut ibv_qp,
    mut request: ibv_send_wr,
    mut piece: ibv_sge,
) -> Result<()> {
    request.sg_list = &raw mut piece;
    request.num_sge = (piece.length > 0).into();
    // SAFETY: the caller's promise.
    succeeded(unsafe { ibv_post_send(qp, &mut request, &mut ptr::null_mut()) })
}

/// Posts a receive with one scatter/gather entry, or none if that is empty.
///
/// # Safety
/// `qp` is live, and `piece` outlives the request.
pub unsafe fn post_receive(qp: *mut ibv_qp, wr_id: u64, mut piece: ibv_sge) -> Result<()> {
    let num_sge = (piece.length > 0).into();
    let sg_list = &raw mut piece;
    let mut request = ibv_recv_wr { wr_id, next: ptr::null_mut(), sg_list, num_sge };
    // SAFETY: the caller's promise.
    succeeded(unsafe { ibv_post_recv(qp, &mut request, &mut ptr::null_mut()) })
}
