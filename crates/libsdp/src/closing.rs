//! Closing, shutting down and exiting. Unread bytes go onto TCP first, since nobody could repeat
//! them afterwards.

use std::ffi::c_int;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use softib_control::SdpMessage;
use softib_sdp_link::{Announcement, End, EndFlags, Linked, Means, Outbound, Reason, tcp};
use softib_shm::Interest;

use crate::absence::Moment;
use crate::attachment::{self, Attachment};
use crate::guard::Guard;
use crate::socket::{Phase, Socket};
use crate::{Fd, door, errno, escape, greeting, loan, notes, signals, table, vfork};

/// A reader that is getting on is given this long to finish, which is cheaper than a recall.
const LONGEST_LINGER: Duration = Duration::from_millis(5);
const LONGEST_LULL: Duration = Duration::from_micros(400);
/// A daemon whose heartbeat stands still for this long is stopped.
const EXIT_PATIENCE: Duration = Duration::from_secs(5);

/// Whether the ring's newest bytes are this process's. Without a daemon, no writer is noted.
fn wrote_last(end: &End) -> bool {
    let token = Attachment::current().map(|attachment| attachment.token);
    token == Some(end.writer.load(Relaxed)) || !attachment::is_kept(end)
}

/// Whether letting go of the socket takes more than closing it.
fn is_involved(socket: &Socket, end: &End) -> bool {
    socket.mapping.serial() != 0 || loan::is_out(end)
}

fn linger(linked: Linked) {
    let ring = &linked.link.own().ring;
    let (start, mut head) = (Instant::now(), ring.head());
    let mut moved_at = start;
    while linked.has_unread()
        && !head.is_marked()
        && moved_at.elapsed() < LONGEST_LULL
        && start.elapsed() < LONGEST_LINGER
    {
        rustix::thread::sched_yield();
        if std::mem::replace(&mut head, ring.head()) != head {
            moved_at = Instant::now();
        }
    }
}

impl Guard<'_> {
    /// Ends the outbound ring. What cannot be done at once is left to the daemon.
    fn finish_writing(&mut self, linked: Linked, reason: Option<Reason>) {
        let end = self.end;
        if linked.has_much_unread() {
            if end.has(EndFlags::BRIDGED) {
                end.set_flag(EndFlags::LINGERS, true);
            } else {
                linger(linked);
            }
        }
        match reason {
            Some(reason) => linked.leave(reason),
            None => drop(linked.end_outbound()),
        }
        self.advance(false);
    }

    /// Whether this process must see to the link before it lets go of the socket.
    fn is_responsible(&self, linked: Linked) -> bool {
        // After a shutdown's FIN, TCP has no way to tell the peer of the last close.
        !self.socket.is_shared()
            || linked.link.own().announcement().has(Announcement::WRITE_SHUT)
            || (wrote_last(self.end) && (linked.has_unread() || self.end.has(EndFlags::BRIDGED)))
    }

    /// For a socket that this process is about to lose. True if the daemon has work left with it.
    fn hand_to_daemon(&mut self, linked: Linked, reason: Reason) -> bool {
        self.finish_writing(linked, Some(reason));
        let Some(linked) = self.linked else { return false };
        let end = self.end;
        if end.has(EndFlags::BRIDGED)
            && end.has(EndFlags::HAS_LINKED)
            && let Some(attachment) = Attachment::current()
        {
            attachment.ledger.closing.fetch_add(1, Relaxed);
            if !attachment::tell(SdpMessage::Awaits(end.serial.load(Relaxed)), &[]) {
                attachment.ledger.closing.fetch_sub(1, Relaxed);
            }
        }
        // A close that resets gives up what is unsent.
        let resets =
            rustix::net::sockopt::socket_linger(tcp::borrow(self.fd)) == Ok(Some(Duration::ZERO));
        let has_work = linked.has_unread() && end.outbound() != Outbound::Sealing && !resets;
        let is_daemons = has_work && self.lend() && loan::is_out(end);
        // Only the daemon can wait for a distant reader.
        if !is_daemons && (end.set_flag(EndFlags::LINGERS, false) || resets) {
            self.advance(resets);
        }
        is_daemons
    }
}

/// Before the socket's last descriptor in this process is closed.
pub fn before_close(socket: &Socket, fd: Fd) {
    let Some(end) = socket.end().filter(|end| is_involved(socket, end)) else { return };
    let reason = if socket.is_shared() { Reason::Inherited } else { Reason::Closed };
    // Closing with bytes unread resets.
    escape::fetch_unread(socket, end, fd, reason);
    let is_daemons = signals::deferring(|| {
        let mut guard = Guard::new(socket, end, fd)?;
        let linked = guard.linked.filter(|linked| guard.is_responsible(*linked))?;
        if !socket.is_shared() {
            linked.link.own().announce(Announcement::CLOSED);
        }
        let is_daemons = guard.hand_to_daemon(linked, reason);
        if !is_daemons && !socket.is_shared() {
            guard.drop_link(reason);
        }
        Some(is_daemons)
    });
    let is_daemons = is_daemons == Some(true);
    if is_daemons {
        socket.mapping.release();
    } else if loan::ask_back(end) && !loan::await_returns() && !socket.may_be_elsewhere() {
        loan::hang_up(fd);
    }
    if loan::is_out(end) && (is_daemons || !socket.may_be_elsewhere()) {
        // The kernel would keep these for as long as the daemon has the socket.
        table::with(|_| socket.each_watcher(|epoll, key| epoll.delete(key)));
    }
}

/// After these descriptors have gone, seen or unseen.
#[inline]
pub fn after_closing(closed: table::Closed) {
    for socket in closed {
        errno::preserved(|| signals::deferring(|| after_close(&socket)));
    }
}

fn after_close(socket: &Socket) {
    let (other, Some(end)) = (socket.numbers.any(), socket.end()) else {
        return door::close(socket);
    };
    let Some(link) = socket.mapping.link() else {
        return if other < 0 { door::close(socket) } else { end.stir(&crate::bell::OwnBell) };
    };
    let linked = Linked { end, link, bell: &crate::bell::OwnBell };
    // A thread that sleeps on the closed number goes on with another.
    linked.stir();
    if other >= 0 {
        return;
    }
    if socket.is_shared() {
        // Whether that was its last descriptor of all, only the kernel knows.
        link.own().nudge();
        linked.signal_peer(Interest::NEWS);
    } else if let Some(locked) = end.recall_lock.try_lock().filter(|_| !loan::is_out(end)) {
        linked.leave(Reason::Closed);
        let _ =
            linked.recall(&locked, Means { socket: None, is_quiet: true, is_last_chance: true });
        end.serial.store(0, Relaxed);
    }
    door::close(socket);
    socket.mapping.release();
}

/// Before the process ends, or becomes another program. Its sockets stay usable meanwhile.
/// Gives those that only a stopped daemon would keep open afterwards.
pub fn before_vanishing() -> Vec<Fd> {
    let mut lent = Vec::new();
    for socket in table::sockets() {
        let Some(end) = socket.end().filter(|end| is_involved(&socket, end)) else { continue };
        let Some(fd) = socket.open_number(Moment::enter()) else { continue };
        if !socket.is_shared() {
            escape::fetch_unread(&socket, end, fd, Reason::Inherited);
        }
        let is_daemons = signals::deferring(|| {
            let mut guard = Guard::new(&socket, end, fd)?;
            let linked = guard.linked.filter(|linked| guard.is_responsible(*linked))?;
            Some(guard.hand_to_daemon(linked, Reason::Inherited))
        });
        if loan::ask_back(end) {
            lent.push((fd, is_daemons != Some(true) && !socket.may_be_elsewhere()));
        }
    }
    if lent.is_empty() || loan::await_returns() {
        return Vec::new();
    }
    lent.into_iter().filter_map(|(fd, is_finished)| is_finished.then_some(fd)).collect()
}

/// A container ends with its first process, and takes the daemon along.
pub fn at_exit() {
    if signals::is_deferring() || vfork::is_child() || attachment::is_refused() {
        return;
    }
    before_vanishing().into_iter().for_each(loan::hang_up);
    attachment::refuse(true);
    table::with(|table| {
        for fd in table.hidden.keys().copied().collect::<Vec<_>>() {
            notes::settle(table, fd);
        }
    });
    let (mut beat, mut beaten_at) = (0, Instant::now());
    while let Some(Attachment { ledger, .. }) = Attachment::current()
        && ledger.closing.load(Relaxed) != 0
        && beaten_at.elapsed() < EXIT_PATIENCE
    {
        std::thread::sleep(Duration::from_micros(200));
        if std::mem::replace(&mut beat, ledger.heartbeat.load(Relaxed)) != beat {
            beaten_at = Instant::now();
        }
        attachment::check();
    }
}

/// False if the kernel's call is to be made.
pub fn shutdown(socket: &std::sync::Arc<Socket>, fd: Fd, how: c_int) -> bool {
    if socket.phase() == Phase::Fresh
        || (socket.phase() == Phase::Listening && how != libc::SHUT_WR)
    {
        table::with(|table| socket.pin(table, Reason::Shutdown));
    }
    let Some(end) = socket.enrolled() else { return false };
    greeting::finish(socket, end, fd);
    if how != libc::SHUT_WR && end.has(EndFlags::BRIDGED) {
        escape::hand_back(&[(socket, fd)], Reason::Shutdown);
    } else if how != libc::SHUT_WR {
        escape::fetch_unread(socket, end, fd, Reason::Shutdown);
    }
    let shut_down = |mut guard: Guard| {
        guard.refresh();
        let Some(linked) = guard.linked else {
            guard.leave(Reason::Shutdown);
            return false;
        };
        if how != libc::SHUT_WR {
            linked.leave(Reason::Shutdown);
            guard.forgo_recall();
        }
        if how == libc::SHUT_RD {
            guard.advance(false);
            return false;
        }
        linked.announce(Announcement::WRITE_SHUT);
        guard.finish_writing(linked, None);
        let owes_fin = guard.linked.is_some() && end.outbound() != Outbound::Done;
        if owes_fin {
            end.set_flag(EndFlags::OWES_FIN, true);
            guard.lend();
            loan::ask_back(end);
            linked.stir();
            if how == libc::SHUT_RDWR {
                let _ = rustix::net::shutdown(tcp::borrow(fd), rustix::net::Shutdown::Read);
            }
        }
        owes_fin
    };
    signals::deferring(|| Guard::new(socket, end, fd).is_some_and(shut_down))
}
