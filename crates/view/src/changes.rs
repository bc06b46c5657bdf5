//! Hooks that keep programs, root's too, from changing the tree that a node's programs share.
//!
//! A new mode, owner or time is accepted and has no effect, and so is the removal of a device node:
//! scripts do these to all of `/dev`. Anything else is refused, as sysfs refuses it.

use std::ffi::CStr;

use libc::{c_char, c_int, c_uint, c_void, dev_t, gid_t, mode_t, off_t, uid_t};
use rustix::fs::AtFlags;

use crate::grafts::borrow;
use crate::redirect::with_redirected;
use crate::{ErrorValue, inside};

type Opaque = *const c_void;

/// The way in which a call would change a path.
#[derive(Clone, Copy)]
pub enum Change {
    Status,
    Attribute,
    Removal,
    Creation,
    Move,
    /// With the flags of `open`.
    Opening(c_int),
}

impl Change {
    /// The error with which it ends in the tree, or 0 for success. `None` lets the call go on.
    fn verdict(self, is_device: bool, exists: bool) -> Option<c_int> {
        Some(match self {
            Self::Opening(_) if is_device && exists => return None,
            Self::Opening(flags) if exists || flags & libc::O_CREAT != 0 => libc::EACCES,
            Self::Creation if exists => libc::EEXIST,
            Self::Creation | Self::Move => libc::EPERM,
            _ if !exists => libc::ENOENT,
            Self::Status => 0,
            Self::Removal if is_device => 0,
            Self::Attribute => libc::EOPNOTSUPP,
            Self::Removal | Self::Opening(_) => libc::EPERM,
        })
    }

    #[inline]
    fn is_harmless(self) -> bool {
        let writing = libc::O_ACCMODE | libc::O_CREAT | libc::O_TRUNC;
        matches!(self, Self::Opening(flags) if flags & writing == 0)
    }

    #[cold]
    fn judge(self, dir: c_int, path: &CStr) -> Option<c_int> {
        let bytes = path.to_bytes();
        let name_end = bytes.iter().rposition(|byte| *byte != b'/').map_or(0, |last| last + 1);
        let parent = match bytes[..name_end].iter().rposition(|byte| *byte == b'/') {
            Some(slash) => &bytes[..=slash],
            None => b".",
        };
        let is_device = inside::examine(dir, parent, |shown| Some(shown.starts_with(b"/dev")))?;
        let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::EMPTY_PATH;
        self.verdict(is_device, rustix::fs::statat(borrow(dir), path, flags).is_ok())
    }

    /// Runs a call that would make this change. As [`with_redirected`], but calls `end` with the
    /// verdict if the path is in the tree.
    ///
    /// # Safety
    /// `path` is null or a C string.
    #[inline]
    pub unsafe fn guard<R: ErrorValue>(
        self,
        (dir, path): (c_int, *const c_char),
        end: impl FnOnce(c_int) -> R,
        call: impl FnOnce(*const c_char) -> R,
    ) -> R {
        let guarded = |actual: *const c_char| {
            if self.is_harmless() || !crate::is_address(actual) {
                return call(actual);
            }
            // SAFETY: it is the caller's C string, or the one that stands for it.
            let text = unsafe { CStr::from_ptr(actual) };
            let may_be_ours =
                actual != path || (!text.to_bytes().starts_with(b"/") && inside::has_entered());
            match may_be_ours.then(|| self.judge(dir, text)).flatten() {
                Some(verdict) => end(verdict),
                None => call(actual),
            }
        };
        // SAFETY: the caller's promise.
        unsafe { with_redirected(dir, path, guarded) }
    }

    /// The change that a mode of `fopen` would make.
    ///
    /// # Safety
    /// `mode` is null or a C string.
    pub unsafe fn of_mode(mode: *const c_char) -> Self {
        // SAFETY: the caller's promise.
        let mode = if mode.is_null() { c"r" } else { unsafe { CStr::from_ptr(mode) } };
        Self::Opening(match mode.to_bytes() {
            [b'r', rest @ ..] if rest.contains(&b'+') => libc::O_RDWR,
            [b'w' | b'a', ..] => libc::O_WRONLY | libc::O_CREAT,
            _ => libc::O_RDONLY,
        })
    }
}

fn conclude(verdict: c_int) -> c_int {
    if verdict == 0 { 0 } else { ErrorValue::with_errno(verdict) }
}

/// Nests a guard around `$call` for each path, which starts from its directory if it has one.
macro_rules! guarded {
    ($change:expr, $call:expr,) => { $call };
    ($change:expr, $call:expr, [$path:ident] $($rest:tt)*) => {
        $change.guard((libc::AT_FDCWD, $path), conclude, |$path| guarded!($change, $call, $($rest)*))
    };
    ($change:expr, $call:expr, [$dir:ident $path:ident] $($rest:tt)*) => {
        $change.guard(($dir, $path), conclude, |$path| guarded!($change, $call, $($rest)*))
    };
}

/// Each line gives names, their parameters, the change, and the paths that it is made to.
macro_rules! changes {
    ($($($name:ident),+: $parameters:tt => $change:expr, $paths:tt;)+) => {
        $($(changes!(@hook $name $parameters $change, $paths);)+)+
    };
    (@hook $name:ident ($($parameter:ident: $type:ty),+) $change:expr, ($($paths:tt)+)) => {
        /// # Safety
        /// As for the libc function of this name.
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name($($parameter: $type),+) -> c_int {
            let Some(next) = next!($name as unsafe extern "C" fn($($type),+) -> c_int) else {
                return ErrorValue::with_errno(libc::ENOSYS);
            };
            // SAFETY: the caller's arguments are passed on, with one C string for another.
            unsafe { guarded!($change, next($($parameter),+), $($paths)+) }
        }
    };
}

type Path = *const c_char;

changes! {
    chmod, lchmod: (path: Path, mode: mode_t) => Change::Status, ([path]);
    fchmodat: (dir: c_int, path: Path, mode: mode_t, flags: c_int) => Change::Status, ([dir path]);
    chown, lchown: (path: Path, user: uid_t, group: gid_t) => Change::Status, ([path]);
    fchownat: (dir: c_int, path: Path, user: uid_t, group: gid_t, flags: c_int)
        => Change::Status, ([dir path]);
    utime, utimes, lutimes: (path: Path, times: Opaque) => Change::Status, ([path]);
    futimesat: (dir: c_int, path: Path, times: Opaque) => Change::Status, ([dir path]);
    utimensat: (dir: c_int, path: Path, times: Opaque, flags: c_int) => Change::Status, ([dir path]);

    setxattr, lsetxattr: (path: Path, name: Opaque, value: Opaque, size: usize, flags: c_int)
        => Change::Attribute, ([path]);
    removexattr, lremovexattr: (path: Path, name: Opaque) => Change::Attribute, ([path]);

    unlink, rmdir, remove: (path: Path) => Change::Removal, ([path]);
    unlinkat: (dir: c_int, path: Path, flags: c_int) => Change::Removal, ([dir path]);

    creat, creat64: (path: Path, mode: mode_t)
        => Change::Opening(libc::O_WRONLY | libc::O_CREAT), ([path]);
    truncate, truncate64: (path: Path, length: off_t) => Change::Opening(libc::O_WRONLY), ([path]);

    mkdir, mkfifo: (path: Path, mode: mode_t) => Change::Creation, ([path]);
    mkdirat, mkfifoat: (dir: c_int, path: Path, mode: mode_t) => Change::Creation, ([dir path]);
    mknod: (path: Path, mode: mode_t, device: dev_t) => Change::Creation, ([path]);
    mknodat: (dir: c_int, path: Path, mode: mode_t, device: dev_t) => Change::Creation, ([dir path]);
    symlink: (target: Path, path: Path) => Change::Creation, ([path]);
    symlinkat: (target: Path, dir: c_int, path: Path) => Change::Creation, ([dir path]);

    rename, link: (old: Path, new: Path) => Change::Move, ([old] [new]);
    renameat: (from: c_int, old: Path, to: c_int, new: Path) => Change::Move, ([from old] [to new]);
    renameat2, linkat: (from: c_int, old: Path, to: c_int, new: Path, flags: c_uint)
        => Change::Move, ([from old] [to new]);
}
