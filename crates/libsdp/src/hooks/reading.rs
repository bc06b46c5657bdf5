//! `read`, `recv` and their relatives.

use std::ffi::{c_int, c_uint, c_void};
use std::time::{Duration, Instant};

use libc::{MSG_DONTWAIT, iovec, mmsghdr, msghdr, off64_t, sockaddr, socklen_t, timespec};
use rustix::io::Errno;

use super::ancillary::{give_queue_hint, take_up_rights};
use super::{each_message, from_c, total_length, transfer, vectors};
use crate::buffers::Buffers;
use crate::transfer::Call;
use crate::{Direction, Fd, Result, sleep, table};

/// # Safety
/// The vectors can be written to.
#[inline]
unsafe fn receive(call: &mut Call, vectors: &[iovec], flags: c_int) -> Result<(usize, c_int)> {
    // SAFETY: the caller's promise.
    call.receive(unsafe { Buffers::new(vectors, flags & libc::MSG_TRUNC != 0) }?)
}

#[inline]
fn sure_to_come(flags: c_int, length: usize) -> usize {
    if flags & libc::MSG_WAITALL != 0 { length } else { 0 }
}

/// # Safety
/// As for `recvfrom`.
#[inline(always)]
unsafe fn receive_one(
    fd: Fd,
    vector: iovec,
    flags: c_int,
    address_length: *mut socklen_t,
    next: impl FnOnce() -> isize,
) -> isize {
    if flags & libc::MSG_ERRQUEUE != 0 {
        return next();
    }
    // SAFETY: the caller's promise. TCP gives no address.
    transfer(
        (fd, Direction::Receive),
        flags,
        || sure_to_come(flags, vector.iov_len),
        next,
        |call| unsafe {
            let (count, _) = receive(call, &[vector], flags)?;
            address_length.as_mut().into_iter().for_each(|length| *length = 0);
            Ok(count)
        },
    )
}

/// Unlike `recv`, a `read` of nothing returns at once.
///
/// # Safety
/// As for `readv`.
#[inline(always)]
unsafe fn read_vectors(
    fd: Fd,
    list: *const iovec,
    count: c_int,
    flags: c_int,
    next: impl FnOnce() -> isize,
) -> isize {
    // SAFETY: the caller's promise.
    transfer(
        (fd, Direction::Receive),
        flags,
        || 0,
        next,
        |call| unsafe {
            match vectors(list, count as usize, Errno::INVAL)? {
                list if total_length(Ok(list)) == 0 => Ok(0),
                list => receive(call, list, flags).map(|(count, _)| count),
            }
        },
    )
}

#[inline(always)]
fn one(buffer: *mut c_void, length: usize) -> iovec {
    iovec { iov_base: buffer, iov_len: length }
}

const NO_ADDRESS: *mut socklen_t = std::ptr::null_mut();

hooks!(
    #[also(__read)]
    fn read(next: Next, fd: Fd, buffer: *mut c_void, length: usize) -> isize {
        read_vectors(fd, &one(buffer, length), 1, 0, next)
    }

    fn readv(next: Next, fd: Fd, list: *const iovec, count: c_int) -> isize {
        read_vectors(fd, list, count, 0, next)
    }

    #[also(preadv64v2)]
    fn preadv2(
        next: Next,
        fd: Fd,
        list: *const iovec,
        count: c_int,
        offset: off64_t,
        flags: c_int,
    ) -> isize {
        let flags = if flags & libc::RWF_NOWAIT != 0 { MSG_DONTWAIT } else { 0 };
        if offset == -1 { read_vectors(fd, list, count, flags, next) } else { next() }
    }

    #[also(__recv)]
    fn recv(next: Next, fd: Fd, buffer: *mut c_void, length: usize, flags: c_int) -> isize {
        receive_one(fd, one(buffer, length), flags, NO_ADDRESS, next)
    }

    fn recvfrom(
        next: Next,
        fd: Fd,
        buffer: *mut c_void,
        length: usize,
        flags: c_int,
        address: *mut sockaddr,
        address_length: *mut socklen_t,
    ) -> isize {
        receive_one(
            fd,
            one(buffer, length),
            flags,
            if address.is_null() { NO_ADDRESS } else { address_length },
            next,
        )
    }

    // libc's own forms abort the program if the buffer is too short.
    fn __read_chk(next: Next, fd: Fd, buffer: *mut c_void, length: usize, room: usize) -> isize {
        if length > room { next() } else { read(fd, buffer, length) }
    }

    fn __recv_chk(
        next: Next,
        fd: Fd,
        buffer: *mut c_void,
        length: usize,
        room: usize,
        flags: c_int,
    ) -> isize {
        if length > room { next() } else { recv(fd, buffer, length, flags) }
    }

    fn __recvfrom_chk(
        next: Next,
        fd: Fd,
        buffer: *mut c_void,
        length: usize,
        room: usize,
        flags: c_int,
        address: *mut sockaddr,
        address_length: *mut socklen_t,
    ) -> isize {
        if length > room {
            next()
        } else {
            recvfrom(fd, buffer, length, flags, address, address_length)
        }
    }

    fn recvmsg(next: Next, fd: Fd, header: *mut msghdr, flags: c_int) -> isize {
        if header.is_null() || flags & libc::MSG_ERRQUEUE != 0 {
            return next();
        }
        let list = || vectors((*header).msg_iov, (*header).msg_iovlen, Errno::MSGSIZE);
        let result = transfer(
            (fd, Direction::Receive),
            flags,
            || sure_to_come(flags, total_length(list())),
            next,
            |call| {
                let (count, message_flags) = receive(call, list()?, flags)?;
                if !(*header).msg_name.is_null() {
                    (*header).msg_namelen = 0;
                }
                (*header).msg_flags = message_flags;
                give_queue_hint(header, call.queue_hint());
                Ok(count)
            },
        );
        if result >= 0 {
            take_up_rights(header);
        }
        result
    }

    fn recvmmsg(
        next: Next,
        fd: Fd,
        messages: *mut mmsghdr,
        count: c_uint,
        flags: c_int,
        timeout: *mut timespec,
    ) -> c_int {
        if !table::has(fd) || messages.is_null() {
            return next();
        }
        // Unlike a read, it gives an error before the bytes that came earlier.
        let (mut error, mut size) = (0, size_of::<c_int>() as socklen_t);
        if flags & libc::MSG_ERRQUEUE == 0 {
            super::options::getsockopt(
                fd,
                libc::SOL_SOCKET,
                libc::SO_ERROR,
                (&raw mut error).cast(),
                &mut size,
            );
        }
        if error != 0 {
            return crate::errno::fail(error, -1);
        }
        // As in the kernel, the timeout is looked at only between messages.
        let deadline = timeout.as_ref().map(|time| {
            Instant::now() + Duration::new(time.tv_sec as u32 as u64, time.tv_nsec as u32)
        });
        each_message(count, |index| {
            let later =
                if index > 0 && flags & libc::MSG_WAITFORONE != 0 { MSG_DONTWAIT } else { 0 };
            let message = &mut *messages.add(index);
            message.msg_len =
                from_c(recvmsg(fd, &mut message.msg_hdr, flags & !libc::MSG_WAITFORONE | later))?
                    as c_uint;
            let left = sleep::time_left(deadline).inspect(|left| *timeout = sleep::timespec(*left));
            Ok(left != Some(Duration::ZERO) && message.msg_hdr.msg_flags & libc::MSG_OOB == 0)
        })
    }
);
