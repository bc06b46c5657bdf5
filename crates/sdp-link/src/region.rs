//! What lies where in the memory file of one network namespace.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU32, AtomicU64};

use rustix::fs::{MemfdFlags, SealFlags};
use rustix::mm::{Advice, MapFlags, ProtFlags};
use softib_shm::descriptor::GuardedFd;
use softib_shm::{Doorbell, Line, shared_struct};

use crate::end::{End, EndId, EndState, Handle};
use crate::link::{CONTROL_BYTES, LINK_BYTES, Link};
use crate::trace::Trace;
use crate::waker::{WAKERS, WakerRecord};

pub const ENDS: u32 = 1 << 18;
pub const LINKS: u32 = 1 << 16;
/// Links are mapped in groups as they are met: all at once they take 516 GiB of address space.
const LINKS_PER_MAPPING: u32 = 32;
const MAPPING_BYTES: usize = LINKS_PER_MAPPING as usize * LINK_BYTES;
const TABLE_BYTES: usize = size_of::<Tables>().next_multiple_of(1 << 20);

shared_struct! {
    pub struct Header {
        /// Nonzero once any connection has been made before its accept.
        pub has_claims: AtomicU32,
        /// Nonzero while the daemon knows that there is something to sweep or trim.
        pub daemon_alerted: AtomicU32,
        /// Nonzero from the first bridge on, until the daemon is known to be dead.
        pub(crate) has_bridges: AtomicU32,
    }

    pub struct Allocator {
        /// The first free end plus one, under a count of changes.
        free: AtomicU64,
        pub used: AtomicU32,
    }

    pub struct Tables {
        pub header: Line<Header>,
        pub allocator: Line<Allocator>,
        /// The second in which a bridge last had something to do.
        pub(crate) bridges_busy_at: Line<AtomicU64>,
        /// A bit for each port that has a listener whose rule is `sdp`.
        pub sdp_ports: [AtomicU64; 1 << 10],
        /// By the client's port: the ends, plus one, that wait for their accept.
        pub claims: [[AtomicU32; 4]; 1 << 16],
        /// A bit for each link whose bridge has something to do.
        bells: [AtomicU64; Doorbell::words(LINKS as usize)],
        pub trace: Trace,
        pub wakers: [Line<WakerRecord>; WAKERS as usize],
        ends: [End; ENDS as usize],
    }
}

pub struct Region {
    pub tables: &'static Tables,
    /// Tells this region from any other, also from an earlier daemon's.
    pub nonce: u64,
    file: GuardedFd,
    /// An unbound socket of the region's network namespace, for waking sleepers.
    pub(crate) sender: GuardedFd,
    /// Wakes the daemon.
    doorbell: GuardedFd,
    mappings: Box<[AtomicPtr<u8>]>,
}

fn map(file: impl AsFd, offset: u64, length: usize) -> rustix::io::Result<*mut u8> {
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the kernel chooses an unused place, and the advice is about that alone.
    unsafe {
        let start =
            rustix::mm::mmap(ptr::null_mut(), length, access, MapFlags::SHARED, file, offset)?;
        // A core dump would fill every hole.
        let _ = rustix::mm::madvise(start, length, Advice::LinuxDontDump);
        Ok(start.cast())
    }
}

impl Region {
    pub fn create_file() -> io::Result<OwnedFd> {
        let file = rustix::fs::memfd_create(
            "softib-sdp",
            MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING,
        )?;
        rustix::fs::ftruncate(&file, Self::link_offset(LINKS))?;
        rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW)?;
        Ok(file)
    }

    pub fn open(nonce: u64, file: OwnedFd, sender: OwnedFd, doorbell: OwnedFd) -> io::Result<Self> {
        if (rustix::fs::fstat(&file)?.st_size as u64) < Self::link_offset(LINKS) {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let (file, sender, doorbell) =
            (GuardedFd::new(file)?, GuardedFd::new(sender)?, GuardedFd::new(doorbell)?);
        // SAFETY: the file is that long and cannot shrink, any bytes are valid tables, and only
        // `unmap` takes them away.
        let tables = unsafe { &*map(&file, 0, TABLE_BYTES)?.cast() };
        let mappings = (0..LINKS / LINKS_PER_MAPPING).map(|_| AtomicPtr::default()).collect();
        Ok(Self { tables, nonce, file, sender, doorbell, mappings })
    }

    pub fn file(&self) -> &GuardedFd {
        &self.file
    }

    fn link_offset(index: u32) -> u64 {
        TABLE_BYTES as u64 + u64::from(index) * LINK_BYTES as u64
    }

    #[inline]
    pub fn link(&self, index: u32) -> Option<Link> {
        let mapping = self.mappings.get((index / LINKS_PER_MAPPING) as usize)?;
        let start = Some(mapping.load(Acquire)).filter(|start| !start.is_null());
        let start = start.or_else(|| self.map_links(mapping, index))?;
        // SAFETY: the link lies in that mapping, which only `unmap` takes away.
        Some(unsafe { Link::at(start.add((index % LINKS_PER_MAPPING) as usize * LINK_BYTES)) })
    }

    #[cold]
    fn map_links(&self, mapping: &AtomicPtr<u8>, index: u32) -> Option<*mut u8> {
        let start =
            map(&self.file, Self::link_offset(index - index % LINKS_PER_MAPPING), MAPPING_BYTES)
                .ok()?;
        let raced = mapping.compare_exchange(ptr::null_mut(), start, AcqRel, Acquire).err();
        // SAFETY: nobody has seen the mapping that lost.
        raced.inspect(|_| _ = unsafe { rustix::mm::munmap(start.cast(), MAPPING_BYTES) });
        raced.or(Some(start))
    }

    /// Zeroes a part of a link, and gives its pages back.
    pub fn clear(&self, index: u32, part: std::ops::Range<usize>) -> io::Result<()> {
        softib_shm::Arena::zero(
            &self.file,
            Self::link_offset(index) + part.start as u64,
            part.len() as u64,
        )
    }

    pub fn clear_link(&self, index: u32) -> io::Result<()> {
        self.clear(index, 0..LINK_BYTES)
    }

    /// A link for a new connection, without what stray writes have left in it while it was free.
    pub fn blank_link(&self, index: u32) -> Option<Link> {
        self.clear(index, 0..CONTROL_BYTES).ok()?;
        self.link(index)
    }

    fn mapped(&self) -> impl Iterator<Item = (*mut libc::c_void, usize)> {
        let links = self.mappings.iter().map(|start| (start.load(Acquire).cast(), MAPPING_BYTES));
        let tables = (ptr::from_ref(self.tables).cast_mut().cast(), TABLE_BYTES);
        links.chain([tables]).filter(|(start, _): &(*mut libc::c_void, _)| !start.is_null())
    }

    /// Puts zeroes of this process's own in place of the shared memory. Every end then looks freed.
    pub fn detach(&self) {
        let (access, flags) = (
            ProtFlags::READ | ProtFlags::WRITE,
            MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE,
        );
        for (start, length) in self.mapped() {
            // SAFETY: it is like another process writing zeroes, which all users must bear.
            let _ = unsafe { rustix::mm::mmap_anonymous(start, length, access, flags) };
        }
        if !softib_shm::is_single_threaded() {
            self.abandon_own_locks();
        }
    }

    /// Other threads may have been holding some, and will release only their private copies.
    fn abandon_own_locks(&self) {
        let Ok(start) = map(&self.file, 0, TABLE_BYTES) else { return };
        // SAFETY: as in `open`.
        let tables: &Tables = unsafe { &*start.cast() };
        let used = tables.ends.iter().take(tables.allocator.used.load(Acquire) as usize);
        used.for_each(|end| end.lock.abandon_if_ours());
        // SAFETY: the mapping is this function's own.
        let _ = unsafe { rustix::mm::munmap(start.cast(), TABLE_BYTES) };
    }

    /// # Safety
    /// Nothing that was got from the region is used afterwards.
    pub unsafe fn unmap(self) {
        // SAFETY: the caller's promise.
        self.mapped().for_each(|(start, length)| _ = unsafe { rustix::mm::munmap(start, length) });
    }

    #[inline]
    pub fn end(&self, index: u32) -> Option<&'static End> {
        self.tables.ends.get(index as usize)
    }

    pub fn handle(&self, id: EndId) -> Option<Handle<'_>> {
        Some(Handle { region: self, end: self.end(id.index)?, id }).filter(Handle::is_live)
    }

    /// The end at `index`, whichever use it is in now.
    pub fn current(&self, index: u32) -> Option<Handle<'_>> {
        self.handle(EndId { index, generation: self.end(index)?.generation.load(Acquire) })
    }

    pub fn ends(&self) -> impl Iterator<Item = Handle<'_>> {
        (0..self.tables.allocator.used.load(Acquire).min(ENDS))
            .filter_map(|index| self.current(index))
    }

    /// An end in the state [`EndState::Allocated`].
    pub fn allocate(&self) -> Option<Handle<'_>> {
        let allocator = &*self.tables.allocator;
        let after = |head: u64| {
            let next = self.end((head as u32).checked_sub(1)?)?.next_free.load(Relaxed);
            Some((head >> 32).wrapping_add(1) << 32 | u64::from(next))
        };
        let pop = || Some(allocator.free.fetch_update(AcqRel, Acquire, after).ok()? as u32 - 1);
        let next = |used: u32| used.checked_add(1).filter(|used| *used <= ENDS);
        let fresh = || allocator.used.fetch_update(AcqRel, Acquire, next).ok();
        // Garbage in the list or the count must neither give a live end away nor hide the rest.
        let mut candidates = pop().into_iter().chain(std::iter::from_fn(fresh)).chain(0..ENDS);
        let index = candidates.find(|index| {
            self.end(*index)
                .is_some_and(|end| end.change_state(EndState::Free, EndState::Allocated))
        })?;
        allocator.used.fetch_max(index + 1, AcqRel);
        // If garbage has freed it, its last id is still about.
        self.end(index)?.generation.fetch_add(1, Release);
        self.end(index)?.reset();
        self.current(index)
    }

    /// False if somebody holds its lock.
    pub fn free(&self, handle: Handle) -> bool {
        let end = handle.end;
        let Some(locked) = end.lock.try_lock() else { return false };
        // The new generation must be seen neither with the old state nor by too late a taker.
        end.set_state(EndState::Allocated);
        end.generation.fetch_add(1, Release);
        end.set_state(EndState::Free);
        drop(locked);
        let _ = self.tables.allocator.free.fetch_update(AcqRel, Acquire, |head| {
            end.next_free.store(head as u32, Relaxed);
            Some((head >> 32).wrapping_add(1) << 32 | u64::from(handle.id.index + 1))
        });
        true
    }

    /// Tells the daemon that there is something to sweep or trim.
    pub fn alert_daemon(&self) {
        let alerted = &self.tables.header.daemon_alerted;
        if alerted.load(Relaxed) == 0 {
            alerted.store(1, Release);
            let _ = rustix::io::write(&self.doorbell, &1u64.to_ne_bytes());
        }
    }

    pub fn has_alerted_daemon(&self) -> bool {
        self.tables.header.daemon_alerted.load(Acquire) != 0
    }

    pub(crate) fn ring(&self, link: u32) {
        self.note_carrying();
        Doorbell::new(&self.tables.bells).ring(link % LINKS);
        let _ = rustix::io::write(&self.doorbell, &1u64.to_ne_bytes());
    }

    pub fn take_bells(&self, each: impl FnMut(u32)) {
        Doorbell::new(&self.tables.bells).drain(each);
    }

    /// The entries for a client's port, each with its end if that has not been accepted.
    pub fn unclaimed(&self, port: u16) -> impl Iterator<Item = (&AtomicU32, Option<Handle<'_>>)> {
        let waits =
            |handle: &Handle| matches!(handle.end.state(), EndState::Offered | EndState::Unclaimed);
        self.tables.claims[usize::from(port)].iter().map(move |claim| {
            (
                claim,
                claim
                    .load(Acquire)
                    .checked_sub(1)
                    .and_then(|index| self.current(index))
                    .filter(waits),
            )
        })
    }

    pub fn has_sdp_listener(&self, port: u16) -> bool {
        self.tables.sdp_ports[usize::from(port / 64)].load(Relaxed) >> (port % 64) & 1 != 0
    }
}
