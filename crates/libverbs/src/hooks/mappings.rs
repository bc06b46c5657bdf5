//! Hooks on the calls that unmap, replace, move or empty pages.

use libc::{MAP_FAILED, c_int, c_void, off_t};

use super::freeze::{self, Freeze};
use super::pages;
use super::sharing;
use super::watch::{self, Watch};

type Map = unsafe extern "C" fn(*mut c_void, usize, c_int, c_int, c_int, off_t) -> *mut c_void;
type Remap = unsafe extern "C" fn(*mut c_void, usize, usize, c_int, ...) -> *mut c_void;
type Advise = unsafe extern "C" fn(*mut c_void, usize, c_int) -> c_int;

/// # Safety
/// As for libc's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn munmap(address: *mut c_void, length: usize) -> c_int {
    // SAFETY: the caller's arguments, unchanged.
    let unmap = || unsafe {
        match next!(munmap as unsafe extern "C" fn(*mut c_void, usize) -> c_int) {
            Some(next) => next(address, length),
            None => libc::syscall(libc::SYS_munmap, address, length) as c_int,
        }
    };
    if !watch::is_active() {
        return unmap();
    }
    watch::check_release(pages::named(address, length), "unmapped");
    // SAFETY: the call discards these pages.
    unsafe { freeze::discarding(&pages::named(address, length), unmap, |result| *result == 0) }
}

macro_rules! map_hooks {
    ($($name:ident),+) => {$(
        /// # Safety
        /// As for libc's.
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name(
            address: *mut c_void,
            length: usize,
            access: c_int,
            flags: c_int,
            file: c_int,
            offset: off_t,
        ) -> *mut c_void {
            // SAFETY: the caller's arguments, unchanged.
            let map = || unsafe {
                match next!($name as Map) {
                    Some(next) => next(address, length, access, flags, file, offset),
                    None => libc::syscall(libc::SYS_mmap, address, length, access, flags, file, offset) as _,
                }
            };
            let placement = flags & (libc::MAP_FIXED | libc::MAP_FIXED_NOREPLACE);
            if placement != libc::MAP_FIXED || !watch::is_active() {
                return map();
            }
            watch::check_release(pages::named(address, length), "mapped over");
            // SAFETY: the new mapping replaces these pages.
            unsafe { freeze::discarding(&pages::named(address, length), map, |to| *to != MAP_FAILED) }
        }
    )+};
}

map_hooks!(mmap, mmap64);

/// `target` is variadic in C, and arrives where a named argument would.
///
/// # Safety
/// As for libc's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mremap(
    address: *mut c_void,
    old_length: usize,
    new_length: usize,
    flags: c_int,
    target: *mut c_void,
) -> *mut c_void {
    // SAFETY: the caller's arguments, unchanged.
    let once = || unsafe {
        match next!(mremap as Remap) {
            Some(next) => next(address, old_length, new_length, flags, target),
            None => {
                libc::syscall(libc::SYS_mremap, address, old_length, new_length, flags, target) as _
            }
        }
    };
    let old = pages::named(address, old_length);
    let remap = || match once() {
        // SAFETY: the program is moving these pages.
        MAP_FAILED if crate::errno::get() == libc::EFAULT && unsafe { sharing::mend(&old) } => {
            once()
        }
        result => result,
    };
    if !watch::is_active() || new_length == 0 {
        return remap();
    }
    let staying = pages::named(address, old_length.min(new_length));
    let cut_off = staying.end..old.end;
    let replaced =
        pages::named(target, if flags & libc::MREMAP_FIXED == 0 { 0 } else { new_length });
    if pages::common(&old, &replaced).is_some() {
        // The kernel refuses this.
        return remap();
    }
    watch::check_release(cut_off.clone(), "unmapped");
    let Some(mut freeze) = Freeze::begin(&[&old, &replaced]) else { return remap() };
    // SAFETY: the call discards both ranges.
    unsafe {
        freeze.take(&cut_off);
        freeze.take(&replaced);
    }
    let result = remap();
    if result != MAP_FAILED {
        freeze.gone(&cut_off);
        freeze.gone(&replaced);
        freeze.moved(&staying, result as usize);
    }
    result
}

/// # Safety
/// As for libc's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn madvise(address: *mut c_void, length: usize, advice: c_int) -> c_int {
    // SAFETY: the caller's arguments, unchanged.
    let advise = || unsafe {
        match next!(madvise as Advise) {
            Some(next) => next(address, length, advice),
            None => libc::syscall(libc::SYS_madvise, address, length, advice) as c_int,
        }
    };
    let pages = pages::named(address, length);
    match advice {
        libc::MADV_WIPEONFORK => sharing::wiping_on_fork(&pages),
        // These would act on shared pages as they never do on private ones.
        libc::MADV_REMOVE | libc::MADV_DOFORK => sharing::withdraw(&pages),
        _ => {}
    }
    if !watch::is_active() {
        return advise();
    }
    match advice {
        // The kernel refuses this, but would not once the pages had been moved.
        libc::MADV_DONTNEED if Watch::over(&pages).is_some() && pages::any_locked(&pages) => {
            advise()
        }
        libc::MADV_DONTNEED | libc::MADV_DONTNEED_LOCKED => {
            // ENOMEM reports a hole, but the advice has been followed around it.
            let followed = |result: &c_int| *result == 0 || crate::errno::get() == libc::ENOMEM;
            // SAFETY: the call discards these pages.
            unsafe { freeze::discarding(&pages, advise, followed) }
        }
        // The kernel may reclaim such pages or not, and never does while they are pinned.
        libc::MADV_FREE if Watch::over(&pages).is_some() => 0,
        _ => advise(),
    }
}
