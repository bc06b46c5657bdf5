//! What `connect`, `listen` and `accept` decide.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

use rustix::io::Errno;
use softib_adapter::control::{Failure, Reply, SdpRequest, Settings};
use softib_sdp::{Mode, Role};
use softib_sdp_link::{EndState, Handle, Reason, flag};

use crate::attachment::Attachment;
use crate::settings::{choices, level, log, mode_for};
use crate::socket::{Phase, Socket};
use crate::table::{self, Entry};
use crate::{Fd, Result, greeting, outflow, tcp};

/// Only a peer in our own network namespace can share memory with us.
fn is_near(fd: Fd, peer: SocketAddr) -> bool {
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
    let fabric = Attachment::get(true);
    let forked = socket.forked_unconnected.load(Relaxed);
    let at_once =
        |fabric: &Attachment| choices().sdp.eager || fabric.region.has_sdp_listener(peer.port());
    if mode == Mode::Sdp || (mode == Mode::Both && !forked && fabric.is_some_and(at_once)) {
        let linked =
            fabric.ok_or_else(|| Failure::new(libc::ENETUNREACH, "the fabric is not available"));
        match linked.and_then(|fabric| link_in_advance(fabric, fd, socket, (asked, mode))) {
            Ok(()) if socket.enrolled().is_some_and(|handle| handle.end.has(flag::CONNECTING)) => {
                return Err(Errno::INPROGRESS);
            }
            Ok(()) => log(level::SUMMARY, format_args!("connects to {peer} over SDP")),
            Err(failure) if mode == Mode::Sdp => {
                // Nobody listening is what TCP would say too, and programs wait for servers so.
                let level =
                    if failure.errno == libc::ECONNREFUSED { level::WARNING } else { level::ERROR };
                log(level, format_args!("cannot connect to {peer} in mode sdp: {failure}"));
                return Err(match failure.errno {
                    libc::ECONNREFUSED => tcp::refuse(fd, asked),
                    _ => Errno::NETUNREACH,
                });
            }
            Err(_) => {}
        }
    }

    let outcome = connect();
    let begun = matches!(outcome, Ok(()) | Err(Errno::INPROGRESS | Errno::INTR));
    table::with(|table| match socket.phase() {
        Phase::Enrolled if !begun => {
            socket.handle().inspect(|handle| handle.return_to_tcp(Reason::Unavailable));
            socket.retire(table);
        }
        Phase::Unconnected if begun => {
            socket.set_phase(table, Phase::Fresh);
            match mode {
                _ if fabric.is_none() || !is_near(fd, peer) => socket.retire(table),
                Mode::Tcp => socket.pin(table, Reason::Rule),
                // Another thread may have forked while this one was connecting.
                _ if socket.forked_unconnected.load(Relaxed) => socket.pin(table, Reason::Forked),
                // One-shot entries are emulated from the start: only we then know when they are spent.
                _ if crate::epoll::has_one_shot_entry(socket) => drop(socket.enrol(table)),
                _ => {}
            }
        }
        _ => {}
    });
    outcome
}

/// Has the daemon answer our Hello for the listener, so that writes work before the accept. It must
/// know the connection's addresses before the listener can, so the socket is bound first.
fn link_in_advance(
    fabric: &'static Attachment,
    fd: Fd,
    socket: &Arc<Socket>,
    (asked, mode): (SocketAddr, Mode),
) -> std::result::Result<(), Failure> {
    let unreachable = |cause: &str| Failure::new(libc::ENETUNREACH, cause);
    let mut peer = tcp::canonical(asked);
    if peer.ip().is_unspecified() {
        peer.set_ip(if peer.is_ipv4() {
            Ipv4Addr::LOCALHOST.into()
        } else {
            std::net::Ipv6Addr::LOCALHOST.into()
        });
    }
    if tcp::needs_kernel(fd) {
        return Err(unreachable(Reason::Option.text()));
    }
    // For a local destination, the source that Linux would choose. Binding to it proves that it is one.
    let source = match fabric
        .call(SdpRequest::FindListener { address: peer, anywhere: mode == Mode::Sdp })?
    {
        Reply::Source(own) => own,
        _ if peer.is_ipv4() && peer.ip().is_loopback() => Ipv4Addr::LOCALHOST.into(),
        _ => peer.ip(),
    };
    let mut bound = asked;
    bound.set_port(0);
    bound.set_ip(match source {
        std::net::IpAddr::V4(source) if asked.is_ipv6() => source.to_ipv6_mapped().into(),
        _ => source,
    });
    let probe = || {
        rustix::net::socket(
            if asked.is_ipv4() {
                rustix::net::AddressFamily::INET
            } else {
                rustix::net::AddressFamily::INET6
            },
            rustix::net::SocketType::DGRAM,
            None,
        )
    };
    match tcp::local_address(fd)
        .is_some_and(|local| local.port() == 0 && local.ip().is_unspecified())
    {
        true => rustix::net::bind(tcp::borrow(fd), &bound),
        false => probe().and_then(|probe| rustix::net::bind(probe, &bound)),
    }
    .map_err(|_| unreachable(Reason::Remote.text()))?;
    let mut local = tcp::local_address(fd)
        .filter(|local| local.port() != 0)
        .ok_or_else(|| unreachable("the socket has no port yet"))?;
    if local.ip().is_unspecified() {
        local.set_ip(source);
    }

    let handle = fabric
        .new_end(fd, EndState::Offered)
        .ok_or_else(|| unreachable(Reason::Unavailable.text()))?;
    handle.end.set_addresses([local, peer]);
    handle
        .end
        .set_flag(flag::CONNECTING | if mode == Mode::Sdp { flag::WANTS_SDP } else { 0 }, true);
    let linked = fabric.call(SdpRequest::Connect { end: handle.id.into() }).and_then(|_| {
        if handle.end.state() == EndState::Offered && tcp::is_nonblocking(fd) {
            return Ok(());
        }
        greeting::await_answer(handle);
        handle.end.set_flag(flag::CONNECTING, false);
        match (handle.end.state(), handle.end.reason()) {
            (EndState::Linked, _) => Ok(()),
            (_, reason @ Reason::Refused) => Err(Failure::new(libc::ECONNREFUSED, reason.text())),
            (_, reason) => Err(unreachable(reason.text())),
        }
    });
    table::with(|table| match linked {
        Ok(()) => socket.adopt(table, handle, Phase::Enrolled),
        Err(_) => {
            handle.return_to_tcp(Reason::Unavailable);
            socket.retire(table);
        }
    });
    linked
}

/// After the kernel's `listen` has succeeded.
pub fn listen(fd: Fd, socket: &Arc<Socket>) {
    let Some(local) = tcp::local_address(fd) else { return };
    let mode = mode_for(Role::Server, || Some(local));
    let fabric = Attachment::get(true).filter(|_| mode != Mode::Tcp && !tcp::needs_kernel(fd));
    let handle = fabric.and_then(|fabric| fabric.new_end(fd, EndState::Listening));
    table::with(|table| match handle {
        Some(handle) => socket.adopt(table, handle, Phase::Listening),
        None => socket.set_phase(table, Phase::Listening),
    });
    if let Some((fabric, handle)) = fabric.zip(handle) {
        handle.end.set_addresses([local; 2]);
        handle.end.set_flag(flag::WANTS_SDP, mode == Mode::Sdp);
        let dual_stack = rustix::net::sockopt::ipv6_v6only(tcp::borrow(fd)) == Ok(false);
        if fabric.call(SdpRequest::Listen { end: handle.id.into(), dual_stack }).is_ok() {
            log(level::SUMMARY, format_args!("listens on {local} in mode {mode}"));
        }
    }
}

/// The end that the daemon made for this connection before it was accepted.
fn claim(fabric: &'static Attachment, fd: Fd, peer: SocketAddr) -> Option<Handle<'static>> {
    let has_claims = fabric.region.tables.header.has_claims.load(Acquire) != 0;
    let is_ours = |handle: &Handle| {
        let [its_local, its_peer] = handle.end.addresses();
        its_peer == peer
            && handle.end.state() == EndState::Unclaimed
            && tcp::local_address(fd) == Some(its_local)
    };
    let mut claims = has_claims.then(|| fabric.region.unclaimed(peer.port()))?;
    let (claim, handle) =
        claims.find_map(|(claim, handle)| Some((claim, handle.filter(is_ours)?)))?;
    // Registered first, or the daemon could take it for closed.
    fabric.register(fd, handle, false)?;
    let _ = claim.compare_exchange(handle.id.index + 1, 0, AcqRel, Relaxed);
    handle.end.change_state(EndState::Unclaimed, EndState::Linked).then_some(handle)
}

/// `fd` has come from `listener`.
pub fn accepted(listener: Fd, fd: Fd, peer: SocketAddr) {
    let peer = tcp::canonical(peer);
    // Another host's connection has a claim only on a node with an address.
    let has_address = || {
        choices().fabric.as_ref().is_ok_and(|settings| {
            settings.seat.address.is_some() || settings.seat.node != Settings::DEFAULT_NODE
        })
    };
    let is_near = is_near(fd, peer);
    if !(table::has(listener) || tcp::is_tcp(fd)) || !(is_near || has_address()) {
        return;
    }
    let mode = mode_for(Role::Server, || tcp::local_address(fd));
    // A claim holds even if the daemon has died since.
    let Some(fabric) = Attachment::get(true).or(Attachment::current()) else { return };
    let (socket, claimed) = (Socket::new(Phase::Fresh, true), claim(fabric, fd, peer));
    if !is_near && claimed.is_none() {
        return;
    }
    table::with(|table| {
        table.set(fd, Some(Entry::Socket(socket.clone())));
        match claimed {
            Some(handle) => socket.adopt(table, handle, Phase::Enrolled),
            None if mode == Mode::Tcp => socket.pin(table, Reason::Rule),
            None if Attachment::usable().is_none() => socket.retire(table),
            None => {}
        }
    });
    if let Some(handle) = claimed.filter(|_| mode == Mode::Tcp || tcp::needs_kernel(fd)) {
        outflow::return_to_tcp(
            fd,
            handle,
            if mode == Mode::Tcp { Reason::Rule } else { Reason::Option },
        );
    }
}
