//! How rdma_cm puts IP addresses and ports into service ids, private data and multicast GIDs.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use serde::{Deserialize, Serialize};

use crate::{DEFAULT_PKEY, Gid, Padded};

/// The discriminants are those of librdmacm, and the upper part of a service id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum PortSpace {
    Ipoib = 0x0002,
    Tcp = 0x0106,
    Udp = 0x0111,
    Ib = 0x013f,
}

impl PortSpace {
    pub fn from_code(code: u64) -> Option<Self> {
        [Self::Ipoib, Self::Tcp, Self::Udp, Self::Ib]
            .into_iter()
            .find(|space| *space as u64 == code)
    }

    pub fn service_id(self, port: u16) -> u64 {
        (self as u64) << 16 | u64::from(port)
    }

    /// The port space and the port that a service id names.
    pub fn of_service(service_id: u64) -> Option<(Self, u16)> {
        Some((Self::from_code(service_id >> 16)?, service_id as u16))
    }

    /// The Q_Key of its datagram services and multicast groups.
    pub fn qkey(self) -> u32 {
        if self == Self::Ipoib { 0x0b1b } else { 0x0123_4567 }
    }
}

impl fmt::Display for PortSpace {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(&format!("{self:?}").to_lowercase())
    }
}

/// An address in one of rdma_cm's three families.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Host {
    Ip(IpAddr),
    Gid(Gid),
}

impl Host {
    fn as_ip(self) -> IpAddr {
        match self {
            Self::Ip(address) => address.to_canonical(),
            Self::Gid(gid) => Ipv6Addr::from(gid.0).to_canonical(),
        }
    }

    pub fn is_wildcard(self) -> bool {
        self.as_ip().is_unspecified()
    }

    pub fn is_loopback(self) -> bool {
        self.as_ip().is_loopback()
    }

    pub fn is_multicast(self) -> bool {
        self.as_ip().is_multicast()
    }

    /// The wildcard of the same family.
    #[must_use]
    pub fn wildcard(self) -> Self {
        match self {
            Self::Ip(IpAddr::V4(_)) => Self::Ip(Ipv4Addr::UNSPECIFIED.into()),
            Self::Ip(IpAddr::V6(_)) => Self::Ip(Ipv6Addr::UNSPECIFIED.into()),
            Self::Gid(_) => Self::Gid(Gid::default()),
        }
    }

    /// The loopback address of the same family.
    #[must_use]
    pub fn loopback(self) -> Self {
        match self {
            Self::Ip(IpAddr::V4(_)) => Self::Ip(Ipv4Addr::LOCALHOST.into()),
            Self::Ip(IpAddr::V6(_)) => Self::Ip(Ipv6Addr::LOCALHOST.into()),
            Self::Gid(_) => Self::Gid(Gid(Ipv6Addr::LOCALHOST.octets())),
        }
    }

    pub fn has_family_of(self, other: Self) -> bool {
        self.wildcard() == other.wildcard()
    }

    /// An IPv4-mapped address as IPv4; any other as it is.
    #[must_use]
    pub fn canonical(self) -> Self {
        match self {
            Self::Ip(address) => Self::Ip(address.to_canonical()),
            Self::Gid(_) => self,
        }
    }

    /// The address as a GID: on RoCE, that of a port or a group.
    pub fn to_gid(self) -> Gid {
        match self {
            Self::Ip(address) => Gid::from_ip(address),
            Self::Gid(gid) => gid,
        }
    }

    /// The group that a multicast address names on InfiniBand.
    pub fn infiniband_group(self, space: PortSpace) -> Gid {
        // IPoIB's signatures, of which the UDP port space changes the low byte.
        let mapped = |signature: u16, group: u128| {
            let signature =
                if space == PortSpace::Udp { signature & 0xff00 | 1 } else { signature };
            let prefix = 0xff12 << 32 | u128::from(signature) << 16 | u128::from(DEFAULT_PKEY);
            Gid((prefix << 80 | group & ((1 << 80) - 1)).to_be_bytes())
        };
        match self {
            Self::Ip(IpAddr::V4(address)) => {
                mapped(0x401b, (address.to_bits() & 0xfff_ffff).into())
            }
            Self::Ip(IpAddr::V6(address)) if !Gid(address.octets()).is_assigned_group() => {
                mapped(0x601b, address.to_bits())
            }
            _ => self.to_gid(),
        }
    }
}

impl fmt::Display for Host {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ip(address) => address.fmt(formatter),
            Self::Gid(gid) => write!(formatter, "GID {gid}"),
        }
    }
}

/// An rdma_cm address: a host and a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Endpoint {
    pub host: Host,
    pub port: u16,
}

impl fmt::Display for Endpoint {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} port {}", self.host, self.port)
    }
}

layout! {
    /// Opens the private data of a REQ or a SIDR_REQ between IP addresses.
    struct IpHeader [36] {
        version: u8 = [0],
        ip_version: u8 = [1, 0, 4],
        source_port: u16 = [2],
        source: Padded<16> = [4],
        destination: Padded<16> = [20],
    }
}

impl IpHeader {
    /// The header for a connection from `source` to `destination`. `None` unless both are IP
    /// addresses of one family.
    pub fn between(source: Endpoint, destination: Host) -> Option<Self> {
        let (ip_version, addresses) = match (source.host, destination) {
            (Host::Ip(IpAddr::V4(from)), Host::Ip(IpAddr::V4(to))) => {
                (4, [from, to].map(|address| address.to_ipv6_compatible()))
            }
            (Host::Ip(IpAddr::V6(from)), Host::Ip(IpAddr::V6(to))) => (6, [from, to]),
            _ => return None,
        };
        let source_port = source.port;
        let [source, destination] = addresses.map(|address| Padded(address.octets()));
        Some(Self { version: 0, ip_version, source_port, source, destination })
    }

    /// The source and the destination. `None` if these bytes are no such header.
    pub fn ends(&self) -> Option<(Endpoint, Host)> {
        let host = |Padded(bytes): Padded<16>| match (self.version, self.ip_version) {
            (0, 4) => Some(Host::Ip(Ipv4Addr::from_bits(u128::from_be_bytes(bytes) as u32).into())),
            (0, 6) => Some(Host::Ip(bytes.into())),
            _ => None,
        };
        let source = Endpoint { host: host(self.source)?, port: self.source_port };
        Some((source, host(self.destination)?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// RFC 4391, section 4, gives the first two.
    #[test]
    fn groups_map_as_in_ipoib() {
        for (address, space, group) in [
            ("224.0.0.2", PortSpace::Ipoib, "ff12:401b:ffff::2"),
            ("ff02::2", PortSpace::Ipoib, "ff12:601b:ffff::2"),
            ("239.1.2.3", PortSpace::Udp, "ff12:4001:ffff::f01:203"),
            ("ff12:a01b:fe80::7", PortSpace::Udp, "ff12:a01b:fe80::7"),
        ] {
            let host = Host::Ip(address.parse().unwrap());
            assert_eq!(host.infiniband_group(space).to_string(), group);
        }
    }
}
