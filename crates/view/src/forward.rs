//! Hooks that only replace a path and call the next definition.

use libc::{c_char, c_int, c_uint, c_void, mode_t};
use softib_preload::errno;

use crate::changes::Change;
use crate::host::HOST;
use crate::redirect::{Redirection, with_redirected};
use crate::{ErrorValue, issm};

/// A pointer that the hook passes on untouched.
type Opaque = *mut c_void;

/// Where a path starts from: the last of the parameters before it, if that is called `dir`.
macro_rules! start {
    () => { libc::AT_FDCWD };
    (dir $dir:ident) => { $dir };
    ($other:ident $same:ident $($rest:ident)*) => { start!($($rest)*) };
}

/// Only an open can change something.
macro_rules! redirected {
    ($dir:expr, $path:ident, $call:expr) => {
        with_redirected($dir, $path, $call)
    };
    ($dir:expr, $path:ident, $call:expr, $change:expr) => {
        $change.guard(($dir, $path), ErrorValue::with_errno, $call)
    };
}

/// Defines hooks that share a signature. `[path]` marks the path among the parameters, and
/// `[flags]` those of an `open` that takes no mode, and `{mode}` that of an `fopen`.
macro_rules! forward {
    ($($($name:ident),+: $parameters:tt -> $result:ty;)+) => {
        $($(forward!(@hook $name $parameters -> $result);)+)+
    };
    // A variadic argument arrives where a named one would, on every Linux ABI that we support. If
    // the caller gave none, the next definition ignores the value that we pass on.
    (@hook $name:ident ($($before:ident: $b:ty,)* [path], $flags:ident: $f:ty, ...$mode:ident: $m:ty)
        -> $result:ty) => {
        forward!(@define $name ($($before: $b),*) ($flags: $f, $mode: $m) -> $result,
            unsafe extern "C" fn($($b,)* *const c_char, $f, ...) -> $result, $flags);
    };
    (@hook $name:ident ($($before:ident: $b:ty,)* [path], [$flags:ident]) -> $result:ty) => {
        forward!(@define $name ($($before: $b),*) ($flags: c_int) -> $result,
            unsafe extern "C" fn($($b,)* *const c_char, c_int) -> $result, $flags);
    };
    (@hook $name:ident ([path], {$mode:ident} $(, $after:ident: $a:ty)*) -> $result:ty) => {
        forward!(@define $name () ($mode: *const c_char $(, $after: $a)*) -> $result,
            unsafe extern "C" fn(*const c_char, *const c_char $(, $a)*) -> $result; $mode);
    };
    (@hook $name:ident ($($before:ident: $b:ty,)* [path] $(, $after:ident: $a:ty)*) -> $result:ty) => {
        forward!(@define $name ($($before: $b),*) ($($after: $a),*) -> $result,
            unsafe extern "C" fn($($b,)* *const c_char $(, $a)*) -> $result);
    };
    (@define $name:ident ($($before:ident: $b:ty),*) ($($after:ident: $a:ty),*) -> $result:ty,
        $next:ty $(, $open_flags:ident)? $(; $mode:ident)?) => {
        /// # Safety
        /// As for the libc function of this name.
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name($($before: $b,)* path: *const c_char $(, $after: $a)*) -> $result {
            $(
                // SAFETY: the caller's promise.
                if let Some(result) = unsafe { issm::open(path, $open_flags) } {
                    return result;
                }
            )?
            let Some(next) = next!($name as $next) else { return ErrorValue::with_errno(libc::ENOSYS) };
            // SAFETY: the caller's arguments are passed on, with one C string for another.
            unsafe {
                redirected!(start!($($before $before)*), path, |path| next($($before,)* path $(, $after)*)
                    $(, Change::Opening($open_flags))? $(, Change::of_mode($mode))?)
            }
        }
    };
}

forward! {
    open, open64: ([path], flags: c_int, ...mode: mode_t) -> c_int;
    openat, openat64: (dir: c_int, [path], flags: c_int, ...mode: mode_t) -> c_int;
    __open_2, __open64_2: ([path], [flags]) -> c_int;
    __openat_2, __openat64_2: (dir: c_int, [path], [flags]) -> c_int;
    fopen, fopen64: ([path], {mode}) -> Opaque;
    freopen, freopen64: ([path], {mode}, stream: Opaque) -> Opaque;

    opendir: ([path]) -> Opaque;

    stat, stat64, lstat, lstat64: ([path], out: Opaque) -> c_int;
    fstatat, fstatat64: (dir: c_int, [path], out: Opaque, flags: c_int) -> c_int;
    statx: (dir: c_int, [path], flags: c_int, mask: c_uint, out: Opaque) -> c_int;
    statfs, statfs64, statvfs, statvfs64: ([path], out: Opaque) -> c_int;
    pathconf: ([path], name: c_int) -> isize;
    // Programs built against glibc before 2.33 call these instead.
    __xstat, __xstat64, __lxstat, __lxstat64: (version: c_int, [path], out: Opaque) -> c_int;
    __fxstatat, __fxstatat64:
        (version: c_int, dir: c_int, [path], out: Opaque, flags: c_int) -> c_int;

    access, eaccess, euidaccess: ([path], mode: c_int) -> c_int;
    faccessat: (dir: c_int, [path], mode: c_int, flags: c_int) -> c_int;

    // Links within the tree are relative, so their targets need no translation.
    readlink: ([path], out: Opaque, size: usize) -> isize;
    readlinkat: (dir: c_int, [path], out: Opaque, size: usize) -> isize;
    __readlink_chk: ([path], out: Opaque, size: usize, room: usize) -> isize;
    __readlinkat_chk: (dir: c_int, [path], out: Opaque, size: usize, room: usize) -> isize;

    getxattr, lgetxattr: ([path], name: Opaque, out: Opaque, size: usize) -> isize;
    listxattr, llistxattr: ([path], out: Opaque, size: usize) -> isize;
}

/// # Safety
/// As for libc's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn chdir(path: *const c_char) -> c_int {
    let Some(next) = next!(chdir as unsafe extern "C" fn(*const c_char) -> c_int) else {
        return ErrorValue::with_errno(libc::ENOSYS);
    };
    // SAFETY: the caller's argument is passed on, or a C string for it.
    unsafe {
        let Some(redirection) = Redirection::of(libc::AT_FDCWD, path) else { return next(path) };
        let result = redirection.apply(|path| next(path));
        if result == 0 && !redirection.root.is_empty() {
            // Only a member keeps the daemon, and with it the directory.
            errno::preserved(HOST.attach);
        }
        result
    }
}
