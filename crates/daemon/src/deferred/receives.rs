//! Bringing the daemon back to the QPs that wait for a receive.

use softib_transport::QpState;

use super::Deferred;
use crate::handles::ReceiveQueueId;
use crate::objects::want_posts;

impl Deferred<'_> {
    /// Looks for a post that did not see that it was wanted.
    pub fn recheck_receives(&mut self, id: ReceiveQueueId) {
        let own = self.objects.qps.number_at(id.0).map(|qpn| self.objects.qps[qpn].receives);
        if own
            .or_else(|| self.objects.srqs.get(id).map(|srq| srq.view))
            .is_some_and(|view| view.ring.peek().is_ok())
        {
            self.receives_posted(id);
        }
    }

    /// Visits the QPs that wait for a receive queue.
    pub fn receives_posted(&mut self, id: ReceiveQueueId) {
        for _ in 0..self.objects.waiters.count(id) {
            // Thousands may wait for an SRQ, and most would only find it empty again.
            if let Some(srq) = self.objects.srqs.get(id).filter(|srq| srq.view.ring.peek().is_err())
            {
                return want_posts(self.timers, id, srq.view);
            }
            let Some(qpn) = self.objects.waiters.pop(id) else { break };
            if self
                .objects
                .qps
                .get(qpn)
                .is_some_and(|qp| qp.config.qp.state() == QpState::Err && !qp.config.has_srq)
                && !self.objects.holds.has(qpn)
            {
                self.objects.wake_when_posted(self.timers, qpn, qpn);
                self.completions().flush_receives(qpn);
            }
            self.visit(qpn);
        }
    }
}
