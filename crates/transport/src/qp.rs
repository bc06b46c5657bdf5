//! A queue pair as the transport sees it.

use std::fmt;

use serde::{Deserialize, Serialize};
use softib_wire::{Mtu, Psn};

use crate::{Access, AddressVector, KeyUser, Port, QpType};

/// A QP's state. The discriminants are those of the verbs interface.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum QpState {
    #[default]
    Reset,
    Init,
    Rtr,
    Rts,
    Sqd,
    Sqe,
    Err,
}

impl QpState {
    pub const ALL: [Self; 7] =
        [Self::Reset, Self::Init, Self::Rtr, Self::Rts, Self::Sqd, Self::Sqe, Self::Err];

    pub fn from_code(code: u32) -> Option<Self> {
        Self::ALL.get(code as usize).copied()
    }

    #[inline]
    pub fn receives(self) -> bool {
        matches!(self, Self::Rtr | Self::Rts | Self::Sqd | Self::Sqe)
    }

    /// Whether send requests may be posted, be it only to wait or to be flushed.
    #[inline]
    pub fn accepts_sends(self) -> bool {
        !matches!(self, Self::Reset | Self::Init | Self::Rtr)
    }

    pub fn flushes_sends(self) -> bool {
        matches!(self, Self::Sqe | Self::Err)
    }
}

impl fmt::Display for QpState {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(&format!("{self:?}").to_uppercase())
    }
}

/// What `ibv_modify_qp` sets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct QpAttributes {
    pub state: QpState,
    pub access: Access,
    pub pkey_index: u16,
    pub port: u8,
    pub qkey: u32,
    pub address: AddressVector,
    pub path_mtu: Mtu,
    pub dest_qpn: u32,
    pub rq_psn: Psn,
    pub sq_psn: Psn,
    pub timeout: u8,
    pub retry_count: u8,
    pub rnr_retry: u8,
    pub min_rnr_timer: u8,
    pub max_rd_atomic: u8,
    pub max_dest_rd_atomic: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct QueuePair {
    pub number: u32,
    pub qp_type: QpType,
    pub pd: u32,
    /// The domain of the receive queue: its SRQ's, if it has one.
    pub receive_pd: u32,
    pub port: Port,
    pub attributes: QpAttributes,
}

impl QueuePair {
    #[inline]
    pub fn state(&self) -> QpState {
        self.attributes.state
    }

    #[inline]
    pub fn mtu(&self) -> Mtu {
        if self.qp_type.is_datagram() { self.port.mtu } else { self.attributes.path_mtu }
    }

    pub fn pkey(&self) -> u16 {
        self.port.pkey(self.attributes.pkey_index)
    }

    #[inline]
    pub fn local_user(&self) -> KeyUser {
        KeyUser::Local { pd: self.pd }
    }

    #[inline]
    pub fn remote_user(&self) -> KeyUser {
        KeyUser::Remote { pd: self.pd, qpn: self.number }
    }
}
