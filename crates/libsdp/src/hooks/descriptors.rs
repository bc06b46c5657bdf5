//! Closing and duplicating, and giving a descriptor to stdio.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use softib_preload::descriptors as guarded;
use softib_sdp_link::{Reason, flag};

use crate::escape::{Unread, escape, escape_descriptor};
use crate::socket::Socket;
use crate::table;
use crate::{Fd, errno, signals, vfork};

/// Whether that was the socket's last descriptor only the kernel knows. The peer asks it, and the
/// daemon looks.
fn after_closing(socket: Arc<Socket>) {
    let Some(handle) = socket.handle() else { return };
    signals::deferring(|| {
        if !handle.is_live() {
            return;
        }
        if socket.numbers.any() >= 0 {
            // A thread that sleeps on the closed number goes on with another.
            handle.stir();
        } else if handle.end.keeper.load(Relaxed) != 0 {
            let _ = handle.end.keeper.compare_exchange(std::process::id(), 0, Relaxed, Relaxed);
        }
        if let Some(peer) = handle.peer() {
            peer.end.set_flag(flag::NUDGED, true);
            peer.stir();
        }
        handle.region.alert_daemon();
    });
}

/// The table goes first: once a number is closed, another thread may be given it.
fn closing<R>(numbers: RangeInclusive<Fd>, close: impl FnOnce() -> R) -> R {
    if vfork::is_child() {
        return close();
    }
    let mut sockets = Vec::new();
    table::with(|table| {
        for fd in table::numbers_from(*numbers.start())
            .take_while(|fd| fd <= numbers.end())
            .take(numbers.size_hint().0)
        {
            sockets.extend(table::socket(fd).filter(|socket| socket.handle().is_some()));
            table.set(fd, None);
        }
    });
    let result = close();
    errno::preserved(|| sockets.into_iter().for_each(after_closing));
    result
}

/// # Safety
/// `stream` is null or open.
unsafe fn closing_stream<R>(stream: *mut libc::FILE, close: impl FnOnce() -> R) -> R {
    // SAFETY: the caller's promise.
    let number = || unsafe { libc::fileno(stream) };
    let fd = if stream.is_null() { -1 } else { errno::preserved(number) };
    if table::has(fd) { closing(fd..=fd, close) } else { close() }
}

/// Runs a call that returns a copy of `source`, under a new number or in place of `target`.
pub fn duplicating(source: Fd, target: Option<Fd>, duplicate: impl FnOnce() -> Fd) -> Fd {
    if !(table::has(source) || target.is_some_and(table::has))
        || target == Some(source)
        || signals::is_deferring()
    {
        return duplicate();
    }
    if vfork::is_child() {
        return vfork::handing_on(source, target, duplicate);
    }
    let (copy, replaced) = table::with(|table| {
        let (entry, replaced) = (table::get(source), target.and_then(table::socket));
        let copy = duplicate();
        errno::preserved(|| table.set(copy, entry));
        (copy, replaced)
    });
    errno::preserved(|| {
        replaced.filter(|_| copy >= 0).into_iter().for_each(after_closing);
        let Some(socket) = table::socket(copy) else { return };
        table::with(|table| {
            socket.set_inherited(table, false);
            match copy {
                libc::STDIN_FILENO => escape(table, &socket, Reason::Stdio, Unread::Relay),
                // stdio only writes to these.
                ..=libc::STDERR_FILENO => escape(table, &socket, Reason::Stdio, Unread::Leave),
                _ => {}
            }
        });
    });
    copy
}

hooks!(
    #[also(__close)]
    fn close(_next: Next, fd: Fd) -> c_int {
        match table::has(fd) {
            true => closing(fd..=fd, || guarded::close(fd)),
            false => guarded::close(fd),
        }
    }

    fn close_range(_next: Next, first: c_uint, last: c_uint, flags: c_int) -> c_int {
        let close = || guarded::close_range(first, last, flags);
        let [from, to] = [first, last].map(|number| number.min(Fd::MAX as c_uint) as Fd);
        if flags as c_uint & !libc::CLOSE_RANGE_UNSHARE == 0 && first <= last {
            closing(from..=to, close)
        } else {
            close()
        }
    }

    fn dup(next: Next, fd: Fd) -> Fd {
        duplicating(fd, None, next)
    }

    #[also(__dup2)]
    fn dup2(_next: Next, source: Fd, target: Fd) -> Fd {
        duplicating(source, Some(target), || guarded::dup2(source, target))
    }

    fn dup3(_next: Next, source: Fd, target: Fd, flags: c_int) -> Fd {
        duplicating(source, Some(target), || guarded::dup3(source, target, flags))
    }

    fn fdopen(next: Next, fd: Fd, mode: *const c_char) -> *mut c_void {
        escape_descriptor(fd, Reason::Stdio);
        // `fclose` closes it where no hook sees it.
        if table::has(fd) { closing(fd..=fd, next) } else { next() }
    }

    // `dup2` may have put a socket under the stream.
    fn fclose(next: Next, stream: *mut libc::FILE) -> c_int {
        closing_stream(stream, next)
    }

    #[also(freopen64)]
    fn freopen(
        next: Next,
        path: *const c_char,
        mode: *const c_char,
        stream: *mut libc::FILE,
    ) -> *mut c_void {
        closing_stream(stream, next)
    }
);

/// # Safety
/// As for libc's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn closefrom(first: Fd) {
    // SAFETY: the caller's promise.
    closing(first.max(0)..=Fd::MAX, || unsafe { guarded::closefrom(first) });
}
