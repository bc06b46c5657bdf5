//! Spinning before a sleep, but only while that pays.

/// After a spin in vain, this many waits at most go straight to sleep.
const LONGEST_REST: u32 = 255;

/// Waking a sleeper takes tens of microseconds, so a short spin wins if the other side is running.
/// If it is not, perhaps because it needs this very core, spins become ever rarer.
#[derive(Clone, Copy, Default)]
pub struct Patience {
    rest: u32,
    skips_left: u32,
}

impl Patience {
    /// Repeats `attempt` until it gives something. `None` means that the caller should sleep.
    /// The limit is a count, so that it grows with the cost of a wake-up on a slow machine.
    pub fn spin<T>(&mut self, attempts: u32, mut attempt: impl FnMut() -> Option<T>) -> Option<T> {
        if self.skips_left > 0 {
            self.skips_left -= 1;
            return None;
        }
        // What is there at once says nothing about the other side.
        if let Some(found) = attempt() {
            return Some(found);
        }
        for _ in 1..attempts {
            std::hint::spin_loop();
            if let Some(found) = attempt() {
                self.rest /= 4;
                return Some(found);
            }
        }
        self.skips_left = self.rest;
        self.rest = (self.rest * 2 + 1).min(LONGEST_REST);
        None
    }
}
