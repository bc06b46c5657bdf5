//! `bw`: the client keeps a send queue full of WRITEs, SENDs or READs.
//!
//! Message `n` moves slot `n % slots` to the same slot at the other end. The end that got the
//! data checks every slot once the clock has stopped.

use std::collections::VecDeque;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use softib_abi::ibv_wc;

use crate::channel::Message;
use crate::pattern;
use crate::plan::{Operation, Step};
use crate::report::Meter;
use crate::session::{Receives, Session};
use crate::verbs::{Endpoint, Request, Span};

const BATCH: usize = 64;

/// Runs the client's end of a step of `bw`.
pub fn drive(
    session: &mut Session,
    operation: Operation,
    step: Step,
    meter: &mut Meter,
) -> Result<()> {
    let is_sink = operation == Operation::Read;
    prepare(&mut session.endpoint, step, is_sink);

    let depth = u64::from(session.endpoint.shape().send_depth);
    // Few completions, but enough to refill the queue well before it runs dry.
    let signal_every = (depth / 4).clamp(1, 32);
    let mut signaled_at = VecDeque::new();
    let mut slots = (0..step.slots).cycle();
    let mut batch = [ibv_wc::default(); BATCH];
    let mut posted = 0;
    let mut completed = 0;
    let mut next_signal = signal_every;

    meter.start();
    while completed < step.count {
        let room = step.count.min(completed + depth) - posted;
        for slot in slots.by_ref().take(room as usize) {
            posted += 1;
            let signaled = posted == next_signal.min(step.count);
            if signaled {
                next_signal += signal_every;
                signaled_at.push_back((posted, Instant::now()));
            }
            let span = Span::slot(slot, step.size);
            session.endpoint.post_send(0, Request { id: posted, operation, span, signaled })?;
        }
        let completions = session.wait(&mut batch)?;
        let now = Instant::now();
        for wc in completions {
            let (id, started) = signaled_at.pop_front().context("a request completed twice")?;
            ensure!(wc.wr_id == id, "request {} completed when {id} was due", wc.wr_id);
            meter.record(now - started);
            completed = id;
        }
        meter.advance(completed);
    }
    meter.stop();

    if is_sink {
        verify(&mut session.endpoint, step)?;
    }
    // Where the server is the sink, its answer vouches for these.
    meter.verified_bytes += u64::from(step.slots) * u64::from(step.size);
    Ok(())
}

/// Runs the server's end of a step of `bw`.
pub fn serve(session: &mut Session, operation: Operation, step: Step) -> Result<()> {
    let is_sink = operation != Operation::Read;
    prepare(&mut session.endpoint, step, is_sink);
    if operation == Operation::Send {
        receive_all(session, step)?;
    } else {
        session.channel.send(&Message::Ready)?;
    }
    session.channel.expect(&Message::Done)?;
    if is_sink { verify(&mut session.endpoint, step) } else { Ok(()) }
}

fn receive_all(session: &mut Session, step: Step) -> Result<()> {
    let mut receives = Receives::new(step);
    let mut slots = (0..step.slots).cycle();
    for slot in slots.by_ref().take(session.endpoint.shape().receive_depth as usize) {
        receives.offer(&mut session.endpoint, slot)?;
    }
    session.channel.send(&Message::Ready)?;

    let mut batch = [ibv_wc::default(); BATCH];
    let mut received = 0;
    while received < step.count {
        for (wc, slot) in session.wait(&mut batch)?.iter().zip(&mut slots) {
            receives.filled(wc)?;
            receives.offer(&mut session.endpoint, slot)?;
            received += 1;
        }
    }
    Ok(())
}

/// Each slot, with the number of its pattern.
fn patterns(step: Step) -> impl Iterator<Item = (Span, u64)> {
    (0..step.slots).map(move |slot| (Span::slot(slot, step.size), step.first + u64::from(slot)))
}

fn prepare(endpoint: &mut Endpoint, step: Step, is_sink: bool) {
    for (span, message) in patterns(step) {
        let bytes = endpoint.bytes(span);
        if is_sink { bytes.fill(0) } else { pattern::fill(bytes, message) }
    }
}

fn verify(endpoint: &mut Endpoint, step: Step) -> Result<()> {
    patterns(step).try_for_each(|(span, message)| pattern::check(endpoint.bytes(span), message))
}
