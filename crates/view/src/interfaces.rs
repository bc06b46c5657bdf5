//! The `device` link that an adapter gives to a network interface which has none.

use std::ffi::CStr;

use libc::c_int;
use rustix::fs::FileType;

use crate::grafts::{Entry, exists, identity};
use crate::inside;
use crate::tree::{self, View};

/// Where Linux keeps the interfaces that have no device.
pub const VIRTUAL: &str = "/sys/devices/virtual/net";
pub const LINK: &CStr = c"device";

/// An interface's name and a slash, or nothing.
#[derive(Clone, Copy, Default)]
pub struct Interface {
    bytes: [u8; libc::IFNAMSIZ],
    length: u8,
}

impl Interface {
    /// The one in [`VIRTUAL`] whose directory `path` names.
    #[cold]
    pub fn at(dir: c_int, path: &[u8]) -> Option<Self> {
        inside::resolve(dir, if path.is_empty() { b"." } else { path }, |real| {
            let name = real.strip_prefix(VIRTUAL.as_bytes())?.strip_prefix(b"/")?;
            let mut bytes = [b'/'; libc::IFNAMSIZ];
            bytes[..libc::IFNAMSIZ - 1].get_mut(..name.len())?.copy_from_slice(name);
            (!name.contains(&b'/')).then_some(Self { bytes, length: name.len() as u8 + 1 })
        })
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes[..self.length.into()]
    }

    /// What its listing gains. Only a daemon knows which interface an adapter has.
    pub fn entry(&self) -> Option<Entry> {
        let link = [VIRTUAL.as_bytes(), b"/", self.as_bytes(), LINK.to_bytes()].concat();
        if exists(&link[..]) {
            return None;
        }
        let View::At(root) = tree::for_listing() else { return None };
        let (_, inode) = identity(libc::AT_FDCWD, [root.to_bytes(), &link].concat())?;
        Some(Entry { name: LINK.into(), inode, kind: FileType::Symlink })
    }
}
