//! Ending the copies that programs have under way into another's memory.
//!
//! A copy that has not reached the kernel is refused. One that has is waited for, but only while
//! its thread runs.

use std::time::{Duration, Instant};

use softib_adapter::fabric::{Fabric, MemberId};
use softib_shm::Passage;

use crate::clock::Clock;
use crate::members::Members;

/// How long to wait for a thread that seems to run but never leaves its gate.
const LONGEST_COPY: Duration = Duration::from_secs(10);
/// Between looks. Most copies end within one, so the first does not ask about the thread.
pub const PAUSE: Duration = Duration::from_micros(20);

/// Copies that have been revoked, and may not have ended yet.
#[derive(Default)]
#[must_use]
pub struct Revocation {
    copies: Vec<(MemberId, Passage)>,
    /// When it was first looked at.
    since: Option<Instant>,
}

impl Revocation {
    /// Adds the copies whose subject `matches`. A change just published has made their checks fail.
    pub fn revoke(&mut self, fabric: &Fabric, members: &Members, matches: impl Fn(u64) -> bool) {
        for id in members.keys() {
            fabric.member(*id).gates.revoke(&matches, |passage| {
                if !self.copies.contains(&(*id, passage)) {
                    self.copies.push((*id, passage));
                }
            });
        }
    }

    /// Adds the copies to and from a member's memory.
    pub fn revoke_copies(&mut self, fabric: &Fabric, members: &Members, target: MemberId) {
        self.revoke(fabric, members, |subject| subject as u32 == target.0);
    }

    pub fn append(&mut self, mut other: Self) {
        self.copies.append(&mut other.copies);
    }

    /// Whether none of the copies can move another byte.
    pub fn is_over(&mut self, fabric: &Fabric, members: &Members, now: Instant) -> bool {
        let waited = now - *self.since.get_or_insert(now);
        self.copies.retain(|(id, passage)| {
            let Some(member) = members.get(id) else { return false };
            let Some(thread) = fabric.member(*id).gates.thread_in(*passage) else { return false };
            waited < 2 * PAUSE || (waited <= LONGEST_COPY && member.threads.is_running(thread))
        });
        self.copies.is_empty()
    }

    /// Holds up the event loop until it is over, for a completion or an atomic that must follow.
    pub fn wait(mut self, fabric: &Fabric, members: &Members, clock: &Clock) {
        if self.copies.is_empty() {
            return;
        }
        let start = clock.read();
        while let now = clock.read()
            && !self.is_over(fabric, members, now)
        {
            if now - start >= PAUSE {
                std::thread::sleep(PAUSE);
            }
        }
    }
}
