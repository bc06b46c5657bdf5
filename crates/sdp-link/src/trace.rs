//! The event log of OFED's `/proc/net/sdpprf`. Each process has its own.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use rustix::time::ClockId;
use softib_shm::{Line, shared_struct};
use softib_wire::sdp::Bsdh;
use strum::{FromRepr, IntoStaticStr};

const EVENTS: u64 = 1 << 16;

/// What an [`Event`] records.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromRepr, IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum EventKind {
    Sent,
    Received,
    /// The program has read.
    Read,
}

/// One entry of the trace: a message that was sent or received, or a read.
#[derive(Clone, Copy, Debug)]
pub struct Event {
    pub kind: EventKind,
    pub nanoseconds: u64,
    pub pid: u32,
    pub cpu: u16,
    /// The local port, and the peer's.
    pub ports: [u16; 2],
    pub header: Bsdh,
    /// Its own send credits, before and after.
    pub credits: [u8; 2],
}

shared_struct! {
    struct Entry {
        /// Its number plus one, or zero while it is being written.
        stamp: AtomicU64,
        words: [AtomicU64; 5],
    }

    /// A ring of a process's newest events.
    pub struct Trace {
        next: Line<AtomicU64>,
        first: AtomicU64,
        entries: [Entry; EVENTS as usize],
    }
}

impl Trace {
    pub fn clear(&self) {
        self.first.store(self.next.load(Relaxed), Relaxed);
    }

    /// Records an event, with the present time.
    #[cold]
    pub fn add(&self, kind: EventKind, ports: [u16; 2], header: Bsdh, credits: [u32; 2]) {
        let time = rustix::time::clock_gettime(ClockId::Monotonic);
        let [local, peer] = ports.map(u64::from);
        let pid = rustix::process::getpid().as_raw_nonzero().get() as u64;
        let [front, back]: [u64; 2] = zerocopy::transmute!(header.emit());
        let words = [
            time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64,
            pid << 32 | local << 16 | peer,
            (rustix::thread::sched_getcpu() as u64) << 32
                | (kind as u64) << 16
                | u64::from(credits[0] << 8 | credits[1]) & 0xffff,
            front,
            back,
        ];
        let number = self.next.fetch_add(1, Relaxed);
        let entry = &self.entries[(number % EVENTS) as usize];
        entry.stamp.store(0, Relaxed);
        entry.words.iter().zip(words).for_each(|(word, value)| word.store(value, Release));
        entry.stamp.store(number.wrapping_add(1), Release);
    }

    /// The newest, oldest first.
    pub fn events(&self) -> impl Iterator<Item = Event> {
        let next = self.next.load(Relaxed);
        (self.first.load(Relaxed).max(next.saturating_sub(EVENTS))..next).filter_map(|number| {
            let entry = &self.entries[(number % EVENTS) as usize];
            let is_whole = || entry.stamp.load(Acquire) == number + 1;
            let words = is_whole().then(|| entry.words.each_ref().map(|word| word.load(Acquire)));
            let [nanoseconds, who, what, front, back] = words.filter(|_| is_whole())?;
            Some(Event {
                kind: EventKind::from_repr(usize::from((what >> 16) as u8))
                    .unwrap_or(EventKind::Sent),
                nanoseconds,
                pid: (who >> 32) as u32,
                cpu: (what >> 32) as u16,
                ports: [(who >> 16) as u16, who as u16],
                header: Bsdh::from_bytes(zerocopy::transmute!([front, back])),
                credits: [(what >> 8) as u8, what as u8],
            })
        })
    }
}
