//! What `connect`, `listen` and `accept` decide.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType, bind, socket_with};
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

/// The address that a connection to `asked` will come from: `source`, unless the program has chosen.
fn fix_source(
    fd: Fd,
    asked: SocketAddr,
    source: IpAddr,
) -> std::result::Result<SocketAddr, &'static str> {
    let in_family = |host: IpAddr| {
        let mut address = asked;
        address.set_port(0);
        address.set_ip(match host {
            IpAddr::V4(host) if asked.is_ipv6() => host.to_ipv6_mapped().into(),
            _ => host,
        });
        address
    };
    let family = if asked.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let probe = || socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC, None);
    let chosen = tcp::local_address(fd).map(|local| local.ip()).filter(|ip| !ip.is_unspecified());
    // After a failed `connect` a socket shows a port that it no longer has, so only `bind` knows.
    let outcome = bind(tcp::borrow(fd), &in_family(chosen.unwrap_or(source)));
    // Binding to the source proves that it is ours.
    if outcome.is_err() || chosen.is_some() {
        probe().and_then(|probe| bind(probe, &in_family(source))).or(Err(Reason::Remote.text()))?;
    }
    let bound = tcp::local_address(fd).filter(|local| local.port() != 0);
    let mut local = bound.ok_or("the socket has no port yet")?;
    if local.ip().is_unspecified() {
        let routed = probe().ok().filter(|probe| rustix::net::connect(probe, &asked).is_ok());
        let routed = routed.and_then(|probe| tcp::local_address(probe.as_raw_fd()));
        local.set_ip(routed.ok_or("no route leads there")?.ip());
    }
    Ok(local)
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
    let anywhere = mode == Mode::Sdp;
    let node = match fabric.call(SdpRequest::FindListener { address: peer, anywhere })? {
        Reply::Source(own) => Some(own),
        _ => None,
    };
    // For a local destination, the source that Linux would choose.
    let is_loopback = peer.is_ipv4() && peer.ip().is_loopback();
    let source = node.unwrap_or(if is_loopback { Ipv4Addr::LOCALHOST.into() } else { peer.ip() });
    let local = fix_source(fd, asked, source).map_err(unreachable)?;
    if node.is_some_and(|node| node != local.ip()) {
        return Err(unreachable(&format!(
            "the socket would send from {}, which is not the node's --addr: bind it to {source}, \
             or not at all",
            local.ip()
        )));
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
            if mode == Mode::Sdp && handle.end.state() == EndState::Pinned {
                // The program may try again with this socket.
                fabric.unregister(fd);
                handle.region.alert_daemon();
            } else {
                socket.retire(table);
            }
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
        handle.end.backlog.store(tcp::info(fd).map_or(0, |info| info.backlog), Relaxed);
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
    // Another host's connection can have a claim on a node with an address.
    let has_address = || {
        choices().fabric.as_ref().is_ok_and(|settings| {
            settings.seat.address.is_some() || settings.seat.node != Settings::DEFAULT_NODE
        })
    };
    // Or if a Hello has arrived at another node of the fabric.
    let has_claims =
        |fabric: &Attachment| fabric.region.tables.header.has_claims.load(Acquire) != 0;
    let is_near = is_near(fd, peer);
    if !(table::has(listener) || tcp::is_tcp(fd))
        || !(is_near || has_address() || Attachment::current().is_some_and(has_claims))
    {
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
