//! Waking a sleeper in another process, of any user.
//!
//! A waker is a datagram socket with a random abstract name. It can be polled beside any other
//! descriptor, takes no descriptor in those who wake it, and needs neither a daemon nor a file
//! system. Anybody can knock, which only makes its owner look.

use std::fmt::Arguments;
use std::io::Write;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::{Errno, Result};
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType};
use softib_shm::Subscriber;

/// Changes with the layout of a link, or the rules for it, so that other releases do not meet.
const REVISION: u32 = 1;

/// An abstract name of SDP's.
pub fn name(rest: Arguments) -> Result<SocketAddrUnix> {
    let mut name = [0; 64];
    let mut room = &mut name[..];
    write!(room, "softib-sdp{REVISION}-{rest}").map_err(|_| Errno::NAMETOOLONG)?;
    let left = room.len();
    SocketAddrUnix::new_abstract_name(&name[..name.len() - left])
}

/// Opens a non-blocking Unix socket.
pub fn unix_socket(kind: SocketType) -> Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    rustix::net::socket_with(AddressFamily::UNIX, kind, flags, None)
}

/// A random number other than zero.
pub fn random() -> u64 {
    let mut bytes = [0; 8];
    let _ = rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::NONBLOCK);
    // Early in the boot there may be none.
    let time = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    (u64::from_ne_bytes(bytes) ^ (time.tv_nsec as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15)).max(2)
}

/// A new waker's socket, and its number.
pub fn open() -> Result<(OwnedFd, u64)> {
    let socket = unix_socket(SocketType::DGRAM)?;
    let waker = (random() >> (u64::BITS - Subscriber::WAKER_BITS)).max(1);
    rustix::net::bind(&socket, &name(format_args!("waker-{waker:x}"))?)?;
    Ok((socket, waker))
}

/// Sends a sleeper its key. If its queue is full, it looks at everything anyway.
#[cold]
pub fn knock(from: BorrowedFd, sleeper: Subscriber) {
    let Ok(name) = name(format_args!("waker-{:x}", sleeper.waker)) else { return };
    let flags = SendFlags::NOSIGNAL | SendFlags::DONTWAIT;
    let send =
        |from: BorrowedFd| rustix::net::sendto(from, &sleeper.key.to_ne_bytes(), flags, &name);
    // Datagrams that others have yet to read count against the socket that sent them.
    if send(from).is_err_and(|error| error != Errno::CONNREFUSED) {
        let _ = unix_socket(SocketType::DGRAM).and_then(|fresh| send(fresh.as_fd()));
    }
}

/// The key of the next knock.
pub fn take_key(socket: impl AsFd) -> Option<u32> {
    let mut key = [0; 4];
    rustix::net::recv(socket, &mut key, RecvFlags::DONTWAIT).ok()?;
    Some(u32::from_ne_bytes(key))
}
