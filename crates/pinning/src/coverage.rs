//! A set of ranges that may overlap.

use std::ops::Range;

use rangemap::RangeMap;

/// The number of ranges that cover each address. Empty ranges are ignored.
#[derive(Default)]
pub struct Coverage(RangeMap<usize, u32>);

impl Coverage {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Covers `range` once more.
    pub fn add(&mut self, range: &Range<usize>) {
        let covered: Vec<_> = self.depths(range).collect();
        self.include(range);
        for (part, depth) in covered {
            self.0.insert(part, depth + 1);
        }
    }

    /// Undoes one [`Self::add`].
    pub fn remove(&mut self, range: &Range<usize>) {
        let deep: Vec<_> = self.depths(range).filter(|(_, depth)| *depth > 1).collect();
        self.clear(range);
        for (part, depth) in deep {
            self.0.insert(part, depth - 1);
        }
    }

    /// Covers `range` exactly once. With [`Self::clear`], this makes it a plain set.
    pub fn include(&mut self, range: &Range<usize>) {
        if !range.is_empty() {
            self.0.insert(range.clone(), 1);
        }
    }

    /// Uncovers `range`, however often it was covered.
    pub fn clear(&mut self, range: &Range<usize>) {
        if !range.is_empty() {
            self.0.remove(range.clone());
        }
    }

    /// The covered parts of `range`, in order. They are also split wherever the depth changes.
    pub fn within(&self, range: &Range<usize>) -> impl Iterator<Item = Range<usize>> {
        self.depths(range).map(|(part, _)| part)
    }

    fn depths(&self, range: &Range<usize>) -> impl Iterator<Item = (Range<usize>, u32)> {
        let Range { start, end } = *range;
        self.0
            .overlapping(start..end)
            .map(move |(part, depth)| (part.start.max(start)..part.end.min(end), *depth))
            .filter(|(part, _)| !part.is_empty())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::Coverage;

    const SPAN: usize = 24;

    proptest! {
        #[test]
        fn agrees_with_a_count_for_each_address(
            steps in prop::collection::vec((0..4usize, 0..SPAN, 0..SPAN), 0..40),
            (start, end) in (0..SPAN, 0..SPAN),
        ) {
            let mut coverage = Coverage::default();
            let mut depths = [0u32; SPAN];
            for (kind, start, end) in steps {
                [Coverage::add, Coverage::remove, Coverage::include, Coverage::clear][kind](
                    &mut coverage,
                    &(start..end),
                );
                for depth in depths.iter_mut().take(end).skip(start) {
                    *depth = [*depth + 1, depth.saturating_sub(1), 1, 0][kind];
                }
            }
            let found: Vec<_> = coverage.within(&(start..end)).flatten().collect();
            let expected: Vec<_> = (start..end).filter(|at| depths[*at] > 0).collect();
            prop_assert_eq!(found, expected);
            prop_assert_eq!(coverage.is_empty(), depths == [0; SPAN]);
        }
    }
}
