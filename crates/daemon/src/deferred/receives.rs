//! Receives that are waited for, flushed, or taken by a sender that will not finish.

use softib_shm::receive_ring::Receive;
use softib_transport::QpState;

use crate::handles::ReceiveQueueId;
use crate::objects::want_posts;
use crate::registry::Registry;

impl Registry {
    pub fn recheck_receives(&mut self, id: ReceiveQueueId) {
        let own = self.objects.qps.number_at(id.0).map(|qpn| self.objects.qps[qpn].receives);
        if own
            .or_else(|| self.objects.srqs.get(id).map(|srq| srq.view))
            .is_some_and(|view| view.ring.peek().is_ok())
        {
            self.receives_posted(id);
        }
    }

    pub fn receives_posted(&mut self, id: ReceiveQueueId) {
        for _ in 0..self.objects.waiters.count(id) {
            // Thousands may wait for an SRQ, and most would only find it empty again.
            if let Some(srq) = self.objects.srqs.get(id).filter(|srq| srq.view.ring.peek().is_err())
            {
                return want_posts(&mut self.timers, id, srq.view);
            }
            let Some(qpn) = self.objects.waiters.pop(id) else { break };
            if self
                .objects
                .qps
                .get(qpn)
                .is_some_and(|qp| qp.config.qp.state() == QpState::Err && !qp.config.has_srq)
            {
                self.objects.wake_when_posted(&mut self.timers, qpn, qpn);
                self.completions().flush_receives(qpn);
            }
            self.visit(qpn);
        }
    }

    /// For a QP that has been published as not receiving: afterwards nobody takes one of its
    /// receives or copies into its owner. Gives the receives that senders had taken, oldest first.
    /// One of them may just have been completed; the owner ignores a second completion.
    pub fn stop_senders(&mut self, qpn: u32) -> Vec<Receive> {
        self.objects.qps[qpn].receives.ring.interrupt();
        self.objects.revoke_copies_to(qpn).wait(
            self.objects.fabric,
            &self.objects.members,
            &self.clock,
        );
        self.objects.disown_taken_receives(qpn)
    }
}
