//! Finding a socket by its addresses, through sock_diag. Those may be reused, but never its cookie.

use std::net::{IpAddr, SocketAddr};

use rustix::net::netlink::SOCK_DIAG;
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};
use zerocopy::byteorder::network_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const ANY_COOKIE: [u32; 2] = [u32::MAX; 2];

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

/// `struct inet_diag_msg`
#[derive(FromBytes)]
#[repr(C)]
struct Answer {
    header: Header,
    _family: u8,
    state: u8,
    _timer: u16,
    id: SocketId,
    _expiry_and_queues: [u32; 3],
    uid: u32,
    inode: u32,
}

/// A TCP socket of this network namespace.
#[derive(Clone, Copy, Debug)]
pub struct Found {
    pub cookie: u64,
    pub state: u8,
    /// `None` unless some process has it open: it may not be accepted yet, or closed.
    pub owner: Option<u32>,
}

/// The socket that has this local address and this peer, or else the listener for such a one.
pub fn look_up([local, peer]: [SocketAddr; 2]) -> Option<Found> {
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
            ports: [local.port().into(), peer.port().into()],
            hosts: [bytes(local.ip()), bytes(peer.ip())],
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
    (answer.header.kind == SOCK_DIAG_BY_FAMILY).then_some(Found {
        cookie: high << 32 | low,
        state: answer.state,
        owner: (answer.inode != 0).then_some(answer.uid),
    })
}
