//! A set of numbers that any process adds to and the daemon empties.

use crate::atomic::AtomicU64;
use crate::atomic::Ordering::{Acquire, Relaxed, Release};

/// A bitmap with a summary bit for each word, so it can never be full.
#[derive(Clone, Copy)]
pub struct Doorbell<'a> {
    summary: &'a [AtomicU64],
    bits: &'a [AtomicU64],
}

impl<'a> Doorbell<'a> {
    /// The storage for numbers below `count`.
    pub const fn words(count: usize) -> usize {
        count.div_ceil(64 * 64) * 65
    }

    pub fn new(words: &'a [AtomicU64]) -> Self {
        let (summary, bits) = words.split_at(words.len() / 65);
        Self { summary, bits }
    }

    /// Adds a number to the set. The caller wakes the daemon afterwards.
    pub fn ring(&self, number: u32) {
        let word = number as usize / 64;
        if let (Some(bits), Some(summary)) = (self.bits.get(word), self.summary.get(word / 64)) {
            bits.fetch_or(1 << (number % 64), Release);
            summary.fetch_or(1 << (word % 64), Release);
        }
    }

    /// Empties the set, and calls `each` with its numbers.
    pub fn drain(&self, mut each: impl FnMut(u32)) {
        for (group, summary) in self.summary.iter().enumerate() {
            if summary.load(Relaxed) == 0 {
                continue;
            }
            for word in set_bits(summary.swap(0, Acquire)).map(|bit| group as u32 * 64 + bit) {
                for bit in set_bits(self.bits[word as usize].swap(0, Acquire)) {
                    each(word * 64 + bit);
                }
            }
        }
    }
}

pub(crate) fn set_bits(word: u64) -> impl Iterator<Item = u32> {
    let remaining = |word: u64| (word != 0).then_some(word);
    std::iter::successors(remaining(word), move |word| remaining(word & (word - 1)))
        .map(u64::trailing_zeros)
}
