//! Ringing while the daemon drains.

use std::rc::Rc;

use loom::cell::Cell;
use softib_shm::Doorbell;
use softib_shm::atomic::AtomicU64;

use crate::{explore, spawn};

#[test]
fn each_number_is_heard_once_with_what_came_before_it() {
    // In one word, and in two.
    for numbers in [[3, 4], [3, 70]] {
        explore(4, move || {
            let words = Vec::from_iter((0..Doorbell::words(128)).map(|_| AtomicU64::new(0)));
            let shared = Rc::new((words, [Cell::new(0), Cell::new(0)]));
            let members = [0, 1].map(|member| {
                spawn(&shared, move |(words, notes)| {
                    notes[member].set(numbers[member]);
                    Doorbell::new(words).ring(numbers[member]);
                })
            });
            let (bell, mut heard) = (Doorbell::new(&shared.0), Vec::new());
            let mut hear = |number| heard.push(shared.1[usize::from(number != 3)].get());
            bell.drain(&mut hear);
            members.into_iter().for_each(|member| member.join().unwrap());
            bell.drain(&mut hear);
            heard.sort_unstable();
            assert_eq!(heard, numbers);
        });
    }
}
