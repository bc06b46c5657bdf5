//! Which descriptors are ours to handle. For any other, a look-up is one load.

use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicI32, AtomicU32, AtomicUsize};

use rustc_hash::FxBuildHasher;
use softib_sdp_link::{DESCRIPTORS, Note};
use softib_shm::{SpinGuard, SpinLock};

use crate::absence::Moment;
use crate::epoll::Epoll;
use crate::notes::{self, Counts};
use crate::records::Pages;
use crate::socket::{Phase, Socket};
use crate::uring::Ring;
use crate::{Fd, closing, signals, vfork};

/// Set in a slot while its reference is being cloned or taken.
const LOCKED: usize = 1;
const IS_EPOLL: usize = 2;
const IS_RING: usize = 4;

static SLOTS: [AtomicUsize; DESCRIPTORS] = [const { AtomicUsize::new(0) }; DESCRIPTORS];
static HIGHEST: AtomicI32 = AtomicI32::new(-1);
static STRUCTURE: SpinLock<Table> = SpinLock::new(Table {
    pages: Pages::new(),
    hidden: Counts::with_hasher(FxBuildHasher),
    carried: Counts::with_hasher(FxBuildHasher),
    closed: Vec::new(),
});

/// Sockets, each with a descriptor that it has lost.
pub type Closed = Vec<Arc<Socket>>;

/// The right to change the table, a socket's phase, or which epoll instances watch it.
pub struct Table {
    pub pages: Pages,
    /// For sockets whose calls no hook sees: what the kernel had counted when they left.
    pub hidden: Counts,
    /// For those that are back on TCP for good: what SDP has carried.
    pub carried: Counts,
    closed: Closed,
}

/// What a descriptor that the library handles refers to.
#[derive(Clone)]
pub enum Entry {
    Socket(Arc<Socket>),
    Epoll(Arc<Epoll>),
    Ring(Arc<Ring>),
}

/// The descriptors that this process has for one file.
pub struct Numbers {
    count: AtomicU32,
    any: AtomicI32,
}

impl Default for Numbers {
    fn default() -> Self {
        Self { count: AtomicU32::new(0), any: AtomicI32::new(-1) }
    }
}

impl Numbers {
    pub fn count(&self) -> u32 {
        self.count.load(Relaxed)
    }

    /// -1 if all are closed.
    #[inline]
    pub fn any(&self) -> Fd {
        self.any.load(Relaxed)
    }
}

impl Entry {
    pub fn numbers(&self) -> &Numbers {
        match self {
            Self::Socket(socket) => &socket.numbers,
            Self::Epoll(epoll) => &epoll.numbers,
            Self::Ring(ring) => &ring.numbers,
        }
    }

    fn bits(&self) -> usize {
        match self {
            Self::Socket(socket) => Arc::as_ptr(socket).expose_provenance(),
            Self::Epoll(epoll) => Arc::as_ptr(epoll).expose_provenance() | IS_EPOLL,
            Self::Ring(ring) => Arc::as_ptr(ring).expose_provenance() | IS_RING,
        }
    }

    /// # Safety
    /// `bits` stand for a reference that the caller gives up, or does not drop.
    #[inline]
    unsafe fn from_bits(bits: usize) -> Self {
        let address = bits & !(LOCKED | IS_EPOLL | IS_RING);
        // SAFETY: the caller's promise.
        unsafe {
            match bits & (IS_EPOLL | IS_RING) {
                0 => Self::Socket(Arc::from_raw(ptr::with_exposed_provenance(address))),
                IS_RING => Self::Ring(Arc::from_raw(ptr::with_exposed_provenance(address))),
                _ => Self::Epoll(Arc::from_raw(ptr::with_exposed_provenance(address))),
            }
        }
    }
}

#[inline]
pub fn has(fd: Fd) -> bool {
    SLOTS.get(fd as usize).is_some_and(|slot| slot.load(Relaxed) != 0)
}

/// Whether `fd` still stands for that socket.
pub fn holds(fd: Fd, socket: &Socket) -> bool {
    let address = ptr::from_ref(socket).addr();
    SLOTS.get(fd as usize).is_some_and(|slot| slot.load(Relaxed) & !LOCKED == address)
}

/// Gives what the slot held. The caller unlocks it by storing.
#[inline]
fn lock_slot(slot: &AtomicUsize) -> usize {
    loop {
        let bits = slot.fetch_or(LOCKED, Acquire);
        if bits & LOCKED == 0 {
            return bits;
        }
        rustix::thread::sched_yield();
    }
}

#[inline]
pub fn get(fd: Fd) -> Option<Entry> {
    let slot = SLOTS.get(fd as usize).filter(|_| has(fd))?;
    signals::deferring(|| {
        let bits = lock_slot(slot);
        // SAFETY: the slot keeps its reference, and cannot drop it while it is locked.
        let entry = (bits != 0)
            .then(|| Entry::clone(&std::mem::ManuallyDrop::new(unsafe { Entry::from_bits(bits) })));
        slot.store(bits, Release);
        entry
    })
}

#[inline]
pub fn socket(fd: Fd) -> Option<Arc<Socket>> {
    let Entry::Socket(socket) = get(fd)? else { return None };
    (!vfork::is_child() || vfork::still_has(fd, &socket)).then_some(socket)
}

/// The same, unless it was closed where no hook saw it.
pub fn confirmed_socket(fd: Fd) -> Option<Arc<Socket>> {
    socket(fd).filter(|socket| socket.enrolled().is_none() || socket.confirm(fd, Moment::enter()))
}

#[inline]
pub fn epoll(fd: Fd) -> Option<Arc<Epoll>> {
    if let Entry::Epoll(epoll) = get(fd)? { Some(epoll) } else { None }
}

pub fn numbers_from(first: Fd) -> impl Iterator<Item = Fd> {
    (first.max(0)..=HIGHEST.load(Relaxed)).filter(|fd| has(*fd))
}

/// Each file once.
pub fn entries() -> impl Iterator<Item = Entry> {
    numbers_from(0).filter_map(|fd| get(fd).filter(|entry| entry.numbers().any() == fd))
}

pub fn sockets() -> Vec<Arc<Socket>> {
    entries()
        .filter_map(|entry| if let Entry::Socket(socket) = entry { Some(socket) } else { None })
        .collect()
}

pub fn with<R>(work: impl FnOnce(&mut Table) -> R) -> R {
    let (result, closed) = with_closed(work);
    closing::after_closing(closed);
    result
}

/// The same, for a caller that has yet to close the descriptors that `work` takes from sockets.
pub fn with_closed<R>(work: impl FnOnce(&mut Table) -> R) -> (R, Closed) {
    signals::deferring(|| {
        let mut table = STRUCTURE.lock();
        (work(&mut table), std::mem::take(&mut table.closed))
    })
}

/// Whether closing it changes anything of ours.
#[inline]
pub fn knows(fd: Fd) -> bool {
    has(fd) || notes::get(fd) != Note::Unknown
}

pub fn known_in(numbers: std::ops::RangeInclusive<Fd>) -> impl Iterator<Item = Fd> {
    let last = HIGHEST.load(Relaxed).max(notes::highest()).min(*numbers.end());
    (*numbers.start()..=last).filter(|fd| knows(*fd))
}

/// For a number that a call has just given: whatever had it was closed where no hook saw it.
pub fn forget(fd: Fd) {
    if knows(fd) && !vfork::is_child() {
        with(|table| table.set(fd, None));
    }
}

pub fn lock_for_fork() -> SpinGuard<'static, Table> {
    STRUCTURE.lock()
}

/// In a forked child: the threads that were cloning are not here.
pub fn unlock_slots() {
    numbers_from(0).for_each(|fd| _ = SLOTS[fd as usize].fetch_and(!LOCKED, Relaxed));
}

impl Table {
    /// Makes `fd` stand for `entry`, or for nothing of ours.
    pub fn set(&mut self, fd: Fd, entry: Option<Entry>) {
        notes::set(fd, Note::Unknown);
        let Some(slot) = SLOTS.get(fd as usize).filter(|_| entry.is_some() || has(fd)) else {
            return;
        };
        let new = entry.as_ref().map_or(0, Entry::bits);
        if let Some(entry) = entry {
            entry.numbers().count.fetch_add(1, Relaxed);
            entry.numbers().any.store(fd, Relaxed);
            HIGHEST.fetch_max(fd, Relaxed);
            std::mem::forget(entry);
        }
        let old = lock_slot(slot);
        slot.store(new, Release);
        // SAFETY: the slot has given up this reference.
        let Some(old) = (old != 0).then(|| unsafe { Entry::from_bits(old) }) else { return };
        let numbers = old.numbers();
        if numbers.count.fetch_sub(1, Relaxed) > 1 {
            numbers.any.store(self.numbers_of(&old).next().unwrap_or(-1), Relaxed);
        } else {
            numbers.any.store(-1, Relaxed);
            match &old {
                Entry::Socket(socket) => socket.leave_epolls(self),
                Entry::Epoll(epoll) => epoll.close(),
                Entry::Ring(_) => {}
            }
        }
        if let Entry::Socket(socket) = old
            && socket.phase() != Phase::Plain
        {
            self.closed.push(socket);
        }
    }

    pub fn numbers_of(&self, entry: &Entry) -> impl Iterator<Item = Fd> + use<> {
        let (bits, numbers) = (entry.bits(), entry.numbers());
        let is_its = move |fd: &Fd| {
            SLOTS.get(*fd as usize).is_some_and(|slot| slot.load(Relaxed) & !LOCKED == bits)
        };
        let (count, any) = (numbers.count.load(Relaxed), numbers.any());
        numbers_from(if count == 1 && is_its(&any) { any } else { 0 })
            .filter(is_its)
            .take(count as usize)
    }
}
