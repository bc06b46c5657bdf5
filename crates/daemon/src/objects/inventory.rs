//! All objects at once, for those who only look: which depend on which, and which have failed.

use softib_adapter::fabric::{Fabric, QpConfig, Xrc};
use softib_control::{Call, Failure, IdRequest};

use super::{Cqs, Devices, Groups, MemoryKeys, Meters, Qps, Srqs};
use crate::handles::{ContextId, CqId, PdId, Qpn, ReceiveQueueId};
use crate::members::Members;
use crate::ports::Subnet;

const MOST_NAMED: usize = 4;

/// What a call destroys or changes, if others can depend on that.
#[derive(Clone, Copy)]
pub enum Used {
    Pd(u32),
    Region(u32),
    Channel(u32),
    Cq(u32),
    Srq(u32),
    Qp(u32),
}

impl Used {
    pub fn of(call: &Call) -> Option<Self> {
        Some(match *call {
            Call::DeallocatePd { pd } => Self::Pd(pd),
            Call::Deregister { key } | Call::Reregister { key, .. } => Self::Region(key),
            Call::DestroyChannel { channel } => Self::Channel(channel),
            Call::DestroyCq { cq } => Self::Cq(cq),
            Call::DestroySrq { srq } => Self::Srq(srq),
            Call::DestroyQp { qpn } => Self::Qp(qpn),
            _ => return None,
        })
    }
}

fn named(kind: &str, numbers: impl IntoIterator<Item = impl Into<u32>>) -> Vec<String> {
    let mut numbers: Vec<u32> = numbers.into_iter().map(Into::into).collect();
    numbers.sort_unstable();
    numbers.iter().map(|number| format!("{kind} {number:#x}")).collect()
}

/// The objects, their processes and their adapters.
pub struct Inventory<'a> {
    pub fabric: &'static Fabric,
    pub subnet: &'a Subnet,
    pub members: &'a Members,
    pub devices: &'a Devices,
    pub keys: &'a MemoryKeys,
    pub cqs: &'a Cqs,
    pub srqs: &'a Srqs,
    pub qps: &'a Qps,
    pub groups: &'a Groups,
    pub meters: &'a Meters,
}

impl Inventory<'_> {
    /// Refuses a call that needs a device which has failed.
    pub fn check_device(&self, call: &Call) -> Result<(), Failure> {
        let of_pd = |pd| self.devices.pds.get(PdId(pd)).map(|pd| pd.owner.context);
        let context = match *call {
            Call::AllocatePd { context } | Call::CreateChannel { context } => {
                Some(ContextId(context))
            }
            Call::CreateCq(request) => Some(ContextId(request.context)),
            Call::Register(registration) | Call::Reregister { registration, .. } => {
                of_pd(registration.pd)
            }
            Call::AllocateWindow { pd, .. } | Call::CreateSrq { pd, .. } => of_pd(pd),
            Call::CreateQp(request) | Call::Id { request: IdRequest::CreateQp(request), .. } => {
                of_pd(request.pd)
            }
            Call::ResizeCq { cq, .. } => self.cqs.get(CqId(cq)).map(|cq| cq.owner.context),
            Call::ArmSrq { srq, .. } => {
                self.srqs.get(ReceiveQueueId(srq)).map(|srq| srq.owner.context)
            }
            Call::ModifyQp { qpn, .. }
            | Call::QueryQp { qpn }
            | Call::AttachMulticast { qpn, .. } => {
                self.qps.get(Qpn(qpn)).map(|qp| qp.owner.context)
            }
            _ => None,
        };
        match context.and_then(|context| self.devices.contexts.get(context)?.failure.as_ref()) {
            Some(cause) => Err(Failure::new(libc::EIO, format!("the device has failed: {cause}"))),
            None => Ok(()),
        }
    }

    /// Adds names to a failure that has only said that an object has users.
    pub fn name_users(&self, used: Used, failure: Failure) -> Failure {
        let (kind, number, mut users) = self.users_of(used);
        if users.is_empty() {
            return failure;
        }
        let rest = match users.len().saturating_sub(MOST_NAMED) {
            0 => String::new(),
            more => format!(" and {more} more"),
        };
        users.truncate(MOST_NAMED);
        let cause = format!("{kind} {number:#x} is still used by {}{rest}", users.join(", "));
        Failure { cause, ..failure }
    }

    /// With the object's own kind and number.
    fn users_of(&self, used: Used) -> (&str, u32, Vec<String>) {
        match used {
            Used::Pd(pd) => {
                let regions = self.keys.regions.values().map(|entry| &entry.region);
                let windows = self.keys.windows.values().map(|entry| &entry.window);
                let users = [
                    self.qps_with(|config| config.qp.pd == pd),
                    named("SRQ", self.srqs.handles_where(|srq| srq.pd.0 == pd)),
                    named("MR", regions.filter(|mr| mr.pd == pd).map(|mr| mr.key)),
                    named("memory window", windows.filter(|mw| mw.pd == pd).map(|mw| mw.key)),
                ];
                ("PD", pd, users.concat())
            }
            Used::Region(key) => {
                let bound = self.keys.windows.values().filter(|entry| entry.parent == Some(key));
                ("MR", key, named("memory window", bound.map(|entry| entry.window.key)))
            }
            Used::Channel(channel) => {
                let cqs = self.cqs.handles_where(|cq| cq.config.channel == Some(channel));
                ("completion channel", channel, named("CQ", cqs))
            }
            Used::Cq(cq) => {
                ("CQ", cq, self.qps_with(|config| config.send_cq == cq || config.receive_cq == cq))
            }
            Used::Srq(srq) => {
                ("SRQ", srq, self.qps_with(|config| config.has_srq && config.receives.id == srq))
            }
            Used::Qp(qpn) => {
                let groups = self.groups.of(Qpn(qpn));
                ("QP", qpn, groups.map(|gid| format!("multicast group {gid}")).collect())
            }
        }
    }

    /// An SRQ's proxy goes by the name that the program knows.
    fn qps_with(&self, uses: impl Fn(&QpConfig) -> bool) -> Vec<String> {
        let mut numbers = self.qps.handles_where(|qp| uses(&qp.config));
        let is_proxy = |qpn: &mut Qpn| matches!(self.qps[*qpn].config.xrc, Some(Xrc::SrqProxy(_)));
        let proxies = named("XRC SRQ", numbers.extract_if(.., is_proxy));
        [named("QP", numbers), proxies].concat()
    }
}
