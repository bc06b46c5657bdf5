//! A program's QP as the target of packets.

use softib_adapter::fabric::{Cqe, Keys, MemberId, SgeList, Side, index_of};
use softib_shm::Direction;
use softib_shm::atomic::Ordering::{Relaxed, SeqCst};
use softib_shm::atomic::fence;
use softib_shm::receive_ring::Receive;
use softib_transport::packets::{Answer, Obstacle, Target, Verdict};
use softib_transport::{
    CompletionFlags, FLUSH_BYTES, Link, Nak, Opcode, QueuePair, Segment, Span, Spans,
};
use softib_wire::packet::Header;
use softib_wire::{Grh, Psn};

use super::placement::{Stream, Unreachable};
use super::{Envelope, ProgramEnd};
use crate::registry::Registry;

/// How much of a long READ is answered before others get a turn.
const ANSWERS_PER_TURN: usize = 4;

struct Program<'a> {
    registry: &'a mut Registry,
    qp: &'a QueuePair,
    held: &'a mut Option<Receive>,
    envelope: &'a Envelope,
    grh: Option<Grh>,
}

fn obstacle(unreachable: Unreachable, nak: Nak) -> Obstacle {
    match unreachable {
        Unreachable::Passing => Obstacle::Busy,
        Unreachable::Unmapped => nak.into(),
    }
}

impl Registry {
    /// Applies a check of keys. One that the daemon is changing draws no NAK.
    fn with_keys<T>(
        &mut self,
        check: impl FnOnce(&mut Keys) -> Result<T, Nak>,
    ) -> Result<T, Obstacle> {
        let mut keys = Keys::new(self.fabric);
        match check(&mut keys) {
            Ok(found) if self.settle_for_keys(&keys) => Ok(found),
            Err(nak) if !keys.met_change => Err(nak.into()),
            _ => Err(Obstacle::Busy),
        }
    }

    fn remote_span(&mut self, qp: &QueuePair, segment: &Segment) -> Result<Span, Obstacle> {
        self.with_keys(|keys| qp.check_remote_key(segment, keys))
    }

    pub(super) fn take_request(
        &mut self,
        (qp, end): (&QueuePair, &mut ProgramEnd),
        (envelope, grh): (&Envelope, Option<Grh>),
        packet: (&Header, &[u8]),
    ) -> Verdict {
        let responder = &mut end.connection.responder;
        let verdict = responder.handle(
            qp,
            packet,
            &mut Program { registry: self, qp, held: &mut end.held, envelope, grh },
        );
        self.expected_psn(qp.number)
            .inspect(|psn| psn.store(responder.expected_psn().value(), Relaxed));
        if verdict != Verdict::Accepted && responder.awaits_receive() {
            self.wake_when_posted(qp.number, qp.number);
        }
        verdict
    }

    /// Sends what a responder owes, as far as one turn allows.
    pub fn send_answers(&mut self, qpn: u32) {
        let Some(mut end) = self.qps[qpn].packets.take() else { return };
        let (qp, receives) = (self.qps[qpn].config.qp, self.qps[qpn].receives);
        let (envelope, responder) = (end.connection.envelope(&qp), &mut end.connection.responder);
        if responder.awaits_receive() && qp.state().receives() && receives.ring.peek().is_ok() {
            responder.note_receive_posted(&qp);
        }
        let mut refused = None;
        for answer in std::iter::from_fn(|| responder.poll_answer()).take(ANSWERS_PER_TURN) {
            let (segment, burst) = match answer {
                Answer::Acknowledge(header) => {
                    self.link.send(&envelope, header, &[]);
                    continue;
                }
                Answer::Read(segment, burst) => (segment, burst),
            };
            if segment.reads_flush_key() {
                self.link.send_burst(&envelope, burst, &[0; FLUSH_BYTES][..burst.length as usize]);
                continue;
            }
            let span = if qp.state().receives() {
                self.remote_span(&qp, &segment)
            } else {
                Err(Obstacle::Busy)
            };
            let send = |span| {
                self.send_spans(qpn, &[span], &envelope, burst)
                    .map_err(|cause| obstacle(cause, Nak::TargetMemory))
            };
            if let Err(Obstacle::Refused(nak)) = span.and_then(send)
                && !burst.is_repeat
            {
                refused = Some((burst.psn(), nak));
                break;
            }
        }
        if responder.has_answers() {
            self.link.touched.push(qpn);
        }
        self.qps[qpn].packets = Some(end);
        refused.into_iter().for_each(|(psn, nak)| self.refuse_late(qpn, psn, nak));
    }

    /// For a packet that had passed the checks.
    pub(super) fn refuse_late(&mut self, qpn: u32, psn: Psn, nak: Nak) {
        let qp = self.qps[qpn].config.qp;
        self.qps[qpn]
            .packets
            .iter_mut()
            .for_each(|end| end.connection.responder.refuse(&qp, psn, nak));
        self.send_answers(qpn);
        self.react(qpn, self.mention_peer(qpn, qp.attributes.dest_qpn), nak, |registry| {
            registry.take_held(qpn).map(|receive| (qpn, receive))
        });
    }

    pub fn take_held(&mut self, qpn: u32) -> Option<Receive> {
        self.qps[qpn].packets.as_mut()?.held.take()
    }
}

impl Program<'_> {
    fn receive(&mut self) -> Result<Receive, Obstacle> {
        if self.held.is_none() {
            let receives = self.registry.qps[self.qp.number].receives;
            *self.held = receives.ring.take_next(index_of(self.qp.number), 0);
            if self.held.is_some_and(|receive| receives.falls_below_limit(receive)) {
                self.registry.srq_limit_reached(self.qp.number);
            }
        }
        self.held.ok_or(Obstacle::NoReceive)
    }

    fn place_send(
        &mut self,
        segment: &Segment,
        header: &Header,
        payload: &[u8],
    ) -> Result<(), Obstacle> {
        let (qp, receive, mut list, mut spans) =
            (self.qp, self.receive()?, SgeList::new(), Spans::new());
        self.registry.qps[qp.number].receives.read_list(receive, &mut list);
        self.registry.with_keys(|keys| {
            qp.check_receive(segment, self.grh.is_some(), &list, keys, &mut spans)
        })?;
        let with_grh = self.grh.map(|grh| {
            let length = payload.len() as u16 + if segment.opcode.has_immediate() { 4 } else { 0 };
            [&grh.emit(length, qp.port.link == Link::Roce), payload].concat()
        });
        if segment.opcode == Opcode::SendWithInvalidate {
            // A repeated packet would find the key gone.
            self.registry.check_thawed(qp.number, &spans).map_err(|_| Obstacle::Busy)?;
            self.registry.invalidate_window(qp, header.immediate).map_err(Nak::Invalidation)?;
        }
        let (stream, payload) =
            (Stream { qpn: qp.number, is_response: false }, with_grh.as_deref().unwrap_or(payload));
        self.registry
            .place_payload(stream, &spans, payload, header.last)
            .map_err(|cause| obstacle(cause, Nak::ReceiveMemory))
    }

    fn complete(&mut self, receive: Receive, segment: &Segment, header: &Header) {
        let (qp, known) = (self.qp, &self.registry.qps[self.qp.number]);
        let (flags, immediate) = match segment.opcode {
            Opcode::Send => (CompletionFlags::empty(), 0),
            Opcode::SendWithInvalidate => (CompletionFlags::WITH_INVALIDATE, header.immediate),
            _ => (CompletionFlags::WITH_IMMEDIATE, header.immediate.to_be()),
        };
        let (receives, cqe) = (
            known.receives,
            Cqe {
                tag: known.config.tag,
                token: receive.0,
                opcode: segment.opcode,
                flags: if self.grh.is_some() { flags | CompletionFlags::GRH } else { flags },
                length: qp.header_room() + segment.offset + segment.length,
                immediate,
                source_qp: if qp.qp_type.is_datagram() {
                    header.source_qpn
                } else {
                    qp.attributes.dest_qpn
                },
                source_lid: self.envelope.source.lid,
                sl: qp.reported_sl(&self.envelope.destination),
                ..Cqe::default()
            },
        );
        self.registry.complete(qp.number, Side::Receive, cqe, header.solicited);
        receives.end_turn(receive.sequence());
    }

    fn count(&self, bytes: u32, fetches: bool) {
        self.registry.fabric.qp(self.qp.number).served.count(bytes, fetches, self.qp.mtu());
    }
}

impl Target for Program<'_> {
    fn place(
        &mut self,
        segment: &Segment,
        header: &Header,
        payload: &[u8],
    ) -> Result<(), Obstacle> {
        if segment.opcode.is_send() {
            self.place_send(segment, header, payload)?;
        } else {
            let span = match self.registry.remote_span(self.qp, segment) {
                Err(refused @ Obstacle::Refused(Nak::ImmediateKey(_))) => {
                    return self.receive().and(Err(refused));
                }
                span => span?,
            };
            let stream = Stream { qpn: self.qp.number, is_response: false };
            segment.opcode.has_immediate().then(|| self.receive()).transpose()?;
            self.registry
                .place_payload(stream, &[span], payload, header.last)
                .map_err(|cause| obstacle(cause, Nak::TargetMemory))?;
        }
        if header.last {
            self.count(segment.offset + segment.length, false);
            let receive = self.held.take_if(|_| segment.opcode != Opcode::Write);
            receive.into_iter().for_each(|receive| self.complete(receive, segment, header));
        }
        Ok(())
    }

    fn check_read(&mut self, segment: &Segment) -> Result<(), Obstacle> {
        self.registry.remote_span(self.qp, segment).map(|_| self.count(segment.length, true))
    }

    fn update(
        &mut self,
        segment: &Segment,
        change: impl FnOnce(u64) -> u64,
    ) -> Result<u64, Obstacle> {
        let (address, qpn) = (self.registry.remote_span(self.qp, segment)?.address, self.qp.number);
        let lock = self.registry.fabric.atomic_lock(self.qp.port.guid, address);
        if lock.swap(qpn, SeqCst) != 0 {
            fence(SeqCst);
            self.registry.revoke(|subject| subject & MemberId::ATOMIC != 0);
        }
        let member = &self.registry.members[&self.registry.qps[qpn].owner.member];
        let copy = |direction, mut word: [u8; 8]| {
            member.copy(direction, word.as_mut_slice().into(), address, false).map(|()| word)
        };
        let original =
            copy(Direction::FromPeer, [0; 8]).map(u64::from_ne_bytes).and_then(|original| {
                match change(original) {
                    same if same == original => Ok(original),
                    result => copy(Direction::ToPeer, result.to_ne_bytes()).map(|_| original),
                }
            });
        lock.store(0, SeqCst);
        original
            .inspect(|_| self.count(8, true))
            .map_err(|error| obstacle(error.into(), Nak::TargetMemory))
    }
}
