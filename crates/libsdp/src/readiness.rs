//! What `poll` says of an enrolled socket.

use std::ffi::c_short;

use libc::{
    POLLERR, POLLHUP, POLLIN, POLLNVAL, POLLOUT, POLLPRI, POLLRDHUP, POLLRDNORM, POLLWRNORM,
};
use softib_sdp_link::{Guard, Handle, Interest, Phase, Watch, flag};

use crate::inflow::{finish_return, is_tail_open, tcp_bytes_left};
use crate::outflow::{make_room, note_tcp_events, reset_if_broken, sdp_route};
use crate::{Fd, greeting, tcp};

pub const READABLE: c_short = POLLIN | POLLRDNORM;
pub const WRITABLE: c_short = POLLOUT | POLLWRNORM;
const UNASKED: c_short = POLLERR | POLLHUP | POLLNVAL;

#[derive(Clone, Copy)]
pub struct Readiness {
    pub events: c_short,
    /// The events of the TCP socket that could change the answer.
    pub from_tcp: c_short,
    pub watch: Watch,
}

pub fn interest_of(wanted: c_short) -> Interest {
    // A hang-up, which is never asked for, can come with a DisConn.
    Interest::of(wanted & !WRITABLE != 0 || wanted == 0, wanted & WRITABLE != 0)
}

/// `tcp_stirred` says that the kernel has reported something for the socket. Signals are deferred.
#[inline]
pub fn of(fd: Fd, handle: Handle, wanted: c_short, tcp_stirred: bool) -> Readiness {
    if handle.end.has(flag::CONNECTING) {
        let watch = handle.begin_watch();
        if greeting::is_pending(fd, handle) {
            return Readiness { events: 0, from_tcp: POLLRDHUP, watch };
        }
    }
    if tcp_stirred || handle.end.has(flag::NUDGED) {
        handle.end.set_flag(flag::NUDGED, false);
        note_tcp_events(fd, handle, tcp::poll(fd));
    }
    let mut may_assist = true;
    loop {
        let watch = handle.begin_watch();
        if reset_if_broken(fd, handle) {
            note_tcp_events(fd, handle, tcp::poll(fd));
            continue;
        }
        let Ok(guard) = handle.lock_unless_stalled() else {
            return Readiness { events: 0, from_tcp: POLLRDHUP, watch };
        };
        let Some(mut guard) = guard else {
            return Readiness {
                events: tcp::poll(fd) & (wanted | UNASKED),
                from_tcp: wanted,
                watch,
            };
        };
        let Some((events, from_tcp, needs_peer)) = examine(fd, &mut guard, wanted) else {
            drop(guard);
            note_tcp_events(fd, handle, tcp::poll(fd));
            continue;
        };
        let watch = guard.finish_watch(watch);
        drop(guard);
        if !(needs_peer && std::mem::take(&mut may_assist) && handle.assist_peer()) {
            return Readiness { events: events & (wanted | UNASKED), from_tcp, watch };
        }
    }
}

/// The events, what to ask of TCP, and whether the peer has yet to act on our messages. `None` if
/// the TCP connection turns out to have ended, or the peer has just moved.
#[inline]
fn examine(fd: Fd, guard: &mut Guard, wanted: c_short) -> Option<(c_short, c_short, bool)> {
    let handle = guard.handle;
    finish_return(fd, guard);
    let sends_over_sdp = wanted & WRITABLE != 0 && sdp_route(fd, guard).is_some();
    let Some(session) = guard.session.as_mut() else { return Some((tcp::poll(fd), wanted, false)) };
    let (ended, inline) = (handle.end.has(flag::TCP_ENDED), handle.end.has(flag::URGENT_INLINE));
    let (mut events, mut from_tcp, mut needs_peer) = (0, 0, session.peer_owes());

    if sends_over_sdp {
        make_room(fd, session, 0);
        let writable = session.stream().is_write_shut() || session.is_writable();
        events |= if writable { WRITABLE } else { 0 };
        needs_peer |= !writable;
    } else {
        from_tcp |= wanted & WRITABLE;
    }

    let reads = wanted & (READABLE | POLLPRI);
    let mut is_on_its_way = false;
    if session.peer_phase == Phase::Tcp {
        // Its first messages may have been taken already, and would then wake nobody.
        if session.theirs().phase() != Phase::Tcp {
            return None;
        }
        from_tcp |= reads;
    } else if let left @ 1.. = if reads == 0 { 0 } else { tcp_bytes_left(fd, session) } {
        from_tcp |= reads;
        // Like a FIN, DisConn must not overtake the bytes before it.
        is_on_its_way = session.stream().has_ended() && tcp::unread(fd) < left;
    } else {
        let (tail_is_open, stream) = (is_tail_open(handle, session), *session.stream());
        if !stream.readable(inline).is_empty() || stream.has_ended() {
            events |= READABLE;
        }
        from_tcp |= if tail_is_open { reads } else { 0 };
    }
    let stream = *session.stream();
    events |= if stream.urgent().is_some() { POLLPRI } else { 0 };
    if stream.has_ended() && !is_on_its_way {
        events |= if stream.is_write_shut() { POLLRDHUP | POLLHUP } else { POLLRDHUP };
    }

    if handle.is_draining() {
        let readable = if tcp::unread(fd) > 0 { READABLE } else { 0 };
        return Some((events | from_tcp & (readable | WRITABLE), POLLRDHUP, false));
    }
    if from_tcp != 0 || ended || handle.end.has(flag::PEER_CLOSED) {
        let seen = tcp::poll(fd);
        if seen & tcp::ENDED != 0 && !ended {
            return None;
        }
        events |= seen & (from_tcp | POLLRDHUP | UNASKED);
    }
    // Once it has ended it says so for ever, which would wake those who wait for something else.
    Some((events, from_tcp | if ended { wanted & POLLRDHUP } else { POLLRDHUP }, needs_peer))
}
