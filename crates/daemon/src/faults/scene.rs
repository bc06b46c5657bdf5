//! Which processes, adapters and objects a fault aims at.

use std::collections::BTreeSet;
use std::net::IpAddr;

use softib_adapter::fabric::MemberId;
use softib_control::{FaultEffect, QpChoice, Target};
use softib_transport::Status;

use super::plan::Plan;
use crate::handles::{AdapterId, Qpn};
use crate::members::Members;
use crate::objects::{Cqs, Devices, Qps};
use crate::ports::Subnet;

/// What faults can strike. They only look at it.
pub struct Scene<'a> {
    pub subnet: &'a Subnet,
    pub members: &'a Members,
    pub devices: &'a Devices,
    pub cqs: &'a Cqs,
    pub qps: &'a Qps,
}

/// Whether only a reliable QP can get this status.
fn needs_acknowledgements(status: Status) -> bool {
    (Status::BadResponse..=Status::RnrRetriesExhausted).contains(&status)
        || status == Status::ResponseTimeout
}

impl Scene<'_> {
    fn aims_at_adapter(&self, target: &Target, adapter: AdapterId) -> bool {
        let adapter = &self.subnet.adapters[adapter];
        target.node.as_ref().is_none_or(|node| *node == adapter.node)
            && target.device.as_ref().is_none_or(|device| *device == adapter.info.name)
    }

    pub(super) fn aims_at_member(&self, plan: &Plan, id: MemberId) -> bool {
        let target = &plan.fault.target;
        let member = &self.members[&id];
        plan.owner.is_none_or(|owner| owner == id)
            && target.pid.is_none_or(|pid| member.config.pids.contains(&pid))
            && target.program.as_ref().is_none_or(|program| *program == member.program)
            && member.adapters.iter().any(|adapter| self.aims_at_adapter(target, *adapter))
    }

    pub(super) fn aims_at_qp(&self, plan: &Plan, qpn: Qpn) -> bool {
        let target = &plan.fault.target;
        let qp = &self.qps[qpn];
        if qp.is_internal() {
            return false;
        }
        let is_possible = match plan.fault.effect {
            FaultEffect::FailRequest(status) => {
                qp.config.qp.qp_type.is_reliable() || !needs_acknowledgements(status)
            }
            _ => true,
        };
        is_possible
            && self.aims_at_member(plan, qp.owner.member)
            && self.aims_at_adapter(target, qp.adapter())
            && target.qp.is_none_or(|choice| {
                [QpChoice::Number(qpn.0), QpChoice::Nth(qp.ordinal)].contains(&choice)
            })
    }

    /// The QPs that a fault strikes: the one whose request has set it off, or all that it aims at.
    pub(super) fn victims(&self, plan: &Plan, trigger: Option<Qpn>) -> Vec<Qpn> {
        trigger.map_or_else(
            || self.qps.handles_where(|qp| self.aims_at_qp(plan, qp.number())),
            |qpn| vec![qpn],
        )
    }

    pub(super) fn struck_adapters(&self, plan: &Plan, trigger: Option<Qpn>) -> BTreeSet<AdapterId> {
        let target = &plan.fault.target;
        if trigger.is_some() || target.qp.is_some() {
            return self
                .victims(plan, trigger)
                .into_iter()
                .map(|qpn| self.qps[qpn].adapter())
                .collect();
        }
        let names_process =
            plan.owner.is_some() || target.pid.is_some() || target.program.is_some();
        let is_used = |adapter: &AdapterId| {
            self.members.iter().any(|(id, member)| {
                member.adapters.contains(adapter) && self.aims_at_member(plan, *id)
            })
        };
        let aimed_at =
            self.subnet.adapters.ids().filter(|adapter| self.aims_at_adapter(target, *adapter));
        aimed_at.filter(|adapter| !names_process || is_used(adapter)).collect()
    }

    /// An address may be another host's.
    pub(super) fn may_exist(&self, node: &str) -> bool {
        node.parse::<IpAddr>().is_ok()
            || self.subnet.adapters.iter().any(|known| known.node == node)
    }
}
