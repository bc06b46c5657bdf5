//! Names the objects that keep another from being destroyed.

use softib_adapter::fabric::{MemberId, QpConfig, Xrc};
use softib_control::{Call, Failure};

use crate::registry::{Answer, Registry};

const MOST_NAMED: usize = 4;

/// What a call destroys or changes, if others can depend on that.
#[derive(Clone, Copy)]
enum Used {
    Pd(u32),
    Region(u32),
    Channel(u32),
    Cq(u32),
    Srq(u32),
    Qp(u32),
}

impl Used {
    fn of(call: &Call) -> Option<Self> {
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

fn named(kind: &str, numbers: impl IntoIterator<Item = u32>) -> Vec<String> {
    let mut numbers: Vec<_> = numbers.into_iter().collect();
    numbers.sort_unstable();
    numbers.iter().map(|number| format!("{kind} {number:#x}")).collect()
}

impl Registry {
    /// [`Self::answer`], with names in a failure that has only said that there are users.
    pub fn answer_naming_users(&mut self, member: MemberId, call: Call) -> Result<Answer, Failure> {
        let used = Used::of(&call);
        self.answer(member, call).map_err(|failure| self.name_users(used, failure))
    }

    fn name_users(&self, used: Option<Used>, failure: Failure) -> Failure {
        let Some(used) = used.filter(|_| failure.errno == libc::EBUSY) else { return failure };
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
                let regions = self.regions.values().map(|entry| &entry.region);
                let windows = self.windows.values().map(|entry| &entry.window);
                let users = [
                    self.qps_with(|config| config.qp.pd == pd),
                    named("SRQ", self.srqs.handles_where(|srq| srq.pd == pd)),
                    named("MR", regions.filter(|mr| mr.pd == pd).map(|mr| mr.key)),
                    named("memory window", windows.filter(|mw| mw.pd == pd).map(|mw| mw.key)),
                ];
                ("PD", pd, users.concat())
            }
            Used::Region(key) => {
                let bound = self.windows.values().filter(|entry| entry.parent == Some(key));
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
                let groups = self.groups.iter();
                let groups = groups.filter(|(_, qps)| qps.iter().any(|(other, _)| *other == qpn));
                ("QP", qpn, groups.map(|(gid, _)| format!("multicast group {gid}")).collect())
            }
        }
    }

    /// An SRQ's proxy goes by the name that the program knows.
    fn qps_with(&self, uses: impl Fn(&QpConfig) -> bool) -> Vec<String> {
        let mut numbers = self.qps.handles_where(|qp| uses(&qp.config));
        let is_proxy = |qpn: &mut u32| matches!(self.qps[*qpn].config.xrc, Some(Xrc::SrqProxy(_)));
        let proxies = named("XRC SRQ", numbers.extract_if(.., is_proxy));
        [named("QP", numbers), proxies].concat()
    }
}
