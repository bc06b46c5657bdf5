//! A set of ranges that may overlap.

use std::collections::BTreeMap;
use std::ops::Range;

/// For each address at which it changes, the number of ranges that cover that address.
#[derive(Default)]
pub struct Coverage(BTreeMap<usize, u32>);

impl Coverage {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn add(&mut self, range: &Range<usize>) {
        self.update(range, |depth| depth + 1);
    }

    /// Undoes one [`Self::add`].
    pub fn remove(&mut self, range: &Range<usize>) {
        self.update(range, |depth| depth.saturating_sub(1));
    }

    /// For use as a plain set, with [`Self::clear`].
    pub fn include(&mut self, range: &Range<usize>) {
        self.update(range, |_| 1);
    }

    pub fn clear(&mut self, range: &Range<usize>) {
        self.update(range, |_| 0);
    }

    /// The covered parts of `range`, in order. They are also split wherever the depth changes.
    pub fn within(&self, range: &Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let Range { start, end } = *range;
        let changes = self.0.range(start..end.max(start)).map(|(at, depth)| (*at, *depth));
        let steps = changes.chain([(end, 0)]).scan((start, self.depth_at(start)), |last, next| {
            let (from, depth) = std::mem::replace(last, next);
            Some((from..next.0, depth))
        });
        steps.filter(|(part, depth)| *depth > 0 && !part.is_empty()).map(|(part, _)| part)
    }

    fn depth_at(&self, address: usize) -> u32 {
        self.0.range(..=address).next_back().map_or(0, |(_, depth)| *depth)
    }

    fn update(&mut self, range: &Range<usize>, change: impl Fn(u32) -> u32) {
        if range.is_empty() {
            return;
        }
        for edge in [range.start, range.end] {
            self.0.insert(edge, self.depth_at(edge));
        }
        let mut previous = range.start.checked_sub(1).map_or(0, |before| self.depth_at(before));
        let mut redundant = Vec::new();
        for (&at, depth) in self.0.range_mut(range.start..=range.end) {
            if at < range.end {
                *depth = change(*depth);
            }
            if std::mem::replace(&mut previous, *depth) == *depth {
                redundant.push(at);
            }
        }
        for at in redundant {
            self.0.remove(&at);
        }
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
