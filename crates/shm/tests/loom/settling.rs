//! The daemon and the consumer compete to place a payload.

use std::rc::Rc;

use loom::cell::Cell;
use softib_shm::completion_ring::{Consumer, Placing};

use crate::queue::{LINE, Queue};
use crate::{explore, spawn};

/// One slot, so that the next message overwrites all that a late daemon might look at.
struct Delivery {
    queue: Queue,
    /// Sums what is placed, so that a second placing shows.
    buffer: Cell<u64>,
}

impl Delivery {
    fn of(message: u64) -> Rc<Self> {
        let queue = Queue::new(1, 1);
        assert!(queue.fill(queue.ring().reserve(None, LINE).unwrap(), message, true));
        Rc::new(Self { queue, buffer: Cell::new(0) })
    }

    fn place(&self, message: u64) {
        self.buffer.set(self.buffer.get() + message);
    }

    /// What the program finds in its buffer, unless the poll has to wait.
    fn poll(&self, consumer: &mut Consumer<'_>) -> Option<u64> {
        let entry = consumer.peek().unwrap();
        if entry.is_unplaced() {
            match consumer.begin_placing() {
                Placing::Mine => self.place(self.queue.message(&entry)),
                Placing::Done => {}
                Placing::Wait => return None,
            }
        }
        consumer.advance(&entry);
        Some(self.buffer.get())
    }

    fn settle(&self, succeeds: bool) -> bool {
        let (queue, ring) = (&self.queue, self.queue.ring());
        let Some(entry) = ring.entry(0) else { return true };
        ring.settle(&entry, &queue.progress, || {
            if succeeds {
                self.place(queue.message(&entry));
            }
            succeeds
        })
    }
}

#[test]
fn a_payload_is_placed_once_and_never_after_the_poll() {
    for daemon_succeeds in [true, false] {
        explore(2, move || {
            let delivery = Delivery::of(1);
            let daemon = spawn(&delivery, move |delivery| delivery.settle(daemon_succeeds));
            let (queue, mut consumer) = (&delivery.queue, delivery.queue.consumer());
            let early = delivery.poll(&mut consumer).or_else(|| delivery.poll(&mut consumer));
            let reused = queue.send(10);
            daemon.join().unwrap();

            assert_eq!(early.or_else(|| delivery.poll(&mut consumer)), Some(1));
            assert_eq!(delivery.buffer.get(), 1);
            assert_eq!(reused, early.is_some());
        });
    }
}

#[test]
fn a_settled_payload_is_in_place_for_the_copy_that_follows() {
    explore(4, || {
        let delivery = Delivery::of(1);
        let daemon = spawn(&delivery, |delivery| {
            if delivery.settle(true) {
                assert_eq!(delivery.buffer.get(), 1);
            }
        });
        let mut consumer = delivery.queue.consumer();
        let early = delivery.poll(&mut consumer);
        daemon.join().unwrap();
        assert_eq!(early.or_else(|| delivery.poll(&mut consumer)), Some(1));
    });
}
