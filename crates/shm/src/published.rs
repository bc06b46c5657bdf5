//! A record with one writer, which readers copy without taking a lock.

use crate::Shared;
use crate::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use crate::atomic::{AtomicU64, fence};

/// A sequence lock over `N` words. The version's lower half counts the writes, and is odd during
/// one. Its upper half is a checksum, because readers take addresses from the words.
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

const COUNT: u64 = u32::MAX as u64;

#[inline(always)]
fn checksum<const N: usize>(words: &[u64; N]) -> u64 {
    let terms = words.iter().enumerate().map(|(index, word)| {
        word.wrapping_mul(0x9e37_79b9_7f4a_7c15_u64.wrapping_mul(2 * index as u64 + 1))
    });
    terms.fold(0, u64::wrapping_add) & !COUNT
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
        self.version.store(writing.wrapping_add(1) & COUNT | checksum(&words), Release);
        fence(SeqCst);
    }

    /// The words and their version, or `None` if a write was under way. Damaged words read as zeros.
    #[inline]
    pub fn read(&self) -> Option<([u64; N], u64)> {
        let version = self.version.load(Acquire);
        let words = self.words.each_ref().map(|cell| cell.load(Relaxed));
        fence(Acquire);
        let words = if checksum(&words) == version & !COUNT { words } else { [0; N] };
        (version & 1 == 0 && self.version.load(Relaxed) == version).then_some((words, version))
    }

    #[inline]
    pub fn version(&self) -> &AtomicU64 {
        &self.version
    }
}
