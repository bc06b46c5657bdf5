//! Regions whose pages glibc may give back at a moment that can't be foreseen exactly: those in
//! blocks that have been freed, and those on a thread's stack.

use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::census::Counted;
use super::coverage::Coverage;
use super::freeze::Freeze;
use super::pages::{self, ALL, Pages};
use super::regions::Region;
use super::watch::{Inside, Watch};
use super::{aside, glibc};
use crate::errno;

/// Who may give pages back: an arena, or a thread that ends. It is the address of either.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Keeper(pub usize);

impl Keeper {
    const NOBODY: Self = Self(0);
    pub const MAIN_ARENA: Self = Self(1);
    /// For regions so small that `free` does not look for them.
    const ANY_ARENA: Self = Self(2);

    pub fn this_thread() -> Self {
        // SAFETY: it has no preconditions.
        Self(unsafe { libc::pthread_self() } as usize)
    }
}

/// What is known of a region's memory.
pub struct Exposure {
    keeper: AtomicUsize,
    _counted: Option<Counted>,
}

impl Exposure {
    /// For a region that the calling thread has just registered. The watch is locked for writing,
    /// as it is when this is dropped.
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

/// Never for the main thread. Any other has its record at the top of its stack.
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
    exposed.iter().for_each(|pages| freeze.copy(pages));
    let result = call();
    errno::preserved(|| {
        // A page that has only been swapped out still has its contents.
        let absent = exposed.iter().flat_map(pages::absent);
        absent.filter(|run| aside::is_blank(run.start)).for_each(|run| freeze.gone(&run));
    });
    result
}
