//! Lets a fast stream of small messages get ahead of its receiver, as interrupt moderation does.
//!
//! A receiver that keeps up polls the very cache line that the sender is about to write, and each
//! message then costs both a miss. One that waits a moment takes them in batches.

use std::time::Duration;

use softib_shm::clock;

const HALF_PAUSE: Duration = Duration::from_nanos(1500);
/// So many must come in the second half of a pause. A sender that waits for answers has stopped.
const STREAM: u32 = 4;
/// Completions between trials, so that pauses which don't pay cost next to nothing.
const TRIAL_GAPS: [u32; 2] = [1 << 10, 1 << 16];

pub(super) struct Moderation {
    /// The position at which the last pause ended.
    since: u32,
    gap: u32,
}

impl Default for Moderation {
    fn default() -> Self {
        Self { since: 0, gap: TRIAL_GAPS[0] }
    }
}

impl Moderation {
    /// For a receiver that has found nothing at `position`.
    #[inline(always)]
    pub fn is_due(&self, position: u32) -> bool {
        position.wrapping_sub(self.since) > self.gap
    }

    #[cold]
    pub fn pause(&mut self, position: u32, backlog: impl Fn() -> u32) {
        let [early, late] = [HALF_PAUSE; 2].map(|time| {
            spin(time);
            backlog()
        });
        self.note(position, late.saturating_sub(early));
    }

    fn note(&mut self, position: u32, late_arrivals: u32) {
        self.since = position;
        self.gap = match (late_arrivals, self.gap) {
            (STREAM.., _) => 0,
            // A stream may only have stumbled.
            (_, gap) => (4 * gap + 4).min(TRIAL_GAPS[1]),
        };
    }
}

/// For a sender that has used up the receives of a busy receiver, which is the same contention.
pub(super) fn let_receiver_catch_up() {
    spin(4 * HALF_PAUSE);
}

/// For a sender that needs a polling receiver to have taken its message. That outlasts a pause.
pub(super) fn wait_briefly(condition: impl Fn() -> bool) -> bool {
    condition() || spin_until(6 * HALF_PAUSE, condition)
}

fn spin(time: Duration) {
    spin_until(time, || false);
}

fn spin_until(time: Duration, condition: impl Fn() -> bool) -> bool {
    let start = clock::now();
    // Counted too, because a program may have frozen its clock.
    for _ in 0..1000 {
        if condition() {
            return true;
        }
        if clock::now() - start >= time {
            break;
        }
        clock::spin();
    }
    false
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pauses(messages: u32, late_arrivals: u32) -> usize {
        let mut moderation = Moderation::default();
        let pauses_at = |position: &u32| {
            let is_due = moderation.is_due(*position);
            if is_due {
                moderation.note(*position, late_arrivals);
                assert!(!moderation.is_due(*position), "an idle queue pauses only once");
            }
            is_due
        };
        (0..messages).filter(pauses_at).count()
    }

    #[test]
    fn only_a_stream_is_paused_often() {
        assert_eq!(pauses(1000, STREAM), 0);
        assert!(pauses(1_000_000, 1) < 20);
        assert!(pauses(1_000_000, STREAM) > 990_000);
    }
}
