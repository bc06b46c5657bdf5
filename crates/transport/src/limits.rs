//! What the adapter advertises and enforces.

use softib_wire::Mtu;

pub const QUEUE_DEPTH: u32 = 32_768;
pub const CQ_DEPTH: u32 = 1 << 22;
pub const SGES: usize = 30;
pub const INLINE_BYTES: u32 = 1024;
/// As many as Soft-RoCE has, because perftest takes its peer's number for its own.
pub const OUTSTANDING_READS: u8 = 128;
pub const MESSAGE_BYTES: u32 = 1 << 31;
pub const PORT_MTU: Mtu = Mtu::Bytes4096;
pub const COMPLETION_VECTORS: u32 = 4;

// The counts below are for a whole fabric.
pub const QPS: u32 = 250_000;
pub const CQS: u32 = 250_000;
pub const SRQS: u32 = 65_536;
pub const PDS: u32 = 1_000_000;
/// Memory regions and windows together.
pub const KEYS: u32 = 1_000_000;
pub const MULTICAST_GROUPS: u32 = 8192;
pub const QPS_PER_MULTICAST_GROUP: u32 = 256;
pub const CM_IDS: u32 = 1_000_000;
pub const PROCESSES: u32 = 4000;
pub const ADAPTERS: u32 = 4096;

/// For each open device.
pub const ADDRESS_HANDLES: u32 = 1 << 24;
/// Of one piece. `ibv_device_attr_ex` calls it `max_dm_size`.
pub const DEVICE_MEMORY_BYTES: usize = 1 << 20;
