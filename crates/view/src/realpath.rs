//! Hooks that return a path, from which the tree's root has to be taken off again.

use std::ffi::CStr;
use std::ptr;

use libc::c_char;

use crate::redirect::{PATH_MAX, Redirection};
use crate::{ErrorValue, inside};

/// # Safety
/// As for libc's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn realpath(path: *const c_char, out: *mut c_char) -> *mut c_char {
    // SAFETY: the caller's arguments are passed on, with one C string for another.
    unsafe { resolve(path, |path| next_realpath(path, out)) }
}

/// # Safety
/// As for libc's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn canonicalize_file_name(path: *const c_char) -> *mut c_char {
    // SAFETY: as in `realpath`.
    unsafe { resolve(path, |path| next_realpath(path, ptr::null_mut())) }
}

/// # Safety
/// As for libc's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn __realpath_chk(
    path: *const c_char,
    out: *mut c_char,
    room: usize,
) -> *mut c_char {
    type Checked = unsafe extern "C" fn(*const c_char, *mut c_char, usize) -> *mut c_char;
    let Some(next) = next!(__realpath_chk as Checked) else {
        return ErrorValue::with_errno(libc::ENOSYS);
    };
    // SAFETY: as in `realpath`.
    unsafe { resolve(path, |path| next(path, out, room)) }
}

/// # Safety
/// As for libc's `realpath`.
unsafe fn next_realpath(path: *const c_char, out: *mut c_char) -> *mut c_char {
    // `RTLD_NEXT` may find the oldest `realpath`, which refuses to allocate.
    let result = if out.is_null() {
        next!(canonicalize_file_name as unsafe extern "C" fn(*const c_char) -> *mut c_char)
            // SAFETY: the caller's promise.
            .map(|next| unsafe { next(path) })
    } else {
        next!(realpath as unsafe extern "C" fn(*const c_char, *mut c_char) -> *mut c_char)
            // SAFETY: the caller's promise.
            .map(|next| unsafe { next(path, out) })
    };
    result.unwrap_or_else(|| ErrorValue::with_errno(libc::ENOSYS))
}

/// # Safety
/// `path` is null or a C string, and `next` returns null or a writable C string.
unsafe fn resolve(
    path: *const c_char,
    next: impl FnOnce(*const c_char) -> *mut c_char,
) -> *mut c_char {
    // SAFETY: the caller's promise.
    let Some(redirection) = (unsafe { Redirection::of(libc::AT_FDCWD, path) }) else {
        // SAFETY: the caller's promise.
        return unsafe { as_shown(next(path)) };
    };
    let resolved = redirection.apply(next);
    if !resolved.is_null() && !redirection.root.is_empty() {
        // SAFETY: the caller's promise.
        unsafe { remove_root(resolved, redirection.root) };
    }
    resolved
}

/// # Safety
/// As for libc's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn getcwd(out: *mut c_char, size: usize) -> *mut c_char {
    match next!(getcwd as unsafe extern "C" fn(*mut c_char, usize) -> *mut c_char) {
        // SAFETY: the caller's promise.
        Some(next) => unsafe { as_shown(next(out, size)) },
        None => ErrorValue::with_errno(libc::ENOSYS),
    }
}

/// # Safety
/// As for libc's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn __getcwd_chk(out: *mut c_char, size: usize, room: usize) -> *mut c_char {
    match next!(__getcwd_chk as unsafe extern "C" fn(*mut c_char, usize, usize) -> *mut c_char) {
        // SAFETY: the caller's promise.
        Some(next) => unsafe { as_shown(next(out, size, room)) },
        None => ErrorValue::with_errno(libc::ENOSYS),
    }
}

/// A process may have inherited its place in a tree, so the path's own shape must tell.
///
/// # Safety
/// `resolved` is null or a writable C string.
unsafe fn as_shown(resolved: *mut c_char) -> *mut c_char {
    if resolved.is_null() {
        return resolved;
    }
    // SAFETY: the caller's promise.
    let path = unsafe { CStr::from_ptr(resolved) }.to_bytes();
    if let Some(root) = inside::root_length(path) {
        let length = path.len() + 1 - root;
        // SAFETY: both ranges lie within the string, and `copy_from` lets them overlap.
        unsafe { resolved.copy_from(resolved.add(root), length) };
    }
    resolved
}

/// Shortens `resolved` in place, unless a link has led it out of the tree.
///
/// # Safety
/// `resolved` is a writable C string.
#[inline(never)]
unsafe fn remove_root(resolved: *mut c_char, root: &CStr) {
    // The way to the root may have links of its own.
    let mut buffer = [0; PATH_MAX];
    // SAFETY: `root` is a C string, and the buffer has the size that `realpath` requires.
    if unsafe { next_realpath(root.as_ptr(), buffer.as_mut_ptr()) }.is_null() {
        return;
    }
    // SAFETY: `realpath` has written a C string to each.
    let (root, path) = unsafe { (CStr::from_ptr(buffer.as_ptr()), CStr::from_ptr(resolved)) };
    if let Some(rest @ [b'/', ..]) = path.to_bytes_with_nul().strip_prefix(root.to_bytes()) {
        let length = rest.len();
        // SAFETY: both ranges lie within the string, and `copy_from` lets them overlap.
        unsafe { resolved.copy_from(resolved.add(root.count_bytes()), length) };
    }
}
