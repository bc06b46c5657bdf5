//! The sockets of a run's `softib` command, for processes that cannot write to its journal.
//!
//! A process that has changed its user must reach them, so anybody can. The command takes only
//! datagrams that start with a key, which is nowhere but in the run's environment.

use std::fmt;
use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::io::{Errno, Result, retry_on_intr};
use rustix::net::{SendFlags, SocketAddrUnix};
use serde::{Deserialize, Serialize};

/// How long a sender waits for a command that is stopped.
const PATIENCE: Duration = Duration::from_secs(5);

/// What a process needs to reach a run's sockets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mailbox {
    pub key: [u8; 16],
    /// The inode of the command's network namespace.
    network: u64,
}

impl Mailbox {
    /// A mailbox with a random key, in this network namespace.
    pub fn new() -> Result<Self> {
        let mut key = [0; 16];
        rustix::rand::getrandom(&mut key[..], rustix::rand::GetRandomFlags::empty())?;
        Ok(Self { key, network: own_network().unwrap_or_default() })
    }

    /// Reads what `Display` writes.
    pub fn parse(text: &str) -> Option<Self> {
        let (key, network) = text.split_once('.')?;
        let key = u128::from_str_radix(key, 16).ok()?.to_be_bytes();
        Some(Self { key, network: network.parse().ok()? })
    }

    /// The socket that another network namespace can reach.
    pub fn path(journal: &Path) -> PathBuf {
        crate::Journal::twin_of(journal).with_extension("socket")
    }

    /// The socket that another root directory or mount namespace can reach.
    pub fn abstract_address(journal: &Path) -> Result<SocketAddrUnix> {
        let name = journal.file_name().unwrap_or_default();
        SocketAddrUnix::new_abstract_name(name.as_encoded_bytes())
    }

    /// Sends bytes to the command that reads `journal`. False if neither socket took them.
    pub(crate) fn post(&self, journal: &Path, bytes: &[u8]) -> bool {
        let Ok(socket) = UnixDatagram::unbound() else { return false };
        let _ = socket.set_write_timeout(Some(PATIENCE));
        let datagram = [&self.key, bytes].concat();
        let addresses = [SocketAddrUnix::new(Self::path(journal)), Self::abstract_address(journal)];
        addresses.iter().flatten().any(|address| {
            retry_on_intr(|| rustix::net::sendto(&socket, &datagram, SendFlags::NOSIGNAL, address))
                .is_ok()
        })
    }

    /// True only if the command is known to have ended.
    pub(crate) fn is_closed(&self, journal: &Path) -> bool {
        let Ok(socket) = UnixDatagram::unbound() else { return false };
        let reached = Self::abstract_address(journal)
            .and_then(|address| rustix::net::connect(&socket, &address));
        reached == Err(Errno::CONNREFUSED) && own_network().is_none_or(|own| own == self.network)
    }
}

fn own_network() -> Option<u64> {
    rustix::fs::stat("/proc/self/ns/net").ok().map(|status| status.st_ino)
}

impl fmt::Display for Mailbox {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:x}.{}", u128::from_be_bytes(self.key), self.network)
    }
}
