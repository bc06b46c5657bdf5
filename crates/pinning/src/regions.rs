//! The process's pinned regions, by the address at which they were registered.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::pages::{self, Pages, common};

/// A memory region whose pages are to act as if they were pinned.
#[derive(Clone)]
pub struct Region {
    pub key: u32,
    pub bytes: Range<usize>,
    pub is_writable: bool,
}

impl Region {
    /// The pages that it touches.
    pub fn pages(&self) -> Pages {
        pages::touched(self.bytes.start, self.bytes.len())
    }

    /// The bits of its length.
    fn class(&self) -> u32 {
        usize::BITS - self.bytes.len().leading_zeros()
    }
}

/// Each region with a `T`. One that overlaps a range starts less than its own length before it,
/// so regions of like length are kept together.
pub struct Regions<T> {
    classes: BTreeMap<u32, Class<T>>,
}

/// By start and key.
type Class<T> = BTreeMap<(usize, u32), (Region, T)>;

impl<T> Default for Regions<T> {
    fn default() -> Self {
        Self { classes: BTreeMap::new() }
    }
}

impl<T> Regions<T> {
    pub fn insert(&mut self, region: Region, value: T) {
        let class = self.classes.entry(region.class()).or_default();
        class.insert((region.bytes.start, region.key), (region, value));
    }

    pub fn remove(&mut self, region: &Region) -> Option<T> {
        let class = self.classes.get_mut(&region.class())?;
        class.remove(&(region.bytes.start, region.key)).map(|(_, value)| value)
    }

    /// The regions that have any of these bytes.
    pub fn overlapping(&self, bytes: &Range<usize>) -> impl Iterator<Item = &(Region, T)> {
        let near = self.classes.iter().flat_map(|(bits, class)| {
            let earliest = bytes.start.saturating_sub(1usize.unbounded_shl(*bits).wrapping_sub(1));
            class.range((earliest, 0)..(bytes.end.max(earliest), 0)).map(|(_, entry)| entry)
        });
        near.filter(|(region, _)| common(&region.bytes, bytes).is_some())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn finds_what_a_search_of_all_does(
            extents in prop::collection::vec((0..200usize, 0..70usize), 0..30),
            (start, end) in (0..300usize, 0..300usize),
        ) {
            let mut regions = Regions::default();
            let mut expected = Vec::new();
            for (key, (first, length)) in (0..).zip(extents) {
                let region = Region { key, bytes: first..first + length, is_writable: false };
                regions.insert(region.clone(), ());
                if key % 5 == 0 {
                    prop_assert!(regions.remove(&region).is_some());
                } else if region.bytes.into_iter().any(|byte| (start..end).contains(&byte)) {
                    expected.push(key);
                }
            }
            let mut found: Vec<_> = regions.overlapping(&(start..end)).map(|it| it.0.key).collect();
            found.sort_unstable();
            prop_assert_eq!(found, expected);
        }
    }
}
