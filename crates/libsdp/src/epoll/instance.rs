//! The entries of one epoll instance, and the queue of those that may be ready.

use std::collections::VecDeque;
use std::ffi::c_short;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use libc::epoll_event;
use rustc_hash::FxHashMap;
use softib_sdp_link::{Handle, Interest, KEYS, Waker, Watch, flag};

use super::entry::{self, EDGE, Entry, ONE_SHOT, WAKER_KEY};
use crate::{Fd, readiness, spin};

#[derive(Default)]
pub struct Instance {
    /// By the descriptor under which each was added.
    pub entries: FxHashMap<Fd, Entry>,
    pub queue: VecDeque<Fd>,
    pub emulated: usize,
    pub waker: Option<Arc<Waker<'static>>>,
    highest: Fd,
    /// Some entry cannot be signalled, and so stays in the queue.
    pub is_deaf: bool,
    /// Of the peer that was last heard from, if it is on SDP.
    pub peer_cpu: Option<u32>,
    /// With room for one event, the kernel and the queue take turns.
    pub kernels_turn: bool,
    /// An entry has gone back to the kernel since that was last asked.
    pub has_given_back: bool,
}

impl Instance {
    pub fn enqueue(&mut self, key: Fd) {
        if let Some(entry) =
            self.entries.get_mut(&key).filter(|entry| entry.is_emulated && !entry.is_queued)
        {
            entry.is_queued = true;
            self.queue.push_back(key);
        }
    }

    /// Makes the entry ours or the kernel's, whichever its socket needs now.
    pub fn follow(&mut self, epoll: Fd, key: Fd) {
        let Some(entry) = self.entries.get_mut(&key) else { return };
        match (entry.is_emulated, entry.socket.enrolled()) {
            (false, Some(handle)) if !entry.is_deleted => {
                entry.is_emulated = true;
                let _ = entry.ask_kernel_for(epoll, key, libc::POLLRDHUP);
                self.begin_emulating(epoll, key, handle);
            }
            (true, None) => {
                entry.give_back_to_kernel(epoll, key);
                Self::unsubscribe(self.waker.as_deref(), key, entry);
                self.emulated -= 1;
                self.has_given_back = true;
            }
            _ => {}
        }
    }

    pub fn begin_emulating(&mut self, epoll: Fd, key: Fd, handle: Handle<'static>) {
        (self.emulated, self.highest) = (self.emulated + 1, self.highest.max(key));
        self.make_waker(epoll, handle);
        self.enqueue(key);
    }

    fn make_waker(&mut self, epoll: Fd, handle: Handle<'static>) {
        if self.waker.is_none() {
            let event = entry::tagged(WAKER_KEY, libc::EPOLLIN as u32);
            let is_added =
                |waker: &Waker| entry::replace(epoll, waker.socket.as_raw_fd(), event).is_ok();
            self.waker = Waker::new(handle.region).ok().filter(is_added).map(Arc::new);
        }
    }

    /// After a fork or a change of user, when the waker is not ours to use.
    pub fn drop_waker(&mut self) {
        self.waker = None;
        self.entries.values_mut().for_each(|entry| entry.subscription = None);
        self.entries
            .keys()
            .copied()
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|key| self.enqueue(key));
    }

    fn unsubscribe(waker: Option<&Waker>, key: Fd, entry: &mut Entry) {
        if let (Some(waker), Some(handle), Some(_)) =
            (waker, entry.socket.handle(), entry.subscription.take())
        {
            waker.unsubscribe(handle.end, key as u32);
        }
    }

    /// The kernel's entry is left alone: a forked child shares it with its parent.
    pub fn remove(&mut self, key: Fd) {
        if let Some(mut entry) = self.entries.remove(&key) {
            self.emulated -= usize::from(entry.is_emulated);
            Self::unsubscribe(self.waker.as_deref(), key, &mut entry);
        }
    }

    pub fn take_signals(&mut self) {
        if let Some(waker) = self.waker.clone().filter(|waker| waker.has_keys()) {
            waker.take_keys(|key| {
                (key as Fd..=self.highest).step_by(KEYS as usize).for_each(|key| self.enqueue(key))
            });
        }
    }

    /// Takes our own events out of what the kernel gave. Returns how many are left, and whether the
    /// waker was among them.
    pub fn sift(&mut self, events: &mut [epoll_event]) -> (usize, bool) {
        let (mut kept, mut was_woken) = (0, false);
        for index in 0..events.len() {
            match entry::key_of(&events[index]) {
                Some(WAKER_KEY) => was_woken = true,
                Some(key) => {
                    self.entries.entry(key).and_modify(|entry| entry.tcp_stirred = true);
                    self.enqueue(key);
                }
                None => (events[kept], kept) = (events[index], kept + 1),
            }
        }
        (kept, was_woken)
    }

    /// The events of an entry that has been taken off the queue.
    fn examine(&mut self, epoll: Fd, key: Fd) -> u32 {
        self.follow(epoll, key);
        let handle = self
            .entries
            .get(&key)
            .filter(|entry| entry.is_emulated)
            .and_then(|entry| entry.socket.enrolled());
        let Some(handle) = handle else { return 0 };
        self.make_waker(epoll, handle);
        let Some(entry) = self.entries.get_mut(&key) else { return 0 };
        if entry.is_deleted || entry.is_spent {
            Self::unsubscribe(self.waker.as_deref(), key, entry);
            return 0;
        }
        let interest = readiness::interest_of(entry.wanted())
            .with(entry.subscription.unwrap_or(Interest::NONE));
        if entry.subscription != Some(interest) {
            let hears = self
                .waker
                .as_ref()
                .is_some_and(|waker| waker.subscribe(handle.end, key as u32, interest));
            entry.subscription = hears.then_some(interest);
        }
        let (fd, stirred) = (entry.socket.numbers.any(), std::mem::take(&mut entry.tcp_stirred));
        let ready = readiness::of(fd, handle, entry.wanted(), stirred);
        if entry.socket.enrolled().is_none() {
            self.follow(epoll, key);
            return 0;
        }
        let _ = entry.ask_kernel_for(
            epoll,
            key,
            ready.from_tcp | entry.from_tcp.unwrap_or(0) & libc::POLLRDHUP,
        );
        if ready.watch.is_linked() {
            self.peer_cpu = spin::peer_cpu(handle);
            spin::note_cpu(handle);
        }
        // Our own bookkeeping stirs an entry too, and nothing arrives on TCP after its end.
        let is_over = handle.end.has(flag::TCP_ENDED) && ready.events & libc::POLLOUT == 0;
        let is_stale = |(watch, events): (Watch, _)| events == ready.events && !watch.has_fired();
        let is_repeat = (!stirred || is_over) && entry.last_edge.is_some_and(is_stale);
        (entry.watch, entry.last_edge) = (Some(ready.watch), entry.last_edge.filter(|_| is_repeat));
        if entry.subscription.is_none() {
            self.is_deaf = true;
            self.enqueue(key);
        }
        if is_repeat { 0 } else { u32::from(ready.events as u16) }
    }

    /// Looks at each queued entry once. `report` says whether to go on, and `consume` whether a
    /// report counts as the program's.
    fn look(&mut self, epoll: Fd, consume: bool, mut report: impl FnMut(epoll_event) -> bool) {
        self.take_signals();
        self.is_deaf = false;
        for _ in 0..self.queue.len() {
            let Some(key) = self.queue.pop_front() else { return };
            if !self.entries.get_mut(&key).is_some_and(|entry| std::mem::take(&mut entry.is_queued))
            {
                continue;
            }
            let events = self.examine(epoll, key);
            let Some(entry) = self.entries.get_mut(&key).filter(|_| events != 0) else { continue };
            let (mode, event) = (entry.event.events, epoll_event { events, ..entry.event });
            entry.is_spent = consume && mode & ONE_SHOT != 0;
            if consume && mode & EDGE != 0 {
                entry.last_edge = entry.watch.zip(Some(events as c_short));
            }
            if !consume || mode & (EDGE | ONE_SHOT) == 0 {
                self.enqueue(key);
            }
            if !report(event) {
                return;
            }
        }
    }

    pub fn collect(&mut self, epoll: Fd, out: &mut [epoll_event]) -> usize {
        let mut count = 0;
        if !out.is_empty() {
            self.look(epoll, true, |event| {
                (out[count], count) = (event, count + 1);
                count < out.len()
            });
        }
        count
    }

    pub fn has_ready_entry(&mut self, epoll: Fd) -> bool {
        let mut found = false;
        self.look(epoll, false, |_| {
            found = true;
            false
        });
        found
    }
}
