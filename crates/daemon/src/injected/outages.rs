//! Ports that are down, adapters that are removed, and nodes that cannot reach each other.

use std::collections::BTreeSet;
use std::net::IpAddr;

use softib_adapter::fabric::MemberId;
use softib_control::Condition;
use softib_transport::Port;
use softib_wire::Gid;

use crate::registry::Registry;

#[derive(PartialEq, Eq)]
pub(super) enum Break {
    Adapters(BTreeSet<usize>, Condition),
    /// Each is a node's name or address.
    Between(String, String),
}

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

    fn is_on(&self, adapter: usize, name: &str) -> bool {
        let node = &self.subnet.adapters[adapter].node;
        node == name || self.subnet.address_of(node).is_some_and(|own| name.parse() == Ok(own))
    }

    fn outage_between(&self, ends: [usize; 2]) -> Option<&Outage> {
        self.injected.outages.values().find(|outage| match &outage.broken {
            Break::Adapters(adapters, _) => ends.iter().any(|end| adapters.contains(end)),
            Break::Between(one, other) => [(one, other), (other, one)]
                .iter()
                .any(|(first, second)| self.is_on(ends[0], first) && self.is_on(ends[1], second)),
        })
    }

    pub fn has_outage_between(&self, ends: [usize; 2]) -> bool {
        self.outage_between(ends).is_some()
    }

    /// Why packets do not get from one adapter to another, if they do not.
    pub fn blockage(&self, from: usize, to: usize) -> Option<String> {
        let outage = self.outage_between([from, to]);
        outage
            .map(|outage| format!("the fault {} has fired", outage.spec))
            .or_else(|| self.subnet.obstacle(from, to))
    }

    pub fn is_cut_off(&self, source: &Port, to: usize) -> bool {
        let from = self.subnet.find(|port| port.guid == source.guid);
        from.is_some_and(|from| self.fabric.is_cut(from as u16, to as u16))
    }

    /// Makes ports, routes and the packet link follow the outages.
    pub(super) fn apply_outages(&mut self) {
        let count = self.subnet.adapters.len();
        self.account_traffic();
        self.link.barred.clear();
        for adapter in 0..count {
            let (mut condition, mut barred) = (Condition::Active, Vec::new());
            for outage in self.injected.outages.values() {
                match &outage.broken {
                    Break::Adapters(adapters, worse) if adapters.contains(&adapter) => {
                        condition = condition.max(*worse);
                        barred.push(None);
                    }
                    Break::Adapters(..) => {}
                    Break::Between(one, other) => {
                        let hosts = [(one, other), (other, one)]
                            .into_iter()
                            .filter(|(own, _)| self.is_on(adapter, own));
                        barred.extend(
                            hosts
                                .filter_map(|(_, host)| host.parse::<IpAddr>().ok())
                                .map(|host| Some(Gid::from_ip(host))),
                        );
                    }
                }
            }
            let port = self.subnet.port(adapter);
            let own = port.ip_gid.filter(|_| port.is_networked);
            self.link.barred.extend(barred.into_iter().filter_map(|host| Some((own?, host))));
            self.set_condition(adapter, condition);
        }
        self.follow_ports();
        self.follow_all_routes();
        self.send_traps(false);
    }

    fn set_condition(&mut self, adapter: usize, condition: Condition) {
        let known = &mut self.subnet.adapters[adapter];
        let (old, end) = (std::mem::replace(&mut known.info.condition, condition), known.end);
        if let Some(end) = end {
            self.subnet.topology.network.set_unplugged(end, condition != Condition::Active);
        }
        if (old == Condition::Removed) != (condition == Condition::Removed) {
            self.subnet.rewrite_views(&self.home, adapter, false);
        }
    }
}
