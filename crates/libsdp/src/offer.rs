//! When an end offers SDP: after some traffic, and on evidence that the hooks see all its use.

use std::net::SocketAddr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use softib_control::SdpBridge;
use softib_sdp_link::{End, EndFlags, EndState, Reason, tcp};
use softib_shm::descriptor::GuardedFd;

use crate::attachment::Attachment;
use crate::guard::Guard;
use crate::settings::{level, log};
use crate::socket::Socket;
use crate::{Fd, absence, door, mapping, options, signals, table};

/// Either makes an end offer SDP. The move costs about as much as ten calls on TCP.
pub const FIRST_CALLS: u64 = 16;
const FIRST_BYTES: u64 = 128 << 10;
/// A first offer is withdrawn after this many calls and nanoseconds, since an enrolled connection
/// on TCP is a little slower.
const SILENT_CALLS: u64 = 1024;
const SILENT_TIME: u64 = 2_000_000_000;
const MOST_STRIKES: u32 = 6;

/// Set once bytes have lain unread for a socket that was never waited for in the library. The
/// program may wait past libc, so from then on each socket must show that it does not.
static IS_CAUTIOUS: AtomicBool = AtomicBool::new(false);

/// Set once the process has waited for an epoll instance in the library.
pub static HAS_EVENT_LOOP: AtomicBool = AtomicBool::new(false);

pub fn is_cautious() -> bool {
    IS_CAUTIOUS.load(Relaxed)
}

/// For a call that is sure to move `coming` bytes.
#[inline]
pub fn is_first_due(calls: &AtomicU64, bytes: &[AtomicU64; 2], coming: usize) -> bool {
    let total = (bytes[0].load(Relaxed) + bytes[1].load(Relaxed)).saturating_add(coming as u64);
    calls.load(Relaxed) >= FIRST_CALLS || total >= FIRST_BYTES
}

/// Whether the end's offer has had no answer for so many calls and nanoseconds.
pub fn has_waited(end: &End, calls: u64, time: u64) -> bool {
    let since = end.offered_at.load(Relaxed);
    since != 0
        && end.calls.load(Relaxed) - end.offered_after.load(Relaxed) > calls
        && absence::now().saturating_sub(since) > time
}

/// For an end that is on TCP again. It waits the longer, the more often its bytes have lain unread.
pub fn plan_next(socket: &Socket, end: &End, reason: Reason) {
    let calls = end.calls.load(Relaxed);
    let was_short = calls.saturating_sub(end.offered_after.load(Relaxed)) < SILENT_CALLS;
    let strikes = match reason {
        Reason::Unread | Reason::PeerUnread if was_short => end.strikes.load(Relaxed) + 1,
        Reason::Unread | Reason::PeerUnread => 0,
        _ => end.strikes.load(Relaxed),
    };
    end.strikes.store(strikes.min(MOST_STRIKES), Relaxed);
    let pause = FIRST_CALLS << (2 * strikes.clamp(1, MOST_STRIKES) - 2);
    end.next_offer.store(calls + pause + 1, Relaxed);
    end.offered_at.store(0, Relaxed);
    end.held_until.store(0, Relaxed);
    if reason == Reason::Unread && !socket.is_awaited.swap(false, Relaxed) {
        IS_CAUTIOUS.store(true, Relaxed);
    }
}

/// At the start of a call, without the end's lock.
#[inline]
pub fn consider(socket: &Socket, end: &End, fd: Fd, coming: usize) {
    if end.state() == EndState::Tcp {
        let next = end.next_offer.load(Relaxed);
        if end.calls.load(Relaxed) >= next
            || (next == FIRST_CALLS && is_first_due(&end.calls, &end.tcp_bytes, coming))
        {
            offer(socket, end, fd, Occasion::Traffic);
        }
    }
}

/// What makes an end offer.
pub enum Occasion<'a> {
    Traffic,
    /// There is no time for evidence: it is to start on SDP, or its process is about to lose the
    /// right to speak for it.
    AtOnce,
    /// Its peer has this door open.
    Invited(&'a GuardedFd),
}

/// Whether the program would notice bytes that only the library can tell it of.
fn are_waits_seen(socket: &Socket, end: &End) -> bool {
    let (mut is_watched, mut is_missed) = (false, false);
    table::with(|_| {
        socket.each_watcher(|epoll, _| {
            is_watched = true;
            is_missed |= !epoll.is_awaited();
        });
    });
    let reads = end.tcp_bytes[1].load(Relaxed) > 0;
    let polls = end.has(EndFlags::NONBLOCKING) || socket.empty_reads.load(Relaxed) > 0;
    // A server that writes a long answer may not have had to wait for this socket yet.
    let is_served = end.has(EndFlags::PASSIVE) && HAS_EVENT_LOOP.load(Relaxed) && !is_cautious();
    if is_watched && !is_missed {
        socket.is_awaited.store(true, Relaxed);
    }
    let may_wait_unseen = reads && (polls || is_cautious()) && !is_served;
    !is_missed && (socket.is_awaited.load(Relaxed) || !may_wait_unseen)
}

#[cold]
pub fn offer(socket: &Socket, end: &End, fd: Fd, occasion: Occasion) {
    let is_awaited = match occasion {
        Occasion::Traffic => are_waits_seen(socket, end),
        _ => !is_cautious(),
    };
    signals::deferring(|| {
        let Some(mut guard) = Guard::new(socket, end, fd) else { return };
        if end.state() != EndState::Tcp {
            return;
        }
        let calls = end.calls.load(Relaxed);
        let outcome =
            guard.check_evidence(is_awaited, &occasion).and_then(|()| guard.meet(occasion));
        let pause = match outcome {
            Ok(()) => calls.clamp(FIRST_CALLS, SILENT_CALLS * 4),
            Err(reason) if reason.is_lasting() => return guard.drop_link(reason),
            Err(Reason::Unawaited) => calls / 8,
            Err(_) => (calls / 4).clamp(FIRST_CALLS, SILENT_CALLS * 4),
        };
        if guard.linked.is_none() {
            end.set_reason(outcome.err().unwrap_or(Reason::Waiting));
            end.next_offer.store((calls + pause).max(calls + 1).max(FIRST_CALLS + 1), Relaxed);
        }
        guard.note_reason();
    });
}

impl Guard<'_> {
    fn check_evidence(&mut self, is_awaited: bool, occasion: &Occasion) -> Result<(), Reason> {
        let (end, fd) = (self.end, self.fd);
        if (0..=libc::STDERR_FILENO).any(|number| table::holds(number, self.socket)) {
            let is_used_so = end.calls.load(Relaxed) > SILENT_CALLS;
            return Err(if is_used_so { Reason::Stdio } else { Reason::Standard });
        }
        let (info, consumed) = tcp::consumed(fd).ok_or(Reason::Unidentified)?;
        match info.state {
            tcp::ESTABLISHED => {}
            tcp::SYN_SENT => return Err(Reason::Waiting),
            state if tcp::FIN_WAIT.contains(&state) => return Err(Reason::Shutdown),
            _ => return Err(Reason::PeerPinned),
        }
        let counts = [info.bytes_written, consumed];
        let is_excused = end.set_flag(EndFlags::EXCUSED, false);
        if end.tcp_bytes.each_ref().map(|count| count.load(Relaxed)) != counts {
            if !is_excused {
                return Err(Reason::Unseen);
            }
            end.tcp_bytes.iter().zip(counts).for_each(|(count, all)| count.store(all, Relaxed));
            if matches!(occasion, Occasion::Traffic) {
                return Err(Reason::Inherited);
            }
        }
        if options::needs_kernel(fd) {
            return Err(Reason::Option);
        }
        if !is_awaited {
            return Err(Reason::Unawaited);
        }
        let never_linked = !end.has(EndFlags::HAS_LINKED);
        if never_linked && has_waited(end, SILENT_CALLS, SILENT_TIME) {
            return Err(Reason::PeerSilent);
        }
        Ok(())
    }

    /// Makes a link, or opens the door for one.
    fn meet(&mut self, occasion: Occasion) -> Result<(), Reason> {
        let (end, fd) = (self.end, self.fd);
        let attachment = Attachment::checked().ok_or(Reason::Unavailable)?;
        mapping::check_limits(attachment)?;
        let addresses = tcp::local_address(fd).zip(tcp::peer_address(fd));
        let addresses @ [local, peer]: [SocketAddr; 2] = addresses.ok_or(Reason::PeerLeft)?.into();
        if end.has(EndFlags::REMOTE) {
            return match occasion {
                Occasion::Traffic if !end.has(EndFlags::HAS_LINKED) => Err(Reason::Remote),
                _ => self.ask_for_bridge(addresses, SdpBridge::Remote),
            };
        }
        let found = door::find_peer(addresses)?;
        if attachment.board.carries_all.load(Relaxed) != 0 {
            return self.ask_for_bridge(addresses, SdpBridge::Local(found.cookie));
        }
        if let Occasion::Invited(door) = occasion {
            return door::visit(self, door, addresses, &found);
        }
        let ports = [local.port(), peer.port()];
        if door::bell(self.socket).is_none() {
            if !door::open(self.socket, end.cookie.load(Relaxed), ports) {
                let door = door::knock(ports).ok_or(Reason::Waiting)?;
                return door::visit(self, &door, addresses, &found);
            }
            log(level::SUMMARY, format_args!("{local} offers SDP to {peer}"));
        }
        if end.offered_at.load(Relaxed) == 0 {
            end.offered_at.store(absence::now(), Relaxed);
            end.offered_after.store(end.calls.load(Relaxed), Relaxed);
        }
        // Other threads sleep without the door in their sets.
        end.stir(&crate::bell::OwnBell);
        Ok(())
    }

    fn ask_for_bridge(&mut self, addresses: [SocketAddr; 2], way: SdpBridge) -> Result<(), Reason> {
        self.adopt_link((&mapping::create_file()?, 0), addresses, Some(way))?;
        self.advance(false);
        Ok(())
    }
}
