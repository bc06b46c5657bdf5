//! Closing and duplicating, and giving a descriptor to stdio.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::ops::RangeInclusive;

use softib_preload::descriptors as guarded;
use softib_sdp_link::{EndFlags, Reason};

use crate::absence::Moment;
use crate::escape::{escape, escape_descriptor};
use crate::socket::Socket;
use crate::{Fd, closing, errno, notes, signals, table, vfork};

fn is_registered(socket: &Socket, fd: Fd) -> bool {
    let mut is_registered = false;
    table::with(|_| socket.each_watcher(|epoll, key| is_registered |= key == fd && epoll.has(key)));
    is_registered
}

/// While `fd` is still open.
fn before_closing(fd: Fd) {
    let Some(socket) = table::socket(fd) else { return };
    let has_copies = socket.has_copies(fd);
    // An epoll entry lasts for as long as any copy, and nobody could change it any more.
    if (has_copies || socket.may_be_elsewhere()) && is_registered(&socket, fd) {
        escape(std::slice::from_ref(&socket), Reason::Orphaned);
        // The link outlasts that if its ring has bytes that TCP cannot be given.
        table::with(|_| {
            socket.each_watcher(|epoll, key| {
                if key == fd {
                    epoll.leave_to_kernel(key, &socket);
                }
            });
        });
    }
    if !has_copies
        && socket
            .enrolled()
            .is_some_and(|end| end.has(EndFlags::HAS_LINKED) || socket.mapping.serial() != 0)
        && socket.confirm(fd, Moment::enter())
    {
        errno::preserved(|| closing::before_close(&socket, fd));
    }
}

/// The table goes first: once a number is closed, another thread may be given it.
fn closing<R>(numbers: RangeInclusive<Fd>, close: impl FnOnce() -> R) -> R {
    if vfork::is_child() || signals::is_deferring() {
        return close();
    }
    let mut closed = Vec::new();
    for fd in table::known_in(numbers) {
        before_closing(fd);
        let ((), sockets) = table::with_closed(|table| {
            notes::settle(table, fd);
            table.set(fd, None);
        });
        closed.extend(sockets);
    }
    let result = close();
    closing::after_closing(closed);
    result
}

/// # Safety
/// `stream` is null or open.
unsafe fn closing_stream<R>(stream: *mut libc::FILE, close: impl FnOnce() -> R) -> R {
    // SAFETY: the caller's promise.
    let number = || unsafe { libc::fileno(stream) };
    let fd = if stream.is_null() { -1 } else { errno::preserved(number) };
    if table::knows(fd) { closing(fd..=fd, close) } else { close() }
}

/// Runs a call that returns a copy of `source`, under a new number or in place of `target`.
pub fn duplicating(source: Fd, target: Option<Fd>, duplicate: impl FnOnce() -> Fd) -> Fd {
    if !(table::knows(source) || target.is_some_and(table::knows))
        || target == Some(source)
        || signals::is_deferring()
    {
        return duplicate();
    }
    if vfork::is_child() {
        vfork::hand_on(source, Reason::Exec);
        return duplicate();
    }
    table::confirmed_socket(source);
    let is_open = || rustix::io::fcntl_getfd(softib_sdp_link::tcp::borrow(source)).is_ok();
    if let Some(target) = target.filter(|target| table::has(*target) && is_open()) {
        before_closing(target);
    }
    let copy = table::with(|table| {
        let (entry, note) = (table::get(source), notes::get(source));
        let copy = duplicate();
        errno::preserved(|| table.set(copy, entry));
        notes::set(copy, note);
        copy
    });
    if (0..=libc::STDERR_FILENO).contains(&copy) {
        escape_descriptor(copy, Reason::Stdio);
    }
    copy
}

hooks!(
    #[also(__close)]
    fn close(_next: Next, fd: Fd) -> c_int {
        match table::knows(fd) {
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
        next()
    }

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
