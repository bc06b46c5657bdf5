//! Lending a socket to the daemon while its ring has traffic, and taking it back.
//!
//! The daemon can then repeat unread bytes on TCP whatever becomes of this process, and the kernel
//! sends no FIN before it has. In return, a close has to wait until the daemon has let go.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustix::net::Shutdown;
use softib_control::SdpMessage;
use softib_sdp_link::{End, Reason, tcp};

use crate::Fd;
use crate::attachment::{self, Attachment};
use crate::guard::Guard;

/// Whether a daemon has the socket.
#[inline]
pub fn is_out(end: &End) -> bool {
    end.loan.load(Relaxed) != 0 && attachment::is_kept(end)
}

impl Guard<'_> {
    /// Whether the daemon has the socket for this link, or there is none that could.
    #[inline]
    pub fn is_lent(&self) -> bool {
        let end = self.end;
        end.loan.load(Relaxed) == end.serial.load(Relaxed) || !attachment::is_kept(end)
    }

    /// Gives the daemon the socket, unless it has it. False if it cannot be told.
    #[cold]
    pub fn lend(&self) -> bool {
        if !self.is_lent() {
            let serial = self.end.serial.load(Relaxed);
            self.end.loan.store(serial, Relaxed);
            if !attachment::tell(SdpMessage::Lend(serial), &[tcp::borrow(self.fd)]) {
                self.end.end_loan(serial);
            }
        }
        self.is_lent()
    }

    /// The same, but not to a daemon that could not use it. No byte may go into the ring then.
    #[cold]
    pub fn lend_for_writing(&self) -> Result<(), Reason> {
        let attachment = Attachment::current().ok_or(Reason::Unavailable)?;
        if attachment.board.lacks_descriptors.load(Relaxed) != 0 {
            return Err(Reason::Limit);
        }
        if attachment.is_stopped() || !self.lend() {
            return Err(Reason::Unavailable);
        }
        Ok(())
    }
}

/// Asks the daemon to finish with the socket. True if it has it.
pub fn ask_back(end: &End) -> bool {
    let is_out = is_out(end);
    if is_out {
        attachment::tell(SdpMessage::Reclaim(end.loan.load(Relaxed)), &[]);
    }
    is_out
}

/// Waits for the sockets that have been asked back, other than those whose bytes still need the
/// daemon. False if that is stopped.
pub fn await_returns() -> bool {
    Attachment::current().is_none_or(Attachment::await_daemon)
}

/// Does to the connection what closing its socket would, if a stopped daemon did not have that too.
pub fn hang_up(fd: Fd) {
    let socket = tcp::borrow(fd);
    let resets = rustix::net::sockopt::socket_linger(socket) == Ok(Some(Duration::ZERO));
    if resets || tcp::unread(fd) > 0 {
        tcp::abort(fd);
    } else {
        let _ = rustix::net::shutdown(socket, Shutdown::Both);
    }
}
