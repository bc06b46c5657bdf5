//! Creating, modifying and destroying queue pairs.

use softib_adapter::fabric::{
    self, Explanation, INDEX_BITS, MemberId, QpConfig, QpRecord, QpTag, ReceiveView, SendPlace,
    Xrc, index_of,
};
use softib_control::{Failure, QpRequest, Reply};
use softib_shm::atomic::AtomicU32;
use softib_shm::atomic::Ordering::{Relaxed, Release};
use softib_shm::receive_ring::Receive;
use softib_transport::{
    AttributeMask, Modification, QpAttributes, QpState, QueuePair, Subject, limits,
};
use softib_wire::{Psn, QPN_MASK};

use super::srqs::check_queue_size;
use super::{Part, Registry, Retired};
use crate::allocation::Purpose;
use crate::checking::History;
use crate::ports::PortChange;

use crate::deferred::{Drain, SendState};
use crate::link::ProgramEnd;
use crate::timers::Timer;

const PSN_BYTES: u64 = size_of::<AtomicU32>() as u64;

pub struct Qp {
    pub config: QpConfig,
    pub receives: ReceiveView,
    incarnation: u32,
    /// The cause of its first failure, and where its owner finds that.
    pub explanation: Option<(String, Option<u64>)>,
    /// Receives of its own queue that a sender took and will never complete.
    pub orphans: Vec<Receive>,
    pub send_state: SendState,
    pub drain: Option<Drain>,
    /// Who had the peer QP when it was connected, for explanations after that has gone.
    pub peer_name: Option<String>,
    /// From RTR on, if packets may come for it.
    pub packets: Option<Box<ProgramEnd>>,
    /// Among the QPs that its process has created, from 1.
    pub ordinal: u64,
    pub history: History,
}

impl Qp {
    pub fn is_internal(&self) -> bool {
        self.config.xrc.is_some_and(Xrc::is_internal)
    }

    /// Garbage in the record counts as an empty queue.
    pub fn queued(&self, record: &QpRecord) -> u32 {
        Some(record.requester.queued())
            .filter(|queued| *queued <= self.config.sends.depth)
            .unwrap_or(0)
    }
}

impl Registry {
    pub fn qp_with_tag(&self, tag: QpTag) -> Option<&Qp> {
        let qp: &Qp = self.qps.get(*self.qp_numbers.get(&tag.qp_index())?)?;
        (qp.config.tag == tag).then_some(qp)
    }

    pub fn publish_qp(&self, qpn: u32) {
        fabric::publish(&self.fabric.qp(qpn).config, self.qps.get(qpn).map(|qp| &qp.config));
        if let Some(Xrc::Target(domain)) = self.qps.get(qpn).and_then(|qp| qp.config.xrc) {
            self.xrc.proxies(domain).for_each(|proxy| self.publish_qp(proxy));
        }
    }

    /// Gives its incarnation too.
    pub fn take_qp_number(&mut self) -> Result<(u32, u32), Failure> {
        let (index, incarnation) = self.qp_indices.take(self.qps.count(), limits::QPS)?;
        Ok(((incarnation << INDEX_BITS | index) & QPN_MASK, incarnation))
    }

    /// For a number that never had a record.
    pub fn give_back_qp_number(&mut self, number: u32, incarnation: u32) {
        self.timers.cancel(Timer::Sends(number));
        self.qp_indices.give_back(index_of(number), incarnation);
    }

    pub fn create_qp(&mut self, member: MemberId, request: QpRequest) -> Result<u32, Failure> {
        let QpRequest { pd, qp_type, send_cq, receive_cq, srq, capacities: sizes, xrc: role } =
            request;
        let owner = self.pds.owned(member, pd)?.owner;
        self.cqs.beside(owner, send_cq)?;
        let xrc = role.map(|role| self.xrc.resolve(owner, role)).transpose()?;
        let state =
            if matches!(xrc, Some(Xrc::SrqProxy(_))) { QpState::Rtr } else { QpState::Reset };
        self.cqs.beside(owner, receive_cq)?;
        let shared = srq
            .map(|srq| self.srqs.beside(owner, srq))
            .transpose()?
            .map(|srq| (srq.place, srq.view, srq.pd));
        check_queue_size("send_", sizes.send_depth, sizes.send_sges)?;
        if shared.is_none() {
            check_queue_size("recv_", sizes.receive_depth, sizes.receive_sges)?;
        }
        if sizes.inline_bytes > limits::INLINE_BYTES {
            return Err(Failure::invalid(format!(
                "max_inline_data is {}, and the adapter's limit is {}",
                sizes.inline_bytes,
                limits::INLINE_BYTES
            )));
        }

        let (number, incarnation) = self.take_qp_number()?;
        let index = index_of(number);
        let mut sends =
            SendPlace { offset: 0, depth: sizes.send_depth, sges: sizes.send_sges.max(1) as u8 };
        let receives = self.allocate(sends.bytes(), Purpose::Growth).and_then(|offset| {
            sends.offset = offset;
            shared.map(Ok).unwrap_or_else(|| {
                match self.allocate_receives(sizes.receive_depth, sizes.receive_sges) {
                    Ok((place, view)) => {
                        Ok((fabric::ReceivePlace { id: index, ..place }, view, pd))
                    }
                    Err(failure) => {
                        Err(failure).inspect_err(|_| self.heap.free(offset, sends.bytes()))
                    }
                }
            })
        });
        let (place, receives, receive_pd) =
            receives.inspect_err(|_| self.retire(Retired::Qp { index, incarnation }))?;

        let adapter = self.contexts[owner.context].adapter;
        let port = self.subnet.port(adapter);
        if !xrc.is_some_and(Xrc::is_internal) {
            self.members.entry(member).and_modify(|member| member.qps_created += 1);
        }
        let config = QpConfig {
            qp: QueuePair {
                number,
                qp_type,
                pd,
                receive_pd,
                port,
                attributes: QpAttributes { state, ..QpAttributes::default() },
            },
            tag: QpTag::new(number, incarnation),
            owner: member,
            adapter: adapter as u16,
            send_cq,
            receive_cq,
            sends,
            receives: place,
            expected_psn: 0,
            has_srq: shared.is_some(),
            awaits_first_packet: false,
            by_packets: false,
            xrc,
        };
        self.count_users(&config, 1);
        self.fabric.qp(number).reset();
        let qp = Qp {
            config,
            receives,
            incarnation,
            explanation: None,
            orphans: Vec::new(),
            send_state: SendState::default(),
            drain: None,
            peer_name: None,
            packets: None,
            ordinal: self.members[&member].qps_created,
            history: History::default(),
        };
        self.qps.insert(number, owner, qp);
        self.qp_numbers.insert(index, number);
        role.inspect(|role| self.xrc.add(number, *role));
        self.meters.open(number, adapter);
        self.publish_qp(number);
        Ok(number)
    }

    pub(super) fn count_users(&mut self, config: &QpConfig, change: i32) {
        let count = |users: &mut u32| *users = users.wrapping_add_signed(change);
        count(&mut self.pds[config.qp.pd].users);
        count(&mut self.cqs[config.send_cq].users);
        count(&mut self.cqs[config.receive_cq].users);
        if config.has_srq {
            count(&mut self.srqs[config.receives.id].users);
        }
    }

    /// The owner holds its posting lock during this call, so none of its threads has the lease.
    pub fn modify_qp(
        &mut self,
        member: MemberId,
        qpn: u32,
        change: &Modification,
    ) -> Result<(), Failure> {
        // What was queued behind a failure is flushed, however many turns that takes.
        let mut left = u32::MAX;
        while let qp = self.qps.owned(member, qpn)?
            && qp.config.qp.state() == QpState::Sqe
            && let queued = qp.queued(self.fabric.qp(qpn))
            && std::mem::replace(&mut left, queued) > queued
        {
            self.visit(qpn);
        }
        let (config, record) = (self.qps[qpn].config, self.fabric.qp(qpn));
        let change = &super::xrc::for_half(config.xrc, config.qp.state(), change);
        let mut attributes = config.qp.modified(change)?;
        if change.mask.contains(AttributeMask::AV) {
            attributes.address = self.subnet.route_from(&config.qp.port, &attributes.address)?;
        }
        if attributes.state != config.qp.state() {
            let change = || {
                (
                    format!("{} to {}", config.qp.state(), attributes.state),
                    match attributes.state {
                        QpState::Rtr if config.qp.qp_type.is_connected() => {
                            format!("peer QP {:#x}", attributes.dest_qpn)
                        }
                        _ => String::new(),
                    },
                )
            };
            self.recorder.note("adapter", (Some(member), Some(qpn)), change);
        }
        match attributes.state {
            QpState::Reset => self.reset_qp(qpn),
            QpState::Err => self.enter_error(qpn),
            state => {
                if change.mask.contains(AttributeMask::RQ_PSN) {
                    self.qps[qpn].config.expected_psn =
                        self.allocate(PSN_BYTES, Purpose::Upkeep)?;
                    self.expected_psn(qpn)
                        .inspect(|psn| psn.store(attributes.rq_psn.value(), Relaxed));
                }
                if change.mask.contains(AttributeMask::SQ_PSN) {
                    record.requester.psn.store(attributes.sq_psn.value(), Relaxed);
                }
                if change.mask.contains(AttributeMask::DEST_QPN) {
                    self.qps[qpn].peer_name = self.name_of(attributes.dest_qpn);
                }
                let qp = &mut self.qps[qpn];
                qp.config.qp.attributes = attributes;
                qp.config.awaits_first_packet =
                    state == QpState::Rtr && config.qp.qp_type.is_connected();
                if state != config.qp.state() {
                    let notify = change.notify_when_drained
                        && change.mask.contains(AttributeMask::EN_SQD_ASYNC_NOTIFY);
                    qp.drain = (state == QpState::Sqd)
                        .then(|| Drain { until: record.requester.tail.load(Relaxed), notify });
                }
                if config.xrc.is_none()
                    && matches!(
                        (config.qp.state(), state),
                        (QpState::Init, QpState::Rtr) | (QpState::Rtr, QpState::Rts)
                    )
                {
                    self.check_connection(qpn);
                }
                self.choose_link(qpn, change.mask.contains(AttributeMask::SQ_PSN));
                self.publish_qp(qpn);
                if !attributes.access.contains(config.qp.attributes.access) {
                    self.revoke_copies(member);
                    self.stop_xrc_senders(qpn);
                }
                self.visit(qpn);
            }
        }
        Ok(())
    }

    /// Discards all requests without completions, and starts the QP's next incarnation.
    fn reset_qp(&mut self, qpn: u32) {
        self.report_stalls(qpn);
        self.meters.account(index_of(qpn), &self.qps, &mut self.subnet);
        if let Some(peer) = self.partner(qpn) {
            self.qps[peer].history.peer_has_left = true;
        }
        self.qps[qpn].history.peer_has_left = false;
        self.stop_sending_packets(qpn);
        let qp = &mut self.qps[qpn];
        (qp.packets, qp.config.by_packets) = (None, false);
        let could_receive = qp.config.qp.state().receives();
        qp.config.qp.attributes = QpAttributes::default();
        qp.config.awaits_first_packet = false;
        self.publish_qp(qpn);
        if could_receive {
            self.stop_senders(qpn);
        }
        self.abandon_sends(qpn);
        self.timers.cancel(Timer::Sends(qpn));
        // What was acknowledged must be in its buffer, though nobody will poll for it.
        self.settle(self.qps[qpn].config.receive_cq);

        let qp = &mut self.qps[qpn];
        qp.incarnation = qp.incarnation.wrapping_add(1);
        qp.config.tag = QpTag::new(qpn, qp.incarnation);
        (qp.orphans, qp.send_state, qp.drain, qp.peer_name) = Default::default();
        let (psn, explanation) =
            (std::mem::take(&mut qp.config.expected_psn), qp.explanation.take());
        let (record, of) = (self.fabric.qp(qpn), Part::Queue(index_of(qpn)));
        if psn != 0 {
            self.retire(Retired::Memory { of, offset: psn, bytes: PSN_BYTES });
        }
        record.requester.psn.store(0, Relaxed);
        record.explanation.store(0, Release);
        if let Some((_, Some(offset))) = explanation {
            self.retire(Retired::Memory { of, offset, bytes: size_of::<Explanation>() as u64 });
        }
        self.publish_qp(qpn);
    }

    pub fn expected_psn(&self, qpn: u32) -> Option<&'static AtomicU32> {
        Some(self.qps[qpn].config.expected_psn)
            .filter(|offset| *offset != 0)
            .and_then(|offset| self.fabric.arena.get(offset))
    }

    pub(super) fn query_qp(&self, member: MemberId, qpn: u32) -> Result<Reply, Failure> {
        let (qp, record) = (self.qps.owned(member, qpn)?, self.fabric.qp(qpn));
        self.check_own_records(qpn);
        let attributes = QpAttributes {
            sq_psn: Psn::new(record.requester.psn.load(Relaxed)),
            rq_psn: Psn::new(self.expected_psn(qpn).map_or(0, |psn| psn.load(Relaxed))),
            ..qp.config.qp.attributes
        };
        Ok(Reply::Attributes { attributes, draining: qp.drain.is_some() })
    }

    pub fn destroy_qp(&mut self, qpn: u32) {
        self.reset_qp(qpn);
        let Some(qp) = self.qps.remove(qpn) else { return };
        self.publish_qp(qpn);
        self.qp_numbers.remove(&index_of(qpn));
        qp.config.xrc.inspect(|role| self.xrc.remove(qpn, *role));
        self.count_users(&qp.config, -1);
        if qp.users > 0 {
            self.leave_all_groups(qpn);
        }
        self.count_for_runs(qp.owner.member, qpn);
        self.withdraw_events(qp.owner.context, Subject::Qp, qpn);
        if !qp.config.has_srq {
            self.retire_receives(qp.config.receives);
        }
        self.retire(Retired::Memory {
            of: Part::Queue(index_of(qpn)),
            offset: qp.config.sends.offset,
            bytes: qp.config.sends.bytes(),
        });
        self.retire_qp(&qp.config, qp.incarnation);
    }

    /// Gives the QPs of a port what has changed there.
    pub fn follow_port(&mut self, change: &PortChange) {
        if let Some(port) = change.port {
            for qpn in self.qps.handles_where(|qp| usize::from(qp.config.adapter) == change.adapter)
            {
                self.qps[qpn].config.qp.port = port;
                self.publish_qp(qpn);
            }
        }
        if change.is_readdressed {
            self.renew_routes();
        }
    }

    /// Publishes the route between two QPs again. Garbage must not cut their adapters off for good.
    pub fn recheck_route(&self, qpn: u32, peer: u32) {
        let adapter = |qpn| self.qps.get(qpn).map(|qp| usize::from(qp.config.adapter));
        if let Some((own, far)) = adapter(qpn).zip(adapter(peer))
            && self.subnet.publish_routes(self.fabric, [(own, far), (far, own)])
        {
            self.renew_routes();
        }
    }

    /// Has every requester look for its responder again.
    pub fn renew_routes(&self) {
        for qp in self.qps.values() {
            self.publish_qp(qp.config.qp.number);
        }
    }
}
