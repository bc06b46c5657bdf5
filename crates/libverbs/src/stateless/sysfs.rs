//! Reading a device's sysfs attributes.

use std::ffi::{CStr, OsStr};
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;

use libc::{c_char, c_int};

use crate::errno;

/// The root of sysfs.
#[unsafe(no_mangle)]
pub extern "C" fn ibv_get_sysfs_path() -> *const c_char {
    c"/sys".as_ptr()
}

/// Reads `dir/file` as a C string without its last newline. Returns the length, or -1.
///
/// # Safety
/// `dir` and `file` are C strings, and `buffer` is writable for `size` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_read_sysfs_file(
    dir: *const c_char,
    file: *const c_char,
    buffer: *mut u8,
    size: usize,
) -> c_int {
    if dir.is_null() || file.is_null() || buffer.is_null() {
        return errno::fail(libc::EINVAL, -1);
    }
    // SAFETY: the caller's promise.
    let path =
        unsafe { [CStr::from_ptr(dir).to_bytes(), CStr::from_ptr(file).to_bytes()] }.join(&b'/');
    match read_attribute(OsStr::from_bytes(&path), size) {
        Ok(text) => {
            // SAFETY: `text` has at most `size` bytes.
            unsafe { buffer.copy_from_nonoverlapping(text.as_ptr(), text.len()) };
            (text.len() - 1) as c_int
        }
        Err(error) => errno::fail(error.raw_os_error().unwrap_or(libc::EIO), -1),
    }
}

/// Returns at most `size` bytes, of which the last is NUL.
fn read_attribute(path: &OsStr, size: usize) -> io::Result<Vec<u8>> {
    let mut text = Vec::new();
    // This `open` is the path shim's, even if the library was not preloaded.
    File::open(path)?.take(size.min(c_int::MAX as usize) as u64).read_to_end(&mut text)?;
    text.pop_if(|last| *last == b'\n');
    if text.len() == size {
        return Err(io::Error::from_raw_os_error(libc::EOVERFLOW));
    }
    text.push(0);
    Ok(text)
}
