//! Where a packet goes, by its destination LID.

use softib_wire::MULTICAST_LIDS;
use softib_wire::smp::{MOST_HOPS, physical_state, port_state};

use crate::tables::NOWHERE;
use crate::{End, Network};

/// The virtual lane of a packet, which decides the port states that let it pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    /// VL15, which any link that is up carries.
    Management,
    Data,
}

/// Why a packet does not arrive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    Link(End),
    NoRoute(End),
    /// The tables lead to a port that has another LID.
    Astray(End),
    Loop,
}

impl Network {
    /// The port by which a switch sends packets for `lid`.
    pub(crate) fn forwarding_entry(&self, node: u32, lid: u16) -> u8 {
        let Some(switch) = &self.nodes[node as usize].switch else { return NOWHERE };
        match (&switch.linear, &self.manager) {
            (Some(table), _) => table.port_for(lid),
            (None, Some(manager)) => manager.choose_port(self, node, lid).unwrap_or(NOWHERE),
            (None, None) => NOWHERE,
        }
    }

    /// The other end of a cable, if the link carries this lane.
    pub(crate) fn cross(&self, out: End, lane: Lane) -> Result<End, Stop> {
        let (to_send, to_receive) = match lane {
            Lane::Management => (port_state::INIT, port_state::INIT),
            Lane::Data => (port_state::ACTIVE, port_state::ARMED),
        };
        if self[out].info.state < to_send {
            return Err(Stop::Link(out));
        }
        let peer = self[out].peer.ok_or(Stop::Link(out))?;
        if self[peer].info.state >= to_receive { Ok(peer) } else { Err(Stop::Link(peer)) }
    }

    /// Gives the port at which the packet arrives. `each` sees the port by which it leaves each node.
    pub fn walk(
        &self,
        from: End,
        lid: u16,
        lane: Lane,
        mut each: impl FnMut(End),
    ) -> Result<End, Stop> {
        let mut at = from;
        for hop in 0..=MOST_HOPS {
            let out = match &self.node(at).switch {
                None if hop == 0
                    && lane == Lane::Data
                    && self[at].info.state != port_state::ACTIVE =>
                {
                    return Err(Stop::Link(at));
                }
                _ if self[self.addressed(at)].has_lid(lid) => return Ok(at),
                None if hop == 0 => at,
                None => return Err(Stop::Astray(at)),
                Some(switch) => match self.forwarding_entry(at.node, lid) {
                    port @ 1..
                        if port <= self.node(at).port_count() && lid <= switch.info.linear_top =>
                    {
                        End { port, ..at }
                    }
                    _ => return Err(Stop::NoRoute(End { port: 0, ..at })),
                },
            };
            at = self.cross(out, lane)?;
            each(out);
        }
        Err(Stop::Loop)
    }

    pub fn route(&self, from: End, lid: u16, lane: Lane) -> Result<End, Stop> {
        self.walk(from, lid, lane, |_| ())
    }

    /// Whether data for the first LID of `to` gets there.
    pub fn reach(&self, from: End, to: End) -> Result<(), Stop> {
        if self[to].info.state < port_state::ARMED {
            return Err(Stop::Link(to));
        }
        let arrival = self.route(from, self[to].info.lid, Lane::Data)?;
        if self.addressed(arrival) == to { Ok(()) } else { Err(Stop::Astray(arrival)) }
    }

    /// The adapters' ports that the switches' multicast tables lead to.
    pub fn multicast_arrivals(&self, from: End, lid: u16) -> Vec<End> {
        let mut arrivals = Vec::new();
        let mut seen = std::collections::HashSet::new();
        let mut pending: Vec<_> = self.cross(from, Lane::Data).into_iter().collect();
        let entry = lid.wrapping_sub(*MULTICAST_LIDS.start());
        while let Some(at) = pending.pop() {
            let Some(switch) = &self.node(at).switch else {
                arrivals.push(at);
                continue;
            };
            let is_member = |out: &End| {
                let block = switch.multicast.get(&(entry / 32, out.port / 16));
                let mask = block.map_or(0, |block| {
                    u16::from_be_bytes(block.as_chunks().0[usize::from(entry % 32)])
                });
                mask >> (out.port % 16) & 1 != 0 && *out != at
            };
            if seen.insert(at.node) {
                pending.extend(
                    self.ends_of(at.node)
                        .filter(is_member)
                        .flat_map(|out| self.cross(out, Lane::Data)),
                );
            }
        }
        arrivals
    }

    /// Says in words why a packet for `lid` went no further.
    pub fn explain(&self, stop: Stop, lid: u16) -> String {
        match stop {
            Stop::Link(end) => {
                let is_disabled =
                    |end: &End| self[*end].info.physical_state == physical_state::DISABLED;
                match (
                    [end].into_iter().chain(self[end].peer).find(is_disabled),
                    self[end].info.state,
                ) {
                    (Some(disabled), _) => format!("{} is disabled", self.name(disabled)),
                    (None, port_state::DOWN) => format!("the link at {} is down", self.name(end)),
                    (None, state) => format!(
                        "{} is in {}: no subnet manager has made it ACTIVE",
                        self.name(end),
                        port_state::name(state)
                    ),
                }
            }
            Stop::NoRoute(switch) => {
                format!("switch {} has no route to LID {lid}", self.name(switch))
            }
            Stop::Astray(end) => format!("the route to LID {lid} ends at {}", self.name(end)),
            Stop::Loop => format!("the route to LID {lid} is a loop"),
        }
    }
}
