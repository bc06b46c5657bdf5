//! The settings of a socket that matter to SDP. The kernel keeps them all.

use std::ffi::c_int;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::OFlags;
use rustix::net::sockopt::{self, Timeout};
use softib_sdp_link::tcp::{borrow, option};
use softib_sdp_link::{End, EndFlags};

use crate::Fd;

const SO_BUF_LOCK: c_int = 72;

pub fn is_tcp(fd: Fd) -> bool {
    option(fd, libc::SOL_SOCKET, libc::SO_PROTOCOL) == Some(libc::IPPROTO_TCP)
}

/// Options that act on the bytes, and so cannot follow them onto SDP, unless they have this value.
pub const KERNEL_OPTIONS: [(c_int, c_int, c_int); 9] = [
    (libc::SOL_SOCKET, libc::SO_RCVLOWAT, 1),
    (libc::SOL_SOCKET, libc::SO_PEEK_OFF, -1),
    (libc::SOL_SOCKET, libc::SO_TIMESTAMP, 0),
    (libc::SOL_SOCKET, libc::SO_TIMESTAMPNS, 0),
    (libc::SOL_SOCKET, libc::SO_TIMESTAMPING, 0),
    (libc::SOL_SOCKET, libc::SO_MAX_PACING_RATE, -1),
    (libc::SOL_TCP, libc::TCP_ULP, 0),
    (libc::SOL_TCP, libc::TCP_REPAIR, 0),
    (libc::SOL_TCP, libc::TCP_FASTOPEN_CONNECT, 0),
];

/// Set once this process has touched one of those. Until then a hurried caller need not ask.
pub static USES_KERNEL_OPTIONS: AtomicBool = AtomicBool::new(false);

fn has_status(fd: Fd, status: OFlags) -> bool {
    rustix::fs::fcntl_getfl(borrow(fd)).is_ok_and(|flags| flags.contains(status))
}

pub fn needs_kernel(fd: Fd) -> bool {
    let differs =
        |&(level, name, plain)| option(fd, level, name).is_some_and(|value| value != plain);
    KERNEL_OPTIONS.iter().any(differs) || has_status(fd, OFlags::ASYNC)
}

pub fn is_nonblocking(fd: Fd) -> bool {
    has_status(fd, OFlags::NONBLOCK)
}

/// Whether the program has set SO_SNDBUF.
pub fn has_chosen_buffer(fd: Fd) -> bool {
    option(fd, libc::SOL_SOCKET, SO_BUF_LOCK).is_some_and(|locks| locks & 1 != 0)
}

/// Copies into the end what every call would otherwise have to ask the kernel.
pub fn mirror(fd: Fd, end: &End) {
    end.set_flag(EndFlags::NONBLOCKING, is_nonblocking(fd));
    end.set_flag(EndFlags::TELLS_QUEUE, option(fd, libc::SOL_TCP, libc::TCP_INQ) == Some(1));
    for (kept, which) in end.timeouts.iter().zip([Timeout::Send, Timeout::Recv]) {
        let timeout = sockopt::socket_timeout(borrow(fd), which).ok().flatten();
        kept.store(timeout.map_or(0, |timeout| timeout.as_micros() as u64), Relaxed);
    }
}
