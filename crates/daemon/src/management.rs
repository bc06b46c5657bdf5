//! Each adapter's QP0 and QP1, and the switch that carries MADs between them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use softib_management::cm::CommId;
use softib_management::mad::{Address, Counters, Datagram, PortAddress};
use softib_management::{Event, Manager, Time};
use softib_transport::{Link, Port};
use softib_wire::mad::{GSI_QKEY, GSI_QPN};
use softib_wire::packet::{Header, Service};
use softib_wire::{DEFAULT_PKEY, Gid, Psn};

use crate::cm::{address_vector, path_between};
use crate::link::Envelope;
use crate::registry::Registry;
use crate::timers::Timer;

const TICK_MILLISECONDS: u128 = 16;

pub struct Managers {
    /// By adapter, from its first use.
    managers: BTreeMap<usize, Manager>,
    /// Those that may have something to send or to report.
    busy: BTreeSet<usize>,
    origin: Instant,
    /// Of the last MAD that went as a packet. Nobody checks it.
    psn: Psn,
}

impl Default for Managers {
    fn default() -> Self {
        Self {
            managers: BTreeMap::new(),
            busy: BTreeSet::new(),
            origin: Instant::now(),
            psn: Psn::default(),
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

impl Registry {
    pub fn manager(&mut self, adapter: usize) -> &mut Manager {
        let guid = self.subnet.port(adapter).guid;
        self.managers.busy.insert(adapter);
        self.managers.managers.entry(adapter).or_insert_with(|| Manager::new(guid, random()))
    }

    /// The address of the other host that a connection is with, whatever its REQ says.
    pub fn remote_peer(&self, adapter: usize, comm: CommId) -> Option<Gid> {
        match self.managers.get(adapter)?.peer(comm)?.port {
            PortAddress::Gid(gid, 0) => Some(gid),
            _ => None,
        }
    }

    /// Hands a datagram from QP `source_qpn` of one adapter to QP0 or QP1 of another.
    pub fn deliver_mad(
        &mut self,
        (source, source_qpn): (usize, u32),
        to: (usize, u32),
        mad: &[u8],
    ) {
        if self.fabric.is_cut(source as u16, to.0 as u16) {
            return;
        }
        let from = Address { port: address_of(&self.subnet.port(source)), qpn: source_qpn };
        let now = self.managers.now();
        self.manager(to.0).mads.handle_datagram(now, to.1, from, mad);
    }

    /// Carries MADs and events until all ports are quiet.
    pub fn run_managers(&mut self) {
        while let Some(adapter) = self.managers.busy.pop_first() {
            let now = self.managers.now();
            let Some(manager) = self.managers.managers.get_mut(&adapter) else { continue };
            match manager.poll_event(now) {
                Some(Event::Cm(id, event)) => {
                    if !self.on_sdp_event(adapter, id, &event)
                        && !self.on_bridge_event((adapter, id), &event)
                    {
                        self.on_cm_event(adapter, id, event);
                    }
                }
                // The communication manager is the only agent.
                Some(Event::Mad(_)) => {}
                None => match manager.mads.poll_transmit(now) {
                    Some(datagram) => self.switch(adapter, &datagram),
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

    /// A MAD for no port is lost, and so is one for a program's own QP unless it goes as a packet.
    fn switch(&mut self, source: usize, datagram: &Datagram) {
        let (Datagram { qpn, peer, mad }, own) = (datagram, self.subnet.port(source));
        if let Some(message) =
            self.recorder.is_tracing().then(|| softib_wire::cm::Message::parse(mad)).flatten()
        {
            let node = &self.subnet.adapters[source].node;
            self.recorder.note("cm", (None, None), || {
                (message.body.name().to_uppercase(), format!("from {node}"))
            });
        }
        let adapter = self.subnet.find(|port| address_of(port) == peer.port);
        let target = match (adapter, peer.port) {
            (Some(adapter), _) if self.link.carries_all() => self.subnet.port(adapter),
            (Some(adapter), _) if peer.qpn <= GSI_QPN => {
                return self.deliver_mad((source, *qpn), (adapter, peer.qpn), mad);
            }
            (None, PortAddress::Gid(gid, 0)) if own.is_networked => Port::remote(gid),
            _ => return,
        };
        let destination = address_vector(&own, &path_between(&own, &target, 0));
        let envelope = Envelope {
            source: own,
            source_qpn: *qpn,
            destination,
            is_local: adapter.is_some(),
            adapter,
        };
        self.managers.psn = self.managers.psn.advance(1);
        let header = Header {
            service: Service::Ud,
            first: true,
            last: true,
            pkey: DEFAULT_PKEY,
            dest_qpn: peer.qpn,
            psn: self.managers.psn,
            qkey: GSI_QKEY,
            source_qpn: *qpn,
            ..Header::default()
        };
        self.link.send(&envelope, header, mad);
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
