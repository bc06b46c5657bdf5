//! Sending and receiving on an enrolled socket, with TCP's rules for blocking, timeouts and signals.

use std::ffi::c_int;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use libc::{MSG_DONTWAIT, MSG_OOB, MSG_PEEK, MSG_WAITALL, pollfd};
use rustix::io::Errno;
use softib_sdp_link::{Counter, End, EndFlags, Outbound, tcp};

use crate::absence::{self, Moment};
use crate::bell::OwnBell;
use crate::buffers::Buffers;
use crate::guard::{Guard, Wait};
use crate::inflow::Received;
use crate::outflow::Sending;
use crate::readiness::{self, Question};
use crate::sleep::{self, Awaited};
use crate::socket::Socket;
use crate::{Direction, Fd, Result, attachment, counters, offer, options, signals, spin, table};

/// How often a call that may not wait tries again because the link has changed. A peer could keep
/// changing it for ever.
const MOST_RETRIES: u32 = 8;
/// So many empty reads in a row show a program that does not count on being woken.
const POLLING_READS: u32 = 16;

/// Why nothing could be moved.
pub enum Stop {
    Failed(Errno),
    Blocked,
    /// The write waits for the peer's offer. That is short, and a signal only ends the wait.
    Held,
    /// The link has changed during the attempt.
    Changed,
}

impl Stop {
    pub fn of_tcp(error: Errno) -> Self {
        if error == Errno::AGAIN { Self::Blocked } else { Self::Failed(error) }
    }
}

/// One call on one socket.
pub struct Call<'a> {
    pub fd: Fd,
    pub socket: &'a Socket,
    pub end: &'a End,
    pub moment: Moment,
    flags: c_int,
    /// The call must not return before it has moved all, whatever the socket's settings.
    pub insists: bool,
    deadline: Option<Option<Instant>>,
    retries: u32,
    /// The kernel has reported something for the socket since the last attempt.
    is_tcp_stirred: bool,
}

impl<'a> Call<'a> {
    #[inline]
    pub fn new(fd: Fd, socket: &'a Socket, (end, moment): (&'a End, Moment), flags: c_int) -> Self {
        signals::forget_handled();
        let (insists, deadline, retries, is_tcp_stirred) = Default::default();
        Self { fd, socket, end, moment, flags, insists, deadline, retries, is_tcp_stirred }
    }

    #[inline]
    fn may_block(&self) -> bool {
        self.insists || (self.flags & MSG_DONTWAIT == 0 && !self.end.has(EndFlags::NONBLOCKING))
    }

    /// Runs `work` under the end's lock, and gives what to wait for if it can do nothing.
    #[inline]
    fn attempt<R>(
        &mut self,
        work: impl FnOnce(&mut Guard) -> std::result::Result<R, Stop>,
    ) -> (std::result::Result<R, Stop>, Wait) {
        signals::deferring(|| {
            let Some(mut guard) = Guard::new(self.socket, self.end, self.fd) else {
                return (Err(Stop::Blocked), Wait::stalled(self.end));
            };
            if std::mem::take(&mut self.is_tcp_stirred) {
                guard.note_tcp_events(tcp::poll(self.fd));
            }
            match work(&mut guard) {
                Ok(result) => {
                    End::add(&self.end.calls, 1);
                    (Ok(result), guard.wait)
                }
                stop => (stop, guard.finish()),
            }
        })
    }

    /// Before a call gives up or sleeps: asks the kernel for what may have gone past the hooks.
    /// True if that is worth another attempt.
    fn probe_if_due(&mut self, wait: &Wait) -> bool {
        let (end, probed_at) = (self.end, &self.end.probed_at[1]);
        if self.moment.may_have_closed_since(probed_at.load(Relaxed)) {
            end.set_flag(EndFlags::NONBLOCKING, options::is_nonblocking(self.fd));
        } else if !self.moment.may_have_written_since(probed_at.load(Relaxed)) {
            return false;
        }
        probed_at.store(self.moment.now, Relaxed);
        if self.may_block() {
            return false;
        }
        if end.has(EndFlags::BRIDGED) {
            attachment::check();
        }
        self.is_tcp_stirred = wait.sentinels != 0 && tcp::poll(self.fd) & wait.sentinels != 0;
        self.is_tcp_stirred || (end.has(EndFlags::BRIDGED) && !attachment::is_kept(end))
    }

    fn sleep(&mut self, wait: Wait, deadline: Option<Instant>) -> Result<()> {
        let (fd, socket) = (self.fd, self.socket);
        let polled = if wait.hides_tcp { -1 } else { fd };
        let mut fds = [pollfd { fd: polled, events: wait.from_tcp | wait.sentinels, revents: 0 }];
        let outcome =
            sleep::wait(&[Awaited { socket, wait }], &mut fds, wait.from_tcp != 0, deadline, None);
        self.is_tcp_stirred = fds[0].revents & (wait.sentinels | tcp::ENDED) != 0;
        absence::leave();
        self.moment = Moment::enter();
        // Another thread may have closed the descriptor, whose number may be another file's by now.
        if !table::holds(fd, socket) && !socket.retired_as(fd) {
            self.fd = Some(socket.numbers.any()).filter(|other| *other >= 0).ok_or(Errno::BADF)?;
        } else if fds[0].revents & libc::POLLNVAL != 0 {
            return Err(Errno::BADF);
        }
        outcome
    }

    /// Returns when it is worth trying again. `restarts` is false once some bytes have moved.
    fn wait(&mut self, direction: Direction, wait: Wait, restarts: bool) -> Result<()> {
        let has_news = self.probe_if_due(&wait);
        if !self.may_block() {
            self.retries += 1;
            let retries =
                (has_news || wait.watch.has_fired(self.socket)) && self.retries < MOST_RETRIES;
            return if retries { Ok(()) } else { Err(Errno::AGAIN) };
        }
        let timeout = Some(self.end.timeouts[direction as usize].load(Relaxed))
            .filter(|micros| *micros > 0 && !self.insists);
        let deadline = *self
            .deadline
            .get_or_insert_with(|| Instant::now().checked_add(Duration::from_micros(timeout?)));
        if sleep::time_left(deadline) == Some(Duration::ZERO) {
            return Err(Errno::AGAIN);
        }
        let outcome = match signals::was_interrupted() {
            true => Err(Errno::INTR),
            false => self.sleep(wait, deadline),
        };
        match outcome {
            Err(Errno::INTR)
                if (signals::may_restart() && restarts && timeout.is_none()) || self.insists =>
            {
                Ok(())
            }
            outcome => outcome,
        }
    }

    pub fn send(&mut self, mut buffers: Buffers) -> Result<usize> {
        let (end, flags, total) = (self.end, self.flags, buffers.remaining);
        self.socket.mapping.link().inspect(|link| link.own().ring.prepare_post());
        spin::note_cpu(self.socket);
        let outcome = loop {
            let (is_whole, may_block) = (buffers.remaining == total, self.may_block());
            let call = Sending { flags, moment: self.moment, may_block, is_whole };
            let (sent, wait) = self.attempt(|guard| guard.send_some(&mut buffers, call));
            let waited = match sent {
                Ok(()) if buffers.remaining == 0 => break Ok(()),
                Ok(()) => {
                    offer::consider(self.socket, end, self.fd, 0);
                    Ok(())
                }
                Err(Stop::Changed) => Ok(()),
                Err(Stop::Failed(error)) => Err(error),
                Err(Stop::Held) => match self.sleep(wait, None) {
                    Err(Errno::INTR) => {
                        end.held_until.store(0, Relaxed);
                        end.paused_until.store(0, Relaxed);
                        Ok(())
                    }
                    outcome => outcome,
                },
                Err(Stop::Blocked) => {
                    if may_block && wait.watch.outbound.is_some() {
                        counters::count(|statistics| statistics.add(Counter::SendWaits, 1));
                    }
                    self.wait(Direction::Send, wait, is_whole)
                }
            };
            if let Err(error) = waited {
                break Err(error);
            }
        };
        if outcome == Err(Errno::AGAIN) {
            // An edge-triggered epoll must report the room that comes next.
            end.refusals.fetch_add(1, Relaxed);
            signals::deferring(|| end.stir(&OwnBell));
        }
        match (total - buffers.remaining, outcome) {
            (0, Err(error)) => {
                if error == Errno::PIPE && flags & libc::MSG_NOSIGNAL == 0 {
                    // SAFETY: it takes no pointer.
                    unsafe { libc::raise(libc::SIGPIPE) };
                }
                Err(error)
            }
            (sent, _) => Ok(sent),
        }
    }

    /// Gives the count, and the flags for `msg_flags`.
    pub fn receive(&mut self, mut buffers: Buffers) -> Result<(usize, c_int)> {
        let (flags, start) = (self.flags, buffers);
        if flags & MSG_OOB != 0 {
            // Urgent data is never on SDP.
            let count = buffers.receive_over_tcp(self.fd, usize::MAX, flags)?;
            let cut = if start.remaining == 0 { libc::MSG_TRUNC } else { 0 };
            return Ok((count, MSG_OOB | cut));
        }
        let (wants_all, peeks) = (flags & MSG_WAITALL != 0, flags & MSG_PEEK != 0);
        let mut count = 0;
        let outcome = loop {
            if peeks {
                (buffers, count) = (start, 0);
            }
            let (now, may_block) = (self.moment.now, self.may_block());
            let (received, wait) = self.attempt(|guard| {
                guard.refresh();
                if guard.end.has(EndFlags::CONNECTING) {
                    return Err(Stop::Blocked);
                }
                match guard.receive_some(&mut buffers, flags, count > 0, now) {
                    // The FIN may stand for a reset, or the ring may have bytes that TCP never got.
                    Ok(Received::Last)
                        if guard.note_tcp_events(tcp::poll(guard.fd) & tcp::ENDED)
                            || (buffers.remaining == start.remaining && guard.has_salvage()) =>
                    {
                        Ok(Received::Again)
                    }
                    Err(Stop::Blocked) if may_block => {
                        guard.note_awaited();
                        Err(Stop::Blocked)
                    }
                    outcome => outcome,
                }
            });
            count = start.remaining - buffers.remaining;
            let is_short = wants_all && buffers.remaining > 0;
            let waited = match received {
                Ok(Received::Again) if count > 0 && buffers.remaining == 0 => break Ok(()),
                Ok(Received::Again) | Err(Stop::Changed | Stop::Held) => continue,
                Ok(Received::Bytes) if is_short && peeks => self.wait_for_more(),
                Ok(Received::Bytes) if is_short => continue,
                Ok(_) => break Ok(()),
                Err(Stop::Failed(error)) => Err(error),
                Err(Stop::Blocked) if count > 0 && !is_short => break Ok(()),
                Err(Stop::Blocked) => self.wait(Direction::Receive, wait, count == 0),
            };
            if let Err(error) = waited {
                break Err(error);
            }
        };
        self.note_outcome(count == 0 && outcome == Err(Errno::AGAIN));
        if count > 0 { Ok((count, 0)) } else { outcome.map(|()| (0, 0)) }
    }

    #[inline]
    fn note_outcome(&self, was_empty: bool) {
        let empty_reads = &self.socket.empty_reads;
        if was_empty {
            let count = empty_reads.load(Relaxed).clamp(1, POLLING_READS) + 1;
            empty_reads.store(count, Relaxed);
            self.socket.is_awaited.fetch_or(count > POLLING_READS, Relaxed);
            if self.socket.mapping.serial() != 0 {
                counters::count(|statistics| statistics.add(Counter::ReceiveMisses, 1));
            }
        } else if self.flags & MSG_DONTWAIT != 0 || empty_reads.load(Relaxed) > 1 {
            empty_reads.store(1, Relaxed);
        }
    }

    fn ask(&self, wanted: std::ffi::c_short) -> (std::ffi::c_short, Wait) {
        let question = Question { wanted, is_tcp_stirred: true, deadline: Some(Instant::now()) };
        signals::deferring(|| readiness::of(self.socket, self.end, self.fd, question))
    }

    /// For a peek that wants more than is there. TCP cannot say when more than some has come.
    fn wait_for_more(&mut self) -> Result<()> {
        let last = tcp::ENDED | libc::POLLPRI;
        let (events, mut wait) = self.ask(last | libc::POLLIN);
        self.retries += u32::from(events & last != 0);
        if events & last != 0 {
            return if self.retries > 1 { Err(Errno::AGAIN) } else { Ok(()) };
        }
        wait.from_tcp &= !libc::POLLIN;
        wait.look_within(sleep::DEAF_PERIOD);
        self.wait(Direction::Receive, wait, false)
    }

    /// Waits until a write would not block, and says how much it could take.
    pub fn wait_for_room(&mut self) -> Result<usize> {
        const SURE_ON_TCP: usize = 4096;
        loop {
            let (events, wait) = self.ask(libc::POLLOUT);
            if events != 0 {
                let (room, _) = self.attempt(|guard| match guard.linked {
                    Some(linked) if guard.end.outbound() == Outbound::Ring => {
                        Ok(guard.room(linked, 1))
                    }
                    _ => Ok(tcp::info(guard.fd).map_or(0, |info| tcp::room(guard.fd, &info))),
                });
                return Ok((room.unwrap_or(0) as usize).max(SURE_ON_TCP));
            }
            self.wait(Direction::Send, wait, true)?;
        }
    }

    /// What TCP_INQ tells with a read, if it is set.
    #[inline]
    pub fn queue_hint(&mut self) -> Option<c_int> {
        if !self.end.has(EndFlags::TELLS_QUEUE) {
            return None;
        }
        let (available, _) = self.attempt(|guard| {
            // A FIN counts as one, so that the program reads again.
            let has_ended = match guard.linked {
                Some(_)
                    if guard.end.has(EndFlags::PAST_TCP) && !guard.end.has(EndFlags::LEAVING) =>
                {
                    guard.end.has(EndFlags::TCP_ENDED)
                }
                _ => tcp::poll(guard.fd) & tcp::ENDED != 0,
            };
            let available = guard.available();
            let Some(info) = has_ended.then(|| tcp::info(guard.fd)).flatten() else {
                return Ok(available);
            };
            let bytes = guard.end.tcp_bytes[1].load(Relaxed) + tcp::unread(guard.fd);
            let has_fin = info.bytes_received > bytes;
            Ok((available + u64::from(has_fin)).max((info.state == tcp::CLOSED).into()))
        });
        Some(available.unwrap_or(1) as c_int)
    }
}
