//! Giving lent sockets back.
//!
//! With SO_LINGER the last close waits for the peer, which the event loop must not, so a thread
//! closes such a socket. A holder's own close must come after that, if it is to be the last one. So
//! the loan seems to last, and processes hear that their messages are handled, only once it is
//! closed.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::mpsc::{self, Receiver, TryRecvError};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use rustix::net::sockopt::socket_linger;

use super::kept::Parts;
use super::process::{Process, ProcessId};
use crate::timers::{Timer, Timers};

/// For a close that SO_LINGER does not hold up after all.
const CLOSE_PATIENCE: Duration = Duration::from_millis(1);
const LOOK_PERIOD: Duration = Duration::from_micros(50);
const CLOSER_STACK: usize = 64 << 10;

/// A close that a thread is making, and that a holder of the socket may be waiting for.
pub struct Closing {
    parts: Rc<Parts>,
    /// Disconnected once the socket is closed.
    closer: Receiver<()>,
}

/// Closes a socket and ends its loan. If that `is_awaited` and takes a thread, it ends later.
pub fn give_back(parts: &Rc<Parts>, socket: OwnedFd, is_awaited: bool) -> Option<Closing> {
    let serial = parts.serial.0;
    if let Ok(Some(time)) = socket_linger(&socket)
        && !time.is_zero()
    {
        let (closed, closer) = mpsc::channel::<()>();
        let thread = std::thread::Builder::new().stack_size(CLOSER_STACK);
        let _ = thread.spawn(move || drop((socket, closed)));
        if is_awaited {
            // It now looks like an earlier link's loan: a writer lends again, and a closer waits.
            let _ = parts.end().loan.compare_exchange(serial, !serial, SeqCst, Relaxed);
            return Some(Closing { parts: parts.clone(), closer });
        }
    } else {
        drop(socket);
    }
    parts.end().end_loan(serial);
    None
}

enum Step {
    /// Wait for this close, until this time.
    Close(Closing, Instant),
    /// Tell a process that so many more of its messages are handled.
    Acknowledge(ProcessId, u32),
}

/// The closes under way, and the acknowledgements that must follow them, the earliest first.
#[derive(Default)]
pub struct Returns(VecDeque<Step>);

impl Returns {
    pub fn await_close(&mut self, timers: &mut Timers, closing: Closing) {
        self.0.push_back(Step::Close(closing, timers.now() + CLOSE_PATIENCE));
        timers.set(Timer::SdpReturns, LOOK_PERIOD);
    }

    /// Tells a process that `count` more messages are handled, once the closes so far have ended.
    pub fn acknowledge(&mut self, id: ProcessId, process: &Process, count: u32) {
        if self.0.is_empty() {
            process.ledger.add_handled(count);
        } else {
            self.0.push_back(Step::Acknowledge(id, count));
        }
    }

    /// Takes the steps that are due.
    pub fn advance(&mut self, timers: &mut Timers, processes: &FxHashMap<ProcessId, Process>) {
        while let Some(step) = self.0.front() {
            match step {
                Step::Close(Closing { parts, closer }, until) => {
                    if closer.try_recv() == Err(TryRecvError::Empty) && timers.now() < *until {
                        return timers.set(Timer::SdpReturns, LOOK_PERIOD);
                    }
                    parts.end().end_loan(!parts.serial.0);
                }
                Step::Acknowledge(id, count) => {
                    if let Some(process) = processes.get(id) {
                        process.ledger.add_handled(*count);
                    }
                }
            }
            self.0.pop_front();
        }
    }
}
