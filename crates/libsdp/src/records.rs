//! The memory in which the holders of a socket share its state.
//!
//! A child has the pages that its parent had at the fork, and may become another user's. So no
//! later socket gets a record in them.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use softib_sdp_link::{End, EndPage};
use softib_shm::Sealed;
use softib_shm::descriptor::GuardedFd;

struct Page {
    memory: Sealed<EndPage>,
    /// For the daemon.
    file: GuardedFd,
    is_shared: AtomicBool,
}

/// The pages that no other process has.
pub struct Pages(Vec<Arc<Page>>);

/// The place of a socket's `End` in shared memory.
pub struct Record {
    page: Arc<Page>,
    pub index: usize,
    pub cookie: u64,
}

impl Page {
    fn new() -> std::io::Result<Arc<Self>> {
        let file = Sealed::<EndPage>::create_file(c"softib-sockets")?;
        let (memory, file) = (Sealed::map(&file)?, GuardedFd::beyond_limit(file)?);
        Ok(Arc::new(Self { memory, file, is_shared: false.into() }))
    }

    fn take(self: &Arc<Self>, cookie: u64) -> Option<Record> {
        // A daemon that was stopped may still be at work on one. A raw fork may share the page.
        let is_taken = |end: &End| {
            end.cookie.load(Relaxed) == 0
                && end.recall_lock.try_lock().is_some()
                && end.cookie.compare_exchange(0, cookie, Acquire, Relaxed).is_ok()
        };
        let has_room = Arc::strong_count(self) <= self.memory.ends.len();
        let index = has_room.then(|| self.memory.ends.iter().position(|end| is_taken(end)))??;
        self.memory.ends[index].reset();
        Some(Record { page: self.clone(), index, cookie })
    }
}

impl Pages {
    pub const fn new() -> Self {
        Self(Vec::new())
    }

    pub fn take(&mut self, cookie: u64) -> Option<Record> {
        let record = self.0.iter().find_map(|page| page.take(cookie));
        self.0.retain(|page| Arc::strong_count(page) > 1);
        record.or_else(|| {
            self.0.push(Page::new().ok()?);
            self.0.last()?.take(cookie)
        })
    }

    /// Before a fork.
    pub fn share(&mut self) {
        for page in self.0.drain(..) {
            page.is_shared.store(true, Relaxed);
        }
    }
}

impl Record {
    #[inline]
    pub fn end(&self) -> &End {
        &self.page.memory.ends[self.index]
    }

    pub fn file(&self) -> BorrowedFd<'_> {
        self.page.file.as_fd()
    }

    /// Whether other processes may hold the socket too.
    pub fn is_shared(&self) -> bool {
        self.page.is_shared.load(Relaxed)
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        let end = self.end();
        if !self.is_shared() && end.serial.load(Relaxed) == 0 {
            let _ = end.cookie.compare_exchange(self.cookie, 0, Release, Relaxed);
        }
    }
}
