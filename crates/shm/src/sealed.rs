//! Memory files whose size is sealed, so that whoever else has one cannot make an access fault.

use std::marker::PhantomData;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr::NonNull;

use rustix::fs::{MemfdFlags, SealFlags};
use rustix::io::{Errno, Result};
use rustix::mm::{Advice, MapFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};

use crate::Shared;

const SEALS: SealFlags = SealFlags::SHRINK.union(SealFlags::GROW).union(SealFlags::SEAL);
const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// A mapping of such a file, which holds a `T`.
pub struct Sealed<T: Shared> {
    start: NonNull<libc::c_void>,
    contents: PhantomData<T>,
}

// SAFETY: it only hands out references to a `T`, which is `Sync`.
unsafe impl<T: Shared> Send for Sealed<T> {}
// SAFETY: as above.
unsafe impl<T: Shared> Sync for Sealed<T> {}

impl<T: Shared> Sealed<T> {
    const BYTES: usize = size_of::<T>();

    /// A file of zeroes.
    pub fn create_file(name: &std::ffi::CStr) -> Result<OwnedFd> {
        // Going beyond the limit would raise SIGXFSZ.
        if getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < Self::BYTES as u64) {
            return Err(Errno::FBIG);
        }
        let file = rustix::fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        rustix::fs::ftruncate(&file, Self::BYTES as u64)?;
        rustix::fs::fcntl_add_seals(&file, SEALS)?;
        Ok(file)
    }

    fn check(file: impl AsFd) -> Result<()> {
        // A file of huge pages can have the seals too, and faults when there are none left.
        let is_sound = rustix::fs::fcntl_get_seals(&file)?.contains(SEALS)
            && rustix::fs::fstatfs(&file)?.f_type == libc::TMPFS_MAGIC as rustix::fs::FsWord
            && rustix::fs::fstat(&file)?.st_size as u64 == Self::BYTES as u64;
        if is_sound { Ok(()) } else { Err(Errno::INVAL) }
    }

    pub fn map(file: impl AsFd) -> Result<Self> {
        Self::map_with(file, READ_WRITE)
    }

    /// A store to it faults.
    pub fn map_read_only(file: impl AsFd) -> Result<Self> {
        Self::map_with(file, ProtFlags::READ)
    }

    fn map_with(file: impl AsFd, access: ProtFlags) -> Result<Self> {
        Self::check(&file)?;
        let anywhere = std::ptr::null_mut();
        // SAFETY: the kernel chooses an unused place.
        let start =
            unsafe { rustix::mm::mmap(anywhere, Self::BYTES, access, MapFlags::SHARED, file, 0) }?;
        let mapped =
            Self { start: NonNull::new(start).ok_or(Errno::NOMEM)?, contents: PhantomData };
        mapped.keep_from_dumps();
        Ok(mapped)
    }

    /// A core dump would fill every hole.
    fn keep_from_dumps(&self) {
        // SAFETY: the advice changes no contents.
        let _ =
            unsafe { rustix::mm::madvise(self.start.as_ptr(), Self::BYTES, Advice::LinuxDontDump) };
    }

    /// Puts another mapping in this one's place. To other threads that is like a peer's writing.
    pub fn replace(&self, other: Self) -> Result<()> {
        let from = other.start.as_ptr();
        let to = self.start.as_ptr();
        let flags = rustix::mm::MremapFlags::MAYMOVE;
        // SAFETY: both ranges are ours, and the contents stay valid.
        unsafe { rustix::mm::mremap_fixed(from, Self::BYTES, Self::BYTES, flags, to) }?;
        std::mem::forget(other);
        Ok(())
    }

    /// Lets go of the file, and puts zeroes of this process's own in its place.
    pub fn blank(&self) {
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
        // SAFETY: the kernel chooses an unused place. Failing there leaves our range as it is.
        let zeroes = unsafe {
            rustix::mm::mmap_anonymous(std::ptr::null_mut(), Self::BYTES, READ_WRITE, flags)
        };
        if let Some(start) = zeroes.ok().and_then(NonNull::new) {
            let _ = self.replace(Self { start, contents: PhantomData });
        }
    }
}

impl<T: Shared> std::ops::Deref for Sealed<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: the mapping is that long and cannot shrink, and any bytes are a valid `T`.
        unsafe { self.start.cast().as_ref() }
    }
}

impl<T: Shared> Drop for Sealed<T> {
    fn drop(&mut self) {
        // SAFETY: no reference outlives this.
        let _ = unsafe { rustix::mm::munmap(self.start.as_ptr(), Self::BYTES) };
    }
}
