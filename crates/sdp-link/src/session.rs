//! Driving one end's stream, under its lock.
//!
//! Whoever holds an end's lock acts for it. That is normally one of its own processes. But a sender
//! that is out of credits, only because its peer is busy elsewhere, takes the peer's lock and has
//! its messages arrive, as an adapter's interrupt would.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64, fence};
use std::time::Duration;

use softib_sdp::{Message, Stream};
use softib_shm::atomic::fence_after_update;
use softib_wire::sdp::mid;

use crate::end::{Handle, flag};
use crate::link::{INLINE_BYTES, Link, Phase, Posted, RING_BYTES, Side, State, should_rewind};
use crate::mutex::Locked;
use crate::statistics::{Counter, Histogram};
use crate::trace::EventKind;
use crate::waker::Interest;

/// A lock that is held for longer is taken to be a stopped process's.
const PATIENCE: Duration = Duration::from_millis(100);

/// The lock's holder does not let go. The end is stirred once it has.
pub struct Stalled;

/// An end's lock.
pub struct Guard<'a> {
    pub handle: Handle<'a>,
    /// `None` until it is linked.
    pub session: Option<Session<'a>>,
    locked: Option<Locked<'static>>,
}

pub struct Session<'a> {
    handle: Handle<'a>,
    peer: Handle<'a>,
    pub link: Link,
    index: usize,
    state: State,
    /// The peer's, from before this session took its messages.
    pub peer_phase: Phase,
    /// The newest message that the lock's holder had before it decided anything.
    seen: u32,
}

/// Tells, without the lock, whether anything has happened to an end since a session.
#[derive(Clone, Copy)]
pub struct Watch {
    changes: (&'static AtomicU32, u32),
    next_message: Option<(&'static AtomicU64, u32)>,
}

impl Watch {
    #[inline]
    pub fn has_fired(&self) -> bool {
        let posted = |(stamp, mseq): (&AtomicU64, u32)| {
            (stamp.load(Acquire) as u32).wrapping_sub(mseq) as i32 >= 0
        };
        self.next_message.is_some_and(posted) || self.changes.0.load(Acquire) != self.changes.1
    }

    pub fn is_linked(&self) -> bool {
        self.next_message.is_some()
    }
}

impl<'a> Handle<'a> {
    /// `None` if the end has been freed.
    #[inline]
    pub fn lock(self) -> Option<Guard<'a>> {
        self.enter(self.end.lock.lock())
    }

    /// For a caller that must not hang with a peer that was stopped while it acted for this end.
    #[inline]
    pub fn lock_unless_stalled(self) -> Result<Option<Guard<'a>>, Stalled> {
        let locked = self.end.lock.try_lock().or_else(|| self.wait_for_lock());
        Ok(self.enter(locked.ok_or(Stalled)?))
    }

    #[cold]
    fn wait_for_lock(self) -> Option<Locked<'static>> {
        let (end, lock) = (self.end, &self.end.lock);
        (!end.has(flag::STALLED)).then(|| lock.lock_within(PATIENCE)).flatten().or_else(|| {
            end.set_flag(flag::STALLED, true);
            end.asked.store(1, SeqCst);
            lock.try_lock()
        })
    }

    pub fn try_lock(self) -> Option<Guard<'a>> {
        self.enter(self.end.lock.try_lock()?)
    }

    #[inline]
    fn enter(self, locked: Locked<'static>) -> Option<Guard<'a>> {
        let was_abandoned = locked.was_abandoned;
        let mut guard = Guard { handle: self, session: None, locked: Some(locked) };
        if !self.is_live() {
            return None;
        }
        if let Some(((link, index), peer)) =
            self.link().zip(self.peer()).filter(|_| !self.end.has(flag::PROXY))
        {
            let (state, peer_phase) = (link.side(index).load(), link.side(1 - index).phase());
            let session = guard.session.insert(Session {
                seen: 0,
                handle: self,
                peer,
                link,
                index,
                state,
                peer_phase,
            });
            if !session.state.stream.is_sound() {
                session.state = State::default();
                session.abort();
            }
            if peer_phase != Phase::Tcp && session.own().knows_peer_moved.load(Relaxed) == 0 {
                session.own().knows_peer_moved.store(1, Release);
            }
            if was_abandoned {
                session.recover();
            }
            session.take_arrivals();
            session.seen = session.state.stream.received;
        }
        Some(guard)
    }

    /// Before the lock is taken, so that no change is missed.
    #[inline]
    pub fn begin_watch(&self) -> Watch {
        Watch { changes: (&self.end.changes, self.end.changes.load(SeqCst)), next_message: None }
    }

    /// Gives back the pages of the outgoing ring, if it is empty and nobody is writing to it.
    pub fn trim(&self) -> bool {
        let (Some(guard), Some((index, _)), Some((link, side))) =
            (self.try_lock(), self.end.link(), self.link())
        else {
            return false;
        };
        let (own, theirs) = (link.side(side), link.side(1 - side));
        // A proxy has no session.
        let sent =
            guard.session.as_ref().map_or(own.progress.sent_bytes.load(Acquire), |session| {
                session.state.stream.sent_bytes
            });
        let is_empty = theirs.progress.read_bytes.load(Acquire) == sent;
        if is_empty {
            let _ = self.region.clear(index, Link::ring_extent(side));
            own.is_spread.store(0, SeqCst);
        }
        is_empty
    }

    /// Has the peer take the messages that wait for it, and answer them. False if none did.
    pub fn assist_peer(&self) -> bool {
        let (Some((link, side)), Some(peer)) = (self.link(), self.peer()) else { return false };
        let next = link.side(1 - side).progress.received.load(Acquire).wrapping_add(1);
        if peer.end.has(flag::PROXY) || link.posted(side, next).is_none() {
            return false;
        }
        peer.end.asked.store(1, SeqCst);
        drop(peer.try_lock());
        true
    }
}

impl Guard<'_> {
    #[inline]
    pub fn finish_watch(&self, watch: Watch) -> Watch {
        let next_message = self.session.as_ref().map(|session| {
            let mseq = session.seen.wrapping_add(1);
            (session.link.stamp(1 - session.index, mseq), mseq)
        });
        Watch { next_message, ..watch }
    }
}

impl Drop for Guard<'_> {
    #[inline]
    fn drop(&mut self) {
        let end = self.handle.end;
        let was_asked = end.asked.load(Relaxed) != 0;
        if was_asked {
            end.asked.store(0, SeqCst);
            fence(SeqCst);
        }
        if let Some(session) = &mut self.session {
            if was_asked {
                session.take_arrivals();
            }
            session.finish();
        }
        self.locked = None;
        if was_asked && end.has(flag::STALLED) {
            end.set_flag(flag::STALLED, false);
            self.handle.stir();
        }
        fence_after_update();
        if end.asked.load(SeqCst) != 0 {
            drop(self.handle.try_lock());
        }
    }
}

impl Session<'_> {
    #[inline]
    pub fn own(&self) -> &'static Side {
        self.link.side(self.index)
    }

    #[inline]
    pub fn theirs(&self) -> &'static Side {
        self.link.side(1 - self.index)
    }

    #[inline]
    pub fn stream(&mut self) -> &mut Stream {
        &mut self.state.stream
    }

    #[inline]
    pub fn count(&self, counter: Counter, amount: u64) {
        self.own().statistics.add(counter, amount);
    }

    #[inline]
    pub fn record(&self, histogram: Histogram, value: u64) {
        self.own().statistics.record(histogram, value);
    }

    /// The last holder died. It may have posted a message that it had not counted, or told nobody.
    #[cold]
    fn recover(&mut self) {
        if let Some(posted) = self.link.posted(self.index, self.state.stream.sent.wrapping_add(1)) {
            self.note_sent(&posted);
        }
        self.peer.stir();
    }

    #[inline]
    pub fn take_arrivals(&mut self) {
        let sender = 1 - self.index;
        while let Some(posted) =
            self.link.posted(sender, self.state.stream.received.wrapping_add(1))
        {
            let (message, stream) = (posted.message, &mut self.state.stream);
            let (position, credits) = (stream.arrived_bytes, stream.credits());
            if stream.handle(&message, self.handle.end.has(flag::URGENT_INLINE)).is_err() {
                return self.abort();
            }
            if posted.rewinds {
                self.state.receive_base = position;
            }
            let mut inline = posted.inline.get(..message.payload() as usize).unwrap_or_default();
            self.link.with_bytes(
                sender,
                position.wrapping_sub(self.state.receive_base),
                inline.len(),
                |to, length| {
                    // SAFETY: the parts are in the ring, and together as long as the payload.
                    unsafe { to.copy_from_nonoverlapping(inline.as_ptr(), length) };
                    inline = &inline[length..];
                },
            );
            self.record(Histogram::CreditsBeforeUpdate, credits.into());
            self.count(Counter::PostRecv, 1);
            self.trace(EventKind::Received, &message, credits);
        }
        // Such a stamp would fire every watch, and never be taken.
        let next = self.state.stream.received.wrapping_add(1);
        if (self.link.stamp(sender, next).load(Relaxed) as u32).wrapping_sub(next) as i32 > 0 {
            self.abort();
        }
    }

    #[cold]
    fn abort(&mut self) {
        self.state.stream.abort();
        if !self.handle.end.has(flag::BROKEN) {
            self.handle.end.set_flag(flag::BROKEN, true);
            self.handle.stir();
        }
    }

    #[inline]
    fn trace(&self, kind: EventKind, message: &Message, earlier_credits: u32) {
        let trace = &self.handle.region.tables.trace;
        if trace.is_on() {
            trace.add(
                kind,
                self.handle.end,
                message.header,
                [earlier_credits, self.state.stream.credits()],
            );
        }
    }

    #[inline]
    fn note_sent(&mut self, posted: &Posted) {
        if posted.rewinds {
            self.state.send_base = self.state.stream.sent_bytes;
        }
        self.state.stream.note_sent(&posted.message);
    }

    #[inline]
    fn post(&mut self, posted: Posted) {
        // Whoever takes over after a death then has this one message to account for, at most.
        self.own().commit(&self.state);
        self.link.post(self.index, posted);
        self.note_sent(&posted);
        let message = &posted.message;
        self.count(Counter::for_message(message.header.mid), 1);
        self.record(Histogram::SendSize, message.header.length.into());
        self.trace(EventKind::Sent, message, 0);

        fence(SeqCst);
        let news =
            message.payload() > 0 || matches!(message.header.mid, mid::DISCONN | mid::ABORT_CONN);
        let starved = self.peer.end.starved.load(Relaxed) != 0;
        self.peer.signal(Interest::of(news, starved));
    }

    #[inline]
    pub fn send_controls(&mut self) {
        while let Some(message) = self.state.stream.next_control() {
            self.count(Counter::PostSendCredits, (message.header.mid == mid::DATA).into());
            self.post(Posted { message, rewinds: false, inline: [0; INLINE_BYTES] });
        }
    }

    /// Sends what the credits allow of `pending` bytes, which `gather` writes to the places given.
    #[inline]
    pub fn send(
        &mut self,
        pending: usize,
        ends_urgent: bool,
        mut gather: impl FnMut(*mut u8, usize),
    ) -> usize {
        let mut sent = 0;
        while let Some(message) = self.state.stream.next_data(pending - sent, ends_urgent) {
            let (length, position) = (message.payload() as usize, self.state.stream.sent_bytes);
            let mut offset = position.wrapping_sub(self.state.send_base) % RING_BYTES as u64;
            let rewinds = should_rewind(offset, length, self.theirs(), position);
            if rewinds {
                offset = 0;
            }
            let mut posted = Posted { message, rewinds, inline: [0; INLINE_BYTES] };
            self.own().note_extent(offset + length as u64, self.handle.region);
            if length <= INLINE_BYTES {
                gather(posted.inline.as_mut_ptr(), length);
                self.count(Counter::BcopyBytes, length as u64);
            } else {
                self.link.with_bytes(self.index, offset, length, &mut gather);
            }
            self.post(posted);
            sent += length;
            if sent < pending {
                self.take_arrivals();
            }
        }
        sent
    }

    /// Whether a writer may go on. If not, the message that changes that will wake it.
    #[inline]
    pub fn is_writable(&mut self) -> bool {
        let starved = &self.handle.end.starved;
        if !self.state.stream.is_writable() {
            starved.store(1, SeqCst);
            fence(SeqCst);
            self.take_arrivals();
        }
        let writable = self.state.stream.is_writable();
        if writable && starved.load(Relaxed) != 0 {
            starved.store(0, Relaxed);
        }
        writable
    }

    /// Whether the peer has a message to send, once it has seen our credits.
    #[inline]
    pub fn peer_owes(&self) -> bool {
        self.theirs().owes.load(SeqCst) != 0
    }

    /// Shows `scatter` where unread bytes are.
    #[inline]
    pub fn view(&self, positions: Range<u64>, mut scatter: impl FnMut(*const u8, usize)) {
        let (offset, length) = (
            positions.start.wrapping_sub(self.state.receive_base),
            positions.end - positions.start,
        );
        self.link.with_bytes(1 - self.index, offset, length as usize, |from, length| {
            scatter(from, length)
        });
    }

    #[inline]
    pub fn consume_to(&mut self, position: u64) {
        self.count(Counter::RxBytes, position.saturating_sub(self.state.stream.read_bytes));
        self.state.stream.consume_to(position);
        let mut newest = Message::default();
        (newest.header.mseq, newest.header.mseq_ack) =
            (self.state.stream.received, self.state.stream.sent);
        self.trace(EventKind::Read, &newest, 0);
    }

    #[inline]
    fn finish(&mut self) {
        self.send_controls();
        let owes = &self.own().owes;
        if u32::from(self.state.stream.owes()) != owes.load(Relaxed) {
            owes.store(self.state.stream.owes().into(), SeqCst);
            fence(SeqCst);
            self.take_arrivals();
            self.send_controls();
        }
        self.own().commit(&self.state);
        self.own().progress.received.store(self.state.stream.received, Release);
    }
}
