//! The results of a socket test, with the transports side by side.

use std::io::{Write, stdout};

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::link::Tally;
use super::{SocketTest, Transport};

/// What kernel TCP may count on an SDP connection. Each FIN is one byte.
const MOST_KERNEL_BYTES: u64 = 1024;

/// Both ends' tallies of a test on one transport.
pub struct Run {
    transport: Transport,
    client: Tally,
    server: Tally,
}

impl Run {
    /// Refuses an SDP run that the kernel carried, so that TCP's figures never pass for SDP's.
    pub fn new(transport: Transport, [client, server]: [Tally; 2]) -> Result<Self> {
        let run = Self { transport, client, server };
        ensure!(
            transport == Transport::Tcp || run.kernel_tcp_bytes() <= MOST_KERNEL_BYTES,
            "it was not on SDP: kernel TCP received {} bytes, for a payload of {}. \
             Is libsdp.so preloaded? `--transport tcp` runs without it",
            run.kernel_tcp_bytes(),
            run.payload_bytes()
        );
        Ok(run)
    }

    fn payload_bytes(&self) -> u64 {
        self.client.received_bytes + self.server.received_bytes
    }

    fn kernel_tcp_bytes(&self) -> u64 {
        self.client.kernel_tcp_bytes + self.server.kernel_tcp_bytes
    }

    fn bcopy_writes(&self) -> u64 {
        self.client.bcopy_writes + self.server.bcopy_writes
    }

    fn bzcopy_writes(&self) -> u64 {
        self.client.bzcopy_writes + self.server.bzcopy_writes
    }

    fn json(&self, test: SocketTest) -> Value {
        let side = |end: &Tally| {
            json!({
                "bytes": end.bytes,
                "seconds": end.seconds,
                "cpu_seconds": end.cpu_seconds,
                "mbit_per_second": megabits_per_second(end),
                "calls": end.calls,
            })
        };
        let mut run = match test {
            SocketTest::Stream { .. } => {
                json!({ "sender": side(&self.client), "receiver": side(&self.server) })
            }
            SocketTest::Integrity { .. } => {
                let Tally { exchanges, bytes, seconds, .. } = self.client;
                json!({
                    "exchanges": exchanges,
                    "bytes": bytes,
                    "seconds": seconds,
                    "bcopy_writes": self.bcopy_writes(),
                    "bzcopy_writes": self.bzcopy_writes(),
                    // The first error ends a run before it gets here.
                    "errors": 0,
                })
            }
        };
        run["payload_bytes"] = self.payload_bytes().into();
        run["kernel_tcp_bytes"] = self.kernel_tcp_bytes().into();
        run
    }

    /// Its column of the table, with each cell's label.
    fn column(&self, test: SocketTest) -> Vec<(String, String)> {
        let mut cells = Vec::new();
        let mut add = |label: &str, cell: String| cells.push((label.to_owned(), cell));
        if let SocketTest::Stream { .. } = test {
            for (side, end) in [("sender", &self.client), ("receiver", &self.server)] {
                add(&format!("{side} bytes"), end.bytes.to_string());
                add("  real seconds", format!("{:.3}", end.seconds));
                add("  CPU seconds", format!("{:.3}", end.cpu_seconds));
                add("  Mbit/s", format!("{:.1}", megabits_per_second(end)));
                add("  calls", end.calls.to_string());
            }
        } else {
            add("exchanges", self.client.exchanges.to_string());
            add("bytes", self.client.bytes.to_string());
            add("seconds", format!("{:.3}", self.client.seconds));
            add("BCopy-size writes", self.bcopy_writes().to_string());
            add("larger writes", self.bzcopy_writes().to_string());
            add("errors", 0.to_string());
        }
        add("kernel TCP bytes", self.kernel_tcp_bytes().to_string());
        cells
    }
}

fn megabits_per_second(end: &Tally) -> f64 {
    end.bytes as f64 * 8.0 / 1e6 / end.seconds
}

pub fn print(test: SocketTest, runs: &[Run], json: bool) -> Result<()> {
    if !json {
        return Ok(writeln!(stdout(), "{}", table(test, runs))?);
    }
    let mut report = serde_json::to_value(test)?;
    for run in runs {
        report[run.transport.mode()] = run.json(test);
    }
    Ok(writeln!(stdout(), "{report:#}")?)
}

fn table(test: SocketTest, runs: &[Run]) -> String {
    let mut text = match test {
        SocketTest::Stream { size, writes } => format!("Writes: {writes} of {size} bytes."),
        SocketTest::Integrity { seed, random_exchanges } => {
            format!("The fixed exchanges and {random_exchanges} random ones, with seed {seed}.")
        }
    };
    text += &format!("\n\n{:17}", "");
    text.extend(runs.iter().map(|run| format!(" {:>14}", run.transport)));
    let columns: Vec<_> = runs.iter().map(|run| run.column(test)).collect();
    for (row, (label, _)) in columns[0].iter().enumerate() {
        text += &format!("\n{label:<17}");
        text.extend(columns.iter().map(|column| format!(" {:>14}", column[row].1)));
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_sdp_run_over_kernel_tcp_fails() {
        let passes = |transport, kernel_tcp_bytes| {
            let server = Tally { received_bytes: 1 << 20, kernel_tcp_bytes, ..Tally::default() };
            Run::new(transport, [Tally::default(), server]).is_ok()
        };
        assert!(passes(Transport::Tcp, 1 << 20) && passes(Transport::Sdp, 100));
        assert!(!passes(Transport::Sdp, 4096));
    }
}
