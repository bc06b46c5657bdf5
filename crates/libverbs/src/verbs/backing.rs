//! Whether registered pages can be seen from anywhere but their address in this process.

use std::ops::Range;

use rustix::fs::{Mode, OFlags};
use softib_adapter::member::Session;
use softib_shm::descriptor::GuardedFd;

/// In an entry of `/proc/self/pagemap`: the page is a file's, or shared anonymous memory.
const FILE_OR_SHARED: u64 = 1 << 61;
const PRESENT: u64 = 1 << 63;

/// Whether any of the bytes are in shared pages. They have just been found mapped and readable.
pub fn has_shared_pages(session: &Session, bytes: Range<u64>) -> bool {
    let page = rustix::param::page_size() as u64;
    let pages = bytes.start / page..bytes.end.div_ceil(page);
    // The list of mappings always knows, but takes a hundred times as long to read.
    by_pagemap(session, pages.clone()).unwrap_or_else(|| {
        softib_pinning::has_shared(&((pages.start * page) as usize..(pages.end * page) as usize))
    })
}

/// `None` if the process may not read that, or a page has not been faulted in.
fn by_pagemap(session: &Session, mut pages: Range<u64>) -> Option<bool> {
    let open = || rustix::fs::open(c"/proc/self/pagemap", OFlags::CLOEXEC, Mode::empty()).ok();
    let file = session.pagemap.get_or_init(|| GuardedFd::new(open()?).ok()).as_ref()?;
    let mut buffer = [[0; 8]; 512];
    while !pages.is_empty() {
        let entries = &mut buffer[..(pages.end - pages.start).min(512) as usize];
        let read = rustix::io::pread(file, entries.as_flattened_mut(), pages.start * 8).ok()?;
        if read != size_of_val(entries)
            || entries.iter().any(|entry| u64::from_ne_bytes(*entry) & PRESENT == 0)
        {
            return None;
        }
        if entries.iter().any(|entry| u64::from_ne_bytes(*entry) & FILE_OR_SHARED != 0) {
            return Some(true);
        }
        pages.start += entries.len() as u64;
    }
    Some(false)
}
