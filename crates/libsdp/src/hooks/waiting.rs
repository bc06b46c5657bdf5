//! `poll`, `select` and epoll.

use std::ffi::c_int;
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use libc::{epoll_event, fd_set, nfds_t, pollfd, sigset_t, timespec, timeval};
use rustix::io::Errno;

use super::{from_c, to_c};
use crate::absence::Moment;
use crate::epoll::{Epoll, OWES_KERNEL};
use crate::polling::{Ours, Sets};
use crate::table::{self, Entry};
use crate::{Fd, Result, attachment, errno, signals, sleep};

/// The outer `None` is for a value that the kernel refuses, and the inner for "for ever".
type Timeout = Option<Option<Duration>>;

fn from_milliseconds(milliseconds: c_int) -> Timeout {
    Some(u64::try_from(milliseconds).ok().map(Duration::from_millis))
}

fn from_timespec(time: Option<&timespec>) -> Timeout {
    let Some(time) = time else { return Some(None) };
    let nanoseconds =
        u32::try_from(time.tv_nsec).ok().filter(|nanoseconds| *nanoseconds < 1_000_000_000)?;
    Some(Some(Duration::new(time.tv_sec.try_into().ok()?, nanoseconds)))
}

/// # Safety
/// As for `ppoll`.
#[inline]
unsafe fn poll_any(
    fds: *mut pollfd,
    count: nfds_t,
    timeout: Timeout,
    mask: *const sigset_t,
    next: impl FnOnce() -> c_int,
) -> c_int {
    const MOST: nfds_t = 1 << 24;
    // Our own calls, and one that is so wrong that it must not be followed.
    let Some(timeout) =
        timeout.filter(|_| !fds.is_null() && count < MOST && !signals::is_deferring())
    else {
        return next();
    };
    // SAFETY: the caller's promise.
    let (fds, mask) =
        unsafe { (std::slice::from_raw_parts_mut(fds, count as usize), mask.as_ref()) };
    match Ours::among(fds, timeout != Some(Duration::ZERO)) {
        Some(ours) => to_c(|| ours.poll(fds, timeout, mask)) as c_int,
        None => next(),
    }
}

/// `None` if the kernel can answer alone.
fn select_any(mut sets: Sets, timeout: Timeout, mask: Option<&sigset_t>) -> Option<c_int> {
    let timeout = timeout.filter(|_| sets.has_any_of_ours())?;
    let (mut fds, deadline) =
        (sets.polled(), timeout.and_then(|timeout| Instant::now().checked_add(timeout)));
    let among = |fds: &[pollfd]| Ours::among(fds, timeout != Some(Duration::ZERO));
    let mut first = Some(among(&fds)?);
    let select = || loop {
        let ours = first.take().or_else(|| among(&fds)).unwrap_or_default();
        let polled = ours.poll(&mut fds, sleep::time_left(deadline), mask)?;
        let ready = Sets::count_ready(&fds)?;
        if ready > 0 || polled == 0 {
            sets.answer(&fds);
            return Ok(ready);
        }
        fds.retain(|polled| polled.revents == 0);
    };
    Some(to_c(select) as c_int)
}

fn kernel_wait(
    fd: Fd,
    out: &mut [epoll_event],
    timeout: Option<Duration>,
    mask: *const sigset_t,
) -> Result<usize> {
    type Wait<T> = unsafe extern "C" fn(Fd, *mut epoll_event, c_int, T, *const sigset_t) -> c_int;
    let (events, room) = (out.as_mut_ptr(), out.len() as c_int);
    // Whole milliseconds are the rule, and the rest of one that has begun does not matter.
    let is_short =
        timeout.is_some_and(|timeout| !timeout.is_zero() && timeout < Duration::from_micros(900));
    if let Some((wait, timeout)) =
        is_short.then(|| next!(epoll_pwait2 as Wait<*const timespec>).zip(timeout)).flatten()
    {
        // SAFETY: the events have that room, and the mask is the program's.
        match from_c(unsafe { wait(fd, events, room, &sleep::timespec(timeout), mask) } as isize) {
            Err(Errno::NOSYS | Errno::PERM) => {}
            outcome => return outcome,
        }
    }
    let milliseconds = timeout.map_or(-1, |timeout| {
        timeout.as_nanos().div_ceil(1_000_000).min(c_int::MAX as u128) as c_int
    });
    // SAFETY: as above.
    from_c(unsafe {
        next!(epoll_pwait as Wait<c_int>).ok_or(Errno::NOSYS)?(fd, events, room, milliseconds, mask)
    } as isize)
}

/// # Safety
/// As for `epoll_pwait`.
#[inline]
unsafe fn wait_any(
    fd: Fd,
    out: *mut epoll_event,
    room: c_int,
    timeout: Timeout,
    mask: *const sigset_t,
    next: impl FnOnce() -> c_int,
) -> c_int {
    let Some((epoll, timeout)) =
        table::epoll(fd).zip(timeout).filter(|_| !out.is_null() && room > 0)
    else {
        return next();
    };
    // SAFETY: the caller's promise.
    let out = unsafe { std::slice::from_raw_parts_mut(out, room as usize) };
    to_c(|| {
        epoll.wait(out, timeout, !mask.is_null(), &|out, timeout| {
            kernel_wait(fd, out, timeout, mask)
        })
    }) as c_int
}

fn created(fd: Fd) -> Fd {
    if fd >= 0 && !attachment::is_refused() {
        table::with(|table| table.set(fd, Some(Entry::Epoll(Epoll::new()))));
    }
    fd
}

/// For an instance that was inherited or passed.
#[cold]
fn discover(fd: Fd) -> Option<std::sync::Arc<Epoll>> {
    let target = rustix::fs::readlink(format!("/proc/thread-self/fd/{fd}"), Vec::new()).ok()?;
    (target.to_bytes() == b"anon_inode:[eventpoll]").then(|| table::epoll(created(fd)))?
}

hooks!(
    #[also(__poll)]
    fn poll(next: Next, fds: *mut pollfd, count: nfds_t, timeout: c_int) -> c_int {
        poll_any(fds, count, from_milliseconds(timeout), ptr::null(), next)
    }

    fn ppoll(
        next: Next,
        fds: *mut pollfd,
        count: nfds_t,
        timeout: *const timespec,
        mask: *const sigset_t,
    ) -> c_int {
        poll_any(fds, count, from_timespec(timeout.as_ref()), mask, next)
    }

    fn __poll_chk(
        next: Next,
        fds: *mut pollfd,
        count: nfds_t,
        timeout: c_int,
        room: usize,
    ) -> c_int {
        if room / size_of::<pollfd>() < count as usize { next() } else { poll(fds, count, timeout) }
    }

    fn __ppoll_chk(
        next: Next,
        fds: *mut pollfd,
        count: nfds_t,
        timeout: *const timespec,
        mask: *const sigset_t,
        room: usize,
    ) -> c_int {
        if room / size_of::<pollfd>() < count as usize {
            next()
        } else {
            ppoll(fds, count, timeout, mask)
        }
    }

    #[also(__select)]
    fn select(
        next: Next,
        count: c_int,
        read: *mut fd_set,
        write: *mut fd_set,
        except: *mut fd_set,
        timeout: *mut timeval,
    ) -> c_int {
        let duration = |time: &timeval| {
            Duration::from_secs(time.tv_sec.try_into().ok()?)
                .checked_add(Duration::from_micros(time.tv_usec.try_into().ok()?))
        };
        let (given, start) =
            (timeout.as_ref().map_or(Some(None), |time| duration(time).map(Some)), Instant::now());
        let Some(result) = select_any(Sets::new(count, [read, write, except]), given, None) else {
            return next();
        };
        if let Some(left) =
            given.flatten().map(|given| sleep::timespec(given.saturating_sub(start.elapsed())))
        {
            *timeout = timeval { tv_sec: left.tv_sec, tv_usec: left.tv_nsec / 1000 };
        }
        result
    }

    fn pselect(
        next: Next,
        count: c_int,
        read: *mut fd_set,
        write: *mut fd_set,
        except: *mut fd_set,
        timeout: *const timespec,
        mask: *const sigset_t,
    ) -> c_int {
        select_any(
            Sets::new(count, [read, write, except]),
            from_timespec(timeout.as_ref()),
            mask.as_ref(),
        )
        .unwrap_or_else(next)
    }

    #[also(epoll_create1)]
    fn epoll_create(next: Next, argument: c_int) -> Fd {
        created(next())
    }

    fn epoll_ctl(
        next: Next,
        fd: Fd,
        operation: c_int,
        target: Fd,
        event: *mut epoll_event,
    ) -> c_int {
        if OWES_KERNEL.load(Relaxed) {
            table::epoll(fd).inspect(|epoll| epoll.note_used());
        }
        let Some(entry) = table::get(target) else { return next() };
        if let Entry::Socket(socket) = &entry
            && socket.enrolled().is_some()
            && !socket.confirm(target, Moment::enter())
        {
            return next();
        }
        let given = match operation {
            libc::EPOLL_CTL_DEL => Some(epoll_event { events: 0, u64: 0 }),
            _ => event.as_ref().copied(),
        };
        match (table::epoll(fd).or_else(|| discover(fd)).zip(given), entry) {
            (Some((epoll, event)), Entry::Socket(socket)) => {
                to_c(|| epoll.control(operation, target, &socket, event).map(|()| 0)) as c_int
            }
            (Some((epoll, _)), Entry::Epoll(inner)) => {
                let result = next();
                if result == 0 {
                    errno::preserved(|| epoll.nest(&inner, operation != libc::EPOLL_CTL_DEL));
                }
                result
            }
            _ => next(),
        }
    }

    fn epoll_wait(next: Next, fd: Fd, out: *mut epoll_event, room: c_int, timeout: c_int) -> c_int {
        wait_any(fd, out, room, from_milliseconds(timeout), ptr::null(), next)
    }

    fn epoll_pwait(
        next: Next,
        fd: Fd,
        out: *mut epoll_event,
        room: c_int,
        timeout: c_int,
        mask: *const sigset_t,
    ) -> c_int {
        wait_any(fd, out, room, from_milliseconds(timeout), mask, next)
    }

    fn epoll_pwait2(
        next: Next,
        fd: Fd,
        out: *mut epoll_event,
        room: c_int,
        timeout: *const timespec,
        mask: *const sigset_t,
    ) -> c_int {
        wait_any(fd, out, room, from_timespec(timeout.as_ref()), mask, next)
    }
);
