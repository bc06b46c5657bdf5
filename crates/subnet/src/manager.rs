//! The built-in subnet manager. It needs no packets, and so has done its work at once.
//!
//! It keeps the distances between switches instead of a table in each, which would grow with
//! switches times LIDs.

use std::collections::{BTreeMap, VecDeque};

use softib_wire::UNICAST_LIDS;
use softib_wire::smp::{SmInfo, capability, port_state};

use crate::tables::LIDS_PER_BLOCK;
use crate::{End, Lane, Network};

const FAR: u8 = u8::MAX;
const SUBNET_TIMEOUT: u8 = 18;

#[derive(Clone, Debug)]
pub(crate) struct Manager {
    port: End,
    sweeps: u32,
    /// The ports that it reaches, by their first LID.
    pub owners: BTreeMap<u16, End>,
    /// In hops, for each pair of switches.
    distances: Vec<u8>,
}

impl Manager {
    /// The port that has `lid`.
    pub fn owner(&self, network: &Network, lid: u16) -> Option<End> {
        let (_, owner) = self.owners.range(..=lid).next_back()?;
        network[*owner].has_lid(lid).then_some(*owner)
    }

    /// One of the ports on a shortest path. LIDs are spread over them.
    pub fn choose_port(&self, network: &Network, node: u32, lid: u16) -> Option<u8> {
        let owner = self.owner(network, lid)?;
        let last = if owner.port == 0 { owner } else { network[owner].peer? };
        if last.node == node {
            return Some(last.port);
        }
        let index = |end: End| Some(network.node(end).switch.as_ref()?.index);
        let row = &self.distances[index(last)? * network.switches.len()..];
        let nearer = row[index(End { node, port: 0 })?].checked_sub(1)?;
        let leads_on = |out: &End| {
            network
                .cross(*out, Lane::Management)
                .ok()
                .and_then(index)
                .is_some_and(|next| row[next] == nearer)
        };
        let choices = || network.ends_of(node).filter(leads_on);
        // Each level divides differently, or a level's choice would decide the next one's.
        let spread = usize::from(lid) + usize::from(lid) / (1 + usize::from(nearer) * 7);
        Some(choices().nth(spread.checked_rem(choices().count())?)?.port)
    }
}

impl Network {
    pub fn manager_port(&self) -> Option<End> {
        self.manager.as_ref().map(|manager| manager.port)
    }

    pub(crate) fn sm_info(&self) -> Option<SmInfo> {
        let manager = self.manager.as_ref()?;
        Some(SmInfo {
            guid: self[manager.port].guid,
            activity: manager.sweeps,
            priority: 0,
            state: SmInfo::MASTER,
        })
    }

    /// On the first switch, or without one at the first cabled port.
    pub fn start_manager(&mut self) {
        let first_switch = self.switches.first().map(|node| End { node: *node, port: 0 });
        let port = first_switch.or_else(|| self.cables().next().map(|[end, _]| end));
        if let Some(port) = port
            && self.manager.is_none()
        {
            self[port].info.capabilities |= capability::IS_SM;
            self.manager =
                Some(Manager { port, sweeps: 0, owners: BTreeMap::new(), distances: Vec::new() });
            for node in self.switches.clone() {
                if let Some(switch) = self.switch_mut(node) {
                    switch.linear = None;
                }
            }
            // No lease ends, so another manager's M_Key would lock the tools out for good.
            for port in self.nodes.iter_mut().flat_map(|node| &mut node.ports) {
                port.info.m_key = 0;
                port.info.m_key_protection = 0;
            }
            self.traps.clear();
            self.blocks = Default::default();
            self.has_changed = true;
        }
    }

    /// What it has set stays.
    pub fn stop_manager(&mut self) {
        self.settle();
        for node in self.switches.clone() {
            self.write_out_table(node);
        }
        if let Some(manager) = self.manager.take() {
            self[manager.port].info.capabilities &= !capability::IS_SM;
        }
    }

    /// Gives a switch a table of its own, so that it can be changed.
    pub(crate) fn write_out_table(&mut self, node: u32) {
        let Some(switch) =
            self.nodes[node as usize].switch.as_ref().filter(|switch| switch.linear.is_none())
        else {
            return;
        };
        let indices = 0..=switch.info.linear_top / LIDS_PER_BLOCK as u16;
        let blocks: Vec<_> = indices.map(|index| self.linear_block(node, index)).collect();
        for (index, block) in (0..).zip(&blocks) {
            self.set_linear_block(node, index, block);
        }
    }

    /// Lets the built-in manager catch up with changes.
    pub fn settle(&mut self) {
        if let Some(mut manager) = self.manager.take_if(|_| self.has_changed) {
            let reached = self.discover(manager.port);
            manager.owners = self.assign_lids(&reached);
            manager.distances =
                self.switches.iter().flat_map(|node| self.distances_from(*node)).collect();
            manager.sweeps = manager.sweeps.wrapping_add(1);
            let last = manager.owners.last_key_value();
            let top = last.map_or(0, |(lid, owner)| lid + ((1 << self[*owner].info.lmc) - 1));
            let sm_lid = self[manager.port].info.lid;
            for end in reached {
                self[end].info.sm_lid = sm_lid;
                self[end].info.subnet_timeout = SUBNET_TIMEOUT;
                for port in self.ends_of(end.node).filter(|port| end.port == 0 || *port == end) {
                    let state = &mut self[port].info.state;
                    *state = if *state == port_state::DOWN { *state } else { port_state::ACTIVE };
                }
                if let Some(switch) = self.switch_mut(end.node) {
                    switch.info.linear_top = top;
                    switch.info.port_state_changed = false;
                }
            }
            self.manager = Some(manager);
        }
        self.has_changed = false;
    }

    /// The ports with addresses that a directed route from `start` can reach, nearest first.
    fn discover(&self, start: End) -> Vec<End> {
        let mut reached = vec![start];
        let mut seen = std::collections::HashSet::from([start]);
        let mut next = 0;
        while let Some(&at) = reached.get(next) {
            let outs = self.ends_of(at.node).filter(|out| at.port == 0 || *out == at);
            let peers = outs
                .flat_map(|out| self.cross(out, Lane::Management))
                .map(|peer| self.addressed(peer));
            reached.extend(peers.filter(|peer| seen.insert(*peer)));
            next += 1;
        }
        reached
    }

    /// A port keeps the LIDs that it has, unless an earlier one has them too.
    fn assign_lids(&mut self, reached: &[End]) -> BTreeMap<u16, End> {
        let mut taken = vec![false; usize::from(*UNICAST_LIDS.end()) + 1];
        let mut owners = BTreeMap::new();
        let mut needy = Vec::new();
        for end in reached {
            let lid = usize::from(self[*end].info.lid);
            let count = 1 << self[*end].info.lmc;
            match taken
                .get_mut(lid..lid + count)
                .filter(|lids| lid != 0 && lid % count == 0 && !lids.contains(&true))
            {
                Some(lids) => {
                    lids.fill(true);
                    owners.insert(lid as u16, *end);
                }
                None => needy.push(*end),
            }
        }
        // A port that is down now may come back.
        for end in self.ends() {
            if let Some(lid) = taken.get_mut(usize::from(self[end].info.lid)) {
                *lid = true;
            }
        }
        needy.sort_unstable();
        let mut free = UNICAST_LIDS.filter(|lid| !taken[usize::from(*lid)]);
        for end in needy {
            let lid = free.next();
            self[end].info.lid = lid.unwrap_or(0);
            self[end].info.lmc = 0;
            owners.extend(lid.map(|lid| (lid, end)));
        }
        owners
    }

    fn distances_from(&self, start: u32) -> Vec<u8> {
        let mut distances = vec![FAR; self.switches.len()];
        let mut pending = VecDeque::new();
        let mut visit = |node: u32, distance, pending: &mut VecDeque<_>| {
            if let Some(switch) = self.nodes[node as usize]
                .switch
                .as_ref()
                .filter(|switch| distances[switch.index] == FAR && distance < FAR)
            {
                distances[switch.index] = distance;
                pending.push_back((node, distance));
            }
        };
        visit(start, 0, &mut pending);
        while let Some((node, distance)) = pending.pop_front() {
            let ports = self.nodes[node as usize]
                .ports
                .iter()
                .filter(|port| port.info.state != port_state::DOWN);
            for peer in ports.filter_map(|port| port.peer) {
                visit(peer.node, distance + 1, &mut pending);
            }
        }
        distances
    }
}
