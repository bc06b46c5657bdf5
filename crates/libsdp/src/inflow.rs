//! Where an enrolled socket's next bytes are: on TCP up to the count at which the peer moved, then
//! in the ring, and on TCP again once that has ended. Nothing here waits for bytes to be written.

use std::ffi::c_int;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use softib_sdp_link::{Announcement, Counter, End, EndFlags, EventKind, Linked, Reason, tcp};
use softib_shm::Interest;
use softib_shm::byte_ring::{Corrupt, Head, Tail, Unread};

use crate::buffers::Buffers;
use crate::guard::Guard;
use crate::transfer::Stop;
use crate::{Direction, counters, notes, patience};

/// For a sender that has marked its ring, and is about to write to TCP.
const REPEAT_PATIENCE: Duration = Duration::from_millis(50);

/// The outcome of one attempt to receive.
pub enum Received {
    Bytes,
    /// Even MSG_WAITALL must return now: the stream has ended, or is at its urgent mark.
    Last,
    /// The link has changed during the attempt.
    Again,
}

/// Where the next bytes are.
#[derive(Clone, Copy)]
pub enum Source {
    Tcp,
    /// TCP has them for now, but the peer may move at any moment.
    Unmoved,
    /// The ring has these, after that many on TCP.
    Ring(u64, Unread),
}

impl Guard<'_> {
    /// The inbound ring's unread bytes, which are watched from now on.
    #[inline]
    fn inbound(&mut self, linked: Linked) -> Result<Unread, Corrupt> {
        if self.end.has(EndFlags::KEPT) {
            let [head, tail] = self.end.kept.each_ref().map(|word| word.load(Relaxed));
            return Unread::between(Head(head | Head::SEALED), Tail(tail));
        }
        let unread = linked.link.theirs().ring.unread()?;
        self.wait.watch.inbound = Some((unread.tail, unread.head.is_marked()));
        if unread.head.is_recalled() && !self.end.has(EndFlags::RECALLED) {
            self.note_recalled(linked, unread);
        }
        Ok(unread)
    }

    /// Bytes that have arrived must not seem to be gone while they are being repeated.
    #[cold]
    fn note_recalled(&self, linked: Linked, unread: Unread) {
        self.end.set_flag(EndFlags::RECALLED, true);
        if unread.length() > 0 && !self.end.has(EndFlags::BRIDGED) {
            patience::wait_while(REPEAT_PATIENCE, || {
                !linked.link.theirs().announcement().is_done_repeating()
                    && tcp::poll(self.fd) & tcp::ENDED == 0
            });
        }
    }

    /// How many bytes have been read from TCP, also by reads that no hook saw.
    fn tcp_consumed(&self) -> u64 {
        let counted = self.end.tcp_bytes[1].load(Relaxed);
        match tcp::consumed(self.fd) {
            // The kernel no longer says whether one of them was a FIN.
            Some((info, all)) if !(info.state == tcp::CLOSED && all == counted + 1) => all,
            _ => counted,
        }
    }

    #[inline]
    pub fn source(&mut self) -> Source {
        let end = self.end;
        let Some(linked) = self.linked.filter(|_| !end.has(EndFlags::INBOUND_OVER)) else {
            return Source::Tcp;
        };
        let Ok(unread) = self.inbound(linked) else {
            self.reset(Reason::Corrupt);
            return Source::Tcp;
        };
        if end.has(EndFlags::RECALLED) && !end.has(EndFlags::KEPT) {
            Source::Tcp
        } else if end.has(EndFlags::PAST_TCP) {
            Source::Ring(0, unread)
        } else {
            self.source_near_move(linked, unread)
        }
    }

    #[cold]
    fn source_near_move(&mut self, linked: Linked, unread: Unread) -> Source {
        let (end, theirs) = (self.end, linked.link.theirs());
        if !theirs.announcement().has(Announcement::MOVED) {
            return Source::Unmoved;
        }
        let before = if end.has(EndFlags::KEPT) { &end.tcp_before } else { &theirs.tcp_bytes };
        let left = before.load(Relaxed).saturating_sub(self.tcp_consumed());
        if left == 0 {
            end.set_flag(EndFlags::PAST_TCP, true);
            // Bytes behind those would raise no further edge.
            self.note_tcp_events(tcp::poll(self.fd));
        }
        Source::Ring(left, unread)
    }

    /// A FIN has overtaken the last packets, so what TCP says of its end does not count yet.
    pub fn is_draining(&self) -> bool {
        let end = self.end;
        // Whether the peer has left bytes unread decides between a FIN and a reset.
        let is_unsettled = |linked: Linked| {
            let own = linked.link.own();
            let theirs = linked.link.theirs();
            // The daemon may have marked a ring since this call last looked at the recall.
            let owes_closed_peer = || {
                theirs.announcement().has(Announcement::CLOSED)
                    && linked.has_unread()
                    && !own.announcement().is_done_repeating()
            };
            !theirs.ring.head().is_marked()
                || (end.has(EndFlags::LEAVING) && !own.ring.head().is_marked())
                || owes_closed_peer()
        };
        end.has(EndFlags::BRIDGED)
            && end.has(EndFlags::TCP_ENDED)
            && self.linked.is_some_and(is_unsettled)
    }

    /// Finds out whether nothing further can come from the ring.
    pub fn finish_inbound(&mut self, linked: Linked) -> Result<(), Corrupt> {
        let end = self.end;
        if end.has(EndFlags::INBOUND_OVER) {
            return Ok(());
        }
        let (theirs, unread) = (linked.link.theirs(), self.inbound(linked)?);
        let is_over = if end.has(EndFlags::RECALLED) && !end.has(EndFlags::KEPT) {
            unread.length() == 0
                || theirs.announcement().has(Announcement::REPEATED)
                || (end.has(EndFlags::TCP_ENDED) && !self.salvage(linked, unread))
        } else if unread.length() > 0 {
            false
        } else if !unread.head.is_marked()
            && end.has(EndFlags::LEAVING)
            && !end.has(EndFlags::BRIDGED)
        {
            // Our announcement says that we leave, so the peer repeats whatever it posts from now on.
            theirs.ring.consume(unread.head, Head(unread.head.0 | Head::RECALLED))?
        } else {
            unread.head.is_marked()
        };
        if is_over {
            end.set_flag(EndFlags::INBOUND_OVER, true);
            linked.stir();
        }
        Ok(())
    }

    /// For a peer that has died during a recall. True if the ring has bytes that TCP never got.
    fn salvage(&mut self, linked: Linked, unread: Unread) -> bool {
        let received = self.tcp_consumed() + tcp::unread(self.fd);
        let repeated = received.saturating_sub(linked.link.theirs().tcp_bytes.load(Relaxed));
        let is_short = repeated < u64::from(unread.length());
        if is_short {
            self.keep(Unread { head: unread.head.after(repeated as u32), ..unread }, received);
            linked.stir();
        }
        is_short
    }

    /// At TCP's end: whether a recall that has only just been given up has left bytes in the ring.
    #[cold]
    pub fn has_salvage(&mut self) -> bool {
        self.advance(false);
        matches!(self.source(), Source::Ring(0, unread) if unread.length() > 0)
    }

    /// Whether the peer has bytes in the ring that it has yet to repeat on TCP, and can.
    pub fn awaits_recall(&mut self) -> bool {
        let end = self.end;
        let is_late = end.has(EndFlags::INBOUND_OVER | EndFlags::KEPT | EndFlags::TCP_ENDED);
        let Some(linked) = self.linked.filter(|_| !is_late) else { return false };
        let announcement = linked.link.theirs().announcement();
        !announcement.is_done_repeating()
            && self.inbound(linked).is_ok_and(|unread| unread.length() > 0)
    }

    fn keep(&self, unread: Unread, tcp_before: u64) {
        let end = self.end;
        end.kept[0].store(unread.head.position().into(), Relaxed);
        end.kept[1].store(unread.tail.0, Relaxed);
        end.tcp_before.store(tcp_before, Relaxed);
        end.set_flag(EndFlags::PAST_TCP, false);
        end.set_flag(EndFlags::KEPT, true);
    }

    /// For an end that leaves, and can take no further byte on TCP: what has arrived stays in the ring.
    pub fn forgo_recall(&mut self) {
        let Some(linked) = self.linked.filter(|_| !self.end.has(EndFlags::BRIDGED)) else { return };
        if let Source::Ring(_, unread) = self.source()
            && !unread.head.is_marked()
        {
            let (theirs, last) = (linked.link.theirs(), u64::from(unread.tail.position()));
            linked.announce(Announcement::KEEPS);
            if theirs.ring.consume(unread.head, Head(last | Head::RECALLED)) == Ok(true) {
                self.keep(unread, theirs.tcp_bytes.load(Relaxed));
            }
        }
    }

    /// Takes up to `most` bytes. With `has_bytes`, the call has some already.
    fn receive_over_tcp(
        &mut self,
        buffers: &mut Buffers,
        most: u64,
        flags: c_int,
        has_bytes: bool,
    ) -> Result<Received, Stop> {
        let fd = self.fd;
        if self.is_draining() && tcp::unread(fd) == 0 {
            return Err(Stop::Blocked);
        }
        self.wait.from_tcp |= libc::POLLIN;
        // An error is left for the call that has no bytes to return, and so is the urgent mark.
        let has_error = self.end.pending_error.load(Relaxed) != 0;
        if (has_bytes || has_error) && tcp::unread(fd) == 0 {
            if !has_bytes {
                self.take_error().map_err(Stop::Failed)?;
            }
            let events = tcp::poll(fd);
            let is_at_mark = events & libc::POLLIN != 0 && tcp::unread(fd) == 0;
            let has_ended = is_at_mark || events & (tcp::ENDED | libc::POLLPRI) != 0;
            return if has_ended { Ok(Received::Last) } else { Err(Stop::Blocked) };
        }
        let count = buffers.receive_over_tcp(fd, most as usize, flags).map_err(Stop::of_tcp)?;
        if flags & libc::MSG_PEEK == 0 {
            End::add(&self.end.tcp_bytes[1], count as u64);
            notes::count(fd, Direction::Receive, count);
        }
        Ok(if count == 0 { Received::Last } else { Received::Bytes })
    }

    /// False if the bytes have just been recalled.
    #[inline]
    fn receive_from_ring(
        &mut self,
        (linked, unread): (Linked, Unread),
        buffers: &mut Buffers,
        peeks: bool,
        now: u64,
    ) -> Result<bool, Corrupt> {
        let (end, theirs, before) = (self.end, linked.link.theirs(), *buffers);
        let length = unread.length().min(buffers.remaining as u32);
        match theirs.ring.inline(unread) {
            // SAFETY: the copy has all the unread bytes.
            Some(inline) => unsafe { buffers.scatter(inline.as_ptr(), length as usize) },
            None => linked.link.reversed().with_bytes(unread.offset(), length, |from, length| {
                // SAFETY: the part lies in the ring.
                unsafe { buffers.scatter(from, length) }
            }),
        }
        if peeks {
            return Ok(true);
        }
        if end.has(EndFlags::KEPT) {
            end.kept[0].store(unread.head.after(length).position().into(), Relaxed);
        } else if !theirs.ring.consume(unread.head, unread.head.after(length))? {
            *buffers = before;
            self.note_recalled(linked, unread);
            return Ok(false);
        }
        if unread.length() - length <= theirs.low_water.load(Relaxed) {
            linked.signal_peer(Interest::ROOM);
        }
        End::add(&end.sdp_bytes[1], length.into());
        end.active_at[1].store(now, Relaxed);
        let newest = theirs.ring.posts();
        let posts = newest.wrapping_sub(end.seen_post.load(Relaxed));
        end.seen_post.store(newest, Relaxed);
        counters::count(|statistics| {
            statistics.add(Counter::ReceiveCalls, 1);
            statistics.add(Counter::PostRecv, posts.min(unread.length()).into());
            statistics.add(Counter::RxBytes, length.into());
        });
        if posts > 0 {
            self.trace(EventKind::Received, linked, unread.length());
        }
        self.trace(EventKind::Read, linked, 0);
        Ok(true)
    }

    /// One attempt. It gathers from all three sources, because programs take a short read to mean
    /// that nothing more is there. With `continues`, the call has some bytes already.
    #[inline]
    pub fn receive_some(
        &mut self,
        buffers: &mut Buffers,
        flags: c_int,
        continues: bool,
        now: u64,
    ) -> Result<Received, Stop> {
        let (wanted, peeks) = (buffers.remaining, flags & libc::MSG_PEEK != 0);
        let (left, unread, linked) = match (self.source(), self.linked) {
            (Source::Ring(left, unread), Some(linked)) => (left, unread, linked),
            (Source::Unmoved, Some(linked)) => {
                return self.receive_before_move(linked, buffers, flags, continues);
            }
            _ => return self.receive_over_tcp(buffers, u64::MAX, flags, continues),
        };
        if left > 0 {
            let outcome = self.receive_over_tcp(buffers, left, flags, continues)?;
            if (wanted - buffers.remaining) as u64 != left || buffers.remaining == 0 {
                return Ok(outcome);
            }
        }
        if unread.length() > 0 {
            match self.receive_from_ring((linked, unread), buffers, peeks, now) {
                Ok(true) if buffers.remaining == 0 => return Ok(Received::Bytes),
                Ok(true) => {}
                Ok(false) => return Ok(Received::Again),
                Err(Corrupt) => {
                    self.reset(Reason::Corrupt);
                    return Ok(Received::Again);
                }
            }
        }
        let has_bytes = buffers.remaining < wanted;
        if unread.head.is_marked() || self.end.has(EndFlags::LEAVING) {
            self.advance(false);
            // What a peek has seen of TCP is still in front of the rest.
            let is_at_tail = matches!(self.source(), Source::Tcp)
                || (peeks && left == 0 && unread.head.is_marked());
            let is_repeated = peeks && has_bytes && !unread.head.is_marked();
            if is_at_tail && !is_repeated {
                let outcome =
                    self.receive_over_tcp(buffers, u64::MAX, flags, continues || has_bytes);
                return if has_bytes { outcome.or(Ok(Received::Bytes)) } else { outcome };
            }
        }
        if has_bytes { Ok(Received::Bytes) } else { Err(Stop::Blocked) }
    }

    /// Takes only what TCP had before the peer was last seen not to have moved.
    fn receive_before_move(
        &mut self,
        linked: Linked,
        buffers: &mut Buffers,
        flags: c_int,
        continues: bool,
    ) -> Result<Received, Stop> {
        let events = tcp::poll(self.fd);
        let waiting = tcp::unread(self.fd);
        if linked.link.theirs().announcement().has(Announcement::MOVED)
            || self.note_tcp_events(events)
        {
            return Ok(Received::Again);
        }
        if waiting > 0 {
            return self.receive_over_tcp(buffers, waiting, flags, continues);
        }
        if events & (libc::POLLIN | tcp::ENDED) != 0 {
            return self.receive_over_tcp(buffers, u64::MAX, flags, continues);
        }
        self.wait.from_tcp |= libc::POLLIN;
        Err(Stop::Blocked)
    }

    /// How many bytes the ring has, and whether TCP may have any that can be read with them.
    pub fn ring_bytes(&mut self) -> (u64, bool) {
        match self.source() {
            Source::Ring(left, unread) => {
                (unread.length().into(), left > 0 || self.end.has(EndFlags::LEAVING))
            }
            _ => (0, true),
        }
    }

    /// What FIONREAD says.
    pub fn available(&mut self) -> u64 {
        let (in_ring, asks_tcp) = self.ring_bytes();
        in_ring + if asks_tcp { tcp::unread(self.fd) } else { 0 }
    }
}
