//! The result of `cm`: how long each phase took.

use std::io::{Write, stdout};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use indicatif::HumanBytes;
use serde::Serialize;

use super::{Row, format_size, link_layer};
use crate::storm::Storm;
use crate::verbs::cm::Port;

/// The name and duration of each finished phase.
#[derive(Default)]
pub struct Phases(Vec<(&'static str, Duration)>);

#[derive(Serialize)]
struct Summary<'a> {
    device: &'a str,
    port: u8,
    link_layer: &'static str,
    /// Present in every test's report.
    results: [Row; 0],
    #[serde(flatten)]
    storm: Storm,
    verified_bytes: u64,
    phases: Vec<Phase>,
}

#[derive(Serialize)]
struct Phase {
    name: &'static str,
    seconds: f64,
    seconds_per_connection: f64,
}

impl Phases {
    /// Runs a phase. Its name goes into the report, or into its error.
    pub fn time<T>(&mut self, name: &'static str, phase: impl FnOnce() -> Result<T>) -> Result<T> {
        let started = Instant::now();
        let result = phase().with_context(|| format!("cm, {name}"))?;
        self.0.push((name, started.elapsed()));
        Ok(result)
    }

    pub fn print(mut self, port: &Port, storm: Storm, verified: u64, json: bool) -> Result<()> {
        self.0.push(("total", self.0.iter().map(|&(_, time)| time).sum()));
        let phase = |(name, time): (_, Duration)| {
            let seconds = time.as_secs_f64();
            Phase { name, seconds, seconds_per_connection: seconds / f64::from(storm.connections) }
        };
        let summary = Summary {
            device: &port.device,
            port: port.number,
            link_layer: link_layer(port.ethernet),
            results: [],
            storm,
            verified_bytes: verified,
            phases: self.0.into_iter().map(phase).collect(),
        };
        if json {
            return Ok(writeln!(stdout(), "{}", serde_json::to_string_pretty(&summary)?)?);
        }
        summary.print_table()
    }
}

impl Summary<'_> {
    fn print_table(&self) -> Result<()> {
        let Self { device, port, link_layer, .. } = self;
        let Storm { connections, messages, size } = self.storm;
        let mut out = stdout();
        let size = format_size(size);
        writeln!(out, "{device} port {port} ({link_layer}). Connections: {connections}.")?;
        writeln!(out, "Messages on each, in each direction: {messages} of {size}.\n")?;
        writeln!(out, "{:<16}{:>12}{:>20}", "phase", "total ms", "us per connection")?;
        for Phase { name, seconds, seconds_per_connection: each } in &self.phases {
            writeln!(out, "{name:<16}{:>12.2}{:>20.2}", seconds * 1e3, each * 1e6)?;
        }
        Ok(writeln!(out, "\nVerified {}: no errors.", HumanBytes(self.verified_bytes))?)
    }
}
