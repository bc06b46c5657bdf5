//! Registered pages that go when a thread ends: those of its stack, and those that glibc trims as
//! it empties the thread's cache of blocks.
//!
//! Both happen after the thread's last destructor, so another thread has to stand by.

use std::cell::Cell;
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Barrier, OnceLock};

use libc::{c_int, c_void, pthread_t};
use rustix::process::{Pid, getpid};
use rustix::thread::{Timespec, gettid, nanosleep};
use softib_preload::{errno, signals};

use crate::exposed::{self, Keeper};
use crate::pages::Pages;
use crate::watch::Inside;

const PAUSE: Timespec = Timespec { tv_sec: 0, tv_nsec: 50_000 };
/// At least a second. A late destructor may wait for something that waits for us.
const MOST_PAUSES: usize = 20_000;

static STANDING_BY: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static HAS_LET_OTHERS_RUN: Cell<bool> = const { Cell::new(false) };
}

struct Ending {
    thread: Pid,
    exposed: Vec<Pages>,
    copied: Barrier,
}

/// Hooks the end of a thread that has exposed a region. That looks after its stack, and after
/// `keeper`.
pub fn watch_this_thread(keeper: Keeper) {
    static KEY: OnceLock<Option<libc::pthread_key_t>> = OnceLock::new();
    let create = || {
        let mut key = 0;
        // SAFETY: the library is never unloaded.
        (unsafe { libc::pthread_key_create(&mut key, Some(destructor)) } == 0).then_some(key)
    };
    let Some(key) = *KEY.get_or_init(create) else { return };
    // SAFETY: the key is ours, and its value only a number.
    unsafe {
        if keeper != Keeper::this_thread() || libc::pthread_getspecific(key).is_null() {
            libc::pthread_setspecific(key, ptr::without_provenance(keeper.0));
        }
    }
}

extern "C" fn destructor(value: *mut c_void) {
    let keeper = Keeper(value.addr());
    let own = Keeper::this_thread();
    // The program's destructors may still use their regions, or deregister them.
    if !HAS_LET_OTHERS_RUN.replace(true) {
        return watch_this_thread(keeper);
    }
    let exposed = exposed::pages_of(|it| it == keeper || it == own);
    // The main thread keeps its stack and its cache.
    if exposed.is_empty() || gettid() == getpid() {
        return;
    }
    let ending = Arc::new(Ending { thread: gettid(), exposed, copied: Barrier::new(2) });
    let argument = Arc::into_raw(ending.clone());
    let mut helper = MaybeUninit::uninit();
    // SAFETY: the new thread takes the reference over, and otherwise we take it back. The standard
    // library's threads need thread-locals that are gone by now.
    unsafe {
        let create =
            || libc::pthread_create(helper.as_mut_ptr(), ptr::null(), stand_by, argument as _);
        if signals::blocked(create) != 0 {
            return drop(Arc::from_raw(argument));
        }
        libc::pthread_detach(helper.assume_init());
    }
    // From here on, a hook would wait for the helper, which waits for us.
    std::mem::forget(Inside::enter());
    ending.copied.wait();
}

extern "C" fn stand_by(argument: *mut c_void) -> *mut c_void {
    // SAFETY: `destructor` has given us this reference.
    let ending = unsafe { Arc::from_raw(argument.cast::<Ending>()) };
    let [process, thread] = [getpid(), ending.thread].map(|id| id.as_raw_nonzero().get());
    STANDING_BY.fetch_add(1, Relaxed);
    exposed::sweeping(&ending.exposed, || {
        ending.copied.wait();
        // SAFETY: signal 0 only asks whether the thread exists.
        wait_while(|| unsafe { libc::syscall(libc::SYS_tgkill, process, thread, 0) } == 0);
    });
    STANDING_BY.fetch_sub(1, Release);
    ptr::null_mut()
}

fn wait_while(condition: impl Fn() -> bool) {
    for _ in 0..MOST_PAUSES {
        if !condition() {
            return;
        }
        let _ = nanosleep(&PAUSE);
    }
}

/// Keeps the caller from using the pages again before it is known which of them have gone.
///
/// # Safety
/// As for libc's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pthread_join(thread: pthread_t, value: *mut *mut c_void) -> c_int {
    type Join = unsafe extern "C" fn(pthread_t, *mut *mut c_void) -> c_int;
    let Some(next) = next!(pthread_join as Join) else { return libc::ENOSYS };
    // SAFETY: the caller's promise.
    let result = unsafe { next(thread, value) };
    errno::preserved(|| wait_while(|| STANDING_BY.load(Acquire) > 0));
    result
}

pub fn after_fork_in_child() {
    STANDING_BY.store(0, Relaxed);
}
