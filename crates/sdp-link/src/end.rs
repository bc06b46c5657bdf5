//! One socket's record.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};

use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use softib_shm::{Line, shared_struct};

use crate::link::{Link, Phase};
use crate::mutex::RobustMutex;
use crate::region::Region;
use crate::waker::{Interest, Subscribers};

/// Declares an enum that is stored as a number.
macro_rules! coded {
    ($(#[$meta:meta])* $name:ident { $($(#[$variant_meta:meta])* $variant:ident $(: $text:literal)?,)+ }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum $name {
            $($(#[$variant_meta])* $variant,)+
        }

        impl $name {
            pub const ALL: &[Self] = &[$(Self::$variant),+];

            /// Garbage counts as the first.
            #[inline]
            pub fn from_code(code: u32) -> Self {
                *Self::ALL.get(code as usize).unwrap_or(&Self::ALL[0])
            }

            pub fn text(self) -> &'static str {
                match self {
                    $(Self::$variant => [$($text,)? stringify!($variant)][0],)+
                }
            }
        }
    };
}
pub(crate) use coded;

coded! {
    EndState {
        Free,
        /// The daemon cannot yet tell whether its socket is open.
        Allocated,
        /// Every process that has the socket goes through this record.
        Enrolled,
        /// It waits for its peer to offer too.
        Offered,
        Linked,
        /// It stays on TCP.
        Pinned,
        Listening,
        /// Linked, but its connection has not been accepted yet.
        Unclaimed,
    }
}

coded! {
    /// Why a connection is on TCP.
    Reason {
        Young: "it has not carried enough traffic yet",
        Waiting: "its peer has not offered SDP yet",
        Rule: "its mode is tcp",
        Remote: "its peer is on another host or in another network namespace",
        PeerSilent: "its peer never offered SDP: it is not under softib sdp on this fabric, or does not use libc",
        PeerLeft: "its peer went back to TCP, or has closed",
        Stdio: "it was given to stdio, or made a standard stream",
        Exec: "another program inherited it",
        Passed: "it was passed over a Unix socket",
        Asynchronous: "the program uses io_uring or POSIX AIO",
        Option: "a socket option or flag needs the kernel's TCP",
        Shutdown: "it was shut down",
        Urgent: "urgent data was sent before it moved",
        Forked: "it was in use, or not yet connected, during a fork",
        Credentials: "its process changed user or network namespace",
        Unidentified: "sock_diag does not show its peer's socket: that has gone, its address is translated, or the kernel lacks inet_diag",
        Unavailable: "the daemon is gone, or a limit was reached",
        Refused: "nothing there listens for SDP",
        Unanswered: "its Hello was not answered: is the peer under softib sdp with --link roce and that --addr, and UDP port 4791 open?",
        Mtu: "its peer's network interface has a smaller MTU",
        Corrupt: "its packets got no answer, or its shared memory held garbage",
    }
}

/// [`End::flags`]
pub mod flag {
    pub const NONBLOCKING: u32 = 1;
    pub const URGENT_INLINE: u32 = 1 << 1;
    /// It came from `accept`.
    pub const PASSIVE: u32 = 1 << 2;
    /// A message broke the rules. Bytes would be missing, so TCP cannot take over: it is reset.
    pub const BROKEN: u32 = 1 << 3;
    /// The TCP connection has had a FIN or an error.
    pub const TCP_ENDED: u32 = 1 << 4;
    /// The peer closed with bytes unread, and the program has yet to get ECONNRESET.
    pub const RESET_PENDING: u32 = 1 << 5;
    /// The peer has closed a descriptor, which may have been its last.
    pub const NUDGED: u32 = 1 << 6;
    /// Nothing is left in shared memory: the kernel has all of the connection again.
    pub const NATIVE: u32 = 1 << 7;
    /// A listener, or a socket that is connecting, whose rule is `sdp`.
    pub const WANTS_SDP: u32 = 1 << 8;
    /// Its lock's holder seems to be stopped. Whoever has the lock next wakes those who gave up.
    pub const STALLED: u32 = 1 << 10;
    /// It has no socket, and stands for a peer that is reached by packets.
    pub const PROXY: u32 = 1 << 11;
    /// Its TCP connection is to be made once its Hello has been answered.
    pub const CONNECTING: u32 = 1 << 12;
    /// The socket at the other end of its bridge went while the link was open.
    pub const PEER_CLOSED: u32 = 1 << 13;
    /// A proxy whose peer is on another host.
    pub const REMOTE: u32 = 1 << 14;
    /// Its listener's backlog was full when its Hello arrived.
    pub const CROWDED: u32 = 1 << 15;
}

shared_struct! {
    pub struct End {
        state: AtomicU32,
        pub(crate) generation: AtomicU32,
        pub(crate) next_free: AtomicU32,
        reason: AtomicU32,
        /// Its index times two, plus which of its sides this is.
        link: AtomicU32,
        pub flags: AtomicU32,
        /// Rises with whatever a waiter should look at, other than a message.
        pub changes: AtomicU32,
        /// Nonzero while it waits for credits.
        pub(crate) starved: AtomicU32,
        /// Nonzero if the peer found the lock taken, and wants its holder to go on for it.
        /// For a proxy: the daemon has been rung.
        pub(crate) asked: AtomicU32,
        /// Where it last ran.
        pub cpu: AtomicU32,
        pub pid: AtomicU32,
        /// The process from which others have inherited it, until that closes it.
        pub keeper: AtomicU32,
        /// Who gets SIGURG, as F_GETOWN gives it.
        pub owner: AtomicU32,
        /// A listener's, as the kernel has it.
        pub backlog: AtomicU32,
        /// The `--require-traffic` run that it counts for.
        pub run: AtomicU64,
        pub(crate) subscribers: Line<Subscribers>,
        pub(crate) lock: Line<RobustMutex>,
        /// The local address and the peer's, and then both ports.
        addresses: [AtomicU64; 5],
        /// The kernel's cookie for its socket; and once it has offered, for its peer's.
        pub cookies: [AtomicU64; 2],
        /// SO_RCVTIMEO and SO_SNDTIMEO, in microseconds.
        pub timeouts: [AtomicU64; 2],
        /// When the kernel was last asked about the TCP connection, in nanoseconds.
        pub probed_at: AtomicU64,
    }
}

impl End {
    pub(crate) fn reset(&self) {
        for field in [
            &self.reason,
            &self.link,
            &self.flags,
            &self.starved,
            &self.asked,
            &self.owner,
            &self.keeper,
        ] {
            field.store(0, Relaxed);
        }
        self.addresses.iter().chain(&self.timeouts).for_each(|word| word.store(0, Relaxed));
        self.subscribers.clear();
    }

    #[inline]
    pub fn state(&self) -> EndState {
        EndState::from_code(self.state.load(Acquire))
    }

    pub fn set_state(&self, state: EndState) {
        self.state.store(state as u32, SeqCst);
    }

    pub fn change_state(&self, from: EndState, to: EndState) -> bool {
        self.state.compare_exchange(from as u32, to as u32, SeqCst, SeqCst).is_ok()
    }

    #[inline]
    pub fn has(&self, flags: u32) -> bool {
        self.flags.load(Acquire) & flags != 0
    }

    pub fn set_flag(&self, flag: u32, on: bool) {
        if on {
            self.flags.fetch_or(flag, AcqRel)
        } else {
            self.flags.fetch_and(!flag, AcqRel)
        };
    }

    pub fn reason(&self) -> Reason {
        Reason::from_code(self.reason.load(Relaxed))
    }

    /// The first reason stays.
    pub fn give_reason(&self, reason: Reason) {
        let _ = self.reason.compare_exchange(0, reason as u32, Relaxed, Relaxed);
    }

    /// The local address and the peer's, with IPv4 never in IPv6's form.
    pub fn addresses(&self) -> [SocketAddr; 2] {
        let [words @ .., ports] = self.addresses.each_ref().map(|word| word.load(Relaxed));
        [0, 1].map(|side| {
            let bits = u128::from(words[side * 2]) << 64 | u128::from(words[side * 2 + 1]);
            SocketAddr::new(Ipv6Addr::from_bits(bits).to_canonical(), (ports >> (side * 16)) as u16)
        })
    }

    pub fn set_addresses(&self, addresses: [SocketAddr; 2]) {
        let [local, peer] = addresses.map(|address| match address.ip() {
            IpAddr::V4(address) => address.to_ipv6_mapped().to_bits(),
            IpAddr::V6(address) => address.to_bits(),
        });
        let ports = u128::from(addresses[1].port()) << 16 | u128::from(addresses[0].port());
        for (word, value) in
            self.addresses.iter().zip([local >> 64, local, peer >> 64, peer, ports])
        {
            word.store(value as u64, Relaxed);
        }
    }

    /// Counts only once the state says so.
    pub fn set_link(&self, index: u32, side: usize) {
        self.link.store(index << 1 | side as u32, Release);
    }

    /// The link's index, and which of its sides this is.
    #[inline]
    pub fn link(&self) -> Option<(u32, usize)> {
        matches!(self.state(), EndState::Linked | EndState::Unclaimed).then(|| {
            let link = self.link.load(Acquire);
            (link >> 1, link as usize & 1)
        })
    }
}

/// One use of an end's record.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct EndId {
    pub index: u32,
    pub generation: u32,
}

impl From<u64> for EndId {
    fn from(bits: u64) -> Self {
        Self { index: bits as u32, generation: (bits >> 32) as u32 }
    }
}

impl From<EndId> for u64 {
    fn from(id: EndId) -> Self {
        u64::from(id.generation) << 32 | u64::from(id.index)
    }
}

#[derive(Clone, Copy)]
pub struct Handle<'a> {
    pub region: &'a Region,
    pub end: &'static End,
    pub id: EndId,
}

impl<'a> Handle<'a> {
    /// False once the daemon has freed it, after the socket's last descriptor was closed.
    #[inline]
    pub fn is_live(&self) -> bool {
        self.end.generation.load(Acquire) == self.id.generation
            && self.end.state() != EndState::Free
    }

    #[inline]
    pub fn link(&self) -> Option<(Link, usize)> {
        let (index, side) = self.end.link()?;
        let link = self.region.link(index)?;
        // Garbage in the record must not lead into another connection.
        (link.side(side).end.load(Relaxed) == u64::from(self.id)).then_some((link, side))
    }

    /// The two ends of a link are freed together.
    #[inline]
    pub fn peer(&self) -> Option<Handle<'a>> {
        let (link, side) = self.link()?;
        self.region.handle(link.side(1 - side).end.load(Relaxed).into())
    }

    /// Makes all that wait for this end look again.
    pub fn stir(&self) {
        self.end.changes.fetch_add(1, SeqCst);
        self.signal(Interest::ANY);
    }

    #[inline]
    pub fn signal(&self, what: Interest) {
        if self.end.has(flag::PROXY) {
            self.ring_bridge()
        } else {
            self.end.subscribers.signal(self.region, what)
        }
    }

    #[cold]
    fn ring_bridge(&self) {
        if let Some((link, _)) = self.end.link().filter(|_| self.end.asked.load(SeqCst) == 0) {
            self.end.asked.store(1, SeqCst);
            self.region.ring(link);
        }
    }

    pub fn is_bridged(&self) -> bool {
        self.peer().is_some_and(|peer| peer.end.has(flag::PROXY))
    }

    /// The peer's FIN has overtaken its last messages, so what TCP says does not count yet.
    #[inline]
    pub fn is_draining(&self) -> bool {
        self.end.has(flag::PEER_CLOSED) && self.awaits_seal()
    }

    /// Whether messages may still come from the peer.
    pub fn awaits_seal(&self) -> bool {
        let is_open = |(link, side): (Link, usize)| link.side(1 - side).phase() != Phase::Sealed;
        !self.end.has(flag::BROKEN) && self.link().is_some_and(is_open)
    }

    /// SIGURG is ignored unless a program has asked for it.
    #[cold]
    pub fn signal_urgent(&self) {
        let owner = self.end.owner.load(Relaxed) as i32;
        // -1 would be every process.
        let _ = match Pid::from_raw(owner.saturating_abs()).filter(|_| owner != -1) {
            Some(process) if owner > 0 => kill_process(process, Signal::URG),
            Some(group) => kill_process_group(group, Signal::URG),
            None => Ok(()),
        };
    }

    /// From now on both ends write to TCP. What is in shared memory is still read first.
    pub fn return_to_tcp(&self, reason: Reason) {
        use EndState::{Enrolled, Listening, Offered, Pinned};
        self.end.give_reason(reason);
        if [Listening, Enrolled, Offered]
            .into_iter()
            .any(|from| self.end.change_state(from, Pinned))
        {
            self.end.set_flag(flag::NATIVE, true);
        } else if let Some((link, _)) = self.link() {
            if link.revert() {
                self.peer()
                    .inspect(|peer| peer.end.give_reason(Reason::PeerLeft))
                    .inspect(Handle::stir);
            }
        } else if self.end.state() == EndState::Linked {
            // This process cannot map the link. Its bytes are out of reach.
            self.end.set_flag(flag::NATIVE, true);
        }
        self.stir();
    }
}
