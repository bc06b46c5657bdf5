//! Numbers and shared memory, and when they may be used again.

use std::collections::VecDeque;
use std::ops::Range;
use std::os::fd::OwnedFd;

use range_alloc::RangeAllocator;
use softib_adapter::control::Failure;
use softib_shm::atomic::AtomicU64;
use softib_shm::atomic::Ordering::Relaxed;
use softib_shm::{ARENA_BYTES, Arena};

/// A freed number rests behind this many others, so that a stale one rarely names a new object.
const RESTING: usize = 1024;
const SMALL: u64 = 4096;

/// Indices into a table, each with a count of its uses.
pub struct Indices {
    what: &'static str,
    fresh: Range<u32>,
    free: VecDeque<(u32, u32)>,
}

impl Indices {
    pub fn new(what: &'static str, range: Range<u32>) -> Self {
        Self { what, fresh: range, free: VecDeque::new() }
    }

    /// An index and its generation, if `live` objects are fewer than `limit`.
    pub fn take(&mut self, live: usize, limit: u32) -> Result<(u32, u32), Failure> {
        check_limit(self.what, live, limit)?;
        let fresh = if self.free.len() < RESTING { self.fresh.next() } else { None };
        let found = fresh.map(|index| (index, 0)).or_else(|| self.free.pop_front());
        found.ok_or_else(|| held_up(self.what))
    }

    pub fn give_back(&mut self, index: u32, generation: u32) {
        self.free.push_back((index, generation.wrapping_add(1)));
    }
}

pub fn check_limit(what: &str, live: usize, limit: u32) -> Result<(), Failure> {
    if live < limit as usize {
        return Ok(());
    }
    Err(Failure::new(libc::ENOMEM, format!("the fabric has reached its limit of {limit} {what}")))
}

fn held_up(what: &str) -> Failure {
    Failure::new(
        libc::ENOMEM,
        format!("the fabric has run out of {what}; a program that is stopped may hold freed ones"),
    )
}

/// The arena behind the tables. What it hands out is zeroed, and starts a cache line.
pub struct Heap {
    pub file: OwnedFd,
    arena: &'static Arena,
    ranges: RangeAllocator<u64>,
    pub reserved: u64,
}

impl Heap {
    pub fn new(file: OwnedFd, arena: &'static Arena, start: u64) -> Self {
        Self { file, arena, ranges: RangeAllocator::new(start..ARENA_BYTES), reserved: 0 }
    }

    pub fn allocate(&mut self, bytes: u64) -> Result<u64, Failure> {
        let range = self
            .ranges
            .allocate_range(Self::rounded(bytes))
            .map_err(|_| held_up("shared memory"))?;
        self.reserved += Self::rounded(bytes);
        Ok(range.start)
    }

    pub fn free(&mut self, offset: u64, bytes: u64) {
        let bytes = Self::rounded(bytes);
        // A hole frees only whole pages, and costs a system call.
        let small =
            (bytes < SMALL).then(|| self.arena.slice::<AtomicU64>(offset, bytes as usize / 8));
        let zeroed =
            small.flatten().map(|words| words.iter().for_each(|word| word.store(0, Relaxed)));
        // Memory that cannot be zeroed is better lost than reused.
        if zeroed.is_some() || Arena::clear(&self.file, offset, bytes).is_ok() {
            self.ranges.free_range(offset..offset + bytes);
            self.reserved -= bytes;
        }
    }

    /// Gives back the pages that small blocks shared, which freeing any one of them could not.
    pub fn trim(&self) {
        let mut gap_start = self.ranges.initial_range().start;
        for used in self.ranges.allocated_ranges().chain(std::iter::once(ARENA_BYTES..ARENA_BYTES))
        {
            if used.start - gap_start >= rustix::param::page_size() as u64 {
                let _ = Arena::clear(&self.file, gap_start, used.start - gap_start);
            }
            gap_start = used.end;
        }
    }

    fn rounded(bytes: u64) -> u64 {
        bytes.max(1).next_multiple_of(128)
    }
}
