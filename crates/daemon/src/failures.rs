//! Failing a queue pair, and saying why.

use std::time::Duration;

use softib_adapter::execute::Executor;
use softib_adapter::fabric::{Cqe, Side, Wqe};
use softib_shm::atomic::Ordering::Relaxed;
use softib_shm::receive_ring::Receive;
use softib_transport::packets::Requester;
use softib_transport::{AsyncEvent, Nak, QpState, Reaction, Status};

use crate::checking::Observer;
use crate::completions::Completions;
use crate::handles::{ContextId, CqId, Qpn};
use crate::link::PacketLink;
use crate::objects::{Objects, Qp, heading};
use crate::ports::Subnet;
use crate::timers::{Timer, Timers};

/// What fits into an `Explanation`.
const LONGEST_CAUSE: usize = 480;

/// Takes QPs to their error states, and flushes their receives.
pub struct Failures<'a> {
    pub objects: &'a mut Objects,
    pub subnet: &'a mut Subnet,
    pub timers: &'a mut Timers,
    pub link: &'a mut PacketLink,
}

impl Failures<'_> {
    fn completions(&mut self) -> Completions<'_> {
        let Self { objects, subnet, timers, .. } = self;
        Completions { objects, subnet, timers }
    }

    /// Keeps the cause of a QP's first failure.
    fn explain(&mut self, qpn: Qpn, mut cause: String) {
        if self.objects.qps[qpn].explanation.is_some() {
            return;
        }
        while cause.len() > LONGEST_CAUSE {
            cause.pop();
        }
        self.objects.recorder.note_error(self.objects.qps[qpn].owner.member, Some(qpn), &cause);
        self.objects.qps.explain(&mut self.objects.store, qpn, cause);
    }

    /// Applies a NAK for QP `qpn`'s request on the direct link to the responder, `peer`.
    pub fn refuse(&mut self, qpn: Qpn, peer: Qpn, nak: Nak) {
        self.react(peer, self.objects.mention(qpn, None), nak, |objects| {
            objects.take_back_receive(qpn)
        });
    }

    /// What a NAK does to the responder, `peer`. `take_receive` gives the one that the message
    /// took, and its QP.
    pub fn react(
        &mut self,
        peer: Qpn,
        sender: String,
        nak: Nak,
        take_receive: impl FnOnce(&mut Objects) -> Option<(Qpn, Receive)>,
    ) {
        let Some(responder) = self.objects.qps.get(peer) else { return };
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
                let receive = take_receive(self.objects);
                if !goes_on {
                    self.set_state(peer, QpState::Err);
                }
                if let Some((receiver, receive)) = receive {
                    let cqe = Cqe {
                        tag: self.objects.qps[receiver].config.tag,
                        token: receive.0,
                        status,
                        source_qp: peer.0,
                        ..Cqe::default()
                    };
                    self.completions().complete(receiver, Side::Receive, cqe, true);
                    self.objects.qps[receiver].receives.end_turn(receive.sequence());
                }
                if goes_on {
                    return;
                }
            }
            Reaction::Raise(event) => {
                self.explain(peer, format!("a request from {sender} was refused: {nak}"));
                self.set_state(peer, QpState::Err);
                self.objects.raise(context, event, peer.0);
            }
        }
        self.flush_after_error(peer);
    }

    /// Completes the oldest request with an error, which fails its QP.
    pub fn fail_oldest(&mut self, executor: &Executor, wqe: &Wqe, status: Status, cause: String) {
        let qp = &executor.own().config.qp;
        let qpn = Qpn(qp.number);
        let state = qp.qp_type.state_after_send_error();
        Observer::of(self.objects).report_failure(qpn, wqe, status, &cause);
        self.explain(qpn, cause);
        // The state first: a program that polls the error must find the QP in it.
        let changed =
            self.objects.qps[qpn].config.qp.state() != QpState::Err && self.set_state(qpn, state);
        self.finish_oldest(executor, wqe, status);
        if changed && state == QpState::Err {
            self.flush_after_error(qpn);
        }
    }

    pub fn flush_oldest(&mut self, executor: &Executor, wqe: &Wqe) {
        self.finish_oldest(executor, wqe, Status::Flushed);
    }

    fn finish_oldest(&mut self, executor: &Executor, wqe: &Wqe, status: Status) {
        let qpn = Qpn(executor.own().config.qp.number);
        self.completions().give_back_receive(qpn);
        self.completions().complete(qpn, Side::Send, executor.cqe(wqe, status, 0), true);
        self.objects.fabric.qp(qpn.0).requester.finish_oldest();
    }

    /// True if that is a change.
    fn set_state(&mut self, qpn: Qpn, state: QpState) -> bool {
        // What is flushed from here on has not got through.
        Observer::of(self.objects).report_early(qpn);
        self.stop_sending_packets(qpn);
        let qp = &mut self.objects.qps[qpn];
        (qp.drain, qp.config.awaits_first_packet) = (None, false);
        let old = std::mem::replace(&mut qp.config.qp.attributes.state, state);
        self.objects.publish_qp(qpn);
        old != state
    }

    /// Stops the senders to a QP that has just gone to ERR, and flushes it once their copies have
    /// ended.
    fn flush_after_error(&mut self, qpn: Qpn) {
        self.objects.qps[qpn].receives.ring.interrupt();
        let revocation = self.objects.revoke_copies_to(qpn);
        match self.objects.hold(self.timers, qpn, revocation) {
            Some(hold) => hold.is_flush_due = true,
            None => self.flush(qpn),
        }
    }

    /// Flushes the receives of a QP in ERR that no copy can reach any more. Its sends are flushed
    /// when its lease can be had.
    pub fn flush(&mut self, qpn: Qpn) {
        let mut taken = Vec::new();
        match self.objects.take_held(qpn) {
            Some((receiver, receive)) if receiver == qpn => taken.push(receive),
            Some((proxy, receive)) => self.completions().return_receive(proxy, receive),
            None => {}
        }
        // One of these may just have been completed. The owner ignores a second completion.
        taken.extend(self.objects.disown_taken_receives(qpn));
        let qp = &mut self.objects.qps[qpn];
        let (has_srq, context) = (qp.config.has_srq, qp.owner.context);
        for receive in std::mem::take(&mut qp.orphans).into_iter().chain(taken) {
            self.completions().flush_taken_receive(qpn, receive);
        }
        if has_srq {
            self.objects.raise(context, AsyncEvent::LastWqeReached, qpn.0);
        } else {
            self.objects.wake_when_posted(self.timers, qpn, qpn);
            self.completions().flush_receives(qpn);
        }
        self.timers.set(Timer::Sends(qpn), Duration::ZERO);
    }

    /// Takes a QP to ERR at its program's wish.
    pub fn enter_error(&mut self, qpn: Qpn) {
        if self.set_state(qpn, QpState::Err) {
            self.flush_after_error(qpn);
        }
    }

    /// Fails the QPs of a CQ that has failed.
    pub fn fail_qps_of(&mut self, cq: CqId) {
        let affected = |qp: &Qp| {
            [qp.send_cq(), qp.receive_cq()].contains(&cq)
                && !matches!(qp.config.qp.state(), QpState::Reset | QpState::Err)
        };
        let Some(config) = self.objects.cqs.get(cq).map(|cq| cq.config) else { return };
        let cause = match config.overran {
            true => format!("CQ {cq:#x} overran its {} entries", config.depth),
            false => format!("a fault has failed CQ {cq:#x}"),
        };
        for qpn in self.objects.qps.handles_where(|qp| affected(qp)) {
            self.fail_qp_with(qpn, Some(AsyncEvent::QpFatal), cause.clone());
        }
    }

    /// Fails a QP for a cause that is none of its requests.
    pub fn fail_qp_with(&mut self, qpn: Qpn, event: Option<AsyncEvent>, cause: String) {
        self.explain(qpn, cause);
        if self.set_state(qpn, QpState::Err) {
            event.inspect(|event| {
                self.objects.raise(self.objects.qps[qpn].owner.context, *event, qpn.0)
            });
            self.flush_after_error(qpn);
        }
    }

    /// Drops a QP's requests without completions. Its owner is dead, or waits in a call.
    pub fn abandon_sends(&mut self, qpn: Qpn) {
        let requester = &*self.objects.fabric.qp(qpn.0).requester;
        if requester.lease.owner_epoch().is_some() {
            // It died in the middle of a request, perhaps between a completion and its event.
            self.completions().renew_event(Qpn(requester.target.load(Relaxed)));
        }
        self.completions().give_back_receive(qpn);
        requester.discard_queued();
    }

    /// As after an adapter's reset: all is flushed, and the open device is good only for
    /// destroying.
    pub fn fail_device(&mut self, context: ContextId, cause: &str) {
        self.objects.devices.contexts[context].failure = Some(cause.to_owned());
        self.objects.raise(context, AsyncEvent::DeviceFatal, 0);
        for qpn in self.objects.qps.handles_in(context) {
            self.fail_qp_with(qpn, None, format!("the device has failed: {cause}"));
        }
    }

    /// Ends the oldest request with the status that a fault has chosen.
    pub fn fail_on_demand(&mut self, executor: &Executor, wqe: &Wqe, status: Status) {
        let qpn = Qpn(executor.own().config.qp.number);
        let event = match status {
            Status::RemoteAccess => Some(AsyncEvent::QpAccessError),
            Status::RemoteInvalidRequest => Some(AsyncEvent::QpRequestError),
            Status::RemoteOperation => Some(AsyncEvent::QpFatal),
            _ => None,
        };
        let cause = format!("a fault has failed it with {}", status.name());
        if event.is_some()
            && let Some(peer) = self.objects.partner(qpn)
            && peer != qpn
        {
            self.fail_qp_with(
                peer,
                event,
                format!("a request came from {}, and {cause}", self.objects.mention(qpn, None)),
            );
            // The peer's flush comes first. The request is still the oldest afterwards.
            if self.objects.holds.follow(qpn, peer) {
                return;
            }
        }
        self.fail_oldest(executor, wqe, status, cause);
    }

    /// Forgets what is under way, for a QP that fails or is reset.
    pub fn stop_sending_packets(&mut self, qpn: Qpn) {
        let qp = self.objects.qps[qpn].config.qp;
        let Some(end) = &mut self.objects.qps[qpn].packets else { return };
        end.connection.state.requester = Requester::new(end.connection.state.requester.next_psn());
        self.link.conclude_sending(self.timers, &qp, &mut end.connection);
    }
}
