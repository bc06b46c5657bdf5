//! Seeded numbers and bytes, and the check of those bytes.

use anyhow::{Result, bail};

/// SplitMix64. It is here so that a seed means the same in every version.
pub struct Random(pub u64);

impl Random {
    pub fn word(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let z = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        z ^ (z >> 31)
    }

    pub fn below(&mut self, limit: usize) -> usize {
        (self.word() % limit as u64) as usize
    }

    /// A number from 1 to `most`, with every order of magnitude about as likely.
    pub fn magnitude(&mut self, most: usize) -> usize {
        let scale = 1 << self.below(most.ilog2() as usize + 2);
        1 + self.below(most.min(scale))
    }

    pub fn bytes(&mut self, length: usize) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(length + 8);
        while bytes.len() < length {
            bytes.extend_from_slice(&self.word().to_le_bytes());
        }
        bytes.truncate(length);
        bytes
    }
}

/// Checks that `found` is the start of `expected`, or all of it.
pub fn check(found: &[u8], expected: &[u8]) -> Result<()> {
    if expected.starts_with(found) {
        return Ok(());
    }
    let Some(at) = found.iter().zip(expected).position(|(a, b)| a != b) else {
        bail!("{} bytes arrived instead of {}", found.len(), expected.len());
    };
    bail!("byte {at} is wrong (expected {:#04x}, found {:#04x})", expected[at], found[at])
}
