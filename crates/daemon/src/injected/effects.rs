//! What each fault does: the state changes, completions and events that an adapter would give.

use std::collections::BTreeSet;
use std::net::IpAddr;

use softib_adapter::execute::Executor;
use softib_adapter::fabric::Wqe;
use softib_control::{Condition, FaultEffect, InjectedFault};
use softib_transport::{AsyncEvent, QpState, Status};

use super::Plan;
use super::outages::Outage;
use crate::ports::Break;
use crate::registry::Registry;
use crate::timers::Timer;

/// Whether only a reliable QP can get this status.
pub(super) fn needs_acknowledgements(status: Status) -> bool {
    (Status::BadResponse..=Status::RnrRetriesExhausted).contains(&status)
        || status == Status::ResponseTimeout
}

impl Registry {
    /// The QPs that a fault strikes: the one whose request has set it off, or all that it aims at.
    fn victims(&self, plan: &Plan, trigger: Option<u32>) -> Vec<u32> {
        trigger.map_or_else(
            || self.qps.handles_where(|qp| self.aims_at_qp(plan, qp.config.qp.number)),
            |qpn| vec![qpn],
        )
    }

    fn struck_adapters(&self, plan: &Plan, trigger: Option<u32>) -> BTreeSet<usize> {
        let target = &plan.fault.target;
        if trigger.is_some() || target.qp.is_some() {
            return self
                .victims(plan, trigger)
                .into_iter()
                .map(|qpn| self.qps[qpn].config.adapter.into())
                .collect();
        }
        let names_process =
            plan.owner.is_some() || target.pid.is_some() || target.program.is_some();
        let is_used = |adapter: &usize| {
            self.members.iter().any(|(id, member)| {
                member.adapters.contains(adapter) && self.aims_at_member(plan, *id)
            })
        };
        let aimed_at = (0..self.subnet.adapters.len())
            .filter(|adapter| self.aims_at_adapter(target, *adapter));
        aimed_at.filter(|adapter| !names_process || is_used(adapter)).collect()
    }

    /// An address may be another host's.
    fn may_exist(&self, node: &str) -> bool {
        node.parse::<IpAddr>().is_ok()
            || self.subnet.adapters.iter().any(|known| known.node == node)
    }

    /// Carries out a fault that befalls objects, if it finds any.
    pub(super) fn fire(&mut self, id: u32, trigger: Option<u32>) {
        let Some(plan) = self.injected.plans.get(&id) else { return };
        let (adapters, mut qps) =
            (self.struck_adapters(plan, trigger), self.victims(plan, trigger));
        qps.retain(|qpn| self.qps[*qpn].config.qp.state() != QpState::Err);
        qps.sort_unstable();
        let cqs: BTreeSet<_> = match trigger.is_some() || plan.fault.target.qp.is_some() {
            true => qps.iter().map(|qpn| self.qps[*qpn].config.send_cq).collect(),
            false => {
                let is_struck = |owner: crate::registry::Owner| {
                    self.aims_at_member(plan, owner.member)
                        && adapters.contains(&self.contexts[owner.context].adapter)
                };
                self.cqs.handles_where(|cq| is_struck(cq.owner)).into_iter().collect()
            }
        };
        let mut contexts = self.contexts.handles_where(|context| {
            adapters.contains(&context.adapter) && context.failure.is_none()
        });
        contexts.sort_unstable();
        let (InjectedFault { effect, duration, .. }, owner, spec) =
            (plan.fault.clone(), plan.owner, plan.fault.to_string());
        let has_victim = match effect {
            FaultEffect::QpFatal => !qps.is_empty(),
            FaultEffect::CqFatal => !cqs.is_empty(),
            FaultEffect::DeviceFatal => !contexts.is_empty(),
            FaultEffect::Partition(ref one, ref other) => {
                self.may_exist(one) && self.may_exist(other)
            }
            FaultEffect::Heal if owner.is_none() => true,
            _ => !adapters.is_empty(),
        };
        if !has_victim {
            return;
        }
        self.note_fired(id, (None, trigger));
        let cause = format!("the fault {spec} has fired");
        let broken = match effect {
            FaultEffect::PortDown => Break::Adapters(adapters, Condition::Down),
            FaultEffect::Partition(one, other) => Break::Between(one, other),
            FaultEffect::DeviceRemoval => {
                self.cm.announce_removal(&adapters, &cause);
                contexts.into_iter().for_each(|context| self.fail_device(context, &cause));
                Break::Adapters(adapters, Condition::Removed)
            }
            FaultEffect::PortUp => return self.bring_up(&adapters),
            FaultEffect::Heal => {
                return self.end_outages(|outage| matches!(outage.broken, Break::Between(..)));
            }
            FaultEffect::QpFatal => {
                return qps.into_iter().for_each(|qpn| {
                    self.fail_qp_with(qpn, Some(AsyncEvent::QpFatal), cause.clone())
                });
            }
            FaultEffect::CqFatal => return cqs.into_iter().for_each(|cq| self.fail_cq(cq, false)),
            FaultEffect::DeviceFatal => {
                return contexts.into_iter().for_each(|context| self.fail_device(context, &cause));
            }
            _ => return,
        };
        // One that fires at every request is still one outage.
        self.injected.outages.retain(|_, outage| outage.plan != id || outage.broken != broken);
        let outage = self.injected.new_id();
        self.injected.outages.insert(outage, Outage { broken, owner, plan: id, spec });
        duration.inspect(|duration| self.timers.set(Timer::Fault(outage), *duration));
        self.apply_outages();
    }

    /// As after an adapter's reset: all is flushed, and the open device is good only for destroying.
    fn fail_device(&mut self, context: u32, cause: &str) {
        self.contexts[context].failure = Some(cause.to_owned());
        self.raise(context, AsyncEvent::DeviceFatal, 0);
        for qpn in self.qps.handles_in(context) {
            self.fail_qp_with(qpn, None, format!("the device has failed: {cause}"));
        }
    }

    /// Ends the oldest request with the status that a fault has chosen.
    pub fn fail_on_demand(&mut self, executor: &Executor, wqe: &Wqe, status: Status) {
        let qpn = executor.own().config.qp.number;
        let event = match status {
            Status::RemoteAccess => Some(AsyncEvent::QpAccessError),
            Status::RemoteInvalidRequest => Some(AsyncEvent::QpRequestError),
            Status::RemoteOperation => Some(AsyncEvent::QpFatal),
            _ => None,
        };
        let cause = format!("a fault has failed it with {}", status.name());
        if let Some(peer) = self.partner(qpn).filter(|peer| event.is_some() && *peer != qpn) {
            self.fail_qp_with(
                peer,
                event,
                format!("a request came from {}, and {cause}", self.mention(qpn, None)),
            );
        }
        self.fail_oldest(executor, wqe, status, cause);
    }
}
