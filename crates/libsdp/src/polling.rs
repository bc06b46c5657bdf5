//! `poll` and `select` over descriptors of which some are enrolled.

use std::ffi::{c_int, c_ulong};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use libc::{POLLERR, POLLHUP, POLLNVAL, POLLPRI, fd_set, pollfd, sigset_t};
use rustix::io::Errno;
use softib_sdp_link::tcp;

use crate::absence::{self, Moment};
use crate::attachment::Attachment;
use crate::epoll::Epoll;
use crate::readiness::{self, Question, READABLE, UNASKED, WRITABLE};
use crate::sleep::{self, Awaited};
use crate::socket::{Phase, Socket};
use crate::table::{self, Entry};
use crate::{Fd, Result, signals};

/// What a call has of ours.
#[derive(Default)]
pub struct Ours {
    /// Each with its place among the descriptors.
    sockets: Vec<(usize, Arc<Socket>)>,
    epolls: Vec<(usize, Arc<Epoll>)>,
}

impl Ours {
    /// `None` if the kernel can answer alone.
    pub fn among(fds: &[pollfd], may_wait: bool) -> Option<Self> {
        let (mut ours, mut moment) = (Self::default(), None);
        for (index, polled) in fds.iter().enumerate() {
            match table::get(polled.fd) {
                Some(Entry::Socket(socket)) => {
                    Attachment::follow_parent();
                    // Some wait through libc only for their `connect`.
                    if polled.events & READABLE != 0 || socket.has_carried() {
                        socket.is_awaited.store(true, Relaxed);
                    }
                    // Another thread could move it while we sleep in the kernel.
                    if may_wait
                        && socket.phase() == Phase::Fresh
                        && !softib_shm::is_single_threaded()
                    {
                        table::with(|table| socket.enrol_or_pin(table));
                    }
                    if socket.enrolled().is_some() {
                        moment.get_or_insert_with(Moment::enter);
                        ours.sockets.push((index, socket));
                    }
                }
                Some(Entry::Epoll(epoll)) => {
                    epoll.expose();
                    ours.epolls.push((index, epoll));
                }
                Some(Entry::Ring(_)) | None => {}
            }
        }
        if let Some(moment) = moment {
            ours.sockets.retain(|(index, socket)| socket.confirm(fds[*index].fd, moment));
        }
        (!ours.sockets.is_empty() || !ours.epolls.is_empty()).then_some(ours)
    }

    pub fn poll(
        self,
        fds: &mut [pollfd],
        timeout: Option<Duration>,
        mask: Option<&sigset_t>,
    ) -> Result<usize> {
        signals::forget_handled();
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        let mut kernel: Vec<_> = fds.iter().map(|fd| pollfd { revents: 0, ..*fd }).collect();
        let (mut ends, mut has_asked_kernel) = (Vec::with_capacity(self.sockets.len()), false);
        let count = loop {
            for (index, epoll) in &self.epolls {
                let polled = &mut kernel[*index];
                if polled.revents & READABLE == 0 {
                    epoll.reflect();
                } else if !epoll.has_event() {
                    polled.revents &= !READABLE;
                }
            }
            fds.iter_mut().zip(&kernel).for_each(|(fd, polled)| fd.revents = polled.revents);
            ends.clear();
            let mut has_foreign = self.sockets.len() < fds.len();
            for (index, socket) in &self.sockets {
                let (fd, polled) = (&mut fds[*index], &mut kernel[*index]);
                let is_open = socket.numbers.any() >= 0 && polled.revents & POLLNVAL == 0;
                let Some(end) = socket.enrolled().filter(|_| is_open) else {
                    (polled.fd, polled.events, has_foreign) = (fd.fd, fd.events, true);
                    fd.revents = tcp::poll(fd.fd) & (fd.events | UNASKED);
                    continue;
                };
                let question =
                    Question { wanted: fd.events, is_tcp_stirred: polled.revents != 0, deadline };
                let (events, wait) =
                    signals::deferring(|| readiness::of(socket, end, fd.fd, question));
                (fd.revents, polled.events) = (events, wait.from_tcp | wait.sentinels);
                polled.fd = if wait.hides_tcp { -1 } else { fd.fd };
                has_foreign |= wait.from_tcp & !libc::POLLRDHUP != 0;
                ends.push(Awaited { socket, wait });
            }
            let count = fds.iter().filter(|fd| fd.revents != 0).count();
            let is_over = count > 0 || sleep::time_left(deadline) == Some(Duration::ZERO);
            if is_over && has_asked_kernel {
                break count;
            }
            kernel.iter_mut().for_each(|polled| polled.revents = 0);
            if !has_asked_kernel {
                match sleep::kernel_poll(
                    &mut kernel,
                    Some(Duration::ZERO),
                    mask.filter(|_| count == 0),
                ) {
                    Ok(0) if is_over => break count,
                    Ok(0) => sleep::wait(&ends, &mut kernel, has_foreign, deadline, mask)?,
                    Err(Errno::INTR) if count > 0 => break count,
                    outcome => drop(outcome?),
                }
            } else if signals::was_interrupted() {
                return Err(Errno::INTR);
            } else {
                sleep::wait(&ends, &mut kernel, has_foreign, deadline, mask)?;
            }
            has_asked_kernel = true;
        };
        for (_, socket) in self.sockets.iter().filter(|(index, _)| fds[*index].revents != 0) {
            if signals::deferring(|| !socket.watchers.lock().is_empty()) {
                table::with(|_| socket.each_watcher(Epoll::note_ready));
            }
        }
        if kernel.iter().any(|polled| polled.revents != 0) {
            absence::note_other_event();
        }
        absence::leave();
        Ok(count)
    }
}

/// `select`'s three sets, which may be longer or shorter than `fd_set`.
pub struct Sets {
    sets: [*mut c_ulong; 3],
    count: c_int,
}

const BITS: c_int = c_ulong::BITS as c_int;
/// For each set: what is asked, and what counts as ready.
const EVENTS: [(i16, i16); 3] =
    [(READABLE, READABLE | POLLHUP | POLLERR), (WRITABLE, WRITABLE | POLLERR), (POLLPRI, POLLPRI)];

impl Sets {
    /// # Safety
    /// Each set is null or has `count` bits, for as long as this is used.
    pub unsafe fn new(count: c_int, sets: [*mut fd_set; 3]) -> Self {
        Self { sets: sets.map(<*mut fd_set>::cast), count }
    }

    fn has(&self, set: usize, fd: Fd) -> bool {
        // SAFETY: the promise of `new`; callers stay below the count.
        !self.sets[set].is_null()
            && unsafe { *self.sets[set].add((fd / BITS) as usize) } >> (fd % BITS) & 1 != 0
    }

    pub fn has_any_of_ours(&self) -> bool {
        table::numbers_from(0)
            .take_while(|fd| *fd < self.count)
            .any(|fd| (0..3).any(|set| self.has(set, fd)))
    }

    /// Some programs give a count far beyond their sets, which the kernel cuts to the descriptors it has.
    pub fn polled(&mut self) -> Vec<pollfd> {
        let highest = table::numbers_from(0).last().unwrap_or(0);
        if self.count > (highest + 1).max(libc::FD_SETSIZE as c_int) {
            self.count = self.count.min(descriptor_table_size().max(highest + 1));
        }
        let events =
            |fd| (0..3).filter(|set| self.has(*set, fd)).fold(0, |all, set| all | EVENTS[set].0);
        (0..self.count)
            .map(|fd| pollfd { fd, events: events(fd), revents: 0 })
            .filter(|polled| polled.events != 0)
            .collect()
    }

    /// How many bits the answer has. `poll` also returns for hang-ups that `select` does not report.
    pub fn count_ready(fds: &[pollfd]) -> Result<usize> {
        if fds.iter().any(|fd| fd.revents & POLLNVAL != 0) {
            return Err(Errno::BADF);
        }
        Ok(fds.iter().map(|fd| (0..3).filter(|set| Self::is_ready(*set, fd)).count()).sum())
    }

    fn is_ready(set: usize, fd: &pollfd) -> bool {
        fd.events & EVENTS[set].0 != 0 && fd.revents & EVENTS[set].1 != 0
    }

    pub fn answer(&self, fds: &[pollfd]) {
        for (set, words) in self.sets.into_iter().enumerate().filter(|(_, words)| !words.is_null())
        {
            // SAFETY: the promise of `new`.
            let words = unsafe {
                std::slice::from_raw_parts_mut(
                    words,
                    (self.count as u32).div_ceil(BITS as u32) as usize,
                )
            };
            words.fill(0);
            fds.iter()
                .filter(|fd| Self::is_ready(set, fd))
                .for_each(|fd| words[(fd.fd / BITS) as usize] |= 1 << (fd.fd % BITS));
        }
    }
}

fn descriptor_table_size() -> c_int {
    let status = std::fs::read_to_string("/proc/thread-self/status").unwrap_or_default();
    status
        .lines()
        .find_map(|line| line.strip_prefix("FDSize:")?.trim().parse().ok())
        .unwrap_or(c_int::MAX)
}
