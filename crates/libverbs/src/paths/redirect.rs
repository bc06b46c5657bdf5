//! Decides which paths are ours, and rewrites them.

use std::ffi::CStr;

use libc::c_char;

use super::Failure;
use crate::errno;

pub const PATH_MAX: usize = libc::PATH_MAX as usize;

/// How the paths in the tree begin. `5f1b` is the PCI domain in which the daemon places adapters.
const PREFIXES: [&[u8]; 5] = [
    b"/sys/class/infiniband",
    b"/dev/infiniband",
    b"/sys/devices/pci5f1b:",
    b"/sys/bus/pci/devices/5f1b:",
    b"/sys/class/pci_bus/5f1b:",
];

/// Calls `call` with the path that `path` stands for.
///
/// # Safety
/// `path` is null or a C string.
#[inline]
pub unsafe fn with_redirected<R: Failure>(
    path: *const c_char,
    call: impl FnOnce(*const c_char) -> R,
) -> R {
    // SAFETY: the caller's promise.
    match unsafe { Redirection::of(path) } {
        Some(redirection) => redirection.apply(call),
        None => call(path),
    }
}

/// A path of ours, and the tree that holds it.
pub struct Redirection<'a> {
    pub root: &'static CStr,
    path: &'a CStr,
}

impl Redirection<'_> {
    /// `None` if the path is not ours, or if this process has no fabric.
    ///
    /// # Safety
    /// `path` is null or a C string that outlives the result.
    #[inline]
    pub unsafe fn of(path: *const c_char) -> Option<Self> {
        if path.is_null() {
            return None;
        }
        // SAFETY: the caller's promise.
        let path = unsafe { CStr::from_ptr(path) };
        if path.to_bytes().starts_with(b"/proc/net/sdp") {
            return Some(Self {
                root: errno::preserved(|| crate::verbs::sdp_report_root(path))?,
                path,
            });
        }
        if !is_ours(path.to_bytes()) {
            return None;
        }
        let root = errno::preserved(crate::verbs::sysfs_root)?;
        if path.to_bytes().windows(b"counters".len()).any(|part| part == b"counters") {
            errno::preserved(crate::verbs::write_counters);
        }
        Some(Self { root, path })
    }

    /// Calls `call` with the path inside the tree.
    // Out of line, so that other paths do not need this much of what may be a signal stack.
    #[cold]
    #[inline(never)]
    pub fn apply<R: Failure>(&self, call: impl FnOnce(*const c_char) -> R) -> R {
        let (root, path) = (self.root.to_bytes(), self.path.to_bytes());
        let mut joined = [0u8; PATH_MAX];
        if root.len() + path.len() >= PATH_MAX {
            return R::with_errno(libc::ENAMETOOLONG);
        }
        joined[..root.len()].copy_from_slice(root);
        joined[root.len()..][..path.len()].copy_from_slice(path);
        call(joined.as_ptr().cast())
    }
}

fn is_ours(path: &[u8]) -> bool {
    PREFIXES.iter().any(|prefix| starts_with(path, prefix))
}

/// Compares as the kernel reads paths: `//` and `/./` are one slash.
fn starts_with(mut path: &[u8], prefix: &[u8]) -> bool {
    for expected in prefix {
        match path.split_first() {
            Some((byte, rest)) if byte == expected => path = rest,
            _ => return false,
        }
        if *expected == b'/' {
            while let [b'/', rest @ ..] | [b'.', b'/', rest @ ..] = path {
                path = rest;
            }
        }
    }
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn claims_the_paths_of_rdma_devices() {
        for path in [
            "/sys/class/infiniband",
            "/sys/class/infiniband_verbs/abi_version",
            "//sys/./class//infiniband/softib0",
            "/dev/infiniband/uverbs0",
            "/sys/devices/pci5f1b:00/5f1b:00:00.0/numa_node",
        ] {
            assert!(is_ours(path.as_bytes()), "{path}");
        }
    }

    #[test]
    fn leaves_other_paths_alone() {
        for path in [
            "",
            "/",
            "/sys/class",
            "/sys/class/infini",
            "/sys/devices/pci0000:00",
            "sys/class/infiniband",
            "./dev/infiniband",
            "/mnt/sys/class/infiniband",
        ] {
            assert!(!is_ours(path.as_bytes()), "{path}");
        }
    }

    #[test]
    fn joins_root_and_path_or_says_that_they_are_too_long() {
        let length = |path: &CStr| {
            // SAFETY: `apply` passes a C string.
            Redirection { root: c"/tree", path }
                .apply(|joined| unsafe { libc::strlen(joined) } as isize)
        };
        let path_of = |length| std::ffi::CString::new(vec![b'/'; length]).unwrap();
        assert_eq!(length(&path_of(PATH_MAX - 6)), PATH_MAX as isize - 1);
        assert_eq!((length(&path_of(PATH_MAX - 5)), errno::get()), (-1, libc::ENAMETOOLONG));
    }
}
