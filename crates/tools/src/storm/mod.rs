//! `cm`: a storm of rdma_cm connections, with messages over each.
//!
//! The client starts a phase on every connection before it handles any answer. The server says
//! over TCP when it is connected, has finished its messages and has destroyed everything.

mod client;
mod end;
mod label;
mod messages;
mod server;
mod watch;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::plan::{MAX_MEMORY, MAX_SIZE};
pub use client::drive;
pub use server::serve;

/// Queue pair numbers have 24 bits.
const MAX_CONNECTIONS: u32 = 1 << 24;

/// What to measure. The client sends it to the server, so both ends check it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Storm {
    pub connections: u32,
    /// On each connection, in each direction.
    pub messages: u32,
    pub size: u32,
}

#[derive(Clone, Copy, PartialEq)]
enum Side {
    Client,
    Server,
}

impl Storm {
    /// Checks that the parameters are in range.
    pub fn check(self) -> Result<()> {
        let Self { connections, messages, size } = self;
        ensure!(
            (1..=MAX_CONNECTIONS).contains(&connections),
            "cm takes 1 to {MAX_CONNECTIONS} connections, not {connections}"
        );
        ensure!(messages > 0 && (1..=MAX_SIZE).contains(&size), "the test is malformed");
        ensure!(
            self.memory() <= MAX_MEMORY,
            "{connections} connections with {size}-byte messages need more than 4 GiB of buffers"
        );
        Ok(())
    }

    /// Each end's buffers: one to send from and one to receive into, for each connection.
    pub fn memory(self) -> u64 {
        2 * u64::from(self.connections) * u64::from(self.size)
    }
}

impl Side {
    fn other(self) -> Self {
        if self == Self::Client { Self::Server } else { Self::Client }
    }
}
