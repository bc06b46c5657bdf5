//! Ports, and the address vectors that name them.

use std::fmt;
use std::net::Ipv4Addr;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use softib_wire::{DEFAULT_PKEY, Gid, Grh, Mtu};

use crate::ModifyError;

/// How the ports of a fabric are addressed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Link {
    /// An InfiniBand port that also has RoCE's GID table, and accepts both kinds of address.
    #[default]
    Any,
    Ib,
    Roce,
}

impl FromStr for Link {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        [Self::Any, Self::Ib, Self::Roce]
            .into_iter()
            .find(|link| text.eq_ignore_ascii_case(&link.to_string()))
            .ok_or_else(|| format!("{text:?} is not a link: use any, ib or roce"))
    }
}

impl fmt::Display for Link {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Any => "any",
            Self::Ib => "ib",
            Self::Roce => "roce",
        })
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct GlobalRoute {
    pub dgid: Gid,
    pub flow_label: u32,
    pub sgid_index: u8,
    pub hop_limit: u8,
    pub traffic_class: u8,
}

/// Where packets go.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct AddressVector {
    pub global: Option<GlobalRoute>,
    pub dlid: u16,
    pub sl: u8,
    pub source_path_bits: u8,
    pub static_rate: u8,
    pub port: u8,
}

impl AddressVector {
    pub fn is_multicast(&self) -> bool {
        self.global.is_some_and(|route| route.dgid.is_multicast())
    }
}

impl fmt::Display for AddressVector {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.global {
            Some(route) if self.dlid == 0 => write!(formatter, "GID {}", route.dgid),
            Some(route) => write!(formatter, "LID {} and GID {}", self.dlid, route.dgid),
            None => write!(formatter, "LID {}", self.dlid),
        }
    }
}

/// The one port of an adapter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Port {
    pub link: Link,
    pub guid: u64,
    /// 0 on RoCE.
    pub lid: u16,
    /// It also has the LIDs that differ from its own in this many low bits.
    pub lmc: u8,
    pub subnet_prefix: u64,
    pub pkeys: [u16; Self::PKEY_TABLE_LENGTH],
    /// GID 1, which a plain InfiniBand port lacks.
    pub ip_gid: Option<Gid>,
    pub mtu: Mtu,
    /// It has UDP port 4791 at that GID's address, and so reaches other hosts.
    pub is_networked: bool,
}

impl Port {
    pub const NUMBER: u8 = 1;
    pub const GID_TABLE_LENGTH: u32 = 8;
    pub const PKEY_TABLE_LENGTH: usize = 8;
    /// Linux's default for a route. Packets for other hosts get that of their real one.
    pub const ROCE_HOP_LIMIT: u8 = 64;

    /// As it is before a subnet manager has set anything.
    pub fn new(link: Link, guid: u64) -> Self {
        Self {
            link,
            guid,
            lid: 0,
            lmc: 0,
            subnet_prefix: 0xfe80 << 48,
            pkeys: [DEFAULT_PKEY, 0, 0, 0, 0, 0, 0, 0],
            ip_gid: None,
            mtu: crate::limits::PORT_MTU,
            is_networked: false,
        }
    }

    /// All that is known of another host's.
    pub fn remote(gid: Gid) -> Self {
        Self { ip_gid: Some(gid), is_networked: true, ..Self::new(Link::Roce, 0) }
    }

    /// Programs that know nothing of RoCE use this one, so it must reach other hosts too. An IPv6
    /// address stands in for it, and an IPv4 address is in the GUID.
    pub fn default_gid(&self) -> Gid {
        match self.ip_gid {
            Some(own) if self.is_networked && own.to_ipv4().is_none() => own,
            _ => Gid::in_subnet(self.subnet_prefix, self.guid),
        }
    }

    /// `None` for an empty entry, and beyond the table.
    pub fn gid(&self, index: u32) -> Option<Gid> {
        match index {
            0 => Some(self.default_gid()),
            1 => self.ip_gid,
            _ => None,
        }
    }

    pub fn gid_index(&self, gid: Gid) -> Option<u32> {
        (0..Self::GID_TABLE_LENGTH).find(|index| self.gid(*index) == Some(gid))
    }

    pub fn pkeys(&self) -> &[u16] {
        if self.link == Link::Roce { &self.pkeys[..1] } else { &self.pkeys }
    }

    /// The invalid P_Key, 0, for an empty entry.
    pub fn pkey(&self, index: u16) -> u16 {
        self.pkeys().get(usize::from(index)).copied().unwrap_or(0)
    }

    /// Whether this port can send with `address` at all.
    pub fn check_address(&self, address: &AddressVector) -> Result<(), ModifyError> {
        ModifyError::require("ah_attr.port_num", address.port, address.port == Self::NUMBER)?;
        ModifyError::require("ah_attr.sl", address.sl, address.sl < 16)?;
        match address.global {
            Some(GlobalRoute { sgid_index: index, .. }) => {
                let index = u32::from(index);
                ModifyError::require("grh.sgid_index", index, index < Self::GID_TABLE_LENGTH)?;
                self.gid(index).map(drop).ok_or(ModifyError::EmptyGid(index))
            }
            None if self.link == Link::Roce => Err(ModifyError::GrhRequired),
            None => Ok(()),
        }
    }

    /// The GUID of a port that reaches other hosts from `address`. It is much like an ISATAP
    /// interface id, with a `number` for the adapters that share the address.
    pub fn guid_at(address: Ipv4Addr, number: u8) -> u64 {
        let [a, b, c, d] = address.octets();
        u64::from_be_bytes([2, number, 0x5e, 0xfe, a, b, c, d])
    }

    /// The way by IPv4 that `address` stands for, if it leads from our GID 0 to such a port's.
    pub fn by_ipv4(&self, address: &AddressVector) -> Option<AddressVector> {
        self.ip_gid.filter(|_| self.is_networked)?.to_ipv4()?;
        let route = address.global.filter(|route| route.sgid_index == 0)?;
        let [.., number, _, _, a, b, c, d] = route.dgid.0;
        let host = Ipv4Addr::new(a, b, c, d);
        let global = Some(GlobalRoute { dgid: Gid::from_ipv4(host), sgid_index: 1, ..route });
        (route.dgid == Gid::link_local(Self::guid_at(host, number)))
            .then_some(AddressVector { global, ..*address })
    }

    /// Whether `group` is an IP multicast group that this port shares with other hosts.
    pub fn meets_hosts_in(&self, group: Gid) -> bool {
        let own = self.ip_gid.filter(|_| self.is_networked && group.is_multicast()).map(Gid::to_ip);
        own.is_some_and(|own| !own.is_loopback() && own.is_ipv4() == group.to_ip().is_ipv4())
    }

    /// `address` as this port uses it. On RoCE, Linux gives a unicast one to its IP stack.
    pub fn resolve(&self, address: &AddressVector) -> Result<AddressVector, ModifyError> {
        self.check_address(address)?;
        let is_routed = self.link == Link::Roce && !address.is_multicast();
        let Some(route) = address.global.filter(|_| is_routed) else { return Ok(*address) };
        let (sgid_index, dgid) = (route.sgid_index.into(), route.dgid);
        let sgid = self.gid(sgid_index).unwrap_or_default();
        if dgid == Gid::default() {
            return Err(ModifyError::NoDestination);
        }
        if sgid.to_ipv4().is_some() != dgid.to_ipv4().is_some() {
            return Err(ModifyError::MixedVersions { sgid_index, sgid, dgid });
        }
        let route = GlobalRoute { hop_limit: Self::ROCE_HOP_LIMIT, ..route };
        Ok(AddressVector { global: Some(route), ..*address })
    }

    /// Whether a packet sent to `address` arrives here.
    pub fn answers_to(&self, address: &AddressVector) -> bool {
        let by_lid =
            address.dlid.checked_shr(self.lmc.into()) == self.lid.checked_shr(self.lmc.into());
        let by_gid = address.global.map(|route| self.gid_index(route.dgid).is_some());
        match (self.link, by_gid) {
            (Link::Roce, _) => by_gid == Some(true),
            (_, None) => by_lid,
            (Link::Ib, Some(by_gid)) => by_gid && by_lid,
            (Link::Any, Some(by_gid)) => by_gid && (by_lid || address.dlid == 0),
        }
    }

    /// The GRH of a packet from this port, if its address has a global route.
    pub fn grh_towards(&self, destination: &AddressVector) -> Option<Grh> {
        let route = destination.global?;
        Some(Grh {
            source: self.gid(route.sgid_index.into()).unwrap_or_default(),
            destination: route.dgid,
            traffic_class: route.traffic_class,
            flow_label: route.flow_label,
            hop_limit: route.hop_limit,
        })
    }
}
