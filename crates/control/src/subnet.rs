//! Adapters as programs see them, and what `softib up` and libibumad ask of the subnet.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use softib_transport::{Link, Port};
use softib_wire::smp::port_state;

/// An adapter and its port, as the query verbs report them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AdapterInfo {
    pub name: String,
    pub node_guid: u64,
    pub system_guid: u64,
    pub port: Port,
    pub state: PortState,
    pub condition: Condition,
    /// The network interface that the IP-based GID comes from: its name and index.
    pub interface: Option<(String, u32)>,
}

/// The rest of PortInfo, with its codes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PortState {
    pub logical: u8,
    pub physical: u8,
    pub sm_lid: u16,
    pub sm_sl: u8,
    pub subnet_timeout: u8,
    pub capabilities: u32,
    pub second_capabilities: u16,
    pub width: u8,
    /// As `ibv_port_attr` has it.
    pub speed: u8,
    pub gbits: u32,
    /// Changes whenever the subnet manager asks the port's clients to register again.
    pub reregistrations: u8,
}

/// What faults have done to an adapter.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Condition {
    #[default]
    Active,
    /// Its port has no link.
    Down,
    Removed,
}

impl AdapterInfo {
    pub const VENDOR_ID: u32 = softib_wire::smp::VENDOR_ID;
    pub const PART_ID: u32 = 1;
    pub const FIRMWARE: &str = env!("CARGO_PKG_VERSION");

    pub fn is_active(&self) -> bool {
        self.state.logical == port_state::ACTIVE
    }

    /// Whether a GID is of RoCEv2's type, and so belongs to the network interface.
    pub fn is_ip_based(&self, gid_index: u32) -> bool {
        self.port.gid(gid_index).is_some() && (self.port.link == Link::Roce || gid_index > 0)
    }

    pub fn link_layer(&self) -> &'static str {
        if self.port.link == Link::Roce { "Ethernet" } else { "InfiniBand" }
    }
}

/// The choices of `--sm`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum SubnetManager {
    #[default]
    Builtin,
    External,
}

impl FromStr for SubnetManager {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match &*text.to_lowercase() {
            "builtin" | "built-in" => Ok(Self::Builtin),
            "external" => Ok(Self::External),
            _ => Err(format!("{text:?} is not a subnet manager: use builtin or external")),
        }
    }
}

impl fmt::Display for SubnetManager {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(if *self == Self::Builtin { "builtin" } else { "external" })
    }
}

/// What `--topology` and `--sm` ask for. `None` accepts what is there.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct SubnetPlan {
    /// A shape, or the name of the dump whose descriptor comes with the call.
    pub topology: Option<String>,
    pub manager: Option<SubnetManager>,
}

/// The arguments of `umad_register`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct AgentRequest {
    pub class: u8,
    pub class_version: u8,
    pub oui: u32,
    /// A bit for each method whose requests it serves.
    pub methods: u128,
    pub rmpp: bool,
}
