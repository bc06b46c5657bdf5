//! Makes adapters, their QPs and the data path follow what the subnet's ports and tables say.

use std::time::Duration;

use softib_control::{AdapterInfo, Condition, Failure, PortState};
use softib_subnet::Rate;
use softib_transport::{AsyncEvent, Port, limits};
use softib_wire::Mtu;
use softib_wire::smp::{PortInfo, capability, physical_state, port_state};

use crate::nodes::Subnet;
use crate::registry::Registry;
use crate::timers::Timer;

/// With more adapters in use, the routes between them are followed for a batch of changes.
const FOLLOWED_AT_ONCE: usize = 16;
const BATCH_TIME_PER_PAIR: Duration = Duration::from_micros(1);

impl Subnet {
    /// The adapter as the network has it now.
    fn current(&self, adapter: usize) -> AdapterInfo {
        let (known, network) = (&self.adapters[adapter], &self.topology.network);
        let (mut port, interface) = (known.info.port, self.interface_of(adapter));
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
    fn defect(&self, adapter: usize) -> Option<String> {
        let interface = self.interface_of(adapter)?;
        Some(format!("network interface {} {}", interface.name, interface.defect?))
    }

    /// Why the subnet does not carry data from one adapter to another, if it does not.
    pub fn obstacle(&self, from: usize, to: usize) -> Option<String> {
        if let Some(defect) = self.defect(from).or_else(|| self.defect(to)) {
            return Some(defect);
        }
        let (network, far) = (&self.topology.network, self.adapters[to].end?);
        let stop = network.reach(self.adapters[from].end?, far).err()?;
        Some(network.explain(stop, network[far].info.lid))
    }

    fn reaches(&self, from: usize, to: usize) -> bool {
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

impl Registry {
    /// The index of a node's adapter, which is plugged in if it is new.
    pub fn adapter(&mut self, node: &str, name: &str) -> Result<usize, Failure> {
        let mut known = self.subnet.adapters.iter();
        if let Some(index) = known.position(|known| known.node == node && known.info.name == name) {
            return Ok(index);
        }
        let new = self.subnet.add_adapter(node, name)?;
        // Nothing has changed for the others.
        self.subnet.topology.network.settle();
        self.subnet.adapters[new].info = self.subnet.current(new);
        self.follow_routes((0..=new).flat_map(|other| [(new, other), (other, new)]));
        self.send_traps(false);
        Ok(new)
    }

    /// Call it after anything that may have changed the network.
    pub fn follow_network(&mut self) {
        if self.subnet.topology.network.has_changed() {
            self.follow_ports();
            self.send_traps(false);
        }
    }

    pub fn follow_ports(&mut self) {
        // Before and after the built-in manager, so that a link which it repairs at once is seen to drop.
        let mut events = self.update_adapters();
        self.subnet.topology.network.settle();
        events.extend(self.update_adapters());
        let count = self.subnet.adapters.len();
        if count <= FOLLOWED_AT_ONCE || !events.is_empty() {
            self.follow_all_routes();
        } else {
            self.timers.set(Timer::Routes, BATCH_TIME_PER_PAIR * (count * count) as u32);
        }
        for (adapter, event) in events {
            for context in self
                .contexts
                .handles_where(|context| context.adapter == adapter && context.failure.is_none())
            {
                self.raise(context, event, Port::NUMBER.into());
            }
        }
    }

    fn update_adapters(&mut self) -> Vec<(usize, AsyncEvent)> {
        let mut events = Vec::new();
        for adapter in 0..self.subnet.adapters.len() {
            let (new, known) = (self.subnet.current(adapter), &mut self.subnet.adapters[adapter]);
            if new == known.info {
                continue;
            }
            events.extend(events_between(&known.info, &new).map(|event| (adapter, event)));
            known.counters.link_downed += u64::from(new.state.logical < known.info.state.logical);
            let (port, old) = (new.port, std::mem::replace(&mut known.info, new).port);
            self.subnet.rewrite_views(&self.home, adapter, true);
            for qpn in self
                .qps
                .handles_where(|qp| port != old && usize::from(qp.config.adapter) == adapter)
            {
                self.qps[qpn].config.qp.port = port;
                self.publish_qp(qpn);
            }
            if (port.lid, port.lmc, port.pkeys) != (old.lid, old.lmc, old.pkeys) {
                self.renew_routes();
            }
        }
        events
    }

    pub fn follow_all_routes(&mut self) {
        let count = self.subnet.adapters.len();
        self.timers.cancel(Timer::Routes);
        if self.follow_routes((0..count).flat_map(|from| (0..count).map(move |to| (from, to)))) {
            self.renew_routes();
        }
    }

    /// For QPs that cannot reach each other. Garbage must not cut their adapters off for good.
    pub fn recheck_route(&self, qpn: u32, peer: u32) {
        let adapter = |qpn| self.qps.get(qpn).map(|qp| usize::from(qp.config.adapter));
        if let Some((own, far)) = adapter(qpn).zip(adapter(peer))
            && self.follow_routes([(own, far), (far, own)].into_iter())
        {
            self.renew_routes();
        }
    }

    /// Whether any of these ways has opened or closed.
    fn follow_routes(&self, pairs: impl Iterator<Item = (usize, usize)>) -> bool {
        pairs.fold(false, |has_changed, (from, to)| {
            let is_cut = !self.subnet.reaches(from, to) || self.has_outage_between([from, to]);
            let differs = is_cut != self.fabric.is_cut(from as u16, to as u16);
            if differs {
                self.fabric.set_cut(from as u16, to as u16, is_cut);
            }
            has_changed || differs
        })
    }

    /// Has every requester look for its responder again.
    fn renew_routes(&self) {
        self.qps.values().for_each(|qp| self.publish_qp(qp.config.qp.number));
    }
}
