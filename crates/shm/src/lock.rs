//! A lock between the threads of one process.

use std::cell::UnsafeCell;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU8, compiler_fence};
use std::time::Duration;

use crate::clock;

static NEVER: AtomicU8 = AtomicU8::new(0);
static SINGLE_THREADED: AtomicPtr<u8> = AtomicPtr::new(NEVER.as_ptr());

/// From now on, locks take no atomic instruction while glibc says that there is one thread.
pub fn elide_locks_while_single_threaded() {
    // SAFETY: the name is a C string. Before glibc 2.32 there is no such variable.
    let flag = unsafe { libc::dlsym(libc::RTLD_DEFAULT, c"__libc_single_threaded".as_ptr()) };
    if !flag.is_null() {
        SINGLE_THREADED.store(flag.cast(), Relaxed);
    }
}

/// Whether locks are being elided: see [`elide_locks_while_single_threaded`].
#[inline(always)]
pub fn is_single_threaded() -> bool {
    // SAFETY: both flags are static. glibc clears its own before it starts a second thread.
    unsafe { AtomicU8::from_ptr(SINGLE_THREADED.load(Relaxed)) }.load(Relaxed) != 0
}

/// Unlocks with a plain store. A mutex's atomic swap would first wait for every store to a
/// cache line that the peer is reading, which costs more than all the rest of a post.
#[derive(Default)]
pub struct SpinLock<T> {
    locked: AtomicBool,
    value: UnsafeCell<T>,
}

// SAFETY: the lock hands the value to one thread at a time.
unsafe impl<T: Send> Sync for SpinLock<T> {}

/// Holds a [`SpinLock`] until it is dropped.
pub struct SpinGuard<'a, T>(&'a SpinLock<T>, std::marker::PhantomData<&'a mut T>);

impl<T> SpinLock<T> {
    pub const fn new(value: T) -> Self {
        Self { locked: AtomicBool::new(false), value: UnsafeCell::new(value) }
    }

    /// Takes the lock if it is free.
    #[inline(always)]
    pub fn try_lock(&self) -> Option<SpinGuard<'_, T>> {
        let was_locked = if is_single_threaded() {
            let was_locked = self.locked.load(Relaxed);
            self.locked.store(true, Relaxed);
            compiler_fence(Acquire);
            was_locked
        } else {
            self.locked.swap(true, Acquire)
        };
        (!was_locked).then(|| SpinGuard(self, std::marker::PhantomData))
    }

    /// Takes the lock, and waits for it if need be.
    #[inline(always)]
    pub fn lock(&self) -> SpinGuard<'_, T> {
        loop {
            if let Some(guard) = self.try_lock() {
                return guard;
            }
            self.wait_until_unlocked();
        }
    }

    #[cold]
    fn wait_until_unlocked(&self) {
        for round in 0u64.. {
            match round {
                _ if !self.locked.load(Relaxed) => return,
                0..100 => clock::spin(),
                100..200 => clock::yield_now(),
                // Yielding does not help a holder of lower priority.
                _ => clock::sleep(Duration::from_micros(20)),
            }
        }
    }
}

impl<T> Deref for SpinGuard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: the guard proves that this thread holds the lock.
        unsafe { &*self.0.value.get() }
    }
}

impl<T> DerefMut for SpinGuard<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as above, and the guard is borrowed exclusively.
        unsafe { &mut *self.0.value.get() }
    }
}

impl<T> Drop for SpinGuard<'_, T> {
    #[inline]
    fn drop(&mut self) {
        self.0.locked.store(false, Release);
    }
}
