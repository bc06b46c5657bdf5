//! Learning of the death of the daemon, without which no bridged connection can go on.
//!
//! Nothing wakes a sleeper then. So while the daemon has messages to carry, sleeps are short.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use rustix::fs::{FlockOperation, flock};
use rustix::time::{ClockId, clock_gettime};

use crate::crossing::Crossing;
use crate::end::{EndState, Reason, flag};
use crate::region::Region;

const LONGEST_SLEEP: Duration = Duration::from_secs(1);
/// Longer than a Hello can take.
const BUSY_TIME: Duration = Duration::from_secs(5);

fn seconds() -> u64 {
    clock_gettime(ClockId::MonotonicCoarse).tv_sec as u64
}

impl Region {
    /// The daemon counts as alive until this is closed.
    pub fn open_life_sign(file: &OwnedFd) -> io::Result<OwnedFd> {
        // A lock belongs to an opening of the file, and programs share the first.
        let path = format!("/proc/self/fd/{}", file.as_raw_fd());
        let opening = std::fs::File::open(path)?;
        flock(&opening, FlockOperation::NonBlockingLockExclusive)?;
        Ok(opening.into())
    }

    /// For the daemon, before each bridge.
    pub fn start_carrying(&self) {
        self.tables.header.has_bridges.store(1, Release);
        self.note_carrying();
    }

    pub fn note_carrying(&self) {
        self.tables.bridges_busy_at.store(seconds(), Relaxed);
    }

    /// For how long no bridge has had anything to do, or the daemon has been stopped.
    pub fn bridges_idle_for(&self) -> Duration {
        Duration::from_secs(seconds().abs_diff(self.tables.bridges_busy_at.load(Relaxed)))
    }

    /// Fails the bridged connections if the daemon is dead. Otherwise says when to ask again.
    #[inline]
    pub fn check_bridges(&self) -> Option<Duration> {
        if self.tables.header.has_bridges.load(Acquire) == 0 {
            return None;
        }
        if flock(self.file(), FlockOperation::NonBlockingLockShared).is_ok() {
            self.abandon_bridges();
        }
        (self.bridges_idle_for() <= BUSY_TIME).then_some(LONGEST_SLEEP)
    }

    #[cold]
    fn abandon_bridges(&self) {
        for handle in self.ends() {
            if handle.end.has(flag::CONNECTING) && handle.end.state() == EndState::Offered {
                handle.end.give_reason(Reason::Unavailable);
                handle.end.change_state(EndState::Offered, EndState::Pinned);
                handle.stir();
            } else if handle.is_bridged() {
                Crossing::finish(handle);
            }
        }
        self.tables.header.has_bridges.store(0, Release);
    }
}
