//! `softib trace`.

mod perfetto;
mod recording;
mod requests;
mod text;

use std::ffi::OsString;
use std::fs::File;
use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::Serialize;
use softib_control::{Call, Connection, SdpQuery, TraceLog, parse_time};

use super::observe::{connect, json_text};
use crate::options::FabricOption;
use crate::output::{self, escape};
use crate::{environment, signals};

/// SDP's log holds 65,536 events, a few of which may be half written when it is read.
const FULL_SDP_LOG: usize = (1 << 16) - 64;
const LONGEST_RECORDING: Duration = Duration::from_secs(24 * 3600);

#[derive(clap::Args)]
#[command(override_usage = "softib trace [OPTIONS] [-- PROGRAM [ARG]...]")]
pub struct Args {
    /// Record while this program runs, as under `softib run`
    #[arg(value_name = "PROGRAM", trailing_var_arg = true, group = "when")]
    words: Vec<OsString>,

    /// Record for this long, such as 2s, or until Ctrl-C
    #[arg(long = "for", value_name = "TIME", group = "when")]
    #[arg(value_parser = |text: &str| parse_time(text, LONGEST_RECORDING))]
    duration: Option<Duration>,

    /// Start recording
    #[arg(long, group = "when")]
    on: bool,

    /// Stop recording
    #[arg(long, group = "when")]
    off: bool,

    /// Forget the events, after printing
    #[arg(long)]
    reset: bool,

    /// Print one JSON object
    #[arg(long)]
    json: bool,

    /// Write the text or JSON to this file, apart from the program's output
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,

    /// Write a file for ui.perfetto.dev, in place of the text
    #[arg(long, value_name = "FILE")]
    perfetto: Option<PathBuf>,

    /// Only SDP's log, in OFED's format
    #[arg(long, conflicts_with_all = ["words", "duration", "output", "perfetto"])]
    sdp: bool,

    #[command(flatten)]
    fabric: FabricOption,
}

#[derive(Serialize)]
struct Report<'a> {
    /// That log does not count what it loses.
    sdp_log_full: bool,
    #[serde(flatten)]
    log: &'a TraceLog,
}

/// A file that is made before the recording, so that a bad path costs no run.
struct Destination {
    name: String,
    file: File,
}

pub fn main(args: Args) -> Result<()> {
    let Args { words, duration, reset, json, .. } = args;
    let location = args.fabric.resolve()?;
    let switch = (args.on || args.off).then_some(args.on);
    let mut daemon = if words.is_empty() {
        connect(&location)?
    } else {
        crate::daemon::open_or_start(&location, &environment::executable()?)?
    };
    if args.sdp {
        let events =
            daemon.fetch(&Call::QuerySdp(SdpQuery::Trace { json, clear: reset, switch }))?;
        return match switch {
            Some(on) if !json => output::print(format!("SDP tracing is {}.\n", on_or_off(on))),
            _ => output::print(events),
        };
    }
    let listing = args.output.map(Destination::create).transpose()?;
    let timeline = args.perfetto.map(Destination::create).transpose()?;
    let is_plain = !json && listing.is_none() && timeline.is_none();
    let daemon_pid = daemon.status()?.daemon_pid;
    let show = |log: TraceLog| {
        let sdp_events = log.events.iter().filter(|event| event.category == "sdp").count();
        let report = Report { sdp_log_full: sdp_events >= FULL_SDP_LOG, log: &log };
        show(&report, daemon_pid, json, listing, timeline)
    };

    if let Some(duration) = duration {
        return show(recording::for_time(&mut daemon, duration, reset)?);
    }
    if !words.is_empty() {
        let (status, log) = recording::of_program(&mut daemon, &location, &words, reset)?;
        let shown = log.and_then(show);
        if !status.success() {
            let _ = shown.inspect_err(|error| output::warn(format_args!("{error:#}")));
            signals::end_like(status);
        }
        return shown;
    }
    let log = fetch(&mut daemon, switch, reset)?;
    match switch {
        Some(on) if is_plain => output::print(format!("Tracing is {}.\n", on_or_off(on))),
        _ if !log.on && log.events.is_empty() && is_plain => {
            output::print("No events: tracing is off. Give --on, --for TIME or a program.\n")
        }
        _ => show(log),
    }
}

fn fetch(daemon: &mut Connection, switch: Option<bool>, clear: bool) -> Result<TraceLog> {
    let bytes = daemon.fetch(&Call::Trace { switch, clear })?;
    postcard::from_bytes(&bytes).context("cannot read the daemon's trace")
}

fn on_or_off(on: bool) -> &'static str {
    if on { "on" } else { "off" }
}

fn show(
    report: &Report,
    daemon_pid: i32,
    json: bool,
    listing: Option<Destination>,
    timeline: Option<Destination>,
) -> Result<()> {
    let TraceLog { lost, events, .. } = report.log;
    if json || listing.is_some() || timeline.is_none() {
        let text = if json { json_text(report)? } else { text::listing(events) };
        match listing {
            Some(listing) => listing.write(text.as_bytes())?,
            None => output::print(text)?,
        }
    }
    if let Some(timeline) = timeline {
        timeline.write(perfetto::timeline(report.log, daemon_pid).as_bytes())?;
        let count = events.len();
        let name = timeline.name;
        output::warn(format_args!("{count} events are in {name}; open it at ui.perfetto.dev"));
    }
    if *lost > 0 {
        output::warn(format_args!("{lost} older events were lost: the trace keeps the newest"));
    }
    if report.sdp_log_full {
        output::warn("SDP's log is full, so its older events were lost");
    }
    Ok(())
}

impl Destination {
    fn create(path: PathBuf) -> Result<Self> {
        let name = escape(&path.to_string_lossy());
        let file = File::create(path).with_context(|| format!("cannot create {name}"))?;
        Ok(Self { name, file })
    }

    fn write(&self, bytes: &[u8]) -> Result<()> {
        (&self.file).write_all(bytes).with_context(|| format!("cannot write to {}", self.name))
    }
}
