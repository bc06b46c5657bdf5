//! The commonest requests, without loops or lists: a SEND from one buffer into one buffer, and a
//! WRITE from one buffer to shared pages.
//!
//! They apply the same checks and take the same steps as [`Attempt`](super::attempt::Attempt),
//! but report nothing: at the first thing that is not plain sailing they stop, and the general
//! path goes on from there.

use softib_shm::atomic::Ordering::Relaxed;
use softib_shm::receive_ring::PostedReceive;
use softib_shm::{Buffer, Direction, Transfer};
use softib_transport::{Access, KeyUser, Opcode, QueuePair, SendFlags, Sge, Span};

use super::order::{LONGEST_SEARCH, ensure_landing};
use super::passage::SHORTEST_CHOSEN;
use super::route::Route;
use super::{Agent, Executor, Halt, announce, segment_of};
use crate::fabric::{Cqe, DISPLACED, Fabric, Note, Progress, Side, Unplaced, Wqe, unpack_sge};

const LONG_BACKLOG: u32 = 64;

impl Executor {
    /// The length of the request, if it was executed.
    #[inline(always)]
    pub(super) fn express(
        &mut self,
        agent: &mut impl Agent,
        wqe: &Wqe,
        list: &[Sge],
    ) -> Option<u32> {
        require(self.record.requester.progress() == Progress::Fresh)?;
        match (list, wqe.opcode) {
            (&[sge], Opcode::Send | Opcode::SendWithImmediate) => {
                self.express_send(agent, wqe, sge)
            }
            (&[sge], Opcode::Write) => {
                self.express_write(agent, wqe.flags, sge, wqe.remote(sge.length))
            }
            _ => None,
        }
    }

    #[inline(always)]
    fn express_send(&mut self, agent: &mut impl Agent, wqe: &Wqe, sge: Sge) -> Option<u32> {
        let (qp, requester, fabric) = (&self.own.config.qp, &*self.record.requester, self.fabric);
        let route = self.route.as_deref_mut()?;
        require(sge.length.wrapping_sub(1) < route.express_limit.min(SHORTEST_CHOSEN - 1))?;
        require(requester.held.load(Relaxed) == 0 && route.is_current())?;
        require(!requester.sends_directly())?;

        let payload = route.payload(fabric, agent, qp, wqe, sge)?;
        let offer = match route.receives.ring.peek() {
            Ok(offer) => offer,
            Err(_) => route.await_offer(agent)?,
        };
        let (peer, segment) = (&route.config.qp, segment_of(qp, requester, wqe, sge.length));
        peer.check_sequence(&segment, route.expected_psn()).ok()?;
        let room = unpack_sge(route.receives.ring.first_sge(offer.receive)?);
        require(sge.length <= room.length && !route.receives.falls_below_limit(offer.receive))?;
        let (user, used) =
            (KeyUser::Local { pd: peer.receive_pd }, Sge { length: sge.length, ..room });
        let target = route.target_key.resolve(
            fabric,
            user,
            Access::LOCAL_WRITE,
            used,
            Some(route.cq.config.handle),
        )?;
        require(target & DISPLACED == 0)?;
        let span = Span { address: target, length: sge.length };
        require(route.target_key.stages_only_in(fabric, route.cq.config.handle, span))?;
        route.cq.record.note_destination(span);

        require(route.take(requester, qp.number, offer))?;
        let mut cqe =
            Cqe { note: Note::Destination(target), ..route.cqe(wqe, offer.receive, sge.length) };
        let staged = match payload.pack() {
            Some(words) => {
                cqe.inline = words;
                0
            }
            None => sge.length,
        };
        let fill = |room: Buffer<'_>| {
            room.copy_from(payload);
            Ok::<_, Halt>(())
        };
        route
            .deliver(requester, cqe.pack(), Some(staged), || route.target_key.is_current(), fill)
            .ok()?;
        announce(agent, &route.cq, wqe.flags.contains(SendFlags::SOLICITED));
        ensure_landing(agent, &route.cq);
        route.cq.ring(Side::Receive).ring.prefetch_slots();
        route.receives.ring.prefetch_offers(offer.receive);
        requester.psn.store(route.served(&segment).value(), Relaxed);
        Some(sge.length)
    }

    #[inline(never)]
    fn express_write(
        &mut self,
        agent: &impl Agent,
        flags: SendFlags,
        sge: Sge,
        remote: Sge,
    ) -> Option<u32> {
        let operands = Wqe::memory_operands(remote.address, remote.key);
        let wqe = &Wqe { opcode: Opcode::Write, flags, operands, ..Wqe::default() };
        let (qp, requester, fabric) = (&self.own.config.qp, &*self.record.requester, self.fabric);
        let route = self.route.as_deref_mut()?;
        require(sge.length.wrapping_sub(1) < route.express_limit && route.is_current())?;

        let own = route.payload(fabric, agent, qp, wqe, sge)?;
        let (peer, segment) = (&route.config.qp, segment_of(qp, requester, wqe, sge.length));
        peer.check_sequence(&segment, route.expected_psn()).ok()?;
        peer.check_operation(&segment).ok()?;
        let (user, need) = (peer.remote_user(), Access::REMOTE_WRITE);
        let target = route.written_key.resolve(fabric, user, need, segment.remote, None)?;
        require(target & DISPLACED == 0)?;
        if !route.share.as_ref().is_some_and(|it| it.is_current() && it.range().contains(&target)) {
            route.share = agent.share(route.config.owner, target, own.length());
        }
        let share = route.share.as_deref()?;
        let span = Span { address: target, length: sge.length };
        require(route.written_key.stages_only_in(fabric, route.cq.config.handle, span))?;
        require(route.cq.unplaced(LONGEST_SEARCH, |_| true) == Unplaced::None)?;

        let transfer =
            Transfer { direction: Direction::ToPeer, own, peer_address: target, ordered: true };
        let allowed = || route.version.is_current() && route.written_key.is_current();
        require(agent.copy_shared(share, route.config.owner, transfer, allowed))?;
        requester.psn.store(route.served(&segment).value(), Relaxed);
        Some(sge.length)
    }
}

impl Route {
    /// A responder that is working through a backlog is about to post more receives. Waiting for a
    /// batch of them is quicker than queueing, and than taking each from under its hands.
    #[cold]
    fn await_offer(&mut self, agent: &impl Agent) -> Option<PostedReceive> {
        let polled = self.cq.record.side(Side::Receive).progress.consumed();
        let has_moved = std::mem::replace(&mut self.polled_when_dry, polled) != polled;
        require(has_moved && self.cq.occupied(Side::Receive) >= LONG_BACKLOG)?;
        agent.let_receiver_catch_up();
        self.receives.ring.peek().ok()
    }

    /// The requester's own buffer.
    #[inline(always)]
    fn payload(
        &mut self,
        fabric: &'static Fabric,
        agent: &impl Agent,
        qp: &QueuePair,
        wqe: &Wqe,
        sge: Sge,
    ) -> Option<Buffer<'static>> {
        let address = match wqe.flags.contains(SendFlags::INLINE) {
            true => sge.address,
            false => {
                self.source_key.resolve(fabric, qp.local_user(), Access::empty(), sge, None)?
            }
        };
        agent.borrow(address, sge.length as usize)
    }
}

#[inline(always)]
fn require(condition: bool) -> Option<()> {
    condition.then_some(())
}
