//! A TCP socket as one process knows it, on its way from the kernel to SDP.
//!
//! A fresh connection is left wholly to the kernel, and so costs what it did. It is *enrolled* when
//! it has carried some traffic, or when another process or thread could be using it unseen. From
//! then on every call goes through its [`End`], and none blocks in the kernel, so the bytes can
//! change their way at any moment.

use std::net::SocketAddr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU8, AtomicU32, AtomicU64};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use softib_sdp_link::{End, EndFlags, EndState, Note, Reason, tcp};
use softib_shm::{SpinLock, is_single_threaded};

use crate::absence::Moment;
use crate::attachment::Attachment;
use crate::epoll::Epoll;
use crate::listening::Listener;
use crate::mapping::Mapping;
use crate::records::Record;
use crate::settings::{level, log};
use crate::table::{self, Entry, Numbers, Table};
use crate::{Direction, Fd, door, loan, notes, offer, options, vfork};

/// How far the library has taken a socket over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Unconnected,
    Fresh,
    Enrolled,
    Listening,
    /// It has left the table, or is about to.
    Plain,
}

const PHASES: [Phase; 5] =
    [Phase::Unconnected, Phase::Fresh, Phase::Enrolled, Phase::Listening, Phase::Plain];
/// In the state word: no native call may start.
const CHANGING: u32 = 0x80;
/// The state word counts native calls from here up.
const NATIVE_CALL: u32 = 0x100;

/// A TCP socket of this process, which all its descriptors for it share.
#[derive(Default)]
pub struct Socket {
    pub numbers: Numbers,
    state: AtomicU32,
    pub record: OnceLock<Record>,
    pub mapping: Mapping,
    /// The flags that its end is to have.
    pub flags: AtomicU32,
    /// Another process may have it, and would not learn that it has been connected.
    pub forked_unconnected: AtomicBool,
    /// While it is fresh: its calls, and the bytes written and read.
    calls: AtomicU64,
    bytes: [AtomicU64; 2],
    /// The number that was last seen to be this socket's, and when.
    identified: (AtomicI32, AtomicU64),
    /// The program has waited in the library for its bytes, or has asked for them again and again.
    pub is_awaited: AtomicBool,
    /// How many reads in a row have found nothing, plus one once any has not been allowed to wait.
    pub empty_reads: AtomicU32,
    /// Its cookie, while it has a door.
    pub door: AtomicU64,
    pub listener: OnceLock<Listener>,
    /// Where it connects once its Hello has been answered.
    pub destination: OnceLock<SocketAddr>,
    /// 0 until a multi-threaded program needs it, and then 1 or 2.
    pub nonblocking: AtomicU8,
    /// Under the table's lock: the epoll instances that have an entry for it, and their keys.
    pub watchers: SpinLock<Vec<(Weak<Epoll>, Fd)>>,
}

/// Whether a call on a socket goes to the kernel or is emulated.
pub enum Access<'a> {
    /// While this is held, the socket is not enrolled.
    Native(#[expect(dead_code, reason = "it acts when it is dropped")] Option<NativeCall<'a>>),
    Emulated(&'a End, Moment),
}

/// Marks a call that is in the kernel, until it is dropped.
pub struct NativeCall<'a>(&'a Socket);

impl Drop for NativeCall<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.state.fetch_sub(NATIVE_CALL, Release);
    }
}

impl Socket {
    pub fn new(phase: Phase, flags: EndFlags) -> Arc<Self> {
        Arc::new(Self {
            state: (phase as u32).into(),
            flags: flags.bits().into(),
            ..Self::default()
        })
    }

    #[inline]
    pub fn phase(&self) -> Phase {
        PHASES[(self.state.load(Acquire) % CHANGING) as usize]
    }

    pub fn set_phase(&self, _: &mut Table, phase: Phase) {
        let _ = self.state.fetch_update(AcqRel, Acquire, |state| {
            Some(state - state % NATIVE_CALL + phase as u32)
        });
    }

    /// `None` also if a child of a raw fork has given the record away.
    #[inline]
    pub fn end(&self) -> Option<&End> {
        let record = self.record.get()?;
        Some(record.end()).filter(|end| end.cookie.load(Relaxed) == record.cookie)
    }

    /// `Some` if calls on it must be emulated.
    #[inline]
    pub fn enrolled(&self) -> Option<&End> {
        self.end().filter(|end| {
            self.phase() == Phase::Enrolled
                && (end.state() != EndState::Pinned
                    || end.pending_error.load(Relaxed) != 0
                    || loan::is_out(end))
        })
    }

    pub fn is_shared(&self) -> bool {
        self.record.get().is_some_and(Record::is_shared)
    }

    /// Whether another process may have it.
    pub fn may_be_elsewhere(&self) -> bool {
        self.is_shared() || self.flags.load(Relaxed) & EndFlags::EXCUSED.bits() != 0
    }

    /// Counts a native call.
    #[inline]
    pub fn count(&self, direction: Direction, bytes: usize) {
        self.calls.store(self.calls.load(Relaxed) + 1, Relaxed);
        self.bytes[direction as usize].fetch_add(bytes as u64, Relaxed);
    }

    pub fn has_carried(&self) -> bool {
        self.end().map_or(&self.calls, |end| &end.calls).load(Relaxed) > 0
    }

    fn blocks(&self, fd: Fd) -> bool {
        if self.nonblocking.load(Relaxed) == 0 {
            self.nonblocking.store(1 + u8::from(options::is_nonblocking(fd)), Relaxed);
        }
        self.nonblocking.load(Relaxed) == 1
    }

    /// How a call is to be made that is sure to move `coming` bytes, and that may wait.
    #[inline]
    pub fn access(self: &Arc<Self>, fd: Fd, coming: usize, may_wait: bool) -> Access<'_> {
        Attachment::get();
        if self.phase() == Phase::Fresh
            && (offer::is_first_due(&self.calls, &self.bytes, coming)
                || (may_wait && !is_single_threaded() && self.blocks(fd)))
        {
            table::with(|table| self.enrol(table));
        }
        loop {
            match self.phase() {
                Phase::Enrolled => return self.access_enrolled(fd, coming),
                Phase::Plain | Phase::Listening => return Access::Native(None),
                Phase::Fresh | Phase::Unconnected => {}
            }
            let (before, call) = (self.state.fetch_add(NATIVE_CALL, Acquire), NativeCall(self));
            if before % NATIVE_CALL <= Phase::Fresh as u32 {
                return Access::Native(Some(call));
            }
            drop(call);
            rustix::thread::sched_yield();
        }
    }

    #[inline]
    fn access_enrolled(self: &Arc<Self>, fd: Fd, coming: usize) -> Access<'_> {
        let moment = Moment::enter();
        if !self.confirm(fd, moment) {
            return Access::Native(None);
        }
        if let Some(end) = self.enrolled() {
            offer::consider(self, end, fd, coming);
        }
        match self.enrolled() {
            Some(end) => Access::Emulated(end, moment),
            None => {
                table::with(|table| self.retire(table));
                Access::Native(None)
            }
        }
    }

    /// Whether `fd` is still this socket. It may have been closed where no hook saw it.
    #[inline]
    fn is_at(&self, fd: Fd, moment: Moment) -> bool {
        let (number, time) = &self.identified;
        if number.load(Relaxed) == fd && !moment.may_have_closed_since(time.load(Relaxed)) {
            return true;
        }
        let is_same = self.record.get().is_none_or(|record| tcp::cookie(fd) == Some(record.cookie));
        number.store(if is_same { fd } else { -1 }, Relaxed);
        time.store(moment.now, Relaxed);
        is_same
    }

    /// One of its descriptors that is still open.
    #[inline]
    pub fn open_number(&self, moment: Moment) -> Option<Fd> {
        let others = table::numbers_from(0).filter(|fd| table::holds(*fd, self));
        [self.numbers.any()].into_iter().chain(others).find(|fd| self.is_at(*fd, moment))
    }

    /// Whether this process has it under another number than `fd` too.
    pub fn has_copies(&self, fd: Fd) -> bool {
        if self.numbers.count() <= 1 {
            return false;
        }
        let moment = Moment::enter();
        table::numbers_from(0)
            .any(|other| other != fd && table::holds(other, self) && self.confirm(other, moment))
    }

    /// The same as `is_at`, and forgets the number if it is not.
    #[inline]
    pub fn confirm(&self, fd: Fd, moment: Moment) -> bool {
        let is_same = self.is_at(fd, moment);
        if !is_same && !vfork::is_child() {
            table::with(|table| table::holds(fd, self).then(|| table.set(fd, None)));
        }
        is_same
    }

    /// False if a native call is under way.
    pub fn enrol(self: &Arc<Self>, table: &mut Table) -> bool {
        let (from, fd) = (self.phase(), self.numbers.any());
        if !matches!(from, Phase::Fresh | Phase::Unconnected) {
            return true;
        }
        let changing = from as u32 | CHANGING;
        if self.state.compare_exchange(from as u32, changing, AcqRel, Acquire).is_err() {
            return false;
        }
        if options::USES_KERNEL_OPTIONS.load(Relaxed) && options::needs_kernel(fd) {
            self.pin(table, Reason::Option);
            return true;
        }
        let cookie = tcp::cookie(fd).filter(|_| options::is_tcp(fd));
        let Some(record) = cookie.and_then(|cookie| table.pages.take(cookie)) else {
            self.pin(table, Reason::Limit);
            return true;
        };
        let end = self.record.get_or_init(|| record).end();
        end.set_flag(EndFlags::from_bits_retain(self.flags.load(Relaxed)), true);
        end.calls.store(self.calls.load(Relaxed), Relaxed);
        end.next_offer.store(offer::FIRST_CALLS, Relaxed);
        for (total, count) in end.tcp_bytes.iter().zip(&self.bytes) {
            total.store(count.load(Relaxed), Relaxed);
        }
        options::mirror(fd, end);
        self.set_phase(table, Phase::Enrolled);
        self.each_watcher(|epoll, key| epoll.follow(key, self));
        true
    }

    /// For a fresh socket that must not stay so. Native calls of other threads do not block.
    pub fn enrol_or_pin(self: &Arc<Self>, table: &mut Table) {
        const PATIENCE: u64 = 200;
        for attempt in 0..PATIENCE {
            if self.enrol(table) {
                return;
            }
            std::thread::sleep(Duration::from_micros(attempt / 4));
        }
        self.pin(table, Reason::Forked);
    }

    /// Leaves one that is not enrolled to the kernel for good.
    pub fn pin(self: &Arc<Self>, table: &mut Table, reason: Reason) {
        let fd = self.numbers.any();
        let numbers: Vec<_> = table.numbers_of(&Entry::Socket(self.clone())).collect();
        let is_listener = self.phase() == Phase::Listening;
        self.set_phase(table, Phase::Plain);
        door::close(self);
        self.mapping.release();
        self.each_watcher(|epoll, key| epoll.follow(key, self));
        for number in numbers {
            table.set(number, None);
            if let Some(end) = self.end().filter(|end| end.has(EndFlags::HAS_LINKED)) {
                let bytes = end.sdp_bytes.each_ref().map(|bytes| bytes.load(Relaxed));
                table.carried.insert(number, (end.cookie.load(Relaxed), bytes));
            }
            notes::set(number, if is_listener { Note::Unknown } else { Note::Tcp(reason) });
        }
        if reason.hides_bytes() && !is_listener {
            notes::hide(table, fd);
        }
    }

    /// The same for an enrolled one, whose end has the reason.
    pub fn retire(self: &Arc<Self>, table: &mut Table) {
        if self.phase() != Phase::Plain && !vfork::is_child() {
            let (fd, reason) = (self.numbers.any(), self.end().map_or(Reason::Forked, End::reason));
            log(level::SUMMARY, format_args!("descriptor {fd} is on TCP: {}", reason.text()));
            self.pin(table, reason);
        }
    }

    /// Another program may use it for a while, and then the counts start again.
    pub fn excuse(&self) {
        self.flags.fetch_or(EndFlags::EXCUSED.bits(), Relaxed);
        if let Some(end) = self.end() {
            end.set_flag(EndFlags::EXCUSED, true);
        }
    }

    /// The table does not know the numbers of a socket that has been retired.
    pub fn retired_as(&self, fd: Fd) -> bool {
        let is_its = |record: &Record| tcp::cookie(fd) == Some(record.cookie);
        let is_retired = self.phase() == Phase::Plain || self.numbers.any() < 0;
        is_retired && self.record.get().is_some_and(is_its)
    }

    pub fn each_watcher(&self, mut each: impl FnMut(&Epoll, Fd)) {
        for (epoll, key) in self.watchers.lock().iter() {
            epoll.upgrade().inspect(|epoll| each(epoll, *key));
        }
    }

    /// Its last descriptor in this process has gone.
    pub fn leave_epolls(self: &Arc<Self>, _: &mut Table) {
        self.each_watcher(|epoll, key| epoll.forget(key, self));
        self.watchers.lock().clear();
    }
}
