//! The receive ring against a plain queue.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

use softib_shm::receive_ring::{CLAIMANT_BITS, Claim, Receive, Ring, Sequence};

use crate::Random;

const SEQUENCES: u32 = 1 << 28;
const SGES: usize = 3;

struct Queue {
    hint: AtomicU32,
    words: Vec<AtomicU64>,
    /// The last use of each slot.
    previous: Vec<Sequence>,
    next: Sequence,
}

impl Queue {
    /// A queue whose receives before `next` have all come and gone through slot 0.
    fn new(depth: usize, next: u32) -> Self {
        let lap = depth.next_power_of_two().max(8) as i32;
        let first = Sequence::new(next).offset(-lap);
        let mut queue = Self {
            hint: AtomicU32::new(first.offset(-1).value()),
            words: (0..Ring::words(depth, SGES)).map(|_| AtomicU64::new(0)).collect(),
            previous: vec![Sequence::default(); depth],
            next: first,
        };
        for _ in 0..lap {
            let receive = queue.post(0, 1);
            assert_eq!(queue.ring().take_next(1, 1), Some(receive));
        }
        queue
    }

    fn ring(&self) -> Ring<'_> {
        Ring::new(&self.hint, &self.words, self.previous.len(), SGES).unwrap()
    }

    fn post(&mut self, slot: usize, sges: usize) -> Receive {
        let receive = Receive::new(self.next, slot as u16, sges as u8);
        self.ring().post(receive, self.previous[slot], list_of(receive));
        self.previous[slot] = self.next;
        self.next = self.next.offset(1);
        receive
    }
}

fn list_of(receive: Receive) -> impl Iterator<Item = [u64; 2]> {
    (0..receive.sges() as u64).map(move |index| [receive.0, index])
}

fn run_against_the_model(depth: usize, start: u32) {
    let (mut queue, mut random) = (Queue::new(depth, start), Random(start.into()));
    let mut free = Vec::from_iter(0..depth);
    let (mut offered, mut taken) = (VecDeque::new(), Vec::new());
    let mut old_hints = vec![queue.hint.load(Relaxed)];
    for _ in 0..5000 {
        match random.below(11) {
            0..3 => {
                let slot = random.remove(&mut free);
                offered.extend(slot.map(|slot| queue.post(slot, random.below(SGES + 1))));
            }
            3..6 => {
                let [receiver, sender] = [(); 2].map(|()| random.below(1 << CLAIMANT_BITS) as u32);
                let receive = queue.ring().take_next(receiver, sender);
                assert_eq!(receive, offered.pop_front());
                taken.extend(receive.map(|receive| {
                    (receive, Claim { sequence: receive.sequence(), receiver, sender })
                }));
                old_hints.push(queue.hint.load(Relaxed));
            }
            6..9 => {
                let Some((receive, claim)) = random.remove(&mut taken) else { continue };
                assert!(queue.ring().list(receive).eq(list_of(receive)));
                assert_eq!(queue.ring().claim(receive.slot()), Some(claim));
                free.push(receive.slot());
            }
            9 => queue.hint.store(old_hints[random.below(old_hints.len())], Relaxed),
            _ => {
                let offer = queue.ring().peek();
                queue.ring().interrupt();
                assert!(!offer.is_ok_and(|offer| queue.ring().take(offer, 1, 1)));
            }
        }
        let ring = queue.ring();
        let oldest = ring.peek().map(|offer| offer.receive);
        assert_eq!(oldest, offered.front().copied().ok_or(queue.next));
        assert!(ring.has_posted(queue.next.offset(-1)) && !ring.has_posted(queue.next));
    }
    assert!(queue.next.since(Sequence::new(start)) > 200);
}

#[test]
fn random_operations_agree_with_the_model_across_the_wrap() {
    for depth in [1, 3, 8, 20] {
        for start in [100, SEQUENCES / 4 - 100, SEQUENCES / 2 - 100, SEQUENCES - 100] {
            run_against_the_model(depth, start);
        }
    }
}

#[test]
fn a_slot_may_lie_unused_for_any_time() {
    for next in [SEQUENCES / 4, SEQUENCES / 2, SEQUENCES / 2 + 1, SEQUENCES - 1, SEQUENCES] {
        let mut queue = Queue::new(2, next);
        let receive = queue.post(1, 1);
        assert_eq!(queue.ring().take_next(1, 1), Some(receive), "unused for {next} receives");
    }
}

/// A sender that was stopped just after taking a receive writes its hint when it resumes.
#[test]
fn a_hint_from_long_ago_hides_no_receive() {
    for age in [9, 1000, SEQUENCES / 2 - 1, SEQUENCES / 2 + 1000, SEQUENCES - 1000] {
        let mut queue = Queue::new(2, 5000);
        let receives = [queue.post(0, 1), queue.post(1, 1)];
        for expected in receives.map(Some).into_iter().chain([None]) {
            queue.hint.store(Sequence::new(5000u32.wrapping_sub(age)).value(), Relaxed);
            assert_eq!(queue.ring().take_next(1, 1), expected, "{age} receives ago");
        }
    }
}

#[test]
fn a_new_ring_of_any_depth_waits_for_the_first_receive() {
    for depth in [0, 1, 9] {
        let hint = AtomicU32::new(0);
        let words = Vec::from_iter((0..Ring::words(depth, SGES)).map(|_| AtomicU64::new(0)));
        let ring = Ring::new(&hint, &words, depth, SGES).unwrap();
        assert_eq!(ring.peek().err(), Some(Sequence::new(1)));
        assert!(Ring::new(&hint, &words[1..], depth, SGES).is_none());
    }
}
