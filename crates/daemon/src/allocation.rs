//! Numbers and shared memory, and when they may be used again.

use std::collections::VecDeque;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::LazyLock;

use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};
use rustix::process::{Resource, getrlimit};
use softib_adapter::fabric::INDEX_BITS;
use softib_control::Failure;
use softib_shm::Arena;
use softib_shm::atomic::AtomicU64;
use softib_shm::atomic::Ordering::Relaxed;
use softib_transport::limits;
use softib_wire::QPN_MASK;

use crate::gaps::Gaps;
use crate::handles::Qpn;

/// A freed number rests behind this many others, so that a stale one rarely names a new object.
const RESTING: usize = 1024;
const SMALL: u64 = 4096;
/// New queues leave this fraction of the shared memory.
const KEPT_FOR_UPKEEP: u64 = 64;

/// What a new object leaves of the daemon's address space: for its records, and for a table to double.
const HEADROOM: usize = 32 << 20;
const HEADROOM_PER_OBJECT: usize = 2 << 10;

/// The hard `ulimit -v` of whoever started the daemon.
static ADDRESS_SPACE: LazyLock<Option<u64>> = LazyLock::new(|| getrlimit(Resource::As).current);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// A call makes or enlarges a queue, and can fail.
    Growth,
    /// A queue that exists needs it, and should not suffer for another program's greed.
    Upkeep,
}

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

/// The numbers of QPs, which programs and SDP's bridges both take.
pub struct QpNumbers(Indices);

impl Default for QpNumbers {
    fn default() -> Self {
        // The lowest numbers are special, and the highest is multicast's.
        Self(Indices::new("QPs", 0x41..(1 << INDEX_BITS) - 1))
    }
}

impl QpNumbers {
    /// A number and its incarnation, if the `live` QPs are below the limit.
    pub fn take(&mut self, live: usize) -> Result<(Qpn, u32), Failure> {
        let (index, incarnation) = self.0.take(live, limits::QPS)?;
        Ok((Qpn((incarnation << INDEX_BITS | index) & QPN_MASK), incarnation))
    }

    pub fn give_back(&mut self, index: u32, incarnation: u32) {
        self.0.give_back(index, incarnation);
    }
}

pub fn check_limit(what: &str, live: usize, limit: u32) -> Result<(), Failure> {
    let cause = if live >= limit as usize {
        format!("the fabric has reached its limit of {limit} {what}")
    } else if ADDRESS_SPACE.is_some() && !can_map(HEADROOM + live * HEADROOM_PER_OBJECT) {
        format!("the daemon has no memory for more {what} (start it under a higher `ulimit -v`)")
    } else {
        return Ok(());
    };
    Err(Failure::new(libc::ENOMEM, cause))
}

fn can_map(length: usize) -> bool {
    // SAFETY: a new mapping, which is removed without being used.
    unsafe {
        mmap_anonymous(std::ptr::null_mut(), length, ProtFlags::empty(), MapFlags::PRIVATE)
            .and_then(|start| munmap(start, length))
            .is_ok()
    }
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
    gaps: Gaps,
    capacity: u64,
    pub reserved: u64,
}

impl Heap {
    pub fn new(file: OwnedFd, arena: &'static Arena, start: u64) -> Self {
        // Under a hard `ulimit -v` the daemon needs room for its own heap, and for windows that overlap.
        let capacity = (arena.size() - start).min(ADDRESS_SPACE.unwrap_or(u64::MAX) / 2);
        Self { file, arena, gaps: Gaps::new(start..start + capacity), capacity, reserved: 0 }
    }

    pub fn allocate(&mut self, bytes: u64, purpose: Purpose) -> Result<u64, Failure> {
        let bytes = Self::rounded(bytes);
        let fits = purpose == Purpose::Upkeep
            || self.reserved + bytes + self.capacity / KEPT_FOR_UPKEEP <= self.capacity;
        let offset = fits.then(|| self.gaps.take(bytes)).flatten().ok_or_else(|| {
            let cause = format!(
                "the fabric's shared memory has no room for {bytes} more bytes: queues take {} of its {} MiB",
                self.reserved >> 20, self.capacity >> 20
            );
            Failure::new(libc::ENOMEM, cause)
        })?;
        // Not earlier, because a buggy program can write to free memory too.
        self.zero(offset, bytes).inspect_err(|_| self.gaps.give_back(offset..offset + bytes))?;
        self.reserved += bytes;
        Ok(offset)
    }

    fn zero(&self, offset: u64, bytes: u64) -> std::io::Result<()> {
        let words = self.arena.slice(offset, bytes as usize / 8).ok_or(rustix::io::Errno::NOMEM)?;
        // A hole costs a system call.
        if bytes >= SMALL {
            return Arena::zero(&self.file, offset, bytes);
        }
        words.iter().for_each(|word: &AtomicU64| word.store(0, Relaxed));
        Ok(())
    }

    pub fn free(&mut self, offset: u64, bytes: u64) {
        let bytes = Self::rounded(bytes);
        // A hole frees only whole pages.
        if bytes >= SMALL {
            let _ = Arena::clear(&self.file, offset, bytes);
        }
        self.gaps.give_back(offset..offset + bytes);
        self.reserved -= bytes;
    }

    /// Gives back the pages that small blocks shared, which freeing any one of them could not.
    pub fn trim(&self) {
        for Range { start, end } in self.gaps.iter() {
            if end - start >= rustix::param::page_size() as u64 {
                let _ = Arena::clear(&self.file, start, end - start);
            }
        }
    }

    fn rounded(bytes: u64) -> u64 {
        bytes.max(1).next_multiple_of(128)
    }
}
