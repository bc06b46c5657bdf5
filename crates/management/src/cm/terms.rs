//! How a REQ and its REP configure the two QPs.

use softib_transport::{Access, AttributeMask, Modification, QpAttributes, QpState, QpType};
use softib_wire::cm::{Rep, Req};
use softib_wire::{Mtu, Psn};

/// What has been agreed for one side's QP so far.
#[derive(Clone, Copy, Debug)]
pub struct Terms(pub QpAttributes);

impl Terms {
    /// The terms of the side that sends `req`. `own` has the port, the address and the ACK timeout.
    pub fn offered(req: &Req, own: QpAttributes) -> Self {
        Self(QpAttributes {
            path_mtu: Mtu::from_code(req.mtu.into()).unwrap_or_default(),
            retry_count: req.retry_count,
            rq_psn: Psn::new(req.starting_psn),
            max_dest_rd_atomic: req.responder_resources,
            max_rd_atomic: req.initiator_depth,
            ..own
        })
    }

    /// The terms of the side that receives `req`. `own` also has the PSN that this side expects.
    pub fn requested(req: &Req, own: QpAttributes) -> Self {
        Self(QpAttributes {
            dest_qpn: req.qpn,
            rq_psn: own.rq_psn,
            sq_psn: Psn::new(req.starting_psn),
            rnr_retry: req.rnr_retry,
            max_dest_rd_atomic: req.initiator_depth,
            max_rd_atomic: req.responder_resources,
            ..Self::offered(req, own).0
        })
    }

    /// The active side's terms once it has the REP, which has the last word.
    #[must_use]
    pub fn replied(self, rep: &Rep) -> Self {
        Self(QpAttributes {
            dest_qpn: rep.qpn,
            sq_psn: Psn::new(rep.starting_psn),
            rnr_retry: rep.rnr_retry,
            max_dest_rd_atomic: rep.initiator_depth,
            max_rd_atomic: rep.responder_resources,
            ..self.0
        })
    }

    /// What takes a connected QP to INIT, RTR or RTS.
    pub fn transition(&self, qp_type: QpType, state: QpState) -> Option<Modification> {
        use AttributeMask as M;
        let reliable = |mask| if qp_type.is_reliable() { mask } else { M::empty() };
        let mask = match state {
            QpState::Init => M::ACCESS_FLAGS | M::PKEY_INDEX | M::PORT,
            QpState::Rtr => {
                M::AV
                    | M::PATH_MTU
                    | M::DEST_QPN
                    | M::RQ_PSN
                    | reliable(M::MAX_DEST_RD_ATOMIC | M::MIN_RNR_TIMER)
            }
            QpState::Rts => {
                M::SQ_PSN | reliable(M::TIMEOUT | M::RETRY_CNT | M::RNR_RETRY | M::MAX_QP_RD_ATOMIC)
            }
            _ => return None,
        };
        let access = match self.0.max_dest_rd_atomic {
            0 => Access::REMOTE_WRITE,
            _ => Access::REMOTE_WRITE | Access::REMOTE_READ | Access::REMOTE_ATOMIC,
        };
        let attributes = QpAttributes { state, access, ..self.0 };
        Some(Modification { mask: mask | M::STATE, attributes, ..Modification::default() })
    }
}
