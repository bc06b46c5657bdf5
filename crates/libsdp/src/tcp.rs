//! The kernel's side of a connection, through raw system calls: no hook, and no cancellation.

use std::ffi::{c_int, c_short};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::BorrowedFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::net::sockopt::{self, Timeout};
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use softib_sdp_link::{End, flag};

use crate::{Fd, Result, errno, last_error};

/// What `poll` reports of a FIN or a reset.
pub const ENDED: c_short = libc::POLLRDHUP | libc::POLLHUP | libc::POLLERR;
pub const ESTABLISHED: u8 = 1;
pub const SYN_SENT: u8 = 2;
pub const CLOSED: u8 = 7;
const FIN_WAIT: [u8; 2] = [4, 5];
const SO_BUF_LOCK: c_int = 72;

/// A number that is not open makes calls fail, which is all that can happen.
pub fn borrow(fd: Fd) -> BorrowedFd<'static> {
    // SAFETY: see above.
    unsafe { BorrowedFd::borrow_raw(if fd < 0 { Fd::MAX } else { fd }) }
}

/// # Safety
/// As for that system call.
pub unsafe fn system_call(number: libc::c_long, [a, b, c, d, e]: [usize; 5]) -> Result<usize> {
    let next =
        next!(syscall as unsafe extern "C" fn(libc::c_long, ...) -> isize).ok_or(Errno::NOSYS)?;
    errno::preserved(|| {
        // SAFETY: the caller's promise.
        usize::try_from(unsafe { next(number, a, b, c, d, e) }).map_err(|_| last_error())
    })
}

/// An option made of integers. `None` also if the kernel's form of it is shorter.
fn option<const N: usize>(fd: Fd, level: c_int, name: c_int) -> Option<[u32; N]> {
    let (mut value, mut length) = ([0; N], (N * size_of::<u32>()) as libc::socklen_t);
    let arguments = [
        fd as usize,
        level as usize,
        name as usize,
        value.as_mut_ptr() as usize,
        (&raw mut length) as usize,
    ];
    // SAFETY: the buffer has the length given.
    unsafe { system_call(libc::SYS_getsockopt, arguments) }.ok()?;
    (length as usize == size_of_val(&value)).then_some(value)
}

pub fn inode(fd: Fd) -> Option<u64> {
    rustix::fs::fstat(borrow(fd)).ok().map(|status| status.st_ino)
}

pub fn is_tcp(fd: Fd) -> bool {
    option(fd, libc::SOL_SOCKET, libc::SO_PROTOCOL) == Some([libc::IPPROTO_TCP as u32])
}

/// Options that act on the bytes, and so cannot follow them onto SDP, unless they have this value.
pub const KERNEL_OPTIONS: [(c_int, c_int, c_int); 10] = [
    (libc::SOL_SOCKET, libc::SO_RCVLOWAT, 1),
    (libc::SOL_SOCKET, libc::SO_PEEK_OFF, -1),
    (libc::SOL_SOCKET, libc::SO_ZEROCOPY, 0),
    (libc::SOL_SOCKET, libc::SO_TIMESTAMP, 0),
    (libc::SOL_SOCKET, libc::SO_TIMESTAMPNS, 0),
    (libc::SOL_SOCKET, libc::SO_TIMESTAMPING, 0),
    (libc::SOL_TCP, libc::TCP_ULP, 0),
    (libc::SOL_TCP, libc::TCP_INQ, 0),
    (libc::SOL_TCP, libc::TCP_REPAIR, 0),
    (libc::SOL_TCP, libc::TCP_FASTOPEN_CONNECT, 0),
];

/// Set once this process has touched one of those. Until then a hurried caller need not ask.
pub static USES_KERNEL_OPTIONS: AtomicBool = AtomicBool::new(false);

pub fn needs_kernel(fd: Fd) -> bool {
    let differs = |&(level, name, plain)| {
        option(fd, level, name).is_some_and(|[value]| value as c_int != plain)
    };
    let status = rustix::fs::fcntl_getfl(borrow(fd));
    KERNEL_OPTIONS.iter().any(differs)
        || status.is_ok_and(|flags| flags.contains(rustix::fs::OFlags::ASYNC))
}

pub fn is_nonblocking(fd: Fd) -> bool {
    rustix::fs::fcntl_getfl(borrow(fd))
        .is_ok_and(|flags| flags.contains(rustix::fs::OFlags::NONBLOCK))
}

/// Copies into the end what every call would otherwise have to ask the kernel.
pub fn mirror_settings(fd: Fd, end: &End) {
    end.set_flag(flag::NONBLOCKING, is_nonblocking(fd));
    end.set_flag(flag::URGENT_INLINE, sockopt::socket_oobinline(borrow(fd)) == Ok(true));
    for (kept, which) in end.timeouts.iter().zip([Timeout::Recv, Timeout::Send]) {
        let timeout = sockopt::socket_timeout(borrow(fd), which).ok().flatten();
        kept.store(timeout.map_or(0, |timeout| timeout.as_micros() as u64), Relaxed);
    }
    const F_GETOWN_EX: usize = 16;
    const F_OWNER_PGRP: c_int = 2;
    let mut owner: [c_int; 2] = [0; 2];
    // SAFETY: that is the struct which the command fills.
    let _ = unsafe {
        system_call(libc::SYS_fcntl, [fd as usize, F_GETOWN_EX, owner.as_mut_ptr() as usize, 0, 0])
    };
    end.owner.store(if owner[0] == F_OWNER_PGRP { -owner[1] } else { owner[1] } as u32, Relaxed);
}

/// How many bytes TCP would take before a write blocks, if the program has limited that.
pub fn chosen_window(fd: Fd) -> Option<u32> {
    const PEERS_BUFFER: u32 = 128 << 10;
    option(fd, libc::SOL_SOCKET, SO_BUF_LOCK).filter(|[locks]| locks & 1 != 0)?;
    option(fd, libc::SOL_SOCKET, libc::SO_SNDBUF).map(|[size]| size.saturating_add(PEERS_BUFFER))
}

pub struct Info {
    pub state: u8,
    /// By the program, whether or not they have left.
    pub bytes_written: u64,
    bytes_received: u64,
    /// Whether any segment has been sent again, a SYN included.
    pub has_repeated: bool,
    /// For a listener.
    pub backlog: u32,
}

/// `None` before Linux 4.19.
pub fn info(fd: Fd) -> Option<Info> {
    let words: [u32; 54] = option(fd, libc::SOL_TCP, libc::TCP_INFO)?;
    let wide = |offset: usize| {
        let halves = [words[offset / 4], words[offset / 4 + 1]].map(u32::to_ne_bytes);
        u64::from_ne_bytes(halves.as_flattened().try_into().unwrap_or_default())
    };
    // tcpi_bytes_sent, less tcpi_bytes_retrans, plus tcpi_notsent_bytes; and tcpi_bytes_received.
    let bytes_written = wide(200) - wide(208) + u64::from(words[144 / 4]);
    // tcpi_total_retrans and tcpi_sacked.
    let (has_repeated, backlog) = (words[100 / 4] > 0, words[28 / 4]);
    Some(Info {
        state: words[0].to_ne_bytes()[0],
        bytes_written,
        bytes_received: wide(128),
        has_repeated,
        backlog,
    })
}

pub fn unread(fd: Fd) -> u64 {
    rustix::io::ioctl_fionread(borrow(fd)).unwrap_or(0)
}

/// All that has been received and not read, with a FIN as one byte. FIONREAD stops at the urgent
/// mark. Something must be there, or the peek would take the socket's error.
#[cold]
fn queued(fd: Fd) -> Option<u64> {
    let [before] = option(fd, libc::SOL_TCP, libc::TCP_INQ)?;
    let ask = |on: u32| {
        let (level, name) = (libc::SOL_TCP as usize, libc::TCP_INQ as usize);
        let arguments = [fd as usize, level, name, (&raw const on) as usize, size_of_val(&on)];
        // SAFETY: the value has the length given.
        unsafe { system_call(libc::SYS_setsockopt, arguments) }.ok()
    };
    ask(1)?;
    let mut control = [0u64; 32];
    // SAFETY: zeroes are an empty header, and the kernel fills the control data with whole messages.
    unsafe {
        let mut header: libc::msghdr = std::mem::zeroed();
        (header.msg_control, header.msg_controllen) =
            (control.as_mut_ptr().cast(), size_of_val(&control));
        let flags = (libc::MSG_PEEK | libc::MSG_DONTWAIT) as usize;
        let peeked =
            system_call(libc::SYS_recvmsg, [fd as usize, (&raw mut header) as usize, flags, 0, 0]);
        ask(before);
        peeked.ok()?;
        let first = libc::CMSG_FIRSTHDR(&header).as_ref();
        std::iter::successors(first, |message| libc::CMSG_NXTHDR(&header, *message).as_ref())
            .find(|message| {
                (message.cmsg_level, message.cmsg_type) == (libc::SOL_TCP, libc::TCP_CM_INQ)
            })
            .map(|message| libc::CMSG_DATA(message).cast::<u32>().read_unaligned().into())
    }
}

/// How many of the first `total` bytes the program has yet to read. The kernel's counts also cover
/// reads that no hook saw, and those of a process that died in one.
pub fn left_of(fd: Fd, total: u64) -> u64 {
    while let Some(before) = info(fd).filter(|_| total > 0) {
        let exact = (before.bytes_received > total).then(|| queued(fd)).flatten();
        let waiting = exact.unwrap_or_else(|| unread(fd));
        if info(fd).is_some_and(|after| {
            (after.bytes_received, after.state) == (before.bytes_received, before.state)
        }) {
            // A FIN counts as a byte, but not for FIONREAD.
            let open = before.state == ESTABLISHED || FIN_WAIT.contains(&before.state);
            let received = before.bytes_received
                - u64::from(exact.is_none() && !open && before.bytes_received > total);
            return total.saturating_sub(received.saturating_sub(waiting));
        }
    }
    0
}

pub fn poll(fd: Fd) -> c_short {
    let (fd, all) = (borrow(fd), PollFlags::all() - PollFlags::NVAL);
    let mut polled = [PollFd::new(&fd, all)];
    let _ =
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut polled, Some(&Timespec::default())));
    polled[0].revents().bits() as c_short
}

pub fn canonical(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(address.ip().to_canonical(), address.port())
}

pub fn local_address(fd: Fd) -> Option<SocketAddr> {
    rustix::net::getsockname(borrow(fd)).ok()?.try_into().ok().map(canonical)
}

pub fn peer_address(fd: Fd) -> Option<SocketAddr> {
    rustix::net::getpeername(borrow(fd)).ok()??.try_into().ok().map(canonical)
}

/// Sends a reset, and leaves ECONNRESET for the program. One that is over stays as it is.
pub fn abort(fd: Fd) {
    if info(fd).is_none_or(|info| info.state != CLOSED) {
        let _ = rustix::net::connect_unspec(borrow(fd));
    }
}

/// Makes a `connect` fail as for a closed port, which a non-blocking socket learns of by polling.
pub fn refuse(fd: Fd, asked: SocketAddr) -> Errno {
    let (family, host): (_, IpAddr) = match asked {
        SocketAddr::V4(_) => (AddressFamily::INET, Ipv4Addr::LOCALHOST.into()),
        SocketAddr::V6(_) => (AddressFamily::INET6, Ipv6Addr::LOCALHOST.into()),
    };
    let connect_to_closed_port = || {
        let closed =
            rustix::net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
        rustix::net::bind(&closed, &SocketAddr::new(host, 0))?;
        rustix::net::connect(borrow(fd), &rustix::net::getsockname(&closed)?)
    };
    match connect_to_closed_port() {
        Err(Errno::INPROGRESS) => Errno::INPROGRESS,
        _ => Errno::CONNREFUSED,
    }
}
