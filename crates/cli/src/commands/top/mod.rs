//! `softib top`. Threads wait for the daemon, the keys and signals, so that none holds up another.

mod rates;
mod screen;
mod sheets;
mod table;
#[cfg(test)]
mod tests;

use std::io::{self, IsTerminal};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::sys::signal::SigSet;
use nix::sys::signal::Signal::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use ratatui::Terminal;
use ratatui::backend::CrosstermBackend;
use ratatui::crossterm::event::{self, Event};
use softib_control::{Location, parse_time};

use crate::options::FabricOption;
use crate::output::Refusal;
use rates::Meter;
use screen::Screen;
use sheets::Snapshot;

const SHORTEST_INTERVAL: Duration = Duration::from_millis(50);
/// Between looks for a fabric, and before the first rates.
const SOON: Duration = Duration::from_millis(250);

#[derive(clap::Args)]
pub struct Args {
    /// The time between updates, such as 500ms; a bare number is seconds
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = parse_interval)]
    interval: Duration,

    #[command(flatten)]
    fabric: FabricOption,
}

enum News {
    Snapshot(Box<Snapshot>),
    /// With the reason, unless the fabric is simply not running.
    Absent(Option<String>),
    Input(Event),
    Quit,
}

fn parse_interval(text: &str) -> Result<Duration, String> {
    let unit = if text.parse::<f64>().is_ok() { "s" } else { "" };
    match parse_time(&format!("{text}{unit}"), Duration::from_secs(3600))? {
        interval if interval >= SHORTEST_INTERVAL => Ok(interval),
        _ => Err(format!("the shortest interval is {SHORTEST_INTERVAL:?}")),
    }
}

pub fn main(Args { interval, fabric }: Args) -> Result<()> {
    let location = fabric.resolve()?;
    if !io::stdin().is_terminal() || !io::stdout().is_terminal() {
        let hint = "top needs a terminal; `softib stat` prints the counters as text or JSON";
        return Err(Refusal::Usage(hint.into()).into());
    }
    // Before any thread starts, so that all of them inherit the mask.
    let endings: SigSet = [SIGHUP, SIGINT, SIGQUIT, SIGTERM].into_iter().collect();
    endings.thread_block()?;
    let outcome = ratatui::try_init().and_then(|mut terminal| {
        let outcome = run(&mut terminal, location, interval, endings);
        // Dropping it would panic if the terminal has gone, as it reports that on standard error.
        let _ = terminal.show_cursor();
        std::mem::forget(terminal);
        outcome
    });
    outcome.and(ratatui::try_restore()).context("cannot use the terminal")
}

fn run(
    terminal: &mut Terminal<CrosstermBackend<io::Stdout>>,
    location: Location,
    interval: Duration,
    endings: SigSet,
) -> io::Result<()> {
    let mut screen = Screen::new(&location.to_string());
    let (sender, news) = sync_channel(0);
    let keys = sender.clone();
    let signals = sender.clone();
    thread::spawn(move || watch(&location, interval, &sender));
    thread::spawn(move || {
        while event::read().is_ok_and(|event| keys.send(News::Input(event)).is_ok()) {}
        let _ = keys.send(News::Quit);
    });
    thread::spawn(move || {
        let _ = endings.wait();
        let _ = signals.send(News::Quit);
    });
    loop {
        terminal.draw(|frame| screen.draw(frame))?;
        match news.recv().unwrap_or(News::Quit) {
            News::Snapshot(snapshot) => screen.show(*snapshot),
            News::Absent(reason) => screen.lose_fabric(reason),
            News::Input(Event::Key(key)) if screen.press(key).is_break() => return Ok(()),
            News::Input(_) => {}
            News::Quit => return Ok(()),
        }
    }
}

/// Follows one daemon after another, until nobody listens.
fn watch(location: &Location, interval: Duration, sender: &SyncSender<News>) -> Option<()> {
    loop {
        let reason = match crate::daemon::open(location) {
            Ok(Some(mut daemon)) => {
                let mut meter = Meter::default();
                let mut pause = interval.min(SOON);
                while let Ok(status) = daemon.status() {
                    let snapshot = Snapshot::new(&status, &meter.measure(&status, Instant::now()));
                    sender.send(News::Snapshot(snapshot.into())).ok()?;
                    thread::sleep(std::mem::replace(&mut pause, interval));
                }
                None
            }
            Ok(None) => None,
            Err(failure) => Some(failure.to_string()),
        };
        sender.send(News::Absent(reason)).ok()?;
        thread::sleep(SOON);
    }
}
