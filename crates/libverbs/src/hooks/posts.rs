//! Waiting for the process's other threads to finish the requests that they are executing.

use std::time::{Duration, Instant};

use rustix::thread::{Timespec, nanosleep, sched_yield};

use crate::verbs::attachment::Attachment;
use crate::verbs::qp::Qp;

/// For a thread that is suspended, or that is this one, under a signal handler.
const PATIENCE: Duration = Duration::from_secs(1);
/// Far more than a small request takes.
const YIELDING: Duration = Duration::from_micros(100);

/// Afterwards no thread copies from or to an address that it had looked up before.
pub fn wait_for_all() {
    let Some(attachment) = Attachment::current().filter(|_| !softib_shm::is_single_threaded())
    else {
        return;
    };
    let (fabric, started) = (attachment.session.fabric, Instant::now());
    let pause = || {
        match started.elapsed() < YIELDING {
            true => sched_yield(),
            false => _ = nanosleep(&Timespec { tv_sec: 0, tv_nsec: 20_000 }),
        }
        started.elapsed() < PATIENCE
    };
    let posting: Vec<_> = loop {
        if let Some(objects) = attachment.abandoned_objects() {
            let leases = objects.all::<Qp>().map(|qp| &fabric.qp(qp.handle).requester.lease);
            break leases.filter_map(|lease| Some((lease, lease.owner_epoch()?))).collect();
        } else if !pause() {
            return;
        }
    };
    for (lease, epoch) in posting {
        while lease.owner_epoch() == Some(epoch) && pause() {}
    }
}
