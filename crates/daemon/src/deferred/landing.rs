//! Placing the payloads that wait in a CQ's stage, for a program that does not poll.

use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use softib_adapter::fabric::{CqView, Cqe, LONGEST_PLACING, ReceiveView, RingView, SgeList, Side};
use softib_shm::Direction;
use softib_shm::atomic::Ordering::{Relaxed, Release};
use softib_shm::completion_ring::{Entry, is_before};
use softib_shm::receive_ring::Receive;
use softib_transport::{Span, Spans};

use super::{Next, TURN};
use crate::registry::Registry;
use crate::timers::Timer;

/// A payload that two looks in a row have found unplaced is placed.
const PERIOD: Duration = Duration::from_millis(2);
/// A watch ends after so many looks that find nothing new. The next sender rings again.
const QUIET_LOOKS: u32 = 10;

/// The CQs that have had payloads staged lately, by handle.
pub type WatchedCqs = FxHashMap<u32, Watch>;

pub struct Watch {
    /// The head of the receive completions at the last look.
    head: u32,
    quiet_looks: u32,
}

impl Registry {
    /// Starts to watch the CQ with this index.
    pub fn watch_stage(&mut self, index: u32) {
        let status = &self.fabric.cq(index).status;
        let handle = status.handle.load(Relaxed);
        if self.cqs.get(handle).is_some() {
            status.watched.begin();
            let head = self.receive_head(handle);
            self.watched_cqs.entry(handle).or_insert(Watch { head, quiet_looks: 0 });
            self.timers.set(Timer::Landing, PERIOD);
        }
    }

    /// Places at once what waits in the CQ with this index.
    pub fn land_now(&self, index: u32) {
        self.settle(self.fabric.cq(index).status.handle.load(Relaxed));
    }

    fn receive_head(&self, handle: u32) -> u32 {
        self.newest_ring(handle, Side::Receive).ring.head()
    }

    /// Looks at every watched CQ.
    pub fn land_payloads(&mut self) {
        let (mut watched, deadline) =
            (std::mem::take(&mut self.watched_cqs), self.read_clock() + TURN);
        watched.retain(|handle, watch| self.look_at_stage(*handle, watch, deadline));
        if !watched.is_empty() {
            // What did not fit into this turn goes on once the others have had theirs.
            let is_behind = self.read_clock() > deadline;
            self.timers.set(Timer::Landing, if is_behind { PERIOD / 8 } else { PERIOD });
            self.watched_cqs = watched;
        }
    }

    /// False if the watch has ended.
    fn look_at_stage(&self, handle: u32, watch: &mut Watch, deadline: Instant) -> bool {
        let Some(cq) = self.open_cq(handle) else { return false };
        let (due, mut is_out_of_time) = (watch.head, false);
        if !cq.record.has_landed(due.wrapping_sub(1)) {
            self.settle_while(&cq, |position| {
                is_out_of_time = self.clock.read() > deadline;
                is_before(position, due) && !is_out_of_time
            });
        }
        watch.head = self.receive_head(handle);
        let is_quiet = watch.head == due && !is_out_of_time;
        watch.quiet_looks = if is_quiet { watch.quiet_looks + 1 } else { 0 };
        if watch.quiet_looks < QUIET_LOOKS {
            return true;
        }
        cq.record.status.watched.end();
        self.receive_head(handle) != due
    }

    fn open_cq(&self, handle: u32) -> Option<CqView> {
        self.cqs.get(handle).and_then(|_| CqView::open(self.fabric, handle))
    }

    /// Places a QP's earlier SENDs, which its oldest request must follow.
    pub(super) fn land_sends_of(&mut self, qpn: u32) -> Next {
        let requester = &*self.fabric.qp(qpn).requester;
        if let Some(last) = requester.last_staged()
            && !self.settle(last.cq)
            && !last.has_landed(self.fabric)
            && !self.is_placer_stopped(last.cq)
        {
            return self.let_owner_try(qpn);
        }
        requester.set_last_staged(None);
        Next::Continue
    }

    /// For a CQ whose owner is in the middle of placing a payload. It will finish that before its
    /// poll returns, and all the others are placed.
    fn is_placer_stopped(&mut self, handle: u32) -> bool {
        let position = self.fabric.cq(handle).side(Side::Receive).progress.consumed();
        let placing = &mut self.cqs[handle].placing;
        placing.take_if(|(seen, _)| *seen != position);
        let now = self.timers.now();
        now - placing.get_or_insert((position, now)).1 > LONGEST_PLACING
    }

    /// Places the payloads that wait in a CQ, and cancels those that are still being written.
    /// False if some are left, because the owner is in the middle of placing one itself.
    pub fn settle(&self, handle: u32) -> bool {
        self.open_cq(handle).is_none_or(|cq| self.settle_while(&cq, |_| true))
    }

    fn settle_while(&self, cq: &CqView, mut is_due: impl FnMut(u32) -> bool) -> bool {
        let progress = &cq.record.side(Side::Receive).progress;
        // Memory that an earlier payload has yet to reach, so a later one must not go there first.
        let mut held_up: Vec<Span> = Vec::new();
        for (view, position) in self.positions(cq.config.handle, Side::Receive, cq.unsettled_from())
        {
            if !is_due(position) {
                break;
            }
            view.ring.cancel(position);
            if let Some(entry) = view.ring.entry(position).filter(Entry::is_unplaced) {
                let spans = self.destination(&Cqe::unpack(entry.body));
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
    fn destination(&self, cqe: &Cqe) -> Spans {
        let (mut list, mut spans) = (SgeList::new(), Spans::new());
        if let Some(qp) = self.qp_with_tag(cqe.tag) {
            qp.receives.read_list(Receive(cqe.token), &mut list);
            if ReceiveView::destination(
                self.fabric,
                qp.config.qp.receive_pd,
                &list,
                cqe,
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
        let (cqe, mut scratch) = (Cqe::unpack(entry.body), Default::default());
        let Some(qp) = self.qp_with_tag(cqe.tag) else { return true };
        let (member, spans) = (&self.members[&qp.config.owner], self.destination(&cqe));
        view.payload(entry, &mut scratch).is_some_and(|mut payload| {
            member.copy_spans(Direction::ToPeer, &mut payload, &spans, true).is_ok()
                && payload.length() == 0
        })
    }
}
