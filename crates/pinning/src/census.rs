//! A rough count of the regions that may lie in a heap, which `free` can read without a lock.

use std::ops::Range;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

const CELL_BYTES: usize = 4096;
const CELLS: usize = 64 << 10;
/// For longer ranges, an exact answer is as quick.
const LONGEST_SEARCH: usize = 64 * CELL_BYTES;

/// Addresses wrap around it.
static COUNTS: [AtomicU32; CELLS] = [const { AtomicU32::new(0) }; CELLS];

#[inline]
fn cells(bytes: &Range<usize>) -> impl Iterator<Item = &'static AtomicU32> + use<> {
    let numbers = bytes.start / CELL_BYTES..bytes.end.div_ceil(CELL_BYTES);
    numbers.take(CELLS).map(|number| &COUNTS[number % CELLS])
}

/// Whether a registered region may lie here. False only if no counted region has most of its bytes
/// here.
#[inline]
pub fn may_hold(bytes: &Range<usize>) -> bool {
    bytes.len() > LONGEST_SEARCH || cells(bytes).any(|count| count.load(Relaxed) != 0)
}

/// Whether a registered region may overlap these bytes. False only if no counted region has any of
/// these bytes.
pub fn may_touch(bytes: &Range<usize>) -> bool {
    let widened = bytes.start.saturating_sub(CELL_BYTES)..bytes.end.saturating_add(CELL_BYTES);
    !bytes.is_empty() && may_hold(&widened)
}

/// A region that is counted until this is dropped. Only one thread at a time may do either.
pub struct Counted(Range<usize>);

impl Counted {
    pub fn new(bytes: &Range<usize>) -> Self {
        // Without the cells that it shares, so that freeing its neighbours stays quick.
        let whole = bytes.start.next_multiple_of(CELL_BYTES)..bytes.end - bytes.end % CELL_BYTES;
        let counted = if whole.is_empty() { bytes.clone() } else { whole };
        for count in cells(&counted) {
            count.store(count.load(Relaxed).wrapping_add(1), Relaxed);
        }
        Self(counted)
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        for count in cells(&self.0) {
            count.store(count.load(Relaxed).wrapping_sub(1), Relaxed);
        }
    }
}
