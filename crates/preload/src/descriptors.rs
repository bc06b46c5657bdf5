//! Keeps the program from closing or overwriting descriptors of ours. A library's hooks of these
//! names call these functions in place of the next definition.
//!
//! Everything here is async-signal-safe, and may run in a `vfork` child.

use libc::{c_int, c_uint};
use softib_shm::descriptor::{self, is_ours, lowest_in};

use crate::{errno, next};

/// Stands in for a number of ours, so that libc answers as for one that is not open.
const NOT_OPEN: c_int = -1;

fn hidden(number: c_int) -> c_int {
    if is_ours(number) { NOT_OPEN } else { number }
}

/// libc's `close`, to which a descriptor of ours is not open.
///
/// # Safety
/// As for libc's.
pub unsafe fn close(number: c_int) -> c_int {
    // SAFETY: the caller's promise. libc's function is the cancellation point.
    unsafe {
        match next!(close as unsafe extern "C" fn(c_int) -> c_int) {
            Some(next) => next(hidden(number)),
            None => libc::syscall(libc::SYS_close, hidden(number)) as c_int,
        }
    }
}

/// libc's `close_range`, which passes over descriptors of ours.
///
/// # Safety
/// As for libc's.
pub unsafe fn close_range(first: c_uint, last: c_uint, flags: c_int) -> c_int {
    let next = next!(close_range as unsafe extern "C" fn(c_uint, c_uint, c_int) -> c_int);
    // SAFETY: the caller's promise covers every part of its range.
    let close_part = |first: c_uint, last: c_uint| unsafe {
        match next {
            Some(next) => next(first, last, flags),
            None => libc::syscall(libc::SYS_close_range, first, last, flags) as c_int,
        }
    };
    let Ok(mut from) = c_int::try_from(first) else { return close_part(first, last) };
    if first > last {
        return close_part(first, last);
    }
    while let Some(ours) = lowest_in(from..=c_int::try_from(last).unwrap_or(c_int::MAX)) {
        if from < ours && close_part(from as c_uint, ours as c_uint - 1) != 0 {
            return -1;
        }
        from = ours + 1;
    }
    // With nothing left to close, the flags must still be checked and obeyed.
    let (first, last) = if from as c_uint > last { (!0, !0) } else { (from as c_uint, last) };
    close_part(first, last)
}

/// libc's `closefrom`, which passes over descriptors of ours.
///
/// # Safety
/// As for libc's.
pub unsafe fn closefrom(first: c_int) {
    let mut from = first.max(0);
    while let Some(ours) = lowest_in(from..=c_int::MAX) {
        // SAFETY: the caller's promise. Linux before 5.9 has no `close_range`.
        errno::preserved(|| unsafe {
            if libc::syscall(libc::SYS_close_range, from, ours - 1, 0) != 0 {
                for number in from..ours {
                    libc::syscall(libc::SYS_close, number);
                }
            }
        });
        from = ours + 1;
    }
    // SAFETY: the caller's promise.
    unsafe {
        match next!(closefrom as unsafe extern "C" fn(c_int)) {
            Some(next) => next(from),
            None => _ = close_range(from as c_uint, c_uint::MAX, 0),
        }
    }
}

/// libc's `dup2`, which first moves a descriptor of ours away from `target`.
///
/// # Safety
/// As for libc's.
pub unsafe fn dup2(source: c_int, target: c_int) -> c_int {
    let Some(next) = next!(dup2 as unsafe extern "C" fn(c_int, c_int) -> c_int) else {
        return errno::fail(libc::ENOSYS, -1);
    };
    // SAFETY: the caller's promise.
    overwrite(source, target, |source| unsafe { next(source, target) })
}

/// libc's `dup3`, which first moves a descriptor of ours away from `target`.
///
/// # Safety
/// As for libc's.
pub unsafe fn dup3(source: c_int, target: c_int, flags: c_int) -> c_int {
    let Some(next) = next!(dup3 as unsafe extern "C" fn(c_int, c_int, c_int) -> c_int) else {
        return errno::fail(libc::ENOSYS, -1);
    };
    // SAFETY: the caller's promise.
    overwrite(source, target, |source| unsafe { next(source, target, flags) })
}

fn overwrite(source: c_int, target: c_int, duplicate: impl FnOnce(c_int) -> c_int) -> c_int {
    if is_ours(source) {
        return duplicate(NOT_OPEN);
    }
    match descriptor::vacate(target) {
        Ok(None) => duplicate(source),
        Ok(Some(left)) => {
            // Our descriptor may have moved to the very number that the caller has got wrong.
            let result = duplicate(hidden(source));
            if result < 0 {
                // SAFETY: the number still holds our old copy, which nothing owns.
                unsafe { rustix::io::close(left) };
            }
            result
        }
        Err(error) => errno::fail(error.raw_os_error(), -1),
    }
}
