//! The sockets and their C exports.
//!
//! An rsocket's descriptor is a kernel socket, which keeps its options and flags. A stream's is
//! never bound or connected. System calls are made raw, because librspreload stands in for libc's.
//!
//! Exports rely on the caller for what the socket calls ask: pointers are null or valid.

mod buffers;
mod calls;
mod cancel;
mod datagram;
mod endpoint;
mod ffi;
mod host;
mod listener;
mod options;
mod poll;
mod socket;
mod stream;
mod transfer;
mod verbs;
mod wait;

use std::ffi::c_int;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use rustix::io::Errno;
use softib_preload::{errno, lock};

pub use host::Host;
use host::{HOST, untraced};
use socket::Socket;

type Result<T> = rustix::io::Result<T>;

/// How long an exiting process waits for its last bytes to be acknowledged.
const EXIT_PATIENCE: Duration = Duration::from_secs(5);

/// A process's rsockets, by descriptor.
#[derive(Default)]
pub struct Table(Mutex<FxHashMap<c_int, Arc<Socket>>>);

impl Table {
    fn current() -> Result<&'static Self> {
        (HOST.table)().ok_or(Errno::BADF)
    }

    fn find(number: c_int) -> Result<Arc<Socket>> {
        lock(&Self::current()?.0).get(&number).cloned().ok_or(Errno::BADF)
    }

    /// Lends a socket to an `action` that may sleep.
    fn lend<T>(number: c_int, action: impl FnOnce(&Arc<Socket>) -> Result<T>) -> Result<T> {
        cancel::holding(Self::find(number)?, |socket| action(socket))
    }

    fn add(socket: Socket) -> Result<c_int> {
        let number = socket.number();
        let stale = lock(&Self::current()?.0).insert(number, Arc::new(socket));
        // The program has given that one to `close`. Dropping it would close the new one.
        std::mem::forget(stale);
        Ok(number)
    }

    fn remove(number: c_int) -> Result<Arc<Socket>> {
        lock(&Self::current()?.0).remove(&number).ok_or(Errno::BADF)
    }
}

/// The error with this number, or EIO if there is none.
pub fn to_errno(code: c_int) -> Errno {
    if (1..4096).contains(&code) { Errno::from_raw_os_error(code) } else { Errno::IO }
}

/// For a function that returns -1 and sets `errno`.
fn checked<T: Into<i64> + Copy>(result: T) -> Result<T> {
    if result.into() < 0 { Err(to_errno(errno::get())) } else { Ok(result) }
}

/// Runs the body of an export, which returns -1 and sets `errno` on failure.
fn export<T: From<i8>>(body: impl FnOnce() -> Result<T>) -> T {
    run(false, body)
}

/// The same for an export that is a cancellation point, as the socket call is.
fn blocking_export<T: From<i8>>(body: impl FnOnce() -> Result<T>) -> T {
    run(true, body)
}

fn run<T: From<i8>>(is_a_point: bool, body: impl FnOnce() -> Result<T>) -> T {
    let outcome = cancel::shielded(is_a_point, || errno::preserved(|| untraced(body)));
    outcome.unwrap_or_else(|error| errno::fail(error.raw_os_error(), T::from(-1)))
}

/// Closes the streams that a program leaves open and delivers their bytes, as the kernel would.
pub fn close_at_exit() {
    // A signal handler may call `exit` while its thread has a lock, so none is waited for.
    let Ok(Ok(table)) = Table::current().map(|table| table.0.try_lock()) else { return };
    let deadline = Instant::now() + EXIT_PATIENCE;
    while untraced(|| table.values().filter(|socket| !socket.try_part()).count()) > 0
        && Instant::now() < deadline
    {
        std::thread::sleep(Duration::from_micros(200));
    }
}
