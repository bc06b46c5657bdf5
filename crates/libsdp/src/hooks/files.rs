//! Moving bytes between a socket and a file or a pipe, and opening the files under `/proc/net`.

use std::ffi::{CStr, CString, c_char, c_int, c_uint, c_void};

use libc::{iovec, mode_t, off64_t};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::fs::{FileType, SeekFrom};
use rustix::io::Errno;
use softib_control::sdp_report_path;
use softib_sdp_link::tcp;

use super::{from_c, transfer};
use crate::buffers::Buffers;
use crate::settings::choices;
use crate::transfer::Call;
use crate::{Direction, Fd, Result, table};

/// Small enough to stay in the cache between the two copies.
const BOUNCE_BYTES: usize = 64 << 10;

/// Not zeroed: the kernel fills what is used.
struct Bounce(Vec<u8>);

impl Bounce {
    fn new(length: usize) -> Self {
        Self(Vec::with_capacity(length.clamp(1, BOUNCE_BYTES)))
    }

    fn vector(&mut self, length: usize) -> [iovec; 1] {
        [iovec { iov_base: self.0.as_mut_ptr().cast(), iov_len: length.min(self.0.capacity()) }]
    }

    /// The first `length` bytes have been filled.
    fn send(&mut self, call: &mut Call, length: usize) -> Result<usize> {
        let vector = self.vector(length);
        // SAFETY: the vector is our own memory.
        call.send(unsafe { Buffers::new(&vector, false) }?)
    }
}

fn is_pipe(fd: Fd) -> Result<bool> {
    Ok(FileType::from_raw_mode(rustix::fs::fstat(tcp::borrow(fd))?.st_mode) == FileType::Fifo)
}

fn send_file(
    call: &mut Call,
    file: Fd,
    offset: Option<&mut off64_t>,
    count: usize,
) -> Result<usize> {
    let (file, mut bounce) = (tcp::borrow(file), Bounce::new(count));
    let position = || {
        rustix::fs::tell(file)
            .map_err(|error| if error == Errno::SPIPE { Errno::INVAL } else { error })
    };
    let start = offset
        .as_deref()
        .map_or_else(position, |offset| u64::try_from(*offset).map_err(|_| Errno::INVAL))?;
    let (mut done, count) = (0, count.min(0x7fff_f000));
    let outcome = loop {
        let room = bounce.0.spare_capacity_mut();
        let wanted = room.len().min(count - done);
        let read = rustix::io::pread(file, &mut room[..wanted], start + done as u64)
            .map(|(read, _)| read.len());
        match read.and_then(|read| Ok((read, if read == 0 { 0 } else { bounce.send(call, read)? })))
        {
            Ok((read, sent)) if sent == read && sent > 0 && done + sent < count => done += sent,
            Ok((_, sent)) => break Ok(done + sent),
            Err(error) => break if done > 0 { Ok(done) } else { Err(error) },
        }
    }?;
    match offset {
        Some(offset) => *offset += outcome as off64_t,
        None => drop(rustix::fs::seek(file, SeekFrom::Start(start + outcome as u64))?),
    }
    Ok(outcome)
}

/// EAGAIN if the call must not wait for the pipe, and would.
fn check_pipe(pipe: Fd, wanted: PollFlags, flags: c_uint) -> Result<()> {
    let pipe = tcp::borrow(pipe);
    let would_wait = || {
        rustix::event::poll(&mut [PollFd::new(&pipe, wanted)], Some(&Timespec::default())) == Ok(0)
    };
    if flags & libc::SPLICE_F_NONBLOCK != 0 && would_wait() { Err(Errno::AGAIN) } else { Ok(()) }
}

/// What leaves a pipe cannot be put back, so no more is read than the socket has room for.
fn from_pipe(call: &mut Call, pipe: Fd, count: usize, flags: c_uint) -> Result<usize> {
    check_pipe(pipe, PollFlags::IN, flags)?;
    let mut bounce = Bounce::new(count);
    let [vector] = bounce.vector(count.min(call.wait_for_room()?));
    // An error must come before the pipe is read.
    bounce.send(call, 0)?;
    // SAFETY: the vector is our own memory.
    let read = from_c(unsafe { libc::read(pipe, vector.iov_base, vector.iov_len) })?;
    call.insists = true;
    bounce.send(call, read)
}

/// Peeks, and then takes only what the pipe took.
fn to_pipe(call: &mut Call, pipe: Fd, count: usize, flags: c_uint) -> Result<usize> {
    check_pipe(pipe, PollFlags::OUT, flags)?;
    let free = rustix::pipe::fcntl_getpipe_size(tcp::borrow(pipe))?
        .saturating_sub(tcp::unread(pipe) as usize);
    // Its pages may be part full, so only half of that is sure to fit.
    let count = count.min((free / 2).max(libc::PIPE_BUF));
    let mut bounce = Bounce::new(count);
    let mut receive = |flags, length| {
        let vector = bounce.vector(length);
        // SAFETY: the vector is our own memory.
        let buffers = unsafe { Buffers::new(&vector, false) }?;
        let received =
            Call::new(call.fd, call.socket, (call.end, call.moment), flags).receive(buffers);
        received.map(|(count, _)| (bounce.0.as_ptr(), count))
    };
    let (bytes, peeked @ 1..) = receive(libc::MSG_PEEK, count)? else { return Ok(0) };
    // SAFETY: that many have been filled.
    let written = from_c(unsafe { libc::write(pipe, bytes.cast(), peeked) })?;
    receive(0, written).map(|(_, count)| count)
}

/// Calls `open` with the path that stands for `path`.
///
/// # Safety
/// `path` is null or a C string.
#[inline]
unsafe fn with_report<R>(path: *const c_char, open: impl FnOnce(Option<*const c_char>) -> R) -> R {
    // SAFETY: the caller's promise.
    let asked = (!path.is_null()).then(|| unsafe { CStr::from_ptr(path) });
    let report = |asked| -> Option<CString> {
        crate::errno::preserved(|| sdp_report_path(choices().fabric.as_ref().ok()?, asked))
    };
    let report =
        asked.filter(|asked| asked.to_bytes().starts_with(b"/proc/net/sdp")).and_then(report);
    open(report.as_ref().map(|path| path.as_ptr()))
}

hooks!(
    #[also(sendfile64)]
    fn sendfile(next: Next, socket: Fd, file: Fd, offset: *mut off64_t, count: usize) -> isize {
        if table::has(file) && offset.is_null() && is_pipe(socket) == Ok(true) {
            return transfer(
                (file, Direction::Receive),
                0,
                || 0,
                next,
                |call| to_pipe(call, socket, count, 0),
            );
        }
        // The count is often far more than the file has.
        let left =
            || rustix::fs::fstat(tcp::borrow(file)).map_or(0, |status| status.st_size as usize);
        transfer(
            (socket, Direction::Send),
            0,
            || if count > BOUNCE_BYTES { count.min(left()) } else { count },
            next,
            |call| send_file(call, file, offset.as_mut(), count),
        )
    }

    fn splice(
        next: Next,
        from: Fd,
        from_offset: *mut off64_t,
        to: Fd,
        to_offset: *mut off64_t,
        count: usize,
        flags: c_uint,
    ) -> isize {
        // Any other form fails, and the kernel knows how.
        let is_plain = |pipe| {
            count > 0 && from_offset.is_null() && to_offset.is_null() && is_pipe(pipe) == Ok(true)
        };
        // The pipe may have the number of a socket that was closed unseen.
        match (table::has(from), table::has(to)) {
            (true, _) if is_plain(to) => transfer(
                (from, Direction::Receive),
                0,
                || 0,
                next,
                |call| to_pipe(call, to, count, flags),
            ),
            (_, true) if is_plain(from) => transfer(
                (to, Direction::Send),
                0,
                || 0,
                next,
                |call| from_pipe(call, from, count, flags),
            ),
            _ => next(),
        }
    }

    // The mode arrives where a named argument would, on every Linux ABI that we support.
    #[also(open64)]
    fn open(next: Next, path: *const c_char, flags: c_int, mode: mode_t) -> c_int {
        with_report(path, |report| report.map_or_else(next, |path| open(path, flags, mode)))
    }

    #[also(__open64_2)]
    fn __open_2(next: Next, path: *const c_char, flags: c_int) -> c_int {
        with_report(path, |report| report.map_or_else(next, |path| open(path, flags, 0)))
    }

    #[also(openat64)]
    fn openat(next: Next, directory: Fd, path: *const c_char, flags: c_int, mode: mode_t) -> c_int {
        with_report(path, |report| report.map_or_else(next, |path| open(path, flags, mode)))
    }

    #[also(fopen64)]
    fn fopen(next: Next, path: *const c_char, mode: *const c_char) -> *mut c_void {
        with_report(path, |report| report.map_or_else(next, |path| fopen(path, mode)))
    }
);
