//! Reusing what was destroyed, once no program can still be touching it.
//!
//! A program touches other programs' queues only while it holds a lease, and checks its cached
//! pointers after taking one. So whatever was unpublished is safe to reuse as soon as every lease
//! that was held at that moment has been released.

use std::time::Duration;

use softib_adapter::fabric::{INDEX_BITS, index_of};

use super::Registry;
use crate::timers::Timer;

/// Each round looks at every QP, so retirements are gathered.
const PERIOD: Duration = Duration::from_millis(20);
const PERIOD_WHEN_HELD_UP: Duration = Duration::from_millis(500);

pub enum Retired {
    Memory { offset: u64, bytes: u64 },
    Qp { index: u32, incarnation: u32 },
    Cq(u32),
    Srq(u32),
}

#[derive(Default)]
pub struct Graveyard {
    gathered: Vec<Retired>,
    waiting: Vec<Retired>,
    /// The tenures that `waiting` waits for, by QP.
    tenures: Vec<(u32, u64)>,
}

impl Registry {
    pub fn retire(&mut self, retired: Retired) {
        self.graveyard.gathered.push(retired);
        self.timers.set(Timer::Reclaim, PERIOD);
    }

    pub(super) fn reclaim(&mut self) {
        let tenure = |qpn: u32| self.fabric.qp(qpn).requester.lease.owner_tenure();
        let graveyard = &mut self.graveyard;
        graveyard
            .tenures
            .retain(|(qpn, held)| self.qps.get(*qpn).is_some() && tenure(*qpn) == Some(*held));
        if !graveyard.tenures.is_empty() {
            return self.timers.set(Timer::Reclaim, PERIOD_WHEN_HELD_UP);
        }
        let mut free =
            std::mem::replace(&mut graveyard.waiting, std::mem::take(&mut graveyard.gathered));
        if !graveyard.waiting.is_empty() {
            graveyard
                .tenures
                .extend(self.qp_numbers.values().filter_map(|qpn| Some((*qpn, tenure(*qpn)?))));
        }
        if graveyard.tenures.is_empty() {
            free.append(&mut graveyard.waiting);
        } else {
            self.timers.set(Timer::Reclaim, PERIOD);
        }
        for retired in free {
            match retired {
                Retired::Memory { offset, bytes } => self.heap.free(offset, bytes),
                Retired::Qp { index, incarnation } => self.qp_indices.give_back(index, incarnation),
                Retired::Cq(handle) => {
                    self.cq_indices.give_back(index_of(handle), handle >> INDEX_BITS)
                }
                Retired::Srq(id) => self.srq_ids.give_back(id, 0),
            }
        }
    }

    /// Heap memory, reclaiming early if that is what it takes.
    pub fn allocate(&mut self, bytes: u64) -> Result<u64, softib_adapter::control::Failure> {
        self.heap.allocate(bytes).or_else(|_| {
            self.reclaim();
            self.heap.allocate(bytes)
        })
    }
}
