//! `glob`, whose calls inside glibc pass by the other hooks unless it is told to use them.

use libc::{DIR, GLOB_ALTDIRFUNC, c_char, c_int, c_void, dirent64};

use crate::forward::opendir;
use crate::listing::{closedir, readdir64};
use crate::redirect::with_redirected;

/// `glob_t`, whose function pointers the libc crate hides. On 64-bit Linux `glob64_t` is the same.
#[repr(C)]
pub struct Glob {
    count: usize,
    paths: *mut *mut c_char,
    reserved_slots: usize,
    flags: c_int,
    directory_functions: DirectoryFunctions,
}

#[repr(C)]
struct DirectoryFunctions {
    closedir: unsafe extern "C" fn(*mut DIR) -> c_int,
    readdir: unsafe extern "C" fn(*mut DIR) -> *mut dirent64,
    opendir: unsafe extern "C" fn(*const c_char) -> *mut c_void,
    lstat: unsafe extern "C" fn(*const c_char, *mut c_void) -> c_int,
    stat: unsafe extern "C" fn(*const c_char, *mut c_void) -> c_int,
}

const _: () = assert!(size_of::<Glob>() == size_of::<libc::glob64_t>());

const HOOKS: DirectoryFunctions = DirectoryFunctions {
    closedir,
    readdir: readdir64,
    opendir,
    lstat: status::<{ libc::AT_SYMLINK_NOFOLLOW }>,
    stat: status::<0>,
};

/// `stat` or `lstat`, which glibc has as functions only from 2.33 on.
unsafe extern "C" fn status<const FLAGS: c_int>(path: *const c_char, out: *mut c_void) -> c_int {
    // SAFETY: `glob` passes a C string and a `struct stat`, which is the kernel's.
    unsafe {
        with_redirected(libc::AT_FDCWD, path, |path| {
            libc::syscall(libc::SYS_newfstatat, libc::AT_FDCWD, path, out, FLAGS) as c_int
        })
    }
}

type GlobFn = unsafe extern "C" fn(*const c_char, c_int, *mut c_void, *mut Glob) -> c_int;

/// # Safety
/// As for libc's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn glob(
    pattern: *const c_char,
    flags: c_int,
    on_error: *mut c_void,
    out: *mut Glob,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { expand(next!(glob @ c"GLIBC_2.27" as GlobFn), pattern, flags, on_error, out) }
}

/// # Safety
/// As for libc's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn glob64(
    pattern: *const c_char,
    flags: c_int,
    on_error: *mut c_void,
    out: *mut Glob,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { expand(next!(glob64 @ c"GLIBC_2.27" as GlobFn), pattern, flags, on_error, out) }
}

/// # Safety
/// As for libc's `glob`.
unsafe fn expand(
    next: Option<GlobFn>,
    pattern: *const c_char,
    flags: c_int,
    on_error: *mut c_void,
    out: *mut Glob,
) -> c_int {
    let Some(next) = next else { return libc::GLOB_ABORTED };
    if out.is_null() || flags & GLOB_ALTDIRFUNC != 0 {
        // SAFETY: the caller's arguments, unchanged.
        return unsafe { next(pattern, flags, on_error, out) };
    }
    // SAFETY: `out` is writable, and a caller without `GLOB_ALTDIRFUNC` leaves these fields unused.
    unsafe {
        (&raw mut (*out).directory_functions).write(HOOKS);
        let result = next(pattern, flags | GLOB_ALTDIRFUNC, on_error, out);
        (*out).flags &= !GLOB_ALTDIRFUNC;
        result
    }
}
