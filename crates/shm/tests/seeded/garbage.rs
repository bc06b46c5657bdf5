//! Whatever another process writes over a structure, every call returns and stays in bounds.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use softib_shm::completion_ring::{self, Consumer};
use softib_shm::receive_ring::{self, Receive, Sequence};
use softib_shm::{Arena, Doorbell, Gates};

use crate::{Random, new_arena};

const WORDS: usize = 160;

/// Calls `exercise` on many kinds of garbage, at the start of `arena`.
fn with_garbage(arena: &Arena, mut exercise: impl FnMut(&mut Random)) {
    let (words, mut random) = (arena.slice::<AtomicU64>(0, WORDS).unwrap(), Random(1));
    for _ in 0..4000 {
        // Pure noise fails the first check. Small fields look right, and get further.
        let masks = [!0, 0x7_0000_0307, 0xf_0100_0700, 0x1f_01ff_0003, 0x30_0000_0003];
        let (mask, one_in) = (masks[random.below(masks.len())], 1 + random.below(8));
        for word in words {
            match random.below(one_in * 4) {
                0..3 => word.store(random.word() & mask, Relaxed),
                3 => word.store(!(random.word() & mask), Relaxed),
                _ => word.store(0, Relaxed),
            }
        }
        exercise(&mut random);
    }
}

#[test]
fn in_a_completion_ring() {
    const STAGE: usize = 512;
    let arena = new_arena();
    let (header, slots) = (arena.get(0).unwrap(), arena.slice(256, 8).unwrap());
    let ring = completion_ring::Ring::new(header, slots, STAGE as u32).unwrap();
    let progress = arena.get(192).unwrap();
    let (mut reserved, mut polled) = (0, 0);
    with_garbage(&arena, |random| {
        let mut consumer = Consumer::new(ring, progress);
        for _ in 0..12 {
            let bytes = random.below(STAGE) as u32;
            if let Ok(slot) = ring.reserve(None, bytes) {
                assert!(ring.reserved_offset(&slot, bytes) + bytes as usize <= STAGE);
                reserved += u32::from(slot.publish([0; 7], true));
            }
            let before = consumer.position();
            let entry = consumer.peek();
            assert!(consumer.position().wrapping_sub(before) <= ring.capacity());
            if let Some(entry) = entry {
                assert!(ring.payload_offset(&entry, random.word() as u32) < STAGE);
                ring.settle(&entry, progress, || random.below(2) == 0);
                consumer.begin_placing();
                consumer.advance(&entry);
                polled += 1;
            } else if consumer.is_held_up() || consumer.successor().is_some() {
                consumer.cancel_oldest();
            }
        }
    });
    assert!(reserved > 1000 && polled > 1000, "the garbage never got past the first check");
}

#[test]
fn in_a_receive_ring() {
    const DEPTH: usize = 3;
    let arena = new_arena();
    let words = arena.slice(8, receive_ring::Ring::words(DEPTH, 2)).unwrap();
    let ring = receive_ring::Ring::new(arena.get(0).unwrap(), words, DEPTH, 2).unwrap();
    let mut taken = 0;
    with_garbage(&arena, |random| {
        let receive = Receive::new(Sequence::new(random.below(16) as u32), 1, 2);
        ring.post(receive, Sequence::default(), [[1, 2]; 2].into_iter());
        ring.interrupt();
        let mut receives = std::iter::from_fn(|| ring.take_next(1, 1));
        for receive in receives.by_ref().take(100) {
            assert!(receive.slot() < DEPTH && ring.list(receive).count() <= 2);
            assert!(ring.disown(receive.slot(), ring.claim(receive.slot()).unwrap()));
            taken += 1;
        }
        assert!(ring.list(Receive(random.word())).count() <= 2);
        assert_eq!(ring.claim(DEPTH), None);
    });
    assert!(taken > 100, "the garbage never got past the first check");
}

#[test]
fn in_a_doorbell() {
    let arena = new_arena();
    let bell = Doorbell::new(arena.slice(0, Doorbell::words(8192)).unwrap());
    with_garbage(&arena, |random| {
        let (number, mut heard) = (random.below(8192) as u32, false);
        bell.ring(number);
        bell.ring(8192 + number);
        bell.drain(|other| {
            assert!(other < 8192);
            heard |= other == number;
        });
        assert!(heard);
        bell.drain(|other| panic!("{other} was heard twice"));
    });
}

#[test]
fn in_the_gates() {
    let arena = new_arena();
    let gates = arena.get::<Gates>(0).unwrap();
    with_garbage(&arena, |_| {
        gates.revoke(|_| true, drop);
        gates.with(1, 1, |gate| assert!(gate.pass([[0; 2]; 3], &|| true, |_| ()).is_some()));
        gates.reset();
        gates.revoke(|_| true, |_| panic!("a copy survived the reset"));
        assert_eq!(gates.with(1, 1, |_| ()), Some(()));
    });
}
