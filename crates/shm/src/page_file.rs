//! The file onto which a process moves registered pages, so that its peers can map them.
//!
//! It starts with a table of *shares*, which only that process writes. A share is mapped shared at
//! its address for as long as its entry stands, so a peer may take either way to those bytes.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use rustix::fs::{MemfdFlags, SealFlags};
use rustix::mm::{Advice, MapFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};

use crate::atomic::AtomicU64;
use crate::atomic::Ordering::{Acquire, Relaxed, Release};
use crate::descriptor::GuardedFd;
use crate::peer::CHUNK;
use crate::restartable::{self, Outcome};
use crate::{Buffer, CopyError, Direction, Gate, Published, SpinLock, Transfer, shared_struct};

/// How many shares one process can have.
pub const SHARES: usize = 1024;
/// Address space only.
pub const PAGE_FILE_BYTES: u64 = 1 << 62;
/// How many shares of others one process maps. It has only 65,530 mappings.
const MOST_MAPPED: usize = 4096;

static MAPPINGS: AtomicUsize = AtomicUsize::new(0);

shared_struct! {
    struct Table {
        /// A robust mutex that the owner never unlocks, so that the kernel marks its death.
        life: [AtomicU64; 8],
        /// No entry from here on has ever been used.
        used: AtomicU64,
        entries: [Published<3>; SHARES],
    }
}

impl Table {
    /// If this thread ends before its process, peers only lose the fast way.
    fn begin_life(&self) {
        let mutex = self.life.as_ptr().cast_mut().cast();
        let mut attributes = MaybeUninit::uninit();
        // SAFETY: there is room for a mutex, and the owner keeps the table mapped for good.
        unsafe {
            libc::pthread_mutexattr_init(attributes.as_mut_ptr());
            libc::pthread_mutexattr_setrobust(attributes.as_mut_ptr(), libc::PTHREAD_MUTEX_ROBUST);
            libc::pthread_mutex_init(mutex, attributes.as_ptr());
            libc::pthread_mutex_trylock(mutex);
        }
    }

    /// The daemon hears of a death later than a parent does, whose next WRITE must fail.
    #[inline(always)]
    fn is_owner_alive(&self) -> bool {
        const FUTEX_OWNER_DIED: u64 = 1 << 30;
        self.life[0].load(Relaxed) & FUTEX_OWNER_DIED == 0
    }
}

/// A range of a process's addresses, and its offset in the page file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Share {
    /// In the process that owns the pages.
    pub address: u64,
    pub length: u64,
    pub offset: u64,
}

struct Mapping {
    address: usize,
    length: usize,
}

impl Mapping {
    /// The file cannot shrink, so no access within it raises SIGBUS.
    fn new(file: BorrowedFd<'_>, offset: u64, length: u64) -> io::Result<Self> {
        if offset.checked_add(length).is_none_or(|end| end > PAGE_FILE_BYTES) {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let length = length as usize;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping, at an address that the kernel chooses; the advice changes no byte.
        let start = unsafe {
            let start =
                rustix::mm::mmap(ptr::null_mut(), length, access, MapFlags::SHARED, file, offset)?;
            let _ = rustix::mm::madvise(start, length, Advice::LinuxDontDump);
            start
        };
        MAPPINGS.fetch_add(1, Relaxed);
        Ok(Self { address: start.expose_provenance(), length })
    }

    fn table(&self) -> &Table {
        // SAFETY: only called on a mapping of the table, and any bytes are a valid one.
        unsafe { &*ptr::with_exposed_provenance(self.address) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let start = ptr::with_exposed_provenance_mut(self.address);
        // SAFETY: the mapping is ours, and nothing borrows from it.
        let _ = unsafe { rustix::mm::munmap(start, self.length) };
        MAPPINGS.fetch_sub(1, Relaxed);
    }
}

/// A process's page file, as its owner or a peer has it open.
pub struct PageFile {
    file: GuardedFd,
    table: Arc<Mapping>,
    has_published: AtomicBool,
    mapped: SpinLock<Vec<Arc<MappedShare>>>,
}

impl AsFd for PageFile {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

impl PageFile {
    pub const NAME: &str = "softib-pages";

    /// Makes this process's page file.
    pub fn create() -> io::Result<Self> {
        // Going past the limit raises SIGXFSZ.
        if getrlimit(Resource::Fsize).current.is_some() {
            return Err(io::Error::other("`ulimit -f` is not unlimited"));
        }
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file = rustix::fs::memfd_create(Self::NAME, flags)?;
        rustix::fs::ftruncate(&file, PAGE_FILE_BYTES)?;
        rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Self::open(file)
    }

    /// Maps the table of a page file, this process's or a peer's.
    pub fn open(file: OwnedFd) -> io::Result<Self> {
        if !restartable::detect() {
            return Err(io::Error::other("it needs rseq, on x86-64 with glibc 2.35 or later"));
        }
        let sealed = rustix::fs::fcntl_get_seals(&file)?.contains(SealFlags::SHRINK);
        if !sealed || rustix::fs::fstat(&file)?.st_size != PAGE_FILE_BYTES as i64 {
            return Err(io::Error::other("not a file of shared pages"));
        }
        let table = Arc::new(Mapping::new(file.as_fd(), 0, size_of::<Table>() as u64)?);
        Ok(Self {
            file: GuardedFd::new(file)?,
            table,
            has_published: AtomicBool::new(false),
            mapped: SpinLock::default(),
        })
    }

    /// Sets or clears an entry of the owner's table. The owner ends every copy through a share
    /// before it takes that off the table.
    pub fn publish(&self, index: usize, share: Option<Share>) {
        let table = self.table.table();
        let Share { address, length, offset } = share.unwrap_or_default();
        if !self.has_published.swap(true, Relaxed) {
            table.begin_life();
        }
        table.entries[index].write([address, length, offset]);
        table.used.store(table.used.load(Relaxed).max(index as u64 + 1), Release);
    }

    /// Maps a peer's share that has some of these bytes.
    pub fn find(&self, address: u64, length: u64) -> Option<Arc<MappedShare>> {
        let table = self.table.table();
        let entries = table.entries.iter().take(table.used.load(Acquire) as usize);
        let (index, share, version) = entries.enumerate().find_map(|(index, entry)| {
            let ([start, bytes, offset], version) = entry.read()?;
            let overlaps = bytes > 0
                && (address.wrapping_sub(start) < bytes || start.wrapping_sub(address) < length);
            overlaps.then_some((index, Share { address: start, length: bytes, offset }, version))
        })?;
        let mut mapped = self.mapped.lock();
        if let Some(known) = mapped.iter().find(|it| (it.index, it.version) == (index, version)) {
            return Some(known.clone());
        }
        mapped.retain(|known| known.is_current());
        if MAPPINGS.load(Relaxed) >= MOST_MAPPED {
            return None;
        }
        let pages = Mapping::new(self.as_fd(), share.offset, share.length).ok()?;
        let table = self.table.clone();
        let address = share.address;
        mapped.push(Arc::new(MappedShare { address, pages, table, index, version }));
        mapped.last().cloned()
    }
}

/// A share of another process's.
pub struct MappedShare {
    address: u64,
    pages: Mapping,
    table: Arc<Mapping>,
    index: usize,
    version: u64,
}

impl MappedShare {
    /// Whether its owner lives, and still lists it.
    #[inline(always)]
    pub fn is_current(&self) -> bool {
        let table = self.table.table();
        table.entries[self.index % SHARES].version().load(Acquire) == self.version
            && table.is_owner_alive()
    }

    /// Its addresses in the process that owns it.
    #[inline(always)]
    pub fn range(&self) -> std::ops::Range<u64> {
        self.address..self.address.saturating_add(self.pages.length as u64)
    }

    /// Copies to or from the share. As [`PeerMemory::copy`](crate::PeerMemory::copy), but with no
    /// system call. It is `Unmapped` unless the share has all the bytes.
    #[inline(always)]
    pub fn copy(
        &self,
        Transfer { direction, mut own, peer_address, .. }: Transfer<'_>,
        gate: &Gate,
        allowed: impl Fn() -> bool,
    ) -> Result<(), CopyError> {
        // SAFETY: the mapping is readable and writable, and outlives this call.
        let pages = unsafe { Buffer::at(self.pages.address as u64, self.pages.length) };
        let offset = peer_address.wrapping_sub(self.address) as usize;
        let mut theirs = pages.range(offset, own.length()).ok_or(CopyError::Unmapped)?;
        while own.length() > 0 {
            let pieces = [theirs.split_off(CHUNK as usize), own.split_off(CHUNK as usize)];
            let [to, from] =
                if direction == Direction::ToPeer { pieces } else { [pieces[1], pieces[0]] };
            loop {
                let allowed = || allowed() && self.is_current();
                match gate.guard(allowed, |guard| restartable::copy(to, from, guard)) {
                    Some(Outcome::Copied) => break,
                    Some(Outcome::Spoiled) => {}
                    Some(Outcome::Unsupported) => return Err(CopyError::Forbidden),
                    None => return Err(CopyError::Revoked),
                }
            }
        }
        Ok(())
    }
}
