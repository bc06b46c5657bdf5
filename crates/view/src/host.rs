//! What the view needs of the library that links it.

use std::ffi::CStr;
use std::os::fd::OwnedFd;

use softib_control::{Call, Failure};

/// The library's side of the view: the process's place on the fabric.
///
/// The library defines one as a static, with `#[unsafe(export_name = "softib_host_of_view")]`.
/// The linker binds it, so it serves other libraries' constructors, which may run before ours.
pub struct Host {
    /// Whether the process has joined the fabric.
    pub is_attached: fn() -> bool,
    /// Joins the fabric unless the process has, and gives the root of this node's tree.
    pub attach: fn() -> Option<&'static CStr>,
    /// Calls the daemon if the process has joined, and waits until that is done.
    pub call: fn(&Call),
    /// Joins as `attach` does, and makes a call that gives a descriptor.
    pub open: fn(&Call) -> Result<OwnedFd, Failure>,
}

#[cfg(not(test))]
unsafe extern "Rust" {
    #[link_name = "softib_host_of_view"]
    pub(crate) safe static HOST: Host;
}

/// The unit tests have no fabric.
#[cfg(test)]
pub(crate) static HOST: Host = Host {
    is_attached: || false,
    attach: || None,
    call: |_| {},
    open: |_| Err(rustix::io::Errno::NODEV.into()),
};
