//! The free parts of a range. Taking and giving back cost a logarithm, however many there are.

use std::collections::BTreeSet;
use std::ops::Range;

use rangemap::RangeSet;

/// A best-fit allocator of ranges.
#[derive(Default)]
pub struct Gaps {
    free: RangeSet<u64>,
    /// The length and start of each range of `free`.
    by_length: BTreeSet<(u64, u64)>,
}

impl Gaps {
    /// All of `range` starts free.
    pub fn new(range: Range<u64>) -> Self {
        let mut gaps = Self::default();
        gaps.give_back(range);
        gaps
    }

    /// Takes `length` units from the shortest gap that has them, and gives their start.
    pub fn take(&mut self, length: u64) -> Option<u64> {
        let (whole, start) = *self.by_length.range((length, 0)..).next()?;
        if length > 0 {
            self.free.remove(start..start + length);
            self.by_length.remove(&(whole, start));
            if whole > length {
                self.by_length.insert((whole - length, start + length));
            }
        }
        Some(start)
    }

    /// Frees a range that was taken, and joins it to its free neighbours.
    pub fn give_back(&mut self, range: Range<u64>) {
        if range.is_empty() {
            return;
        }
        self.free.insert(range.clone());
        let joined = self.free.get(&range.start).expect("it has just been inserted");
        self.by_length.remove(&(range.start - joined.start, joined.start));
        self.by_length.remove(&(joined.end - range.end, range.end));
        self.by_length.insert((joined.end - joined.start, joined.start));
    }

    /// The gaps, in order.
    pub fn iter(&self) -> impl Iterator<Item = Range<u64>> {
        self.free.iter().cloned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn agrees_with_a_flag_for_each_unit() {
        const UNITS: u64 = 200;
        let mut random = fastrand::Rng::with_seed(1);
        let (mut gaps, mut taken) = (Gaps::new(0..UNITS), Vec::<Range<u64>>::new());
        for _ in 0..2000 {
            let is_free = |unit: &u64| !taken.iter().any(|range| range.contains(unit));
            let free: Vec<_> = (0..UNITS).filter(is_free).collect();
            let runs = free.chunk_by(|unit, next| unit + 1 == *next);
            let runs: Vec<_> = runs.map(|run| run[0]..run[0] + run.len() as u64).collect();
            assert_eq!(gaps.iter().collect::<Vec<_>>(), runs);

            if !taken.is_empty() && random.u8(..5) < 2 {
                gaps.give_back(taken.swap_remove(random.usize(..taken.len())));
                continue;
            }
            let length = random.u64(1..20);
            let fitting = runs.iter().filter(|run| run.end - run.start >= length);
            let best = fitting.min_by_key(|run| run.end - run.start).map(|run| run.start);
            assert_eq!(gaps.take(length), best);
            taken.extend(best.map(|start| start..start + length));
        }
    }
}
