//! What we know of glibc's allocator, which gives pages back without calling any hook.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use crate::exposed::Keeper;
use crate::pages::Pages;
use crate::{aside, trimming};

const WORD: usize = size_of::<usize>();
const HEADER: usize = 2 * WORD;
const PREVIOUS_IN_USE: usize = 1;
const IS_MAPPED: usize = 2;
const IN_THREAD_ARENA: usize = 4;
const FLAGS: usize = 7;
/// Chunks up to this size may go to their thread's cache.
pub const LARGEST_CACHED: usize = 1040;
/// A `free` that leaves less in one piece does not trim.
const LEAST_TRIMMING: usize = 64 << 10;
/// The size and alignment of the heaps of a thread's arena. Each starts with the addresses of the
/// arena and of the previous heap, and its own present size.
const THREAD_HEAP: usize = 64 << 20;
/// More than such a heap's header, or the marks at the end of a full one.
const MARGIN: usize = 64;

static IN_USE: AtomicBool = AtomicBool::new(false);
/// Whether the allocator, whichever it is, has a `malloc_usable_size` of its own.
static HAS_SIZES: AtomicBool = AtomicBool::new(false);
/// Huge pages give threads' heaps another size.
static KNOWS_THREAD_HEAPS: AtomicBool = AtomicBool::new(false);

unsafe extern "C" {
    safe static __curbrk: AtomicUsize;
}

/// Whether the `free` behind ours is glibc's. Known from the first registration on.
#[inline]
pub fn is_in_use() -> bool {
    IN_USE.load(Relaxed)
}

/// Learns how glibc's allocator is set up in this process.
pub fn detect() {
    let tunables = std::env::var("GLIBC_TUNABLES").unwrap_or_default();
    KNOWS_THREAD_HEAPS.store(
        !tunables.contains("malloc.hugetlb=") || tunables.contains("malloc.hugetlb=1"),
        Relaxed,
    );
    if tunables.contains("malloc.top_pad") || std::env::var_os("MALLOC_TOP_PAD_").is_some() {
        trimming::note_option(libc::M_TOP_PAD, 0);
    }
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
    match usable_size {
        // SAFETY: the caller's promise, and the function is of the block's allocator.
        Some(size) if HAS_SIZES.load(Relaxed) => unsafe { size(block) },
        _ => 1,
    }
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

pub fn may_be_in_heap(bytes: &Range<usize>) -> bool {
    bytes.end <= heap_end() || bytes.len() < THREAD_HEAP
}

/// Whether `address` may be in a heap. False only if it is in none. Slower than [`may_be_in_heap`].
pub fn is_in_heap(address: usize) -> bool {
    let start = address & !(THREAD_HEAP - 1);
    let has_it = |size| size <= THREAD_HEAP && address - start < size;
    address < heap_end()
        || !KNOWS_THREAD_HEAPS.load(Relaxed)
        || aside::peek(start + 2 * WORD).is_some_and(has_it)
}

/// Empties the fast bins of all arenas, and keeps them from being filled again.
pub fn close_fast_bins() {
    // SAFETY: neither has preconditions. Only a trim visits every arena; this one leaves each top.
    unsafe {
        libc::mallopt(libc::M_MXFAST, 0);
        libc::malloc_trim(isize::MAX as usize);
    }
}

/// Whether these bytes are one chunk. Nothing need keep them mapped.
pub fn is_chunk_now(bytes: &Range<usize>) -> bool {
    aside::peek(bytes.start + WORD).is_some_and(|size| size & !FLAGS == bytes.len())
}

/// One of glibc's heaps.
#[derive(Clone, Copy)]
pub enum Heap {
    Main,
    /// With its start.
    OfThread(usize),
}

impl Heap {
    /// Where it ends, even if it is gone.
    pub fn end_now(self) -> usize {
        match self {
            Self::Main => heap_end(),
            Self::OfThread(start) => start + aside::peek(start + 2 * WORD).unwrap_or(THREAD_HEAP),
        }
    }
}

/// A place at which freeing a chunk can make glibc give pages back.
pub enum Edge {
    /// The heap ends with this free space, which includes the chunk.
    Top(Heap, Range<usize>),
    /// Two heaps of an arena meet here. The later one may go, and the earlier one be trimmed.
    Seam,
}

/// The header of an allocated block.
#[derive(Clone, Copy)]
pub struct Chunk {
    start: usize,
    size_and_flags: usize,
}

impl Chunk {
    /// Reads the header of an allocated block.
    ///
    /// # Safety
    /// `block` is allocated, by glibc, and stays so while the result's methods are called.
    #[inline]
    pub unsafe fn of(block: *mut c_void) -> Self {
        let start = block as usize - HEADER;
        // SAFETY: the caller's promise.
        Self { start, size_and_flags: unsafe { word_at(start + WORD) } }
    }

    pub fn read_again(self) -> Self {
        // SAFETY: it is still allocated.
        unsafe { Self::of(self.block() as _) }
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

    #[inline]
    pub fn bytes(self) -> Range<usize> {
        self.block()..self.end()
    }

    #[inline]
    pub fn is_small(self) -> bool {
        self.size_and_flags & !FLAGS <= LARGEST_CACHED
    }

    /// For a chunk in a heap, as are the methods below. `None` if that has an unknown shape.
    #[inline]
    fn heap(self) -> Option<Heap> {
        match self.size_and_flags & IN_THREAD_ARENA {
            0 => Some(Heap::Main),
            _ => KNOWS_THREAD_HEAPS
                .load(Relaxed)
                .then_some(Heap::OfThread(self.start & !(THREAD_HEAP - 1))),
        }
    }

    /// The arena that the block belongs to.
    pub fn arena(self) -> Keeper {
        match self.heap() {
            // SAFETY: the heap has its header for as long as it has this chunk.
            Some(Heap::OfThread(start)) => Keeper(unsafe { word_at(start) }),
            _ => Keeper::MAIN_ARENA,
        }
    }

    /// The size of the next chunk, which may be in use.
    #[inline]
    fn following(self) -> usize {
        // SAFETY: in a heap, a header always follows an allocated block.
        unsafe { word_at(self.end() + WORD) & !FLAGS }
    }

    /// Whether `realloc` would grow it in place, if the next chunk is the top.
    #[inline]
    pub fn has_room_to_grow(self, size: usize) -> bool {
        let own = self.bytes().len();
        own <= size && size.saturating_add(MARGIN) <= own + self.following()
    }

    /// The most free space in one piece that freeing it can leave.
    #[inline(always)]
    fn joined(self) -> Range<usize> {
        let is_first = self.size_and_flags & PREVIOUS_IN_USE != 0;
        // SAFETY: the header's first word, which here is the size of the free chunk before it.
        let before = if is_first { 0 } else { unsafe { word_at(self.start) } };
        self.start.saturating_sub(before)..self.end().wrapping_add(self.following())
    }

    /// Whether freeing it may make glibc look at the arena's top, however far away that is.
    pub fn may_prompt_trim(self) -> bool {
        self.joined().len() >= LEAST_TRIMMING
    }

    /// Whether it is certain to.
    pub fn prompts_trim(self) -> bool {
        self.bytes().len() >= LEAST_TRIMMING
    }

    /// The end of the heap that freeing this block would trim. `None` if freeing it gives no pages
    /// back, provided that a top of `untrimmed` bytes stays.
    #[inline(always)]
    pub fn edge(self, untrimmed: usize) -> Option<Edge> {
        let joined = self.joined();
        if joined.len() < LEAST_TRIMMING {
            return None;
        }
        let heap = self.heap()?;
        let end = match heap {
            Heap::Main => heap_end(),
            Heap::OfThread(start) => {
                // SAFETY: the heap has its header for as long as it has this chunk.
                let (previous, end) =
                    unsafe { (word_at(start + WORD), start + word_at(start + 2 * WORD)) };
                let is_emptied =
                    previous != 0 && joined.start < start + MARGIN && joined.end == end;
                if is_emptied || (end - MARGIN..end).contains(&joined.end) {
                    return Some(Edge::Seam);
                }
                end
            }
        };
        (joined.end == end && joined.len() > untrimmed).then_some(Edge::Top(heap, joined))
    }
}

/// # Safety
/// `address` is aligned and mapped.
unsafe fn word_at(address: usize) -> usize {
    // SAFETY: the caller's promise. Other threads change headers, a word at a time.
    unsafe { AtomicUsize::from_ptr(address as *mut usize) }.load(Relaxed)
}
