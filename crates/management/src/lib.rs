//! What runs on a port's QP0 and QP1, with no I/O and no clock.
//!
//! The caller feeds in datagrams and the time (`handle_*`) and draws out datagrams and events
//! (`poll_*`). All tables are ordered maps: their keys come from the network, their memory goes
//! with their entries, and a seeded run repeats exactly.
//!
//! - [`mad`]: agents, transactions and RMPP.
//! - [`cm`]: connections and service lookups, as one such agent.
//! - [`Manager`]: both, for one port.
//! - [`Bindings`]: rdma_cm's port numbers.

#![forbid(unsafe_code)]

mod bindings;
pub mod cm;
mod deadlines;
pub mod mad;
mod manager;

pub use bindings::{BindError, Binding, Bindings, Ephemeral};
pub use manager::{Event, Manager};

/// The time since an origin of the caller's choice.
pub type Time = std::time::Duration;
