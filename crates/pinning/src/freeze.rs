//! Stops keys from using some pages, and then tells the daemon where those pages have gone.

use std::sync::MutexGuard;

use softib_preload::errno;

use crate::arena_locks::Pass;
use crate::aside::Aside;
use crate::coverage::Coverage;
use crate::host::{HOST, Move};
use crate::pages::{Pages, common};
use crate::watch::{Inside, Places, Watch};

/// So that a freeze's ranges fit in a message.
const PARTS_AT_ONCE: usize = 1024;

/// Makes a call that discards the contents of `pages`, unless `succeeded` says otherwise.
///
/// # Safety
/// That is what the call does.
pub unsafe fn discarding<T>(
    pages: &Pages,
    call: impl FnOnce() -> T,
    succeeded: impl FnOnce(&T) -> bool,
) -> T {
    let Some(watch) = Watch::over(pages) else { return call() };
    let mut windows = errno::preserved(|| watch.windows(pages, PARTS_AT_ONCE));
    // Only one freeze can await the outcome. With so many parts, the others count on success.
    let Some(last) = windows.pop() else { return call() };
    for window in &windows {
        // SAFETY: the caller's promise.
        unsafe { set_aside(window) };
    }
    let Some(mut freeze) = Freeze::begin(&[&last]) else { return call() };
    // SAFETY: the caller's promise.
    unsafe { freeze.take(&last) };
    let result = call();
    if succeeded(&result) {
        freeze.gone(&last);
    }
    result
}

/// Sets aside the registered pages of a range that is certain to go.
///
/// # Safety
/// The program is giving up the contents of `pages`.
pub unsafe fn set_aside(pages: &Pages) {
    if let Some(mut freeze) = Freeze::begin(&[pages]) {
        // SAFETY: the caller's promise.
        unsafe { freeze.take(pages) };
        freeze.gone(pages);
    }
}

/// Runs a call as [`discarding`] does, for pages that the kernel empties where they lie, for all
/// who map them.
pub fn erasing<T>(
    pages: &Pages,
    call: impl FnOnce() -> T,
    succeeded: impl FnOnce(&T) -> bool,
) -> T {
    let Some(mut freeze) = Freeze::begin(&[pages]) else { return call() };
    freeze.copy(pages);
    let result = call();
    if succeeded(&result) {
        freeze.gone(pages);
    }
    result
}

/// Stops the keys of some pages while the program changes those. Before the program's call,
/// [`take`](Self::take) or [`copy`](Self::copy) what it may destroy. Afterwards say what is
/// [`gone`](Self::gone) or has [`moved`](Self::moved). Dropping the freeze puts the rest back.
/// Nothing here changes `errno`.
pub struct Freeze {
    watch: &'static Watch,
    /// The frozen pages that keys use.
    used: Coverage,
    saved: Vec<Aside>,
    moves: Vec<Move>,
    _turn: MutexGuard<'static, ()>,
    pass: Pass,
    _inside: Inside,
}

impl Freeze {
    /// Freezes the keys that use `ranges`. `None` if no key uses any of the ranges. They are
    /// private pages from here on.
    pub fn begin(ranges: &[&Pages]) -> Option<Self> {
        Self::through_gate(ranges, false)
    }

    /// Begins a freeze during which glibc's allocator is called.
    pub fn around_allocator(ranges: &[&Pages]) -> Option<Self> {
        Self::through_gate(ranges, true)
    }

    fn through_gate(ranges: &[&Pages], will_call_allocator: bool) -> Option<Self> {
        let watch = ranges.iter().find_map(|pages| Watch::over(pages))?;
        let pass = errno::preserved(|| watch.gate.pass(will_call_allocator))?;
        for pages in ranges {
            crate::sharing::withdraw(pages);
        }
        let mut freeze = Self::keys(ranges)?;
        freeze.pass = pass;
        Some(freeze)
    }

    /// Begins a freeze that only stops the keys.
    pub fn keys(ranges: &[&Pages]) -> Option<Self> {
        errno::preserved(|| {
            let mut watched: Vec<Pages> = ranges.iter().map(|&pages| pages.clone()).collect();
            watched.retain(|pages| Watch::over(pages).is_some());
            if watched.is_empty() {
                return None;
            }
            let watch = Watch::get()?;
            // Each range takes a call, so those with nothing registered between them are joined.
            watched.sort_unstable_by_key(|pages| pages.start);
            watched.dedup_by(|next, kept| {
                let joins = Watch::over(&(kept.end..next.start)).is_none();
                if joins {
                    kept.end = kept.end.max(next.end);
                }
                joins
            });
            let _inside = Inside::enter()?;
            let mut freeze = Self {
                watch,
                used: Coverage::default(),
                saved: Vec::new(),
                moves: Vec::new(),
                _turn: watch.turn_to_freeze(),
                pass: Pass::default(),
                _inside,
            };
            for pages in watched {
                for (address, length) in (HOST.freeze)(&pages)? {
                    let part = address as usize..address.saturating_add(length) as usize;
                    freeze.used.include(&common(&part, &pages)?);
                }
            }
            if freeze.used.is_empty() {
                return None;
            }
            (HOST.wait_for_copies)();
            Some(freeze)
        })
    }

    /// Moves aside those of `pages` that keys use.
    ///
    /// # Safety
    /// The program is giving up the contents of `pages`.
    pub unsafe fn take(&mut self, pages: &Pages) {
        for part in self.used.within(pages) {
            // SAFETY: the caller's promise.
            errno::preserved(|| unsafe { Aside::take(part, &mut self.saved) });
        }
    }

    pub fn copy(&mut self, pages: &Pages) {
        errno::preserved(|| self.saved.extend(self.used.within(pages).filter_map(Aside::copy)));
    }

    /// Saves what an `earlier` copy holds, for pages that have gone since.
    pub fn copy_from(&mut self, earlier: &Aside) {
        for from in self.used.within(&earlier.from) {
            let place = earlier.part(from.clone()).place();
            if let Some(mut copy) = errno::preserved(|| Aside::copy(place)) {
                copy.from = from;
                self.saved.push(copy);
            }
        }
    }

    /// The program no longer has `pages`. Keys get what was saved of them, or else fresh pages.
    pub fn gone(&mut self, pages: &Pages) {
        let mut kept = Vec::new();
        for aside in std::mem::take(&mut self.saved) {
            let Some(lost) = common(&aside.from, pages) else {
                self.saved.push(aside);
                continue;
            };
            let rest = [aside.from.start..lost.start, lost.end..aside.from.end];
            self.saved.extend(
                rest.into_iter().filter(|rest| !rest.is_empty()).map(|rest| aside.part(rest)),
            );
            self.used.clear(&lost);
            kept.push(aside.part(lost));
        }
        kept.extend(self.used.within(pages).filter_map(Aside::fresh));
        self.used.clear(pages);
        for aside in kept {
            aside.settle();
            self.record(&aside.from, aside.to, |places| &mut places.aside);
        }
    }

    /// The program now has `pages` at `to`. They are the same pages, so keys follow them.
    pub fn moved(&mut self, pages: &Pages, to: usize) {
        if pages.start != to {
            for part in self.used.within(pages).collect::<Vec<_>>() {
                self.record(&part, to + (part.start - pages.start), |places| &mut places.followed);
            }
        }
    }

    fn record(&mut self, from: &Pages, to: usize, kind: fn(&mut Places) -> &mut Coverage) {
        errno::preserved(|| {
            let mut places = self.watch.write();
            places.forget_moved(from);
            kind(&mut places).include(&(to..to + from.len()));
        });
        self.moves.push(Move { from: from.start, to, length: from.len() });
    }
}

impl Drop for Freeze {
    fn drop(&mut self) {
        errno::preserved(|| {
            for aside in self.saved.drain(..) {
                aside.undo();
            }
            (HOST.thaw)(&self.moves);
        });
    }
}
