//! What calls and the records in shared memory both say of processes and queues.

use serde::{Deserialize, Serialize};

/// How many bits of a [`MemberId`] index the table of members. The rest are a generation.
pub const MEMBER_INDEX_BITS: u32 = 12;

/// A process on the fabric. Unlike a pid, it is not soon used again.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize,
)]
/// Names a process that has joined a fabric.
pub struct MemberId(pub u32);

impl MemberId {
    /// Marks the subject of a gate through which an atomic passes.
    pub const ATOMIC: u64 = 1 << 32;

    pub fn index(self) -> u32 {
        self.0 % (1 << MEMBER_INDEX_BITS)
    }

    /// Names the key record whose list of CQs is shared by the process's overlapping regions.
    pub fn alias_key(self) -> u32 {
        self.index() << 8
    }
}

/// The sizes of a QP's queues, as in `ibv_qp_cap`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Capacities {
    pub send_depth: u32,
    pub receive_depth: u32,
    pub send_sges: u32,
    pub receive_sges: u32,
    pub inline_bytes: u32,
}

/// What an RC QP does for XRC. The numbers are domains.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Xrc {
    Initiator,
    /// It has the connection, and no queue or memory of its own.
    Target(u32),
    /// It stands for an XRC SRQ, whose number is this QP's. A request that names it gets the
    /// connection from its target, and all else from here.
    SrqProxy(u32),
    /// It stays in RESET behind a process's handles on targets, and refuses their posts.
    StandIn,
}

impl Xrc {
    /// Whether the library made the QP for itself, so that the program knows nothing of it.
    pub fn is_internal(self) -> bool {
        matches!(self, Self::SrqProxy(_) | Self::StandIn)
    }
}

/// Where a receive queue lies in shared memory, and its size.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct ReceivePlace {
    pub id: u32,
    pub offset: u64,
    pub depth: u32,
    pub sges: u8,
}

impl ReceivePlace {
    /// Slots beyond the depth. Without them, a program that keeps its queue full would post into
    /// the very cache line from which its peer is taking.
    pub const SPARE_SLOTS: usize = 32;

    pub fn slots(&self) -> usize {
        self.depth as usize + Self::SPARE_SLOTS
    }
}
