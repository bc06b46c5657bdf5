//! Posting, taking, interrupting and disowning receives.

use std::rc::Rc;

use softib_shm::Published;
use softib_shm::atomic::Ordering::Relaxed;
use softib_shm::atomic::{AtomicU32, AtomicU64};
use softib_shm::receive_ring::{Claim, Receive, Ring, Sequence};

use crate::{explore, spawn};

const DEPTH: usize = 2;
const RECEIVER: u32 = 9;

/// Receive `n` lives in slot `n % DEPTH`, and its scatter list is `[n, n]`.
struct Queue {
    hint: AtomicU32,
    words: Vec<AtomicU64>,
    record: Published<1>,
}

impl Queue {
    /// Receives up to `used` have come and gone, and the next `offered` are on offer.
    fn new(used: u32, offered: u32) -> Rc<Self> {
        let words = (0..Ring::words(DEPTH, 1)).map(|_| AtomicU64::new(0)).collect();
        let queue = Self { hint: AtomicU32::new(0), words, record: Published::default() };
        for number in 1..=used + offered {
            queue.post(number);
            if number <= used {
                assert_eq!(queue.take(1), Some(number));
            }
        }
        Rc::new(queue)
    }

    fn ring(&self) -> Ring<'_> {
        Ring::new(&self.hint, &self.words, DEPTH, 1).unwrap()
    }

    fn post(&self, number: u32) {
        let receive = Receive::new(Sequence::new(number), (number as usize % DEPTH) as u16, 1);
        let previous = Sequence::new(number.saturating_sub(DEPTH as u32));
        self.ring().post(receive, previous, [[number.into(); 2]].into_iter());
    }

    /// As a sender does it: the list is read first, and trusted once the receive is taken.
    fn take(&self, sender: u32) -> Option<u32> {
        let ring = self.ring();
        let offer = ring.peek().ok()?;
        let list: Vec<_> = ring.list(offer.receive).collect();
        ring.take(offer, RECEIVER, sender).then(|| {
            let number = offer.receive.sequence().value();
            assert_eq!(list, [[number.into(); 2]]);
            number
        })
    }

    fn take_if_unchanged(&self, sender: u32) -> Option<u32> {
        let offer = self.ring().peek().ok()?;
        (self.record.version().load(Relaxed) == 0 && self.ring().take(offer, RECEIVER, sender))
            .then(|| offer.receive.sequence().value())
    }

    fn sender_of(&self, number: u32) -> Option<u32> {
        let claim = self.ring().claim(number as usize % DEPTH).unwrap();
        (claim.sequence.value() == number).then_some(claim.sender)
    }

    /// Checks that `taken` are the first of `posted`, once each, and that the rest are on offer.
    fn assert_accounts_for(&self, mut taken: Vec<u32>, posted: std::ops::RangeInclusive<u32>) {
        taken.sort_unstable();
        taken.extend(std::iter::from_fn(|| self.take(1)));
        assert_eq!(taken, Vec::from_iter(posted));
    }
}

#[test]
fn competing_senders_get_different_receives_under_their_own_names() {
    explore(4, || {
        let queue = Queue::new(0, 2);
        let take = |queue: &Queue, sender| {
            queue.ring().take_next(RECEIVER, sender).unwrap().sequence().value()
        };
        let other = spawn(&queue, move |queue| take(queue, 2));
        let numbers = [take(&queue, 1), other.join().unwrap()];
        assert_eq!(numbers.map(|number| queue.sender_of(number)), [Some(1), Some(2)]);
        queue.assert_accounts_for(numbers.to_vec(), 1..=2);
    });
}

#[test]
fn a_receive_is_offered_only_with_its_list() {
    explore(3, || {
        let queue = Queue::new(0, 0);
        let senders = [1, 2].map(|sender| spawn(&queue, move |queue| queue.take(sender)));
        queue.post(1);
        queue.post(2);
        let taken = senders.into_iter().filter_map(|sender| sender.join().unwrap()).collect();
        queue.assert_accounts_for(taken, 1..=2);
    });
}

#[test]
fn an_old_offer_does_not_take_a_reposted_slot() {
    explore(4, || {
        // The repost starts the second lap of the order.
        let queue = Queue::new(6, 2);
        let other = spawn(&queue, |queue| queue.take(2));
        let mut taken = Vec::from_iter(queue.take(1));
        let last = if taken == [7] { 9 } else { 8 };
        if last == 9 {
            queue.post(9);
        }
        taken.extend(queue.take(1));
        taken.extend(other.join().unwrap());
        queue.assert_accounts_for(taken, 7..=last);
    });
}

#[test]
fn senders_get_past_a_lagging_hint() {
    // Behind by one receive, and by more than a lap.
    for hint in [8, 0] {
        explore(3, move || {
            let queue = Queue::new(9, 2);
            queue.hint.store(hint, Relaxed);
            let other = spawn(&queue, |queue| queue.take(2));
            let taken = Vec::from_iter(queue.take(1).into_iter().chain(other.join().unwrap()));
            assert!(!taken.is_empty());
            queue.assert_accounts_for(taken, 10..=11);
        });
    }
}

#[test]
fn nothing_is_taken_under_an_old_version_once_the_daemon_has_interrupted() {
    explore(2, || {
        let queue = Queue::new(0, 2);
        let sender = spawn(&queue, |queue| queue.take_if_unchanged(1));
        // The change does not concern this one: it sends to another QP of the same SRQ.
        let bystander = spawn(&queue, |queue| queue.take(2));
        queue.record.write([1]);
        queue.ring().interrupt();
        let found = [1, 2].into_iter().find(|number| queue.sender_of(*number) == Some(1));

        let taken = [sender.join().unwrap(), bystander.join().unwrap()];
        assert_eq!(taken[0], found);
        queue.assert_accounts_for(taken.into_iter().flatten().collect(), 1..=2);
    });
}

#[test]
fn a_receive_is_disowned_once_and_not_offered_again() {
    explore(4, || {
        let queue = Queue::new(0, 2);
        let claim = Claim { sequence: Sequence::new(1), receiver: RECEIVER, sender: 1 };
        let sender = spawn(&queue, move |queue| (queue.take(1), queue.ring().disown(1, claim)));
        let by_daemon = queue.ring().disown(1, claim);
        let (taken, by_sender) = sender.join().unwrap();

        assert_eq!(taken, Some(1));
        assert_ne!(by_daemon, by_sender);
        assert_eq!(queue.sender_of(1), Some(0));
        queue.hint.store(0, Relaxed);
        queue.assert_accounts_for(vec![1], 1..=2);
    });
}
