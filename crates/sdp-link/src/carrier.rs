//! Learning of the death of the daemon, without which no bridged connection can go on.
//!
//! Nothing wakes a sleeper then. So while the daemon has messages to carry, sleeps are short.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use softib_shm::shared_struct;

use crate::crossing::Crossing;
use crate::end::{EndState, Reason, flag};
use crate::mutex::RobustMutex;
use crate::region::Region;

const LONGEST_SLEEP: Duration = Duration::from_secs(1);
/// Longer than a Hello can take.
const BUSY_TIME: Duration = Duration::from_secs(5);

shared_struct! {
    pub struct Carrier {
        /// The daemon holds it for as long as it lives.
        life: RobustMutex,
        /// The second in which a bridge last had something to do.
        busy_at: AtomicU64,
    }
}

fn seconds() -> u64 {
    clock_gettime(ClockId::MonotonicCoarse).tv_sec as u64
}

impl Region {
    /// For the daemon, before each bridge.
    pub fn start_carrying(&self) {
        let (has_bridges, life) = (&self.tables.header.has_bridges, &self.tables.carrier.life);
        if has_bridges.load(Relaxed) == 0 {
            life.initialise();
            has_bridges.store(life.try_lock().is_some().into(), Release);
        }
        self.note_carrying();
    }

    /// libc keeps a list of the locks that are held, which must not lead into unmapped memory.
    pub(crate) fn stop_carrying(&self) {
        if self.tables.header.has_bridges.load(Relaxed) != 0 {
            self.tables.carrier.life.unlock();
        }
    }

    pub fn note_carrying(&self) {
        self.tables.carrier.busy_at.store(seconds(), Relaxed);
    }

    /// For how long no bridge has had anything to do, or the daemon has been stopped.
    pub fn bridges_idle_for(&self) -> Duration {
        Duration::from_secs(seconds().abs_diff(self.tables.carrier.busy_at.load(Relaxed)))
    }

    /// Fails the bridged connections if the daemon is dead. Otherwise says when to ask again.
    #[inline]
    pub fn check_bridges(&self) -> Option<Duration> {
        if self.tables.header.has_bridges.load(Acquire) == 0 {
            return None;
        }
        if self.tables.carrier.life.try_lock().is_some() {
            self.abandon_bridges();
            self.tables.carrier.life.unlock();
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
