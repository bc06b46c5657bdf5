//! The exports. Each passes a descriptor that is not ours straight on to the next definition.

/// Defines exports, each `also` under other names. The first parameter is not the export's: it is a
/// closure that calls the next definition with the others. A body is unsafe code, and relies on the
/// caller for what libc's function would.
macro_rules! hooks {
    ($($(#[also($($alias:ident),+)])? fn $name:ident $parameters:tt -> $result:ty $body:block)+) => {
        $(hooks!(@each [$name $($($alias)+)?] $parameters -> $result $body);)+
    };
    (@each [$($name:ident)+] $parameters:tt -> $result:ty $body:block) => {
        $(hooks!(@one $name $parameters -> $result $body);)+
    };
    (@one $name:ident ($next:ident: Next, $($parameter:ident: $type:ty),+ $(,)?) -> $result:ty $body:block) => {
        /// # Safety
        /// As for the libc function of this name.
        #[unsafe(no_mangle)]
        #[allow(unused_unsafe, reason = "not every body needs it")]
        pub unsafe extern "C" fn $name($($parameter: $type),*) -> $result {
            let Some(found) = next!($name as unsafe extern "C" fn($($type),*) -> $result) else {
                return $crate::errno::fail(libc::ENOSYS, <$result as $crate::hooks::ErrorValue>::FAILURE);
            };
            // SAFETY: the caller's arguments, with the caller's promises.
            let $next = || unsafe { found($($parameter),*) };
            #[allow(unused_braces, reason = "a body is a block")]
            // SAFETY: as above.
            unsafe { $body }
        }
    };
}

mod ancillary;
mod connections;
mod descriptors;
mod files;
mod options;
mod processes;
mod reading;
mod system_call;
pub mod waiting;
mod writing;

use std::ffi::c_int;

use libc::iovec;
use rustix::io::Errno;

use crate::socket::Access;
use crate::transfer::Call;
use crate::{Direction, Fd, Result, absence, errno, notes, table};

/// The value by which a libc function reports failure.
trait ErrorValue {
    const FAILURE: Self;
}

impl ErrorValue for c_int {
    const FAILURE: Self = -1;
}

impl ErrorValue for isize {
    const FAILURE: Self = -1;
}

impl ErrorValue for libc::sighandler_t {
    const FAILURE: Self = libc::SIG_ERR;
}

impl<T> ErrorValue for *mut T {
    const FAILURE: Self = std::ptr::null_mut();
}

unsafe extern "C" {
    fn pthread_testcancel();
}

/// What C gets. Success leaves `errno` as it was.
#[inline]
fn to_c(work: impl FnOnce() -> Result<usize>) -> isize {
    errno::preserved(work)
        .map_or_else(|error| errno::fail(error.raw_os_error(), -1), |count| count as isize)
}

fn from_c(result: isize) -> Result<usize> {
    usize::try_from(result).map_err(|_| crate::last_error())
}

/// Makes a call that moves bytes, in the kernel or by emulation. It is sure to move `coming` bytes.
#[inline(always)]
fn transfer(
    (fd, direction): (Fd, Direction),
    flags: c_int,
    coming: impl FnOnce() -> usize,
    native: impl FnOnce() -> isize,
    emulated: impl FnOnce(&mut Call) -> Result<usize>,
) -> isize {
    let counted = |result: isize| {
        let count = usize::try_from(result).ok().filter(|_| flags & libc::MSG_PEEK == 0);
        count.filter(|count| *count > 0).inspect(|count| notes::count(fd, direction, *count))
    };
    // A file of our own may have the number of a socket that was closed unseen.
    let Some(socket) = table::socket(fd).filter(|_| !crate::signals::is_deferring()) else {
        let result = native();
        counted(result);
        return result;
    };
    match errno::preserved(|| socket.access(fd, coming(), flags & libc::MSG_DONTWAIT == 0)) {
        _held @ Access::Native(_) => {
            let result = native();
            counted(result).inspect(|count| socket.count(direction, *count));
            if direction == Direction::Receive && flags & libc::MSG_DONTWAIT != 0 {
                socket.empty_reads.store(1, std::sync::atomic::Ordering::Relaxed);
            }
            result
        }
        Access::Emulated(end, moment) => {
            // SAFETY: it has no preconditions. Only a reference is leaked if it does not return.
            unsafe { pthread_testcancel() };
            let result = to_c(|| emulated(&mut Call::new(fd, &socket, (end, moment), flags)));
            absence::leave();
            result
        }
    }
}

/// # Safety
/// `vectors` is null or has `count` entries.
#[inline]
unsafe fn vectors<'a>(vectors: *const iovec, count: usize, too_many: Errno) -> Result<&'a [iovec]> {
    match count {
        0 => Ok(&[]),
        1025.. => Err(too_many),
        _ if vectors.is_null() => Err(Errno::FAULT),
        // SAFETY: the caller's promise.
        _ => Ok(unsafe { std::slice::from_raw_parts(vectors, count) }),
    }
}

fn total_length(vectors: Result<&[iovec]>) -> usize {
    vectors
        .unwrap_or_default()
        .iter()
        .fold(0, |total: usize, vector| total.saturating_add(vector.iov_len))
}

/// For calls that work on many messages. An error after the first is dropped, as for a short count.
fn each_message(count: u32, mut one: impl FnMut(usize) -> Result<bool>) -> c_int {
    to_c(|| {
        for index in 0..count.min(1024) as usize {
            match one(index) {
                Ok(true) => {}
                Ok(false) => return Ok(index + 1),
                Err(error) if index == 0 => return Err(error),
                Err(_) => return Ok(index),
            }
        }
        Ok(count.min(1024) as usize)
    }) as c_int
}
