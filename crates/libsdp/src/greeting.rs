//! A `connect` whose Hello travels as a packet.
//!
//! The TCP connection must not reach its listener before the Hello has. So a non-blocking `connect`
//! returns without it, and the first call on the socket after the HelloAck makes it.

use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use rustix::net::AddressFamily;
use softib_sdp_link::{EndState, Handle, Interest, Reason, flag};

use crate::settings::{level, log};
use crate::sleep::{self, Awaited};
use crate::{Fd, signals, tcp};

/// Twice what the daemon waits for an answer.
const PATIENCE: Duration = Duration::from_secs(10);

/// Returns when the Hello has been answered, or has failed.
pub fn await_answer(handle: Handle<'static>) {
    let deadline = Instant::now() + PATIENCE;
    loop {
        let watch = handle.begin_watch();
        if handle.end.state() != EndState::Offered {
            return;
        }
        if Instant::now() > deadline {
            handle.end.give_reason(Reason::Unavailable);
            handle.end.change_state(EndState::Offered, EndState::Pinned);
        }
        signals::forget_handled();
        let (awaited, mut spare) = (
            Awaited { handle, watch, interest: Interest::ANY },
            [libc::pollfd { fd: -1, events: 0, revents: 0 }],
        );
        let _ = sleep::wait(&[awaited], &mut spare, false, Some(deadline), None);
    }
}

/// Makes the TCP connection if it is time. True if the Hello still has no answer.
#[inline]
pub fn is_pending(fd: Fd, handle: Handle) -> bool {
    handle.end.has(flag::CONNECTING) && signals::deferring(|| !connect_if_answered(fd, handle))
}

/// For a call that cannot be put off.
pub fn finish(fd: Fd, handle: Handle) {
    let deadline = Instant::now() + PATIENCE;
    while is_pending(fd, handle) {
        if Instant::now() > deadline {
            handle.end.change_state(EndState::Offered, EndState::Pinned);
        }
        std::thread::sleep(Duration::from_micros(200));
    }
}

#[cold]
fn connect_if_answered(fd: Fd, handle: Handle) -> bool {
    let end = handle.end;
    if end.state() == EndState::Offered {
        return false;
    }
    let Some(_guard) = handle.lock().filter(|_| end.has(flag::CONNECTING)) else { return true };
    let [_, peer] = end.addresses();
    let is_ipv6 = rustix::net::sockopt::socket_domain(tcp::borrow(fd)) == Ok(AddressFamily::INET6);
    let address = match peer.ip() {
        IpAddr::V4(host) if is_ipv6 => SocketAddr::new(host.to_ipv6_mapped().into(), peer.port()),
        _ => peer,
    };
    let is_linked = end.state() == EndState::Linked;
    if is_linked || !end.has(flag::WANTS_SDP) {
        let _ = rustix::net::connect(tcp::borrow(fd), &address);
    } else {
        log(
            // As for a blocking call: programs wait for servers so.
            if end.reason() == Reason::Refused { level::WARNING } else { level::ERROR },
            format_args!("cannot connect to {peer} in mode sdp: {}", end.reason().text()),
        );
        tcp::refuse(fd, address);
    }
    end.set_flag(flag::NATIVE, !is_linked);
    end.set_flag(flag::CONNECTING, false);
    true
}
