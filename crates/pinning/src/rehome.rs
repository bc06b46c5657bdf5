//! Changes what backs a program's pages, and keeps their address, contents and rights.

use std::ffi::c_void;
use std::os::fd::{AsFd, AsRawFd};

use rustix::io::{Errno, Result};
use rustix::mm::{self, Advice, MapFlags, MprotectFlags, ProtFlags};
use softib_shm::{Arena, PageFile};

use crate::maps::Mapping;
use crate::pages::{self, Pages};

/// How much is held twice during a move.
const STEP: usize = 16 << 20;
const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

fn steps(pages: &Pages, offset: u64) -> impl Iterator<Item = (*mut c_void, usize, u64)> {
    let Pages { start, end } = *pages;
    let step = move |at: usize| (at as _, STEP.min(end - at), offset + (at - start) as u64);
    (start..end).step_by(STEP).map(step)
}

/// `pread` or `pwrite` of all the bytes. libc's would be cancellation points.
///
/// # Safety
/// For a read, the bytes may be overwritten.
unsafe fn transfer(
    call: libc::c_long,
    file: &PageFile,
    (start, length, offset): (*mut c_void, usize, u64),
) -> Result<()> {
    let mut done = 0;
    while done < length {
        let file = file.as_fd().as_raw_fd();
        let at = offset + done as u64;
        // SAFETY: the kernel checks the addresses; the caller vouches for the rest.
        match unsafe { libc::syscall(call, file, start as usize + done, length - done, at) } {
            moved @ 1.. => done += moved as usize,
            _ => return Err(Errno::from_raw_os_error(softib_preload::errno::get().max(1))),
        }
    }
    Ok(())
}

/// Moves private pages onto the file. After an error, some of them may be there.
///
/// # Safety
/// They are readable and writable, and nothing stores to them meanwhile.
pub unsafe fn share(file: &PageFile, pages: &Pages, offset: u64) -> Result<()> {
    steps(pages, offset).try_for_each(|step @ (start, length, offset)| {
        let flags = MapFlags::SHARED | MapFlags::FIXED;
        // SAFETY: the new pages have the contents of those that they replace.
        unsafe {
            transfer(libc::SYS_pwrite64, file, step)?;
            mm::mmap(start, length, READ_WRITE, flags, file, offset)?;
            let _ = mm::madvise(start, length, Advice::LinuxPopulateWrite);
            // For a child that is made without fork handlers: it must not change its parent.
            mm::madvise(start, length, Advice::LinuxDontFork)
        }
    })
}

/// Gives a shared mapping of the file private pages again. With other threads about, it becomes
/// a private mapping of the file, since only that takes one step and so loses no store.
/// False if some pages still depend on the file's contents.
///
/// # Safety
/// No other process writes to the pages. If `is_alone`, no other thread touches them.
pub unsafe fn unshare(file: &PageFile, mapping: &Mapping, is_alone: bool) -> bool {
    let flags = MapFlags::PRIVATE | MapFlags::FIXED;
    let mut all_moved = true;
    keeping_attributes(mapping, || {
        for step @ (start, length, offset) in steps(&mapping.pages, mapping.offset) {
            // SAFETY: either way the new pages get the contents of those that they replace.
            let moved = unsafe {
                let anonymous = || {
                    mm::mmap_anonymous(start, length, READ_WRITE, flags)?;
                    transfer(libc::SYS_pread64, file, step)
                };
                let copy_on_write = || {
                    mm::mmap(start, length, READ_WRITE | mapping.access, flags, file, offset)?;
                    mm::madvise(start, length, Advice::LinuxPopulateWrite)
                };
                is_alone && anonymous().is_ok() || copy_on_write().is_ok()
            };
            if moved {
                let _ = Arena::clear(file, offset, length as u64);
            }
            all_moved &= moved;
        }
    });
    all_moved
}

/// The kernel makes a second view only of a shared mapping.
pub fn is_shared_page(page: usize) -> bool {
    // SAFETY: an old length of 0 leaves the page alone, and the view is ours.
    unsafe {
        let view = mm::mremap(page as _, 0, pages::size(), mm::MremapFlags::MAYMOVE);
        view.and_then(|view| mm::munmap(view, pages::size())).is_ok()
    }
}

/// Makes private pages one anonymous mapping. Those that hold only zeros take no memory.
///
/// # Safety
/// Nothing touches the pages meanwhile.
pub unsafe fn make_anonymous(mapping: &Mapping) {
    let flags = MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE;
    keeping_attributes(mapping, || {
        let mut saved = vec![0u8; STEP.min(mapping.pages.len())];
        for (start, length, _) in steps(&mapping.pages, 0) {
            // SAFETY: the pages are readable when they are read, and get their contents back.
            unsafe {
                if mm::mprotect(start, length, MprotectFlags::READ).is_ok() {
                    start.cast::<u8>().copy_to(saved.as_mut_ptr(), length);
                    if mm::mmap_anonymous(start, length, READ_WRITE, flags).is_ok() {
                        for (index, page) in saved[..length].chunks(pages::size()).enumerate() {
                            if page.iter().any(|byte| *byte != 0) {
                                start
                                    .cast::<u8>()
                                    .add(index * page.len())
                                    .copy_from(page.as_ptr(), page.len());
                            }
                        }
                    }
                }
            }
        }
    });
}

fn keeping_attributes(mapping: &Mapping, replace: impl FnOnce()) {
    let start = mapping.pages.start as *mut c_void;
    let length = mapping.pages.len();
    let was_locked = pages::any_locked(&mapping.pages);
    replace();
    // SAFETY: both calls restore what the program had chosen.
    unsafe {
        if was_locked {
            let _ = mm::mlock(start, length);
        }
        let _ = mm::mprotect(start, length, MprotectFlags::from_bits_retain(mapping.access.bits()));
    }
}
