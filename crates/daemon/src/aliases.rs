//! Which of a process's memory regions overlap.
//!
//! A payload that waits for a poll is found through its region's list of CQs. Regions that
//! overlap must therefore share one list.

use std::collections::BTreeMap;

/// Regions that overlap one another, directly or through others. It never shrinks.
struct Cluster {
    end: u64,
    regions: u32,
    /// Its region, if it has only ever had that one.
    sole: Option<u32>,
}

#[derive(Default)]
pub struct Aliases {
    clusters: BTreeMap<u64, Cluster>,
}

impl Aliases {
    /// `None` if the region overlaps no other; else the regions that overlapped none until now.
    pub fn add(&mut self, region: u32, mut start: u64, length: u64) -> Option<Vec<u32>> {
        let mut merged = Cluster { end: start + length.max(1), regions: 1, sole: Some(region) };
        let overlapping =
            self.clusters.range(..merged.end).rev().take_while(|(_, cluster)| cluster.end > start);
        let mut joined = Vec::new();
        for first in overlapping.map(|(first, _)| *first).collect::<Vec<_>>() {
            let Some(cluster) = self.clusters.remove(&first) else { continue };
            start = start.min(first);
            joined.extend(cluster.sole);
            merged = Cluster {
                end: merged.end.max(cluster.end),
                regions: merged.regions + cluster.regions,
                sole: None,
            };
        }
        let alone = merged.sole.is_some();
        self.clusters.insert(start, merged);
        (!alone).then_some(joined)
    }

    /// The regions that overlap this range, and no other region yet.
    pub fn alone_within(&self, start: u64, length: u64) -> impl Iterator<Item = u32> {
        let before_end = self.clusters.range(..start.saturating_add(length.max(1))).rev();
        before_end
            .take_while(move |(_, cluster)| cluster.end > start)
            .filter_map(|(_, cluster)| cluster.sole)
    }

    pub fn remove(&mut self, start: u64) {
        if let Some((&first, cluster)) = self.clusters.range_mut(..=start).next_back() {
            cluster.regions -= 1;
            if cluster.regions == 0 {
                self.clusters.remove(&first);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neighbours_are_not_aliases_until_a_region_bridges_them() {
        let mut aliases = Aliases::default();
        assert_eq!(aliases.add(1, 100, 50), None);
        assert_eq!(aliases.add(2, 150, 50), None);
        assert!(aliases.alone_within(149, 2).eq([2, 1]));
        assert_eq!(aliases.add(3, 149, 2), Some(vec![2, 1]));
        assert_eq!(aliases.add(4, 199, 10), Some(vec![]));
        [100, 150, 149, 199].into_iter().for_each(|start| aliases.remove(start));
        assert_eq!(aliases.add(5, 100, 200), None);
    }
}
