//! The free parts of a range. Taking and giving back cost a logarithm, however many there are.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

#[derive(Default)]
pub struct Gaps {
    /// By start. No two touch.
    ends: BTreeMap<u64, u64>,
    /// Each one's length and start.
    by_length: BTreeSet<(u64, u64)>,
}

impl Gaps {
    pub fn new(range: Range<u64>) -> Self {
        let mut gaps = Self::default();
        gaps.insert(range);
        gaps
    }

    /// From the shortest gap that is long enough.
    pub fn take(&mut self, length: u64) -> Option<u64> {
        let (_, start) = *self.by_length.range((length, 0)..).next()?;
        let end = self.remove(start)?;
        self.insert(start + length..end);
        Some(start)
    }

    pub fn give_back(&mut self, Range { mut start, end }: Range<u64>) {
        if let Some((&before, &its_end)) = self.ends.range(..start).next_back()
            && its_end == start
        {
            self.remove(before);
            start = before;
        }
        let end = self.remove(end).unwrap_or(end);
        self.insert(start..end);
    }

    pub fn iter(&self) -> impl Iterator<Item = Range<u64>> {
        self.ends.iter().map(|(start, end)| *start..*end)
    }

    fn insert(&mut self, Range { start, end }: Range<u64>) {
        if start < end {
            self.ends.insert(start, end);
            self.by_length.insert((end - start, start));
        }
    }

    fn remove(&mut self, start: u64) -> Option<u64> {
        let end = self.ends.remove(&start)?;
        self.by_length.remove(&(end - start, start));
        Some(end)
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
