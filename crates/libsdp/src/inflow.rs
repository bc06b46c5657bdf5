//! Where an enrolled socket's next bytes are: on TCP up to the count at which the peer moved, then
//! on SDP, and on TCP again if the peer has gone back. Nothing here waits.

use std::ffi::c_int;
use std::sync::atomic::Ordering::Relaxed;

use rustix::io::Errno;
use softib_sdp_link::{Counter, Guard, Handle, Phase, Session, flag};

use crate::buffers::Buffers;
use crate::outflow::{Stop, sdp_route, take_reset};
use crate::{Fd, signals, tcp};

pub enum Received {
    Bytes(usize),
    /// Even MSG_WAITALL must return now: the stream has ended, or is at its urgent mark.
    Last(usize),
    /// The peer moved during the attempt.
    Again,
}

/// How many bytes must still come from TCP before those of SDP.
#[inline]
pub fn tcp_bytes_left(fd: Fd, session: &Session) -> u64 {
    let past = &session.own().past_tcp_bytes;
    if past.load(Relaxed) != 0 {
        return 0;
    }
    let left = tcp::left_of(fd, session.theirs().tcp_bytes.load(Relaxed));
    past.store((left == 0).into(), Relaxed);
    left
}

/// Whether nothing further can arrive over SDP, so that TCP has what follows.
#[inline]
pub fn is_tail_open(handle: Handle, session: &mut Session) -> bool {
    let open = session.peer_phase == Phase::Sealed || handle.end.has(flag::TCP_ENDED);
    if open {
        session.take_arrivals();
    }
    open
}

/// Hands the socket back to the kernel if shared memory has nothing left of it.
#[inline]
pub fn finish_return(fd: Fd, guard: &mut Guard) {
    let handle = guard.handle;
    if !guard.session.as_ref().is_some_and(|session| session.link.is_reverted()) {
        return;
    }
    sdp_route(fd, guard);
    let Some(session) = guard.session.as_mut() else { return };
    if is_tail_open(handle, session)
        && session.stream().unread() == 0
        && (!(session.stream().has_ended() || handle.end.has(flag::PEER_CLOSED))
            || handle.end.has(flag::TCP_ENDED))
        && !handle.end.has(flag::RESET_PENDING)
    {
        handle.end.set_flag(flag::NATIVE, true);
    }
}

/// For a call that only the kernel would get right.
pub fn finish_return_if_reverted(fd: Fd, handle: Handle) {
    if handle.link().is_some_and(|(link, _)| link.is_reverted()) {
        signals::deferring(|| handle.lock().map(|mut guard| finish_return(fd, &mut guard)));
    }
}

/// One attempt. It gathers from all three sources, because programs take a short read to mean that
/// nothing more is there. With `continues`, the call has some bytes already.
#[inline]
pub fn receive_some(
    fd: Fd,
    guard: &mut Guard,
    buffers: &mut Buffers,
    flags: c_int,
    continues: bool,
) -> Result<Received, Stop> {
    let (handle, peeks) = (guard.handle, flags & libc::MSG_PEEK != 0);
    let from_tcp = |buffers: &mut Buffers, most: u64, has_bytes: bool| {
        // An error is left for the call that has no bytes to return, and so is the urgent mark.
        if has_bytes && tcp::unread(fd) == 0 {
            let ended = tcp::poll(fd) & (tcp::ENDED | libc::POLLPRI) != 0;
            return if ended { Ok(Received::Last(0)) } else { Err(Stop::Blocked(libc::POLLIN)) };
        }
        match buffers.receive_over_tcp(fd, most as usize, flags) {
            Ok(0) => Ok(Received::Last(0)),
            Ok(count) => Ok(Received::Bytes(count)),
            Err(error) => Err(Stop::of_tcp(error, libc::POLLIN)),
        }
    };
    let Some(session) = guard.session.as_mut() else {
        return from_tcp(buffers, u64::MAX, continues);
    };
    session.count(Counter::ReceiveCalls, (!continues).into());
    if session.peer_phase == Phase::Tcp {
        if handle.is_draining() && tcp::unread(fd) == 0 {
            return Err(Stop::Blocked(0));
        }
        if handle.end.has(flag::RESET_PENDING)
            && !continues
            && tcp::unread(fd) == 0
            && session.theirs().phase() == Phase::Tcp
        {
            take_reset(fd, handle).map_err(Stop::Failed)?;
        }
        return match from_tcp(buffers, u64::MAX, continues) {
            outcome @ Ok(Received::Bytes(_)) => outcome,
            outcome if session.theirs().phase() == Phase::Tcp => outcome,
            outcome => {
                if matches!(outcome, Err(Stop::Failed(Errno::CONNRESET))) {
                    handle.end.set_flag(flag::RESET_PENDING, true);
                }
                Ok(Received::Again)
            }
        };
    }

    let mut count = 0;
    if let left @ 1.. = tcp_bytes_left(fd, session) {
        match from_tcp(buffers, left, continues)? {
            Received::Bytes(all) if all as u64 == left => count = all,
            part => return Ok(part),
        }
    }

    let tail_is_open = is_tail_open(handle, session);
    let (stream, inline) = (*session.stream(), handle.end.has(flag::URGENT_INLINE));
    if (continues || count > 0) && stream.is_at_mark() {
        return Ok(Received::Last(count));
    }
    let readable = stream.readable(inline);
    let end = readable.end.min(readable.start + buffers.remaining as u64);
    // SAFETY: the session shows places that have that many bytes.
    session.view(readable.start..end, |from, length| unsafe { buffers.scatter(from, length) });
    count += (end - readable.start) as usize;
    if !peeks && end > stream.read_bytes {
        session.consume_to(end);
    }
    if end < stream.arrived_bytes || (count > 0 && buffers.remaining == 0) {
        return Ok(if stream.stops_at_mark(end) {
            Received::Last(count)
        } else {
            Received::Bytes(count)
        });
    }

    if count == 0 && !continues {
        take_reset(fd, handle).map_err(Stop::Failed)?;
    }
    let rest = match tail_is_open {
        _ if stream.has_ended() => Ok(Received::Last(0)),
        // What a peek has seen of TCP is still in front of the tail.
        true if peeks && session.own().past_tcp_bytes.load(Relaxed) == 0 => Ok(Received::Bytes(0)),
        true => from_tcp(buffers, u64::MAX, continues || count > 0),
        false => {
            session.count(Counter::ReceiveMisses, (count == 0).into());
            Err(Stop::Blocked(libc::POLLRDHUP))
        }
    };
    finish_return(fd, guard);
    match rest {
        Ok(Received::Bytes(more)) => Ok(Received::Bytes(count + more)),
        Ok(Received::Last(more)) => Ok(Received::Last(count + more)),
        _ if count > 0 => Ok(Received::Bytes(count)),
        other => other,
    }
}

/// MSG_OOB. `None` if the kernel has the answer.
pub fn receive_urgent(guard: &mut Guard, buffers: &mut Buffers, peeks: bool) -> Option<usize> {
    let session = guard.session.as_mut().filter(|_| !guard.handle.end.has(flag::URGENT_INLINE))?;
    let (mark, length) = (session.stream().urgent()?, buffers.remaining.min(1));
    // SAFETY: the session shows a place that has the byte.
    session.view(mark..mark + 1, |from, length| unsafe { buffers.scatter(from, length) });
    if !peeks {
        session.stream().take_urgent();
    }
    Some(length)
}

/// FIONREAD, given the kernel's answer.
pub fn available(fd: Fd, guard: &mut Guard) -> u64 {
    let inline = guard.handle.end.has(flag::URGENT_INLINE);
    let Some(session) = guard.session.as_mut().filter(|session| session.peer_phase != Phase::Tcp)
    else {
        return tcp::unread(fd);
    };
    let (on_tcp, left, stream) = (tcp::unread(fd), tcp_bytes_left(fd, session), *session.stream());
    match stream.available(inline) {
        _ if on_tcp < left => on_tcp,
        before_mark if before_mark < stream.unread() => left + before_mark,
        all => on_tcp + all,
    }
}

/// SIOCATMARK. `None` if the kernel has the answer.
pub fn is_at_mark(fd: Fd, guard: &mut Guard) -> Option<bool> {
    let session = guard.session.as_mut()?;
    (session.stream().unread() > 0)
        .then(|| session.stream().is_at_mark() && tcp_bytes_left(fd, session) == 0)
}
