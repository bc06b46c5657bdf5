//! The program's buffers and addresses.

use std::net::SocketAddr;

use libc::{iovec, sockaddr, socklen_t};
use rustix::io::Errno;
use softib_abi::SocketAddress;

use super::Result;

const MOST_PARTS: usize = 1024;

/// A position in a list of buffers.
#[derive(Clone)]
pub struct Buffers<'a> {
    parts: &'a [iovec],
    /// Within the first part.
    offset: usize,
    done: usize,
    left: usize,
}

impl Buffers<'_> {
    /// Checks a program's `iovec`s.
    ///
    /// # Safety
    /// `parts` is null or has `count` entries. While the result lives they are null or readable,
    /// and writable too if it is to be filled.
    pub unsafe fn new(parts: *const iovec, count: usize) -> Result<Self> {
        let parts = match count {
            0 => &[],
            _ if count > MOST_PARTS => return Err(Errno::INVAL),
            _ if parts.is_null() => return Err(Errno::FAULT),
            // SAFETY: the caller's promise.
            _ => unsafe { std::slice::from_raw_parts(parts, count) },
        };
        if parts.iter().any(|part| part.iov_base.is_null() && part.iov_len > 0) {
            return Err(Errno::FAULT);
        }
        let total =
            parts.iter().try_fold(0isize, |sum, part| sum.checked_add_unsigned(part.iov_len));
        Ok(Self { parts, offset: 0, done: 0, left: total.ok_or(Errno::INVAL)? as usize })
    }

    pub fn done(&self) -> usize {
        self.done
    }

    pub fn left(&self) -> usize {
        self.left
    }

    /// Copies as many of `bytes` as fit, and says how many.
    pub fn fill(&mut self, bytes: &[u8]) -> usize {
        // SAFETY: the piece is writable by the promise to `new`, and within the length of `bytes`.
        self.advance(bytes.len(), |piece, at, length| unsafe {
            piece.copy_from(bytes.as_ptr().add(at), length);
        })
    }

    /// Copies the next bytes to `bytes`, and gives how many there were.
    pub fn drain(&mut self, bytes: &mut [u8]) -> usize {
        // SAFETY: the piece is readable by the promise to `new`, and within the length of `bytes`.
        self.advance(bytes.len(), |piece, at, length| unsafe {
            piece.copy_to(bytes.as_mut_ptr().add(at), length);
        })
    }

    pub fn skip_all(&mut self) {
        self.advance(self.left, |_, _, _| {});
    }

    fn advance(&mut self, most: usize, mut visit: impl FnMut(*mut u8, usize, usize)) -> usize {
        let mut moved = 0;
        while moved < most
            && let Some((part, rest)) = self.parts.split_first()
        {
            let length = (part.iov_len - self.offset).min(most - moved);
            if length > 0 {
                visit(part.iov_base.cast::<u8>().wrapping_add(self.offset), moved, length);
            }
            moved += length;
            self.offset += length;
            if self.offset == part.iov_len {
                self.parts = rest;
                self.offset = 0;
            }
        }
        self.done += moved;
        self.left -= moved;
        moved
    }
}

pub fn to_ip(address: &SocketAddress) -> Result<SocketAddr> {
    address.ip().ok_or(Errno::AFNOSUPPORT)
}

/// Copies a program's socket address.
///
/// # Safety
/// `pointer` is null or has `length` bytes.
pub unsafe fn read_address(pointer: *const sockaddr, length: socklen_t) -> Result<SocketAddress> {
    let mut address = SocketAddress::any(libc::AF_UNSPEC);
    let length = length as usize;
    if pointer.is_null() {
        return Err(Errno::FAULT);
    }
    if !(size_of::<sockaddr>()..=size_of_val(&address.0)).contains(&length) {
        return Err(Errno::INVAL);
    }
    // SAFETY: the caller's promise, and the storage is long enough.
    unsafe { (&raw mut address.0).cast::<u8>().copy_from(pointer.cast(), length) };
    match address.0.ss_family.into() {
        libc::AF_INET | libc::AF_INET6 | softib_abi::AF_IB if length >= address.length() => {
            Ok(address)
        }
        libc::AF_INET | libc::AF_INET6 | softib_abi::AF_IB => Err(Errno::INVAL),
        _ => Err(Errno::AFNOSUPPORT),
    }
}

/// Gives as much of it as fits, and its whole length.
///
/// # Safety
/// Each pointer is null or valid, and `out` has `*room` bytes.
pub unsafe fn write_address(
    address: Option<SocketAddress>,
    out: *mut sockaddr,
    room: *mut socklen_t,
) {
    // SAFETY: the caller's promise; no more is read than the address has.
    unsafe {
        let Some(room) = room.as_mut() else { return };
        if out.is_null() {
            return;
        }
        let length = address.map_or(0, |address| address.length());
        if let Some(SocketAddress(storage)) = address {
            out.cast::<u8>().copy_from((&raw const storage).cast(), length.min(*room as usize));
        }
        *room = length as socklen_t;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn filling_crosses_parts_and_stops_at_the_last() {
        let mut first = [0u8; 2];
        let mut last = [0u8; 3];
        let parts = [&mut first[..], &mut [], &mut last]
            .map(|part| iovec { iov_base: part.as_mut_ptr().cast(), iov_len: part.len() });
        // SAFETY: the parts are those arrays.
        let mut buffers = unsafe { Buffers::new(parts.as_ptr(), parts.len()) }.unwrap();
        assert_eq!([buffers.fill(b"abc"), buffers.fill(b"defg")], [3, 2]);
        assert_eq!((buffers.done(), buffers.left(), &first, &last), (5, 0, b"ab", b"cde"));
    }
}
