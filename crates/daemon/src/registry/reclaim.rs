//! Reusing what was destroyed, once no program can still be touching it.
//!
//! A program touches other programs' queues only while it holds a lease, and checks its cached
//! pointers after taking one. So whatever was unpublished is safe to reuse as soon as every lease
//! that was held at that moment has been released. Only the leases of QPs that can reach it count,
//! so that a program which is stopped with one holds up little else.

use std::time::Duration;

use rustc_hash::FxHashMap;
use softib_adapter::fabric::{INDEX_BITS, QpConfig, index_of};
use softib_control::Failure;

use super::Registry;
use crate::allocation::Purpose;
use crate::timers::Timer;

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
    Cq(u32),
}

pub enum Retired {
    Memory { of: Part, offset: u64, bytes: u64 },
    Qp { index: u32, incarnation: u32 },
    Cq(u32),
    Srq(u32),
}

impl Retired {
    fn part(&self) -> Part {
        match *self {
            Self::Memory { of, .. } => of,
            Self::Qp { index: id, .. } | Self::Srq(id) => Part::Queue(id),
            Self::Cq(handle) => Part::Cq(handle),
        }
    }
}

/// What a sender touches at the other end.
fn responder_parts(config: &QpConfig) -> [Part; 3] {
    let index = index_of(config.qp.number);
    [Part::Queue(index), Part::Queue(config.receives.id), Part::Cq(config.receive_cq)]
}

struct Batch {
    retired: Vec<Retired>,
    /// The epochs of leases that it waits for, by QP.
    epochs: Vec<(u32, u64)>,
}

#[derive(Default)]
pub struct Graveyard {
    gathered: Vec<Retired>,
    waiting: Vec<Batch>,
    /// What the destroyed QPs consisted of, by index, until that is free again.
    responders: FxHashMap<u32, [Part; 3]>,
}

impl Graveyard {
    pub fn shrink(&mut self) {
        self.responders.shrink_to_fit();
    }
}

impl Registry {
    pub fn retire(&mut self, retired: Retired) {
        self.graveyard.gathered.push(retired);
        let affordable = FEW_QPS + QPS_PER_RETIREMENT * self.graveyard.gathered.len();
        let delay = if self.qps.count() <= affordable { PERIOD } else { LONG_PERIOD };
        self.timers.set(Timer::Reclaim, delay);
    }

    pub(super) fn retire_qp(&mut self, config: &QpConfig, incarnation: u32) {
        let index = index_of(config.qp.number);
        self.graveyard.responders.insert(index, responder_parts(config));
        self.retire(Retired::Qp { index, incarnation });
    }

    /// What the holder of a QP's lease may write to. `None` for anything: datagrams and XRC go anywhere.
    fn reach(&self, qpn: u32) -> Option<Vec<Part>> {
        let config = &self.qps[qpn].config;
        let peer = index_of(config.qp.attributes.dest_qpn);
        let live = self.qp_numbers.get(&peer).map(|peer| responder_parts(&self.qps[*peer].config));
        let responder = live.or_else(|| self.graveyard.responders.get(&peer).copied());
        let parts = responder.into_iter().flatten().chain([Part::Cq(config.send_cq)]);
        (config.qp.qp_type.is_connected() && config.xrc.is_none()).then(|| parts.collect())
    }

    fn epoch(&self, qpn: u32) -> Option<u64> {
        self.qps.get(qpn).and(self.fabric.qp(qpn).requester.lease.owner_epoch())
    }

    /// Has what is gathered wait for the leases that can reach it. Gives the rest.
    fn sort_gathered(&mut self) -> Vec<Retired> {
        let mut free = std::mem::take(&mut self.graveyard.gathered);
        if free.is_empty() {
            return free;
        }
        let mut batch = Batch { retired: Vec::new(), epochs: Vec::new() };
        for (qpn, held) in
            self.qp_numbers.values().filter_map(|qpn| Some((*qpn, self.epoch(*qpn)?)))
        {
            let reach = self.reach(qpn);
            let reaches = |retired: &Retired| {
                reach.as_ref().is_none_or(|parts| parts.contains(&retired.part()))
            };
            batch.retired.extend(free.extract_if(.., |retired| reaches(retired)));
            if batch.retired.iter().any(reaches) {
                batch.epochs.push((qpn, held));
            }
        }
        match self.graveyard.waiting.last_mut() {
            _ if batch.retired.is_empty() => return free,
            Some(last) if last.epochs == batch.epochs => last.retired.append(&mut batch.retired),
            _ => self.graveyard.waiting.push(batch),
        }
        self.timers.set(Timer::Reclaim, PERIOD);
        free
    }

    pub(super) fn reclaim(&mut self) {
        let mut waiting = std::mem::take(&mut self.graveyard.waiting);
        let released = waiting.extract_if(.., |batch| {
            batch.epochs.retain(|(qpn, held)| self.epoch(*qpn) == Some(*held));
            batch.epochs.is_empty()
        });
        let mut free: Vec<_> = released.flat_map(|batch| batch.retired).collect();
        if !waiting.is_empty() {
            self.timers.set(Timer::Reclaim, LONG_PERIOD);
        }
        self.graveyard.waiting = waiting;
        free.extend(self.sort_gathered());
        for retired in free {
            match retired {
                Retired::Memory { offset, bytes, .. } => self.heap.free(offset, bytes),
                Retired::Qp { index, incarnation } => {
                    self.graveyard.responders.remove(&index);
                    self.meters.close(index, &self.qps, &mut self.subnet);
                    self.qp_indices.give_back(index, incarnation)
                }
                Retired::Cq(handle) => {
                    self.cq_indices.give_back(index_of(handle), handle >> INDEX_BITS)
                }
                Retired::Srq(id) => self.srq_ids.give_back(id, 0),
            }
        }
    }

    /// Heap memory, reclaiming early if that is what it takes.
    pub fn allocate(&mut self, bytes: u64, purpose: Purpose) -> Result<u64, Failure> {
        self.heap.allocate(bytes, purpose).or_else(|_| {
            self.reclaim();
            self.heap.allocate(bytes, purpose)
        })
    }
}
