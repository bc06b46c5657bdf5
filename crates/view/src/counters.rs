//! The daemon writes a port's counters only on demand, also for a reader that is inside the tree.

use libc::c_int;

use crate::grafts::identity;

/// How the names of the counters that change begin.
const NAMES: [&str; 8] =
    ["port_", "link_downed", "requests_", "rnr_wait", "req_", "resp_", "flushes", "cq_overruns"];
/// What only a port has, as seen from a directory of its counters.
const LANDMARK: &[u8] = b"../gid_attrs";

/// Has a port's counters rewritten if `path`, from the directory `dir`, names one.
#[inline]
pub fn refresh_if_named(dir: c_int, path: &[u8]) {
    let start = path.iter().rposition(|byte| *byte == b'/').map_or(0, |slash| slash + 1);
    let (directory, name) = path.split_at(start);
    if NAMES.iter().any(|prefix| name.starts_with(prefix.as_bytes())) && is_of_port(dir, directory)
    {
        crate::tree::root(true);
    }
}

#[cold]
#[inline(never)]
fn is_of_port(dir: c_int, directory: &[u8]) -> bool {
    let mut path = [0; 255];
    let Some(path) = path.get_mut(..directory.len() + LANDMARK.len()) else { return false };
    path[..directory.len()].copy_from_slice(directory);
    path[directory.len()..].copy_from_slice(LANDMARK);
    identity(dir, &*path).is_some()
}
