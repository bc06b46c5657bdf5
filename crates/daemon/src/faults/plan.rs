//! One injected fault, and the occasions that it has counted.

use rustc_hash::FxHashMap;
use softib_adapter::fabric::MemberId;
use softib_control::{InjectedFault, Rate, Trigger};

/// A fault that waits to fire, or has fired.
pub struct Plan {
    pub fault: InjectedFault,
    /// The process that came with it, and that alone it is for. `None` for `softib fault`.
    pub owner: Option<MemberId>,
    /// The occasions that each process has had, and its dice.
    seen: FxHashMap<MemberId, (u64, fastrand::Rng)>,
    pub fired: u64,
}

impl Plan {
    pub fn new(fault: InjectedFault, owner: Option<MemberId>) -> Self {
        Self { fault, owner, seen: FxHashMap::default(), fired: 0 }
    }

    pub fn forget(&mut self, member: MemberId) {
        self.seen.remove(&member);
    }

    /// Whether an occasion of this member could still fire it.
    pub fn waits_for(&self, member: MemberId) -> bool {
        match self.fault.trigger {
            // A process that has just joined has no QP, CQ or open device yet.
            Trigger::AtOnce => self.fired == 0,
            Trigger::After(_) => false,
            Trigger::Nth(count) => self.seen.get(&member).is_none_or(|(seen, _)| *seen < count),
            Trigger::From(_) | Trigger::Chance(_) => true,
        }
    }

    /// Counts an occasion, and says whether it is one to fire at.
    pub fn is_due(&mut self, member: MemberId) -> bool {
        let (seen, dice) = self
            .seen
            .entry(member)
            .or_insert_with(|| (0, fastrand::Rng::with_seed(self.fault.seed)));
        *seen += 1;
        match self.fault.trigger {
            Trigger::AtOnce => self.fired == 0,
            Trigger::After(_) => false,
            Trigger::Nth(count) => *seen == count,
            Trigger::From(count) => *seen >= count,
            Trigger::Chance(Rate(rate)) => dice.u32(..Rate::ALL) < rate,
        }
    }
}
