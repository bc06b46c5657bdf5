//! The daemon as a producer of completions and of their events.

use std::time::Duration;

use softib_adapter::execute::announce;
use softib_adapter::fabric::{CqView, Cqe, Kind, Note, Side, timestamp};
use softib_shm::atomic::Ordering::Relaxed;

use crate::registry::Registry;
use crate::timers::Timer;

/// More than any honest contention needs.
const ATTEMPTS: usize = 100;

impl Registry {
    /// Adds a completion, or a returned receive, to one of a QP's CQs. Errors are `solicited`.
    pub fn complete(&mut self, qpn: u32, side: Side, mut cqe: Cqe, solicited: bool) {
        let config = &self.qps[qpn].config;
        let handle = if side == Side::Send { config.send_cq } else { config.receive_cq };
        crate::registry::add_completion(
            &mut self.subnet.adapters[usize::from(config.adapter)].counters,
            side,
            cqe.status,
        );
        let visible = cqe.kind != Kind::Returned;
        for _ in 0..ATTEMPTS {
            let Some(cq) = CqView::open(self.fabric, handle) else {
                self.publish_cq(handle);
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
                Err(_) => drop(self.make_slot(handle, side)),
            }
        }
    }

    /// Sees to it that the event which a program has promised for a CQ is sent within `delay`.
    pub fn watch_event(&mut self, index: u32, delay: Duration) {
        let status = &self.fabric.cq(index).status;
        if let Some(ticket) = status.notifier.underway() {
            self.timers.set(Timer::Event(status.handle.load(Relaxed), ticket), delay);
        }
    }

    pub fn send_overdue_event(&mut self, handle: u32, ticket: u32) {
        let notifier = &self.fabric.cq(handle).status.notifier;
        if let Some(channel) = self.cqs.get(handle).and_then(|cq| cq.config.channel)
            && notifier.underway() == Some(ticket)
        {
            self.channels.send(channel, handle.into());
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
