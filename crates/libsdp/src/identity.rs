//! Naming a connection by its two kernel sockets. Its addresses may be reused, but never a cookie.

use std::net::{IpAddr, SocketAddr};

use rustix::net::netlink::SOCK_DIAG;
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};
use zerocopy::byteorder::network_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{Fd, tcp};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const ANY_COOKIE: [u32; 2] = [u32::MAX; 2];
const LISTEN: u8 = 10;

/// `struct nlmsghdr`
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    length: u32,
    kind: u16,
    flags: u16,
    sequence_and_port: [u32; 2],
}

/// `struct inet_diag_sockid`, with the socket's own end first.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct SocketId {
    ports: [U16; 2],
    hosts: [[u8; 16]; 2],
    interface: u32,
    cookie: [u32; 2],
}

/// `struct inet_diag_req_v2`
#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct Question {
    header: Header,
    family: u8,
    protocol: u8,
    extensions: u16,
    states: u32,
    id: SocketId,
}

/// The start of `struct inet_diag_msg`.
#[derive(FromBytes)]
#[repr(C)]
struct Answer {
    header: Header,
    _family: u8,
    state: u8,
    _timer: u16,
    id: SocketId,
}

pub fn cookie(fd: Fd) -> Option<u64> {
    rustix::net::sockopt::socket_cookie(tcp::borrow(fd)).ok()
}

/// The cookie of the socket at the other end of a connection, if that is in this network namespace.
pub fn peer_cookie(fd: Fd, [local, peer]: [SocketAddr; 2]) -> Option<u64> {
    let bytes = |host| match host {
        IpAddr::V4(host) => (u128::from(host.to_bits()) << 96).to_be_bytes(),
        IpAddr::V6(host) => host.octets(),
    };
    let question = Question {
        header: Header {
            length: size_of::<Question>() as u32,
            kind: SOCK_DIAG_BY_FAMILY,
            flags: libc::NLM_F_REQUEST as u16,
            sequence_and_port: [0; 2],
        },
        family: if peer.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 } as u8,
        protocol: libc::IPPROTO_TCP as u8,
        extensions: 0,
        states: u32::MAX,
        id: SocketId {
            ports: [peer.port().into(), local.port().into()],
            hosts: [bytes(peer.ip()), bytes(local.ip())],
            interface: 0,
            cookie: ANY_COOKIE,
        },
    };
    let (family, flags) = (AddressFamily::NETLINK, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK);
    let kernel =
        rustix::net::socket_with(family, SocketType::DGRAM, flags, Some(SOCK_DIAG)).ok()?;
    rustix::net::send(&kernel, question.as_bytes(), SendFlags::empty()).ok()?;
    let mut buffer = [0; size_of::<Answer>()];
    let (length, _) = rustix::net::recv(&kernel, &mut buffer, RecvFlags::empty()).ok()?;
    let answer = Answer::read_from_bytes(&buffer[..length]).ok()?;
    let [low, high] = answer.id.cookie.map(u64::from);
    // While our own socket lives, no other connection can have these addresses.
    let is_alive = tcp::info(fd).is_some_and(|info| info.state != tcp::CLOSED);
    let is_peer = answer.header.kind == SOCK_DIAG_BY_FAMILY && answer.state != LISTEN && is_alive;
    is_peer.then_some(high << 32 | low)
}
