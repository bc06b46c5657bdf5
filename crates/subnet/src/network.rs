//! Nodes, their ports and the cables between them.

use std::collections::BTreeMap;
use std::ops::{Index, IndexMut};

use softib_wire::smp::{PortInfo, SwitchInfo, VENDOR_ID, capability, physical_state, port_state};
use softib_wire::{DEFAULT_PKEY, Gid, Mtu, UNICAST_LIDS};

use crate::manager::Manager;
use crate::tables::{Blocks, LinearTable};
use crate::{Rate, Speed};

pub const MOST_NODES: usize = 40_000;
pub const MOST_SWITCHES: usize = 4096;
/// The length of a P_Key table.
pub const PKEYS: usize = 8;
pub(crate) const MULTICAST_CAPACITY: u16 = 8192;
/// 2x links, HDR and NDR.
const SECOND_CAPABILITIES: u16 = 1 << 4 | 1 << 5 | 1 << 10;

/// The discriminants are NodeInfo's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Adapter = 1,
    Switch = 2,
    Router = 3,
}

/// A port of a node. A switch's port 0 is its management's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct End {
    pub node: u32,
    pub port: u8,
}

/// The pairs are what was sent and what was received.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    pub bytes: [u64; 2],
    pub packets: [u64; 2],
    pub link_downed: u8,
}

/// A port of an adapter or a switch.
#[derive(Clone, Debug)]
pub struct Port {
    pub guid: u64,
    pub info: PortInfo,
    pub peer: Option<End>,
    /// The cable's own, and the one that the link has.
    pub(crate) best_rate: Rate,
    pub rate: Rate,
    pub(crate) is_unplugged: bool,
    /// Changes whenever the subnet manager asks the port's clients to register again.
    pub reregistrations: u8,
    pub pkeys: [u16; PKEYS],
    pub counters: Counters,
}

#[derive(Clone, Debug)]
pub(crate) struct Switch {
    /// Its place among the switches.
    pub index: usize,
    pub info: SwitchInfo,
    /// `None` while it forwards as the built-in manager has decided.
    pub linear: Option<LinearTable>,
    /// By block of 32 LIDs and group of 16 ports.
    pub multicast: BTreeMap<(u16, u8), [u8; 64]>,
}

/// An adapter or a switch.
#[derive(Clone, Debug)]
pub struct Node {
    pub kind: Kind,
    pub guid: u64,
    pub system_guid: u64,
    pub vendor_id: u32,
    pub device_id: u16,
    pub description: String,
    /// By number. Only a switch uses the first.
    pub(crate) ports: Vec<Port>,
    pub(crate) switch: Option<Box<Switch>>,
}

/// A whole subnet: its nodes, their cables and the built-in manager.
#[derive(Clone, Debug, Default)]
pub struct Network {
    pub(crate) nodes: Vec<Node>,
    pub(crate) switches: Vec<u32>,
    pub(crate) blocks: Blocks,
    /// The built-in subnet manager, while it is master.
    pub(crate) manager: Option<Manager>,
    /// The ports that owe the subnet manager a trap, with its number, and how often it was sent.
    pub(crate) traps: BTreeMap<(End, u16), u8>,
    /// Something was set that may bear on a route or a port.
    pub(crate) has_changed: bool,
}

impl Node {
    /// Makes a node. Its ports have no cables yet. Those of an adapter get the GUIDs after its own.
    pub fn new(kind: Kind, guid: u64, description: String, port_count: u8) -> Self {
        let port = |number: u8| {
            let is_addressed = (kind == Kind::Switch) == (number == 0);
            let common = capability::TRAPS
                | capability::SYSTEM_IMAGE_GUID
                | capability::EXTENDED_SPEEDS
                | capability::CAPABILITY_NOTICE;
            let mut info = PortInfo {
                subnet_prefix: if is_addressed { 0xfe80 << 48 } else { 0 },
                capabilities: match kind {
                    _ if !is_addressed => 0,
                    Kind::Switch => common,
                    _ => common | capability::CLIENT_REREGISTER,
                },
                state: if number == 0 { port_state::ACTIVE } else { port_state::DOWN },
                physical_state: if number == 0 {
                    physical_state::LINK_UP
                } else {
                    physical_state::POLLING
                },
                down_default: physical_state::POLLING,
                neighbour_mtu: Mtu::Bytes4096 as u8,
                mtu_capability: Mtu::Bytes4096 as u8,
                vl_capability: 1,
                operational_vls: 1,
                guid_capability: is_addressed.into(),
                response_time: 16,
                ..PortInfo::default()
            };
            let rate = Rate::default();
            rate.support(&mut info);
            let pkeys = std::array::from_fn(|index| if index == 0 { DEFAULT_PKEY } else { 0 });
            let guid = if kind == Kind::Switch { guid } else { guid.wrapping_add(number.into()) };
            Port {
                guid,
                info,
                peer: None,
                best_rate: rate,
                rate,
                is_unplugged: false,
                reregistrations: 0,
                pkeys,
                counters: Counters::default(),
            }
        };
        let info = SwitchInfo {
            linear_capacity: UNICAST_LIDS.end() + 1,
            multicast_capacity: MULTICAST_CAPACITY,
            ..SwitchInfo::default()
        };
        let switch = || {
            Box::new(Switch {
                index: 0,
                info,
                linear: Some(LinearTable::default()),
                multicast: BTreeMap::new(),
            })
        };
        Self {
            kind,
            guid,
            system_guid: guid,
            vendor_id: VENDOR_ID,
            device_id: kind as u16,
            description,
            ports: (0..=port_count).map(port).collect(),
            switch: (kind == Kind::Switch).then(switch),
        }
    }

    pub fn port_count(&self) -> u8 {
        (self.ports.len() - 1) as u8
    }

    pub(crate) fn is_switch(&self) -> bool {
        self.kind == Kind::Switch
    }
}

impl Port {
    pub fn gid(&self) -> Gid {
        Gid::in_subnet(self.info.subnet_prefix, self.guid)
    }

    pub fn has_lid(&self, lid: u16) -> bool {
        self.info.lid != 0 && lid >> self.info.lmc == self.info.lid >> self.info.lmc
    }
}

impl Network {
    /// Adds a node, and gives its number.
    pub fn add(&mut self, mut node: Node) -> u32 {
        let number = self.nodes.len() as u32;
        if let Some(switch) = &mut node.switch {
            switch.index = self.switches.len();
            self.switches.push(number);
        }
        self.nodes.push(node);
        number
    }

    /// Lays a cable between two ports.
    pub fn connect(&mut self, ends: [End; 2], rate: Rate) {
        for (end, peer) in [(ends[0], ends[1]), (ends[1], ends[0])] {
            let port = &mut self[end];
            port.peer = Some(peer);
            port.best_rate = rate;
            rate.support(&mut port.info);
            if rate.speed >= Speed::Hdr || rate.lanes == 2 {
                let addressed = self.addressed(end);
                self[addressed].info.capabilities |= capability::SECOND_MASK;
                self[addressed].info.second_capabilities = SECOND_CAPABILITIES;
            }
        }
        self.train(ends[0]);
    }

    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    pub fn node(&self, end: End) -> &Node {
        &self.nodes[end.node as usize]
    }

    pub(crate) fn switch_mut(&mut self, node: u32) -> Option<&mut Switch> {
        self.nodes[node as usize].switch.as_deref_mut()
    }

    pub(crate) fn set_linear_block(&mut self, node: u32, index: u16, entries: &[u8; 64]) {
        if let Some(switch) = &mut self.nodes[node as usize].switch {
            switch.linear.get_or_insert_default().set(&mut self.blocks, index, entries);
        }
    }

    /// The port that has the LID for `end`.
    pub fn addressed(&self, end: End) -> End {
        if self.node(end).is_switch() { End { port: 0, ..end } } else { end }
    }

    pub fn lid_of(&self, end: End) -> u16 {
        self[self.addressed(end)].info.lid
    }

    pub(crate) fn ends_of(&self, node: u32) -> impl Iterator<Item = End> + use<> {
        let own = &self.nodes[node as usize];
        (u8::from(!own.is_switch())..=own.port_count()).map(move |port| End { node, port })
    }

    pub(crate) fn ends(&self) -> impl Iterator<Item = End> {
        (0..self.nodes.len() as u32).flat_map(|node| self.ends_of(node))
    }

    /// Each cable once, by its lower end.
    pub fn cables(&self) -> impl Iterator<Item = [End; 2]> {
        self.ends().filter_map(|end| Some([end, self[end].peer.filter(|peer| end < *peer)?]))
    }

    /// A port's name for messages, as in `port 3 of "leaf0"`.
    pub fn name(&self, end: End) -> String {
        match end.port {
            0 => format!("{:?}", self.node(end).description),
            port => format!("port {port} of {:?}", self.node(end).description),
        }
    }

    /// Whether routes or ports may be other than when [`Self::settle`] was last called.
    pub fn has_changed(&self) -> bool {
        self.has_changed
    }
}

impl Index<End> for Network {
    type Output = Port;

    fn index(&self, end: End) -> &Port {
        &self.node(end).ports[usize::from(end.port)]
    }
}

impl IndexMut<End> for Network {
    fn index_mut(&mut self, end: End) -> &mut Port {
        &mut self.nodes[end.node as usize].ports[usize::from(end.port)]
    }
}
