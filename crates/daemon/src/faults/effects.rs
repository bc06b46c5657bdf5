//! What each fault does when it fires.

use std::collections::BTreeSet;
use std::time::Duration;

use softib_control::{Condition, FaultEffect};
use softib_transport::QpState;

use super::plan::Plan;
use super::{InjectedFaults, Outage, Scene};
use crate::handles::{AdapterId, ContextId, CqId, FaultId, Qpn};
use crate::ports::Break;

/// What the event loop is to do for a fault that has fired, in the order of the fields.
#[derive(Debug, Default)]
#[must_use]
pub struct Strike {
    pub cause: String,
    /// The adapters that are removed.
    pub removed: BTreeSet<AdapterId>,
    /// The open devices that fail.
    pub contexts: Vec<ContextId>,
    pub cqs: BTreeSet<CqId>,
    pub qps: Vec<Qpn>,
    /// An outage that has begun, and how long it is to last.
    pub timeout: Option<(FaultId, Duration)>,
    /// [`InjectedFaults::breaks`] has changed.
    pub changes_outages: bool,
}

impl InjectedFaults {
    /// Fires a fault that befalls objects, if it finds any. `trigger` is the QP whose request it counted.
    pub fn fire(&mut self, scene: &Scene, id: FaultId, trigger: Option<Qpn>) -> Option<Strike> {
        let plan = self.plans.get(&id)?;
        let adapters = scene.struck_adapters(plan, trigger);
        let spec = plan.fault.to_string();
        let mut strike =
            Strike { cause: format!("the fault {spec} has fired"), ..Strike::default() };
        let mut broken = None;
        let has_victim = match &plan.fault.effect {
            FaultEffect::QpFatal => {
                strike.qps = live_qps(scene, plan, trigger);
                !strike.qps.is_empty()
            }
            FaultEffect::CqFatal => {
                strike.cqs = struck_cqs(scene, plan, trigger, &adapters);
                !strike.cqs.is_empty()
            }
            FaultEffect::DeviceFatal => {
                strike.contexts = live_contexts(scene, &adapters);
                !strike.contexts.is_empty()
            }
            FaultEffect::Partition(one, other) => {
                broken = Some(Break::Between(one.clone(), other.clone()));
                scene.may_exist(one) && scene.may_exist(other)
            }
            FaultEffect::Heal if plan.owner.is_none() => true,
            _ => !adapters.is_empty(),
        };
        if !has_victim {
            return None;
        }
        let owner = plan.owner;
        let duration = plan.fault.duration;
        match plan.fault.effect {
            FaultEffect::PortDown => broken = Some(Break::Adapters(adapters, Condition::Down)),
            FaultEffect::DeviceRemoval => {
                strike.contexts = live_contexts(scene, &adapters);
                strike.removed = adapters.clone();
                broken = Some(Break::Adapters(adapters, Condition::Removed));
            }
            FaultEffect::PortUp => {
                self.bring_up(&adapters);
                strike.changes_outages = true;
            }
            FaultEffect::Heal => {
                strike.changes_outages =
                    self.end_outages(|outage| matches!(outage.broken, Break::Between(..)));
            }
            _ => {}
        }
        self.note_fired(scene, id, None, trigger);
        if let Some(broken) = broken {
            // One that fires at every request is still one outage.
            self.outages.retain(|_, outage| outage.plan != id || outage.broken != broken);
            let outage = self.new_id();
            self.outages.insert(outage, Outage { broken, owner, plan: id, spec });
            strike.timeout = duration.map(|duration| (outage, duration));
            strike.changes_outages = true;
        }
        Some(strike)
    }

    fn bring_up(&mut self, adapters: &BTreeSet<AdapterId>) {
        self.outages.retain(|_, outage| match &mut outage.broken {
            Break::Adapters(down, Condition::Down) => {
                down.retain(|adapter| !adapters.contains(adapter));
                !down.is_empty()
            }
            _ => true,
        });
    }
}

fn live_qps(scene: &Scene, plan: &Plan, trigger: Option<Qpn>) -> Vec<Qpn> {
    let mut qps = scene.victims(plan, trigger);
    qps.retain(|qpn| scene.qps[*qpn].config.qp.state() != QpState::Err);
    qps.sort_unstable();
    qps
}

fn struck_cqs(
    scene: &Scene,
    plan: &Plan,
    trigger: Option<Qpn>,
    adapters: &BTreeSet<AdapterId>,
) -> BTreeSet<CqId> {
    if trigger.is_some() || plan.fault.target.qp.is_some() {
        let qps = live_qps(scene, plan, trigger);
        return qps.iter().map(|qpn| scene.qps[*qpn].send_cq()).collect();
    }
    let cqs = scene.cqs.handles_where(|cq| {
        scene.aims_at_member(plan, cq.owner.member)
            && adapters.contains(&scene.devices.adapter_of(cq.owner))
    });
    cqs.into_iter().collect()
}

fn live_contexts(scene: &Scene, adapters: &BTreeSet<AdapterId>) -> Vec<ContextId> {
    let mut contexts = scene
        .devices
        .contexts
        .handles_where(|context| adapters.contains(&context.adapter) && context.failure.is_none());
    contexts.sort_unstable();
    contexts
}
