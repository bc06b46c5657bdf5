//! Sending and receiving on an enrolled socket, with TCP's rules for blocking, timeouts and signals.

use std::ffi::{c_int, c_short};
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use libc::{MSG_DONTWAIT, MSG_OOB, MSG_PEEK, MSG_WAITALL, pollfd};
use rustix::io::Errno;
use softib_sdp_link::{Counter, Guard, Handle, Interest, Watch, flag};

use crate::buffers::Buffers;
use crate::inflow::{self, Received};
use crate::outflow::{self, Stop, note_tcp_events, probe_if_due};
use crate::sleep::{self, Awaited};
use crate::socket::Socket;
use crate::{Fd, Result, greeting, readiness, signals, spin, table, tcp};

/// One call on one socket.
pub struct Call<'a> {
    pub fd: Fd,
    pub socket: &'a Socket,
    pub handle: Handle<'static>,
    flags: c_int,
    /// The call must not return before it has moved all, whatever the socket's settings.
    pub insists: bool,
    deadline: Option<Option<Instant>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    Receive,
    Send,
}

impl<'a> Call<'a> {
    #[inline]
    pub fn new(fd: Fd, socket: &'a Socket, handle: Handle<'static>, flags: c_int) -> Self {
        signals::forget_handled();
        Self { fd, socket, handle, flags, insists: false, deadline: None }
    }

    #[inline]
    fn may_block(&self) -> bool {
        self.insists || (self.flags & MSG_DONTWAIT == 0 && !self.handle.end.has(flag::NONBLOCKING))
    }

    #[inline]
    fn await_connection(&self) -> Result<()> {
        match greeting::is_pending(self.fd, self.handle) {
            true if !self.may_block() => return Err(Errno::AGAIN),
            true => greeting::finish(self.fd, self.handle),
            false => {}
        }
        Ok(())
    }

    /// Runs `work` under the end's lock. EBADF means that another thread has closed the socket.
    #[inline]
    fn attempt<R>(&self, work: impl FnOnce(&mut Guard) -> R) -> Result<(R, Watch)> {
        signals::deferring(|| {
            let watch = self.handle.begin_watch();
            let mut guard = self.handle.lock().ok_or(Errno::BADF)?;
            Ok((work(&mut guard), guard.finish_watch(watch)))
        })
    }

    /// The same for a step that can wait, and does so if the lock's holder is stopped.
    #[inline]
    fn step<R>(
        &self,
        work: impl FnOnce(&mut Guard) -> std::result::Result<R, Stop>,
    ) -> Result<(std::result::Result<R, Stop>, Watch)> {
        signals::deferring(|| {
            let watch = self.handle.begin_watch();
            let Ok(guard) = self.handle.lock_unless_stalled() else {
                return Ok((Err(Stop::Blocked(libc::POLLRDHUP)), watch));
            };
            let mut guard = guard.ok_or(Errno::BADF)?;
            Ok((work(&mut guard), guard.finish_watch(watch)))
        })
    }

    /// Returns when it is worth trying again. `restarts` is false once some bytes have moved.
    fn wait(
        &mut self,
        direction: Direction,
        watch: Watch,
        from_tcp: c_short,
        restarts: bool,
    ) -> Result<()> {
        let (handle, fd) = (self.handle, self.fd);
        // The watch knows nothing of what happened before this call.
        if signals::deferring(|| outflow::reset_if_broken(fd, handle)) {
            return Ok(());
        }
        if !self.may_block() {
            let changed = signals::deferring(|| probe_if_due(fd, handle));
            return if changed || watch.has_fired() { Ok(()) } else { Err(Errno::AGAIN) };
        }
        let timeout = Some(handle.end.timeouts[direction as usize].load(Relaxed))
            .filter(|micros| *micros > 0 && !self.insists);
        let deadline = *self
            .deadline
            .get_or_insert_with(|| Instant::now().checked_add(Duration::from_micros(timeout?)));
        if sleep::time_left(deadline) == Some(Duration::ZERO) {
            return Err(Errno::AGAIN);
        }
        let has_ended = handle.end.has(flag::TCP_ENDED) || handle.end.link().is_none();
        let events = from_tcp | if has_ended { 0 } else { libc::POLLRDHUP };
        let polled = if handle.is_draining() { -1 } else { fd };
        let mut fds = [pollfd { fd: polled, events, revents: 0 }; 2];
        let interest = Interest::of(direction == Direction::Receive, direction == Direction::Send);
        let on_tcp = from_tcp & !libc::POLLRDHUP != 0 || !watch.is_linked();
        match sleep::wait(&[Awaited { handle, watch, interest }], &mut fds, on_tcp, deadline, None)
        {
            Err(Errno::INTR)
                if (signals::may_restart() && restarts && timeout.is_none()) || self.insists => {}
            outcome => outcome?,
        }
        // Another thread may have closed the descriptor, whose number may be another file's by now.
        match self.socket.numbers.any() {
            ..0 if !handle.end.has(flag::NATIVE) => return Err(Errno::BADF),
            other @ 0.. if !table::holds(fd, self.socket) => {
                self.fd = other;
                return Ok(());
            }
            _ => {}
        }
        signals::deferring(|| {
            if !note_tcp_events(fd, handle, fds[0].revents)
                && handle.end.has(flag::NUDGED | flag::BROKEN)
            {
                probe_if_due(fd, handle);
            }
        });
        Ok(())
    }

    pub fn send(&mut self, mut buffers: Buffers) -> Result<usize> {
        self.await_connection()?;
        let (handle, flags, total) = (self.handle, self.flags, buffers.remaining);
        signals::deferring(|| probe_if_due(self.fd, handle));
        spin::note_cpu(handle);
        let (mut is_first, mut has_assisted) = (true, false);
        let outcome = loop {
            let is_whole = buffers.remaining == total;
            let first =
                std::mem::take(&mut is_first) || (is_whole && handle.end.has(flag::TCP_ENDED));
            let allowance = self.socket.tcp_allowance(handle, total - buffers.remaining);
            let (sent, watch) = self.step(|guard| {
                outflow::send_some(self.fd, guard, &mut buffers, flags, allowance, first)
            })?;
            match sent {
                Ok(_) if buffers.remaining == 0 => break Ok(()),
                Ok(_) => has_assisted = false,
                Err(Stop::Failed(error)) => break Err(error),
                Err(Stop::Blocked(_))
                    if !has_assisted && signals::deferring(|| handle.assist_peer()) =>
                {
                    has_assisted = true
                }
                Err(Stop::Blocked(from_tcp)) => {
                    has_assisted = false;
                    if self.may_block() && watch.is_linked() {
                        self.attempt(|guard| {
                            guard
                                .session
                                .as_ref()
                                .inspect(|session| session.count(Counter::SendWaits, 1))
                                .is_some()
                        })?;
                    }
                    if let Err(error) = self.wait(Direction::Send, watch, from_tcp, is_whole) {
                        break Err(error);
                    }
                }
            }
        };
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
        self.await_connection()?;
        let (handle, flags, start) = (self.handle, self.flags, buffers);
        if flags & MSG_OOB != 0 {
            let (urgent, _) = self.attempt(|guard| {
                inflow::receive_urgent(guard, &mut buffers, flags & MSG_PEEK != 0)
            })?;
            let count =
                urgent.map_or_else(|| buffers.receive_over_tcp(self.fd, usize::MAX, flags), Ok)?;
            return Ok((
                count,
                if start.remaining == 0 { MSG_OOB | libc::MSG_TRUNC } else { MSG_OOB },
            ));
        }
        let (wants_all, peeks) = (flags & MSG_WAITALL != 0, flags & MSG_PEEK != 0);
        let mut count = 0;
        let outcome = loop {
            if peeks {
                (buffers, count) = (start, 0);
            }
            let mut peer_owes = false;
            let (received, watch) = self.step(|guard| {
                let received = inflow::receive_some(self.fd, guard, &mut buffers, flags, count > 0);
                peer_owes = guard.session.as_ref().is_some_and(|session| session.peer_owes());
                received
            })?;
            count = start.remaining - buffers.remaining;
            let waited = match (received, peer_owes) {
                (Ok(Received::Again), _) => continue,
                (Ok(Received::Bytes(_)), _) if wants_all && buffers.remaining > 0 && peeks => {
                    self.wait_for_more(watch)
                }
                (Ok(Received::Bytes(_)), _) if wants_all && buffers.remaining > 0 => continue,
                // The FIN may stand for a reset, if the peer has left bytes unread. Another
                // thread may have seen it first.
                (Ok(Received::Last(0)), _)
                    if count == 0 && (self.has_just_ended() || watch.has_fired()) =>
                {
                    continue;
                }
                (Ok(_), _) => break Ok(()),
                (Err(Stop::Failed(error)), _) => break Err(error),
                (Err(Stop::Blocked(_)), true)
                    if signals::deferring(|| handle.assist_peer()) && watch.has_fired() =>
                {
                    continue;
                }
                (Err(Stop::Blocked(from_tcp)), _) => {
                    self.wait(Direction::Receive, watch, from_tcp, count == 0)
                }
            };
            if let Err(error) = waited {
                break Err(error);
            }
        };
        if count > 0 { Ok((count, 0)) } else { outcome.map(|()| (0, 0)) }
    }

    #[cold]
    fn has_just_ended(&self) -> bool {
        signals::deferring(|| note_tcp_events(self.fd, self.handle, tcp::poll(self.fd)))
    }

    /// For a peek that wants more than is there. TCP cannot say when more than some has come.
    fn wait_for_more(&mut self, watch: Watch) -> Result<()> {
        let end = libc::POLLRDHUP | libc::POLLPRI;
        let ready =
            signals::deferring(|| readiness::of(self.fd, self.handle, end | libc::POLLIN, true));
        if ready.events & (tcp::ENDED | end) != 0 && !watch.has_fired() {
            return Err(Errno::AGAIN);
        }
        if ready.from_tcp & libc::POLLIN == 0 {
            return self.wait(Direction::Receive, watch, 0, false);
        }
        let timeout = Duration::from_micros(self.handle.end.timeouts[0].load(Relaxed));
        let deadline = *self.deadline.get_or_insert_with(|| {
            Instant::now().checked_add(timeout).filter(|_| !timeout.is_zero())
        });
        if !self.may_block() || sleep::time_left(deadline) == Some(Duration::ZERO) {
            return Err(Errno::AGAIN);
        }
        sleep::kernel_poll(&mut [], Some(sleep::DEAF_PERIOD), None).map(drop)
    }

    /// Waits until a write would not block, and says how much it could take.
    pub fn wait_for_room(&mut self) -> Result<usize> {
        const SURE_ON_TCP: usize = 4096;
        loop {
            let ready =
                signals::deferring(|| readiness::of(self.fd, self.handle, libc::POLLOUT, false));
            if ready.events != 0 {
                let room = |guard: &mut Guard| {
                    outflow::sdp_route(self.fd, guard).map(|session| session.stream().send_room())
                };
                return Ok(self.attempt(room)?.0.unwrap_or(0).max(SURE_ON_TCP));
            }
            self.wait(Direction::Send, ready.watch, ready.from_tcp, true)?;
        }
    }
}
