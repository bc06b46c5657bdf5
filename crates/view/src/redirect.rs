//! Decides which paths are ours, and rewrites them.

use std::ffi::CStr;
use std::os::fd::AsRawFd;

use libc::{c_char, c_int};
use softib_preload::errno;

use crate::grafts::{GRAFTS, Graft, INITIALS, exists, identity, may_hold_grafts};
use crate::host::HOST;
use crate::interfaces::{self, Interface};
use crate::{ErrorValue, counters, inside, sdp_reports, tree};

pub const PATH_MAX: usize = libc::PATH_MAX as usize;
const INTERFACES: &str = "/sys/class/net/";

/// Calls `call` with the path that `path`, from the directory `dir`, stands for.
///
/// # Safety
/// `path` is null or a C string.
#[inline]
pub unsafe fn with_redirected<R: ErrorValue>(
    dir: c_int,
    path: *const c_char,
    call: impl FnOnce(*const c_char) -> R,
) -> R {
    // SAFETY: the caller's promise.
    match unsafe { Redirection::of(dir, path) } {
        Some(redirection) => redirection.apply(call),
        None => call(path),
    }
}

/// The absolute path that a program's stands for, in parts.
#[derive(Clone, Copy)]
pub struct Redirection<'a> {
    /// The tree's, or empty on the way out of it.
    pub root: &'static CStr,
    parent: &'static str,
    interface: Interface,
    rest: &'a [u8],
}

impl<'a> Redirection<'a> {
    /// Finds where in the tree a path leads. `None` if the path is not ours, or if this process has
    /// no fabric.
    ///
    /// # Safety
    /// `path` is null or a C string that outlives the result.
    #[inline]
    pub unsafe fn of(dir: c_int, path: *const c_char) -> Option<Self> {
        if !crate::is_address(path) {
            return None;
        }
        // SAFETY: the caller's promise.
        Self::find(dir, unsafe { CStr::from_ptr(path) })
    }

    fn find(dir: c_int, path: &'a CStr) -> Option<Self> {
        let rest = path.to_bytes();
        if rest.starts_with(b"/proc/net/sdp") {
            let root = errno::preserved(|| sdp_reports::root(path))?;
            return Some(Self { root, parent: "", interface: Interface::default(), rest });
        }
        if let Some((parent, rest)) = through_graft(dir, rest) {
            return Self::in_tree(parent, rest);
        }
        if rest.starts_with(b"/sys/") {
            return Self::of_virtual_interface(dir, rest)
                .or_else(|| Self::of_interface(rest))
                .or_else(|| Self::of_absent_parent(rest));
        }
        if is_device_link(rest)
            && let Some(link) = Self::of_virtual_interface(dir, rest)
        {
            return Some(link);
        }
        if !rest.starts_with(b"/") {
            counters::refresh_if_named(dir, rest);
        }
        if rest.starts_with(b"view-") {
            // A walk that comes by the tree's own name may clear away the fabric's directory.
            inside::set_entered(false);
        }
        if rest == b".." || rest.starts_with(b"../") {
            return Self::out_of_tree(dir, &rest[2..]);
        }
        None
    }

    #[cold]
    fn in_tree(parent: &'static str, rest: &'a [u8]) -> Option<Self> {
        if parent == "/sys/class" && is_within_adapter(rest) {
            // Such a program does use RDMA: it keeps the fabric, or learns why there is none.
            errno::preserved(HOST.attach)?;
        }
        let root = tree::root(rest.windows(b"counters".len()).any(|part| part == b"counters"))?;
        inside::set_entered(true);
        let whole = Self { root, parent, interface: Interface::default(), rest };
        let mut end = 0;
        for name in rest.split(|byte| *byte == b'/') {
            end += name.len();
            if name == b".."
                && let Some(graft) = (Self { rest: &rest[..end], ..whole }).graft()
            {
                return Self::from_real(graft, &rest[end..]);
            }
            end += 1;
        }
        Some(whole)
    }

    /// Goes on from a graft's real directory, perhaps into the tree again.
    fn from_real(graft: &Graft, rest: &'a [u8]) -> Option<Self> {
        let rest = &rest[rest.iter().take_while(|byte| **byte == b'/').count()..];
        let real = inside::open_directory(libc::AT_FDCWD, graft.parent.as_bytes())?;
        match through_graft(real.as_raw_fd(), rest) {
            Some((parent, rest)) => Self::in_tree(parent, rest),
            None => Some(Self {
                root: c"",
                parent: graft.parent,
                interface: Interface::default(),
                rest,
            }),
        }
    }

    /// An adapter's interface has it for its `device`.
    #[cold]
    fn of_virtual_interface(dir: c_int, path: &'a [u8]) -> Option<Self> {
        let mut starts = (0..path.len()).filter(|start| *start == 0 || path[start - 1] == b'/');
        let (before, rest) = path.split_at(starts.find(|start| is_device_link(&path[*start..]))?);
        let interface = Interface::at(dir, before)?;
        let whole = Self { interface, ..Self::in_tree(interfaces::VIRTUAL, rest)? };
        let link = Self { rest: interfaces::LINK.to_bytes(), ..whole };
        link.examine(|link| identity(libc::AT_FDCWD, link)).map(|_| whole)
    }

    /// An interface that has a real device keeps that, which gains only the adapter's classes.
    #[cold]
    fn of_interface(path: &'a [u8]) -> Option<Self> {
        let mut names = path.strip_prefix(INTERFACES.as_bytes())?.splitn(3, |byte| *byte == b'/');
        let interface = names.next()?;
        names.next().filter(|name| *name == b"device")?;
        let device = &path[..INTERFACES.len() + interface.len() + b"/device".len()];
        if !names.next().unwrap_or_default().starts_with(b"infiniband") || !exists(device) {
            return None;
        }
        let whole = Self::in_tree("", path)?;
        Self { rest: device, ..whole }
            .examine(|device| identity(libc::AT_FDCWD, device))
            .map(|_| whole)
    }

    /// On a machine without PCI, for one, the directories that hold our entries are ours too.
    #[cold]
    fn of_absent_parent(path: &'a [u8]) -> Option<Self> {
        let name = path.strip_suffix(b"/").unwrap_or(path);
        let leads_to =
            |parent: &str| matches!(parent.as_bytes().strip_prefix(name), Some([] | [b'/', ..]));
        if !GRAFTS.iter().any(|graft| leads_to(graft.parent)) || exists(name) {
            return None;
        }
        Self::in_tree("", path)
    }

    /// A walk that has entered the tree must come out in the real directory, which it may check.
    #[cold]
    fn out_of_tree(dir: c_int, rest: &'a [u8]) -> Option<Self> {
        let graft = inside::has_entered().then(|| mirrored_at(dir, b".."))??;
        Self::from_real(graft, rest)
    }

    fn graft(&self) -> Option<&'static Graft> {
        self.examine(|path| mirrored_at(libc::AT_FDCWD, path.to_bytes()))
    }

    fn examine<R>(&self, look: impl FnOnce(&CStr) -> Option<R>) -> Option<R> {
        let mut found = None;
        errno::preserved(|| {
            self.apply(|path| {
                // SAFETY: `apply` passes a C string.
                found = look(unsafe { CStr::from_ptr(path) });
                0 as c_int
            })
        });
        found
    }

    /// Calls `call` with the whole path.
    // Out of line, so that other paths do not need this much of what may be a signal stack.
    /// Makes a call with the redirected path.
    #[cold]
    #[inline(never)]
    pub fn apply<R: ErrorValue>(&self, call: impl FnOnce(*const c_char) -> R) -> R {
        let slash: &[u8] = if self.parent.is_empty() { b"" } else { b"/" };
        let mut joined = [0u8; PATH_MAX];
        let mut length = 0;
        for part in [
            self.root.to_bytes(),
            self.parent.as_bytes(),
            slash,
            self.interface.as_bytes(),
            self.rest,
        ] {
            if length + part.len() >= PATH_MAX {
                return R::with_errno(libc::ENAMETOOLONG);
            }
            joined[length..][..part.len()].copy_from_slice(part);
            length += part.len();
        }
        call(joined.as_ptr().cast())
    }
}

/// Whether a path starts with the name of an interface's link to its device.
#[inline]
fn is_device_link(path: &[u8]) -> bool {
    matches!(path.strip_prefix(interfaces::LINK.to_bytes()), Some([] | [b'/', ..]))
}

/// Whether a path from `/sys/class` goes on below a device, as `infiniband/NAME/ports` does.
fn is_within_adapter(path: &[u8]) -> bool {
    let names = path.split(|byte| *byte == b'/').take_while(|name| *name != b"..");
    names.filter(|name| !matches!(*name, b"" | b".")).count() > 2
}

/// The graft whose real directory this directory of the tree stands for.
fn mirrored_at(dir: c_int, path: &[u8]) -> Option<&'static Graft> {
    let find = |shown: &[u8]| GRAFTS.iter().find(|graft| graft.parent.as_bytes() == shown);
    inside::examine(dir, path, find).filter(|graft| exists(graft.parent))
}

/// Splits a path that leads through an entry of ours into that entry's directory and the rest.
///
/// Only a name like one of ours costs system calls, which ask where the path has led by then.
fn through_graft(dir: c_int, path: &[u8]) -> Option<(&'static str, &[u8])> {
    for (start, byte) in path.iter().enumerate() {
        if !INITIALS[*byte as usize] || (start > 0 && path[start - 1] != b'/') {
            continue;
        }
        let (before, rest) = path.split_at(start);
        for graft in GRAFTS.iter().filter(|graft| graft.claims(rest)) {
            let is_spelled_out = before.strip_suffix(b"/") == Some(graft.parent.as_bytes());
            if is_spelled_out || leads_to(dir, before, graft) {
                return Some((graft.parent, rest));
            }
        }
    }
    None
}

#[cold]
#[inline(never)]
fn leads_to(dir: c_int, path: &[u8], graft: &Graft) -> bool {
    // rustix takes a longer path to the heap, and a hook may run in a signal handler.
    path.len() < 256
        && identity(dir, path).is_some_and(|found| may_hold_grafts(found.0) && graft.is_at(found))
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsRawFd;

    use super::*;

    fn split(dir: &str, path: &str) -> Option<(&'static str, String)> {
        let dir = std::fs::File::open(dir).unwrap();
        let (parent, rest) = through_graft(dir.as_raw_fd(), path.as_bytes())?;
        Some((parent, String::from_utf8_lossy(rest).into_owned()))
    }

    #[test]
    fn claims_the_paths_of_rdma_devices() {
        for (dir, path, parent, rest) in [
            ("/", "/sys/class/infiniband", "/sys/class", "infiniband"),
            ("/", "//sys/./class//infiniband_mad/x", "/sys/class", "infiniband_mad/x"),
            ("/", "dev/infiniband/uverbs0", "/dev", "infiniband/uverbs0"),
            ("/sys/class", "infiniband", "/sys/class", "infiniband"),
            ("/sys/class", "../devices/pci5f1b:00/", "/sys/devices", "pci5f1b:00/"),
        ] {
            assert_eq!(split(dir, path), Some((parent, rest.into())), "{path}");
        }
    }

    #[test]
    fn leaves_other_paths_alone() {
        for path in [
            "",
            "/",
            "/sys/class",
            "/sys/class/infini",
            "/dev/infiniband-tests",
            "/sys/devices/pci0000:00",
            "/usr/include/infiniband",
            "infiniband",
            "./dev/infiniband",
            "/mnt/sys/class/infiniband",
        ] {
            assert_eq!(split("/usr", path), None, "{path}");
        }
    }

    #[test]
    fn joins_root_and_path_or_says_that_they_are_too_long() {
        let length = |rest: &[u8]| {
            // SAFETY: `apply` passes a C string.
            Redirection { root: c"/tree", parent: "", interface: Interface::default(), rest }
                .apply(|joined| unsafe { libc::strlen(joined) } as isize)
        };
        assert_eq!(length(&[b'/'; PATH_MAX - 6]), PATH_MAX as isize - 1);
        assert_eq!((length(&[b'/'; PATH_MAX - 5]), errno::get()), (-1, libc::ENAMETOOLONG));
    }
}
