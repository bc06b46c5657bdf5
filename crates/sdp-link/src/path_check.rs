//! Asking whether TCP's packets still get through, without sending a byte of the stream.
//!
//! A keep-alive probe does that. So the daemon's settings stand in for the program's for a moment.
//! Both functions need the end's `recall_lock`.

use std::os::fd::RawFd;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustix::net::sockopt;

use crate::{End, tcp};

impl End {
    /// Has the kernel probe at its next tick, if nothing has arrived for a second.
    pub fn begin_path_check(&self, fd: RawFd) -> rustix::io::Result<()> {
        let socket = tcp::borrow(fd);
        self.end_path_check(fd);
        let (is_on, idle) = (sockopt::socket_keepalive(socket)?, sockopt::tcp_keepidle(socket)?);
        self.keepalive.store((idle.as_secs() as u32) << 1 | u32::from(is_on), Relaxed);
        sockopt::set_socket_keepalive(socket, true)?;
        sockopt::set_tcp_keepidle(socket, Duration::from_secs(1))
    }

    /// Puts the program's settings back, if a check is under way. True if its probe has no answer.
    pub fn end_path_check(&self, fd: RawFd) -> bool {
        let saved @ 1.. = self.keepalive.swap(0, Relaxed) else { return false };
        let is_unanswered = tcp::info(fd).is_some_and(|info| info.unanswered_probes > 0);
        let _ =
            sockopt::set_tcp_keepidle(tcp::borrow(fd), Duration::from_secs((saved >> 1).into()));
        let _ = sockopt::set_socket_keepalive(tcp::borrow(fd), saved & 1 != 0);
        is_unanswered
    }
}
