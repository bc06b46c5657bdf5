//! The Sockets Direct Protocol, with no I/O and no clock.
//!
//! - [`Stream`]: one end of a connection. It decides which messages go, and counts bytes; whoever
//!   drives it has the queue pair and the buffers.
//! - [`Config`]: the rules of `libsdp.conf`.

#![forbid(unsafe_code)]

mod config;
mod stream;

pub use config::{BadLine, Config, LogDestination, Mode, Role};
pub use stream::{BUFFERS, INITIAL_BUFFERS, LARGEST_PAYLOAD, Message, Stream, Violation, WINDOW};
