//! Failing a queue pair, and saying why.

use softib_adapter::execute::Executor;
use softib_adapter::fabric::{self, Cqe, Explanation, Side, Wqe};
use softib_shm::atomic::Ordering::{Relaxed, Release};
use softib_shm::receive_ring::Receive;
use softib_transport::{AsyncEvent, Fault, Nak, QpState, QpType, Reaction, Status};

use crate::allocation::Purpose;
use crate::registry::Registry;
use crate::timers::Timer;

/// What fits into an [`Explanation`].
const LONGEST_CAUSE: usize = 480;

pub fn heading(status: Status) -> &'static str {
    match status {
        Status::LocalLength => "local length error",
        Status::LocalProtection => "local protection error",
        Status::LocalAccess => "local access error",
        Status::RemoteInvalidRequest => "invalid request",
        Status::RemoteAccess => "remote access error",
        Status::RemoteOperation => "remote operation error",
        Status::RetriesExhausted => "retries exhausted",
        Status::RnrRetriesExhausted => "RNR retries exhausted",
        _ => "error",
    }
}

impl Registry {
    /// Whose QP this is, as in "pid 812, server".
    pub fn name_of(&self, qpn: u32) -> Option<String> {
        let member = &self.members[&self.qps.get(qpn)?.owner.member];
        Some(format!("pid {}, {}", member.pid(), member.program.escape_debug()))
    }

    pub fn mention(&self, qpn: u32, remembered: Option<&String>) -> String {
        match self.name_of(qpn).as_ref().or(remembered) {
            Some(name) => format!("peer QP {qpn:#x} ({name})"),
            None => format!("peer QP {qpn:#x}"),
        }
    }

    /// QP `peer`, to which QP `qpn` sends.
    pub fn mention_peer(&self, qpn: u32, peer: u32) -> String {
        let qp = &self.qps[qpn];
        let is_remote = qp.packets.as_ref().is_some_and(|end| !end.connection.is_local);
        match qp.config.qp.attributes.address.global.filter(|_| is_remote) {
            Some(route) => format!("peer QP {peer:#x} on {}", route.dgid.to_ip()),
            None => self.mention(peer, qp.peer_name.as_ref()),
        }
    }

    /// A fault in words, as the requester sees it.
    pub fn describe(&self, qpn: u32, peer: u32, fault: Fault) -> String {
        let qp = &self.qps[qpn];
        let (heading, named) = (heading(fault.status(QpType::Rc)), self.mention_peer(qpn, peer));
        match fault {
            Fault::Local(fault) => fault.to_string(),
            Fault::Unanswered(softib_transport::DropCause::NoSuchQp) if qp.peer_name.is_some() => {
                format!("{heading}: {named} is gone: it was destroyed, or its process has ended")
            }
            Fault::Unanswered(drop_cause @ softib_transport::DropCause::Unreachable) => {
                let [own, far] = [Some(qp), self.qps.get(peer)]
                    .map(|end| usize::from(end.unwrap_or(qp).config.adapter));
                let why = self.subnet.blockage(own, far).or_else(|| self.subnet.blockage(far, own));
                format!(
                    "{heading}: {named} {drop_cause}: {}",
                    why.as_deref().unwrap_or("the way was broken for a time")
                )
            }
            Fault::Unanswered(drop_cause) => format!("{heading}: {named} {drop_cause}"),
            Fault::ReceiverNotReady(_) => {
                format!(
                    "{heading}: {named} had no receive posted, and rnr_retry is {}",
                    qp.config.qp.attributes.rnr_retry
                )
            }
            Fault::Nak(nak) => format!("{heading}: {named} refused: {nak}"),
        }
    }

    /// Keeps the cause of a QP's first failure.
    fn explain(&mut self, qpn: u32, mut cause: String) {
        if self.qps[qpn].explanation.is_some() {
            return;
        }
        while cause.len() > LONGEST_CAUSE {
            cause.pop();
        }
        self.recorder.note_error(self.qps[qpn].owner.member, Some(qpn), &cause);
        let offset = self.allocate(size_of::<Explanation>() as u64, Purpose::Upkeep).ok();
        if let Some((offset, record)) =
            offset.and_then(|offset| Some((offset, self.fabric.arena.get::<Explanation>(offset)?)))
        {
            fabric::publish(record, Some(&cause));
            self.fabric.qp(qpn).explanation.store(offset, Release);
        }
        self.qps[qpn].explanation = Some((cause, offset));
    }

    pub(super) fn refuse(&mut self, qpn: u32, peer: u32, nak: Nak) {
        self.react(peer, self.mention(qpn, None), nak, |registry| registry.take_back_receive(qpn));
    }

    /// What a NAK does to the responder, `peer`. `take_receive` gives the one that the message
    /// took, and its QP.
    pub fn react(
        &mut self,
        peer: u32,
        sender: String,
        nak: Nak,
        take_receive: impl FnOnce(&mut Self) -> Option<(u32, Receive)>,
    ) {
        let Some(responder) = self.qps.get(peer) else { return };
        let context = responder.owner.context;
        let reaction = nak.reaction(responder.config.qp.qp_type);
        match reaction {
            Reaction::Drop => return,
            Reaction::FailReceive(status) | Reaction::SpoilReceive(status) => {
                let goes_on = matches!(reaction, Reaction::SpoilReceive(_));
                self.explain(
                    peer,
                    format!("{}: a message came from {sender}: {nak}", heading(status)),
                );
                let receive = take_receive(self);
                if !goes_on {
                    self.set_state(peer, QpState::Err);
                }
                if let Some((receiver, receive)) = receive {
                    let cqe = Cqe {
                        tag: self.qps[receiver].config.tag,
                        token: receive.0,
                        status,
                        source_qp: peer,
                        ..Cqe::default()
                    };
                    self.complete(receiver, Side::Receive, cqe, true);
                    self.qps[receiver].receives.end_turn(receive.sequence());
                }
                if goes_on {
                    return;
                }
            }
            Reaction::Raise(event) => {
                self.explain(peer, format!("a request from {sender} was refused: {nak}"));
                self.set_state(peer, QpState::Err);
                self.raise(context, event, peer);
            }
        }
        self.flush_after_error(peer);
    }

    pub fn fail_oldest(&mut self, executor: &Executor, wqe: &Wqe, status: Status, cause: String) {
        let qp = &executor.own().config.qp;
        let (qpn, state) = (qp.number, qp.qp_type.state_after_send_error());
        self.report_failure(qpn, wqe, status, &cause);
        self.explain(qpn, cause);
        // The state first: a program that polls the error must find the QP in it.
        let changed = self.qps[qpn].config.qp.state() != QpState::Err && self.set_state(qpn, state);
        self.finish_oldest(executor, wqe, status);
        if changed && state == QpState::Err {
            self.flush_after_error(qpn);
        }
    }

    pub(super) fn flush_oldest(&mut self, executor: &Executor, wqe: &Wqe) {
        self.finish_oldest(executor, wqe, Status::Flushed);
    }

    fn finish_oldest(&mut self, executor: &Executor, wqe: &Wqe, status: Status) {
        let qpn = executor.own().config.qp.number;
        self.give_back_receive(qpn);
        self.complete(qpn, Side::Send, executor.cqe(wqe, status, 0), true);
        self.fabric.qp(qpn).requester.finish_oldest();
    }

    /// True if that is a change.
    fn set_state(&mut self, qpn: u32, state: QpState) -> bool {
        // What is flushed from here on has not got through.
        self.report_early(qpn);
        self.stop_sending_packets(qpn);
        let qp = &mut self.qps[qpn];
        (qp.drain, qp.config.awaits_first_packet) = (None, false);
        let old = std::mem::replace(&mut qp.config.qp.attributes.state, state);
        self.publish_qp(qpn);
        old != state
    }

    /// For a QP that has just gone to ERR. Its sends are flushed when its lease can be had.
    fn flush_after_error(&mut self, qpn: u32) {
        let mut taken = Vec::new();
        match self.take_held(qpn) {
            Some((receiver, receive)) if receiver == qpn => taken.push(receive),
            Some((proxy, receive)) => self.return_receive(proxy, receive),
            None => {}
        }
        taken.extend(self.stop_senders(qpn));
        let qp = &mut self.qps[qpn];
        let (has_srq, context) = (qp.config.has_srq, qp.owner.context);
        for receive in std::mem::take(&mut qp.orphans).into_iter().chain(taken) {
            self.flush_taken_receive(qpn, receive);
        }
        if has_srq {
            self.raise(context, AsyncEvent::LastWqeReached, qpn);
        } else {
            self.wake_when_posted(qpn, qpn);
            self.flush_receives(qpn);
        }
        self.timers.set(Timer::Sends(qpn), std::time::Duration::ZERO);
    }

    /// At the program's wish.
    pub fn enter_error(&mut self, qpn: u32) {
        if self.set_state(qpn, QpState::Err) {
            self.flush_after_error(qpn);
        }
        self.visit(qpn);
    }

    pub fn fail_qps_of(&mut self, cq: u32) {
        let affected = |qp: &crate::registry::Qp| {
            [qp.config.send_cq, qp.config.receive_cq].contains(&cq)
                && !matches!(qp.config.qp.state(), QpState::Reset | QpState::Err)
        };
        let Some(config) = self.cqs.get(cq).map(|cq| cq.config) else { return };
        let cause = match config.overran {
            true => format!("CQ {cq:#x} overran its {} entries", config.depth),
            false => format!("a fault has failed CQ {cq:#x}"),
        };
        for qpn in self.qps.handles_where(|qp| affected(qp)) {
            self.fail_qp_with(qpn, Some(AsyncEvent::QpFatal), cause.clone());
        }
    }

    /// For a cause that is none of its requests.
    pub fn fail_qp_with(&mut self, qpn: u32, event: Option<AsyncEvent>, cause: String) {
        self.explain(qpn, cause);
        if self.set_state(qpn, QpState::Err) {
            event.inspect(|event| self.raise(self.qps[qpn].owner.context, *event, qpn));
            self.flush_after_error(qpn);
        }
    }

    /// Drops a QP's requests without completions. Its owner is dead, or waits in a call.
    pub fn abandon_sends(&mut self, qpn: u32) {
        let requester = &*self.fabric.qp(qpn).requester;
        if requester.lease.owner_epoch().is_some() {
            // It died in the middle of a request, perhaps between a completion and its event.
            self.renew_event(requester.target.load(Relaxed));
        }
        self.give_back_receive(qpn);
        requester.discard_queued();
    }
}
