//! The calling thread's `errno`.

use libc::c_int;

/// This thread's `errno`.
pub fn get() -> c_int {
    // SAFETY: libc returns the address of this thread's own variable.
    unsafe { *libc::__errno_location() }
}

/// Sets this thread's `errno`.
pub fn set(code: c_int) {
    // SAFETY: libc returns the address of this thread's own variable.
    unsafe { *libc::__errno_location() = code }
}

/// Sets `errno` and returns `result`, the value by which a C function says to look there.
pub fn fail<T>(code: c_int, result: T) -> T {
    set(code);
    result
}

/// Runs work of our own without the program seeing its effect on `errno`.
pub fn preserved<T>(work: impl FnOnce() -> T) -> T {
    let saved = get();
    let result = work();
    set(saved);
    result
}
