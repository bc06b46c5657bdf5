//! The results of a socket test, with the transports side by side.

use std::io::{Write, stdout};

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::link::Tally;
use super::{SocketTest, Transport};

pub struct Run {
    pub transport: Transport,
    pub client: Tally,
    pub server: Tally,
}

impl Run {
    fn payload_bytes(&self) -> u64 {
        self.client.received_bytes + self.server.received_bytes
    }

    fn kernel_tcp_bytes(&self) -> u64 {
        self.client.kernel_tcp_bytes + self.server.kernel_tcp_bytes
    }

    /// SDP may use the TCP connection a little, to set itself up.
    fn over_kernel_tcp(&self) -> bool {
        self.kernel_tcp_bytes() > self.payload_bytes() / 10
    }

    pub fn check_transport(&self) -> Result<()> {
        ensure!(
            self.transport == Transport::Tcp || !self.over_kernel_tcp(),
            "the SDP run's payload went over kernel TCP, so it says nothing about SDP"
        );
        Ok(())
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
                // The first error ends a run before it gets here.
                json!({ "exchanges": exchanges, "bytes": bytes, "seconds": seconds, "errors": 0 })
            }
        };
        run["payload_bytes"] = self.payload_bytes().into();
        run["kernel_tcp_bytes"] = self.kernel_tcp_bytes().into();
        run["over_kernel_tcp"] = self.over_kernel_tcp().into();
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
            add("errors", 0.to_string());
        }
        add("over kernel TCP", if self.over_kernel_tcp() { "yes" } else { "no" }.to_owned());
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
    text += &format!("\n\n{:16}", "");
    text.extend(runs.iter().map(|run| format!(" {:>14}", run.transport)));
    let columns: Vec<_> = runs.iter().map(|run| run.column(test)).collect();
    for (row, (label, _)) in columns[0].iter().enumerate() {
        text += &format!("\n{label:<16}");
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
            Run { transport, client: Tally::default(), server }.check_transport().is_ok()
        };
        assert!(passes(Transport::Tcp, 1 << 20) && passes(Transport::Sdp, 100));
        assert!(!passes(Transport::Sdp, 1 << 19));
    }
}
