//! The library's own heap.
//!
//! The program's allocator may call our `munmap` or `madvise` with its locks held, and we then
//! allocate. It may also be defined in the executable, where our `free` can't forward to it. So we
//! share nothing with it. There is no lock, which a fork could leave held.
//!
//! Memory from here must never reach C's `free`.

use std::alloc::{GlobalAlloc, Layout};
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};

use rustix::mm::{MapFlags, ProtFlags};

use crate::Zone;
use crate::reserve::{self, Reserve};

const SMALLEST: usize = 16;
/// Larger blocks have a mapping each. Smaller ones are kept for reuse.
const LARGEST: usize = 128 << 10;
const CLASSES: usize = (LARGEST / SMALLEST).ilog2() as usize + 1;
const REFILL: usize = 64 << 10;
/// The part of the reserve that large blocks leave to small ones.
const KEPT_FOR_SMALL: usize = 512 << 10;
/// What any mapping is aligned to, however large the machine's pages are.
const PAGE: usize = 4096;
/// Unless a hint asks for it, Linux maps nothing above this.
const ADDRESS_BITS: u32 = 48;
const BLOCK_BITS: u32 = ADDRESS_BITS - SMALLEST.ilog2();

/// A list for each power of two.
pub struct Heap {
    lists: [FreeList; CLASSES],
    zone: Zone,
    reserve: Reserve,
    /// Of the blocks so far that need not be zeroed, as those of growing tables.
    largest: AtomicUsize,
}

impl Heap {
    pub const fn new(zone: Zone) -> Self {
        Self {
            lists: [const { FreeList(AtomicU64::new(0)) }; CLASSES],
            zone,
            reserve: Reserve::new(),
            largest: AtomicUsize::new(0),
        }
    }

    /// Makes sure that a call's small blocks can be had, whatever the kernel says then, and that
    /// three tables can double.
    pub fn fill_reserve(&self) -> bool {
        let needed = KEPT_FOR_SMALL + 6 * self.largest.load(Relaxed).max(LARGEST);
        let needed = needed.next_multiple_of(reserve::UNIT);
        if self.reserve.left() >= needed {
            return true;
        }
        // With room to spare, so that a growing need seldom takes a system call.
        for length in [2 * needed, needed] {
            if let Some(start) = map(length, &self.zone) {
                // SAFETY: the mapping is new.
                unsafe { self.reserve.replace(start, length) };
                return true;
            }
        }
        false
    }

    /// Null if there are none.
    fn pages(&self, length: usize) -> *mut u8 {
        let kept = if length > LARGEST { KEPT_FOR_SMALL } else { 0 };
        map(length, &self.zone).or_else(|| self.reserve.take(length, kept)).unwrap_or_default()
    }

    /// Has LeakSanitizer, if the program uses it, look for pointers here too. A program's only
    /// pointer to a block may be in an object of ours, such as a region's `addr`.
    pub fn show_to_leak_sanitizer(&self) {
        type Register = unsafe extern "C" fn(usize, usize);
        let Some(register) = crate::next!(__lsan_register_root_region as Register) else { return };
        let extent = self.zone.extent();
        // SAFETY: it scans only what is mapped. An allocation starts it, if nothing has yet.
        unsafe {
            libc::free(std::hint::black_box(libc::malloc(1)));
            register(extent.start, extent.len());
        }
    }

    fn class(&self, layout: Layout) -> Option<(&FreeList, usize)> {
        let size = layout.size().max(layout.align()).max(SMALLEST).next_power_of_two();
        Some((self.lists.get((size / SMALLEST).ilog2() as usize)?, size))
    }
}

// SAFETY: a block lies at a multiple of its size in a mapping that is aligned to a page, and has
// one owner from when it leaves its list until it is put back.
unsafe impl GlobalAlloc for Heap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        match self.class(layout) {
            _ if layout.align() > PAGE => ptr::null_mut(),
            Some((list, size)) => list.pop().unwrap_or_else(|| list.refill(size, self)),
            None => {
                self.largest.fetch_max(layout.size(), Relaxed);
                self.pages(layout.size())
            }
        }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        if self.class(layout).is_none() && layout.align() <= PAGE {
            return self.pages(layout.size());
        }
        // SAFETY: the caller's promise.
        let block = unsafe { self.alloc(layout) };
        if !block.is_null() {
            // SAFETY: the block is ours, and that large.
            unsafe { block.write_bytes(0, layout.size()) };
        }
        block
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller gives the block up, and its layout tells where it came from.
        unsafe {
            match self.class(layout) {
                Some((list, _)) => list.push(block),
                None => _ = rustix::mm::munmap(block.cast(), layout.size()),
            }
        }
    }
}

fn map(length: usize, zone: &Zone) -> Option<*mut u8> {
    let hint = ptr::without_provenance_mut(zone.hint(length.next_multiple_of(REFILL)));
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: without MAP_FIXED the kernel chooses an unused place.
    unsafe { rustix::mm::mmap_anonymous(hint, length, access, MapFlags::PRIVATE) }
        .ok()
        .map(|start| start.cast())
}

/// The first free block, under a count of changes that tells a block which has left and come back.
/// A free block starts with the address of the next.
struct FreeList(AtomicU64);

impl FreeList {
    fn first(head: u64) -> usize {
        (head & ((1 << BLOCK_BITS) - 1)) as usize * SMALLEST
    }

    fn changed(head: u64, first: usize) -> u64 {
        ((head >> BLOCK_BITS) + 1) << BLOCK_BITS | (first / SMALLEST) as u64
    }

    fn pop(&self) -> Option<*mut u8> {
        let head = self.0.fetch_update(Acquire, Acquire, |head| {
            // SAFETY: listed blocks are never unmapped. If another thread has taken this one, the
            // link is garbage, but the count has changed and so it is not used.
            let link = unsafe { (Self::first(head) as *const AtomicUsize).as_ref() }?;
            Some(Self::changed(head, link.load(Relaxed)))
        });
        head.ok().map(|head| Self::first(head) as *mut u8)
    }

    /// # Safety
    /// `block` is of this list's size, and unused.
    unsafe fn push(&self, block: *mut u8) {
        // SAFETY: the caller's promise.
        let link = unsafe { AtomicUsize::from_ptr(block.cast()) };
        let _ = self.0.fetch_update(Release, Relaxed, |head| {
            link.store(Self::first(head), Relaxed);
            Some(Self::changed(head, block as usize))
        });
    }

    /// Maps more blocks and returns one.
    #[cold]
    fn refill(&self, size: usize, heap: &Heap) -> *mut u8 {
        let length = size.max(REFILL);
        let start = heap.pages(length);
        if !start.is_null() {
            for offset in (size..length).step_by(size).rev() {
                // SAFETY: the block lies in the new mapping.
                unsafe { self.push(start.add(offset)) };
            }
        }
        start
    }
}

#[cfg(test)]
mod tests {
    use super::LARGEST;

    #[test]
    fn threads_never_share_a_block() {
        let churn = |mark: u8| {
            let mut held = vec![Vec::new(); 7];
            for round in 0..200_000 {
                let length = if round % 1000 == 0 { round + LARGEST / 2 } else { round % 70 };
                let mut block = vec![0; length];
                assert!(block.iter().all(|byte| *byte == 0));
                block.fill(mark);
                let old = std::mem::replace(&mut held[round % 7], block);
                assert!(old.iter().all(|byte| *byte == mark));
            }
        };
        std::thread::scope(|scope| {
            for mark in 1..5 {
                scope.spawn(move || churn(mark));
            }
        });
    }
}
