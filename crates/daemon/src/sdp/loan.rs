//! The descriptor of its socket that a writer lends the daemon while its ring has traffic.
//!
//! With it the daemon repeats unread bytes for a writer that is busy, stopped or dead. It also
//! keeps the socket open, so no FIN overtakes those bytes, however the writer ends.

use std::os::fd::{AsRawFd, OwnedFd, RawFd};

use std::time::{Duration, Instant};

use softib_sdp_link::{EndFlags, Linked, Means, Outbound, Reason, Recall, tcp};

use super::kept::Kept;
use super::returns::give_back;

/// For the peer of a socket whose holders have gone, to repeat what they left unread.
const REPEAT_PATIENCE: Duration = Duration::from_millis(100);

impl Kept {
    pub fn lent_socket(&self) -> Option<RawFd> {
        self.lent.as_ref().map(AsRawFd::as_raw_fd)
    }

    /// `None` if we had no descriptor left for it.
    pub fn take_loan(&mut self, socket: Option<OwnedFd>, now: Instant) {
        let is_its = |socket: &OwnedFd| tcp::cookie(socket.as_raw_fd()) == Some(self.socket.cookie);
        (self.lent, self.is_recalled, self.is_loan_due) = (socket.filter(is_its), false, false);
        self.activity.note_loan(now);
        if self.lent.is_none() {
            self.verdict = Some(Reason::Limit);
            self.end_loan();
        }
    }

    pub fn end_loan(&mut self) {
        if let Some(socket) = self.lent.take() {
            let is_awaited = !self.holders.is_empty() || !self.parts.is_current();
            self.closing = give_back(&self.parts, socket, is_awaited);
        } else {
            self.parts.end().end_loan(self.parts.serial.0);
        }
        self.is_loan_due = false;
    }

    /// Whether we may have the socket's last descriptor, and the kernel lacks its unread bytes. It
    /// needs them to close the connection with a reset.
    fn awaits_peers_repeat(&self, now: Instant) -> bool {
        let theirs = self.parts.link().theirs();
        self.holders.is_empty()
            && now - self.holder_lost_at < REPEAT_PATIENCE
            && self.socket.bridge.is_none()
            && !theirs.announcement().is_done_repeating()
            && theirs.ring.observe().is_ok_and(|unread| unread.length() > 0)
    }

    /// Ends the loan, unless bytes or a FIN still need it. False if it is worth trying again soon.
    pub fn end_loan_if_idle(&mut self, now: Instant) -> bool {
        let parts = self.parts.clone();
        let (linked, end) = (parts.linked(), parts.end());
        // A writer has this lock from its look at the loan until its post.
        let Some(_no_writer) = end.lock.try_lock() else { return false };
        let (Ok(locked), Some(socket)) = (parts.lock(), self.lent_socket()) else { return false };
        if self.is_recalled {
            // That recall may have missed a write that was under way.
            let means = Means { socket: Some(socket), is_quiet: true, is_last_chance: false };
            self.is_recalled = linked.recall(&locked, means) != Ok(Recall::Owed);
        }
        if self.awaits_peers_repeat(now) {
            linked.leave(Reason::Inherited);
            linked.knock_at_peers_daemon();
            return false;
        }
        if self.is_recalled && end.outbound() == Outbound::Tcp && is_needed(linked) {
            // Only garbage reads so after a recall, and no step would ever change it.
            tcp::abort(socket);
            self.end_loan();
        } else if !is_needed(linked) {
            end.end_path_check(socket);
            self.end_loan();
        }
        true
    }
}

fn is_needed(linked: Linked) -> bool {
    let end = linked.end;
    let owes_fin = end.has(EndFlags::OWES_FIN) && end.outbound() != Outbound::Done;
    linked.has_unread() || owes_fin
}
