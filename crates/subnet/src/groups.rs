//! Multicast groups and their members, as the subnet administrator knows them.

use std::collections::{BTreeMap, BTreeSet};

use softib_wire::sa::{EXACTLY, MemberRecord};
use softib_wire::{DEFAULT_PKEY, Gid, MULTICAST_LIDS, Mtu};

use crate::Rate;
use crate::network::MULTICAST_CAPACITY;
use crate::paths::LIFETIME;

const FULL_MEMBER: u8 = 1;

/// A port is a member for as long as any of these has joined there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Joiner {
    /// By queries from this port.
    Port(Gid),
    /// An rdma_cm id's membership.
    Id(u64, u32),
}

struct Group {
    record: MemberRecord,
    members: BTreeMap<Joiner, Member>,
}

struct Member {
    port_gid: Gid,
    join_state: u8,
    /// All programs of a node join as its port, and the first to leave must not end it for the rest.
    joins: u32,
}

/// A subnet's multicast groups.
#[derive(Default)]
pub struct Groups {
    groups: BTreeMap<Gid, Group>,
    lids: BTreeSet<u16>,
    last_assigned: u32,
}

impl Groups {
    /// Makes up a multicast GID, for a join that names no group.
    pub fn assign(&mut self) -> Gid {
        self.last_assigned = self.last_assigned.wrapping_add(1);
        Gid::assigned_group(self.last_assigned)
    }

    pub(crate) fn get(&self, group: Gid) -> Option<MemberRecord> {
        self.groups.get(&group).map(|group| group.record)
    }

    /// A new group gets the parameters of `wanted`. `None` if there is no room for one.
    pub fn join(&mut self, joiner: Joiner, wanted: MemberRecord) -> Option<MemberRecord> {
        if !self.groups.contains_key(&wanted.group) {
            let lid = MULTICAST_LIDS
                .take(MULTICAST_CAPACITY.into())
                .find(|lid| self.lids.insert(*lid))?;
            let or = |given: u8, usual| if given == 0 { usual } else { given };
            let record = MemberRecord {
                lid,
                mtu: or(wanted.mtu, Mtu::Bytes4096 as u8),
                rate: or(wanted.rate, Rate::default().path_code()),
                lifetime: or(wanted.lifetime, LIFETIME),
                pkey: if wanted.pkey == 0 { DEFAULT_PKEY } else { wanted.pkey },
                scope: wanted.group.0[1] & 0xf,
                mtu_selector: EXACTLY,
                rate_selector: EXACTLY,
                lifetime_selector: EXACTLY,
                ..wanted
            };
            self.groups.insert(wanted.group, Group { record, members: BTreeMap::new() });
        }
        let group = self.groups.get_mut(&wanted.group)?;
        let new = Member { port_gid: wanted.port_gid, join_state: 0, joins: 0 };
        let Member { port_gid, join_state, joins } = group.members.entry(joiner).or_insert(new);
        *joins = joins.saturating_add(1);
        *join_state |= if wanted.join_state == 0 { FULL_MEMBER } else { wanted.join_state };
        Some(MemberRecord { port_gid: *port_gid, join_state: *join_state, ..group.record })
    }

    /// Gives up these join states. `None` if it has none of them.
    pub fn leave(&mut self, joiner: Joiner, gid: Gid, states: u8) -> Option<MemberRecord> {
        let group = self.groups.get_mut(&gid)?;
        let Member { port_gid, join_state, joins } =
            group.members.get_mut(&joiner).filter(|own| own.join_state & states != 0)?;
        *joins = joins.saturating_sub(1);
        if *joins == 0 {
            *join_state &= !states;
        }
        let record = MemberRecord { port_gid: *port_gid, join_state: states, ..group.record };
        if *join_state == 0 {
            group.members.remove(&joiner);
        }
        if group.members.is_empty() {
            self.groups.remove(&gid);
            self.lids.remove(&record.lid);
        }
        Some(record)
    }

    /// Whether an rdma_cm id is in the group, of which another subnet manager knows nothing.
    pub fn has_ids(&self, gid: Gid) -> bool {
        self.groups.get(&gid).is_some_and(|group| {
            group.members.keys().any(|joiner| matches!(joiner, Joiner::Id(..)))
        })
    }

    /// One for each port in each group.
    pub(crate) fn records(&self) -> impl Iterator<Item = MemberRecord> {
        self.groups.values().flat_map(|group| {
            let mut ports = BTreeMap::<Gid, u8>::new();
            for member in group.members.values() {
                *ports.entry(member.port_gid).or_default() |= member.join_state;
            }
            ports.into_iter().map(|(port_gid, join_state)| MemberRecord {
                port_gid,
                join_state,
                ..group.record
            })
        })
    }
}
