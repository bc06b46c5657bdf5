//! Carries MADs between ports, and to the agents that switches and adapters have in hardware.

use std::time::{Duration, Instant};

use softib_management::mad::{Address, Datagram, PortAddress};
use softib_subnet::{End, Lane};
use softib_transport::{Link, Port};
use softib_wire::mad::{self, GSI_QKEY, GSI_QPN, Mad, class, method};
use softib_wire::packet::{Header, Service};
use softib_wire::{DEFAULT_PKEY, Gid, PERMISSIVE_LID, sa};

use crate::link::Envelope;
use crate::management::{ADMINISTRATOR, address_of};
use crate::ports::{address_vector, path_between};
use crate::registry::Registry;
use crate::timers::Timer;

const TRAP_PERIOD: Duration = Duration::from_millis(250);
/// A sweep has thousands of Sets, and accounting takes time for each QP.
const ACCOUNTING_PERIOD: Duration = Duration::from_millis(10);

/// With `--link any` a port also has an IP-based GID, of which no subnet administrator knows.
fn name_port_by_guid(port: &Port, mad: &mut Mad) {
    let is_about_members = |header: mad::Header| {
        (header.class, header.attribute) == (class::SUBNET_ADMINISTRATION, sa::attribute::MEMBER)
    };
    if mad::Header::parse(mad).is_some_and(is_about_members) {
        let port_gid = &mut mad[sa::Header::LENGTH + size_of::<Gid>()..][..size_of::<Gid>()];
        if port.ip_gid.is_some_and(|own| own.0 == *port_gid) {
            port_gid.copy_from_slice(&port.default_gid().0);
        }
    }
}

impl Registry {
    /// Takes a MAD from an adapter or the administrator to where it is addressed.
    pub fn switch(&mut self, source: usize, datagram: Datagram) {
        let from = match source {
            ADMINISTRATOR => self.subnet.topology.network.manager_port(),
            _ if self.subnet.link == Link::Roce => {
                let adapter = self.subnet.find(|port| address_of(port) == datagram.peer.port);
                return self.pass_to_adapter(source, adapter, &datagram);
            }
            _ => self.subnet.adapters[source].end,
        };
        match (from, datagram.peer.port) {
            (Some(from), PortAddress::Lid(lid)) if datagram.qpn == 0 => {
                self.carry_smp(from, lid, datagram.mad)
            }
            (Some(from), PortAddress::Lid(lid)) => self.carry_gmp((source, from), lid, datagram),
            _ => {}
        }
    }

    fn carry_smp(&mut self, from: End, lid: u16, mut smp: Mad) {
        let (network, Some(header)) = (&self.subnet.topology.network, mad::Header::parse(&smp))
        else {
            return;
        };
        let (at, source_lid) = match header.class {
            class::SUBNET_DIRECTED => {
                let source_lid = if lid == PERMISSIVE_LID { lid } else { network.lid_of(from) };
                (network.carry_directed(from, lid, &mut smp), source_lid)
            }
            _ => (network.route(from, lid, Lane::Management).ok(), network.lid_of(from)),
        };
        let Some(at) = at else { return };
        if !network.is_for_agent(at, &header) {
            return self.deliver_at(at, (source_lid, 0), &smp);
        }
        if header.method == method::SET
            && self.managers.accounted.is_none_or(|time| time.elapsed() > ACCOUNTING_PERIOD)
        {
            self.account_traffic();
            self.managers.accounted = Some(Instant::now());
        }
        // The way back is found first, as the answer leaves before a link that it takes down drops.
        let network = &mut self.subnet.topology.network;
        let back = network.way_back(at, source_lid, &smp);
        if network.answer_smp([from, at], &mut smp)
            && let Some(back) = back
        {
            if header.class == class::SUBNET_DIRECTED {
                smp[softib_wire::smp::HOP_POINTER] = 0;
            }
            self.deliver_at(back, (lid, 0), &smp);
        }
        self.follow_network();
    }

    fn carry_gmp(&mut self, (source, from): (usize, End), lid: u16, mut datagram: Datagram) {
        if source != ADMINISTRATOR {
            name_port_by_guid(&self.subnet.port(source), &mut datagram.mad);
        }
        let network = &self.subnet.topology.network;
        let (Ok(at), Some(header)) =
            (network.route(from, lid, Lane::Data), mad::Header::parse(&datagram.mad))
        else {
            return;
        };
        let (source_lid, is_for_qp1) = (network.lid_of(from), datagram.peer.qpn == GSI_QPN);
        match header.class {
            _ if source == ADMINISTRATOR => {
                self.deliver_at(at, (source_lid, GSI_QPN), &datagram.mad)
            }
            class::PERFORMANCE
                if is_for_qp1 && matches!(header.method, method::GET | method::SET) =>
            {
                let back = network.route(at, source_lid, Lane::Data);
                self.account_traffic();
                self.subnet.topology.network.answer_performance(at, &mut datagram.mad);
                if let Ok(back) = back {
                    self.deliver_at(back, (lid, GSI_QPN), &datagram.mad);
                }
            }
            class::SUBNET_ADMINISTRATION
                if is_for_qp1 && network.manager_port() == Some(network.addressed(at)) =>
            {
                self.hand_over(
                    ADMINISTRATOR,
                    (PortAddress::Lid(source_lid), GSI_QPN),
                    &datagram.mad,
                );
            }
            _ => {
                let adapter = self.subnet.topology.occupants.get(&at).copied();
                self.pass_to_adapter(source, adapter, &datagram);
            }
        }
    }

    /// Sends those that are new, and with `again` those that have not been repressed.
    pub fn send_traps(&mut self, again: bool) {
        for (from, lid, trap) in self.subnet.topology.network.send_traps(again) {
            self.carry_smp(from, lid, trap);
        }
        if self.subnet.topology.network.has_traps() {
            self.timers.set(Timer::Traps, TRAP_PERIOD);
        }
    }

    /// An adapter on which no program has run has nobody to take it.
    fn deliver_at(&mut self, at: End, (lid, qpn): (u16, u32), mad: &Mad) {
        if let Some(adapter) = self.subnet.topology.occupants.get(&at) {
            self.hand_over(*adapter, (PortAddress::Lid(lid), qpn), mad);
        }
    }

    /// `qpn` is the QP at both ends.
    fn hand_over(&mut self, adapter: usize, (port, qpn): (PortAddress, u32), mad: &Mad) {
        let now = self.managers.now();
        self.manager(adapter).mads.handle_datagram(now, qpn, Address { port, qpn }, mad);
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

    /// A MAD for no port is lost, and so is one for a program's own QP unless it goes as a packet.
    fn pass_to_adapter(&mut self, source: usize, adapter: Option<usize>, datagram: &Datagram) {
        let (Datagram { qpn, peer, mad }, own) = (datagram, self.subnet.port(source));
        if let Some(message) =
            self.recorder.is_tracing().then(|| softib_wire::cm::Message::parse(mad)).flatten()
        {
            let node = &self.subnet.adapters[source].node;
            self.recorder.note("cm", (None, None), || {
                (message.body.name().to_uppercase(), format!("from {node}"))
            });
        }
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
}
