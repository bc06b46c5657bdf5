//! The path shim: shows programs the `/sys` and `/dev` entries of an adapter.
//!
//! The daemon writes a tree that mirrors the real paths. The hooks here put the tree's root before
//! any absolute path that belongs to an RDMA device; what is opened relative to such a directory
//! then needs no help. Other paths pass through with no lock and no allocation.
//!
//! Not seen: a relative path from outside (`cd /sys/class; ls infiniband`), our entries in a
//! listing of their real parent, glibc's `ftw` and `fts`, and system calls made without libc.

mod forward;
mod glob;
mod realpath;
mod redirect;

/// The value by which a libc function reports failure.
trait Failure {
    const FAILURE: Self;

    fn with_errno(code: libc::c_int) -> Self
    where
        Self: Sized,
    {
        crate::errno::fail(code, Self::FAILURE)
    }
}

impl Failure for libc::c_int {
    const FAILURE: Self = -1;
}

impl Failure for isize {
    const FAILURE: Self = -1;
}

impl<T> Failure for *mut T {
    const FAILURE: Self = std::ptr::null_mut();
}
