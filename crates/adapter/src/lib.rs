//! The adapter: queues and keys in shared memory, and the direct link.
//!
//! - [`fabric`]: what lies where in shared memory.
//! - [`execute`]: carries out a request, for whoever holds its queue pair's lease.
//! - [`member`]: a program's side of all that.

pub mod execute;
pub mod fabric;
pub mod member;
