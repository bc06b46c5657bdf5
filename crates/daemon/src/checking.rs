//! The rules of `--check` that only the adapter can see. A program finds the others itself.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use softib_adapter::execute::Executor;
use softib_adapter::fabric::{Early, MemberId, SendRing, Wqe, WqeMeta};
use softib_checker::{Finding, Rule, Severity, Site};
use softib_shm::atomic::Ordering::Relaxed;
use softib_transport::{QpState, QpType, Sge, Status};

use crate::registry::Registry;

/// What the checker knows of a QP.
#[derive(Default)]
pub struct History {
    /// Where it was moved to RTR, and to RTS.
    pub sites: [Site; 2],
    /// Its peer has been connected to it, and was then reset or destroyed.
    pub peer_has_left: bool,
    /// Its waits for receives that a finding has told of.
    reported: (u64, Duration),
}

fn qp_name(qpn: u32) -> String {
    format!("QP {qpn:#x}")
}

impl Registry {
    pub fn is_checked(&self, member: MemberId) -> bool {
        self.checked.contains(&member)
    }

    /// Where the member made the call that is being answered.
    pub fn call_site(&self, member: MemberId) -> Site {
        Site(self.fabric.member(member).site.load(Relaxed))
    }

    fn report(&self, member: MemberId, finding: Finding) {
        if let Some(member) = self.members.get(&member).filter(|_| self.is_checked(member)) {
            let finding = Finding { pid: member.pid(), program: member.program.clone(), ..finding };
            member.journals.borrow_mut().report(&finding);
        }
    }

    /// Of the request that is `index` places behind the oldest.
    pub fn meta(&self, qpn: u32, index: usize) -> WqeMeta {
        let position = self.fabric.qp(qpn).requester.head.load(Relaxed).wrapping_add(index as u32);
        let ring = SendRing::open(&self.fabric.arena, self.qps[qpn].config.sends);
        ring.map(|ring| ring.meta(position)).unwrap_or_default()
    }

    /// For a request that is about to be executed.
    pub fn check_unchanged(
        &mut self,
        executor: &Executor,
        wqe: &Wqe,
        list: &[Sge],
        WqeMeta { site, digest, .. }: WqeMeta,
    ) {
        let qpn = executor.own().config.qp.number;
        if !executor.has_changed(&mut self.agent(qpn), wqe, list, digest) {
            return;
        }
        let message = format!(
            "the {} bytes at {:#x} changed after {} wr_id {} was posted on QP {qpn:#x}, and before the adapter read them",
            Sge::total_length(list),
            list.first().map_or(0, |sge| sge.address),
            wqe.opcode.name(),
            wqe.wr_id,
        );
        let finding =
            Finding::new(Rule::ModifiedWhilePosted, message).about(qp_name(qpn)).at("posted", site);
        self.report(self.qps[qpn].owner.member, finding);
    }

    /// For copies that have gone to pages which were set aside, on behalf of `wqe` if that is known.
    pub fn report_unmapped(&self, wqe: Option<(u32, &Wqe, Site)>) {
        for id in &self.checked {
            let Some(unmapped) = self.members[id].displaced.used.take() else { continue };
            let key = self.regions.values().find_map(|region| {
                region.key_for(unmapped.displaced).filter(|_| region.owner.member == *id)
            });
            let region = key.map_or("a region".into(), |key| format!("MR {key:#x}"));
            let user = wqe.map_or("a request".into(), |(qpn, wqe, _)| {
                format!("{} wr_id {} of QP {qpn:#x}", wqe.opcode.name(), wqe.wr_id)
            });
            let message = format!(
                "{user} used {region} after its memory at {:#x} was unmapped: it reached the old pages, not what is mapped there now",
                unmapped.origin
            );
            let finding = Finding::new(Rule::UnmappedWhileRegistered, message)
                .about(region)
                .at("unmapped", unmapped.site)
                .at("posted", wqe.map(|(.., site)| site).unwrap_or_default())
                .at("registered", key.map(|key| self.regions[key >> 8].site).unwrap_or_default());
            self.report(*id, finding);
        }
    }

    pub fn report_overrun(&self, handle: u32) {
        let cq = &self.cqs[handle];
        if !self.is_checked(cq.owner.member) {
            return;
        }
        let configs = || self.qps.values().map(|qp| &qp.config);
        let sends =
            configs().filter(|qp| qp.send_cq == handle).map(|qp| (qp.qp.number, qp.sends.depth));
        let receives = |shared| {
            let feeding =
                configs().filter(move |qp| qp.receive_cq == handle && qp.has_srq == shared);
            feeding.map(|qp| (qp.receives.id, qp.receives.depth)).collect()
        };
        let feeders: [(_, BTreeSet<_>); 3] = [
            ("send queue", sends.collect()),
            ("receive queue", receives(false)),
            ("SRQ", receives(true)),
        ];
        let (mut needed, mut parts) = (0, Vec::new());
        for (kind, queues) in feeders.iter().filter(|(_, queues)| !queues.is_empty()) {
            let (count, entries) =
                (queues.len(), queues.iter().map(|(_, depth)| u64::from(*depth)).sum::<u64>());
            parts.push(format!(
                "{count} {kind}{} with {entries} entries",
                if count == 1 { "" } else { "s" }
            ));
            needed += entries;
        }
        let message = format!(
            "CQ {handle:#x} overran its {} entries: it is fed by {}, so it needs {needed}",
            cq.config.depth,
            parts.join(" and ")
        );
        let finding = Finding::new(Rule::CqOverrun, message).about(format!("CQ {handle:#x}"));
        self.report(cq.owner.member, finding.at("CQ created", cq.site));
    }

    /// For the oldest request, which is about to complete with an error.
    pub fn report_failure(&self, qpn: u32, wqe: &Wqe, status: Status, cause: &str) {
        let (member, meta) = (self.qps[qpn].owner.member, self.meta(qpn, 0));
        let is_explained = self.report_early(qpn) && status == Status::RetriesExhausted;
        if self.is_checked(member) && !is_explained && meta.status == Status::Success {
            let message = format!(
                "{} wr_id {} on QP {qpn:#x} failed with {}: {cause}",
                wqe.opcode.name(),
                wqe.wr_id,
                status.name()
            );
            let finding = Finding::new(Rule::FailedRequest, message)
                .about(qp_name(qpn))
                .at("posted", meta.site);
            self.report(member, Finding { variant: status.name().into(), ..finding });
        }
    }

    /// True if the oldest request came before its peer was ready. None is executed afterwards.
    pub fn report_early(&self, qpn: u32) -> bool {
        let (qp, requester) = (&self.qps[qpn], &*self.fabric.qp(qpn).requester);
        let Some(Early { peer, position, site }) =
            requester.stalls.take_early().filter(|_| !qp.history.peer_has_left)
        else {
            return false;
        };
        let (severity, outcome) =
            match (qp.config.qp.qp_type, requester.head.load(Relaxed) == position) {
                (QpType::Rc, false) => (Severity::Warning, "a retry got through"),
                (QpType::Rc, true) => (Severity::Error, "no retry got through"),
                _ => (Severity::Error, "the message was lost"),
            };
        let message = format!(
            "QP {qpn:#x} sent to {} before that was in RTR, and {outcome}",
            self.mention_peer(qpn, peer)
        );
        let finding = Finding::new(Rule::PeerNotReady, message)
            .about(qp_name(qpn))
            .about(qp_name(peer))
            .at("posted", site);
        self.report(qp.owner.member, Finding { severity, ..finding });
        severity == Severity::Error
    }

    /// For a QP whose connection, or whose run, is ending.
    pub fn report_stalls(&mut self, qpn: u32) {
        self.report_early(qpn);
        let stalls = &self.fabric.qp(qpn).requester.stalls;
        let ((waits, site), time) = (stalls.waits(), stalls.time_lost());
        let (earlier, earlier_time) =
            std::mem::replace(&mut self.qps[qpn].history.reported, (waits, time));
        let qp = &self.qps[qpn];
        if waits <= earlier || !self.is_checked(qp.owner.member) {
            return;
        }
        let peer = match qp.config.qp.qp_type {
            QpType::Ud => "their destination".into(),
            _ => self.mention_peer(qpn, qp.config.qp.attributes.dest_qpn),
        };
        let outcome = if qp.config.qp.qp_type == QpType::Rc { "had to wait" } else { "were lost" };
        let message =
            format!("messages of QP {qpn:#x} found no receive posted at {peer}, and {outcome}");
        let finding =
            Finding::new(Rule::ReceiverNotReady, message).about(qp_name(qpn)).at("posted", site);
        self.report(
            qp.owner.member,
            Finding { count: waits - earlier, lost: time.saturating_sub(earlier_time), ..finding },
        );
    }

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

    /// For a QP that has just reached RTR or RTS.
    pub fn check_connection(&mut self, qpn: u32) {
        let (member, state) = (self.qps[qpn].owner.member, self.qps[qpn].config.qp.state());
        self.qps[qpn].history.sites[usize::from(state == QpState::Rts)] = self.call_site(member);
        let Some(peer) = self.partner(qpn).filter(|_| !self.checked.is_empty()) else { return };
        let mut disagreements = self.disagreements(qpn, peer);
        let mtus = [qpn, peer].map(|qpn| self.qps[qpn].config.qp.mtu().bytes());
        if state == QpState::Rtr {
            disagreements.extend(self.disagreements(peer, qpn));
            let text = format!(
                "QP {qpn:#x} has a path MTU of {}, and QP {peer:#x} of {}",
                mtus[0], mtus[1]
            );
            disagreements.extend((mtus[0] != mtus[1]).then_some((
                "MTU",
                [(qpn, 0), (peer, 0)],
                text,
            )));
        }
        for (what, ends, message) in disagreements {
            let finding = ends.into_iter().fold(
                Finding::new(Rule::MismatchedConnection, message),
                |finding, (qpn, step)| {
                    finding.about(qp_name(qpn)).at(
                        ["moved to RTR", "moved to RTS"][step],
                        self.qps[qpn].history.sites[step],
                    )
                },
            );
            let owners = BTreeSet::from([qpn, peer].map(|qpn| self.qps[qpn].owner.member));
            owners.into_iter().for_each(|owner| {
                self.report(owner, Finding { variant: what.into(), ..finding.clone() })
            });
        }
    }

    /// Each with its subject, the steps at which the two QPs got their values, and a sentence.
    fn disagreements(&self, sender: u32, receiver: u32) -> Vec<Disagreement> {
        let [own, peer] = [sender, receiver].map(|qpn| &self.qps[qpn].config.qp);
        if own.qp_type != QpType::Rc || own.state() != QpState::Rts || !peer.state().receives() {
            return Vec::new();
        }
        let (own, peer, ends) = (own.attributes, peer.attributes, [(sender, 1), (receiver, 0)]);
        let psn = (own.sq_psn != peer.rq_psn).then(|| {
            (
                "PSN",
                ends,
                format!(
                    "QP {sender:#x} has sq_psn {}, but QP {receiver:#x} has rq_psn {}",
                    own.sq_psn, peer.rq_psn
                ),
            )
        });
        let depth = (own.max_rd_atomic > peer.max_dest_rd_atomic).then(|| {
            let (asked, served) = (own.max_rd_atomic, peer.max_dest_rd_atomic);
            ("READ depth", ends, format!("QP {sender:#x} has max_rd_atomic {asked}, but QP {receiver:#x} has max_dest_rd_atomic {served}"))
        });
        psn.into_iter().chain(depth).collect()
    }
}

type Disagreement = (&'static str, [(u32, usize); 2], String);
