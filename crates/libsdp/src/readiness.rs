//! What `poll` says of an enrolled socket.

use std::ffi::c_short;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use libc::{
    POLLERR, POLLHUP, POLLIN, POLLNVAL, POLLOUT, POLLPRI, POLLRDHUP, POLLRDNORM, POLLWRNORM,
};
use softib_sdp_link::{Announcement, End, EndFlags, Outbound, tcp};

use crate::Fd;
use crate::guard::{Guard, Wait};
use crate::inflow::Source;
use crate::socket::Socket;

const INLINE: u32 = softib_shm::byte_ring::INLINE_BYTES as u32;

pub const READABLE: c_short = POLLIN | POLLRDNORM;
pub const WRITABLE: c_short = POLLOUT | POLLWRNORM;
pub const UNASKED: c_short = POLLERR | POLLHUP | POLLNVAL;

/// A question about one socket.
#[derive(Clone, Copy)]
pub struct Question {
    pub wanted: c_short,
    /// The kernel has reported something for the socket.
    pub is_tcp_stirred: bool,
    /// When the caller gives up.
    pub deadline: Option<Instant>,
}

/// The events, and what could change them. Signals are deferred.
#[inline]
pub fn of(socket: &Socket, end: &End, fd: Fd, mut question: Question) -> (c_short, Wait) {
    let Some(mut guard) = Guard::new(socket, end, fd) else { return (0, Wait::stalled(end)) };
    if question.is_tcp_stirred {
        guard.note_tcp_events(tcp::poll(fd));
    }
    question.wanted |= UNASKED;
    guard.refresh();
    let events = guard.examine(question).or_else(|| {
        guard.refresh();
        guard.examine(question)
    });
    (events.unwrap_or(0) & question.wanted, guard.finish())
}

impl Guard<'_> {
    /// The program waits in the library for this socket's bytes.
    #[inline]
    pub fn note_awaited(&self) {
        self.socket.is_awaited.store(true, Relaxed);
        if let Some(linked) = self.linked {
            linked.link.own().announce(Announcement::WAITS);
        }
    }

    /// A connection that is to start on SDP is not writable until then, unless that is too late.
    fn is_held(&mut self, deadline: Option<Instant>) -> bool {
        let is_client = !self.end.has(EndFlags::PASSIVE);
        let left = self.held_for(self.end.held_until.load(Relaxed)).filter(|_| is_client);
        let left = left.filter(|left| deadline.is_none_or(|end| Instant::now() + *left < end));
        left.inspect(|left| self.wait.look_within(*left)).is_some()
    }

    /// `None` if it finds that the link has changed.
    #[inline]
    fn examine(&mut self, Question { wanted, deadline, .. }: Question) -> Option<c_short> {
        let end = self.end;
        if end.has(EndFlags::CONNECTING) {
            return Some(0);
        }
        let (mut events, mut from_tcp) = (0, 0);
        if wanted & WRITABLE != 0 {
            match (self.linked, end.outbound()) {
                (Some(linked), Outbound::Ring) if self.is_ring_writable(linked) => {
                    events |= WRITABLE
                }
                (Some(_), Outbound::Ring) if end.outbound() != Outbound::Ring => return None,
                (None, _) | (_, Outbound::Tcp | Outbound::Done) if !self.is_held(deadline) => {
                    from_tcp |= wanted & WRITABLE;
                }
                _ if end.has(EndFlags::OWES_FIN) => events |= WRITABLE,
                _ => {}
            }
        }
        let reads = wanted & (READABLE | POLLPRI);
        if reads != 0 {
            self.note_awaited();
            let source = self.source();
            self.wait.arrived = end.sdp_bytes[1].load(Relaxed);
            if let Source::Ring(_, unread) = source {
                self.wait.arrived += u64::from(unread.length());
            }
            match source {
                Source::Ring(0, unread) if unread.length() > 0 => {
                    if let Some(linked) = self.linked.filter(|_| unread.length() > INLINE) {
                        let theirs = linked.link.reversed();
                        theirs.first_lines(unread.offset(), unread.length(), softib_shm::prefetch);
                    }
                    events |= READABLE;
                }
                Source::Ring(0, unread)
                    if unread.head.is_marked() || end.has(EndFlags::LEAVING) =>
                {
                    self.advance(false);
                    from_tcp |= if matches!(self.source(), Source::Tcp) { reads } else { 0 };
                }
                Source::Ring(0, _) => {}
                _ => from_tcp |= reads,
            }
        }
        if self.is_draining() {
            let has_bytes = from_tcp & READABLE != 0 && tcp::unread(self.fd) > 0;
            return Some(events | if has_bytes { READABLE } else { 0 });
        }
        if self.linked.is_none() || from_tcp != 0 || end.has(EndFlags::TCP_ENDED) {
            let mut seen = tcp::poll(self.fd);
            // A FIN that is just arriving shows as a byte. FIONREAD waits for the socket's lock.
            if end.has(EndFlags::BRIDGED)
                && seen & (READABLE | tcp::ENDED) == READABLE
                && tcp::unread(self.fd) == 0
            {
                seen = tcp::poll(self.fd);
            }
            if self.note_tcp_events(seen & tcp::ENDED) {
                return None;
            }
            events |= seen & (from_tcp | POLLRDHUP | UNASKED);
            from_tcp |= wanted & POLLRDHUP;
        }
        if end.has(EndFlags::OWES_FIN) && end.has(EndFlags::TCP_ENDED) {
            events |= POLLHUP;
        }
        if end.pending_error.load(Relaxed) != 0 {
            events |= POLLERR | POLLHUP;
        }
        self.wait.from_tcp |= from_tcp;
        Some(events)
    }
}
