//! Requests that the checker or a fault holds back, and what is still queued.

use std::sync::Arc;

use softib_checker::program::SendQueue;
use softib_checker::unkind::Lateness;
use softib_shm::atomic::Ordering::{Acquire, Relaxed};
use softib_transport::{PostError, QpState, SendFlags, Sge};

use super::agent::OwnAgent;
use super::sender::Mode;
use super::{QueuePair, SendPosting};
use crate::fabric::{Bell, Progress, SendRing, SgeList, Wqe, WqeMeta, index_of, timestamp};

/// A request that has not been executed.
#[derive(Clone)]
pub struct QueuedSend {
    position: u32,
    pub wqe: Wqe,
    pub list: SgeList,
    pub meta: WqeMeta,
}

impl SendPosting<'_> {
    /// Posts a WQE with metadata, to which the checker adds its `lateness` and the digest.
    ///
    /// # Safety
    /// As for [`Self::post`].
    pub unsafe fn post_with_meta(
        &mut self,
        wqe: &Wqe,
        list: &[Sge],
        mut meta: WqeMeta,
        lateness: Option<Lateness>,
    ) -> Result<(), PostError> {
        self.check(wqe, list, 0)?;
        let (qp, sender) = (self.qp, &mut *self.sender);
        // Waiting would give a peer that is behind the time to catch up, and so hide the race.
        let is_too_early = || sender.queued(qp) == 0 && !sender.executor.finds_peer_ready(wqe);
        if let Some(lateness @ (Lateness::Firm(delay) | Lateness::AtMost(delay))) = lateness
            && meta.due == 0
            && !is_too_early()
        {
            meta.due = timestamp() + delay.as_nanos() as u64;
            meta.is_firm = matches!(lateness, Lateness::Firm(_));
        }
        // A fenced request may send what an earlier READ has yet to bring.
        if lateness.is_some() && !wqe.flags.contains(SendFlags::FENCE) {
            meta.digest = sender.executor.digest(&mut OwnAgent(qp.session), wqe, list).unwrap_or(0);
        }
        if wqe.flags.contains(SendFlags::SIGNALED) {
            sender.last_signalled = Some(sender.tail);
        }
        // SAFETY: the caller's promise.
        unsafe { sender.enqueue(qp, wqe, list) };
        sender.queue.ring().set_meta(sender.tail, meta);
        sender.advance_tail(qp);
        if self.mode == Mode::Executing {
            self.mode = sender.run_queued(qp, self.mode);
        }
        Ok(())
    }

    /// How full the send queue is.
    pub fn send_queue(&self) -> SendQueue {
        // Another thread may be polling, so both answers come from one load.
        let retired = self.qp.retired.load(Relaxed);
        let used = self.sender.tail.wrapping_sub(retired);
        let is_unpolled = |position: u32| position.wrapping_sub(retired) < used;
        SendQueue {
            qpn: self.qp.number,
            state: self.sender.executor.own().config.qp.state(),
            depth: self.qp.capacities.send_depth,
            used,
            has_signalled: self.sender.last_signalled.is_some_and(is_unpolled),
        }
    }
}

impl QueuePair {
    /// `None` once it is destroyed.
    pub fn state(&self) -> Option<QpState> {
        Some(self.session.fabric.qp_config(self.number)?.0?.qp.state())
    }

    /// The ring, unless its requests are being flushed.
    fn live_ring(&self) -> Option<SendRing> {
        let config = self.session.fabric.qp_config(self.number)?.0?;
        SendRing::open(&self.session.fabric.arena, config.sends)
            .filter(|_| !config.qp.state().flushes_sends())
    }

    /// The oldest request that is `wanted`. It takes no lock.
    pub fn find_queued(&self, mut wanted: impl FnMut(&QueuedSend) -> bool) -> Option<QueuedSend> {
        let requester = &*self.record.requester;
        let (head, count) = (requester.head.load(Acquire), requester.queued());
        let ring =
            (1..=self.capacities.send_depth).contains(&count).then(|| self.live_ring())??;
        let is_finished = |position: u32| {
            let ahead = position.wrapping_sub(requester.head.load(Acquire));
            ahead >= count || (ahead == 0 && requester.progress() != Progress::Fresh)
        };
        (0..count).map(|step| head.wrapping_add(step)).find_map(|position| {
            let mut list = SgeList::new();
            let wqe = ring.read(position, &mut list)?;
            let send = QueuedSend { position, wqe, list, meta: ring.meta(position) };
            (wanted(&send) && !is_finished(position)).then_some(send)
        })
    }

    /// For a request whose buffer has had its finding: what becomes of the bytes is no news.
    pub fn forget_digest(&self, send: &QueuedSend) {
        if let Some(ring) = self.live_ring() {
            ring.set_meta(send.position, WqeMeta { digest: 0, ..send.meta });
        }
    }

    /// Ends the wait of the requests that are held `AtMost`, or with `all` of every one.
    pub fn hasten(self: &Arc<Self>, all: bool) {
        let mut sender = self.sender.lock();
        if self.destroyed.load(Relaxed) || !self.is_ours() {
            return;
        }
        let fresh = if all { u32::MAX } else { sender.tail.wrapping_sub(sender.hastened) };
        let count = sender.queued(self).min(fresh).min(self.capacities.send_depth);
        sender.hastened = sender.tail;
        for position in (1..=count).map(|back| sender.tail.wrapping_sub(back)) {
            let meta = sender.queue.ring().meta(position);
            if all || !meta.is_firm {
                sender.queue.ring().set_meta(position, WqeMeta { due: 0, ..meta });
            }
        }
        if SendPosting::begin(self, sender).mode == Mode::Queueing && count > 0 {
            self.session.ring(Bell::Sends(index_of(self.number)));
        }
    }
}
