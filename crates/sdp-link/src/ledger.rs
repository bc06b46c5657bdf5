//! What a process tells its daemon, and what the daemon tells all its processes.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};
use std::time::Duration;

use rustix::thread::futex;
use softib_shm::{Line, shared_struct};

use crate::trace::Trace;
use crate::{Reason, Statistics};

/// Linux's default for the most that a process can have. Higher ones stay on TCP.
pub const DESCRIPTORS: usize = 1 << 20;
/// Threads beyond this many share, and may then lose a count.
const SHARDS: usize = 256;

/// What a descriptor is, for `softib status`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Note {
    Unknown,
    Listener,
    Tcp(Reason),
}

impl Note {
    #[inline]
    pub fn from_code(code: u8) -> Self {
        match code {
            0 => Self::Unknown,
            1 => Self::Listener,
            _ => Self::Tcp(Reason::from_code(u32::from(code) - 2)),
        }
    }

    pub fn code(self) -> u8 {
        match self {
            Self::Unknown => 0,
            Self::Listener => 1,
            Self::Tcp(reason) => reason as u8 + 2,
        }
    }
}

shared_struct! {
    /// One process's. It may have become another user's, so the daemon trusts none of it.
    pub struct Ledger {
        /// A futex: how many of its messages the daemon has acted on.
        handled: AtomicU32,
        /// How many of its threads sleep on that.
        sleepers: AtomicU32,
        /// How many of its closed connections the other host has yet to confirm.
        pub closing: AtomicU32,
        /// Rises while the daemon works on those.
        pub heartbeat: AtomicU32,
        threads: AtomicU32,
        /// By reason: sent, and received.
        pub tcp_bytes: Line<[[AtomicU64; 2]; Reason::ALL.len()]>,
        statistics: [Line<Statistics>; SHARDS],
        pub trace: Trace,
        /// A [`Note`] for each descriptor.
        pub notes: [AtomicU8; DESCRIPTORS],
    }

    /// The daemon's. Processes can only read it.
    pub struct Board {
        /// Tells this daemon from any other.
        pub nonce: AtomicU64,
        pub is_tracing: AtomicU32,
        /// Nonzero if local connections go as packets too, for a capture or faults.
        pub carries_all: AtomicU32,
        /// Nonzero if some node can reach other hosts.
        pub is_networked: AtomicU32,
        /// Nonzero if the daemon can map no further link.
        pub is_full: AtomicU32,
        /// Nonzero if it can take no further loan either.
        pub lacks_descriptors: AtomicU32,
        pub memory_in_use: Line<AtomicU64>,
        /// By the client's port: how many Hellos from other hosts wait for a socket.
        pub hellos: [AtomicU8; 1 << 16],
    }
}

impl Ledger {
    /// Tells the process that its daemon has acted on so many further messages.
    pub fn add_handled(&self, count: u32) {
        self.handled.fetch_add(count, SeqCst);
        if self.sleepers.load(SeqCst) != 0 {
            let _ = futex::wake(&self.handled, futex::Flags::empty(), i32::MAX as u32);
        }
    }

    /// How many of the first `sent` messages the daemon has yet to act on.
    pub fn unhandled(&self, sent: u32) -> u32 {
        (sent.wrapping_sub(self.handled.load(SeqCst)) as i32).max(0) as u32
    }

    /// Sleeps until the daemon has acted on further messages, unless it has on the first `sent`.
    pub fn await_handling(&self, sent: u32, longest: Duration) {
        self.sleepers.fetch_add(1, SeqCst);
        let handled = self.handled.load(SeqCst);
        if self.unhandled(sent) > 0 {
            let longest = longest.try_into().ok();
            let _ = futex::wait(&self.handled, futex::Flags::empty(), handled, longest.as_ref());
        }
        self.sleepers.fetch_sub(1, SeqCst);
    }

    /// A number for a thread's [`Self::statistics`], from 1.
    pub fn new_thread(&self) -> u32 {
        self.threads.fetch_add(1, Relaxed).wrapping_add(1)
    }

    #[inline]
    pub fn statistics(&self, thread: u32) -> &Statistics {
        &self.statistics[thread.wrapping_sub(1) as usize % SHARDS]
    }

    /// Reading the others would give them pages.
    pub(crate) fn used_statistics(&self) -> &[Line<Statistics>] {
        &self.statistics[..SHARDS.min(self.threads.load(Relaxed) as usize)]
    }
}
