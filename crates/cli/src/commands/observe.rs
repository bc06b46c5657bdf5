//! `softib stat` and `softib trace`.

use anyhow::{Context, Result};
use softib_adapter::control::{Call, Connection, SdpQuery};

use crate::options::FabricOption;
use crate::output;

#[derive(clap::Args)]
pub struct Subject {
    /// Of SDP connections
    #[arg(long, required = true)]
    sdp: bool,

    /// Print one JSON object
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    fabric: FabricOption,
}

#[derive(clap::Args)]
pub struct StatArgs {
    #[command(flatten)]
    subject: Subject,

    /// Count from zero again, after printing
    #[arg(long)]
    reset: bool,
}

#[derive(clap::Args)]
pub struct TraceArgs {
    #[command(flatten)]
    subject: Subject,

    /// Start recording
    #[arg(long, conflicts_with = "off")]
    on: bool,

    /// Stop recording
    #[arg(long)]
    off: bool,

    /// Forget the events, after printing
    #[arg(long)]
    reset: bool,
}

fn ask(subject: Subject, query: SdpQuery) -> Result<Vec<u8>> {
    let location = subject.fabric.resolve()?;
    let stopped = || {
        format!(
            "fabric {location} is not running; `softib up` keeps it, and its figures, between programs"
        )
    };
    Ok(Connection::open(&location)?.with_context(stopped)?.fetch(&Call::QuerySdp(query))?)
}

pub fn stat(StatArgs { subject, reset }: StatArgs) -> Result<()> {
    let query = SdpQuery::Statistics { json: subject.json, reset };
    output::print(ask(subject, query)?)
}

pub fn trace(TraceArgs { subject, on, off, reset }: TraceArgs) -> Result<()> {
    let (json, switch) = (subject.json, (on || off).then_some(on));
    let events = ask(subject, SdpQuery::Trace { json, clear: reset, switch })?;
    match switch.filter(|_| !json) {
        Some(on) => output::print(format!("SDP tracing is {}.\n", if on { "on" } else { "off" })),
        None => output::print(events),
    }
}
