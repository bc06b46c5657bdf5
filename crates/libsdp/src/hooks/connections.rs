//! Making sockets and connections, and shutting them down.

use std::ffi::c_int;
use std::net::SocketAddr;
use std::ptr;

use libc::{sockaddr, sockaddr_storage, socklen_t};
use rustix::net::SocketAddrAny;
use softib_sdp_link::{EndFlags, Reason, tcp};

use super::{from_c, to_c};
use crate::socket::{Phase, Socket};
use crate::table::{self, Entry};
use crate::{
    Fd, attachment, closing, connecting, errno, escape, greeting, listening, signals, vfork,
};

/// # Safety
/// `address` is null or has `length` bytes.
unsafe fn internet_address(address: *const sockaddr, length: socklen_t) -> Option<SocketAddr> {
    let fits = (size_of::<libc::sockaddr_in>()..=size_of::<sockaddr_storage>())
        .contains(&(length as usize));
    // SAFETY: the caller's promise, and the length is one that it takes.
    let address = (fits && !address.is_null())
        .then(|| unsafe { SocketAddrAny::read(address.cast(), length) })?;
    let is_whole = address.address_family() != rustix::net::AddressFamily::INET6
        || length as usize >= size_of::<libc::sockaddr_in6>();
    is_whole.then(|| address.try_into().ok())?
}

/// # Safety
/// As for `accept4`.
unsafe fn accept_tracked(
    listener: Fd,
    address: *mut sockaddr,
    length: *mut socklen_t,
    flags: c_int,
) -> Fd {
    let next =
        next!(accept4 as unsafe extern "C" fn(Fd, *mut sockaddr, *mut socklen_t, c_int) -> Fd);
    let Some(next) = next else { return errno::fail(libc::ENOSYS, -1) };
    if table::has(listener) {
        attachment::Attachment::follow_parent();
    }
    // SAFETY: the caller's promise. We need the whole address, so the program gets a copy.
    unsafe {
        let room = length.as_ref().map(|room| *room as c_int).filter(|room| *room >= 0);
        if !address.is_null() && room.is_none() {
            return next(listener, address, length, flags);
        }
        let (mut peer, mut peer_length) =
            (std::mem::zeroed::<sockaddr_storage>(), size_of::<sockaddr_storage>() as socklen_t);
        let fd @ 0.. = next(listener, (&raw mut peer).cast(), &mut peer_length, flags) else {
            return -1;
        };
        if let Some(room) = room.filter(|_| !address.is_null()) {
            ptr::copy_nonoverlapping(
                (&raw const peer).cast::<u8>(),
                address.cast(),
                peer_length.min(room as socklen_t) as usize,
            );
            *length = peer_length;
        }
        errno::preserved(|| {
            table::forget(fd);
            if let Some(peer) = internet_address((&raw const peer).cast(), peer_length)
                && !attachment::is_refused()
            {
                listening::accepted(listener, fd, peer);
            }
        });
        fd
    }
}

hooks!(
    fn socket(next: Next, family: c_int, kind: c_int, protocol: c_int) -> Fd {
        let fd = next();
        let is_tcp = matches!(family, libc::AF_INET | libc::AF_INET6)
            && kind & !(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC) == libc::SOCK_STREAM
            && matches!(protocol, 0 | libc::IPPROTO_TCP);
        if signals::is_deferring() || vfork::is_child() {
            return fd;
        }
        if is_tcp && fd > libc::STDERR_FILENO && !attachment::is_refused() {
            let socket = Socket::new(Phase::Unconnected, EndFlags::empty());
            table::with(|table| table.set(fd, Some(Entry::Socket(socket))));
        } else {
            table::forget(fd);
        }
        fd
    }

    #[also(__connect)]
    fn connect(next: Next, fd: Fd, address: *const sockaddr, length: socklen_t) -> c_int {
        let Some(socket) = table::socket(fd) else { return next() };
        match (socket.phase(), internet_address(address, length)) {
            (Phase::Unconnected, Some(peer)) => {
                let connect = || from_c(next() as isize).map(drop);
                to_c(|| connecting::connect(fd, &socket, peer, connect).map(|()| 0)) as c_int
            }
            (Phase::Enrolled, _)
                if socket.enrolled().is_some_and(|end| greeting::is_pending(&socket, end, fd)) =>
            {
                errno::fail(libc::EALREADY, -1)
            }
            (Phase::Fresh | Phase::Enrolled, peer) => {
                // Dissolving a connection, or trying again after a failure, starts a new stream.
                let dissolves = peer.is_none()
                    && address.as_ref().is_some_and(|address| address.sa_family == 0);
                if dissolves || tcp::info(fd).is_some_and(|info| info.state == tcp::CLOSED) {
                    escape::escape(&[socket], Reason::Shutdown);
                }
                next()
            }
            _ => next(),
        }
    }

    fn listen(next: Next, fd: Fd, backlog: c_int) -> c_int {
        let Some(socket) = table::socket(fd).filter(|socket| socket.phase() == Phase::Unconnected)
        else {
            return next();
        };
        let mut outcome = Ok(0);
        errno::preserved(|| {
            listening::listen(fd, &socket, || {
                outcome = from_c(next() as isize);
                outcome.is_ok()
            });
        });
        to_c(|| outcome) as c_int
    }

    fn accept(_next: Next, listener: Fd, address: *mut sockaddr, length: *mut socklen_t) -> Fd {
        accept_tracked(listener, address, length, 0)
    }

    fn accept4(
        _next: Next,
        listener: Fd,
        address: *mut sockaddr,
        length: *mut socklen_t,
        flags: c_int,
    ) -> Fd {
        accept_tracked(listener, address, length, flags)
    }

    fn shutdown(next: Next, fd: Fd, how: c_int) -> c_int {
        let is_valid = matches!(how, libc::SHUT_RD | libc::SHUT_WR | libc::SHUT_RDWR);
        let is_done = |socket| errno::preserved(|| closing::shutdown(&socket, fd, how));
        if is_valid && table::confirmed_socket(fd).is_some_and(is_done) { 0 } else { next() }
    }
);
