//! Which way an enrolled socket's bytes go out. Nothing here waits for another program.

use std::ffi::{c_int, c_short};
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::{SendFlags, Shutdown};
use softib_sdp::WINDOW;
use softib_sdp_link::{Counter, EndState, Guard, Handle, Histogram, Phase, Reason, Session, flag};

use crate::buffers::Buffers;
use crate::{Fd, Result, greeting, signals, tcp};

/// How stale our knowledge that the peer lives may be, in a call that does not sleep.
const PROBE_PERIOD: Duration = Duration::from_micros(100);
/// A daemon that has left its bridges alone for this long is stopped.
const BRIDGE_PATIENCE: Duration = Duration::from_secs(15);
const LONGEST_PAUSE: Duration = Duration::from_millis(20);
/// A longer write lets go of the lock in between, for a reader in another thread.
const LONGEST_HOLD: usize = 256 << 10;
/// How much TCP gets of a write that is only to complete its handshake.
const FIRST_WRITE_BYTES: usize = 1024;
/// Up to this, a payload is copied into its message.
const BCOPY_BYTES: usize = 40;

/// The session, if bytes go over SDP now. It moves this direction there, or back, when it is time.
#[inline]
pub fn sdp_route<'g, 'a>(fd: Fd, guard: &'g mut Guard<'a>) -> Option<&'g mut Session<'a>> {
    let (handle, session) = (guard.handle, guard.session.as_mut()?);
    let is_sdp = (session.own().phase() == Phase::Sdp && session.link.is_open())
        || change_route(fd, handle, session);
    is_sdp.then_some(session)
}

#[cold]
fn change_route(fd: Fd, handle: Handle, session: &mut Session) -> bool {
    let own = session.own();
    if own.phase() == Phase::Tcp && session.link.is_open() {
        match tcp::info(fd) {
            Some(info) if info.state == tcp::ESTABLISHED && is_in_doubt(handle, session, &info) => {
                return false;
            }
            Some(info) if info.state == tcp::ESTABLISHED => {
                own.tcp_bytes.store(info.bytes_written, Relaxed);
                own.set_phase(Phase::Sdp);
                // TCP_CORK or MSG_MORE may hold back the last of those bytes, and no more will come.
                flush_tcp(fd);
                return true;
            }
            Some(info) if info.state == tcp::SYN_SENT => return false,
            _ => handle.return_to_tcp(Reason::PeerLeft),
        }
    }
    if own.phase() != Phase::Sealed && session.link.is_reverted() {
        seal(fd, handle, session);
    }
    false
}

/// A listener whose backlog is full may have dropped the handshake's last ACK. If it used a SYN
/// cookie, only bytes that TCP repeats can still make the connection, so the first write goes there.
fn is_in_doubt(handle: Handle, session: &Session, info: &tcp::Info) -> bool {
    let is_accepted =
        |peer: Handle| peer.end.state() == EndState::Linked && !peer.end.has(flag::PROXY);
    (info.has_repeated || handle.end.has(flag::CROWDED))
        && info.bytes_written == 0
        && !handle.end.has(flag::PASSIVE)
        && session.theirs().phase() == Phase::Tcp
        && !handle.peer().is_some_and(is_accepted)
}

/// Setting TCP_NODELAY pushes, even past a cork.
fn flush_tcp(fd: Fd) {
    use rustix::net::sockopt::{set_tcp_nodelay, tcp_nodelay};
    let before = tcp_nodelay(tcp::borrow(fd)).unwrap_or(true);
    let _ = set_tcp_nodelay(tcp::borrow(fd), true);
    let _ = set_tcp_nodelay(tcp::borrow(fd), before);
}

fn seal(fd: Fd, handle: Handle, session: &mut Session) {
    if handle.is_bridged() {
        seal_bridge(fd, handle, session);
    }
    // A read that began before we moved must end first, or it could take TCP's next bytes too soon.
    let is_unaware = || {
        session.own().phase() == Phase::Sdp && session.theirs().knows_peer_moved.load(Acquire) == 0
    };
    while is_unaware() && handle.peer().is_some_and(|peer| peer.try_lock().is_none()) {
        std::thread::sleep(Duration::from_micros(50));
    }
    session.own().set_phase(Phase::Sealed);
    if handle.is_bridged() && reset_if_broken(fd, handle) {
        return;
    }
    if session.stream().is_write_shut() {
        let _ = rustix::net::shutdown(tcp::borrow(fd), Shutdown::Write);
    }
    handle.peer().inspect(Handle::stir);
}

/// Waits a round trip, for the peer's side to have all that we sent, and for us to have all of its.
fn seal_bridge(fd: Fd, handle: Handle, session: &mut Session) {
    // In this order: a peer that is still there shuts down only after its seal has arrived.
    let has_closed = tcp::poll(fd) & tcp::ENDED != 0 && handle.awaits_seal();
    if has_closed {
        handle.end.set_flag(flag::PEER_CLOSED, true);
    }
    session.own().set_phase(Phase::Sealed);
    let proxy = handle.peer().inspect(Handle::stir);
    // Such a peer reads nothing, and its host may be slow or gone. On the loopback, a FIN is at once.
    if !(has_closed && proxy.is_some_and(|proxy| proxy.end.has(flag::REMOTE))) {
        await_seal(handle);
    }
}

pub fn await_seal(handle: Handle) {
    let start = Instant::now();
    while handle.awaits_seal() {
        handle.region.check_bridges();
        if start.elapsed().min(handle.region.bridges_idle_for()) > BRIDGE_PATIENCE {
            handle.end.set_flag(flag::BROKEN, true);
        }
        std::thread::sleep((start.elapsed() / 8).clamp(Duration::from_micros(20), LONGEST_PAUSE));
    }
}

/// For a socket that stays in our hands: what is unread in shared memory is still read from there.
pub fn return_to_tcp(fd: Fd, handle: Handle, reason: Reason) {
    greeting::finish(fd, handle);
    signals::deferring(|| {
        handle.return_to_tcp(reason);
        handle.lock().map(|mut guard| sdp_route(fd, &mut guard).is_some());
    });
}

/// Acts on what `poll` says of the TCP connection. True if that changed anything.
///
/// While a link is open nobody shuts the TCP connection down, so a FIN means that the peer's last
/// descriptor has gone. The kernel then plays the rest: the write that succeeds, the reset, EPIPE.
pub fn note_tcp_events(fd: Fd, handle: Handle, events: c_short) -> bool {
    if events & tcp::ENDED == 0
        || handle.end.has(flag::TCP_ENDED | flag::CONNECTING)
        || handle.is_draining()
    {
        return false;
    }
    let Some(mut guard) = handle.lock() else { return false };
    let Some(session) = guard.session.as_mut().filter(|_| !handle.end.has(flag::TCP_ENDED)) else {
        return false;
    };
    let was_open = !session.link.is_reverted();
    if handle.is_bridged() {
        // The FIN may have overtaken messages.
        handle.return_to_tcp(Reason::PeerLeft);
        change_route(fd, handle, session);
        if handle.is_draining() {
            return true;
        }
        reset_if_broken(fd, handle);
    }
    let was_open = was_open || handle.end.has(flag::PEER_CLOSED);
    let left_unread =
        session.stream().sent_bytes > session.theirs().progress.read_bytes.load(Acquire);
    if left_unread && was_open && events & (libc::POLLERR | libc::POLLHUP) == 0 {
        // Closing with bytes unread resets the connection. One more byte makes the kernel do it.
        handle.end.set_flag(flag::RESET_PENDING, !session.stream().has_ended());
        let _ = rustix::net::send(tcp::borrow(fd), &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
        flush_tcp(fd);
    }
    handle.end.set_flag(flag::TCP_ENDED, true);
    handle.return_to_tcp(Reason::PeerLeft);
    sdp_route(fd, &mut guard);
    true
}

/// Asks the kernel whether the peer has gone, unless that was done a moment ago.
#[inline]
pub fn probe_if_due(fd: Fd, handle: Handle) -> bool {
    let end = handle.end;
    if end.link().is_none() || end.has(flag::TCP_ENDED) {
        return false;
    }
    let now = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    let now = now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64;
    let is_recent = now.wrapping_sub(end.probed_at.load(Relaxed)) < PROBE_PERIOD.as_nanos() as u64;
    if is_recent && !end.has(flag::NUDGED | flag::BROKEN) {
        return false;
    }
    end.probed_at.store(now, Relaxed);
    handle.region.check_bridges();
    if end.has(flag::NUDGED) {
        end.set_flag(flag::NUDGED, false);
    }
    reset_if_broken(fd, handle) || note_tcp_events(fd, handle, tcp::poll(fd))
}

#[inline]
pub fn reset_if_broken(fd: Fd, handle: Handle) -> bool {
    let broken = handle.end.has(flag::BROKEN) && !handle.end.has(flag::NATIVE);
    if broken {
        tcp::abort(fd);
        handle.end.set_flag(flag::NATIVE, true);
        handle.return_to_tcp(Reason::Corrupt);
    }
    broken
}

/// The kernel has EPIPE where TCP would have had ECONNRESET, because it saw a FIN first.
#[inline]
pub fn take_reset(fd: Fd, handle: Handle) -> Result<()> {
    if !handle.end.has(flag::RESET_PENDING) {
        return Ok(());
    }
    handle.end.set_flag(flag::RESET_PENDING, false);
    let _ = rustix::net::sockopt::socket_error(tcp::borrow(fd));
    Err(Errno::CONNRESET)
}

/// Why nothing could be moved.
pub enum Stop {
    Failed(Errno),
    /// Besides the link, these events of the TCP socket would help.
    Blocked(c_short),
}

impl Stop {
    pub fn of_tcp(error: Errno, awaited: c_short) -> Self {
        if error == Errno::AGAIN { Self::Blocked(awaited) } else { Self::Failed(error) }
    }
}

/// Sends what fits. `is_first` is for the statistics.
#[inline]
pub fn send_some(
    fd: Fd,
    guard: &mut Guard,
    buffers: &mut Buffers,
    flags: c_int,
    tcp_allowance: usize,
    is_first: bool,
) -> std::result::Result<usize, Stop> {
    let (handle, urgent) = (guard.handle, flags & libc::MSG_OOB != 0);
    if is_first {
        take_reset(fd, handle).map_err(Stop::Failed)?;
    }
    let Some(session) = sdp_route(fd, guard) else {
        if urgent {
            // The kernel's count of unread bytes stops at the mark, so the two could not agree.
            handle.return_to_tcp(Reason::Urgent);
            sdp_route(fd, guard);
        }
        if !is_first && handle.end.has(flag::TCP_ENDED) && tcp::poll(fd) & libc::POLLERR != 0 {
            // The call returns its count, and the error is for the next.
            return Err(Stop::Failed(Errno::CONNRESET));
        }
        let is_open = handle.link().is_some_and(|(link, _)| link.is_open());
        return buffers
            .send_over_tcp(fd, if is_open { FIRST_WRITE_BYTES } else { tcp_allowance }, flags)
            .map_err(|error| Stop::of_tcp(error, libc::POLLOUT));
    };
    if session.stream().is_write_shut() {
        return Err(Stop::Failed(Errno::PIPE));
    }
    if is_first {
        session.count(Counter::SendCalls, 1);
        for length in buffers.lengths() {
            session.record(Histogram::SegmentLength, length as u64);
            let is_short = buffers.remaining <= BCOPY_BYTES;
            session
                .count(if is_short { Counter::BcopySegments } else { Counter::BzcopySegments }, 1);
        }
    }
    let pending = buffers.remaining.min(LONGEST_HOLD);
    make_room(fd, session, pending);
    let ends_urgent = urgent && pending == buffers.remaining;
    // SAFETY: the session shows places that have that much room.
    let sent =
        session.send(pending, ends_urgent, |to, length| unsafe { buffers.gather(to, length) });
    session.count(Counter::TxBytes, sent as u64);
    if ends_urgent && sent == pending && sent > 0 {
        handle.peer().inspect(Handle::signal_urgent);
    }
    if sent == 0 && pending > 0 {
        session.count(Counter::NoCredits, 1);
        session.is_writable();
        return Err(Stop::Blocked(libc::POLLRDHUP));
    }
    Ok(sent)
}

/// Buffers start small, and grow once for a connection that needs it.
#[inline]
pub fn make_room(fd: Fd, session: &mut Session, pending: usize) {
    if session.stream().is_cramped(pending) {
        session.stream().ask_for_window(tcp::chosen_window(fd).unwrap_or(WINDOW));
        session.send_controls();
    }
}

/// `None` if the kernel's call is to be made.
pub fn shutdown(fd: Fd, handle: Handle, how: c_int) -> Option<Result<()>> {
    greeting::finish(fd, handle);
    let half_close = || {
        note_tcp_events(fd, handle, tcp::poll(fd));
        let mut guard = handle.lock()?;
        let session = sdp_route(fd, &mut guard)?;
        let is_closed = session.stream().is_write_shut() && session.stream().has_ended();
        session.stream().shut_down();
        session.own().write_shut.store(1, SeqCst);
        drop(guard);
        handle.assist_peer();
        drop(handle.lock());
        handle.stir();
        Some(if is_closed { Err(Errno::NOTCONN) } else { Ok(()) })
    };
    match how {
        libc::SHUT_WR => signals::deferring(half_close),
        libc::SHUT_RD | libc::SHUT_RDWR => None,
        _ => Some(Err(Errno::INVAL)),
    }
    .or_else(|| {
        return_to_tcp(fd, handle, Reason::Shutdown);
        None
    })
}
