//! `use-after-destroy` and `leaked-resource`.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Mutex;

use super::{Host, Teardown, Verdict};
use crate::{Finding, Rule, Site, lock};

/// How many destroyed objects are remembered.
pub const REMEMBERED: usize = 16_384;

/// A process's objects, past and present.
#[derive(Default)]
pub struct Objects {
    /// By address.
    live: Mutex<BTreeMap<usize, Live>>,
    /// The latest first.
    dead: Mutex<VecDeque<Dead>>,
}

struct Live {
    kind: &'static str,
    device: Option<u32>,
    created: Site,
}

#[derive(Clone, Copy)]
struct Dead {
    address: usize,
    kind: &'static str,
    handle: Option<u32>,
    destroyed: Site,
}

impl Objects {
    /// Notes a new object, and where it was made.
    pub fn created(
        &self,
        address: usize,
        kind: &'static str,
        device: Option<u32>,
        host: &impl Host,
    ) {
        let created = host.site();
        lock(&self.live).insert(address, Live { kind, device, created });
    }

    /// Notes that an object cannot be leaked any more.
    pub fn withdrawn(&self, address: usize) {
        lock(&self.live).remove(&address);
    }

    /// Notes an object's end, and where that came.
    pub fn destroyed(
        &self,
        address: usize,
        kind: &'static str,
        handle: Option<u32>,
        host: &impl Host,
    ) {
        let destroyed = host.site();
        self.withdrawn(address);
        let mut dead = lock(&self.dead);
        dead.truncate(REMEMBERED - 1);
        dead.push_front(Dead { address, kind, handle, destroyed });
    }

    /// Reports and refuses the use of an address, if it is that of a destroyed object.
    pub fn unknown(&self, address: usize, host: &impl Host) -> Verdict {
        let found = lock(&self.dead).iter().find(|dead| dead.address == address).copied();
        let Some(Dead { kind, handle, destroyed, .. }) = found else { return Verdict::Proceed };
        let name = match handle {
            Some(handle) => format!("{kind} {handle:#x}"),
            None => kind.to_owned(),
        };
        let message = format!("{name} was used after it was destroyed");
        let finding = Finding::new(Rule::UseAfterDestroy, message).about(name);
        host.report(finding.at("used", host.site()).at("destroyed", destroyed));
        Verdict::Refuse
    }

    /// Reports what the program has left on a device, or with `None` anywhere.
    pub fn closing(&self, device: Option<u32>, internal: &[usize], host: &impl Host) {
        let mut leaks = BTreeMap::new();
        for (address, object) in lock(&self.live).iter() {
            if (device.is_none() || device == object.device) && !internal.contains(address) {
                *leaks.entry((object.kind, object.created)).or_insert(0) += 1;
            }
        }
        let when = Teardown::of_closing(device).clause();
        for ((kind, created), count) in leaks {
            let message = format!("{kind} not destroyed before {when}");
            let finding = Finding::new(Rule::LeakedResource, message)
                .with_variant(kind)
                .about(kind)
                .at("created", created);
            host.report(Finding { count, ..finding });
        }
    }
}
