//! Arming against completing.

use std::rc::Rc;

use softib_shm::{Firing, Notifier};

use crate::queue::Queue;
use crate::{explore, spawn};

/// How many events the caller sends.
fn announce(notifier: &Notifier, solicited: bool) -> u32 {
    let Firing::Mine(ticket) = notifier.trigger(solicited) else { return 0 };
    notifier.fired(ticket);
    1
}

#[test]
fn a_completion_that_the_poll_after_arming_misses_fires() {
    explore(5, || {
        let shared = Rc::new((Queue::new(1, 1), Notifier::default()));
        let producer = spawn(&shared, |(queue, notifier)| {
            assert!(queue.send(1));
            announce(notifier, false)
        });
        shared.1.arm(false);
        let polled = shared.0.consumer().peek().is_some();
        assert!(producer.join().unwrap() == 1 || polled);
    });
}

/// An abandoned slot fires nothing, so the last poll before a sleep must cancel what holds it up.
#[test]
fn a_completion_behind_an_abandoned_slot_is_not_slept_through() {
    explore(3, || {
        let shared = Rc::new((Queue::new(2, 2), Notifier::default()));
        let quitter = spawn(&shared, |(queue, _)| queue.ring().reserve(None, 0).unwrap().abandon());
        let producer = spawn(&shared, |(queue, notifier)| {
            let published = queue.send(1) || queue.send(1);
            (published, announce(notifier, false))
        });
        let mut consumer = shared.0.consumer();
        shared.1.arm(false);
        while consumer.peek().is_none() && consumer.is_held_up() {
            consumer.cancel_oldest();
        }
        let polled = consumer.peek().is_some();
        quitter.join().unwrap();
        let (published, events) = producer.join().unwrap();
        assert!(!published || polled || events == 1);
    });
}

#[test]
fn one_arming_gives_one_event() {
    for (solicited_only, solicited, events) in
        [(false, [false; 2], 1), (true, [false, true], 1), (true, [false; 2], 0)]
    {
        explore(5, move || {
            let notifier = Rc::new(Notifier::default());
            notifier.arm(solicited_only);
            let other = spawn(&notifier, move |notifier| announce(notifier, solicited[0]));
            assert_eq!(announce(&notifier, solicited[1]) + other.join().unwrap(), events);
            assert_eq!(notifier.underway(), None);
        });
    }
}

#[test]
fn finishing_an_event_does_not_undo_the_next_arming() {
    explore(5, || {
        let notifier = Rc::new(Notifier::default());
        notifier.arm(false);
        let Firing::Mine(old) = notifier.trigger(false) else { panic!("it was armed") };
        assert_eq!(notifier.trigger(false), Firing::Underway(old));
        let slow = spawn(&notifier, move |notifier| notifier.fired(old));
        notifier.arm(false);
        let Firing::Mine(new) = notifier.trigger(false) else { panic!("the arming was lost") };
        slow.join().unwrap();
        assert_eq!(notifier.underway(), Some(new));
    });
}

#[test]
fn arming_for_solicited_completions_does_not_narrow_a_wider_request() {
    explore(5, || {
        let notifier = Rc::new(Notifier::default());
        let other = spawn(&notifier, |notifier| notifier.arm(true));
        notifier.arm(false);
        other.join().unwrap();
        assert_eq!(announce(&notifier, false), 1);
    });
}
