//! Results: a table that grows row by row, or one JSON object at the end.

mod meter;
mod phases;

use std::fmt;
use std::io::{Write, stdout};

use anyhow::Result;
use indicatif::HumanBytes;
use serde::Serialize;

use crate::plan::{Operation, Step, Test};
use crate::verbs::Device;
pub use meter::Meter;
pub use phases::Phases;

/// The results of a run on one port.
#[derive(Serialize)]
pub struct Report {
    device: String,
    port: u8,
    link_layer: &'static str,
    results: Vec<Row>,
    #[serde(skip)]
    json: bool,
}

#[derive(Serialize)]
struct Row {
    test: &'static str,
    operation: Operation,
    qps: u32,
    depth: u32,
    size: u32,
    messages: u64,
    seconds: f64,
    messages_per_second: Option<f64>,
    bytes_per_second: Option<f64>,
    latency_ns: Latency,
    verified_bytes: u64,
}

#[derive(Serialize)]
struct Latency {
    min: u64,
    mean: f64,
    p50: u64,
    p90: u64,
    p99: u64,
    p999: u64,
    max: u64,
}

impl Report {
    /// Begins a report, and prints the table's heading.
    pub fn start(device: &Device, json: bool) -> Result<Self> {
        let name = device.name.clone();
        let port = device.port;
        let link_layer = link_layer(device.is_ethernet());
        if !json {
            let mut out = stdout();
            writeln!(out, "{name} port {port} ({link_layer}). Times are in microseconds:")?;
            writeln!(out, "one way for lat and srq, from post to completion for bw.\n")?;
            let titles =
                ["size", "messages", "GB/s", "M msg/s", "min", "p50", "p99", "p99.9", "max"];
            print_line("test", &titles)?;
        }
        Ok(Self { device: name, port, link_layer, results: Vec::new(), json })
    }

    /// Adds a step's row, and prints it.
    pub fn add(&mut self, test: Test, step: Step, meter: &Meter) -> Result<()> {
        let row = Row::new(test, step, meter);
        if !self.json {
            print_line(&test.to_string(), &row.cells())?;
        }
        self.results.push(row);
        Ok(())
    }

    /// Prints the JSON, or the table's last line.
    pub fn finish(self) -> Result<()> {
        let text = if self.json {
            serde_json::to_string_pretty(&self)?
        } else {
            let verified = self.results.iter().map(|row| row.verified_bytes).sum();
            format!("\nVerified {}: no errors.", HumanBytes(verified))
        };
        Ok(writeln!(stdout(), "{text}")?)
    }
}

impl Row {
    fn new(test: Test, step: Step, meter: &Meter) -> Self {
        let (name, operation, depth) = match test {
            Test::Lat => ("lat", Operation::Send, 1),
            Test::Bw { operation, depth } => ("bw", operation, depth),
            Test::Srq { .. } => ("srq", Operation::Send, 1),
        };
        let seconds = meter.elapsed.as_secs_f64();
        // Between a ping-pong's messages the client checks bytes; a rate would mostly show that.
        let rate = (test != Test::Lat).then(|| step.count as f64 / seconds);
        let times = &meter.nanoseconds;
        let [p50, p90, p99, p999] = [0.5, 0.9, 0.99, 0.999].map(|q| times.value_at_quantile(q));
        let min = times.min();
        let mean = times.mean();
        let max = times.max();
        Self {
            test: name,
            operation,
            qps: test.qps(),
            depth,
            size: step.size,
            messages: step.count,
            seconds,
            messages_per_second: rate,
            bytes_per_second: rate.map(|rate| rate * f64::from(step.size)),
            latency_ns: Latency { min, mean, p50, p90, p99, p999, max },
            verified_bytes: meter.verified_bytes,
        }
    }

    fn cells(&self) -> Vec<String> {
        let rates =
            [self.bytes_per_second.map(|r| r / 1e9), self.messages_per_second.map(|r| r / 1e6)];
        let Latency { min, p50, p99, p999, max, .. } = self.latency_ns;
        let mut cells = vec![format_size(self.size), self.messages.to_string()];
        cells.extend(rates.map(|rate| rate.map_or("-".to_owned(), |rate| format!("{rate:.3}"))));
        cells.extend([min, p50, p99, p999, max].map(format_time));
        cells
    }
}

impl fmt::Display for Test {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Lat => f.write_str("lat send"),
            Self::Bw { operation: Operation::Write, .. } => f.write_str("bw write"),
            Self::Bw { operation: Operation::Send, .. } => f.write_str("bw send"),
            Self::Bw { operation: Operation::Read, .. } => f.write_str("bw read"),
            Self::Srq { qps } => write!(f, "srq x{qps}"),
        }
    }
}

fn link_layer(ethernet: bool) -> &'static str {
    if ethernet { "Ethernet" } else { "InfiniBand" }
}

fn print_line(label: &str, cells: &[impl fmt::Display]) -> Result<()> {
    let cells: String = cells.iter().map(|cell| format!(" {cell:>8}")).collect();
    Ok(writeln!(stdout(), "{label:<10}{cells}")?)
}

fn format_time(nanoseconds: u64) -> String {
    let decimals = if nanoseconds < 1_000_000 { 2 } else { 0 };
    format!("{:.decimals$}", nanoseconds as f64 / 1e3)
}

/// The size in the largest unit that divides it.
fn format_size(size: u32) -> String {
    let power = (size.trailing_zeros() / 10).min(3);
    format!("{} {}", size >> (10 * power), ["B", "KiB", "MiB", "GiB"][power as usize])
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_row_shows_decimal_rates_and_microsecond_percentiles() {
        let test = Test::Bw { operation: Operation::Write, depth: 4 };
        let step = Step { size: 65_536, count: 50_000, slots: 1, first: 0 };
        let mut meter = Meter::new(test, step);
        for n in 1..=100 {
            meter.record(Duration::from_nanos(10 * n));
        }
        meter.elapsed = Duration::from_millis(500);
        let cells = Row::new(test, step, &meter).cells();
        assert_eq!(cells.join("|"), "64 KiB|50000|6.554|0.100|0.01|0.50|0.99|1.00|1.00");
    }

    #[test]
    fn sizes_are_shown_exactly() {
        assert_eq!(
            [1, 1536, 3 << 20, 1 << 31].map(format_size),
            ["1 B", "1536 B", "3 MiB", "2 GiB"]
        );
    }
}
