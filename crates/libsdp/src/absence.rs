//! Whether the program can have used a socket past the hooks since the kernel was last asked.
//!
//! Asking before each call would cost more than the call. But a system call on a TCP connection
//! takes time, so a thread that has not been out of the library for that long has made none.

use std::cell::Cell;

use rustix::time::{ClockId, clock_gettime};

/// Less than a write that sends a segment takes, in nanoseconds.
const WRITE_TIME: u64 = 1_000;
/// Less than it takes to close a connection and open something else under its number.
const CLOSE_TIME: u64 = 4_000;
/// How old each kind of knowledge may grow anyway, for the sake of other threads and processes.
const OLDEST_COUNT: u64 = 1_000_000;
const OLDEST_IDENTITY: u64 = 10_000_000;

/// The start of a call, in nanoseconds.
#[derive(Clone, Copy)]
pub struct Moment {
    pub now: u64,
    /// When the thread last came back from long enough for a write, and for a close.
    after_write: u64,
    after_close: u64,
}

thread_local! {
    static LAST: Cell<Moment> = const { Cell::new(Moment { now: 0, after_write: 0, after_close: 0 }) };
}

#[inline]
pub fn now() -> u64 {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

impl Moment {
    /// For a thread that enters the library.
    #[inline]
    pub fn enter() -> Self {
        let now = now();
        LAST.with(|last| {
            let mut moment = Self { now, ..last.get() };
            let away = now.wrapping_sub(last.get().now);
            if away > WRITE_TIME {
                moment.after_write = now;
            }
            if away > CLOSE_TIME {
                moment.after_close = now;
            }
            last.set(moment);
            moment
        })
    }

    #[inline]
    pub fn may_have_written_since(self, time: u64) -> bool {
        time < self.after_write || self.now.saturating_sub(time) > OLDEST_COUNT
    }

    #[inline]
    pub fn may_have_closed_since(self, time: u64) -> bool {
        time < self.after_close || self.now.saturating_sub(time) > OLDEST_IDENTITY
    }
}

/// For a thread that leaves the library.
#[inline]
pub fn leave() {
    let now = now();
    LAST.with(|last| last.set(Moment { now, ..last.get() }));
}

/// For a wait that has heard of something else, such as another holder's having written.
pub fn note_other_event() {
    LAST.with(|last| last.set(Moment { after_write: now(), ..last.get() }));
}
