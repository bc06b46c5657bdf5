//! Credits, buffer sizes and closing.
//!
//! A payload leaves its receive buffer on arrival, for a queue of unread bytes. The buffer is
//! posted again while that queue has room for all that is posted, so small messages use up credits
//! only until they have arrived.

use softib_wire::sdp::{Bsdh, Buffers, mid};

pub const BUFFERS: u32 = 64;
/// The last two credits never carry a payload, so that both sides can always grant and close.
const RESERVE: u32 = 2;
const FIRST_PAYLOAD: u32 = 4 << 10;
pub const LARGEST_PAYLOAD: u32 = 64 << 10;
/// The most bytes that can be unread.
pub const WINDOW: u32 = (BUFFERS - RESERVE) * LARGEST_PAYLOAD;
pub const INITIAL_BUFFERS: Buffers =
    Buffers { count: BUFFERS as u16, size: FIRST_PAYLOAD + HEADER };
/// A writer that had to wait goes on when it has this many, so that it is not woken for each.
const WRITABLE_CREDITS: u32 = BUFFERS / 4;
const HEADER: u32 = Bsdh::LENGTH as u32;
const SIZE_EXTENSION: u32 = 4;

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    struct Flags: u32 {
        const WRITE_SHUT = 1;
        const SENT_DISCONN = 1 << 1;
        const GOT_DISCONN = 1 << 2;
        const ASKED_SIZE = 1 << 3;
        const OWES_SIZE_ACK = 1 << 4;
    }
}

/// A message, without its payload.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Message {
    pub header: Bsdh,
    /// The extension of ChRcvBuf and its acknowledgement.
    pub size: u32,
}

impl Message {
    #[inline]
    pub fn payload(&self) -> u32 {
        if self.header.mid == mid::DATA { self.header.length.saturating_sub(HEADER) } else { 0 }
    }
}

/// Why a received message ends the stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Violation {
    #[error("a message is out of sequence")]
    Sequence,
    #[error("a message had no credit, or no room")]
    Overrun,
    #[error("a payload follows DisConn")]
    AfterDisconn,
    #[error("the peer aborted")]
    Aborted,
}

/// One end of a connection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stream {
    /// Positions in the two byte streams.
    pub sent_bytes: u64,
    pub arrived_bytes: u64,
    pub read_bytes: u64,
    /// The mseq of the newest message in each direction.
    pub sent: u32,
    pub received: u32,
    credits: u32,
    /// What the peer has, once all that we sent has reached it.
    granted: u32,
    /// Payloads.
    send_size: u32,
    receive_size: u32,
    wanted_size: u32,
    flags: Flags,
}

impl Stream {
    /// Starts a stream. `peer` is from its Hello or HelloAck. Ours said [`INITIAL_BUFFERS`].
    pub fn new(peer: Buffers) -> Self {
        Self {
            credits: u32::from(peer.count).min(BUFFERS),
            granted: BUFFERS,
            send_size: peer.size.saturating_sub(HEADER).clamp(1, LARGEST_PAYLOAD),
            receive_size: FIRST_PAYLOAD,
            ..Self::default()
        }
    }

    pub fn credits(&self) -> u32 {
        self.credits
    }

    #[inline]
    pub fn unread(&self) -> u64 {
        self.arrived_bytes.saturating_sub(self.read_bytes)
    }

    /// The reader has taken that many unread bytes.
    pub fn consume(&mut self, count: u64) {
        self.read_bytes += count.min(self.unread());
    }

    #[inline]
    fn room(&self) -> u32 {
        let budget = (BUFFERS - RESERVE) * self.receive_size.min(LARGEST_PAYLOAD);
        u64::from(budget).saturating_sub(self.unread()) as u32
    }

    #[inline]
    fn posted(&self) -> u32 {
        RESERVE + self.room() / self.receive_size.max(1)
    }

    #[inline]
    fn message(&self, mid: u8, following: u32) -> Message {
        let header = Bsdh {
            mid,
            flags: 0,
            bufs: self.posted() as u16,
            length: HEADER + following,
            mseq: self.sent.wrapping_add(1),
            mseq_ack: self.received,
        };
        Message { header, size: 0 }
    }

    #[inline]
    pub fn is_writable(&self) -> bool {
        self.credits >= WRITABLE_CREDITS
    }

    /// The message for the front of `pending` bytes, if there is a credit for it.
    #[inline]
    pub fn next_data(&self, pending: usize) -> Option<Message> {
        let length = pending.min(self.send_size.min(LARGEST_PAYLOAD) as usize);
        let is_open = !self.flags.contains(Flags::WRITE_SHUT);
        (is_open && self.credits > RESERVE && length > 0)
            .then(|| self.message(mid::DATA, length as u32))
    }

    /// Whether larger buffers would help a write of `pending` bytes, and have not been asked for.
    #[inline]
    pub fn is_cramped(&self, pending: usize) -> bool {
        self.wanted_size == 0 && (pending > self.send_size as usize || !self.is_writable())
    }

    /// Asks the peer for buffers that hold about `window` bytes in all. It can be done once.
    pub fn ask_for_window(&mut self, window: u32) {
        self.wanted_size = (window / (BUFFERS - RESERVE)).clamp(1, LARGEST_PAYLOAD);
    }

    /// DisConn follows the data that has been sent.
    pub fn shut_down(&mut self) {
        self.flags |= Flags::WRITE_SHUT;
    }

    /// Whether DisConn has arrived, after which no byte does.
    pub fn has_ended(&self) -> bool {
        self.flags.contains(Flags::GOT_DISCONN)
    }

    #[inline]
    fn owed(&self) -> Option<Message> {
        let sized =
            |mid, size: u32| Message { size: size + HEADER, ..self.message(mid, SIZE_EXTENSION) };
        if self.flags.contains(Flags::OWES_SIZE_ACK) {
            Some(sized(mid::CH_RCV_BUF_ACK, self.receive_size))
        } else if self.flags.contains(Flags::WRITE_SHUT) {
            (!self.flags.contains(Flags::SENT_DISCONN)).then(|| self.message(mid::DISCONN, 0))
        } else {
            let asks = self.wanted_size > self.send_size && !self.flags.contains(Flags::ASKED_SIZE);
            asks.then(|| sized(mid::CH_RCV_BUF, self.wanted_size))
        }
    }

    /// The next message that has no payload.
    #[inline]
    pub fn next_control(&self) -> Option<Message> {
        if self.credits == 0 {
            return None;
        }
        if self.credits >= RESERVE
            && let Some(owed) = self.owed()
        {
            return Some(owed);
        }
        self.needs_update().then(|| self.message(mid::DATA, 0))
    }

    /// An update costs a credit too. It must therefore give back two or more, or OFED's fault
    /// returns: two sides with closed windows answer each other's updates for ever.
    #[inline]
    fn needs_update(&self) -> bool {
        // The common case, without a division.
        if self.granted * 3 / 2 >= BUFFERS {
            return false;
        }
        let posted = self.posted();
        posted >= self.granted + 2 && posted > self.granted * 3 / 2
    }

    /// Accounts for a message from [`Self::next_data`] or [`Self::next_control`] that has been
    /// posted.
    #[inline]
    pub fn note_sent(&mut self, message: &Message) {
        self.sent = message.header.mseq;
        self.credits = self.credits.saturating_sub(1);
        self.granted = message.header.bufs.into();
        self.sent_bytes = self.sent_bytes.wrapping_add(message.payload().into());
        match message.header.mid {
            mid::DISCONN => self.flags |= Flags::SENT_DISCONN,
            mid::CH_RCV_BUF => self.flags |= Flags::ASKED_SIZE,
            mid::CH_RCV_BUF_ACK => self.flags.remove(Flags::OWES_SIZE_ACK),
            _ => {}
        }
    }

    /// Takes the next message. Its payload now counts as unread. An error changes nothing.
    #[inline]
    pub fn handle(&mut self, message: &Message) -> Result<(), Violation> {
        let header = message.header;
        let payload = message.payload();
        let in_flight = self.sent.wrapping_sub(header.mseq_ack);
        if header.mseq != self.received.wrapping_add(1) || in_flight > BUFFERS {
            return Err(Violation::Sequence);
        }
        if self.granted == 0 || payload > self.receive_size.min(self.room()) {
            return Err(Violation::Overrun);
        }
        if payload > 0 && self.has_ended() {
            return Err(Violation::AfterDisconn);
        }
        let size = message.size.saturating_sub(HEADER).min(LARGEST_PAYLOAD);
        match header.mid {
            mid::ABORT_CONN => return Err(Violation::Aborted),
            mid::DISCONN => self.flags |= Flags::GOT_DISCONN,
            mid::CH_RCV_BUF => {
                self.receive_size = self.receive_size.max(size);
                self.flags |= Flags::OWES_SIZE_ACK;
            }
            mid::CH_RCV_BUF_ACK => self.send_size = self.send_size.max(size),
            _ => {}
        }
        self.received = header.mseq;
        self.granted -= 1;
        self.credits = u32::from(header.bufs).min(BUFFERS).saturating_sub(in_flight);
        self.arrived_bytes = self.arrived_bytes.wrapping_add(payload.into());
        Ok(())
    }
}
