//! Reusing what was destroyed, once no program can still be touching it.
//!
//! A program touches other programs' queues only while it holds a lease, and checks its cached
//! pointers after taking one. So whatever was unpublished is safe to reuse as soon as every lease
//! that was held at that moment has been released. Only the leases of QPs that can reach it count,
//! so that a program which is stopped with one holds up little else.

use std::time::Duration;

use rustc_hash::FxHashMap;
use softib_adapter::fabric::{QpConfig, index_of};
use softib_control::Failure;

use super::qps::Qps;
use crate::allocation::{Heap, Purpose};
use crate::handles::{CqId, Qpn, ReceiveQueueId};

/// Each round looks at every QP, so retirements are gathered.
const PERIOD: Duration = Duration::from_millis(20);
/// For what is held up, or too little to be worth a round.
const LONG_PERIOD: Duration = Duration::from_millis(500);
/// A round may look at this many QPs in any case, and at this many more for each retirement.
const FEW_QPS: usize = 1024;
const QPS_PER_RETIREMENT: usize = 16;

/// An object that executors keep pointers into.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Part {
    /// A QP by its index, or an SRQ by its id.
    Queue(u32),
    Cq(CqId),
}

/// The number of a destroyed object, which goes back to its part once it is safe to reuse.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Freed {
    Qp { index: u32, incarnation: u32 },
    Cq(CqId),
    Srq(ReceiveQueueId),
}

enum Retired {
    Memory { of: Part, offset: u64, bytes: u64 },
    Number(Freed),
}

impl Retired {
    fn part(&self) -> Part {
        match *self {
            Self::Memory { of, .. } => of,
            Self::Number(Freed::Qp { index, .. }) => Part::Queue(index),
            Self::Number(Freed::Srq(id)) => Part::Queue(id.0),
            Self::Number(Freed::Cq(handle)) => Part::Cq(handle),
        }
    }
}

/// What a sender touches at the other end.
fn responder_parts(config: &QpConfig) -> [Part; 3] {
    let index = index_of(config.qp.number);
    [Part::Queue(index), Part::Queue(config.receives.id), Part::Cq(CqId(config.receive_cq))]
}

struct Batch {
    retired: Vec<Retired>,
    /// The epochs of leases that it waits for, by QP.
    epochs: Vec<(Qpn, u64)>,
}

/// The queues' shared memory, and what has been retired but cannot be reused yet.
pub struct Store {
    heap: Heap,
    gathered: Vec<Retired>,
    waiting: Vec<Batch>,
    /// A batch has begun to wait since [`Self::poll_round`].
    has_new_batch: bool,
    /// What the destroyed QPs consisted of, by index, until that is free again.
    responders: FxHashMap<u32, [Part; 3]>,
    freed: Vec<Freed>,
}

impl Store {
    pub fn new(heap: Heap) -> Self {
        Self {
            heap,
            gathered: Vec::new(),
            waiting: Vec::new(),
            has_new_batch: false,
            responders: FxHashMap::default(),
            freed: Vec::new(),
        }
    }

    pub fn heap(&self) -> &Heap {
        &self.heap
    }

    /// Gives the offset of fresh memory, reclaiming early if that is what it takes.
    pub(super) fn allocate(
        &mut self,
        qps: &Qps,
        bytes: u64,
        purpose: Purpose,
    ) -> Result<u64, Failure> {
        self.heap.allocate(bytes, purpose).or_else(|_| {
            self.release(qps);
            self.heap.allocate(bytes, purpose)
        })
    }

    /// Frees memory that no program has been told of.
    pub(super) fn free(&mut self, offset: u64, bytes: u64) {
        self.heap.free(offset, bytes);
    }

    pub(super) fn retire_memory(&mut self, of: Part, offset: u64, bytes: u64) {
        self.gathered.push(Retired::Memory { of, offset, bytes });
    }

    pub(super) fn retire_number(&mut self, number: Freed) {
        self.gathered.push(Retired::Number(number));
    }

    pub(super) fn retire_qp(&mut self, config: &QpConfig, incarnation: u32) {
        let index = index_of(config.qp.number);
        self.responders.insert(index, responder_parts(config));
        self.retire_number(Freed::Qp { index, incarnation });
    }

    /// How soon [`Self::reclaim`] is wanted, if at all.
    pub fn poll_round(&mut self, live_qps: usize) -> Option<Duration> {
        let affordable = FEW_QPS + QPS_PER_RETIREMENT * self.gathered.len();
        let is_worth_it = !self.gathered.is_empty() && live_qps <= affordable;
        if std::mem::take(&mut self.has_new_batch) || is_worth_it || !self.freed.is_empty() {
            return Some(PERIOD);
        }
        (!self.gathered.is_empty() || !self.waiting.is_empty()).then_some(LONG_PERIOD)
    }

    /// Frees the memory that no lease can reach any more, and gives the numbers that none can.
    pub fn reclaim(&mut self, qps: &Qps) -> Vec<Freed> {
        self.release(qps);
        std::mem::take(&mut self.freed)
    }

    fn release(&mut self, qps: &Qps) {
        let released = self.waiting.extract_if(.., |batch| {
            batch.epochs.retain(|(qpn, held)| qps.lease_epoch(*qpn) == Some(*held));
            batch.epochs.is_empty()
        });
        let mut free: Vec<_> = released.flat_map(|batch| batch.retired).collect();
        free.extend(self.sort_gathered(qps));
        for retired in free {
            match retired {
                Retired::Memory { offset, bytes, .. } => self.heap.free(offset, bytes),
                Retired::Number(number) => {
                    if let Freed::Qp { index, .. } = number {
                        self.responders.remove(&index);
                    }
                    self.freed.push(number);
                }
            }
        }
    }

    /// What the holder of a QP's lease may write to. `None` for anything: datagrams and XRC go anywhere.
    fn reach(&self, qps: &Qps, config: &QpConfig) -> Option<Vec<Part>> {
        let peer = index_of(config.qp.attributes.dest_qpn);
        let live = qps.number_at(peer).map(|peer| responder_parts(&qps[peer].config));
        let responder = live.or_else(|| self.responders.get(&peer).copied());
        let parts = responder.into_iter().flatten().chain([Part::Cq(CqId(config.send_cq))]);
        (config.qp.qp_type.is_connected() && config.xrc.is_none()).then(|| parts.collect())
    }

    /// Has what is gathered wait for the leases that can reach it. Gives the rest.
    fn sort_gathered(&mut self, qps: &Qps) -> Vec<Retired> {
        let mut free = std::mem::take(&mut self.gathered);
        if free.is_empty() {
            return free;
        }
        let mut batch = Batch { retired: Vec::new(), epochs: Vec::new() };
        for qpn in qps.live_numbers() {
            let Some(held) = qps.lease_epoch(qpn) else { continue };
            let reach = self.reach(qps, &qps[qpn].config);
            let reaches = |retired: &Retired| {
                reach.as_ref().is_none_or(|parts| parts.contains(&retired.part()))
            };
            batch.retired.extend(free.extract_if(.., |retired| reaches(retired)));
            if batch.retired.iter().any(reaches) {
                batch.epochs.push((qpn, held));
            }
        }
        match self.waiting.last_mut() {
            _ if batch.retired.is_empty() => return free,
            Some(last) if last.epochs == batch.epochs => last.retired.append(&mut batch.retired),
            _ => self.waiting.push(batch),
        }
        self.has_new_batch = true;
        free
    }

    /// Gives back the pages that a burst of objects has left.
    pub fn trim(&mut self) {
        self.responders.shrink_to_fit();
        self.heap.trim();
    }
}
