//! Reading the requests that a program gives to an io_uring through `syscall`.
//!
//! A socket that one names goes back to TCP. But libuv only changes its epoll instances that way,
//! so those requests are done here, and the kernel gets one that does nothing. Rings that are
//! entered past libc are caught like any other use that no hook sees.

use std::ffi::{c_int, c_void};
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Acquire;

use rustix::io::Errno;
use rustix::io_uring::{
    IORING_OFF_SQ_RING, IORING_OFF_SQES, IoringOp, IoringSetupFlags, IoringSqeFlags,
    io_uring_params,
};
use rustix::mm::{MapFlags, ProtFlags};
use softib_sdp_link::{Reason, tcp};

use crate::escape::escape_descriptor;
use crate::table::{self, Entry, Numbers};
use crate::{Fd, hooks};

/// The start of `struct io_uring_sqe`, as far as it matters here.
#[repr(C)]
struct Request {
    opcode: u8,
    flags: u8,
    priority: u16,
    fd: Fd,
    offset: u64,
    address: u64,
    length: u32,
    operation_flags: u32,
    _user_data: u64,
    _buffer_and_personality: u32,
    splice_from: Fd,
}

/// Our own view of one of a ring's parts.
struct Part(*mut c_void, usize);

// SAFETY: it is memory that the kernel and the program share already.
unsafe impl Send for Part {}
// SAFETY: as above.
unsafe impl Sync for Part {}

impl Part {
    fn map(fd: Fd, offset: u64, length: usize) -> Option<Self> {
        let (anywhere, access) = (std::ptr::null_mut(), ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the kernel chooses an unused place.
        let start = unsafe {
            rustix::mm::mmap(anywhere, length, access, MapFlags::SHARED, tcp::borrow(fd), offset)
        };
        Some(Self(start.ok()?, length))
    }

    fn word(&self, offset: usize) -> u32 {
        // SAFETY: the offsets are the kernel's, and the mapping was made to cover them.
        unsafe { AtomicU32::from_ptr(self.0.byte_add(offset).cast()) }.load(Acquire)
    }
}

impl Drop for Part {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours.
        let _ = unsafe { rustix::mm::munmap(self.0, self.1) };
    }
}

/// The submission queue of one of the program's io_urings.
pub struct Ring {
    pub numbers: Numbers,
    queue: Part,
    requests: Part,
    /// Where in `queue` its head, its tail and its indices are.
    head: usize,
    tail: usize,
    array: Option<usize>,
    entries: u32,
    request_bytes: usize,
}

/// After `io_uring_setup` has given `fd`.
pub fn track(fd: Fd, parameters: &io_uring_params) -> Option<()> {
    let (flags, offsets, entries) = (parameters.flags, parameters.sq_off, parameters.sq_entries);
    // The kernel may have taken a request before we see it, or the memory is not ours to map.
    let is_unseen = IoringSetupFlags::SQPOLL | IoringSetupFlags::NO_MMAP;
    (!flags.intersects(is_unseen)).then_some(())?;
    let [head, tail] = [offsets.head, offsets.tail].map(|offset| offset as usize);
    let array = (!flags.contains(IoringSetupFlags::NO_SQARRAY)).then_some(offsets.array as usize);
    let length = array.map_or(head.max(tail) + 4, |array| array + 4 * entries as usize);
    let request_bytes = if flags.contains(IoringSetupFlags::SQE128) { 128 } else { 64 };
    let queue = Part::map(fd, IORING_OFF_SQ_RING, length)?;
    let requests = Part::map(fd, IORING_OFF_SQES, request_bytes * entries as usize)?;
    let numbers = Numbers::default();
    let ring = Ring { numbers, queue, requests, head, tail, array, entries, request_bytes };
    table::with(|table| table.set(fd, Some(Entry::Ring(Arc::new(ring)))));
    Some(())
}

impl Ring {
    /// Before `io_uring_enter` submits up to `count` requests.
    pub fn inspect(&self, ring: Fd, count: u32) {
        let head = self.queue.word(self.head);
        let count = self.queue.word(self.tail).wrapping_sub(head).min(count).min(self.entries);
        // Descriptors for which a change has been left to the kernel, which makes it after ours.
        let (mut deferred, mut is_ordered) = (Vec::new(), false);
        for position in (0..count).map(|step| head.wrapping_add(step) % self.entries) {
            let slot = |array| self.queue.word(array + 4 * position as usize);
            let index = (self.array.map_or(position, slot) % self.entries) as usize;
            // SAFETY: it lies in our mapping, and the program leaves a queued request alone.
            let request: &mut Request =
                unsafe { &mut *self.requests.0.byte_add(index * self.request_bytes).cast() };
            let flags = IoringSqeFlags::from_bits_retain(request.flags);
            is_ordered |= flags.intersects(
                IoringSqeFlags::IO_LINK | IoringSqeFlags::IO_HARDLINK | IoringSqeFlags::IO_DRAIN,
            );
            let target = request.offset as Fd;
            if request.opcode == IoringOp::EpollCtl as u8 {
                if is_ordered || deferred.contains(&target) {
                    escape_descriptor(target, Reason::Asynchronous);
                } else if table::has(target) && !request.change_epoll(ring) {
                    deferred.push(target);
                }
            } else if request.opcode != IoringOp::Nop as u8 {
                if !flags.contains(IoringSqeFlags::FIXED_FILE) {
                    escape_descriptor(request.fd, Reason::Asynchronous);
                }
                if request.opcode == IoringOp::Splice as u8 {
                    escape_descriptor(request.splice_from, Reason::Asynchronous);
                }
            }
        }
    }
}

impl Request {
    /// Does what it asks, and leaves a request that has the same result. False if that one is
    /// still about the same descriptor.
    fn change_epoll(&mut self, ring: Fd) -> bool {
        let (operation, target) = (self.length as c_int, self.offset as Fd);
        let event = std::ptr::with_exposed_provenance_mut(self.address as usize);
        // SAFETY: the program has given these for just this call.
        let result = unsafe { hooks::waiting::epoll_ctl(self.fd, operation, target, event) };
        if result == 0 {
            (self.opcode, self.priority, self.fd) = (IoringOp::Nop as u8, 0, -1);
            (self.offset, self.address, self.length, self.operation_flags) = (0, 0, 0, 0);
            return true;
        }
        // The kernel may still have our entry for one that the program has deleted.
        let is_absent = crate::last_error() == Errno::NOENT;
        if is_absent {
            self.offset = ring as u64;
        }
        is_absent
    }
}
