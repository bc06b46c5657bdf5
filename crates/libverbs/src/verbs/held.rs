//! A lock that one C call takes and a later one releases.

use std::cell::UnsafeCell;

use softib_shm::{SpinGuard, SpinLock};

/// A value behind a lock that stays taken between calls.
pub struct Held<T: 'static> {
    guard: UnsafeCell<Option<SpinGuard<'static, T>>>,
    lock: SpinLock<T>,
}

impl<T> Held<T> {
    /// Wraps a value, unlocked.
    pub fn new(value: T) -> Self {
        Self { guard: UnsafeCell::new(None), lock: SpinLock::new(value) }
    }

    /// Takes the lock.
    #[inline]
    pub fn begin(&'static self) {
        let guard = self.lock.lock();
        // SAFETY: the cell belongs to whoever holds the lock.
        unsafe { *self.guard.get() = Some(guard) };
    }

    /// Runs `work` on the value. `None` if the lock has not been taken.
    ///
    /// # Safety
    /// No other thread is between `begin` and `end`, and this is not called from within `work`.
    #[inline]
    pub unsafe fn with<R>(&self, work: impl FnOnce(&mut T) -> R) -> Option<R> {
        // SAFETY: the caller's promise.
        unsafe { &mut *self.guard.get() }.as_deref_mut().map(work)
    }

    /// Releases the lock.
    ///
    /// # Safety
    /// As for [`Self::with`].
    #[inline]
    pub unsafe fn end(&self) {
        // SAFETY: the caller's promise. The cell is empty before the lock is released.
        drop(unsafe { (*self.guard.get()).take() });
    }
}
