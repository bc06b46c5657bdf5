//! Stands between the kernel and the program's signal handlers.
//!
//! A system call is never interrupted half-way, and knows whether to restart. Ours get the same: a
//! signal that arrives while a lock is held is delivered afterwards, so that its handler may use
//! the socket or never return; and each thread notes which signals it has handled.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::mem::zeroed;
use std::ptr;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicUsize, compiler_fence};

use libc::{SIG_DFL, SIG_ERR, SIG_IGN, sighandler_t, siginfo_t};

use crate::{errno, vfork};

const SIGNALS: usize = 65;
/// These are about the instruction that is running, and so cannot wait.
const SYNCHRONOUS: [c_int; 7] = [
    libc::SIGSEGV,
    libc::SIGBUS,
    libc::SIGFPE,
    libc::SIGILL,
    libc::SIGTRAP,
    libc::SIGSYS,
    libc::SIGABRT,
];

/// The program's handlers, and whether it asked for SA_SIGINFO.
static HANDLERS: [[AtomicUsize; 2]; SIGNALS] =
    [const { [const { AtomicUsize::new(0) }; 2] }; SIGNALS];

struct Thread {
    depth: Cell<u32>,
    /// A bit for each signal.
    deferred: Cell<u64>,
    handled: Cell<u64>,
}

thread_local! {
    static THREAD: Thread = const { Thread { depth: Cell::new(0), deferred: Cell::new(0), handled: Cell::new(0) } };
}

fn signals_in(bits: u64) -> impl Iterator<Item = c_int> {
    (1..SIGNALS as c_int).filter(move |signal| bits >> (signal - 1) & 1 != 0)
}

fn change_mask(how: c_int, bits: u64) {
    // SAFETY: the set is initialised before it is used.
    unsafe {
        let mut set = zeroed();
        signals_in(bits).for_each(|signal| _ = libc::sigaddset(&mut set, signal));
        libc::pthread_sigmask(how, &set, ptr::null_mut());
    }
}

#[inline]
pub fn defer() {
    THREAD.with(|thread| thread.depth.set(thread.depth.get() + 1));
    compiler_fence(SeqCst);
}

#[inline]
pub fn resume() {
    compiler_fence(SeqCst);
    THREAD.with(|thread| {
        thread.depth.set(thread.depth.get() - 1);
        compiler_fence(SeqCst);
        if thread.deferred.get() != 0 && thread.depth.get() == 0 {
            change_mask(libc::SIG_UNBLOCK, thread.deferred.take());
        }
    });
}

#[inline]
pub fn deferring<R>(work: impl FnOnce() -> R) -> R {
    defer();
    let result = work();
    resume();
    result
}

/// Whether this thread is inside one of our own critical sections.
pub fn is_deferring() -> bool {
    THREAD.with(|thread| thread.depth.get() > 0)
}

/// At the start of a call that may block.
#[inline]
pub fn forget_handled() {
    THREAD.with(|thread| thread.handled.set(0));
}

#[inline]
pub fn was_interrupted() -> bool {
    THREAD.with(|thread| thread.handled.get() != 0)
}

/// Whether every handler that has run since has SA_RESTART.
pub fn may_restart() -> bool {
    let restarts = |signal| action_of(signal).sa_flags & libc::SA_RESTART != 0;
    signals_in(THREAD.with(|thread| thread.handled.take())).all(restarts)
}

/// # Safety
/// As for libc's.
unsafe fn real_sigaction(
    signal: c_int,
    new: *const libc::sigaction,
    old: *mut libc::sigaction,
) -> c_int {
    let next = next!(
        sigaction
            as unsafe extern "C" fn(c_int, *const libc::sigaction, *mut libc::sigaction) -> c_int
    );
    // SAFETY: the caller's promise.
    next.map_or_else(|| errno::fail(libc::ENOSYS, -1), |next| unsafe { next(signal, new, old) })
}

fn action_of(signal: c_int) -> libc::sigaction {
    // SAFETY: zeroes are an action, which libc fills in.
    unsafe {
        let mut action = zeroed();
        real_sigaction(signal, ptr::null(), &mut action);
        action
    }
}

fn ours() -> sighandler_t {
    trampoline as *const () as sighandler_t
}

extern "C" fn trampoline(signal: c_int, info: *mut siginfo_t, context: *mut c_void) {
    let bit = 1 << (signal - 1);
    if is_deferring() && !SYNCHRONOUS.contains(&signal) {
        THREAD.with(|thread| thread.deferred.set(thread.deferred.get() | bit));
        // SAFETY: the kernel passes both, and restores the context's mask when we return.
        return errno::preserved(|| unsafe {
            change_mask(libc::SIG_BLOCK, bit);
            libc::sigaddset(&raw mut (*context.cast::<libc::ucontext_t>()).uc_sigmask, signal);
            let action = action_of(signal);
            if action.sa_flags & libc::SA_RESETHAND != 0 {
                real_sigaction(
                    signal,
                    &libc::sigaction { sa_sigaction: ours(), ..action },
                    ptr::null_mut(),
                );
            }
            let thread = rustix::thread::gettid().as_raw_nonzero().get();
            libc::syscall(libc::SYS_rt_tgsigqueueinfo, libc::getpid(), thread, signal, info);
        });
    }
    let handled = THREAD.with(|thread| thread.handled.get()) | bit;
    let handler = HANDLERS[signal as usize][0].load(Relaxed);
    // SAFETY: the program installed it. A handler of one parameter ignores the other two.
    unsafe {
        std::mem::transmute::<usize, extern "C" fn(c_int, *mut siginfo_t, *mut c_void)>(handler)(
            signal, info, context,
        );
    }
    // Afterwards, because the handler's own calls forget it.
    THREAD.with(|thread| thread.handled.set(handled));
}

/// # Safety
/// As for libc's.
pub unsafe fn sigaction(
    signal: c_int,
    new: *const libc::sigaction,
    old: *mut libc::sigaction,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe {
        let Some(slot) = HANDLERS.get(signal as usize) else {
            return real_sigaction(signal, new, old);
        };
        let [earlier, had_info] = slot.each_ref().map(|field| field.load(Relaxed));
        let mut new = new.as_ref().copied();
        if let Some(new) = new
            .as_mut()
            .filter(|new| ![SIG_DFL, SIG_IGN, SIG_ERR, ours()].contains(&new.sa_sigaction))
            .filter(|_| !vfork::is_child())
        {
            slot[0].store(new.sa_sigaction, SeqCst);
            slot[1].store((new.sa_flags & libc::SA_SIGINFO) as usize, Relaxed);
            (new.sa_sigaction, new.sa_flags) = (ours(), new.sa_flags | libc::SA_SIGINFO);
        }
        let result = real_sigaction(signal, new.as_ref().map_or(ptr::null(), ptr::from_ref), old);
        if let Some(old) = old.as_mut().filter(|old| result == 0 && old.sa_sigaction == ours()) {
            (old.sa_sigaction, old.sa_flags) =
                (earlier, old.sa_flags & !libc::SA_SIGINFO | had_info as c_int);
        }
        result
    }
}

/// For `signal` and its like, which `install` is: they call `sigaction` where no hook sees it.
pub fn after_installing(signal: c_int, install: impl FnOnce() -> sighandler_t) -> sighandler_t {
    let (old, Some(slot)) = (install(), HANDLERS.get(signal as usize)) else { return SIG_ERR };
    let old = if old == ours() { slot[0].load(Relaxed) } else { old };
    if old != SIG_ERR {
        let action = action_of(signal);
        // Setting SIG_IGN again would discard a pending signal.
        if ![SIG_DFL, SIG_IGN].contains(&action.sa_sigaction) {
            // SAFETY: the action is the kernel's own.
            unsafe { sigaction(signal, &action, ptr::null_mut()) };
        }
    }
    old
}
