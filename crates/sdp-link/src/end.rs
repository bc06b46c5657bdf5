//! The state of one socket. The processes that hold it share this, as they share the socket.

use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};

use softib_shm::{Line, Waiters, shared_struct};
use strum::FromRepr;

use crate::Reason;
use crate::mutex::RobustMutex;

/// Whether a socket is on TCP or has a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromRepr)]
pub enum EndState {
    /// It is on TCP, and may move.
    Tcp,
    Linked,
    /// It stays on TCP.
    Pinned,
}

/// Where the bytes go that a linked end writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromRepr)]
pub enum Outbound {
    /// To TCP, until both ends have joined.
    Tcp,
    Ring,
    /// Nowhere, until it is decided what becomes of the unread ones.
    Ending,
    /// Nowhere, until the unread ones have been repeated on TCP.
    Repeating,
    /// Nowhere, until a distant reader knows that the ring's bytes come first.
    Sealing,
    /// To TCP again.
    Done,
}

bitflags::bitflags! {
    /// What is known of a socket, and of its present link.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct EndFlags: u32 {
        const NONBLOCKING = 1;
        /// TCP_INQ is set.
        const TELLS_QUEUE = 1 << 1;
        /// It came from `accept`.
        const PASSIVE = 1 << 2;
        /// Another program may have used it, so a difference from the kernel's counts proves nothing.
        const EXCUSED = 1 << 3;
        const HAS_LINKED = 1 << 4;
        /// A long write has waited for the peer's offer.
        const HAS_PAUSED = 1 << 5;
        /// Its peer is on another host, and may be reached by packets.
        const REMOTE = 1 << 6;
        /// Its lock's holder seems to be stopped.
        const STALLED = 1 << 7;

        /// The flags that follow belong to one link.
        const OF_LINK = 0xffff << 8;
        /// The other end of its link is the daemon.
        const BRIDGED = 1 << 8;
        /// Its TCP connection is to be made once its Hello has been answered.
        const CONNECTING = 1 << 9;
        const LEAVING = 1 << 10;
        /// The TCP connection has had a FIN or an error.
        const TCP_ENDED = 1 << 11;
        /// It has read all that TCP had before the ring's bytes.
        const PAST_TCP = 1 << 12;
        /// The unread bytes of the inbound ring come on TCP.
        const RECALLED = 1 << 13;
        /// They stay in the ring after all, between [`End::kept`].
        const KEPT = 1 << 14;
        /// Nothing further comes from the inbound ring.
        const INBOUND_OVER = 1 << 15;
        /// The program has shut down its writing, and the FIN follows the repeated bytes.
        const OWES_FIN = 1 << 16;
        /// The daemon puts the recall off while the reader gets on.
        const LINGERS = 1 << 17;
    }
}

shared_struct! {
    /// What calls on a socket that is on SDP use most, and then the rest.
    pub struct End {
        /// The kernel's name for its socket. Zero in a record that is free.
        pub cookie: AtomicU64,
        /// Names its link. The lowest bit says which half of that is its own.
        pub serial: AtomicU64,
        state: AtomicU32,
        outbound: AtomicU32,
        pub flags: AtomicU32,
        /// Rises with whatever a waiter should look at, other than what the link shows.
        pub changes: AtomicU32,
        /// How many writes have found no room, and have not waited for it.
        pub refusals: AtomicU32,
        /// The peer's announcement, as it was last acted on.
        pub seen_announcement: AtomicU32,
        /// What the next call gets, because the kernel has lost it.
        pub pending_error: AtomicU32,
        /// The outbound ring: its head as last seen, the most that may be unread, and how far it
        /// has pages.
        pub known_head: AtomicU32,
        pub window: AtomicU32,
        pub extent: AtomicU32,
        /// The number of the inbound ring's newest post that has been seen.
        pub seen_post: AtomicU32,
        /// The token of the process that wrote last.
        pub writer: AtomicU32,
        /// The serial of the link for which the daemon has a descriptor of the socket, or zero.
        pub loan: AtomicU64,
        pub lock: RobustMutex,
        /// The daemon that has its link.
        pub keeper: AtomicU64,
        /// Bytes written and read on SDP, less those that were repeated.
        pub sdp_bytes: [AtomicU64; 2],
        /// Nanoseconds: when those last grew, and when the kernel was asked before a write, before
        /// a read, and for the window.
        pub active_at: [AtomicU64; 2],
        pub probed_at: [AtomicU64; 3],
        pub calls: AtomicU64,
        /// Bytes written and read on TCP, as the hooks have counted them.
        pub tcp_bytes: [AtomicU64; 2],
        /// SO_SNDTIMEO and SO_RCVTIMEO, in microseconds.
        pub timeouts: [AtomicU64; 2],
        /// The count of calls at which it next offers SDP.
        pub next_offer: AtomicU64,
        /// Nanoseconds: when it made its offer, and until when blocking writes and all writes wait
        /// for the answer.
        pub offered_at: AtomicU64,
        pub held_until: AtomicU64,
        pub paused_until: AtomicU64,
        /// The count of calls at its offer.
        pub offered_after: AtomicU64,
        /// Since when the outbound ring's head has been at `known_head`, with bytes unread.
        pub stuck_since: AtomicU64,
        /// A head and a tail.
        pub kept: [AtomicU64; 2],
        /// How many of TCP's bytes come before the inbound ring's.
        pub tcp_before: AtomicU64,
        reason: AtomicU32,
        /// How many short-lived links in a row have ended with bytes unread.
        pub strikes: AtomicU32,
        /// How many unread bytes have been repeated.
        pub(crate) repeated: AtomicU32,
        /// The program's keep-alive settings, while the daemon's are in their place.
        pub(crate) keepalive: AtomicU32,
        pub waiters: Waiters,
        /// For ending the outbound ring, which the daemon does without `lock`: a writer may be
        /// stopped with that. It also keeps the serial from changing.
        pub recall_lock: RobustMutex,
    }

    /// The ends that one process has made since it last forked.
    pub struct EndPage {
        pub ends: [Line<End>; 128],
    }
}

impl End {
    /// Clears a record that has just been taken. Its locks are free.
    pub fn reset(&self) {
        let small = [&self.state, &self.flags, &self.pending_error, &self.reason, &self.strikes];
        for word in small {
            word.store(0, Relaxed);
        }
        let large =
            [&self.serial, &self.loan, &self.offered_at, &self.held_until, &self.paused_until];
        for word in large.into_iter().chain(&self.sdp_bytes).chain(&self.active_at) {
            word.store(0, Relaxed);
        }
        self.waiters.clear();
    }

    /// Gives it a new link, with those of the flags that are [`EndFlags::OF_LINK`].
    pub fn attach(&self, serial: u64, flags: EndFlags) {
        let small = [&self.outbound, &self.seen_announcement, &self.known_head, &self.seen_post];
        for word in small.into_iter().chain([&self.extent, &self.repeated, &self.keepalive]) {
            word.store(0, Relaxed);
        }
        self.writer.store(0, Relaxed);
        self.stuck_since.store(0, Relaxed);
        self.set_flag(EndFlags::OF_LINK, false);
        self.set_flag(flags, true);
        self.set_reason(Reason::Waiting);
        self.serial.store(serial, SeqCst);
        self.set_state(EndState::Linked);
    }

    #[inline]
    pub fn state(&self) -> EndState {
        EndState::from_repr(self.state.load(Acquire) as usize).unwrap_or(EndState::Tcp)
    }

    pub fn set_state(&self, state: EndState) {
        self.state.store(state as u32, SeqCst);
    }

    #[inline]
    pub fn outbound(&self) -> Outbound {
        Outbound::from_repr(self.outbound.load(SeqCst) as usize).unwrap_or(Outbound::Tcp)
    }

    pub fn change_outbound(&self, from: Outbound, to: Outbound) -> bool {
        self.outbound.compare_exchange(from as u32, to as u32, SeqCst, SeqCst).is_ok()
    }

    /// Whether any of `flags` is set.
    #[inline]
    pub fn has(&self, flags: EndFlags) -> bool {
        self.flags.load(Acquire) & flags.bits() != 0
    }

    /// Sets or clears a flag, and gives whether it was set before.
    pub fn set_flag(&self, flag: EndFlags, on: bool) -> bool {
        let before = if on {
            self.flags.fetch_or(flag.bits(), SeqCst)
        } else {
            self.flags.fetch_and(!flag.bits(), SeqCst)
        };
        before & flag.bits() != 0
    }

    /// Notes that the daemon no longer has the socket for the link with this serial.
    pub fn end_loan(&self, serial: u64) {
        let _ = self.loan.compare_exchange(serial, 0, SeqCst, Relaxed);
    }

    pub fn reason(&self) -> Reason {
        Reason::from_code(self.reason.load(Relaxed))
    }

    pub fn set_reason(&self, reason: Reason) {
        self.reason.store(reason as u32, Relaxed);
    }

    /// Asks for its link to end. The first reason stays, unless only the new one is lasting.
    pub fn ask_to_leave(&self, reason: Reason) {
        if !self.has(EndFlags::LEAVING) || (reason.is_lasting() && !self.reason().is_lasting()) {
            self.set_reason(reason);
        }
        self.set_flag(EndFlags::LEAVING, true);
    }

    /// Adds to a count that only the holder of a lock changes.
    #[inline]
    pub fn add(count: &AtomicU64, amount: u64) {
        count.store(count.load(Relaxed).wrapping_add(amount), Relaxed);
    }
}
