//! Thread cancellation.
//!
//! A cancelled thread leaves our frames without running their destructors. So cancellation is off
//! inside an export, but for its sleeps. No lock is held there, and what the frames own is given to
//! [`holding`].

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::mem::{ManuallyDrop, MaybeUninit};

const DISABLED: c_int = 1;

/// glibc's `struct _pthread_cleanup_buffer`.
type Cleanup = MaybeUninit<[usize; 4]>;

unsafe extern "C" {
    fn pthread_setcancelstate(state: c_int, old: *mut c_int) -> c_int;
    safe fn pthread_testcancel();
    // The functions behind `pthread_cleanup_push` that need neither `setjmp` nor a landing pad.
    fn _pthread_cleanup_push(
        buffer: *mut Cleanup,
        routine: unsafe extern "C" fn(*mut c_void),
        argument: *mut c_void,
    );
    fn _pthread_cleanup_pop(buffer: *mut Cleanup, execute: c_int);
}

thread_local! {
    /// The cancel state for the sleeps of the export that the thread is in.
    static WHILE_ASLEEP: Cell<c_int> = const { Cell::new(DISABLED) };
}

/// Gives the state before.
fn set_state(state: c_int) -> c_int {
    let mut before = 0;
    // SAFETY: there is room for the old state.
    unsafe { pthread_setcancelstate(state, &mut before) };
    before
}

/// Runs `body` with cancellation off. If it `is_a_point`, its sleeps have the caller's state.
pub fn shielded<T>(is_a_point: bool, body: impl FnOnce() -> T) -> T {
    if is_a_point {
        pthread_testcancel();
    }
    let state = set_state(DISABLED);
    let outer = WHILE_ASLEEP.replace(if is_a_point { state } else { DISABLED });
    let outcome = body();
    WHILE_ASLEEP.set(outer);
    set_state(state);
    outcome
}

/// Runs a call of libc's that sleeps, and in which the thread may end.
pub fn exposed<T>(sleep: impl FnOnce() -> T) -> T {
    let state = set_state(WHILE_ASLEEP.get());
    let outcome = sleep();
    set_state(state);
    outcome
}

/// Lends `value` to `body` and then drops it, also if the thread is cancelled meanwhile.
pub fn holding<T, R>(value: T, body: impl FnOnce(&mut T) -> R) -> R {
    unsafe extern "C" fn release<T>(value: *mut c_void) {
        // SAFETY: it runs once, after the last use of the value and before its frame goes.
        unsafe { value.cast::<T>().drop_in_place() }
    }
    let mut value = ManuallyDrop::new(value);
    let mut cleanup = Cleanup::uninit();
    let value: *mut T = &raw mut *value;
    // SAFETY: both stay in this frame until the pop, or until cancellation has run the routine.
    unsafe {
        _pthread_cleanup_push(&mut cleanup, release::<T>, value.cast());
        let outcome = body(&mut *value);
        _pthread_cleanup_pop(&mut cleanup, 1);
        outcome
    }
}
