//! The records that `integrity` exchanges. Both ends derive the same ones from the seed.

use std::collections::BTreeSet;

use super::link::BCOPY_LIMIT;
use super::random::Random;

const HEAD: [u8; 4] = *b"SDP<";
const TAIL: [u8; 4] = *b">END";
/// The two magics and the length.
const FRAMING: usize = 12;

/// OFED's SDP lost the last byte of these.
pub const HISTORICAL: [usize; 6] = [12296, 4131, 16401, 4110, 20495, 22530];
/// Where SDP changes mode, or fills a page, a buffer or nearly all of its 64 credits.
const BOUNDARIES: [usize; 12] =
    [0, BCOPY_LIMIT, 2048, 4096, 6144, 8192, 16384, 32768, 65536, 131_072, 62 * 4096, 262_144];
const REACH: usize = 40;
/// The same for the largest buffers, and the ring. These records are slow, so they get less reach.
const LARGE_BOUNDARIES: [usize; 2] = [62 * 65536, 4 << 20];
const LARGE_REACH: usize = 2;
pub const LONGEST: usize = LARGE_BOUNDARIES[1] + LARGE_REACH + FRAMING;
const LONGEST_RANDOM: usize = 200_000;

/// How many places in the block a payload can start at.
const OFFSETS: usize = 1 << 20;

/// The plan for one record and its answer.
pub struct Exchange {
    /// Of each of its two records, framing included.
    pub length: usize,
    /// Whether reads and writes are split at random.
    pub split: bool,
}

/// The fixed exchanges, and then `random_count` drawn from the seed.
pub fn exchanges(seed: u64, random_count: u64) -> impl Iterator<Item = Exchange> {
    let fixed = HISTORICAL.into_iter().chain(boundary_lengths());
    let mut random = Random(seed);
    let drawn = (0..random_count).map(move |_| {
        let longest = match random.below(100) {
            0..80 => 256,
            80..98 => 8192,
            _ => LONGEST_RANDOM,
        };
        Exchange { length: FRAMING + random.below(longest - FRAMING + 1), split: true }
    });
    fixed.map(|length| Exchange { length, split: false }).chain(drawn)
}

/// Every length that puts either the record or its payload near a boundary.
fn boundary_lengths() -> BTreeSet<usize> {
    let near = |reach| move |boundary: usize| boundary.saturating_sub(reach)..=boundary + reach;
    let small = BOUNDARIES.into_iter().flat_map(near(REACH));
    let large = LARGE_BOUNDARIES.into_iter().flat_map(near(LARGE_REACH));
    let lengths = small.chain(large).flat_map(|length| [length, length + FRAMING]);
    lengths.filter(|&length| length >= FRAMING).collect()
}

/// Frames slices of one random block, which is cheap even in a debug build.
pub struct Records {
    random: Random,
    block: Vec<u8>,
    record: Vec<u8>,
}

impl Records {
    pub fn new(seed: u64) -> Self {
        let mut random = Random(!seed);
        Self { block: random.bytes(LONGEST + OFFSETS), random, record: Vec::new() }
    }

    /// Makes the next record, of that length.
    pub fn next(&mut self, length: usize) -> &[u8] {
        let payload = &self.block[self.random.below(OFFSETS)..][..length - FRAMING];
        self.record.clear();
        for part in [&HEAD, &(length as u32).to_be_bytes(), payload, &TAIL] {
            self.record.extend_from_slice(part);
        }
        &self.record
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fixed_lengths_cover_each_boundary_as_record_and_as_payload() {
        let lengths: Vec<_> = exchanges(1, 0).map(|exchange| exchange.length).collect();
        assert_eq!(lengths[..6], [12296, 4131, 16401, 4110, 20495, 22530]);
        for boundary in [40, 2048, 4096, 6144, 8192, 32768, 65536, 131_072, 262_144] {
            for length in FRAMING.max(boundary - 40)..=boundary + 40 + FRAMING {
                assert!(lengths.contains(&length), "{length}");
            }
        }
        assert_eq!(lengths.iter().max(), Some(&LONGEST));
    }

    #[test]
    fn a_record_is_framed_and_depends_on_the_seed_and_its_place() {
        let mut records = Records::new(1);
        let first = records.next(300).to_vec();
        assert!(first.starts_with(b"SDP<\0\0\x01\x2c") && first.ends_with(b">END"));
        assert_eq!(first, Records::new(1).next(300));
        assert_ne!(first, Records::new(2).next(300));
        assert_ne!(first, records.next(300));
    }
}
