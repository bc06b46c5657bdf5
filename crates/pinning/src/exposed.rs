//! Regions whose pages glibc may give back at a moment that can't be foreseen exactly: those in
//! blocks that have been freed, and those on a thread's stack.

use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use softib_preload::errno;

use crate::aside::Aside;
use crate::census::Counted;
use crate::coverage::Coverage;
use crate::freeze::Freeze;
use crate::pages::{self, ALL, Pages};
use crate::regions::Region;
use crate::watch::{Inside, Watch};
use crate::{aside, glibc};

/// Who may give pages back: an arena, or a thread that ends. It is the address of either.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Keeper(pub usize);

impl Keeper {
    const NOBODY: Self = Self(0);
    pub const MAIN_ARENA: Self = Self(1);
    /// For regions so small that `free` does not look for them.
    const ANY_ARENA: Self = Self(2);
    /// Added to the address of a thread, which is aligned, as an arena's is.
    const THREAD: usize = 1;

    pub fn this_thread() -> Self {
        // SAFETY: it has no preconditions.
        Self(unsafe { libc::pthread_self() } as usize | Self::THREAD)
    }

    /// Whether it is one known arena.
    pub fn is_arena(self) -> bool {
        self == Self::MAIN_ARENA || self.0 & Self::THREAD == 0 && self.0 > Self::ANY_ARENA.0
    }
}

/// What is known of a region's memory.
pub struct Exposure {
    keeper: AtomicUsize,
    _counted: Option<Counted>,
}

impl Exposure {
    /// Works out how a region could lose its pages unseen. For a region that the calling thread has
    /// just registered. The watch is locked for writing, as it is when this is dropped.
    pub fn of(region: &Region) -> Self {
        let may_be_in_heap = glibc::may_be_in_heap(&region.bytes);
        let keeper = if is_on_own_stack(region) {
            Keeper::this_thread()
        } else if may_be_in_heap && region.bytes.len() <= glibc::LARGEST_CACHED {
            Keeper::ANY_ARENA
        } else {
            Keeper::NOBODY
        };
        let _counted = may_be_in_heap.then(|| Counted::new(&region.bytes));
        Self { keeper: AtomicUsize::new(keeper.0), _counted }
    }
}

/// Whether the region is on the calling thread's stack. Never for the main thread. Any other has
/// its record at the top of its stack.
pub fn is_on_own_stack(region: &Region) -> bool {
    (&raw const region).addr() < region.bytes.start && region.bytes.end <= Keeper::this_thread().0
}

/// Notes that a block of `arena` is being freed. False if no region has any of its bytes.
pub fn expose(block: &Range<usize>, arena: Keeper) -> bool {
    let (Some(watch), Some(_inside)) = (Watch::get(), Inside::enter()) else { return false };
    let Some(places) = watch.read_own() else { return false };
    let regions = places.regions.overlapping(block);
    regions.inspect(|(_, exposure)| exposure.keeper.store(arena.0, Relaxed)).count() > 0
}

/// Notes that every arena with an exposed region is due for a trim. False if there is none.
pub fn make_arenas_overdue() -> bool {
    let (Some(watch), Some(_inside)) = (Watch::own(), Inside::enter()) else { return false };
    let places = &mut *watch.write();
    for (_, exposure) in places.regions.overlapping(&ALL) {
        let keeper = Keeper(exposure.keeper.load(Relaxed));
        if keeper.is_arena() && !places.overdue.contains(&keeper) {
            places.overdue.push(keeper);
        }
    }
    !places.overdue.is_empty()
}

/// Whether an arena's top may be longer than `mallopt` now allows.
pub fn is_overdue(arena: Keeper) -> bool {
    let (Some(watch), Some(_inside)) = (Watch::get(), Inside::enter()) else { return false };
    watch.read_own().is_some_and(|places| places.overdue.contains(&arena))
}

/// Notes that an arena is no longer overdue.
pub fn note_trimmed(arena: Keeper) {
    if let (Some(watch), Some(_inside)) = (Watch::own(), Inside::enter()) {
        watch.write().overdue.retain(|overdue| *overdue != arena);
    }
}

/// The pages of the exposed regions whose keeper is `chosen`.
pub fn pages_of(chosen: impl Fn(Keeper) -> bool) -> Vec<Pages> {
    let (Some(watch), Some(_inside)) = (Watch::get(), Inside::enter()) else { return Vec::new() };
    let Some(places) = watch.read_own() else { return Vec::new() };
    let mut all = Coverage::default();
    for (region, exposure) in places.regions.overlapping(&ALL) {
        let keeper = Keeper(exposure.keeper.load(Relaxed));
        if keeper != Keeper::NOBODY && chosen(keeper) {
            all.include(&region.pages());
        }
    }
    all.within(&ALL).collect()
}

/// Copies the `exposed` pages, and afterwards gives keys the copies of those that `call` took.
pub fn sweeping<T>(exposed: &[Pages], call: impl FnOnce() -> T) -> T {
    let Some(mut freeze) = Freeze::around_allocator(&exposed.iter().collect::<Vec<_>>()) else {
        let _inside = Inside::enter();
        return call();
    };
    for pages in exposed {
        freeze.copy(pages);
    }
    let result = call();
    for run in exposed.iter().flat_map(emptied) {
        freeze.gone(&run);
    }
    result
}

/// The same for regions that `free` does not look for. Most are in use, and a process that is
/// stopped in `call` must not hold up their peers. So only pages that have gone are frozen.
pub fn sweeping_small<T>(call: impl FnOnce() -> T) -> T {
    let copies: Vec<_> = errno::preserved(|| {
        let small = pages_of(|keeper| keeper == Keeper::ANY_ARENA).into_iter();
        small.filter(|pages| glibc::is_in_heap(pages.start)).filter_map(Aside::copy).collect()
    });
    let result = call();
    for copy in copies {
        let lost = errno::preserved(|| pages::absent(&copy.from));
        if let Some(mut freeze) = Freeze::begin(&lost.iter().collect::<Vec<_>>()) {
            freeze.copy_from(&copy);
            // Looked at again, as another thread may have allocated and registered them.
            for run in lost.iter().flat_map(emptied) {
                freeze.gone(&run);
            }
        }
        copy.undo();
    }
    result
}

/// The runs of pages that have been given back. One that is only swapped out has its contents.
fn emptied(pages: &Pages) -> Vec<Pages> {
    errno::preserved(|| {
        pages::absent(pages).into_iter().filter(|run| aside::is_blank(run.start)).collect()
    })
}
