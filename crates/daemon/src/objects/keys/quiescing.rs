//! Stilling the regions that a call will change, before it changes any.
//!
//! A payload that a region has accepted must be placed by the region as it was. The daemon places
//! them, but for one that a thread of the owner has begun. The call waits for that.

use std::time::Instant;

use softib_adapter::fabric::{DISPLACED, LONGEST_PLACING, MOVES_AT_ONCE, MemberId};
use softib_control::{Call, Registration};
use softib_transport::Access;

use super::{KeyView, MemoryKeys};
use crate::handles::KeyIndex;
use crate::members::Members;

/// The regions that a call may change. They are published as changing until it has.
pub struct Quiescing {
    regions: Vec<KeyIndex>,
    /// How many of them have no payload left.
    quiet: usize,
    until: Instant,
}

impl MemoryKeys {
    /// Finds the regions that a call may change. `None` for a call that changes none.
    pub fn plan_quiescing(
        &self,
        members: &Members,
        member: MemberId,
        call: &Call,
        now: Instant,
    ) -> Option<Quiescing> {
        let aliases = |new: &Registration| {
            members[&member].aliases.alone_within(new.address, new.length).map(KeyIndex)
        };
        let unused = |key| {
            self.regions.check_unused(member, KeyIndex::of(key)).ok().map(|()| KeyIndex::of(key))
        };
        let is_displaced = |index: &KeyIndex| self.regions[*index].region.address & DISPLACED != 0;
        let own = |key: &u32| self.index_of_region(member, *key);
        let regions = match call {
            Call::Register(new) if aliases(new).next().is_some() => aliases(new).collect(),
            Call::Reregister { key, registration, .. } => {
                unused(*key).into_iter().chain(aliases(registration)).collect()
            }
            Call::Deregister { key } => Vec::from_iter(unused(*key)),
            Call::Guard { key, .. } => {
                Vec::from_iter(own(key).filter(|index| !is_displaced(index)))
            }
            Call::Unguard { key } => Vec::from_iter(own(key).filter(is_displaced)),
            Call::Freeze { address, length } => self.regions.handles_where(|known| {
                let region = &known.region;
                known.owner.member == member
                    && region.address & DISPLACED == 0
                    && !region.access.contains(Access::ON_DEMAND)
                    && region.address < address.saturating_add(*length)
                    && *address < region.address + region.length
            }),
            Call::Thaw(moves) => match &members[&member].displaced.frozen {
                Some(frozen) if moves.len() < MOVES_AT_ONCE => {
                    frozen.keys.iter().filter_map(own).collect()
                }
                _ => Vec::new(),
            },
            _ => return None,
        };
        Some(Quiescing { regions, quiet: 0, until: now + LONGEST_PLACING })
    }

    /// Goes on with stilling them. True once the call can be carried out: a placer that takes too
    /// long is stopped, and is not waited for.
    pub fn go_on_quiescing(
        &self,
        view: &mut KeyView,
        quiescing: &mut Quiescing,
        now: Instant,
    ) -> bool {
        let Quiescing { regions, quiet, until } = quiescing;
        for position in *quiet..regions.len() {
            if self.quiesce(view, regions[position]) {
                regions.swap(*quiet, position);
                *quiet += 1;
            }
        }
        *quiet == regions.len() || now > *until
    }

    /// Puts those that the call has left back into use.
    pub fn end_quiescing(&self, quiescing: Quiescing) {
        for index in quiescing.regions {
            if self.regions.get(index).is_some() {
                self.publish_region(index, false);
            }
        }
    }
}
