//! A ring of completions with many producers, which no stalled producer can wedge.
//!
//! A producer reserves a slot, and with it room in the stage for a payload, by one
//! compare-and-swap; it publishes by another. Anybody may cancel a slot in between: the producer
//! then starts again, and until it has noticed, that slot and its bytes are not reused. If that
//! never happens the ring fills up, and the daemon chains a fresh one behind it.

use std::collections::VecDeque;

use crate::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use crate::atomic::{AtomicU32, AtomicU64, fence_after_update};
use crate::{Line, prefetch, prefetch_for_write, shared_struct};

/// The words of one completion.
pub type Body = [u64; 7];

/// The stage is handed out in cache lines.
const UNIT: u32 = 64;
const BATCH: u32 = 8;
const STAGE_MASK: u32 = 0xff_ffff;

shared_struct! {
    /// One entry of the ring: a completion, and the stamp that publishes it.
    #[derive(Default)]
    pub struct Slot {
        stamp: AtomicU64,
        body: [AtomicU64; 7],
    }

    #[derive(Default)]
    struct Producers {
        head: AtomicU64,
        /// A copy of `reusable`, so that its line rarely leaves the consumer.
        reusable_seen: AtomicU64,
    }

    #[derive(Default)]
    struct Chain {
        start: AtomicU32,
        successor: AtomicU64,
    }

    /// The positions that a ring's producers and its consumer share.
    #[derive(Default)]
    pub struct Header {
        producers: Line<Producers>,
        reusable: Line<AtomicU64>,
        chain: Line<Chain>,
    }

    /// How far the consumer is. Positions run on from one ring of a chain to the next.
    #[derive(Default)]
    pub struct Progress {
        consumed: AtomicU32,
        /// One past the last entry whose payload it has begun to place.
        placing: AtomicU32,
    }
}

impl Slot {
    #[inline(always)]
    fn body(&self) -> Body {
        let word = |index: usize| self.body[index].load(Relaxed);
        [word(0), word(1), word(2), word(3), word(4), word(5), word(6)]
    }
}

impl Progress {
    pub fn reset(&self) {
        self.consumed.store(0, Relaxed);
        self.placing.store(0, Relaxed);
    }
    #[inline]
    pub fn consumed(&self) -> u32 {
        self.consumed.load(Acquire)
    }
}

/// Whether `first` comes before `second`, in wrapping positions.
#[inline]
pub fn is_before(first: u32, second: u32) -> bool {
    (first.wrapping_sub(second) as i32) < 0
}

/// A position, a place in the stage and a state, in one word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Mark(u64);

const OPEN: u8 = 0;
const CLOSED: u8 = 1;

const UNWRITTEN: u8 = 0;
const COMPLETE: u8 = 1;
/// Its payload has yet to be placed in the receive's buffer.
const UNPLACED: u8 = 2;
/// The daemon is placing it.
const SETTLING: u8 = 3;
const CANCELLED: u8 = 4;
/// Holds no completion, and its producer has left.
const VOID: u8 = 5;

impl Mark {
    #[inline]
    fn new(position: u32, stage: u32, state: u8) -> Self {
        Self(u64::from(position) << 32 | u64::from(stage & STAGE_MASK) << 8 | u64::from(state))
    }

    #[inline]
    fn position(self) -> u32 {
        (self.0 >> 32) as u32
    }

    #[inline]
    fn stage(self) -> u32 {
        self.0 as u32 >> 8
    }

    #[inline]
    fn state(self) -> u8 {
        self.0 as u8
    }

    #[inline]
    fn with_state(self, state: u8) -> Self {
        Self(self.0 & !0xff | u64::from(state))
    }

    /// The state of the entry at `position`, given its slot's stamp.
    #[inline]
    fn state_at(self, position: u32) -> u8 {
        if self.position() == position { self.state() } else { UNWRITTEN }
    }
}

/// Why a producer got no slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unavailable {
    Closed,
    /// The head has reached the caller's limit.
    AtLimit,
    NoSlot,
    NoStage,
}

/// A copy of a published slot.
#[derive(Clone, Copy, Debug)]
pub struct Entry {
    stamp: Mark,
    pub body: Body,
}

impl Entry {
    /// Whether its payload had yet to be placed when the copy was made.
    #[inline]
    pub fn is_unplaced(&self) -> bool {
        self.stamp.state() != COMPLETE
    }
}

/// A process's view of a completion ring.
#[derive(Clone, Copy)]
pub struct Ring<'a> {
    header: &'a Header,
    slots: &'a [Slot],
    stage_units: u32,
}

impl<'a> Ring<'a> {
    /// Both sizes are powers of two, though there may be no stage.
    pub fn new(header: &'a Header, slots: &'a [Slot], stage_bytes: u32) -> Option<Self> {
        let stage_fits = stage_bytes == 0
            || stage_bytes.is_power_of_two() && stage_bytes / UNIT <= STAGE_MASK / 4;
        (slots.len().is_power_of_two() && stage_fits).then_some(Self {
            header,
            slots,
            stage_units: stage_bytes / UNIT,
        })
    }

    /// Prepares zeroed memory to follow a ring that was closed at `position`.
    pub fn start_at(&self, position: u32) {
        let start = Mark::new(position, 0, OPEN).0;
        self.header.producers.head.store(start, Relaxed);
        self.header.producers.reusable_seen.store(start, Relaxed);
        self.header.reusable.store(start, Relaxed);
        self.header.chain.start.store(position, Release);
    }

    pub fn start(&self) -> u32 {
        self.header.chain.start.load(Relaxed)
    }

    /// The position that the next reservation gets.
    #[inline]
    pub fn head(&self) -> u32 {
        Mark(self.header.producers.head.load(Acquire)).position()
    }

    pub fn capacity(&self) -> u32 {
        self.slots.len() as u32
    }

    /// Whether a reservation without a payload could succeed.
    pub fn has_slot(&self) -> bool {
        let reusable = Mark(self.header.reusable.load(Acquire));
        let head = Mark(self.header.producers.head.load(Acquire));
        head.state() == OPEN
            && self
                .check_room(
                    Mark::new(head.position().wrapping_add(1), head.stage(), OPEN),
                    reusable,
                )
                .is_ok()
    }

    /// Refuses further reservations, and gives the position at which the successor starts.
    pub fn close(&self) -> u32 {
        Mark(self.header.producers.head.fetch_or(CLOSED.into(), SeqCst)).position()
    }

    /// Tells the consumer where to go on, in a word that is not zero.
    pub fn set_successor(&self, place: u64) {
        self.header.chain.successor.store(place, Release);
    }

    #[inline]
    fn slot(&self, position: u32) -> &'a Slot {
        &self.slots[position as usize & (self.slots.len() - 1)]
    }

    /// Takes the next slot and `stage_bytes` of the stage. It is a full barrier: whoever changes
    /// what the caller checks next finds the slot taken.
    #[inline(always)]
    pub fn reserve(
        &self,
        limit: Option<u32>,
        stage_bytes: u32,
    ) -> Result<Reservation<'a>, Unavailable> {
        let producers = &*self.header.producers;
        let mut head = Mark(producers.head.load(Acquire));
        loop {
            if head.state() != OPEN {
                return Err(Unavailable::Closed);
            }
            if limit.is_some_and(|limit| !is_before(head.position(), limit)) {
                return Err(Unavailable::AtLimit);
            }
            let stage_end =
                self.stage_end(head.stage(), stage_bytes).ok_or(Unavailable::NoStage)?;
            let next = Mark::new(head.position().wrapping_add(1), stage_end, OPEN);
            let seen = producers.reusable_seen.load(Acquire);
            if self.check_room(next, Mark(seen)).is_err() {
                let reusable = Mark(self.header.reusable.load(Acquire));
                let _ =
                    producers.reusable_seen.compare_exchange(seen, reusable.0, Release, Relaxed);
                if let Err(shortage) = self.check_room(next, reusable) {
                    let now = Mark(producers.head.load(Acquire));
                    if now == head {
                        return Err(shortage);
                    }
                    head = now;
                    continue;
                }
            }
            match producers.head.compare_exchange(head.0, next.0, SeqCst, Acquire) {
                Ok(_) => {
                    fence_after_update();
                    let slot = self.slot(head.position());
                    // Publishing reads first, which would fetch a polled line twice.
                    prefetch_for_write(slot);
                    let stamp = Mark::new(head.position(), stage_end, UNWRITTEN);
                    return Ok(Reservation { slot, stamp });
                }
                Err(now) => head = Mark(now),
            }
        }
    }

    /// Prefetches the slots that come next. For a producer that has published. A locked instruction
    /// waits for prefetches, so they come in batches, whose misses overlap.
    #[inline(always)]
    pub fn prefetch_slots(&self) {
        let head = self.head();
        if head.is_multiple_of(BATCH) {
            for step in 1..=BATCH {
                prefetch_for_write(self.slot(head.wrapping_add(step)));
            }
        }
    }

    /// Where the stage's head moves for a payload, which is never split at the stage's end.
    #[inline(always)]
    fn stage_end(&self, head: u32, bytes: u32) -> Option<u32> {
        let units = bytes.div_ceil(UNIT);
        if units == 0 {
            return Some(head);
        }
        if units > self.stage_units {
            return None;
        }
        let left = self.stage_units - (head & (self.stage_units - 1));
        Some(head + units + if units > left { left } else { 0 })
    }

    #[inline]
    fn check_room(&self, next: Mark, reusable: Mark) -> Result<(), Unavailable> {
        if next.position().wrapping_sub(reusable.position()) > self.capacity() {
            Err(Unavailable::NoSlot)
        } else if next.stage().wrapping_sub(reusable.stage()) & STAGE_MASK > self.stage_units {
            Err(Unavailable::NoStage)
        } else {
            Ok(())
        }
    }

    #[inline]
    fn stage_offset(&self, stamp: Mark, bytes: u32) -> usize {
        let start = stamp.stage().wrapping_sub(bytes.div_ceil(UNIT));
        (start & self.stage_units.wrapping_sub(1)) as usize * UNIT as usize
    }

    /// Where in the stage a reservation's `bytes` go.
    #[inline]
    pub fn reserved_offset(&self, reservation: &Reservation<'_>, bytes: u32) -> usize {
        self.stage_offset(reservation.stamp, bytes)
    }

    /// Where in the stage an entry's `bytes` are.
    #[inline]
    pub fn payload_offset(&self, entry: &Entry, bytes: u32) -> usize {
        self.stage_offset(entry.stamp, bytes)
    }

    /// The completion at `position`, if there is one. Unless the caller is the consumer, the copy
    /// is good only if the consumer had not passed it.
    #[inline]
    pub fn entry(&self, position: u32) -> Option<Entry> {
        let slot = self.slot(position);
        let stamp = Mark(slot.stamp.load(Acquire));
        matches!(stamp.state_at(position), COMPLETE | UNPLACED | SETTLING)
            .then(|| Entry { stamp, body: slot.body() })
    }

    /// Whether the producer of a reserved `position` has yet to publish it. The answer is good only
    /// if the consumer had not passed it.
    pub fn is_unwritten(&self, position: u32) -> bool {
        Mark(self.slot(position).stamp.load(Acquire)).state_at(position) == UNWRITTEN
    }

    /// Makes sure that a reserved `position` is published already, or never will be.
    pub fn cancel(&self, position: u32) {
        let _ = self.slot(position).stamp.fetch_update(SeqCst, Acquire, |stamp| {
            let stamp = Mark(stamp);
            (stamp.state() == UNWRITTEN || is_before(stamp.position(), position))
                .then_some(Mark::new(position, 0, CANCELLED).0)
        });
    }

    /// Has `place` deliver an entry's payload instead of the consumer, which waits meanwhile.
    /// False if the consumer is in the middle of doing so itself.
    pub fn settle(&self, entry: &Entry, progress: &Progress, place: impl FnOnce() -> bool) -> bool {
        let position = entry.stamp.position();
        let change = |from: u8, to: u8| {
            let from = entry.stamp.with_state(from).0;
            let to = entry.stamp.with_state(to).0;
            self.slot(position).stamp.compare_exchange(from, to, SeqCst, Relaxed).is_ok()
        };
        if !change(UNPLACED, SETTLING) {
            return true;
        }
        fence_after_update();
        if is_before(position, progress.placing.load(Relaxed)) {
            change(SETTLING, UNPLACED);
            return is_before(position, progress.consumed());
        }
        change(SETTLING, if place() { COMPLETE } else { UNPLACED });
        true
    }
}

/// A slot that is ours to fill.
#[must_use]
pub struct Reservation<'a> {
    slot: &'a Slot,
    stamp: Mark,
}

impl Reservation<'_> {
    #[inline(always)]
    pub fn position(&self) -> u32 {
        self.stamp.position()
    }

    /// Fills the slot and shows it to the consumer. False if the slot was cancelled. Success is a
    /// full barrier.
    #[inline(always)]
    pub fn publish(self, body: Body, unplaced: bool) -> bool {
        for (cell, word) in self.slot.body.iter().zip(body) {
            cell.store(word, Relaxed);
        }
        self.finish(if unplaced { UNPLACED } else { COMPLETE })
    }

    pub fn abandon(self) {
        self.finish(VOID);
    }

    #[inline(always)]
    fn finish(self, state: u8) -> bool {
        let position = self.stamp.position();
        let published = self.slot.stamp.fetch_update(SeqCst, Relaxed, |stamp| {
            (Mark(stamp).state_at(position) != CANCELLED).then_some(self.stamp.with_state(state).0)
        });
        fence_after_update();
        if published.is_err() {
            self.slot.stamp.store(self.stamp.with_state(VOID).0, Release);
        }
        published.is_ok()
    }
}

/// Who places an entry's payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placing {
    Mine,
    Done,
    /// The daemon is at it: ask again.
    Wait,
}

/// The one reader of a chain of rings.
pub struct Consumer<'a> {
    ring: Ring<'a>,
    progress: &'a Progress,
    position: u32,
    stage: u32,
    /// Cancelled slots whose producers may still write, each with the stage's tail before it.
    tainted: VecDeque<Mark>,
}

impl<'a> Consumer<'a> {
    pub fn new(ring: Ring<'a>, progress: &'a Progress) -> Self {
        Self { ring, progress, position: ring.start(), stage: 0, tainted: VecDeque::new() }
    }

    #[inline]
    pub fn position(&self) -> u32 {
        self.position
    }

    /// The oldest completion. It stays until [`Self::advance`].
    #[inline]
    pub fn peek(&mut self) -> Option<Entry> {
        self.is_ready().then(|| self.oldest())
    }

    /// Whether there is a completion.
    #[inline(always)]
    pub fn is_ready(&mut self) -> bool {
        match Mark(self.ring.slot(self.position).stamp.load(Acquire)).state_at(self.position) {
            COMPLETE | UNPLACED | SETTLING => true,
            UNWRITTEN if self.tainted.is_empty() => false,
            _ => self.skip_unused(),
        }
    }

    /// The completion that [`Self::is_ready`] has found.
    #[inline(always)]
    pub fn oldest(&self) -> Entry {
        let slot = self.ring.slot(self.position);
        Entry { stamp: Mark(slot.stamp.load(Acquire)), body: slot.body() }
    }

    #[cold]
    fn skip_unused(&mut self) -> bool {
        loop {
            let stamp = Mark(self.ring.slot(self.position).stamp.load(Acquire));
            match stamp.state_at(self.position) {
                UNWRITTEN => {
                    // A tainted slot may have filled the ring, and then no step would free it.
                    self.give_back_room();
                    return false;
                }
                CANCELLED => {
                    self.tainted.push_back(Mark::new(self.position, self.stage, OPEN));
                    self.step(self.stage);
                }
                COMPLETE | UNPLACED | SETTLING => return true,
                _ => self.step(stamp.stage()),
            }
        }
    }

    /// Asks for the right to copy this entry's staged payload to its buffer. For an entry that
    /// [`Entry::is_unplaced`]; it must be asked before advancing.
    #[inline(always)]
    pub fn begin_placing(&self) -> Placing {
        self.progress.placing.swap(self.position.wrapping_add(1), SeqCst);
        fence_after_update();
        match Mark(self.ring.slot(self.position).stamp.load(Acquire)).state() {
            UNPLACED => Placing::Mine,
            SETTLING => Placing::Wait,
            _ => Placing::Done,
        }
    }

    #[inline(always)]
    pub fn advance(&mut self, entry: &Entry) {
        self.step(entry.stamp.stage());
    }

    #[inline(always)]
    fn step(&mut self, stage: u32) {
        self.position = self.position.wrapping_add(1);
        self.stage = stage;
        self.progress.placing.store(self.position, Relaxed);
        self.progress.consumed.store(self.position, Release);
        self.give_back_room();
    }

    #[inline(always)]
    fn give_back_room(&mut self) {
        let taint = if self.tainted.is_empty() { None } else { self.oldest_taint() };
        let reusable = taint.unwrap_or(Mark::new(self.position, self.stage, OPEN));
        self.ring.header.reusable.store(reusable.0, Release);
    }

    #[cold]
    fn oldest_taint(&mut self) -> Option<Mark> {
        while let Some(&taint) = self.tainted.front() {
            if Mark(self.ring.slot(taint.position()).stamp.load(Acquire)).state() == CANCELLED {
                return Some(taint);
            }
            self.tainted.pop_front();
        }
        None
    }

    /// How many slots are reserved. It starts to fetch those that must be complete.
    pub fn fetch_backlog(&self) -> u32 {
        let backlog = self.ring.head().wrapping_sub(self.position);
        for step in 0..backlog.saturating_sub(1).min(4 * BATCH) {
            prefetch(self.ring.slot(self.position.wrapping_add(step)));
        }
        backlog
    }

    /// Whether the oldest slot, which [`Self::peek`] found empty, holds up later ones.
    pub fn is_held_up(&self) -> bool {
        let head = Mark(self.ring.header.producers.head.load(Acquire));
        let reserved = head.position().wrapping_sub(self.position);
        (1..=self.ring.capacity()).contains(&reserved) && (reserved > 1 || head.state() == CLOSED)
    }

    pub fn cancel_oldest(&self) {
        self.ring.cancel(self.position);
    }

    /// The next ring of the chain, once this one is used up.
    #[inline(always)]
    pub fn successor(&self) -> Option<u64> {
        let place = self.ring.header.chain.successor.load(Acquire);
        (place != 0 && self.ring.head() == self.position).then_some(place)
    }
}
