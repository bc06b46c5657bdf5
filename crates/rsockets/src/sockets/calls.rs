//! The exports that make, connect and close rsockets.

use std::ffi::c_int;

use libc::{sockaddr, socklen_t};
use rustix::io::Errno;
use rustix::net::SocketFlags;
use softib_abi::AF_IB;

use super::buffers::{read_address, write_address};
use super::socket::Socket;
use super::{Table, blocking_export, export};

#[unsafe(no_mangle)]
pub extern "C" fn rsocket(family: c_int, kind: c_int, protocol: c_int) -> c_int {
    export(|| {
        let flags = kind & (libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC);
        let is_stream = match (kind & !flags, protocol) {
            (libc::SOCK_STREAM, 0 | libc::IPPROTO_TCP) => true,
            (libc::SOCK_DGRAM, 0 | libc::IPPROTO_UDP) => false,
            _ => return Err(Errno::PROTONOSUPPORT),
        };
        if !matches!((family, is_stream), (libc::AF_INET | libc::AF_INET6, _) | (AF_IB, true)) {
            return Err(Errno::AFNOSUPPORT);
        }
        Table::add(Socket::open(family, is_stream, SocketFlags::from_bits_retain(flags as _))?)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rbind(
    number: c_int,
    address: *const sockaddr,
    length: socklen_t,
) -> c_int {
    // SAFETY: the caller passes an address of that length.
    export(|| Table::find(number)?.bind(&unsafe { read_address(address, length) }?).map(|()| 0))
}

#[unsafe(no_mangle)]
pub extern "C" fn rlisten(number: c_int, backlog: c_int) -> c_int {
    export(|| Table::find(number)?.listen(backlog).map(|()| 0))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn raccept(number: c_int, out: *mut sockaddr, room: *mut socklen_t) -> c_int {
    blocking_export(|| {
        let socket = Table::lend(number, |listener| listener.accept())?;
        // SAFETY: the caller passes that much room, or none.
        unsafe { write_address(socket.name(true).ok(), out, room) };
        Table::add(socket)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rconnect(
    number: c_int,
    peer: *const sockaddr,
    length: socklen_t,
) -> c_int {
    blocking_export(|| {
        Table::lend(number, |socket| {
            // SAFETY: the caller passes an address of that length.
            socket.connect(&unsafe { read_address(peer, length) }?).map(|()| 0)
        })
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn rshutdown(number: c_int, how: c_int) -> c_int {
    export(|| {
        let socket = Table::find(number)?;
        if ![libc::SHUT_RD, libc::SHUT_WR, libc::SHUT_RDWR].contains(&how) {
            return Err(Errno::INVAL);
        }
        socket.shut_down(how != libc::SHUT_WR, how != libc::SHUT_RD).map(|()| 0)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn rclose(number: c_int) -> c_int {
    export(|| {
        Table::remove(number)?.close();
        Ok(0)
    })
}

/// # Safety
/// Each pointer is null or valid, and `out` has `*room` bytes.
unsafe fn name(number: c_int, of_peer: bool, out: *mut sockaddr, room: *mut socklen_t) -> c_int {
    export(|| {
        let address = Table::find(number)?.name(of_peer)?;
        if out.is_null() || room.is_null() {
            return Err(Errno::FAULT);
        }
        // SAFETY: the caller's promise.
        unsafe { write_address(Some(address), out, room) };
        Ok(0)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rgetsockname(
    number: c_int,
    out: *mut sockaddr,
    room: *mut socklen_t,
) -> c_int {
    // SAFETY: the caller passes that much room.
    unsafe { name(number, false, out, room) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rgetpeername(
    number: c_int,
    out: *mut sockaddr,
    room: *mut socklen_t,
) -> c_int {
    // SAFETY: the caller passes that much room.
    unsafe { name(number, true, out, room) }
}
