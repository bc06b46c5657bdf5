//! UDP port 4791, with batches and segmentation offloads.
//!
//! The ICRC covers IPv4's ID. An unconnected socket that forbids fragments gives 0 to each
//! datagram, and counts from 0 through the segments of one send.

use std::io;
use std::mem::zeroed;
use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};

use libc::{c_int, iovec, mmsghdr};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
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

pub struct Socket {
    pub fd: OwnedFd,
    address: IpAddr,
    /// Until the kernel refuses them.
    may_segment: bool,
    /// About how many packets its buffer holds. A peer's is taken to be as large.
    pub capacity: u32,
}

/// A control message that holds one integer.
#[derive(Clone, Copy)]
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
        (control.header.cmsg_level, control.header.cmsg_type) = (level, kind);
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

fn message(
    name: *const libc::c_void,
    name_length: usize,
    vector: &iovec,
    controls: &[Control],
) -> mmsghdr {
    // SAFETY: zeroes are an empty header.
    let mut message: mmsghdr = unsafe { zeroed() };
    let header = &mut message.msg_hdr;
    (header.msg_name, header.msg_namelen) = (name.cast_mut(), name_length as _);
    (header.msg_iov, header.msg_iovlen) = (std::ptr::from_ref(vector).cast_mut(), 1);
    (header.msg_control, header.msg_controllen) =
        (controls.as_ptr().cast_mut().cast(), size_of_val(controls) as _);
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
        let mut socket = Self { fd, address, may_segment: false, capacity };
        let (level, required, looping, optional) = match address {
            IpAddr::V4(_) => (
                libc::SOL_IP,
                libc::IP_MTU_DISCOVER,
                libc::IP_MULTICAST_LOOP,
                [libc::IP_RECVTOS, libc::IP_RECVTTL],
            ),
            IpAddr::V6(_) => (
                libc::SOL_IPV6,
                libc::IPV6_MTU_DISCOVER,
                libc::IPV6_MULTICAST_LOOP,
                [libc::IPV6_RECVTCLASS, libc::IPV6_RECVHOPLIMIT],
            ),
        };
        socket.set(level, required, libc::IP_PMTUDISC_PROBE)?;
        // The fabric's own members of a group have had their copy.
        let _ = socket.set(level, looping, 0);
        optional.into_iter().for_each(|name| drop(socket.set(level, name, 1)));
        // RoCE adapters send no UDP checksum.
        [libc::UDP_GRO, UDP_NO_CHECK6_RX]
            .into_iter()
            .for_each(|name| drop(socket.set(libc::SOL_UDP, name, 1)));
        socket.may_segment = socket.set(libc::SOL_UDP, libc::UDP_SEGMENT, 0).is_ok();
        Ok(Some(socket))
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
            let _ = self.set(libc::SOL_IPV6, libc::IPV6_MULTICAST_IF, interface as c_int);
        }
    }

    fn set(&self, level: c_int, name: c_int, value: c_int) -> io::Result<()> {
        let (fd, size) = (self.fd.as_raw_fd(), size_of_val(&value) as _);
        // SAFETY: that is the value's size.
        match unsafe { libc::setsockopt(fd, level, name, (&raw const value).cast(), size) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }

    /// Gives how many packets the kernel did not take.
    pub fn send(&mut self, mut frames: &[Frame], bytes: &mut [u8], may_segment: bool) -> usize {
        let (mut unsent, mut may_wait) = (0, true);
        while !frames.is_empty() {
            let mut rest = frames;
            let most = if may_segment && self.may_segment { MOST_SEGMENTS } else { 1 };
            let next_group = || rest.split_off(..group_length(rest, most)?);
            let groups: Vec<_> = std::iter::from_fn(next_group).take(MESSAGES_AT_ONCE).collect();
            groups.iter().for_each(|group| self.toggle_ids(group, bytes));
            let outcome = self.send_groups(&groups, bytes);
            let done = *outcome.as_ref().unwrap_or(&0);
            groups[done..].iter().for_each(|group| self.toggle_ids(group, bytes));
            frames = &frames[groups[..done].iter().map(|group| group.len()).sum()..];
            match outcome.map_err(|error| error.raw_os_error()) {
                Ok(_) => {}
                Err(Some(libc::EIO | libc::EINVAL | libc::EOPNOTSUPP)) if groups[0].len() > 1 => {
                    // The fault may be these packets' own.
                    let lost = self.send(groups[0], bytes, false);
                    self.may_segment = lost > 0;
                    (unsent, frames) = (unsent + lost, &frames[groups[0].len()..]);
                }
                Err(Some(libc::EAGAIN)) if may_wait => may_wait = self.wait_for_room(),
                Err(_) => (unsent, frames) = (unsent + groups[0].len(), &frames[groups[0].len()..]),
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

    fn toggle_ids(&self, group: &[Frame], bytes: &mut [u8]) {
        for (id, (_, range)) in (0..).zip(group).skip(1).filter(|_| self.address.is_ipv4()) {
            icrc::toggle_id(&mut bytes[range.clone()], id);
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
            .map(|(name, vector, controls, used)| {
                message(
                    name.as_ptr().cast(),
                    name.addr_len() as usize,
                    vector,
                    &controls[used.clone()],
                )
            })
            .collect();
        // SAFETY: all that the messages point to lives until the call returns, and is only read.
        let sent = unsafe {
            libc::sendmmsg(self.fd.as_raw_fd(), messages.as_mut_ptr(), messages.len() as _, 0)
        };
        usize::try_from(sent).map_err(|_| io::Error::last_os_error())
    }

    pub fn receive(&self, inbox: &mut Inbox) {
        // SAFETY: zeroes are addresses, control messages and headers.
        let (mut names, mut controls, mut messages): (
            [libc::sockaddr_in6; MESSAGES_AT_ONCE],
            [[Control; 3]; MESSAGES_AT_ONCE],
            [mmsghdr; MESSAGES_AT_ONCE],
        ) = unsafe { zeroed() };
        let start = inbox.bytes.as_mut_ptr();
        let vectors: [_; MESSAGES_AT_ONCE] = std::array::from_fn(|index| iovec {
            iov_base: start.wrapping_add(index * SLOT_BYTES).cast(),
            iov_len: SLOT_BYTES,
        });
        for (index, slot) in messages.iter_mut().enumerate() {
            *slot = message(
                (&raw mut names[index]).cast(),
                size_of::<libc::sockaddr_in6>(),
                &vectors[index],
                &controls[index],
            );
            slot.msg_hdr.msg_control = (&raw mut controls[index]).cast();
        }
        // SAFETY: each message has room of its own, of the sizes given.
        let count = unsafe {
            libc::recvmmsg(
                self.fd.as_raw_fd(),
                messages.as_mut_ptr(),
                MESSAGES_AT_ONCE as _,
                0,
                std::ptr::null_mut(),
            )
        };
        inbox.datagrams.clear();
        for (index, mmsghdr { msg_hdr, msg_len }) in
            messages.iter().enumerate().take(count.max(0) as usize)
        {
            // SAFETY: the kernel has written an address of that length.
            let name = unsafe { SocketAddrAny::read(msg_hdr.msg_name.cast(), msg_hdr.msg_namelen) };
            let Ok(source) = SocketAddr::try_from(name) else { continue };
            let [source_gid, destination] = [source.ip(), self.address].map(Gid::from_ip);
            let mut datagram = Datagram {
                ip: Grh {
                    source: source_gid,
                    destination,
                    traffic_class: 0,
                    flow_label: 0,
                    hop_limit: 64,
                },
                source_port: source.port(),
                range: index * SLOT_BYTES..index * SLOT_BYTES + *msg_len as usize,
                segment: SLOT_BYTES,
            };
            for Control { header, value } in controls[index] {
                match (header.cmsg_level, header.cmsg_type, c_int::from_ne_bytes(value)) {
                    (libc::SOL_UDP, libc::UDP_GRO, size) => datagram.segment = size as usize,
                    (libc::SOL_IP, libc::IP_TOS, _) => datagram.ip.traffic_class = value[0],
                    (libc::SOL_IPV6, libc::IPV6_TCLASS, class) => {
                        datagram.ip.traffic_class = class as u8
                    }
                    (libc::SOL_IP, libc::IP_TTL, hops)
                    | (libc::SOL_IPV6, libc::IPV6_HOPLIMIT, hops) => {
                        datagram.ip.hop_limit = hops as u8;
                    }
                    _ => {}
                }
            }
            inbox.add(datagram);
        }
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
