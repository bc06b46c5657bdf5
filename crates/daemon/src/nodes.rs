//! The fabric's adapters, and their addresses.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};
use std::path::Path;

use softib_adapter::control::{AdapterInfo, Failure};
use softib_transport::{Link, Port, limits};
use softib_wire::{Gid, MULTICAST_LIDS};

use crate::allocation::check_limit;
use crate::sysfs::{self, AdapterView};

/// LID 1 is the subnet manager's.
const FIRST_LID: u16 = 2;

pub struct Adapter {
    pub node: String,
    pub info: AdapterInfo,
}

#[derive(Default)]
pub struct Subnet {
    pub link: Link,
    pub adapters: Vec<Adapter>,
    /// Of the nodes that have one of their own.
    addresses: BTreeMap<String, IpAddr>,
    /// The lists of adapters for which a sysfs tree has been written.
    views: Vec<Vec<usize>>,
}

impl Subnet {
    /// True if that is a change, which unplugs all adapters.
    pub fn set_link(&mut self, link: Link) -> bool {
        let changed = std::mem::replace(&mut self.link, link) != link;
        if changed {
            self.adapters.clear();
            self.views.iter_mut().for_each(Vec::clear);
        }
        changed
    }

    /// The node that had the address loses it. Neither is in use, if this changes anything.
    pub fn set_address(&mut self, node: &str, address: Option<IpAddr>) {
        if self.address_of(node) == address {
            return;
        }
        if let Some(holder) = address.and_then(|address| self.node_with(address)).map(str::to_owned)
        {
            self.set_address(&holder, None);
        }
        self.addresses.remove(node);
        self.addresses.extend(address.map(|address| (node.to_owned(), address)));
        let (ip_gid, interface) = self.interface_of(node).unzip();
        for (index, adapter) in self.adapters.iter_mut().enumerate() {
            if adapter.node == node {
                (adapter.info.port.ip_gid, adapter.info.interface) = (ip_gid, interface.clone());
                self.views.iter_mut().filter(|view| view.contains(&index)).for_each(Vec::clear);
            }
        }
    }

    pub fn address_of(&self, node: &str) -> Option<IpAddr> {
        self.addresses.get(node).copied()
    }

    pub fn node_with(&self, address: IpAddr) -> Option<&str> {
        self.addresses.iter().find(|(_, own)| **own == address).map(|(node, _)| node.as_str())
    }

    pub fn port(&self, adapter: usize) -> Port {
        self.adapters[adapter].info.port
    }

    pub fn find(&self, wanted: impl Fn(&Port) -> bool) -> Option<usize> {
        self.adapters.iter().position(|adapter| wanted(&adapter.info.port))
    }

    pub fn first_adapter_of(&self, node: &str) -> Option<usize> {
        self.adapters.iter().position(|adapter| adapter.node == node)
    }

    /// The IP-based GID of a node's adapters, and the name and index of its network interface.
    fn interface_of(&self, node: &str) -> Option<(Gid, (String, u32))> {
        (self.link != Link::Ib).then(|| {
            let own = self.address_of(node);
            let (address, interface) = interface_with(own);
            (Gid::from_ip(own.unwrap_or(address)), interface)
        })
    }

    /// The index of a node's adapter, which is plugged in if it is new.
    pub fn adapter(&mut self, node: &str, name: &str) -> Result<usize, Failure> {
        if let Some(index) =
            self.adapters.iter().position(|known| known.node == node && known.info.name == name)
        {
            return Ok(index);
        }
        check_limit("adapters", self.adapters.len(), limits::ADAPTERS)?;
        // Both come from the names, so that an adapter keeps them from one daemon to the next.
        let hash = fnv1a(format!("{node}/{name}").as_bytes());
        let ports = || self.adapters.iter().map(|adapter| adapter.info.port);
        let guid = (0..)
            .map(|step| {
                u64::from(AdapterInfo::VENDOR_ID) << 40 | hash.wrapping_add(step) & ((1 << 40) - 1)
            })
            .find(|guid| ports().all(|port| port.guid != *guid));
        let lids = FIRST_LID..*MULTICAST_LIDS.start();
        let lid = lids
            .clone()
            .cycle()
            .skip((hash >> 40) as usize % lids.len())
            .find(|lid| ports().all(|port| port.lid != *lid));
        let (ip_gid, interface) = self.interface_of(node).unzip();
        let port = Port {
            link: self.link,
            guid: guid.unwrap_or_default(),
            lid: lid.filter(|_| self.link != Link::Roce).unwrap_or(0),
            ip_gid,
        };
        let info = AdapterInfo { name: name.to_owned(), port, interface };
        self.adapters.push(Adapter { node: node.to_owned(), info });
        Ok(self.adapters.len() - 1)
    }

    /// The directory under `home` that shows just these adapters.
    pub fn sysfs_tree(&mut self, home: &Path, adapters: &[usize]) -> Result<String, Failure> {
        let known = self.views.iter().position(|view| view == adapters);
        let name = format!("view-{}", known.unwrap_or(self.views.len()));
        if known.is_none() {
            let views: Vec<_> = (0..)
                .zip(adapters)
                .map(|(index, adapter)| self.adapters[*adapter].view(index))
                .collect();
            sysfs::write_tree(&home.join(&name), &views)?;
            self.views.push(adapters.to_vec());
        }
        Ok(name)
    }
}

impl Adapter {
    fn view(&self, index: u32) -> AdapterView {
        let AdapterInfo { name, port, interface } = &self.info;
        let gid = |index| {
            let interface = interface.as_ref().filter(|_| self.info.is_ip_based(index));
            (
                port.gid(index).unwrap_or_default().0,
                interface.is_some(),
                interface.map(|(name, _)| name.clone()),
            )
        };
        AdapterView {
            name: name.clone(),
            index,
            node_guid: port.guid,
            sys_image_guid: port.guid,
            node_desc: format!("{} {name}", self.node),
            fw_ver: AdapterInfo::FIRMWARE.to_owned(),
            vendor_id: AdapterInfo::VENDOR_ID,
            vendor_part_id: AdapterInfo::PART_ID,
            lid: port.lid,
            sm_lid: self.info.sm_lid(),
            ethernet: port.link == Link::Roce,
            cap_mask: self.info.capability_mask(),
            pkeys: port.pkeys().to_vec(),
            gids: (0..Port::GID_TABLE_LENGTH).map(gid).collect(),
        }
    }
}

/// The address, name and index of the interface that has `address`; else of the first that is up
/// and has IPv4; else of the loopback.
fn interface_with(address: Option<IpAddr>) -> (IpAddr, (String, u32)) {
    let all = if_addrs::get_if_addrs().unwrap_or_default();
    let usable =
        |one: &&if_addrs::Interface| one.ip().is_ipv4() && !one.is_loopback() && one.is_oper_up();
    let found = all.iter().find(|one| Some(one.ip()) == address).or(all.iter().find(usable));
    let found = found.and_then(|one| Some((one.ip(), (one.name.clone(), one.index?))));
    found.unwrap_or_else(|| (Ipv4Addr::LOCALHOST.into(), ("lo".to_owned(), 1)))
}

/// Unlike the standard library's hashes, it is the same in every release.
fn fnv1a(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0xcbf2_9ce4_8422_2325, |hash, byte| {
        (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3)
    })
}
