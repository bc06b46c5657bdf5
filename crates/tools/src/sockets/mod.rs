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

/// A test on TCP sockets, with its parameters.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(tag = "test", rename_all = "lowercase")]
pub enum SocketTest {
    Stream { size: u32, writes: u64 },
    Integrity { seed: u64, random_exchanges: u64 },
}

/// The values of `--transport`.
#[derive(clap::ValueEnum, Clone, Copy, Debug, Default)]
pub enum Transports {
    Tcp,
    Sdp,
    #[default]
    Both,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Transport {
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

/// Runs the test on one transport or on both, and prints the runs that passed.
pub fn compare(test: SocketTest, transports: Transports, json: bool) -> Result<()> {
    let transports: &[_] = match transports {
        Transports::Tcp => &[Transport::Tcp],
        Transports::Sdp => &[Transport::Sdp],
        Transports::Both => &[Transport::Tcp, Transport::Sdp],
    };
    let mut runs = Vec::new();
    let outcome = transports.iter().try_for_each(|&transport| {
        let run = pair::run(transport).and_then(|tallies| Run::new(transport, tallies));
        runs.push(run.with_context(|| format!("the {transport} run failed"))?);
        Ok(())
    });
    if !runs.is_empty() {
        report::print(test, &runs, json)?;
    }
    outcome
}
