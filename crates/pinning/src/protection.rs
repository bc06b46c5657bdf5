//! `mprotect` of registered pages, which does not bind their key.
//!
//! A region is *guarded* while any of its pages lacks a right that it needs. Then only the daemon
//! copies: to private pages as a debugger does, and to shared ones through a writable *view*.
//! The daemon hears only of a region's first such page, and of its last.

use std::collections::BTreeMap;

use libc::{PROT_NONE, PROT_READ, PROT_WRITE, c_int, c_void};
use softib_preload::{errno, signals};

use crate::aside::{self, Aside};
use crate::coverage::Coverage;
use crate::host::{HOST, Move};
use crate::maps::{self, Detail};
use crate::pages::{self, ALL, Pages, common};
use crate::regions::Region;
use crate::sharing;
use crate::watch::{self, Inside, Watch};

/// For `pkey_mprotect`, which is then `mprotect`.
pub const SAME_KEY: c_int = -1;

/// # Safety
/// As for libc's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mprotect(address: *mut c_void, length: usize, access: c_int) -> c_int {
    // SAFETY: the caller's arguments, unchanged.
    protecting(address, length, access, SAME_KEY, || unsafe {
        match next!(mprotect as unsafe extern "C" fn(*mut c_void, usize, c_int) -> c_int) {
            Some(next) => next(address, length, access),
            None => libc::syscall(libc::SYS_mprotect, address, length, access) as c_int,
        }
    })
}

/// # Safety
/// As for libc's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pkey_mprotect(
    address: *mut c_void,
    length: usize,
    access: c_int,
    key: c_int,
) -> c_int {
    type Protect = unsafe extern "C" fn(*mut c_void, usize, c_int, c_int) -> c_int;
    // SAFETY: the caller's arguments, unchanged.
    protecting(address, length, access, key, || unsafe {
        match next!(pkey_mprotect as Protect) {
            Some(next) => next(address, length, access, key),
            None => libc::syscall(libc::SYS_pkey_mprotect, address, length, access, key) as c_int,
        }
    })
}

/// Makes a `pkey_mprotect` with these arguments.
#[inline]
pub fn protecting(
    address: *mut c_void,
    length: usize,
    access: c_int,
    key: c_int,
    call: impl FnOnce() -> c_int,
) -> c_int {
    if !watch::is_active() && key == SAME_KEY {
        return call();
    }
    // A signal handler cannot talk to the daemon while its thread does.
    if (HOST.put_off)(review) || Inside::put_off(review) {
        return call();
    }
    let pages = pages::named(address, length);
    let watch = match key {
        ..0 => Watch::over(&pages),
        0 => Watch::own(),
        // Moving pages off a share would lose their key.
        1.. => {
            sharing::withdraw(&pages);
            errno::preserved(Watch::get_or_start);
            Watch::own()
        }
    };
    let Some(watch) = watch else { return call() };
    // A collector may suspend a thread by a signal, and then need our lock.
    signals::blocked(|| {
        let _inside = Inside::enter();
        let mut protections = watch.protections();
        let regions = errno::preserved(|| {
            let regions = watch.regions_over(&pages);
            protections.note(&regions, &pages, access);
            if key > 0 {
                protections.keyed.include(&pages);
            }
            protections.guard(&regions);
            regions
        });
        let result = call();
        errno::preserved(|| {
            if result != 0 {
                // It may have changed some of the pages.
                protections.look_up(watch, &pages);
                protections.guard(&regions);
            } else if key == 0 {
                protections.keyed.clear(&pages);
            }
            protections.unguard(&regions);
        });
        result
    })
}

/// Catches up with changes that could not be dealt with at the time.
fn review() {
    let Some(watch) = Watch::own() else { return };
    if Inside::put_off(review) {
        return;
    }
    errno::preserved(|| {
        signals::blocked(|| {
            let _inside = Inside::enter();
            let mut protections = watch.protections();
            let regions = watch.regions_over(&ALL);
            protections.look_up(watch, &ALL);
            protections.guard(&regions);
            protections.unguard(&regions);
        });
    });
}

/// The registered pages whose protection the program has changed.
#[derive(Default)]
pub struct Protections {
    /// By key, for the regions that have ever been guarded.
    regions: BTreeMap<u32, Protection>,
    /// Pages with a protection key, which a thread can bar without a call.
    keyed: Coverage,
}

#[derive(Default)]
struct Protection {
    /// The pages that lack a right.
    barred: Coverage,
    is_guarded: bool,
    /// `None` until the mappings have been looked at.
    views: Option<Vec<Aside>>,
}

impl Protections {
    pub fn has_key(&self, pages: &Pages) -> bool {
        self.keyed.within(pages).next().is_some()
    }

    fn note(&mut self, regions: &[Region], pages: &Pages, access: c_int) {
        for region in regions {
            let Some(part) = common(&region.pages(), pages) else { continue };
            let needed = if region.is_writable { PROT_READ | PROT_WRITE } else { PROT_READ };
            if access & needed != needed {
                self.regions.entry(region.key).or_default().barred.include(&part);
            } else if let Some(protection) = self.regions.get_mut(&region.key) {
                protection.barred.clear(&part);
            }
        }
    }

    /// Notes what the kernel says. If it does not, the pages count as barred.
    fn look_up(&mut self, watch: &Watch, pages: &Pages) {
        let mut note = |pages: &Pages, access| self.note(&watch.regions_over(pages), pages, access);
        let Ok(mappings) = maps::within(pages, Detail::Plain) else {
            return note(pages, PROT_NONE);
        };
        note(pages, PROT_READ | PROT_WRITE);
        for mapping in &mappings {
            note(&mapping.pages, mapping.access.bits() as c_int);
        }
    }

    fn needs_guard(&self, region: &Region) -> bool {
        let protection = self.regions.get(&region.key);
        protection.is_some_and(|it| !it.barred.is_empty()) || self.has_key(&region.pages())
    }

    /// Guards those that need it.
    pub fn guard(&mut self, regions: &[Region]) {
        let mut has_news = false;
        for region in regions {
            if !self.needs_guard(region) {
                continue;
            }
            let protection = self.regions.entry(region.key).or_default();
            if !protection.is_guarded {
                if protection.views.is_none() && region.is_writable {
                    protection.views = views_of(&region.pages());
                }
                protection.is_guarded = true;
                protection.announce(region.key);
                has_news = true;
            }
        }
        if has_news {
            (HOST.wait_for_copies)();
        }
    }

    /// Gives their speed back to those that need no guard.
    fn unguard(&mut self, regions: &[Region]) {
        for region in regions {
            if !self.needs_guard(region)
                && let Some(protection) = self.regions.get_mut(&region.key)
                && std::mem::take(&mut protection.is_guarded)
            {
                (HOST.unguard)(region.key);
            }
        }
    }

    /// Drops the record and the mappings of a region that the daemon has forgotten.
    pub fn forget(&mut self, key: u32) {
        let views = self.regions.remove(&key).and_then(|protection| protection.views);
        for view in views.iter().flatten() {
            // SAFETY: only that key used them.
            unsafe { aside::unmap(&view.place()) };
        }
    }

    /// Drops the writable second mappings of frozen pages that are about to become private.
    pub fn forget_views(&mut self, pages: &Pages) {
        for (key, protection) in &mut self.regions {
            let Some(views) = &mut protection.views else { continue };
            let stale = views.extract_if(.., |view| common(&view.from, pages).is_some());
            // SAFETY: no key uses frozen pages.
            let count = stale.inspect(|view| unsafe { aside::unmap(&view.place()) }).count();
            if count > 0 && protection.is_guarded {
                protection.announce(*key);
            }
        }
    }
}

impl Protection {
    fn announce(&self, key: u32) {
        let views = self.views.iter().flatten().map(|view| Move {
            from: view.from.start,
            to: view.to,
            length: view.from.len(),
        });
        (HOST.guard)(key, &views.collect::<Vec<_>>());
    }
}

/// Not even a debugger can write to a shared mapping that is read-only.
fn views_of(pages: &Pages) -> Option<Vec<Aside>> {
    let mappings = maps::within(pages, Detail::Plain).ok()?;
    let shared = mappings.into_iter().filter(|mapping| mapping.is_shared).take(HOST.most_views);
    let views = shared.filter_map(|mapping| Aside::view(mapping.pages));
    Some(views.inspect(Aside::settle).collect())
}
