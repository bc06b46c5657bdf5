//! The real directories that hold entries of ours.

use std::ffi::{CStr, CString};
use std::os::fd::BorrowedFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use libc::c_int;
use rustix::fs::{AtFlags, Dir, FileType, Mode, OFlags};

use crate::interfaces::Interface;
use crate::tree::{self, View};

/// A real directory, and how the names of our entries in it begin.
pub struct Graft {
    pub parent: &'static str,
    prefix: &'static str,
    kind: FileType,
    /// What a daemon writes there. A name with `#` is there once for each adapter's bus.
    names: &'static [&'static str],
}

/// A directory entry that is added to a real directory's listing.
pub struct Entry {
    pub name: CString,
    pub inode: u64,
    pub kind: FileType,
}

const fn graft(
    parent: &'static str,
    prefix: &'static str,
    kind: FileType,
    names: &'static [&'static str],
) -> Graft {
    Graft { parent, prefix, kind, names }
}

const CLASSES: [&str; 3] = ["infiniband", "infiniband_mad", "infiniband_verbs"];

/// `5f1b` is the PCI domain in which the daemon places adapters.
pub static GRAFTS: [Graft; 8] = [
    graft("/sys/class", "infiniband", FileType::Directory, &CLASSES),
    graft("/dev", "infiniband", FileType::Directory, &["infiniband"]),
    graft("/sys/devices", "pci5f1b:", FileType::Directory, &["pci5f1b:#"]),
    graft("/sys/bus/pci/devices", "5f1b:", FileType::Symlink, &["5f1b:#:00.0"]),
    graft("/sys/class/pci_bus", "5f1b:", FileType::Symlink, &["5f1b:#"]),
    graft("/sys/bus/pci/drivers", "softib", FileType::Directory, &["softib"]),
    graft("/sys/class/misc", "rdma_cm", FileType::Symlink, &["rdma_cm"]),
    graft("/sys/devices/virtual/misc", "rdma_cm", FileType::Directory, &["rdma_cm"]),
];

/// By byte: whether a name of ours can begin with it. Every path is tested, so this comes first.
pub static INITIALS: [bool; 256] = {
    let mut initials = [false; 256];
    let mut index = 0;
    while index < GRAFTS.len() {
        initials[GRAFTS[index].prefix.as_bytes()[0] as usize] = true;
        index += 1;
    }
    initials
};

/// A file's device and inode.
pub type Identity = (u64, u64);

/// The directory that a program has passed with a path, for the time of its call.
pub fn borrow(dir: c_int) -> BorrowedFd<'static> {
    // An absolute path may come with any number.
    let dir = if dir < 0 { libc::AT_FDCWD } else { dir };
    // SAFETY: it is used only during the program's call, and at worst gives EBADF.
    unsafe { BorrowedFd::borrow_raw(dir) }
}

/// The device and inode of what `path` names, from the directory `dir`, without the hooks.
pub fn identity(dir: c_int, path: impl rustix::path::Arg) -> Option<Identity> {
    let status = rustix::fs::statat(borrow(dir), path, AtFlags::EMPTY_PATH).ok()?;
    Some((status.st_dev, status.st_ino))
}

pub fn exists(path: impl rustix::path::Arg) -> bool {
    identity(libc::AT_FDCWD, path).is_some()
}

/// Our entries in the directory at `path`, if it may have any. Most cost one system call.
pub fn entries_at(dir: c_int, path: &CStr) -> Option<Vec<Entry>> {
    let found = identity(dir, path).filter(|found| may_hold_grafts(found.0))?;
    match GRAFTS.iter().find(|graft| graft.is_at(found)) {
        Some(graft) => Some(graft.entries()),
        None => Some(Vec::from_iter(Interface::at(dir, path.to_bytes())?.entry())),
    }
}

impl Graft {
    pub fn is_at(&self, directory: Identity) -> bool {
        identity(libc::AT_FDCWD, self.parent) == Some(directory)
    }

    /// Whether a path, relative to the directory, starts with an entry of ours.
    #[inline]
    pub fn claims(&self, path: &[u8]) -> bool {
        // Every `open` below a name that is claimed pays a system call, so `softib-1` is not.
        path.strip_prefix(self.prefix.as_bytes()).is_some_and(|rest| {
            self.prefix.ends_with(':') || matches!(rest, [] | [b'/' | b'_', ..])
        })
    }

    /// Ours that the real directory lacks, and so has to gain in a listing.
    fn entries(&self) -> Vec<Entry> {
        let mut entries = match tree::for_listing() {
            View::At(root) => self.written(root),
            View::Expected(adapters) => self.expected(adapters),
            View::Absent => Vec::new(),
        };
        entries.retain(|entry| !exists(join(self.parent.as_bytes(), &entry.name)));
        entries
    }

    fn written(&self, root: &CStr) -> Vec<Entry> {
        let path = [root.to_bytes(), self.parent.as_bytes()].concat();
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let listing = rustix::fs::open(path, flags, Mode::empty()).and_then(Dir::new);
        let all = listing.into_iter().flatten().map_while(Result::ok);
        let mut entries: Vec<_> = all
            .filter(|entry| self.claims(entry.file_name().to_bytes()))
            .map(|entry| Entry {
                name: entry.file_name().into(),
                inode: entry.ino(),
                kind: entry.file_type(),
            })
            .collect();
        // As the expected ones are, so that a position holds when a daemon starts.
        entries.sort_by(|one, other| one.name.cmp(&other.name));
        entries
    }

    fn expected(&self, adapters: usize) -> Vec<Entry> {
        let mut entries = Vec::new();
        for name in self.names {
            for bus in 0..if name.contains('#') { adapters } else { 1 } {
                let name =
                    CString::new(name.replace('#', &format!("{bus:02x}"))).unwrap_or_default();
                // It has no inode yet, and some programs skip an entry whose number is 0.
                entries.push(Entry { name, inode: u32::MAX.into(), kind: self.kind });
            }
        }
        entries
    }
}

/// The path of `name` in `directory`.
pub fn join(directory: &[u8], name: &CStr) -> CString {
    let directory = directory.strip_suffix(b"/").unwrap_or(directory);
    CString::new([directory, b"/", name.to_bytes()].concat()).unwrap_or_default()
}

/// Whether `/sys` or `/dev` is on this device.
pub fn may_hold_grafts(device: u64) -> bool {
    /// The last that was neither. A walk of a tree asks about the same one again and again.
    static OTHER: AtomicU64 = AtomicU64::new(0);
    if OTHER.load(Relaxed) == device {
        return false;
    }
    let is_on_it = |path| identity(libc::AT_FDCWD, path).is_some_and(|found| found.0 == device);
    let may = is_on_it(c"/sys") || is_on_it(c"/dev");
    if !may {
        OTHER.store(device, Relaxed);
    }
    may
}
