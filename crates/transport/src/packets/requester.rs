//! The sending half of a connection.
//!
//! Packets are numbered from 0 without wrapping. Only headers have PSNs.

use std::collections::VecDeque;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use softib_wire::Psn;
use softib_wire::packet::{Header, Operation, Service, syndrome};

use super::congestion::Congestion;
use super::{BURST_BYTES, Burst, Time};
use crate::{
    LocalFault, Opcode, QpType, QueuePair, Retries, Retry, SendFlags, Status, ack_timeout,
    rnr_delay,
};

/// A longer READ is asked for in parts, because nothing else could slow its responder down.
const READ_PACKETS: u32 = 32;
/// A process can lose its core for this long. Adapters have such a floor too.
const SHORTEST_TIMEOUT: Duration = Duration::from_millis(4);

/// A request that leaves the adapter, without its buffers.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Work {
    pub opcode: Opcode,
    pub flags: SendFlags,
    pub length: u32,
    /// As a number on the wire.
    pub immediate: u32,
    pub address: u64,
    pub key: u32,
    pub compare_or_add: u64,
    pub swap: u64,
    /// The SRQ that it names, on an XRC connection.
    pub srqn: Option<u32>,
}

/// Why the oldest request has failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RequestError {
    Local(LocalFault),
    Unanswered,
    NotReady,
    /// With the status that its NAK stands for.
    Nak(Status),
}

impl RequestError {
    pub fn status(self) -> Status {
        match self {
            Self::Local(fault) => crate::Fault::Local(fault).status(QpType::Rc),
            Self::Unanswered => Status::RetriesExhausted,
            Self::NotReady => Status::RnrRetriesExhausted,
            Self::Nak(status) => status,
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
struct Queued {
    work: Work,
    start: u64,
    end: u64,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Requester {
    first_psn: Psn,
    queue: VecDeque<Queued>,
    /// The oldest packet without an answer, the next to send, the first never sent, and the end.
    acknowledged: u64,
    next: u64,
    frontier: u64,
    end: u64,
    /// Where each READ request and atomic that is under way ends.
    fetches: VecDeque<u64>,
    /// The same for all that are unanswered, even after going back. A responder repeats nothing
    /// that reaches beyond what it was first asked for.
    cuts: VecDeque<u64>,
    /// Further signs of the same loss are from before it went back.
    went_back_to: Option<u64>,
    /// When the wait for an answer began, and when packets were last repeated.
    waits_since: Option<Time>,
    probed_at: Time,
    /// After an RNR NAK.
    rests_until: Option<Time>,
    retries: Retries,
    congestion: Congestion,
    failure: Option<RequestError>,
    pub repeated_packets: u64,
}

impl Requester {
    pub fn new(first_psn: Psn) -> Self {
        Self { first_psn, ..Self::default() }
    }

    fn psn(&self, number: u64) -> Psn {
        self.first_psn.advance(number as u32)
    }

    pub fn next_psn(&self) -> Psn {
        self.psn(self.end)
    }

    /// Requests that [`Self::poll_completion`] has yet to give.
    pub fn requests(&self) -> usize {
        self.queue.len()
    }

    pub fn in_flight(&self) -> u32 {
        (self.next - self.acknowledged) as u32
    }

    pub fn has_sent_all(&self) -> bool {
        self.next == self.end
    }

    pub fn push(&mut self, qp: &QueuePair, work: Work) {
        let start = self.end;
        self.end += u64::from(qp.mtu().packets(work.length));
        self.queue.push_back(Queued { work, start, end: self.end });
    }

    fn index_of(&self, number: u64) -> usize {
        self.queue.partition_point(|queued| queued.end <= number)
    }

    /// What may be sent now, within `allowance` packets, and which of the requests it is from.
    pub fn next_burst(&self, qp: &QueuePair, allowance: u32) -> Option<(usize, Burst)> {
        let (index, mtu) = (self.index_of(self.next), qp.mtu());
        let Queued { work, start, .. } = *self.queue.get(index)?;
        let room = self.congestion.window.saturating_sub(self.in_flight()).min(allowance);
        let is_fenced = work.flags.contains(SendFlags::FENCE)
            && self.fetches.front().is_some_and(|end| *end <= start);
        let is_at_limit = work.opcode.has_response()
            && self.fetches.len() >= qp.attributes.max_rd_atomic.max(1).into();
        if room == 0
            || is_fenced
            || is_at_limit
            || self.rests_until.is_some()
            || self.failure.is_some()
        {
            return None;
        }
        let offset = (self.next - start) as u32 * mtu.bytes();
        let left = work.length - offset;
        let mut whole = Header {
            solicited: work.flags.contains(SendFlags::SOLICITED)
                && (work.opcode.is_send() || work.opcode.has_immediate()),
            wants_ack: qp.qp_type.is_reliable(),
            address: work.address,
            key: work.key,
            length: work.length,
            immediate: work.immediate,
            ..qp.header(work.opcode.operation()?, self.psn(self.next))
        };
        if let Some(srqn) = work.srqn {
            whole.service = Service::Xrc;
            whole.srqn = srqn;
        }
        match work.opcode {
            Opcode::Read => {
                let packets = match self.cuts.iter().find(|end| **end > self.next) {
                    Some(end) => (end - self.next) as u32,
                    None => self.congestion.window.min(READ_PACKETS),
                };
                whole.address = work.address.wrapping_add(offset.into());
                whole.length = left.min(packets * mtu.bytes());
            }
            Opcode::FetchAdd => whole.swap_or_add = work.compare_or_add,
            Opcode::CompareSwap => {
                (whole.compare, whole.swap_or_add) = (work.compare_or_add, work.swap)
            }
            _ => {
                let length = left.min(room * mtu.bytes()).min(BURST_BYTES);
                return Some((
                    index,
                    Burst {
                        whole,
                        mtu,
                        offset,
                        length,
                        ends_message: length == left,
                        is_repeat: false,
                    },
                ));
            }
        }
        Some((
            index,
            Burst { whole, mtu, offset: 0, length: 0, ends_message: true, is_repeat: false },
        ))
    }

    pub fn note_sent(&mut self, qp: &QueuePair, burst: &Burst, now: Time) {
        let (start, operation) = (self.next, burst.whole.operation);
        let length = if operation == Operation::Read { burst.whole.length } else { burst.length };
        self.next += u64::from(burst.mtu.packets(length));
        self.repeated_packets += self.next.min(self.frontier).saturating_sub(start);
        if !qp.qp_type.is_reliable() {
            (self.acknowledged, self.frontier) = (self.next, self.next);
            return;
        }
        let fetches = Opcode::of(operation).is_some_and(Opcode::has_response);
        if self.next > self.frontier {
            self.cuts.extend(fetches.then_some(self.next));
            self.frontier = self.next;
            self.congestion.note_sent(self.next - 1, now);
        }
        if fetches {
            self.fetches.push_back(self.next);
        }
        self.waits_since.get_or_insert(now);
    }

    fn advance(&mut self, until: u64, now: Time) {
        if until > self.acknowledged {
            self.congestion.note_progress((until - self.acknowledged) as u32, until, now);
            (self.acknowledged, self.next) = (until, self.next.max(until));
            self.fetches.retain(|end| *end > until);
            self.cuts.retain(|end| *end > until);
            (self.retries, self.rests_until) = (Retries::default(), None);
            self.waits_since = (until < self.frontier).then_some(now);
        }
    }

    /// Takes an answer as proof that all before `until` has arrived. False if that shows that the
    /// response to a READ or an atomic was lost.
    fn acknowledge(&mut self, until: u64, now: Time) -> bool {
        let mut passed = self
            .queue
            .range(self.index_of(self.acknowledged)..)
            .take_while(|queued| queued.start < until);
        let unanswered =
            passed.find(|queued| queued.work.opcode.has_response()).map(|queued| queued.start);
        self.advance(unanswered.unwrap_or(until), now);
        if self.acknowledged < until {
            self.go_back_once(now);
        }
        self.acknowledged == until
    }

    fn go_back(&mut self, now: Time) {
        (self.next, self.went_back_to, self.probed_at) =
            (self.acknowledged, Some(self.acknowledged), now);
        self.fetches.clear();
    }

    fn go_back_once(&mut self, now: Time) {
        if self.went_back_to != Some(self.acknowledged) {
            self.congestion.note_answer(now);
            self.congestion.note_loss();
            self.go_back(now);
        }
    }

    /// Takes a response. `store` puts bytes at an offset in the buffers of one of the requests, and
    /// gives false if it cannot yet. False if the packet answers nothing that is under way.
    pub fn handle(
        &mut self,
        qp: &QueuePair,
        now: Time,
        (header, payload): (&Header, &[u8]),
        store: impl FnOnce(usize, u32, &[u8]) -> Result<bool, LocalFault>,
    ) -> bool {
        let number = self.acknowledged + u64::from(header.psn.since(self.psn(self.acknowledged)));
        let is_ack = match (header.operation, header.syndrome & syndrome::KIND) {
            (operation, 0) => operation == Operation::Acknowledge,
            (Operation::Acknowledge, syndrome::NOT_READY | syndrome::SEQUENCE) => false,
            // A reserved kind, or a NAK that carries data.
            _ => return false,
        };
        if number >= self.frontier || self.failure.is_some() {
            // A responder repeats its last ACK when it has a receive again.
            if is_ack
                && header.psn.advance(1) == self.psn(self.acknowledged)
                && qp.attributes.waits_for_receives()
            {
                self.rests_until = None;
            }
            return false;
        }
        if !self.acknowledge(number + u64::from(is_ack), now) || is_ack {
            return true;
        }
        match (header.operation, header.syndrome & 0x7f) {
            (Operation::Acknowledge, syndrome::SEQUENCE) => self.go_back_once(now),
            (Operation::Acknowledge, code) if code & syndrome::KIND == syndrome::NOT_READY => {
                self.rest(qp, code, now)
            }
            (Operation::Acknowledge, code) => {
                self.fail(RequestError::Nak(match code {
                    syndrome::INVALID_REQUEST => Status::RemoteInvalidRequest,
                    syndrome::REMOTE_ACCESS => Status::RemoteAccess,
                    _ => Status::RemoteOperation,
                }));
            }
            _ => match self.take_bytes(qp, header, payload, store) {
                Ok(true) => self.advance(number + 1, now),
                Ok(false) => self.go_back_once(now),
                Err(fault) => self.fail(RequestError::Local(fault)),
            },
        }
        true
    }

    fn take_bytes(
        &self,
        qp: &QueuePair,
        header: &Header,
        payload: &[u8],
        store: impl FnOnce(usize, u32, &[u8]) -> Result<bool, LocalFault>,
    ) -> Result<bool, LocalFault> {
        let (index, own) = (self.index_of(self.acknowledged), qp.mtu().bytes());
        let Queued { work, start, .. } = self.queue[index];
        let (offset, length) = ((self.acknowledged - start) as u32 * own, payload.len() as u32);
        let left = work.length - offset;
        match (work.opcode, header.operation) {
            (Opcode::Read, Operation::ReadResponse) if length == own.min(left) => {
                // `store` may hold bytes back until a last packet.
                if length == left && !header.last {
                    return Err(LocalFault::Response);
                }
                store(index, offset, payload)
            }
            (Opcode::Read, Operation::ReadResponse) if length > own || !header.last => {
                Err(LocalFault::ResponseMtu { own, peer: length.next_power_of_two() })
            }
            (opcode, Operation::AtomicAcknowledge) if opcode.is_atomic() => {
                store(index, 0, &header.original.to_ne_bytes())
            }
            (Opcode::AtomicWrite, Operation::ReadResponse) if length == 0 => Ok(true),
            _ => Err(LocalFault::Response),
        }
    }

    fn rest(&mut self, qp: &QueuePair, timer: u8, now: Time) {
        if self.rests_until.is_none() {
            if let Retry::FailAfter(_) = self.retries.after_not_ready(&qp.attributes, timer) {
                return self.fail(RequestError::NotReady);
            }
            self.congestion.note_not_ready();
            self.go_back(now);
            (self.rests_until, self.waits_since) = (Some(now + rnr_delay(timer)), None);
        }
    }

    /// The oldest request that is not finished fails, and nothing more is sent.
    pub fn fail(&mut self, failure: RequestError) {
        self.failure.get_or_insert(failure);
    }

    /// When the QP's own timer ends.
    fn timeout(&self, qp: &QueuePair) -> Option<Time> {
        Some(self.waits_since? + ack_timeout(qp.attributes.timeout)?.max(SHORTEST_TIMEOUT))
    }

    /// A probe uses up no retry, but needs a QP that allows some.
    fn probe(&self, qp: &QueuePair) -> Option<Time> {
        let delay = self.congestion.probe_delay().filter(|_| qp.attributes.retry_count > 0)?;
        Some(self.waits_since?.max(self.probed_at) + delay)
    }

    pub fn deadline(&self, qp: &QueuePair) -> Option<Time> {
        let deadlines = [self.rests_until, self.timeout(qp), self.probe(qp)];
        deadlines.into_iter().flatten().min().filter(|_| self.failure.is_none())
    }

    pub fn handle_timeout(&mut self, qp: &QueuePair, now: Time) {
        self.rests_until.take_if(|end| *end <= now);
        if self.timeout(qp).is_some_and(|end| end <= now) {
            if let Retry::FailAfter(_) = self.retries.after_silence(&qp.attributes) {
                return self.fail(RequestError::Unanswered);
            }
            // The next wait begins when the packets really leave.
            self.waits_since = None;
        } else if self.probe(qp).is_some_and(|end| end <= now) {
            self.congestion.note_probe();
        } else {
            return;
        }
        self.congestion.note_loss();
        self.go_back(now);
    }

    /// The outcome of the oldest request, once it has one. A failure stays.
    pub fn poll_completion(&mut self) -> Option<Result<Work, RequestError>> {
        let is_done = self.queue.front().is_some_and(|oldest| oldest.end <= self.acknowledged);
        let done = is_done.then(|| self.queue.pop_front()).flatten();
        done.map(|queued| Ok(queued.work)).or(self.failure.map(Err))
    }
}
