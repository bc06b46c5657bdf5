use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use serde::{Deserialize, Serialize};

/// A global identifier: a port's or a multicast group's 128-bit address.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
/// A global identifier: a port's or a multicast group's address, in network byte order.
pub struct Gid(pub [u8; 16]);

impl Gid {
    /// The GID that a port has in the default subnet, `fe80::/64`.
    pub fn link_local(guid: u64) -> Self {
        Self::in_subnet(0xfe80 << 48, guid)
    }

    pub fn in_subnet(prefix: u64, guid: u64) -> Self {
        Self((u128::from(prefix) << 64 | u128::from(guid)).to_be_bytes())
    }

    pub fn from_ipv4(address: Ipv4Addr) -> Self {
        Self(address.to_ipv6_mapped().octets())
    }

    /// The RoCEv2 GID of an IP address.
    pub fn from_ip(address: IpAddr) -> Self {
        match address {
            IpAddr::V4(address) => Self::from_ipv4(address),
            IpAddr::V6(address) => Self(address.octets()),
        }
    }

    /// The group with this number that the subnet administrator names, for a join that names none.
    pub fn assigned_group(number: u32) -> Self {
        Self((0xff12_a01b_fe80 << 80 | u128::from(number)).to_be_bytes())
    }

    pub fn is_assigned_group(self) -> bool {
        matches!(self.0, [0xff, 0x10..0x20, 0xa0, 0x1b, ..])
    }

    pub fn to_ipv4(self) -> Option<Ipv4Addr> {
        Ipv6Addr::from(self.0).to_ipv4_mapped()
    }

    pub fn to_ip(self) -> IpAddr {
        Ipv6Addr::from(self.0).to_canonical()
    }

    pub fn is_multicast(self) -> bool {
        self.0[0] == 0xff || self.to_ipv4().is_some_and(|address| address.is_multicast())
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        Ipv6Addr::from(self.0).fmt(formatter)
    }
}
