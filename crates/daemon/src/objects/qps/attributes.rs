//! The changes that a QP's record goes through between its creation and its end.

use softib_adapter::fabric::{self, Explanation, QpTag};
use softib_control::Failure;
use softib_shm::atomic::AtomicU32;
use softib_shm::atomic::Ordering::{Relaxed, Release};
use softib_transport::{AttributeMask, Modification, QpAttributes, QpState};
use softib_wire::Psn;

use super::{Drain, Qps, SendState};
use crate::allocation::Purpose;
use crate::handles::Qpn;
use crate::objects::store::{Part, Store};

const PSN_BYTES: u64 = size_of::<AtomicU32>() as u64;
const EXPLANATION_BYTES: u64 = size_of::<Explanation>() as u64;

impl Qps {
    /// Gives a QP the checked `attributes` that `change` leads to. The caller publishes them.
    pub fn set_attributes(
        &mut self,
        store: &mut Store,
        qpn: Qpn,
        change: &Modification,
        attributes: QpAttributes,
    ) -> Result<(), Failure> {
        let requester = &self.fabric.qp(qpn.0).requester;
        if change.mask.contains(AttributeMask::RQ_PSN) {
            self[qpn].config.expected_psn = store.allocate(self, PSN_BYTES, Purpose::Upkeep)?;
            if let Some(psn) = self.expected_psn(qpn) {
                psn.store(attributes.rq_psn.value(), Relaxed);
            }
        }
        if change.mask.contains(AttributeMask::SQ_PSN) {
            requester.psn.store(attributes.sq_psn.value(), Relaxed);
        }
        let qp = &mut self[qpn];
        let state = attributes.state;
        if state != qp.config.qp.state() {
            let notify = change.notify_when_drained
                && change.mask.contains(AttributeMask::EN_SQD_ASYNC_NOTIFY);
            qp.drain = (state == QpState::Sqd)
                .then(|| Drain { until: requester.tail.load(Relaxed), notify });
        }
        qp.config.qp.attributes = attributes;
        qp.config.awaits_first_packet =
            state == QpState::Rtr && qp.config.qp.qp_type.is_connected();
        Ok(())
    }

    /// Starts the next incarnation of a QP that is reset and still. The caller publishes it.
    pub fn reincarnate(&mut self, store: &mut Store, qpn: Qpn) {
        let record = self.fabric.qp(qpn.0);
        let of = Part::Queue(qpn.index());
        let qp = &mut self[qpn];
        qp.incarnation = qp.incarnation.wrapping_add(1);
        qp.config.tag = QpTag::new(qpn.0, qp.incarnation);
        qp.orphans = Vec::new();
        qp.send_state = SendState::default();
        qp.drain = None;
        qp.peer_name = None;
        let psn = std::mem::take(&mut qp.config.expected_psn);
        if psn != 0 {
            store.retire_memory(of, psn, PSN_BYTES);
        }
        record.requester.psn.store(0, Relaxed);
        record.explanation.store(0, Release);
        if let Some((_, Some(offset))) = qp.explanation.take() {
            store.retire_memory(of, offset, EXPLANATION_BYTES);
        }
    }

    /// Keeps the cause of a QP's failure, and puts it where its owner finds it.
    pub fn explain(&mut self, store: &mut Store, qpn: Qpn, cause: String) {
        let offset = store.allocate(self, EXPLANATION_BYTES, Purpose::Upkeep).ok();
        if let Some(offset) = offset
            && let Some(record) = self.fabric.arena.get::<Explanation>(offset)
        {
            fabric::publish(record, Some(&cause));
            self.fabric.qp(qpn.0).explanation.store(offset, Release);
        }
        self[qpn].explanation = Some((cause, offset));
    }

    /// The word with the PSN that a QP expects next, once it has been given one.
    pub fn expected_psn(&self, qpn: Qpn) -> Option<&'static AtomicU32> {
        match self[qpn].config.expected_psn {
            0 => None,
            offset => self.fabric.arena.get(offset),
        }
    }

    /// A QP's attributes, with the PSNs as they are now.
    pub fn attributes(&self, qpn: Qpn) -> QpAttributes {
        QpAttributes {
            sq_psn: Psn::new(self.fabric.qp(qpn.0).requester.psn.load(Relaxed)),
            rq_psn: Psn::new(self.expected_psn(qpn).map_or(0, |psn| psn.load(Relaxed))),
            ..self[qpn].config.qp.attributes
        }
    }
}
