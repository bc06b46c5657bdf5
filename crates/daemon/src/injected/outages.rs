//! Ports that are down, adapters that are removed, and nodes that cannot reach each other.

use std::collections::BTreeSet;

use softib_adapter::fabric::MemberId;
use softib_control::Condition;

use crate::ports::Break;
use crate::registry::Registry;

pub(super) struct Outage {
    pub broken: Break,
    pub owner: Option<MemberId>,
    pub plan: u32,
    pub spec: String,
}

impl Registry {
    pub(super) fn end_outages(&mut self, ends: impl Fn(&Outage) -> bool) {
        let count = self.injected.outages.len();
        self.injected.outages.retain(|_, outage| !ends(outage));
        if self.injected.outages.len() < count {
            self.apply_outages();
        }
    }

    pub(super) fn bring_up(&mut self, adapters: &BTreeSet<usize>) {
        self.injected.outages.retain(|_, outage| match &mut outage.broken {
            Break::Adapters(down, Condition::Down) => {
                down.retain(|adapter| !adapters.contains(adapter));
                !down.is_empty()
            }
            _ => true,
        });
        self.apply_outages();
    }
}
