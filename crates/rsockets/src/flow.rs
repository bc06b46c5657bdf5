//! A stream's messages and credits. No I/O.
//!
//! Each message is a WRITE with immediate. A sender holds credits for the bytes of its peer's ring
//! and for its receives, so whatever `rsend` accepts can land without the peer's help.

use std::ops::{Range, RangeInclusive};

/// The bytes that an end's ring may have.
pub const RING_SIZES: RangeInclusive<usize> = 1 << 12..=1 << 24;
/// The receives that an end may have.
pub const QUEUE_SIZES: RangeInclusive<u32> = 16..=4096;
/// Entries in each queue for the messages that need no credit. Between two polls a peer can be
/// owed four for its bytes and two for its receives, and then come `End` and `Close`.
pub const RESERVE: u32 = 16;

const MAGIC: [u8; 4] = *b"sRS1";
const VALUE_BITS: u32 = 28;

/// What each end puts in its private data.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Greeting {
    /// Of the ring, which the table of mappings follows.
    pub address: u64,
    pub key: u32,
    pub ring: u32,
    pub receives: u32,
}

impl Greeting {
    /// Its bytes, for the private data.
    pub fn emit(&self) -> Vec<u8> {
        let words = [self.key, self.ring, self.receives].map(u32::to_be_bytes);
        [&MAGIC[..], &self.address.to_be_bytes(), words.as_flattened()].concat()
    }

    /// Reads private data. `None` if the peer is not an rsocket.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let (address, rest) = bytes.strip_prefix(&MAGIC)?.split_first_chunk()?;
        let [key, ring, receives] = rest.as_chunks().0.first_chunk()?.map(u32::from_be_bytes);
        (RING_SIZES.contains(&(ring as usize)) && QUEUE_SIZES.contains(&receives)).then_some(Self {
            address: u64::from_be_bytes(*address),
            key,
            ring,
            receives,
        })
    }
}

/// What the immediate data of a WRITE says.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Message {
    /// So many more bytes are in the ring.
    Data(u32),
    /// This slot of the table of mappings has changed.
    Mapping(u32),
    BytesFreed(u32),
    ReceivesFreed(u32),
    /// No more bytes will come.
    End,
    /// Nor will any be read.
    Close,
    Reset,
}

impl Message {
    /// Its immediate data.
    pub fn emit(self) -> u32 {
        let (kind, value) = match self {
            Self::Data(bytes) => (0, bytes),
            Self::Mapping(slot) => (1, slot),
            Self::BytesFreed(bytes) => (2, bytes),
            Self::ReceivesFreed(count) => (3, count),
            Self::End => (4, 0),
            Self::Close => (5, 0),
            Self::Reset => (6, 0),
        };
        kind << VALUE_BITS | value
    }

    /// Reads immediate data. `None` for an unknown kind.
    pub fn parse(immediate: u32) -> Option<Self> {
        let value = immediate & ((1 << VALUE_BITS) - 1);
        Some(match immediate >> VALUE_BITS {
            0 => Self::Data(value),
            1 => Self::Mapping(value),
            2 => Self::BytesFreed(value),
            3 => Self::ReceivesFreed(value),
            4 => Self::End,
            5 => Self::Close,
            6 => Self::Reset,
            _ => return None,
        })
    }
}

/// Which part of a circular buffer is in use.
#[derive(Default)]
pub struct Ring {
    capacity: usize,
    start: usize,
    length: usize,
}

impl Ring {
    /// An empty ring of so many bytes.
    pub fn new(capacity: usize) -> Self {
        Self { capacity, start: 0, length: 0 }
    }

    /// The buffer's size.
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// How many bytes are in use.
    pub fn length(&self) -> usize {
        self.length
    }

    /// The free bytes that come next, as far as the buffer's end.
    pub fn vacant(&self) -> Range<usize> {
        self.run(self.length, self.capacity)
    }

    /// The bytes in use after the first `skipped`, as far as the buffer's end.
    pub fn occupied(&self, skipped: usize) -> Range<usize> {
        self.run(skipped, self.length)
    }

    fn run(&self, from: usize, to: usize) -> Range<usize> {
        let start = (self.start + from).checked_rem(self.capacity).unwrap_or(0);
        start..self.capacity.min(start + to.saturating_sub(from))
    }

    /// Takes so many bytes into use. `None` if they do not fit.
    pub fn fill(&mut self, bytes: usize) -> Option<()> {
        (bytes <= self.capacity - self.length).then(|| self.length += bytes)
    }

    /// Frees the oldest bytes. `None` if fewer are in use.
    pub fn free(&mut self, bytes: usize) -> Option<()> {
        self.length = self.length.checked_sub(bytes)?;
        self.start = self.run(bytes, bytes).start;
        Some(())
    }
}

/// Both directions, as one end sees them.
#[derive(Default)]
pub struct Flow {
    pub incoming: Ring,
    /// The peer's ring, as far as we have been told.
    outgoing: Ring,
    receives: u32,
    credits: u32,
    owed_bytes: u32,
    owed_receives: u32,
}

impl Flow {
    /// A stream that has yet to hear from its peer.
    pub fn new(own: &Greeting) -> Self {
        Self { incoming: Ring::new(own.ring as usize), receives: own.receives, ..Self::default() }
    }

    /// Takes the first credits from the peer's greeting.
    pub fn meet(&mut self, peer: &Greeting) {
        self.outgoing = Ring::new(peer.ring as usize);
        self.credits = peer.receives;
    }

    /// Whether the peer has a receive for another message.
    pub fn has_credit(&self) -> bool {
        self.credits > 0
    }

    /// Where in the peer's ring the next message may go.
    pub fn window(&self) -> Range<usize> {
        if self.has_credit() { self.outgoing.vacant() } else { 0..0 }
    }

    /// Accounts for a message that has been posted.
    pub fn sent(&mut self, message: Message) {
        match message {
            Message::Data(bytes) => {
                self.outgoing.fill(bytes as usize);
                self.credits -= 1;
            }
            Message::Mapping(_) => self.credits -= 1,
            Message::BytesFreed(bytes) => self.owed_bytes -= bytes,
            Message::ReceivesFreed(count) => self.owed_receives -= count,
            Message::End | Message::Close | Message::Reset => {}
        }
    }

    /// Accounts for a message from the peer. `None` if that has broken the rules.
    pub fn received(&mut self, message: Message) -> Option<()> {
        match message {
            Message::Data(bytes) => {
                self.incoming.fill(bytes as usize)?;
                self.owed_receives += 1;
            }
            Message::Mapping(_) => self.owed_receives += 1,
            Message::BytesFreed(bytes) => self.outgoing.free(bytes as usize)?,
            Message::ReceivesFreed(count) => self.credits = self.credits.checked_add(count)?,
            Message::End | Message::Close | Message::Reset => {}
        }
        let bytes = self.owed_bytes as usize + self.incoming.length;
        (self.owed_receives <= self.receives && bytes <= self.incoming.capacity).then_some(())
    }

    /// The program has read so many bytes.
    pub fn consumed(&mut self, bytes: usize) {
        if self.incoming.free(bytes).is_some() {
            self.owed_bytes += bytes as u32;
        }
    }

    /// Credits that have become worth a message.
    pub fn due(&self) -> Option<Message> {
        if self.owed_bytes as usize >= self.incoming.capacity / 4 {
            return Some(Message::BytesFreed(self.owed_bytes));
        }
        (self.owed_receives >= self.receives / 2)
            .then_some(Message::ReceivesFreed(self.owed_receives))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const SMALL: Greeting = Greeting { address: 1 << 40, key: 7, ring: 4099, receives: 17 };

    fn flow() -> Flow {
        let mut flow = Flow::new(&SMALL);
        flow.meet(&SMALL);
        flow
    }

    #[test]
    fn a_greeting_is_whole_and_in_range() {
        let bytes = SMALL.emit();
        assert_eq!(Greeting::parse(&[&bytes[..], &[0; 32]].concat()), Some(SMALL));
        assert_eq!(Greeting::parse(&bytes[..bytes.len() - 1]), None);
        assert_eq!(Greeting::parse(&[0; 56]), None);
        assert_eq!(Greeting::parse(&Greeting { ring: 0, ..SMALL }.emit()), None);
    }

    #[test]
    fn a_peer_cannot_exceed_its_credits() {
        assert_eq!(flow().received(Message::Data(SMALL.ring + 1)), None);
        assert_eq!(flow().received(Message::BytesFreed(1)), None);
        let mut flow = flow();
        let accepted = (0..100).map_while(|_| flow.received(Message::Data(1))).count();
        assert_eq!(accepted, SMALL.receives as usize);
    }

    proptest! {
        #[test]
        fn messages_round_trip(immediate: u32) {
            if let Some(message) = Message::parse(immediate) {
                prop_assert_eq!(Message::parse(message.emit()), Some(message));
            }
        }

        #[test]
        fn bytes_arrive_in_order_and_a_drained_ring_has_room(
            steps in prop::collection::vec((any::<bool>(), 1..3000usize), 0..300),
        ) {
            let mut sender = flow();
            let mut receiver = flow();
            let mut memory = vec![0; SMALL.ring as usize];
            let mut written = 0..;
            let mut read = 0..;
            for (sends, most) in steps {
                if sends && !sender.window().is_empty() {
                    let places = sender.window().take(most);
                    let message = Message::Data(places.len() as u32);
                    for (place, value) in places.zip(&mut written) {
                        memory[place] = value;
                    }
                    sender.sent(message);
                    prop_assert!(receiver.received(message).is_some());
                } else {
                    let places = receiver.incoming.occupied(0).take(most);
                    receiver.consumed(places.len());
                    prop_assert!(places.zip(&mut read).all(|(place, value)| memory[place] == value));
                }
                while let Some(message) = receiver.due() {
                    receiver.sent(message);
                    prop_assert!(sender.received(message).is_some());
                }
                prop_assert!(receiver.incoming.length() > 0 || !sender.window().is_empty());
            }
        }
    }
}
