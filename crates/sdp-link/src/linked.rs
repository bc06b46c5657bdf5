//! An end together with its link.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use softib_shm::{Interest, Subscriber};

use crate::link::{Announcement, Link};
use crate::{End, EndFlags, IDLE_RING_BYTES, Outbound, Reason};

/// A way to wake sleepers, from the network namespace of their connection.
pub trait Bell {
    fn knock(&self, sleeper: Subscriber);

    /// Wakes the daemon that is the other end of this link.
    fn ring_bridge(&self, serial: u64);
}

/// An end, its link, and the means to wake the peer.
#[derive(Clone, Copy)]
pub struct Linked<'a> {
    pub end: &'a End,
    pub link: Link<'a>,
    pub bell: &'a dyn Bell,
}

impl End {
    /// Makes all that wait for this end look again.
    pub fn stir(&self, bell: &dyn Bell) {
        self.changes.fetch_add(1, SeqCst);
        softib_shm::atomic::fence_after_update();
        self.waiters.signal(Interest::NEWS, |sleeper| bell.knock(sleeper));
    }
}

impl Linked<'_> {
    /// Wakes those whom [`End::stir`] does, and also those who sleep on the link alone.
    pub fn stir(self) {
        self.end.stir(self.bell);
        self.link.own().signal(Interest::NEWS, |sleeper| self.bell.knock(sleeper));
    }

    /// Wakes the peer's waiters that have this interest.
    #[inline]
    pub fn signal_peer(self, what: Interest) {
        self.link.theirs().signal(what, |sleeper| {
            if self.end.has(EndFlags::BRIDGED) {
                self.bell.ring_bridge(self.end.serial.load(Relaxed));
            } else {
                self.bell.knock(sleeper);
            }
        });
    }

    /// Adds flags to the own announcement, and tells the peer.
    pub fn announce(self, flags: u32) {
        if self.link.own().announce(flags) {
            self.signal_peer(Interest::NEWS);
        }
    }

    /// Whether the peer has bytes to read in the own ring, or they are still to be repeated.
    pub fn has_unread(self) -> bool {
        self.end.outbound() != Outbound::Done
            && self.link.own().ring.observe().is_ok_and(|unread| unread.length() > 0)
    }

    /// Whether the own ring is in use, and has so much unread that waiting is cheaper than a recall.
    pub fn has_much_unread(self) -> bool {
        self.end.outbound() == Outbound::Ring
            && self.link.own().ring.observe().is_ok_and(|unread| unread.length() > IDLE_RING_BYTES)
    }

    /// Wakes the peer's daemon, which acts on the own announcement if the peer is busy.
    pub fn knock_at_peers_daemon(self) {
        self.bell.knock(Subscriber { waker: self.link.theirs().keeper.load(Relaxed), key: 0 });
    }

    /// Stops further writes from going to the ring. True if that is a change.
    pub fn end_outbound(self) -> bool {
        self.end.change_outbound(Outbound::Tcp, Outbound::Ending)
            || self.end.change_outbound(Outbound::Ring, Outbound::Ending)
    }

    /// Begins to take both directions back to TCP.
    pub fn leave(self, reason: Reason) {
        self.end.ask_to_leave(reason);
        let has_ended = self.end_outbound();
        if self.link.own().announce_with(Announcement::LEAVING, self.end.reason()) || has_ended {
            self.signal_peer(Interest::NEWS);
            self.stir();
        }
    }

    /// Leaves if the peer, or another holder of the socket, has asked for that.
    pub fn follow_leave(self) {
        let theirs = self.link.theirs().announcement();
        if self.end.has(EndFlags::LEAVING) {
            self.leave(self.end.reason());
        } else if theirs.has(Announcement::LEAVING) {
            self.leave(theirs.reason().for_peer());
        }
    }
}
