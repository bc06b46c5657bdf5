//! Ending the copies that programs have under way into another's memory.
//!
//! A copy that has not reached the kernel is refused. One that has is waited for, but only while
//! its thread runs.

use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use softib_adapter::fabric::{Fabric, MemberId};
use softib_shm::Passage;

use crate::members::Members;

/// How long to wait for a thread that seems to run but never leaves its gate.
pub const LONGEST_COPY: Duration = Duration::from_secs(10);
/// Between looks. Most copies end within one, so the first does not ask about the thread.
pub const PAUSE: Duration = Duration::from_micros(20);

/// Copies that have been revoked, and may not have ended yet.
#[derive(Clone, Default)]
#[must_use]
pub struct Revocation {
    copies: Vec<(MemberId, Passage)>,
    /// When it was first looked at.
    since: Option<Instant>,
}

/// Whether each thread was running, in one look at many revocations.
pub type Sightings = FxHashMap<(MemberId, u32), bool>;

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

    /// Adds the copies of another. The patience starts afresh for those that are new.
    pub fn append(&mut self, other: Self) {
        for copy in other.copies {
            if !self.copies.contains(&copy) {
                self.copies.push(copy);
                self.since = None;
            }
        }
    }

    /// Whether none of the copies can move another byte.
    pub fn is_over(&mut self, fabric: &Fabric, members: &Members, now: Instant) -> bool {
        self.is_over_by(fabric, members, now, &mut Sightings::default())
    }

    /// The same, without asking again about the threads that have been `seen`.
    pub fn is_over_by(
        &mut self,
        fabric: &Fabric,
        members: &Members,
        now: Instant,
        seen: &mut Sightings,
    ) -> bool {
        let waited = now - *self.since.get_or_insert(now);
        self.copies.retain(|(id, passage)| {
            let Some(member) = members.get(id) else { return false };
            let Some(thread) = fabric.member(*id).gates.thread_in(*passage) else { return false };
            let ask = || member.threads.is_running(thread);
            waited < 2 * PAUSE
                || (waited <= LONGEST_COPY && *seen.entry((*id, thread)).or_insert_with(ask))
        });
        self.copies.is_empty()
    }

    pub fn is_empty(&self) -> bool {
        self.copies.is_empty()
    }
}
