//! The daemon as a producer of completions and of their events.

use std::time::Duration;

use softib_adapter::execute::announce;
use softib_adapter::fabric::{CqView, Cqe, Kind, Note, Side, timestamp};
use softib_shm::atomic::Ordering::Relaxed;
use softib_transport::AsyncEvent;

use crate::handles::CqId;
use crate::objects::add_completion;
use crate::registry::Registry;
use crate::timers::Timer;

/// More than any honest contention needs.
const ATTEMPTS: usize = 100;

impl Registry {
    /// Adds a completion, or a returned receive, to one of a QP's CQs. Errors are `solicited`.
    pub fn complete(&mut self, qpn: u32, side: Side, mut cqe: Cqe, solicited: bool) {
        let qp = &self.qps[qpn];
        let handle = if side == Side::Send { qp.send_cq() } else { qp.receive_cq() };
        add_completion(&mut self.subnet.adapters[qp.adapter()].counters, side, cqe.status);
        let visible = cqe.kind != Kind::Returned;
        for _ in 0..ATTEMPTS {
            let Some(cq) = CqView::open(self.fabric, handle.0) else {
                self.cqs.publish(handle);
                continue;
            };
            if cq.config.failed {
                return;
            }
            if cq.config.timestamps {
                cqe.note = Note::Timestamp(timestamp());
            }
            let counts = cqe.kind.counts_against_depth();
            match if counts { cq.reserve(side, 0) } else { cq.ring(side).ring.reserve(None, 0) } {
                Ok(slot) => {
                    if slot.publish(cqe.pack(), false) {
                        if visible {
                            announce(&mut self.agent(qpn), &cq, solicited);
                        }
                        return;
                    }
                }
                Err(_) if counts => self.make_room(handle, side),
                Err(_) => drop(self.cqs.make_slot(&mut self.store, &self.qps, handle, side)),
            }
        }
    }

    /// Lets one more completion in, or else fails the CQ.
    pub fn make_room(&mut self, handle: CqId, side: Side) {
        if !self.cqs.make_room(&mut self.store, &self.qps, handle, side) {
            self.fail_cq(handle, true);
        }
    }

    /// Fails a CQ. Its QPs fail next, once the daemon has finished what it is doing with one of them.
    pub fn fail_cq(&mut self, handle: CqId, overran: bool) {
        if self.cqs[handle].config.failed {
            return;
        }
        let owner = self.cqs[handle].owner;
        if overran {
            self.subnet.adapters[self.devices.adapter_of(owner)].counters.cq_overruns += 1;
            self.report_overrun(handle.0);
        }
        self.cqs.fail(handle, overran);
        self.raise(owner.context, AsyncEvent::CqError, handle.0);
        self.timers.set(Timer::Overrun(handle), Duration::ZERO);
    }

    /// Sees to it that the event which a program has promised for a CQ is sent within `delay`.
    pub fn watch_event(&mut self, index: u32, delay: Duration) {
        let status = &self.fabric.cq(index).status;
        if let Some(ticket) = status.notifier.underway() {
            self.timers.set(Timer::Event(CqId(status.handle.load(Relaxed)), ticket), delay);
        }
    }

    pub fn send_overdue_event(&mut self, handle: CqId, ticket: u32) {
        let notifier = &self.fabric.cq(handle.0).status.notifier;
        if let Some(channel) = self.cqs.get(handle).and_then(|cq| cq.config.channel)
            && notifier.underway() == Some(ticket)
        {
            self.devices.fifos.send(channel, handle.0.into());
            notifier.fired(ticket);
        }
    }

    /// Sends the event for a QP's receive completions that a dead sender may have owed.
    pub(super) fn renew_event(&mut self, qpn: u32) {
        let cq = self.qps.get(qpn).and_then(|qp| CqView::open(self.fabric, qp.config.receive_cq));
        if let Some(cq) = cq.filter(|cq| cq.occupied(Side::Receive) > 0) {
            announce(&mut self.agent(qpn), &cq, true);
            self.watch_event(cq.config.handle, Duration::ZERO);
        }
    }
}
