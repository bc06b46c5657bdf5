//! A member's way to its daemon.

use std::os::fd::OwnedFd;
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustix::event::{PollFd, PollFlags, Timespec};
use softib_control::{Call, Connection, Failure, Reply};
use softib_shm::descriptor::GuardedFd;

/// Carries a member's calls and bells to the daemon. The simulator has its own.
pub trait Control: Send + Sync {
    /// Makes a call, and gives its reply and descriptors. A process makes one at a time, and
    /// `on_turn` runs when this one is next.
    fn exchange(&self, call: &Call, on_turn: &dyn Fn()) -> Result<(Reply, Vec<OwnedFd>), Failure>;

    /// Has the daemon look at the bells that have been rung.
    fn wake(&self);

    /// What has become of the daemon, if it is gone.
    fn loss(&self) -> Option<String>;
}

/// The daemon's socket, and its eventfd.
pub(super) struct Descriptors {
    pub connection: Mutex<Connection>,
    pub doorbell: GuardedFd,
}

impl Descriptors {
    fn connection(&self) -> MutexGuard<'_, Connection> {
        self.connection.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Control for Descriptors {
    fn exchange(&self, call: &Call, on_turn: &dyn Fn()) -> Result<(Reply, Vec<OwnedFd>), Failure> {
        let mut connection = self.connection();
        on_turn();
        connection.exchange(call, &[])
    }

    fn wake(&self) {
        let _ = rustix::io::write(&self.doorbell, &1u64.to_ne_bytes());
    }

    fn loss(&self) -> Option<String> {
        let connection = self.connection.try_lock().ok()?;
        let mut socket = [PollFd::new(&*connection, PollFlags::empty())];
        if rustix::event::poll(&mut socket, Some(&Timespec::default())) != Ok(1) {
            return None;
        }
        Some(connection.explain_loss(&"it was killed, or stopped by `softib down`"))
    }
}
