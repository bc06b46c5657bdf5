//! The socket addresses that rdma_cm takes: IPv4, IPv6 and `AF_IB`.

use std::net::{Ipv4Addr, SocketAddr, SocketAddrV6};

use libc::{c_int, sockaddr_in, sockaddr_in6, sockaddr_storage};

use crate::{AF_IB, sockaddr_ib};

/// A copy of a program's socket address.
#[derive(Clone, Copy)]
pub struct SocketAddress(pub sockaddr_storage);

impl SocketAddress {
    /// The wildcard of a family, with no port.
    pub fn any(family: c_int) -> Self {
        Self::of(family as libc::sa_family_t)
    }

    /// Copies a `sockaddr_in` or one of its kin.
    pub fn of<T: Copy>(address: T) -> Self {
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

    /// The size of its family's struct.
    pub fn length(&self) -> usize {
        match self.0.ss_family.into() {
            libc::AF_INET => size_of::<sockaddr_in>(),
            libc::AF_INET6 => size_of::<sockaddr_in6>(),
            _ => size_of::<sockaddr_ib>(),
        }
    }

    /// The scope id of an IPv6 address, or 0.
    pub fn scope(&self) -> u32 {
        let is_ipv6 = c_int::from(self.0.ss_family) == libc::AF_INET6;
        if is_ipv6 { self.view::<sockaddr_in6>().sin6_scope_id } else { 0 }
    }

    /// Its bytes, taken as an `AF_IB` address.
    pub fn ib(&self) -> sockaddr_ib {
        self.view()
    }

    /// The IP address and port, unless it is `AF_IB`. One that has no family counts as IPv4.
    pub fn ip(&self) -> Option<SocketAddr> {
        match self.0.ss_family.into() {
            AF_IB => None,
            libc::AF_INET6 => {
                let sockaddr_in6 { sin6_addr, sin6_port, sin6_scope_id, .. } = self.view();
                let host = sin6_addr.s6_addr.into();
                Some(SocketAddrV6::new(host, u16::from_be(sin6_port), 0, sin6_scope_id).into())
            }
            _ => {
                let sockaddr_in { sin_addr, sin_port, .. } = self.view();
                let host = Ipv4Addr::from_bits(u32::from_be(sin_addr.s_addr));
                Some((host, u16::from_be(sin_port)).into())
            }
        }
    }
}

/// Only a link-local IPv6 address keeps its scope.
impl From<SocketAddr> for SocketAddress {
    fn from(address: SocketAddr) -> Self {
        match address {
            SocketAddr::V4(address) => Self::of(sockaddr_in {
                sin_family: libc::AF_INET as _,
                sin_port: address.port().to_be(),
                sin_addr: libc::in_addr { s_addr: address.ip().to_bits().to_be() },
                sin_zero: [0; 8],
            }),
            SocketAddr::V6(address) => Self::of(sockaddr_in6 {
                sin6_family: libc::AF_INET6 as _,
                sin6_port: address.port().to_be(),
                sin6_flowinfo: 0,
                sin6_addr: libc::in6_addr { s6_addr: address.ip().octets() },
                sin6_scope_id: if address.ip().is_unicast_link_local() {
                    address.scope_id()
                } else {
                    0
                },
            }),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_link_local_address_keeps_its_scope() {
        for (given, kept) in [
            ("192.0.2.1:7", "192.0.2.1:7"),
            ("[fe80::1%3]:7", "[fe80::1%3]:7"),
            ("[2001:db8::1%3]:7", "[2001:db8::1]:7"),
        ] {
            let address = SocketAddress::from(given.parse::<SocketAddr>().unwrap());
            assert_eq!(address.ip(), kept.parse().ok());
        }
        assert_eq!(SocketAddress::any(AF_IB).ip(), None);
    }
}
