//! Adds our entries to the listings of the real directories that they are grafted onto.
//!
//! They come after the real ones. Any other listing costs one more system call, at its end.

use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicUsize};

use libc::{DIR, c_char, c_int, c_long, c_void, dirent64};
use softib_preload::errno;

use crate::ErrorValue;
use crate::grafts::{Entry, entries_at};
use crate::redirect::with_redirected;

// On 64-bit Linux the functions with and without `64` are the same.
const _: () = assert!(size_of::<libc::dirent>() == size_of::<dirent64>());

/// Plus the number of our entries that a stream has given, its position. Real ones are not negative.
const TAIL_POSITIONS: c_long = c_long::MIN;

/// Our entries for a stream that has given all its real ones.
struct Tail {
    entries: Vec<dirent64>,
    given: usize,
}

/// A stream and its tail, or nulls. Only the stream's user touches the tail, so no lock is needed.
struct Slot {
    stream: AtomicPtr<DIR>,
    tail: AtomicPtr<Tail>,
}

static SLOTS: [Slot; 256] = [const {
    Slot { stream: AtomicPtr::new(ptr::null_mut()), tail: AtomicPtr::new(ptr::null_mut()) }
}; 256];
/// No slot from this one on has ever been used.
static USED: AtomicUsize = AtomicUsize::new(0);

fn slot_of(stream: *mut DIR) -> Option<&'static Slot> {
    let used = &SLOTS[..USED.load(Acquire)];
    used.iter().find(|slot| !stream.is_null() && slot.stream.load(Acquire) == stream)
}

fn converted(entries: Vec<Entry>) -> Vec<dirent64> {
    let convert = |(given, entry): (c_long, Entry)| {
        let name = entry.name.to_bytes();
        dirent64 {
            d_ino: entry.inode,
            d_off: TAIL_POSITIONS + given,
            d_reclen: size_of::<dirent64>() as u16,
            d_type: (entry.kind.as_raw_mode() >> 12) as u8,
            d_name: std::array::from_fn(|index| name.get(index).map_or(0, |byte| *byte as c_char)),
        }
    };
    (1..).zip(entries).map(convert).collect()
}

/// That of a stream that has no more real entries, if its directory has any of ours.
///
/// # Safety
/// `stream` is open, and no other thread is using it.
unsafe fn tail_of<'a>(stream: *mut DIR) -> Option<&'a mut Tail> {
    let begin = || {
        // SAFETY: the caller's promise.
        let entries = entries_at(unsafe { libc::dirfd(stream) }, c"")?;
        let index = SLOTS.iter().position(|slot| {
            slot.stream.compare_exchange(ptr::null_mut(), stream, Acquire, Relaxed).is_ok()
        })?;
        let tail = Box::new(Tail { entries: converted(entries), given: 0 });
        SLOTS[index].tail.store(Box::into_raw(tail), Relaxed);
        USED.fetch_max(index + 1, Release);
        Some(&SLOTS[index])
    };
    let slot = slot_of(stream).or_else(begin)?;
    // SAFETY: the tail lives until its stream is closed or moved.
    unsafe { slot.tail.load(Relaxed).as_mut() }
}

/// Our next entry for a stream that has no more real ones, or null.
///
/// # Safety
/// As for [`tail_of`].
#[inline(never)]
unsafe fn next_of_ours(stream: *mut DIR) -> *mut dirent64 {
    // SAFETY: the caller's promise.
    let Some(tail) = (unsafe { tail_of(stream) }) else { return ptr::null_mut() };
    let Some(entry) = tail.entries.get_mut(tail.given) else { return ptr::null_mut() };
    tail.given += 1;
    entry
}

fn forget(stream: *mut DIR) {
    if let Some(slot) = slot_of(stream) {
        // SAFETY: `tail_of` made it, and only this stream's user has it.
        drop(unsafe { Box::from_raw(slot.tail.load(Relaxed)) });
        slot.stream.store(ptr::null_mut(), Release);
    }
}

type Filter = Option<unsafe extern "C" fn(*const dirent64) -> c_int>;
type Order = Option<unsafe extern "C" fn(*const c_void, *const c_void) -> c_int>;
type List = *mut *mut *mut dirent64;

macro_rules! readers {
    ($($read:ident, $read_into:ident, $scan:ident, $scan_at:ident;)+) => {$(
        /// # Safety
        /// As for libc's.
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $read(stream: *mut DIR) -> *mut dirent64 {
            let Some(next) = next!($read as unsafe extern "C" fn(*mut DIR) -> *mut dirent64) else {
                return ErrorValue::with_errno(libc::ENOSYS);
            };
            // SAFETY: the caller's promise. A stream of sysfs fails only by ending.
            unsafe {
                let entry = next(stream);
                if entry.is_null() && !stream.is_null() { next_of_ours(stream) } else { entry }
            }
        }

        /// # Safety
        /// As for libc's.
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $read_into(
            stream: *mut DIR,
            room: *mut dirent64,
            result: *mut *mut dirent64,
        ) -> c_int {
            type Read = unsafe extern "C" fn(*mut DIR, *mut dirent64, *mut *mut dirent64) -> c_int;
            let Some(next) = next!($read_into as Read) else { return libc::ENOSYS };
            // SAFETY: the caller's promise, which leaves room for the longest name but no padding.
            unsafe {
                let error = next(stream, room, result);
                if error == 0 && (*result).is_null() && let Some(entry) = next_of_ours(stream).as_ref() {
                    let length = std::mem::offset_of!(dirent64, d_name) + entry.d_name.len();
                    room.cast::<u8>().copy_from(ptr::from_ref(entry).cast(), length);
                    *result = room;
                }
                error
            }
        }

        /// # Safety
        /// As for libc's.
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $scan(path: *const c_char, list: List, filter: Filter, order: Order) -> c_int {
            type Scan = unsafe extern "C" fn(*const c_char, List, Filter, Order) -> c_int;
            let Some(next) = next!($scan as Scan) else { return ErrorValue::with_errno(libc::ENOSYS) };
            // SAFETY: the caller's promise.
            unsafe { scan((libc::AT_FDCWD, path), list, filter, order, |path| next(path, list, filter, order)) }
        }

        /// # Safety
        /// As for libc's.
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $scan_at(
            dir: c_int,
            path: *const c_char,
            list: List,
            filter: Filter,
            order: Order,
        ) -> c_int {
            type Scan = unsafe extern "C" fn(c_int, *const c_char, List, Filter, Order) -> c_int;
            let Some(next) = next!($scan_at as Scan) else { return ErrorValue::with_errno(libc::ENOSYS) };
            // SAFETY: the caller's promise.
            unsafe { scan((dir, path), list, filter, order, |path| next(dir, path, list, filter, order)) }
        }
    )+};
}

readers! {
    readdir, readdir_r, scandir, scandirat;
    readdir64, readdir64_r, scandir64, scandirat64;
}

/// libc's `scandir` reads where no hook sees it, so ours are added to what it gives.
///
/// # Safety
/// As for `scandirat`, which `next` calls with the path that it is given.
unsafe fn scan(
    (dir, path): (c_int, *const c_char),
    list: List,
    filter: Filter,
    order: Order,
    next: impl FnOnce(*const c_char) -> c_int,
) -> c_int {
    let scan_and_add = |path| {
        let count = next(path);
        if count < 0 {
            return count;
        }
        // SAFETY: `next` has read the path, and has made a list of that length with `malloc`.
        unsafe {
            match entries_at(dir, std::ffi::CStr::from_ptr(path)) {
                Some(ours) => errno::preserved(|| add(ours, (list, count as usize), filter, order)),
                None => count,
            }
        }
    };
    // SAFETY: the caller's promise.
    unsafe { with_redirected(dir, path, scan_and_add) }
}

/// Gives the list's new length. What there is no memory for is left out.
///
/// # Safety
/// `list` holds a result of `scandir` with `count` entries.
unsafe fn add(
    ours: Vec<Entry>,
    (list, mut count): (List, usize),
    filter: Filter,
    order: Order,
) -> c_int {
    const POINTER: usize = size_of::<*mut dirent64>();
    // SAFETY: the caller's promise. The program frees the list and each entry.
    unsafe {
        for entry in converted(ours) {
            if filter.is_some_and(|wanted| wanted(&entry) == 0) {
                continue;
            }
            let longer = libc::realloc((*list).cast(), (count + 1) * POINTER);
            if longer.is_null() {
                break;
            }
            *list = longer.cast();
            let copy = libc::malloc(size_of::<dirent64>()).cast::<dirent64>();
            if copy.is_null() {
                break;
            }
            copy.write(entry);
            (*list).add(count).write(copy);
            count += 1;
        }
        if order.is_some() && count > 1 {
            libc::qsort((*list).cast(), count, POINTER, order);
        }
    }
    count as c_int
}

/// # Safety
/// As for libc's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn closedir(stream: *mut DIR) -> c_int {
    forget(stream);
    match next!(closedir as unsafe extern "C" fn(*mut DIR) -> c_int) {
        // SAFETY: the caller's promise.
        Some(next) => unsafe { next(stream) },
        None => ErrorValue::with_errno(libc::ENOSYS),
    }
}

/// # Safety
/// As for libc's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rewinddir(stream: *mut DIR) {
    forget(stream);
    if let Some(next) = next!(rewinddir as unsafe extern "C" fn(*mut DIR)) {
        // SAFETY: the caller's promise.
        unsafe { next(stream) }
    }
}

/// # Safety
/// As for libc's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn seekdir(stream: *mut DIR, position: c_long) {
    if let Ok(given) = u16::try_from(position.abs_diff(TAIL_POSITIONS))
        && let Some(read) = next!(readdir64 as unsafe extern "C" fn(*mut DIR) -> *mut dirent64)
    {
        // SAFETY: the caller's promise.
        unsafe {
            while !read(stream).is_null() {}
            if let Some(tail) = tail_of(stream) {
                tail.given = given.into();
            }
        }
        return;
    }
    forget(stream);
    if let Some(next) = next!(seekdir as unsafe extern "C" fn(*mut DIR, c_long)) {
        // SAFETY: the caller's promise.
        unsafe { next(stream, position) }
    }
}

/// # Safety
/// As for libc's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn telldir(stream: *mut DIR) -> c_long {
    // SAFETY: the caller's promise, and only this stream's user has its tail.
    unsafe {
        let given = slot_of(stream).map_or(0, |slot| (*slot.tail.load(Relaxed)).given);
        if given > 0 {
            return TAIL_POSITIONS + given as c_long;
        }
        match next!(telldir as unsafe extern "C" fn(*mut DIR) -> c_long) {
            Some(next) => next(stream),
            None => errno::fail(libc::ENOSYS, -1),
        }
    }
}
