//! Descriptors of ours inside somebody else's program.
//!
//! The program does not know about them, and may close or overwrite any number. They are listed
//! here so that the hooks on `close` and `dup2` can spare them, without a lock or an allocation.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicI32, AtomicUsize};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

const FREE: i32 = 0;
/// Closed by [`close_all`]; its owner may still be dropped.
const ORPHANED: i32 = -1;
/// Standard streams that the program has closed must stay free for it to reopen.
const LOWEST: RawFd = 3;

static NUMBERS: [AtomicI32; 16_384] = [const { AtomicI32::new(FREE) }; 16_384];
static IN_USE: AtomicUsize = AtomicUsize::new(0);
/// The process that the list describes: a `vfork` child shares our memory but not our descriptors.
static PROCESS: AtomicI32 = AtomicI32::new(0);

/// An owned descriptor whose number changes when the program wants that number.
pub struct GuardedFd(&'static AtomicI32);

impl GuardedFd {
    pub fn new(mut descriptor: OwnedFd) -> io::Result<Self> {
        match duplicate_high(descriptor.as_fd()) {
            Ok(high) => descriptor = high,
            Err(_) if descriptor.as_raw_fd() >= LOWEST => {}
            Err(error) => return Err(error.into()),
        }
        Self::guard(descriptor)
    }

    /// Guards a descriptor under a number above the soft limit. For descriptors of which there are
    /// many. It takes none of the program's numbers, if the hard limit leaves room above the soft
    /// one. The caller keeps other threads from forking.
    pub fn beyond_limit(descriptor: OwnedFd) -> io::Result<Self> {
        let limit @ Rlimit { current: soft, maximum: hard } = getrlimit(Resource::Nofile);
        // A higher number would make the kernel's table large, and is not needed.
        let Some(soft) = soft.filter(|soft| *soft <= 1 << 16 && Some(*soft) != hard) else {
            return Self::new(descriptor);
        };
        setrlimit(Resource::Nofile, Rlimit { current: hard, ..limit })?;
        let beyond = rustix::io::fcntl_dupfd_cloexec(&descriptor, (soft as RawFd).max(LOWEST));
        setrlimit(Resource::Nofile, limit)?;
        beyond.map_or_else(|_| Self::new(descriptor), Self::guard)
    }

    fn guard(descriptor: OwnedFd) -> io::Result<Self> {
        PROCESS.store(own_pid(), Relaxed);
        let number = descriptor.as_raw_fd();
        let index = NUMBERS
            .iter()
            .position(|slot| {
                slot.load(Relaxed) == FREE
                    && slot.compare_exchange(FREE, number, AcqRel, Relaxed).is_ok()
            })
            .ok_or(rustix::io::Errno::MFILE)?;
        IN_USE.fetch_max(index + 1, Release);
        let _ = descriptor.into_raw_fd();
        Ok(Self(&NUMBERS[index]))
    }
}

impl AsRawFd for GuardedFd {
    fn as_raw_fd(&self) -> RawFd {
        // A number that is never open, so that a call on an orphan fails with EBADF.
        Some(self.0.load(Acquire)).filter(|number| *number >= LOWEST).unwrap_or(RawFd::MAX)
    }
}

impl AsFd for GuardedFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the number is ours and open, or one that no descriptor can have.
        unsafe { BorrowedFd::borrow_raw(self.as_raw_fd()) }
    }
}

impl Drop for GuardedFd {
    fn drop(&mut self) {
        close(self.0.swap(FREE, AcqRel));
    }
}

/// Programs choose low numbers for `dup2`. Keeping clear of those matters because a move is not
/// atomic: another thread may have read the old number and be about to use it.
fn duplicate_high(descriptor: BorrowedFd<'_>) -> rustix::io::Result<OwnedFd> {
    let limit = getrlimit(Resource::Nofile).current;
    let high = (limit.unwrap_or(u64::MAX).min(1024) as RawFd / 4 * 3).max(LOWEST);
    rustix::io::fcntl_dupfd_cloexec(descriptor, high)
        .or_else(|_| rustix::io::fcntl_dupfd_cloexec(descriptor, LOWEST))
}

fn close(number: RawFd) {
    if number >= LOWEST {
        // SAFETY: the number is ours, and not on the list or just taken off it.
        unsafe { rustix::io::close(number) };
    }
}

fn own_pid() -> i32 {
    rustix::process::getpid().as_raw_nonzero().get()
}

fn slots() -> &'static [AtomicI32] {
    &NUMBERS[..IN_USE.load(Acquire)]
}

/// The lowest of our numbers in `range`.
pub fn lowest_in(range: std::ops::RangeInclusive<RawFd>) -> Option<RawFd> {
    let numbers = slots().iter().map(|slot| slot.load(Acquire));
    let lowest = numbers.filter(|number| *number >= LOWEST && range.contains(number)).min()?;
    (PROCESS.load(Relaxed) == own_pid()).then_some(lowest)
}

/// Whether `number` is a guarded descriptor of this process.
pub fn is_ours(number: RawFd) -> bool {
    slot_of(number).is_some()
}

fn slot_of(number: RawFd) -> Option<&'static AtomicI32> {
    let slot = slots().iter().find(|slot| number >= LOWEST && slot.load(Acquire) == number)?;
    (PROCESS.load(Relaxed) == own_pid()).then_some(slot)
}

/// Frees a number that the program wants. If `number` is ours, continues under another one.
/// `number` then stays open, so that no other thread is given it, and is returned for the caller to
/// replace or close.
pub fn vacate(number: RawFd) -> rustix::io::Result<Option<RawFd>> {
    let Some(slot) = slot_of(number) else { return Ok(None) };
    // SAFETY: the list owns the number, so it is open.
    let moved = match duplicate_high(unsafe { BorrowedFd::borrow_raw(number) }) {
        // Its owner has just dropped it.
        Err(rustix::io::Errno::BADF) => return Ok(None),
        moved => moved?.into_raw_fd(),
    };
    if slot.compare_exchange(number, moved, AcqRel, Relaxed).is_err() {
        close(moved);
        return Ok(None);
    }
    Ok(Some(number))
}

/// Makes the descriptors this process's, for a forked child that keeps them.
pub fn keep_all() {
    PROCESS.store(own_pid(), Relaxed);
}

/// Closes every guarded descriptor, for a forked child, which must not keep its parent's place on
/// the fabric.
pub fn close_all() {
    for slot in slots().iter().filter(|slot| slot.load(Relaxed) != FREE) {
        close(slot.swap(ORPHANED, AcqRel));
    }
}
