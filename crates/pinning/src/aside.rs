//! Gives pages a second home, and leaves their first one mapped: a hole could be taken by another
//! thread before the program's own call arrives.

use std::ffi::c_void;
use std::os::fd::AsRawFd;

use rustix::mm::{self, Advice, MapFlags, MprotectFlags, MremapFlags, ProtFlags};
use softib_preload::Zone;
use softib_preload::errno;

use crate::pages::{self, Pages};

/// A mapping of ours that stands for the pages `from`.
pub struct Aside {
    pub from: Pages,
    pub to: usize,
    /// The contents have left `from`.
    taken: bool,
}

impl Aside {
    /// Zeros, for pages that are lost.
    pub fn fresh(from: Pages) -> Option<Self> {
        let hint = distant_place(from.len());
        let length = from.len();
        let access = ProtFlags::READ | ProtFlags::WRITE;
        let flags = MapFlags::PRIVATE;
        // SAFETY: without MAP_FIXED the kernel chooses an unused place.
        let to =
            unsafe { mm::mmap_anonymous(hint as _, length, access, flags | MapFlags::NORESERVE) };
        Some(Self { from, to: to.ok()? as usize, taken: false })
    }

    /// Copies pages to a fresh mapping.
    pub fn copy(from: Pages) -> Option<Self> {
        let aside = Self::fresh(from)?;
        let mut done = 0;
        while done < aside.from.len() {
            let [local, remote] = [aside.to, aside.from.start].map(|start| libc::iovec {
                iov_base: (start + done) as *mut c_void,
                iov_len: aside.from.len() - done,
            });
            // SAFETY: it writes to the new mapping only, and reports pages that can't be read.
            let copied =
                unsafe { libc::process_vm_readv(libc::getpid(), &local, 1, &remote, 1, 0) };
            done += match usize::try_from(copied) {
                Ok(copied @ 1..) => copied,
                _ if errno::get() == libc::EFAULT => pages::size(),
                _ => return Some(aside.copy_through_pipe()),
            };
        }
        Some(aside)
    }

    /// For where seccomp forbids `process_vm_readv`. A plain copy would fault on a guard page.
    fn copy_through_pipe(self) -> Self {
        let flags = rustix::pipe::PipeFlags::CLOEXEC | rustix::pipe::PipeFlags::NONBLOCK;
        if let Ok((reader, writer)) = rustix::pipe::pipe_with(flags) {
            let page = pages::size();
            for offset in (0..self.from.len()).step_by(page) {
                // SAFETY: the kernel checks the source, and the target is the new mapping.
                unsafe {
                    libc::syscall(
                        libc::SYS_write,
                        writer.as_raw_fd(),
                        self.from.start + offset,
                        page,
                    );
                    libc::syscall(libc::SYS_read, reader.as_raw_fd(), self.to + offset, page);
                }
            }
        }
        self
    }

    /// Moves the pages themselves where the kernel can, so that shared ones stay shared. Whatever
    /// is not mapped is left out.
    ///
    /// # Safety
    /// The program is giving up the contents of `from`.
    pub unsafe fn take(from: Pages, asides: &mut Vec<Self>) {
        let start = from.start;
        let length = from.len();
        // SAFETY: the caller's promise. A move would unlock the rest of the mapping as well.
        let moved = unsafe {
            let _ = mm::munlock(start as _, length);
            move_leaving_mapped(start, length)
        };
        match moved {
            Ok(to) => asides.push(Self { from, to, taken: true }),
            Err(libc::EFAULT) if length == pages::size() => {}
            // One call moves only what lies in one mapping.
            Err(libc::EFAULT) => {
                let middle = pages::round_down(start + length / 2);
                // SAFETY: the caller's promise.
                unsafe {
                    Self::take(start..middle, asides);
                    Self::take(middle..from.end, asides);
                }
            }
            Err(_) => asides.extend(Self::view(from.clone()).or_else(|| Self::copy(from))),
        }
    }

    /// A second mapping of the same pages. They must lie in one mapping, which is shared.
    pub fn view(from: Pages) -> Option<Self> {
        // `mremap` takes no hint here, and could fill a hole in the range of the program's call.
        let aside = Self::fresh(from)?;
        let source = aside.from.start as *mut c_void;
        let place = aside.to as *mut c_void;
        // SAFETY: an old length of 0 leaves the source alone, and the place is ours.
        match unsafe { mm::mremap_fixed(source, 0, aside.from.len(), MremapFlags::MAYMOVE, place) }
        {
            Ok(_) => Some(aside),
            Err(_) => {
                aside.undo();
                None
            }
        }
    }

    pub fn place(&self) -> Pages {
        self.to..self.to + self.from.len()
    }

    /// The part that stands for `pages`, which lie within `from`.
    pub fn part(&self, pages: Pages) -> Self {
        Self { to: self.to + (pages.start - self.from.start), from: pages, taken: self.taken }
    }

    /// Makes the pages that were set aside writable, and keeps them from children. As with pinned
    /// pages, later protections don't bind the key, and children get no share.
    pub fn settle(&self) {
        let place = self.to as *mut c_void;
        let length = self.from.len();
        // SAFETY: the mapping is ours.
        unsafe {
            let _ = mm::mprotect(place, length, MprotectFlags::READ | MprotectFlags::WRITE);
            let _ = mm::madvise(place, length, Advice::LinuxDontFork);
        }
    }

    /// Gives up the place aside, for pages that have stayed with the program after all.
    pub fn undo(self) {
        let place = self.to as *mut c_void;
        let length = self.from.len();
        // SAFETY: the mapping is ours, and so is the empty one that it left behind.
        unsafe {
            if self.taken {
                let home = self.from.start as *mut c_void;
                let _ = mm::mremap_fixed(place, length, length, MremapFlags::MAYMOVE, home);
            } else {
                unmap(&self.place());
            }
        }
    }
}

/// Looks at a page that another thread may unmap at any time. It then reads as zeros.
fn inspect<T>(address: usize, look: impl FnOnce(&[usize]) -> T) -> Option<T> {
    let copy = Aside::copy(pages::touched(address, 1))?;
    let words = copy.from.len() / size_of::<usize>();
    // SAFETY: the mapping is ours, and readable.
    let result = look(unsafe { std::slice::from_raw_parts(copy.to as *const usize, words) });
    copy.undo();
    Some(result)
}

/// The word at an aligned address, or 0 if that is not mapped.
pub fn peek(address: usize) -> Option<usize> {
    inspect(address, |words| words[address % pages::size() / size_of::<usize>()])
}

/// Whether a page is unmapped, or holds only zeros.
pub fn is_blank(page: usize) -> bool {
    inspect(page, |words| words.iter().all(|word| *word == 0)) == Some(true)
}

/// Unmaps pages without any hook.
///
/// # Safety
/// Nothing uses the pages.
pub unsafe fn unmap(pages: &Pages) {
    // SAFETY: the caller's promise.
    let _ = unsafe { mm::munmap(pages.start as *mut c_void, pages.len()) };
}

/// rustix has no way to give `MREMAP_DONTUNMAP` its hint.
unsafe fn move_leaving_mapped(start: usize, length: usize) -> Result<usize, i32> {
    let flags = (libc::MREMAP_DONTUNMAP | libc::MREMAP_MAYMOVE) as usize;
    let hint = distant_place(length);
    // SAFETY: the caller's promise.
    let to = unsafe { libc::syscall(libc::SYS_mremap, start, length, length, flags, hint) };
    usize::try_from(to).map_err(|_| errno::get())
}

fn distant_place(length: usize) -> usize {
    static ZONE: Zone = Zone::new(0);
    pages::round_down(ZONE.hint(length))
}
