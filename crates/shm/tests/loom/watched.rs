//! The daemon ends a watch while a producer adds to the queue.

use std::rc::Rc;

use softib_shm::Watched;
use softib_shm::atomic::Ordering::{Relaxed, SeqCst};
use softib_shm::atomic::{AtomicU32, fence_after_update};

use crate::{explore, spawn};

#[test]
fn an_entry_is_seen_or_rung_for() {
    explore(4, || {
        let shared = Rc::new((Watched::default(), AtomicU32::default()));
        shared.0.begin();
        let producer = spawn(&shared, |(watched, head)| {
            let mut has_rung = false;
            head.fetch_add(1, SeqCst);
            fence_after_update();
            watched.ensure(|| has_rung = true);
            has_rung
        });
        shared.0.end();
        let is_seen = shared.1.load(Relaxed) == 1;
        assert!(producer.join().unwrap() || is_seen);
    });
}

#[test]
fn a_producer_that_was_stopped_for_a_whole_watch_leaves_no_flag() {
    explore(1, || {
        let (watched, mut has_rung) = (Watched::default(), false);
        watched.ensure(|| {
            watched.begin();
            watched.end();
        });
        watched.ensure(|| has_rung = true);
        assert!(has_rung);
    });
}
