//! What the kernel says of this process's mappings.

use std::ffi::CStr;

use rustix::fs::{Mode, OFlags};
use rustix::mm::ProtFlags;

use crate::pages::{Pages, common};

/// One entry of this process's memory map.
pub struct Mapping {
    pub pages: Pages,
    pub access: ProtFlags,
    pub is_shared: bool,
    pub offset: u64,
    /// The device and inode of its file.
    pub file: (u64, u64),
    /// The first word of its file's path, or a label such as `[heap]`.
    pub name: String,
    /// Known only from [`Detail::WithFlags`].
    pub wipes_on_fork: bool,
}

impl Mapping {
    /// Ordinary anonymous memory, and not a stack that grows.
    pub fn is_anonymous(&self) -> bool {
        matches!(&*self.name, "" | "[heap]") || self.name.starts_with("[anon:")
    }
}

/// How much to read about each mapping.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Detail {
    Plain,
    /// Slow, as the kernel walks all page tables for it.
    WithFlags,
}

/// The mappings within `pages`, cut to them, in order.
pub fn within(pages: &Pages, detail: Detail) -> rustix::io::Result<Vec<Mapping>> {
    let text = read_own(match detail {
        Detail::Plain => [c"/proc/thread-self/maps", c"/proc/self/maps"],
        Detail::WithFlags => [c"/proc/thread-self/smaps", c"/proc/self/smaps"],
    })?;
    let mut all: Vec<Mapping> = Vec::new();
    for line in text.lines() {
        match (line.strip_prefix("VmFlags:"), all.last_mut()) {
            (Some(flags), Some(last)) => last.wipes_on_fork = flags.contains(" wf"),
            _ => all.extend(parse(line)),
        }
    }
    let cut = |whole: Mapping| {
        let part = common(&whole.pages, pages)?;
        let offset = whole.offset + (part.start - whole.pages.start) as u64;
        Some(Mapping { pages: part, offset, ..whole })
    };
    Ok(all.into_iter().filter_map(cut).collect())
}

/// Whether the mappings, which are [`within`] `pages`, leave no hole.
pub fn fill(mappings: &[Mapping], pages: &Pages) -> bool {
    mappings.iter().map(|mapping| mapping.pages.len()).sum::<usize>() == pages.len()
}

/// Whether all of `pages` are mapped, and readable or else `writable`.
pub fn is_mapped(pages: &Pages, writable: bool) -> bool {
    let need = if writable { ProtFlags::WRITE } else { ProtFlags::READ };
    let mappings = within(pages, Detail::Plain).unwrap_or_default();
    fill(&mappings, pages) && mappings.iter().all(|mapping| mapping.access.contains(need))
}

/// Whether any of the pages is in a shared mapping, or that cannot be told.
pub fn has_shared(pages: &Pages) -> bool {
    within(pages, Detail::Plain).ok().is_none_or(|all| all.iter().any(|mapping| mapping.is_shared))
}

/// The number after `name` in the process's status.
pub fn status<const N: usize>(names: [&str; N]) -> [Option<u64>; N] {
    let text = read_own([c"/proc/thread-self/status", c"/proc/self/status"]).unwrap_or_default();
    names.map(|name| {
        let rest = text.lines().find_map(|line| line.strip_prefix(name))?;
        rest.split_whitespace().next()?.parse().ok()
    })
}

fn parse(line: &str) -> Option<Mapping> {
    let hex = |text| u64::from_str_radix(text, 16).ok();
    let mut fields = line.split_whitespace();
    let (start, end) = fields.next()?.split_once('-')?;
    let rights = fields.next()?;
    let offset = hex(fields.next()?)?;
    let (major, minor) = fields.next()?.split_once(':')?;
    let inode = fields.next()?.parse().ok()?;
    let letters = [('r', ProtFlags::READ), ('w', ProtFlags::WRITE), ('x', ProtFlags::EXEC)];
    Some(Mapping {
        pages: hex(start)? as usize..hex(end)? as usize,
        access: letters.iter().filter(|it| rights.contains(it.0)).map(|it| it.1).collect(),
        is_shared: rights.ends_with('s'),
        offset,
        file: (rustix::fs::makedev(hex(major)? as u32, hex(minor)? as u32), inode),
        name: fields.next().unwrap_or_default().to_owned(),
        wipes_on_fork: false,
    })
}

/// The second path is of no use once the main thread has exited. `std::fs` would be a cancellation
/// point.
fn read_own([thread, process]: [&CStr; 2]) -> rustix::io::Result<String> {
    let open = |path| rustix::fs::open(path, OFlags::CLOEXEC, Mode::empty());
    let file = open(thread).or_else(|_| open(process))?;
    let mut bytes = Vec::new();
    loop {
        bytes.reserve(4096);
        if rustix::io::read(&file, rustix::buffer::spare_capacity(&mut bytes))? == 0 {
            return Ok(String::from_utf8_lossy(&bytes).into_owned());
        }
    }
}
