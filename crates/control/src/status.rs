//! What `softib status` shows. The field names are its JSON, which users rely on.

use serde::{Deserialize, Serialize};
use softib_management::mad::Counters;
use softib_transport::{Link, QpState, QpType};
use softib_wire::PortSpace;

/// All that `softib status --json` says of a running fabric.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct FabricStatus {
    pub daemon_pid: i32,
    pub link: Link,
    /// Started by `softib up`, so it stays until `softib down`.
    pub kept_up: bool,
    /// A RoCE fabric has none.
    pub subnet: Option<SubnetStatus>,
    pub capture: Option<String>,
    /// Why the capture ends early.
    pub capture_error: Option<String>,
    pub faults: Option<String>,
    pub packets: PacketCounters,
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
    /// Faults on demand, whether they have fired or not.
    #[serde(rename = "provoked")]
    pub injected: Vec<FaultStatus>,
    /// The latest failures of QPs and connections, oldest first. They outlast their processes.
    pub errors: Vec<ErrorStatus>,
}

/// The status's `subnet`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SubnetStatus {
    /// What `--topology` said.
    pub topology: Option<String>,
    /// Which is in charge now: `builtin` or `external`.
    pub sm: String,
    pub adapters: u32,
    pub switches: u32,
    pub links: u32,
    pub active_links: u32,
}

/// An entry of the status's `adapters`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AdapterStatus {
    pub node: String,
    pub device: String,
    pub guid: String,
    pub lid: u16,
    pub gids: Vec<String>,
    /// Its node's own address.
    pub addr: Option<String>,
    /// It has UDP port 4791 there.
    pub networked: bool,
    pub mtu: u32,
    pub mads: Counters,
    /// `active`, `armed`, `init`, `down` or `removed`.
    pub state: String,
    pub counters: PortCounters,
}

/// Since the daemon started. Bytes are payload, and packets those that the path MTU makes of it.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct PortCounters {
    pub sent_bytes: u64,
    pub sent_packets: u64,
    pub received_bytes: u64,
    pub received_packets: u64,
    pub requests_completed: u64,
    pub requests_served: u64,
    /// Requests that found no receive at their peer, and the time that they waited for one.
    pub rnr_waits: u64,
    pub rnr_wait_ns: u64,
    /// Completions with an error, other than flushes.
    pub send_errors: u64,
    pub receive_errors: u64,
    pub flushes: u64,
    /// Two kinds of the send errors.
    pub retries_exhausted: u64,
    pub rnr_retries_exhausted: u64,
    pub cq_overruns: u64,
    pub link_downed: u64,
}

/// An injected fault that is in force, and how often it has fired.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FaultStatus {
    pub spec: String,
    /// The process that came with it, unless it is from `softib fault`.
    pub pid: Option<i32>,
    pub fired: u64,
}

/// A recent failure of a QP or a connection.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ErrorStatus {
    pub age_ms: u64,
    pub pid: i32,
    pub program: String,
    pub qpn: Option<u32>,
    pub cause: String,
}

/// The counters of the packet link, for the whole fabric.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct PacketCounters {
    pub sent: u64,
    pub repeated: u64,
    /// The kernel would not take them.
    pub unsent: u64,
    pub received: u64,
    /// Or too short to have one.
    pub bad_icrc: u64,
    pub malformed: u64,
    /// For no QP that could take them.
    pub unmatched: u64,
    pub wrong_partition: u64,
    pub wrong_source: u64,
    /// A Q_Key or an R_Key.
    pub wrong_key: u64,
    pub out_of_sequence: u64,
    pub duplicate: u64,
    pub not_ready: u64,
    pub refused: u64,
    pub injected_drops: u64,
    pub injected_duplicates: u64,
    pub injected_reorders: u64,
    pub injected_corruptions: u64,
}

/// An entry of the status's `processes`.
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

/// An entry of the status's `qps`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct QpStatus {
    pub qpn: u32,
    pub pid: i32,
    pub node: String,
    pub device: String,
    #[serde(rename = "type")]
    pub qp_type: QpType,
    /// For XRC, whose type shows as RC: `send` or `recv`.
    pub xrc: Option<String>,
    pub state: QpState,
    pub peer_qpn: Option<u32>,
    pub queued_sends: u32,
    pub send_depth: u32,
    /// Of its SRQ, if it has one.
    pub posted_receives: u32,
    pub receive_depth: u32,
    pub srq: Option<u32>,
    /// The completions that wait in its CQs, and their sizes.
    pub send_cq_entries: u32,
    pub send_cq_depth: u32,
    pub receive_cq_entries: u32,
    pub receive_cq_depth: u32,
    pub rnr_waits: u64,
    pub rnr_wait_ns: u64,
    pub requests_completed: u64,
    pub request_bytes: u64,
    pub requests_served: u64,
    pub served_bytes: u64,
    pub error: Option<String>,
}

/// A listener, or the local end of a connection.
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
