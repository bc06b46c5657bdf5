//! Which way an enrolled socket's bytes go out. Nothing here waits for another program.

use std::ffi::c_int;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustix::io::Errno;
use softib_sdp_link::{
    Counter, End, EndFlags, EventKind, Histogram, IDLE_RING_BYTES, Linked, Outbound, Reason, tcp,
};
use softib_shm::Interest;
use softib_shm::byte_ring::{INLINE_BYTES, RING_BYTES};

use crate::absence::{self, Moment};
use crate::attachment::{self, Attachment};
use crate::buffers::Buffers;
use crate::guard::Guard;
use crate::transfer::Stop;
use crate::{Direction, Result, counters, mapping, notes, options};

/// The most in one post, so that the reader can begin while the writer goes on.
const LONGEST_POST: u32 = 64 << 10;
/// A longer write lets go of the lock in between, for a reader in another thread.
const LONGEST_HOLD: usize = 256 << 10;
/// A writer could put megabytes into TCP before its peer has read enough to offer too. So it waits
/// for that, once, after this much and for at most this many nanoseconds.
const PAUSE_AFTER_BYTES: u64 = 512 << 10;
const PAUSE_TIME: u64 = 5_000_000;
/// Nanoseconds after which a full ring asks again how much TCP would take.
const WINDOW_PERIOD: u64 = 2_000_000;
const BSDH_BYTES: u64 = 16;

/// One attempt of a call that writes.
#[derive(Clone, Copy)]
pub struct Sending {
    pub flags: c_int,
    pub moment: Moment,
    pub may_block: bool,
    /// The call has written nothing yet.
    pub is_whole: bool,
}

impl Guard<'_> {
    /// The error that the kernel would have had for this call.
    #[inline]
    pub fn take_error(&self) -> Result<()> {
        if self.end.pending_error.load(Relaxed) == 0 {
            return Ok(());
        }
        let _ = rustix::net::sockopt::socket_error(tcp::borrow(self.fd));
        let error = self.end.pending_error.swap(0, Relaxed);
        Err(Errno::from_raw_os_error(error.clamp(1, 4095) as i32))
    }

    /// Asks the kernel before a write to the ring, if TCP may have been used or have ended.
    #[inline]
    pub fn probe_before_write(&mut self, moment: Moment) {
        let probed_at = &self.end.probed_at[0];
        let Some(linked) = self.linked else { return };
        if !moment.may_have_written_since(probed_at.load(Relaxed)) {
            return;
        }
        probed_at.store(moment.now, Relaxed);
        if self.end.has(EndFlags::BRIDGED) {
            attachment::check();
        }
        let info = tcp::info(self.fd).ok_or(Reason::Unseen);
        let verdict = info.and_then(|info| self.judge(&info, linked.link.theirs().announcement()));
        // The daemon ends the ring before it adds to the kernel's count.
        if let (Err(reason), Outbound::Ring) = (verdict, self.end.outbound()) {
            linked.follow_leave();
            linked.leave(reason);
        }
    }

    /// Keeps no more unread than a recall could put into TCP's buffer.
    pub fn measure_window(&self, linked: Linked, info: &tcp::Info) {
        let capacity = tcp::capacity(self.fd, info);
        let window = if !self.end.has(EndFlags::REMOTE) {
            tcp::room(self.fd, info).max(capacity.min(LONGEST_POST))
        } else if options::has_chosen_buffer(self.fd) {
            capacity
        } else {
            // The buffer would have grown with traffic. The daemon repeats what does not fit.
            RING_BYTES
        };
        let window = window.clamp(1024, RING_BYTES);
        self.end.window.store(window, Relaxed);
        linked.link.own().low_water.store(window - window / 3, Relaxed);
    }

    /// How many bytes the ring can take. The head is looked at only if that seems less than `wanted`.
    #[inline]
    pub fn room(&mut self, linked: Linked, wanted: u32) -> u32 {
        let (end, ring) = (self.end, &linked.link.own().ring);
        let room = || {
            let unread = ring.tail().position().wrapping_sub(end.known_head.load(Relaxed));
            end.window.load(Relaxed).saturating_sub(unread)
        };
        if room() >= wanted {
            return room();
        }
        let head = ring.head();
        if head.is_marked() || ring.observe().is_err() {
            linked.follow_leave();
            linked.leave(Reason::PeerLeft);
            return 0;
        }
        if end.known_head.swap(head.position(), Relaxed) != head.position() {
            end.stuck_since.store(0, Relaxed);
        }
        if room() < wanted && end.window.load(Relaxed) < RING_BYTES {
            let now = absence::now();
            if now.saturating_sub(end.probed_at[2].load(Relaxed)) > WINDOW_PERIOD {
                end.probed_at[2].store(now, Relaxed);
                tcp::info(self.fd).inspect(|info| self.measure_window(linked, info));
            }
        }
        if room() < wanted {
            self.wait.watch.outbound = Some(head);
        }
        room()
    }

    /// As on TCP, a third of the window must be free.
    #[inline]
    pub fn is_ring_writable(&mut self, linked: Linked) -> bool {
        let wanted = self.end.window.load(Relaxed) / 3;
        let is_writable = self.room(linked, wanted) >= wanted;
        if !is_writable {
            self.stand_in_for_daemon(linked);
        }
        is_writable
    }

    /// Whether an offer is out, and the peer's answer may come at any moment.
    fn awaits_peer(&self) -> bool {
        match self.linked {
            Some(_) => self.end.outbound() == Outbound::Tcp,
            None => self.socket.door.load(Relaxed) != 0,
        }
    }

    /// How long writes still wait for that answer, if they do until `until`.
    pub fn held_for(&mut self, until: u64) -> Option<Duration> {
        let left =
            (until != 0 && self.awaits_peer()).then(|| until.checked_sub(absence::now()))??;
        Some(Duration::from_nanos(left))
    }

    /// How many bytes TCP may have for now, or for how long none.
    fn tcp_allowance(&mut self, may_block: bool) -> std::result::Result<usize, Duration> {
        let end = self.end;
        if !self.awaits_peer() {
            return Ok(usize::MAX);
        }
        if let Some(left) = self.held_for(end.held_until.load(Relaxed)).filter(|_| may_block) {
            return Err(left);
        }
        if !end.has(EndFlags::HAS_PAUSED) {
            if let left @ 1.. = PAUSE_AFTER_BYTES.saturating_sub(end.tcp_bytes[0].load(Relaxed)) {
                return Ok(left as usize);
            }
            end.set_flag(EndFlags::HAS_PAUSED, true);
            end.paused_until.store(absence::now() + PAUSE_TIME, Relaxed);
        }
        self.held_for(end.paused_until.load(Relaxed)).map_or(Ok(usize::MAX), Err)
    }

    fn send_over_tcp(
        &mut self,
        buffers: &mut Buffers,
        call: Sending,
    ) -> std::result::Result<(), Stop> {
        let (end, fd) = (self.end, self.fd);
        if !call.is_whole && tcp::poll(fd) & libc::POLLERR != 0 {
            // The call returns its count, and the error is for the next.
            return Err(Stop::Failed(Errno::CONNRESET));
        }
        let allowance = self.tcp_allowance(call.may_block).map_err(|left| {
            self.wait.look_within(left);
            Stop::Held
        })?;
        self.wait.from_tcp |= libc::POLLOUT;
        let count = buffers.send_over_tcp(fd, allowance, call.flags).map_err(Stop::of_tcp)?;
        // Without the link that the others have, these bytes go past it, and must show as such.
        if self.linked.is_some() || end.serial.load(Relaxed) == 0 {
            End::add(&end.tcp_bytes[0], count as u64);
        }
        notes::count(fd, Direction::Send, count);
        Ok(())
    }

    /// False if the ring may not have further pages.
    #[cold]
    fn extend_ring(&self, linked: Linked, extent: u32) -> bool {
        if extent > IDLE_RING_BYTES && Attachment::current().is_some_and(mapping::is_memory_used_up)
        {
            linked.leave(Reason::Memory);
            return false;
        }
        self.end.extent.store(extent.next_multiple_of(IDLE_RING_BYTES).min(RING_BYTES), Relaxed);
        true
    }

    /// Posts what fits of the next piece. False if nothing does.
    #[inline]
    fn post(&mut self, linked: Linked, buffers: &mut Buffers, now: u64) -> bool {
        let (end, link) = (self.end, linked.link);
        let wanted = buffers.remaining.min(LONGEST_POST as usize) as u32;
        let length = wanted.min(self.room(linked, wanted));
        let start = link.place_for(length);
        let extent = (start.offset() + length).min(RING_BYTES);
        if length == 0 || (extent > end.extent.load(Relaxed) && !self.extend_ring(linked, extent)) {
            return false;
        }
        let mut inline = [0; INLINE_BYTES];
        let is_short = length as usize <= INLINE_BYTES;
        if is_short {
            // SAFETY: the copy has room for that many.
            unsafe { { *buffers }.gather(inline.as_mut_ptr(), length as usize) };
        }
        // SAFETY: the part lies in the ring.
        link.with_bytes(start.offset(), length, |to, length| unsafe { buffers.gather(to, length) });
        link.own().ring.post(start, length, is_short.then_some(&inline), now);
        linked.signal_peer(Interest::BYTES);
        if !is_short {
            // The reader has had these lines, and the next write is probably like this one.
            let next = start.after(length).offset().next_multiple_of(64);
            link.first_lines(next, length, softib_shm::prefetch_for_write);
        }
        end.sdp_bytes[0].fetch_add(length.into(), Relaxed);
        counters::count(|statistics| {
            statistics.add(Counter::Data, 1);
            statistics.add(Counter::TxBytes, length.into());
            statistics.add(Counter::BcopyBytes, if is_short { length.into() } else { 0 });
            statistics.record(Histogram::SendSize, u64::from(length) + BSDH_BYTES);
        });
        self.trace(EventKind::Sent, linked, length);
        true
    }

    #[inline]
    fn send_over_ring(
        &mut self,
        linked: Linked,
        buffers: &mut Buffers,
        call: Sending,
    ) -> std::result::Result<(), Stop> {
        let (end, whole, attachment) = (self.end, *buffers, Attachment::current());
        if !self.is_lent()
            && let Err(reason) = self.lend_for_writing()
        {
            linked.leave(reason);
            return Err(Stop::Changed);
        }
        if let Some(attachment) = attachment {
            end.writer.store(attachment.token, Relaxed);
        }
        while buffers.remaining > 0
            && whole.remaining - buffers.remaining < LONGEST_HOLD
            && self.post(linked, buffers, call.moment.now)
        {}
        if buffers.remaining == whole.remaining && whole.remaining > 0 {
            counters::count(|statistics| statistics.add(Counter::NoCredits, 1));
            self.stand_in_for_daemon(linked);
            return Err(if end.outbound() == Outbound::Ring {
                Stop::Blocked
            } else {
                Stop::Changed
            });
        }
        end.active_at[0].store(call.moment.now, Relaxed);
        attachment.inspect(|attachment| attachment.check_if_due(call.moment.now));
        if call.is_whole {
            counters::count_write(&whole);
        }
        // Whoever has ended the ring meanwhile may not have seen these bytes.
        self.refresh();
        Ok(())
    }

    /// Sends what fits.
    #[inline]
    pub fn send_some(
        &mut self,
        buffers: &mut Buffers,
        call: Sending,
    ) -> std::result::Result<(), Stop> {
        let end = self.end;
        if call.flags & libc::MSG_OOB != 0 {
            self.leave(Reason::Urgent);
        }
        self.refresh();
        if end.outbound() == Outbound::Ring && self.linked.is_some() {
            self.probe_before_write(call.moment);
            if end.outbound() != Outbound::Ring {
                self.advance(false);
            }
        }
        if end.pending_error.load(Relaxed) != 0 {
            let error = if call.is_whole { self.take_error() } else { Err(Errno::CONNRESET) };
            error.map_err(Stop::Failed)?;
        }
        let Some(linked) = self.linked else { return self.send_over_tcp(buffers, call) };
        match end.outbound() {
            _ if end.has(EndFlags::CONNECTING) => Err(Stop::Blocked),
            Outbound::Ring => self.send_over_ring(linked, buffers, call),
            Outbound::Tcp | Outbound::Done => self.send_over_tcp(buffers, call),
            _ if end.has(EndFlags::OWES_FIN) => Err(Stop::Failed(Errno::PIPE)),
            _ => Err(Stop::Blocked),
        }
    }
}
