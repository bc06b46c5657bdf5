//! What `connect` decides.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType, bind, socket_with};
use softib_control::{Failure, peer_credentials};
use softib_sdp::{Mode, Role};
use softib_sdp_link::advert::{Advert, Listener};
use softib_sdp_link::{End, EndFlags, Note, Reason, tcp};
use softib_shm::is_single_threaded;

use crate::attachment::Attachment;
use crate::bell::with_sender;
use crate::offer::{self, Occasion};
use crate::settings::{choices, level, log, mode_for};
use crate::socket::{Phase, Socket};
use crate::table::{self, Entry};
use crate::{Fd, Result, absence, door, greeting, notes, options};

/// Nanoseconds for which the writes of a connection that is to start on SDP wait for its peer.
const HOLD: u64 = 200_000_000;

/// How a connection begins.
enum Start {
    OnTcp,
    /// Its door is open for the listener with this cookie.
    AtDoor(u64),
    /// Its Hello is on its way to another host.
    ByHello,
}

pub fn hold_writes(end: &End) {
    end.held_until.store(absence::now() + HOLD, Relaxed);
}

/// Whether waiting for the process at the other end of a Unix socket would be waiting for ourselves.
pub fn is_only_thread_of(stream: impl AsFd) -> bool {
    is_single_threaded()
        && peer_credentials(stream).is_ok_and(|peer| peer.pid as u32 == std::process::id())
}

/// Only a peer in our own network namespace can share memory with us.
pub fn is_near(fd: Fd, peer: SocketAddr) -> bool {
    let is_ours = |local: SocketAddr| local.ip() == peer.ip() || local.ip().is_loopback();
    peer.ip().is_loopback()
        || peer.ip().is_unspecified()
        || tcp::local_address(fd).is_some_and(is_ours)
}

/// `asked` is the address as the program gave it, and `connect` the kernel's call.
pub fn connect(
    fd: Fd,
    socket: &Arc<Socket>,
    asked: SocketAddr,
    connect: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let peer = tcp::canonical(asked);
    let mode = mode_for(Role::Client, || Some(peer));
    Attachment::get();
    let is_eager =
        || choices().sdp.eager || with_sender(|probe| Advert::Port(peer.port()).exists(probe));
    let start = match mode {
        Mode::Sdp => prepare(fd, socket, asked, mode).map_err(|failure| {
            // Nobody listening is what TCP would say too, and programs wait for servers so.
            let is_refusal = failure.errno == libc::ECONNREFUSED;
            let level = if is_refusal { level::WARNING } else { level::ERROR };
            log(level, format_args!("cannot connect to {peer} in mode sdp: {failure}"));
            if is_refusal { refuse(fd, asked) } else { Errno::NETUNREACH }
        })?,
        Mode::Both if is_eager() => prepare(fd, socket, asked, mode).unwrap_or(Start::OnTcp),
        _ => Start::OnTcp,
    };
    if socket.enrolled().is_some_and(|end| end.has(EndFlags::CONNECTING)) {
        return Err(Errno::INPROGRESS);
    }

    let outcome = connect();
    let has_begun = matches!(outcome, Ok(()) | Err(Errno::INPROGRESS | Errno::INTR));
    match start {
        Start::ByHello if has_begun => drop(socket.enrolled().inspect(|end| hold_writes(end))),
        Start::ByHello => renew(fd, socket),
        _ if has_begun => begin_on_tcp(fd, socket, peer, mode),
        _ => door::close(socket),
    }
    if let (Start::AtDoor(listener), true) = (&start, has_begun) {
        await_visit(fd, socket, *listener);
    }
    if has_begun && !matches!(start, Start::OnTcp) {
        log(level::SUMMARY, format_args!("connects to {peer} over SDP"));
    }
    outcome
}

fn begin_on_tcp(fd: Fd, socket: &Arc<Socket>, peer: SocketAddr, mode: Mode) {
    table::with(|table| {
        if socket.phase() != Phase::Unconnected {
            return;
        }
        socket.set_phase(table, Phase::Fresh);
        notes::set(fd, Note::Tcp(Reason::Young));
        if !is_near(fd, peer) {
            socket.pin(table, Reason::Remote);
        } else if mode == Mode::Tcp {
            socket.pin(table, Reason::Rule);
        } else if socket.forked_unconnected.load(Relaxed) {
            socket.pin(table, Reason::Forked);
        } else if socket.door.load(Relaxed) != 0 || crate::epoll::has_one_shot_entry(socket) {
            // One-shot entries are emulated from the start: only we then know when they are spent.
            socket.enrol(table);
        }
    });
}

/// Has the first writes wait for the listener's `accept`, if that can come before them.
fn await_visit(fd: Fd, socket: &Arc<Socket>, listener: u64) {
    let Some(end) = socket.enrolled() else { return door::close(socket) };
    let is_ours =
        |other: &Arc<Socket>| other.listener.get().is_some_and(|it| it.cookie == Some(listener));
    // A listener that is full, or defers its accept, has no socket for it yet.
    let addresses = tcp::local_address(fd).zip(tcp::peer_address(fd));
    if addresses.is_some_and(|addresses| door::find_peer(addresses.into()).is_ok()) {
        offer::offer(socket, end, fd, Occasion::AtOnce);
        if !(is_single_threaded() && table::sockets().iter().any(is_ours)) {
            hold_writes(end);
        }
    }
}

/// For a socket whose Hello has failed. The program may try again with it.
fn renew(fd: Fd, socket: &Arc<Socket>) {
    crate::closing::before_close(socket, fd);
    table::with(|table| {
        let is_plain = socket.watchers.lock().is_empty();
        if is_plain {
            table.set(fd, Some(Entry::Socket(Socket::new(Phase::Unconnected, EndFlags::empty()))));
        } else {
            socket.pin(table, Reason::Refused);
        }
    });
}

/// Sets the connection up to start on SDP.
fn prepare(
    fd: Fd,
    socket: &Arc<Socket>,
    asked: SocketAddr,
    mode: Mode,
) -> std::result::Result<Start, Failure> {
    let unreachable = |cause: &str| Failure::new(libc::ENETUNREACH, cause);
    let refused = || Failure::new(libc::ECONNREFUSED, Reason::Refused.text());
    let attachment =
        Attachment::checked().ok_or_else(|| unreachable("the fabric is not available"))?;
    if options::needs_kernel(fd) {
        return Err(unreachable(Reason::Option.text()));
    }
    let mut peer = tcp::canonical(asked);
    if peer.ip().is_unspecified() {
        peer.set_ip(loopback_for(peer));
    }
    let is_local = is_own_address(asked, peer.ip());
    let listener = match is_local {
        true if mode == Mode::Sdp => with_sender(|probe| Listener::at(peer, probe)),
        true => with_sender(|probe| Listener::of(SocketAddr::new(peer.ip(), 1), peer, probe)),
        false => Listener::Absent,
    };
    if matches!(listener, Listener::Advertised(_)) {
        // The source that Linux would choose.
        let source = if peer.ip().is_loopback() { loopback_for(peer) } else { peer.ip() };
        let local = fix_source(fd, asked, source).map_err(unreachable)?;
        let is_forked = socket.forked_unconnected.load(Relaxed);
        let opens = |cookie| door::open(socket, cookie, [local.port(), peer.port()]);
        return Ok(match with_sender(|probe| Listener::of(local, peer, probe)) {
            Listener::Advertised(listener)
                if !is_forked && !offer::is_cautious() && tcp::cookie(fd).is_some_and(opens) =>
            {
                Start::AtDoor(listener)
            }
            _ => Start::OnTcp,
        });
    }
    let node = (mode == Mode::Sdp && !is_local).then(|| attachment.source_towards(peer)).flatten();
    let Some(node) = node else {
        // The kernel refuses it, unless a rule takes it to another port.
        return if is_local && listener == Listener::Absent {
            Ok(Start::OnTcp)
        } else {
            Err(refused())
        };
    };
    let local = fix_source(fd, asked, node).map_err(unreachable)?;
    if local.ip() != node {
        return Err(unreachable(&format!(
            "the socket would send from {}, which is not the node's --addr: bind it to {node}, \
             or not at all",
            local.ip()
        )));
    }
    let outcome = greeting::begin(socket, fd, [local, peer]).and_then(|end| {
        if !options::is_nonblocking(fd) {
            greeting::finish(socket, end, fd);
        }
        if socket.mapping.serial() == 0 { Err(end.reason()) } else { Ok(Start::ByHello) }
    });
    outcome.map_err(|reason| {
        renew(fd, socket);
        if reason == Reason::Refused { refused() } else { unreachable(reason.text()) }
    })
}

fn loopback_for(address: SocketAddr) -> IpAddr {
    if address.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() }
}

/// `host` with no port, in the family of `asked`.
fn in_family(mut asked: SocketAddr, host: IpAddr) -> SocketAddr {
    asked.set_port(0);
    asked.set_ip(match host {
        IpAddr::V4(host) if asked.is_ipv6() => host.to_ipv6_mapped().into(),
        _ => host,
    });
    asked
}

fn socket_like(asked: SocketAddr, kind: SocketType) -> Result<OwnedFd> {
    let family = if asked.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    socket_with(family, kind, SocketFlags::CLOEXEC, None)
}

fn is_own_address(asked: SocketAddr, host: IpAddr) -> bool {
    let binds = |probe| bind(probe, &in_family(asked, host));
    host.is_loopback() || socket_like(asked, SocketType::DGRAM).and_then(binds).is_ok()
}

/// Gives the socket its port before its listener can see it. The address is the one that a
/// connection to `asked` will come from: `source`, unless the program has chosen.
fn fix_source(
    fd: Fd,
    asked: SocketAddr,
    source: IpAddr,
) -> std::result::Result<SocketAddr, &'static str> {
    let chosen = tcp::local_address(fd).map(|local| local.ip()).filter(|ip| !ip.is_unspecified());
    // After a failed `connect` a socket shows a port that it no longer has, so only `bind` knows.
    let _ = bind(tcp::borrow(fd), &in_family(asked, chosen.unwrap_or(source)));
    let bound = tcp::local_address(fd).filter(|local| local.port() != 0);
    let mut local = bound.ok_or("the socket has no port yet")?;
    if local.ip().is_unspecified() {
        let probe = socket_like(asked, SocketType::DGRAM).ok();
        let routed = probe.filter(|probe| rustix::net::connect(probe, &asked).is_ok());
        let routed = routed.and_then(|probe| tcp::local_address(probe.as_raw_fd()));
        local.set_ip(routed.ok_or("no route leads there")?.ip());
    }
    Ok(local)
}

/// Makes a `connect` fail as for a closed port, which a non-blocking socket learns of by polling.
pub fn refuse(fd: Fd, asked: SocketAddr) -> Errno {
    let connect_to_closed_port = || {
        let closed = socket_like(asked, SocketType::STREAM)?;
        bind(&closed, &SocketAddr::new(loopback_for(asked), 0))?;
        rustix::net::connect(tcp::borrow(fd), &rustix::net::getsockname(&closed)?)
    };
    match connect_to_closed_port() {
        Err(Errno::INPROGRESS) => Errno::INPROGRESS,
        _ => Errno::CONNREFUSED,
    }
}
