//! `lat` and `srq`: each queue pair keeps one message going to the server and back.
//!
//! The server sends from the buffer that it received into. So the client's check, made after it
//! has stopped the clock, covers every byte in both directions.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use softib_abi::{IBV_WC_RECV, ibv_wc};

use crate::channel::Message;
use crate::pattern;
use crate::plan::{Operation, Step};
use crate::report::Meter;
use crate::session::{Receives, Session};
use crate::verbs::{Endpoint, Request, Span};

const BATCH: usize = 16;

/// The client's view of one queue pair. Its next message waits until both halves are over.
#[derive(Clone, Default)]
struct Exchange {
    sending: bool,
    /// The pattern and starting time of the message whose echo is due.
    awaited: Option<(u64, Instant)>,
}

/// The first slots are the queue pairs' own, to send from; the rest are for receives.
pub fn drive(session: &mut Session, step: Step, meter: &mut Meter) -> Result<()> {
    let qps = session.endpoint.shape().qps;
    let mut receives = Receives::new(step);
    for slot in qps..step.slots {
        session.endpoint.bytes(Span::slot(slot, step.size)).fill(0);
        receives.offer(&mut session.endpoint, slot)?;
    }

    let mut messages = step.first..step.first + step.count;
    let mut start_next = |endpoint: &mut Endpoint, qp: u32| -> Result<Exchange> {
        let Some(message) = messages.next() else { return Ok(Exchange::default()) };
        let span = Span::slot(qp, step.size);
        pattern::fill(endpoint.bytes(span), message);
        let started = Instant::now();
        endpoint.post_send(qp, send(qp, span))?;
        Ok(Exchange { sending: true, awaited: Some((message, started)) })
    };

    meter.start();
    let exchanges = (0..qps).map(|qp| start_next(&mut session.endpoint, qp));
    let mut exchanges = exchanges.collect::<Result<Vec<_>>>()?;
    let mut batch = [ibv_wc::default(); BATCH];
    let mut finished = 0;
    while finished < step.count {
        let completions = session.wait(&mut batch)?;
        let now = Instant::now();
        let endpoint = &mut session.endpoint;
        for wc in completions {
            let qp = endpoint.qp_of(wc)?;
            let exchange = &mut exchanges[qp as usize];
            if wc.opcode == IBV_WC_RECV {
                let (message, started) = exchange.awaited.take().context("an echo came twice")?;
                meter.record((now - started) / 2);
                let slot = receives.filled(wc)?;
                let echo = endpoint.bytes(Span::slot(slot, step.size));
                pattern::check(echo, message)?;
                echo.fill(0);
                meter.verified_bytes += u64::from(step.size);
                receives.offer(endpoint, slot)?;
            } else {
                ensure!(exchange.sending, "a send completed twice");
                exchange.sending = false;
            }
            if !exchange.sending && exchange.awaited.is_none() {
                finished += 1;
                meter.advance(finished);
                *exchange = start_next(endpoint, qp)?;
            }
        }
    }
    meter.stop();
    Ok(())
}

/// The slots that one of the server's queue pairs holds. With two for each, none runs short.
#[derive(Clone, Default)]
struct Held {
    sending: Option<u32>,
    /// A message can arrive before the completion of the echo that prompted it.
    waiting: Option<u32>,
}

/// Sends each message of a step back.
pub fn serve(session: &mut Session, step: Step) -> Result<()> {
    let mut receives = Receives::new(step);
    (0..step.slots).try_for_each(|slot| receives.offer(&mut session.endpoint, slot))?;
    session.channel.send(&Message::Ready)?;

    let mut held = vec![Held::default(); session.endpoint.shape().qps as usize];
    let mut batch = [ibv_wc::default(); BATCH];
    let mut echoed = 0;
    while echoed < step.count {
        for wc in session.wait(&mut batch)? {
            let endpoint = &mut session.endpoint;
            let qp = endpoint.qp_of(wc)?;
            let held = &mut held[qp as usize];
            if wc.opcode == IBV_WC_RECV {
                let earlier = held.waiting.replace(receives.filled(wc)?);
                ensure!(earlier.is_none(), "a message came twice");
            } else {
                receives.offer(endpoint, held.sending.take().context("a send completed twice")?)?;
                echoed += 1;
            }
            if let (None, Some(slot)) = (held.sending, held.waiting) {
                endpoint.post_send(qp, send(slot, Span::slot(slot, step.size)))?;
                *held = Held { sending: Some(slot), waiting: None };
            }
        }
    }
    session.channel.expect(&Message::Done)
}

fn send(slot: u32, span: Span) -> Request {
    Request { id: slot.into(), operation: Operation::Send, span, signaled: true }
}
