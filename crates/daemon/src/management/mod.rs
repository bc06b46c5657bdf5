//! Each adapter's QP0 and QP1, and the built-in subnet administrator's.

mod switching;
#[cfg(test)]
mod tests;
mod umad;

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use softib_management::cm::{CommId, IbCmEvent};
use softib_management::mad::{
    Address, Agent, Claim, Counters, Datagram, MadEvent, Outgoing, PortAddress,
};
use softib_management::{self as management, Manager, Time};
use softib_transport::{Link, Port};
use softib_wire::mad::{GSI_QPN, class, method};
use softib_wire::{Gid, sa};

pub use switching::{Reached, Switch, View};
pub use umad::{MadPortId, MadPorts, Taken};

use crate::clock::Chance;
use crate::handles::AdapterId;
use crate::ports::Subnet;

const TICK_MILLISECONDS: u128 = 16;
/// The built-in subnet administrator, whose manager is kept among the adapters'.
pub const ADMINISTRATOR: AdapterId = AdapterId(u16::MAX);

/// What a manager has for the event loop.
pub enum Event {
    /// For rdma_cm, or for SDP.
    Cm(CommId, IbCmEvent),
    /// For an agent of a program.
    Mad(MadEvent),
    /// For the [`Switch`].
    Transmit(Datagram),
    /// It is quiet, and wants [`Managers::handle_timeout`] at this time.
    Deadline(Instant),
}

/// The MAD layer and the communication manager of each adapter.
pub struct Managers {
    /// By adapter, from its first use.
    managers: BTreeMap<AdapterId, Manager>,
    /// Those that may have something to send or to report.
    busy: BTreeSet<AdapterId>,
    origin: Instant,
    chance: Chance,
}

impl Managers {
    pub fn new(now: Instant, chance: Chance) -> Self {
        Self { managers: BTreeMap::new(), busy: BTreeSet::new(), origin: now, chance }
    }

    /// `now` on the managers' clock.
    pub fn time(&self, now: Instant) -> Time {
        now.saturating_duration_since(self.origin)
    }

    pub fn get(&self, adapter: AdapterId) -> Option<&Manager> {
        self.managers.get(&adapter)
    }

    /// An adapter's manager, which is made if it is new, and will be polled.
    pub fn at(&mut self, subnet: &Subnet, adapter: AdapterId) -> &mut Manager {
        self.busy.insert(adapter);
        self.managers.entry(adapter).or_insert_with(|| match adapter {
            ADMINISTRATOR => administrator(),
            _ => Manager::new(subnet.port(adapter).guid, self.chance.draw()),
        })
    }

    pub fn counters(&self, adapter: AdapterId) -> Counters {
        self.get(adapter).map(|manager| manager.mads.counters).unwrap_or_default()
    }

    /// How many communication ids there are.
    pub fn ids(&self) -> usize {
        self.managers.values().map(Manager::ids).sum()
    }

    /// The address of the other host that a connection is with, whatever its REQ says.
    pub fn remote_peer(&self, adapter: AdapterId, comm: CommId) -> Option<Gid> {
        match self.get(adapter)?.peer(comm)?.port {
            PortAddress::Gid(gid, 0) => Some(gid),
            _ => None,
        }
    }

    /// Takes a MAD that has arrived for QP0 or QP1 of an adapter.
    pub fn handle_mad(
        &mut self,
        now: Instant,
        subnet: &Subnet,
        from: Address,
        (adapter, qpn): (AdapterId, u32),
        mad: &[u8],
    ) {
        let time = self.time(now);
        self.at(subnet, adapter).mads.handle_datagram(time, qpn, from, mad);
    }

    pub fn handle_timeout(&mut self, now: Instant, adapter: AdapterId) {
        let time = self.time(now);
        if let Some(manager) = self.managers.get_mut(&adapter) {
            manager.handle_timeout(time);
            self.busy.insert(adapter);
        }
    }

    /// Whether [`Self::poll`] may have more.
    pub fn is_busy(&self) -> bool {
        !self.busy.is_empty()
    }

    /// Takes one step, with the first adapter that is busy.
    pub fn poll(&mut self, now: Instant, subnet: &mut Subnet) -> Option<(AdapterId, Event)> {
        let time = self.time(now);
        let adapter = self.busy.pop_first()?;
        let manager = self.managers.get_mut(&adapter)?;
        let event = match manager.poll_event(time) {
            Some(management::Event::Cm(comm, event)) => Event::Cm(comm, event),
            Some(management::Event::Mad(event)) => Event::Mad(event),
            None => match manager.mads.poll_transmit(time) {
                Some(datagram) => Event::Transmit(datagram),
                None => {
                    // Rounded up, so that a storm's timewaits end in batches.
                    let due =
                        manager.next_deadline()?.as_millis().next_multiple_of(TICK_MILLISECONDS);
                    let deadline = self.origin + Duration::from_millis(due as u64 + 1);
                    return Some((adapter, Event::Deadline(deadline)));
                }
            },
        };
        self.busy.insert(adapter);
        match event {
            Event::Mad(query) if adapter == ADMINISTRATOR => {
                self.administer(subnet, query);
                None
            }
            event => Some((adapter, event)),
        }
    }

    fn administer(&mut self, subnet: &mut Subnet, event: MadEvent) {
        let MadEvent::Received { agent, from, message, .. } = event else { return };
        let PortAddress::Lid(lid) = from.port else { return };
        let topology = &mut subnet.topology;
        if let Some(message) = topology.network.administer(&mut topology.groups, lid, &message) {
            let response = Outgoing { to: from, message, timeout: Duration::ZERO, retries: 3 };
            // It is refused only for a query that is repeated while its answer is under way.
            let _ = self.at(subnet, ADMINISTRATOR).mads.send(agent, response);
        }
    }
}

/// How a MAD names a port.
pub fn address_of(port: &Port) -> PortAddress {
    match (port.link, port.ip_gid) {
        (Link::Roce, Some(gid)) => PortAddress::Gid(gid, port.guid),
        _ => PortAddress::Lid(port.lid),
    }
}

fn administrator() -> Manager {
    let methods = [method::GET, method::SET, method::GET_TABLE, method::DELETE];
    let claim = Claim {
        class: class::SUBNET_ADMINISTRATION,
        class_version: sa::CLASS_VERSION,
        oui: None,
        methods: methods.into_iter().map(|method| 1 << method).sum(),
    };
    let mut manager = Manager::new(0, 0);
    let agent = Agent { qpn: GSI_QPN, claim: Some(claim), rmpp: true };
    manager.mads.register(agent).expect("no other agent has its class");
    manager
}
