//! Socket addresses of the three families, to and from the daemon's form.

use std::net::{IpAddr, SocketAddr, SocketAddrV6};

use libc::{sockaddr, sockaddr_in, sockaddr_in6};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use softib_abi::{AF_IB, SocketAddress, ibv_gid, sockaddr_ib};
use softib_control::{Failure, Place};
use softib_wire::{DEFAULT_PKEY, Endpoint, Host, PortSpace};

use crate::verbs::address::gid_from_c;
use crate::verbs::{require, unsupported};

/// Copies a program's address.
///
/// # Safety
/// `pointer` is null, or points to a whole address of the family that it names.
pub unsafe fn read(pointer: *const sockaddr) -> Result<SocketAddress, Failure> {
    require(!pointer.is_null(), "the address is null")?;
    // SAFETY: the caller's promise.
    Ok(unsafe {
        match pointer.cast::<libc::sa_family_t>().read_unaligned().into() {
            libc::AF_INET => SocketAddress::of(pointer.cast::<sockaddr_in>().read_unaligned()),
            libc::AF_INET6 => SocketAddress::of(pointer.cast::<sockaddr_in6>().read_unaligned()),
            AF_IB => SocketAddress::of(pointer.cast::<sockaddr_ib>().read_unaligned()),
            _ => return Err(Failure::invalid("the address is of an unknown family")),
        }
    })
}

/// Copies an address of an `rdma_addrinfo`, which may be null or have no family.
///
/// # Safety
/// As for [`read`].
pub unsafe fn read_optional(pointer: *const sockaddr) -> Result<Option<SocketAddress>, Failure> {
    // SAFETY: the caller's promise.
    unsafe {
        if pointer.is_null() || pointer.cast::<libc::sa_family_t>().read_unaligned() == 0 {
            return Ok(None);
        }
        read(pointer).map(Some)
    }
}

/// The socket address of an endpoint. `scope` is for a link-local IPv6 address.
pub fn of(Endpoint { host, port }: Endpoint, space: PortSpace, scope: u32) -> SocketAddress {
    match host {
        Host::Ip(IpAddr::V4(address)) => SocketAddr::from((address, port)).into(),
        Host::Ip(IpAddr::V6(address)) => {
            SocketAddr::V6(SocketAddrV6::new(address, port, 0, scope)).into()
        }
        Host::Gid(gid) => SocketAddress::of(sockaddr_ib {
            sib_family: AF_IB as _,
            sib_pkey: DEFAULT_PKEY.to_be(),
            sib_addr: ibv_gid { raw: gid.0 },
            sib_sid: space.service_id(port).to_be(),
            sib_sid_mask: u64::MAX,
            ..sockaddr_ib::default()
        }),
    }
}

/// The host and port of an address. One that has no family is the IPv4 wildcard.
pub fn endpoint(address: &SocketAddress) -> Endpoint {
    if let Some(ip) = address.ip() {
        return Endpoint { host: Host::Ip(ip.ip()), port: ip.port() };
    }
    let sockaddr_ib { sib_addr, sib_sid, .. } = address.ib();
    Endpoint { host: Host::Gid(gid_from_c(sib_addr)), port: u64::from_be(sib_sid) as u16 }
}

/// The endpoint of an address, and whether this network namespace has it.
pub fn place(address: &SocketAddress, space: PortSpace) -> Result<Place, Failure> {
    let endpoint = endpoint(address);
    let is_local = match endpoint.host.canonical() {
        host @ Host::Ip(ip) => {
            host.is_loopback()
                || host.is_wildcard()
                || (!host.is_multicast() && is_own(ip, address.scope())?)
        }
        Host::Gid(_) => {
            let named = u64::from_be(address.ib().sib_sid) >> 16;
            if named != 0 && named != space as u64 {
                return Err(unsupported("a service id outside the id's port space"));
            }
            false
        }
    };
    Ok(Place { endpoint, is_local })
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
