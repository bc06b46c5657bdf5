//! The `issm` device, which a subnet manager holds open to say that it is there.

use std::ffi::{CStr, c_char, c_int};
use std::os::fd::IntoRawFd;
use std::time::Duration;

use rustix::io::FdFlags;
use softib_control::{Call, Failure};
use softib_preload::errno;

use crate::host::HOST;

/// The path of an `issm` device, but for its adapter's number.
pub const ISSM_PATH: &str = "/dev/infiniband/issm";
const RETRY_PERIOD: Duration = Duration::from_millis(20);

/// What `open` gives, if `path` is such a device.
///
/// # Safety
/// `path` is null or a C string.
#[inline]
pub unsafe fn open(path: *const c_char, flags: c_int) -> Option<c_int> {
    // SAFETY: the caller's promise.
    let path = (!path.is_null()).then(|| unsafe { CStr::from_ptr(path) })?;
    let adapter =
        str::from_utf8(path.to_bytes().strip_prefix(ISSM_PATH.as_bytes())?).ok()?.parse().ok()?;
    (flags & libc::O_PATH == 0).then(|| {
        claim(adapter, flags).unwrap_or_else(|Failure { errno, .. }| {
            errno::fail(if errno == libc::ENODEV { libc::ENOENT } else { errno }, -1)
        })
    })
}

/// Only one can have it open, and the others wait.
#[cold]
fn claim(adapter: u32, flags: c_int) -> Result<c_int, Failure> {
    loop {
        match (HOST.open)(&Call::ClaimSm { adapter }) {
            Err(failure) if failure.errno == libc::EAGAIN && flags & libc::O_NONBLOCK == 0 => {
                std::thread::sleep(RETRY_PERIOD)
            }
            claimed => {
                let device = claimed?;
                if flags & libc::O_CLOEXEC == 0 {
                    rustix::io::fcntl_setfd(&device, FdFlags::empty())?;
                }
                return Ok(device.into_raw_fd());
            }
        }
    }
}
