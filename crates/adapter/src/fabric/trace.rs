//! The ring in which programs record their verbs while a trace is on. New entries replace the oldest.

use serde::{Deserialize, Serialize};
use softib_checker::Verb;
use softib_shm::atomic::Ordering::{Acquire, Relaxed, Release};
use softib_shm::atomic::{AtomicU64, fence};
use softib_shm::shared_struct;
use softib_transport::Status;

use super::MemberId;
use super::wqe::{join, split};

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Step {
    Call {
        verb: Verb,
        nanoseconds: u64,
        errno: i32,
    },
    Send {
        qpn: u32,
        wr_id: u64,
        opcode: u8,
        bytes: u32,
    },
    /// `queue` is a QP's number, or an SRQ's handle.
    Receive {
        queue: u32,
        is_shared: bool,
        wr_id: u64,
        bytes: u32,
    },
    /// A receive's has no opcode.
    Completion {
        qpn: u32,
        wr_id: u64,
        opcode: Option<u8>,
        bytes: u32,
        status: Status,
    },
}

#[derive(Clone, Copy, Debug)]
pub struct Traced {
    pub time: u64,
    pub member: MemberId,
    pub thread: u32,
    pub step: Step,
}

shared_struct! {
    pub struct Entry {
        /// One more than its position once it is whole, and 0 while it is being written.
        stamp: AtomicU64,
        time: AtomicU64,
        author: AtomicU64,
        step: [AtomicU64; 5],
    }
}

#[derive(Clone, Copy)]
pub struct TraceRing {
    next: &'static AtomicU64,
    entries: &'static [Entry],
}

impl TraceRing {
    pub const CAPACITY: usize = 1 << 18;

    pub(super) fn new(next: &'static [AtomicU64], entries: &'static [Entry]) -> Self {
        Self { next: &next[0], entries }
    }

    pub fn record(&self, Traced { time, member, thread, step }: Traced) {
        let mut bytes = [[0; 8]; 5];
        let _ = postcard::to_slice(&step, bytes.as_flattened_mut());
        let position = self.next.fetch_add(1, Relaxed);
        let entry = &self.entries[position as usize % Self::CAPACITY];
        entry.stamp.store(0, Relaxed);
        fence(Release);
        entry.time.store(time, Relaxed);
        entry.author.store(join(member.0, thread), Relaxed);
        entry
            .step
            .iter()
            .zip(bytes)
            .for_each(|(cell, word)| cell.store(u64::from_le_bytes(word), Relaxed));
        entry.stamp.store(position.wrapping_add(1), Release);
    }

    /// The position of the next entry.
    pub fn end(&self) -> u64 {
        self.next.load(Relaxed)
    }

    /// `None` if it has been replaced, or is not whole.
    pub fn read(&self, position: u64) -> Option<Traced> {
        let entry = &self.entries[position as usize % Self::CAPACITY];
        let is_whole = || entry.stamp.load(Acquire) == position.wrapping_add(1);
        is_whole().then_some(())?;
        let (time, (member, thread)) =
            (entry.time.load(Relaxed), split(entry.author.load(Relaxed)));
        let bytes = entry.step.each_ref().map(|cell| cell.load(Relaxed).to_le_bytes());
        fence(Acquire);
        let step = postcard::from_bytes(bytes.as_flattened()).ok().filter(|_| is_whole())?;
        Some(Traced { time, member: MemberId(member), thread, step })
    }
}
