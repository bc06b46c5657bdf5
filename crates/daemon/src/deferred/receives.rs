//! Receives that are waited for, flushed, or taken by a sender that will not finish.

use std::collections::VecDeque;
use std::time::Duration;

use rustc_hash::FxHashSet;
use softib_adapter::fabric::{Cqe, Kind, ReceiveView, Side, index_of};
use softib_shm::atomic::Ordering::{Relaxed, SeqCst};
use softib_shm::atomic::fence;
use softib_shm::receive_ring::Receive;
use softib_transport::{QpState, Status};

use crate::registry::Registry;
use crate::timers::Timer;

/// Far longer than a store stays in a processor's buffer.
const RECHECK: Duration = Duration::from_micros(200);

/// The QPs that wait for a receive queue, the earliest first.
#[derive(Default)]
pub struct Waiters {
    order: VecDeque<u32>,
    known: FxHashSet<u32>,
}

impl Waiters {
    fn push(&mut self, qpn: u32) {
        if self.known.insert(qpn) {
            self.order.push_back(qpn);
        }
    }

    fn pop(&mut self) -> Option<u32> {
        self.order.pop_front().inspect(|qpn| _ = self.known.remove(qpn))
    }
}

impl Registry {
    /// Has the next post to QP `receiver` bring the daemon back to QP `waiter`.
    pub fn wake_when_posted(&mut self, receiver: u32, waiter: u32) {
        let Some(qp) = self.qps.get(receiver) else { return };
        self.receive_waiters.entry(qp.config.receives.id).or_default().push(waiter);
        self.want_posts(qp.config.receives.id, qp.receives);
    }

    fn want_posts(&mut self, id: u32, receives: ReceiveView) {
        if receives.watch.wanted.swap(1, SeqCst) == 0 {
            self.timers.set(Timer::Receives(id), RECHECK);
        }
        fence(SeqCst);
    }

    pub fn recheck_receives(&mut self, id: u32) {
        let own = self.qp_numbers.get(&id).map(|qpn| self.qps[*qpn].receives);
        if own
            .or_else(|| self.srqs.get(id).map(|srq| srq.view))
            .is_some_and(|view| view.ring.peek().is_ok())
        {
            self.receives_posted(id);
        }
    }

    pub fn receives_posted(&mut self, id: u32) {
        for _ in 0..self.receive_waiters.get(&id).map_or(0, |waiters| waiters.order.len()) {
            // Thousands may wait for an SRQ, and most would only find it empty again.
            if let Some(srq) = self.srqs.get(id).filter(|srq| srq.view.ring.peek().is_err()) {
                return self.want_posts(id, srq.view);
            }
            let Some(qpn) = self.receive_waiters.get_mut(&id).and_then(Waiters::pop) else { break };
            if self
                .qps
                .get(qpn)
                .is_some_and(|qp| qp.config.qp.state() == QpState::Err && !qp.config.has_srq)
            {
                self.wake_when_posted(qpn, qpn);
                self.flush_receives(qpn);
            }
            self.visit(qpn);
        }
    }

    pub(super) fn flush_receives(&mut self, qpn: u32) {
        let receives = self.qps[qpn].receives;
        for receive in
            (0..receives.ring.depth()).map_while(|_| receives.ring.take_next(index_of(qpn), 0))
        {
            let (tag, status) = (self.qps[qpn].config.tag, Status::Flushed);
            self.complete(
                qpn,
                Side::Receive,
                Cqe { tag, token: receive.0, status, ..Cqe::default() },
                true,
            );
        }
    }

    /// A sender that was stopped or killed may have completed the receive, and not yet let go of it.
    pub(super) fn flush_taken_receive(&mut self, qpn: u32, receive: Receive) {
        let (kind, tag, status) = (Kind::Doubtful, self.qps[qpn].config.tag, Status::Flushed);
        let cqe = Cqe { kind, tag, token: receive.0, status, ..Cqe::default() };
        self.complete(qpn, Side::Receive, cqe, true);
    }

    /// For a QP that has been published as not receiving: afterwards nobody takes one of its
    /// receives or copies into its owner. Gives the receives that senders had taken, oldest first.
    /// One of them may just have been completed; the owner ignores a second completion.
    pub fn stop_senders(&mut self, qpn: u32) -> Vec<Receive> {
        let (receives, member) = (self.qps[qpn].receives, self.qps[qpn].owner.member);
        receives.ring.interrupt();
        self.revoke_copies(member);
        self.stop_xrc_senders(qpn);
        let mut taken = Vec::new();
        for slot in 0..receives.ring.depth() {
            if let Some(claim) =
                receives.ring.claim(slot).filter(|claim| claim.receiver == index_of(qpn))
                && let Some((receive, held)) =
                    self.fabric.qp(claim.sender).requester.held_receive(claim.sender, &receives)
                && held == claim
                && receives.ring.disown(slot, claim)
            {
                taken.push(receive);
            }
        }
        taken.sort_by(|first, second| first.sequence().since(second.sequence()).cmp(&0));
        taken
    }

    /// Takes away the receive that QP `sender` holds, and says whose it is.
    pub(super) fn take_back_receive(&mut self, sender: u32) -> Option<(u32, Receive)> {
        let requester = &*self.fabric.qp(sender).requester;
        let receiver = self.qps.get(requester.target.load(Relaxed));
        let held = receiver.and_then(|receiver| {
            Some((receiver, requester.held_receive(sender, &receiver.receives)?))
        });
        requester.held.store(0, Relaxed);
        let (receiver, (receive, claim)) = held?;
        receiver.receives.end_turn(receive.sequence());
        receiver
            .receives
            .ring
            .disown(receive.slot(), claim)
            .then_some((receiver.config.qp.number, receive))
    }

    /// For a sender that gives up. Where other senders can use the receive, it is offered again.
    pub(super) fn give_back_receive(&mut self, sender: u32) {
        let Some((receiver, receive)) = self.take_back_receive(sender) else { return };
        let qp = &mut self.qps[receiver];
        if qp.config.has_srq || !qp.config.qp.qp_type.is_reliable() {
            self.return_receive(receiver, receive);
        } else {
            qp.orphans.push(receive);
        }
    }

    /// Has a QP's owner offer a receive again that a message took and will not complete.
    pub(super) fn return_receive(&mut self, receiver: u32, receive: Receive) {
        let tag = self.qps[receiver].config.tag;
        let cqe = Cqe { kind: Kind::Returned, tag, token: receive.0, ..Cqe::default() };
        self.complete(receiver, Side::Receive, cqe, false);
    }
}
