//! What a request does to its responder, whichever link has brought it.

use softib_shm::receive_ring::Receive;
use softib_shm::{Buffer, Direction};
use softib_transport::{Atomic, CompletionFlags, DropCause, Nak, Opcode, Origin, QueuePair};

use super::MoveError;
use crate::fabric::{Cqe, Kind, QpConfig, QpTag, Xrc};

/// The requester, as its responder's CQEs show it.
#[derive(Clone, Copy, Debug)]
pub struct Source {
    qpn: u32,
    lid: u16,
    sl: u8,
}

impl Source {
    /// `responder` is the QP that the request is addressed to.
    pub fn new(responder: &QpConfig, origin: &Origin) -> Self {
        // The CQEs of an XRC SRQ show the target's number.
        let qpn = if responder.xrc.is_some() { responder.qp.number } else { origin.qpn };
        Self { qpn, lid: origin.port.lid, sl: responder.qp.reported_sl(&origin.destination) }
    }
}

impl QpConfig {
    /// Whether this QP takes requests of XRC, if they are such, or else of its plain service.
    pub fn check_xrc_role(&self, is_xrc: bool) -> Result<(), DropCause> {
        match (self.xrc, is_xrc) {
            (None, false) | (Some(Xrc::Target(_)), true) => Ok(()),
            _ => Err(DropCause::OtherXrcRole),
        }
    }

    /// For an XRC target: its connection, with the receives, keys and CQ of SRQ `srqn`. `proxy`
    /// is the QP with that number.
    pub fn through_proxy(&self, srqn: u32, proxy: Option<Self>) -> Result<Self, Nak> {
        match (self.xrc, proxy) {
            (Some(Xrc::Target(domain)), Some(proxy))
                if proxy.xrc == Some(Xrc::SrqProxy(domain)) && proxy.qp.state().receives() =>
            {
                let qp = QueuePair { attributes: self.qp.attributes, ..proxy.qp };
                Ok(Self { qp, expected_psn: self.expected_psn, ..proxy })
            }
            _ => Err(Nak::NoSuchSrq(srqn)),
        }
    }
}

impl Cqe {
    /// The CQE of a receive that a message of `length` bytes has used.
    #[inline(always)]
    pub fn of_receive(
        tag: QpTag,
        receive: Receive,
        source: Source,
        opcode: Opcode,
        immediate: u32,
        length: u32,
    ) -> Self {
        let (flags, immediate) = match opcode {
            Opcode::Send => (CompletionFlags::empty(), 0),
            Opcode::SendWithInvalidate => (CompletionFlags::WITH_INVALIDATE, immediate),
            _ => (CompletionFlags::WITH_IMMEDIATE, immediate),
        };
        Self {
            tag,
            token: receive.0,
            opcode,
            flags,
            length,
            immediate,
            source_qp: source.qpn,
            source_lid: source.lid,
            sl: source.sl,
            ..Self::default()
        }
    }

    /// Accounts for the room that a datagram's receive keeps for a GRH.
    #[inline]
    #[must_use]
    pub fn with_header_room(mut self, responder: &QueuePair, has_grh: bool) -> Self {
        self.length += responder.header_room();
        if has_grh {
            self.flags |= CompletionFlags::GRH;
        } else if responder.header_room() > 0 {
            self.kind = Kind::WithoutHeader;
        }
        self
    }
}

/// Reads, changes and writes an atomic's word, with its lock held. `exchange` copies to or from
/// the word. Gives what it held before.
pub fn update_word(
    atomic: Atomic,
    mut exchange: impl FnMut(Direction, Buffer<'_>) -> Result<(), MoveError>,
) -> Result<u64, MoveError> {
    let mut word = [0; 8];
    exchange(Direction::FromPeer, word.as_mut_slice().into())?;
    let original = u64::from_ne_bytes(word);
    let result = atomic.apply(original);
    if result != original {
        exchange(Direction::ToPeer, result.to_ne_bytes().as_mut_slice().into())?;
    }
    Ok(original)
}
