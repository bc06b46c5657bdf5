//! A lock between processes that its holder's death releases.

use std::cell::UnsafeCell;
use std::mem::MaybeUninit;
use std::time::{Duration, SystemTime};

#[repr(C, align(64))]
pub struct RobustMutex(UnsafeCell<libc::pthread_mutex_t>);

// SAFETY: only libc touches the contents, and it synchronises.
unsafe impl Sync for RobustMutex {}
// SAFETY: the layout is fixed. Garbage in it can make libc fail or block, as in any shared mutex.
unsafe impl softib_shm::Shared for RobustMutex {}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Taken {
    Cleanly,
    FromTheDead,
}

impl RobustMutex {
    /// Once, before anyone else can find it.
    pub fn initialise(&self) {
        let mut attributes = MaybeUninit::uninit();
        // SAFETY: the attributes are initialised first, and nobody uses the mutex yet.
        unsafe {
            libc::pthread_mutexattr_init(attributes.as_mut_ptr());
            libc::pthread_mutexattr_setpshared(
                attributes.as_mut_ptr(),
                libc::PTHREAD_PROCESS_SHARED,
            );
            libc::pthread_mutexattr_setrobust(attributes.as_mut_ptr(), libc::PTHREAD_MUTEX_ROBUST);
            libc::pthread_mutex_init(self.0.get(), attributes.as_ptr());
        }
    }

    #[inline]
    fn spin(&self) -> Option<Taken> {
        // Holders copy for microseconds, which is less than a sleep costs.
        for _ in 0..200 {
            if let Some(taken) = self.try_lock() {
                return Some(taken);
            }
            (0..8).for_each(|_| std::hint::spin_loop());
        }
        None
    }

    #[inline]
    pub fn lock(&self) -> Option<Taken> {
        // SAFETY: it is a mutex, or zeroes, which are one too.
        self.spin().or_else(|| self.verdict(unsafe { libc::pthread_mutex_lock(self.0.get()) }))
    }

    /// `None` if its holder keeps it for longer than `patience`.
    #[cold]
    pub fn lock_within(&self, patience: Duration) -> Option<Taken> {
        let end = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default() + patience;
        let end = libc::timespec { tv_sec: end.as_secs() as _, tv_nsec: end.subsec_nanos().into() };
        // SAFETY: as above.
        self.spin()
            .or_else(|| self.verdict(unsafe { libc::pthread_mutex_timedlock(self.0.get(), &end) }))
    }

    #[inline]
    pub fn try_lock(&self) -> Option<Taken> {
        // SAFETY: as above.
        self.verdict(unsafe { libc::pthread_mutex_trylock(self.0.get()) })
    }

    #[inline]
    fn verdict(&self, result: libc::c_int) -> Option<Taken> {
        match result {
            0 => Some(Taken::Cleanly),
            libc::EOWNERDEAD => {
                // SAFETY: we hold it.
                unsafe { libc::pthread_mutex_consistent(self.0.get()) };
                Some(Taken::FromTheDead)
            }
            _ => None,
        }
    }

    #[inline]
    pub fn unlock(&self) {
        // SAFETY: a robust mutex refuses a thread that does not hold it.
        unsafe { libc::pthread_mutex_unlock(self.0.get()) };
    }
}
