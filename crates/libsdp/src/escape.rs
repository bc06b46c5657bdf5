//! Giving a socket to code that no hook sees: stdio, another program, another process, io_uring.
//!
//! The connection goes back to TCP first. Each side repeats its unread bytes there, so the new
//! holder reads the right stream from the same socket.

use std::sync::Arc;
use std::time::{Duration, Instant};

use softib_sdp_link::{End, EndFlags, Outbound, Reason, tcp};

use crate::absence::Moment;
use crate::guard::Guard;
use crate::inflow::Source;
use crate::socket::{Phase, Socket};
use crate::{Fd, attachment, errno, greeting, patience, signals, table, vfork};

/// For a peer on this host to repeat its bytes, which its daemon does in much less. A socket that
/// is only inherited is probably not wanted, and its bytes will come in order anyway.
const PATIENCE: Duration = Duration::from_secs(2);
const PATIENCE_IF_INHERITED: Duration = Duration::from_millis(300);
/// Longer than a bridge waits for the other host.
const PATIENCE_IF_BRIDGED: Duration = Duration::from_secs(30);

impl Guard<'_> {
    /// Whether the ring has bytes that TCP will never have.
    fn is_stranded(&mut self) -> bool {
        let has_ended = self.end.has(EndFlags::TCP_ENDED) && !self.end.has(EndFlags::BRIDGED);
        matches!(self.source(), Source::Ring(_, unread)
            if unread.length() > 0 && (has_ended || unread.head.is_marked()))
    }

    /// False while it waits for the peer.
    fn try_to_hand_back(&mut self, reason: Reason, waited: Duration) -> bool {
        let Some(linked) = self.linked else {
            self.leave(reason);
            return true;
        };
        linked.leave(reason);
        self.note_tcp_events(tcp::poll(self.fd) & tcp::ENDED);
        self.advance(true);
        if self.linked.is_none() {
            return true;
        }
        // These leave the socket with us, and so the ring within reach.
        let is_kept = matches!(reason, Reason::Shutdown | Reason::Orphaned | Reason::Option);
        if self.is_stranded() {
            if !is_kept {
                self.reset(Reason::Stranded);
            }
            return true;
        }
        let is_done = self.end.outbound() == Outbound::Done;
        if is_done && self.end.has(EndFlags::RECALLED) && waited > PATIENCE_IF_INHERITED {
            // TCP's buffers are full, and the peer repeats the rest as the new holder reads.
            if tcp::unread(self.fd) > 0 {
                self.drop_link(reason);
                return true;
            }
        }
        if self.end.has(EndFlags::BRIDGED) {
            attachment::check();
        } else if waited.is_zero() {
            linked.knock_at_peers_daemon();
        } else if (is_kept || !reason.is_lasting()) && is_done {
            return waited > PATIENCE_IF_INHERITED;
        }
        let is_late =
            waited > if self.end.has(EndFlags::BRIDGED) { PATIENCE_IF_BRIDGED } else { PATIENCE };
        if is_late {
            self.reset(Reason::Stranded);
        }
        is_late
    }
}

/// Returns when the kernel has all of these connections. Each comes with one of its descriptors.
pub fn hand_back(sockets: &[(&Arc<Socket>, Fd)], reason: Reason) {
    let (mut pending, start, mut waited) = (sockets.to_vec(), Instant::now(), Duration::ZERO);
    loop {
        pending.retain(|&(socket, fd)| {
            let Some(end) = socket.enrolled() else { return false };
            greeting::finish(socket, end, fd);
            signals::deferring(|| match Guard::new(socket, end, fd) {
                Some(mut guard) => !guard.try_to_hand_back(reason, waited),
                None => waited < PATIENCE,
            })
        });
        if pending.is_empty() {
            return;
        }
        patience::pause(waited);
        waited = start.elapsed();
    }
}

/// Has the peer repeat the bytes that are unread here, for a call whose effect depends
/// on the kernel's having them. If that takes too long, the call makes do without.
pub fn fetch_unread(socket: &Socket, end: &End, fd: Fd, reason: Reason) {
    let mut has_asked = false;
    let mut look = || {
        let mut guard = Guard::new(socket, end, fd)?;
        let linked = guard.linked?;
        let is_bridged = end.has(EndFlags::BRIDGED);
        // Leaving would recall bytes that a distant reader should first be given time to read.
        if !guard.awaits_recall() || (is_bridged && linked.has_much_unread()) {
            return None;
        }
        if !std::mem::replace(&mut has_asked, true) {
            linked.leave(reason);
            if !is_bridged {
                linked.knock_at_peers_daemon();
            }
        }
        guard.note_tcp_events(tcp::poll(fd) & tcp::ENDED);
        guard.advance(false);
        Some(())
    };
    patience::wait_while(Duration::MAX, || signals::deferring(&mut look).is_some());
}

/// If the reason is not lasting, they may move again once the hooks see all their use.
pub fn escape(sockets: &[Arc<Socket>], reason: Reason) {
    let moment = Moment::enter();
    let numbered: Vec<_> =
        sockets.iter().filter_map(|socket| Some((socket, socket.open_number(moment)?))).collect();
    for (socket, _) in &numbered {
        socket.excuse();
        if reason.is_lasting() && socket.phase() != Phase::Enrolled {
            table::with(|table| {
                (socket.phase() != Phase::Enrolled).then(|| socket.pin(table, reason))
            });
        }
    }
    errno::preserved(|| hand_back(&numbered, reason));
    for (socket, _) in &numbered {
        if socket.phase() == Phase::Enrolled && socket.enrolled().is_none() {
            table::with(|table| socket.retire(table));
        }
    }
}

pub fn escape_descriptor(fd: Fd, reason: Reason) {
    if vfork::is_child() {
        vfork::hand_on(fd, reason);
    } else if let Some(socket) = table::socket(fd).filter(|_| !signals::is_deferring()) {
        escape(&[socket], reason);
    }
}

/// For the descriptors that a new program gets.
pub fn escape_inheritable() {
    let survives =
        |fd: &Fd| rustix::io::fcntl_getfd(tcp::borrow(*fd)).is_ok_and(|flags| flags.is_empty());
    let sockets: Vec<_> =
        table::numbers_from(0).filter(survives).filter_map(table::socket).collect();
    escape(&sockets, Reason::Inherited);
}

/// For a process that can use SDP no longer. Others that hold its sockets still may.
pub fn step_aside(reason: Reason) {
    let (shared, own): (Vec<_>, Vec<_>) =
        table::sockets().into_iter().partition(|socket| socket.is_shared());
    escape(&shared, Reason::Inherited);
    escape(&own, reason);
    table::with(|table| {
        for socket in table::sockets() {
            socket.pin(table, reason);
        }
    });
}
