//! `stream` and `integrity`: ordinary TCP programs, run once over kernel TCP and once over SDP.

mod end;
mod integrity;
mod link;
mod pair;
mod random;
mod records;
mod report;
mod stream;

use std::fmt;

use anyhow::{Context, Result};
use serde::Serialize;

pub use end::{Role, play};
use report::Run;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(tag = "test", rename_all = "lowercase")]
pub enum SocketTest {
    Stream { size: u32, writes: u64 },
    Integrity { seed: u64, random_exchanges: u64 },
}

#[derive(clap::ValueEnum, Clone, Copy, Debug, PartialEq)]
pub enum Transport {
    Tcp,
    Sdp,
}

impl Transport {
    /// Its value of `SOFTIB_MODE`, and its key in the JSON report.
    fn mode(self) -> &'static str {
        match self {
            Self::Tcp => "tcp",
            Self::Sdp => "sdp",
        }
    }
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.mode().to_uppercase())
    }
}

/// Runs the test on one transport or on both, and prints the results.
pub fn compare(test: SocketTest, only: Option<Transport>, json: bool) -> Result<()> {
    let mut runs = Vec::new();
    for transport in only.map_or(vec![Transport::Tcp, Transport::Sdp], |only| vec![only]) {
        let [client, server] =
            pair::run(transport).with_context(|| format!("the {transport} run failed"))?;
        runs.push(Run { transport, client, server });
    }
    report::print(test, &runs, json)?;
    runs.iter().try_for_each(Run::check_transport)
}
