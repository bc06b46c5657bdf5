//! The completion ring against a list of its reservations.

use std::collections::VecDeque;
use std::ops::Range;

use softib_shm::completion_ring::{
    Consumer, Header, Progress, Reservation, Ring, Slot, Unavailable,
};

use crate::Random;

#[derive(Default)]
struct Storage {
    header: Header,
    slots: [Slot; 8],
    progress: Progress,
}

impl Storage {
    fn open(&self, stage_bytes: u32) -> (Ring<'_>, Consumer<'_>) {
        self.open_at(0, stage_bytes)
    }

    fn open_at(&self, start: u32, stage_bytes: u32) -> (Ring<'_>, Consumer<'_>) {
        let ring = Ring::new(&self.header, &self.slots, stage_bytes).unwrap();
        ring.start_at(start);
        (ring, Consumer::new(ring, &self.progress))
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Fate {
    Open,
    Published,
    Dropped,
}

#[derive(Clone)]
struct Booking {
    position: u32,
    payload: Range<usize>,
    fate: Fate,
}

struct Model<'a> {
    ring: Ring<'a>,
    consumer: Consumer<'a>,
    stage_bytes: usize,
    unread: VecDeque<Booking>,
    /// Producers that may still write, cancelled or not.
    writers: Vec<(Reservation<'a>, Booking)>,
    staged: usize,
}

impl Model<'_> {
    fn reserve(&mut self, bytes: usize) {
        let position = self.ring.head();
        let Ok(slot) = self.ring.reserve(None, bytes as u32) else { return };
        let start = self.ring.reserved_offset(&slot, bytes as u32);
        let payload = start..start + bytes;
        assert!(payload.end <= self.stage_bytes);
        for other in self.unread.iter().chain(self.writers.iter().map(|(_, booking)| booking)) {
            assert!(position.wrapping_sub(other.position) < self.ring.capacity());
            assert!(payload.start.max(other.payload.start) >= payload.end.min(other.payload.end));
        }
        let booking = Booking { position, payload, fate: Fate::Open };
        self.unread.push_back(booking.clone());
        self.writers.push((slot, booking));
        self.staged += bytes;
    }

    /// Whether the position was still open.
    fn decide(&mut self, position: u32, fate: Fate) -> bool {
        let mut open = self.unread.iter_mut().filter(|booking| booking.fate == Fate::Open);
        open.find(|booking| booking.position == position).map(|found| found.fate = fate).is_some()
    }

    fn finish(&mut self, random: &mut Random) {
        let Some((slot, Booking { position, .. })) = random.remove(&mut self.writers) else {
            return;
        };
        if random.below(8) == 0 {
            slot.abandon();
            self.decide(position, Fate::Dropped);
        } else {
            let published = slot.publish([position.into(); 7], position % 2 == 0);
            assert_eq!(published, self.decide(position, Fate::Published));
        }
    }

    fn cancel(&mut self, back: usize) {
        let Some(booking) = self.unread.iter().rev().nth(back) else { return };
        self.ring.cancel(booking.position);
        self.decide(booking.position, Fate::Dropped);
    }

    fn poll(&mut self) {
        while self.unread.front().is_some_and(|booking| booking.fate == Fate::Dropped) {
            self.unread.pop_front();
        }
        let due = self.unread.front().filter(|booking| booking.fate == Fate::Published);
        let entry = self.consumer.peek();
        assert_eq!(entry.map(|entry| entry.body), due.map(|due| [due.position.into(); 7]));
        let (Some(entry), Some(due)) = (entry, due) else {
            return assert_eq!(self.consumer.is_held_up(), self.unread.len() > 1);
        };
        assert_eq!(entry.is_unplaced(), due.position % 2 == 0);
        assert_eq!(self.ring.payload_offset(&entry, due.payload.len() as u32), due.payload.start);
        self.consumer.advance(&entry);
        self.unread.pop_front();
    }
}

#[test]
fn random_operations_agree_with_the_model_across_every_wrap() {
    // The stage's counter wraps after 1 GiB.
    for (stage_bytes, least_staged) in [(0, 0), (1024, 1 << 17), (128 << 20, 4 << 30)] {
        for start in [0, (1 << 31) - 100, u32::MAX - 100] {
            let (storage, mut random) = (Storage::default(), Random(start.into()));
            let (ring, consumer) = storage.open_at(start, stage_bytes as u32);
            let (unread, writers) = (VecDeque::new(), Vec::new());
            let mut model = Model { ring, consumer, stage_bytes, unread, writers, staged: 0 };
            for _ in 0..20_000 {
                match random.below(10) {
                    0 => model.reserve(0),
                    1..3 => model.reserve(random.below(stage_bytes / 2 + 1)),
                    3..6 => model.finish(&mut random),
                    6 => model.cancel(random.below(4)),
                    _ => model.poll(),
                }
            }
            assert!(ring.head().wrapping_sub(start) > 2000 && model.staged >= least_staged);
        }
    }
}

#[test]
fn a_refusal_names_what_is_short() {
    let storage = Storage::default();
    let (ring, _) = storage.open(256);
    let send = |limit, bytes| ring.reserve(limit, bytes).map(|slot| slot.publish([0; 7], false));
    assert_eq!(send(None, 257), Err(Unavailable::NoStage));
    assert_eq!(send(Some(1), 193), Ok(true));
    assert_eq!(send(Some(1), 0), Err(Unavailable::AtLimit));
    assert_eq!(send(None, 1), Err(Unavailable::NoStage));
    (1..8).for_each(|_| assert_eq!(send(None, 0), Ok(true)));
    assert_eq!(send(None, 0), Err(Unavailable::NoSlot));
    assert_eq!(ring.close(), 8);
    assert_eq!(send(None, 0), Err(Unavailable::Closed));
}

#[test]
fn an_empty_ring_has_room_for_half_its_stage_wherever_the_head_is() {
    let (storage, mut random) = (Storage::default(), Random(1));
    let (ring, mut consumer) = storage.open(1024);
    for _ in 0..1000 {
        assert!(ring.reserve(None, random.below(513) as u32).unwrap().publish([0; 7], true));
        let entry = consumer.peek().unwrap();
        consumer.advance(&entry);
    }
}

#[test]
fn a_ring_that_a_stalled_producer_filled_recovers_when_that_leaves() {
    let storage = Storage::default();
    let (ring, mut consumer) = storage.open(0);
    let stalled = ring.reserve(None, 0).unwrap();
    consumer.cancel_oldest();
    (1..8).for_each(|_| ring.reserve(None, 0).unwrap().abandon());
    assert!(consumer.peek().is_none());
    assert_eq!(ring.reserve(None, 0).err(), Some(Unavailable::NoSlot));

    assert!(!stalled.publish([0; 7], false));
    assert!(consumer.peek().is_none());
    assert!(ring.reserve(None, 0).is_ok());
}

#[test]
fn sizes_must_be_powers_of_two_that_the_counters_can_hold() {
    let Storage { header, slots, .. } = &Storage::default();
    for (count, stage_bytes) in [(0, 0), (3, 0), (8, 192), (8, 256 << 20)] {
        assert!(Ring::new(header, &slots[..count], stage_bytes).is_none());
    }
}
