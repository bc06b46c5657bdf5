//! The memory of one connection: for each end an announcement, its waiters, and the ring that it writes.
//!
//! The peer can write anything anywhere in it. So it holds no lock, no pointer and nothing of any
//! other connection, and no value in it decides how long a call takes.

use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};
use std::time::Duration;

use rustix::mm::Advice;
use rustix::thread::futex;
use softib_shm::byte_ring::{ByteRing, RING_BYTES, Tail};
use softib_shm::{Interest, Line, Subscriber, Waiters, shared_struct};

use crate::Reason;

/// A multiple of every page size.
const CONTROL_BYTES: usize = 64 << 10;
/// How far a ring keeps its pages when it is idle.
pub const IDLE_RING_BYTES: u32 = 16 << 10;

/// What an end says of itself: flags, why it leaves, and a count of nudges.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Announcement(pub u32);

impl Announcement {
    /// It has checked its socket, and reads the ring once the other end has moved.
    pub const JOINED: u32 = 1;
    /// It writes to its ring, after [`Half::tcp_bytes`] on TCP.
    pub const MOVED: u32 = 1 << 1;
    /// It wants both directions back on TCP.
    pub const LEAVING: u32 = 1 << 2;
    pub const CLOSED: u32 = 1 << 3;
    /// Its FIN is only a half-close.
    pub const WRITE_SHUT: u32 = 1 << 4;
    /// It wants its ring's head marked as recalled, or as sealed.
    pub const RECALLING: u32 = 1 << 5;
    pub const SEALING: u32 = 1 << 6;
    /// TCP has all that was recalled.
    pub const REPEATED: u32 = 1 << 7;
    /// It has been seen to wait for bytes in the library.
    pub const WAITS: u32 = 1 << 8;
    /// It goes on reading bytes that are behind the head of the other's ring.
    pub const KEEPS: u32 = 1 << 9;
    /// From the daemon alone: the Hello has been accepted; nothing further will cross.
    pub const ANSWERED: u32 = 1 << 14;
    pub const BROKEN: u32 = 1 << 15;

    const REASON_SHIFT: u32 = 16;
    const NUDGE: u32 = 1 << 24;

    #[inline]
    pub fn has(self, flags: u32) -> bool {
        self.0 & flags != 0
    }

    /// Whether its end has repeated on TCP all that it ever will.
    pub fn is_done_repeating(self) -> bool {
        self.has(Self::REPEATED | Self::SEALING)
    }

    pub fn reason(self) -> Reason {
        Reason::from_code((self.0 >> Self::REASON_SHIFT) as u8 as u32)
    }

    pub fn is_nudged_since(self, earlier: Self) -> bool {
        (self.0 ^ earlier.0) >= Self::NUDGE
    }
}

shared_struct! {
    /// Rarely written.
    pub struct Outline {
        announcement: AtomicU32,
        /// A writer that waits for room is woken when no more than this is unread.
        pub low_water: AtomicU32,
        /// Where it last ran.
        pub cpu: AtomicU32,
        /// From the daemon alone: the position up to which the other host has acknowledged bytes.
        pub acknowledged: AtomicU32,
        /// How many bytes it had written to TCP when it moved.
        pub tcp_bytes: AtomicU64,
        /// The waker of its daemon, which acts for it while it is busy.
        pub keeper: AtomicU64,
    }

    struct Sleepers {
        waiters: Waiters,
        /// A futex: the interests of those who sleep on it.
        nap: AtomicU32,
    }

    /// The part of a link that one end writes: its announcement, its waiters and its ring's
    /// positions.
    pub struct Half {
        outline: Line<Outline>,
        sleepers: Line<Sleepers>,
        pub ring: ByteRing,
    }

    /// The layout of a link's memory file.
    pub struct LinkMemory {
        halves: [Half; 2],
        padding: [AtomicU8; CONTROL_BYTES - 2 * size_of::<Half>()],
        bytes: [[AtomicU8; RING_BYTES as usize]; 2],
    }
}

impl std::ops::Deref for Half {
    type Target = Outline;

    #[inline]
    fn deref(&self) -> &Outline {
        &self.outline
    }
}

impl Half {
    #[inline]
    pub fn announcement(&self) -> Announcement {
        Announcement(self.announcement.load(SeqCst))
    }

    /// Adds flags to its announcement. True if that is a change.
    pub fn announce(&self, flags: u32) -> bool {
        self.announcement.load(Acquire) & flags != flags
            && self.announcement.fetch_or(flags, SeqCst) & flags != flags
    }

    /// Adds a flag with a reason, unless it has that flag already.
    pub fn announce_with(&self, flag: u32, reason: Reason) -> bool {
        let old = self.announcement();
        let reason = (reason as u32) << Announcement::REASON_SHIFT;
        !old.has(flag)
            && self.announce(flag | if old.has(Announcement::LEAVING) { 0 } else { reason })
    }

    /// Makes the other end ask the kernel about the TCP connection.
    pub fn nudge(&self) {
        self.announcement.fetch_add(Announcement::NUDGE, SeqCst);
    }

    /// For the daemon, which stands in for this half's end.
    pub(crate) fn copy_announcement(&self, theirs: Announcement) {
        let own = Announcement::ANSWERED | Announcement::BROKEN;
        self.announcement.store(theirs.0 & !own | self.announcement().0 & own, SeqCst);
    }

    #[inline]
    pub fn waiters(&self) -> &Waiters {
        &self.sleepers.waiters
    }

    /// Wakes this half's end. A fence comes between the change and this.
    #[inline]
    pub fn signal(&self, what: Interest, knock: impl FnMut(Subscriber)) {
        let nap = &self.sleepers.nap;
        if nap.load(Relaxed) & u32::from(what.0) != 0 {
            nap.store(0, SeqCst);
            let _ = futex::wake(nap, futex::Flags::empty(), i32::MAX as u32);
        }
        self.waiters().signal(what, knock);
    }

    /// Sleeps until the next signal, unless it `is_too_late` for that. ETIMEDOUT after `longest`.
    pub fn nap(
        &self,
        interest: Interest,
        longest: Duration,
        is_too_late: impl FnOnce() -> bool,
    ) -> rustix::io::Result<()> {
        let nap = &self.sleepers.nap;
        let expected = nap.fetch_or(interest.0.into(), SeqCst) | u32::from(interest.0);
        softib_shm::atomic::fence_after_update();
        if is_too_late() {
            return Ok(());
        }
        futex::wait(nap, futex::Flags::empty(), expected, longest.try_into().ok().as_ref())
    }
}

/// A link as one of its ends sees it.
#[derive(Clone, Copy)]
pub struct Link<'a> {
    memory: &'a LinkMemory,
    side: usize,
}

impl<'a> Link<'a> {
    /// The link as the end with this `serial` sees it.
    #[inline]
    pub fn new(memory: &'a LinkMemory, serial: u64) -> Self {
        Self { memory, side: serial as usize & 1 }
    }

    #[inline]
    #[must_use]
    pub fn reversed(self) -> Self {
        Self { side: self.side ^ 1, ..self }
    }

    #[inline]
    pub fn own(self) -> &'a Half {
        &self.memory.halves[self.side & 1]
    }

    #[inline]
    pub fn theirs(self) -> &'a Half {
        self.reversed().own()
    }

    /// Calls `each` for the one or two parts of the own ring that hold `length` bytes from `offset`.
    /// If the peer touches them meanwhile, its bytes are wrong, and nothing else is.
    #[inline]
    pub fn with_bytes(self, offset: u32, length: u32, mut each: impl FnMut(*mut u8, usize)) {
        let ring = self.memory.bytes[self.side & 1].as_ptr().cast::<u8>().cast_mut();
        let (offset, length) = (offset % RING_BYTES, length.min(RING_BYTES));
        let first = length.min(RING_BYTES - offset);
        each(ring.wrapping_add(offset as usize), first as usize);
        if first < length {
            each(ring, (length - first) as usize);
        }
    }

    /// Where in the own ring `length` bytes go. An empty ring starts again rather than touch a
    /// further page.
    #[inline]
    pub fn place_for(self, length: u32) -> Tail {
        const PAGE: u32 = 4096;
        let ring = &self.own().ring;
        let tail = ring.tail();
        let rewinds = tail.offset() > 0
            && tail.offset() % PAGE + length >= PAGE
            && ring.head().position() == tail.position();
        if rewinds { tail.rewound() } else { tail }
    }

    /// Calls `each` for the first few cache lines of `length` bytes from `offset` in the own ring.
    #[inline]
    pub fn first_lines(self, offset: u32, length: u32, each: impl Fn(&AtomicU8)) {
        const LINE: u32 = 64;
        let ring = &self.memory.bytes[self.side & 1];
        for line in offset / LINE..(offset + length.min(8 * LINE)).div_ceil(LINE) {
            each(&ring[(line * LINE % RING_BYTES) as usize]);
        }
    }

    /// Gives back the pages of the own ring, if no byte in it is needed. Nobody may be writing to it.
    pub fn trim(self) -> bool {
        let is_empty = self.own().ring.observe().is_ok_and(|unread| {
            let is_repeated = self.own().announcement().has(Announcement::REPEATED);
            (unread.length() == 0 || is_repeated)
                && !self.theirs().announcement().has(Announcement::KEEPS)
        });
        if is_empty {
            self.with_bytes(0, RING_BYTES, |start, length| {
                // SAFETY: to all who have the ring it is like a write of zeroes.
                let _ = unsafe { rustix::mm::madvise(start.cast(), length, Advice::LinuxRemove) };
            });
        }
        is_empty
    }
}
