//! Hooks on the allocator, for the pages that glibc gives back. Other allocators come through
//! `munmap` and `madvise`, and glibc's `reallocarray` comes through `realloc`.
//!
//! A freed block whose pages stay in the heap is left alone: on an adapter, too, its key then
//! reaches whatever is allocated there next, and registration caches rely on that.

use std::ptr;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use libc::{c_int, c_void};

use super::freeze::Freeze;
use super::glibc::{self, Chunk};
use super::pages::{self, Pages};
use super::watch;
use crate::{errno, scrutiny};

type Free = unsafe extern "C" fn(*mut c_void);
type Realloc = unsafe extern "C" fn(*mut c_void, usize) -> *mut c_void;

/// The most free space that the top of the heap is known to hold without being trimmed. It starts
/// at glibc's default, and spares a program that has turned trimming off a copy at each `free`.
static UNTRIMMED: AtomicUsize = AtomicUsize::new(128 << 10);

/// # Safety
/// As for libc's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn free(block: *mut c_void) {
    // The look-up itself may free something, which is then leaked.
    let Some(next) = next!(free as Free) else { return };
    // SAFETY: the caller's promise.
    unsafe { if watch::is_active() { free_watched(block, next) } else { next(block) } }
}

#[inline(never)]
unsafe fn free_watched(block: *mut c_void, next: Free) {
    // SAFETY: the caller's promise.
    let free = || unsafe { next(block) };
    // SAFETY: the caller's promise.
    unsafe { check_block(block, "freed") };
    if block.is_null() || !glibc::is_in_use() {
        return free();
    }
    // SAFETY: the caller's promise.
    unsafe { releasing(Chunk::of(block), free) }
}

/// # Safety
/// `block` is null or allocated.
#[inline(always)]
unsafe fn check_block(block: *mut c_void, what: &str) {
    if scrutiny::is_checking() && !block.is_null() {
        // SAFETY: the caller's promise.
        let size = unsafe { glibc::usable_size(block) };
        super::check_release(block.addr()..block.addr() + size, what);
    }
}

/// # Safety
/// `free` frees the chunk.
#[inline(always)]
unsafe fn releasing<T>(chunk: Chunk, free: impl FnOnce() -> T) -> T {
    if let Some(mapping) = chunk.mapping() {
        // SAFETY: the caller's promise.
        unsafe { releasing_mapped(chunk, &mapping, free) }
    } else if let Some(top) = chunk.top_of_heap().filter(|top| top.len() > UNTRIMMED.load(Relaxed))
    {
        expecting_trim(&top, free)
    } else {
        noticing_trim(free)
    }
}

/// # Safety
/// `free` frees the block that has this mapping.
#[cold]
unsafe fn releasing_mapped<T>(chunk: Chunk, mapping: &Pages, free: impl FnOnce() -> T) -> T {
    if let Some(mut freeze) = Freeze::begin(&[mapping]) {
        // glibc has yet to read the header.
        let past_header = pages::round_up(chunk.block());
        freeze.copy(&(mapping.start..past_header));
        // SAFETY: the caller's promise.
        unsafe { freeze.take(&(past_header..mapping.end)) };
        freeze.gone(mapping);
    }
    free()
}

/// Saves the registered pages in `top`, in case `call` trims them.
#[cold]
fn expecting_trim<T>(top: &Pages, call: impl FnOnce() -> T) -> T {
    // What is free below the block may go with it.
    noticing_trim(|| {
        let mut freeze = Freeze::begin(&[top]);
        if let Some(freeze) = &mut freeze {
            freeze.copy(top);
        }
        let result = call();
        let trimmed = pages::round_up(glibc::heap_end())..top.end;
        if trimmed.is_empty() {
            UNTRIMMED.fetch_max(top.len(), Relaxed);
        } else if let Some(freeze) = &mut freeze {
            freeze.gone(&trimmed);
        }
        result
    })
}

/// Any call can trim blocks that were freed earlier. Their contents are then lost.
#[inline(always)]
fn noticing_trim<T>(call: impl FnOnce() -> T) -> T {
    let end = glibc::heap_end();
    let result = call();
    if glibc::heap_end() < end {
        replace_trimmed(end);
    }
    result
}

#[cold]
fn replace_trimmed(old_end: usize) {
    let beyond_heap = || pages::round_up(glibc::heap_end())..pages::round_up(old_end);
    if let Some(mut freeze) = Freeze::begin(&[&beyond_heap()]) {
        // Measured again: another thread may have grown the heap and registered the new pages.
        freeze.gone(&beyond_heap());
    }
}

/// # Safety
/// As for libc's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn realloc(block: *mut c_void, size: usize) -> *mut c_void {
    let Some(next) = next!(realloc as Realloc) else {
        return errno::fail(libc::ENOMEM, ptr::null_mut());
    };
    // SAFETY: the caller's promise.
    let realloc = || unsafe { next(block, size) };
    if watch::is_active() {
        // SAFETY: the caller's promise.
        unsafe { check_block(block, "reallocated") };
    }
    if !watch::is_active() || block.is_null() || !glibc::is_in_use() {
        return realloc();
    }
    // SAFETY: the caller's promise. With a size of 0, glibc frees the block.
    unsafe {
        let chunk = Chunk::of(block);
        match chunk.mapping() {
            _ if size == 0 => releasing(chunk, realloc),
            Some(mapping) => resizing_mapped(chunk.block(), &mapping, size, realloc),
            None => noticing_trim(realloc),
        }
    }
}

/// glibc resizes such a block with `mremap`, or failing that copies and unmaps it.
///
/// # Safety
/// `realloc` returns null or a block of glibc's.
#[cold]
unsafe fn resizing_mapped(
    block: usize,
    old: &Pages,
    size: usize,
    realloc: impl FnOnce() -> *mut c_void,
) -> *mut c_void {
    let Some(mut freeze) = Freeze::begin(&[old]) else { return realloc() };
    freeze.copy(&(pages::round_up(block.saturating_add(size))..old.end));
    let result = realloc();
    if !result.is_null() {
        // SAFETY: the caller's promise.
        let new = unsafe { Chunk::of(result) }.mapping();
        let new =
            new.filter(|new| result as usize - new.start == block - old.start).unwrap_or(0..0);
        let cut = old.start + old.len().min(new.len());
        freeze.gone(&(cut..old.end));
        freeze.moved(&(old.start..cut), new.start);
    }
    result
}

/// # Safety
/// As for libc's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn malloc_trim(padding: usize) -> c_int {
    let Some(next) = next!(malloc_trim as unsafe extern "C" fn(usize) -> c_int) else { return 0 };
    // SAFETY: the caller's promise.
    noticing_trim(|| unsafe { next(padding) })
}
