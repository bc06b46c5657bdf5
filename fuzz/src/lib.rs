//! The oracles that several targets share.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::fmt::{Debug, Display};
use std::str::FromStr;

thread_local! {
    /// The bytes in use, and the most that there have been. libFuzzer has a thread of its own.
    static HEAP: Cell<(isize, isize)> = const { Cell::new((0, 0)) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn count(bytes: isize) {
    let (used, peak) = HEAP.get();
    HEAP.set((used + bytes, peak.max(used + bytes)));
}

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        count(-(layout.size() as isize));
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(block, layout) }
    }
}

/// A parser may take `factor` times its input's length in memory, and 64 KiB more.
pub fn in_proportion<T>(input: &[u8], factor: usize, parse: impl FnOnce() -> T) -> T {
    HEAP.set((0, 0));
    let (parsed, (_, peak)) = (parse(), HEAP.get());
    let most = input.len() * factor + (64 << 10);
    assert!(peak as usize <= most, "{peak} bytes of memory for {} of input", input.len());
    parsed
}

/// What parses must read back the same as it is written, and a refusal must have a cause.
pub fn reads_back<T: FromStr<Err = String> + Display + Debug + PartialEq>(text: &str) {
    match in_proportion(text.as_bytes(), 256, || text.parse::<T>()) {
        Ok(value) => assert_eq!(value.to_string().parse().as_ref(), Ok(&value), "{value}"),
        Err(cause) => assert!(!cause.is_empty()),
    }
}
