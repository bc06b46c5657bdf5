//! Faults on demand: which wait for what, and when they fire.
//!
//! A program that a fault waits for asks before each such call or request. Counting here makes a
//! fault repeatable, and leaves a record of it even if the program is killed.

mod effects;
mod plan;
mod scene;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use softib_adapter::fabric::{Interest, MemberId};
use softib_checker::Record;
use softib_control::{Failure, FaultEffect, FaultStatus, InjectedFault, Occasion, Trigger};

pub use effects::Strike;
pub use scene::Scene;

use crate::allocation::check_limit;
use crate::handles::{FaultId, Qpn};
use crate::members::Members;
use crate::ports::Break;
use crate::recorder::Recorder;
use plan::Plan;

const MOST_LIVE_PLANS: u32 = 1024;

/// The faults that wait to fire, and the outages that they have caused.
pub struct InjectedFaults {
    plans: BTreeMap<FaultId, Plan>,
    outages: BTreeMap<FaultId, Outage>,
    last_id: u32,
    recorder: Recorder,
}

struct Outage {
    broken: Break,
    owner: Option<MemberId>,
    plan: FaultId,
    spec: String,
}

/// What a fault that is due befalls.
pub enum Due {
    /// The call or request itself.
    Occasion(InjectedFault),
    /// Whatever [`InjectedFaults::fire`] finds.
    Objects,
}

impl InjectedFaults {
    pub fn new(recorder: Recorder) -> Self {
        Self { plans: BTreeMap::new(), outages: BTreeMap::new(), last_id: 0, recorder }
    }

    fn new_id(&mut self) -> FaultId {
        self.last_id = self.last_id.wrapping_add(1);
        FaultId(self.last_id)
    }

    /// Whether `softib fault` may add this many.
    pub fn check_room(&self, count: usize) -> Result<(), Failure> {
        let live = self.plans.values().filter(|plan| plan.owner.is_none()).count();
        check_limit(
            "faults that wait (`softib fault --clear` forgets them)",
            live + count.saturating_sub(1),
            MOST_LIVE_PLANS,
        )
    }

    /// Adds a fault, for its `owner` alone if it has one.
    pub fn add(&mut self, fault: InjectedFault, owner: Option<MemberId>) -> FaultId {
        let id = self.new_id();
        self.plans.insert(id, Plan::new(fault, owner));
        id
    }

    /// Removes a fault, and gives it back if it has never fired.
    pub fn remove(&mut self, id: FaultId) -> Option<InjectedFault> {
        let plan = self.plans.remove(&id)?;
        (plan.fired == 0).then_some(plan.fault)
    }

    /// Forgets the faults of a member, or else those of `softib fault`. True if an outage has ended.
    #[must_use]
    pub fn forget(&mut self, owner: Option<MemberId>) -> bool {
        self.plans.retain(|_, plan| plan.owner != owner);
        if let Some(member) = owner {
            for plan in self.plans.values_mut() {
                plan.forget(member);
            }
        }
        self.end_outages(|outage| outage.owner == owner)
    }

    /// True if there was such an outage.
    #[must_use]
    pub fn end_outage(&mut self, id: FaultId) -> bool {
        self.outages.remove(&id).is_some()
    }

    fn end_outages(&mut self, ends: impl Fn(&Outage) -> bool) -> bool {
        let count = self.outages.len();
        self.outages.retain(|_, outage| !ends(outage));
        self.outages.len() < count
    }

    pub fn has_outages(&self) -> bool {
        !self.outages.is_empty()
    }

    /// What is broken, each with the fault that did it.
    pub fn breaks(&self) -> Vec<(Break, String)> {
        self.outages.values().map(|outage| (outage.broken.clone(), outage.spec.clone())).collect()
    }

    /// The partitions that have not begun because one of their nodes was missing.
    pub fn awaiting_nodes(&self) -> Vec<FaultId> {
        self.plans_where(|plan| {
            matches!(
                (&plan.fault.effect, plan.fault.trigger, plan.fired),
                (FaultEffect::Partition(..), Trigger::AtOnce, 0)
            )
        })
    }

    /// The faults that count this occasion. `qpn` is the member's QP that it concerns.
    pub fn counting(
        &self,
        scene: &Scene,
        member: MemberId,
        occasion: Occasion,
        qpn: Option<Qpn>,
    ) -> Vec<FaultId> {
        self.plans_where(|plan| {
            plan.fault.effect.counts(occasion)
                && match qpn {
                    Some(qpn) => scene.aims_at_qp(plan, qpn),
                    None => plan.fault.target.qp.is_none() && scene.aims_at_member(plan, member),
                }
        })
    }

    fn plans_where(&self, wanted: impl Fn(&Plan) -> bool) -> Vec<FaultId> {
        self.plans.iter().filter(|(_, plan)| wanted(plan)).map(|(id, _)| *id).collect()
    }

    /// Counts an occasion for one of those. `None` if it is not one to fire at.
    pub fn count(
        &mut self,
        scene: &Scene,
        id: FaultId,
        member: MemberId,
        qpn: Option<Qpn>,
    ) -> Option<Due> {
        let plan = self.plans.get_mut(&id)?;
        if !plan.is_due(member) {
            return None;
        }
        if !plan.fault.effect.needs_occasion() {
            return Some(Due::Objects);
        }
        let fault = plan.fault.clone();
        self.note_fired(scene, id, Some(member), qpn);
        Some(Due::Occasion(fault))
    }

    fn note_fired(
        &mut self,
        scene: &Scene,
        id: FaultId,
        member: Option<MemberId>,
        qpn: Option<Qpn>,
    ) {
        let Some(plan) = self.plans.get_mut(&id) else { return };
        plan.fired += 1;
        self.recorder.note("fault", (member.or(plan.owner), qpn), || {
            (plan.fault.to_string(), String::new())
        });
        if plan.fired == 1
            && let Some(owner) = plan.owner
        {
            scene.members[&owner].journals.borrow().append(&Record::Fired(plan.fault.to_string()));
        }
    }

    /// What a member has to ask about: its requests, and a bit for each verb.
    pub fn interest_in(&self, scene: &Scene, member: MemberId) -> (Interest, u128) {
        let mut interest = Interest::empty();
        let mut verbs = 0;
        for plan in self.plans.values() {
            if !plan.waits_for(member) || !scene.aims_at_member(plan, member) {
                continue;
            }
            match plan.fault.effect {
                FaultEffect::FailCall(verb, _) => verbs |= verb.bit(),
                FaultEffect::CmReject(_) | FaultEffect::CmTimeout(_) => {}
                _ => interest |= Interest::REQUESTS,
            }
        }
        (interest, verbs)
    }

    pub fn unfired(&self, member: MemberId) -> Vec<String> {
        let unfired =
            self.plans.values().filter(|plan| plan.owner == Some(member) && plan.fired == 0);
        unfired.map(|plan| plan.fault.to_string()).collect()
    }

    pub fn statuses(&self, members: &Members) -> Vec<FaultStatus> {
        let pid = |owner: Option<MemberId>| owner.map(|owner| members[&owner].pid());
        let plans = &self.plans;
        let planned = plans.values().map(|plan| FaultStatus {
            spec: plan.fault.to_string(),
            pid: pid(plan.owner),
            fired: plan.fired,
        });
        let lasting = self.outages.values().filter(|outage| !plans.contains_key(&outage.plan));
        planned
            .chain(lasting.map(|outage| FaultStatus {
                spec: outage.spec.clone(),
                pid: pid(outage.owner),
                fired: 1,
            }))
            .collect()
    }
}
