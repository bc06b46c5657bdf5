//! Completion queues: their rings, and their room.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use softib_adapter::fabric::{
    self, CqConfig, Cqe, INDEX_BITS, MemberId, RingPlace, RingView, Side,
};
use softib_checker::Site;
use softib_control::{CqRequest, Failure};
use softib_shm::atomic::Ordering::{Acquire, Relaxed};
use softib_transport::{AsyncEvent, Subject, limits};

use super::{Part, Registry, Retired};
use crate::allocation::Purpose;
use crate::timers::Timer;

const STAGE_PER_ENTRY: u32 = 64 << 10;
const LARGEST_STAGE: u32 = 4 << 20;

pub struct Cq {
    pub config: CqConfig,
    /// For each side, the rings that the consumer may not be through with, oldest first.
    pub chains: [VecDeque<RingView>; 2],
    pub site: Site,
    /// The receive completion whose payload the owner was last seen placing, and since when.
    pub placing: Option<(u32, Instant)>,
}

fn check_depth(depth: u32) -> Result<(), Failure> {
    match depth {
        1..=limits::CQ_DEPTH => Ok(()),
        _ => Err(Failure::invalid(format!(
            "cqe: a CQ has 1 to {} entries, not {depth}",
            limits::CQ_DEPTH
        ))),
    }
}

impl Registry {
    fn allocate_ring(
        &mut self,
        side: Side,
        slots: u32,
        purpose: Purpose,
    ) -> Result<RingView, Failure> {
        // Stages shrink as they get many, so that they never use up the arena.
        let largest = match self.staged_bytes >> 30 {
            _ if side == Side::Send => 0,
            0 => LARGEST_STAGE,
            1 => 256 << 10,
            _ => 16 << 10,
        };
        let place = RingPlace::sized(slots, slots.saturating_mul(STAGE_PER_ENTRY).min(largest));
        let place = place.at(self.allocate(place.bytes(), purpose)?);
        let Some(view) = RingView::open(&self.fabric.arena, place) else {
            self.heap.free(place.offset(), place.bytes());
            return Err(rustix::io::Errno::NOMEM.into());
        };
        self.staged_bytes += u64::from(place.stage_bytes());
        Ok(view)
    }

    fn retire_ring(&mut self, cq: u32, RingView { place, .. }: RingView) {
        self.staged_bytes -= u64::from(place.stage_bytes());
        self.retire(Retired::Memory {
            of: Part::Cq(cq),
            offset: place.offset(),
            bytes: place.bytes(),
        });
    }

    fn allocate_rings(&mut self, cq: u32, depth: u32) -> Result<[RingView; 2], Failure> {
        let send = self.allocate_ring(Side::Send, depth, Purpose::Growth)?;
        Ok([
            send,
            self.allocate_ring(Side::Receive, depth, Purpose::Growth)
                .inspect_err(|_| self.retire_ring(cq, send))?,
        ])
    }

    pub(super) fn create_cq(
        &mut self,
        member: MemberId,
        request: CqRequest,
    ) -> Result<u32, Failure> {
        let CqRequest { context, depth, channel, timestamps } = request;
        let owner = self.contexts.owned(member, context)?.owner;
        check_depth(depth)?;
        channel.map(|channel| self.completion_channels.beside(owner, channel)).transpose()?;
        let (index, generation) = self.cq_indices.take(self.cqs.count(), limits::CQS)?;
        let handle = generation << INDEX_BITS | index;
        let rings =
            self.allocate_rings(handle, depth).inspect_err(|_| self.retire(Retired::Cq(handle)))?;
        if let Some(channel) = channel {
            self.completion_channels[channel].users += 1;
        }
        let config = CqConfig {
            handle,
            depth,
            channel,
            timestamps,
            failed: false,
            overran: false,
            rings: rings.map(|ring| ring.place),
        };
        self.fabric.cq(handle).reset(handle);
        let (chains, site) = (rings.map(|ring| [ring].into()), self.call_site(member));
        self.cqs.insert(handle, owner, Cq { config, chains, site, placing: None });
        self.publish_cq(handle);
        Ok(handle)
    }

    pub fn publish_cq(&self, handle: u32) {
        fabric::publish(&self.fabric.cq(handle).config, self.cqs.get(handle).map(|cq| &cq.config));
    }

    pub(super) fn resize_cq(
        &mut self,
        member: MemberId,
        handle: u32,
        depth: u32,
    ) -> Result<(), Failure> {
        self.cqs.owned(member, handle)?;
        check_depth(depth)?;
        let held = self.count_completions(handle);
        if held > depth {
            return Err(Failure::invalid(format!(
                "the CQ holds {held} completions, which is more than {depth}"
            )));
        }
        let rings = self.allocate_rings(handle, depth)?;
        self.cqs[handle].config.depth = depth;
        Side::BOTH.into_iter().zip(rings).for_each(|(side, ring)| self.chain(handle, side, ring));
        Ok(())
    }

    /// Has producers go on in a fresh ring. The consumer follows once it has emptied the old one.
    fn chain(&mut self, handle: u32, side: Side, next: RingView) {
        let passed = self.rings_passed(handle, side);
        let (cq, cursors) = (&mut self.cqs[handle], self.fabric.cq(handle).side(side));
        let chain = &mut cq.chains[side as usize];
        if let Some(last) = chain.back() {
            let end = last.ring.close();
            next.ring.start_at(end);
            cursors.limit.store(end, Relaxed);
            last.ring.set_successor(next.place.0);
        }
        chain.push_back(next);
        let passed: Vec<_> = chain.drain(..passed).collect();
        cq.config.rings[side as usize] = next.place;
        self.publish_cq(handle);
        passed.into_iter().for_each(|ring| self.retire_ring(handle, ring));
    }

    /// How many rings of a chain the consumer has left behind.
    fn rings_passed(&self, handle: u32, side: Side) -> usize {
        let reading = self.fabric.cq(handle).side(side).reading.load(Acquire);
        self.cqs[handle].chains[side as usize]
            .iter()
            .position(|ring| ring.place.0 == reading)
            .unwrap_or(0)
    }

    pub(super) fn destroy_cq(&mut self, handle: u32) {
        let Some(cq) = self.cqs.remove(handle) else { return };
        self.publish_cq(handle);
        self.fabric.cq(handle).status.handle.store(0, Relaxed);
        if let Some(channel) = cq.config.channel {
            self.completion_channels[channel].users -= 1;
            self.channels.withdraw(channel, handle, |_| true);
        }
        if cq.config.failed {
            self.withdraw_events(cq.owner.context, Subject::Cq, handle);
        }
        cq.chains.iter().flatten().for_each(|ring| self.retire_ring(handle, *ring));
        self.retire(Retired::Cq(handle));
    }

    /// The reserved positions of one side from `first` on, each with its ring.
    pub fn positions(
        &self,
        handle: u32,
        side: Side,
        first: u32,
    ) -> impl Iterator<Item = (RingView, u32)> + use<> {
        let mut chain = self.cqs[handle].chains[side as usize].clone();
        chain.drain(..self.rings_passed(handle, side));
        let end = chain.back().map_or(first, |last| last.ring.head());
        chain.into_iter().enumerate().flat_map(move |(index, view)| {
            let (start, head) = (view.ring.start(), view.ring.head());
            let wanted =
                Some(head.wrapping_sub(first)).filter(|count| *count <= end.wrapping_sub(first));
            // Positions wrap, so the start of a ring that is long in use tells nothing.
            let own = if index == 0 { u32::MAX } else { head.wrapping_sub(start) };
            let count = wanted.unwrap_or(0).min(own).min(view.ring.capacity());
            (0..count).map(move |step| (view, head.wrapping_sub(count - step)))
        })
    }

    /// The completions that polls would give.
    fn count_completions(&self, handle: u32) -> u32 {
        let unpolled = |side| {
            self.positions(handle, side, self.fabric.cq(handle).side(side).progress.consumed())
        };
        let reports = Side::BOTH
            .into_iter()
            .flat_map(unpolled)
            .filter_map(|(view, position)| view.ring.entry(position));
        let counts =
            |cqe: &Cqe| cqe.kind.counts_against_depth() && self.qp_with_tag(cqe.tag).is_some();
        reports.filter(|entry| counts(&Cqe::unpack(entry.body))).count() as u32
    }

    /// Lets one more completion in, or else fails the CQ. Slots that hold no completion, or one
    /// of a QP that is gone, make a CQ look fuller than it is.
    pub fn make_room(&mut self, handle: u32, side: Side) {
        let Some(cq) = self.cqs.get(handle).filter(|cq| !cq.config.failed) else { return };
        let free = cq.config.depth.saturating_sub(self.count_completions(handle));
        if free == 0 || self.make_slot(handle, side).is_err() {
            return self.fail_cq(handle, true);
        }
        for (side, share) in [(side, free), (side.other(), 0)] {
            let head = self.newest_ring(handle, side).ring.head();
            self.fabric.cq(handle).side(side).limit.store(head.wrapping_add(share), Relaxed);
        }
    }

    /// Its QPs fail next, once the daemon has finished what it is doing with one of them.
    pub fn fail_cq(&mut self, handle: u32, overran: bool) {
        let cq = &mut self.cqs[handle];
        if std::mem::replace(&mut cq.config.failed, true) {
            return;
        }
        cq.config.overran = overran;
        let context = cq.owner.context;
        if overran {
            self.subnet.adapters[self.contexts[context].adapter].counters.cq_overruns += 1;
            self.report_overrun(handle);
        }
        self.publish_cq(handle);
        self.raise(context, AsyncEvent::CqError, handle);
        self.timers.set(Timer::Overrun(handle), Duration::ZERO);
    }

    pub fn newest_ring(&self, handle: u32, side: Side) -> RingView {
        *self.cqs[handle].chains[side as usize].back().expect("a chain is never empty")
    }

    /// Chains a fresh ring if the newest has no slot to give.
    pub fn make_slot(&mut self, handle: u32, side: Side) -> Result<(), Failure> {
        if !self.newest_ring(handle, side).ring.has_slot() {
            let ring = self.allocate_ring(side, self.cqs[handle].config.depth, Purpose::Upkeep)?;
            self.chain(handle, side, ring);
        }
        Ok(())
    }
}
