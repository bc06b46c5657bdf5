//! rsocket(7), as an ordinary client of the C ABI of the verbs and rdma_cm.
//!
//! The library that links this crate defines those functions and a `Host`. Without the feature
//! `sockets` only the formats and the flow control are left, which need neither.

pub mod envelope;
pub mod flow;
pub mod mappings;
#[cfg(feature = "sockets")]
mod sockets;

#[cfg(feature = "sockets")]
pub use sockets::{Host, Table, close_at_exit, to_errno};
