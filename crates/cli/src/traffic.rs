//! `--require-traffic`: counting what a run moves, and the verdict on it.

use std::env;
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use rustix::rand::{GetRandomFlags, getrandom};
use softib_control::{Call, Connection, Reply, Tally, parse_switch, variables};

use crate::output;

const UNITS: [(&str, u64); 9] = [
    ("b", 1),
    ("kb", 1_000),
    ("mb", 1_000_000),
    ("gb", 1_000_000_000),
    ("tb", 1_000_000_000_000),
    ("kib", 1 << 10),
    ("mib", 1 << 20),
    ("gib", 1 << 30),
    ("tib", 1 << 40),
];

/// The traffic that a run must have had.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Requirement {
    #[default]
    None,
    /// One is enough, even if it is empty.
    Request,
    Bytes(u64),
}

impl Requirement {
    /// A switch, or a size.
    pub fn parse(text: &str) -> Result<Self, String> {
        let text = text.trim();
        match (parse_switch(text), parse_size(text)) {
            (Ok(true), _) => Ok(Self::Request),
            (Ok(false), _) => Ok(Self::None),
            (_, Some(bytes @ 1..)) => Ok(Self::Bytes(bytes)),
            _ => {
                Err(format!("{text:?} is neither on, off nor a size such as 4096, 10MiB or 1.5GB"))
            }
        }
    }
}

/// K, M, G and T alone are binary, as for `softib bench`.
fn parse_size(text: &str) -> Option<u64> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit = match unit.to_ascii_lowercase().as_str() {
        "" => "b".to_owned(),
        letter @ ("k" | "m" | "g" | "t") => format!("{letter}ib"),
        unit => unit.to_owned(),
    };
    let (_, factor) = UNITS.iter().find(|(name, _)| *name == unit)?;
    let bytes = (number.trim().parse::<f64>().ok()? * *factor as f64).round();
    (0.0..u64::MAX as f64).contains(&bytes).then_some(bytes as u64)
}

/// A run whose traffic the daemon counts, for as long as our connection is open.
pub struct Count {
    run: u64,
    required: Requirement,
}

impl Count {
    /// Starts to count the traffic of `command` and its descendants.
    pub fn begin(
        command: &mut Command,
        daemon: &mut Connection,
        required: Requirement,
    ) -> Result<Self> {
        let mut random = [0; 8];
        getrandom(&mut random[..], GetRandomFlags::empty())?;
        let run = u64::from_ne_bytes(random);
        // The first call registers the run.
        tally(daemon, run)?;
        let enclosing = env::var(variables::RUNS).unwrap_or_default();
        command.env(variables::RUNS, format!("{enclosing},{run}").trim_start_matches(','));
        Ok(Self { run, required })
    }

    /// Fails if a program that has succeeded had too little traffic.
    pub fn judge(self, daemon: &mut Connection, program: &str, quiet: bool) -> Result<()> {
        let tally = tally(daemon, self.run).context("cannot tell whether there was traffic")?;
        ensure!(
            tally.messages > 0,
            "{program} succeeded, but no RDMA request completed: 0 bytes moved (--require-traffic)"
        );
        if let Requirement::Bytes(required) = self.required {
            let moved = tally.bytes();
            ensure!(
                moved >= required,
                "{program} succeeded, but RDMA moved only {moved} bytes, and {required} are \
                 required (--require-traffic)"
            );
            if !quiet {
                output::warn(format_args!("traffic: {moved} bytes, of {required} required"));
            }
        }
        Ok(())
    }
}

fn tally(daemon: &mut Connection, run: u64) -> Result<Tally> {
    match daemon.call(&Call::Traffic { run })? {
        Reply::Traffic(tally) => Ok(tally),
        reply => bail!("the daemon answered {reply:?}"),
    }
}

#[cfg(test)]
mod tests {
    use super::Requirement;

    #[test]
    fn a_requirement_is_a_switch_or_a_size() {
        for (text, meaning) in [
            ("1", Requirement::Request),
            ("off", Requirement::None),
            ("1B", Requirement::Bytes(1)),
            ("4096", Requirement::Bytes(4096)),
            ("10MiB", Requirement::Bytes(10_485_760)),
            ("10m", Requirement::Bytes(10_485_760)),
            ("1.5 GB", Requirement::Bytes(1_500_000_000)),
        ] {
            assert_eq!(Requirement::parse(text), Ok(meaning));
        }
        for text in ["MiB", "-5", "0KiB", "10 miles", "1,5M", "nan", "99999999999TiB"] {
            assert!(Requirement::parse(text).is_err(), "{text}");
        }
    }
}
