//! The daemon as the host of the packet link's engine.

use std::time::Duration;

use softib_adapter::execute::{Executor, Own, Queued, update_word};
use softib_adapter::fabric::{Cqe, Keys, QpConfig, ReceiveView, Side};
use softib_adapter::packets::{Host, Payload, Unreachable};
use softib_shm::Direction;
use softib_shm::atomic::Ordering::SeqCst;
use softib_transport::packets::{Burst, Requester, Time};
use softib_transport::{Atomic, QueuePair, Sge, Span, WindowFault};
use softib_wire::packet::Header;

use crate::checking::Observer;
use crate::completions::Completions;
use crate::handles::{CqId, Qpn};
use crate::link::{Envelope, PacketLink, Path, Postponed, Stream};
use crate::objects::Objects;
use crate::timers::Timer;

/// What the engine has of the daemon while it runs for one QP.
pub struct DaemonHost<'a> {
    completions: Completions<'a>,
    link: &'a mut PacketLink,
    qp: &'a QueuePair,
    path: &'a mut Path,
    postponed: &'a mut Postponed,
    envelope: Envelope,
    /// The QP is now held, and the atomic in hand is to be brought again afterwards.
    pub awaits_lock: bool,
    /// The QP is now held, and the CQE of the SEND in hand is to wait.
    awaits_invalidation: bool,
}

impl<'a> DaemonHost<'a> {
    pub fn new(
        completions: Completions<'a>,
        link: &'a mut PacketLink,
        qp: &'a QueuePair,
        path: &'a mut Path,
        postponed: &'a mut Postponed,
    ) -> Self {
        Self {
            completions,
            link,
            qp,
            envelope: path.envelope(qp),
            path,
            postponed,
            awaits_lock: false,
            awaits_invalidation: false,
        }
    }
}

impl Host for DaemonHost<'_> {
    fn now(&self) -> Time {
        self.link.now()
    }

    fn come_back(&mut self, delay: Duration) {
        self.completions.timers.set(Timer::Sends(Qpn(self.qp.number)), delay);
    }

    fn allowance(&mut self, requester: &Requester) -> u32 {
        let timers = &mut *self.completions.timers;
        if self.qp.qp_type.is_reliable() {
            self.link.allowance(timers, self.qp, self.path, requester)
        } else {
            self.link.pace(timers, &self.envelope)
        }
    }

    fn send(&mut self, header: Header, bytes: &[u8]) {
        self.link.send(&self.envelope, header, bytes);
    }

    fn send_burst(&mut self, burst: Burst, qpn: u32, spans: &[Span]) -> Result<(), Unreachable> {
        let Objects { bounce, members, qps, .. } = self.completions.objects;
        let bytes = &mut bounce[..burst.length as usize];
        let member = &members[&qps[Qpn(qpn)].owner.member];
        member.copy_spans(Direction::FromPeer, &mut (&mut *bytes).into(), spans, false)?;
        self.link.send_burst(&self.envelope, burst, bytes);
        Ok(())
    }

    fn place(&mut self, payload: Payload<'_>) -> Result<(), Unreachable> {
        if !self.can_place(payload.receiver, payload.spans) {
            return Err(Unreachable::Passing);
        }
        let Objects { members, qps, .. } = self.completions.objects;
        let is_response = payload.header.operation.is_response();
        let stream = Stream { qpn: Qpn(self.qp.number), is_response };
        self.link.placement.add(members, stream, qps[Qpn(payload.receiver)].owner.member, payload)
    }

    fn can_place(&self, receiver: u32, spans: &[Span]) -> bool {
        let Objects { members, qps, .. } = &*self.completions.objects;
        let displaced = &members[&qps[Qpn(receiver)].owner.member].displaced;
        !spans.iter().any(|span| displaced.is_frozen((span.address, span.length.into())))
    }

    fn update(
        &mut self,
        receiver: u32,
        address: u64,
        atomic: Atomic,
    ) -> Result<Option<u64>, Unreachable> {
        let Completions { objects, timers, .. } = &mut self.completions;
        let lock =
            objects.fabric.atomic_lock(objects.qps[Qpn(receiver)].config.qp.port.guid, address);
        if !objects.take_lock(timers, Qpn(self.qp.number), lock) {
            self.awaits_lock = true;
            return Ok(None);
        }
        let member = &objects.members[&objects.qps[Qpn(receiver)].owner.member];
        let original =
            update_word(atomic, |direction, word| member.copy(direction, word, address, false));
        lock.store(0, SeqCst);
        Ok(Some(original?))
    }

    fn settle(&mut self, keys: &Keys) -> bool {
        if self.link.carries_all() {
            return true;
        }
        let mut has_all = true;
        for cq in keys.staging_cqs() {
            has_all &= self.completions.objects.stages().settle(CqId(cq));
        }
        has_all
    }

    fn qp(&self, qpn: u32) -> Option<(&QpConfig, &ReceiveView)> {
        self.completions.objects.qps.get(Qpn(qpn)).map(|qp| (&qp.config, &qp.receives))
    }

    fn complete(&mut self, qpn: u32, side: Side, cqe: Cqe, solicited: bool) {
        if self.awaits_invalidation {
            self.postponed.completion = Some((Qpn(qpn), cqe, solicited));
        } else {
            self.completions.complete(Qpn(qpn), side, cqe, solicited);
        }
    }

    fn raise_srq_limit(&mut self, receiver: u32) {
        self.completions.objects.srq_limit_reached(Qpn(receiver));
    }

    fn invalidate(&mut self, receiver: &QueuePair, key: u32) -> Result<(), WindowFault> {
        let Completions { objects, timers, .. } = &mut self.completions;
        let qpn = Qpn(self.qp.number);
        objects.change_keys_for(timers, qpn, |keys, view| {
            keys.invalidate_window(view, receiver, key)
        })?;
        self.awaits_invalidation = objects.holds.has(qpn);
        Ok(())
    }

    fn check_unchanged(&mut self, queued: &Queued, list: &[Sge]) {
        let objects = &mut *self.completions.objects;
        let qpn = Qpn(self.qp.number);
        let Some(own) = Own::read(objects.fabric, qpn.0) else { return };
        let executor = Executor::new(objects.fabric, own);
        let digest = executor.digest(&mut objects.agent(qpn), &queued.wqe, list);
        if let Some(digest) = digest {
            Observer::of(objects).check_unchanged(qpn, queued, list, digest);
        }
    }
}
