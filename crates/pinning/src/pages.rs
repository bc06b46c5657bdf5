//! Ranges of whole pages.

use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use rustix::mm::MsyncFlags;

/// A range of addresses that starts and ends at page boundaries.
pub type Pages = Range<usize>;

pub const ALL: Pages = 0..usize::MAX;

/// Remembered, as asking libc takes longer than a `free`.
pub fn size() -> usize {
    static SIZE: AtomicUsize = AtomicUsize::new(0);
    if SIZE.load(Relaxed) == 0 {
        SIZE.store(rustix::param::page_size(), Relaxed);
    }
    SIZE.load(Relaxed)
}

pub fn round_down(address: usize) -> usize {
    address & !(size() - 1)
}

pub fn round_up(address: usize) -> usize {
    round_down(address.saturating_add(size() - 1))
}

/// The pages that hold any of these bytes.
pub fn touched(address: usize, length: usize) -> Pages {
    if length == 0 { 0..0 } else { round_down(address)..round_up(address.saturating_add(length)) }
}

/// The pages that a system call's arguments name: none if the kernel will refuse them.
pub fn named<T>(address: *const T, length: usize) -> Pages {
    let address = address as usize;
    let valid = address == round_down(address) && isize::try_from(address | length).is_ok();
    if valid { touched(address, length) } else { 0..0 }
}

pub fn common(one: &Pages, other: &Pages) -> Option<Pages> {
    Some(one.start.max(other.start)..one.end.min(other.end)).filter(|pages| !pages.is_empty())
}

/// Whether `mlock` holds any of the pages.
pub fn any_locked(pages: &Pages) -> bool {
    // SAFETY: on Linux this flag does nothing but report locked pages.
    let outcome =
        unsafe { rustix::mm::msync(pages.start as _, pages.len(), MsyncFlags::INVALIDATE) };
    outcome == Err(rustix::io::Errno::BUSY)
}

/// The runs of pages that are unmapped or have no memory.
pub fn absent(pages: &Pages) -> Vec<Pages> {
    let mut states = vec![0u8; pages.len() / size()];
    // SAFETY: the kernel writes a byte for each page.
    let ask = |start: usize, states: &mut [u8]| unsafe {
        libc::mincore(start as _, states.len() * size(), states.as_mut_ptr()) == 0
    };
    if !ask(pages.start, &mut states) {
        for (page, state) in pages.clone().step_by(size()).zip(states.chunks_mut(1)) {
            if !ask(page, state) {
                state[0] = u8::from(softib_preload::errno::get() != libc::ENOMEM);
            }
        }
    }
    let mut runs = Vec::new();
    let mut start = pages.start;
    for alike in states.chunk_by(|one, next| one & 1 == next & 1) {
        let end = start + alike.len() * size();
        runs.extend((alike[0] & 1 == 0).then_some(start..end));
        start = end;
    }
    runs
}
