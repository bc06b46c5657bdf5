//! A completion ring with a stage, which carries numbered messages.

use loom::cell::Cell;
use softib_shm::completion_ring::{Consumer, Entry, Header, Progress, Reservation, Ring, Slot};

/// Each message takes one line of the stage.
pub const LINE: u32 = 64;

pub struct Queue {
    header: Header,
    slots: Vec<Slot>,
    stage: Vec<Cell<u64>>,
    pub progress: Progress,
}

impl Queue {
    pub fn new(slots: usize, lines: usize) -> Self {
        Self {
            header: Header::default(),
            slots: (0..slots).map(|_| Slot::default()).collect(),
            stage: (0..lines).map(|_| Cell::new(0)).collect(),
            progress: Progress::default(),
        }
    }

    pub fn ring(&self) -> Ring<'_> {
        Ring::new(&self.header, &self.slots, self.stage.len() as u32 * LINE).unwrap()
    }

    pub fn consumer(&self) -> Consumer<'_> {
        Consumer::new(self.ring(), &self.progress)
    }

    /// False if there was no room, or the slot was cancelled.
    pub fn send(&self, message: u64) -> bool {
        self.ring().reserve(None, LINE).is_ok_and(|slot| self.fill(slot, message, false))
    }

    pub fn fill(&self, slot: Reservation<'_>, message: u64, unplaced: bool) -> bool {
        self.line(self.ring().reserved_offset(&slot, LINE)).set(message);
        slot.publish([message; 7], unplaced)
    }

    /// An entry's message, on which its body and its payload must agree.
    pub fn message(&self, entry: &Entry) -> u64 {
        let payload = self.line(self.ring().payload_offset(entry, LINE)).get();
        assert_eq!(entry.body, [payload; 7]);
        payload
    }

    pub fn drain(&self, consumer: &mut Consumer<'_>) -> Vec<u64> {
        let next = || {
            let entry = consumer.peek()?;
            let message = self.message(&entry);
            consumer.advance(&entry);
            Some(message)
        };
        std::iter::from_fn(next).collect()
    }

    fn line(&self, offset: usize) -> &Cell<u64> {
        &self.stage[offset / LINE as usize]
    }
}
