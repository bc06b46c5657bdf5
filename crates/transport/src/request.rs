//! Work requests, and the requester's own checks.

use bitflags::bitflags;
use serde::{Deserialize, Serialize};

use crate::{Access, KeyTable, LocalFault, QpState, QueuePair, Span, Spans, limits};

/// The discriminants are those of the verbs interface.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Opcode {
    Write,
    WriteWithImmediate,
    #[default]
    Send,
    SendWithImmediate,
    Read,
    CompareSwap,
    FetchAdd,
    LocalInvalidate,
    BindWindow,
    SendWithInvalidate,
    AtomicWrite = 15,
}

impl Opcode {
    pub const ALL: [Self; 11] = [
        Self::Write,
        Self::WriteWithImmediate,
        Self::Send,
        Self::SendWithImmediate,
        Self::Read,
        Self::CompareSwap,
        Self::FetchAdd,
        Self::LocalInvalidate,
        Self::BindWindow,
        Self::SendWithInvalidate,
        Self::AtomicWrite,
    ];

    #[inline]
    pub fn from_code(code: u32) -> Option<Self> {
        // Spelled out, so that it compiles to one comparison.
        Some(match code {
            0 => Self::Write,
            1 => Self::WriteWithImmediate,
            2 => Self::Send,
            3 => Self::SendWithImmediate,
            4 => Self::Read,
            5 => Self::CompareSwap,
            6 => Self::FetchAdd,
            7 => Self::LocalInvalidate,
            8 => Self::BindWindow,
            9 => Self::SendWithInvalidate,
            15 => Self::AtomicWrite,
            _ => return None,
        })
    }

    /// Its constant, without `IBV_WR_`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Write => "RDMA_WRITE",
            Self::WriteWithImmediate => "RDMA_WRITE_WITH_IMM",
            Self::Send => "SEND",
            Self::SendWithImmediate => "SEND_WITH_IMM",
            Self::Read => "RDMA_READ",
            Self::CompareSwap => "ATOMIC_CMP_AND_SWP",
            Self::FetchAdd => "ATOMIC_FETCH_AND_ADD",
            Self::LocalInvalidate => "LOCAL_INV",
            Self::BindWindow => "BIND_MW",
            Self::SendWithInvalidate => "SEND_WITH_INV",
            Self::AtomicWrite => "ATOMIC_WRITE",
        }
    }

    #[inline]
    pub fn is_send(self) -> bool {
        matches!(self, Self::Send | Self::SendWithImmediate | Self::SendWithInvalidate)
    }

    #[inline]
    pub fn is_write(self) -> bool {
        matches!(self, Self::Write | Self::WriteWithImmediate)
    }

    #[inline]
    pub fn is_atomic(self) -> bool {
        matches!(self, Self::CompareSwap | Self::FetchAdd)
    }

    /// Whether it acts on one aligned word of 8 bytes.
    #[inline]
    pub fn takes_word(self) -> bool {
        self.is_atomic() || self == Self::AtomicWrite
    }

    /// Whether bytes come back, into the request's own buffers.
    #[inline]
    pub fn fetches(self) -> bool {
        self == Self::Read || self.is_atomic()
    }

    /// Whether the responder answers with more than an ACK.
    #[inline]
    pub fn has_response(self) -> bool {
        self.fetches() || self == Self::AtomicWrite
    }

    /// How many bytes of `list` the request moves. An atomic leaves all but the first 8 alone.
    #[inline]
    pub fn length_of(self, list: &[Sge]) -> u64 {
        let length = Sge::total_length(list);
        if self.is_atomic() { length.min(8) } else { length }
    }

    /// Whether it never leaves the adapter.
    #[inline]
    pub fn is_local(self) -> bool {
        matches!(self, Self::LocalInvalidate | Self::BindWindow)
    }

    #[inline]
    pub fn has_immediate(self) -> bool {
        matches!(self, Self::SendWithImmediate | Self::WriteWithImmediate)
    }

    /// The right that the responder's QP and key must grant.
    #[inline]
    pub fn remote_access(self) -> Access {
        match self {
            Self::Write | Self::WriteWithImmediate | Self::AtomicWrite => Access::REMOTE_WRITE,
            Self::Read => Access::REMOTE_READ,
            Self::CompareSwap | Self::FetchAdd => Access::REMOTE_ATOMIC,
            _ => Access::empty(),
        }
    }
}

/// What an atomic does to its word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Atomic {
    FetchAdd(u64),
    CompareSwap { compare: u64, swap: u64 },
    Write(u64),
}

impl Atomic {
    /// What it leaves in a word that held `original`.
    pub fn apply(self, original: u64) -> u64 {
        match self {
            Self::FetchAdd(addend) => original.wrapping_add(addend),
            Self::CompareSwap { compare, swap } if original == compare => swap,
            Self::CompareSwap { .. } => original,
            Self::Write(word) => word,
        }
    }
}

bitflags! {
    /// The values are those of the verbs interface.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
    pub struct SendFlags: u8 {
        /// Needs no work, because a QP's requests run strictly one after another.
        const FENCE = 1;
        const SIGNALED = 1 << 1;
        const SOLICITED = 1 << 2;
        const INLINE = 1 << 3;
    }
}

/// A scatter/gather entry, laid out as `ibv_sge`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[repr(C)]
pub struct Sge {
    pub address: u64,
    pub length: u32,
    pub key: u32,
}

impl Sge {
    #[inline]
    pub fn total_length(list: &[Self]) -> u64 {
        list.iter().map(|sge| u64::from(sge.length)).sum()
    }
}

/// Why a request was not accepted onto its queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PostError {
    #[error("the QP is in {0}")]
    State(QpState),
    #[error("opcode: the QP's type does not have it")]
    Opcode,
    #[error("num_sge is above the max_sge that the queue was created with")]
    TooManySges,
    #[error("the inline data is longer than the max_inline_data that the QP was created with")]
    TooMuchInline,
    #[error("opcode: the adapter does not have this operation")]
    Unsupported,
    #[error(
        "the queue is full: a slot is free only once its completion, or a later one, is polled"
    )]
    Full,
    #[error("num_sge is negative, or sg_list is null")]
    List,
    #[error("a datagram needs an address handle, and no other request takes one")]
    Address,
    #[error("the window is null or of the other type, or mw_access_flags are unknown")]
    Binding,
    #[error("data was set for no request, or for one that takes none of this kind")]
    Data,
    #[error("the QP is in RESET, or takes its receives from an SRQ")]
    NoReceiveQueue,
    #[error("the queue was created before fork")]
    Inherited,
}

impl QueuePair {
    /// Checks a request's own buffers. Appends their memory to `spans`, and gives their length.
    #[inline]
    pub fn check_buffers(
        &self,
        opcode: Opcode,
        flags: SendFlags,
        list: &[Sge],
        keys: &mut impl KeyTable,
        spans: &mut Spans,
    ) -> Result<u32, LocalFault> {
        let length = opcode.length_of(list);
        let limit =
            if self.qp_type.is_datagram() { self.mtu().bytes() } else { limits::MESSAGE_BYTES };
        if length > limit.into() {
            return Err(LocalFault::TooLong { length, limit });
        }
        if opcode.takes_word() && length != 8 {
            return Err(LocalFault::AtomicLength(length));
        }
        let length = length as u32;
        if flags.contains(SendFlags::INLINE) && !opcode.fetches() {
            let used = list.iter().take(limits::SGES).filter(|sge| sge.length > 0);
            spans.extend(used.map(|sge| Span { address: sge.address, length: sge.length }));
        } else {
            let need = if opcode.fetches() { Access::LOCAL_WRITE } else { Access::empty() };
            keys.resolve_list(self.local_user(), need, list, (0, length), spans)?;
        }
        Ok(length)
    }

    /// The Q_Key on the wire: a request that names a controlled one gets the QP's own.
    #[inline]
    pub fn outgoing_qkey(&self, requested: u32) -> u32 {
        if requested & 1 << 31 == 0 { requested } else { self.attributes.qkey }
    }

    /// Checks that the responder cut a READ's `length` bytes as this QP expects.
    #[inline]
    pub fn check_response_mtu(
        &self,
        length: u32,
        responder: softib_wire::Mtu,
    ) -> Result<(), LocalFault> {
        let (own, peer) = (self.mtu().bytes(), responder.bytes());
        if own != peer && length > own.min(peer) {
            return Err(LocalFault::ResponseMtu { own, peer });
        }
        Ok(())
    }
}
