//! The right to execute a queue pair's requests.

use crate::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use crate::atomic::{AtomicU64, fence_after_update};

/// Who has a lease: the QP's process, or the daemon.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holder {
    Owner = 1,
    Daemon = 2,
}

const HOLDER_MASK: u64 = 3;

crate::shared_struct! {
    /// The holder, under a count of the times that the lease was taken. Nobody ever waits for it.
    #[derive(Default)]
    pub struct Lease {
        word: AtomicU64,
    }
}

impl Lease {
    /// Success is a full barrier: whoever changes what the holder reads next finds the lease taken.
    #[inline]
    pub fn try_take(&self, holder: Holder) -> bool {
        let free = self.word.load(Relaxed);
        let next = free.wrapping_add(HOLDER_MASK + 1) | holder as u64;
        let taken = free & HOLDER_MASK == 0
            && self.word.compare_exchange(free, next, SeqCst, Relaxed).is_ok();
        fence_after_update();
        taken
    }

    #[inline]
    pub fn release(&self) {
        self.word.store(self.word.load(Relaxed) & !HOLDER_MASK, Release);
    }

    /// Gives the lease to the daemon. The caller holds it, or its holder is gone for good.
    pub fn hand_to_daemon(&self) {
        self.word.store(self.word.load(Relaxed) & !HOLDER_MASK | Holder::Daemon as u64, Release);
    }

    pub fn is_with_daemon(&self) -> bool {
        self.word.load(Acquire) & HOLDER_MASK == Holder::Daemon as u64
    }

    /// A number for the owner's present hold on the lease, if it has one. Once that has changed, the
    /// owner has let go of every pointer that it had checked before.
    pub fn owner_epoch(&self) -> Option<u64> {
        Some(self.word.load(Acquire)).filter(|word| word & HOLDER_MASK == Holder::Owner as u64)
    }
}
