//! Ports that are down, adapters that are removed, and nodes that cannot reach each other.

use std::collections::BTreeSet;
use std::net::IpAddr;

use softib_control::Condition;
use softib_wire::Gid;

use super::Subnet;
use crate::handles::AdapterId;

/// What an injected fault has broken.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Break {
    Adapters(BTreeSet<AdapterId>, Condition),
    /// Each is a node's name or address.
    Between(String, String),
}

impl Subnet {
    /// Replaces what is broken; each break comes with its fault. The ports have yet to be updated.
    ///
    /// Gives the addresses of ours that are cut off from another host, or from all.
    pub fn set_breaks(&mut self, breaks: Vec<(Break, String)>) -> Vec<(Gid, Option<Gid>)> {
        self.breaks = breaks;
        let mut barred = Vec::new();
        for adapter in self.adapters.ids() {
            let (condition, hosts) = self.damage_to(adapter);
            let port = self.port(adapter);
            if port.is_networked
                && let Some(own) = port.ip_gid
            {
                barred.extend(hosts.into_iter().map(|host| (own, host)));
            }
            self.set_condition(adapter, condition);
        }
        barred
    }

    /// Why packets do not get from one adapter to another, if they do not.
    pub fn blockage(&self, from: AdapterId, to: AdapterId) -> Option<String> {
        match self.fault_between([from, to]) {
            Some(fault) => Some(format!("the fault {fault} has fired")),
            None => self.obstacle(from, to),
        }
    }

    pub(super) fn fault_between(&self, ends: [AdapterId; 2]) -> Option<&str> {
        let joins = |first, second| self.is_on(ends[0], first) && self.is_on(ends[1], second);
        let (_, fault) = self.breaks.iter().find(|(broken, _)| match broken {
            Break::Adapters(adapters, _) => ends.iter().any(|end| adapters.contains(end)),
            Break::Between(one, other) => joins(one, other) || joins(other, one),
        })?;
        Some(fault)
    }

    fn is_on(&self, adapter: AdapterId, name: &str) -> bool {
        let node = &self.adapters[adapter].node;
        node == name || self.address_of(node).is_some_and(|own| name.parse() == Ok(own))
    }

    /// An adapter's condition, and the hosts that it cannot reach. `None` stands for all.
    fn damage_to(&self, adapter: AdapterId) -> (Condition, Vec<Option<Gid>>) {
        let mut condition = Condition::Active;
        let mut hosts = Vec::new();
        for (broken, _) in &self.breaks {
            match broken {
                Break::Adapters(adapters, worse) if adapters.contains(&adapter) => {
                    condition = condition.max(*worse);
                    hosts.push(None);
                }
                Break::Adapters(..) => {}
                Break::Between(one, other) => {
                    for (own, host) in [(one, other), (other, one)] {
                        if self.is_on(adapter, own)
                            && let Ok(host) = host.parse::<IpAddr>()
                        {
                            hosts.push(Some(Gid::from_ip(host)));
                        }
                    }
                }
            }
        }
        (condition, hosts)
    }

    fn set_condition(&mut self, adapter: AdapterId, condition: Condition) {
        let known = &mut self.adapters[adapter];
        let old = std::mem::replace(&mut known.info.condition, condition);
        if let Some(end) = known.end {
            self.topology.network.set_unplugged(end, condition != Condition::Active);
        }
        if (old == Condition::Removed) != (condition == Condition::Removed) {
            self.rewrite_views(adapter, false);
        }
    }
}
