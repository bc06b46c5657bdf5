//! The one sparse file that holds all of a fabric's shared state.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr;
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

use rustix::fs::{MemfdFlags, SealFlags};
use rustix::mm::{Advice, MapFlags, MprotectFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};

use crate::descriptor::GuardedFd;
use crate::{Buffer, Shared};

/// Address space only: a page takes memory once it is touched. `ulimit -f` can make it smaller.
pub const ARENA_BYTES: u64 = 16 << 30;
/// Room for the tables, and for some queues.
const FEWEST_BYTES: u64 = 576 << 20;
/// The accessible prefix grows in these steps. The rest stays `PROT_NONE`, so that
/// `mlockall` does not populate it.
const GROWTH: u64 = 32 << 20;
/// Under a lower `ulimit -v`, a process maps only the parts that it uses.
const ROOM_FOR_ALL: u64 = 16 * ARENA_BYTES;
/// Such parts start and end at multiples of this.
const WINDOW_STEP: u64 = 1 << 20;

/// Mappings that last as long as the process, so references into them are `'static`.
pub struct Arena {
    mapped: Mapped,
    size: u64,
}

enum Mapped {
    Whole {
        base: usize,
        accessible: AtomicU64,
    },
    /// By each one's first offset, its end and its address. They may overlap.
    Windows {
        file: GuardedFd,
        windows: Mutex<BTreeMap<u64, (u64, usize)>>,
    },
}

/// Records by index. Where the arena is mapped in parts, only the first ones are from the start.
pub struct Table<T: 'static> {
    mapped: &'static [T],
    offset: u64,
    count: usize,
    /// Stands for a record that there is no room to map. Nothing is ever published in it.
    blank: &'static T,
}

impl<T: Shared> Table<T> {
    /// Lays it out at `end`, and moves that past it.
    pub fn new(arena: &Arena, end: &mut u64, count: usize) -> io::Result<Self> {
        let at_once = if matches!(arena.mapped, Mapped::Whole { .. }) { count } else { count / 32 };
        let offset = *end + size_of::<T>() as u64;
        let blank_and_mapped = arena.slice(*end, 1 + at_once).and_then(<[T]>::split_first);
        let (blank, mapped) = blank_and_mapped.ok_or(io::ErrorKind::OutOfMemory)?;
        *end = (offset + (count * size_of::<T>()) as u64).next_multiple_of(1 << 16);
        Ok(Self { mapped, offset, count, blank })
    }

    #[inline]
    pub fn get(&self, arena: &Arena, index: usize) -> &'static T {
        self.mapped.get(index).unwrap_or_else(|| self.get_distant(arena, index))
    }

    #[cold]
    #[inline(never)]
    fn get_distant(&self, arena: &Arena, index: usize) -> &'static T {
        assert!(index < self.count);
        arena.get(self.offset + (index * size_of::<T>()) as u64).unwrap_or(self.blank)
    }
}

fn map_part(file: impl AsFd, part: Range<u64>, access: ProtFlags) -> io::Result<usize> {
    let length = (part.end - part.start) as usize;
    let flags = MapFlags::SHARED | MapFlags::NORESERVE;
    // SAFETY: a new mapping, at an address that the kernel chooses. The advice changes no contents.
    unsafe {
        let start = rustix::mm::mmap(ptr::null_mut(), length, access, flags, file, part.start)?;
        // A core dump would be gigabytes.
        let _ = rustix::mm::madvise(start, length, Advice::LinuxDontDump);
        Ok(start.expose_provenance())
    }
}

impl Arena {
    /// A file of zeros that nobody can shrink, so that no access ever raises SIGBUS.
    pub fn create_file() -> io::Result<OwnedFd> {
        let limit = getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX);
        let size = ARENA_BYTES.min(limit - limit % GROWTH);
        if size < FEWEST_BYTES {
            return Err(io::Error::other(format!(
                "`ulimit -f` is below {} MiB",
                FEWEST_BYTES >> 20
            )));
        }
        let file =
            rustix::fs::memfd_create("softib", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        rustix::fs::ftruncate(&file, size)?;
        rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok(file)
    }

    /// Maps a file that [`Self::create_file`] made: whole, or under `ulimit -v` in windows as
    /// needed.
    pub fn map(file: impl AsFd) -> io::Result<Self> {
        let sealed = rustix::fs::fcntl_get_seals(&file)?.contains(SealFlags::SHRINK);
        let size = rustix::fs::fstat(&file)?.st_size as u64;
        if !sealed || !(FEWEST_BYTES..=ARENA_BYTES).contains(&size) || !size.is_multiple_of(GROWTH)
        {
            return Err(io::Error::other("not a fabric's shared memory"));
        }
        if getrlimit(Resource::As).current.is_none_or(|limit| limit >= ROOM_FOR_ALL)
            && let Ok(base) = map_part(&file, 0..size, ProtFlags::empty())
        {
            return Ok(Self {
                mapped: Mapped::Whole { base, accessible: AtomicU64::new(0) },
                size,
            });
        }
        let file = GuardedFd::new(file.as_fd().try_clone_to_owned()?)?;
        Ok(Self { mapped: Mapped::Windows { file, windows: Mutex::default() }, size })
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn get<T: Shared>(&self, offset: u64) -> Option<&'static T> {
        self.slice(offset, 1)?.first()
    }

    /// The `count` values at `offset`. `None` if the range is misaligned, lies outside the file or
    /// cannot be mapped.
    pub fn slice<T: Shared>(&self, offset: u64, count: usize) -> Option<&'static [T]> {
        let start = self.reach(offset, count.checked_mul(size_of::<T>())?)?.cast::<T>();
        // SAFETY: in bounds, aligned and never unmapped; any bytes are a valid `T`.
        start.is_aligned().then(|| unsafe { std::slice::from_raw_parts(start, count) })
    }

    /// The `length` bytes at `offset`, if they can be reached.
    pub fn bytes(&self, offset: u64, length: usize) -> Option<Buffer<'static>> {
        // SAFETY: the range is readable and writable from now on, and never unmapped.
        Some(unsafe { Buffer::at(self.reach(offset, length)?.addr() as u64, length) })
    }

    /// Zeroes a range, giving its whole pages back to the system. Some sandboxes cannot.
    pub fn clear(file: impl AsFd, offset: u64, length: u64) -> io::Result<()> {
        use rustix::fs::FallocateFlags as Flags;
        Ok(rustix::fs::fallocate(file, Flags::PUNCH_HOLE | Flags::KEEP_SIZE, offset, length)?)
    }

    /// Zeroes a range as [`Self::clear`] does, or where there are no holes by writing over it.
    pub fn zero(file: impl AsFd, offset: u64, length: u64) -> io::Result<()> {
        if Self::clear(&file, offset, length).is_ok() {
            return Ok(());
        }
        static ZEROES: [u8; 16 << 10] = [0; 16 << 10];
        let mut found = ZEROES.to_vec();
        let mut at = offset;
        let end = offset + length;
        while at < end {
            let wanted = ZEROES.len().min((end - at) as usize);
            let mut done = rustix::io::pread(&file, &mut found[..wanted], at)?;
            if found[..done] != ZEROES[..done] {
                done = rustix::io::pwrite(&file, &ZEROES[..done], at)?;
            }
            if done == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            at += done as u64;
        }
        Ok(())
    }

    fn reach(&self, offset: u64, length: usize) -> Option<*mut u8> {
        let end = offset.checked_add(length as u64).filter(|end| *end <= self.size)?;
        let (first, address) = match &self.mapped {
            Mapped::Whole { base, accessible } => {
                if end > accessible.load(Acquire) {
                    let prefix = end.next_multiple_of(GROWTH);
                    let access = MprotectFlags::READ | MprotectFlags::WRITE;
                    // SAFETY: only adds rights, within our own mapping.
                    unsafe { rustix::mm::mprotect(*base as _, prefix as usize, access).ok()? };
                    accessible.fetch_max(prefix, AcqRel);
                }
                (0, *base)
            }
            Mapped::Windows { file, windows } => {
                window_over(file, &mut *windows.lock().ok()?, offset..end)?
            }
        };
        Some(ptr::with_exposed_provenance_mut(address + (offset - first) as usize))
    }
}

/// The first offset and the address of a window that has all of `part`.
fn window_over(
    file: &GuardedFd,
    windows: &mut BTreeMap<u64, (u64, usize)>,
    part: Range<u64>,
) -> Option<(u64, usize)> {
    // None lies inside another, so the last that starts in time reaches furthest.
    if let Some((&first, &(end, address))) = windows.range(..=part.start).next_back()
        && end >= part.end
    {
        return Some((first, address));
    }
    let first = part.start - part.start % WINDOW_STEP;
    let end = part.end.next_multiple_of(WINDOW_STEP).max(first + WINDOW_STEP);
    let address = map_part(file, first..end, ProtFlags::READ | ProtFlags::WRITE).ok()?;
    windows.retain(|other, (other_end, _)| *other < first || *other_end > end);
    windows.insert(first, (end, address));
    Some((first, address))
}
