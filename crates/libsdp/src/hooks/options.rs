//! Options, flags and `ioctl`. The kernel keeps them all; an enrolled socket has a copy of some.

use std::ffi::{c_int, c_ulong, c_void};
use std::sync::atomic::Ordering::Relaxed;

use libc::socklen_t;
use softib_sdp_link::{EndFlags, Outbound, Reason, tcp};

use super::descriptors::duplicating;
use crate::guard::Guard;
use crate::socket::Phase;
use crate::{Fd, counters, errno, options, signals, table, vfork};

const SIOCOUTQNSD: c_ulong = 0x894b;

/// Runs `work` under the lock of an enrolled socket.
fn with_guard<R>(fd: Fd, work: impl FnOnce(&mut Guard) -> R) -> Option<R> {
    let socket = table::confirmed_socket(fd)?;
    let end = socket.enrolled()?;
    errno::preserved(|| signals::deferring(|| Some(work(&mut Guard::new(&socket, end, fd)?))))
}

/// The same, for a question about the stream.
fn ask<R>(fd: Fd, question: impl FnOnce(&mut Guard) -> R) -> Option<R> {
    with_guard(fd, |guard| {
        if guard.linked.is_some() {
            guard.note_tcp_events(tcp::poll(fd));
        }
        guard.refresh();
        question(guard)
    })
}

/// After a call that may have changed a setting. Gives its result.
fn changed(fd: Fd, result: c_int, may_need_kernel: bool) -> c_int {
    options::USES_KERNEL_OPTIONS.fetch_or(may_need_kernel, Relaxed);
    let Some(socket) = table::socket(fd).filter(|_| result >= 0) else { return result };
    socket.nonblocking.store(0, Relaxed);
    socket.enrolled().inspect(|end| options::mirror(fd, end));
    // Only the kernel gets these right, and only for bytes that it has.
    if may_need_kernel && socket.phase() != Phase::Unconnected && options::needs_kernel(fd) {
        crate::escape::escape(&[socket], Reason::Option);
    }
    result
}

/// For programs that switch it around each call.
fn set_nonblocking(fd: Fd, result: c_int, on: bool) -> c_int {
    if let Some(socket) = table::confirmed_socket(fd).filter(|_| result >= 0) {
        socket.nonblocking.store(1 + u8::from(on), Relaxed);
        socket.enrolled().inspect(|end| _ = end.set_flag(EndFlags::NONBLOCKING, on));
    }
    result
}

/// After a call that shows that the socket is meant for the next program.
fn handed_on(fd: Fd, result: c_int) -> c_int {
    if vfork::is_child() {
        vfork::hand_on(fd, Reason::Exec);
    }
    result
}

fn amend_tcp_info(fd: Fd, info: &mut [u8]) {
    if with_guard(fd, |guard| guard.amend_tcp_info(info)).is_some() {
        return;
    }
    let carried = table::with(|table| {
        table::socket(fd)
            .filter(|socket| socket.phase() == Phase::Enrolled && socket.enrolled().is_none())
            .inspect(|socket| socket.retire(table));
        table.carried.get(&fd).copied()
    });
    if let Some((_, bytes)) = carried.filter(|(cookie, _)| tcp::cookie(fd) == Some(*cookie)) {
        counters::add_to_tcp_info(info, bytes);
    }
}

/// The daemon's check of the path borrows these for a moment.
fn is_keepalive(level: c_int, name: c_int) -> bool {
    matches!(
        (level, name),
        (libc::SOL_SOCKET, libc::SO_KEEPALIVE) | (libc::SOL_TCP, libc::TCP_KEEPIDLE)
    )
}

fn with_own_keepalive(fd: Fd, call: impl Fn() -> c_int) -> c_int {
    let outcome = with_guard(fd, |guard| {
        let _locked = guard.end.recall_lock.lock_within(std::time::Duration::from_millis(100));
        guard.end.end_path_check(fd);
        super::from_c(call() as isize)
    });
    outcome.map_or_else(&call, |outcome| super::to_c(|| outcome) as c_int)
}

hooks!(
    // The third argument arrives where a named one would, on every Linux ABI that we support.
    #[also(fcntl64, __fcntl)]
    fn fcntl(next: Next, fd: Fd, command: c_int, argument: usize) -> c_int {
        match command {
            _ if !table::knows(fd) => next(),
            libc::F_DUPFD | libc::F_DUPFD_CLOEXEC => duplicating(fd, None, next),
            libc::F_SETFD if argument as c_int & libc::FD_CLOEXEC == 0 => handed_on(fd, next()),
            libc::F_SETFL if argument as c_int & libc::O_ASYNC == 0 => {
                set_nonblocking(fd, next(), argument as c_int & libc::O_NONBLOCK != 0)
            }
            libc::F_SETFL => changed(fd, next(), true),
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
            libc::FIOASYNC => return changed(fd, result, true),
            libc::FIONREAD => ask(fd, |guard| guard.available() as c_int),
            libc::TIOCOUTQ | SIOCOUTQNSD => {
                ask(fd, |guard| argument.read_unaligned().saturating_add(guard.unsent() as c_int))
            }
            _ => None,
        };
        answer.inspect(|answer| argument.write_unaligned(*answer));
        result
    }

    fn setsockopt(
        next: Next,
        fd: Fd,
        level: c_int,
        name: c_int,
        value: *const c_void,
        length: socklen_t,
    ) -> c_int {
        let acts_on_bytes =
            options::KERNEL_OPTIONS.iter().any(|option| (option.0, option.1) == (level, name));
        match (level, name) {
            _ if acts_on_bytes => changed(fd, next(), true),
            _ if is_keepalive(level, name) => with_own_keepalive(fd, next),
            (libc::SOL_SOCKET, libc::SO_RCVTIMEO | libc::SO_SNDTIMEO)
            | (libc::SOL_TCP, libc::TCP_INQ) => changed(fd, next(), false),
            (libc::SOL_SOCKET, libc::SO_SNDBUF) | (libc::SOL_TCP, libc::TCP_NOTSENT_LOWAT) => {
                // Unread bytes might not fit in the buffer afterwards.
                with_guard(fd, |guard| {
                    if level == libc::SOL_SOCKET && guard.unsent() > 0 {
                        guard.leave(Reason::PeerUnread);
                    }
                });
                let result = next();
                with_guard(fd, |guard| {
                    let linked = guard.linked.filter(|_| guard.end.outbound() == Outbound::Ring)?;
                    tcp::info(fd).map(|info| guard.measure_window(linked, &info))
                });
                result
            }
            _ => next(),
        }
    }

    fn getsockopt(
        next: Next,
        fd: Fd,
        level: c_int,
        name: c_int,
        value: *mut c_void,
        length: *mut socklen_t,
    ) -> c_int {
        match (level, name) {
            _ if !table::knows(fd) || signals::is_deferring() => next(),
            _ if is_keepalive(level, name) => with_own_keepalive(fd, next),
            (libc::SOL_SOCKET, libc::SO_ERROR) => {
                let error = ask(fd, |guard| guard.take_error().err()).flatten();
                let result = next();
                if let Some(error) =
                    error.filter(|_| result == 0 && *length as usize >= size_of::<c_int>())
                {
                    value.cast::<c_int>().write_unaligned(error.raw_os_error());
                }
                result
            }
            (libc::SOL_TCP, libc::TCP_INFO) => {
                let result = next();
                if result == 0 && *length > 0 {
                    let info = std::slice::from_raw_parts_mut(value.cast(), *length as usize);
                    amend_tcp_info(fd, info);
                }
                result
            }
            _ => next(),
        }
    }
);
