//! The commonest request, without loops or lists: a SEND from one buffer into one buffer.
//!
//! It applies the same checks and takes the same steps as [`Attempt`](super::attempt::Attempt),
//! but reports nothing: at the first thing that is not plain sailing it stops, and the general
//! path goes on from there.

use softib_shm::Buffer;
use softib_shm::atomic::Ordering::Relaxed;
use softib_transport::{Access, KeyUser, Opcode, SendFlags, Sge};

use super::{Agent, Executor, Halt, announce, segment_of};
use crate::fabric::{DISPLACED, Note, Report, Request, unpack_sge};

impl Executor {
    /// The length of the request, if it was executed.
    #[inline(always)]
    pub(super) fn express(
        &mut self,
        agent: &mut impl Agent,
        request: &Request,
        list: &[Sge],
    ) -> Option<u32> {
        let (qp, requester, fabric) = (&self.own.config.qp, &*self.record.requester, self.fabric);
        let (&[sge], Opcode::Send | Opcode::SendWithImmediate) = (list, request.opcode) else {
            return None;
        };
        let route = self.route.as_deref_mut()?;
        require(
            sge.length.wrapping_sub(1) < route.express_limit && requester.held.load(Relaxed) == 0,
        )?;
        require(route.is_current())?;

        let source = match request.flags.contains(SendFlags::INLINE) {
            true => sge.address,
            false => {
                route.source_key.resolve(fabric, qp.local_user(), Access::empty(), sge, None)?
            }
        };
        let (peer, segment) = (&route.config.qp, segment_of(qp, requester, request, sge.length));
        peer.check_sequence(&segment, route.expected_psn()).ok()?;
        let offer = route.receives.ring.peek().ok()?;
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
        let payload = agent.borrow(source, sge.length as usize)?;

        require(route.take(requester, qp.number, offer))?;
        let mut report = Report {
            note: Note::Destination(target),
            ..route.report(qp, request, offer.receive, sge.length)
        };
        let staged = match payload.pack() {
            Some(words) => {
                report.inline = words;
                0
            }
            None => sge.length,
        };
        let fill = |room: Buffer<'_>| {
            room.copy_from(payload);
            Ok::<_, Halt>(())
        };
        route
            .deliver(requester, report.pack(), Some(staged), || route.target_key.is_current(), fill)
            .ok()?;
        announce(agent, &route.cq, request.flags.contains(SendFlags::SOLICITED));
        requester.psn.store(route.served(&segment).value(), Relaxed);
        Some(sge.length)
    }
}

#[inline(always)]
fn require(condition: bool) -> Option<()> {
    condition.then_some(())
}
