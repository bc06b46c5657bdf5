//! Reserving, publishing, cancelling and closing.

use std::rc::Rc;

use softib_shm::Published;
use softib_shm::atomic::Ordering::Relaxed;
use softib_shm::completion_ring::{Consumer, Unavailable};

use crate::queue::{LINE, Queue};
use crate::{explore, spawn};

/// The messages that got through, in order.
fn send_all<const N: usize>(queue: &Queue, messages: [u64; N]) -> Vec<u64> {
    messages.into_iter().filter(|message| queue.send(*message)).collect()
}

#[test]
fn two_producers_keep_their_order_across_the_wrap() {
    explore(3, || {
        let queue = Rc::new(Queue::new(2, 2));
        queue.ring().start_at(u32::MAX);
        let first = spawn(&queue, |queue| send_all(queue, [1, 2]));
        let second = spawn(&queue, |queue| send_all(queue, [11]));
        let mut consumer = queue.consumer();
        let mut received = queue.drain(&mut consumer);
        let sent = (first.join().unwrap(), second.join().unwrap());
        received.extend(queue.drain(&mut consumer));

        assert!(received.len() >= 2, "a producer was refused while there was room");
        assert_eq!(received.into_iter().partition(|message| *message < 10), sent);
    });
}

#[test]
fn a_slot_and_its_payload_are_reused_only_once_read() {
    for (slots, lines) in [(1, 4), (4, 1)] {
        explore(4, move || {
            let queue = Rc::new(Queue::new(slots, lines));
            assert!(queue.send(1));
            let producer = spawn(&queue, |queue| send_all(queue, [2, 3]));
            let mut consumer = queue.consumer();
            let mut received = queue.drain(&mut consumer);
            let sent = producer.join().unwrap();
            received.extend(queue.drain(&mut consumer));
            assert_eq!(received, [vec![1], sent].concat());
        });
    }
}

#[test]
fn a_cancel_that_races_a_publish_loses_and_doubles_nothing() {
    explore(4, || {
        let queue = Rc::new(Queue::new(2, 2));
        let producer = spawn(&queue, |queue| assert!(queue.send(1) || queue.send(1)));
        let daemon = spawn(&queue, |queue| {
            if queue.ring().head() > 0 {
                queue.ring().cancel(0);
            }
        });
        let mut consumer = queue.consumer();
        let mut received = queue.drain(&mut consumer);
        producer.join().unwrap();
        daemon.join().unwrap();
        received.extend(queue.drain(&mut consumer));
        assert_eq!(received, [1]);
    });
}

#[test]
fn a_late_cancel_spares_the_next_lap() {
    explore(4, || {
        let queue = Rc::new(Queue::new(1, 1));
        let slot = queue.ring().reserve(None, LINE).unwrap();
        let daemon = spawn(&queue, |queue| queue.ring().cancel(0));
        let published = queue.fill(slot, 1, false);
        let mut consumer = queue.consumer();
        assert_eq!(queue.drain(&mut consumer), if published { vec![1] } else { vec![] });
        assert!(queue.ring().reserve(None, 0).unwrap().publish([2; 7], false));
        daemon.join().unwrap();
        assert_eq!(consumer.peek().unwrap().body, [2; 7]);
    });
}

#[test]
fn a_cancelled_slot_and_its_payload_stay_with_their_producer() {
    // First the slots run out, then the stage.
    for (slots, lines) in [(2, 4), (4, 2)] {
        explore(4, move || {
            let queue = Rc::new(Queue::new(slots, lines));
            let slow = spawn(&queue, |queue| send_all(queue, [11]));
            let mut consumer = queue.consumer();
            let (mut sent, mut received) = (Vec::new(), Vec::new());
            for message in [1, 2] {
                sent.extend(send_all(&queue, [message]));
                if consumer.peek().is_none() && consumer.is_held_up() {
                    consumer.cancel_oldest();
                }
                received.extend(queue.drain(&mut consumer));
            }
            let sent = (sent, slow.join().unwrap());
            received.extend(queue.drain(&mut consumer));

            assert!(received.contains(&1), "the slow producer held up the other");
            assert_eq!(received.into_iter().partition(|message| *message < 10), sent);
        });
    }
}

#[test]
fn the_consumer_leaves_a_closed_ring_only_when_it_is_used_up() {
    explore(3, || {
        let chain = Rc::new([Queue::new(2, 2), Queue::new(2, 2)]);
        let mut consumer = chain[0].consumer();
        let producer = spawn(&chain, |[old, _]| send_all(old, [1, 2]));
        let daemon = spawn(&chain, |[old, new]| {
            new.ring().start_at(old.ring().close());
            old.ring().set_successor(1);
            assert!(new.send(3));
        });
        let (mut current, mut received) = (0, Vec::new());
        let mut poll = || {
            received.extend(chain[current].drain(&mut consumer));
            if let Some(next) = consumer.successor() {
                current = next as usize;
                assert_eq!(chain[current].ring().start(), consumer.position());
                consumer = Consumer::new(chain[current].ring(), &chain[0].progress);
                received.extend(chain[current].drain(&mut consumer));
            }
        };
        poll();
        let sent = producer.join().unwrap();
        daemon.join().unwrap();
        poll();

        assert_eq!(received, [sent, vec![3]].concat());
        assert_eq!(chain[0].ring().reserve(None, 0).err(), Some(Unavailable::Closed));
    });
}

#[test]
fn nothing_is_published_under_an_old_version_once_the_daemon_has_cancelled() {
    explore(5, || {
        let shared = Rc::new((Queue::new(2, 2), Published::<1>::default()));
        let producer = spawn(&shared, |(queue, record)| {
            let slot = queue.ring().reserve(None, LINE).unwrap();
            if record.version().load(Relaxed) == 0 {
                return queue.fill(slot, 1, false);
            }
            slot.abandon();
            false
        });
        let (ring, record) = (shared.0.ring(), &shared.1);
        record.write([1]);
        let mut found = false;
        for position in 0..ring.head() {
            ring.cancel(position);
            found |= ring.entry(position).is_some();
        }
        assert_eq!(producer.join().unwrap(), found);
    });
}
