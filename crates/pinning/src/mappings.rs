//! Hooks on the calls that unmap, replace, move or empty pages.
//!
//! Each export hands its call to a function that `syscall` uses as well. `patchable.c` gives
//! the exports their names.

use libc::{MAP_FAILED, c_int, c_void, intptr_t, off_t};
use softib_preload::errno;

use crate::freeze::{self, Freeze};
use crate::maps::{self, Detail};
use crate::pages::Pages;
use crate::watch::{self, Watch};
use crate::{glibc, pages, sharing, trimming};

/// From Linux 6.13. It empties the pages.
const MADV_GUARD_INSTALL: c_int = 102;

type Map = unsafe extern "C" fn(*mut c_void, usize, c_int, c_int, c_int, off_t) -> *mut c_void;
type Remap = unsafe extern "C" fn(*mut c_void, usize, usize, c_int, ...) -> *mut c_void;
type Advise = unsafe extern "C" fn(*mut c_void, usize, c_int) -> c_int;

/// # Safety
/// As for libc's.
#[unsafe(export_name = "__wrap_munmap")]
pub unsafe extern "C" fn munmap(address: *mut c_void, length: usize) -> c_int {
    // SAFETY: the caller's arguments, unchanged.
    let unmap = || unsafe {
        match next!(munmap as unsafe extern "C" fn(*mut c_void, usize) -> c_int) {
            Some(next) => next(address, length),
            None => libc::syscall(libc::SYS_munmap, address, length) as c_int,
        }
    };
    // SAFETY: that is the call.
    unsafe { unmapping(address, length, unmap) }
}

/// Runs a `munmap`, and keeps the pages that keys use.
///
/// # Safety
/// `unmap` is a `munmap` with these arguments.
#[inline]
pub unsafe fn unmapping(
    address: *mut c_void,
    length: usize,
    unmap: impl FnOnce() -> c_int,
) -> c_int {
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
        #[unsafe(export_name = concat!("__wrap_", stringify!($name)))]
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
            // SAFETY: that is the call.
            unsafe { mapping(address, length, flags, map) }
        }
    )+};
}

map_hooks!(mmap, mmap64);

/// Runs an `mmap`, and keeps the registered pages that it replaces.
///
/// # Safety
/// `map` is an `mmap` with these arguments.
#[inline]
pub unsafe fn mapping(
    address: *mut c_void,
    length: usize,
    flags: c_int,
    map: impl FnOnce() -> *mut c_void,
) -> *mut c_void {
    let placement = flags & (libc::MAP_FIXED | libc::MAP_FIXED_NOREPLACE);
    if placement != libc::MAP_FIXED || !watch::is_active() {
        return map();
    }
    watch::check_release(pages::named(address, length), "mapped over");
    // SAFETY: the new mapping replaces these pages.
    unsafe { freeze::discarding(&pages::named(address, length), map, |to| *to != MAP_FAILED) }
}

/// `target` is variadic in C, and arrives where a named argument would.
///
/// # Safety
/// As for libc's.
#[unsafe(export_name = "__wrap_mremap")]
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
    // SAFETY: that is the call.
    unsafe { remapping(address, old_length, new_length, flags, target, once) }
}

/// Runs an `mremap`, and has keys follow or keep their pages.
///
/// # Safety
/// `once` is an `mremap` with these arguments.
pub unsafe fn remapping(
    address: *mut c_void,
    old_length: usize,
    new_length: usize,
    flags: c_int,
    target: *mut c_void,
    once: impl Fn() -> *mut c_void,
) -> *mut c_void {
    let old = pages::named(address, old_length);
    let remap = || match once() {
        // SAFETY: the program is moving these pages.
        MAP_FAILED if errno::get() == libc::EFAULT && unsafe { sharing::mend(&old) } => once(),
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
#[unsafe(export_name = "__wrap_madvise")]
pub unsafe extern "C" fn madvise(address: *mut c_void, length: usize, advice: c_int) -> c_int {
    // SAFETY: the caller's arguments, unchanged.
    let advise = || unsafe {
        match next!(madvise as Advise) {
            Some(next) => next(address, length, advice),
            None => libc::syscall(libc::SYS_madvise, address, length, advice) as c_int,
        }
    };
    // SAFETY: that is the call.
    unsafe { advising(address, length, advice, advise) }
}

/// Runs a `madvise`, and keeps the registered pages that it empties.
///
/// # Safety
/// `advise` is a `madvise` with these arguments.
pub unsafe fn advising(
    address: *mut c_void,
    length: usize,
    advice: c_int,
    advise: impl FnOnce() -> c_int,
) -> c_int {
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
    // ENOMEM reports a hole, but the advice has been followed around it.
    let followed = |result: &c_int| *result == 0 || errno::get() == libc::ENOMEM;
    match advice {
        // The kernel refuses this, but would not once the pages had been moved.
        libc::MADV_DONTNEED | MADV_GUARD_INSTALL
            if Watch::over(&pages).is_some() && pages::any_locked(&pages) =>
        {
            advise()
        }
        // SAFETY: that is what the call does.
        libc::MADV_DONTNEED | libc::MADV_DONTNEED_LOCKED => unsafe {
            discarding_private(&pages, advise, followed)
        },
        // SAFETY: the call discards these pages.
        MADV_GUARD_INSTALL => unsafe { freeze::discarding(&pages, advise, followed) },
        libc::MADV_REMOVE => freeze::erasing(&pages, advise, followed),
        // The kernel may reclaim such pages or not, and never does while they are pinned.
        libc::MADV_FREE if Watch::over(&pages).is_some() => 0,
        _ => advise(),
    }
}

/// # Safety
/// `advise` discards the private pages among `pages`, and leaves shared ones their contents.
unsafe fn discarding_private(
    pages: &Pages,
    advise: impl FnOnce() -> c_int,
    followed: impl FnOnce(&c_int) -> bool,
) -> c_int {
    if Watch::over(pages).is_none() {
        return advise();
    }
    // Those that we have shared are private to the program.
    sharing::withdraw(pages);
    let mappings = errno::preserved(|| maps::within(pages, Detail::Plain)).unwrap_or_default();
    if !mappings.iter().any(|mapping| mapping.is_shared) {
        // SAFETY: the caller's promise.
        return unsafe { freeze::discarding(pages, advise, followed) };
    }
    let private: Vec<_> = mappings.iter().filter(|it| !it.is_shared).map(|it| &it.pages).collect();
    let Some(mut freeze) = Freeze::begin(&private) else { return advise() };
    for pages in &private {
        // SAFETY: the caller's promise.
        unsafe { freeze.take(pages) };
    }
    let result = advise();
    if followed(&result) {
        for pages in &private {
            freeze.gone(pages);
        }
    }
    result
}

/// # Safety
/// As for libc's.
#[unsafe(export_name = "__wrap_brk")]
pub unsafe extern "C" fn brk(end: *mut c_void) -> c_int {
    let Some(next) = next!(brk as unsafe extern "C" fn(*mut c_void) -> c_int) else {
        return errno::fail(libc::ENOMEM, -1);
    };
    // SAFETY: the caller's argument, unchanged.
    unsafe { moving_break(end.addr(), || next(end)) }
}

/// # Safety
/// As for libc's.
#[unsafe(export_name = "__wrap_sbrk")]
pub unsafe extern "C" fn sbrk(change: intptr_t) -> *mut c_void {
    let Some(next) = next!(sbrk as unsafe extern "C" fn(intptr_t) -> *mut c_void) else {
        return errno::fail(libc::ENOMEM, MAP_FAILED);
    };
    let end = if change < 0 { glibc::heap_end().saturating_add_signed(change) } else { 0 };
    // SAFETY: the caller's argument, unchanged.
    let old_end = unsafe { moving_break(end, || next(change)) };
    if change < 0 && old_end != MAP_FAILED && watch::is_active() {
        trimming::tell_caches(&(pages::round_up(end)..pages::round_up(old_end.addr())));
    }
    old_end
}

/// Runs a `brk` or `sbrk`, and keeps the registered pages that it gives back.
///
/// # Safety
/// `call` moves the end of the data segment to `end`, or if that is 0 does not lower it.
pub unsafe fn moving_break<T>(end: usize, call: impl FnOnce() -> T) -> T {
    if end == 0 || !watch::is_active() {
        return call();
    }
    // SAFETY: with 0 it only tells where the segment ends. libc knows only of its own calls.
    let present = || unsafe { libc::syscall(libc::SYS_brk, 0usize) } as usize;
    // The kernel refuses an end outside the segment, so nothing may be moved beforehand.
    freeze::erasing(&(pages::round_up(end)..pages::round_up(present())), call, |_| present() == end)
}
