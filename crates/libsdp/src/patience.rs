//! Short waits for a peer, in calls that would not wait on TCP.
//!
//! A peer may be hostile, and must not hold up the process's other connections. So all these waits
//! share one allowance, and a call makes do without its wait when that is used up.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustix::time::Timespec;

use crate::absence;

const ALLOWANCE: Duration = Duration::from_millis(300);
/// The allowance grows back by one part in so many of the time that passes.
const SHARE: u64 = 50;

/// When it will be whole again, in nanoseconds.
static WHOLE_AT: AtomicU64 = AtomicU64::new(0);

/// Between two looks of a wait that has lasted so long.
pub fn pause(waited: Duration) {
    let time = (waited / 8).clamp(Duration::from_micros(20), Duration::from_millis(5));
    // Not libc's, in which the thread could be cancelled while it has a lock.
    let _ = rustix::thread::nanosleep(&Timespec { tv_sec: 0, tv_nsec: time.as_nanos() as _ });
}

pub fn wait_while(longest: Duration, mut is_pending: impl FnMut() -> bool) {
    let start = absence::now();
    if !is_pending() {
        return;
    }
    let whole_at = WHOLE_AT.load(Relaxed).max(start);
    let left = ALLOWANCE.saturating_sub(Duration::from_nanos((whole_at - start) / SHARE));
    let waited = || Duration::from_nanos(absence::now() - start);
    while waited() < left.min(longest) && is_pending() {
        pause(waited());
    }
    WHOLE_AT.store(whole_at + (absence::now() - start) * SHARE, Relaxed);
}
