//! At most one deadline for each key.

use std::collections::{BTreeMap, BTreeSet};

use crate::Time;

/// Timers by key, in the order in which they expire.
pub struct Deadlines<K> {
    by_key: BTreeMap<K, Time>,
    by_time: BTreeSet<(Time, K)>,
}

impl<K> Default for Deadlines<K> {
    fn default() -> Self {
        Self { by_key: BTreeMap::new(), by_time: BTreeSet::new() }
    }
}

impl<K: Copy + Ord> Deadlines<K> {
    /// Gives `key` this deadline, in place of any other.
    pub fn set(&mut self, key: K, deadline: Time) {
        self.clear(key);
        self.by_key.insert(key, deadline);
        self.by_time.insert((deadline, key));
    }

    /// Removes the deadline of `key`. True if there was one.
    pub fn clear(&mut self, key: K) -> bool {
        self.by_key.remove(&key).is_some_and(|deadline| self.by_time.remove(&(deadline, key)))
    }

    pub fn next(&self) -> Option<Time> {
        self.by_time.first().map(|(deadline, _)| *deadline)
    }

    /// Removes the earliest deadline if it has passed, and gives its key.
    pub fn pop_due(&mut self, now: Time) -> Option<K> {
        let (_, key) = *self.by_time.first().filter(|(deadline, _)| *deadline <= now)?;
        self.clear(key);
        Some(key)
    }
}
