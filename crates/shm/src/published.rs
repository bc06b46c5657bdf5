//! A record with one writer, which readers copy without taking a lock.

use crate::Shared;
use crate::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use crate::atomic::{AtomicU64, fence};

/// A sequence lock over `N` words. The version is odd during a write, and never repeats.
#[repr(C)]
pub struct Published<const N: usize> {
    version: AtomicU64,
    words: [AtomicU64; N],
}

// SAFETY: `repr(C)`, atomics only.
unsafe impl<const N: usize> Shared for Published<N> {}

impl<const N: usize> Default for Published<N> {
    fn default() -> Self {
        Self { version: AtomicU64::new(0), words: std::array::from_fn(|_| AtomicU64::new(0)) }
    }
}

impl<const N: usize> Published<N> {
    /// Everybody can see the new version before the writer's next load.
    pub fn write(&self, words: [u64; N]) {
        let writing = self.version.load(Relaxed) | 1;
        self.version.store(writing, Relaxed);
        fence(Release);
        for (cell, word) in self.words.iter().zip(words) {
            cell.store(word, Relaxed);
        }
        self.version.store(writing.wrapping_add(1), Release);
        fence(SeqCst);
    }

    /// The words and their version, or `None` if a write was under way.
    #[inline]
    pub fn read(&self) -> Option<([u64; N], u64)> {
        let version = self.version.load(Acquire);
        let words = self.words.each_ref().map(|cell| cell.load(Relaxed));
        fence(Acquire);
        (version & 1 == 0 && self.version.load(Relaxed) == version).then_some((words, version))
    }

    #[inline]
    pub fn version(&self) -> &AtomicU64 {
        &self.version
    }
}
