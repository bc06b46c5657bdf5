//! Reaching a fabric's daemon, without waiting for ever for one that is stopped.

use std::path::Path;
use std::time::Duration;

use softib_control::{Connection, Failure, Location};

const PATIENCE: Duration = Duration::from_secs(5);
/// For work that should not fail because a daemon is busy, or is taking its time to leave.
const LONG_PATIENCE: Duration = Duration::from_secs(30);

/// Connects to a fabric's daemon, with a limit on how long it may take to answer. `None` if the
/// fabric is not running.
pub fn open(location: &Location) -> Result<Option<Connection>, Failure> {
    Connection::open_within(location, Some(PATIENCE))
}

pub fn open_patiently(location: &Location) -> Result<Option<Connection>, Failure> {
    Connection::open_within(location, Some(LONG_PATIENCE))
}

pub fn open_or_start(location: &Location, executable: &Path) -> Result<Connection, Failure> {
    open_patiently(location)?.map_or_else(|| Connection::open_or_start(location, executable), Ok)
}
