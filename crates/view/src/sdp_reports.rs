//! SDP's files under `/proc/net`, which the daemon writes on demand.

use std::ffi::{CStr, CString};
use std::os::unix::ffi::OsStringExt;
use std::sync::Mutex;

use softib_control::{SdpFile, Settings};
use softib_preload::lock;

/// The directory in which `path` is up to date, if it is one of SDP's files under `/proc/net`.
pub fn root(path: &CStr) -> Option<&'static CStr> {
    let settings = Settings::from_environment().ok()?;
    SdpFile::refresh(&settings, path)?;
    let home = CString::new(settings.location.home().into_os_string().into_vec()).ok()?;
    static HOMES: Mutex<Vec<&CStr>> = Mutex::new(Vec::new());
    let mut homes = lock(&HOMES);
    if homes.last() != Some(&home.as_c_str()) {
        homes.push(Box::leak(home.into_boxed_c_str()));
    }
    homes.last().copied()
}
