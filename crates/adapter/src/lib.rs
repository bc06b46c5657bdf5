//! The adapter: queues and keys in shared memory, and the direct link.
//!
//! - [`fabric`]: what lies where in shared memory.
//! - [`execute`]: carries out a request, for whoever holds its queue pair's lease.
//! - [`control`]: the protocol between a program and the daemon.
//! - [`member`]: a program's side of all that.

pub mod control;
pub mod execute;
pub mod fabric;
pub mod member;
