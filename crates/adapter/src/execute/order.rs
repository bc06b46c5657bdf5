//! Keeping memory in the order that an adapter gives, although payloads wait in stages.
//!
//! Bytes go straight into memory only after the QP's earlier SENDs have landed, and no bytes go
//! where an older payload of any QP has yet to land.

use softib_transport::Span;

use super::attempt::Attempt;
use super::{Agent, DeferredWork, Halt, StepsDone, Wait};
use crate::fabric::{Bell, CqView, Fabric, Keys, Side, Unplaced, index_of};

/// How many entries a sender looks through for unplaced payloads, before it asks the daemon.
pub(super) const LONGEST_SEARCH: u32 = 256;

/// A look for unplaced payloads that would land on `targets`.
#[derive(Clone, Copy)]
pub(super) struct Search<'a> {
    pub targets: &'a [Span],
    pub steps_done: StepsDone,
    /// What to do about one in the CQ with this handle.
    pub in_the_way: fn(u32) -> Halt,
}

impl Search<'_> {
    fn through(self, cq: &CqView) -> Result<(), Halt> {
        let longest =
            if self.steps_done.contains(StepsDone::SETTLED) { u32::MAX } else { LONGEST_SEARCH };
        match cq.unplaced(longest, |cqe| cqe.may_overlap(self.targets)) {
            Unplaced::None => Ok(()),
            Unplaced::Some => Err((self.in_the_way)(cq.config.handle)),
            Unplaced::Unknown => Err(Halt::Needs(DeferredWork::Settle(cq.config.handle))),
        }
    }

    /// Looks through the CQs that stage for the regions of `keys`, but for the one at `except`.
    pub fn through_all(self, fabric: &Fabric, keys: &Keys, except: u32) -> Result<(), Halt> {
        for handle in keys.staging_cqs() {
            let record = fabric.cq(handle);
            if handle != except && record.is(handle) && record.has_staged_for(self.targets) {
                self.through(&CqView::open(fabric, handle).ok_or(Halt::Wait(Wait::Change))?)?;
            }
        }
        Ok(())
    }
}

impl<A: Agent> Attempt<'_, A> {
    /// Halts if a payload that still waits for a poll would later land on `targets`.
    pub(super) fn check_no_unplaced(
        &self,
        targets: &[Span],
        in_the_way: fn(u32) -> Halt,
    ) -> Result<(), Halt> {
        let (search, cq) =
            (Search { targets, steps_done: self.steps_done, in_the_way }, &self.route.cq);
        if cq.record.has_staged_for(targets) {
            search.through(cq)?;
        }
        search.through_all(self.fabric, self.keys, cq.config.handle)
    }

    /// For a payload that is about to be staged. Within one CQ, payloads land in order.
    pub(super) fn check_may_follow(&self, targets: &[Span]) -> Result<(), Halt> {
        let handle = self.route.cq.config.handle;
        let in_the_way = |cq| Halt::Needs(DeferredWork::Settle(cq));
        Search { targets, steps_done: self.steps_done, in_the_way }.through_all(
            self.fabric,
            self.keys,
            handle,
        )
    }

    /// Halts unless all SENDs of this QP are in their buffers, or get there in a moment.
    #[inline]
    pub(super) fn await_earlier_sends(&self) -> Result<(), Halt> {
        let Some(last) = self.requester.last_staged() else { return Ok(()) };
        if !self.agent.wait_briefly(|| last.has_landed(self.fabric)) {
            return Err(Halt::Needs(DeferredWork::Land));
        }
        self.requester.set_last_staged(None);
        Ok(())
    }

    /// The same for a one-sided request, which should not depend on its target's polling.
    #[inline]
    pub(super) fn follow_earlier_sends(&self) -> Result<(), Halt> {
        self.await_earlier_sends().inspect_err(|_| self.requester.send_directly_for_a_while())
    }
}

/// Sees to it that a payload which was just staged lands even if nobody polls.
#[inline(always)]
pub(super) fn ensure_landing(agent: &mut impl Agent, cq: &CqView) {
    let ring = || agent.ring(Bell::Staged(index_of(cq.config.handle)));
    cq.record.status.watched.ensure(ring);
}

/// Sees to it that the receive CQE just published at `position` does not stay hidden behind a slot
/// whose sender is stopped or dead. A poll looks for such only now and then, which for a program
/// that seldom polls is as good as never.
#[inline]
pub fn ensure_showing(agent: &mut impl Agent, cq: &CqView, position: u32) {
    if cq.ring(Side::Receive).ring.is_unwritten(position.wrapping_sub(1))
        && !cq.record.has_landed(position.wrapping_sub(1))
    {
        ensure_landing(agent, cq);
    }
}
