//! A ping-pong on every connection at once. Each end checks every byte that it receives.

use std::thread;

use anyhow::{Context, Result, ensure};
use softib_abi::{IBV_WC_SUCCESS, ibv_wc};

use super::end::End;
use super::{Side, Storm};
use crate::pattern;
use crate::session::{self, CHECK_PERIOD};
use crate::verbs::cm::{Connections, Half};

const BATCH: usize = 64;

/// How far one end of a connection has got.
#[derive(Clone, Default)]
struct Tally {
    sending: bool,
    sent: u32,
    received: u32,
}

struct Exchange {
    storm: Storm,
    side: Side,
    tallies: Vec<Tally>,
    unfinished: u32,
    verified_bytes: u64,
}

/// Returns how many bytes this end has verified.
pub fn exchange(end: &mut End, side: Side) -> Result<u64> {
    let storm = end.storm;
    let total = end.storm.connections;
    let tallies = vec![Tally::default(); total as usize];
    let mut exchange = Exchange { storm, side, tallies, unfinished: total, verified_bytes: 0 };
    end.for_each(|all, connection| exchange.send_if_due(all, connection))?;

    let spins = session::spins();
    let mut batch = [ibv_wc::default(); BATCH];
    while exchange.unfinished > 0 {
        let count = wait(end, spins, &mut batch).with_context(|| {
            format!("{} of {total} connections are unfinished", exchange.unfinished)
        })?;
        for wc in &batch[..count] {
            let (connection, half) = end.connections.pool().buffer_of(wc)?;
            let done = exchange.complete(&mut end.connections, connection, half, wc);
            end.about(connection, done)?;
        }
        end.watch.progress()?;
    }
    Ok(exchange.verified_bytes)
}

fn wait(end: &mut End, spins: u32, batch: &mut [ibv_wc]) -> Result<usize> {
    let mut next_check = CHECK_PERIOD;
    loop {
        for _ in 0..spins {
            if let count @ 1.. = end.connections.pool().poll(batch)? {
                return Ok(count);
            }
        }
        // The peer may be waiting for this very core.
        thread::yield_now();
        if end.watch.idle() >= next_check {
            if let Some(event) = end.connections.events.take()? {
                return Err(end.unexpected(&event));
            }
            end.watch.check()?;
            next_check = end.watch.idle() + CHECK_PERIOD;
        }
    }
}

impl Exchange {
    fn complete(
        &mut self,
        all: &mut Connections,
        connection: u32,
        half: Half,
        wc: &ibv_wc,
    ) -> Result<()> {
        let Storm { messages, size, .. } = self.storm;
        let what = if half == Half::Send { "send" } else { "receive" };
        ensure!(wc.status == IBV_WC_SUCCESS, "a {what} failed: {}", all.pool().status(wc));
        let tally = &mut self.tallies[connection as usize];
        let posted = if half == Half::Send { tally.sending } else { tally.received < messages };
        ensure!(posted, "a {what} completed twice");

        if half == Half::Send {
            tally.sending = false;
            tally.sent += 1;
        } else {
            ensure!(
                wc.byte_len == size,
                "a {size}-byte message arrived with {} bytes",
                wc.byte_len
            );
            let buffer = all.pool().bytes(connection, half);
            pattern::check(
                buffer,
                number(self.storm, self.side.other(), connection, tally.received),
            )?;
            buffer.fill(0);
            self.verified_bytes += u64::from(size);
            tally.received += 1;
            // Before the send that prompts the next message, so that a receive always awaits it.
            if tally.received < messages {
                all.post(connection, half)?;
            }
        }
        if (tally.sent, tally.received) == (messages, messages) {
            self.unfinished -= 1;
        }
        self.send_if_due(all, connection)
    }

    fn send_if_due(&mut self, all: &mut Connections, connection: u32) -> Result<()> {
        let tally = &mut self.tallies[connection as usize];
        let our_turn = match self.side {
            Side::Client => tally.received == tally.sent,
            Side::Server => tally.received > tally.sent,
        };
        if our_turn && !tally.sending && tally.sent < self.storm.messages {
            let message = number(self.storm, self.side, connection, tally.sent);
            pattern::fill(all.pool().bytes(connection, Half::Send), message);
            all.post(connection, Half::Send)?;
            tally.sending = true;
        }
        Ok(())
    }
}

/// No two messages of a run share a pattern, so one on the wrong connection is caught.
fn number(storm: Storm, from: Side, connection: u32, index: u32) -> u64 {
    (2 * u64::from(connection) + from as u64) * u64::from(storm.messages) + u64::from(index)
}
