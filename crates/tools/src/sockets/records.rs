//! The records that `integrity` exchanges. Both ends derive the same ones from the seed.

use super::random::Random;

const HEAD: [u8; 4] = *b"SDP<";
const TAIL: [u8; 4] = *b">END";
/// The two magics and the length.
const FRAMING: usize = 12;

/// OFED's SDP lost the last byte of these.
const HISTORICAL: [usize; 6] = [12296, 4131, 16401, 4110, 20495, 22530];
const BOUNDARIES: [usize; 11] =
    [40, 64, 2048, 4096, 8192, 16384, 32768, 65536, 131_072, 253_952, 262_144];
const LARGE_BOUNDARIES: [usize; 2] = [4_063_232, 4_194_304];
pub const LONGEST: usize = LARGE_BOUNDARIES[1] + 2;
const LONGEST_RANDOM: usize = 200_000;

/// How many places in the block a payload can start at.
const OFFSETS: usize = 1 << 20;

pub struct Exchange {
    /// Of each of its two records, framing included.
    pub length: usize,
    /// Whether reads and writes are split at random.
    pub split: bool,
}

pub fn exchanges(seed: u64, random_count: u64) -> impl Iterator<Item = Exchange> {
    let near = |reach| move |boundary| boundary - reach..=boundary + reach;
    let fixed = HISTORICAL
        .into_iter()
        .chain(BOUNDARIES.into_iter().flat_map(near(20)))
        .chain(LARGE_BOUNDARIES.into_iter().flat_map(near(2)));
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

    pub fn next(&mut self, length: usize) -> &[u8] {
        let payload = &self.block[self.random.below(OFFSETS)..][..length - FRAMING];
        self.record.clear();
        for part in [&HEAD, &(length as u32).to_be_bytes(), payload, &TAIL] {
            self.record.extend_from_slice(part);
        }
        &self.record
    }
}
