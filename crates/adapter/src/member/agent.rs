//! Executing requests in the process that posted them.

use std::sync::Arc;

use rustix::mm::Advice;
use softib_shm::{Buffer, CopyError, Direction, MappedShare, Transfer};
use softib_transport::Span;

use super::Session;
use crate::execute::{Agent, MoveError, Peer};
use crate::fabric::{Bell, DISPLACED, MemberId, timestamp};

/// Less than this is not worth cutting out of a copy that needs system calls for its ends.
const SHORTEST_SHARED_PART: usize = 32 << 10;

pub(super) struct OwnAgent(pub &'static Session);

/// Memory of this process that a request names.
#[inline]
pub(super) fn own_buffer(address: u64, length: usize) -> Result<Buffer<'static>, MoveError> {
    if address & DISPLACED != 0 {
        return Err(MoveError::OutOfReach);
    }
    // SAFETY: the address has passed a key check, or is inline data. Whoever posted the request
    // vouched for such memory until the request completes.
    Ok(unsafe { Buffer::at(address, length) })
}

/// Faults in the pages of this process that hold these bytes. Kernels before 5.14 give EINVAL.
pub fn page_in(address: u64, length: u64, for_writing: bool) -> rustix::io::Result<()> {
    let offset = address % rustix::param::page_size() as u64;
    let advice = if for_writing { Advice::LinuxPopulateWrite } else { Advice::LinuxPopulateRead };
    // SAFETY: this advice changes no contents.
    unsafe {
        rustix::mm::madvise((address - offset) as _, length.saturating_add(offset) as usize, advice)
    }
}

impl OwnAgent {
    fn copy_by_kernel(&self, transfer: Transfer<'_>, peer: Peer<'_>) -> Result<(), MoveError> {
        if transfer.own.length() == 0 {
            return Ok(());
        }
        let session = self.0;
        let memory = session.peer(peer.member).ok_or(MoveError::OutOfReach)?;
        let subject = u64::from(peer.member.0) | if peer.atomic { MemberId::ATOMIC } else { 0 };
        match session.gates.with(super::thread_id(session), subject, |gate| {
            let way = if peer.pinned { memory.for_pinned(transfer.own.length()) } else { &memory };
            way.copy(transfer, gate, peer.allowed)
        }) {
            Some(Ok(())) => Ok(()),
            // Only the daemon can tell whether the process is gone, or just its main thread.
            Some(Err(CopyError::Forbidden | CopyError::Gone)) => {
                session.set_peer(peer.member, None);
                Err(MoveError::OutOfReach)
            }
            // The kernel does not say at which end; the daemon's two copies will.
            None | Some(Err(CopyError::Unmapped)) => Err(MoveError::OutOfReach),
            Some(Err(error)) => Err(MoveError::Responder(error)),
        }
    }
}

impl Agent for OwnAgent {
    fn pages_in(&self, span: Span, for_writing: bool) -> bool {
        page_in(span.address, span.length.into(), for_writing).is_ok()
    }

    #[inline(always)]
    fn borrow(&self, address: u64, length: usize) -> Option<Buffer<'static>> {
        own_buffer(address, length).ok()
    }

    fn let_receiver_catch_up(&self) {
        super::moderation::let_receiver_catch_up();
    }

    fn wait_briefly(&self, condition: impl Fn() -> bool) -> bool {
        super::moderation::wait_briefly(condition)
    }

    fn now(&self) -> Option<u64> {
        Some(timestamp())
    }

    fn share(&self, member: MemberId, address: u64, length: usize) -> Option<Arc<MappedShare>> {
        self.0.share_of(member, address, length)
    }

    #[inline(always)]
    fn copy_shared(
        &self,
        share: &MappedShare,
        member: MemberId,
        transfer: Transfer<'_>,
        allowed: impl Fn() -> bool,
    ) -> bool {
        let (thread, subject) = (super::thread_id(self.0), member.0.into());
        self.0.gates.with(thread, subject, |gate| share.copy(transfer, gate, allowed))
            == Some(Ok(()))
    }

    #[inline]
    fn load(&mut self, address: u64, into: Buffer<'_>) -> Result<(), MoveError> {
        own_buffer(address, into.length()).map(|own| into.copy_from(own))
    }

    fn store(&mut self, address: u64, bytes: Buffer<'_>) -> Result<(), MoveError> {
        own_buffer(address, bytes.length()).map(|own| own.copy_from(bytes))
    }

    fn exchange(
        &mut self,
        direction: Direction,
        here: Buffer<'_>,
        peer: Peer<'_>,
    ) -> Result<(), MoveError> {
        if peer.address & DISPLACED != 0 {
            return Err(MoveError::OutOfReach);
        }
        let whole =
            Transfer { direction, own: here, peer_address: peer.address, ordered: peer.ordered };
        if peer.atomic {
            return self.copy_by_kernel(whole, peer);
        }
        let Some(share) = self.share(peer.member, peer.address, here.length()) else {
            return self.copy_by_kernel(whole, peer);
        };
        let [head, middle, tail] = whole.cut(share.range());
        if middle.own.length() < here.length().min(SHORTEST_SHARED_PART) {
            return self.copy_by_kernel(whole, peer);
        }
        self.copy_by_kernel(head, peer)?;
        if !self.copy_shared(&share, peer.member, middle, peer.allowed) {
            self.copy_by_kernel(middle, peer)?;
        }
        self.copy_by_kernel(tail, peer)
    }

    fn transfer(
        &mut self,
        direction: Direction,
        span: Span,
        peer: Peer<'_>,
    ) -> Result<(), MoveError> {
        self.exchange(direction, own_buffer(span.address, span.length as usize)?, peer)
    }

    fn send_event(&mut self, channel: u32, cq: u32) -> bool {
        self.0.send_event(channel, cq)
    }

    fn ring(&mut self, bell: Bell) {
        self.0.ring(bell);
    }
}
