//! A receive queue in shared memory: a QP's own, or a shared one.

use softib_control::ReceivePlace;
use softib_shm::atomic::AtomicU32;
use softib_shm::atomic::Ordering::Relaxed;
use softib_shm::receive_ring::{Receive, Ring, Sequence};
use softib_shm::{Arena, Line, shared_struct};
use softib_transport::{Access, KeyFault, KeyTable, KeyUser, Sge, Spans, limits};

use super::backlog::Backlog;
use super::keys::PlacementKeys;
use super::wqe::unpack_sge;
use super::{Cqe, Fabric, SgeList};

shared_struct! {
    pub struct Senders {
        taken: AtomicU32,
        /// The last receive whose completion is published. Datagram senders take turns by it,
        /// so that a QP's own receives complete in order.
        turn: AtomicU32,
        backlog: Backlog,
    }

    /// Written by the daemon.
    pub struct Watch {
        /// An SRQ's low-water mark, or 0.
        pub limit: AtomicU32,
        /// Non-zero if the next post should ring the daemon.
        pub wanted: AtomicU32,
    }

    struct Header {
        senders: Line<Senders>,
        watch: Line<Watch>,
    }
}

fn ring_words(place: ReceivePlace) -> usize {
    Ring::words(place.slots(), place.sges.into())
}

#[derive(Clone, Copy)]
pub struct ReceiveView {
    pub ring: Ring<'static>,
    pub watch: &'static Watch,
    pub backlog: &'static Backlog,
    turn: &'static AtomicU32,
}

impl ReceiveView {
    /// How much shared memory the queue takes.
    pub fn bytes(place: ReceivePlace) -> u64 {
        (size_of::<Header>() + ring_words(place) * size_of::<u64>()) as u64
    }

    pub fn open(arena: &Arena, place: ReceivePlace) -> Option<Self> {
        if place.depth > limits::QUEUE_DEPTH || usize::from(place.sges) > limits::SGES {
            return None;
        }
        let header = arena.get::<Header>(place.offset)?;
        let words = arena.slice(place.offset + size_of::<Header>() as u64, ring_words(place))?;
        let ring = Ring::new(&header.senders.taken, words, place.slots(), place.sges.into())?;
        let Senders { turn, backlog, .. } = &*header.senders;
        Some(Self { ring, watch: &header.watch, backlog, turn })
    }

    /// Appends a receive's scatter list to `list`, which is empty.
    #[inline]
    pub fn read_list(&self, receive: Receive, list: &mut SgeList) {
        self.ring.list(receive).for_each(|words| list.push(unpack_sge(words)));
    }

    /// The memory that an unplaced completion's payload is for, given its receive's `list`.
    #[inline]
    pub fn destination(
        fabric: &'static Fabric,
        pd: u32,
        list: &[Sge],
        cqe: &Cqe,
        spans: &mut Spans,
    ) -> Result<(), KeyFault> {
        PlacementKeys(fabric).resolve_list(
            KeyUser::Local { pd },
            Access::LOCAL_WRITE,
            list,
            cqe.payload(),
            spans,
        )
    }

    /// Whether taking `receive` leaves fewer than the SRQ's limit.
    #[inline(always)]
    pub fn falls_below_limit(&self, receive: Receive) -> bool {
        let limit = self.watch.limit.load(Relaxed);
        limit != 0 && !self.ring.has_posted(receive.sequence().offset(limit as i32))
    }

    /// How many receives no sender has taken yet.
    pub fn on_offer(&self, depth: u32) -> u32 {
        let Ok(next) = self.ring.peek() else { return 0 };
        let (mut known, mut most) = (1, depth);
        while known < most {
            let middle = (known + most).div_ceil(2);
            match self.ring.has_posted(next.receive.sequence().offset(middle as i32 - 1)) {
                true => known = middle,
                false => most = middle - 1,
            }
        }
        known
    }

    pub fn is_turn_of(&self, sequence: Sequence) -> bool {
        sequence.since(Sequence::new(self.turn.load(Relaxed))) <= 1
    }

    /// Says that `sequence` holds up no later receive.
    pub fn end_turn(&self, sequence: Sequence) {
        let later = |turn| (sequence.since(Sequence::new(turn)) > 0).then_some(sequence.value());
        let _ = self.turn.fetch_update(Relaxed, Relaxed, later);
    }
}
