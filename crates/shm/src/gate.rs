//! Revoking a copy into another process, even when the copier is stopped.
//!
//! The copier keeps the iovecs of its system call in shared memory. Whoever revokes makes a length
//! negative: the kernel then refuses a call that has not started, and one that has is waited for.

use crate::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use crate::atomic::{AtomicU32, AtomicU64, fence, fence_after_update};
use crate::doorbell::set_bits;
use crate::{Line, is_single_threaded, shared_struct};

/// How many threads of one process can copy at once. Further ones leave the work to the daemon.
const GATES: usize = 15;
/// The sign bit of an iovec's length.
const SPOILED: u64 = 1 << 63;

shared_struct! {
    /// Holds the remote `iovec`s of one copy, where the daemon can spoil them.
    #[derive(Default)]
    pub struct Gate {
        /// Odd while a copy may be under way.
        passage: AtomicU32,
        thread: AtomicU32,
        /// Says whose memory is touched.
        subject: AtomicU64,
        /// Three `struct iovec`.
        vectors: [[AtomicU64; 2]; 3],
    }

    /// One process's gates.
    #[derive(Default)]
    pub struct Gates {
        busy: Line<AtomicU32>,
        gates: [Line<Gate>; GATES],
    }
}

/// Names one copy through one of a process's gates.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Passage {
    gate: usize,
    count: u32,
}

impl Gates {
    /// Runs `copy` with a gate of its own. `None` if all are in use.
    #[inline(always)]
    pub fn with<T>(&self, thread: u32, subject: u64, copy: impl FnOnce(&Gate) -> T) -> Option<T> {
        // The barrier that opens the gate also covers a plain store.
        let is_alone = is_single_threaded();
        let mut before = self.busy.load(Relaxed);
        let with_next =
            |busy: u32| (busy.trailing_ones() < GATES as u32).then(|| busy | (busy + 1));
        if is_alone {
            self.busy.store(with_next(before)?, Relaxed);
        } else {
            before = self.busy.fetch_update(SeqCst, Relaxed, with_next).ok()?;
        }
        let index = before.trailing_ones();
        let gate = &self.gates[index as usize];
        gate.thread.store(thread, Relaxed);
        gate.subject.store(subject, Relaxed);
        let result = copy(gate);
        if is_alone {
            self.busy.store(before, Release);
        } else {
            self.busy.fetch_and(!(1 << index), Release);
        }
        Some(result)
    }

    /// Spoils the copies whose subject `matches`; the caller has already made their checks fail.
    /// One that has reached the kernel goes on, so `spoiled` gets each for [`Self::thread_in`].
    pub fn revoke(&self, matches: impl Fn(u64) -> bool, mut spoiled: impl FnMut(Passage)) {
        for index in set_bits(self.busy.load(SeqCst).into()) {
            let Some(gate) = self.gates.get(index as usize) else { break };
            let passage = gate.passage.load(SeqCst);
            if passage & 1 == 0 || !matches(gate.subject.load(Relaxed)) {
                continue;
            }
            // One write, because it may come so late that it hits the gate's next copy, which
            // must then be refused whole.
            let [[_, length], ..] = &gate.vectors;
            length.fetch_or(SPOILED, SeqCst);
            fence(SeqCst);
            spoiled(Passage { gate: index as usize, count: passage });
        }
    }

    /// The thread that is making a copy, until it has left the gate.
    pub fn thread_in(&self, passage: Passage) -> Option<u32> {
        let gate = &self.gates[passage.gate];
        (gate.passage.load(Acquire) == passage.count).then(|| gate.thread.load(Relaxed))
    }

    /// Readies the gates of a process that is gone for the next one.
    pub fn reset(&self) {
        for gate in self.gates.iter() {
            gate.passage.store(0, Relaxed);
        }
        self.busy.store(0, Release);
    }
}

impl Gate {
    /// Calls `copy` with the iovecs, unless `allowed` says no.
    /// Also tells whether they were spoiled meanwhile.
    pub fn pass<T>(
        &self,
        vectors: [[u64; 2]; 3],
        allowed: &dyn Fn() -> bool,
        copy: impl FnOnce(&[[AtomicU64; 2]; 3]) -> T,
    ) -> Option<(T, bool)> {
        let cells = self.vectors.as_flattened().iter().zip(vectors.into_iter().flatten());
        for (cell, word) in cells.clone() {
            cell.store(word, Relaxed);
        }
        #[cfg(simulation)]
        let copy = |vectors| crate::simulated::in_kernel(vectors, copy);
        let result = self.open(allowed, || copy(&self.vectors))?;
        Some((result, cells.into_iter().any(|(cell, word)| cell.load(Relaxed) != word)))
    }

    /// For a copy without a system call, which stops by itself once its guard has the sign bit.
    #[inline(always)]
    pub(crate) fn guard<T>(
        &self,
        allowed: impl Fn() -> bool,
        copy: impl FnOnce(&AtomicU64) -> T,
    ) -> Option<T> {
        let [[_, guard], ..] = &self.vectors;
        guard.store(0, Relaxed);
        self.open(allowed, || copy(guard))
    }

    #[inline(always)]
    fn open<T>(&self, allowed: impl Fn() -> bool, copy: impl FnOnce() -> T) -> Option<T> {
        let passage = self.passage.load(Relaxed) | 1;
        self.passage.swap(passage, SeqCst);
        fence_after_update();
        let result = allowed().then(copy);
        self.passage.store(passage.wrapping_add(1), Release);
        result
    }
}
