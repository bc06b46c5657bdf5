//! Records for a while, and leaves the switches as they were.

use std::ffi::OsString;
use std::process::{Command, ExitStatus};
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::signal::SigSet;
use nix::sys::signal::Signal::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::Deserialize;
use softib_adapter::fabric::timestamp;
use softib_control::{Call, Connection, Location, SdpQuery, TraceEvent, TraceLog};

use super::fetch;
use crate::{environment, output, signals};

struct Recording {
    start: u64,
    /// The events from before the start, whether kept or lost.
    earlier_events: u64,
    was_on: bool,
    sdp_was_on: bool,
}

/// A signal ends the wait early, and the events so far are still given.
pub fn for_time(daemon: &mut Connection, duration: Duration, clear: bool) -> Result<TraceLog> {
    let held: SigSet = [SIGHUP, SIGINT, SIGQUIT, SIGTERM].into_iter().collect();
    held.thread_block()?;
    let signals = SignalFd::with_flags(&held, SfdFlags::SFD_NONBLOCK)?;
    let limit = Timespec::try_from(duration)?;
    let recording = Recording::start(daemon)?;
    // The daemon's socket becomes readable only when it closes.
    let mut sources = [PollFd::new(&signals, PollFlags::IN), PollFd::new(daemon, PollFlags::IN)];
    let waited = rustix::io::retry_on_intr(|| poll(&mut sources, Some(&limit)));
    let log = recording.finish(daemon, clear);
    while signals.read_signal()?.is_some() {}
    held.thread_unblock()?;
    waited?;
    log
}

/// The open connection keeps the daemon, and with it the events, until the program has ended.
pub fn of_program(
    daemon: &mut Connection,
    location: &Location,
    words: &[OsString],
    clear: bool,
) -> Result<(ExitStatus, Result<TraceLog>)> {
    let mut command = Command::new(environment::executable()?);
    command.args(["run", &format!("--fabric={location}"), "--"]).args(words);
    signals::pass_on_sigpipe(&mut command);
    let mask = SigSet::thread_get_mask()?;
    let forwarder = signals::Forwarder::new(&mut command).context("cannot forward signals")?;
    let recording = Recording::start(daemon)?;
    let status = command.spawn().and_then(|child| forwarder.wait(child, None));
    let log = recording.finish(daemon, clear);
    // Ctrl-C has to stop a long listing.
    mask.thread_set_mask()?;
    Ok((status.context("cannot run the program")?, log))
}

impl Recording {
    fn start(daemon: &mut Connection) -> Result<Self> {
        let sdp_was_on = switch_sdp(daemon, None)?;
        let start = timestamp();
        let before = fetch(daemon, None, false)?;
        let kept = before.events.partition_point(|event| event.time_ns < start);
        let earlier_events = before.lost + counted(&before.events[..kept]);
        fetch(daemon, Some(true), false)?;
        Ok(Self { start, earlier_events, was_on: before.on, sdp_was_on })
    }

    fn finish(self, daemon: &mut Connection, clear: bool) -> Result<TraceLog> {
        let mut log = fetch(daemon, None, clear).context("the trace is lost")?;
        if log.on {
            log.on = fetch(daemon, Some(self.was_on), clear)?.on;
            if self.sdp_was_on != self.was_on {
                switch_sdp(daemon, Some(self.sdp_was_on))?;
            }
        } else {
            output::warn("the trace ends early: another `softib trace` has switched it off");
        }
        let earlier = log.events.partition_point(|event| event.time_ns < self.start);
        let earlier_kept = counted(&log.events[..earlier]);
        log.events.drain(..earlier);
        // Only the losses of this recording matter.
        log.lost = (log.lost + earlier_kept).saturating_sub(self.earlier_events);
        Ok(log)
    }
}

/// Those of the logs whose losses are counted.
fn counted(events: &[TraceEvent]) -> u64 {
    events.iter().filter(|event| event.category != "sdp").count() as u64
}

/// Gives whether SDP's log, which `--sdp` can switch alone, is on afterwards.
fn switch_sdp(daemon: &mut Connection, switch: Option<bool>) -> Result<bool> {
    #[derive(Deserialize)]
    struct Log {
        on: bool,
    }
    let query = SdpQuery::Trace { json: true, clear: false, switch };
    Ok(serde_json::from_slice::<Log>(&daemon.fetch(&Call::QuerySdp(query))?)?.on)
}
