//! Telling a process from whatever else has its pid: another namespace's, a later one, or the
//! program that it has become by `exec`.

use std::io;

use rustix::mm::{Advice, MapFlags, ProtFlags};

/// A random cookie, on a page of its own at a random address.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Identity {
    pub cookie_address: u64,
    pub cookie: u64,
}

impl Identity {
    /// Makes a new one for this process. Its children do not inherit the page.
    pub fn renew() -> io::Result<Self> {
        let mut bytes = [[0; 8]; 2];
        rustix::rand::getrandom(bytes.as_flattened_mut(), rustix::rand::GetRandomFlags::empty())?;
        let [cookie, chance] = bytes.map(u64::from_ne_bytes);
        // The stack is at the top of the address space, whose second quarter programs leave empty.
        let quarter = (bytes.as_ptr().addr() as u64).next_power_of_two() / 4;
        let length = rustix::param::page_size();
        let wish = (quarter + chance % quarter) as usize / length * length;
        let rights = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: without MAP_FIXED the page replaces nothing, and it is ours alone.
        let page = unsafe {
            let page = rustix::mm::mmap_anonymous(wish as _, length, rights, MapFlags::PRIVATE)?;
            page.cast::<u64>().write(cookie);
            let _ = rustix::mm::madvise(page, length, Advice::LinuxDontFork);
            page
        };
        Ok(Self { cookie_address: page.expose_provenance() as u64, cookie })
    }

    /// A byte of the page that means nothing. A copy that starts there fails in any other program.
    pub(crate) fn witness(self) -> u64 {
        self.cookie_address.wrapping_add(size_of_val(&self.cookie) as u64)
    }
}
