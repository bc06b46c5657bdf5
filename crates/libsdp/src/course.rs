//! The course of a link: joining it, moving onto it, leaving it, and letting it go.

use std::ffi::c_short;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use softib_sdp::Mode;
use softib_sdp_link::{
    Announcement, EndFlags, EndState, Linked, Means, Outbound, Reason, Recall, tcp,
};
use softib_shm::byte_ring::Corrupt;

use crate::attachment;
use crate::bell::OwnBell;
use crate::guard::Guard;
use crate::settings::{choices, level, log};
use crate::{absence, door, loan, offer};

/// How long the daemon may keep the lock on a recall, before a call goes on without it.
const RECALL_PATIENCE: Duration = Duration::from_millis(10);
/// For how many nanoseconds bytes may lie unread if the daemon does not see to them. It is quicker.
const LONGEST_UNREAD: u64 = 700_000_000;
const UNREAD_PERIOD: Duration = Duration::from_millis(250);
/// A link that the peer does not join is given up after this many calls and nanoseconds: on this
/// host, and between hosts, where the connection may not be accepted yet.
const UNJOINED: [(u64, u64); 2] = [(64, 100_000_000), (1024, 10_000_000_000)];

impl Guard<'_> {
    /// Acts on all that the peer and the daemon have done. It comes first in each call.
    #[inline]
    pub fn refresh(&mut self) {
        let end = self.end;
        if self.linked.is_none() && self.socket.door.load(Relaxed) != 0 {
            door::answer(self);
        }
        let Some(linked) = self.linked else { return self.note_reason() };
        let is_steady = self.announcement(linked).0 == end.seen_announcement.load(Relaxed)
            && end.outbound() == Outbound::Ring
            && !end.has(EndFlags::LEAVING)
            && attachment::is_kept(end);
        if !is_steady {
            self.advance(false);
        }
    }

    /// `is_last_chance` says that the socket is about to leave our hands.
    #[cold]
    pub fn advance(&mut self, is_last_chance: bool) {
        let (end, Some(linked)) = (self.end, self.linked) else { return };
        let announcement = self.announcement(linked);
        let before = Announcement(end.seen_announcement.swap(announcement.0, Relaxed));
        if end.has(EndFlags::CONNECTING) && !self.connect_if_answered(announcement) {
            return;
        }
        if end.has(EndFlags::BRIDGED)
            && (announcement.has(Announcement::BROKEN) || !attachment::is_kept(end))
        {
            if !self.do_without_bridge(linked, announcement) {
                return self.reset(Reason::Broken);
            }
        } else if !attachment::is_kept(end) && attachment::nonce() != 0 {
            // The new daemon can have only a new link.
            linked.leave(Reason::Unavailable);
        }
        if announcement.is_nudged_since(before) {
            self.note_tcp_events(tcp::poll(self.fd));
        }
        linked.follow_leave();
        if end.outbound() == Outbound::Tcp {
            self.start(linked, announcement);
        }
        if self.recall(linked, is_last_chance).and_then(|()| self.finish_inbound(linked)).is_err() {
            return self.reset(Reason::Corrupt);
        }
        if end.outbound() == Outbound::Done && end.has(EndFlags::INBOUND_OVER) {
            return self.drop_link(if end.has(EndFlags::LEAVING) {
                end.reason()
            } else {
                Reason::Shutdown
            });
        }
        self.note_reason();
    }

    /// Joins, and moves once the peer has joined too.
    fn start(&mut self, linked: Linked, announcement: Announcement) {
        let (end, own) = (self.end, linked.link.own());
        if own.announcement().has(Announcement::JOINED) && !announcement.has(Announcement::JOINED) {
            let (calls, time) = UNJOINED[usize::from(end.has(EndFlags::REMOTE))];
            if offer::has_waited(end, calls, time) {
                linked.leave(Reason::Waiting);
            }
            return;
        }
        // While our own socket lives, no other connection can have its addresses.
        let Some(info) = tcp::info(self.fd).filter(|info| info.state != tcp::SYN_SENT) else {
            return;
        };
        if let Err(reason) = self.judge(&info, announcement) {
            return linked.leave(reason);
        }
        // In mode `sdp`, a slow start on a busy machine should not send the first bytes to TCP.
        let is_trusted = choices().sdp.mode == Mode::Sdp && !offer::is_cautious();
        let waits = if is_trusted || self.socket.is_awaited.load(Relaxed) {
            Announcement::WAITS
        } else {
            0
        };
        linked.announce(Announcement::JOINED | waits);
        if announcement.has(Announcement::JOINED) {
            own.tcp_bytes.store(info.bytes_written, Relaxed);
            self.measure_window(linked, &info);
            end.set_flag(EndFlags::HAS_LINKED, true);
            end.change_outbound(Outbound::Tcp, Outbound::Ring);
            linked.announce(Announcement::MOVED);
            // A cork may hold back the last of TCP's bytes, and no more will come.
            tcp::flush(self.fd);
            door::close(self.socket);
            linked.stir();
            log(level::SUMMARY, format_args!("descriptor {} is on SDP", self.fd));
        }
    }

    /// Whether the kernel's account allows writing to the ring.
    pub fn judge(&self, info: &tcp::Info, announcement: Announcement) -> Result<(), Reason> {
        let is_half_closed =
            info.state == tcp::CLOSE_WAIT && announcement.has(Announcement::WRITE_SHUT);
        if info.state != tcp::ESTABLISHED && !is_half_closed {
            Err(Reason::PeerLeft)
        } else if info.bytes_written != self.end.tcp_bytes[0].load(Relaxed) {
            Err(Reason::Unseen)
        } else {
            Ok(())
        }
    }

    fn recall(&mut self, linked: Linked, is_last_chance: bool) -> Result<(), Corrupt> {
        let end = self.end;
        if matches!(end.outbound(), Outbound::Tcp | Outbound::Ring | Outbound::Done)
            || (end.has(EndFlags::LINGERS) && !is_last_chance)
        {
            return Ok(());
        }
        let Some(locked) = end.recall_lock.lock_within(RECALL_PATIENCE) else {
            self.wait.look_within(RECALL_PATIENCE);
            return Ok(());
        };
        end.end_path_check(self.fd);
        let head = linked.link.own().ring.head();
        let means = Means { socket: Some(self.fd), is_quiet: true, is_last_chance };
        match linked.recall(&locked, means)? {
            Recall::Done | Recall::NeedsSocket => {}
            Recall::Pending => self.wait.watch.outbound = Some(head),
            Recall::Owed => {
                self.wait.from_tcp |= libc::POLLOUT;
                self.lend();
            }
        }
        Ok(())
    }

    /// For a bridge that has ended. False if bytes may have been lost with it.
    fn do_without_bridge(&mut self, linked: Linked, announcement: Announcement) -> bool {
        let (end, link) = (self.end, linked.link);
        let has_all =
            !announcement.has(Announcement::JOINED) || link.theirs().ring.head().is_marked();
        let knows_rest = link.own().ring.head().is_marked()
            || !linked.has_unread()
            || announcement.has(Announcement::CLOSED);
        end.set_flag(EndFlags::BRIDGED | EndFlags::LINGERS, false);
        linked.leave(match announcement.has(Announcement::LEAVING) {
            true => announcement.reason().for_peer(),
            false if announcement.has(Announcement::BROKEN) => announcement.reason(),
            false => Reason::Unavailable,
        });
        has_all && knows_rest
    }

    /// Takes note of what `poll` says of the TCP connection. True if that is news.
    pub fn note_tcp_events(&mut self, events: c_short) -> bool {
        let (end, Some(linked)) = (self.end, self.linked) else { return false };
        if end.has(EndFlags::CONNECTING) {
            return false;
        }
        // After the kernel's answer, since the peer marks the link before it uses TCP.
        let (announcement, head) =
            (linked.link.theirs().announcement(), linked.link.theirs().ring.head());
        let has_ended = events & tcp::ENDED != 0;
        let has_bytes = events & (libc::POLLIN | libc::POLLPRI) != 0;
        let is_news = has_ended && !end.set_flag(EndFlags::TCP_ENDED, true);
        let reason = if events & libc::POLLERR != 0
            || (has_ended && !announcement.has(Announcement::WRITE_SHUT))
        {
            Reason::PeerLeft
        } else if has_bytes && end.has(EndFlags::PAST_TCP) && !head.is_marked() {
            Reason::PeerUnseen
        } else {
            return is_news;
        };
        let was_leaving = end.has(EndFlags::LEAVING);
        linked.follow_leave();
        if !end.has(EndFlags::LEAVING) {
            linked.leave(reason);
        }
        is_news || !was_leaving
    }

    /// For a writer whose bytes are not being read, and who cannot count on the daemon.
    #[cold]
    pub fn stand_in_for_daemon(&mut self, linked: Linked) {
        let (end, now) = (self.end, absence::now());
        let (head, since) =
            (linked.link.own().ring.head().position(), end.stuck_since.load(Relaxed));
        if end.known_head.swap(head, Relaxed) != head || since == 0 {
            end.stuck_since.store(now, Relaxed);
        } else if now.saturating_sub(since) > LONGEST_UNREAD && !end.has(EndFlags::BRIDGED) {
            linked.leave(Reason::PeerUnread);
        }
        self.wait.look_within(UNREAD_PERIOD);
    }

    /// The last resort.
    #[cold]
    pub fn reset(&mut self, reason: Reason) {
        log(level::ERROR, format_args!("descriptor {}: {}", self.fd, reason.text()));
        tcp::abort(self.fd);
        self.end.set_flag(EndFlags::LEAVING, false);
        self.drop_link(reason);
    }

    /// Leaves the end on TCP, for good or until its next offer.
    pub fn drop_link(&mut self, reason: Reason) {
        let end = self.end;
        end.ask_to_leave(reason);
        let linked = self.linked.take().inspect(|linked| linked.leave(reason));
        let (reason, locked) = (end.reason(), end.recall_lock.lock_within(RECALL_PATIENCE));
        end.end_path_check(self.fd);
        let stays = reason.is_lasting() || end.has(EndFlags::TCP_ENDED) || locked.is_none();
        offer::plan_next(self.socket, end, reason);
        end.serial.store(0, SeqCst);
        end.set_flag(EndFlags::OF_LINK, false);
        end.set_state(if stays { EndState::Pinned } else { EndState::Tcp });
        drop(locked);
        match linked {
            Some(linked) => linked.stir(),
            None => end.stir(&OwnBell),
        }
        self.socket.mapping.release();
        // Its next holder, or a `close` that is not seen, could not wait for that.
        if loan::ask_back(end) {
            loan::await_returns();
        }
        door::close(self.socket);
        self.note_reason();
    }

    /// Begins to take the connection back to TCP. What is unread in the ring is still read there.
    pub fn leave(&mut self, reason: Reason) {
        match self.linked {
            Some(linked) => {
                linked.leave(reason);
                self.advance(false);
            }
            None if self.end.state() == EndState::Tcp => self.drop_link(reason),
            None => {}
        }
    }
}
