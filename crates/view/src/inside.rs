//! Tells whether a directory is in a tree, which a process may have entered or inherited.

use std::io::Write;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use libc::c_int;
use rustix::fs::{CWD, Mode, OFlags};

use crate::grafts::borrow;
use crate::redirect::PATH_MAX;

const UNKNOWN: u8 = 0;
const OUTSIDE: u8 = 1;
const ENTERED: u8 = 2;
/// Spares most processes any system call for their relative paths.
static STATE: AtomicU8 = AtomicU8::new(UNKNOWN);

pub fn set_entered(has_entered: bool) {
    STATE.store(if has_entered { ENTERED } else { OUTSIDE }, Relaxed);
}

/// Whether a relative path of this process may start in a tree.
pub fn has_entered() -> bool {
    if STATE.load(Relaxed) == UNKNOWN {
        let found = examine(libc::AT_FDCWD, b".", |_| Some(ENTERED)).unwrap_or(OUTSIDE);
        let _ = STATE.compare_exchange(UNKNOWN, found, Relaxed, Relaxed);
    }
    STATE.load(Relaxed) == ENTERED
}

/// The length of the tree's root in a path without links that leads into a tree.
pub fn root_length(path: &[u8]) -> Option<usize> {
    let (mut home, mut view, mut start): (&[u8], &[u8], usize) = (b"", b"", 0);
    for name in path.split(|byte| *byte == b'/') {
        if home.starts_with(b"softib-")
            && view.starts_with(b"view-")
            && matches!(name, b"sys" | b"dev")
        {
            return Some(start - 1);
        }
        home = view;
        view = name;
        start = start + name.len() + 1;
    }
    None
}

/// Opens a directory without the hooks, and without the heap, as a hook may run in a signal
/// handler.
pub fn open_directory(dir: c_int, path: &[u8]) -> Option<OwnedFd> {
    let mut copy = [0; PATH_MAX];
    copy.get_mut(..path.len())?.copy_from_slice(path);
    let path = std::ffi::CStr::from_bytes_until_nul(&copy).ok()?;
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    rustix::fs::openat(borrow(dir), path, flags, Mode::empty()).ok()
}

/// If the directory at `path` is in a tree, calls `look` with the path that programs know it by.
pub fn examine<R>(dir: c_int, path: &[u8], look: impl FnOnce(&[u8]) -> Option<R>) -> Option<R> {
    resolve(dir, path, |real| look(&real[root_length(real)?..]))
}

/// Calls `look` with the kernel's name for the directory at `path`.
#[cold]
#[inline(never)]
pub fn resolve<R>(dir: c_int, path: &[u8], look: impl FnOnce(&[u8]) -> Option<R>) -> Option<R> {
    let directory = open_directory(dir, path)?;
    let mut link = [0; 40];
    let mut target = [0; PATH_MAX];
    write!(&mut link[..], "/proc/thread-self/fd/{}", directory.as_raw_fd()).ok()?;
    let link = std::ffi::CStr::from_bytes_until_nul(&link).ok()?;
    let length = rustix::fs::readlinkat_raw(CWD, link, &mut target[..]).ok()?;
    look(&target[..length])
}
