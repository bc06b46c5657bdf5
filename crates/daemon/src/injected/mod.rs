//! Faults on demand: which wait for what, and when they fire.
//!
//! A program that a fault waits for asks before each such call or request. Counting here makes a
//! fault repeatable, and leaves a record of it even if the program is killed.

mod effects;
mod outages;

use std::collections::BTreeMap;
use std::time::Duration;

use rustc_hash::FxHashMap;
use softib_adapter::fabric::{Interest, MemberId};
use softib_checker::Record;
use softib_control::{
    Failure, FaultEffect, FaultStatus, Faults, InjectedFault, Occasion, QpChoice, Rate, Reply,
    Target, Trigger,
};
use softib_transport::Status;

use crate::allocation::check_limit;
use crate::registry::Registry;
use crate::timers::Timer;
use outages::Outage;

const MOST_LIVE_PLANS: u32 = 1024;

#[derive(Default)]
pub struct Provoked {
    plans: BTreeMap<u32, Plan>,
    outages: BTreeMap<u32, Outage>,
    last_id: u32,
}

struct Plan {
    fault: InjectedFault,
    /// The process that came with it, and that alone it is for. `None` for `softib fault`.
    owner: Option<MemberId>,
    /// The occasions that each process has had, and its dice.
    seen: FxHashMap<MemberId, (u64, fastrand::Rng)>,
    fired: u64,
}

impl Plan {
    fn waits_for(&self, member: MemberId) -> bool {
        match self.fault.trigger {
            // A process that has just joined has no QP, CQ or open device yet.
            Trigger::AtOnce => self.fired == 0,
            Trigger::After(_) => false,
            Trigger::Nth(count) => self.seen.get(&member).is_none_or(|(seen, _)| *seen < count),
            Trigger::From(_) | Trigger::Chance(_) => true,
        }
    }

    /// Counts an occasion, and says whether it is one to fire at.
    fn is_due(&mut self, member: MemberId) -> bool {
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

impl Provoked {
    fn new_id(&mut self) -> u32 {
        self.last_id = self.last_id.wrapping_add(1);
        self.last_id
    }

    pub fn breaks(&self) -> Vec<(crate::ports::Break, String)> {
        self.outages.values().map(|outage| (outage.broken.clone(), outage.spec.clone())).collect()
    }
}

impl Registry {
    fn aims_at_adapter(&self, target: &Target, adapter: usize) -> bool {
        let adapter = &self.subnet.adapters[adapter];
        target.node.as_ref().is_none_or(|node| *node == adapter.node)
            && target.device.as_ref().is_none_or(|device| *device == adapter.info.name)
    }

    fn aims_at_member(&self, plan: &Plan, id: MemberId) -> bool {
        let (target, member) = (&plan.fault.target, &self.members[&id]);
        plan.owner.is_none_or(|owner| owner == id)
            && target.pid.is_none_or(|pid| member.config.pids.contains(&pid))
            && target.program.as_ref().is_none_or(|program| *program == member.program)
            && member.adapters.iter().any(|adapter| self.aims_at_adapter(target, *adapter))
    }

    fn aims_at_qp(&self, plan: &Plan, qpn: u32) -> bool {
        let (target, qp) = (&plan.fault.target, &self.qps[qpn]);
        if qp.is_internal() {
            return false;
        }
        let is_possible = match plan.fault.effect {
            FaultEffect::FailRequest(status) => {
                qp.config.qp.qp_type.is_reliable() || !effects::needs_acknowledgements(status)
            }
            _ => true,
        };
        is_possible
            && self.aims_at_member(plan, qp.owner.member)
            && self.aims_at_adapter(target, qp.config.adapter.into())
            && target.qp.is_none_or(|choice| {
                [QpChoice::Number(qpn), QpChoice::Nth(qp.ordinal)].contains(&choice)
            })
    }

    pub fn renew_attention(&self) {
        self.members.keys().for_each(|member| self.renew_attention_of(*member));
    }

    fn renew_attention_of(&self, member: MemberId) {
        let (mut interest, mut verbs) = (Interest::empty(), 0);
        interest.set(Interest::CHECK, self.is_checked(member));
        interest.set(Interest::TRACE, self.recorder.is_tracing());
        for plan in self
            .injected
            .plans
            .values()
            .filter(|plan| plan.waits_for(member) && self.aims_at_member(plan, member))
        {
            match plan.fault.effect {
                FaultEffect::FailCall(verb, _) => verbs |= verb.bit(),
                FaultEffect::CmReject(_) | FaultEffect::CmTimeout(_) => {}
                _ => interest |= Interest::REQUESTS,
            }
        }
        self.fabric.member(member).attention.set(interest, verbs);
    }

    fn plan(&mut self, fault: InjectedFault, owner: Option<MemberId>) -> u32 {
        let (id, trigger) = (self.injected.new_id(), fault.trigger);
        self.injected.plans.insert(id, Plan { fault, owner, seen: FxHashMap::default(), fired: 0 });
        match trigger {
            Trigger::AtOnce => self.fire(id, None),
            Trigger::After(delay) => self.timers.set(Timer::Fault(id), delay),
            _ => {}
        }
        id
    }

    /// For a process that has just joined.
    pub fn plan_faults_of(&mut self, member: MemberId, faults: Vec<InjectedFault>) {
        faults.into_iter().for_each(|fault| _ = self.plan(fault, Some(member)));
        // Its node and its adapters may be new.
        let awaits_node = |plan: &Plan| {
            matches!(
                (&plan.fault.effect, plan.fault.trigger, plan.fired),
                (FaultEffect::Partition(..), Trigger::AtOnce, 0)
            )
        };
        let waiting = self.injected.plans.iter().filter(|(_, plan)| awaits_node(plan));
        for id in waiting.map(|(id, _)| *id).collect::<Vec<_>>() {
            self.fire(id, None);
        }
        if !self.injected.outages.is_empty() {
            self.apply_outages();
        }
        self.renew_attention_of(member);
    }

    /// Its outages end too, so that the next program finds the fabric whole.
    pub fn forget_faults_of(&mut self, member: MemberId) {
        self.injected.plans.values_mut().for_each(|plan| _ = plan.seen.remove(&member));
        self.forget_faults(Some(member));
    }

    pub fn forget_faults(&mut self, owner: Option<MemberId>) {
        self.injected.plans.retain(|_, plan| plan.owner != owner);
        self.end_outages(|outage| outage.owner == owner);
    }

    /// Gives how many have fired at once.
    pub fn provoke(
        &mut self,
        faults: Vec<InjectedFault>,
        packets: Option<Faults>,
        clear: bool,
    ) -> Result<u64, Failure> {
        if packets.is_some() && !self.link.carries_all() {
            return Err(Failure::invalid(
                "packet faults need a fabric that is on the packet link: start it with --faults drop=0 or --capture",
            ));
        }
        if clear {
            self.forget_faults(None);
            self.link.change_faults(None);
        }
        let live = self.injected.plans.values().filter(|plan| plan.owner.is_none()).count();
        check_limit(
            "faults that wait (`softib fault --clear` forgets them)",
            live + faults.len().saturating_sub(1),
            MOST_LIVE_PLANS,
        )?;
        packets.inspect(|packets| self.link.change_faults(Some(*packets)));
        let (mut fired, mut missed) = (0, Vec::new());
        for fault in faults {
            let (is_immediate, id) = (fault.trigger == Trigger::AtOnce, self.plan(fault, None));
            match is_immediate.then(|| self.injected.plans.remove(&id)).flatten() {
                Some(Plan { fired: 0, fault, .. }) => missed.push(fault.to_string()),
                Some(_) => fired += 1,
                None => {}
            }
        }
        self.renew_attention();
        match missed.is_empty() {
            true => Ok(fired),
            false => Err(Failure::new(
                libc::ESRCH,
                format!(
                    "{} found nothing to act on: `softib status` lists what there is",
                    missed.join(" and ")
                ),
            )),
        }
    }

    /// Fires the faults that wait for this occasion. Gives those that befall the occasion itself.
    pub fn faults_at(&mut self, member: MemberId, occasion: Occasion) -> Vec<InjectedFault> {
        let qpn = match occasion {
            Occasion::Call { qpn, .. } => qpn,
            Occasion::Request { qpn } => Some(qpn),
            Occasion::Connection => None,
        };
        let qpn = qpn.filter(|qpn| self.qps.owned(member, *qpn).is_ok());
        let counts = |plan: &Plan| {
            plan.fault.effect.counts(occasion)
                && match qpn {
                    Some(qpn) => self.aims_at_qp(plan, qpn),
                    None => plan.fault.target.qp.is_none() && self.aims_at_member(plan, member),
                }
        };
        let counting: Vec<_> = self
            .injected
            .plans
            .iter()
            .filter(|(_, plan)| counts(plan))
            .map(|(id, _)| *id)
            .collect();
        let mut faults = Vec::new();
        for id in counting {
            let Some(plan) = self.injected.plans.get_mut(&id) else { continue };
            if !plan.is_due(member) {
                continue;
            }
            if plan.fault.effect.needs_occasion() {
                faults.push(plan.fault.clone());
                self.note_fired(id, (Some(member), qpn));
            } else {
                self.fire(id, qpn);
            }
            self.renew_attention_of(member);
        }
        faults
    }

    pub fn consult(&mut self, member: MemberId, occasion: Occasion) -> Result<Reply, Failure> {
        let (mut status, mut delay) = (Status::Success, Duration::ZERO);
        for fault in self.faults_at(member, occasion) {
            match fault.effect {
                FaultEffect::FailCall(_, errno) => {
                    return Err(Failure::new(errno, format!("the fault {fault} has fired")));
                }
                FaultEffect::FailRequest(chosen) => status = chosen,
                FaultEffect::Delay(time) => delay += time,
                _ => {}
            }
        }
        Ok(Reply::Verdict { status, delay })
    }

    fn note_fired(&mut self, id: u32, (member, qpn): (Option<MemberId>, Option<u32>)) {
        let Some(plan) = self.injected.plans.get_mut(&id) else { return };
        plan.fired += 1;
        self.recorder.note("fault", (member.or(plan.owner), qpn), || {
            (plan.fault.to_string(), String::new())
        });
        if let Some(owner) = plan.owner.filter(|_| plan.fired == 1) {
            self.members[&owner].journals.borrow().append(&Record::Fired(plan.fault.to_string()));
        }
    }

    pub fn fault_timeout(&mut self, id: u32) {
        self.fire(id, None);
        if self.injected.outages.remove(&id).is_some() {
            self.apply_outages();
        }
    }

    pub fn unfired_faults(&self, member: MemberId) -> Vec<String> {
        let unfired = self
            .injected
            .plans
            .values()
            .filter(|plan| plan.owner == Some(member) && plan.fired == 0);
        unfired.map(|plan| plan.fault.to_string()).collect()
    }

    pub fn fault_statuses(&self) -> Vec<FaultStatus> {
        let pid = |owner: Option<MemberId>| owner.map(|owner| self.members[&owner].pid());
        let (plans, outages) = (&self.injected.plans, self.injected.outages.values());
        let planned = plans.values().map(|plan| FaultStatus {
            spec: plan.fault.to_string(),
            pid: pid(plan.owner),
            fired: plan.fired,
        });
        let lasting = outages.filter(|outage| !plans.contains_key(&outage.plan));
        planned
            .chain(lasting.map(|outage| FaultStatus {
                spec: outage.spec.clone(),
                pid: pid(outage.owner),
                fired: 1,
            }))
            .collect()
    }
}
