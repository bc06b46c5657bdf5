//! What differs between executing in the requester's process and in the daemon.

use std::sync::Arc;

use softib_shm::{Buffer, CopyError, Direction, Firing, MappedShare, Transfer};
use softib_transport::{DropCause, LocalFault, Nak, Span};

use super::{DeferredWork, Halt};
use crate::fabric::{Bell, CqView, MemberId, index_of};

/// A place in the responder's memory.
#[derive(Clone, Copy)]
pub struct Peer<'a> {
    pub member: MemberId,
    pub address: u64,
    /// Whether the last byte must land last.
    pub ordered: bool,
    pub atomic: bool,
    /// Whether its pages serve whatever their protection is by now.
    pub pinned: bool,
    /// Whether the checks that allowed the copy still hold.
    pub allowed: &'a dyn Fn() -> bool,
}

#[derive(Clone, Copy, Debug)]
pub enum MoveError {
    /// This agent has no way to that memory, for now.
    OutOfReach,
    Requester,
    Responder(CopyError),
}

impl MoveError {
    /// `nak` is the responder's answer when its memory is missing.
    pub(super) fn halt(self, nak: Nak) -> Halt {
        match self {
            Self::OutOfReach => Halt::Needs(DeferredWork::Reach),
            Self::Requester => LocalFault::Memory.into(),
            Self::Responder(CopyError::Revoked) => Halt::Restart,
            Self::Responder(CopyError::Gone) => DropCause::NoSuchQp.into(),
            Self::Responder(CopyError::Unmapped | CopyError::Forbidden) => nak.into(),
        }
    }
}

pub trait Agent {
    /// Whether copying to or from this memory of the requester's is safe to try.
    fn pages_in(&self, _span: Span, _for_writing: bool) -> bool {
        true
    }

    /// The requester's memory itself, if this is its process.
    fn borrow(&self, _address: u64, _length: usize) -> Option<Buffer<'static>> {
        None
    }

    /// Shared pages of `member`'s that have some of these bytes, if this agent maps such.
    fn share(&self, _member: MemberId, _address: u64, _length: usize) -> Option<Arc<MappedShare>> {
        None
    }

    /// Copies to or from a share of `member`'s. False unless all was copied.
    fn copy_shared(
        &self,
        _share: &MappedShare,
        _member: MemberId,
        _transfer: Transfer<'_>,
        _allowed: impl Fn() -> bool,
    ) -> bool {
        false
    }

    /// Waits a few microseconds, if this agent has nothing else to do.
    fn let_receiver_catch_up(&self) {}

    /// Whether `condition` holds, or comes to within a few microseconds if this agent can wait.
    fn wait_briefly(&self, condition: impl Fn() -> bool) -> bool {
        condition()
    }

    /// Nanoseconds, for an agent whose copies are worth timing: one that needs no second copy.
    fn now(&self) -> Option<u64> {
        None
    }

    /// Fills `into` from the requester's memory.
    fn load(&mut self, address: u64, into: Buffer<'_>) -> Result<(), MoveError>;

    /// Writes `bytes` to the requester's memory.
    fn store(&mut self, address: u64, bytes: Buffer<'_>) -> Result<(), MoveError>;

    /// Copies between the agent's own memory and the responder's.
    fn exchange(
        &mut self,
        direction: Direction,
        here: Buffer<'_>,
        peer: Peer<'_>,
    ) -> Result<(), MoveError>;

    /// Copies between the requester's memory and the responder's.
    fn transfer(
        &mut self,
        direction: Direction,
        span: Span,
        peer: Peer<'_>,
    ) -> Result<(), MoveError>;

    /// Queues a CQ's event on its channel. False if that would have to wait.
    fn send_event(&mut self, channel: u32, cq: u32) -> bool;

    fn ring(&mut self, bell: Bell);
}

/// Sends the event, if any, for a completion that was just published.
#[inline(always)]
pub fn announce(agent: &mut impl Agent, cq: &CqView, solicited: bool) {
    if let Some(channel) = cq.config.channel {
        notify(agent, cq, channel, solicited);
    }
}

fn notify(agent: &mut impl Agent, cq: &CqView, channel: u32, solicited: bool) {
    let (notifier, handle) = (&cq.record.status.notifier, cq.config.handle);
    match notifier.trigger(solicited) {
        Firing::NotWanted => {}
        Firing::Mine(ticket) if agent.send_event(channel, handle) => notifier.fired(ticket),
        Firing::Mine(_) => agent.ring(Bell::EventUnsent(index_of(handle))),
        Firing::Underway(_) => agent.ring(Bell::EventUnderway(index_of(handle))),
    }
}
