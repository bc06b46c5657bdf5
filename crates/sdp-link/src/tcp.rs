//! The kernel's side of a connection, through inline system calls: no hook, and no cancellation.

use std::ffi::{c_int, c_long, c_short};
use std::net::SocketAddr;
use std::os::fd::{BorrowedFd, RawFd};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::{Errno, Result};
use rustix::net::sockopt;

/// What `poll` reports of a FIN or a reset.
pub const ENDED: c_short = libc::POLLRDHUP | libc::POLLHUP | libc::POLLERR;
pub const ESTABLISHED: u8 = 1;
pub const SYN_SENT: u8 = 2;
pub const FIN_WAIT: [u8; 2] = [4, 5];
pub const CLOSED: u8 = 7;
pub const CLOSE_WAIT: u8 = 8;
pub const LISTEN: u8 = 10;

/// Offsets in `struct tcp_info`.
pub mod field {
    pub const SEND_MSS: usize = 16;
    pub const LAST_DATA_SENT: usize = 44;
    pub const LAST_DATA_RECEIVED: usize = 52;
    pub const LAST_ACK_RECEIVED: usize = 56;
    pub const BYTES_ACKED: usize = 120;
    pub const BYTES_RECEIVED: usize = 128;
    pub const NOT_SENT: usize = 144;
    pub const BYTES_SENT: usize = 200;
    pub const BYTES_RETRANSMITTED: usize = 208;
}

/// A number that is not open makes calls fail, which is all that can happen.
#[inline]
pub fn borrow(fd: RawFd) -> BorrowedFd<'static> {
    // SAFETY: see above.
    unsafe { BorrowedFd::borrow_raw(if fd < 0 { RawFd::MAX } else { fd }) }
}

/// Makes a system call without libc, and so without any hook.
///
/// # Safety
/// As for that system call.
#[inline]
pub unsafe fn system_call(number: c_long, [a, b, c, d, e]: [usize; 5]) -> Result<usize> {
    // SAFETY: the caller's promise.
    match unsafe { syscalls::raw::syscall5(number as usize, a, b, c, d, e) } as isize {
        error @ -4095..0 => Err(Errno::from_raw_os_error(-error as i32)),
        result => Ok(result as usize),
    }
}

/// An option of `N` bytes. `None` also if the kernel's form of it is shorter.
#[inline]
fn option_bytes<const N: usize>(fd: RawFd, level: c_int, name: c_int) -> Option<[u8; N]> {
    let (mut value, mut length) = ([0; N], N as libc::socklen_t);
    let (value_at, length_at) = (value.as_mut_ptr() as usize, (&raw mut length) as usize);
    let arguments = [fd as usize, level as usize, name as usize, value_at, length_at];
    // SAFETY: the buffer has the length given.
    unsafe { system_call(libc::SYS_getsockopt, arguments) }.ok()?;
    (length as usize == N).then_some(value)
}

pub fn option(fd: RawFd, level: c_int, name: c_int) -> Option<c_int> {
    option_bytes(fd, level, name).map(c_int::from_ne_bytes)
}

/// The kernel's name for a socket, which it never gives to another.
pub fn cookie(fd: RawFd) -> Option<u64> {
    sockopt::socket_cookie(borrow(fd)).ok()
}

/// What matters here of `struct tcp_info`.
pub struct Info {
    pub state: u8,
    pub unanswered_probes: u8,
    segment: u32,
    /// By the program, whether or not they have left.
    pub bytes_written: u64,
    /// A FIN counts as one.
    pub bytes_received: u64,
}

impl Info {
    pub fn can_send(&self) -> bool {
        matches!(self.state, ESTABLISHED | CLOSE_WAIT)
    }
}

/// Reads a socket's TCP_INFO. `None` before Linux 4.19.
pub fn info(fd: RawFd) -> Option<Info> {
    let bytes: [u8; 216] = option_bytes(fd, libc::SOL_TCP, libc::TCP_INFO)?;
    let narrow = |offset: usize| bytes[offset..].first_chunk().copied().map(u32::from_ne_bytes);
    let wide = |offset: usize| bytes[offset..].first_chunk().copied().map(u64::from_ne_bytes);
    let sent = wide(field::BYTES_SENT)? - wide(field::BYTES_RETRANSMITTED)?;
    Some(Info {
        state: bytes[0],
        unanswered_probes: bytes[3],
        segment: narrow(field::SEND_MSS)?,
        bytes_written: sent + u64::from(narrow(field::NOT_SENT)?),
        bytes_received: wide(field::BYTES_RECEIVED)?,
    })
}

pub fn unread(fd: RawFd) -> u64 {
    rustix::io::ioctl_fionread(borrow(fd)).unwrap_or(0)
}

/// The kernel's account, and how many bytes have been read by it, whoever read them.
pub fn consumed(fd: RawFd) -> Option<(Info, u64)> {
    let mut before = info(fd)?;
    loop {
        let waiting = unread(fd);
        let after = info(fd)?;
        // Only a buffer's worth can arrive before this holds.
        if (after.bytes_received, after.state) == (before.bytes_received, before.state) {
            let is_open = after.state == ESTABLISHED || FIN_WAIT.contains(&after.state);
            let fin = u64::from(!is_open && after.state != CLOSED);
            let consumed = after.bytes_received.saturating_sub(waiting + fin);
            return Some((after, consumed));
        }
        before = after;
    }
}

/// How many bytes TCP is sure to take when its send buffer is empty and the peer reads nothing.
pub fn capacity(fd: RawFd, info: &Info) -> u32 {
    /// What the kernel charges for each segment, beside its payload.
    const OVERHEAD: u64 = 1024;
    let buffer = option(fd, libc::SOL_SOCKET, libc::SO_SNDBUF).unwrap_or(0) as u64;
    let segment = u64::from(info.segment);
    let capacity = (buffer * 7 / 8 * segment / (segment + OVERHEAD)) as u32;
    match option(fd, libc::SOL_TCP, libc::TCP_NOTSENT_LOWAT) {
        Some(limit @ 1..) => capacity.min(limit as u32),
        _ => capacity,
    }
}

/// The socket's [`capacity`], less what its send buffer holds now.
pub fn room(fd: RawFd, info: &Info) -> u32 {
    let mut queued = 0u32;
    let arguments = [fd as usize, libc::TIOCOUTQ as usize, (&raw mut queued) as usize, 0, 0];
    // SAFETY: the request fills one integer.
    let _ = unsafe { system_call(libc::SYS_ioctl, arguments) };
    capacity(fd, info).saturating_sub(queued)
}

/// The events that the kernel has for a socket now.
pub fn poll(fd: RawFd) -> c_short {
    let (fd, all) = (borrow(fd), PollFlags::all() - PollFlags::NVAL);
    let mut polled = [PollFd::new(&fd, all)];
    let _ =
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut polled, Some(&Timespec::default())));
    polled[0].revents().bits() as c_short
}

/// Sends what Nagle's rule or a cork holds back, as setting TCP_NODELAY does.
pub fn flush(fd: RawFd) {
    let before = sockopt::tcp_nodelay(borrow(fd)).unwrap_or(true);
    let _ = sockopt::set_tcp_nodelay(borrow(fd), true);
    if !before {
        let _ = sockopt::set_tcp_nodelay(borrow(fd), false);
    }
}

/// Runs `send` with TCP_NOTSENT_LOWAT out of the way, whether the program or a sysctl has set it.
pub fn without_unsent_limit<R>(fd: RawFd, send: impl FnOnce() -> R) -> R {
    let set = |value: c_int| {
        let (level, name) = (libc::SOL_TCP as usize, libc::TCP_NOTSENT_LOWAT as usize);
        let arguments = [fd as usize, level, name, (&raw const value) as usize, size_of::<c_int>()];
        // SAFETY: the kernel reads one integer.
        let _ = unsafe { system_call(libc::SYS_setsockopt, arguments) };
    };
    let before = option(fd, libc::SOL_TCP, libc::TCP_NOTSENT_LOWAT).unwrap_or(0);
    set(c_int::MAX);
    let result = send();
    set(before);
    result
}

/// Sends a reset, and leaves ECONNRESET for the program. One that is over stays as it is.
pub fn abort(fd: RawFd) {
    if info(fd).is_some_and(|info| info.state != CLOSED) {
        let _ = rustix::net::connect_unspec(borrow(fd));
    }
}

/// The address with IPv4 never in IPv6's form.
pub fn canonical(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(address.ip().to_canonical(), address.port())
}

pub fn local_address(fd: RawFd) -> Option<SocketAddr> {
    rustix::net::getsockname(borrow(fd)).ok()?.try_into().ok().map(canonical)
}

pub fn peer_address(fd: RawFd) -> Option<SocketAddr> {
    rustix::net::getpeername(borrow(fd)).ok()??.try_into().ok().map(canonical)
}
