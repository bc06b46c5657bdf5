//! A program's buffers, and how far a call has got in them.

use std::ffi::c_int;

use libc::iovec;
use rustix::io::Errno;
use softib_sdp_link::tcp;

use crate::{Fd, Result};

/// The most that Linux moves in one call.
const LONGEST_TRANSFER: usize = 0x7fff_f000;

/// The part of a call's `iovec`s that is still to be read or written.
#[derive(Clone, Copy)]
pub struct Buffers<'a> {
    /// From the one that is next.
    vectors: &'a [iovec],
    offset: usize,
    pub remaining: usize,
    /// For MSG_TRUNC.
    discards: bool,
}

impl<'a> Buffers<'a> {
    /// A bad address other than null faults in the program, where the kernel would give EFAULT.
    ///
    /// # Safety
    /// Each vector is null or valid for what the call does, for as long as this is used.
    #[inline]
    pub unsafe fn new(vectors: &'a [iovec], discards: bool) -> Result<Self> {
        let mut total = 0usize;
        for vector in vectors {
            if vector.iov_len > isize::MAX as usize {
                return Err(Errno::INVAL);
            }
            if vector.iov_base.is_null() && vector.iov_len > 0 && !discards {
                return Err(Errno::FAULT);
            }
            total = total.saturating_add(vector.iov_len);
        }
        Ok(Self { vectors, offset: 0, remaining: total.min(LONGEST_TRANSFER), discards })
    }

    pub fn lengths(&self) -> impl Iterator<Item = usize> {
        self.vectors.iter().map(|vector| vector.iov_len)
    }

    /// Moves on by `length`, and shows `each` the pieces on the way.
    #[inline]
    fn walk(&mut self, length: usize, mut each: impl FnMut(*mut u8, usize)) {
        let mut left = length.min(self.remaining);
        self.remaining -= left;
        while let ([vector, later @ ..], 1..) = (self.vectors, left) {
            let piece = left.min(vector.iov_len - self.offset);
            if piece > 0 {
                each(vector.iov_base.cast::<u8>().wrapping_add(self.offset), piece);
            }
            (left, self.offset) = (left - piece, self.offset + piece);
            if self.offset == vector.iov_len {
                (self.vectors, self.offset) = (later, 0);
            }
        }
    }

    /// # Safety
    /// `to` has room for `length` bytes.
    #[inline]
    pub unsafe fn gather(&mut self, mut to: *mut u8, length: usize) {
        // SAFETY: the caller's promise, and that of `new`.
        self.walk(length, |from, piece| unsafe {
            to.copy_from_nonoverlapping(from, piece);
            to = to.add(piece);
        });
    }

    /// # Safety
    /// `from` has `length` bytes.
    #[inline]
    pub unsafe fn scatter(&mut self, mut from: *const u8, length: usize) {
        let discards = self.discards;
        // SAFETY: the caller's promise, and that of `new`.
        self.walk(length, |to, piece| unsafe {
            if !discards {
                to.copy_from_nonoverlapping(from, piece);
            }
            from = from.add(piece);
        });
    }

    pub fn send_over_tcp(&mut self, fd: Fd, most: usize, flags: c_int) -> Result<usize> {
        // It is the call's last byte that is urgent.
        let most = if flags & libc::MSG_OOB != 0 { usize::MAX } else { most };
        self.over_tcp(libc::SYS_sendmsg, fd, most, flags | libc::MSG_NOSIGNAL)
    }

    pub fn receive_over_tcp(&mut self, fd: Fd, most: usize, flags: c_int) -> Result<usize> {
        self.over_tcp(libc::SYS_recvmsg, fd, most, flags & !libc::MSG_WAITALL)
    }

    /// It never blocks.
    fn over_tcp(&mut self, call: libc::c_long, fd: Fd, most: usize, flags: c_int) -> Result<usize> {
        let mut vectors = Vec::new();
        { *self }.walk(most, |start, length| {
            vectors.push(iovec { iov_base: start.cast(), iov_len: length })
        });
        // SAFETY: zeroes are an empty header, and the vectors are parts of the program's.
        let moved = unsafe {
            let mut header: libc::msghdr = std::mem::zeroed();
            (header.msg_iov, header.msg_iovlen) = (vectors.as_mut_ptr(), vectors.len() as _);
            let flags = (flags | libc::MSG_DONTWAIT) as usize;
            tcp::system_call(call, [fd as usize, (&raw mut header) as usize, flags, 0, 0])
        }?;
        self.walk(moved, |_, _| ());
        Ok(moved)
    }
}
