//! The fabric's adapters and their ports: addresses, states, and which can reach which.
//!
//! It knows nothing of QPs. What has changed comes back as a [`PortChange`].

mod outages;
mod paths;
mod state;
#[cfg(test)]
mod tests;
mod topology;

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};
use std::path::{Path, PathBuf};

use softib_control::{
    AdapterInfo, Condition, Failure, PortCounters, PortState, SubnetManager, parse_devices,
};
use softib_subnet::{End, Rate};
use softib_transport::{Link, Port, limits};
use softib_wire::{Gid, MULTICAST_LIDS};

use crate::allocation::check_limit;
use crate::handles::{AdapterId, ByAdapter};
use crate::link::Interface;
use crate::sysfs::{self, AdapterView};
pub use outages::Break;
pub use paths::{address_vector, path_between};
pub use state::PortChange;
pub use topology::Topology;
use topology::fnv1a;

/// LID 1 is the subnet manager's.
const FIRST_LID: u16 = 2;

/// An adapter, with its one port.
pub struct Adapter {
    pub node: String,
    pub info: AdapterInfo,
    /// Its port in the subnet. RoCE has none.
    pub end: Option<End>,
    /// Without those that are still in its QPs' records.
    pub counters: PortCounters,
}

/// The adapters of all nodes, and the network between them.
#[derive(Default)]
pub struct Subnet {
    /// Where the sysfs trees are written.
    home: PathBuf,
    pub link: Link,
    pub topology: Topology,
    pub adapters: ByAdapter<Adapter>,
    /// Of the nodes that have one of their own, with whether they have UDP port 4791 there.
    addresses: BTreeMap<String, (IpAddr, bool)>,
    /// Of the addresses that have that port.
    interfaces: BTreeMap<IpAddr, Interface>,
    /// The lists of adapters for which a sysfs tree has been written.
    views: Vec<Vec<AdapterId>>,
    /// What injected faults have broken, each with the fault that did it.
    breaks: Vec<(Break, String)>,
}

impl Subnet {
    pub fn new(home: &Path) -> Self {
        Self { home: home.to_owned(), ..Self::default() }
    }

    /// Unplugs all adapters.
    pub fn rebuild(&mut self, link: Link, topology: Topology) {
        self.link = link;
        self.topology = topology;
        self.adapters.clear();
        self.addresses.clear();
        self.interfaces.clear();
        for view in &mut self.views {
            view.clear();
        }
    }

    /// The node that had the address loses it. Neither is in use.
    pub fn set_address(&mut self, node: &str, address: Option<(IpAddr, bool)>) {
        let holder = address.and_then(|(address, _)| self.node_with(address));
        if let Some(holder) = holder.filter(|holder| *holder != node).map(str::to_owned) {
            self.set_address(&holder, None);
        }
        self.addresses.remove(node);
        self.addresses.extend(address.map(|address| (node.to_owned(), address)));
        for index in self.adapters.ids() {
            let known = &self.adapters[index];
            let info = (known.node == node).then(|| self.plugged_in(node, known.info.clone()));
            if let Some(info) = info.filter(|info| *info != known.info) {
                self.adapters[index].info = info;
                for view in &mut self.views {
                    if view.contains(&index) {
                        view.clear();
                    }
                }
            }
        }
    }

    pub fn address_of(&self, node: &str) -> Option<IpAddr> {
        self.addresses.get(node).map(|(address, _)| *address)
    }

    pub fn node_with(&self, address: IpAddr) -> Option<&str> {
        self.addresses.iter().find(|(_, own)| own.0 == address).map(|(node, _)| node.as_str())
    }

    pub fn port(&self, adapter: AdapterId) -> Port {
        self.adapters[adapter].info.port
    }

    pub fn find(&self, wanted: impl Fn(&Port) -> bool) -> Option<AdapterId> {
        self.adapters.find(|adapter| wanted(&adapter.info.port))
    }

    /// The network interface through which an adapter reaches other hosts.
    pub fn interface_of(&self, adapter: AdapterId) -> Option<&Interface> {
        let port = self.port(adapter);
        self.interfaces.get(&port.ip_gid.filter(|_| port.is_networked)?.to_ip())
    }

    pub fn first_adapter_of(&self, node: &str) -> Option<AdapterId> {
        self.adapters.find(|adapter| adapter.node == node)
    }

    /// Gives an adapter what it has from its node's network interface.
    fn plugged_in(&self, node: &str, mut info: AdapterInfo) -> AdapterInfo {
        if self.link == Link::Ib {
            return info;
        }
        if self.link == Link::Roce {
            let (guid, _) = self.invent_addresses(node, &info.name);
            (info.port.guid, info.node_guid, info.system_guid) = (guid, guid, guid);
        }
        let (own, is_networked) = self.addresses.get(node).copied().unzip();
        let ((address, interface), is_networked) =
            (interface_with(own), is_networked == Some(true));
        let port =
            Port { ip_gid: Some(Gid::from_ip(own.unwrap_or(address))), is_networked, ..info.port };
        AdapterInfo { port, interface: Some(interface), ..info }
    }

    /// Those that a program has which asks for `names`.
    pub fn devices_of(&self, node: &str, names: &[String]) -> Result<Vec<String>, Failure> {
        match names {
            [] => self.topology.usual_devices(node),
            names => parse_devices(&names.join(",")).map_err(Failure::invalid),
        }
    }

    /// The GUID and the LID of an adapter that no topology names.
    fn invent_addresses(&self, node: &str, name: &str) -> (u64, u16) {
        // Both come from the names, so that an adapter keeps them from one daemon to the next.
        let outside = self.addresses.get(node).filter(|(_, is_networked)| *is_networked);
        // Another host may have a node of the same name.
        let host = outside.map_or(node.to_owned(), |(address, _)| address.to_string());
        let hash = fnv1a(format!("{host}/{name}").as_bytes());
        let others =
            || self.adapters.iter().filter(|other| other.node != node || other.info.name != name);
        let ports = || others().map(|adapter| adapter.info.port);
        let guid = (0..)
            .take(limits::ADAPTERS as usize)
            .map(|step| hash.wrapping_add(step))
            .map(|number| match outside {
                Some((IpAddr::V4(address), _)) => Port::guid_at(*address, number as u8),
                _ => u64::from(AdapterInfo::VENDOR_ID) << 40 | number & ((1 << 40) - 1),
            })
            .find(|guid| ports().all(|port| port.guid != *guid));
        let lids = FIRST_LID..*MULTICAST_LIDS.start();
        let lid = lids
            .clone()
            .cycle()
            .skip((hash >> 40) as usize % lids.len())
            .find(|lid| ports().all(|port| port.lid != *lid));
        let is_managed = self.topology.manager == SubnetManager::Builtin;
        (guid.unwrap_or_default(), if is_managed { lid.unwrap_or(0) } else { 0 })
    }

    /// Adds an adapter, whose port has yet to follow the network.
    fn add_adapter(&mut self, node: &str, name: &str) -> Result<AdapterId, Failure> {
        check_limit("adapters", self.adapters.count(), limits::ADAPTERS)?;
        let (guid, lid) = self.invent_addresses(node, name);
        let end = self.topology.place_of(node, name)?.or_else(|| {
            let plug = || self.topology.network.plug(guid, format!("{node} {name}"), lid);
            (self.link != Link::Roce).then(plug)
        });
        let network = &self.topology.network;
        let [port_guid, node_guid, system_guid] = end.map_or([guid; 3], |end| {
            [network[end].guid, network.node(end).guid, network.node(end).system_guid]
        });
        let info = AdapterInfo {
            name: name.to_owned(),
            node_guid,
            system_guid,
            port: Port::new(self.link, port_guid),
            state: PortState::default(),
            condition: Condition::Active,
            interface: None,
        };
        let info = self.plugged_in(node, info);
        let index = self.adapters.push(Adapter {
            node: node.to_owned(),
            info,
            end,
            counters: PortCounters::default(),
        });
        self.topology.occupants.extend(end.map(|end| (end, index)));
        Ok(index)
    }

    /// The directory under `home` that shows just these adapters.
    pub fn sysfs_tree(&mut self, adapters: &[AdapterId]) -> Result<String, Failure> {
        let known = self.views.iter().position(|view| view == adapters);
        let name = format!("view-{}", known.unwrap_or(self.views.len()));
        if known.is_none() {
            self.write_view(&self.home.join(&name), adapters)?;
            self.views.push(adapters.to_vec());
        }
        Ok(name)
    }

    fn write_view(&self, root: &Path, adapters: &[AdapterId]) -> std::io::Result<()> {
        let views = (0..).zip(adapters).map(|(index, adapter)| self.view(*adapter, index));
        sysfs::write_tree(root, &views.collect::<Vec<_>>())
    }

    /// For an adapter that has changed. The verbs tell the truth even if this fails.
    fn rewrite_views(&self, adapter: AdapterId, only_port: bool) {
        for (index, view) in
            self.views.iter().enumerate().filter(|(_, view)| view.contains(&adapter))
        {
            let root = self.home.join(format!("view-{index}"));
            let _ = match view.iter().position(|own| *own == adapter) {
                Some(place) if only_port => {
                    sysfs::update_port(&root, &self.view(adapter, place as u32))
                }
                _ => self.write_view(&root, view),
            };
        }
    }

    fn view(&self, adapter: AdapterId, index: u32) -> AdapterView<'_> {
        let (Adapter { node, info, end, .. }, network) =
            (&self.adapters[adapter], &self.topology.network);
        let (description, rate) = end.map_or_else(
            || (format!("{node} {}", info.name), Rate::default()),
            |end| (network.node(end).description.clone(), network[end].rate),
        );
        AdapterView { index, info, description, rate }
    }

    /// The adapter that has this name on this node.
    pub fn named(&self, node: &str, name: &str) -> Option<AdapterId> {
        self.adapters.find(|known| known.node == node && known.info.name == name)
    }

    /// Writes `counters` into the view that shows `adapters`.
    pub fn write_counters(
        &mut self,
        adapters: &[AdapterId],
        counters: &ByAdapter<PortCounters>,
    ) -> Result<(), Failure> {
        let tree = self.sysfs_tree(adapters)?;
        let root = self.home.join(tree);
        for (index, adapter) in (0..).zip(adapters) {
            let name = &self.adapters[*adapter].info.name;
            sysfs::write_counters(&root, (index, name), &counters[*adapter])?;
        }
        Ok(())
    }
}

/// The address, name and index of the interface that has `address`; else of the first that is up
/// and has IPv4; else of the loopback.
fn interface_with(address: Option<IpAddr>) -> (IpAddr, (String, u32)) {
    let all = if_addrs::get_if_addrs().unwrap_or_default();
    let usable =
        |one: &&if_addrs::Interface| one.ip().is_ipv4() && !one.is_loopback() && one.is_oper_up();
    let has_it = |one: &&if_addrs::Interface| {
        address.is_some_and(|address| {
            address == one.ip() || (address.is_loopback() && one.is_loopback())
        })
    };
    let found = all.iter().find(has_it).or(all.iter().find(usable));
    let found = found.and_then(|one| Some((one.ip(), (one.name.clone(), one.index?))));
    found.unwrap_or_else(|| (Ipv4Addr::LOCALHOST.into(), ("lo".to_owned(), 1)))
}
