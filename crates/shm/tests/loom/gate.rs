//! Revoking a copy, with a stand-in for the system call.

use std::rc::Rc;

use loom::cell::Cell;
use softib_shm::atomic::AtomicU64;
use softib_shm::atomic::Ordering::Relaxed;
use softib_shm::{Gates, Published};

use crate::{explore, spawn};

const VECTORS: [[u64; 2]; 3] = [[0x9000, 1], [0x1000, 128], [0x1080, 64]];
const WHOLE: [u64; 3] = [1, 128, 64];
const NOTHING: [u64; 3] = [0; 3];

/// The bytes that Linux would copy for each iovec. It refuses a call with a negative length.
fn system_call(vectors: &[[AtomicU64; 2]; 3]) -> [u64; 3] {
    let lengths = vectors.each_ref().map(|[_, length]| length.load(Relaxed));
    if lengths.iter().any(|length| length.cast_signed() < 0) { NOTHING } else { lengths }
}

#[test]
fn no_byte_moves_after_a_revocation() {
    explore(4, || {
        let shared = Rc::new((Gates::default(), Published::<1>::default(), Cell::new(0)));
        let copier = spawn(&shared, |(gates, key, memory)| {
            gates.with(1, 7, |gate| {
                gate.pass(VECTORS, &|| key.version().load(Relaxed) == 0, |vectors| {
                    if system_call(vectors) != NOTHING {
                        memory.set(1);
                    }
                })
            })
        });
        let (gates, key, memory) = &*shared;
        key.write([1]);
        let wait = |passage| {
            while gates.thread_in(passage).is_some() {
                loom::thread::yield_now();
            }
        };
        gates.revoke(|subject| subject == 7, wait);
        memory.set(2);
        assert!(copier.join().unwrap().is_some());
        assert_eq!(memory.get(), 2);
    });
}

#[test]
fn a_revocation_that_hits_the_next_copy_does_not_tear_it() {
    explore(3, || {
        let gates = Rc::new(Gates::default());
        let daemon = spawn(&gates, |gates| gates.revoke(|subject| subject == 7, drop));
        for subject in [7, 8] {
            let outcome = gates.with(1, subject, |gate| gate.pass(VECTORS, &|| true, system_call));
            let (copied, spoiled) = outcome.flatten().unwrap();
            // Were the first iovec skipped, its bytes would land in the second one's place.
            assert!(copied == WHOLE || spoiled && copied == NOTHING, "copied {copied:?}");
        }
        daemon.join().unwrap();
    });
}

#[test]
fn two_threads_never_share_a_gate() {
    explore(4, || {
        let gates = Rc::new(Gates::default());
        let copy = |gates: &Gates, thread: u32| {
            let vectors = [[0, thread.into()]; 3];
            let outcome = gates.with(thread, 7, |gate| gate.pass(vectors, &|| true, system_call));
            assert_eq!(outcome, Some(Some(([thread.into(); 3], false))));
        };
        let other = spawn(&gates, move |gates| copy(gates, 2));
        copy(&gates, 1);
        other.join().unwrap();
    });
}
