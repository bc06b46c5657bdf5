//! The responder's checks, in the order in which a link must apply them.

use serde::{Deserialize, Serialize};
use softib_wire::{GRH_LENGTH, Grh, Mtu, Psn};

use crate::{
    Access, AddressVector, DropCause, KeyTable, KeyUser, Link, Nak, Opcode, Port, QpType,
    QueuePair, Sge, Span, Spans,
};

/// Every adapter has this key, for READs at address 0 that only wait for earlier requests.
/// Middleware relies on ConnectX having one.
pub const FLUSH_KEY: u32 = 0xff;
/// How many zeros lie behind it.
pub const FLUSH_BYTES: usize = 8;

/// Who sends, and to what address: all that stays the same from one segment to the next.
#[derive(Clone, Copy, Debug)]
pub struct Origin {
    pub qpn: u32,
    pub qp_type: QpType,
    pub port: Port,
    pub pkey: u16,
    pub destination: AddressVector,
}

/// Consecutive packets of one message: a single one, or all of them.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Segment {
    pub opcode: Opcode,
    /// Of its first packet.
    pub psn: Psn,
    /// How many bytes of the message come before it.
    pub offset: u32,
    /// For a READ, the bytes asked for.
    pub length: u32,
    pub ends_message: bool,
    /// The size at which the requester cuts packets.
    pub mtu: Mtu,
    pub qkey: u32,
    /// The SRQ that an XRC request names.
    pub srqn: u32,
    /// The whole message's target, for WRITE, READ and atomics.
    pub remote: Sge,
}

impl Segment {
    /// The PSN that follows. A READ uses up one for each packet of its response.
    #[inline]
    pub fn next_psn(&self) -> Psn {
        self.psn.advance(self.mtu.packets(self.length))
    }

    /// Whether it is a READ of the zeros behind [`FLUSH_KEY`].
    #[inline]
    pub fn reads_flush_key(&self) -> bool {
        let Sge { address, length, key } = self.remote;
        self.opcode == Opcode::Read
            && (key, address) == (FLUSH_KEY, 0)
            && length as usize <= FLUSH_BYTES
    }

    fn is_one_packet(&self) -> bool {
        self.offset == 0 && self.ends_message && self.length <= self.mtu.bytes()
    }
}

impl QueuePair {
    /// Whether packets from `origin` reach this QP, and its answers find their way back.
    pub fn check_path(&self, origin: &Origin) -> Result<(), DropCause> {
        if !origin.destination.is_multicast() && !self.port.answers_to(&origin.destination) {
            return Err(DropCause::OtherPort(origin.destination));
        }
        if origin.qp_type != self.qp_type {
            return Err(DropCause::OtherType(self.qp_type));
        }
        if !self.state().receives() {
            return Err(DropCause::NotReceiving(self.state()));
        }
        if !same_partition(origin.pkey, self.pkey()) {
            return Err(DropCause::Partition { sent: origin.pkey, expected: self.pkey() });
        }
        if self.qp_type.is_reliable() {
            if self.attributes.dest_qpn != origin.qpn {
                return Err(DropCause::ConnectedElsewhere(self.attributes.dest_qpn));
            }
            if !origin.port.answers_to(&self.attributes.address) {
                return Err(DropCause::AnswersElsewhere(self.attributes.address));
            }
        }
        Ok(())
    }

    /// Whether the segment is the one expected: by PSN on a connection, by Q_Key otherwise.
    #[inline(always)]
    pub fn check_sequence(&self, segment: &Segment, expected: Psn) -> Result<(), DropCause> {
        if self.qp_type.is_datagram() {
            if segment.qkey != self.attributes.qkey {
                return Err(DropCause::Qkey { sent: segment.qkey, expected: self.attributes.qkey });
            }
            return Ok(());
        }
        // An unreliable connection starts afresh with each message.
        let starts_afresh = !self.qp_type.is_reliable() && segment.offset == 0;
        if starts_afresh || segment.psn == expected {
            return Ok(());
        }
        Err(DropCause::Psn { sent: segment.psn, expected })
    }

    /// Whether this QP serves the operation.
    #[inline]
    pub fn check_operation(&self, segment: &Segment) -> Result<(), Nak> {
        let need = segment.opcode.remote_access();
        if !self.attributes.access.contains(need) {
            return Err(Nak::Disabled(need));
        }
        if segment.opcode.fetches() && self.attributes.max_dest_rd_atomic == 0 {
            return Err(Nak::NoResponderResources);
        }
        if segment.opcode.takes_word() && !segment.remote.address.is_multiple_of(8) {
            return Err(Nak::Misaligned(segment.remote.address));
        }
        Ok(())
    }

    /// No packet may exceed the path MTU, and all but a message's last must fill it.
    #[inline]
    pub fn check_mtu(&self, segment: &Segment) -> Result<(), Nak> {
        let (own, peer) = (self.mtu().bytes(), segment.mtu.bytes());
        if own == peer || segment.opcode.fetches() {
            return Ok(());
        }
        let first_packet = segment.length.min(peer);
        let more_follow = segment.length > peer || !segment.ends_message;
        if first_packet > own || (more_follow && first_packet != own) {
            return Err(Nak::Mtu { requester: peer, responder: own });
        }
        Ok(())
    }

    /// The longest message from a requester with this MTU that passes [`Self::check_mtu`].
    pub fn longest_message_from(&self, requester: Mtu) -> u32 {
        if requester == self.mtu() {
            crate::limits::MESSAGE_BYTES
        } else {
            requester.min(self.mtu()).bytes()
        }
    }

    /// The memory that a WRITE, READ or atomic segment touches.
    #[inline]
    pub fn check_remote_key(
        &self,
        segment: &Segment,
        keys: &mut impl KeyTable,
    ) -> Result<Span, Nak> {
        // The key of an empty message is not looked at.
        if (segment.remote.length == 0 && segment.length == 0) || segment.reads_flush_key() {
            return Ok(Span::default());
        }
        let whole = keys
            .resolve(self.remote_user(), segment.opcode.remote_access(), segment.remote)
            .map_err(|fault| {
                let has_receive = segment.opcode.has_immediate() && segment.is_one_packet();
                match has_receive && self.qp_type.is_reliable() {
                    true => Nak::ImmediateKey(fault),
                    false => Nak::RemoteKey(fault),
                }
            })?;
        if u64::from(segment.offset) + u64::from(segment.length) > whole.length.into() {
            return Err(Nak::BeyondAnnouncedLength(whole.length));
        }
        Ok(Span {
            address: whole.address.wrapping_add(segment.offset.into()),
            length: segment.length,
        })
    }

    /// The `sl` of a receive completion. RoCE has none, so there ConnectX adapters give a
    /// datagram's kind of header instead, and middleware finds the addresses by it.
    #[inline]
    pub fn reported_sl(&self, sent_to: &AddressVector) -> u8 {
        const UDP_IN_IPV6: u8 = 0b1001;
        const UDP_IN_IPV4: u8 = 0b1010;
        match sent_to.global {
            Some(route) if self.qp_type.is_datagram() && self.port.link == Link::Roce => {
                if route.dgid.to_ipv4().is_some() { UDP_IN_IPV4 } else { UDP_IN_IPV6 }
            }
            _ => sent_to.sl,
        }
    }

    /// The bytes at the start of each receive buffer that are kept for a GRH.
    #[inline]
    pub fn header_room(&self) -> u32 {
        if self.qp_type.is_datagram() { GRH_LENGTH as u32 } else { 0 }
    }

    /// The GRH as it lands in that room.
    #[inline]
    pub fn received_grh(&self, grh: &Grh, segment: &Segment) -> [u8; GRH_LENGTH] {
        let immediate = if segment.opcode.has_immediate() { 4 } else { 0 };
        grh.emit(segment.length as u16 + immediate, self.port.link == Link::Roce)
    }

    /// Appends to `spans` the memory of the receive `list` that a SEND segment fills.
    /// With `has_grh`, that starts with the room for the header.
    #[inline]
    pub fn check_receive(
        &self,
        segment: &Segment,
        has_grh: bool,
        list: &[Sge],
        keys: &mut impl KeyTable,
        spans: &mut Spans,
    ) -> Result<(), Nak> {
        let start = u64::from(self.header_room()) + u64::from(segment.offset);
        let (needed, room) = (start + u64::from(segment.length), Sge::total_length(list));
        let (start, length) = if needed > room {
            // The packets that do fit come first, and so does a bad key among their bytes.
            let packet = u64::from(segment.mtu.bytes());
            (start, room.saturating_sub(start) / packet * packet)
        } else if has_grh {
            (0, needed)
        } else {
            (start, segment.length.into())
        };
        let user = KeyUser::Local { pd: self.receive_pd };
        keys.resolve_list(user, Access::LOCAL_WRITE, list, (start as u32, length as u32), spans)
            .map_err(Nak::ReceiveKey)?;
        if needed > room {
            let datagram = self.header_room() > 0;
            return Err(Nak::ReceiveTooShort { needed, room, datagram });
        }
        Ok(())
    }
}

/// Both keys must name one valid partition, and at least one of them be a full member's.
pub fn same_partition(first: u16, second: u16) -> bool {
    const FULL_MEMBER: u16 = 0x8000;
    let partition = first & !FULL_MEMBER;
    partition != 0 && partition == second & !FULL_MEMBER && (first | second) & FULL_MEMBER != 0
}
