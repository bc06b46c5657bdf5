//! Tells the checker what only the adapter can see, and passes its findings to the programs' runs.

use std::collections::BTreeSet;
use std::path::Path;

use softib_adapter::execute::Queued;
use softib_adapter::fabric::{Early, MemberId, Wqe};
use softib_checker::fabric::{EarlySend, End, Event, Feeder, QueueKind, judge};
use softib_checker::{Finding, Request, Site};
use softib_shm::atomic::Ordering::Relaxed;
use softib_transport::{QpState, Sge, Status};

use crate::handles::{CqId, KeyIndex, Qpn};
use crate::objects::Objects;

fn request(qpn: Qpn, wqe: &Wqe, posted: Site) -> Request {
    Request { qpn: qpn.0, wr_id: wqe.wr_id, opcode: wqe.opcode, posted }
}

/// The checker's view of the objects, which it only looks at.
#[derive(Clone, Copy)]
pub struct Observer<'a> {
    objects: &'a Objects,
}

impl<'a> Observer<'a> {
    pub fn of(objects: &'a Objects) -> Self {
        Self { objects }
    }
}

impl Observer<'_> {
    /// Whether the member runs under `--check`.
    pub fn is_checked(&self, member: MemberId) -> bool {
        self.objects.checked.contains(&member)
    }

    /// Has an event judged, if `owner` is checked, and writes the findings to its journals.
    fn emit(&self, owner: MemberId, event: Event<'_>) {
        if self.is_checked(owner)
            && let Some(member) = self.objects.members.get(&owner)
        {
            for finding in judge(event) {
                let program = member.program.clone();
                let finding = Finding { pid: member.pid(), program, ..finding };
                member.journals.borrow_mut().report(&finding);
            }
        }
    }

    /// Shows the checker what the bytes of a request are, just before it is executed.
    pub fn check_unchanged(&self, qpn: Qpn, queued: &Queued, list: &[Sge], digest_now: u32) {
        let request = request(qpn, &queued.wqe, queued.meta.site);
        let event =
            Event::Gathering { request, list, digest_at_post: queued.meta.digest, digest_now };
        self.emit(self.objects.qps[qpn].owner.member, event);
    }

    /// Tells of copies that went to pages which were set aside, on behalf of `wqe` if that is known.
    pub fn report_unmapped(&self, wqe: Option<(Qpn, &Wqe, Site)>) {
        for &id in &self.objects.checked {
            let Some(unmapped) = self.objects.members[&id].displaced.used.take() else { continue };
            let mut regions =
                self.objects.keys.regions.values().filter(|region| region.owner.member == id);
            let key = regions.find_map(|region| region.key_for(unmapped.displaced));
            let event = Event::UnmappedPagesReached {
                address: unmapped.origin,
                unmapped: unmapped.site,
                region: key.map(|key| (key, self.objects.keys.regions[KeyIndex::of(key)].site)),
                request: wqe.map(|(qpn, wqe, site)| request(qpn, wqe, site)),
            };
            self.emit(id, event);
        }
    }

    /// Tells of a CQ that has overrun.
    pub fn report_overrun(&self, handle: u32) {
        let cq = &self.objects.cqs[CqId(handle)];
        if !self.is_checked(cq.owner.member) {
            return;
        }
        let mut feeders = Vec::new();
        for config in self.objects.qps.values().map(|qp| &qp.config) {
            if config.send_cq == handle {
                let depth = config.sends.depth;
                feeders.push(Feeder { kind: QueueKind::Send, id: config.qp.number, depth });
            }
            if config.receive_cq == handle {
                let kind =
                    if config.has_srq { QueueKind::SharedReceive } else { QueueKind::Receive };
                feeders.push(Feeder { kind, id: config.receives.id, depth: config.receives.depth });
            }
        }
        let depth = cq.config.depth;
        let event = Event::CqOverran { cq: handle, depth, created: cq.site, feeders: &feeders };
        self.emit(cq.owner.member, event);
    }

    /// Tells of the oldest request, which is about to complete with an error.
    pub fn report_failure(&self, qpn: Qpn, wqe: &Wqe, status: Status, cause: &str) {
        let meta = self.objects.meta(qpn, 0);
        let early = self.take_early_send(qpn);
        let event = Event::RequestFailed {
            request: request(qpn, wqe, meta.site),
            status,
            cause,
            is_injected: meta.status != Status::Success,
            early: early.as_ref(),
        };
        self.emit(self.objects.qps[qpn].owner.member, event);
    }

    /// Tells of a request that came before its peer was ready. None is executed afterwards.
    pub fn report_early(&self, qpn: Qpn) {
        if let Some(early) = self.take_early_send(qpn) {
            self.emit(self.objects.qps[qpn].owner.member, Event::SentEarly(&early));
        }
    }

    fn take_early_send(&self, qpn: Qpn) -> Option<EarlySend> {
        let qp = &self.objects.qps[qpn];
        let requester = &*self.objects.fabric.qp(qpn.0).requester;
        let Early { peer, position, site } = requester.stalls.take_early()?;
        // Such a peer was not in RTR any more, rather than not yet.
        if qp.history.peer_has_left {
            return None;
        }
        Some(EarlySend {
            qpn: qpn.0,
            qp_type: qp.config.qp.qp_type,
            posted: site,
            peer,
            peer_name: self.objects.mention_peer(qpn, Qpn(peer)),
            has_completed: requester.head.load(Relaxed) != position,
        })
    }

    /// Tells what has held up the requests of a QP whose connection, or whose run, is ending.
    pub fn report_stalls(&self, qpn: Qpn) {
        self.report_early(qpn);
        let stalls = &self.objects.fabric.qp(qpn.0).requester.stalls;
        let (waits, posted) = stalls.waits();
        let time = stalls.time_lost();
        let reported = self.objects.qps[qpn].history.reported_waits.replace((waits, time));
        let count = waits.saturating_sub(reported.0);
        let lost = time.saturating_sub(reported.1);

        let qp = &self.objects.qps[qpn];
        if self.is_checked(qp.owner.member) {
            let qp_type = qp.config.qp.qp_type;
            let peer_name = &self.objects.mention_peer(qpn, qp.peer());
            let event =
                Event::ReceivesMissed { qpn: qpn.0, qp_type, peer_name, posted, count, lost };
            self.emit(qp.owner.member, event);
        }
    }

    /// Tells what is left to tell of the QPs of a run that is ending.
    pub fn conclude(&self, journal: &Path) {
        let is_part = |member| {
            self.objects.members[&member]
                .journals
                .borrow()
                .list
                .iter()
                .any(|own| own.path == journal)
        };
        for qpn in self.objects.qps.handles_where(|qp| is_part(qp.owner.member)) {
            self.report_stalls(qpn);
        }
    }

    /// Shows the checker both ends of a QP that has just reached RTR or RTS.
    pub fn check_connection(&self, qpn: Qpn) {
        let site = self.objects.call_site(self.objects.qps[qpn].owner.member);
        let qp = &self.objects.qps[qpn];
        if qp.config.qp.state() == QpState::Rts {
            qp.history.moved_to_rts.set(site);
        } else {
            qp.history.moved_to_rtr.set(site);
        }
        if self.objects.checked.is_empty() {
            return;
        }
        let Some(peer) = self.objects.partner(qpn) else { return };
        let end = |qpn: Qpn| {
            let qp = &self.objects.qps[qpn];
            End {
                qpn: qpn.0,
                qp_type: qp.config.qp.qp_type,
                attributes: qp.config.qp.attributes,
                moved_to_rtr: qp.history.moved_to_rtr.get(),
                moved_to_rts: qp.history.moved_to_rts.get(),
            }
        };
        let event = Event::Connected { qp: end(qpn), peer: end(peer) };
        for owner in BTreeSet::from([qpn, peer].map(|qpn| self.objects.qps[qpn].owner.member)) {
            self.emit(owner, event);
        }
    }
}
