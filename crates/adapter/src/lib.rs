//! The adapter: queues and keys in shared memory, and the engine of both links.
//!
//! - [`fabric`]: what lies where in shared memory.
//! - [`execute`]: carries out a request, for whoever holds its queue pair's lease.
//! - [`packets`]: the same on the packet link, with the same queue and the same effects.
//! - [`member`]: a program's side of all that.

pub mod execute;
pub mod fabric;
pub mod member;
pub mod packets;
