//! Socket addresses of the three families, to and from the daemon's form.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV6};

use libc::{sockaddr, sockaddr_in, sockaddr_in6, sockaddr_storage};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use softib_abi::{AF_IB, ibv_gid, sockaddr_ib};
use softib_control::{Failure, Place};
use softib_wire::{DEFAULT_PKEY, Endpoint, Host, PortSpace};

use crate::verbs::address::gid_from_c;
use crate::verbs::{require, unsupported};

/// A program's address, copied.
#[derive(Clone, Copy)]
pub struct Address(pub sockaddr_storage);

impl Address {
    fn of<T>(address: T) -> Self {
        const { assert!(size_of::<T>() <= size_of::<sockaddr_storage>()) };
        // SAFETY: zeroes are a valid storage, which has room for any address.
        unsafe {
            let mut storage: sockaddr_storage = std::mem::zeroed();
            (&raw mut storage).cast::<T>().write(address);
            Self(storage)
        }
    }

    fn view<T: Copy>(&self) -> T {
        const { assert!(size_of::<T>() <= size_of::<sockaddr_storage>()) };
        // SAFETY: only socket addresses are asked for, and any bytes are valid for those.
        unsafe { (&raw const self.0).cast::<T>().read() }
    }

    /// # Safety
    /// `pointer` is null, or points to a whole address of the family that it names.
    pub unsafe fn read(pointer: *const sockaddr) -> Result<Self, Failure> {
        require(!pointer.is_null(), "the address is null")?;
        // SAFETY: the caller's promise.
        Ok(unsafe {
            match pointer.cast::<libc::sa_family_t>().read_unaligned().into() {
                libc::AF_INET => Self::of(pointer.cast::<sockaddr_in>().read_unaligned()),
                libc::AF_INET6 => Self::of(pointer.cast::<sockaddr_in6>().read_unaligned()),
                AF_IB => Self::of(pointer.cast::<sockaddr_ib>().read_unaligned()),
                _ => return Err(Failure::invalid("the address is of an unknown family")),
            }
        })
    }

    /// For one in an `rdma_addrinfo`, which may be null or have no family.
    ///
    /// # Safety
    /// As for [`Self::read`].
    pub unsafe fn read_optional(pointer: *const sockaddr) -> Result<Option<Self>, Failure> {
        // SAFETY: the caller's promise.
        unsafe {
            let given =
                !pointer.is_null() && pointer.cast::<libc::sa_family_t>().read_unaligned() != 0;
            given.then(|| Self::read(pointer)).transpose()
        }
    }

    /// `scope` is for a link-local IPv6 address.
    pub fn new(Endpoint { host, port }: Endpoint, space: PortSpace, scope: u32) -> Self {
        match host {
            Host::Ip(IpAddr::V4(address)) => Self::of(sockaddr_in {
                sin_family: libc::AF_INET as _,
                sin_port: port.to_be(),
                sin_addr: libc::in_addr { s_addr: address.to_bits().to_be() },
                sin_zero: [0; 8],
            }),
            Host::Ip(IpAddr::V6(address)) => Self::of(sockaddr_in6 {
                sin6_family: libc::AF_INET6 as _,
                sin6_port: port.to_be(),
                sin6_flowinfo: 0,
                sin6_addr: libc::in6_addr { s6_addr: address.octets() },
                sin6_scope_id: if address.is_unicast_link_local() { scope } else { 0 },
            }),
            Host::Gid(gid) => Self::of(sockaddr_ib {
                sib_family: AF_IB as _,
                sib_pkey: DEFAULT_PKEY.to_be(),
                sib_addr: ibv_gid { raw: gid.0 },
                sib_sid: space.service_id(port).to_be(),
                sib_sid_mask: u64::MAX,
                ..sockaddr_ib::default()
            }),
        }
    }

    pub fn length(&self) -> usize {
        match self.0.ss_family.into() {
            libc::AF_INET => size_of::<sockaddr_in>(),
            libc::AF_INET6 => size_of::<sockaddr_in6>(),
            _ => size_of::<sockaddr_ib>(),
        }
    }

    pub fn scope(&self) -> u32 {
        let is_ipv6 = i32::from(self.0.ss_family) == libc::AF_INET6;
        if is_ipv6 { self.view::<sockaddr_in6>().sin6_scope_id } else { 0 }
    }

    /// One that has no family is the IPv4 wildcard.
    pub fn endpoint(&self) -> Endpoint {
        let (host, port) = match self.0.ss_family.into() {
            libc::AF_INET6 => {
                let sockaddr_in6 { sin6_addr, sin6_port, .. } = self.view();
                (Host::Ip(sin6_addr.s6_addr.into()), u16::from_be(sin6_port))
            }
            AF_IB => {
                let sockaddr_ib { sib_addr, sib_sid, .. } = self.view();
                (Host::Gid(gid_from_c(sib_addr)), u64::from_be(sib_sid) as u16)
            }
            _ => {
                let sockaddr_in { sin_addr, sin_port, .. } = self.view();
                let address = Ipv4Addr::from_bits(u32::from_be(sin_addr.s_addr));
                (Host::Ip(address.into()), u16::from_be(sin_port))
            }
        };
        Endpoint { host, port }
    }

    pub fn place(&self, space: PortSpace) -> Result<Place, Failure> {
        let endpoint = self.endpoint();
        let is_local = match endpoint.host.canonical() {
            host @ Host::Ip(address) => {
                host.is_loopback()
                    || host.is_wildcard()
                    || (!host.is_multicast() && is_own(address, self.scope())?)
            }
            Host::Gid(_) => {
                let named = u64::from_be(self.view::<sockaddr_ib>().sib_sid) >> 16;
                if named != 0 && named != space as u64 {
                    return Err(unsupported("a service id outside the id's port space"));
                }
                false
            }
        };
        Ok(Place { endpoint, is_local })
    }
}

/// Asks the kernel whether this network namespace has the address. No packet is sent.
fn is_own(address: IpAddr, scope: u32) -> Result<bool, Failure> {
    const DISCARD_PORT: u16 = 9;
    let at = |port| match address {
        IpAddr::V4(_) => SocketAddr::new(address, port),
        IpAddr::V6(address) => SocketAddrV6::new(address, port, 0, scope).into(),
    };
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let open = || net::socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC, None);
    // A bind also succeeds for a broadcast address, and under `ip_nonlocal_bind` for any.
    let probe = || {
        let socket = open()?;
        net::bind(&socket, &at(0))?;
        if address.is_ipv4() {
            // There is no route from a source that is not ours.
            return net::connect(&socket, &at(DISCARD_PORT)).map(|()| true);
        }
        // IPv6 routes from any source, but chooses the destination itself if that is ours.
        drop(socket);
        let socket = open()?;
        net::connect(&socket, &at(DISCARD_PORT))?;
        Ok(SocketAddr::try_from(net::getsockname(&socket)?)?.ip() == address)
    };
    match probe() {
        Err(errno @ (Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::NOBUFS)) => {
            Err(errno.into())
        }
        outcome => Ok(outcome.unwrap_or(false)),
    }
}
