//! Memory that is mapped ahead of need.
//!
//! An allocation that fails ends the program. So calls that may fail first fill the reserve, or give
//! ENOMEM, and the heap falls back on it when the kernel refuses.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

/// Lengths are multiples of this, and so of any size of page.
pub const UNIT: usize = 64 << 10;
const UNIT_BITS: u32 = 28;
const PAGE_BITS: u32 = 12;

/// The number of a mapping's first page, above how many units of it are left.
pub struct Reserve(AtomicU64);

fn unpack(word: u64) -> (*mut u8, usize) {
    let units = word as usize % (1 << UNIT_BITS);
    ((word >> UNIT_BITS << PAGE_BITS) as *mut u8, units * UNIT)
}

impl Reserve {
    pub const fn new() -> Self {
        Self(AtomicU64::new(0))
    }

    pub fn left(&self) -> usize {
        unpack(self.0.load(Acquire)).1
    }

    /// Unmaps what was left.
    ///
    /// # Safety
    /// The mapping has this length, which is a multiple of [`UNIT`], and no other owner.
    pub unsafe fn replace(&self, start: *mut u8, length: usize) {
        let word = start as u64 >> PAGE_BITS << UNIT_BITS | (length / UNIT) as u64;
        let (old, left) = unpack(self.0.swap(word, AcqRel));
        if left > 0 {
            // SAFETY: nobody has taken this part, and now nobody can.
            let _ = unsafe { rustix::mm::munmap(old.cast(), left) };
        }
    }

    /// Zeroed pages, if at least `kept` bytes remain afterwards.
    pub fn take(&self, length: usize, kept: usize) -> Option<*mut u8> {
        let units = length.div_ceil(UNIT);
        let shorten = |word| (unpack(word).1 >= units * UNIT + kept).then(|| word - units as u64);
        let (start, left) = unpack(self.0.fetch_update(AcqRel, Acquire, shorten).ok()?);
        Some(start.wrapping_add(left - units * UNIT))
    }
}
