//! Watching the CQs that have payloads staged, for a program that does not poll.

use std::time::Duration;

use rustc_hash::FxHashMap;
use softib_adapter::fabric::Side;
use softib_shm::completion_ring::is_before;

use crate::handles::CqId;
use crate::objects::Stages;
use crate::timers::{Timer, Timers};

/// A payload that two looks in a row have found unplaced is placed.
const PERIOD: Duration = Duration::from_millis(2);
/// A watch ends after so many looks that find nothing new. The next sender rings again.
const QUIET_LOOKS: u32 = 10;

/// The CQs that have had payloads staged lately.
#[derive(Default)]
pub struct Landing {
    watched: FxHashMap<CqId, Watch>,
}

struct Watch {
    /// The head of the receive completions at the last look.
    head: u32,
    quiet_looks: u32,
}

fn receive_head(stages: &Stages, handle: CqId) -> u32 {
    stages.cqs.newest_ring(handle, Side::Receive).ring.head()
}

impl Landing {
    pub fn watch(&mut self, stages: &Stages, timers: &mut Timers, handle: CqId) {
        stages.fabric.cq(handle.0).status.watched.begin();
        let head = receive_head(stages, handle);
        self.watched.entry(handle).or_insert(Watch { head, quiet_looks: 0 });
        timers.set(Timer::Landing, PERIOD);
    }

    /// Looks at every watched CQ, and places payloads until `is_turn_over`. Gives when to look again.
    pub fn look(&mut self, stages: &Stages, is_turn_over: impl Fn() -> bool) -> Option<Duration> {
        self.watched.retain(|handle, watch| watch.look(stages, *handle, &is_turn_over));
        if self.watched.is_empty() {
            self.watched.shrink_to_fit();
            return None;
        }
        // What did not fit into this turn goes on once the others have had theirs.
        Some(if is_turn_over() { PERIOD / 8 } else { PERIOD })
    }
}

impl Watch {
    /// False if the watch has ended.
    fn look(&mut self, stages: &Stages, handle: CqId, is_turn_over: impl Fn() -> bool) -> bool {
        let Some(cq) = stages.cqs.open(handle) else { return false };
        let due = self.head;
        let mut is_out_of_time = false;
        if !cq.record.has_landed(due.wrapping_sub(1)) {
            stages.settle_while(&cq, |position| {
                is_out_of_time = is_turn_over();
                is_before(position, due) && !is_out_of_time
            });
        }
        self.head = receive_head(stages, handle);
        let is_quiet = self.head == due && !is_out_of_time;
        self.quiet_looks = if is_quiet { self.quiet_looks + 1 } else { 0 };
        if self.quiet_looks < QUIET_LOOKS {
            return true;
        }
        cq.record.status.watched.end();
        receive_head(stages, handle) != due
    }
}
