//! Registered pages of a library that `dlclose` unmaps.
//!
//! Its destructors may still use their keys, so the pages are saved by the last of those: the
//! call of `__cxa_finalize` that the compiler adds.

use std::cell::Cell;

use libc::{c_int, c_void, dl_phdr_info};

use crate::freeze::Freeze;
use crate::pages::{self, Pages};
use crate::watch;

thread_local! {
    static IS_UNLOADING: Cell<bool> = const { Cell::new(false) };
}

/// # Safety
/// As for libc's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlclose(handle: *mut c_void) -> c_int {
    let Some(next) = next!(dlclose as unsafe extern "C" fn(*mut c_void) -> c_int) else {
        return -1;
    };
    let before = IS_UNLOADING.replace(true);
    // SAFETY: the caller's promise.
    let result = unsafe { next(handle) };
    IS_UNLOADING.set(before);
    result
}

/// # Safety
/// As for libc's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn __cxa_finalize(within_library: *mut c_void) {
    if let Some(next) = next!(__cxa_finalize as unsafe extern "C" fn(*mut c_void)) {
        // SAFETY: the caller's promise.
        unsafe { next(within_library) };
    }
    if watch::is_active() && IS_UNLOADING.get() {
        let pages = library_around(within_library.addr());
        if let Some(mut freeze) = Freeze::begin(&[&pages]) {
            freeze.copy(&pages);
            freeze.gone(&pages);
        }
    }
}

/// Empty if there is none.
fn library_around(address: usize) -> Pages {
    unsafe extern "C" fn visit(info: *mut dl_phdr_info, _: usize, search: *mut c_void) -> c_int {
        // SAFETY: the loader describes a library, and passes on our pointer.
        let (base, headers, search) = unsafe {
            let headers = std::slice::from_raw_parts((*info).dlpi_phdr, (*info).dlpi_phnum.into());
            ((*info).dlpi_addr, headers, &mut *search.cast::<Pages>())
        };
        let loaded = headers.iter().filter(|header| header.p_type == libc::PT_LOAD);
        let segments = loaded.map(|header| {
            pages::touched(base.wrapping_add(header.p_vaddr) as usize, header.p_memsz as usize)
        });
        let whole = segments.reduce(|first, later| first.start..later.end);
        whole
            .filter(|whole| whole.contains(&search.start))
            .map(|whole| *search = whole)
            .is_some()
            .into()
    }
    let mut search = address..address;
    // SAFETY: `visit` takes the pointer for what it is.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut search).cast()) };
    search
}
