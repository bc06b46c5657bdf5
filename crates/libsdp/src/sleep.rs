//! Waiting: a short spin while that pays, and then a sleep that the event itself ends.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::os::fd::AsRawFd;
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use libc::{pollfd, sigset_t};
use rustix::io::Errno;
use softib_sdp_link::{Handle, Interest, Region, Waker, Watch};
use softib_shm::SpinLock;

use crate::{Result, last_error, signals, table};

const LONGEST_SPIN: Duration = Duration::from_micros(60);
/// After this, others that want the core get it between looks.
const YIELD_AFTER: Duration = Duration::from_micros(5);
/// A spin that ends later than this gave its core to a program that keeps it.
const STARVED_AFTER: Duration = Duration::from_micros(700);
const LOOKS_PER_ROUND: u32 = 48;
const LONGEST_REST: u32 = 255;
/// For a waiter that nobody can wake: it has no descriptor left, or shares its socket with too many.
pub const DEAF_PERIOD: Duration = Duration::from_millis(1);

/// How many waits go straight to sleep: now, and after the next spin in vain.
#[derive(Clone, Copy)]
struct Rest {
    left: u32,
    next: u32,
}

thread_local! {
    static REST: Cell<Rest> = const { Cell::new(Rest { left: 0, next: 0 }) };
}

/// Each thread's waker, by thread. A forked child has none of them.
pub static WAKERS: SpinLock<Vec<(libc::pthread_t, Arc<Waker<'static>>)>> =
    SpinLock::new(Vec::new());

#[inline]
pub fn own_cpu() -> u32 {
    // SAFETY: it has no preconditions.
    unsafe { libc::sched_getcpu() as u32 }
}

#[inline]
pub fn note_cpu(handle: Handle) {
    let cpu = own_cpu();
    if handle.end.cpu.load(Relaxed) != cpu {
        handle.end.cpu.store(cpu, Relaxed);
    }
}

pub fn peer_cpu(handle: Handle) -> Option<u32> {
    handle.peer().map(|peer| peer.end.cpu.load(Relaxed))
}

/// Spins until `look` says yes, which is then returned. It is told when to ask the kernel too.
/// A peer that last ran on our own core cannot be running, so it gets the core at once.
#[inline]
pub fn spin(peer_cpu: u32, deadline: Option<Instant>, mut look: impl FnMut(bool) -> bool) -> bool {
    let rest = REST.get();
    if rest.left > 0 {
        REST.set(Rest { left: rest.left - 1, ..rest });
        return false;
    }
    let (start, shares_core) = (Instant::now(), peer_cpu == own_cpu());
    let mut spent = Duration::ZERO;
    let found = loop {
        if shares_core || spent > YIELD_AFTER {
            rustix::thread::sched_yield();
            spent = start.elapsed();
        }
        let mut looks = 0..if shares_core { 1 } else { LOOKS_PER_ROUND };
        if looks.by_ref().inspect(|_| std::hint::spin_loop()).any(|_| look(false)) || look(true) {
            break true;
        }
        spent = start.elapsed();
        if signals::was_interrupted() || deadline.is_some_and(|deadline| start + spent >= deadline)
        {
            return false;
        }
        if spent > LONGEST_SPIN {
            break false;
        }
    };
    REST.set(match found {
        _ if spent > STARVED_AFTER && rest.next > 0 => {
            Rest { left: spent.as_micros().min(4000) as u32, next: 1 }
        }
        true if spent <= STARVED_AFTER => Rest { left: 0, next: rest.next / 4 },
        _ => Rest { left: rest.next, next: (rest.next * 2 + 1).min(LONGEST_REST) },
    });
    found
}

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

    let waker = ends.first().and_then(|end| thread_waker(end.handle.region));
    let subscribe = |waker: &Waker| {
        ends.iter().filter(|end| !waker.subscribe(end.handle.end, 0, end.interest)).count() == 0
    };
    let hears = ends.is_empty() || waker.as_deref().is_some_and(subscribe);
    waker.as_deref().inspect(|waker| waker.arm());
    let socket = waker.as_ref().map_or(-1, |waker| waker.socket.as_raw_fd());
    fds[spare] = pollfd { fd: socket, events: libc::POLLIN, revents: 0 };
    let timeout = time_left(deadline).into_iter().chain((!hears).then_some(DEAF_PERIOD)).min();
    // No reference is held across a cancellation point. Only this thread's exit drops the waker.
    let waker = waker.map(|waker| Arc::downgrade(&waker));
    let outcome = if has_fired() { Ok(0) } else { kernel_poll(fds, timeout, mask) };
    if let Some(waker) = waker.and_then(|waker| waker.upgrade()) {
        waker.disarm();
        ends.iter().for_each(|end| waker.unsubscribe(end.handle.end, 0));
        if fds[spare].revents != 0 {
            waker.take_datagram();
        }
    }
    outcome.map(drop)
}
