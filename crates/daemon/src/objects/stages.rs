//! Placing the payloads that wait in a CQ's stage.

use softib_adapter::fabric::{CqView, Cqe, Fabric, ReceiveView, RingView, SgeList, Side};
use softib_shm::Direction;
use softib_shm::atomic::Ordering::Release;
use softib_shm::completion_ring::Entry;
use softib_shm::receive_ring::Receive;
use softib_transport::{Span, Spans};

use super::cqs::Cqs;
use super::qps::Qps;
use crate::handles::CqId;
use crate::members::Members;

/// The way from the CQs' stages to the buffers of receives.
pub struct Stages<'a> {
    pub fabric: &'static Fabric,
    pub cqs: &'a Cqs,
    pub qps: &'a Qps,
    pub members: &'a Members,
}

impl Stages<'_> {
    /// Places the payloads that wait in a CQ, and cancels those that are still being written.
    /// False if some are left, because the owner is in the middle of placing one itself.
    pub fn settle(&self, handle: CqId) -> bool {
        self.cqs.open(handle).is_none_or(|cq| self.settle_while(&cq, |_| true))
    }

    /// The same, up to the first position that is not due.
    pub fn settle_while(&self, cq: &CqView, mut is_due: impl FnMut(u32) -> bool) -> bool {
        let progress = &cq.record.side(Side::Receive).progress;
        // Memory that an earlier payload has yet to reach, so a later one must not go there first.
        let mut held_up: Vec<Span> = Vec::new();
        for (view, position) in
            self.cqs.positions(CqId(cq.config.handle), Side::Receive, cq.unsettled_from())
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
        let mut list = SgeList::new();
        let mut spans = Spans::new();
        if let Some(qp) = self.qps.with_tag(cqe.tag) {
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
        let cqe = Cqe::unpack(entry.body);
        let mut scratch = Default::default();
        let Some(qp) = self.qps.with_tag(cqe.tag) else { return true };
        let member = &self.members[&qp.config.owner];
        let spans = self.destination(&cqe);
        view.payload(entry, &mut scratch).is_some_and(|mut payload| {
            member.copy_spans(Direction::ToPeer, &mut payload, &spans, true).is_ok()
                && payload.length() == 0
        })
    }
}
