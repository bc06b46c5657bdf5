//! Where our own mappings go.

use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

/// Addresses for our own mappings, far from all others. The kernel's own choice would be the hole
/// that the program made last, which it may be about to unmap again or to fill.
pub struct Zone {
    number: usize,
    used: AtomicUsize,
}

impl Zone {
    /// Zones with different numbers, from 0 to 3, do not overlap.
    pub const fn new(number: usize) -> Self {
        Self { number, used: AtomicUsize::new(0) }
    }

    /// An address in the zone at which to ask for the next mapping.
    pub fn hint(&self, length: usize) -> usize {
        let extent = self.extent();
        extent.start + self.used.fetch_add(length, Relaxed) % extent.len()
    }

    /// The zone's addresses.
    pub fn extent(&self) -> Range<usize> {
        // Our own code lies near the top of the address space, however large that is.
        let width = (Self::hint as *const () as usize).next_power_of_two() / 16;
        (4 + self.number) * width..(5 + self.number) * width
    }
}
