//! The owner and the daemon compete for a queue pair.

use std::rc::Rc;

use loom::cell::Cell;
use softib_shm::atomic::Ordering::Relaxed;
use softib_shm::{Holder, Lease, Published};

use crate::{explore, spawn};

#[test]
fn one_holder_at_a_time_sees_the_work_of_the_last() {
    explore(5, || {
        let shared = Rc::new((Lease::default(), Cell::new(0)));
        let work = |(lease, count): &(Lease, Cell<u32>), holder| {
            let taken = lease.try_take(holder);
            if taken {
                count.set(count.get() + 1);
                lease.release();
            }
            u32::from(taken)
        };
        let daemon = spawn(&shared, move |shared| work(shared, Holder::Daemon));
        let turns = work(&shared, Holder::Owner) + work(&shared, Holder::Owner);
        assert_eq!(turns + daemon.join().unwrap(), shared.1.get());
        assert!(shared.1.get() >= 1 && shared.0.try_take(Holder::Owner));
    });
}

#[test]
fn a_lease_that_is_handed_over_is_never_free() {
    explore(5, || {
        let shared = Rc::new((Lease::default(), Cell::new(0)));
        assert!(shared.0.try_take(Holder::Owner));
        let daemon = spawn(&shared, |(lease, work)| {
            assert!(!lease.try_take(Holder::Daemon));
            assert!(!lease.is_with_daemon() || work.get() == 1);
        });
        shared.1.set(1);
        shared.0.hand_to_daemon();
        assert!(!shared.0.try_take(Holder::Owner));
        daemon.join().unwrap();
    });
}

#[test]
fn memory_is_out_of_use_once_the_tenure_that_saw_it_has_ended() {
    explore(5, || {
        let shared = Rc::new((Lease::default(), Published::<1>::default(), Cell::new("in use")));
        let owner = spawn(&shared, |(lease, record, memory)| {
            for _ in 0..2 {
                assert!(lease.try_take(Holder::Owner));
                if record.version().load(Relaxed) == 0 {
                    assert_eq!(memory.get(), "in use");
                }
                lease.release();
            }
        });
        let (lease, record, memory) = &*shared;
        record.write([1]);
        let epoch = lease.owner_epoch();
        if epoch.is_none() || lease.owner_epoch() != epoch {
            memory.set("freed");
        }
        owner.join().unwrap();
    });
}
