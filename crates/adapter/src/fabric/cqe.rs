//! A CQE as it lies in a ring.

use serde::{Deserialize, Serialize};
use softib_shm::completion_ring::Body;
use softib_transport::{CompletionFlags, Opcode, Span, Status};
use softib_wire::GRH_LENGTH;

use super::wqe::{join, split};
use super::{INDEX_BITS, index_of};

/// A QP from one reset to the next. Completions with an outdated tag are dropped when polled.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct QpTag(pub u32);

impl QpTag {
    pub fn new(qpn: u32, incarnation: u32) -> Self {
        Self(incarnation << INDEX_BITS | index_of(qpn))
    }

    pub fn qp_index(self) -> u32 {
        index_of(self.0)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Kind {
    #[default]
    Completion,
    /// A datagram without a GRH: its payload starts after the room for one.
    WithoutHeader,
    /// No completion: the sender that took this receive failed, so it is to be offered again.
    Returned,
    /// Flushes a receive that its sender may just have completed. The owner ignores a second
    /// completion, so this one does not count against the CQ's depth.
    Doubtful,
}

impl Kind {
    pub fn counts_against_depth(self) -> bool {
        matches!(self, Self::Completion | Self::WithoutHeader)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Note {
    #[default]
    None,
    Timestamp(u64),
    /// The payload goes to this one address, so others can tell cheaply what it overlaps.
    Destination(u64),
}

/// A completion queue entry (CQE), which a poll turns into a work completion.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cqe {
    pub kind: Kind,
    pub tag: QpTag,
    /// A send's `wr_id`, or a [`Receive`](softib_shm::receive_ring::Receive).
    pub token: u64,
    pub status: Status,
    pub opcode: Opcode,
    pub flags: CompletionFlags,
    pub length: u32,
    /// A receive's immediate data or invalidated key; a send's position in its queue.
    pub immediate: u32,
    pub source_qp: u32,
    pub source_lid: u16,
    pub sl: u8,
    pub note: Note,
    /// A short payload, as [`Buffer::pack`](softib_shm::Buffer::pack) gives it. For a send, the
    /// first is its QP's last [`Staged`](super::Staged) SEND, or 0.
    pub inline: [u64; 2],
}

impl Cqe {
    /// A payload up to this size travels in the same cache line as its completion.
    pub const INLINE_BYTES: u32 = 16;

    /// The offset in the receive's buffer, and the length, of an unplaced payload.
    #[inline]
    pub fn payload(&self) -> (u32, u32) {
        let offset = if self.kind == Kind::WithoutHeader { GRH_LENGTH as u32 } else { 0 };
        (offset, self.length.saturating_sub(offset))
    }

    /// Whether placing the payload could change any of `spans`.
    pub fn may_overlap(&self, spans: &[Span]) -> bool {
        let Note::Destination(address) = self.note else { return true };
        spans.iter().any(|span| span.overlaps(Span { address, length: self.payload().1 }))
    }

    #[inline(always)]
    pub fn pack(&self) -> Body {
        let (note_kind, note) = match self.note {
            Note::None => (0, 0),
            Note::Timestamp(time) => (1, time),
            Note::Destination(address) => (2, address),
        };
        let kinds = self.kind as u8 | note_kind << 4;
        let codes =
            u32::from_le_bytes([kinds, self.status as u8, self.opcode as u8, self.flags.bits()]);
        let path = u32::from(self.sl) << 16 | u32::from(self.source_lid);

        [
            join(self.tag.0, self.length),
            self.token,
            join(self.immediate, codes),
            join(path, self.source_qp),
            note,
            self.inline[0],
            self.inline[1],
        ]
    }

    #[inline(always)]
    pub fn unpack([identity, token, codes, source, note, first, last]: Body) -> Self {
        let ((tag, length), (immediate, codes), (path, source_qp)) =
            (split(identity), split(codes), split(source));
        let [kinds, status, opcode, flags] = codes.to_le_bytes();
        Self {
            kind: match kinds & 0xf {
                0 => Kind::Completion,
                1 => Kind::WithoutHeader,
                2 => Kind::Returned,
                _ => Kind::Doubtful,
            },
            tag: QpTag(tag),
            token,
            status: Status::from_code(status),
            opcode: Opcode::from_code(opcode.into()).unwrap_or_default(),
            flags: CompletionFlags::from_bits_truncate(flags),
            length,
            immediate,
            source_qp,
            source_lid: path as u16,
            sl: (path >> 16) as u8,
            note: match kinds >> 4 {
                1 => Note::Timestamp(note),
                2 => Note::Destination(note),
                _ => Note::None,
            },
            inline: [first, last],
        }
    }
}
