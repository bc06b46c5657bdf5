//! The QP state machine, and the attributes that each transition takes.

use bitflags::bitflags;
use serde::{Deserialize, Serialize};
use softib_wire::{Gid, QPN_MASK};

use crate::{Port, QpAttributes, QpState, QpType, QueuePair, limits};

bitflags! {
    /// The values are those of the verbs interface.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
    pub struct AttributeMask: u32 {
        const STATE = 1;
        const CUR_STATE = 1 << 1;
        const EN_SQD_ASYNC_NOTIFY = 1 << 2;
        const ACCESS_FLAGS = 1 << 3;
        const PKEY_INDEX = 1 << 4;
        const PORT = 1 << 5;
        const QKEY = 1 << 6;
        const AV = 1 << 7;
        const PATH_MTU = 1 << 8;
        const TIMEOUT = 1 << 9;
        const RETRY_CNT = 1 << 10;
        const RNR_RETRY = 1 << 11;
        const RQ_PSN = 1 << 12;
        const MAX_QP_RD_ATOMIC = 1 << 13;
        const ALT_PATH = 1 << 14;
        const MIN_RNR_TIMER = 1 << 15;
        const SQ_PSN = 1 << 16;
        const MAX_DEST_RD_ATOMIC = 1 << 17;
        const PATH_MIG_STATE = 1 << 18;
        const CAP = 1 << 19;
        const DEST_QPN = 1 << 20;
        const RATE_LIMIT = 1 << 25;
    }
}

/// As a program would write it.
impl std::fmt::Display for AttributeMask {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.iter_names().enumerate().try_for_each(|(index, (name, _))| {
            write!(formatter, "{}IBV_QP_{name}", if index == 0 { "" } else { " | " })
        })
    }
}

/// One call of `ibv_modify_qp`. Only the attributes in `mask` count.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Modification {
    pub mask: AttributeMask,
    pub attributes: QpAttributes,
    pub assumed_state: QpState,
    pub notify_when_drained: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ModifyError {
    #[error("qp_state: a QP cannot go from {0} to {1}")]
    Transition(QpState, QpState),
    #[error("attr_mask lacks {0}, which the transition needs")]
    Missing(AttributeMask),
    #[error("attr_mask has {0}, which the transition does not take")]
    Surplus(AttributeMask),
    #[error("attr_mask has {0}, which is not supported")]
    Unsupported(AttributeMask),
    #[error("{name} is out of range: {value}")]
    Value { name: &'static str, value: u32 },
    #[error("sgid_index: GID {0} is empty")]
    EmptyGid(u32),
    #[error("RoCE needs is_global")]
    GrhRequired,
    #[error("dgid is all zeros")]
    NoDestination,
    #[error("dgid {dgid} and GID {sgid_index}, which is {sgid}, differ in IP version")]
    MixedVersions { sgid_index: u32, sgid: Gid, dgid: Gid },
}

impl ModifyError {
    pub(crate) fn require(
        name: &'static str,
        value: impl Into<u32>,
        valid: bool,
    ) -> Result<(), Self> {
        if valid { Ok(()) } else { Err(Self::Value { name, value: value.into() }) }
    }
}

impl QueuePair {
    /// The attributes after `change`. An error changes nothing.
    pub fn modified(&self, change: &Modification) -> Result<QpAttributes, ModifyError> {
        use AttributeMask as M;
        let Modification { mask, attributes: mut new, .. } = *change;
        // Linux looks at the address before the driver looks at the rest.
        if mask.contains(M::AV) {
            new.address = self.port.resolve(&new.address)?;
        }
        let from = self.state();
        let to = if mask.contains(M::STATE) { new.state } else { from };
        let (required, optional) =
            transition(self.qp_type, from, to).ok_or(ModifyError::Transition(from, to))?;
        let complain = |set: M, error: fn(M) -> ModifyError| match set.is_empty() {
            true => Ok(()),
            false => Err(error(set)),
        };
        complain(required - mask, ModifyError::Missing)?;
        complain(mask - required - optional - M::STATE, ModifyError::Surplus)?;
        complain(mask & (M::ALT_PATH | M::RATE_LIMIT), ModifyError::Unsupported)?;
        if mask.contains(M::CUR_STATE) {
            let assumed = change.assumed_state;
            ModifyError::require("cur_qp_state", assumed as u32, assumed == from)?;
        }
        if to == QpState::Reset {
            return Ok(QpAttributes::default());
        }

        let mut result = QpAttributes { state: to, ..self.attributes };
        macro_rules! take {
            ($($flag:ident => $field:ident $(in $range:expr)?,)*) => {$(
                if mask.contains(M::$flag) {
                    $(ModifyError::require(stringify!($field), new.$field, $range.contains(&new.$field))?;)?
                    result.$field = new.$field;
                }
            )*};
        }
        take! {
            ACCESS_FLAGS => access,
            PKEY_INDEX => pkey_index in 0..self.port.pkeys().len() as u16,
            PORT => port in Port::NUMBER..=Port::NUMBER,
            QKEY => qkey,
            AV => address,
            PATH_MTU => path_mtu,
            DEST_QPN => dest_qpn in 0..=QPN_MASK,
            RQ_PSN => rq_psn,
            SQ_PSN => sq_psn,
            TIMEOUT => timeout in 0..32,
            RETRY_CNT => retry_count in 0..8,
            RNR_RETRY => rnr_retry in 0..8,
            MIN_RNR_TIMER => min_rnr_timer in 0..32,
            MAX_QP_RD_ATOMIC => max_rd_atomic in 0..=limits::OUTSTANDING_READS,
            MAX_DEST_RD_ATOMIC => max_dest_rd_atomic in 0..=limits::OUTSTANDING_READS,
        }
        Ok(result)
    }
}

/// The required and the optional attributes of a legal transition.
fn transition(
    qp_type: QpType,
    from: QpState,
    to: QpState,
) -> Option<(AttributeMask, AttributeMask)> {
    use AttributeMask as M;
    use QpState::{Err, Init, Reset, Rtr, Rts, Sqd, Sqe};
    let none = M::empty();
    let connected = |mask: M| if qp_type.is_datagram() { none } else { mask };
    let reliable = |mask: M| if qp_type.is_reliable() { mask } else { none };
    // What guards incoming packets: the Q_Key of a datagram QP, the access flags of the others.
    let guard = if qp_type.is_datagram() { M::QKEY } else { M::ACCESS_FLAGS };
    let migration = connected(M::ALT_PATH | M::PATH_MIG_STATE);
    let retries = M::TIMEOUT | M::RETRY_CNT | M::RNR_RETRY | M::MAX_QP_RD_ATOMIC;
    let responder = M::MAX_DEST_RD_ATOMIC | M::MIN_RNR_TIMER;
    let sending = M::CUR_STATE | guard | migration | reliable(M::MIN_RNR_TIMER) | M::RATE_LIMIT;
    Some(match (from, to) {
        (_, Reset) | (Init | Rtr | Rts | Sqd | Sqe | Err, Err) => (none, none),
        (Reset, Init) => (M::PKEY_INDEX | M::PORT | guard, none),
        (Init, Init) => (none, M::PKEY_INDEX | M::PORT | guard),
        (Init, Rtr) => (
            connected(M::AV | M::PATH_MTU | M::DEST_QPN | M::RQ_PSN) | reliable(responder),
            M::PKEY_INDEX | guard | connected(M::ALT_PATH),
        ),
        (Rtr, Rts) => (M::SQ_PSN | reliable(retries), sending),
        (Rts | Sqd, Rts) => (none, sending),
        (Rts, Sqd) => (none, M::EN_SQD_ASYNC_NOTIFY),
        (Sqd, Sqd) => (
            none,
            M::PKEY_INDEX
                | guard
                | migration
                | connected(M::AV)
                | reliable(M::PORT | retries | responder),
        ),
        (Sqe, Rts) => (none, M::CUR_STATE | guard),
        _ => return None,
    })
}
