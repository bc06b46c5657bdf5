//! Waking a sleeper in another process.
//!
//! A waker is a record with a bit for each key, and a datagram socket with an abstract name. The
//! socket can be polled beside any other descriptor, takes no descriptor in those who wake it, and
//! works without the daemon. Having its name is owning the record, so death frees both.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType};
use rustix::thread::futex;
use softib_shm::descriptor::GuardedFd;
use softib_shm::shared_struct;

use crate::end::End;
use crate::region::Region;

pub(crate) const WAKERS: u32 = 1 << 14;
/// Keys that are equal modulo this share a bit.
pub const KEYS: u32 = 64 * 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Interest(u8);

impl Interest {
    pub const ANY: Self = Self(7);

    pub const NONE: Self = Self(0);

    #[must_use]
    pub fn with(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    #[inline]
    pub fn of(reading: bool, writing: bool) -> Self {
        Self(u8::from(reading) | u8::from(writing) << 1)
    }
}

shared_struct! {
    pub struct WakerRecord {
        generation: AtomicU32,
        /// Nonzero while its owner wants a datagram. It differs from one sleep to the next.
        ticket: AtomicU32,
        /// Outlasts each owner, so that a slow waker of the last one cannot take the next's ticket.
        last_ticket: AtomicU32,
        /// A bit for each word of `ready` that is not zero.
        summary: AtomicU64,
        ready: [AtomicU64; 64],
    }

    /// Who waits for an end: each is a waker's generation, its index, a key and an interest.
    pub struct Subscribers {
        slots: [AtomicU64; 8],
    }
}

/// The ticket of an owner that waits on it as a futex. The others are odd.
const NAPPING: u32 = 2;
const KEY_SHIFT: u32 = 4;
const WAKER_SHIFT: u32 = 16;

fn waker_of(subscription: u64) -> (u32, u32) {
    (subscription as u32 >> WAKER_SHIFT, (subscription >> 32) as u32)
}

impl Subscribers {
    pub(crate) fn clear(&self) {
        self.slots.iter().for_each(|slot| slot.store(0, Relaxed));
    }

    #[inline]
    pub(crate) fn signal(&self, region: &Region, what: Interest) {
        for subscription in self.slots.iter().map(|slot| slot.load(SeqCst)) {
            if subscription & u64::from(what.0) != 0 {
                region.raise(waker_of(subscription).0, subscription as u32 >> KEY_SHIFT);
            }
        }
    }
}

pub fn datagram_socket() -> rustix::io::Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    rustix::net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, flags, None)
}

impl Region {
    fn waker_record(&self, index: u32) -> &'static WakerRecord {
        &self.tables.wakers[(index % WAKERS) as usize]
    }

    fn waker_name(&self, index: u32) -> rustix::io::Result<SocketAddrUnix> {
        let mut name = [0; 40];
        let mut rest = &mut name[..];
        let _ = io::Write::write_fmt(
            &mut rest,
            format_args!("softib-sdp-{:016x}-{index:04x}", self.nonce),
        );
        let length = 40 - rest.len();
        SocketAddrUnix::new_abstract_name(&name[..length])
    }

    fn raise(&self, index: u32, key: u32) {
        let (record, key) = (self.waker_record(index), key % KEYS);
        for (word, bit) in
            [(&record.ready[key as usize / 64], key % 64), (&record.summary, key / 64)]
        {
            if word.load(SeqCst) >> bit & 1 == 0 {
                word.fetch_or(1 << bit, SeqCst);
            }
        }
        let ticket = record.ticket.load(SeqCst);
        if ticket == NAPPING {
            // Dying in between only makes the nap last its full time.
            if record.ticket.compare_exchange(ticket, 0, AcqRel, Relaxed).is_ok() {
                let _ = futex::wake(&record.ticket, futex::Flags::empty(), 1);
            }
        } else if ticket != 0 {
            // In this order, so that dying in between leaves the job to the next.
            let _ = self.knock(index);
            let _ = record.ticket.compare_exchange(ticket, 0, AcqRel, Relaxed);
        }
    }

    #[cold]
    fn knock(&self, index: u32) -> rustix::io::Result<usize> {
        let name = self.waker_name(index)?;
        let send =
            |socket: BorrowedFd| rustix::net::sendto(socket, &[0], SendFlags::NOSIGNAL, &name);
        match send(self.sender.as_fd()) {
            // Datagrams that others have yet to read count against the socket that sent them.
            Err(Errno::AGAIN) => send(datagram_socket()?.as_fd()),
            sent => sent,
        }
    }
}

pub struct Waker<'a> {
    pub region: &'a Region,
    record: &'static WakerRecord,
    /// Its generation and its index, as a subscription has them.
    identity: u64,
    pub socket: GuardedFd,
}

impl<'a> Waker<'a> {
    pub fn new(region: &'a Region) -> io::Result<Self> {
        let socket = GuardedFd::beyond_limit(datagram_socket()?)?;
        // Low numbers first, so that few pages are touched; then in ever longer strides.
        let start = rustix::thread::gettid().as_raw_nonzero().get() as u32;
        let mut indices = (0..WAKERS).map(|step| {
            start.wrapping_mul(step * 2 + 1).wrapping_add(step) % (64 + step * step * 8).min(WAKERS)
        });
        let bind = |index: &u32| {
            region.waker_name(*index).and_then(|name| rustix::net::bind(&socket, &name)).is_ok()
        };
        let index = indices.find(bind).ok_or(Errno::NOBUFS)?;
        let record = region.waker_record(index);
        let generation = record.generation.fetch_add(1, AcqRel).wrapping_add(1);
        record.ticket.store(0, SeqCst);
        let identity = u64::from(generation) << 32 | u64::from(index) << WAKER_SHIFT;
        Ok(Self { region, record, identity, socket })
    }

    fn subscription(&self, key: u32) -> u64 {
        self.identity | u64::from(key % KEYS) << KEY_SHIFT
    }

    /// Replaces its subscription under that key. False if too many others wait for the end.
    pub fn subscribe(&self, end: &End, key: u32, interest: Interest) -> bool {
        // The third bit is for what concerns every waiter.
        let (slots, own) = (&end.subscribers.slots, self.subscription(key));
        let wanted = own | u64::from(interest.0 | 4);
        let take = |fits: &dyn Fn(u64) -> bool| {
            slots.iter().any(|slot| {
                slot.fetch_update(SeqCst, Acquire, |old| fits(old).then_some(wanted)).is_ok()
            })
        };
        let is_abandoned = |old| {
            let (index, generation) = waker_of(old);
            self.region.waker_record(index).generation.load(Acquire) != generation
                || self.region.knock(index) == Err(Errno::CONNREFUSED)
        };
        take(&|old| old >> KEY_SHIFT == own >> KEY_SHIFT)
            || take(&|old| old == 0)
            || take(&is_abandoned)
    }

    pub fn unsubscribe(&self, end: &End, key: u32) {
        let is_own =
            |old: u64| (old >> KEY_SHIFT == self.subscription(key) >> KEY_SHIFT).then_some(0);
        end.subscribers
            .slots
            .iter()
            .for_each(|slot| _ = slot.fetch_update(Relaxed, Relaxed, is_own));
    }

    /// From now on the next signal makes the socket readable. Look again before sleeping.
    pub fn arm(&self) {
        self.record.ticket.store(self.record.last_ticket.fetch_add(2, Relaxed) | 1, SeqCst);
        std::sync::atomic::fence(SeqCst);
    }

    /// Sleeps until the next signal, unless it `is_too_late` for that. ETIMEDOUT after `longest`.
    pub fn nap(
        &self,
        longest: Duration,
        is_too_late: impl FnOnce() -> bool,
    ) -> rustix::io::Result<()> {
        let (ticket, longest) = (&self.record.ticket, longest.try_into().ok());
        ticket.store(NAPPING, SeqCst);
        std::sync::atomic::fence(SeqCst);
        let outcome = match is_too_late() {
            true => Ok(()),
            false => futex::wait(ticket, futex::Flags::empty(), NAPPING, longest.as_ref()),
        };
        self.disarm();
        outcome
    }

    pub fn disarm(&self) {
        self.record.ticket.store(0, Relaxed);
    }

    /// Makes the socket readable.
    pub fn wake_self(&self) {
        let _ = self.region.knock(waker_of(self.identity).0);
    }

    /// Takes one datagram. A further one only makes the next sleep end early.
    pub fn take_datagram(&self) -> bool {
        rustix::net::recv(&self.socket, &mut [0; 1], RecvFlags::DONTWAIT).is_ok()
    }

    #[inline]
    pub fn has_keys(&self) -> bool {
        self.record.summary.load(SeqCst) != 0
    }

    /// Takes the keys that have been signalled.
    #[inline]
    pub fn take_keys(&self, mut each: impl FnMut(u32)) {
        let bits = |mut word: u64| {
            std::iter::from_fn(move || {
                (word != 0).then(|| (word.trailing_zeros(), word &= word - 1).0)
            })
        };
        if self.has_keys() {
            for word in bits(self.record.summary.swap(0, SeqCst)) {
                bits(self.record.ready[word as usize].swap(0, SeqCst))
                    .for_each(|bit| each(word * 64 + bit));
            }
        }
    }
}
