//! The verbs that act on a device.

use std::ffi::CStr;

/// The directory that holds this node's view of `/sys` and `/dev`.
pub fn sysfs_root() -> Option<&'static CStr> {
    // SAFETY: the name is a C string.
    let root = unsafe { libc::getenv(c"SOFTIB_SYSFS_ROOT".as_ptr()) };
    // SAFETY: glibc never frees the strings of the environment.
    (!root.is_null()).then(|| unsafe { CStr::from_ptr(root) })
}
