//! The one sparse file that holds all of a fabric's shared state.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

use rustix::fs::{MemfdFlags, SealFlags};
use rustix::mm::{Advice, MapFlags, MprotectFlags, ProtFlags};

use crate::{Buffer, Shared};

/// Address space only: a page takes memory once it is touched.
pub const ARENA_BYTES: u64 = 16 << 30;
/// The accessible prefix grows in these steps. The rest stays `PROT_NONE`, so that
/// `mlockall` does not populate it.
const GROWTH: u64 = 32 << 20;
/// Under `ulimit -v` a process maps as much as it may, down to this.
const SMALLEST_MAPPING: u64 = 512 << 20;

/// A mapping that lasts as long as the process, so references into it are `'static`.
pub struct Arena {
    base: usize,
    mapped: u64,
    accessible: AtomicU64,
}

impl Arena {
    /// A file of zeros that nobody can shrink, so that no access ever raises SIGBUS.
    pub fn create_file() -> io::Result<OwnedFd> {
        let file =
            rustix::fs::memfd_create("softib", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        rustix::fs::ftruncate(&file, ARENA_BYTES)?;
        rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok(file)
    }

    pub fn map(file: impl AsFd) -> io::Result<Self> {
        let sealed = rustix::fs::fcntl_get_seals(&file)?.contains(SealFlags::SHRINK);
        if !sealed || rustix::fs::fstat(&file)?.st_size != ARENA_BYTES as i64 {
            return Err(io::Error::other("not a fabric's shared memory"));
        }
        let mut mapped = ARENA_BYTES;
        let flags = MapFlags::SHARED | MapFlags::NORESERVE;
        let base = loop {
            // SAFETY: a new mapping, at an address that the kernel chooses.
            match unsafe {
                rustix::mm::mmap(
                    ptr::null_mut(),
                    mapped as usize,
                    ProtFlags::empty(),
                    flags,
                    &file,
                    0,
                )
            } {
                Ok(base) => break base,
                Err(_) if mapped > SMALLEST_MAPPING => mapped /= 2,
                Err(error) => return Err(error.into()),
            }
        };
        // SAFETY: this advice changes no contents. Without it a core dump would be gigabytes.
        unsafe { rustix::mm::madvise(base, mapped as usize, Advice::LinuxDontDump)? };
        Ok(Self { base: base.expose_provenance(), mapped, accessible: AtomicU64::new(0) })
    }

    pub fn get<T: Shared>(&self, offset: u64) -> Option<&'static T> {
        self.slice(offset, 1)?.first()
    }

    /// `None` if the range is misaligned or outside the mapping.
    pub fn slice<T: Shared>(&self, offset: u64, count: usize) -> Option<&'static [T]> {
        let start = self.reach(offset, count.checked_mul(size_of::<T>())?)?.cast::<T>();
        // SAFETY: in bounds, aligned and never unmapped; any bytes are a valid `T`.
        start.is_aligned().then(|| unsafe { std::slice::from_raw_parts(start, count) })
    }

    pub fn bytes(&self, offset: u64, length: usize) -> Option<Buffer<'static>> {
        // SAFETY: the range is readable and writable from now on, and never unmapped.
        Some(unsafe { Buffer::at(self.reach(offset, length)?.addr() as u64, length) })
    }

    /// Zeroes a range, giving its whole pages back to the system.
    pub fn clear(file: impl AsFd, offset: u64, length: u64) -> io::Result<()> {
        use rustix::fs::FallocateFlags as Flags;
        Ok(rustix::fs::fallocate(file, Flags::PUNCH_HOLE | Flags::KEEP_SIZE, offset, length)?)
    }

    fn reach(&self, offset: u64, length: usize) -> Option<*mut u8> {
        let end = offset.checked_add(length as u64).filter(|end| *end <= self.mapped)?;
        let base = ptr::with_exposed_provenance_mut::<u8>(self.base);
        if end > self.accessible.load(Acquire) {
            let prefix = end.next_multiple_of(GROWTH).min(self.mapped);
            let access = MprotectFlags::READ | MprotectFlags::WRITE;
            // SAFETY: only adds rights, within our own mapping.
            unsafe { rustix::mm::mprotect(base.cast(), prefix as usize, access).ok()? };
            self.accessible.fetch_max(prefix, AcqRel);
        }
        Some(base.wrapping_add(offset as usize))
    }
}
