//! The receiving half of a connection.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};
use softib_wire::packet::{Header, Operation, Service, syndrome};
use softib_wire::{Mtu, Psn};

use super::{BURST_BYTES, Burst};
use crate::{
    Atomic, DropCause, Fault, Nak, Opcode, QpType, QueuePair, Segment, Sge, Status, limits,
};

/// More than an honest requester has under way.
const REMEMBERED: usize = 2 * limits::OUTSTANDING_READS as usize;
const MOST_ANSWERS: usize = 4 * REMEMBERED;

/// Why a packet that is in order cannot be carried out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Obstacle {
    NoReceive,
    Refused(Nak),
    /// It will pass soon. The packet counts as lost.
    Busy,
    /// The caller keeps the packet and those that follow, and brings them again.
    Postponed,
}

impl From<Nak> for Obstacle {
    fn from(nak: Nak) -> Self {
        Self::Refused(nak)
    }
}

/// The memory and the receives behind a QP. It applies the checks of keys.
pub trait Target {
    /// For a SEND or a WRITE. A receive that a lost message had taken serves the next.
    fn place(&mut self, segment: &Segment, header: &Header, payload: &[u8])
    -> Result<(), Obstacle>;

    fn check_read(&mut self, segment: &Segment) -> Result<(), Obstacle>;

    /// For an atomic. Gives the word as it was before.
    fn update(&mut self, segment: &Segment, atomic: Atomic) -> Result<u64, Obstacle>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Accepted,
    Duplicate,
    Dropped,
    Fault(Fault),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Answer {
    Acknowledge(Header),
    /// The segment says which bytes the burst carries.
    Read(Segment, Burst),
}

/// The SEND or WRITE that has begun.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Message {
    is_write: bool,
    srqn: u32,
    offset: u32,
    remote: Sge,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
enum Fetch {
    Read(Sge),
    /// With its result, so that it is never executed twice.
    Atomic(u64),
    AtomicWrite,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Responder {
    /// That of the requests, which the answers have too.
    service: Service,
    expected: Psn,
    msn: u32,
    message: Option<Message>,
    /// The syndrome of the NAK that it has sent for `expected`. One is enough.
    refused: Option<u8>,
    fetches: VecDeque<(Psn, Fetch)>,
    answers: VecDeque<Answer>,
}

impl Responder {
    pub fn new(expected: Psn) -> Self {
        Self { expected, ..Self::default() }
    }

    pub fn expected_psn(&self) -> Psn {
        self.expected
    }

    /// Takes a request packet that has passed [`QueuePair::check_path`].
    pub fn handle(
        &mut self,
        qp: &QueuePair,
        (header, payload): (&Header, &[u8]),
        target: &mut impl Target,
    ) -> Verdict {
        let Some(opcode) =
            Opcode::of(header.operation).filter(|_| self.answers.len() < MOST_ANSWERS)
        else {
            return Verdict::Dropped;
        };
        self.service = header.service;
        let is_reliable = qp.qp_type.is_reliable();
        if header.first && !is_reliable {
            self.message = None;
        }
        // The rest of a message that has lost a packet.
        if !is_reliable && !header.first && self.message.is_none() {
            return Verdict::Dropped;
        }
        let segment = self.segment(qp, opcode, header, payload.len() as u32);
        if let Err(drop_cause) = qp.check_sequence(&segment, self.expected) {
            return self.out_of_sequence(qp, &segment, drop_cause);
        }
        let Err(obstacle) = self.execute(qp, &segment, (header, payload), target) else {
            (self.expected, self.refused) =
                (header.psn.advance(qp.mtu().packets(segment.length)), None);
            if is_reliable && !opcode.has_response() && (header.wants_ack || header.last) {
                self.acknowledge(qp);
            }
            return Verdict::Accepted;
        };
        let (code, verdict) = match obstacle {
            Obstacle::Postponed => return Verdict::Dropped,
            Obstacle::Busy => (syndrome::SEQUENCE, Verdict::Dropped),
            Obstacle::NoReceive => {
                let timer = qp.attributes.min_rnr_timer;
                (syndrome::NOT_READY | timer, Verdict::Fault(Fault::ReceiverNotReady(timer)))
            }
            Obstacle::Refused(nak) => (code_of(nak), Verdict::Fault(Fault::Nak(nak))),
        };
        match is_reliable {
            true => self.send_nak(qp, code),
            false => self.message = None,
        }
        verdict
    }

    fn segment(&self, qp: &QueuePair, opcode: Opcode, header: &Header, payload: u32) -> Segment {
        let named = |length| Sge { address: header.address, length, key: header.key };
        let begun = self.message.filter(|_| !header.first);
        let (length, remote) = match opcode {
            Opcode::Read => (header.length, named(header.length)),
            _ if opcode.is_atomic() => (8, named(8)),
            _ => (payload, begun.map_or(named(header.length), |message| message.remote)),
        };
        // A packet shows only that its sender's MTU is no smaller, unless more follow.
        let least =
            Mtu::ALL.into_iter().find(|mtu| mtu.bytes() >= payload).unwrap_or(limits::PORT_MTU);
        Segment {
            opcode,
            psn: header.psn,
            offset: begun.map_or(0, |message| message.offset),
            length,
            ends_message: header.last,
            mtu: if header.last { least.max(qp.mtu()) } else { least },
            qkey: header.qkey,
            srqn: header.srqn,
            remote,
        }
    }

    fn execute(
        &mut self,
        qp: &QueuePair,
        segment: &Segment,
        (header, payload): (&Header, &[u8]),
        target: &mut impl Target,
    ) -> Result<(), Obstacle> {
        let (is_write, end) =
            (segment.opcode.is_write(), segment.offset.saturating_add(segment.length));
        let continues = match self.message {
            Some(begun) => !header.first && (begun.is_write, begun.srqn) == (is_write, header.srqn),
            None => header.first,
        };
        let is_full = header.last || segment.length == segment.mtu.bytes();
        let is_short = is_write && header.last && end < segment.remote.length;
        if !continues || !is_full || is_short || end > limits::MESSAGE_BYTES {
            return Err(Nak::Disorder.into());
        }
        qp.check_operation(segment)?;
        qp.check_mtu(segment)?;
        let fetch = match segment.opcode {
            Opcode::Read => Some(target.check_read(segment).map(|()| Fetch::Read(segment.remote))?),
            Opcode::FetchAdd => {
                Some(Fetch::Atomic(target.update(segment, Atomic::FetchAdd(header.swap_or_add))?))
            }
            Opcode::CompareSwap => {
                let atomic =
                    Atomic::CompareSwap { compare: header.compare, swap: header.swap_or_add };
                Some(Fetch::Atomic(target.update(segment, atomic)?))
            }
            Opcode::AtomicWrite => {
                let word = payload.try_into().map_err(|_| Nak::Disorder)?;
                target.update(segment, Atomic::Write(u64::from_ne_bytes(word)))?;
                Some(Fetch::AtomicWrite)
            }
            _ => target.place(segment, header, payload).map(|()| None)?,
        };
        self.message = (!header.last).then_some(Message {
            is_write,
            srqn: header.srqn,
            offset: end,
            remote: segment.remote,
        });
        self.msn = self.msn.wrapping_add(header.last.into());
        if let Some(fetch) = fetch {
            self.fetches.truncate(REMEMBERED - 1);
            self.fetches.push_front((header.psn, fetch));
            self.answer_fetch(qp, segment, fetch);
        }
        Ok(())
    }

    fn answer_fetch(&mut self, qp: &QueuePair, segment: &Segment, fetch: Fetch) {
        let header = |operation| self.header(qp, operation, segment.psn, syndrome::ACK);
        let answer = match fetch {
            Fetch::Atomic(original) => {
                Answer::Acknowledge(Header { original, ..header(Operation::AtomicAcknowledge) })
            }
            Fetch::AtomicWrite => Answer::Acknowledge(header(Operation::ReadResponse)),
            Fetch::Read(_) => {
                let (whole, length) = (header(Operation::ReadResponse), segment.length);
                let is_repeat = segment.psn != self.expected;
                Answer::Read(
                    *segment,
                    Burst {
                        whole,
                        mtu: qp.mtu(),
                        offset: 0,
                        length,
                        ends_message: true,
                        is_repeat,
                    },
                )
            }
        };
        self.answers.push_back(answer);
    }

    fn out_of_sequence(
        &mut self,
        qp: &QueuePair,
        segment: &Segment,
        drop_cause: DropCause,
    ) -> Verdict {
        if !qp.qp_type.is_reliable() {
            self.message = None;
        } else if segment.psn.is_before(self.expected) {
            self.repeat(qp, segment);
            return Verdict::Duplicate;
        } else if self.refused.is_none() {
            self.send_nak(qp, syndrome::SEQUENCE);
        }
        Verdict::Fault(Fault::Unanswered(drop_cause))
    }

    /// A READ may be asked for again from any of its packets.
    fn repeat(&mut self, qp: &QueuePair, segment: &Segment) {
        if !segment.opcode.has_response() {
            return self.acknowledge(qp);
        }
        let is_it = |(psn, fetch): &&(Psn, Fetch)| match *fetch {
            Fetch::Atomic(_) => segment.opcode.is_atomic() && *psn == segment.psn,
            Fetch::AtomicWrite => segment.opcode == Opcode::AtomicWrite && *psn == segment.psn,
            Fetch::Read(whole) => {
                let offset = u64::from(segment.psn.since(*psn)) * u64::from(qp.mtu().bytes());
                let place = (whole.key, whole.address.wrapping_add(offset));
                segment.opcode == Opcode::Read
                    && place == (segment.remote.key, segment.remote.address)
                    && offset + u64::from(segment.length) <= whole.length.into()
            }
        };
        if let Some((_, fetch)) = self.fetches.iter().find(is_it).copied() {
            // The requester has gone back, and will ask again for all that follows.
            let follows = |burst: &Burst| {
                !burst.psn().advance(burst.mtu.packets(burst.length) - 1).is_before(segment.psn)
            };
            self.answers
                .retain(|answer| !matches!(answer, Answer::Read(_, burst) if follows(burst)));
            self.answer_fetch(qp, segment, fetch);
        }
    }

    fn header(&self, qp: &QueuePair, operation: Operation, psn: Psn, syndrome: u8) -> Header {
        Header { service: self.service, syndrome, msn: self.msn, ..qp.header(operation, psn) }
    }

    fn answer(&mut self, qp: &QueuePair, psn: Psn, syndrome: u8) {
        // Any answer says all that an earlier ACK does.
        let is_ack = |header: &Header| {
            header.operation == Operation::Acknowledge && header.syndrome == syndrome::ACK
        };
        if matches!(self.answers.back(), Some(Answer::Acknowledge(header)) if is_ack(header)) {
            self.answers.pop_back();
        }
        let header = self.header(qp, Operation::Acknowledge, psn, syndrome);
        self.answers.push_back(Answer::Acknowledge(header));
    }

    fn acknowledge(&mut self, qp: &QueuePair) {
        self.answer(qp, self.expected.previous(), syndrome::ACK);
    }

    fn send_nak(&mut self, qp: &QueuePair, code: u8) {
        self.refused = Some(code);
        self.answer(qp, self.expected, code);
    }

    /// For bytes of packet `psn` that could not be moved after all. Nothing else is answered.
    pub fn refuse(&mut self, qp: &QueuePair, psn: Psn, nak: Nak) {
        self.answers.clear();
        self.message = None;
        if qp.qp_type.is_reliable() {
            self.answer(qp, psn, code_of(nak));
        }
    }

    pub fn awaits_receive(&self) -> bool {
        self.refused.is_some_and(|code| code & syndrome::KIND == syndrome::NOT_READY)
    }

    /// Tells a requester that waits out an RNR timer that it need not.
    pub fn note_receive_posted(&mut self, qp: &QueuePair) {
        self.refused = Some(syndrome::SEQUENCE);
        self.acknowledge(qp);
    }

    pub fn has_answers(&self) -> bool {
        !self.answers.is_empty()
    }

    /// Acknowledgements are coalesced for as long as this is not called.
    pub fn poll_answer(&mut self) -> Option<Answer> {
        match self.answers.front_mut()? {
            Answer::Read(segment, rest) if rest.length > BURST_BYTES => {
                let burst = Burst { length: BURST_BYTES, ends_message: false, ..*rest };
                rest.whole.psn = rest.whole.psn.advance(rest.mtu.packets(BURST_BYTES));
                (rest.offset, rest.length) = (rest.offset + BURST_BYTES, rest.length - BURST_BYTES);
                Some(Answer::Read(
                    Segment { offset: burst.offset, length: BURST_BYTES, ..*segment },
                    burst,
                ))
            }
            _ => self.answers.pop_front().map(|answer| match answer {
                Answer::Read(segment, burst) => Answer::Read(
                    Segment { offset: burst.offset, length: burst.length, ..segment },
                    burst,
                ),
                acknowledgement => acknowledgement,
            }),
        }
    }
}

fn code_of(nak: Nak) -> u8 {
    match Fault::Nak(nak).status(QpType::Rc) {
        Status::RemoteAccess => syndrome::REMOTE_ACCESS,
        Status::RemoteOperation => syndrome::REMOTE_OPERATION,
        _ => syndrome::INVALID_REQUEST,
    }
}
