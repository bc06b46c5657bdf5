//! What we know of glibc's allocator, which gives pages back without calling any hook.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use super::pages::{self, Pages};

const WORD: usize = size_of::<usize>();
const HEADER: usize = 2 * WORD;
const IS_MAPPED: usize = 2;
const IN_THREAD_ARENA: usize = 4;
const FLAGS: usize = 7;
/// Smaller blocks go to a cache, or are not worth looking at.
const SMALL: usize = 4096;

static IN_USE: AtomicBool = AtomicBool::new(false);
/// Whether the allocator, whichever it is, has a `malloc_usable_size` of its own.
static HAS_SIZES: AtomicBool = AtomicBool::new(false);

unsafe extern "C" {
    safe static __curbrk: AtomicUsize;
}

/// Whether the `free` behind ours is glibc's. Known from the first registration on.
#[inline]
pub fn is_in_use() -> bool {
    IN_USE.load(Relaxed)
}

pub fn detect() {
    let (Some(malloc), Some(usable_size), Some(free)) = (
        next!(malloc as unsafe extern "C" fn(usize) -> *mut c_void),
        next!(malloc_usable_size as unsafe extern "C" fn(*mut c_void) -> usize),
        next!(free as unsafe extern "C" fn(*mut c_void)),
    ) else {
        return;
    };
    let libc = library_of(libc::gnu_get_libc_version as _);
    HAS_SIZES.store(library_of(usable_size as _) == library_of(free as _), Relaxed);
    if [malloc as _, usable_size as _, free as _].map(library_of) == [libc; 3] {
        // SAFETY: the block is used with its own allocator, and freed once.
        unsafe {
            // Valgrind replaces the functions where they stand, but rounds no size up.
            let block = malloc(1);
            IN_USE.store(usable_size(block) > 1, Relaxed);
            free(block);
        }
    }
}

/// 1 if the allocator does not tell.
///
/// # Safety
/// `block` is allocated.
pub unsafe fn usable_size(block: *mut c_void) -> usize {
    let usable_size = next!(malloc_usable_size as unsafe extern "C" fn(*mut c_void) -> usize);
    // SAFETY: the caller's promise, and the function is of the block's allocator.
    usable_size.filter(|_| HAS_SIZES.load(Relaxed)).map_or(1, |size| unsafe { size(block) })
}

fn library_of(address: *const c_void) -> Option<*mut c_void> {
    let mut info = MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: `dladdr` takes any address, and has filled `info` if it succeeds.
    unsafe { (libc::dladdr(address, info.as_mut_ptr()) != 0).then(|| info.assume_init().dli_fbase) }
}

/// Where the main heap ends. A trim lowers it.
#[inline]
pub fn heap_end() -> usize {
    __curbrk.load(Relaxed)
}

/// The header of an allocated block.
#[derive(Clone, Copy)]
pub struct Chunk {
    start: usize,
    size_and_flags: usize,
}

impl Chunk {
    /// # Safety
    /// `block` is allocated, by glibc, and stays so while the result's methods are called.
    #[inline]
    pub unsafe fn of(block: *mut c_void) -> Self {
        let start = block as usize - HEADER;
        // SAFETY: the caller's promise.
        Self { start, size_and_flags: unsafe { word_at(start + WORD) } }
    }

    pub fn block(self) -> usize {
        self.start + HEADER
    }

    #[inline]
    fn end(self) -> usize {
        self.start.wrapping_add(self.size_and_flags & !FLAGS)
    }

    /// The block's mapping, if it has one to itself.
    #[inline]
    pub fn mapping(self) -> Option<Pages> {
        (self.size_and_flags & IS_MAPPED != 0).then(|| {
            // SAFETY: the header's first word, which here counts the padding before it.
            self.start.wrapping_sub(unsafe { word_at(self.start) })..self.end()
        })
    }

    /// From the block to the end of the main heap, if only free space lies between.
    #[inline]
    pub fn top_of_heap(self) -> Option<Pages> {
        if self.size_and_flags & (IS_MAPPED | IN_THREAD_ARENA) != 0 || self.size_and_flags < SMALL {
            return None;
        }
        // SAFETY: in a heap, a header always follows an allocated block.
        let following = unsafe { word_at(self.end() + WORD) } & !FLAGS;
        let end = self.end().wrapping_add(following);
        (end == heap_end()).then(|| pages::round_up(self.start)..pages::round_up(end))
    }
}

/// # Safety
/// `address` is aligned and mapped.
unsafe fn word_at(address: usize) -> usize {
    // SAFETY: the caller's promise. Other threads change headers, a word at a time.
    unsafe { AtomicUsize::from_ptr(address as *mut usize) }.load(Relaxed)
}
