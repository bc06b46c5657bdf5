//! Posting sends: each is executed at once if it can be, and queued if not.

use std::sync::Arc;

use softib_shm::atomic::Ordering::{Relaxed, Release, SeqCst};
use softib_shm::{Buffer, Holder, SpinGuard};
use softib_transport::{Fault, PostError, QpState, SendFlags, Sge};

use super::QueuePair;
use super::agent::OwnAgent;
use crate::execute::{Executor, Halt};
use crate::fabric::{Bell, Request, SendRing, SgeList, index_of};

pub(super) struct Sender {
    pub executor: Executor,
    pub ring: SendRing,
    pub tail: u32,
    /// Inline data of queued requests, which from here on is like any other buffer of ours.
    pub inline: Vec<u8>,
    /// Whether the QP is on its CQ's list of those to try again when polling.
    pub listed: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Mode {
    /// We hold the lease, and nothing has halted.
    Executing,
    /// We hold the lease, and the oldest request should get through later.
    Waiting,
    /// We hold the lease, and the oldest request is one for the daemon.
    Deferring,
    /// The daemon holds the lease.
    Queueing,
}

/// Holds the send queue for a list of requests.
pub struct SendPosting<'a> {
    qp: &'a Arc<QueuePair>,
    sender: SpinGuard<'a, Sender>,
    mode: Mode,
}

impl<'a> SendPosting<'a> {
    #[inline]
    pub(super) fn begin(qp: &'a Arc<QueuePair>, mut sender: SpinGuard<'a, Sender>) -> Self {
        let leased = qp.record.requester.lease.try_take(Holder::Owner);
        let current = sender.executor.refresh();
        let mode = match sender.executor.own().config.qp.state() {
            _ if !leased => Mode::Queueing,
            _ if !current => Mode::Waiting,
            QpState::Rts => Mode::Executing,
            _ => Mode::Deferring,
        };
        let mut posting = Self { qp, sender, mode };
        if posting.queued() > 0 {
            posting.run_queued();
        }
        posting
    }

    #[inline]
    fn queued(&self) -> u32 {
        self.sender.tail.wrapping_sub(self.qp.record.requester.head.load(Relaxed))
    }

    #[inline(never)]
    fn run_queued(&mut self) {
        let requester = &*self.qp.record.requester;
        requester.heartbeat.store(requester.heartbeat.load(Relaxed).wrapping_add(1), Relaxed);
        while self.mode == Mode::Executing && self.queued() > 0 {
            let mut list = SgeList::new();
            match self.sender.ring.read(requester.head.load(Relaxed), &mut list) {
                Some(request) if self.queued() <= self.qp.capacities.send_depth => {
                    self.run(&request, &list)
                }
                _ => self.mode = Mode::Deferring,
            }
        }
    }

    #[inline(never)]
    fn run(&mut self, request: &Request, list: &[Sge]) {
        let executor = &mut self.sender.executor;
        if let Err(halt) = executor.run(&mut OwnAgent(self.qp.session), request, list) {
            let patient = executor.own().config.qp.attributes.waits_for_receives();
            self.mode = match halt {
                Halt::Restart | Halt::Wait(_) => Mode::Waiting,
                Halt::Fault(Fault::ReceiverNotReady(_)) if patient => Mode::Waiting,
                Halt::Fault(_) | Halt::Needs(_) => Mode::Deferring,
            };
        }
    }

    /// What [`Self::post`] would say to a request, if `before` others were posted first.
    #[inline]
    pub fn check(&self, request: &Request, list: &[Sge], before: u32) -> Result<(), PostError> {
        let (qp, capacities) = (&self.sender.executor.own().config.qp, &self.qp.capacities);
        if !qp.state().accepts_sends() {
            return Err(PostError::State(qp.state()));
        }
        if !request.opcode.is_allowed_on(qp.qp_type) {
            return Err(PostError::Opcode);
        }
        if list.len() > capacities.send_sges as usize {
            return Err(PostError::TooManySges);
        }
        if request.flags.contains(SendFlags::INLINE)
            && Sge::total_length(list) > capacities.inline_bytes.into()
        {
            return Err(PostError::TooMuchInline);
        }
        let unpolled = self.sender.tail.wrapping_sub(self.qp.retired.load(Relaxed));
        if unpolled.saturating_add(before) >= capacities.send_depth {
            return Err(PostError::Full);
        }
        Ok(())
    }

    /// # Safety
    /// Inline data must be readable. Registered memory that `list` names must be ours to read, or
    /// for a READ or an atomic to write, until the request completes.
    #[inline]
    pub unsafe fn post(&mut self, request: &Request, list: &[Sge]) -> Result<(), PostError> {
        self.check(request, list, 0)?;
        let position = self.sender.tail;
        if self.mode == Mode::Executing {
            self.run(request, list);
        }
        if self.mode != Mode::Executing {
            // SAFETY: the caller's promise.
            unsafe { self.enqueue(position, request, list) };
        }
        self.sender.tail = position.wrapping_add(1);
        self.qp.record.requester.tail.store(self.sender.tail, Release);
        Ok(())
    }

    /// # Safety
    /// Inline data must be readable.
    unsafe fn enqueue(&mut self, position: u32, request: &Request, list: &[Sge]) {
        let sender = &mut *self.sender;
        if !request.flags.contains(SendFlags::INLINE) {
            return sender.ring.write(position, request, list);
        }
        let room = self.qp.capacities.inline_bytes as usize;
        let slot = position as usize % (self.qp.capacities.send_depth as usize).next_power_of_two();
        let copy = Buffer::from(&mut sender.inline[slot * room..][..room]);
        let mut rest = copy;
        for sge in list.iter().filter(|sge| sge.length > 0) {
            // SAFETY: the caller's promise.
            let data = unsafe { Buffer::at(sge.address, sge.length as usize) };
            rest.split_off(data.length()).copy_from(data);
        }
        let whole = Sge { address: copy.address(), length: (room - rest.length()) as u32, key: 0 };
        sender.ring.write(position, request, &[whole]);
    }

    /// Sees to it that queued requests are tried again: by our own polls, which is quicker, and by
    /// the daemon, which is certain.
    #[cold]
    fn leave_queued(&mut self) {
        let requester = &*self.qp.record.requester;
        match self.mode {
            Mode::Deferring => requester.lease.hand_to_daemon(),
            Mode::Executing | Mode::Waiting => requester.lease.release(),
            Mode::Queueing => {}
        }
        if requester.watched.swap(1, SeqCst) == 0 || self.mode == Mode::Deferring {
            self.qp.session.ring(Bell::Sends(index_of(self.qp.number)));
        }
        if !self.sender.listed && self.sender.executor.own().config.qp.state() == QpState::Rts {
            self.sender.listed = true;
            self.qp.send_cq.retry_when_polled(self.qp.clone());
        }
    }
}

impl Drop for SendPosting<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.queued() > 0 {
            self.leave_queued();
        } else if self.mode != Mode::Queueing {
            self.qp.record.requester.lease.release();
        }
    }
}
