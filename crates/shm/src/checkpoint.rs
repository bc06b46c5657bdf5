//! A value of any length that passes from one holder of a lease to the next.

use crate::atomic::AtomicU64;
use crate::atomic::Ordering::{Acquire, Relaxed, Release};

/// A copy's length in bytes, and its hash.
const HEADER_WORDS: usize = 2;

/// Two copies, and a word that says which counts. A holder that is killed while it saves leaves
/// the earlier one whole.
#[derive(Clone, Copy)]
pub struct Checkpoint<'a> {
    saves: &'a AtomicU64,
    copies: [&'a [AtomicU64]; 2],
}

impl<'a> Checkpoint<'a> {
    /// The storage for a value of up to `bytes`.
    pub fn words(bytes: usize) -> usize {
        1 + 2 * (HEADER_WORDS + bytes.div_ceil(8))
    }

    /// `words` start as zeros, and then hold no value.
    pub fn new(words: &'a [AtomicU64]) -> Option<Self> {
        let (saves, rest) = words.split_first()?;
        let length = rest.len() / 2;
        let copies = [&rest[..length], &rest[length..][..length]];
        (length >= HEADER_WORDS).then_some(Self { saves, copies })
    }

    /// False if the value is too long. The earlier one then stays.
    #[must_use]
    pub fn save(&self, value: &[u8]) -> bool {
        let saves = self.saves.load(Relaxed).wrapping_add(1);
        let (header, body) = self.copies[saves as usize % 2].split_at(HEADER_WORDS);
        if value.len() > body.len() * 8 {
            return false;
        }
        for (cell, bytes) in body.iter().zip(value.chunks(8)) {
            let mut word = [0; 8];
            word[..bytes.len()].copy_from_slice(bytes);
            cell.store(u64::from_le_bytes(word), Relaxed);
        }
        header[0].store(value.len() as u64, Relaxed);
        header[1].store(hash(saves, value), Relaxed);
        self.saves.store(saves, Release);
        true
    }

    /// The value that was saved last. `None` if there is none, or garbage has hit it.
    pub fn load(&self) -> Option<Vec<u8>> {
        let saves = self.saves.load(Acquire);
        let (header, body) = self.copies[saves as usize % 2].split_at(HEADER_WORDS);
        let length = header[0].load(Relaxed) as usize;
        let mut value = Vec::new();
        for cell in body.get(..length.div_ceil(8))? {
            value.extend(cell.load(Relaxed).to_le_bytes());
        }
        value.truncate(length);
        (header[1].load(Relaxed) == hash(saves, &value)).then_some(value)
    }
}

/// It covers the count, so that garbage there cannot bring the earlier copy back.
fn hash(saves: u64, value: &[u8]) -> u64 {
    twox_hash::XxHash3_64::oneshot_with_seed(saves, value)
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    fn storage(bytes: usize) -> Vec<AtomicU64> {
        (0..Checkpoint::words(bytes)).map(|_| AtomicU64::new(0)).collect()
    }

    #[test]
    fn the_last_value_that_fitted_is_loaded() {
        let words = storage(16);
        let checkpoint = Checkpoint::new(&words).unwrap();
        assert_eq!(checkpoint.load(), None);
        for length in 0..=16 {
            let value: Vec<u8> = (1..=length).collect();
            assert!(checkpoint.save(&value));
            assert!(!checkpoint.save(&[0; 17]));
            assert_eq!(checkpoint.load(), Some(value));
        }
    }

    #[test]
    fn a_save_that_never_ends_leaves_the_earlier_value() {
        let words = storage(16);
        let checkpoint = Checkpoint::new(&words).unwrap();
        assert!(checkpoint.save(b"the earlier one"));
        let saves = words[0].load(Relaxed);
        assert!(checkpoint.save(b"the later one"));
        words[0].store(saves, Relaxed);
        assert_eq!(checkpoint.load().unwrap(), b"the earlier one");
    }

    #[test]
    fn no_flipped_bit_gives_another_value() {
        let words = storage(16);
        let checkpoint = Checkpoint::new(&words).unwrap();
        assert!(checkpoint.save(b"the earlier one") && checkpoint.save(b"the later one"));
        let mut refusals = 0;
        for (word, bit) in words.iter().flat_map(|word| (0..64).map(move |bit| (word, bit))) {
            word.fetch_xor(1 << bit, Relaxed);
            match checkpoint.load() {
                Some(value) => assert_eq!(value, b"the later one"),
                None => refusals += 1,
            }
            word.fetch_xor(1 << bit, Relaxed);
        }
        assert_eq!(refusals, 3 * 64 + 8 * b"the later one".len());
    }
}
