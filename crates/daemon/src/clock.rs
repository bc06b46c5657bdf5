//! The daemon's two sources of the unforeseen: time and chance. A test can bring its own of each.

use std::cell::Cell;
use std::hash::{BuildHasher, DefaultHasher, Hash, Hasher, RandomState};
use std::rc::Rc;
use std::time::Instant;

/// The clock. The event loop reads it, and tells the parts the time.
#[derive(Clone)]
pub struct Clock(Rc<dyn Fn() -> Instant>);

impl Clock {
    pub fn new(read: impl Fn() -> Instant + 'static) -> Self {
        Self(Rc::new(read))
    }

    pub fn read(&self) -> Instant {
        self.0()
    }
}

/// The system's monotonic clock.
impl Default for Clock {
    fn default() -> Self {
        Self::new(softib_shm::clock::now)
    }
}

/// A seeded sequence of numbers, for PSNs, ports and communication ids. Clones draw from one.
///
/// Other hosts see those, so each is a hash that tells nothing of the next.
#[derive(Clone)]
pub struct Chance {
    seed: u64,
    drawn: Rc<Cell<u64>>,
}

impl Chance {
    pub fn with_seed(seed: u64) -> Self {
        Self { seed, drawn: Rc::default() }
    }

    pub fn draw(&self) -> u32 {
        let mut hasher = DefaultHasher::new();
        (self.seed, self.drawn.get()).hash(&mut hasher);
        self.drawn.set(self.drawn.get() + 1);
        hasher.finish() as u32
    }
}

/// A sequence whose seed comes from the system.
impl Default for Chance {
    fn default() -> Self {
        Self::with_seed(RandomState::new().hash_one(()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_seed_gives_one_sequence_whichever_clone_draws() {
        let alone = Chance::with_seed(7);
        let shared = Chance::with_seed(7);
        let expected = [alone.draw(), alone.draw()];
        assert_eq!([shared.clone().draw(), shared.draw()], expected);
        assert_ne!(expected[0], expected[1]);
        assert_ne!(Chance::with_seed(8).draw(), expected[0]);
    }
}
