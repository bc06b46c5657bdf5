//! Waiting for rsockets and ordinary descriptors.
//!
//! Any thread may take the completion or the event that another sleeps for. So each sleeper leaves
//! an eventfd with its sockets, which whoever changes one of them writes to.

use std::ffi::c_int;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::ptr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use libc::pollfd;
use rustix::event::{EventfdFlags, eventfd};

use super::socket::Socket;
use super::{Result, cancel, checked};

const SPIN: Duration = Duration::from_micros(50);
/// How long a thread sleeps that has no descriptor left to be woken by.
const NAP: Duration = Duration::from_millis(5);

/// The descriptor through which a sleeping thread is woken.
pub type Waker = Arc<OwnedFd>;

pub fn wake(waker: &Waker) {
    let _ = rustix::io::write(waker, &1u64.to_ne_bytes());
}

/// A thread's place among the sleepers of its sockets, which it gives up when this is dropped.
struct Sleep<'a> {
    sockets: &'a [&'a Socket],
    waker: Option<Waker>,
    /// The waker's, then each socket's, then the other descriptors.
    entries: Vec<pollfd>,
    /// Where each socket's entries end.
    ends: Vec<usize>,
}

impl<'a> Sleep<'a> {
    fn prepare(sockets: &'a [&'a Socket], others: &[pollfd]) -> Self {
        let waker = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).ok().map(Arc::new);
        let mut descriptors: Vec<_> = waker.iter().map(AsRawFd::as_raw_fd).collect();
        let mut ends = Vec::new();
        for socket in sockets {
            socket.enlist(waker.as_ref(), &mut descriptors);
            ends.push(descriptors.len());
        }
        let entries = descriptors.into_iter().map(readable).chain(others.iter().copied()).collect();
        Self { sockets, waker, entries, ends }
    }

    fn take(&mut self, left: Option<Duration>) -> Result<c_int> {
        let timeout = if self.waker.is_some() { left } else { Some(left.unwrap_or(NAP).min(NAP)) };
        sleep(&mut self.entries, timeout)
    }
}

impl Drop for Sleep<'_> {
    fn drop(&mut self) {
        let mut first = self.waker.iter().len();
        for (socket, &end) in self.sockets.iter().zip(&self.ends) {
            let woken = self.entries[first..end].iter().any(|entry| entry.revents != 0);
            socket.delist(self.waker.as_ref(), woken);
            first = end;
        }
    }
}

/// Repeats `attempt` whenever one of the sockets or `others` may have changed. `None` at the deadline.
pub fn until<T>(
    sockets: &[&Socket],
    others: &[pollfd],
    deadline: Option<Instant>,
    mut attempt: impl FnMut() -> Option<T>,
) -> Result<Option<T>> {
    let start = Instant::now();
    loop {
        if let found @ Some(_) = attempt() {
            return Ok(found);
        }
        let now = Instant::now();
        let left = deadline.map(|deadline| deadline.saturating_duration_since(now));
        if left == Some(Duration::ZERO) {
            return Ok(None);
        }
        if now - start < SPIN {
            // The peer may share this core.
            rustix::thread::sched_yield();
            continue;
        }
        let found = cancel::holding(Sleep::prepare(sockets, others), |sleep| {
            // What came before the CQs were armed gives no event.
            match attempt() {
                None => sleep.take(left).map(|_| None),
                found => Ok(found),
            }
        });
        if !matches!(found, Ok(None)) {
            return found;
        }
    }
}

pub fn readable(fd: RawFd) -> pollfd {
    pollfd { fd, events: libc::POLLIN, revents: 0 }
}

fn to_timespec(timeout: Duration) -> libc::timespec {
    libc::timespec {
        tv_sec: timeout.as_secs().min(i32::MAX as u64) as _,
        tv_nsec: timeout.subsec_nanos() as _,
    }
}

pub fn poll(entries: &mut [pollfd], timeout: Option<Duration>) -> Result<c_int> {
    let timeout = timeout.map(to_timespec);
    let timeout = timeout.as_ref().map_or(ptr::null(), ptr::from_ref);
    // SAFETY: the list has that length, and the timeout is null or valid. Unlike `poll`, this
    // function is not one that librspreload stands in for.
    checked(unsafe { libc::ppoll(entries.as_mut_ptr(), entries.len() as _, timeout, ptr::null()) })
}

/// A `poll` in which the thread can be cancelled.
pub fn sleep(entries: &mut [pollfd], timeout: Option<Duration>) -> Result<c_int> {
    cancel::exposed(|| poll(entries, timeout))
}

/// Whether an interrupted call goes on. `ppoll` does not say which signal it was, so every handler
/// must have SA_RESTART, but for those of faults.
pub fn restarts() -> bool {
    let faults = [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE, libc::SIGABRT];
    (1..=libc::SIGRTMAX()).filter(|signal| !faults.contains(signal)).all(|signal| {
        // SAFETY: zeroes are a valid action, and this only reads the current one.
        let action = unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal, ptr::null(), &mut action);
            action
        };
        let is_handled = ![libc::SIG_DFL, libc::SIG_IGN].contains(&action.sa_sigaction);
        // A handler that has reset itself may be the one that ran.
        action.sa_flags & libc::SA_RESTART != 0
            || !(is_handled || action.sa_flags & libc::SA_RESETHAND != 0)
    })
}

/// Runs `work` on a thread that takes none of the program's signals, if one can be had.
pub fn in_background(work: impl FnOnce() + Send + 'static) {
    let _ = softib_preload::signals::blocked(|| {
        std::thread::Builder::new().name("rsocket".into()).spawn(work)
    });
}
