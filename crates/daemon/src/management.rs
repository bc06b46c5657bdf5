//! Each adapter's QP0 and QP1, and the built-in subnet administrator's.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use softib_management::cm::CommId;
use softib_management::mad::{Agent, Claim, Counters, MadEvent, Outgoing, PortAddress};
use softib_management::{Event, Manager, Time};
use softib_transport::{Link, Port};
use softib_wire::mad::{GSI_QPN, class, method};
use softib_wire::{Gid, Psn, sa};

use crate::registry::Registry;
use crate::timers::Timer;

const TICK_MILLISECONDS: u128 = 16;
/// Stands for an adapter's index.
pub const ADMINISTRATOR: usize = usize::MAX;

pub struct Managers {
    /// By adapter, from its first use.
    managers: BTreeMap<usize, Manager>,
    /// Those that may have something to send or to report.
    busy: BTreeSet<usize>,
    origin: Instant,
    /// Of the last MAD that went as a packet. Nobody checks it.
    pub psn: Psn,
    /// When the performance agents last got the QPs' traffic before a change.
    pub accounted: Option<Instant>,
}

impl Default for Managers {
    fn default() -> Self {
        Self {
            managers: BTreeMap::new(),
            busy: BTreeSet::new(),
            origin: Instant::now(),
            psn: Psn::default(),
            accounted: None,
        }
    }
}

impl Managers {
    pub fn now(&self) -> Time {
        self.origin.elapsed()
    }

    pub fn get(&self, adapter: usize) -> Option<&Manager> {
        self.managers.get(&adapter)
    }

    pub fn counters(&self, adapter: usize) -> Counters {
        self.get(adapter).map(|manager| manager.mads.counters).unwrap_or_default()
    }

    pub fn ids(&self) -> usize {
        self.managers.values().map(Manager::ids).sum()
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

impl Registry {
    pub fn manager(&mut self, adapter: usize) -> &mut Manager {
        self.managers.busy.insert(adapter);
        self.managers.managers.entry(adapter).or_insert_with(|| match adapter {
            ADMINISTRATOR => administrator(),
            _ => Manager::new(self.subnet.port(adapter).guid, random()),
        })
    }

    fn administer(&mut self, event: MadEvent) {
        let MadEvent::Received { agent, from, message, .. } = event else { return };
        let (PortAddress::Lid(lid), topology) = (from.port, &mut self.subnet.topology) else {
            return;
        };
        if let Some(message) = topology.network.administer(&mut topology.groups, lid, &message) {
            let response = Outgoing { to: from, message, timeout: Duration::ZERO, retries: 3 };
            // It is refused only for a query that is repeated while its answer is under way.
            let _ = self.manager(ADMINISTRATOR).mads.send(agent, response);
        }
    }

    /// The address of the other host that a connection is with, whatever its REQ says.
    pub fn remote_peer(&self, adapter: usize, comm: CommId) -> Option<Gid> {
        match self.managers.get(adapter)?.peer(comm)?.port {
            PortAddress::Gid(gid, 0) => Some(gid),
            _ => None,
        }
    }

    /// Carries MADs and events until all ports are quiet.
    pub fn run_managers(&mut self) {
        while let Some(adapter) = self.managers.busy.pop_first() {
            let now = self.managers.now();
            let Some(manager) = self.managers.managers.get_mut(&adapter) else { continue };
            match manager.poll_event(now) {
                Some(Event::Cm(id, event)) => {
                    if !self.on_bridge_event((adapter, id), &event) {
                        self.on_cm_event(adapter, id, event);
                    }
                }
                Some(Event::Mad(event)) if adapter == ADMINISTRATOR => self.administer(event),
                Some(Event::Mad(event)) => self.mad_ports.deliver(adapter, event),
                None => match manager.mads.poll_transmit(now) {
                    Some(datagram) => self.switch(adapter, datagram),
                    None => {
                        if let Some(deadline) = manager.next_deadline() {
                            // Rounded up, so that a storm's timewaits end in batches.
                            let ticks = deadline.as_millis().div_ceil(TICK_MILLISECONDS)
                                * TICK_MILLISECONDS;
                            self.timers.set_at(
                                Timer::Manager(adapter),
                                self.managers.origin + Duration::from_millis(ticks as u64 + 1),
                            );
                        }
                        continue;
                    }
                },
            }
            self.managers.busy.insert(adapter);
        }
    }

    pub fn manager_timeout(&mut self, adapter: usize) {
        let now = self.managers.now();
        if self.managers.get(adapter).is_some() {
            self.manager(adapter).handle_timeout(now);
        }
        self.expire_early_requests();
    }
}

pub fn random() -> u32 {
    use std::hash::{BuildHasher, RandomState};
    RandomState::new().hash_one(()) as u32
}
