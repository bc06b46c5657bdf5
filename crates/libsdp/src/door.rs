//! Where the two ends of a connection meet: an abstract Unix socket that is named by their ports.
//!
//! The first to offer SDP opens the door. The second visits it, and brings the link. Anybody can
//! take the name or knock, so each end first checks that the other is of the user who owns its
//! peer's socket, and then that both mean the same two sockets.

use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::atomic::Ordering::Relaxed;

use rustc_hash::{FxBuildHasher, FxHashMap};
use rustix::io::Errno;
use rustix::net::{SocketAddrUnix, SocketFlags, SocketType};
use rustix::process::{Resource, Uid, geteuid, getrlimit};
use softib_control as control;
use softib_sdp_link::identity::{self, Found};
use softib_sdp_link::{EndState, Reason, tcp, waker};
use softib_shm::SpinLock;
use softib_shm::descriptor::GuardedFd;

use crate::attachment::Attachment;
use crate::guard::Guard;
use crate::offer::FIRST_CALLS;
use crate::socket::Socket;
use crate::{Fd, absence, mapping, signals, trust, vfork};

/// Each takes a descriptor, also for a peer that will never come.
const MOST_DOORS: u64 = 256;
/// After this many nanoseconds a door may be closed to make room.
const SHORTEST_LIFE: u64 = 500_000_000;
const BACKLOG: i32 = 4;
/// Which half of a link each has.
const VISITOR: u64 = 0;
const HOST: u64 = 1;

struct Door {
    listener: GuardedFd,
    /// One who may be trusted, and has yet to speak.
    visitor: Option<GuardedFd>,
    opened_at: u64,
    /// Whom visitors take us for. A process that has changed its user could not open it again.
    owner: Uid,
}

/// The doors that this process has open.
pub struct Doors {
    /// By their sockets' cookies.
    open: FxHashMap<u64, Door>,
    /// An unconnected socket, so that looking for a door that is not there takes one call.
    spare: Option<GuardedFd>,
}

pub static DOORS: SpinLock<Doors> =
    SpinLock::new(Doors { open: FxHashMap::with_hasher(FxBuildHasher), spare: None });

fn name([one, other]: [u16; 2]) -> rustix::io::Result<SocketAddrUnix> {
    waker::name(format_args!("door-{}-{}", one.min(other), one.max(other)))
}

impl Doors {
    pub fn close_all(&mut self) {
        self.open.clear();
        self.spare = None;
    }

    fn make_room(&mut self, now: u64) -> bool {
        let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        if self.open.len() as u64 >= MOST_DOORS.min(descriptors / 32) {
            self.open.retain(|_, door| now.saturating_sub(door.opened_at) < SHORTEST_LIFE);
        }
        (self.open.len() as u64) < MOST_DOORS.min(descriptors / 32)
    }
}

/// False if the name is taken, or there is no room for a door.
pub fn open(socket: &Socket, cookie: u64, ports: [u16; 2]) -> bool {
    let open = |doors: &mut Doors| {
        let opened_at = absence::now();
        doors.make_room(opened_at).then_some(()).ok_or(Errno::MFILE)?;
        let listener = waker::unix_socket(SocketType::SEQPACKET)?;
        rustix::net::bind(&listener, &name(ports)?)?;
        rustix::net::listen(&listener, BACKLOG)?;
        let listener = GuardedFd::beyond_limit(listener)?;
        doors.open.insert(cookie, Door { listener, visitor: None, opened_at, owner: geteuid() });
        socket.door.store(cookie, Relaxed);
        std::io::Result::Ok(())
    };
    signals::deferring(|| open(&mut DOORS.lock())).is_ok()
}

pub fn close(socket: &Socket) {
    if socket.door.load(Relaxed) != 0 && !vfork::is_child() {
        signals::deferring(|| DOORS.lock().open.remove(&socket.door.swap(0, Relaxed)));
    }
}

/// The descriptor that becomes readable when there is something to [`answer`].
#[inline]
pub fn bell(socket: &Socket) -> Option<Fd> {
    let cookie = Some(socket.door.load(Relaxed)).filter(|cookie| *cookie != 0)?;
    let doors = DOORS.lock();
    let door = doors.open.get(&cookie)?;
    Some(door.visitor.as_ref().unwrap_or(&door.listener).as_raw_fd())
}

/// A connection to the door, if one is open.
pub fn knock(ports: [u16; 2]) -> Option<GuardedFd> {
    signals::deferring(|| {
        let spare = &mut DOORS.lock().spare;
        if spare.is_none() {
            *spare = GuardedFd::beyond_limit(waker::unix_socket(SocketType::SEQPACKET).ok()?).ok();
        }
        rustix::net::connect(spare.as_ref()?, &name(ports).ok()?).ok()?;
        spare.take()
    })
}

/// The socket at the other end of a connection on this host.
pub fn find_peer([local, peer]: [SocketAddr; 2]) -> Result<Found, Reason> {
    match identity::look_up([peer, local]) {
        Some(found) if found.state == tcp::ESTABLISHED && local != peer => Ok(found),
        // Its listener defers it, or is full; or it has just closed.
        Some(found) if found.state != tcp::LISTEN && local != peer => Err(Reason::Waiting),
        _ => Err(Reason::Unidentified),
    }
}

/// Makes a link, and leaves it at the door.
pub fn visit(
    guard: &mut Guard,
    door: &GuardedFd,
    addresses: [SocketAddr; 2],
    peer: &Found,
) -> Result<(), Reason> {
    if !trust::speaks_for(door, peer) {
        return Err(Reason::Owner);
    }
    let file = mapping::create_file()?;
    guard.adopt_link((&file, VISITOR), addresses, None)?;
    guard.advance(false);
    let cookies = [guard.end.cookie.load(Relaxed), peer.cookie];
    if control::send(door, &cookies, &[file.as_fd()]).is_err() {
        guard.leave(Reason::Waiting);
    }
    Ok(())
}

impl Door {
    /// The link that the peer has brought.
    fn take_link(&mut self, cookie: u64, addresses: [SocketAddr; 2]) -> Result<OwnedFd, Reason> {
        let mut obstacle = Reason::Waiting;
        let peer = find_peer(addresses);
        for _ in 0..=BACKLOG {
            let Some(visitor) = &self.visitor else {
                let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
                let visitor = match rustix::net::accept_with(&self.listener, flags) {
                    Ok(visitor) => visitor,
                    Err(Errno::AGAIN) => break,
                    Err(_) => return Err(Reason::Limit),
                };
                match &peer {
                    Ok(peer) if trust::speaks_for(&visitor, peer) => {
                        self.visitor = GuardedFd::new(visitor).ok();
                    }
                    Ok(_) => obstacle = Reason::Owner,
                    Err(_) => {}
                }
                continue;
            };
            let expected = peer.map(|peer| [peer.cookie, cookie]);
            match control::receive::<[u64; 2]>(visitor, &mut Vec::new()) {
                Err(error) if error.kind() == std::io::ErrorKind::WouldBlock => break,
                Ok(mut message) if Ok(message.body) == expected => {
                    return message.descriptors.pop().ok_or(Reason::Limit);
                }
                _ => self.visitor = None,
            }
        }
        Err(obstacle)
    }
}

/// Takes the peer's link, if that has come.
#[cold]
pub fn answer(guard: &mut Guard) {
    let (socket, fd) = (guard.socket, guard.fd);
    let Some(bell) = bell(socket) else { return socket.door.store(0, Relaxed) };
    if guard.end.state() != EndState::Tcp {
        // Another holder of the socket has decided its way.
        return close(socket);
    }
    if tcp::poll(bell) == 0 || vfork::is_child() {
        return;
    }
    let mut answer = || {
        let addresses = tcp::local_address(fd).zip(tcp::peer_address(fd));
        let (addresses, cookie) =
            (addresses.ok_or(Reason::PeerLeft)?.into(), socket.door.load(Relaxed));
        let file = DOORS
            .lock()
            .open
            .get_mut(&cookie)
            .ok_or(Reason::Limit)?
            .take_link(cookie, addresses)?;
        let attachment = Attachment::checked().ok_or(Reason::Unavailable)?;
        mapping::check_limits(attachment)?;
        guard.adopt_link((&file, HOST), addresses, None)
    };
    let outcome = answer();
    if let Err(reason) = outcome {
        guard.end.set_reason(reason);
    }
    if !matches!(outcome, Err(Reason::Waiting | Reason::Owner)) {
        close(socket);
    }
}

/// Before `fork`: the parent may never look at its door again, and its child could not open another.
/// Whichever of them goes on using the socket opens it anew.
pub fn close_for_fork(socket: &Socket) {
    let Some(end) = socket.enrolled().filter(|_| socket.door.load(Relaxed) != 0) else { return };
    let Some(mut guard) = Guard::new(socket, end, socket.numbers.any()) else { return };
    answer(&mut guard);
    let cookie = socket.door.load(Relaxed);
    if DOORS.lock().open.get(&cookie).is_some_and(|door| door.owner == geteuid()) {
        close(socket);
        end.next_offer.store(end.calls.load(Relaxed).max(FIRST_CALLS) + 1, Relaxed);
        end.offered_at.store(0, Relaxed);
    }
}
