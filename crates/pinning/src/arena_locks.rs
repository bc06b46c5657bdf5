//! Keeps a freeze and the lock of one of glibc's arenas from waiting for each other.
//!
//! A freeze around `free` waits for that lock. Libraries such as UCX patch glibc's `brk`, `munmap`
//! and `madvise` to go through `syscall`, so that hook can be called with the lock held.

use std::cell::Cell;
use std::sync::{PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};
use std::time::{Duration, Instant};

use rustix::thread::{Timespec, nanosleep};

/// Longer than a freeze takes, unless it is waiting for us.
const PATIENCE: Duration = Duration::from_secs(1);

thread_local! {
    static MAY_HOLD: Cell<bool> = const { Cell::new(false) };
}

/// Runs a call that glibc may be making with an arena locked.
pub fn perhaps_held<T>(call: impl FnOnce() -> T) -> T {
    let before = MAY_HOLD.replace(true);
    let result = call();
    MAY_HOLD.set(before);
    result
}

/// Passed before any other lock of ours.
#[derive(Default)]
pub struct Gate(RwLock<()>);

/// Kept until the thaw.
#[derive(Default)]
pub struct Pass {
    _holding: Option<RwLockReadGuard<'static, ()>>,
    _waiting: Option<RwLockWriteGuard<'static, ()>>,
}

impl Gate {
    /// Gets this thread leave to freeze pages. `None` if this thread must do without a freeze.
    pub fn pass(&'static self, will_call_allocator: bool) -> Option<Pass> {
        if !MAY_HOLD.get() {
            let wait = || self.0.write().unwrap_or_else(PoisonError::into_inner);
            return Some(Pass { _waiting: will_call_allocator.then(wait), _holding: None });
        }
        let started = Instant::now();
        while started.elapsed() < PATIENCE {
            if let Ok(guard) = self.0.try_read() {
                return Some(Pass { _holding: Some(guard), _waiting: None });
            }
            let _ = nanosleep(&Timespec { tv_sec: 0, tv_nsec: 50_000 });
        }
        None
    }
}
