//! Makes ports and routes follow what the network, its interfaces and injected faults say.

use std::collections::BTreeMap;
use std::net::IpAddr;

use softib_adapter::fabric::Fabric;
use softib_control::{AdapterInfo, Condition, Failure, PortState};
use softib_subnet::Rate;
use softib_transport::{AsyncEvent, Port, limits};
use softib_wire::Mtu;
use softib_wire::smp::{PortInfo, capability, physical_state, port_state};

use super::Subnet;
use crate::handles::AdapterId;
use crate::link::Interface;

/// How a port has changed, for the QPs and open devices on it.
pub struct PortChange {
    pub adapter: AdapterId,
    /// What its QPs are to have, if that is new.
    pub port: Option<Port>,
    /// Its LIDs or P_Keys are new, so every requester has to look for its responder again.
    pub is_readdressed: bool,
    pub events: Vec<AsyncEvent>,
}

impl Subnet {
    /// Plugs in a new adapter, and publishes its routes. Nothing changes for the others.
    pub fn plug_in(
        &mut self,
        fabric: &Fabric,
        node: &str,
        name: &str,
    ) -> Result<AdapterId, Failure> {
        let new = self.add_adapter(node, name)?;
        self.topology.network.settle();
        self.adapters[new].info = self.current(new);
        self.publish_routes(
            fabric,
            self.adapters.ids().flat_map(|other| [(new, other), (other, new)]),
        );
        Ok(new)
    }

    /// Brings every port up to date with the network.
    pub fn update_ports(&mut self) -> Vec<PortChange> {
        let mut changes = Vec::new();
        for adapter in self.adapters.ids() {
            let new = self.current(adapter);
            let known = &mut self.adapters[adapter];
            if new == known.info {
                continue;
            }
            let old = known.info.port;
            let port = new.port;
            changes.push(PortChange {
                adapter,
                port: (port != old).then_some(port),
                is_readdressed: (port.lid, port.lmc, port.pkeys) != (old.lid, old.lmc, old.pkeys),
                events: events_between(&known.info, &new).collect(),
            });
            known.counters.link_downed += u64::from(new.state.logical < known.info.state.logical);
            known.info = new;
            self.rewrite_views(adapter, true);
        }
        changes
    }

    /// Looks the network interfaces up again, given the known ones. True if a port may have changed.
    pub fn update_interfaces(
        &mut self,
        look_up: impl FnOnce(&BTreeMap<IpAddr, Interface>) -> BTreeMap<IpAddr, Interface>,
    ) -> bool {
        let current = look_up(&self.interfaces);
        let before = std::mem::replace(&mut self.interfaces, current);
        // Another node may just have taken over a dead address.
        before != self.interfaces || before.values().any(|known| known.defect.is_some())
    }

    /// Tells the data path which of these ways are open. True if any has opened or closed.
    pub fn publish_routes(
        &self,
        fabric: &Fabric,
        pairs: impl IntoIterator<Item = (AdapterId, AdapterId)>,
    ) -> bool {
        let mut has_changed = false;
        for (from, to) in pairs {
            let is_cut = !self.reaches(from, to) || self.fault_between([from, to]).is_some();
            if is_cut != fabric.is_cut(from.0, to.0) {
                fabric.set_cut(from.0, to.0, is_cut);
                has_changed = true;
            }
        }
        has_changed
    }

    /// The same for every pair of adapters.
    pub fn publish_all_routes(&self, fabric: &Fabric) -> bool {
        let all = self.adapters.ids();
        self.publish_routes(
            fabric,
            all.clone().flat_map(|from| all.clone().map(move |to| (from, to))),
        )
    }

    /// Whether the way from a port of this fabric to an adapter has been published as closed.
    pub fn is_cut_off(&self, fabric: &Fabric, source: &Port, to: AdapterId) -> bool {
        let from = self.find(|port| port.guid == source.guid);
        from.is_some_and(|from| fabric.is_cut(from.0, to.0))
    }

    /// The adapter as the network has it now.
    fn current(&self, adapter: AdapterId) -> AdapterInfo {
        let known = &self.adapters[adapter];
        let network = &self.topology.network;
        let mut port = known.info.port;
        let interface = self.interface_of(adapter);
        let (info, rate, reregistrations) = match known.end.map(|end| &network[end]) {
            Some(own) => {
                let PortInfo { lid, lmc, subnet_prefix, .. } = own.info;
                port = Port { lid, lmc, subnet_prefix, pkeys: own.pkeys, ..port };
                (own.info, own.rate, own.reregistrations)
            }
            None => {
                port.mtu = interface.and_then(|own| own.mtu).map_or(limits::PORT_MTU, Mtu::within);
                let is_up =
                    known.info.condition == Condition::Active && self.defect(adapter).is_none();
                (ethernet_port(is_up), Rate::default(), 0)
            }
        };
        let state = PortState {
            logical: info.state,
            physical: info.physical_state,
            sm_lid: info.sm_lid,
            sm_sl: info.sm_sl,
            subnet_timeout: info.subnet_timeout,
            capabilities: info.capabilities,
            second_capabilities: info.second_capabilities,
            width: rate.width_bit(),
            speed: rate.speed.verbs_bit(),
            gbits: rate.tenths_of_gbits() / 10,
            reregistrations,
        };
        let interface = interface.map(|own| (own.name.clone(), own.index));
        let interface = interface.or_else(|| known.info.interface.clone());
        AdapterInfo { port, state, interface, ..known.info.clone() }
    }

    /// Why an adapter's network interface keeps its port down, if it does.
    fn defect(&self, adapter: AdapterId) -> Option<String> {
        let interface = self.interface_of(adapter)?;
        Some(format!("network interface {} {}", interface.name, interface.defect?))
    }

    /// Why the subnet does not carry data from one adapter to another, if it does not.
    pub(super) fn obstacle(&self, from: AdapterId, to: AdapterId) -> Option<String> {
        if let Some(defect) = self.defect(from).or_else(|| self.defect(to)) {
            return Some(defect);
        }
        let network = &self.topology.network;
        let far = self.adapters[to].end?;
        let stop = network.reach(self.adapters[from].end?, far).err()?;
        Some(network.explain(stop, network[far].info.lid))
    }

    fn reaches(&self, from: AdapterId, to: AdapterId) -> bool {
        let ends = self.adapters[from].end.zip(self.adapters[to].end);
        ends.is_none_or(|(from, to)| self.topology.network.reach(from, to).is_ok())
            && [from, to].iter().all(|end| self.defect(*end).is_none())
    }
}

fn ethernet_port(is_up: bool) -> PortInfo {
    let (state, physical_state) = match is_up {
        true => (port_state::ACTIVE, physical_state::LINK_UP),
        false => (port_state::DOWN, physical_state::POLLING),
    };
    let capabilities =
        capability::SYSTEM_IMAGE_GUID | capability::EXTENDED_SPEEDS | capability::IP_BASED_GIDS;
    PortInfo { state, physical_state, capabilities, ..PortInfo::default() }
}

fn events_between(
    old: &AdapterInfo,
    new: &AdapterInfo,
) -> impl Iterator<Item = AsyncEvent> + use<> {
    let (before, after) = (old.state, new.state);
    let events = [
        (AsyncEvent::PortError, after.logical < before.logical),
        (AsyncEvent::LidChange, (old.port.lid, old.port.lmc) != (new.port.lid, new.port.lmc)),
        (AsyncEvent::SmChange, (before.sm_lid, before.sm_sl) != (after.sm_lid, after.sm_sl)),
        (AsyncEvent::GidChange, old.port.subnet_prefix != new.port.subnet_prefix),
        (AsyncEvent::PkeyChange, old.port.pkeys != new.port.pkeys),
        (AsyncEvent::ClientReregister, before.reregistrations != after.reregistrations),
        (AsyncEvent::PortActive, new.is_active() && !old.is_active()),
    ];
    events.into_iter().filter_map(|(event, has_happened)| has_happened.then_some(event))
}
