//! Holding back a SEND's completion until its bytes are in the receiver's memory.
//!
//! A QP keeps its own order. But a program with several connections to one process can follow a
//! completion on one with a request on another, and on an adapter the bytes are there by then.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::Instant;

use super::QueuePair;
use super::moderation::wait_briefly;
use crate::fabric::{Bell, LONGEST_PLACING, MEMBER_INDEX_BITS, MemberId, Side, Staged, index_of};
use softib_control::Call;

/// How many QPs of this process are connected to each member, by its index.
static CONNECTIONS: [AtomicU32; 1 << MEMBER_INDEX_BITS] = [const { AtomicU32::new(0) }; _];
/// The last payload whose receiver was taken to be stopped in the middle of placing it.
static STUCK: AtomicU64 = AtomicU64::new(0);

/// The index of the member that a QP is connected to on the direct link, or 0.
#[derive(Default)]
pub(super) struct PeerProcess(AtomicU32);

impl PeerProcess {
    pub fn set(&self, member: Option<MemberId>) {
        let new = member.map_or(0, MemberId::index);
        let old = self.0.swap(new, Relaxed);
        for (index, change) in [(old, u32::MAX), (new, 1)] {
            if index != 0 {
                CONNECTIONS[index as usize].fetch_add(change, Relaxed);
            }
        }
    }

    #[inline(always)]
    pub fn has_other_connections(&self) -> bool {
        CONNECTIONS.get(self.0.load(Relaxed) as usize).is_some_and(|count| count.load(Relaxed) > 1)
    }
}

impl QueuePair {
    #[inline(never)]
    pub(super) fn await_landing(&self, staged: Staged) {
        let (session, cq) = (self.session, self.session.fabric.cq(staged.cq));
        let has_landed = || staged.has_landed(session.fabric);
        if wait_briefly(has_landed) {
            return;
        }
        self.record.requester.send_directly_for_a_while();
        session.ring(Bell::Land(index_of(staged.cq)));
        let _ = session.call(&Call::Ping);
        // The daemon has placed all but the payload that the receiver is placing itself.
        let placing = || Staged { position: cq.side(Side::Receive).progress.consumed(), ..staged };
        let start = Instant::now();
        while !has_landed() && STUCK.load(Relaxed) != placing().pack() {
            if start.elapsed() > LONGEST_PLACING {
                return STUCK.store(placing().pack(), Relaxed);
            }
            rustix::thread::sched_yield();
        }
    }
}
