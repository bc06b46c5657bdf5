//! A program's QP as the target of packets.

use serde::{Deserialize, Serialize};
use softib_shm::atomic::AtomicU32;
use softib_shm::atomic::Ordering::Relaxed;
use softib_shm::receive_ring::Receive;
use softib_transport::packets::{Answer, Burst, Obstacle, Responder, Target, Verdict};
use softib_transport::{Atomic, FLUSH_BYTES, Nak, Opcode, Origin, QueuePair, Segment, Span, Spans};
use softib_wire::packet::Header;
use softib_wire::{Grh, Psn};

use super::{Host, Payload, Unreachable};
use crate::execute::Source;
use crate::fabric::{Cqe, Fabric, Keys, QpTag, ReceiveView, SgeList, Side, index_of};

/// How much of a long READ is answered before others get a turn.
const ANSWERS_PER_TURN: usize = 4;

/// A request packet that has passed the checks of its path.
#[derive(Clone, Copy)]
pub struct Arrival<'a> {
    pub header: &'a Header,
    pub payload: &'a [u8],
    pub origin: &'a Origin,
    /// A datagram's.
    pub grh: Option<Grh>,
}

/// A receive that a message has taken, and the QP that it is from.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Held {
    receiver: u32,
    tag: QpTag,
    /// A [`Receive`].
    receive: u64,
}

/// What the receiving side of a QP remembers between packets, beside its [`Responder`].
#[derive(Default, Serialize, Deserialize)]
pub struct Receiving {
    /// The receive of the message under way.
    held: Option<Held>,
    /// The QP in which a message last looked for a receive.
    receiver: u32,
}

impl Receiving {
    /// Carries out a request for `qp`.
    pub fn take_request(
        &mut self,
        fabric: &'static Fabric,
        host: &mut impl Host,
        (qp, responder): (&QueuePair, &mut Responder),
        arrival: Arrival<'_>,
    ) -> Verdict {
        let program = Program { fabric, host, qp };
        let mut delivery = Delivery { program, state: self, arrival };
        let verdict = responder.handle(qp, (arrival.header, arrival.payload), &mut delivery);
        if let Some((config, _)) = host.qp(qp.number)
            && config.expected_psn != 0
            && let Some(psn) = fabric.arena.get::<AtomicU32>(config.expected_psn)
        {
            psn.store(responder.expected_psn().value(), Relaxed);
        }
        verdict
    }

    /// Sends what `qp` owes, as far as one turn allows. An error is for a READ whose bytes could
    /// not be had after all, and the caller is to refuse that.
    pub fn send_answers(
        &self,
        fabric: &'static Fabric,
        host: &mut impl Host,
        (qp, responder): (&QueuePair, &mut Responder),
    ) -> Result<(), (Psn, Nak)> {
        // Once an XRC SRQ has gone, the repeated request draws a NAK.
        let has_receive = |(_, receives): (_, &ReceiveView)| receives.ring.peek().is_ok();
        if responder.awaits_receive()
            && qp.state().receives()
            && host.qp(self.receiver).is_none_or(has_receive)
        {
            responder.note_receive_posted(qp);
        }
        let mut program = Program { fabric, host, qp };
        for _ in 0..ANSWERS_PER_TURN {
            match responder.poll_answer() {
                None => break,
                Some(Answer::Acknowledge(header)) => program.host.send(header, &[]),
                Some(Answer::Read(segment, burst)) => {
                    if let Err(Obstacle::Refused(nak)) = program.answer_read(&segment, burst)
                        && !burst.is_repeat
                    {
                        return Err((burst.psn(), nak));
                    }
                }
            }
        }
        Ok(())
    }

    /// The QP whose next receive would end an RNR wait.
    pub fn receiver(&self) -> u32 {
        self.receiver
    }

    pub fn holds_receive(&self) -> bool {
        self.held.is_some()
    }

    /// Takes away the receive of the message under way. Gives its QP, with the tag that it had
    /// then: an XRC SRQ may be destroyed in the middle of a message.
    pub fn take_held(&mut self) -> Option<(u32, QpTag, Receive)> {
        self.held.take().map(|held| (held.receiver, held.tag, Receive(held.receive)))
    }
}

fn obstacle(unreachable: Unreachable, nak: Nak) -> Obstacle {
    match unreachable {
        Unreachable::Passing => Obstacle::Busy,
        Unreachable::Unmapped => nak.into(),
    }
}

/// The keys and memory behind the QP that a packet is addressed to.
struct Program<'a, H> {
    fabric: &'static Fabric,
    host: &'a mut H,
    qp: &'a QueuePair,
}

impl<H: Host> Program<'_, H> {
    /// The QP whose receives, keys and memory a request uses: this one, or an XRC SRQ's proxy.
    fn receiver_of(&self, segment: &Segment) -> Result<QueuePair, Obstacle> {
        let (config, _) = self.host.qp(self.qp.number).ok_or(Obstacle::Busy)?;
        if config.xrc.is_none() {
            return Ok(*self.qp);
        }
        let proxy = self.host.qp(segment.srqn).map(|(proxy, _)| *proxy);
        Ok(config.through_proxy(segment.srqn, proxy)?.qp)
    }

    /// Applies a check of keys. One that the daemon is changing draws no NAK.
    fn with_keys<T>(
        &mut self,
        check: impl FnOnce(&mut Keys) -> Result<T, Nak>,
    ) -> Result<T, Obstacle> {
        let mut keys = Keys::new(self.fabric);
        match check(&mut keys) {
            Ok(found) if self.host.settle(&keys) => Ok(found),
            Err(nak) if !keys.met_change => Err(nak.into()),
            _ => Err(Obstacle::Busy),
        }
    }

    fn remote_span(&mut self, receiver: &QueuePair, segment: &Segment) -> Result<Span, Obstacle> {
        self.with_keys(|keys| receiver.check_remote_key(segment, keys))
    }

    fn answer_read(&mut self, segment: &Segment, burst: Burst) -> Result<(), Obstacle> {
        if segment.reads_flush_key() {
            for (header, part) in burst.packets() {
                self.host.send(header, &[0; FLUSH_BYTES][part]);
            }
            return Ok(());
        }
        if !self.qp.state().receives() {
            return Err(Obstacle::Busy);
        }
        let receiver = self.receiver_of(segment)?;
        let span = self.remote_span(&receiver, segment)?;
        self.host
            .send_burst(burst, receiver.number, &[span])
            .map_err(|cause| obstacle(cause, Nak::TargetMemory))
    }

    /// Counts the message that `segment` ends.
    fn count(&self, segment: &Segment) {
        let served = &self.fabric.qp(self.qp.number).served;
        served.count(segment.offset + segment.length, segment.opcode.fetches(), self.qp.mtu());
    }
}

/// One request packet on its way into a program.
struct Delivery<'a, H> {
    program: Program<'a, H>,
    state: &'a mut Receiving,
    arrival: Arrival<'a>,
}

impl<H: Host> Delivery<'_, H> {
    /// The receive of the message under way, which takes the next one if it has none.
    fn receive(&mut self, receiver: u32) -> Result<(Receive, ReceiveView), Obstacle> {
        let (config, &receives) = self.program.host.qp(receiver).ok_or(Obstacle::Busy)?;
        let tag = config.tag;
        match self.state.held {
            Some(held) if held.tag == tag => return Ok((Receive(held.receive), receives)),
            Some(_) => return Err(Nak::Disorder.into()),
            None => {}
        }
        self.state.receiver = receiver;
        let receive = receives.ring.take_next(index_of(receiver), 0).ok_or(Obstacle::NoReceive)?;
        self.state.held = Some(Held { receiver, tag, receive: receive.0 });
        if receives.falls_below_limit(receive) {
            self.program.host.raise_srq_limit(receiver);
        }
        Ok((receive, receives))
    }

    fn place_send(&mut self, receiver: &QueuePair, segment: &Segment) -> Result<(), Obstacle> {
        let Arrival { header, payload, grh, .. } = self.arrival;
        let (receive, receives) = self.receive(receiver.number)?;
        let mut list = SgeList::new();
        receives.read_list(receive, &mut list);
        let mut spans = Spans::new();
        self.program.with_keys(|keys| {
            receiver.check_receive(segment, grh.is_some(), &list, keys, &mut spans)
        })?;
        let host = &mut *self.program.host;
        if segment.opcode == Opcode::SendWithInvalidate {
            // A repeated packet would find the key gone.
            if !host.can_place(receiver.number, &spans) {
                return Err(Obstacle::Busy);
            }
            host.invalidate(receiver, header.immediate).map_err(Nak::Invalidation)?;
        }
        let with_grh = grh.map(|grh| [&receiver.received_grh(&grh, segment), payload].concat());
        let bytes = with_grh.as_deref().unwrap_or(payload);
        host.place(Payload { header, bytes, receiver: receiver.number, spans: &spans })
            .map_err(|cause| obstacle(cause, Nak::ReceiveMemory))
    }

    fn place_write(&mut self, receiver: &QueuePair, segment: &Segment) -> Result<(), Obstacle> {
        let span = match self.program.remote_span(receiver, segment) {
            Err(refused @ Obstacle::Refused(Nak::ImmediateKey(_))) => {
                return self.receive(receiver.number).and(Err(refused));
            }
            span => span?,
        };
        if segment.opcode.has_immediate() {
            self.receive(receiver.number)?;
        }
        let Arrival { header, payload: bytes, .. } = self.arrival;
        self.program
            .host
            .place(Payload { header, bytes, receiver: receiver.number, spans: &[span] })
            .map_err(|cause| obstacle(cause, Nak::TargetMemory))
    }

    /// Completes the receive of the message that `segment` ends.
    fn complete(&mut self, segment: &Segment) -> Option<()> {
        let Program { host, qp, .. } = &mut self.program;
        let Arrival { header, origin, grh, .. } = self.arrival;
        let Held { receiver, tag, receive } = self.state.held.take()?;
        let receive = Receive(receive);
        let source = Source::new(host.qp(qp.number)?.0, origin);
        let receives = *host.qp(receiver)?.1;
        let immediate = segment.opcode.convert_immediate(header.immediate);
        let length = segment.offset + segment.length;
        let cqe = Cqe::of_receive(tag, receive, source, segment.opcode, immediate, length)
            .with_header_room(qp, grh.is_some());
        host.complete(receiver, Side::Receive, cqe, header.solicited);
        receives.end_turn(receive.sequence());
        Some(())
    }
}

impl<H: Host> Target for Delivery<'_, H> {
    fn place(&mut self, segment: &Segment, _: &Header, _: &[u8]) -> Result<(), Obstacle> {
        let receiver = self.program.receiver_of(segment)?;
        if segment.opcode.is_send() {
            self.place_send(&receiver, segment)?;
        } else {
            self.place_write(&receiver, segment)?;
        }
        if segment.ends_message {
            self.program.count(segment);
            if segment.opcode != Opcode::Write {
                self.complete(segment);
            }
        }
        Ok(())
    }

    fn check_read(&mut self, segment: &Segment) -> Result<(), Obstacle> {
        let receiver = self.program.receiver_of(segment)?;
        self.program.remote_span(&receiver, segment)?;
        self.program.count(segment);
        Ok(())
    }

    fn update(&mut self, segment: &Segment, atomic: Atomic) -> Result<u64, Obstacle> {
        let receiver = self.program.receiver_of(segment)?;
        let address = self.program.remote_span(&receiver, segment)?.address;
        let original = self.program.host.update(receiver.number, address, atomic);
        let original = original.map_err(|cause| obstacle(cause, Nak::TargetMemory))?;
        let original = original.ok_or(Obstacle::Postponed)?;
        self.program.count(segment);
        Ok(original)
    }
}
