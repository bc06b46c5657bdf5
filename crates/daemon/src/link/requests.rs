//! A program's send queue on the packet link. The daemon keeps the lease while any is under way.

use std::time::Duration;

use softib_adapter::execute::{Executor, Own};
use softib_adapter::fabric::{Cqe, Early, Keys, SendRing, SgeList, Side, Wqe};
use softib_shm::atomic::Ordering::{Relaxed, SeqCst};
use softib_shm::atomic::fence;
use softib_transport::packets::{Burst, RequestError, Requester, Work};
use softib_transport::{
    Access, DropCause, Fault, KeyTable, LocalFault, Nak, QpState, QpType, QueuePair, SendFlags,
    Sge, Span, Spans, Status,
};
use softib_wire::Psn;
use softib_wire::packet::{Header, syndrome};

use super::placement::{Stream, Unreachable};
use super::responses::HeldReceive;
use super::{Connection, Envelope};
use crate::registry::Registry;
use crate::timers::Timer;

/// How much an unreliable QP sends before others get a turn. A reliable one has its window.
const BURSTS_PER_TURN: usize = 64;
const BYTES_PER_TURN: u32 = 512 << 10;
/// For a key that the daemon is changing.
const RETRY_PERIOD: Duration = Duration::from_millis(1);

pub struct ProgramEnd {
    pub connection: Connection,
    /// The receive that the message under way has taken.
    pub held: Option<HeldReceive>,
    /// The QP whose receives the latest request has used: this one, or an XRC SRQ's proxy.
    pub receiver: u32,
    /// What a local peer made of our packets.
    pub drop_cause: Option<DropCause>,
    pub nak: Option<Nak>,
}

/// Why a request's own bytes cannot be moved.
enum Hindrance {
    Passing,
    Fault(LocalFault),
}

impl From<Unreachable> for Hindrance {
    fn from(unreachable: Unreachable) -> Self {
        match unreachable {
            Unreachable::Passing => Self::Passing,
            Unreachable::Unmapped => Self::Fault(LocalFault::Memory),
        }
    }
}

/// A WQE as the requester's half of a connection takes it.
fn work_of(wqe: &Wqe, length: u32, is_xrc: bool) -> Work {
    let [_, _, compare_or_add, swap] = wqe.operands;
    let Sge { address, key, .. } = wqe.remote(length);
    Work {
        opcode: wqe.opcode,
        flags: wqe.flags,
        length,
        immediate: wqe.opcode.convert_immediate(wqe.immediate),
        address,
        key,
        compare_or_add,
        swap,
        srqn: is_xrc.then(|| wqe.srqn()),
    }
}

impl Registry {
    /// For a QP that has just got these attributes.
    pub fn choose_link(&mut self, qpn: u32, has_new_psn: bool) {
        let qp = self.qps[qpn].config.qp;
        if qp.state() == QpState::Rtr {
            let is_remote = self.subnet.is_remote(&qp.port, &qp.attributes.address);
            let by_packets = is_remote || self.link.carries_all();
            let may_get_packets = by_packets || (qp.qp_type.is_datagram() && qp.port.is_networked);
            let connection = Connection::new(&qp, !is_remote);
            let end = || {
                Box::new(ProgramEnd {
                    connection,
                    held: None,
                    receiver: qpn,
                    drop_cause: None,
                    nak: None,
                })
            };
            (self.qps[qpn].config.by_packets, self.qps[qpn].packets) =
                (by_packets, may_get_packets.then(end));
        } else if let Some(end) = self.qps[qpn].packets.as_mut().filter(|_| has_new_psn) {
            end.connection.requester = Requester::new(qp.attributes.sq_psn);
        }
    }

    /// Forgets what is under way, for a QP that fails or is reset.
    pub fn stop_sending_packets(&mut self, qpn: u32) {
        let Some(mut end) = self.qps[qpn].packets.take() else { return };
        end.connection.requester = Requester::new(end.connection.requester.next_psn());
        self.conclude_sending(&{ self.qps[qpn].config.qp }, &mut end.connection);
        self.qps[qpn].packets = Some(end);
    }

    fn queued_request(&self, qpn: u32, index: usize, list: &mut SgeList) -> Option<Wqe> {
        let position = self.fabric.qp(qpn).requester.head.load(Relaxed).wrapping_add(index as u32);
        SendRing::open(&self.fabric.arena, self.qps[qpn].config.sends)?.read(position, list)
    }

    /// The memory of a part of a queued request, whose keys may have gone since it was last checked.
    fn own_spans(
        &self,
        qp: &QueuePair,
        index: usize,
        (offset, length): (u32, u32),
    ) -> Result<Spans, Hindrance> {
        let (mut list, mut spans, mut keys) =
            (SgeList::new(), Spans::new(), Keys::new(self.fabric));
        let wqe = self
            .queued_request(qp.number, index, &mut list)
            .ok_or(Hindrance::Fault(LocalFault::Corrupt))?;
        if length == 0 {
            return Ok(spans);
        }
        if wqe.flags.contains(SendFlags::INLINE) {
            spans.extend(
                list.first()
                    .map(|copy| Span { address: copy.address.wrapping_add(offset.into()), length }),
            );
            return Ok(spans);
        }
        let need = if wqe.opcode.fetches() { Access::LOCAL_WRITE } else { Access::empty() };
        match keys.resolve_list(qp.local_user(), need, &list, (offset, length), &mut spans) {
            Err(_) if keys.met_change => Err(Hindrance::Passing),
            Err(fault) => Err(Hindrance::Fault(fault.into())),
            Ok(()) if spans.iter().map(|span| span.length).sum::<u32>() == length => Ok(spans),
            Ok(()) => Err(Hindrance::Fault(LocalFault::Corrupt)),
        }
    }

    /// Moves a connection's send queue on. False if what is next is the deferred path's: a local
    /// operation, a bad request, a flush or the end of a drain.
    pub fn send_packets(&mut self, qpn: u32) -> bool {
        let (qp, record) = (self.qps[qpn].config.qp, self.fabric.qp(qpn));
        let sends = matches!(qp.state(), QpState::Rts | QpState::Sqd) && qp.qp_type.is_connected();
        let Some(mut end) = self.qps[qpn].packets.take_if(|_| sends) else { return false };
        let connection = &mut end.connection;
        connection.requester.handle_timeout(&qp, self.link.now());
        let mut failure = self.complete_finished(qpn, &mut connection.requester);
        while failure.is_none() {
            record.requester.watched.store(1, Relaxed);
            let has_sent_all = self.transmit(&qp, connection);
            failure = self.complete_finished(qpn, &mut connection.requester);
            if !has_sent_all {
                break;
            }
            // The owner queues and then sets the flag; we clear it and then look again.
            record.requester.watched.store(0, SeqCst);
            fence(SeqCst);
            if !self.admit_request(&qp, &mut connection.requester) {
                break;
            }
        }
        record.requester.psn.store(connection.requester.next_psn().value(), Relaxed);
        self.conclude_sending(&qp, connection);
        let is_busy = connection.requester.requests() > 0;
        self.qps[qpn].packets = Some(end);
        if let Some(failure) = failure {
            self.fail_request(qpn, failure);
            return false;
        }
        is_busy || (qp.state() == QpState::Rts && self.qps[qpn].queued(record) == 0)
    }

    /// Gives the requester the next request, if that is one for it.
    fn admit_request(&mut self, qp: &QueuePair, requester: &mut Requester) -> bool {
        let (known, record, index) =
            (&self.qps[qp.number], self.fabric.qp(qp.number), requester.requests());
        let limit = match qp.state() {
            QpState::Sqd => known
                .drain
                .map_or(0, |drain| drain.until.wrapping_sub(record.requester.head.load(Relaxed))),
            _ => u32::MAX,
        };
        let mut list = SgeList::new();
        let is_there = (index as u32) < known.queued(record).min(limit);
        let wqe = is_there.then(|| self.queued_request(qp.number, index, &mut list)).flatten();
        let meta = wqe.map(|_| self.meta(qp.number, index)).unwrap_or_default();
        if let Some(left) = meta.wait() {
            self.timers.set(Timer::Sends(qp.number), left);
            return false;
        }
        if let Some(wqe) = wqe.filter(|_| meta.digest != 0)
            && let Some(own) = Own::read(self.fabric, qp.number)
        {
            self.check_unchanged(&Executor::new(self.fabric, own), &wqe, &list, meta);
        }
        let mut keys = Keys::new(self.fabric);
        let work = wqe
            .filter(|wqe| {
                wqe.opcode.operation().is_some()
                    && qp.qp_type.allows(wqe.opcode)
                    && meta.status == Status::Success
            })
            .and_then(|wqe| {
                let length =
                    qp.check_buffers(wqe.opcode, wqe.flags, &list, &mut keys, &mut Spans::new());
                let length = match length {
                    // That key is needed only when the answer comes.
                    Err(LocalFault::Key(_)) if wqe.opcode.fetches() => {
                        wqe.opcode.length_of(&list) as u32
                    }
                    length => length.ok()?,
                };
                Some(work_of(&wqe, length, self.qps[qp.number].config.xrc.is_some()))
            });
        if work.is_some_and(|work| work.opcode.fetches()) && !self.settle_for_keys(&keys) {
            self.timers.set(Timer::Sends(qp.number), RETRY_PERIOD);
            return false;
        }
        work.map(|work| requester.push(qp, work)).is_some()
    }

    /// False if some packets have to wait. Something will then bring the daemon back.
    fn transmit(&mut self, qp: &QueuePair, connection: &mut Connection) -> bool {
        let (envelope, now, mut sent) = (connection.envelope(qp), self.link.now(), 0);
        for _ in 0..BURSTS_PER_TURN {
            if connection.requester.has_sent_all()
                && !self.admit_request(qp, &mut connection.requester)
            {
                return true;
            }
            let allowance = if qp.qp_type.is_reliable() {
                self.allowance(qp, connection)
            } else {
                self.pace(&envelope)
            };
            let Some((index, burst)) = connection.requester.next_burst(qp, allowance) else {
                return false;
            };
            match self.send_own_bytes(qp, index, &envelope, burst) {
                Ok(()) => connection.requester.note_sent(qp, &burst, now),
                Err(Hindrance::Fault(fault)) if index == 0 => {
                    connection.requester.fail(RequestError::Local(fault));
                    return false;
                }
                Err(_) => {
                    self.timers.set(Timer::Sends(qp.number), RETRY_PERIOD);
                    return false;
                }
            }
            sent += burst.length;
            if sent >= BYTES_PER_TURN {
                break;
            }
        }
        self.timers.set(Timer::Sends(qp.number), Duration::ZERO);
        false
    }

    fn send_own_bytes(
        &mut self,
        qp: &QueuePair,
        index: usize,
        envelope: &Envelope,
        burst: Burst,
    ) -> Result<(), Hindrance> {
        let spans = self.own_spans(qp, index, (burst.offset, burst.length))?;
        Ok(self.send_spans(qp.number, &spans, envelope, burst)?)
    }

    pub(super) fn send_spans(
        &mut self,
        qpn: u32,
        spans: &[Span],
        envelope: &Envelope,
        burst: Burst,
    ) -> Result<(), Unreachable> {
        let mut bounce = std::mem::take(&mut self.bounce);
        let bytes = &mut bounce[..burst.length as usize];
        let outcome = self
            .load_spans(qpn, spans, bytes)
            .map(|()| self.link.send_burst(envelope, burst, bytes));
        self.bounce = bounce;
        outcome
    }

    fn complete_finished(&mut self, qpn: u32, requester: &mut Requester) -> Option<RequestError> {
        let record = &*self.fabric.qp(qpn).requester;
        loop {
            let Work { opcode, flags, length, .. } = match requester.poll_completion()? {
                Ok(work) => work,
                Err(failure) => return Some(failure),
            };
            // Once the completion is polled, the slot can be written again.
            let token = self.queued_request(qpn, 0, &mut SgeList::new()).unwrap_or_default().wr_id;
            let (tag, immediate) = (self.qps[qpn].config.tag, record.head.load(Relaxed));
            record.traffic.count(length, opcode.fetches(), self.qps[qpn].config.qp.mtu());
            record.stalls.end_wait();
            record.finish_oldest();
            if flags.contains(SendFlags::SIGNALED) {
                self.complete(
                    qpn,
                    Side::Send,
                    Cqe { tag, token, opcode, length, immediate, ..Cqe::default() },
                    false,
                );
            }
        }
    }

    fn fail_request(&mut self, qpn: u32, failure: RequestError) {
        let (known, qp) = (&self.qps[qpn], &self.qps[qpn].config.qp);
        let (end, peer) = (known.packets.as_deref(), qp.attributes.dest_qpn);
        let fault = match failure {
            RequestError::Local(fault) => Some(Fault::Local(fault)),
            RequestError::NotReady => Some(Fault::ReceiverNotReady(0)),
            RequestError::Unanswered => end.and_then(|end| end.drop_cause).map(Fault::Unanswered),
            RequestError::Nak(_) => end.and_then(|end| end.nak).map(Fault::Nak),
        };
        let cause = fault.map_or_else(
            || self.describe_unseen(qpn, failure.status()),
            |fault| self.describe(qpn, peer, fault),
        );
        let wqe = self.queued_request(qpn, 0, &mut SgeList::new()).unwrap_or_default();
        self.check_own_records(qpn);
        if let Some(own) = Own::read(self.fabric, qpn) {
            self.fail_oldest(&Executor::new(self.fabric, own), &wqe, failure.status(), cause);
        }
    }

    /// For a failure whose cause is on another host, or on the way.
    fn describe_unseen(&self, qpn: u32, status: Status) -> String {
        let qp = &self.qps[qpn].config.qp;
        let (own, path) = (qp.port.mtu.bytes(), qp.mtu().bytes());
        let why = match status {
            Status::RemoteAccess => "refused: the key, the address or the length is wrong, or the region lacks that access".into(),
            Status::RemoteInvalidRequest => {
                "refused: its receive is too short, its qp_access_flags lack that access, or the path MTUs differ".into()
            }
            Status::RemoteOperation => "could not use its own buffer".into(),
            _ if path > own => format!("got nothing: the path MTU is {path}, and this port's active MTU only {own}"),
            _ => match self.link.faults() {
                Some(faults) => format!("did not answer, and this fabric has --faults {faults}"),
                None => "did not answer: it is gone, not in RTR or expects another PSN, or UDP port 4791 there cannot be reached".into(),
            },
        };
        format!(
            "{}: {} {why}",
            crate::deferred::heading(status),
            self.mention_peer(qpn, qp.attributes.dest_qpn)
        )
    }

    pub(super) fn note_stall(&self, qpn: u32, peer: u32, fault: Fault) {
        let Some(qp) = self.qps.get(qpn) else { return };
        let record = &*self.fabric.qp(qpn).requester;
        let position = record.head.load(Relaxed);
        // An unreliable request has completed by the time that its packet arrives.
        let is_reliable = qp.config.qp.qp_type.is_reliable();
        let site = self.meta(qpn, if is_reliable { 0 } else { usize::MAX }).site;
        record.stalls.note(fault, Early { peer, position, site });
        if !is_reliable {
            record.stalls.end_wait();
        }
    }

    /// False if it answers nothing.
    pub(super) fn take_response(
        &mut self,
        qp: &QueuePair,
        end: &mut ProgramEnd,
        packet: (&Header, &[u8]),
    ) -> bool {
        let (stream, now) = (Stream { qpn: qp.number, is_response: true }, self.link.now());
        if packet.0.syndrome & syndrome::KIND == syndrome::NOT_READY {
            self.note_stall(qp.number, qp.attributes.dest_qpn, Fault::ReceiverNotReady(0));
        }
        end.connection.requester.handle(qp, now, packet, |index, offset, bytes| {
            let spans = self.own_spans(qp, index, (offset, bytes.len() as u32));
            match spans.and_then(|spans| {
                Ok(self.place_payload(stream, qp.number, &spans, bytes, packet.0.last)?)
            }) {
                Ok(()) => Ok(true),
                Err(Hindrance::Passing) => Ok(false),
                Err(Hindrance::Fault(fault)) => Err(fault),
            }
        })
    }

    /// Sends the oldest request of a UD QP, or loses it if no way leads there. False if it must wait.
    pub fn send_datagram(&mut self, qpn: u32, wqe: &Wqe) -> Result<bool, LocalFault> {
        let (qp, destination, mut list) =
            (self.qps[qpn].config.qp, wqe.datagram_address(), SgeList::new());
        let is_local = !self.subnet.is_remote(&qp.port, &destination);
        let envelope =
            Envelope { source: qp.port, source_qpn: qpn, destination, is_local, adapter: None };
        if is_local && !self.link.carries_all() && !envelope.is_for_all_hosts() {
            return Ok(true);
        }
        if self.pace(&envelope) == 0 {
            return Ok(false);
        }
        self.queued_request(qpn, 0, &mut list);
        let length = Sge::total_length(&list).min(qp.mtu().bytes().into()) as u32;
        let mut bytes = vec![0; length as usize];
        match self
            .own_spans(&qp, 0, (0, length))
            .and_then(|spans| Ok(self.load_spans(qpn, &spans, &mut bytes)?))
        {
            Ok(()) => {}
            Err(Hindrance::Passing) => return Ok(false),
            Err(Hindrance::Fault(fault)) => return Err(fault),
        }
        let operation = wqe.opcode.operation().filter(|_| QpType::Ud.allows(wqe.opcode));
        let ((dest_qpn, qkey), psn) =
            (wqe.datagram_target(), self.fabric.qp(qpn).requester.psn.fetch_add(1, Relaxed));
        let header = Header {
            solicited: wqe.flags.contains(SendFlags::SOLICITED),
            dest_qpn,
            qkey: qp.outgoing_qkey(qkey),
            source_qpn: qpn,
            immediate: wqe.opcode.convert_immediate(wqe.immediate),
            ..qp.header(operation.ok_or(LocalFault::Corrupt)?, Psn::new(psn))
        };
        self.link.send(&envelope, header, &bytes);
        Ok(true)
    }
}
