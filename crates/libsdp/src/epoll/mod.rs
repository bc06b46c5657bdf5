//! epoll over descriptors of which some are enrolled.
//!
//! The kernel's instance stays the program's. Entries for other descriptors, and for fresh sockets,
//! are in it as they were given. An enrolled socket has a tagged entry there instead, for what TCP
//! has to say, and so does the instance's waker. A wait costs nothing for a connection that is idle.

mod entry;
mod instance;

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::{Duration, Instant};

use libc::{EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLL_CTL_MOD, epoll_event};
use rustix::io::Errno;
use softib_sdp_link::{Bell, tcp};
use softib_shm::SpinLock;

use crate::absence::{self, Moment};
use crate::attachment::Attachment;
use crate::bell::OwnBell;
use crate::socket::{Phase, Socket};
use crate::table::{self, Numbers, Table};
use crate::{Fd, Result, signals, sleep, spin};
use entry::{Entry, ONE_SHOT};
pub use instance::Instance;

/// A move brings a few knocks in a row. A peer that never stops must not hold up a `poll`.
const MOST_LOOKS: usize = 8;

/// An epoll instance as this process knows it.
pub struct Epoll {
    pub numbers: Numbers,
    pub instance: SpinLock<Instance>,
    /// Threads that are in the kernel's wait, or about to be.
    pub sleepers: AtomicU32,
    /// Its descriptor is itself polled, so the kernel must always know whether it is ready.
    is_exposed: AtomicBool,
    /// As in its instance, for those who may not take the lock.
    is_awaited: AtomicBool,
    /// It came with a fork and has not been used since, so the kernel's entries are the parent's.
    is_borrowed: AtomicBool,
    /// Under the table's lock: the instances that have been added to this one.
    nested: SpinLock<Vec<std::sync::Weak<Epoll>>>,
    has_nested: AtomicBool,
    spins: AtomicU32,
}

/// Set once a borrowed instance has an entry to give back to the kernel at its first use.
pub static OWES_KERNEL: AtomicBool = AtomicBool::new(false);

/// The kernel's wait, with the program's signal mask.
pub type KernelWait<'a> = &'a dyn Fn(&mut [epoll_event], Option<Duration>) -> Result<usize>;

pub fn has_one_shot_entry(socket: &Socket) -> bool {
    socket.watchers.lock().iter().any(|(epoll, key)| {
        let is_one_shot = |entry: &Entry| entry.event.events & ONE_SHOT != 0;
        epoll
            .upgrade()
            .is_some_and(|epoll| epoll.instance.lock().entries.get(key).is_some_and(is_one_shot))
    })
}

impl Epoll {
    pub fn new() -> Arc<Self> {
        Arc::new(Self {
            numbers: Numbers::default(),
            instance: SpinLock::default(),
            sleepers: AtomicU32::new(0),
            is_exposed: AtomicBool::new(false),
            is_awaited: AtomicBool::new(false),
            is_borrowed: AtomicBool::new(false),
            nested: SpinLock::default(),
            has_nested: AtomicBool::new(false),
            spins: AtomicU32::new(0),
        })
    }

    pub fn note_forked(&self) {
        self.sleepers.store(0, Relaxed);
        self.is_borrowed.store(true, Relaxed);
    }

    #[inline]
    pub fn note_used(&self) {
        if self.is_borrowed.load(Relaxed) {
            self.change(|instance, fd| {
                self.is_borrowed.store(false, Relaxed);
                let is_retired = |entry: &Entry| entry.socket.phase() == Phase::Plain;
                let retired = instance.entries.iter().filter(|(_, entry)| is_retired(entry));
                for key in retired.map(|(key, _)| *key).collect::<Vec<_>>() {
                    instance.follow(fd, key);
                    instance.remove(key);
                }
            });
        }
    }

    /// Changes the instance, and then tells whoever waits for it of what may have become ready.
    fn change<R>(&self, work: impl FnOnce(&mut Instance, Fd) -> R) -> R {
        signals::deferring(|| {
            let (mut instance, fd) = (self.instance.lock(), self.numbers.any());
            let result = work(&mut instance, fd);
            std::sync::atomic::fence(SeqCst);
            if self.sleepers.load(SeqCst) > 0 || self.is_exposed.load(Relaxed) {
                self.announce(&mut instance);
            }
            result
        })
    }

    /// Leaves the waker readable if an entry is ready, and all others cold.
    #[cold]
    fn announce(&self, instance: &mut Instance) {
        let fd = self.numbers.any();
        instance.deadline = Some(Instant::now());
        let mut is_ready = instance.has_ready_entry(fd);
        let has_timers = instance.cool_all(fd).is_some();
        is_ready |= !instance.queue.is_empty() && instance.has_ready_entry(fd);
        // A sleeper sets its own time.
        if (is_ready
            || (has_timers && self.sleepers.load(SeqCst) > 0)
            || !instance.queue.is_empty())
            && let Some(waker) = instance.make_waker(fd)
        {
            OwnBell.knock(waker.subscriber(u32::MAX));
        }
    }

    pub fn expose(&self) {
        self.is_exposed.store(true, Relaxed);
    }

    pub fn is_awaited(&self) -> bool {
        self.is_awaited.load(Relaxed)
    }

    /// A wait past libc would get our tagged entries, so there are none before one through it.
    #[inline]
    fn note_awaited(&self) {
        if !self.is_awaited() {
            self.change(Instance::note_awaited);
            self.is_awaited.store(true, Relaxed);
            crate::offer::HAS_EVENT_LOOP.store(true, Relaxed);
        }
    }

    /// Brings the descriptor's readability up to date, before something polls it.
    pub fn reflect(&self) {
        self.note_used();
        self.note_awaited();
        self.reflect_nested();
        self.change(|instance, _| instance.take_knocks());
    }

    /// Whether the descriptor, which the kernel has just found readable, has an event for the
    /// program. A knock may have brought news for the library alone.
    pub fn has_event(&self) -> bool {
        for _ in 0..MOST_LOOKS {
            self.reflect();
            if tcp::poll(self.numbers.any()) & libc::POLLIN == 0 {
                return false;
            }
            if self.change(|instance, fd| instance.has_ready_entry(fd) || !instance.has_knock()) {
                break;
            }
        }
        true
    }

    #[inline]
    fn reflect_nested(&self) {
        if self.has_nested.load(Relaxed) {
            let nested = table::with(|_| self.nested.lock().clone());
            nested.iter().filter_map(|inner| inner.upgrade()).for_each(|inner| inner.reflect());
        }
    }

    /// After the kernel has added `inner`, or deleted it.
    pub fn nest(&self, inner: &Arc<Self>, added: bool) {
        table::with(|_| {
            let mut nested = self.nested.lock();
            nested.retain(|other| other.strong_count() > 0 && other.as_ptr() != Arc::as_ptr(inner));
            nested.extend(added.then(|| Arc::downgrade(inner)));
        });
        self.has_nested.store(true, Relaxed);
        inner.expose();
        inner.reflect();
    }

    /// The socket has been enrolled, or retired.
    pub fn follow(&self, key: Fd, socket: &Arc<Socket>) {
        if self.is_borrowed.load(Relaxed) && socket.phase() == Phase::Plain {
            return OWES_KERNEL.store(true, Relaxed);
        }
        self.change(|instance, fd| {
            if instance.entries.get(&key).is_some_and(|entry| Arc::ptr_eq(&entry.socket, socket)) {
                instance.follow(fd, key);
            }
        });
    }

    /// Gives the kernel the program's own entry for good, even if the socket is still enrolled.
    pub fn leave_to_kernel(&self, key: Fd, socket: &Arc<Socket>) {
        if !self.has(key) {
            return;
        }
        self.change(|instance, fd| {
            if instance.entries.get(&key).is_some_and(|entry| Arc::ptr_eq(&entry.socket, socket)) {
                instance.give_back(fd, key);
                instance.remove(key);
            }
        });
    }

    /// Whether the entry is this process's own, and not only its parent's.
    pub fn has(&self, key: Fd) -> bool {
        !self.is_borrowed.load(Relaxed)
            && self.instance.lock().entries.get(&key).is_some_and(|entry| !entry.is_deleted)
    }

    /// For a socket that has been seen to be ready, whose peer may not have knocked yet.
    pub fn note_ready(&self, key: Fd) {
        self.instance.lock().enqueue(key);
    }

    /// Takes an entry from the kernel, as the closing of its socket would.
    pub fn delete(&self, key: Fd) {
        if !self.is_borrowed.load(Relaxed) {
            let _ = entry::control(self.numbers.any(), EPOLL_CTL_DEL, key, entry::tagged(key, 0));
        }
    }

    pub fn forget(&self, key: Fd, socket: &Arc<Socket>) {
        let mut instance = self.instance.lock();
        let is_owed = self.is_borrowed.load(Relaxed) && socket.phase() == Phase::Plain;
        if !is_owed
            && instance.entries.get(&key).is_some_and(|entry| Arc::ptr_eq(&entry.socket, socket))
        {
            instance.remove(key);
        }
    }

    pub fn close(&self) {
        let mut instance = self.instance.lock();
        instance
            .entries
            .keys()
            .copied()
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|key| instance.remove(key));
        *instance = Instance::default();
    }

    pub fn control(
        self: &Arc<Self>,
        operation: c_int,
        key: Fd,
        socket: &Arc<Socket>,
        event: epoll_event,
    ) -> Result<()> {
        self.note_used();
        if operation != EPOLL_CTL_DEL
            && event.events & ONE_SHOT != 0
            && socket.phase() == Phase::Fresh
        {
            table::with(|table| socket.enrol_or_pin(table));
        }
        let known = self.change(|instance, fd| {
            let entry = instance
                .entries
                .get_mut(&key)
                .filter(|entry| Arc::ptr_eq(&entry.socket, socket))?;
            let allowed = match (entry.is_emulated, operation, entry.is_deleted) {
                (false, ..) => entry::control(fd, operation, key, event),
                (true, EPOLL_CTL_ADD, true) | (true, EPOLL_CTL_DEL, false) => Ok(()),
                (true, EPOLL_CTL_MOD, false)
                    if (event.events | entry.event.events) & libc::EPOLLEXCLUSIVE as u32 == 0 =>
                {
                    Ok(())
                }
                (true, EPOLL_CTL_ADD, false) => Err(Errno::EXIST),
                (true, EPOLL_CTL_MOD | EPOLL_CTL_DEL, true) => Err(Errno::NOENT),
                _ => Err(Errno::INVAL),
            };
            if allowed.is_ok() {
                (entry.event, entry.is_deleted, entry.is_spent) =
                    (event, operation == EPOLL_CTL_DEL, false);
                entry.last_edge = None;
                if operation != EPOLL_CTL_DEL {
                    instance.follow(fd, key);
                    instance.enqueue(key);
                }
            }
            Some(allowed)
        });
        known.unwrap_or_else(|| table::with(|table| self.add(table, operation, key, socket, event)))
    }

    /// For an entry that we do not have. The kernel may, from before an `exec`.
    fn add(
        self: &Arc<Self>,
        _: &mut Table,
        operation: c_int,
        key: Fd,
        socket: &Arc<Socket>,
        event: epoll_event,
    ) -> Result<()> {
        let is_ours = !matches!(socket.phase(), Phase::Plain | Phase::Listening);
        self.change(|instance, fd| {
            let emulates = socket.enrolled().is_some() && instance.is_awaited;
            let asked = if emulates {
                entry::tagged(key, entry::SENTINELS as u32 | entry::EDGE)
            } else {
                event
            };
            entry::control(fd, operation, key, asked)?;
            if operation == EPOLL_CTL_DEL || !is_ours {
                return Ok(());
            }
            instance.remove(key);
            let entry = instance.entries.entry(key).or_insert(Entry::new(socket.clone(), event));
            if emulates {
                (entry.is_emulated, entry.from_tcp) = (true, Some(entry::SENTINELS));
                instance.begin_emulating(key);
            }
            Ok::<_, Errno>(())
        })?;
        let mut watchers = socket.watchers.lock();
        watchers.retain(|(epoll, other)| {
            epoll.strong_count() > 0 && (epoll.as_ptr(), *other) != (Arc::as_ptr(self), key)
        });
        watchers.push((Arc::downgrade(self), key));
        Ok(())
    }

    /// Sorts out the `count` events that the kernel has put in `out`, and adds ours.
    #[inline]
    fn harvest(
        &self,
        out: &mut [epoll_event],
        count: usize,
        call: (Moment, Option<Instant>),
    ) -> usize {
        self.change(|instance, fd| {
            let kept = instance.sift(&mut out[..count]);
            if kept > 0 {
                absence::note_other_event();
            }
            instance.deadline = call.1;
            kept + instance.collect(fd, call.0, &mut out[kept..])
        })
    }

    /// Adds to `count` events those of entries that have just gone back to the kernel.
    #[cold]
    fn top_up(&self, out: &mut [epoll_event], mut count: usize, kernel: KernelWait) -> usize {
        let first = count;
        let asked = kernel(&mut out[first..], Some(Duration::ZERO)).unwrap_or(0);
        let kept = self.change(|instance, _| instance.sift(&mut out[first..first + asked]));
        for index in first..first + kept {
            let event = out[index];
            // The kernel repeats those that are level-triggered.
            match out[..first].iter_mut().find(|known| ({ known.u64 }) == { event.u64 }) {
                Some(known) => known.events |= event.events,
                None => (out[count], count) = (event, count + 1),
            }
        }
        count
    }

    pub fn wait(
        &self,
        out: &mut [epoll_event],
        timeout: Option<Duration>,
        has_mask: bool,
        kernel: KernelWait,
    ) -> Result<usize> {
        signals::forget_handled();
        self.note_used();
        self.note_awaited();
        Attachment::follow_parent();
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        let call = (Moment::enter(), deadline);
        let (emulates, share) = signals::deferring(|| {
            let mut instance = self.instance.lock();
            instance.kernels_turn ^= true;
            let half = (out.len() + usize::from(instance.kernels_turn)) / 2;
            let is_contested = out.len() <= instance.emulated * 2 && instance.has_news();
            (instance.emulated > 0, if is_contested { half } else { out.len() })
        });
        self.reflect_nested();
        let mut count = 0;
        if emulates {
            let asked =
                if share == 0 { Ok(0) } else { kernel(&mut out[..share], Some(Duration::ZERO)) };
            count = self.harvest(out, asked.unwrap_or(0), call);
            let has_given_back = || std::mem::take(&mut self.instance.lock().has_given_back);
            let has_given_back = signals::deferring(has_given_back);
            if count == 0 && (has_given_back || asked == Ok(share)) {
                count = kernel(out, Some(Duration::ZERO))
                    .map(|count| self.harvest(out, count, call))?;
            } else if has_given_back && count < out.len() {
                count = self.top_up(out, count, kernel);
            }
            if count == 0 {
                asked?;
            }
        }
        let mut is_late = emulates && timeout == Some(Duration::ZERO);
        while count == 0 && !is_late {
            let asked = self.await_events(out, deadline, has_mask, kernel)?;
            count = self.harvest(out, asked, call);
            is_late = count == 0 && sleep::time_left(deadline) == Some(Duration::ZERO);
            self.reflect_nested();
        }
        absence::leave();
        Ok(count)
    }

    /// Gives how many events the kernel has put in `out`.
    #[inline]
    fn await_events(
        &self,
        out: &mut [epoll_event],
        deadline: Option<Instant>,
        has_mask: bool,
        kernel: KernelWait,
    ) -> Result<usize> {
        let spinner = signals::deferring(|| {
            let instance = self.instance.lock();
            let looks = spin::LOOKS_PER_ROUND / (1 + instance.hot_count() as u32 / 8);
            instance.peer_cpu.zip(Some(looks)).filter(|_| instance.hot_count() > 0 && !has_mask)
        });
        if let Some((peer_cpu, looks)) = spinner {
            let mut asked = Ok(0);
            let look = |ask_kernel| match ask_kernel {
                true => {
                    asked = kernel(out, Some(Duration::ZERO));
                    asked != Ok(0)
                }
                false => signals::deferring(|| self.instance.lock().has_news()),
            };
            if spin::spin(peer_cpu, looks, deadline, look) && !signals::was_interrupted() {
                // A peer that keeps us looking must not hide what the kernel has.
                return if asked == Ok(0) && self.is_restless() {
                    kernel(out, Some(Duration::ZERO))
                } else {
                    asked
                };
            }
            if asked != Ok(0) {
                return asked;
            }
        }
        if signals::was_interrupted() {
            return Err(Errno::INTR);
        }

        self.sleepers.fetch_add(1, SeqCst);
        let next_look = signals::deferring(|| self.instance.lock().cool_all(self.numbers.any()));
        let outcome = kernel(out, sleep::time_left(deadline.into_iter().chain(next_look).min()));
        self.sleepers.fetch_sub(1, SeqCst);
        outcome
    }

    /// True now and then, for spins that have ended without the kernel's being asked.
    fn is_restless(&self) -> bool {
        self.spins.fetch_add(1, Relaxed).is_multiple_of(64)
    }
}
