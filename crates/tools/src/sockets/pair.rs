//! Starts both ends of a socket test as child processes, and watches them.

use std::env;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Sender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

use super::Transport;
use super::end::{News, Role};
use super::link::{PATIENCE, Tally};
use crate::second_end::arguments_with;

/// How long an end gets to explain a stall, or its side of the other's failure.
const GRACE: Duration = Duration::from_secs(2);

/// `None` when the end's output has closed.
type Event = (Role, Option<News>);

struct End {
    child: Child,
    tally: Option<Tally>,
}

impl End {
    fn start(role: Role, port: u16, transport: Transport, events: Sender<Event>) -> Result<Self> {
        let flags = [format!("--socket-end={}", role.name()), format!("--socket-port={port}")];
        let mut child = Command::new(env::current_exe()?)
            .args(arguments_with(&flags)?)
            .env("SOFTIB_MODE", transport.mode())
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .spawn()
            .with_context(|| format!("cannot start the {}", role.name()))?;
        let output = BufReader::new(child.stdout.take().expect("it was piped"));
        thread::spawn(move || {
            let lines = output.lines().map_while(Result::ok);
            let news = lines.filter_map(|line| serde_json::from_str(&line).ok());
            news.map(Some).chain([None]).try_for_each(|news| events.send((role, news)))
        });
        Ok(Self { child, tally: None })
    }
}

impl Drop for End {
    fn drop(&mut self) {
        // Neither does anything to a child that has been waited for.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Runs the test on this process's command line. Returns the client's tally and the server's.
pub fn run(transport: Transport) -> Result<[Tally; 2]> {
    let (sender, events) = mpsc::channel();
    let mut ends = [None, Some(End::start(Role::Server, 0, transport, sender.clone())?)];
    let mut running = 1;
    let mut failures = Vec::new();
    let mut deadline = Instant::now() + PATIENCE + GRACE;

    while running > 0 {
        let limit = deadline.saturating_duration_since(Instant::now());
        let Ok((role, news)) = events.recv_timeout(limit) else { break };
        let end = ends[role as usize].as_mut().expect("only a started end has news");
        match news {
            Some(News::Listening(port)) => {
                let client = End::start(Role::Client, port, transport, sender.clone())?;
                ends[Role::Client as usize] = Some(client);
                running += 1;
            }
            Some(News::Progress) => {}
            Some(News::Done(tally)) => end.tally = Some(tally),
            Some(News::Failed(why)) => failures.push(format!("{}: {why}", role.name())),
            None => {
                running -= 1;
                let status = end.child.wait()?;
                if !status.success() || (end.tally.is_none() && failures.is_empty()) {
                    // A death explains whatever the other end saw.
                    failures.insert(0, format!("the {} died ({status})", role.name()));
                }
            }
        }
        deadline = match failures[..] {
            [] => Instant::now() + PATIENCE + GRACE,
            _ => deadline.min(Instant::now() + GRACE),
        };
    }

    if !failures.is_empty() {
        bail!(failures.join("; "));
    }
    match ends.map(|end| end?.tally) {
        [Some(client), Some(server)] if running == 0 => Ok([client, server]),
        _ => bail!("no progress for {} s", PATIENCE.as_secs()),
    }
}
