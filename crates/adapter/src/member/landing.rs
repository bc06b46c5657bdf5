//! Holding back a SEND's completion until its bytes are in the receiver's memory.
//!
//! A QP keeps its own order. But a program with several connections to one process can follow a
//! completion on one with a request on another, and on an adapter the bytes are there by then.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

use softib_shm::clock;

use super::QueuePair;
use super::moderation::wait_briefly;
use crate::fabric::{Bell, LONGEST_PLACING, MEMBER_INDEX_BITS, MemberId, Side, Staged, index_of};
use softib_control::Call;

/// What a process knows of the others that it sends to.
pub(super) struct Receivers {
    /// How many of its QPs are connected to each member, by its index.
    connections: [AtomicU32; 1 << MEMBER_INDEX_BITS],
    /// The last payload whose receiver was taken to be stopped in the middle of placing it.
    stuck: AtomicU64,
}

impl Default for Receivers {
    fn default() -> Self {
        Self { connections: [const { AtomicU32::new(0) }; _], stuck: AtomicU64::new(0) }
    }
}

impl QueuePair {
    /// Notes the member that the QP is connected to on the direct link.
    pub(super) fn set_peer(&self, member: Option<MemberId>) {
        let new = member.map_or(0, MemberId::index);
        let old = self.peer.swap(new, Relaxed);
        for (index, change) in [(old, u32::MAX), (new, 1)] {
            if index != 0 {
                self.session.receivers.connections[index as usize].fetch_add(change, Relaxed);
            }
        }
    }

    /// Whether another QP of this process is connected to the same member.
    #[inline(always)]
    pub(super) fn has_other_connections(&self) -> bool {
        let count = self.session.receivers.connections.get(self.peer.load(Relaxed) as usize);
        count.is_some_and(|count| count.load(Relaxed) > 1)
    }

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
        let stuck = &session.receivers.stuck;
        let start = clock::now();
        while !has_landed() && stuck.load(Relaxed) != placing().pack() {
            if clock::now() - start > LONGEST_PLACING {
                return stuck.store(placing().pack(), Relaxed);
            }
            clock::yield_now();
        }
    }
}
