//! Options, flags and `ioctl`. The kernel keeps them all; an enrolled socket has a copy of some.

use std::ffi::{c_int, c_ulong, c_void};
use std::sync::atomic::Ordering::Relaxed;

use libc::socklen_t;
use softib_sdp_link::{Guard, Reason, flag};

use super::descriptors::duplicating;
use crate::socket::Phase;
use crate::{Fd, errno, inflow, outflow, signals, table, tcp, vfork};

const SIOCATMARK: c_ulong = 0x8905;
const FIOSETOWN: c_ulong = 0x8901;
const SIOCSPGRP: c_ulong = 0x8902;
const F_SETOWN_EX: c_int = 15;

/// After a call that may have changed a setting. Gives its result.
fn changed(fd: Fd, result: c_int, may_need_kernel: bool) -> c_int {
    tcp::USES_KERNEL_OPTIONS.fetch_or(may_need_kernel, Relaxed);
    if let Some(socket) = table::socket(fd).filter(|_| result >= 0) {
        socket.nonblocking.store(0, Relaxed);
        let handle =
            socket.enrolled().or(socket.handle().filter(|_| socket.phase() == Phase::Listening));
        if let Some(handle) = handle {
            // A reader that waits must see the old setting for what arrived before.
            signals::deferring(|| drop(handle.lock()));
            errno::preserved(|| tcp::mirror_settings(fd, handle.end));
            if may_need_kernel && tcp::needs_kernel(fd) {
                errno::preserved(|| outflow::return_to_tcp(fd, handle, Reason::Option));
            }
        }
    }
    result
}

fn ask<R>(fd: Fd, question: impl FnOnce(&mut Guard) -> Option<R>) -> Option<R> {
    let handle = table::socket(fd)?.enrolled()?;
    signals::deferring(|| question(&mut handle.lock()?))
}

/// For programs that switch it around each call.
fn set_nonblocking(fd: Fd, result: c_int, on: bool) -> c_int {
    if let Some(socket) = table::socket(fd).filter(|_| result >= 0) {
        socket.nonblocking.store(1 + u8::from(on), Relaxed);
        socket.enrolled().inspect(|handle| handle.end.set_flag(flag::NONBLOCKING, on));
    }
    result
}

/// After a call that shows that the socket is meant for the next program.
fn handed_on(fd: Fd, result: c_int) -> c_int {
    if vfork::is_child() {
        vfork::handing_on(fd, None, || fd);
    } else if let Some(socket) = table::socket(fd) {
        table::with(|table| socket.set_inherited(table, false));
    }
    result
}

hooks!(
    // The third argument arrives where a named one would, on every Linux ABI that we support.
    #[also(fcntl64, __fcntl)]
    fn fcntl(next: Next, fd: Fd, command: c_int, argument: usize) -> c_int {
        match command {
            _ if !table::has(fd) => next(),
            libc::F_DUPFD | libc::F_DUPFD_CLOEXEC => duplicating(fd, None, next),
            libc::F_SETFD if argument as c_int & libc::FD_CLOEXEC == 0 => handed_on(fd, next()),
            libc::F_SETFL if argument as c_int & libc::O_ASYNC == 0 => {
                set_nonblocking(fd, next(), argument as c_int & libc::O_NONBLOCK != 0)
            }
            libc::F_SETFL | libc::F_SETOWN | F_SETOWN_EX => changed(fd, next(), true),
            _ => next(),
        }
    }

    fn ioctl(next: Next, fd: Fd, request: c_ulong, argument: *mut c_int) -> c_int {
        let result = next();
        if result < 0 || !table::has(fd) {
            return result;
        }
        let answer = match request as u32 as c_ulong {
            libc::FIONBIO => return set_nonblocking(fd, result, argument.read_unaligned() != 0),
            libc::FIONCLEX => return handed_on(fd, result),
            libc::FIOASYNC | FIOSETOWN | SIOCSPGRP => return changed(fd, result, true),
            libc::FIONREAD => ask(fd, |guard| Some(inflow::available(fd, guard) as c_int)),
            SIOCATMARK => ask(fd, |guard| inflow::is_at_mark(fd, guard).map(c_int::from)),
            _ => None,
        };
        answer.inspect(|answer| argument.write_unaligned(*answer));
        result
    }

    fn sockatmark(next: Next, fd: Fd) -> c_int {
        ask(fd, |guard| inflow::is_at_mark(fd, guard)).map_or_else(next, c_int::from)
    }

    fn setsockopt(
        next: Next,
        fd: Fd,
        level: c_int,
        name: c_int,
        value: *const c_void,
        length: socklen_t,
    ) -> c_int {
        let is_mirrored = level == libc::SOL_SOCKET
            && matches!(name, libc::SO_RCVTIMEO | libc::SO_SNDTIMEO | libc::SO_OOBINLINE);
        let acts_on_bytes =
            tcp::KERNEL_OPTIONS.iter().any(|option| (option.0, option.1) == (level, name));
        if is_mirrored || acts_on_bytes { changed(fd, next(), acts_on_bytes) } else { next() }
    }

    fn getsockopt(
        next: Next,
        fd: Fd,
        level: c_int,
        name: c_int,
        value: *mut c_void,
        length: *mut socklen_t,
    ) -> c_int {
        let asks_error = (level, name) == (libc::SOL_SOCKET, libc::SO_ERROR);
        let Some(handle) = asks_error.then(|| table::socket(fd)?.enrolled()).flatten() else {
            return next();
        };
        signals::deferring(|| outflow::note_tcp_events(fd, handle, tcp::poll(fd)));
        let result = next();
        if result == 0
            && *length as usize >= size_of::<c_int>()
            && outflow::take_reset(fd, handle).is_err()
        {
            value.cast::<c_int>().write_unaligned(libc::ECONNRESET);
        }
        result
    }
);
