//! The path of the `issm` device, which a subnet manager holds open to say that it is there.

use std::ffi::{c_char, c_int};

use rustix::io::Errno;
use softib_view::ISSM_PATH;

use super::{choose_smi, negative_on_failure};

/// Gives the path of the file that a subnet manager holds open.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn umad_get_issm_path(
    name: *const c_char,
    port: c_int,
    out: *mut u8,
    room: c_int,
) -> c_int {
    negative_on_failure(|| {
        // SAFETY: the caller passes a name or null.
        let path = format!("{ISSM_PATH}{}\0", unsafe { choose_smi(name, port) }?.0);
        if out.is_null() || room < path.len() as c_int {
            return Err(Errno::INVAL.into());
        }
        // SAFETY: the caller passes that much room.
        unsafe { out.copy_from_nonoverlapping(path.as_ptr(), path.len()) };
        Ok(0)
    })
}
