//! Receives that are waited for, or that a message has taken and will not complete.

use softib_shm::atomic::Ordering::Relaxed;
use softib_shm::receive_ring::Receive;
use softib_transport::AsyncEvent;

use super::{Objects, want_posts};
use crate::handles::Qpn;
use crate::timers::Timers;

impl Objects {
    /// Has the next post to QP `receiver` bring the daemon back to QP `waiter`.
    pub fn wake_when_posted(&mut self, timers: &mut Timers, receiver: Qpn, waiter: Qpn) {
        let Some(qp) = self.qps.get(receiver) else { return };
        self.waiters.push(qp.receive_queue(), waiter);
        want_posts(timers, qp.receive_queue(), qp.receives);
    }

    /// Disarms the limit of a QP's receive queue, and raises its event.
    pub fn srq_limit_reached(&mut self, qpn: Qpn) {
        let Some(qp) = self.qps.get(qpn) else { return };
        qp.receives.watch.limit.store(0, Relaxed);
        if qp.config.has_srq {
            self.raise(qp.owner.context, AsyncEvent::SrqLimitReached, qp.config.receives.id);
        }
    }

    /// Takes a QP's receives away from the senders that hold them, and gives them, oldest first.
    pub fn disown_taken_receives(&self, qpn: Qpn) -> Vec<Receive> {
        let receives = self.qps[qpn].receives;
        let mut taken = Vec::new();
        for slot in 0..receives.ring.depth() {
            if let Some(claim) =
                receives.ring.claim(slot).filter(|claim| claim.receiver == qpn.index())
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
    pub fn take_back_receive(&mut self, sender: Qpn) -> Option<(Qpn, Receive)> {
        let requester = &*self.fabric.qp(sender.0).requester;
        let receiver = self.qps.get(Qpn(requester.target.load(Relaxed)));
        let held = receiver.and_then(|receiver| {
            Some((receiver, requester.held_receive(sender.0, &receiver.receives)?))
        });
        requester.held.store(0, Relaxed);
        let (receiver, (receive, claim)) = held?;
        receiver.receives.end_turn(receive.sequence());
        receiver.receives.ring.disown(receive.slot(), claim).then_some((receiver.number(), receive))
    }

    /// Takes away the receive that a message to QP `qpn` holds, and says whose it is.
    pub fn take_held(&mut self, qpn: Qpn) -> Option<(Qpn, Receive)> {
        let (receiver, tag, receive) =
            self.qps[qpn].packets.as_mut()?.connection.state.receiving.take_held()?;
        let receiver = Qpn(receiver);
        (self.qps.get(receiver)?.config.tag == tag).then_some((receiver, receive))
    }
}
