//! The transport services, and the table of what each does.
//!
//! Code that depends on a QP's type asks this table, and does not name the type.

use std::fmt;

use serde::{Deserialize, Serialize};
use softib_wire::packet::Service;

use crate::{Opcode, QpState};

/// A QP's transport service. The discriminants are those of the verbs interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum QpType {
    Rc = 2,
    Uc = 3,
    Ud = 4,
}

/// One row of the table of services.
struct Row {
    name: &'static str,
    on_the_wire: Service,
    is_reliable: bool,
    is_datagram: bool,
    /// Whether it has WRITE, and the operations on memory windows.
    has_rdma: bool,
}

impl QpType {
    pub const ALL: [Self; 3] = [Self::Rc, Self::Uc, Self::Ud];

    #[inline(always)]
    const fn row(self) -> Row {
        match self {
            Self::Rc => Row {
                name: "RC",
                on_the_wire: Service::Rc,
                is_reliable: true,
                is_datagram: false,
                has_rdma: true,
            },
            Self::Uc => Row {
                name: "UC",
                on_the_wire: Service::Uc,
                is_reliable: false,
                is_datagram: false,
                has_rdma: true,
            },
            Self::Ud => Row {
                name: "UD",
                on_the_wire: Service::Ud,
                is_reliable: false,
                is_datagram: true,
                has_rdma: false,
            },
        }
    }

    /// The service with this `ibv_qp_type`.
    pub fn from_code(code: u32) -> Option<Self> {
        Self::ALL.into_iter().find(|qp_type| *qp_type as u32 == code)
    }

    /// Whether the responder acknowledges, so that the requester retries and learns of errors.
    #[inline(always)]
    pub fn is_reliable(self) -> bool {
        self.row().is_reliable
    }

    /// Whether each WQE names its destination, and a message is one packet.
    #[inline(always)]
    pub fn is_datagram(self) -> bool {
        self.row().is_datagram
    }

    /// Whether the QP has one peer, which its attributes name.
    #[inline(always)]
    pub fn is_connected(self) -> bool {
        !self.is_datagram()
    }

    /// Whether a WQE may have this opcode.
    #[inline]
    pub fn allows(self, opcode: Opcode) -> bool {
        match opcode {
            Opcode::Send | Opcode::SendWithImmediate => true,
            _ if opcode.has_response() => self.row().has_rdma && self.is_reliable(),
            _ => self.row().has_rdma,
        }
    }

    /// The state that a failed send WQE leaves the QP in.
    pub fn state_after_send_error(self) -> QpState {
        if self.is_reliable() { QpState::Err } else { QpState::Sqe }
    }
}

impl From<QpType> for Service {
    fn from(qp_type: QpType) -> Self {
        qp_type.row().on_the_wire
    }
}

impl From<Service> for QpType {
    fn from(service: Service) -> Self {
        match service {
            Service::Rc | Service::Xrc => Self::Rc,
            Service::Uc => Self::Uc,
            Service::Ud => Self::Ud,
        }
    }
}

impl fmt::Display for QpType {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.row().name)
    }
}
