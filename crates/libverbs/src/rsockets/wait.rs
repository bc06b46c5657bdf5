//! Waiting for rsockets and ordinary descriptors.
//!
//! Any thread may take the completion or the event that another sleeps for. So each sleeper leaves
//! an eventfd with its sockets, which whoever changes one of them writes to.

use std::ffi::c_long;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::ptr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use libc::pollfd;
use rustix::event::{EventfdFlags, eventfd};

use super::socket::Socket;
use super::{Result, checked};

const SPIN: Duration = Duration::from_micros(50);
/// How long a thread sleeps that has no descriptor left to be woken by.
const NAP: Duration = Duration::from_millis(5);

pub type Waker = Arc<OwnedFd>;

pub fn wake(waker: &Waker) {
    let _ = rustix::io::write(waker, &1u64.to_ne_bytes());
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
        let waker = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).ok().map(Arc::new);
        let mut descriptors: Vec<_> = waker.iter().map(AsRawFd::as_raw_fd).collect();
        let ends: Vec<_> = sockets
            .iter()
            .map(|socket| {
                socket.enlist(waker.as_ref(), &mut descriptors);
                descriptors.len()
            })
            .collect();
        let mut entries: Vec<_> = descriptors.into_iter().map(readable).collect();
        entries.extend(others);
        // What came before the CQs were armed gives no event.
        let found = attempt();
        let timeout = if waker.is_some() { left } else { Some(left.unwrap_or(NAP).min(NAP)) };
        let slept = if found.is_some() { Ok(0) } else { poll(&mut entries, timeout) };
        let mut first = waker.iter().len();
        for (socket, end) in sockets.iter().zip(ends) {
            let woken = entries[first..end].iter().any(|entry| entry.revents != 0);
            socket.delist(waker.as_ref(), woken);
            first = end;
        }
        if slept.is_err() || found.is_some() {
            return slept.map(|_| found);
        }
    }
}

pub fn readable(fd: RawFd) -> pollfd {
    pollfd { fd, events: libc::POLLIN, revents: 0 }
}

pub fn poll(entries: &mut [pollfd], timeout: Option<Duration>) -> Result<c_long> {
    let mut timeout = timeout.map(|timeout| libc::timespec {
        tv_sec: timeout.as_secs().min(i32::MAX as u64) as _,
        tv_nsec: timeout.subsec_nanos() as _,
    });
    let timeout = timeout.as_mut().map_or(ptr::null_mut(), ptr::from_mut);
    let (list, no_mask) = (entries.as_mut_ptr(), ptr::null::<libc::sigset_t>());
    // SAFETY: the list has that length, and the timeout is null or writable.
    checked(unsafe {
        libc::syscall(libc::SYS_ppoll, list, entries.len(), timeout, no_mask, 0usize)
    })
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
    let _ =
        crate::signals::blocked(|| std::thread::Builder::new().name("rsocket".into()).spawn(work));
}
