//! `rpoll` and `rselect`, over rsockets and ordinary descriptors.

use std::ffi::{c_int, c_short, c_ulong};
use std::sync::Arc;
use std::time::{Duration, Instant};

use libc::{POLLERR, POLLHUP, POLLIN, POLLNVAL, POLLOUT, POLLPRI, POLLRDNORM, POLLWRNORM};
use libc::{fd_set, nfds_t, pollfd, timeval};
use rustix::io::Errno;

use super::cancel::holding;
use super::socket::Socket;
use super::{Result, Table, blocking_export, wait};

/// For each of `select`'s sets: what to ask for, and what counts as ready.
const SETS: [(c_short, c_short); 3] =
    [(POLLIN, POLLIN | POLLHUP | POLLERR), (POLLOUT, POLLOUT | POLLERR), (POLLPRI, POLLPRI)];
const WORD_BITS: usize = c_ulong::BITS as usize;

fn with_synonyms(events: c_short) -> c_short {
    let synonym = |event, synonym| if events & event != 0 { synonym } else { 0 };
    events | synonym(POLLIN, POLLRDNORM) | synonym(POLLOUT, POLLWRNORM)
}

fn poll(entries: &mut [pollfd], timeout: Option<Duration>) -> Result<c_int> {
    let found: Vec<_> = entries.iter().map(|entry| Table::find(entry.fd).ok()).collect();
    holding(found, |found| {
        if found.iter().all(Option::is_none) {
            return wait::sleep(entries, timeout);
        }
        let sockets: Vec<_> = found.iter().flatten().map(|socket| &**socket).collect();
        let ordinary = entries.iter().zip(&*found).filter(|(_, socket)| socket.is_none());
        let others: Vec<_> = ordinary.map(|(entry, _)| *entry).collect();
        holding((sockets, others), |(sockets, others)| {
            poll_mixed(entries, found, (sockets, others), timeout)
        })
    })
}

/// `found` has the rsocket of each entry that is one. The two lists are the entries of each kind.
fn poll_mixed(
    entries: &mut [pollfd],
    found: &[Option<Arc<Socket>>],
    (sockets, others): (&[&Socket], &[pollfd]),
    timeout: Option<Duration>,
) -> Result<c_int> {
    let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
    let attempt = || {
        let mut polled = others.to_vec();
        if !polled.is_empty()
            && let Err(error) = wait::poll(&mut polled, Some(Duration::ZERO))
        {
            return Some(Err(error));
        }
        let mut answers = polled.iter().map(|entry| entry.revents);
        for (entry, socket) in entries.iter_mut().zip(found) {
            let wanted = entry.events | POLLERR | POLLHUP | POLLNVAL;
            entry.revents = match socket {
                Some(socket) => with_synonyms(socket.with(|inner| inner.readiness())) & wanted,
                None => answers.next().unwrap_or(0),
            };
        }
        let ready = entries.iter().filter(|entry| entry.revents != 0).count();
        (ready > 0).then_some(Ok(ready as c_int))
    };
    wait::until(sockets, others, deadline, attempt)?.unwrap_or(Ok(0))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rpoll(entries: *mut pollfd, count: nfds_t, timeout_ms: c_int) -> c_int {
    blocking_export(|| {
        let entries = match count {
            0 => &mut [],
            _ if count > c_int::MAX as nfds_t => return Err(Errno::INVAL),
            _ if entries.is_null() => return Err(Errno::FAULT),
            // SAFETY: the caller passes that many.
            _ => unsafe { std::slice::from_raw_parts_mut(entries, count as usize) },
        };
        poll(entries, timeout_ms.try_into().ok().map(Duration::from_millis))
    })
}

/// A program's `fd_set`, which may be null, or longer than the type.
#[derive(Clone, Copy)]
struct Set(*mut c_ulong);

impl Set {
    /// # Safety
    /// The set is null or reaches as far as `number`.
    unsafe fn has(self, number: usize) -> bool {
        // SAFETY: the caller's promise.
        !self.0.is_null()
            && unsafe { *self.0.add(number / WORD_BITS) } >> (number % WORD_BITS) & 1 != 0
    }

    /// # Safety
    /// The set reaches as far as `number`.
    unsafe fn remove(self, number: usize) {
        // SAFETY: the caller's promise.
        unsafe { *self.0.add(number / WORD_BITS) &= !(1 << (number % WORD_BITS)) };
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rselect(
    count: c_int,
    reading: *mut fd_set,
    writing: *mut fd_set,
    urgent: *mut fd_set,
    timeout: *mut timeval,
) -> c_int {
    blocking_export(|| {
        let sets = [reading, writing, urgent].map(|set| Set(set.cast()));
        // SAFETY: the caller passes a timeout, or none.
        let timeout = unsafe { timeout.as_mut() };
        let limit = match timeout.as_deref() {
            _ if count < 0 => return Err(Errno::INVAL),
            Some(&timeval { tv_sec: seconds @ 0.., tv_usec: micros @ 0.. }) => {
                Some(Duration::from_secs(seconds as u64) + Duration::from_micros(micros as u64))
            }
            Some(_) => return Err(Errno::INVAL),
            None => None,
        };
        let entry = |fd: c_int| {
            // SAFETY: the caller's sets have `count` bits.
            let asked = sets.iter().zip(SETS).filter(|(set, _)| unsafe { set.has(fd as usize) });
            pollfd { fd, events: asked.fold(0, |all, (_, (event, _))| all | event), revents: 0 }
        };
        let entries: Vec<_> = (0..count).map(entry).filter(|entry| entry.events != 0).collect();
        let start = Instant::now();
        let (outcome, entries) =
            holding(entries, |entries| (poll(entries, limit), std::mem::take(entries)));
        if let Some((timeout, limit)) = timeout.zip(limit) {
            let left = limit.saturating_sub(start.elapsed());
            *timeout = timeval { tv_sec: left.as_secs() as _, tv_usec: left.subsec_micros() as _ };
        }
        outcome?;
        if entries.iter().any(|entry| entry.revents & POLLNVAL != 0) {
            return Err(Errno::BADF);
        }
        let mut ready = 0;
        for entry in entries {
            for (set, (event, counted)) in sets.iter().zip(SETS) {
                match (entry.events & event != 0, entry.revents & counted != 0) {
                    (true, true) => ready += 1,
                    // SAFETY: the set had this bit.
                    (true, false) => unsafe { set.remove(entry.fd as usize) },
                    (false, _) => {}
                }
            }
        }
        Ok(ready)
    })
}
