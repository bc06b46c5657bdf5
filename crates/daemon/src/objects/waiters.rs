//! The QPs that the next post to a receive queue concerns.

use std::collections::VecDeque;
use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};
use softib_adapter::fabric::ReceiveView;
use softib_shm::atomic::Ordering::SeqCst;
use softib_shm::atomic::fence;

use crate::handles::{Qpn, ReceiveQueueId};
use crate::timers::{Timer, Timers};

/// Far longer than a store stays in a processor's buffer.
const RECHECK: Duration = Duration::from_micros(200);

/// For each receive queue, the QPs that wait for it.
#[derive(Default)]
pub struct Waiters(FxHashMap<ReceiveQueueId, Line>);

/// The earliest first.
#[derive(Default)]
struct Line {
    order: VecDeque<Qpn>,
    known: FxHashSet<Qpn>,
}

/// Has the next post to a receive queue ring the daemon.
pub fn want_posts(timers: &mut Timers, id: ReceiveQueueId, receives: ReceiveView) {
    if receives.watch.wanted.swap(1, SeqCst) == 0 {
        timers.set(Timer::Receives(id), RECHECK);
    }
    fence(SeqCst);
}

impl Waiters {
    /// Adds a QP, unless it waits already.
    pub fn push(&mut self, id: ReceiveQueueId, qpn: Qpn) {
        let line = self.0.entry(id).or_default();
        if line.known.insert(qpn) {
            line.order.push_back(qpn);
        }
    }

    /// Takes the QP that has waited longest.
    pub fn pop(&mut self, id: ReceiveQueueId) -> Option<Qpn> {
        let line = self.0.get_mut(&id)?;
        let qpn = line.order.pop_front()?;
        line.known.remove(&qpn);
        Some(qpn)
    }

    pub fn count(&self, id: ReceiveQueueId) -> usize {
        self.0.get(&id).map_or(0, |line| line.order.len())
    }

    pub fn forget(&mut self, id: ReceiveQueueId) {
        self.0.remove(&id);
    }

    pub fn shrink(&mut self) {
        self.0.shrink_to_fit();
    }
}
