//! UDP port 4791, with batches and segmentation offloads.
//!
//! The ICRC covers IPv4's ID. An unconnected socket that forbids fragments gives 0 to each
//! datagram, and counts from 0 through the segments of one send.

use std::io::{self, IoSliceMut};
use std::mem::zeroed;
use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};

use libc::{c_int, iovec, mmsghdr};
use nix::sys::socket::sockopt::{Ipv4RecvTtl, Ipv6RecvHopLimit, UdpGroSegment, UdpGsoSegment};
use nix::sys::socket::{ControlMessageOwned, MsgFlags, MultiHeaders, RecvMsg, SockaddrStorage};
use nix::sys::socket::{recvmmsg, setsockopt};
use nix::{cmsg_space, setsockopt_impl, sockopt_impl};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::sockopt::{Ipv4PathMtuDiscovery, Ipv6PathMtuDiscovery};
use rustix::net::{AddressFamily, SendFlags, SocketAddrAny, SocketFlags, SocketType, sockopt};
use softib_control::Failure;
use softib_wire::{Gid, Grh, ROCE_PORT, icrc};

use super::frames::Frame;
use super::pacing::{Ends, Mark};

/// Linux's limits for one send.
const MOST_SEGMENTS: usize = 64;
const MOST_BYTES: usize = 65_000;
const MESSAGES_AT_ONCE: usize = 32;
const SLOT_BYTES: usize = 1 << 16;
/// The kernel cuts it down to its own limit.
const BUFFER_BYTES: usize = 8 << 20;
/// It is writable again once half empty, so this is small enough to get there within the wait.
const SEND_BUFFER_BYTES: usize = 1 << 20;
const LONGEST_WAIT: Timespec = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };
const UDP_NO_CHECK6_RX: c_int = 102;

sockopt_impl!(AcceptsNoChecksum6, SetOnly, libc::SOL_UDP, UDP_NO_CHECK6_RX, bool);

/// The UDP socket of one local address, or of one multicast group.
pub struct Socket {
    pub fd: OwnedFd,
    address: IpAddr,
    /// Until the kernel refuses them.
    may_segment: bool,
    /// About how many packets its buffer holds. A peer's is taken to be as large.
    pub capacity: u32,
}

/// A control message that holds one integer. Each message of a batch needs its own, which the
/// `sendmmsg` of nix and of rustix cannot give it.
#[repr(C)]
struct Control {
    header: libc::cmsghdr,
    value: [u8; 4],
}

impl Control {
    fn new(level: c_int, kind: c_int, bytes: &[u8]) -> Self {
        // SAFETY: zeroes are a header.
        let mut control: Self = unsafe { zeroed() };
        control.header.cmsg_len = (size_of::<libc::cmsghdr>() + bytes.len()) as _;
        control.header.cmsg_level = level;
        control.header.cmsg_type = kind;
        control.value[..bytes.len()].copy_from_slice(bytes);
        control
    }
}

/// Room for what one call receives.
pub struct Inbox {
    bytes: Vec<u8>,
    pub datagrams: Vec<Datagram>,
    /// These stay until they are taken.
    pub marks: Vec<(Ends, Mark)>,
}

/// One packet, or several of one size that the kernel has joined.
pub struct Datagram {
    pub ip: Grh,
    pub source_port: u16,
    range: Range<usize>,
    segment: usize,
}

impl Inbox {
    pub fn new() -> Self {
        Self {
            bytes: vec![0; MESSAGES_AT_ONCE * SLOT_BYTES],
            datagrams: Vec::new(),
            marks: Vec::new(),
        }
    }

    /// Sets the marks aside. The kernel may have joined them to each other, or to the end of packets.
    fn add(&mut self, mut datagram: Datagram) {
        let ends = (datagram.ip.destination.to_ip(), datagram.ip.source.to_ip());
        let last = |inbox: &Self, datagram: &Datagram| {
            let bytes =
                inbox.bytes[datagram.range.clone()].chunks(datagram.segment.max(1)).last()?;
            Some((Mark::parse(bytes)?, bytes.len()))
        };
        while let Some((mark, length)) = last(self, &datagram) {
            self.marks.push((ends, mark));
            datagram.range.end -= length;
            if datagram.range.is_empty() {
                return;
            }
        }
        self.datagrams.push(datagram);
    }

    pub fn packets(&self, datagram: &Datagram) -> impl Iterator<Item = &[u8]> {
        let bytes = &self.bytes[datagram.range.clone()];
        bytes.chunks(datagram.segment.max(1)).chain(bytes.is_empty().then_some(bytes))
    }
}

fn message(name: &SocketAddrAny, vector: &iovec, controls: &[Control]) -> mmsghdr {
    // SAFETY: zeroes are an empty header.
    let mut message: mmsghdr = unsafe { zeroed() };
    let header = &mut message.msg_hdr;
    header.msg_name = name.as_ptr().cast_mut().cast();
    header.msg_namelen = name.addr_len();
    header.msg_iov = std::ptr::from_ref(vector).cast_mut();
    header.msg_iovlen = 1;
    header.msg_control = controls.as_ptr().cast_mut().cast();
    header.msg_controllen = size_of_val(controls) as _;
    message
}

impl Socket {
    /// `None` if the machine does not have the address.
    /// A multicast group may need the index of an `interface`, and other fabrics may have it too.
    pub fn bind(address: IpAddr, interface: u32) -> Result<Option<Self>, Failure> {
        let place = match address {
            IpAddr::V4(_) => SocketAddr::new(address, ROCE_PORT),
            IpAddr::V6(address) => SocketAddrV6::new(address, ROCE_PORT, 0, interface).into(),
        };
        let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let bound =
            rustix::net::socket_with(family, SocketType::DGRAM, flags, None).and_then(|fd| {
                sockopt::set_socket_reuseaddr(&fd, address.is_multicast())?;
                rustix::net::bind(&fd, &place).map(|()| fd)
            });
        let fd = match bound {
            // The last is for a link-local address, which would need its interface named.
            Err(Errno::ADDRNOTAVAIL | Errno::AFNOSUPPORT | Errno::INVAL) => return Ok(None),
            Err(Errno::ADDRINUSE) => {
                let cause = format!(
                    "UDP port {ROCE_PORT} of {address} is in use, by another fabric or by the kernel's Soft-RoCE \
                     (`ss -uanp sport {ROCE_PORT}` shows which): join that fabric with --fabric, stop it with \
                     `softib down` or `rmmod rdma_rxe`, or use another --addr"
                );
                return Err(Failure::new(libc::EADDRINUSE, cause));
            }
            other => other?,
        };
        sockopt::set_socket_recv_buffer_size(&fd, BUFFER_BYTES)?;
        sockopt::set_socket_send_buffer_size(&fd, SEND_BUFFER_BYTES)?;
        let capacity = (sockopt::socket_recv_buffer_size(&fd)? / (16 << 10)).clamp(24, 512) as u32;
        // The fabric's own members of a group have had their copy, so multicast does not loop.
        if address.is_ipv4() {
            sockopt::set_ip_mtu_discover(&fd, Ipv4PathMtuDiscovery::PROBE)?;
            let _ = sockopt::set_ip_multicast_loop(&fd, false);
            let _ = sockopt::set_ip_recvtos(&fd, true);
            let _ = setsockopt(&fd, Ipv4RecvTtl, &true);
        } else {
            sockopt::set_ipv6_mtu_discover(&fd, Ipv6PathMtuDiscovery::PROBE)?;
            let _ = sockopt::set_ipv6_multicast_loop(&fd, false);
            let _ = sockopt::set_ipv6_recvtclass(&fd, true);
            let _ = setsockopt(&fd, Ipv6RecvHopLimit, &true);
            // RoCE adapters send no UDP checksum.
            let _ = setsockopt(&fd, AcceptsNoChecksum6, &true);
        }
        let _ = setsockopt(&fd, UdpGroSegment, &true);
        let may_segment = setsockopt(&fd, UdpGsoSegment, &0).is_ok();
        Ok(Some(Self { fd, address, may_segment, capacity }))
    }

    /// Has a group's socket get what comes through the interface that has the address `own`.
    pub fn join(&self, own: IpAddr, interface: u32) -> Result<(), Failure> {
        let joined = match (self.address, own) {
            (IpAddr::V4(group), IpAddr::V4(own)) => {
                sockopt::set_ip_add_membership(&self.fd, &group, &own)
            }
            (IpAddr::V6(group), _) => sockopt::set_ipv6_add_membership(&self.fd, &group, interface),
            _ => Err(Errno::INVAL),
        };
        if joined == Err(Errno::ADDRINUSE) { Ok(()) } else { Ok(joined?) }
    }

    /// IPv4 finds the interface for multicast from the source address, but IPv6 does not.
    pub fn multicast_through(&self, interface: u32) {
        if self.address.is_ipv6() {
            let _ = sockopt::set_ipv6_multicast_if(&self.fd, interface);
        }
    }

    /// Sends `frames`, and gives how many of them the kernel did not take.
    pub fn send(&mut self, mut frames: &[Frame], bytes: &mut [u8], may_segment: bool) -> usize {
        let mut unsent = 0;
        let mut may_wait = true;
        while !frames.is_empty() {
            let mut rest = frames;
            let most = if may_segment && self.may_segment { MOST_SEGMENTS } else { 1 };
            let next_group = || rest.split_off(..group_length(rest, most)?);
            let groups: Vec<_> = std::iter::from_fn(next_group).take(MESSAGES_AT_ONCE).collect();
            self.toggle_ids(&groups, bytes);
            let outcome = self.send_groups(&groups, bytes);
            let done = *outcome.as_ref().unwrap_or(&0);
            self.toggle_ids(&groups[done..], bytes);
            frames = &frames[groups[..done].iter().map(|group| group.len()).sum()..];
            match outcome.map_err(|error| error.raw_os_error()) {
                Ok(_) => {}
                Err(Some(libc::EIO | libc::EINVAL | libc::EOPNOTSUPP)) if groups[0].len() > 1 => {
                    // The fault may be these packets' own.
                    let lost = self.send(groups[0], bytes, false);
                    self.may_segment = lost > 0;
                    unsent += lost;
                    frames = &frames[groups[0].len()..];
                }
                Err(Some(libc::EAGAIN)) if may_wait => may_wait = self.wait_for_room(),
                Err(_) => {
                    unsent += groups[0].len();
                    frames = &frames[groups[0].len()..];
                }
            }
        }
        unsent
    }

    pub fn send_mark(&self, host: IpAddr, mark: Mark) {
        let (bytes, to) = (mark.emit(), SocketAddr::new(host, ROCE_PORT));
        let send = || rustix::net::sendto(&self.fd, &bytes, SendFlags::empty(), &to);
        if send() == Err(Errno::AGAIN) && self.wait_for_room() {
            let _ = send();
        }
    }

    /// Nothing else holds back READ responses on a slow interface. False if it stays full.
    fn wait_for_room(&self) -> bool {
        poll(&mut [PollFd::new(&self.fd, PollFlags::OUT)], Some(&LONGEST_WAIT)) == Ok(1)
    }

    /// Corrects each ICRC for the ID that its segment will get, or undoes that.
    fn toggle_ids(&self, groups: &[&[Frame]], bytes: &mut [u8]) {
        if !self.address.is_ipv4() {
            return;
        }
        for group in groups {
            for (id, (_, range)) in (0..).zip(*group).skip(1) {
                icrc::toggle_id(&mut bytes[range.clone()], id);
            }
        }
    }

    fn send_groups(&self, groups: &[&[Frame]], bytes: &[u8]) -> io::Result<usize> {
        let (level, class, hops) = match self.address {
            IpAddr::V4(_) => (libc::SOL_IP, libc::IP_TOS, libc::IP_TTL),
            IpAddr::V6(_) => (libc::SOL_IPV6, libc::IPV6_TCLASS, libc::IPV6_HOPLIMIT),
        };
        let parts = |group: &&[Frame]| {
            let ((envelope, first), (_, last)) = (&group[0], &group[group.len() - 1]);
            let (route, all) =
                (envelope.destination.global.unwrap_or_default(), &bytes[first.start..last.end]);
            let controls = [
                Control::new(level, hops, &c_int::from(route.hop_limit.max(1)).to_ne_bytes()),
                Control::new(level, class, &c_int::from(route.traffic_class).to_ne_bytes()),
                Control::new(libc::SOL_UDP, libc::UDP_SEGMENT, &(first.len() as u16).to_ne_bytes()),
            ];
            let name = SocketAddrAny::from(SocketAddr::new(route.dgid.to_ip(), ROCE_PORT));
            let vector = iovec { iov_base: all.as_ptr().cast_mut().cast(), iov_len: all.len() };
            // As on Linux, the TTL of a unicast is the route's.
            let used = usize::from(!route.dgid.is_multicast())..2 + usize::from(group.len() > 1);
            (name, vector, controls, used)
        };
        let parts: Vec<_> = groups.iter().map(parts).collect();
        let mut messages: Vec<_> = parts
            .iter()
            .map(|(name, vector, controls, used)| message(name, vector, &controls[used.clone()]))
            .collect();
        // SAFETY: all that the messages point to lives until the call returns, and is only read.
        let sent = unsafe {
            libc::sendmmsg(self.fd.as_raw_fd(), messages.as_mut_ptr(), messages.len() as _, 0)
        };
        usize::try_from(sent).map_err(|_| io::Error::last_os_error())
    }

    /// Replaces the inbox's datagrams with those that wait.
    pub fn receive(&self, inbox: &mut Inbox) {
        inbox.datagrams.clear();
        // These cannot be kept: nix does not restore the lengths that the kernel writes into them.
        let mut headers =
            MultiHeaders::preallocate(MESSAGES_AT_ONCE, Some(cmsg_space!(c_int, c_int, c_int)));
        let mut slots: Vec<_> =
            inbox.bytes.chunks_mut(SLOT_BYTES).map(|slot| [IoSliceMut::new(slot)]).collect();
        let Ok(messages) =
            recvmmsg(self.fd.as_raw_fd(), &mut headers, &mut slots, MsgFlags::empty(), None)
        else {
            return;
        };
        let datagrams: Vec<_> = messages
            .enumerate()
            .filter_map(|(index, message)| self.datagram(index * SLOT_BYTES, &message))
            .collect();
        for datagram in datagrams {
            inbox.add(datagram);
        }
    }

    /// What a message tells of the bytes at `start` in the inbox.
    fn datagram(&self, start: usize, message: &RecvMsg<SockaddrStorage>) -> Option<Datagram> {
        let name = message.address?;
        let source = match name.as_sockaddr_in() {
            Some(name) => SocketAddr::from(*name),
            None => SocketAddr::from(*name.as_sockaddr_in6()?),
        };
        let mut ip = Grh {
            source: Gid::from_ip(source.ip()),
            destination: Gid::from_ip(self.address),
            traffic_class: 0,
            flow_label: 0,
            hop_limit: 64,
        };
        let mut segment = SLOT_BYTES;
        for control in message.cmsgs().ok()? {
            match control {
                ControlMessageOwned::UdpGroSegments(size) => segment = size as usize,
                ControlMessageOwned::Ipv4Tos(class) => ip.traffic_class = class,
                ControlMessageOwned::Ipv6TClass(class) => ip.traffic_class = class as u8,
                ControlMessageOwned::Ipv4Ttl(hops) | ControlMessageOwned::Ipv6HopLimit(hops) => {
                    ip.hop_limit = hops as u8;
                }
                _ => {}
            }
        }
        let range = start..start + message.bytes;
        Some(Datagram { ip, source_port: source.port(), range, segment })
    }
}

/// How many of `frames` one send can carry: all of one size, but for a shorter last.
fn group_length(frames: &[Frame], most: usize) -> Option<usize> {
    let (envelope, first) = frames.first()?;
    let joins = |pair: &[Frame]| {
        let ((_, before), (its, range)) = (&pair[0], &pair[1]);
        its.destination == envelope.destination
            && before.len() == first.len()
            && range.len() <= first.len()
            && range.end - first.start <= MOST_BYTES
    };
    Some(1 + frames.windows(2).take(most - 1).take_while(|pair| joins(pair)).count())
}
