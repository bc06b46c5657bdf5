//! The hook on detaching System V shared memory.

use libc::{c_int, c_void};
use rustix::fs::{Mode, OFlags};

use super::pages::Pages;
use super::{freeze, watch};
use crate::errno;

/// # Safety
/// As for libc's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn shmdt(address: *const c_void) -> c_int {
    if watch::is_active() {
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

/// Nothing else tells how large the segment at an address is. `std::fs` would make `shmdt` a
/// cancellation point.
fn own_maps() -> rustix::io::Result<Vec<u8>> {
    let file = rustix::fs::open(c"/proc/self/maps", OFlags::CLOEXEC, Mode::empty())?;
    let mut maps = Vec::new();
    loop {
        maps.reserve(4096);
        if rustix::io::read(&file, rustix::buffer::spare_capacity(&mut maps))? == 0 {
            return Ok(maps);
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
