//! A program's QP as the target of packets.

use softib_adapter::execute::{Source, update_word};
use softib_adapter::fabric::{Cqe, Keys, MemberId, QpTag, SgeList, Side, index_of};
use softib_shm::atomic::Ordering::{Relaxed, SeqCst};
use softib_shm::atomic::fence;
use softib_shm::receive_ring::Receive;
use softib_transport::packets::{Answer, Burst, Obstacle, Target, Verdict};
use softib_transport::{Atomic, FLUSH_BYTES, Nak, Opcode, QueuePair, Segment, Span, Spans};
use softib_wire::packet::Header;
use softib_wire::{Grh, Psn};

use super::arrivals::origin_of;
use super::placement::{Stream, Unreachable};
use super::{Envelope, ProgramEnd};
use crate::registry::Registry;

/// How much of a long READ is answered before others get a turn.
const ANSWERS_PER_TURN: usize = 4;

/// A receive that a message has taken, and the QP that it is from.
#[derive(Clone, Copy)]
pub struct HeldReceive {
    receiver: u32,
    tag: QpTag,
    receive: Receive,
}

/// The receives, keys and memory behind the QP that a packet is addressed to.
struct Program<'a> {
    registry: &'a mut Registry,
    qp: &'a QueuePair,
    held: &'a mut Option<HeldReceive>,
    receiver: &'a mut u32,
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

    /// The QP whose receives, keys and memory a request to `qp` uses: that one, or an XRC SRQ's
    /// proxy.
    fn receiver_of(&self, qp: &QueuePair, segment: &Segment) -> Result<QueuePair, Nak> {
        let config = &self.qps[qp.number].config;
        if config.xrc.is_none() {
            return Ok(*qp);
        }
        let proxy = self.qps.get(segment.srqn).map(|proxy| proxy.config);
        Ok(config.through_proxy(segment.srqn, proxy)?.qp)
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
        let ProgramEnd { connection, held, receiver, .. } = end;
        let responder = &mut connection.responder;
        let mut program = Program { registry: self, qp, held, receiver, envelope, grh };
        let verdict = responder.handle(qp, packet, &mut program);
        self.expected_psn(qp.number)
            .inspect(|psn| psn.store(responder.expected_psn().value(), Relaxed));
        if verdict != Verdict::Accepted && responder.awaits_receive() {
            self.wake_when_posted(*receiver, qp.number);
        }
        verdict
    }

    /// Sends what a responder owes, as far as one turn allows.
    pub fn send_answers(&mut self, qpn: u32) {
        let Some(mut end) = self.qps[qpn].packets.take() else { return };
        let qp = self.qps[qpn].config.qp;
        // Once an XRC SRQ has gone, the repeated request draws a NAK.
        let has_receive =
            || self.qps.get(end.receiver).is_none_or(|it| it.receives.ring.peek().is_ok());
        let is_ready_again =
            end.connection.responder.awaits_receive() && qp.state().receives() && has_receive();
        let (envelope, responder) = (end.connection.envelope(&qp), &mut end.connection.responder);
        if is_ready_again {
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
            if qp.state().receives()
                && let Err(Obstacle::Refused(nak)) =
                    self.answer_read(&qp, &segment, &envelope, burst)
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

    fn answer_read(
        &mut self,
        qp: &QueuePair,
        segment: &Segment,
        envelope: &Envelope,
        burst: Burst,
    ) -> Result<(), Obstacle> {
        let receiver = self.receiver_of(qp, segment)?;
        let span = self.remote_span(&receiver, segment)?;
        self.send_spans(receiver.number, &[span], envelope, burst)
            .map_err(|cause| obstacle(cause, Nak::TargetMemory))
    }

    /// Sends a NAK for a packet that had passed the checks.
    pub(super) fn refuse_late(&mut self, qpn: u32, psn: Psn, nak: Nak) {
        let qp = self.qps[qpn].config.qp;
        self.qps[qpn]
            .packets
            .iter_mut()
            .for_each(|end| end.connection.responder.refuse(&qp, psn, nak));
        self.send_answers(qpn);
        self.react(qpn, self.mention_peer(qpn, qp.attributes.dest_qpn), nak, |registry| {
            registry.take_held(qpn)
        });
    }

    /// Takes away the receive that a message to QP `qpn` holds, and says whose it is.
    pub fn take_held(&mut self, qpn: u32) -> Option<(u32, Receive)> {
        let held = self.qps[qpn].packets.as_mut()?.held.take()?;
        // An XRC SRQ may be destroyed in the middle of a message.
        let is_there = self.qps.get(held.receiver)?.config.tag == held.tag;
        is_there.then_some((held.receiver, held.receive))
    }
}

impl Program<'_> {
    /// The receive of the message under way, which takes the next one if it has none.
    fn receive(&mut self, receiver: u32) -> Result<Receive, Obstacle> {
        let known = &self.registry.qps[receiver];
        let tag = known.config.tag;
        let receives = known.receives;
        if let Some(held) = self.held {
            return if held.tag == tag { Ok(held.receive) } else { Err(Nak::Disorder.into()) };
        }
        *self.receiver = receiver;
        let receive = receives.ring.take_next(index_of(receiver), 0).ok_or(Obstacle::NoReceive)?;
        *self.held = Some(HeldReceive { receiver, tag, receive });
        if receives.falls_below_limit(receive) {
            self.registry.srq_limit_reached(receiver);
        }
        Ok(receive)
    }

    fn place_payload(
        &mut self,
        receiver: u32,
        spans: &[Span],
        payload: &[u8],
        header: &Header,
    ) -> Result<(), Unreachable> {
        let stream = Stream { qpn: self.qp.number, is_response: false };
        self.registry.place_payload(stream, receiver, spans, payload, header.last)
    }

    fn place_send(
        &mut self,
        receiver: &QueuePair,
        segment: &Segment,
        header: &Header,
        payload: &[u8],
    ) -> Result<(), Obstacle> {
        let receive = self.receive(receiver.number)?;
        let mut list = SgeList::new();
        let mut spans = Spans::new();
        self.registry.qps[receiver.number].receives.read_list(receive, &mut list);
        self.registry.with_keys(|keys| {
            receiver.check_receive(segment, self.grh.is_some(), &list, keys, &mut spans)
        })?;
        let with_grh =
            self.grh.map(|grh| [&receiver.received_grh(&grh, segment), payload].concat());
        if segment.opcode == Opcode::SendWithInvalidate {
            // A repeated packet would find the key gone.
            self.registry.check_thawed(receiver.number, &spans).map_err(|_| Obstacle::Busy)?;
            self.registry
                .invalidate_window(receiver, header.immediate)
                .map_err(Nak::Invalidation)?;
        }
        self.place_payload(receiver.number, &spans, with_grh.as_deref().unwrap_or(payload), header)
            .map_err(|cause| obstacle(cause, Nak::ReceiveMemory))
    }

    fn place_write(
        &mut self,
        receiver: &QueuePair,
        segment: &Segment,
        header: &Header,
        payload: &[u8],
    ) -> Result<(), Obstacle> {
        let span = match self.registry.remote_span(receiver, segment) {
            Err(refused @ Obstacle::Refused(Nak::ImmediateKey(_))) => {
                return self.receive(receiver.number).and(Err(refused));
            }
            span => span?,
        };
        if segment.opcode.has_immediate() {
            self.receive(receiver.number)?;
        }
        self.place_payload(receiver.number, &[span], payload, header)
            .map_err(|cause| obstacle(cause, Nak::TargetMemory))
    }

    fn complete(&mut self, held: HeldReceive, segment: &Segment, header: &Header) {
        let origin = origin_of(self.qp, self.envelope, header);
        let source = Source::new(&self.registry.qps[self.qp.number].config, &origin);
        let immediate = segment.opcode.convert_immediate(header.immediate);
        let length = segment.offset + segment.length;
        let cqe =
            Cqe::of_receive(held.tag, held.receive, source, segment.opcode, immediate, length)
                .with_header_room(self.qp, self.grh.is_some());
        let receives = self.registry.qps[held.receiver].receives;
        self.registry.complete(held.receiver, Side::Receive, cqe, header.solicited);
        receives.end_turn(held.receive.sequence());
    }

    /// Counts the message that `segment` ends.
    fn count(&self, segment: &Segment) {
        let served = &self.registry.fabric.qp(self.qp.number).served;
        served.count(segment.offset + segment.length, segment.opcode.fetches(), self.qp.mtu());
    }
}

impl Target for Program<'_> {
    fn place(
        &mut self,
        segment: &Segment,
        header: &Header,
        payload: &[u8],
    ) -> Result<(), Obstacle> {
        let receiver = self.registry.receiver_of(self.qp, segment)?;
        if segment.opcode.is_send() {
            self.place_send(&receiver, segment, header, payload)?;
        } else {
            self.place_write(&receiver, segment, header, payload)?;
        }
        if header.last {
            self.count(segment);
            if segment.opcode != Opcode::Write
                && let Some(held) = self.held.take()
            {
                self.complete(held, segment, header);
            }
        }
        Ok(())
    }

    fn check_read(&mut self, segment: &Segment) -> Result<(), Obstacle> {
        let receiver = self.registry.receiver_of(self.qp, segment)?;
        self.registry.remote_span(&receiver, segment)?;
        self.count(segment);
        Ok(())
    }

    fn update(&mut self, segment: &Segment, atomic: Atomic) -> Result<u64, Obstacle> {
        let receiver = self.registry.receiver_of(self.qp, segment)?;
        let address = self.registry.remote_span(&receiver, segment)?.address;
        let lock = self.registry.fabric.atomic_lock(receiver.port.guid, address);
        if lock.swap(self.qp.number, SeqCst) != 0 {
            fence(SeqCst);
            self.registry.revoke(|subject| subject & MemberId::ATOMIC != 0);
        }
        let member = &self.registry.members[&self.registry.qps[receiver.number].owner.member];
        let original =
            update_word(atomic, |direction, word| member.copy(direction, word, address, false));
        lock.store(0, SeqCst);
        let original = original.map_err(|error| obstacle(error.into(), Nak::TargetMemory))?;
        self.count(segment);
        Ok(original)
    }
}
