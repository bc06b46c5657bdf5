//! Waiting: a short spin while that pays, and then a sleep that the event itself ends.

use std::ffi::{c_int, c_void};
use std::os::fd::AsRawFd;
use std::ptr;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use libc::{pollfd, sigset_t};
use rustix::io::Errno;
use softib_sdp_link::{Handle, Interest, Region, Waker, Watch};
use softib_shm::SpinLock;

use crate::attachment::Attachment;
use crate::spin::{is_crowded, note_cpu, peer_cpu, spin};
use crate::{Result, last_error, signals, table};

/// For a waiter that nobody can wake: it has no descriptor left, or shares its socket with too many.
pub const DEAF_PERIOD: Duration = Duration::from_millis(1);

/// On a crowded core a sleep begins on a futex, which costs a third of a datagram and a `ppoll`. It
/// cannot hear TCP, so the death of the peer is noticed up to this much later.
const NAP: Duration = Duration::from_millis(10);

/// Each thread's waker, by thread. A forked child has none of them.
pub static WAKERS: SpinLock<Vec<(libc::pthread_t, Arc<Waker<'static>>)>> =
    SpinLock::new(Vec::new());

extern "C" fn drop_thread_waker(_: *mut c_void) {
    // SAFETY: it has no preconditions.
    let thread = unsafe { libc::pthread_self() };
    table::with(|_| WAKERS.lock().retain(|(owner, _)| *owner != thread));
}

/// It is found anew for each sleep, so a handler that never returns leaks nothing.
fn thread_waker(region: &'static Region) -> Option<Arc<Waker<'static>>> {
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
            wakers.insert(index, (thread, Arc::new(Waker::new(region)?)));
            std::io::Result::Ok(index)
        });
        Some(wakers[index.ok()?].1.clone()).filter(|waker| ptr::eq(waker.region, region))
    })
}

/// Before a sleep: how long it may last. It can stir ends.
pub fn next_look() -> Option<Duration> {
    signals::deferring(|| Attachment::current()?.region.check_bridges())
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

/// An end that has been found not to be ready.
#[derive(Clone, Copy)]
pub struct Awaited {
    pub handle: Handle<'static>,
    pub watch: Watch,
    pub interest: Interest,
}

impl Awaited {
    /// One for each interest: `poll` may list a socket twice, and a key has only one subscription.
    fn key(&self) -> u32 {
        let one_way = [Interest::of(true, false), Interest::of(false, true)];
        one_way.iter().position(|interest| *interest == self.interest).unwrap_or(2) as u32
    }
}

/// Returns when it is worth looking again, with the kernel's answers in `fds`. The last of those is
/// spare, for our waker. `has_foreign` says that the kernel alone knows about some of them.
pub fn wait(
    ends: &[Awaited],
    fds: &mut [pollfd],
    has_foreign: bool,
    deadline: Option<Instant>,
    mask: Option<&sigset_t>,
) -> Result<()> {
    let spare = fds.len() - 1;
    let has_fired = || ends.iter().any(|end| end.watch.has_fired());
    // A mask holds only while the kernel waits.
    if let Some(linked) = ends.iter().find(|end| end.watch.is_linked() && mask.is_none()) {
        note_cpu(linked.handle);
        let mut look = |ask_kernel| match ask_kernel {
            true => {
                has_foreign && kernel_poll(&mut fds[..spare], Some(Duration::ZERO), None) != Ok(0)
            }
            false => has_fired(),
        };
        if spin(peer_cpu(linked.handle).unwrap_or(u32::MAX), deadline, &mut look) {
            return Ok(());
        }
    }
    if signals::was_interrupted() {
        return Err(Errno::INTR);
    }

    let deadline = deadline.into_iter().chain(next_look().map(|time| Instant::now() + time)).min();
    let waker = ends.first().and_then(|end| thread_waker(end.handle.region));
    let subscribe = |waker: &Waker| {
        ends.iter().filter(|end| !waker.subscribe(end.handle.end, end.key(), end.interest)).count()
            == 0
    };
    let hears = ends.is_empty() || waker.as_deref().is_some_and(subscribe);
    let may_nap = hears && !has_foreign && mask.is_none() && !ends.is_empty() && is_crowded();
    if let Some(waker) = waker.as_deref().filter(|_| may_nap) {
        let longest = time_left(deadline).map_or(NAP, |left| left.min(NAP));
        let outcome = waker.nap(longest, || has_fired() || signals::was_interrupted());
        if outcome != Err(Errno::TIMEDOUT) {
            ends.iter().for_each(|end| waker.unsubscribe(end.handle.end, end.key()));
            return if signals::was_interrupted() && !has_fired() {
                Err(Errno::INTR)
            } else {
                Ok(())
            };
        }
    }
    waker.as_deref().inspect(|waker| waker.arm());
    let socket = waker.as_ref().map_or(-1, |waker| waker.socket.as_raw_fd());
    // The kernel takes no more entries than the limit on descriptors, and some programs give that many.
    let place = fds[..spare].iter().position(|polled| polled.fd < 0).unwrap_or(spare);
    let fds = &mut fds[..spare.max(place + 1)];
    fds[place] = pollfd { fd: socket, events: libc::POLLIN, revents: 0 };
    let timeout = time_left(deadline).into_iter().chain((!hears).then_some(DEAF_PERIOD)).min();
    // No reference is held across a cancellation point. Only this thread's exit drops the waker.
    let waker = waker.map(|waker| Arc::downgrade(&waker));
    let outcome = if has_fired() { Ok(0) } else { kernel_poll(fds, timeout, mask) };
    let was_woken = fds[place].revents != 0;
    fds[place] = pollfd { fd: -1, events: 0, revents: 0 };
    if let Some(waker) = waker.and_then(|waker| waker.upgrade()) {
        waker.disarm();
        ends.iter().for_each(|end| waker.unsubscribe(end.handle.end, end.key()));
        if was_woken {
            waker.take_datagram();
        }
    }
    outcome.map(drop)
}
