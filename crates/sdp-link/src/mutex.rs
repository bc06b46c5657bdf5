//! A lock between the processes that hold one socket, which its holder's death releases.
//!
//! It is a robust futex on the list that glibc has given to the kernel for each thread. A
//! `pthread_mutex_t` would not do: glibc follows pointers that it keeps inside the mutex, and waits
//! for ever for an owner that never was.

use std::cell::Cell;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicIsize, AtomicU32, AtomicU64, compiler_fence};
use std::time::{Duration, Instant};

use rustix::thread::futex;
use softib_shm::shared_struct;

const WAITERS: u64 = futex::WAITERS as u64;
/// Garbage can erase the mark that asks for a wake-up.
const LONGEST_SLEEP: Duration = Duration::from_millis(100);
/// From a list entry to its futex, in all of glibc's 64-bit ports.
const FUTEX_OFFSET: isize = -32;

shared_struct! {
    /// A robust futex in shared memory.
    pub struct RobustMutex {
        /// Zero, or its holder's [`signature`]. The low half is the futex, which the kernel spoils
        /// when that thread dies.
        word: AtomicU64,
        unused: [AtomicU64; 3],
        /// The entry on its holder's list. Only the kernel reads it.
        next: AtomicU64,
    }
}

const _: () = assert!(std::mem::offset_of!(RobustMutex, next) as isize == -FUTEX_OFFSET);
const _: () = assert!(cfg!(target_endian = "little"));

/// A thread id under a hash of it, which garbage is unlikely to match.
#[inline]
fn signature(thread: u32) -> u64 {
    u64::from(thread.wrapping_mul(0x9e37_79b1)) << 32 | u64::from(thread)
}

#[inline]
fn is_held(word: u64) -> bool {
    let thread = word as u32 & !(futex::WAITERS | futex::OWNER_DIED);
    thread != 0 && word & !WAITERS == signature(thread)
}

/// glibc knows it without a system call, also after a fork, and gives it away in a clock's id.
#[inline]
fn thread_id() -> u32 {
    let mut clock = 0;
    // SAFETY: this thread exists.
    unsafe { libc::pthread_getcpuclockid(libc::pthread_self(), &mut clock) };
    (!clock >> 3) as u32
}

/// The kernel's `robust_list_head`.
#[repr(C)]
struct RobustList {
    first: Cell<u64>,
    futex_offset: isize,
    /// The entry that is being added or removed.
    pending: Cell<u64>,
}

impl RobustList {
    /// `None` under an emulator that has no such lists.
    #[inline]
    fn of_this_thread<'a>() -> Option<&'a Self> {
        const UNKNOWN: isize = 0;
        const ABSENT: isize = 1;
        /// It is a field of the thread's descriptor, so this is the same for all.
        static DISTANCE: AtomicIsize = AtomicIsize::new(UNKNOWN);
        // SAFETY: always safe.
        let thread = unsafe { libc::pthread_self() } as isize;
        if DISTANCE.load(Relaxed) == UNKNOWN {
            DISTANCE.store(Self::ask_kernel().map_or(ABSENT, |list| list - thread), Relaxed);
        }
        let distance = Some(DISTANCE.load(Relaxed)).filter(|distance| *distance != ABSENT)?;
        // SAFETY: it lasts as long as the thread, which a reference to a `Cell` cannot leave.
        Some(unsafe { &*std::ptr::with_exposed_provenance((thread + distance) as usize) })
    }

    #[cold]
    fn ask_kernel() -> Option<isize> {
        let (mut list, mut size) = (std::ptr::null::<Self>(), 0usize);
        // SAFETY: the kernel writes the two variables, and a list that it names is glibc's.
        unsafe {
            libc::syscall(libc::SYS_get_robust_list, 0, &raw mut list, &raw mut size);
            (list.as_ref()?.futex_offset == FUTEX_OFFSET).then(|| list.expose_provenance() as isize)
        }
    }

    /// A death within `change` also releases that entry's lock.
    #[inline]
    fn changing<T>(&self, entry: u64, change: impl FnOnce() -> T) -> T {
        self.pending.set(entry);
        compiler_fence(SeqCst);
        let outcome = change();
        compiler_fence(SeqCst);
        self.pending.set(0);
        outcome
    }
}

/// A thread releases these in the opposite order of taking them. Only a handler of a fault can run
/// in between, so the rest of its list stays as it is.
pub struct Locked<'a> {
    mutex: &'a RobustMutex,
    /// The list, and what was first on it.
    listed: Option<(&'a RobustList, u64)>,
    /// Its last holder died, or it held garbage.
    pub was_abandoned: bool,
}

impl RobustMutex {
    #[inline]
    fn entry(&self) -> u64 {
        self.next.as_ptr().expose_provenance() as u64
    }

    fn futex(&self) -> &AtomicU32 {
        // SAFETY: it is the word's low half, and only the kernel accesses it at this size.
        unsafe { AtomicU32::from_ptr(self.word.as_ptr().cast()) }
    }

    #[inline]
    pub fn try_lock(&self) -> Option<Locked<'_>> {
        self.take(0)
    }

    #[inline]
    fn take(&self, waiters: u64) -> Option<Locked<'_>> {
        let old = Some(self.word.load(Relaxed)).filter(|word| !is_held(*word))?;
        let new = signature(thread_id()) | (old & WAITERS) | waiters;
        let claim = || self.word.compare_exchange(old, new, Acquire, Relaxed).ok();
        let listed = match RobustList::of_this_thread() {
            None => claim().map(|_| None)?,
            Some(list) => list.changing(self.entry(), || {
                claim()?;
                let rest = list.first.get();
                self.next.store(rest, Relaxed);
                compiler_fence(SeqCst);
                list.first.set(self.entry());
                Some(Some((list, rest)))
            })?,
        };
        Some(Locked { mutex: self, listed, was_abandoned: old != 0 })
    }

    /// Takes the lock, however long that takes.
    #[inline]
    pub fn lock(&self) -> Locked<'_> {
        loop {
            if let Some(locked) = self.try_lock().or_else(|| self.lock_within(Duration::MAX)) {
                return locked;
            }
        }
    }

    /// Takes the lock. `None` if its holder keeps it for longer than `patience`.
    #[cold]
    pub fn lock_within(&self, patience: Duration) -> Option<Locked<'_>> {
        // Holders copy for microseconds, which is less than a sleep costs.
        for _ in 0..400 {
            if let Some(locked) = self.try_lock() {
                return Some(locked);
            }
            (0..4).for_each(|_| std::hint::spin_loop());
        }
        let start = Instant::now();
        loop {
            // Others may still be asleep.
            if let Some(locked) = self.take(WAITERS) {
                return Some(locked);
            }
            let mark = |word| is_held(word).then_some(word | WAITERS);
            if let Ok(word) = self.word.fetch_update(Relaxed, Relaxed, mark) {
                let sleep = patience.checked_sub(start.elapsed())?.min(LONGEST_SLEEP).try_into();
                let (flags, marked) = (futex::Flags::empty(), (word | WAITERS) as u32);
                let _ = futex::wait(self.futex(), flags, marked, sleep.ok().as_ref());
            }
        }
    }

    #[inline]
    fn release(&self) {
        if self.word.swap(0, SeqCst) & WAITERS != 0 {
            let _ = futex::wake(self.futex(), futex::Flags::empty(), 1);
        }
    }
}

impl Drop for Locked<'_> {
    #[inline]
    fn drop(&mut self) {
        let Some((list, rest)) = self.listed else { return self.mutex.release() };
        debug_assert_eq!(list.first.get(), self.mutex.entry());
        list.changing(self.mutex.entry(), || {
            list.first.set(rest);
            compiler_fence(SeqCst);
            self.mutex.release();
        });
    }
}

#[cfg(test)]
mod tests {
    use std::thread::scope;

    use super::*;

    fn holding(word: u64) -> RobustMutex {
        RobustMutex { word: word.into(), unused: Default::default(), next: word.into() }
    }

    #[test]
    fn the_thread_id_is_the_kernel_s() {
        assert_eq!(thread_id() as i32, rustix::thread::gettid().as_raw_nonzero().get());
    }

    #[test]
    fn it_excludes() {
        let (mutex, count) = (holding(0), AtomicU32::new(0));
        let add = || {
            for _ in 0..500 {
                let locked = mutex.lock();
                let seen = count.load(Relaxed);
                std::thread::yield_now();
                count.store(seen + 1, Relaxed);
                assert!(!locked.was_abandoned);
            }
        };
        scope(|scope| (0..4).for_each(|_| drop(scope.spawn(add))));
        assert_eq!(count.into_inner(), 2000);
    }

    #[test]
    fn a_live_holder_keeps_it_and_a_dead_one_loses_all() {
        let mutexes = [holding(0), holding(0)];
        scope(|scope| {
            let holder = scope.spawn(|| {
                std::mem::forget(mutexes.each_ref().map(RobustMutex::lock));
                assert!(mutexes[0].lock_within(Duration::from_millis(5)).is_none());
            });
            holder.join().unwrap();
        });
        for mutex in &mutexes {
            assert!(mutex.try_lock().unwrap().was_abandoned);
            assert!(!mutex.try_lock().unwrap().was_abandoned);
        }
    }

    #[test]
    fn garbage_counts_as_a_dead_holder() {
        for word in [1, WAITERS, u64::MAX, signature(77) ^ 1 << 40, signature(77) + 1] {
            let mutex = holding(word);
            let locked = mutex.try_lock().unwrap();
            mutex.next.store(8, Relaxed);
            assert!(locked.was_abandoned);
        }
    }
}
