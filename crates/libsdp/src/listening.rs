//! What `listen` and `accept` decide.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use softib_sdp::{Mode, Role};
use softib_sdp_link::advert::Advert;
use softib_sdp_link::{EndFlags, Note, Reason, tcp};
use softib_shm::descriptor::GuardedFd;

use crate::attachment::Attachment;
use crate::offer::{self, Occasion};
use crate::settings::{level, log, mode_for};
use crate::socket::{Phase, Socket};
use crate::table::{self, Entry};
use crate::{Fd, absence, connecting, door, notes, options};

/// Nanoseconds for which a server's blocking writes wait for a client on this host to join.
const LOCAL_HOLD: u64 = 20_000_000;

/// A listening socket, with the adverts that tell clients of it.
pub struct Listener {
    pub cookie: Option<u64>,
    port: u16,
    _adverts: Vec<GuardedFd>,
}

/// `listen` is the kernel's call, which says whether it has succeeded.
pub fn listen(fd: Fd, socket: &Arc<Socket>, listen: impl FnOnce() -> bool) {
    let mode = mode_for(Role::Server, || tcp::local_address(fd));
    let cookie = tcp::cookie(fd).filter(|_| mode != Mode::Tcp && !options::needs_kernel(fd));
    let publish =
        |advert: Advert| table::with(|_| GuardedFd::beyond_limit(advert.publish().ok()?).ok());
    // First, because a client may come at once. Another host's Hello needs the daemon.
    Attachment::get();
    let mut adverts = Vec::from_iter(cookie.map(Advert::Listener).and_then(publish));
    let Some(local) = listen().then(|| tcp::local_address(fd)).flatten() else { return };
    if cookie.is_some() {
        adverts.extend((mode == Mode::Sdp).then(|| publish(Advert::Port(local.port()))).flatten());
        notes::set(fd, Note::Listener);
        log(level::SUMMARY, format_args!("listens on {local} in mode {mode}"));
    }
    let _ = socket.listener.set(Listener { cookie, port: local.port(), _adverts: adverts });
    table::with(|table| socket.set_phase(table, Phase::Listening));
}

/// `fd` has come from `listener`.
pub fn accepted(listener: Fd, fd: Fd, peer: SocketAddr) {
    let peer = tcp::canonical(peer);
    let known = table::socket(listener).and_then(|socket| Some(socket.listener.get()?.port));
    let asked = || Some(tcp::local_address(fd).filter(|_| options::is_tcp(fd))?.port());
    let Some(port) = known.or_else(asked) else { return };
    let has_hello = Attachment::get().is_some_and(|attachment| {
        attachment.board.hellos[usize::from(peer.port())].load(Relaxed) > 0
    });
    let obstacle = if !has_hello && !connecting::is_near(fd, peer) {
        Some(Reason::Remote)
    } else if mode_for(Role::Server, || tcp::local_address(fd)) == Mode::Tcp {
        Some(Reason::Rule)
    } else {
        (fd <= libc::STDERR_FILENO).then_some(Reason::Stdio)
    };
    let door = (obstacle.is_none() || obstacle == Some(Reason::Rule))
        .then(|| door::knock([port, peer.port()]))
        .flatten();
    if let Some(reason) = obstacle {
        return notes::set(fd, Note::Tcp(reason));
    }
    let is_remote = has_hello && door.is_none();
    let socket = Socket::new(
        Phase::Fresh,
        EndFlags::PASSIVE | if is_remote { EndFlags::REMOTE } else { EndFlags::empty() },
    );
    table::with(|table| {
        table.set(fd, Some(Entry::Socket(socket.clone())));
        notes::set(fd, Note::Tcp(Reason::Young));
        if is_remote || door.is_some() {
            socket.enrol(table);
        }
    });
    let Some(end) = socket.enrolled() else { return };
    offer::offer(&socket, end, fd, door.as_ref().map_or(Occasion::AtOnce, Occasion::Invited));
    if end.has(EndFlags::BRIDGED) {
        connecting::hold_writes(end);
    } else if !door.is_some_and(|door| connecting::is_only_thread_of(&door)) {
        end.held_until.store(absence::now() + LOCAL_HOLD, Relaxed);
    }
}
