//! Checking each packet that arrives, and giving it to its QP. None of it is trusted.

use softib_adapter::packets::Unreachable;
use softib_control::PacketCounters;
use softib_management::mad::Address;
use softib_transport::packets::{RequestError, Verdict};
use softib_transport::{
    AddressVector, DropCause, Fault, GlobalRoute, LocalFault, Nak, Origin, Port, QueuePair,
};
use softib_wire::mad::{GSI_QKEY, GSI_QPN};
use softib_wire::packet::{Header, Operation, Service};
use softib_wire::{DEFAULT_PKEY, Grh, MULTICAST_QPN, Network};

use super::placement::Stream;
use super::socket::Inbox;
use super::{Envelope, ProgramEnd};
use crate::handles::AdapterId;
use crate::management::address_of;
use crate::registry::Registry;

/// After this many bytes a receiver answers, so that its sender's window keeps moving.
const BYTES_PER_ANSWER: usize = 120 << 10;

fn count(counters: &mut PacketCounters, verdict: Verdict) {
    use DropCause::{AnswersElsewhere, ConnectedElsewhere, Partition, Psn, Qkey};
    let counter = match verdict {
        Verdict::Accepted => return,
        Verdict::Duplicate => &mut counters.duplicate,
        Verdict::Dropped => &mut counters.out_of_sequence,
        Verdict::Fault(Fault::Unanswered(cause)) => match cause {
            Partition { .. } => &mut counters.wrong_partition,
            AnswersElsewhere(_) | ConnectedElsewhere(_) => &mut counters.wrong_source,
            Qkey { .. } => &mut counters.wrong_key,
            Psn { .. } => &mut counters.out_of_sequence,
            _ => &mut counters.unmatched,
        },
        Verdict::Fault(Fault::Nak(Nak::RemoteKey(_) | Nak::ImmediateKey(_))) => {
            &mut counters.wrong_key
        }
        Verdict::Fault(Fault::ReceiverNotReady(_)) => &mut counters.not_ready,
        Verdict::Fault(Fault::Nak(_) | Fault::Local(_)) => &mut counters.refused,
    };
    *counter += 1;
}

/// Who has sent a packet to `qp`. On a connection to another host, only the address says so.
pub(super) fn origin_of(qp: &QueuePair, envelope: &Envelope, header: &Header) -> Origin {
    let qpn = if qp.qp_type.is_datagram() {
        header.source_qpn
    } else if envelope.is_local {
        envelope.source_qpn
    } else {
        qp.attributes.dest_qpn
    };
    Origin {
        qpn,
        qp_type: header.service.into(),
        port: envelope.source,
        pkey: header.pkey,
        destination: envelope.destination,
    }
}

/// Whether a packet may reach `qp`. One from another host must have the peer's address.
pub fn check_origin(qp: &QueuePair, envelope: &Envelope, header: &Header) -> Result<(), DropCause> {
    let Envelope { source, destination, is_local, .. } = *envelope;
    qp.check_path(&origin_of(qp, envelope, header))?;
    if is_local {
        return Ok(());
    }
    if !qp.port.is_networked {
        return Err(DropCause::OtherPort(destination));
    }
    if qp.qp_type.is_connected() && !source.answers_to(&qp.attributes.address) {
        return Err(DropCause::AnswersElsewhere(qp.attributes.address));
    }
    Ok(())
}

impl Registry {
    pub fn receive_packets(&mut self) {
        let mut inbox = self.link.inbox.take().unwrap_or_else(Inbox::new);
        for address in self.link.addresses().collect::<Vec<_>>() {
            self.link.sockets[&address].receive(&mut inbox);
            let mut unanswered = 0;
            for datagram in &inbox.datagrams {
                let route = GlobalRoute { dgid: datagram.ip.destination, ..GlobalRoute::default() };
                let envelope = Envelope {
                    source: Port::remote(datagram.ip.source),
                    source_qpn: 0,
                    destination: AddressVector { global: Some(route), ..AddressVector::default() },
                    is_local: false,
                    adapter: None,
                };
                for packet in inbox.packets(datagram) {
                    let mut network =
                        Network::Roce { ip: datagram.ip, source_port: datagram.source_port, id: 0 };
                    let checked = network.check(packet);
                    if let Some(capture) = &mut self.link.capture {
                        capture.record(&network, packet);
                        capture.flush();
                    }
                    self.arrive(&envelope, network.grh(), checked);
                    unanswered += packet.len();
                }
                if unanswered >= BYTES_PER_ANSWER {
                    unanswered = 0;
                    self.answer_touched();
                    self.link.send_remote();
                }
            }
        }
        self.finish_placement();
        self.link.inbox = Some(inbox);
    }

    pub(super) fn deliver_local(&mut self) {
        let frames = std::mem::take(&mut self.link.local);
        self.link.capture.iter_mut().for_each(|capture| capture.record_all(&frames));
        for (envelope, range) in &frames.list {
            let mut network = envelope.network();
            let checked = network.check(&frames.bytes[range.clone()]);
            self.arrive(envelope, network.grh(), checked);
        }
        self.finish_placement();
    }

    /// `packet` is `None` if its ICRC is wrong, or it is too short to have one.
    fn arrive(&mut self, envelope: &Envelope, grh: Option<Grh>, packet: Option<&[u8]>) {
        if self.link.bars(envelope) {
            self.link.counters.injected_drops += 1;
            return;
        }
        let counters = &mut self.link.counters;
        counters.received += 1;
        let Some(packet) = packet else {
            counters.bad_icrc += 1;
            return;
        };
        let Some((header, payload)) = Header::parse(packet) else {
            counters.malformed += 1;
            return;
        };
        let (packet, grh) = ((&header, payload), grh.filter(|_| header.service == Service::Ud));
        let receivers = match (header.service, header.dest_qpn) {
            (Service::Ud, GSI_QPN) => {
                let verdict = self.take_mad(envelope, packet).map_or_else(
                    |drop_cause| Verdict::Fault(Fault::Unanswered(drop_cause)),
                    |()| Verdict::Accepted,
                );
                return count(&mut self.link.counters, verdict);
            }
            (Service::Ud, MULTICAST_QPN) if envelope.destination.is_multicast() => {
                self.objects.groups.receivers(
                    &self.subnet,
                    &self.objects.qps,
                    &envelope.source,
                    &envelope.destination,
                )
            }
            (_, qpn) => return self.deliver(qpn, (envelope, grh), packet),
        };
        receivers.into_iter().for_each(|qpn| self.deliver(qpn, (envelope, grh), packet));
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
        self.manager(adapter).mads.handle_datagram(now, GSI_QPN, from, mad);
        Ok(())
    }

    pub(super) fn deliver(
        &mut self,
        qpn: u32,
        route: (&Envelope, Option<Grh>),
        packet: (&Header, &[u8]),
    ) {
        if self.wait_for_thaw(qpn, route, packet) {
            return;
        }
        let (envelope, header) = (route.0, packet.0);
        let is_response = header.operation.is_response();
        if header.first || self.link.placement.stream() != Some(Stream { qpn, is_response }) {
            self.finish_placement();
        }
        let verdict = self
            .deliver_to_bridge(qpn, envelope, packet)
            .unwrap_or_else(|| self.deliver_to_program(qpn, route, packet))
            .unwrap_or_else(|drop_cause| Verdict::Fault(Fault::Unanswered(drop_cause)));
        count(&mut self.link.counters, verdict);
        if envelope.is_local && !is_response {
            self.tell_requester(envelope.source_qpn, qpn, header, verdict);
        }
        match verdict {
            _ if self.objects.qps.get(qpn).is_none() => {}
            Verdict::Fault(Fault::Nak(nak)) => {
                // The buffer is about to be the program's again.
                self.finish_placement();
                self.send_answers(qpn);
                let sender = match header.service {
                    _ if envelope.is_local => self.objects.mention(envelope.source_qpn, None),
                    Service::Ud => format!(
                        "QP {:#x} on {}",
                        header.source_qpn,
                        envelope.source.ip_gid.unwrap_or_default().to_ip()
                    ),
                    _ => self
                        .objects
                        .mention_peer(qpn, self.objects.qps[qpn].config.qp.attributes.dest_qpn),
                };
                self.react(qpn, sender, nak, |objects| objects.take_held(qpn));
            }
            // Before a later WRITE changes the bytes.
            Verdict::Accepted if header.operation == Operation::Read => self.send_answers(qpn),
            _ => {}
        }
    }

    fn deliver_to_program(
        &mut self,
        qpn: u32,
        route: (&Envelope, Option<Grh>),
        packet: (&Header, &[u8]),
    ) -> Result<Verdict, DropCause> {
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
        let verdict = match packet.0.operation.is_response() {
            true if self.take_response(&qp, &mut end, packet) => Verdict::Accepted,
            true => Verdict::Duplicate,
            false => self.take_request((&qp, &mut end), route, packet),
        };
        self.objects.qps[qpn].packets = Some(end);
        if qp.qp_type.is_reliable() {
            self.link.touch(qpn);
        }
        Ok(verdict)
    }

    /// The wire carries no cause, but here both ends are known.
    fn tell_requester(
        &mut self,
        requester: u32,
        responder: u32,
        header: &Header,
        verdict: Verdict,
    ) {
        let expected = self
            .objects
            .qps
            .get(responder)
            .and_then(|qp| Some(qp.packets.as_ref()?.connection.responder.expected_psn()));
        let has_faults = self.link.faults().is_some_and(|faults| !faults.are_harmless());
        // A reliable requester learns of a missing receive from the answer.
        match verdict {
            Verdict::Fault(Fault::ReceiverNotReady(_)) if header.service.is_reliable() => {}
            Verdict::Fault(fault) => self.note_stall(requester, responder, fault),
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
    pub(super) fn finish_placement(&mut self) {
        let (Some(Stream { qpn, is_response }), Err(Unreachable::Unmapped)) =
            (self.link.placement.stream(), self.link.placement.write(&self.objects.members))
        else {
            return;
        };
        let Some(end) = &mut self.objects.qps[qpn].packets else { return };
        if is_response {
            return end.connection.requester.fail(RequestError::Local(LocalFault::Memory));
        }
        let nak =
            if end.receiving.holds_receive() { Nak::ReceiveMemory } else { Nak::TargetMemory };
        let psn = end.connection.responder.expected_psn().previous();
        self.refuse_late(qpn, psn, nak);
    }

    pub(super) fn answer_touched(&mut self) {
        self.deliver_overdue();
        self.finish_placement();
        let mut touched = std::mem::take(&mut self.link.touched);
        touched.sort_unstable();
        touched.dedup();
        touched.into_iter().for_each(|qpn| self.visit(qpn));
    }
}
