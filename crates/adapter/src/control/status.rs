//! What `softib status` shows. The field names are its JSON, which users rely on.

use serde::{Deserialize, Serialize};
use softib_management::mad::Counters;
use softib_transport::{Link, QpState, QpType};
use softib_wire::PortSpace;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FabricStatus {
    pub daemon_pid: i32,
    pub link: Link,
    /// Started by `softib up`, so it stays until `softib down`.
    pub kept_up: bool,
    /// What queues have reserved of the shared memory; only touched pages take real memory.
    pub reserved_bytes: u64,
    pub adapters: Vec<AdapterStatus>,
    pub processes: Vec<ProcessStatus>,
    pub qps: Vec<QpStatus>,
    pub sdp_sockets: Vec<SocketStatus>,
    pub listeners: Vec<IdStatus>,
    pub connections: Vec<ConnectionStatus>,
    /// The rdma_cm ids of programs.
    pub cm_ids: u64,
    /// Connections and lookups, those included that a timewait keeps after their rdma_cm id.
    pub communication_ids: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AdapterStatus {
    pub node: String,
    pub device: String,
    pub guid: String,
    pub lid: u16,
    pub gids: Vec<String>,
    /// Its node's own address.
    pub addr: Option<String>,
    pub mads: Counters,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ProcessStatus {
    pub pid: i32,
    pub program: String,
    pub node: String,
    /// How the daemon reaches its memory: `process_vm` or `descriptor`.
    pub memory_access: String,
    pub pds: u32,
    pub mrs: u32,
    pub cqs: u32,
    pub srqs: u32,
    pub qps: u32,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct QpStatus {
    pub qpn: u32,
    pub pid: i32,
    pub node: String,
    pub device: String,
    #[serde(rename = "type")]
    pub qp_type: QpType,
    pub state: QpState,
    pub peer_qpn: Option<u32>,
    pub queued_sends: u32,
    pub requests_completed: u64,
    pub request_bytes: u64,
    pub requests_served: u64,
    pub served_bytes: u64,
    pub error: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct IdStatus {
    pub pid: i32,
    pub node: String,
    pub port_space: PortSpace,
    pub address: String,
    pub port: u16,
}

/// One end of a connection or a lookup.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ConnectionStatus {
    pub local: IdStatus,
    pub peer_address: String,
    pub peer_port: u16,
    /// Whether this end asked for it.
    pub active: bool,
    pub state: String,
    pub qpn: Option<u32>,
}

/// A TCP socket of a program under libsdp.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SocketStatus {
    pub pid: u32,
    pub local: std::net::SocketAddr,
    pub peer: Option<std::net::SocketAddr>,
    /// `sdp`, `tcp` or `listen`.
    pub transport: String,
    /// Why it is on TCP.
    pub reason: Option<String>,
    /// Over SDP.
    pub sent_bytes: u64,
    pub received_bytes: u64,
}
