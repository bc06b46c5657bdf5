//! The real directories that hold entries of ours.

use std::ffi::{CStr, CString};
use std::os::fd::BorrowedFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use libc::c_int;
use rustix::fs::{AtFlags, Dir, DirEntry, Mode, OFlags};

use crate::errno;

/// A real directory, and how the names of our entries in it begin.
pub struct Graft {
    pub parent: &'static str,
    prefix: &'static str,
}

/// `5f1b` is the PCI domain in which the daemon places adapters.
pub static GRAFTS: [Graft; 8] = [
    Graft { parent: "/sys/class", prefix: "infiniband" },
    Graft { parent: "/dev", prefix: "infiniband" },
    Graft { parent: "/sys/devices", prefix: "pci5f1b:" },
    Graft { parent: "/sys/bus/pci/devices", prefix: "5f1b:" },
    Graft { parent: "/sys/class/pci_bus", prefix: "5f1b:" },
    Graft { parent: "/sys/bus/pci/drivers", prefix: "softib" },
    Graft { parent: "/sys/class/misc", prefix: "rdma_cm" },
    Graft { parent: "/sys/devices/virtual/misc", prefix: "rdma_cm" },
];

/// By byte: whether a name of ours can begin with it. Every path is tested, so this comes first.
pub static INITIALS: [bool; 256] = {
    let (mut initials, mut index) = ([false; 256], 0);
    while index < GRAFTS.len() {
        initials[GRAFTS[index].prefix.as_bytes()[0] as usize] = true;
        index += 1;
    }
    initials
};

/// A file's device and inode.
pub type Identity = (u64, u64);

/// Of what `path` names, from the directory `dir`, without the hooks.
pub fn identity(dir: c_int, path: impl rustix::path::Arg) -> Option<Identity> {
    // An absolute path may come with any number.
    let dir = if dir < 0 { libc::AT_FDCWD } else { dir };
    // SAFETY: it is used only during the program's call, and at worst gives EBADF.
    let dir = unsafe { BorrowedFd::borrow_raw(dir) };
    let status = rustix::fs::statat(dir, path, AtFlags::EMPTY_PATH).ok()?;
    Some((status.st_dev, status.st_ino))
}

pub fn exists(path: impl rustix::path::Arg) -> bool {
    identity(libc::AT_FDCWD, path).is_some()
}

impl Graft {
    /// The one whose real directory `path` names. Most directories cost one system call.
    pub fn at(dir: c_int, path: impl rustix::path::Arg) -> Option<&'static Self> {
        let found = identity(dir, path)?;
        if !may_hold_grafts(found.0) {
            return None;
        }
        GRAFTS.iter().find(|graft| graft.is_at(found))
    }

    pub fn is_at(&self, directory: Identity) -> bool {
        identity(libc::AT_FDCWD, self.parent) == Some(directory)
    }

    /// Whether a path, relative to the directory, starts with an entry of ours.
    #[inline]
    pub fn claims(&self, path: &[u8]) -> bool {
        path.starts_with(self.prefix.as_bytes())
    }

    /// Ours that the real directory lacks, and so has to gain in a listing.
    pub fn entries(&self) -> Vec<DirEntry> {
        let Some(root) = errno::preserved(crate::verbs::sysfs_root) else { return Vec::new() };
        let path = [root.to_bytes(), self.parent.as_bytes()].concat();
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let listing = rustix::fs::open(path, flags, Mode::empty()).and_then(Dir::new);
        let mut entries: Vec<_> = listing.into_iter().flatten().map_while(Result::ok).collect();
        entries.retain(|entry| {
            self.claims(entry.file_name().to_bytes())
                && !exists(join(self.parent.as_bytes(), entry.file_name()))
        });
        entries
    }
}

pub fn join(directory: &[u8], name: &CStr) -> CString {
    let directory = directory.strip_suffix(b"/").unwrap_or(directory);
    CString::new([directory, b"/", name.to_bytes()].concat()).unwrap_or_default()
}

/// Whether `/sys` or `/dev` is on this device.
fn may_hold_grafts(device: u64) -> bool {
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
