//! What the kernel's IP stack says: the state of an address's interface, and where it has routes.

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsRawFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{self, AddressFamily, RecvFlags, SocketAddrAny, SocketFlags, SocketType};

use super::PacketLink;

/// A network interface, as one of its addresses sees it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interface {
    pub name: String,
    pub index: u32,
    pub mtu: Option<u32>,
    /// Why it carries nothing, if it does not.
    pub defect: Option<&'static str>,
}

/// A socket that is readable when an interface or an address has changed.
pub struct Watch(pub OwnedFd);

impl Watch {
    pub fn open() -> io::Result<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = net::socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, None)?;
        let groups = libc::RTMGRP_LINK | libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV6_IFADDR;
        net::bind(&socket, &SocketAddrNetlink::new(0, groups as u32))?;
        Ok(Self(socket))
    }

    /// The news is not read: some may have been lost, so the state is looked up afresh.
    fn drain(&self) {
        while matches!(net::recv(&self.0, &mut [0], RecvFlags::empty()), Ok(_) | Err(Errno::NOBUFS))
        {
        }
    }
}

/// Not from /sys, which may be another network namespace's.
fn mtu_of(interface: &str) -> Option<u32> {
    let socket = std::os::unix::net::UnixDatagram::unbound().ok()?;
    // SAFETY: zeroes are a request, the name keeps its last one, and the kernel fills in the MTU.
    unsafe {
        let mut request: libc::ifreq = std::mem::zeroed();
        request.ifr_name[..libc::IFNAMSIZ - 1]
            .iter_mut()
            .zip(interface.bytes())
            .for_each(|(to, byte)| *to = byte as _);
        (libc::ioctl(socket.as_raw_fd(), libc::SIOCGIFMTU, &mut request) == 0)
            .then_some(request.ifr_ifru.ifru_mtu as u32)
    }
}

fn defect_of(flags: u32) -> Option<&'static str> {
    let has = |flag| flags & flag as u32 != 0;
    if !has(libc::IFF_UP) {
        return Some("is down");
    }
    // IFF_RUNNING alone would come up to a second after the carrier.
    (!has(libc::IFF_LOWER_UP | libc::IFF_RUNNING)).then_some("has no carrier")
}

/// The interface that has `address`. The loopback has all of 127.0.0.0/8.
fn interface_with(address: IpAddr) -> io::Result<Option<Interface>> {
    let mut list = std::ptr::null_mut();
    // SAFETY: the list and all that it points to are libc's until it is freed. An address is as
    // long as its family's.
    unsafe {
        if libc::getifaddrs(&mut list) != 0 {
            return Err(io::Error::last_os_error());
        }
        let has_it = |entry: &&libc::ifaddrs| {
            let length = match entry.ifa_addr.as_ref().map(|own| own.sa_family.into()) {
                Some(libc::AF_INET) => size_of::<libc::sockaddr_in>(),
                Some(libc::AF_INET6) => size_of::<libc::sockaddr_in6>(),
                _ => return false,
            };
            let own = SocketAddr::try_from(SocketAddrAny::read(entry.ifa_addr.cast(), length as _));
            own.is_ok_and(|own| {
                own.ip() == address || (own.ip().is_loopback() && address.is_loopback())
            })
        };
        let entries = std::iter::successors(list.as_ref(), |entry| entry.ifa_next.as_ref());
        let found = entries.filter(has_it).min_by_key(|entry| defect_of(entry.ifa_flags));
        let interface = found.map(|entry| {
            let name = CStr::from_ptr(entry.ifa_name).to_string_lossy().into_owned();
            let (index, defect) =
                (libc::if_nametoindex(entry.ifa_name), defect_of(entry.ifa_flags));
            Interface { mtu: mtu_of(&name), name, index, defect }
        });
        libc::freeifaddrs(list);
        Ok(interface)
    }
}

impl PacketLink {
    /// The interface of each address that has a socket. `before` is the last answer.
    pub fn interfaces(&self, before: &BTreeMap<IpAddr, Interface>) -> BTreeMap<IpAddr, Interface> {
        if let Some(watch) = &self.watch {
            watch.drain();
        }
        let mut interfaces = BTreeMap::new();
        for (&address, socket) in &self.sockets {
            if address.is_multicast() {
                continue;
            }
            let known = before.get(&address).cloned();
            // An address that none ever had, as under `ip_nonlocal_bind`, has nothing to follow.
            let lost = |known| Interface { defect: Some("has lost its address"), ..known };
            let current = match interface_with(address) {
                Ok(found) => found.or(known.map(lost)),
                Err(_) => known,
            };
            if let Some(interface) = current {
                socket.multicast_through(interface.index);
                interfaces.insert(address, interface);
            }
        }
        interfaces
    }
}
