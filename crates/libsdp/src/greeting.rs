//! A `connect` to another host, whose Hello travels as a packet.
//!
//! The TCP connection must not reach its listener before the Hello has. So a non-blocking `connect`
//! returns without it, and the first call on the socket after the HelloAck makes it.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustix::net::AddressFamily;
use softib_control::SdpBridge;
use softib_sdp_link::{Announcement, End, EndFlags, Reason, tcp};

use crate::guard::Guard;
use crate::settings::{level, log};
use crate::sleep::{self, Awaited};
use crate::socket::Socket;
use crate::{Fd, absence, attachment, connecting, mapping, signals, table};

/// Nanoseconds: twice what the daemon waits for an answer.
const PATIENCE: u64 = 10_000_000_000;

/// Has the daemon send the Hello of a socket that is bound.
pub fn begin(socket: &Arc<Socket>, fd: Fd, addresses: [SocketAddr; 2]) -> Result<&End, Reason> {
    socket.flags.fetch_or(EndFlags::REMOTE.bits(), Relaxed);
    table::with(|table| socket.enrol(table));
    let end = socket.enrolled().ok_or(Reason::Limit)?;
    signals::deferring(|| {
        let mut guard = Guard::new(socket, end, fd).ok_or(Reason::Limit)?;
        mapping::check_limits(attachment::Attachment::checked().ok_or(Reason::Unavailable)?)?;
        let _ = socket.destination.set(addresses[1]);
        guard.adopt_link((&mapping::create_file()?, 0), addresses, Some(SdpBridge::Remote))?;
        end.set_flag(EndFlags::CONNECTING, true);
        Ok(end)
    })
}

/// True if the Hello still has no answer. Otherwise the TCP connection has been made, or has failed.
pub fn is_pending(socket: &Socket, end: &End, fd: Fd) -> bool {
    if end.has(EndFlags::CONNECTING) {
        signals::deferring(|| Guard::new(socket, end, fd).map(|mut guard| guard.refresh()));
    }
    end.has(EndFlags::CONNECTING)
}

/// For a call that cannot be put off.
pub fn finish(socket: &Socket, end: &End, fd: Fd) {
    while end.has(EndFlags::CONNECTING) {
        let wait = signals::deferring(|| {
            let mut guard = Guard::new(socket, end, fd)?;
            guard.refresh();
            Some(guard.finish())
        });
        let Some(wait) = wait.filter(|_| end.has(EndFlags::CONNECTING)) else { return };
        signals::forget_handled();
        let _ = sleep::wait(&[Awaited { socket, wait }], &mut [], true, None, None);
    }
}

impl Guard<'_> {
    /// Makes the TCP connection if it is time, or makes it fail. True if the link goes on.
    #[cold]
    pub fn connect_if_answered(&mut self, announcement: Announcement) -> bool {
        let (end, fd) = (self.end, self.fd);
        let Some(peer) = self.socket.destination.get().copied() else { return false };
        let waited = absence::now().saturating_sub(end.offered_at.load(Relaxed));
        let failure = if announcement.has(Announcement::BROKEN) {
            Some(announcement.reason())
        } else if announcement.has(Announcement::ANSWERED) {
            None
        } else if waited > PATIENCE || !attachment::is_kept(end) {
            Some(Reason::Unavailable)
        } else {
            self.wait.look_within(Duration::from_nanos(PATIENCE + 1 - waited));
            return false;
        };
        let is_ipv6 =
            rustix::net::sockopt::socket_domain(tcp::borrow(fd)) == Ok(AddressFamily::INET6);
        let address = match peer.ip() {
            IpAddr::V4(host) if is_ipv6 => {
                SocketAddr::new(host.to_ipv6_mapped().into(), peer.port())
            }
            _ => peer,
        };
        end.set_flag(EndFlags::CONNECTING, false);
        // A blocking `connect` does the rest itself, without the lock.
        let is_ours = crate::options::is_nonblocking(fd);
        let Some(reason) = failure else {
            if is_ours {
                let _ = rustix::net::connect(tcp::borrow(fd), &address);
                connecting::hold_writes(end);
            }
            return is_ours;
        };
        if is_ours {
            // As for a blocking call: programs wait for servers so.
            let level = if reason == Reason::Refused { level::WARNING } else { level::ERROR };
            log(level, format_args!("cannot connect to {peer} in mode sdp: {}", reason.text()));
            connecting::refuse(fd, address);
        }
        end.set_flag(EndFlags::TCP_ENDED, true);
        self.drop_link(reason);
        false
    }
}
