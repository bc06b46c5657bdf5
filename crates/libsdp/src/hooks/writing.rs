//! `write`, `send` and their relatives.

use std::ffi::{c_char, c_int, c_uint, c_void};

use libc::{iovec, mmsghdr, msghdr, off64_t, sockaddr, socklen_t};
use rustix::io::Errno;
use softib_sdp_link::{Reason, tcp};

use super::ancillary::escape_rights;
use super::{each_message, from_c, total_length, transfer, vectors};
use crate::buffers::Buffers;
use crate::escape::escape;
use crate::socket::Phase;
use crate::{Direction, Fd, Result, table};

/// Flags that only the kernel's TCP can obey.
#[cold]
fn note_unusual(fd: Fd, flags: c_int) {
    let Some(socket) = table::socket(fd) else { return };
    let asks_zero_copy = || tcp::option(fd, libc::SOL_SOCKET, libc::SO_ZEROCOPY) == Some(1);
    if flags & libc::MSG_OOB != 0 && socket.phase() == Phase::Fresh {
        escape(&[socket], Reason::Urgent);
    } else if (flags & libc::MSG_FASTOPEN != 0 && socket.phase() == Phase::Unconnected)
        || (flags & libc::MSG_ZEROCOPY != 0 && asks_zero_copy())
    {
        escape(&[socket], Reason::Option);
    }
}

/// # Safety
/// The vectors can be read.
#[inline(always)]
unsafe fn send_vectors<'a>(
    fd: Fd,
    list: impl Fn() -> Result<&'a [iovec]>,
    flags: c_int,
    next: impl FnOnce() -> isize,
) -> isize {
    if flags & (libc::MSG_OOB | libc::MSG_FASTOPEN | libc::MSG_ZEROCOPY) != 0 {
        note_unusual(fd, flags);
    }
    // SAFETY: the caller's promise.
    transfer(
        (fd, Direction::Send),
        flags,
        || total_length(list()),
        next,
        |call| call.send(unsafe { Buffers::new(list()?, false) }?),
    )
}

/// # Safety
/// The buffer can be read.
#[inline(always)]
unsafe fn send_one(
    fd: Fd,
    buffer: *const c_void,
    length: usize,
    flags: c_int,
    next: impl FnOnce() -> isize,
) -> isize {
    let list = [iovec { iov_base: buffer.cast_mut(), iov_len: length }];
    // SAFETY: the caller's promise.
    unsafe { send_vectors(fd, || Ok(&list), flags, next) }
}

unsafe extern "C" {
    fn vasprintf(text: *mut *mut c_char, format: *const c_char, arguments: *mut c_void) -> c_int;
}

/// libc's own would write where no hook sees it. A `va_list` is passed as a pointer.
///
/// # Safety
/// As for `vdprintf`.
unsafe fn print(fd: Fd, format: *const c_char, arguments: *mut c_void) -> c_int {
    let (mut text, mut done) = (std::ptr::null_mut(), 0);
    // SAFETY: the caller's promise; the text is ours until it is freed.
    unsafe {
        let length @ 0.. = vasprintf(&mut text, format, arguments) else { return -1 };
        while (0..length as isize).contains(&done) {
            let written = write(fd, text.offset(done).cast(), length as usize - done as usize);
            done = if written < 0 { written } else { done + written };
        }
        crate::errno::preserved(|| libc::free(text.cast()));
    }
    done as c_int
}

hooks!(
    #[also(__write)]
    fn write(next: Next, fd: Fd, buffer: *const c_void, length: usize) -> isize {
        send_one(fd, buffer, length, 0, next)
    }

    fn writev(next: Next, fd: Fd, list: *const iovec, count: c_int) -> isize {
        send_vectors(fd, || vectors(list, count as usize, Errno::INVAL), 0, next)
    }

    #[also(pwritev64v2)]
    fn pwritev2(
        next: Next,
        fd: Fd,
        list: *const iovec,
        count: c_int,
        offset: off64_t,
        flags: c_int,
    ) -> isize {
        let flags = if flags & libc::RWF_NOWAIT != 0 { libc::MSG_DONTWAIT } else { 0 };
        if offset == -1 {
            send_vectors(fd, || vectors(list, count as usize, Errno::INVAL), flags, next)
        } else {
            next()
        }
    }

    #[also(__send)]
    fn send(next: Next, fd: Fd, buffer: *const c_void, length: usize, flags: c_int) -> isize {
        send_one(fd, buffer, length, flags, next)
    }

    // A connected TCP socket ignores the address.
    fn sendto(
        next: Next,
        fd: Fd,
        buffer: *const c_void,
        length: usize,
        flags: c_int,
        address: *const sockaddr,
        address_length: socklen_t,
    ) -> isize {
        send_one(fd, buffer, length, flags, next)
    }

    fn sendmsg(next: Next, fd: Fd, header: *const msghdr, flags: c_int) -> isize {
        if header.is_null() {
            return next();
        }
        if !(*header).msg_control.is_null() {
            escape_rights(header);
        }
        send_vectors(
            fd,
            || vectors((*header).msg_iov, (*header).msg_iovlen, Errno::MSGSIZE),
            flags,
            next,
        )
    }

    fn sendmmsg(next: Next, fd: Fd, messages: *mut mmsghdr, count: c_uint, flags: c_int) -> c_int {
        if messages.is_null() {
            return next();
        }
        if !table::has(fd) {
            let headers = (0..count.min(1024) as usize)
                .map(|index| &raw const (*messages.add(index)).msg_hdr);
            headers
                .filter(|header| !(**header).msg_control.is_null())
                .for_each(|header| escape_rights(header));
            return next();
        }
        each_message(count, |index| {
            let message = &mut *messages.add(index);
            let sent = from_c(sendmsg(fd, &message.msg_hdr, flags))?;
            message.msg_len = sent as c_uint;
            Ok(sent
                == total_length(vectors(
                    message.msg_hdr.msg_iov,
                    message.msg_hdr.msg_iovlen,
                    Errno::MSGSIZE,
                )))
        })
    }

    fn vdprintf(next: Next, fd: Fd, format: *const c_char, arguments: *mut c_void) -> c_int {
        if table::has(fd) { print(fd, format, arguments) } else { next() }
    }

    fn __vdprintf_chk(
        next: Next,
        fd: Fd,
        level: c_int,
        format: *const c_char,
        arguments: *mut c_void,
    ) -> c_int {
        if table::has(fd) { print(fd, format, arguments) } else { next() }
    }
);
