//! Carries MADs between ports, and to the agents that switches and adapters have in hardware.

use std::time::{Duration, Instant};

use softib_adapter::fabric::Fabric;
use softib_management::mad::{Address, Datagram, PortAddress};
use softib_subnet::{End, Lane};
use softib_transport::{Link, Port};
use softib_wire::mad::{self, GSI_QKEY, GSI_QPN, Mad, class, method};
use softib_wire::packet::{Header, Service};
use softib_wire::{DEFAULT_PKEY, Gid, PERMISSIVE_LID, Psn, sa};

use super::{ADMINISTRATOR, Managers, address_of};
use crate::handles::{AdapterId, Qpn};
use crate::link::{Envelope, PacketLink};
use crate::ports::Subnet;
use crate::ports::{address_vector, path_between};
use crate::recorder::Recorder;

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

/// What a MAD passes through on its way.
pub struct View<'a> {
    pub now: Instant,
    pub fabric: &'a Fabric,
    pub subnet: &'a mut Subnet,
    pub managers: &'a mut Managers,
    pub link: &'a mut PacketLink,
    pub recorder: &'a Recorder,
    /// Adds the QPs' traffic to the ports' counters, before those are read or the routes change.
    pub account_traffic: &'a mut dyn FnMut(&mut Subnet),
}

impl View<'_> {
    /// An adapter on which no program has run has nobody to take it.
    fn deliver_at(&mut self, at: End, (lid, qpn): (u16, u32), mad: &Mad) {
        if let Some(adapter) = self.subnet.topology.occupants.get(&at) {
            self.hand_over(*adapter, (PortAddress::Lid(lid), qpn), mad);
        }
    }

    /// `qpn` is the QP at both ends.
    fn hand_over(&mut self, adapter: AdapterId, (port, qpn): (PortAddress, u32), mad: &Mad) {
        self.managers.handle_mad(self.now, self.subnet, Address { port, qpn }, (adapter, qpn), mad);
    }
}

/// Where a MAD has ended.
#[derive(PartialEq, Eq)]
#[must_use]
pub enum Reached {
    /// At a subnet management agent, which may have changed the network.
    SubnetAgent,
    Other,
}

/// Carries MADs hop by hop, or hands them to the packet link.
#[derive(Default)]
pub struct Switch {
    /// Of the last MAD that went as a packet. Nobody checks it.
    psn: Psn,
    /// When the performance agents last got the QPs' traffic before a change.
    accounted: Option<Instant>,
}

impl Switch {
    /// Takes a MAD from an adapter or the administrator to where it is addressed.
    pub fn carry(&mut self, view: &mut View, source: AdapterId, datagram: Datagram) -> Reached {
        let from = match source {
            ADMINISTRATOR => view.subnet.topology.network.manager_port(),
            _ if view.subnet.link == Link::Roce => {
                let adapter = view.subnet.find(|port| address_of(port) == datagram.peer.port);
                self.pass_to_adapter(view, source, adapter, &datagram);
                return Reached::Other;
            }
            _ => view.subnet.adapters[source].end,
        };
        match (from, datagram.peer.port) {
            (Some(from), PortAddress::Lid(lid)) if datagram.qpn == 0 => {
                return self.carry_smp(view, from, lid, datagram.mad);
            }
            (Some(from), PortAddress::Lid(lid)) => {
                self.carry_gmp(view, (source, from), lid, datagram)
            }
            _ => {}
        }
        Reached::Other
    }

    /// Takes a subnet management packet, or a trap, to where it is addressed.
    pub fn carry_smp(&mut self, view: &mut View, from: End, lid: u16, mut smp: Mad) -> Reached {
        let network = &view.subnet.topology.network;
        let Some(header) = mad::Header::parse(&smp) else { return Reached::Other };
        let (at, source_lid) = match header.class {
            class::SUBNET_DIRECTED => {
                let source_lid = if lid == PERMISSIVE_LID { lid } else { network.lid_of(from) };
                (network.carry_directed(from, lid, &mut smp), source_lid)
            }
            _ => (network.route(from, lid, Lane::Management).ok(), network.lid_of(from)),
        };
        let Some(at) = at else { return Reached::Other };
        if !network.is_for_agent(at, &header) {
            view.deliver_at(at, (source_lid, 0), &smp);
            return Reached::Other;
        }
        if header.method == method::SET
            && self.accounted.is_none_or(|time| view.now - time > ACCOUNTING_PERIOD)
        {
            (view.account_traffic)(view.subnet);
            self.accounted = Some(view.now);
        }
        // The way back is found first, as the answer leaves before a link that it takes down drops.
        let network = &mut view.subnet.topology.network;
        let back = network.way_back(at, source_lid, &smp);
        if network.answer_smp([from, at], &mut smp)
            && let Some(back) = back
        {
            if header.class == class::SUBNET_DIRECTED {
                smp[softib_wire::smp::HOP_POINTER] = 0;
            }
            view.deliver_at(back, (lid, 0), &smp);
        }
        Reached::SubnetAgent
    }

    fn carry_gmp(
        &mut self,
        view: &mut View,
        (source, from): (AdapterId, End),
        lid: u16,
        mut datagram: Datagram,
    ) {
        if source != ADMINISTRATOR {
            name_port_by_guid(&view.subnet.port(source), &mut datagram.mad);
        }
        let network = &view.subnet.topology.network;
        let (Ok(at), Some(header)) =
            (network.route(from, lid, Lane::Data), mad::Header::parse(&datagram.mad))
        else {
            return;
        };
        let source_lid = network.lid_of(from);
        let is_for_qp1 = datagram.peer.qpn == GSI_QPN;
        match header.class {
            _ if source == ADMINISTRATOR => {
                view.deliver_at(at, (source_lid, GSI_QPN), &datagram.mad)
            }
            class::PERFORMANCE
                if is_for_qp1 && matches!(header.method, method::GET | method::SET) =>
            {
                let back = network.route(at, source_lid, Lane::Data);
                (view.account_traffic)(view.subnet);
                view.subnet.topology.network.answer_performance(at, &mut datagram.mad);
                if let Ok(back) = back {
                    view.deliver_at(back, (lid, GSI_QPN), &datagram.mad);
                }
            }
            class::SUBNET_ADMINISTRATION
                if is_for_qp1 && network.manager_port() == Some(network.addressed(at)) =>
            {
                view.hand_over(
                    ADMINISTRATOR,
                    (PortAddress::Lid(source_lid), GSI_QPN),
                    &datagram.mad,
                );
            }
            _ => {
                let adapter = view.subnet.topology.occupants.get(&at).copied();
                self.pass_to_adapter(view, source, adapter, &datagram);
            }
        }
    }

    /// A MAD for no port is lost, and so is one for a program's own QP unless it goes as a packet.
    fn pass_to_adapter(
        &mut self,
        view: &mut View,
        source: AdapterId,
        adapter: Option<AdapterId>,
        datagram: &Datagram,
    ) {
        let Datagram { qpn, peer, mad } = datagram;
        let own = view.subnet.port(source);
        if view.recorder.is_tracing()
            && let Some(message) = softib_wire::cm::Message::parse(mad)
        {
            let node = &view.subnet.adapters[source].node;
            view.recorder.note("cm", (None, None), || {
                (message.body.name().to_uppercase(), format!("from {node}"))
            });
        }
        let target = match (adapter, peer.port) {
            (Some(adapter), _) if view.link.carries_all() => view.subnet.port(adapter),
            (Some(adapter), _) if peer.qpn <= GSI_QPN => {
                if !view.fabric.is_cut(source.0, adapter.0) {
                    let from = Address { port: address_of(&own), qpn: *qpn };
                    view.managers.handle_mad(view.now, view.subnet, from, (adapter, peer.qpn), mad);
                }
                return;
            }
            (None, PortAddress::Gid(gid, 0)) if own.is_networked => Port::remote(gid),
            _ => return,
        };
        let destination = address_vector(&own, &path_between(&own, &target, 0));
        let envelope = Envelope {
            source: own,
            source_qpn: Qpn(*qpn),
            destination,
            is_local: adapter.is_some(),
            adapter,
        };
        self.psn = self.psn.advance(1);
        let header = Header {
            service: Service::Ud,
            first: true,
            last: true,
            pkey: DEFAULT_PKEY,
            dest_qpn: peer.qpn,
            psn: self.psn,
            qkey: GSI_QKEY,
            source_qpn: *qpn,
            ..Header::default()
        };
        view.link.send(&envelope, header, mad);
    }
}
