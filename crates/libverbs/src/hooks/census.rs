//! A rough count of the regions that may lie in a heap, which `free` can read without a lock.

use std::ops::Range;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

const CELL_BYTES: usize = 64 << 10;
const CELLS: usize = 16 << 10;
/// For longer ranges, an exact answer is as quick.
const LONGEST_SEARCH: usize = 32 * CELL_BYTES;

/// Addresses wrap around it.
static COUNTS: [AtomicU32; CELLS] = [const { AtomicU32::new(0) }; CELLS];

#[inline]
fn cells(bytes: &Range<usize>) -> impl Iterator<Item = &'static AtomicU32> + use<> {
    let numbers = bytes.start / CELL_BYTES..bytes.end.div_ceil(CELL_BYTES);
    numbers.take(CELLS).map(|number| &COUNTS[number % CELLS])
}

/// False only if no counted region has any of these bytes.
#[inline]
pub fn may_cover(bytes: &Range<usize>) -> bool {
    bytes.len() > LONGEST_SEARCH || cells(bytes).any(|count| count.load(Relaxed) != 0)
}

/// A range that is counted until this is dropped.
pub struct Counted(Range<usize>);

impl Counted {
    pub fn new(bytes: Range<usize>) -> Self {
        cells(&bytes).for_each(|count| _ = count.fetch_add(1, Relaxed));
        Self(bytes)
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        cells(&self.0).for_each(|count| _ = count.fetch_sub(1, Relaxed));
    }
}
