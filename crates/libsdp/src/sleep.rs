//! Waiting: a short spin while that pays, and then a sleep that the event itself ends.

use std::ffi::{c_int, c_void};
use std::os::fd::AsRawFd;
use std::ptr;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use libc::{pollfd, sigset_t};
use rustix::io::Errno;
use softib_sdp_link::waker;
use softib_shm::descriptor::GuardedFd;
use softib_shm::{Interest, SpinLock, Subscriber};

use crate::guard::{Wait, Watch};
use crate::socket::Socket;
use crate::spin::{LOOKS_PER_ROUND, is_crowded, note_cpu, peer_cpu, spin};
use crate::{Result, attachment, last_error, signals, table};

/// For a waiter that nobody can wake: it has no descriptor left, or shares its socket with too many.
pub const DEAF_PERIOD: Duration = Duration::from_millis(1);

/// On a crowded core a sleep begins on a futex, which costs a third of a datagram and a `ppoll`. It
/// cannot hear TCP, so the death of the peer is noticed up to this much later.
const NAP: Duration = Duration::from_millis(10);

/// What a thread or an epoll instance sleeps on.
pub struct Waker {
    pub socket: GuardedFd,
    number: u64,
}

impl Waker {
    pub fn new() -> std::io::Result<Self> {
        let (socket, number) = waker::open()?;
        Ok(Self { socket: GuardedFd::beyond_limit(socket)?, number })
    }

    pub fn subscriber(&self, key: u32) -> Subscriber {
        Subscriber { waker: self.number, key }
    }

    /// Has the next change to what `watch` has seen knock with `key`. False if too many others wait.
    pub fn subscribe(&self, socket: &Socket, key: u32, watch: &Watch) -> bool {
        let own = self.subscriber(key);
        let link = socket.mapping.link().filter(|_| watch.announcement.is_some());
        socket.end().is_none_or(|end| end.waiters.subscribe(own, Interest::NEWS))
            && link.is_none_or(|link| link.own().waiters().subscribe(own, watch.interest()))
    }

    pub fn unsubscribe(&self, socket: &Socket, key: u32) {
        socket.end().inspect(|end| end.waiters.unsubscribe(self.subscriber(key)));
        socket
            .mapping
            .link()
            .inspect(|link| link.own().waiters().unsubscribe(self.subscriber(key)));
    }
}

/// Each thread's waker, by thread. A forked child has none of them.
pub static WAKERS: SpinLock<Vec<(libc::pthread_t, Arc<Waker>)>> = SpinLock::new(Vec::new());

extern "C" fn drop_thread_waker(_: *mut c_void) {
    // SAFETY: it has no preconditions.
    let thread = unsafe { libc::pthread_self() };
    table::with(|_| WAKERS.lock().retain(|(owner, _)| *owner != thread));
}

/// It is found anew for each sleep, so a handler that never returns leaks nothing.
fn thread_waker() -> Option<Arc<Waker>> {
    static EXIT_KEY: OnceLock<libc::pthread_key_t> = OnceLock::new();
    // SAFETY: the key is ours, and any value other than null has its destructor run.
    let thread = unsafe {
        let key = EXIT_KEY.get_or_init(|| {
            let mut key = libc::pthread_key_t::MAX;
            libc::pthread_key_create(&mut key, Some(drop_thread_waker));
            key
        });
        libc::pthread_setspecific(*key, ptr::dangling());
        libc::pthread_self()
    };
    signals::deferring(|| {
        let mut wakers = WAKERS.lock();
        let index = wakers.binary_search_by_key(&thread, |(owner, _)| *owner).or_else(|index| {
            wakers.insert(index, (thread, Arc::new(Waker::new()?)));
            std::io::Result::Ok(index)
        });
        Some(wakers[index.ok()?].1.clone())
    })
}

pub fn time_left(deadline: Option<Instant>) -> Option<Duration> {
    deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()))
}

pub fn timespec(duration: Duration) -> libc::timespec {
    libc::timespec {
        tv_sec: duration.as_secs().min(i32::MAX as u64) as _,
        tv_nsec: duration.subsec_nanos().into(),
    }
}

/// Through libc, which makes it a cancellation point.
pub fn kernel_poll(
    fds: &mut [pollfd],
    timeout: Option<Duration>,
    mask: Option<&sigset_t>,
) -> Result<usize> {
    type Ppoll = unsafe extern "C" fn(
        *mut pollfd,
        libc::nfds_t,
        *const libc::timespec,
        *const sigset_t,
    ) -> c_int;
    let (ppoll, timeout) = (next!(ppoll as Ppoll).ok_or(Errno::NOSYS)?, timeout.map(timespec));
    let (timeout, mask) = (
        timeout.as_ref().map_or(ptr::null(), ptr::from_ref),
        mask.map_or(ptr::null(), ptr::from_ref),
    );
    // SAFETY: all point to what they should.
    usize::try_from(unsafe { ppoll(fds.as_mut_ptr(), fds.len() as _, timeout, mask) })
        .map_err(|_| last_error())
}

/// A socket that has been found not to be ready.
#[derive(Clone, Copy)]
pub struct Awaited<'a> {
    pub socket: &'a Socket,
    pub wait: Wait,
}

#[inline]
fn has_any_fired(ends: &[Awaited]) -> bool {
    ends.iter().any(|end| end.wait.watch.has_fired(end.socket))
}

/// Returns when it is worth looking again, with the kernel's answers in `fds`. `has_foreign` says
/// that the kernel alone knows about some of them.
pub fn wait(
    ends: &[Awaited],
    fds: &mut [pollfd],
    has_foreign: bool,
    deadline: Option<Instant>,
    mask: Option<&sigset_t>,
) -> Result<()> {
    // A mask holds only while the kernel waits.
    if let Some(linked) =
        ends.iter().find(|end| end.wait.watch.announcement.is_some() && mask.is_none())
    {
        note_cpu(linked.socket);
        let mut look = |ask_kernel| match ask_kernel {
            true => has_foreign && kernel_poll(fds, Some(Duration::ZERO), None) != Ok(0),
            false => has_any_fired(ends),
        };
        let looks = LOOKS_PER_ROUND / (1 + ends.len() as u32 / 8);
        if spin(peer_cpu(linked.socket).unwrap_or(u32::MAX), looks, deadline, &mut look) {
            return Ok(());
        }
    }
    if signals::was_interrupted() {
        return Err(Errno::INTR);
    }
    let longest =
        ends.iter().filter_map(|end| end.wait.look_again).chain(time_left(deadline)).min();
    if let [Awaited { socket, wait }] = ends
        && let Some(link) = socket.mapping.link().filter(|_| wait.watch.announcement.is_some())
        && !has_foreign
        && mask.is_none()
        && is_crowded()
    {
        let is_too_late = || has_any_fired(ends) || signals::was_interrupted();
        let time = longest.map_or(NAP, |longest| longest.min(NAP));
        if link.own().nap(wait.watch.interest(), time, is_too_late) != Err(Errno::TIMEDOUT) {
            let is_interrupted = signals::was_interrupted() && !has_any_fired(ends);
            return if is_interrupted { Err(Errno::INTR) } else { Ok(()) };
        }
        return sleep(ends, fds, longest.map(|longest| longest - time), mask);
    }
    sleep(ends, fds, longest, mask)
}

fn sleep(
    ends: &[Awaited],
    fds: &mut [pollfd],
    longest: Option<Duration>,
    mask: Option<&sigset_t>,
) -> Result<()> {
    let waker = ends.first().and_then(|_| thread_waker());
    let mut hears = waker.is_some() || ends.is_empty();
    // The kernel takes no more entries than the limit on descriptors, and some programs give that many.
    let mut polled: Vec<_> = fds.iter().copied().filter(|polled| polled.fd >= 0).collect();
    let own = polled.len();
    let readable = |fd| pollfd { fd, events: libc::POLLIN, revents: 0 };
    if let Some(waker) = &waker {
        polled.push(readable(waker.socket.as_raw_fd()));
        for end in ends {
            hears &= waker.subscribe(end.socket, 0, &end.wait.watch);
        }
    }
    let first_bell = polled.len();
    for bell in ends.iter().filter_map(|end| end.wait.bell) {
        if polled[first_bell..].iter().all(|other| other.fd != bell) {
            polled.push(readable(bell));
        }
    }
    let timeout = longest.into_iter().chain((!hears).then_some(DEAF_PERIOD)).min();
    // No reference is held across a cancellation point. Only this thread's exit drops the waker.
    let waker = waker.map(|waker| Arc::downgrade(&waker));
    let outcome = match has_any_fired(ends) {
        true => kernel_poll(&mut polled[..own], Some(Duration::ZERO), mask),
        false => kernel_poll(&mut polled, timeout, mask),
    };
    for (fd, answer) in fds.iter_mut().filter(|fd| fd.fd >= 0).zip(&polled) {
        fd.revents = answer.revents;
    }
    if let Some(waker) = waker.and_then(|waker| waker.upgrade()) {
        for end in ends {
            waker.unsubscribe(end.socket, 0);
        }
        if polled[own].revents != 0 {
            // A further knock only makes the next sleep end early.
            waker::take_key(&waker.socket);
        }
    }
    if polled[first_bell..].iter().any(|bell| bell.revents & libc::POLLHUP != 0) {
        attachment::check();
    }
    outcome.map(drop)
}
