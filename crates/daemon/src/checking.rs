//! Tells the checker what only the adapter can see, and passes its findings to the programs' runs.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use softib_adapter::execute::Executor;
use softib_adapter::fabric::{Early, MemberId, SendRing, Wqe, WqeMeta};
use softib_checker::fabric::{EarlySend, End, Event, Feeder, QueueKind, judge};
use softib_checker::{Finding, Request, Site};
use softib_shm::atomic::Ordering::Relaxed;
use softib_transport::{QpState, QpType, Sge, Status};

use crate::registry::Registry;

/// What is remembered of a QP for the checker's events.
#[derive(Default)]
pub struct History {
    moved_to_rtr: Site,
    moved_to_rts: Site,
    /// Its peer has been connected to it, and was then reset or destroyed.
    pub peer_has_left: bool,
    /// Its waits for receives that an event has told of, and their time.
    reported_waits: u64,
    reported_time: Duration,
}

fn request(qpn: u32, wqe: &Wqe, posted: Site) -> Request {
    Request { qpn, wr_id: wqe.wr_id, opcode: wqe.opcode, posted }
}

impl Registry {
    /// Whether the member runs under `--check`.
    pub fn is_checked(&self, member: MemberId) -> bool {
        self.checked.contains(&member)
    }

    /// Where the member made the call that is being answered.
    pub fn call_site(&self, member: MemberId) -> Site {
        Site(self.fabric.member(member).site.load(Relaxed))
    }

    /// Has an event judged, if `owner` is checked, and writes the findings to its journals.
    fn emit(&self, owner: MemberId, event: Event<'_>) {
        if self.is_checked(owner)
            && let Some(member) = self.members.get(&owner)
        {
            for finding in judge(event) {
                let program = member.program.clone();
                let finding = Finding { pid: member.pid(), program, ..finding };
                member.journals.borrow_mut().report(&finding);
            }
        }
    }

    /// The metadata of the request that is `index` places behind the oldest.
    pub fn meta(&self, qpn: u32, index: usize) -> WqeMeta {
        let position = self.fabric.qp(qpn).requester.head.load(Relaxed).wrapping_add(index as u32);
        let ring = SendRing::open(&self.fabric.arena, self.qps[qpn].config.sends);
        ring.map(|ring| ring.meta(position)).unwrap_or_default()
    }

    /// Shows the checker the bytes of a request that is about to be executed.
    pub fn check_unchanged(&mut self, executor: &Executor, wqe: &Wqe, list: &[Sge], meta: WqeMeta) {
        let qpn = executor.own().config.qp.number;
        if meta.digest == 0 {
            return;
        }
        let Some(digest_now) = executor.digest(&mut self.agent(qpn), wqe, list) else { return };
        let request = request(qpn, wqe, meta.site);
        let event = Event::Gathering { request, list, digest_at_post: meta.digest, digest_now };
        self.emit(self.qps[qpn].owner.member, event);
    }

    /// Tells of copies that went to pages which were set aside, on behalf of `wqe` if that is known.
    pub fn report_unmapped(&self, wqe: Option<(u32, &Wqe, Site)>) {
        for &id in &self.checked {
            let Some(unmapped) = self.members[&id].displaced.used.take() else { continue };
            let mut regions = self.regions.values().filter(|region| region.owner.member == id);
            let key = regions.find_map(|region| region.key_for(unmapped.displaced));
            let event = Event::UnmappedPagesReached {
                address: unmapped.origin,
                unmapped: unmapped.site,
                region: key.map(|key| (key, self.regions[key >> 8].site)),
                request: wqe.map(|(qpn, wqe, site)| request(qpn, wqe, site)),
            };
            self.emit(id, event);
        }
    }

    /// Tells of a CQ that has overrun.
    pub fn report_overrun(&self, handle: u32) {
        let cq = &self.cqs[handle];
        if !self.is_checked(cq.owner.member) {
            return;
        }
        let mut feeders = Vec::new();
        for config in self.qps.values().map(|qp| &qp.config) {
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
    pub fn report_failure(&self, qpn: u32, wqe: &Wqe, status: Status, cause: &str) {
        let meta = self.meta(qpn, 0);
        let early = self.take_early_send(qpn);
        let event = Event::RequestFailed {
            request: request(qpn, wqe, meta.site),
            status,
            cause,
            is_injected: meta.status != Status::Success,
            early: early.as_ref(),
        };
        self.emit(self.qps[qpn].owner.member, event);
    }

    /// Tells of a request that came before its peer was ready. None is executed afterwards.
    pub fn report_early(&self, qpn: u32) {
        if let Some(early) = self.take_early_send(qpn) {
            self.emit(self.qps[qpn].owner.member, Event::SentEarly(&early));
        }
    }

    fn take_early_send(&self, qpn: u32) -> Option<EarlySend> {
        let qp = &self.qps[qpn];
        let requester = &*self.fabric.qp(qpn).requester;
        let Early { peer, position, site } = requester.stalls.take_early()?;
        // Such a peer was not in RTR any more, rather than not yet.
        if qp.history.peer_has_left {
            return None;
        }
        Some(EarlySend {
            qpn,
            qp_type: qp.config.qp.qp_type,
            posted: site,
            peer,
            peer_name: self.mention_peer(qpn, peer),
            has_completed: requester.head.load(Relaxed) != position,
        })
    }

    /// Tells what has held up the requests of a QP whose connection, or whose run, is ending.
    pub fn report_stalls(&mut self, qpn: u32) {
        self.report_early(qpn);
        let stalls = &self.fabric.qp(qpn).requester.stalls;
        let (waits, posted) = stalls.waits();
        let time = stalls.time_lost();
        let history = &mut self.qps[qpn].history;
        let count = waits.saturating_sub(history.reported_waits);
        let lost = time.saturating_sub(history.reported_time);
        history.reported_waits = waits;
        history.reported_time = time;

        let qp = &self.qps[qpn];
        if self.is_checked(qp.owner.member) {
            let qp_type = qp.config.qp.qp_type;
            let peer_name = &self.mention_peer(qpn, qp.config.qp.attributes.dest_qpn);
            let event = Event::ReceivesMissed { qpn, qp_type, peer_name, posted, count, lost };
            self.emit(qp.owner.member, event);
        }
    }

    /// Tells what is left to tell of the QPs of a run that is ending.
    pub fn conclude(&mut self, journal: &Path) {
        let is_part = |member| {
            self.members[&member].journals.borrow().list.iter().any(|own| own.path == journal)
        };
        for qpn in self.qps.handles_where(|qp| is_part(qp.owner.member)) {
            self.report_stalls(qpn);
        }
    }

    /// The QP on this fabric that `qpn` is connected to, and that is connected back.
    pub fn partner(&self, qpn: u32) -> Option<u32> {
        let own = &self.qps[qpn].config.qp;
        let peer =
            self.qps.get(own.attributes.dest_qpn).filter(|peer| !peer.history.peer_has_left)?;
        let peer = &peer.config.qp;
        let is_mutual =
            peer.attributes.dest_qpn == qpn && peer.port.answers_to(&own.attributes.address);
        (own.qp_type != QpType::Ud && is_mutual).then_some(peer.number)
    }

    /// Shows the checker both ends of a QP that has just reached RTR or RTS.
    pub fn check_connection(&mut self, qpn: u32) {
        let site = self.call_site(self.qps[qpn].owner.member);
        let qp = &mut self.qps[qpn];
        if qp.config.qp.state() == QpState::Rts {
            qp.history.moved_to_rts = site;
        } else {
            qp.history.moved_to_rtr = site;
        }
        if self.checked.is_empty() {
            return;
        }
        let Some(peer) = self.partner(qpn) else { return };
        let end = |qpn: u32| {
            let qp = &self.qps[qpn];
            End {
                qpn,
                qp_type: qp.config.qp.qp_type,
                attributes: qp.config.qp.attributes,
                moved_to_rtr: qp.history.moved_to_rtr,
                moved_to_rts: qp.history.moved_to_rts,
            }
        };
        let event = Event::Connected { qp: end(qpn), peer: end(peer) };
        for owner in BTreeSet::from([qpn, peer].map(|qpn| self.qps[qpn].owner.member)) {
            self.emit(owner, event);
        }
    }
}
