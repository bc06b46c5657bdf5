//! Hooks on libc that show a program an adapter's `/sys` and `/dev` entries, and RDMA netlink.
//!
//! The daemon writes a tree that mirrors the real paths. Its entries are *grafted* onto a few real
//! directories: the hooks here put the tree's root before any path that leads through such an entry,
//! and add the entries to those directories' listings. What is opened relative to a directory in the
//! tree then needs no help. Other paths pass through with no lock and no allocation.
//!
//! Not seen: system calls made without libc.
//!
//! The library that links this crate defines a [`Host`].

#[macro_use]
extern crate softib_preload;

mod changes;
mod counters;
mod forward;
mod glob;
mod grafts;
mod host;
mod inside;
mod interfaces;
mod issm;
mod listing;
mod netlink;
mod realpath;
mod redirect;
mod sdp_reports;
mod tree;
mod walks;

pub use host::Host;
pub use issm::ISSM_PATH;

/// Nothing is mapped in the first page. Such a path is left to libc, which gives `EFAULT`.
#[inline]
fn is_address(path: *const libc::c_char) -> bool {
    path.addr() >= 4096
}

/// The value by which a libc function reports failure.
trait ErrorValue {
    const FAILURE: Self;

    fn with_errno(code: libc::c_int) -> Self
    where
        Self: Sized,
    {
        softib_preload::errno::fail(code, Self::FAILURE)
    }
}

impl ErrorValue for libc::c_int {
    const FAILURE: Self = -1;
}

impl ErrorValue for isize {
    const FAILURE: Self = -1;
}

impl<T> ErrorValue for *mut T {
    const FAILURE: Self = std::ptr::null_mut();
}
