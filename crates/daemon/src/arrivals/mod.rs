//! Giving each packet that has arrived to its QP, and acting on the verdict.

mod thaw;

use softib_adapter::packets::Unreachable;
use softib_management::mad::Address;
use softib_transport::packets::{RequestError, Verdict};
use softib_transport::{DropCause, Fault, LocalFault, Nak, Port};
use softib_wire::mad::{GSI_QKEY, GSI_QPN};
use softib_wire::packet::{Header, Operation, Service};
use softib_wire::{DEFAULT_PKEY, Grh, MULTICAST_QPN};

pub use thaw::Thaw;

use crate::endpoints::Endpoints;
use crate::failures::Failures;
use crate::handles::{AdapterId, Qpn};
use crate::link::{Envelope, KeptPacket, PacketLink, ProgramEnd, Stream, check_origin};
use crate::management::{Managers, address_of};
use crate::objects::Objects;
use crate::ports::Subnet;
use crate::timers::Timers;

/// The packets that are kept for a QP while it is held. Further ones are lost.
const MOST_POSTPONED: usize = 1024;

/// Gives packets to programs' QPs and to QP1.
pub struct Arrivals<'a> {
    pub objects: &'a mut Objects,
    pub subnet: &'a mut Subnet,
    pub timers: &'a mut Timers,
    pub link: &'a mut PacketLink,
    pub managers: &'a mut Managers,
    pub thaw: &'a mut Thaw,
}

impl Arrivals<'_> {
    fn failures(&mut self) -> Failures<'_> {
        let Self { objects, subnet, timers, link, .. } = self;
        Failures { objects, subnet, timers, link }
    }

    fn endpoints(&mut self) -> Endpoints<'_> {
        let Self { objects, subnet, timers, link, .. } = self;
        Endpoints { objects, subnet, timers, link }
    }

    /// Takes a packet that is not for a bridge.
    pub fn arrive(&mut self, (envelope, grh): (&Envelope, Option<Grh>), packet: (&Header, &[u8])) {
        match (packet.0.service, packet.0.dest_qpn) {
            (Service::Ud, GSI_QPN) => {
                let verdict = match self.take_mad(envelope, packet) {
                    Ok(()) => Verdict::Accepted,
                    Err(drop_cause) => Verdict::Fault(Fault::Unanswered(drop_cause)),
                };
                self.link.count(verdict);
            }
            (Service::Ud, MULTICAST_QPN) if envelope.destination.is_multicast() => {
                let Objects { groups, qps, .. } = &*self.objects;
                for qpn in
                    groups.receivers(self.subnet, qps, &envelope.source, &envelope.destination)
                {
                    self.deliver(qpn, (envelope, grh), packet);
                }
            }
            (Service::Ud, qpn) => self.deliver(Qpn(qpn), (envelope, grh), packet),
            (_, qpn) => self.deliver(Qpn(qpn), (envelope, None), packet),
        }
    }

    /// Counts what a QP has made of a packet, and tells a sender on this fabric.
    pub fn conclude(
        &mut self,
        qpn: Qpn,
        envelope: &Envelope,
        header: &Header,
        outcome: Result<Verdict, DropCause>,
    ) -> Verdict {
        let verdict = outcome.unwrap_or_else(|cause| Verdict::Fault(Fault::Unanswered(cause)));
        self.link.count(verdict);
        if envelope.is_local && !header.operation.is_response() {
            self.tell_requester(envelope.source_qpn, qpn, header, verdict);
        }
        verdict
    }

    fn take_mad(
        &mut self,
        envelope: &Envelope,
        (header, mad): (&Header, &[u8]),
    ) -> Result<(), DropCause> {
        let is_it = |port: &Port| {
            port.answers_to(&envelope.destination) && (envelope.is_local || port.is_networked)
        };
        let adapter =
            envelope.adapter.filter(|adapter| self.subnet.adapters.get(*adapter).is_some());
        let adapter = adapter.or_else(|| self.subnet.find(is_it)).ok_or(DropCause::NoSuchQp)?;
        if self.subnet.is_cut_off(self.objects.fabric, &envelope.source, adapter) {
            return Err(DropCause::Unreachable);
        }
        if header.pkey | 0x8000 != DEFAULT_PKEY {
            return Err(DropCause::Partition { sent: header.pkey, expected: DEFAULT_PKEY });
        }
        if header.qkey != GSI_QKEY {
            return Err(DropCause::Qkey { sent: header.qkey, expected: GSI_QKEY });
        }
        let (from, now) = (
            Address { port: address_of(&envelope.source), qpn: header.source_qpn },
            self.managers.time(self.timers.now()),
        );
        self.managers.at(self.subnet, adapter).mads.handle_datagram(now, GSI_QPN, from, mad);
        Ok(())
    }

    /// Gives a packet to a program's QP, and acts on the verdict.
    fn deliver(&mut self, qpn: Qpn, route: (&Envelope, Option<Grh>), packet: (&Header, &[u8])) {
        if self.wait_for_thaw(qpn, route, packet) {
            return;
        }
        let (envelope, header) = (route.0, packet.0);
        let is_response = header.operation.is_response();
        if header.first || self.link.placement.stream() != Some(Stream { qpn, is_response }) {
            self.finish_placement();
        }
        let Some(outcome) = self.deliver_to_program(qpn, route, packet).transpose() else { return };
        let verdict = self.conclude(qpn, envelope, header, outcome);
        match verdict {
            _ if self.objects.qps.get(qpn).is_none() => {}
            Verdict::Fault(Fault::Nak(nak)) => {
                // The buffer is about to be the program's again.
                self.finish_placement();
                self.endpoints().send_answers(qpn);
                let sender = match header.service {
                    _ if envelope.is_local => self.objects.mention(envelope.source_qpn, None),
                    Service::Ud => format!(
                        "QP {:#x} on {}",
                        header.source_qpn,
                        envelope.source.ip_gid.unwrap_or_default().to_ip()
                    ),
                    _ => self.objects.mention_peer(qpn, self.objects.qps[qpn].peer()),
                };
                self.failures().react(qpn, sender, nak, |objects| objects.take_held(qpn));
            }
            // Before a later WRITE changes the bytes.
            Verdict::Accepted if header.operation == Operation::Read => {
                self.endpoints().send_answers(qpn)
            }
            _ => {}
        }
    }

    /// `None` if the packet is kept, because its QP is held.
    fn deliver_to_program(
        &mut self,
        qpn: Qpn,
        route: (&Envelope, Option<Grh>),
        packet: (&Header, &[u8]),
    ) -> Result<Option<Verdict>, DropCause> {
        let config = &self.objects.qps.get(qpn).ok_or(DropCause::NoSuchQp)?.config;
        let (qp, awaits_first_packet) = (config.qp, config.awaits_first_packet);
        if self.subnet.is_cut_off(self.objects.fabric, &route.0.source, AdapterId(config.adapter)) {
            return Err(DropCause::Unreachable);
        }
        check_origin(&qp, route.0, packet.0)?;
        let is_xrc = packet.0.service == Service::Xrc;
        if !packet.0.operation.is_response() {
            config.check_xrc_role(is_xrc)?;
        } else if is_xrc != config.xrc.is_some() {
            return Err(DropCause::OtherXrcRole);
        }
        // Its peer may be on this fabric, whatever address the packet claims.
        let is_peer = |end: &mut Box<ProgramEnd>| {
            qp.qp_type.is_datagram() || end.connection.path.is_local == route.0.is_local
        };
        let mut end = self.objects.qps[qpn]
            .packets
            .take_if(is_peer)
            .ok_or(DropCause::ConnectedElsewhere(qp.attributes.dest_qpn))?;
        if awaits_first_packet {
            self.objects.establish(qpn);
        }
        let mut verdict = match packet.0.operation.is_response() {
            _ if self.objects.holds.has(qpn) => None,
            true if self.endpoints().take_response(&qp, &mut end, packet) => {
                Some(Verdict::Accepted)
            }
            true => Some(Verdict::Duplicate),
            false => self.endpoints().take_request((&qp, &mut end), route, packet),
        };
        if verdict.is_none() {
            if end.postponed.packets.len() < MOST_POSTPONED {
                end.postponed.packets.push(KeptPacket::new(route, packet));
            } else {
                verdict = Some(Verdict::Dropped);
            }
        }
        self.objects.qps[qpn].packets = Some(end);
        if qp.qp_type.is_reliable() {
            self.link.touch(qpn);
        }
        Ok(verdict)
    }

    /// Delivers the packets that were kept while a QP was held.
    pub fn deliver_postponed(&mut self, qpn: Qpn) {
        if let Some(end) = &mut self.objects.qps[qpn].packets {
            let packets = std::mem::take(&mut end.postponed.packets);
            self.deliver_kept(qpn, packets);
        }
    }

    fn deliver_kept(&mut self, qpn: Qpn, packets: Vec<KeptPacket>) {
        for KeptPacket { envelope, grh, header, payload } in packets {
            self.deliver(qpn, (&envelope, grh), (&header, &payload));
        }
        self.finish_placement();
    }

    /// The wire carries no cause, but here both ends are known.
    fn tell_requester(
        &mut self,
        requester: Qpn,
        responder: Qpn,
        header: &Header,
        verdict: Verdict,
    ) {
        let expected =
            self.objects.qps.get(responder).and_then(|qp| {
                Some(qp.packets.as_ref()?.connection.state.responder.expected_psn())
            });
        let has_faults = self.link.faults().is_some_and(|faults| !faults.are_harmless());
        // A reliable requester learns of a missing receive from the answer.
        match verdict {
            Verdict::Fault(Fault::ReceiverNotReady(_)) if header.service.is_reliable() => {}
            Verdict::Fault(fault) => self.endpoints().note_stall(requester, responder, fault),
            _ => {}
        }
        let Some(end) = self.objects.qps.get_mut(requester).and_then(|qp| qp.packets.as_mut())
        else {
            return;
        };
        match verdict {
            Verdict::Accepted => end.drop_cause = None,
            Verdict::Duplicate | Verdict::Fault(Fault::Unanswered(DropCause::Psn { .. })) => {
                let drop_cause = expected
                    .filter(|_| !has_faults)
                    .map(|expected| DropCause::Psn { sent: header.psn, expected });
                end.drop_cause = end
                    .drop_cause
                    .filter(|first| matches!(first, DropCause::Psn { .. }))
                    .or(drop_cause);
            }
            Verdict::Fault(Fault::Unanswered(drop_cause)) => end.drop_cause = Some(drop_cause),
            Verdict::Fault(Fault::Nak(nak)) => end.nak = Some(nak),
            _ => {}
        }
    }

    /// Writes the bytes of a message that has not ended.
    pub fn finish_placement(&mut self) {
        let (Some(Stream { qpn, is_response }), Err(Unreachable::Unmapped)) =
            (self.link.placement.stream(), self.link.placement.write(&self.objects.members))
        else {
            return;
        };
        let Some(end) = &mut self.objects.qps[qpn].packets else { return };
        if is_response {
            return end.connection.state.requester.fail(RequestError::Local(LocalFault::Memory));
        }
        let nak = if end.connection.state.receiving.holds_receive() {
            Nak::ReceiveMemory
        } else {
            Nak::TargetMemory
        };
        let psn = end.connection.state.responder.expected_psn().previous();
        self.endpoints().refuse_late(qpn, psn, nak);
    }
}
