//! The one clock of the engine and the daemon, and their ways to wait.
//!
//! Nothing else there reads the time or gives up the processor, so the simulator decides both.

#[cfg(simulation)]
pub use crate::simulated::{now, sleep, spin, timestamp, yield_now};
#[cfg(not(simulation))]
pub use real::*;

#[cfg(not(simulation))]
mod real {
    use std::time::{Duration, Instant};

    use rustix::time::{ClockId, Timespec, clock_gettime};

    /// The time, for a deadline within one process.
    #[inline]
    pub fn now() -> Instant {
        Instant::now()
    }

    /// The time in nanoseconds of `CLOCK_MONOTONIC`, for shared memory and CQEs.
    pub fn timestamp() -> u64 {
        let now = clock_gettime(ClockId::Monotonic);
        now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
    }

    /// One turn of a loop that waits for another processor.
    #[inline(always)]
    pub fn spin() {
        std::hint::spin_loop();
    }

    /// Offers the processor to another thread.
    #[inline]
    pub fn yield_now() {
        rustix::thread::sched_yield();
    }

    /// Sleeps, unless a signal comes. Unlike libc's, it is no cancellation point.
    pub fn sleep(time: Duration) {
        if let Ok(time) = Timespec::try_from(time) {
            let _ = rustix::thread::nanosleep(&time);
        }
    }
}
