//! The daemon as a producer of completions, and as the stand-in for a program that does not poll.

use std::time::Duration;

use softib_adapter::execute::announce;
use softib_adapter::fabric::{
    CqView, Kind, Note, ReceiveView, Report, RingView, SgeList, Side, timestamp,
};
use softib_shm::Direction;
use softib_shm::atomic::Ordering::{Relaxed, Release};
use softib_shm::completion_ring::Entry;
use softib_shm::receive_ring::Receive;
use softib_transport::{Span, Spans};

use crate::registry::Registry;
use crate::timers::Timer;

/// More than any honest contention needs.
const ATTEMPTS: usize = 100;

impl Registry {
    /// Adds a completion, or a returned receive, to one of a QP's CQs. Errors are `solicited`.
    pub fn complete(&mut self, qpn: u32, side: Side, mut report: Report, solicited: bool) {
        let config = &self.qps[qpn].config;
        let handle = if side == Side::Send { config.send_cq } else { config.receive_cq };
        crate::counters::add_completion(
            &mut self.subnet.adapters[usize::from(config.adapter)].counters,
            side,
            report.status,
        );
        let visible = report.kind != Kind::Returned;
        for _ in 0..ATTEMPTS {
            let Some(cq) = CqView::open(self.fabric, handle) else {
                self.publish_cq(handle);
                continue;
            };
            if cq.config.failed {
                return;
            }
            if cq.config.timestamps {
                report.note = Note::Timestamp(timestamp());
            }
            let counts = report.kind.counts_against_depth();
            match if counts { cq.reserve(side, 0) } else { cq.ring(side).ring.reserve(None, 0) } {
                Ok(slot) => {
                    if slot.publish(report.pack(), false) {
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

    /// Places the payloads that wait in a CQ, and cancels those that are still being written.
    /// False if some are left, because the owner is in the middle of placing one itself.
    pub fn settle(&mut self, handle: u32) -> bool {
        let Some(cq) = CqView::open(self.fabric, handle).filter(|_| self.cqs.get(handle).is_some())
        else {
            return true;
        };
        let progress = &cq.record.side(Side::Receive).progress;
        // Memory that an earlier payload has yet to reach, so a later one must not go there first.
        let mut held_up: Vec<Span> = Vec::new();
        for (view, position) in self.positions(handle, Side::Receive, cq.unsettled_from()) {
            view.ring.cancel(position);
            if let Some(entry) = view.ring.entry(position).filter(Entry::is_unplaced) {
                let spans = self.destination(&Report::unpack(entry.body));
                let blocked =
                    spans.iter().any(|span| held_up.iter().any(|earlier| earlier.overlaps(*span)));
                if blocked || !view.ring.settle(&entry, progress, || self.place(&view, &entry)) {
                    // Even an entry with nowhere to go must hold the mark back.
                    held_up.push(Span::default());
                    held_up.extend(
                        spans.iter().filter(|span| !held_up.contains(span)).collect::<Vec<_>>(),
                    );
                    held_up.dedup();
                }
            }
            if held_up.is_empty() {
                cq.record.status.settled.store(position.wrapping_add(1), Release);
            }
        }
        held_up.is_empty()
    }

    /// Empty if the QP or the key is gone.
    fn destination(&self, report: &Report) -> Spans {
        let (mut list, mut spans) = (SgeList::new(), Spans::new());
        if let Some(qp) = self.qp_with_tag(report.tag) {
            qp.receives.read_list(Receive(report.token), &mut list);
            if ReceiveView::destination(
                self.fabric,
                qp.config.qp.receive_pd,
                &list,
                report,
                &mut spans,
            )
            .is_err()
            {
                spans.clear();
            }
        }
        spans
    }

    /// The entry is the daemon's to place, so its receive cannot change any more.
    fn place(&self, view: &RingView, entry: &Entry) -> bool {
        let (report, mut scratch) = (Report::unpack(entry.body), Default::default());
        let Some(qp) = self.qp_with_tag(report.tag) else { return true };
        let (member, spans) = (&self.members[&qp.config.owner], self.destination(&report));
        view.payload(entry, &mut scratch).is_some_and(|mut payload| {
            let mut copy = |span: &Span| {
                member.copy(
                    Direction::ToPeer,
                    payload.split_off(span.length as usize),
                    span.address,
                    false,
                )
            };
            spans.iter().all(|span| copy(span).is_ok()) && payload.length() == 0
        })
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
