//! An end under its lock, and what a caller that can do nothing more has to wait for.

use std::ffi::c_short;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::time::Duration;

use softib_control::SdpMessage;
use softib_sdp_link::{Announcement, End, EndFlags, Linked, Locked, Note, Outbound};
use softib_shm::Interest;
use softib_shm::byte_ring::{Head, Tail};

use crate::attachment::{self, Attachment};
use crate::bell::OwnBell;
use crate::socket::Socket;
use crate::{Fd, door, notes};

/// A lock that is held for longer is taken to be a stopped process's. That can only be another
/// holder of the same socket.
const PATIENCE: Duration = Duration::from_millis(100);
const STALLED_PERIOD: Duration = Duration::from_millis(10);

/// What was seen of an end, to tell without its lock whether anything has happened since.
#[derive(Clone, Copy, Default)]
pub struct Watch {
    changes: u32,
    /// The peer's, if there was a link.
    pub announcement: Option<Announcement>,
    /// The inbound ring's tail, and whether its head was marked.
    pub inbound: Option<(Tail, bool)>,
    pub outbound: Option<Head>,
}

/// What could change the answer of a call.
#[derive(Clone, Copy, Default)]
pub struct Wait {
    pub watch: Watch,
    /// Events of the TCP socket that the call needs.
    pub from_tcp: c_short,
    /// Others, which only come when something has gone past the link.
    pub sentinels: c_short,
    /// The kernel would report a hang-up that does not count, or not yet.
    pub hides_tcp: bool,
    /// A further descriptor, whose being readable is worth a look.
    pub bell: Option<Fd>,
    pub look_again: Option<Duration>,
    /// How many bytes SDP had brought, in all.
    pub arrived: u64,
}

impl Watch {
    #[inline]
    pub fn has_fired(&self, socket: &Socket) -> bool {
        if socket.end().is_none_or(|end| end.changes.load(Acquire) != self.changes) {
            return true;
        }
        let Some(announcement) = self.announcement else { return false };
        let Some(link) = socket.mapping.link() else { return true };
        let ring = &link.theirs().ring;
        self.inbound.is_some_and(|seen| seen != (ring.tail(), ring.head().is_marked()))
            || announcement != link.theirs().announcement()
            || self.outbound.is_some_and(|head| head != link.own().ring.head())
    }

    pub fn interest(&self) -> Interest {
        Interest::of(self.inbound.is_some(), self.outbound.is_some())
    }
}

impl Wait {
    pub fn look_within(&mut self, time: Duration) {
        self.look_again = Some(self.look_again.map_or(time, |other| other.min(time)));
    }

    /// For an end whose lock cannot be had.
    pub fn stalled(end: &End) -> Self {
        let watch = Watch { changes: end.changes.load(SeqCst), ..Watch::default() };
        Self { watch, hides_tcp: true, look_again: Some(STALLED_PERIOD), ..Self::default() }
    }
}

/// Signals are deferred for as long as this is held.
pub struct Guard<'a> {
    pub fd: Fd,
    pub socket: &'a Socket,
    pub end: &'a End,
    pub linked: Option<Linked<'a>>,
    pub wait: Wait,
    _locked: Locked<'a>,
}

#[cold]
fn wait_for_lock(end: &End) -> Option<Locked<'_>> {
    let locked = (!end.has(EndFlags::STALLED)).then(|| end.lock.lock_within(PATIENCE)).flatten();
    end.set_flag(EndFlags::STALLED, locked.is_none());
    locked
}

impl<'a> Guard<'a> {
    /// `None` if another holder is stopped with the lock.
    #[inline]
    pub fn new(socket: &'a Socket, end: &'a End, fd: Fd) -> Option<Self> {
        let locked = end.lock.try_lock().or_else(|| wait_for_lock(end))?;
        if end.has(EndFlags::STALLED) {
            end.set_flag(EndFlags::STALLED, false);
        }
        let mut wait = Wait::default();
        wait.watch.changes = end.changes.load(SeqCst);
        let mut guard = Self { fd, socket, end, linked: None, wait, _locked: locked };
        let serial = end.serial.load(Relaxed);
        if serial != socket.mapping.serial() {
            guard.catch_up(serial);
        }
        guard.find_link();
        if guard.linked.is_some() {
            guard.introduce(serial);
        }
        Some(guard)
    }

    #[inline]
    pub fn find_link(&mut self) {
        let (end, link) = (self.end, self.socket.mapping.link());
        let link = link.filter(|_| self.socket.mapping.serial() == end.serial.load(Relaxed));
        self.linked = link.map(|link| Linked { end, link, bell: &OwnBell });
    }

    /// A forked child has the link, and the daemon must know whom to borrow the socket from.
    #[inline]
    fn introduce(&self, serial: u64) {
        let holder = &self.socket.mapping.holder;
        if let Some(attachment) = Attachment::current()
            && holder.load(Relaxed) != u64::from(attachment.token)
            && attachment::tell(SdpMessage::Holds(serial), &[])
        {
            holder.store(attachment.token.into(), Relaxed);
        }
    }

    /// The peer's announcement, which is watched from now on.
    #[inline]
    pub fn announcement(&mut self, linked: Linked) -> Announcement {
        *self.wait.watch.announcement.insert(linked.link.theirs().announcement())
    }

    pub fn note_reason(&self) {
        notes::set(self.fd, Note::Tcp(self.end.reason()));
    }

    /// Lets go of the lock, for a caller that may have to wait.
    #[inline]
    pub fn finish(mut self) -> Wait {
        let end = self.end;
        let Some(linked) = self.linked else {
            self.wait.watch.announcement = None;
            self.wait.bell = door::bell(self.socket);
            return self.wait;
        };
        if !end.has(EndFlags::TCP_ENDED) {
            self.wait.sentinels = libc::POLLRDHUP;
        }
        if end.has(EndFlags::PAST_TCP)
            && !end.has(EndFlags::LEAVING | EndFlags::RECALLED | EndFlags::INBOUND_OVER)
        {
            self.wait.sentinels |= libc::POLLIN | libc::POLLPRI;
        }
        self.wait.hides_tcp = end.has(EndFlags::CONNECTING)
            || (end.has(EndFlags::TCP_ENDED) && self.wait.from_tcp == 0);
        if !attachment::is_kept(end) {
            if end.outbound() == Outbound::Ring && linked.has_unread() {
                self.stand_in_for_daemon(linked);
            }
        } else if end.has(EndFlags::BRIDGED) {
            self.wait.bell = attachment::life_sign();
        }
        self.wait
    }
}
