//! Giving a socket to code that no hook sees: stdio, another program, another process, io_uring.
//!
//! The connection goes back to TCP. If bytes are still unread in shared memory, a relay process
//! takes over the socket, and the program's descriptors become a connection to that.

use std::io::Write;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::Duration;

use rustix::io::{DupFlags, FdFlags};
use rustix::net::sockopt::{self, Timeout};
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use softib_adapter::control::{Background, RELAY_SUBCOMMAND};
use softib_sdp_link::{Handle, Phase as Route, Reason, Session, flag};

use crate::settings::{choices, level, log};
use crate::socket::{Phase, Socket};
use crate::table::{self, Entry, Table};
use crate::{Fd, errno, inflow, outflow, tcp};

/// How long after a fork a parent that hands a socket over may take to close its own copy.
const HANDOVER_TIME: Duration = Duration::from_millis(100);

/// What to do about unread bytes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Unread {
    Relay,
    /// The socket may be here only because it was inherited, while its owner goes on reading it.
    RelayUnlessKept,
    /// The next holder has this library too, and finds them.
    Leave,
}

pub fn escape_descriptor(fd: Fd, reason: Reason) {
    if let Some(socket) = table::socket(fd) {
        table::with(|table| escape(table, &socket, reason, Unread::Relay));
    }
}

pub fn escape_all(table: &mut Table, reason: Reason) {
    for socket in table::sockets() {
        escape(table, &socket, reason, Unread::RelayUnlessKept);
    }
}

/// For the descriptors that a new program gets.
pub fn escape_inheritable(table: &mut Table, unread: Unread) {
    let survives =
        |fd: &Fd| rustix::io::fcntl_getfd(tcp::borrow(*fd)).is_ok_and(|flags| flags.is_empty());
    for fd in table::numbers_from(0).filter(survives) {
        let Some(socket) = table::socket(fd) else { continue };
        let is_input = fd == libc::STDIN_FILENO;
        escape(table, &socket, Reason::Exec, if is_input { Unread::Relay } else { unread });
        if unread == Unread::Leave {
            socket.keep(table);
        }
    }
}

pub fn escape(table: &mut Table, socket: &Arc<Socket>, reason: Reason, unread: Unread) {
    errno::preserved(|| match (socket.phase(), socket.handle()) {
        (Phase::Listening, _) if unread == Unread::Leave => {}
        (Phase::Listening, handle) => drop(handle.inspect(|handle| handle.return_to_tcp(reason))),
        (Phase::Enrolled, Some(handle)) => {
            let numbers: Vec<_> = table.numbers_of(&Entry::Socket(socket.clone())).collect();
            if unread == Unread::RelayUnlessKept {
                leave_link(socket.numbers.any(), handle, reason);
                if is_kept(table, socket, handle) {
                    return;
                }
            }
            if hand_back(handle, &numbers, reason, unread) {
                socket.retire(table);
            }
        }
        _ => socket.pin(table, reason),
    });
}

/// Whether the unread bytes are for the process that this one has inherited the socket from.
fn is_kept(table: &mut Table, socket: &Socket, handle: Handle) -> bool {
    let Some(since) = socket.idle_since(table) else { return false };
    let has_keeper = || {
        let keeper =
            rustix::process::Pid::from_raw(handle.end.keeper.load(Relaxed) as i32 & i32::MAX);
        keeper.is_some_and(|keeper| {
            keeper != rustix::process::getpid()
                && rustix::process::test_kill_process(keeper) != Err(rustix::io::Errno::SRCH)
        })
    };
    let has_unread = || {
        handle.lock().is_some_and(|mut guard| {
            guard.session.as_mut().is_some_and(|session| {
                session.stream().unread() > 0 || session.stream().has_ended()
            })
        })
    };
    while has_keeper() && has_unread() {
        if since.elapsed() > HANDOVER_TIME {
            log(
                level::WARNING,
                format_args!(
                    "descriptor {} has unread bytes, which are left to the process that it came from",
                    socket.numbers.any()
                ),
            );
            return true;
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    false
}

/// Afterwards no further byte comes over SDP.
fn leave_link(fd: Fd, handle: Handle, reason: Reason) {
    outflow::note_tcp_events(fd, handle, tcp::poll(fd));
    outflow::return_to_tcp(fd, handle, reason);
    if handle.end.has(flag::PEER_CLOSED) {
        outflow::await_seal(handle);
        outflow::note_tcp_events(fd, handle, tcp::poll(fd));
    }
    // A write that the peer began before that ends first.
    drop(handle.peer().and_then(Handle::lock));
}

/// True if the kernel has all of the connection afterwards. `numbers` are its descriptors.
pub fn hand_back(handle: Handle, numbers: &[Fd], reason: Reason, unread: Unread) -> bool {
    let Some(&fd) = numbers.first() else { return false };
    leave_link(fd, handle, reason);
    let Some(mut guard) = handle.lock().filter(|_| !handle.end.has(flag::NATIVE)) else {
        return true;
    };
    let Some(session) = guard.session.as_mut() else { return true };
    // The peer sends the FIN for its DisConn only at its next call.
    let lacks_fin =
        session.theirs().write_shut.load(Acquire) != 0 && !handle.end.has(flag::TCP_ENDED);
    if session.stream().unread() > 0 || lacks_fin {
        if unread == Unread::Leave {
            return false;
        }
        if let Err(error) = start_relay(numbers, session, lacks_fin) {
            log(
                level::ERROR,
                format_args!(
                    "descriptor {fd} has unread bytes that stay on SDP: no relay: {error}"
                ),
            );
            return false;
        }
    }
    handle.end.set_flag(flag::NATIVE, true);
    true
}

/// Both ends of a new TCP connection on the loopback.
fn loopback_pair() -> std::io::Result<[OwnedFd; 2]> {
    let connect = |address: SocketAddr| {
        let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let open =
            || rustix::net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC, None);
        let (listener, near) = (open()?, open()?);
        rustix::net::bind(&listener, &address)?;
        rustix::net::listen(&listener, 8)?;
        let address = rustix::net::getsockname(&listener)?;
        rustix::io::retry_on_intr(|| rustix::net::connect(&near, &address))?;
        // Anyone could have connected first.
        loop {
            let (far, from) = rustix::net::acceptfrom_with(&listener, SocketFlags::CLOEXEC)?;
            if from == Some(rustix::net::getsockname(&near)?) {
                return rustix::io::Result::Ok([near, far]);
            }
        }
    };
    Ok(connect((Ipv4Addr::LOCALHOST, 0).into())
        .or_else(|_| connect((Ipv6Addr::LOCALHOST, 0).into()))?)
}

fn start_relay(numbers: &[Fd], session: &mut Session, ends: bool) -> std::io::Result<()> {
    let (fd, stream) = (numbers[0], *session.stream());
    let mut held = std::fs::File::from(rustix::fs::memfd_create(
        "softib-relay",
        rustix::fs::MemfdFlags::CLOEXEC,
    )?);
    let mut bytes = Vec::new();
    session.view(stream.read_bytes..stream.arrived_bytes, |from, length| {
        // SAFETY: the session shows places that have that many bytes.
        bytes.extend(unsafe { std::slice::from_raw_parts(from, length) })
    });
    held.write_all(&bytes)?;

    let [near, far] = loopback_pair()?;
    let before =
        if session.peer_phase == Route::Tcp { 0 } else { inflow::tcp_bytes_left(fd, session) };
    let executable = &choices()
        .fabric
        .as_ref()
        .map_err(|failure| std::io::Error::other(failure.clone()))?
        .executable;
    let arguments = &[RELAY_SUBCOMMAND, &before.to_string(), &ends.to_string()];
    let streams = [tcp::borrow(fd), far.as_fd(), held.as_fd()];
    Background { executable, arguments, streams, held: None }.start()?;
    session.consume_to(stream.arrived_bytes);

    rustix::fs::fcntl_setfl(&near, rustix::fs::fcntl_getfl(tcp::borrow(fd))?)?;
    for which in [Timeout::Recv, Timeout::Send] {
        sockopt::set_socket_timeout(
            &near,
            which,
            sockopt::socket_timeout(tcp::borrow(fd), which)?,
        )?;
    }
    // The real socket still gathers small writes, if it is meant to.
    sockopt::set_tcp_nodelay(&near, true)?;
    if stream.is_write_shut() {
        rustix::net::shutdown(&near, rustix::net::Shutdown::Write)?;
    }
    for &number in numbers {
        let closes = rustix::io::fcntl_getfd(tcp::borrow(number))?.contains(FdFlags::CLOEXEC);
        // SAFETY: the number is open, and is not closed by us.
        let mut target =
            std::mem::ManuallyDrop::new(unsafe { std::os::fd::FromRawFd::from_raw_fd(number) });
        rustix::io::dup3(
            &near,
            &mut target,
            if closes { DupFlags::CLOEXEC } else { DupFlags::empty() },
        )?;
    }
    Ok(())
}
