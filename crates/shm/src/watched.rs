//! Having the daemon watch a queue, with one bell for each burst of activity.

use crate::atomic::Ordering::{Relaxed, SeqCst};
use crate::atomic::{AtomicU32, fence};

const WATCHED: u32 = 1;

crate::shared_struct! {
    /// Whether the daemon will look at a queue without being rung, under a count of its watches.
    #[derive(Default)]
    pub struct Watched {
        word: AtomicU32,
    }
}

impl Watched {
    /// Calls `ring` unless the daemon watches the queue already. For a producer that has just added
    /// to the queue, with a full barrier.
    #[inline(always)]
    pub fn ensure(&self, ring: impl FnOnce()) {
        let word = self.word.load(Relaxed);
        if word & WATCHED == 0 {
            self.ask(word, ring);
        }
    }

    /// The bell comes first, because the producer may be killed. If it is stopped instead, the
    /// count keeps it from setting the flag after the watch has ended.
    #[cold]
    fn ask(&self, word: u32, ring: impl FnOnce()) {
        ring();
        let _ = self.word.compare_exchange(word, word | WATCHED, SeqCst, Relaxed);
    }

    pub fn begin(&self) {
        self.word.fetch_or(WATCHED, SeqCst);
    }

    /// The daemon looks at the queue once more afterwards.
    pub fn end(&self) {
        let next = (self.word.load(Relaxed) | WATCHED).wrapping_add(1);
        self.word.swap(next, SeqCst);
        fence(SeqCst);
    }
}
