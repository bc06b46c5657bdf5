//! A queue of posted receives that senders in any process take from.
//!
//! Receives are offered in order but may complete out of order, so each lives in a slot of its
//! own until it is polled. Taking one is a single compare-and-swap that names the taker, which
//! lets the daemon recover it if the taker never finishes.

use crate::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use crate::atomic::{AtomicU32, AtomicU64, fence_after_update};
use crate::{prefetch, prefetch_for_write};

const SEQUENCE_BITS: u32 = 28;
/// The width of the numbers by which a claim names queue pairs.
pub const CLAIMANT_BITS: u32 = 18;
const CLAIMANT_MASK: u64 = (1 << CLAIMANT_BITS) - 1;

/// Counts the receives that were ever posted to a queue, from 1, wrapping.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sequence(u32);

impl Sequence {
    #[inline]
    pub fn new(value: u32) -> Self {
        Self(value & ((1 << SEQUENCE_BITS) - 1))
    }

    #[inline]
    pub fn value(self) -> u32 {
        self.0
    }

    #[inline]
    #[must_use]
    pub fn offset(self, steps: i32) -> Self {
        Self::new(self.0.wrapping_add_signed(steps))
    }

    /// Negative if `self` is the earlier one.
    #[inline]
    pub fn since(self, other: Self) -> i32 {
        const SPARE: u32 = 32 - SEQUENCE_BITS;
        ((self.0.wrapping_sub(other.0) << SPARE) as i32) >> SPARE
    }
}

/// Names one posted receive. It is never zero as a word.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Receive(pub u64);

impl Receive {
    #[inline]
    pub fn new(sequence: Sequence, slot: u16, sges: u8) -> Self {
        Self(u64::from(sequence.0) << 32 | 1 << 24 | u64::from(sges) << 16 | u64::from(slot))
    }

    #[inline]
    pub fn sequence(self) -> Sequence {
        Sequence::new((self.0 >> 32) as u32)
    }

    #[inline]
    pub fn slot(self) -> usize {
        usize::from(self.0 as u16)
    }

    #[inline]
    pub fn sges(self) -> usize {
        usize::from((self.0 >> 16) as u8)
    }
}

/// Who took a slot's latest receive. Zero names nobody.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Claim {
    pub sequence: Sequence,
    pub receiver: u32,
    pub sender: u32,
}

impl Claim {
    #[inline]
    fn pack(self) -> u64 {
        u64::from(self.sequence.0) << (2 * CLAIMANT_BITS)
            | (u64::from(self.receiver) & CLAIMANT_MASK) << CLAIMANT_BITS
            | u64::from(self.sender) & CLAIMANT_MASK
    }

    #[inline]
    fn unpack(word: u64) -> Self {
        Self {
            sequence: Sequence((word >> (2 * CLAIMANT_BITS)) as u32),
            receiver: (word >> CLAIMANT_BITS & CLAIMANT_MASK) as u32,
            sender: (word & CLAIMANT_MASK) as u32,
        }
    }
}

/// The oldest receive that nobody had taken.
#[derive(Clone, Copy, Debug)]
pub struct PostedReceive {
    pub receive: Receive,
    previous_claim: u64,
}

/// A process's view of a receive queue.
#[derive(Clone, Copy)]
pub struct Ring<'a> {
    /// The last receive taken. Only a hint: it may lag.
    taken: &'a AtomicU32,
    order: &'a [AtomicU64],
    claims: &'a [AtomicU64],
    /// For each slot, two words for each of `max_sges` entries.
    lists: &'a [AtomicU64],
    max_sges: usize,
}

impl<'a> Ring<'a> {
    /// The storage for `depth` receives.
    pub fn words(depth: usize, max_sges: usize) -> usize {
        Self::order_words(depth) + depth.next_multiple_of(8) + depth * max_sges * 2
    }

    fn order_words(depth: usize) -> usize {
        depth.next_power_of_two().max(8)
    }

    pub fn new(
        taken: &'a AtomicU32,
        words: &'a [AtomicU64],
        depth: usize,
        max_sges: usize,
    ) -> Option<Self> {
        let (order, rest) = words.split_at_checked(Self::order_words(depth))?;
        let (claims, lists) = rest.split_at_checked(depth.next_multiple_of(8))?;
        let lists = lists.get(..depth * max_sges * 2)?;
        Some(Self { taken, order, claims: &claims[..depth], lists, max_sges })
    }

    pub fn depth(&self) -> usize {
        self.claims.len()
    }

    #[inline]
    fn order(&self, sequence: Sequence) -> &AtomicU64 {
        &self.order[sequence.0 as usize & (self.order.len() - 1)]
    }

    #[inline]
    fn list_words(&self, slot: usize, sges: usize) -> &[AtomicU64] {
        let start = slot * self.max_sges * 2;
        self.lists.get(start..start + sges.min(self.max_sges) * 2).unwrap_or_default()
    }

    /// Offers the next receive, in a free slot whose last use was `previous`.
    #[inline(always)]
    pub fn post(&self, receive: Receive, previous: Sequence, list: impl Iterator<Item = [u64; 2]>) {
        // A claim this old would soon seem to come from the future, or seems to be this receive's.
        if !(1..1 << (SEQUENCE_BITS - 2)).contains(&receive.sequence().since(previous)) {
            let recent = Claim { sequence: receive.sequence().offset(-1), receiver: 0, sender: 0 };
            self.claims[receive.slot()].store(recent.pack(), Relaxed);
        }
        for (cells, words) in
            self.list_words(receive.slot(), receive.sges()).chunks_exact(2).zip(list)
        {
            cells[0].store(words[0], Relaxed);
            cells[1].store(words[1], Relaxed);
        }
        self.order(receive.sequence()).store(receive.0, Release);
        self.prefetch_after(receive, prefetch_for_write);
    }

    /// The oldest receive on offer, or else the sequence number that the next one will have.
    #[inline(always)]
    pub fn peek(&self) -> Result<PostedReceive, Sequence> {
        let next = Sequence::new(self.taken.load(Acquire)).offset(1);
        let receive = Receive(self.order(next).load(Acquire));
        match self.offer(receive) {
            Some(offer) if receive.sequence() == next => Ok(offer),
            _ => self.search_from(next),
        }
    }

    #[inline(always)]
    fn offer(&self, receive: Receive) -> Option<PostedReceive> {
        let previous_claim = self.claims.get(receive.slot())?.load(Acquire);
        let is_free = Claim::unpack(previous_claim).sequence.since(receive.sequence()) < 0;
        is_free.then_some(PostedReceive { receive, previous_claim })
    }

    #[cold]
    fn search_from(&self, mut sequence: Sequence) -> Result<PostedReceive, Sequence> {
        for _ in 0..2 * self.order.len() + 2 {
            let receive = Receive(self.order(sequence).load(Acquire));
            let lead = receive.sequence().since(sequence);
            if lead != 0 {
                let lap = self.order.len() as i32;
                if (-lap..0).contains(&lead) {
                    break;
                }
                // The ring has lapped the hint, so all that it overwrote is taken. A taker that
                // was stopped can leave a hint so old that it seems to be ahead.
                sequence = receive.sequence().offset(1 - lap);
                continue;
            }
            match self.offer(receive) {
                Some(offer) => return Ok(offer),
                None if receive.slot() >= self.depth() => break,
                None => sequence = sequence.offset(1),
            }
        }
        Err(sequence)
    }

    /// Claims a posted receive for `sender`. False if somebody else was quicker, or
    /// [`Self::interrupt`] came since the offer.
    #[inline(always)]
    pub fn take(&self, offer: PostedReceive, receiver: u32, sender: u32) -> bool {
        let sequence = offer.receive.sequence();
        let slot = offer.receive.slot();
        let claim = Claim { sequence, receiver, sender }.pack();
        if self.claims[slot].compare_exchange(offer.previous_claim, claim, SeqCst, Relaxed).is_err()
        {
            return false;
        }
        fence_after_update();
        self.taken.store(sequence.0, Release);
        true
    }

    /// Prefetches the receives that follow, for a sender that is done with `receive`.
    #[inline(always)]
    pub fn prefetch_offers(&self, receive: Receive) {
        self.prefetch_after(receive, prefetch);
    }

    /// Slots are mostly reused in turn. The misses of one batch overlap.
    #[inline(always)]
    fn prefetch_after(&self, receive: Receive, fetch: impl Fn(&AtomicU64)) {
        const BATCH: usize = 16;
        if (receive.sequence().0 as usize).is_multiple_of(BATCH) {
            for ahead in (4..BATCH + 4).step_by(4) {
                fetch(self.order(receive.sequence().offset(ahead as i32 + 4)));
                self.list_words(receive.slot() + ahead, 1).first().map(&fetch);
            }
        }
    }

    /// Takes the oldest receive, whatever the competition.
    pub fn take_next(&self, receiver: u32, sender: u32) -> Option<Receive> {
        loop {
            let offer = self.peek().ok()?;
            if self.take(offer, receiver, sender) {
                return Some(offer.receive);
            }
        }
    }

    /// Makes every offer that is in somebody's hands stale, so that they check again.
    pub fn interrupt(&self) {
        while let Ok(PostedReceive { receive, previous_claim }) = self.peek() {
            let old = Claim::unpack(previous_claim);
            let changed = Claim { sender: old.sender + 1, ..old }.pack();
            if self.claims[receive.slot()]
                .compare_exchange(previous_claim, changed, SeqCst, Relaxed)
                .is_ok()
            {
                return fence_after_update();
            }
        }
    }

    /// Whether the receive with this number has been posted.
    #[inline]
    pub fn has_posted(&self, sequence: Sequence) -> bool {
        Receive(self.order(sequence).load(Relaxed)).sequence().since(sequence) >= 0
    }

    /// The first entry of [`Self::list`].
    #[inline(always)]
    pub fn first_sge(&self, receive: Receive) -> Option<[u64; 2]> {
        let [address, rest] =
            self.lists.get(receive.slot() * self.max_sges * 2..)?.first_chunk()?;
        (receive.sges() > 0).then(|| [address.load(Relaxed), rest.load(Relaxed)])
    }

    /// The scatter list of a receive. It is stable from when it is taken until it is polled.
    #[inline]
    pub fn list(&self, receive: Receive) -> impl Iterator<Item = [u64; 2]> {
        let words = self.list_words(receive.slot(), receive.sges());
        words.chunks_exact(2).map(|cells| [cells[0].load(Relaxed), cells[1].load(Relaxed)])
    }

    pub fn claim(&self, slot: usize) -> Option<Claim> {
        Some(Claim::unpack(self.claims.get(slot)?.load(Acquire)))
    }

    /// Takes a receive away from its sender. False if that did not have it.
    pub fn disown(&self, slot: usize, claim: Claim) -> bool {
        let disowned = Claim { sender: 0, ..claim }.pack();
        self.claims.get(slot).is_some_and(|word| {
            word.compare_exchange(claim.pack(), disowned, SeqCst, Relaxed).is_ok()
        })
    }
}
