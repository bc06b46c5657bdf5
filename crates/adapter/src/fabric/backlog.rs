//! How long unreliable messages wait for a receiver that is behind with its polling.
//!
//! No wire is as fast as the direct link, so a receiver that would keep up with an adapter runs out
//! of receives here, if only when it loses its processor. Waiting puts it in debt, and each message
//! that it takes pays a little back. So one that is really slow soon loses messages, as it would on
//! an adapter, and does not set its senders' pace.

use softib_shm::atomic::Ordering::Relaxed;
use softib_shm::atomic::{AtomicU32, AtomicU64};
use softib_shm::receive_ring::Sequence;
use softib_shm::shared_struct;

/// In nanoseconds, as all times here. Messages wait while the debt is smaller.
const CREDIT: u64 = 100_000_000;
const GREATEST_DEBT: u64 = CREDIT + CREDIT / 10;
const REPAID_BY_A_DATAGRAM: u64 = 50_000;

shared_struct! {
    /// Senders race for these words, which at worst misjudges one wait.
    #[derive(Default)]
    pub struct Backlog {
        /// The receive that a sender last found missing, and when.
        missing: AtomicU32,
        seen_at: AtomicU64,
        debt: AtomicU64,
    }
}

impl Backlog {
    /// Whether a message that finds receive `missing` not posted should try again. A connection has
    /// only one receiver, so each of its messages gets the whole credit.
    pub fn is_worth_waiting(&self, missing: Sequence, is_connected: bool, now: u64) -> bool {
        let taken = missing.since(Sequence::new(self.missing.swap(missing.value(), Relaxed)));
        let waited = now.saturating_sub(self.seen_at.swap(now, Relaxed));
        let debt = match (taken, self.debt.load(Relaxed)) {
            (0, debt @ ..CREDIT) => debt.saturating_add(waited).min(GREATEST_DEBT),
            (0, debt) => debt,
            _ if is_connected => 0,
            (_, debt) => {
                debt.saturating_sub(u64::from(taken.unsigned_abs()) * REPAID_BY_A_DATAGRAM)
            }
        };
        self.debt.store(debt, Relaxed);
        // Nobody waits for a queue that has never had a receive.
        debt < CREDIT && missing.value() != 1
    }

    /// Ends the wait, because messages for other receivers are queued behind it.
    pub fn give_up(&self) {
        self.debt.store(GREATEST_DEBT, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: u64 = 1_000_000;

    /// For how many ms senders wait, in all, for a receiver that takes `batch` messages every 20 ms.
    fn waits(batch: u32, is_connected: bool) -> usize {
        let backlog = Backlog::default();
        let missing = |time: u64| Sequence::new(2 + (time / 20) as u32 * batch);
        let waits = |time: &u64| backlog.is_worth_waiting(missing(*time), is_connected, time * MS);
        (0..10_000).filter(waits).count()
    }

    #[test]
    fn only_a_slow_receiver_of_datagrams_runs_out_of_credit() {
        assert!((100..200).contains(&waits(1, false)));
        assert_eq!(waits(512, false), 10_000);
        assert_eq!(waits(1, true), 10_000);
    }

    #[test]
    fn a_receiver_that_has_stopped_is_waited_for_once() {
        assert_eq!([waits(0, false), waits(0, true)], [100, 100]);
    }
}
