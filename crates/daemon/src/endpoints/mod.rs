//! Runs the packet link's engine for programs' QPs, and deals with the failures that it gives.
//!
//! The daemon keeps a QP's lease while any of its requests is under way.

mod host;

use softib_adapter::execute::{Executor, Own};
use softib_adapter::fabric::{Early, Side, Wqe};
use softib_adapter::packets::{Arrival, ConnectionState, Hindrance, Sending};
use softib_shm::Direction;
use softib_shm::atomic::Ordering::Relaxed;
use softib_transport::packets::{RequestError, Requester, Verdict};
use softib_transport::{Fault, LocalFault, Nak, QpState, QueuePair, Status};
use softib_wire::packet::{Header, syndrome};
use softib_wire::{Grh, Psn};

use crate::completions::Completions;
use crate::failures::Failures;
use crate::handles::Qpn;
use crate::link::{Connection, Envelope, PacketLink, Path, Postponed, ProgramEnd, origin_of};
use crate::objects::{Objects, heading};
use crate::ports::Subnet;
use crate::timers::Timers;
use host::DaemonHost;

/// The ends that programs' QPs have on the packet link.
pub struct Endpoints<'a> {
    pub objects: &'a mut Objects,
    pub subnet: &'a mut Subnet,
    pub timers: &'a mut Timers,
    pub link: &'a mut PacketLink,
}

impl Endpoints<'_> {
    fn failures(&mut self) -> Failures<'_> {
        let Self { objects, subnet, timers, link, .. } = self;
        Failures { objects, subnet, timers, link }
    }

    fn host<'a>(
        &'a mut self,
        qp: &'a QueuePair,
        path: &'a mut Path,
        postponed: &'a mut Postponed,
    ) -> DaemonHost<'a> {
        let Self { objects, subnet, timers, link, .. } = self;
        DaemonHost::new(Completions { objects, subnet, timers }, link, qp, path, postponed)
    }

    /// Chooses the link of a QP that has just got its attributes.
    pub fn choose_link(&mut self, qpn: Qpn, has_new_psn: bool) {
        let known = &mut self.objects.qps[qpn];
        let qp = known.config.qp;
        if qp.state() == QpState::Rtr {
            let is_remote = self.subnet.is_remote(&qp.port, &qp.attributes.address);
            let by_packets = is_remote || self.link.carries_all();
            let may_get_packets = by_packets || (qp.qp_type.is_datagram() && qp.port.is_networked);
            known.config.by_packets = by_packets;
            known.packets = may_get_packets.then(|| {
                Box::new(ProgramEnd {
                    connection: Connection::new(&qp, !is_remote),
                    drop_cause: None,
                    nak: None,
                    postponed: Postponed::default(),
                })
            });
        } else if has_new_psn && let Some(end) = &mut known.packets {
            end.connection.state.requester = Requester::new(qp.attributes.sq_psn);
        }
    }

    /// Moves a connection's send queue on. False if what is next is the deferred path's: a local
    /// operation, a bad request, a flush or the end of a drain.
    pub fn send_packets(&mut self, qpn: Qpn) -> bool {
        let known = &mut self.objects.qps[qpn];
        let qp = known.config.qp;
        let record = self.objects.fabric.qp(qpn.0);
        let last = match qp.state() {
            _ if known.packets.is_none() || qp.qp_type.is_datagram() => return false,
            QpState::Rts => None,
            QpState::Sqd => {
                Some(known.drain.map_or(record.requester.head.load(Relaxed), |it| it.until))
            }
            _ => return false,
        };
        let Some(sending) = Sending::open(self.objects.fabric, &known.config) else { return false };
        let Some(mut end) = known.packets.take() else { return false };
        let Connection { state: ConnectionState { requester, .. }, path } = &mut end.connection;
        let outcome = sending.run(&mut self.host(&qp, path, &mut end.postponed), requester, last);
        let is_busy = requester.requests() > 0;
        self.link.conclude_sending(self.timers, &qp, &mut end.connection);
        self.objects.qps[qpn].packets = Some(end);
        if let Err(failure) = outcome {
            self.fail_request(qpn, &sending.oldest(), failure);
            return false;
        }
        is_busy || (qp.state() == QpState::Rts && self.objects.qps[qpn].queued(record) == 0)
    }

    /// Sends the oldest request of a UD QP, or loses it if no way leads there. False if it must
    /// wait.
    pub fn send_datagram(&mut self, qpn: Qpn, wqe: &Wqe) -> Result<bool, LocalFault> {
        let known = &self.objects.qps[qpn];
        let source = known.config.qp.port;
        let destination = wqe.datagram_address();
        let is_local = !self.subnet.is_remote(&source, &destination);
        let envelope = Envelope { source, source_qpn: qpn, destination, is_local, adapter: None };
        if is_local && !self.link.carries_all() && !envelope.is_for_all_hosts() {
            return Ok(true);
        }
        if self.link.pace(self.timers, &envelope) == 0 {
            return Ok(false);
        }
        let sending =
            Sending::open(self.objects.fabric, &known.config).ok_or(LocalFault::Corrupt)?;
        let member = &self.objects.members[&known.owner.member];
        let packet = sending.datagram(wqe, |spans, bytes| {
            Ok(member.copy_spans(Direction::FromPeer, &mut bytes.into(), spans, false)?)
        });
        match packet {
            Ok((header, bytes)) => self.link.send(&envelope, header, &bytes),
            Err(Hindrance::Passing) => return Ok(false),
            Err(Hindrance::Fault(fault)) => return Err(fault),
        }
        Ok(true)
    }

    /// Gives a response to its requester. False if it answers nothing.
    pub fn take_response(
        &mut self,
        qp: &QueuePair,
        end: &mut ProgramEnd,
        (header, payload): (&Header, &[u8]),
    ) -> bool {
        if header.syndrome & syndrome::KIND == syndrome::NOT_READY {
            self.note_stall(
                Qpn(qp.number),
                Qpn(qp.attributes.dest_qpn),
                Fault::ReceiverNotReady(0),
            );
        }
        let Some(sending) =
            Sending::open(self.objects.fabric, &self.objects.qps[Qpn(qp.number)].config)
        else {
            return false;
        };
        let Connection { state: ConnectionState { requester, .. }, path } = &mut end.connection;
        sending.take_response(
            &mut self.host(qp, path, &mut end.postponed),
            requester,
            header,
            payload,
        )
    }

    /// Gives a request to its responder. `None` if it is an atomic that must wait for its lock.
    pub fn take_request(
        &mut self,
        (qp, end): (&QueuePair, &mut ProgramEnd),
        (envelope, grh): (&Envelope, Option<Grh>),
        (header, payload): (&Header, &[u8]),
    ) -> Option<Verdict> {
        let fabric = self.objects.fabric;
        let Connection { state, path } = &mut end.connection;
        let ConnectionState { responder, receiving, .. } = state;
        let arrival = Arrival { header, payload, origin: &origin_of(qp, envelope, header), grh };
        let mut host = self.host(qp, path, &mut end.postponed);
        let verdict = receiving.take_request(fabric, &mut host, (qp, responder), arrival);
        if host.awaits_lock {
            return None;
        }
        if verdict != Verdict::Accepted && responder.awaits_receive() {
            self.objects.wake_when_posted(self.timers, Qpn(receiving.receiver()), Qpn(qp.number));
        }
        Some(verdict)
    }

    /// Sends what a responder owes, as far as one turn allows.
    pub fn send_answers(&mut self, qpn: Qpn) {
        let Some(mut end) = self.objects.qps[qpn].packets.take() else { return };
        let fabric = self.objects.fabric;
        let qp = self.objects.qps[qpn].config.qp;
        let Connection { state, path } = &mut end.connection;
        let ConnectionState { responder, receiving, .. } = state;
        let mut host = self.host(&qp, path, &mut end.postponed);
        let outcome = receiving.send_answers(fabric, &mut host, (&qp, responder));
        if responder.has_answers() {
            self.link.touch(qpn);
        }
        self.objects.qps[qpn].packets = Some(end);
        if let Err((psn, nak)) = outcome {
            self.refuse_late(qpn, psn, nak);
        }
    }

    /// Sends a NAK for a packet that had passed the checks.
    pub fn refuse_late(&mut self, qpn: Qpn, psn: Psn, nak: Nak) {
        let qp = self.objects.qps[qpn].config.qp;
        if let Some(end) = &mut self.objects.qps[qpn].packets {
            end.connection.state.responder.refuse(&qp, psn, nak);
        }
        self.send_answers(qpn);
        let sender = self.objects.mention_peer(qpn, Qpn(qp.attributes.dest_qpn));
        self.failures().react(qpn, sender, nak, |objects| objects.take_held(qpn));
    }

    fn fail_request(&mut self, qpn: Qpn, wqe: &Wqe, failure: RequestError) {
        let known = &self.objects.qps[qpn];
        let end = known.packets.as_deref();
        let peer = known.peer();
        let fault = match failure {
            RequestError::Local(fault) => Some(Fault::Local(fault)),
            RequestError::NotReady => Some(Fault::ReceiverNotReady(0)),
            RequestError::Unanswered => end.and_then(|end| end.drop_cause).map(Fault::Unanswered),
            RequestError::Nak(_) => end.and_then(|end| end.nak).map(Fault::Nak),
        };
        let cause = fault.map_or_else(
            || self.describe_unseen(qpn, failure.status()),
            |fault| self.objects.describe(self.subnet, qpn, peer, fault),
        );
        self.objects.check_own_records(qpn);
        let fabric = self.objects.fabric;
        if let Some(own) = Own::read(fabric, qpn.0) {
            self.failures().fail_oldest(&Executor::new(fabric, own), wqe, failure.status(), cause);
        }
    }

    /// For a failure whose cause is on another host, or on the way.
    fn describe_unseen(&self, qpn: Qpn, status: Status) -> String {
        let qp = &self.objects.qps[qpn].config.qp;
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
            heading(status),
            self.objects.mention_peer(qpn, Qpn(qp.attributes.dest_qpn))
        )
    }

    /// Notes what has held up a QP's request, for the checker and the statistics.
    pub fn note_stall(&self, qpn: Qpn, peer: Qpn, fault: Fault) {
        let Some(qp) = self.objects.qps.get(qpn) else { return };
        let record = &*self.objects.fabric.qp(qpn.0).requester;
        let position = record.head.load(Relaxed);
        // An unreliable request has completed by the time that its packet arrives.
        let is_reliable = qp.config.qp.qp_type.is_reliable();
        let site = self.objects.meta(qpn, if is_reliable { 0 } else { usize::MAX }).site;
        record.stalls.note(fault, Early { peer: peer.0, position, site });
        if !is_reliable {
            record.stalls.end_wait();
        }
    }

    /// Adds the CQE that was put off while a QP was held.
    pub fn complete_postponed(&mut self, qpn: Qpn) {
        let end = self.objects.qps[qpn].packets.as_mut();
        if let Some((receiver, cqe, solicited)) =
            end.and_then(|end| end.postponed.completion.take())
            && self.objects.qps.with_tag(cqe.tag).is_some()
        {
            let Self { objects, subnet, timers, .. } = self;
            Completions { objects, subnet, timers }.complete(
                receiver,
                Side::Receive,
                cqe,
                solicited,
            );
        }
    }
}
