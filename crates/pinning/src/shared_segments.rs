//! The hooks on attaching and detaching System V shared memory. `patchable.c` exports them.

use std::mem::MaybeUninit;

use libc::{MAP_FAILED, c_int, c_void};
use softib_preload::errno;

use crate::maps::{self, Detail};
use crate::pages::{self, Pages};
use crate::{freeze, watch};

/// # Safety
/// As for libc's.
#[unsafe(export_name = "__wrap_shmdt")]
pub unsafe extern "C" fn shmdt(address: *const c_void) -> c_int {
    // SAFETY: the caller's argument, unchanged.
    unsafe {
        detaching(address, || match next!(shmdt as unsafe extern "C" fn(*const c_void) -> c_int) {
            Some(next) => next(address),
            None => libc::syscall(libc::SYS_shmdt, address) as c_int,
        })
    }
}

/// Runs a `shmdt`, and keeps the pages that keys use.
///
/// # Safety
/// `detach` is a `shmdt` of this address.
pub unsafe fn detaching(address: *const c_void, detach: impl FnOnce() -> c_int) -> c_int {
    if watch::is_active() {
        for pages in errno::preserved(|| attached_at(address as usize)) {
            // SAFETY: the call is about to unmap them.
            unsafe { freeze::set_aside(&pages) };
        }
    }
    detach()
}

/// # Safety
/// As for libc's.
#[unsafe(export_name = "__wrap_shmat")]
pub unsafe extern "C" fn shmat(id: c_int, address: *const c_void, flags: c_int) -> *mut c_void {
    type Attach = unsafe extern "C" fn(c_int, *const c_void, c_int) -> *mut c_void;
    // SAFETY: the caller's arguments, unchanged.
    unsafe {
        attaching(id, address, flags, || match next!(shmat as Attach) {
            Some(next) => next(id, address, flags),
            None => libc::syscall(libc::SYS_shmat, id, address, flags) as _,
        })
    }
}

/// Runs a `shmat`, and keeps the registered pages that it replaces.
///
/// # Safety
/// `attach` is a `shmat` with these arguments.
pub unsafe fn attaching(
    id: c_int,
    address: *const c_void,
    flags: c_int,
    attach: impl FnOnce() -> *mut c_void,
) -> *mut c_void {
    if flags & libc::SHM_REMAP == 0 || !watch::is_active() {
        return attach();
    }
    let mut status = MaybeUninit::<libc::shmid_ds>::zeroed();
    // SAFETY: zeros are a status, of a segment without pages.
    let length = errno::preserved(|| unsafe {
        libc::shmctl(id, libc::IPC_STAT, status.as_mut_ptr());
        status.assume_init().shm_segsz
    });
    let replaced = pages::touched(pages::round_down(address.addr()), length);
    // SAFETY: the segment replaces these pages.
    unsafe { freeze::discarding(&replaced, attach, |to| *to != MAP_FAILED) }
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
