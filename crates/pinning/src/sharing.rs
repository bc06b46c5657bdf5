//! `--share-memory`: which registered pages are on the process's page file, and for how long.
//!
//! Pages move there only while nothing else can store to them, and come back before anything
//! happens in which shared pages differ from private ones. A peer that finds no share for an
//! address copies with a system call, so a share can go at any time.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustix::mm::ProtFlags;
use rustix::process::{Pid, Resource, getpid, getrlimit};
use softib_preload::{errno, signals};
use softib_shm::{Arena, PAGE_FILE_BYTES, PageFile, SHARES, Share};

use crate::freeze::Freeze;
use crate::host::HOST;
use crate::maps::{self, Detail, Mapping};
use crate::pages::{self, ALL, Pages, common};
use crate::rehome;
use crate::watch::{Inside, Watch};

/// Each share has this much of the file, for good: a mapping that the program grows finds zeros.
const STRIDE: u64 = 1 << 40;

static SHARING: Mutex<Sharing> = Mutex::new(Sharing { shares: Vec::new(), made: 0 });
/// The process that has shares, or 0. A child made without fork handlers has its parent's.
static OWNER: AtomicU32 = AtomicU32::new(0);
/// Whether this process or an ancestor has made a share private again.
static HAS_WITHDRAWN: AtomicBool = AtomicBool::new(false);
static HAS_WIPED_PAGES: AtomicBool = AtomicBool::new(false);
static HAS_PAGED_REGION: AtomicBool = AtomicBool::new(false);

struct Sharing {
    /// By their index in the file's table.
    shares: Vec<Option<Shared>>,
    made: u64,
}

struct Shared {
    file: &'static PageFile,
    pages: Pages,
    offset: u64,
}

/// Names a share, for the region that made it.
#[derive(Clone, Copy)]
pub struct Ticket(u64);

#[derive(Clone, Copy)]
enum Obstacle {
    Threads,
    Pinned,
    NotAnonymous,
    Registered,
    OnDemand,
    TooMany,
    Refused,
}

impl Obstacle {
    fn explain_once(self, pages: &Pages) {
        static EXPLAINED: AtomicU32 = AtomicU32::new(0);
        let cause = match self {
            Self::Threads => "the process has other threads, whose stores would be lost",
            Self::Pinned => "it is locked, or the process has memory that a device may write",
            Self::NotAnonymous => "it is not ordinary private, anonymous, writable memory",
            Self::Registered => "part of it is registered already",
            Self::OnDemand => "the process uses on-demand paging",
            Self::TooMany => "the process has as many shared regions as it can",
            Self::Refused => "the kernel refused, for lack of memory or by a limit",
        };
        if EXPLAINED.fetch_or(1 << self as u32, Relaxed) & 1 << self as u32 == 0 {
            (HOST.explain)(&format!("the region at {:#x} is not shared: {cause}", pages.start));
        }
    }
}

fn own_pid() -> u32 {
    Pid::as_raw(Some(getpid())) as u32
}

fn lock() -> MutexGuard<'static, Sharing> {
    SHARING.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A signal handler must not store to pages that are on their way.
fn undisturbed<T>(work: impl FnOnce() -> T) -> T {
    errno::preserved(|| signals::blocked(work))
}

fn identity(file: &PageFile) -> Option<(u64, u64)> {
    rustix::fs::fstat(file).ok().map(|status| (status.st_dev, status.st_ino))
}

/// Anonymous memory, or what a share leaves that is withdrawn among threads.
fn is_private(mapping: &Mapping) -> bool {
    let is_remnant = mapping.name.strip_prefix("/memfd:") == Some(PageFile::NAME);
    !mapping.is_shared && (mapping.is_anonymous() || is_remnant)
}

/// A coroutine's stack is ordinary memory.
fn holds_our_stack(pages: &Pages) -> bool {
    let here = (&raw const pages).addr();
    common(pages, &(here - (16 << 10)..here + (16 << 10))).is_some()
}

fn is_alone() -> bool {
    maps::status(["Threads:"]) == [Some(1)]
}

/// Shares the whole pages of a region that is about to be registered, if peers may reach it.
pub fn registering(file: &'static PageFile, bytes: Pages, is_remote: bool) -> Option<Ticket> {
    let touched = pages::touched(bytes.start, bytes.len());
    // Pages that have gone unseen must not serve a new key for their address.
    withdraw_where(|shared| common(&shared.pages, &touched).is_some() && !shared.is_in_place());
    let whole = pages::round_up(bytes.start)..pages::round_down(bytes.end);
    if !is_remote || whole.is_empty() {
        return None;
    }
    let is_registered = Watch::over(&whole).is_some();
    let outcome = undisturbed(|| {
        let _inside = Inside::enter()?;
        // Its holder is another thread, or was one before a fork.
        let Ok(mut sharing) = SHARING.try_lock() else { return Some(Err(Obstacle::Threads)) };
        let has_all = |shared: &Shared| common(&shared.pages, &whole) == Some(whole.clone());
        match is_registered {
            true if sharing.shares.iter().flatten().any(has_all) => None,
            true => Some(Err(Obstacle::Registered)),
            false => Some(sharing.share(file, &whole)),
        }
    });
    outcome?.inspect_err(|obstacle| obstacle.explain_once(&whole)).ok()
}

/// Makes every share private again.
pub extern "C" fn withdraw_all() {
    withdraw(&ALL);
}

/// Ends all sharing, for an on-demand region. That follows the program's mappings unwatched.
pub fn registering_on_demand() {
    HAS_PAGED_REGION.store(true, Relaxed);
    withdraw_all();
}

/// The program is about to ask for pages that a child sees as zeros, which shared ones can't be.
pub(crate) fn wiping_on_fork(pages: &Pages) {
    HAS_WIPED_PAGES.store(true, Relaxed);
    withdraw(pages);
}

/// Makes a region's share private again.
pub fn release(Ticket(offset): Ticket) {
    withdraw_where(|shared| shared.offset == offset);
}

/// Makes private again each share that has any of `pages`.
pub(crate) fn withdraw(pages: &Pages) {
    withdraw_where(|shared| common(&shared.pages, pages).is_some());
}

fn withdraw_where(chosen: impl Fn(&Shared) -> bool) {
    let owner = OWNER.load(Relaxed);
    if owner == 0 || owner != own_pid() || Inside::is_entered() {
        return;
    }
    undisturbed(|| {
        let mut sharing = lock();
        for (index, slot) in sharing.shares.iter_mut().enumerate() {
            if let Some(shared) = slot.take_if(|shared| chosen(shared)) {
                let freeze = Freeze::keys(&[&shared.pages]);
                let _inside = freeze.is_none().then(Inside::enter);
                shared.file.publish(index, None);
                let mut protections = Watch::get().map(Watch::protections);
                if let Some(protections) = &mut protections {
                    protections.forget_views(&shared.pages);
                }
                // SAFETY: every key for the pages is frozen.
                unsafe { shared.make_private() };
            }
        }
        if sharing.shares.iter().all(Option::is_none) {
            OWNER.store(0, Relaxed);
        }
    });
}

/// One `mremap` cannot span several mappings, and a former share may not have joined its
/// neighbours. True if `pages` were such pieces, and are one mapping now.
///
/// # Safety
/// The program is moving these pages, so no thread touches them.
pub(crate) unsafe fn mend(pages: &Pages) -> bool {
    HAS_WITHDRAWN.load(Relaxed)
        && undisturbed(|| {
            let mut pieces = maps::within(pages, Detail::Plain).unwrap_or_default();
            let is_alike = |piece: &Mapping| is_private(piece) && piece.access == pieces[0].access;
            let can_mend =
                pieces.len() > 1 && maps::fill(&pieces, pages) && pieces.iter().all(is_alike);
            if can_mend {
                let whole = Mapping { pages: pages.clone(), ..pieces.swap_remove(0) };
                // SAFETY: the caller's promise.
                unsafe { rehome::make_anonymous(&whole) };
            }
            can_mend
        })
}

impl Sharing {
    fn share(&mut self, file: &'static PageFile, pages: &Pages) -> Result<Ticket, Obstacle> {
        let index = self.shares.iter().position(Option::is_none).unwrap_or(self.shares.len());
        let offset = (self.made + 1) * STRIDE;
        if index == SHARES || offset == PAGE_FILE_BYTES || pages.len() as u64 > STRIDE {
            return Err(Obstacle::TooMany);
        }
        check(pages)?;
        self.made += 1;
        let shared = Shared { file, pages: pages.clone(), offset };
        // SAFETY: the pages have no key, there is no other thread, and signals are blocked.
        unsafe {
            if rehome::share(file, pages, offset).is_err() {
                shared.make_private();
                return Err(Obstacle::Refused);
            }
        }
        let address = pages.start as u64;
        let length = pages.len() as u64;
        file.publish(index, Some(Share { address, length, offset }));
        self.shares.resize_with(self.shares.len().max(index + 1), || None);
        self.shares[index] = Some(shared);
        OWNER.store(own_pid(), Relaxed);
        Ok(Ticket(offset))
    }
}

fn check(pages: &Pages) -> Result<(), Obstacle> {
    let require = |condition: bool, obstacle| if condition { Ok(()) } else { Err(obstacle) };
    require(!HAS_PAGED_REGION.load(Relaxed), Obstacle::OnDemand)?;
    let [threads, pinned] = maps::status(["Threads:", "VmPin:"]);
    require(threads.ok_or(Obstacle::Refused)? == 1, Obstacle::Threads)?;
    require(pinned.unwrap_or(0) == 0 && !pages::any_locked(pages), Obstacle::Pinned)?;
    require(getrlimit(Resource::Fsize).current.is_none(), Obstacle::Refused)?;
    let detail = if HAS_WIPED_PAGES.load(Relaxed) { Detail::WithFlags } else { Detail::Plain };
    let mappings = maps::within(pages, detail).map_err(|_| Obstacle::Refused)?;
    let has_key = Watch::get().is_some_and(|watch| watch.protections().has_key(pages));
    require(!has_key, Obstacle::NotAnonymous)?;
    let is_ordinary = |mapping: &Mapping| {
        is_private(mapping)
            && !mapping.wipes_on_fork
            && mapping.access == ProtFlags::READ | ProtFlags::WRITE
    };
    require(
        maps::fill(&mappings, pages) && mappings.iter().all(is_ordinary) && !holds_our_stack(pages),
        Obstacle::NotAnonymous,
    )
}

impl Shared {
    /// Its mappings, wherever the program has moved them.
    fn mappings(&self, within: &Pages) -> Option<Vec<Mapping>> {
        let file = identity(self.file)?;
        let mut mappings = maps::within(within, Detail::Plain).ok()?;
        mappings.retain(|mapping| {
            mapping.is_shared
                && mapping.file == file
                && mapping.offset.wrapping_sub(self.offset) < STRIDE
        });
        Some(mappings)
    }

    fn is_in_place(&self) -> bool {
        let is_home = |mapping: &Mapping| {
            mapping.offset - self.offset == (mapping.pages.start - self.pages.start) as u64
        };
        let mappings = self.mappings(&self.pages).unwrap_or_default();
        maps::fill(&mappings, &self.pages) && mappings.iter().all(is_home)
    }

    /// # Safety
    /// No other process writes to the pages, and signals are blocked.
    unsafe fn make_private(&self) {
        // Without a descriptor to spare the list can't be read, and the ends must tell.
        let unchanged = || Mapping {
            pages: self.pages.clone(),
            access: ProtFlags::READ | ProtFlags::WRITE,
            is_shared: true,
            offset: self.offset,
            file: (0, 0),
            name: String::new(),
            wipes_on_fork: false,
        };
        let ends = [self.pages.start, self.pages.end - pages::size()];
        let guess = || ends.into_iter().all(rehome::is_shared_page).then(|| vec![unchanged()]);
        let Some(mappings) = self.mappings(&ALL).or_else(guess) else { return };
        let is_alone =
            !holds_our_stack(&self.pages) && (softib_shm::is_single_threaded() || is_alone());
        HAS_WITHDRAWN.store(true, Relaxed);
        let mut all_moved = true;
        for mapping in mappings {
            // SAFETY: the caller's promise.
            all_moved &= unsafe { rehome::unshare(self.file, &mapping, is_alone) };
        }
        // This frees the pages that were unmapped unseen.
        if all_moved {
            let _ = Arena::clear(self.file, self.offset, STRIDE);
        }
    }
}
