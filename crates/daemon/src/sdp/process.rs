//! A process under libsdp.

use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;

use rustc_hash::FxHashSet;
use softib_control::{SdpProcess, Tally};
use softib_sdp_link::{Bell, Counter, Ledger, Totals, waker};
use softib_shm::{Sealed, Subscriber};

use super::view::Family;
use crate::handles::LinkSerial;

/// Names a process. None is used twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ProcessId(pub u64);

/// A datagram socket of a process's network namespace.
#[derive(Clone)]
pub struct Knocker(pub Rc<OwnedFd>);

impl Bell for Knocker {
    fn knock(&self, sleeper: Subscriber) {
        waker::knock(self.0.as_fd(), sleeper);
    }

    /// We are that bridge, and move it on ourselves.
    fn ring_bridge(&self, _: u64) {}
}

/// A process, as the daemon reaches it.
pub struct Process {
    pub channel: OwnedFd,
    /// Its waker, which is also our way into its network namespace.
    pub knocker: Knocker,
    pub ledger: Sealed<Ledger>,
    /// Zero outside our pid namespace.
    pub pid: i32,
    pub details: SdpProcess,
    pub family: Family,
    /// The serials of those that it holds.
    pub links: FxHashSet<LinkSerial>,
    pub is_knocked: bool,
}

impl Process {
    pub fn tally(&self) -> Tally {
        let mut totals = Totals::default();
        totals.include_process(&self.ledger);
        Tally {
            messages: totals
                .counter(Counter::Data)
                .saturating_add(totals.counter(Counter::PostRecv)),
            requested_bytes: totals.counter(Counter::TxBytes),
            served_bytes: totals.counter(Counter::RxBytes),
        }
    }
}
