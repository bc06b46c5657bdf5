//! The hook on detaching System V shared memory.

use libc::{c_int, c_void};

use super::pages::{Pages, own_maps};
use super::{freeze, watch};
use crate::errno;

/// # Safety
/// As for libc's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn shmdt(address: *const c_void) -> c_int {
    if watch::is_active() {
        // Nothing else tells how large the segment at an address is.
        let maps = errno::preserved(own_maps).unwrap_or_default();
        for pages in attached_at(address as usize, &String::from_utf8_lossy(&maps)) {
            // SAFETY: the call is about to unmap them.
            unsafe { freeze::set_aside(&pages) };
        }
    }
    // SAFETY: the caller's promise.
    unsafe {
        match next!(shmdt as unsafe extern "C" fn(*const c_void) -> c_int) {
            Some(next) => next(address),
            None => libc::syscall(libc::SYS_shmdt, address) as c_int,
        }
    }
}

/// What is left of the segment that was attached at `address`.
fn attached_at(address: usize, maps: &str) -> Vec<Pages> {
    let mut segment = None;
    let parts = maps.lines().filter_map(|line| {
        let hex = |text| usize::from_str_radix(text, 16).ok();
        let [range, _, offset, _, id, name, ..] = line.split_whitespace().collect::<Vec<_>>()[..]
        else {
            return None;
        };
        let (start, end) = range.split_once('-')?;
        let pages = hex(start)?..hex(end)?;
        let belongs = name.starts_with("/SYSV")
            && pages.start.checked_sub(address) == hex(offset)
            && *segment.get_or_insert(id) == id;
        belongs.then_some(pages)
    });
    parts.collect()
}
