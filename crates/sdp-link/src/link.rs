//! The queue pair between two ends.
//!
//! Each direction has a ring of message headers, one for each credit, and a ring of unread bytes.
//! A sender gathers its payload straight into the second, at the place where the receiver would put
//! it on arrival. A short payload travels in the header's cache line instead.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};

use softib_sdp::{BUFFERS, Message, Stream, WINDOW};
use softib_shm::{Line, shared_struct};
use softib_wire::sdp::{Bsdh, Buffers, mid};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::end::{EndId, coded};
use crate::region::Region;
use crate::statistics::Statistics;

pub(crate) const RING_BYTES: usize = (WINDOW as usize).next_power_of_two();
/// A multiple of every page size.
pub(crate) const CONTROL_BYTES: usize = size_of::<Control>().next_multiple_of(64 << 10);
pub(crate) const LINK_BYTES: usize = CONTROL_BYTES + 2 * RING_BYTES;
pub(crate) const INLINE_BYTES: usize = 40;
const STATE_WORDS: usize = size_of::<State>() / size_of::<u64>();
/// What a ring may touch without the daemon trimming it once it is idle.
const KEPT_BYTES: u64 = 16 << 10;
const LIVE: u32 = 1;
const REVERTED: u32 = 2;

coded! {
    /// Where a side's bytes go. Its peer reads TCP up to the agreed count, then SDP, then TCP again.
    Phase {
        Tcp,
        Sdp,
        /// Back on TCP: no further payload comes over SDP.
        Sealed,
    }
}

/// What a side's lock protects.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct State {
    pub stream: Stream,
    /// The stream positions that are at the start of the two byte rings.
    pub send_base: u64,
    pub receive_base: u64,
}

shared_struct! {
    /// Rarely written.
    pub struct Outline {
        pub end: AtomicU64,
        /// How many bytes it had written to TCP when it moved.
        pub tcp_bytes: AtomicU64,
        phase: AtomicU32,
        /// Nonzero once it reads no more from TCP than the peer's `tcp_bytes`.
        pub knows_peer_moved: AtomicU32,
        /// Nonzero once it has read all of those.
        pub past_tcp_bytes: AtomicU32,
        /// Nonzero while a message of its own waits for credits.
        pub(crate) owes: AtomicU32,
        pub write_shut: AtomicU32,
        /// Nonzero if its outgoing ring has more pages than an idle connection should keep.
        pub is_spread: AtomicU32,
    }

    /// What others may know of its state without the lock.
    pub struct Progress {
        pub read_bytes: AtomicU64,
        pub sent_bytes: AtomicU64,
        pub(crate) received: AtomicU32,
        /// Which copy of the state counts. The other is written, so a death tears nothing.
        current: AtomicU32,
    }

    struct Slot {
        /// The mseq, written last, under whether the payload starts the byte ring again.
        stamp: AtomicU64,
        header: [AtomicU64; 2],
        inline: [AtomicU64; INLINE_BYTES / 8],
    }

    pub struct Side {
        outline: Line<Outline>,
        pub progress: Line<Progress>,
        copies: [[AtomicU64; STATE_WORDS]; 2],
        pub(crate) statistics: Statistics,
    }

    struct Control {
        status: Line<AtomicU32>,
        sides: [Side; 2],
        /// By sender.
        slots: Line<[[Slot; BUFFERS as usize]; 2]>,
    }
}

impl std::ops::Deref for Side {
    type Target = Outline;

    #[inline]
    fn deref(&self) -> &Outline {
        &self.outline
    }
}

impl Side {
    #[inline]
    pub fn phase(&self) -> Phase {
        Phase::from_code(self.outline.phase.load(Acquire))
    }

    pub fn set_phase(&self, phase: Phase) {
        self.outline.phase.store(phase as u32, SeqCst);
    }

    /// Its outgoing ring is in use up to `end`.
    #[inline]
    pub(crate) fn note_extent(&self, end: u64, region: &Region) {
        if end > KEPT_BYTES && self.is_spread.load(Relaxed) == 0 {
            self.is_spread.store(1, SeqCst);
            region.alert_daemon();
        }
    }

    #[inline]
    pub(crate) fn load(&self) -> State {
        let copy = &self.copies[self.progress.current.load(Acquire) as usize & 1];
        zerocopy::transmute!(copy.each_ref().map(|word| word.load(Relaxed)))
    }

    #[inline]
    pub(crate) fn commit(&self, state: &State) {
        let (progress, words): (_, [u64; STATE_WORDS]) =
            (&self.progress, zerocopy::transmute!(*state));
        let next = !progress.current.load(Relaxed) & 1;
        self.copies[next as usize]
            .iter()
            .zip(words)
            .for_each(|(word, value)| word.store(value, Relaxed));
        progress.current.store(next, Release);
        progress.read_bytes.store(state.stream.read_bytes, Release);
        progress.sent_bytes.store(state.stream.sent_bytes, Release);
    }
}

/// A message as it lies in its slot.
#[derive(Clone, Copy)]
pub(crate) struct Posted {
    pub message: Message,
    pub rewinds: bool,
    /// The payload if it is short, or else the extension.
    pub inline: [u8; INLINE_BYTES],
}

#[derive(Clone, Copy)]
pub struct Link {
    control: &'static Control,
    rings: usize,
}

impl Link {
    /// # Safety
    /// `start` is the beginning of [`LINK_BYTES`] that stay mapped.
    #[inline]
    pub(crate) unsafe fn at(start: *mut u8) -> Self {
        // SAFETY: the caller's promise; any bytes are valid.
        let control = unsafe { &*start.cast() };
        Self { control, rings: start.expose_provenance() + CONTROL_BYTES }
    }

    #[inline]
    pub fn side(&self, side: usize) -> &'static Side {
        &self.control.sides[side & 1]
    }

    /// `peer` is what the other side said in its Hello or HelloAck.
    pub fn set_up(&self, side: usize, end: EndId, peer: Buffers) {
        self.side(side).end.store(end.into(), Relaxed);
        self.side(side).commit(&State { stream: Stream::new(peer), ..State::default() });
    }

    /// Nothing may be sent until both ends know of it, and nothing ever if one has backed out.
    pub fn go_live_if(&self, both_know: bool) {
        self.control.status.fetch_or(if both_know { LIVE } else { REVERTED }, SeqCst);
    }

    /// True if that is a change.
    pub fn revert(&self) -> bool {
        self.control.status.fetch_or(REVERTED, SeqCst) & REVERTED == 0
    }

    #[inline]
    pub fn is_reverted(&self) -> bool {
        self.control.status.load(SeqCst) & REVERTED != 0
    }

    pub(crate) fn has_gone_live(&self) -> bool {
        self.control.status.load(SeqCst) & LIVE != 0
    }

    /// Whether payloads may be sent.
    #[inline]
    pub fn is_open(&self) -> bool {
        self.control.status.load(SeqCst) == LIVE
    }

    pub fn has_carried_messages(&self) -> bool {
        (0..2).any(|side| self.slot(side, 1).stamp.load(Acquire) != 0)
    }

    #[inline]
    fn slot(&self, sender: usize, mseq: u32) -> &'static Slot {
        &self.control.slots[sender & 1][(mseq % BUFFERS) as usize]
    }

    /// Changes when that message is posted, and not before.
    #[inline]
    pub(crate) fn stamp(&self, sender: usize, mseq: u32) -> &'static AtomicU64 {
        &self.slot(sender, mseq).stamp
    }

    #[inline]
    pub(crate) fn post(&self, sender: usize, Posted { message, rewinds, mut inline }: Posted) {
        let slot = self.slot(sender, message.header.mseq);
        if message.header.mid != mid::DATA {
            inline[..4].copy_from_slice(&message.size.to_be_bytes());
        }
        let header: [u64; 2] = zerocopy::transmute!(message.header.emit());
        let inline: [u64; INLINE_BYTES / 8] = zerocopy::transmute!(inline);
        let words = slot.header.iter().zip(header).chain(slot.inline.iter().zip(inline));
        words.for_each(|(word, value)| word.store(value, Relaxed));
        slot.stamp.store(u64::from(rewinds) << 32 | u64::from(message.header.mseq), Release);
    }

    #[inline]
    pub(crate) fn posted(&self, sender: usize, mseq: u32) -> Option<Posted> {
        let slot = self.slot(sender, mseq);
        let stamp = Some(slot.stamp.load(Acquire)).filter(|stamp| *stamp as u32 == mseq)?;
        let header = Bsdh::from_bytes(zerocopy::transmute!(
            slot.header.each_ref().map(|word| word.load(Relaxed))
        ));
        let inline: [u8; INLINE_BYTES] =
            zerocopy::transmute!(slot.inline.each_ref().map(|word| word.load(Relaxed)));
        let size = u32::from_be_bytes([inline[0], inline[1], inline[2], inline[3]]);
        Some(Posted { message: Message { header, size }, rewinds: stamp >> 32 != 0, inline })
    }

    /// Calls `each` for the one or two parts of a sender's ring that hold `length` bytes from
    /// `position`. The credits keep the other side away from them; if they do not, the bytes are
    /// wrong, and nothing else is.
    #[inline]
    pub(crate) fn with_bytes(
        &self,
        sender: usize,
        position: u64,
        length: usize,
        mut each: impl FnMut(*mut u8, usize),
    ) {
        let ring =
            std::ptr::with_exposed_provenance_mut::<u8>(self.rings + (sender & 1) * RING_BYTES);
        let (offset, length) = (position as usize % RING_BYTES, length.min(RING_BYTES));
        let first = length.min(RING_BYTES - offset);
        each(ring.wrapping_add(offset), first);
        if first < length {
            each(ring, length - first);
        }
    }

    /// Where in the link a sender's ring lies.
    pub(crate) fn ring_extent(sender: usize) -> Range<usize> {
        CONTROL_BYTES + sender * RING_BYTES..CONTROL_BYTES + (sender + 1) * RING_BYTES
    }
}

/// A ring that is empty starts again rather than touch a further page. `position` is the sender's.
#[inline]
pub(crate) fn should_rewind(offset: u64, length: usize, reader: &Side, position: u64) -> bool {
    const PAGE: u64 = 4096;
    offset > 0
        && offset % PAGE + length as u64 >= PAGE
        && reader.progress.read_bytes.load(Acquire) == position
}
