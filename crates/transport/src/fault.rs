//! Everything that can go wrong with a request: what each end reports, and why in words.

use serde::{Deserialize, Serialize};
use softib_wire::Psn;

use crate::{Access, AddressVector, AsyncEvent, KeyFault, QpState, QpType, Status, WindowFault};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    Local(LocalFault),
    Unanswered(DropCause),
    /// No receive is posted. Carries the responder's `min_rnr_timer`.
    ReceiverNotReady(u8),
    Nak(Nak),
}

/// What the requester finds wrong by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
pub enum LocalFault {
    #[error("local length error: the message has {length} bytes, and this QP's limit is {limit}")]
    TooLong { length: u64, limit: u32 },
    #[error("local length error: an atomic needs a buffer of 8 bytes, not {0}")]
    AtomicLength(u64),
    #[error("local protection error: {0}")]
    Key(#[from] KeyFault),
    #[error("local protection error: the buffer is registered, but its memory cannot be reached")]
    Memory,
    #[error("memory window error: {0}")]
    Window(#[from] WindowFault),
    #[error(
        "bad response: this QP's path MTU is {own}, but the peer answered the READ with its own, {peer}"
    )]
    ResponseMtu { own: u32, peer: u32 },
    #[error("bad response: the peer's answer does not fit the request")]
    Response,
    #[error("general error: the request was overwritten in shared memory")]
    Corrupt,
}

/// Why a packet was dropped without an answer. Each text continues a sentence whose subject is the peer QP.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DropCause {
    #[error("does not exist")]
    NoSuchQp,
    #[error("cannot be reached")]
    Unreachable,
    #[error("is not on a port with {0}")]
    OtherPort(AddressVector),
    #[error("is of another type, {0}")]
    OtherType(QpType),
    #[error("is not the other half of this QP: XRC_SEND and XRC_RECV go only together")]
    OtherXrcRole,
    #[error("was {} in {}", if *.0 == QpState::Err { "already" } else { "still" }, .0)]
    NotReceiving(QpState),
    #[error("has P_Key {expected:#06x}, which does not admit this QP's {sent:#06x}")]
    Partition { sent: u16, expected: u16 },
    #[error("is connected to QP {0:#x}, not to this one")]
    ConnectedElsewhere(u32),
    #[error("sends its acknowledgements to {0}, which is not this QP's port")]
    AnswersElsewhere(AddressVector),
    #[error("expected PSN {expected}, but this QP sent {sent}")]
    Psn { sent: Psn, expected: Psn },
    #[error("has Q_Key {expected:#x}, not {sent:#x}")]
    Qkey { sent: u32, expected: u32 },
}

/// The cause of a NAK: why the responder turned a request down. On UC and UD no NAK is sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Nak {
    #[error("the responder's qp_access_flags lack {0}")]
    Disabled(Access),
    #[error("the responder's max_dest_rd_atomic is 0")]
    NoResponderResources,
    #[error("the address of an atomic must be a multiple of 8, and {0:#x} is not")]
    Misaligned(u64),
    #[error("the path MTUs differ: {requester} at the requester, {responder} at the responder")]
    Mtu { requester: u32, responder: u32 },
    #[error("the WRITE is longer than the {0} bytes that it announced")]
    BeyondAnnouncedLength(u32),
    #[error("remote_srqn {0:#x} is not an SRQ of the responder's XRC domain")]
    NoSuchSrq(u32),
    #[error("a packet does not fit into its message")]
    Disorder,
    #[error("{0}")]
    RemoteKey(KeyFault),
    /// The same for a WRITE with immediate whose only packet has taken a receive.
    #[error("{0}")]
    ImmediateKey(KeyFault),
    #[error("the key cannot be invalidated: {0}")]
    Invalidation(WindowFault),
    #[error("the message needs {needed} bytes{}, but the receive has {room}", if *.datagram { " with the 40 for the GRH" } else { "" })]
    ReceiveTooShort { needed: u64, room: u64, datagram: bool },
    #[error("the receive's buffer is not usable: {0}")]
    ReceiveKey(KeyFault),
    #[error("the receive's buffer is registered, but its memory cannot be reached")]
    ReceiveMemory,
    #[error("the target is registered, but its memory cannot be reached")]
    TargetMemory,
}

/// What a NAK does to the responder.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reaction {
    Drop,
    /// The receive completes with this status, and the QP goes to ERR.
    FailReceive(Status),
    /// The receive completes with this status, and the QP goes on.
    SpoilReceive(Status),
    /// The QP goes to ERR and raises this event.
    Raise(AsyncEvent),
}

impl Nak {
    pub fn reaction(&self, responder: QpType) -> Reaction {
        match self {
            // Otherwise any sender could put an unreliable QP out of service.
            Self::ReceiveTooShort { .. } if !responder.is_reliable() => {
                Reaction::SpoilReceive(Status::LocalLength)
            }
            Self::ReceiveTooShort { .. } => Reaction::FailReceive(Status::LocalLength),
            Self::ReceiveKey(_) | Self::ReceiveMemory => {
                Reaction::FailReceive(Status::LocalProtection)
            }
            _ if !responder.is_reliable() => Reaction::Drop,
            Self::ImmediateKey(_) => Reaction::FailReceive(Status::LocalAccess),
            Self::RemoteKey(_)
            | Self::Invalidation(_)
            | Self::Misaligned(_)
            | Self::NoResponderResources => Reaction::Raise(AsyncEvent::QpAccessError),
            Self::TargetMemory => Reaction::Raise(AsyncEvent::QpFatal),
            _ => Reaction::Raise(AsyncEvent::QpRequestError),
        }
    }
}

impl Fault {
    /// The request's status once no retry is left. An unreliable QP never hears of the far end.
    pub fn status(&self, requester: QpType) -> Status {
        match self {
            Self::Local(LocalFault::TooLong { .. } | LocalFault::AtomicLength(_)) => {
                Status::LocalLength
            }
            Self::Local(LocalFault::Key(_) | LocalFault::Memory) => Status::LocalProtection,
            Self::Local(LocalFault::Window(_)) => Status::WindowBind,
            Self::Local(LocalFault::ResponseMtu { .. } | LocalFault::Response) => {
                Status::BadResponse
            }
            Self::Local(LocalFault::Corrupt) => Status::General,
            _ if !requester.is_reliable() => Status::Success,
            Self::Unanswered(_) => Status::RetriesExhausted,
            Self::ReceiverNotReady(_) => Status::RnrRetriesExhausted,
            Self::Nak(Nak::RemoteKey(_) | Nak::ImmediateKey(_) | Nak::Invalidation(_)) => {
                Status::RemoteAccess
            }
            Self::Nak(Nak::ReceiveKey(_) | Nak::ReceiveMemory | Nak::TargetMemory) => {
                Status::RemoteOperation
            }
            Self::Nak(_) => Status::RemoteInvalidRequest,
        }
    }

    /// Whether the message just vanishes, with neither end told.
    pub fn is_silent_loss(&self, qp_type: QpType) -> bool {
        self.status(qp_type) == Status::Success
            && !matches!(self, Self::Nak(nak) if nak.reaction(qp_type) != Reaction::Drop)
    }
}
