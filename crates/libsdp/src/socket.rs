//! A TCP socket as one process knows it, on its way from the kernel to SDP.
//!
//! A fresh connection is left wholly to the kernel, and so costs what it did. It is *enrolled* when
//! it has carried some traffic, or when another process or thread could be using it unseen. From
//! then on every call goes through its [`End`](softib_sdp_link::End), and none blocks in the kernel,
//! so the bytes can change their way at any moment.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use rustix::time::Timespec;
use softib_adapter::control::SdpRequest;
use softib_sdp_link::{EndState, Handle, Reason, flag};
use softib_shm::{SpinLock, is_single_threaded};

use crate::attachment::Attachment;
use crate::epoll::Epoll;
use crate::settings::{level, log};
use crate::table::{self, Entry, Numbers, Table};
use crate::{Fd, identity, inflow, tcp};

/// Either makes an end offer SDP. The move costs about as much as ten calls on TCP.
const OFFER_AFTER_CALLS: u32 = 16;
const OFFER_AFTER_BYTES: u64 = 128 << 10;
/// An offer is withdrawn after both, since an enrolled connection on TCP is a little slower.
const OFFER_CALLS: u32 = 1024;
const OFFER_TIME: Duration = Duration::from_secs(2);
/// A writer could put megabytes into TCP before its peer has read enough to offer too. So it waits
/// for that, once, after this much and for at most this long.
const PAUSE_AFTER_BYTES: u64 = 512 << 10;
const PAUSE_TIME: Duration = Duration::from_millis(5);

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

pub struct Socket {
    pub numbers: Numbers,
    state: AtomicU32,
    handle: OnceLock<Handle<'static>>,
    pub passive: bool,
    /// Another process may have it, and would not learn that it has been connected.
    pub forked_unconnected: AtomicBool,
    calls: AtomicU32,
    bytes: AtomicU64,
    offered_at: OnceLock<Instant>,
    has_paused: AtomicBool,
    /// Set if it was retired with epoll entries still to be given back.
    inode: OnceLock<u64>,
    /// When it came from another process, and `calls` then. `None` once it is put to some purpose.
    inherited: SpinLock<Option<(Instant, u32)>>,
    /// 0 until a multi-threaded program needs it, and then 1 or 2.
    pub nonblocking: AtomicU8,
    /// Under the table's lock: the epoll instances that have an entry for it, and their keys.
    pub watchers: SpinLock<Vec<(Weak<Epoll>, Fd)>>,
}

pub enum Access<'a> {
    /// While this is held, the socket is not enrolled.
    Native(#[expect(dead_code, reason = "it acts when it is dropped")] Option<NativeCall<'a>>),
    Emulated(Handle<'static>),
}

pub struct NativeCall<'a>(&'a Socket);

impl Drop for NativeCall<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.state.fetch_sub(NATIVE_CALL, Release);
    }
}

impl Socket {
    pub fn new(phase: Phase, passive: bool) -> Arc<Self> {
        Arc::new(Self {
            numbers: Numbers::none(),
            state: AtomicU32::new(phase as u32),
            handle: OnceLock::new(),
            passive,
            forked_unconnected: AtomicBool::new(false),
            calls: AtomicU32::new(0),
            bytes: AtomicU64::new(0),
            offered_at: OnceLock::new(),
            has_paused: AtomicBool::new(false),
            inode: OnceLock::new(),
            inherited: SpinLock::new(None),
            nonblocking: AtomicU8::new(0),
            watchers: SpinLock::default(),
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

    /// That of a listener too.
    #[inline]
    pub fn handle(&self) -> Option<Handle<'static>> {
        self.handle.get().copied()
    }

    /// `Some` if calls on it must be emulated.
    #[inline]
    pub fn enrolled(&self) -> Option<Handle<'static>> {
        self.handle().filter(|handle| {
            self.phase() == Phase::Enrolled && !handle.end.has(flag::NATIVE) && handle.is_live()
        })
    }

    #[inline]
    pub fn count(&self, bytes: usize) {
        if bytes > 0 {
            self.calls.store(self.calls.load(Relaxed).saturating_add(1), Relaxed);
            self.bytes.store(self.bytes.load(Relaxed).saturating_add(bytes as u64), Relaxed);
        }
    }

    #[inline]
    fn is_due(&self, coming: usize) -> bool {
        let bytes = self.bytes.load(Relaxed).saturating_add(coming as u64);
        self.calls.load(Relaxed) >= OFFER_AFTER_CALLS || bytes >= OFFER_AFTER_BYTES
    }

    fn blocks(&self, fd: Fd) -> bool {
        if self.nonblocking.load(Relaxed) == 0 {
            self.nonblocking.store(1 + u8::from(tcp::is_nonblocking(fd)), Relaxed);
        }
        self.nonblocking.load(Relaxed) == 1
    }

    /// How a call is to be made that is sure to move `coming` bytes, and that may wait.
    #[inline]
    pub fn access(self: &Arc<Self>, fd: Fd, coming: usize, may_wait: bool) -> Access<'_> {
        if self.phase() == Phase::Fresh
            && (self.is_due(coming) || (may_wait && !is_single_threaded() && self.blocks(fd)))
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
        match self.enrolled().map(|handle| (handle, handle.end.state())) {
            Some((handle, EndState::Enrolled)) if self.is_due(coming) => self.offer(fd, handle),
            Some((handle, EndState::Offered)) if self.has_offered_in_vain() => {
                handle.return_to_tcp(Reason::PeerSilent);
            }
            Some((handle, _)) if tcp::USES_KERNEL_OPTIONS.load(Relaxed) => {
                inflow::finish_return_if_reverted(fd, handle);
            }
            Some((handle, _)) => return Access::Emulated(handle),
            None => {}
        }
        self.enrolled().map(Access::Emulated).unwrap_or_else(|| {
            table::with(|table| self.retire(table));
            Access::Native(None)
        })
    }

    /// For a write that has moved `so_far` bytes: how many more TCP may have for now.
    #[inline]
    pub fn tcp_allowance(&self, handle: Handle, so_far: usize) -> usize {
        let awaits_peer = || handle.end.state() == EndState::Offered;
        if !awaits_peer() || self.has_paused.load(Relaxed) {
            return usize::MAX;
        }
        let left = PAUSE_AFTER_BYTES.checked_sub(self.bytes.load(Relaxed) + so_far as u64 + 1);
        left.map(|left| left as usize + 1).unwrap_or_else(|| {
            self.has_paused.store(true, Relaxed);
            let start = Instant::now();
            while awaits_peer() && start.elapsed() < PAUSE_TIME {
                let _ = rustix::thread::nanosleep(&Timespec { tv_sec: 0, tv_nsec: 20_000 });
            }
            usize::MAX
        })
    }

    fn has_offered_in_vain(&self) -> bool {
        self.calls.load(Relaxed) > OFFER_CALLS
            && self.offered_at.get_or_init(Instant::now).elapsed() > OFFER_TIME
    }

    #[cold]
    fn offer(&self, fd: Fd, handle: Handle) {
        // It may still be connecting.
        let Some((local, peer)) = tcp::local_address(fd).zip(tcp::peer_address(fd)) else { return };
        if tcp::needs_kernel(fd) {
            return handle.return_to_tcp(Reason::Option);
        }
        handle.end.set_addresses([local, peer]);
        let Some(peer_cookie) = identity::peer_cookie(fd, [local, peer]) else {
            return handle.return_to_tcp(Reason::Unidentified);
        };
        handle.end.cookies[1].store(peer_cookie, Relaxed);
        if handle.end.change_state(EndState::Enrolled, EndState::Offered) {
            let offered = Attachment::usable()
                .map(|fabric| fabric.call(SdpRequest::Offer { end: handle.id.into() }));
            match offered.filter(|_| tcp::info(fd).is_some()) {
                Some(Ok(_)) => log(level::SUMMARY, format_args!("{local} offers SDP to {peer}")),
                _ => handle.return_to_tcp(Reason::Unavailable),
            }
        }
    }

    /// False if a native call is under way.
    pub fn enrol(self: &Arc<Self>, table: &mut Table) -> bool {
        let from = self.phase();
        let idle = || {
            self.state
                .compare_exchange(from as u32, from as u32 | CHANGING, AcqRel, Acquire)
                .is_ok()
        };
        if !matches!(from, Phase::Fresh | Phase::Unconnected) || !idle() {
            return !matches!(from, Phase::Fresh | Phase::Unconnected);
        }
        if tcp::USES_KERNEL_OPTIONS.load(Relaxed) && tcp::needs_kernel(self.numbers.any()) {
            self.pin(table, Reason::Option);
            return true;
        }
        match Attachment::usable()
            .and_then(|fabric| fabric.new_end(self.numbers.any(), EndState::Enrolled))
        {
            Some(handle) => self.adopt(table, handle, Phase::Enrolled),
            None => self.retire(table),
        }
        true
    }

    /// For a fresh socket that must not stay so. Native calls of other threads do not block.
    pub fn enrol_or_pin(self: &Arc<Self>, table: &mut Table) {
        const PATIENCE: usize = 200;
        let mut attempts = (0..PATIENCE)
            .inspect(|attempt| std::thread::sleep(Duration::from_micros(*attempt as u64 / 4)));
        if !self.enrol(table) && !attempts.any(|_| self.enrol(table)) {
            self.pin(table, Reason::Forked);
        }
    }

    pub fn adopt(self: &Arc<Self>, table: &mut Table, handle: Handle<'static>, phase: Phase) {
        handle.end.set_flag(flag::PASSIVE, self.passive);
        tcp::mirror_settings(self.numbers.any(), handle.end);
        self.resume(table, handle, phase);
    }

    /// For an end that is set up already.
    pub fn resume(self: &Arc<Self>, table: &mut Table, handle: Handle<'static>, phase: Phase) {
        let _ = self.handle.set(handle);
        self.set_phase(table, phase);
        self.each_watcher(|epoll, key| epoll.follow(key, self));
    }

    /// Leaves it to the kernel for good, and notes why for `softib status`.
    pub fn pin(self: &Arc<Self>, table: &mut Table, reason: Reason) {
        let fd = self.numbers.any();
        let record = || Attachment::usable()?.new_end(fd, EndState::Pinned);
        if let Some(handle) = (self.phase() == Phase::Fresh).then(record).flatten() {
            handle.end.give_reason(reason);
            handle.region.alert_daemon();
        }
        self.retire(table);
    }

    pub fn retire(self: &Arc<Self>, table: &mut Table) {
        if let Some(handle) =
            self.handle().filter(|handle| handle.is_live() && self.phase() == Phase::Enrolled)
        {
            let [local, peer] = handle.end.addresses();
            log(
                level::SUMMARY,
                format_args!("{local} to {peer} is on TCP: {}", handle.end.reason().text()),
            );
            handle.region.alert_daemon();
        }
        if self.handle().is_some() && !self.watchers.lock().is_empty() {
            tcp::inode(self.numbers.any()).inspect(|inode| _ = self.inode.set(*inode));
        }
        self.set_phase(table, Phase::Plain);
        self.each_watcher(|epoll, key| epoll.follow(key, self));
        let numbers: Vec<_> = table.numbers_of(&Entry::Socket(self.clone())).collect();
        numbers.into_iter().for_each(|fd| table.set(fd, None));
    }

    pub fn retired_as(&self, fd: Fd) -> bool {
        self.numbers.any() < 0
            && self.inode.get().is_some_and(|inode| tcp::inode(fd) == Some(*inode))
    }

    pub fn set_inherited(&self, _: &mut Table, inherited: bool) {
        *self.inherited.lock() = inherited.then(|| (Instant::now(), self.calls.load(Relaxed)));
    }

    /// Since when this process has had it, if it has inherited it and done nothing with it.
    pub fn idle_since(&self, _: &mut Table) -> Option<Instant> {
        let (since, calls) = (*self.inherited.lock())?;
        (calls == self.calls.load(Relaxed)).then_some(since)
    }

    /// Before another process inherits it.
    pub fn keep(&self, table: &mut Table) {
        if let Some(keeper) = self.enrolled().map(|handle| &handle.end.keeper)
            && (self.idle_since(table).is_none() || keeper.load(Relaxed) == 0)
        {
            keeper.store(std::process::id(), Relaxed);
        }
    }

    fn each_watcher(&self, mut each: impl FnMut(&Epoll, Fd)) {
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
