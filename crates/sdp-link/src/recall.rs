//! Ending an outbound ring. Its unread bytes are repeated on the real TCP connection, so that any
//! holder of the other socket reads the right stream. Whoever has the socket can do that: one of
//! the end's own processes, or their daemon.
//!
//! If TCP has been given later bytes, it is too late for that. The ring is then sealed, and only a
//! reader in the library can put the two in order.

use std::os::fd::RawFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::fence;

use rustix::io::Errno;
use rustix::net::{SendFlags, Shutdown};
use softib_shm::Interest;
use softib_shm::byte_ring::{Corrupt, Head, Unread};

use crate::link::Announcement;
use crate::{End, EndFlags, Linked, Locked, Outbound, tcp};

/// What the caller of [`Linked::recall`] has, and wants.
#[derive(Clone, Copy, Default)]
pub struct Means {
    pub socket: Option<RawFd>,
    /// No write is under way: the caller has the end's lock, or nobody is left.
    pub is_quiet: bool,
    /// The socket is leaving our hands, so nothing may be left to repeat later.
    pub is_last_chance: bool,
}

/// How far a recall has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Recall {
    Done,
    /// It waits for the other host, or for a write to end.
    Pending,
    NeedsSocket,
    /// TCP has no room for the rest yet.
    Owed,
}

impl Linked<'_> {
    /// Goes as far as it can without waiting. `locked` is the end's `recall_lock`.
    pub fn recall(self, locked: &Locked, means: Means) -> Result<Recall, Corrupt> {
        // A write that this does not see will see that the ring has ended.
        fence(SeqCst);
        if self.end.outbound() == Outbound::Ending
            && let Some(obstacle) = self.decide(means)?
        {
            return Ok(obstacle);
        }
        let state = self.end.outbound();
        if !matches!(state, Outbound::Repeating | Outbound::Sealing) {
            return Ok(Recall::Done);
        }
        let ring = &self.link.own().ring;
        if !self.end.has(EndFlags::BRIDGED)
            || !self.link.own().announcement().has(Announcement::MOVED)
        {
            ring.mark(if state == Outbound::Sealing { Head::SEALED } else { Head::RECALLED });
            self.signal_peer(Interest::NEWS);
        }
        let unread = ring.observe()?;
        if !unread.head.is_marked() {
            return Ok(Recall::Pending);
        }
        // A reader that saw an empty ring may have ended it, even while we meant to seal it.
        if unread.head.is_recalled() {
            match self.repeat(unread, means.socket, locked.was_abandoned) {
                Recall::Done => self.announce(Announcement::REPEATED),
                // The reader takes the rest from the ring once TCP has ended.
                Recall::NeedsSocket if means.is_last_chance => self.announce(Announcement::SEALING),
                obstacle => return Ok(obstacle),
            }
        }
        if self.end.has(EndFlags::OWES_FIN) {
            match means.socket {
                Some(fd) => drop(rustix::net::shutdown(tcp::borrow(fd), Shutdown::Write)),
                None if means.is_last_chance => {}
                None => return Ok(Recall::NeedsSocket),
            }
        }
        if means.is_quiet || self.end.has(EndFlags::OWES_FIN) {
            self.end.change_outbound(state, Outbound::Done);
        }
        self.stir();
        Ok(Recall::Done)
    }

    /// Chooses between repeating and sealing, or says what is in the way.
    fn decide(self, means: Means) -> Result<Option<Recall>, Corrupt> {
        let unread = self.link.own().ring.observe()?;
        let repeats = match means.socket {
            _ if unread.length() == 0 || unread.head.is_recalled() => true,
            Some(fd) => tcp::info(fd).is_some_and(|info| {
                let is_in_order = info.bytes_written == self.end.tcp_bytes[0].load(Relaxed);
                let fits = || tcp::room(fd, &info) >= unread.length();
                is_in_order && info.can_send() && (!means.is_last_chance || fits())
            }),
            None if means.is_last_chance => false,
            None => return Ok(Some(Recall::NeedsSocket)),
        };
        if !repeats && !means.is_quiet {
            return Ok(Some(Recall::Pending));
        }
        let (state, announcement) = match repeats {
            true => (Outbound::Repeating, Announcement::RECALLING),
            false => (Outbound::Sealing, Announcement::SEALING),
        };
        self.end.change_outbound(Outbound::Ending, state);
        self.announce(announcement);
        Ok(None)
    }

    fn repeat(self, unread: Unread, socket: Option<RawFd>, was_abandoned: bool) -> Recall {
        let end = self.end;
        let left = || unread.length().saturating_sub(end.repeated.load(Relaxed));
        if left() == 0 {
            return Recall::Done;
        }
        let Some(fd) = socket else { return Recall::NeedsSocket };
        // A send would take the error that the program is to get.
        let Some(info) = tcp::info(fd).filter(tcp::Info::can_send) else { return Recall::Done };
        let note_repeated = |count: u32| {
            end.repeated.fetch_add(count, Relaxed);
            End::add(&end.tcp_bytes[0], count.into());
            end.sdp_bytes[0].fetch_sub(count.into(), Relaxed);
        };
        if was_abandoned {
            let uncounted = info.bytes_written.saturating_sub(end.tcp_bytes[0].load(Relaxed));
            note_repeated(uncounted.min(left().into()) as u32);
        }
        let (offset, mut outcome) = (unread.offset() + (unread.length() - left()), Ok(()));
        self.link.with_bytes(offset, left(), |start, length| {
            // SAFETY: the part lies in the ring, and only the kernel reads it.
            let part = unsafe { std::slice::from_raw_parts(start, length) };
            outcome = outcome.and_then(|()| {
                let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
                let send = || rustix::net::send(tcp::borrow(fd), part, flags);
                let sent = tcp::without_unsent_limit(fd, send)?;
                note_repeated(sent as u32);
                if sent == length { Ok(()) } else { Err(Errno::AGAIN) }
            });
        });
        tcp::flush(fd);
        let theirs = self.link.theirs().announcement();
        let has_failed = outcome.is_err_and(|error| error != Errno::AGAIN);
        // Closing with bytes unread resets, but the kernel has seen a FIN first, and says EPIPE.
        let had_closed =
            info.state == tcp::CLOSE_WAIT && (has_failed || theirs.has(Announcement::CLOSED));
        if !theirs.has(Announcement::WRITE_SHUT)
            && (had_closed || tcp::poll(fd) & libc::POLLERR != 0)
        {
            outcome = Err(Errno::CONNRESET);
        }
        match outcome {
            Ok(()) => Recall::Done,
            Err(Errno::AGAIN | Errno::NOBUFS | Errno::NOMEM) => Recall::Owed,
            Err(error) => {
                end.pending_error.store(error.raw_os_error() as u32, Relaxed);
                end.repeated.store(unread.length(), Relaxed);
                Recall::Done
            }
        }
    }
}
