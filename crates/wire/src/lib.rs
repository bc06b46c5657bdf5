//! InfiniBand addresses, numbers, packet headers and management messages.

#![forbid(unsafe_code)]

#[macro_use]
mod layout;

pub mod cm;
mod gid;
mod grh;
pub mod icrc;
pub mod mad;
mod mtu;
pub mod netlink;
mod network;
pub mod packet;
pub mod pma;
mod psn;
pub mod sa;
pub mod sdp;
mod service;
pub mod smp;

pub use gid::Gid;
pub use grh::{GRH_LENGTH, Grh, internet_checksum};
pub use layout::Padded;
pub use mtu::Mtu;
pub use network::{ICRC_LENGTH, Network, ROCE_PORT};
pub use psn::Psn;
pub use service::{Endpoint, Host, IpHeader, PortSpace};

/// Queue pair numbers have 24 bits.
pub const QPN_MASK: u32 = 0xff_ffff;
/// The destination QP of every multicast packet.
pub const MULTICAST_QPN: u32 = QPN_MASK;
/// The LIDs that name multicast groups.
pub const MULTICAST_LIDS: std::ops::RangeInclusive<u16> = 0xc000..=0xfffe;
/// The LIDs that ports can have.
pub const UNICAST_LIDS: std::ops::RangeInclusive<u16> = 1..=0xbfff;
/// Whichever port the packet arrives at.
pub const PERMISSIVE_LID: u16 = 0xffff;
/// Full membership of the default partition.
pub const DEFAULT_PKEY: u16 = 0xffff;
