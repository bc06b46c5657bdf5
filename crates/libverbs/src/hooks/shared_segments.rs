//! The hook on detaching System V shared memory.

use libc::{c_int, c_void};

use super::maps::{self, Detail};
use super::pages::{self, Pages};
use super::{freeze, watch};
use crate::errno;

/// # Safety
/// As for libc's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn shmdt(address: *const c_void) -> c_int {
    if watch::is_active() {
        for pages in errno::preserved(|| attached_at(address as usize)) {
            // SAFETY: the call is about to unmap them.
            unsafe { freeze::set_aside(&pages) };
        }
    }
    // SAFETY: the caller's promise.
    unsafe {
        match next!(shmdt as unsafe extern "C" fn(*const c_void) -> c_int) {
            Some(next) => next(address),
            None => libc::syscall(libc::SYS_shmdt, address) as c_int,
        }
    }
}

/// What is left of the segment that was attached at `address`.
/// Nothing but the list of mappings tells how large it is.
fn attached_at(address: usize) -> Vec<Pages> {
    let mut segment = None;
    let mappings = maps::within(&pages::ALL, Detail::Plain).unwrap_or_default();
    let parts = mappings.into_iter().filter(|mapping| {
        mapping.name.starts_with("/SYSV")
            && mapping.pages.start.checked_sub(address) == Some(mapping.offset as usize)
            && *segment.get_or_insert(mapping.file) == mapping.file
    });
    parts.map(|mapping| mapping.pages).collect()
}
