//! The entries of one epoll instance, and the queue of those that may be ready.
//!
//! An entry that is not ready is *hot* at first: each wait looks at its link, and its peer does
//! nothing. Before a sleep, or after many waits in vain, it goes cold, and its peer knocks.

use std::collections::VecDeque;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use libc::epoll_event;
use rustc_hash::FxHashMap;
use softib_sdp_link::{tcp, waker};

use super::entry::{self, BELL_KEY, DOOR_BIT, EDGE, Edge, Entry, ONE_SHOT, WAKER_KEY};
use crate::absence::Moment;
use crate::guard::{Wait, Watch};
use crate::readiness::{self, Question};
use crate::sleep::{DEAF_PERIOD, Waker};
use crate::socket::Socket;
use crate::{Fd, attachment, spin};

/// Looking that often costs about as much as one knock.
const HOT_WAITS: u32 = 256;
/// Linux queues at least this many datagrams by default. After as many, a knock may have been lost.
const SURE_KNOCKS: usize = 10;
const MOST_KNOCKS: usize = 1024;

struct Hot {
    key: Fd,
    socket: Arc<Socket>,
    watch: Watch,
    waits: u32,
}

/// The state of an epoll instance that its lock guards.
#[derive(Default)]
pub struct Instance {
    /// By the descriptor under which each was added.
    pub entries: FxHashMap<Fd, Entry>,
    pub queue: VecDeque<Fd>,
    hot: Vec<Hot>,
    /// Those that have been heard from, and are not yet in the order of arrival.
    woken: Vec<Fd>,
    /// Those that nothing may wake, and when to look at them.
    timers: Vec<(Instant, Fd)>,
    pub emulated: usize,
    pub waker: Option<Waker>,
    /// The program waits on it through the library. Until then the kernel has all entries as given.
    pub is_awaited: bool,
    /// Of the wait that is under way.
    pub deadline: Option<Instant>,
    /// Of the peer that was last heard from, if it is on SDP.
    pub peer_cpu: Option<u32>,
    /// With room for one event, the kernel and the queue take turns.
    pub kernels_turn: bool,
    /// An entry has gone back to the kernel since that was last asked.
    pub has_given_back: bool,
}

/// When the first of a socket's unread bytes came.
fn arrival(socket: &Socket) -> u64 {
    let (Some(end), Some(link)) = (socket.end(), socket.mapping.link()) else { return 0 };
    link.theirs().ring.stamp_after(end.seen_post.load(Relaxed))
}

impl Instance {
    fn take_hot(&mut self, index: usize) -> Hot {
        let taken = self.hot.swap_remove(index);
        let moved = self.hot.get(index).map(|moved| (moved.key, Some(index)));
        for (key, place) in [(taken.key, None)].into_iter().chain(moved) {
            if let Some(entry) = self.entries.get_mut(&key) {
                entry.hot_at = place;
            }
        }
        taken
    }

    pub fn enqueue(&mut self, key: Fd) {
        if let Some(entry) =
            self.entries.get_mut(&key).filter(|entry| entry.is_emulated && !entry.is_queued)
        {
            entry.is_queued = true;
            self.queue.push_back(key);
            if let Some(index) = entry.hot_at {
                self.take_hot(index);
            }
        }
    }

    fn keys(&self, filter: impl Fn(&Entry) -> bool) -> Vec<Fd> {
        self.entries.iter().filter(|(_, entry)| filter(entry)).map(|(key, _)| *key).collect()
    }

    pub fn note_awaited(&mut self, epoll: Fd) {
        self.is_awaited = true;
        for key in self.keys(|_| true) {
            self.follow(epoll, key);
        }
    }

    /// Makes the entry ours or the kernel's, whichever its socket needs now.
    pub fn follow(&mut self, epoll: Fd, key: Fd) {
        let Some(entry) = self.entries.get_mut(&key) else { return };
        match (entry.is_emulated, entry.socket.enrolled()) {
            (false, Some(_)) if !entry.is_deleted && self.is_awaited => {
                entry.is_emulated = true;
                let _ = entry.ask_kernel_for(epoll, key, entry::SENTINELS);
                self.begin_emulating(key);
            }
            (true, None) => self.give_back(epoll, key),
            _ => {}
        }
    }

    /// Puts the program's own entry in the place of ours.
    pub fn give_back(&mut self, epoll: Fd, key: Fd) {
        if let Some(entry) = self.entries.get_mut(&key).filter(|entry| entry.is_emulated) {
            entry.give_back_to_kernel(epoll, key);
            self.stop_emulating(key);
            self.has_given_back = true;
        }
    }

    pub fn begin_emulating(&mut self, key: Fd) {
        self.emulated += 1;
        self.enqueue(key);
    }

    fn stop_emulating(&mut self, key: Fd) {
        self.emulated -= 1;
        let Some(entry) = self.entries.get(&key) else { return };
        self.waker.as_ref().inspect(|waker| waker.unsubscribe(&entry.socket, key as u32));
        if let Some(index) = entry.hot_at {
            self.take_hot(index);
        }
    }

    pub fn make_waker(&mut self, epoll: Fd) -> Option<&Waker> {
        if self.waker.is_none() {
            let event = entry::tagged(WAKER_KEY, libc::EPOLLIN as u32);
            let is_added =
                |waker: &Waker| entry::replace(epoll, waker.socket.as_raw_fd(), event).is_ok();
            self.waker = Waker::new().ok().filter(is_added);
        }
        self.waker.as_ref()
    }

    /// After a fork or a change of namespace, when the waker is not ours to use.
    pub fn drop_waker(&mut self) {
        self.waker = None;
        for key in self.keys(|_| true) {
            self.enqueue(key);
        }
    }

    /// The kernel's entry is left alone: a forked child shares it with its parent.
    pub fn remove(&mut self, key: Fd) {
        if self.entries.get(&key).is_some_and(|entry| entry.is_emulated) {
            self.stop_emulating(key);
        }
        if self.entries.remove(&key).is_some_and(|entry| entry.is_queued) {
            self.queue.retain(|queued| *queued != key);
        }
    }

    pub fn hot_count(&self) -> usize {
        self.hot.len()
    }

    #[inline]
    pub fn has_news(&self) -> bool {
        !self.queue.is_empty() || self.hot.iter().any(|hot| hot.watch.has_fired(&hot.socket))
    }

    fn cool(&mut self, epoll: Fd, index: usize) {
        let Hot { key, socket, watch, .. } = self.take_hot(index);
        if !self.make_waker(epoll).is_some_and(|waker| waker.subscribe(&socket, key as u32, &watch))
        {
            self.timers.push((Instant::now() + DEAF_PERIOD, key));
        }
        if watch.has_fired(&socket) {
            self.enqueue(key);
        }
    }

    /// Before a sleep. Gives when that must end.
    pub fn cool_all(&mut self, epoll: Fd) -> Option<Instant> {
        while let Some(last) = self.hot.len().checked_sub(1) {
            self.cool(epoll, last);
        }
        let at_once = (!self.queue.is_empty() || !self.woken.is_empty()).then(Instant::now);
        self.timers.iter().map(|(time, _)| *time).chain(at_once).min()
    }

    pub fn has_knock(&self) -> bool {
        let Some(waker) = &self.waker else { return false };
        tcp::poll(waker.socket.as_raw_fd()) & libc::POLLIN != 0
    }

    pub fn take_knocks(&mut self) {
        let Some(waker) = &self.waker else { return };
        let knocks = std::iter::from_fn(|| waker::take_key(&waker.socket)).take(MOST_KNOCKS);
        let before = self.woken.len();
        self.woken.extend(knocks.map(|key| key as Fd));
        if self.woken.len() - before >= SURE_KNOCKS {
            let has_fired =
                |entry: &Entry| entry.watch.is_some_and(|it| it.has_fired(&entry.socket));
            self.woken.extend(self.keys(has_fired));
        }
    }

    /// Queues the entries to which something has happened.
    fn take_news(&mut self, epoll: Fd) {
        let mut index = 0;
        while let Some(hot) = self.hot.get_mut(index) {
            hot.waits += 1;
            if hot.watch.has_fired(&hot.socket) {
                let key = self.take_hot(index).key;
                self.woken.push(key);
            } else if hot.waits > HOT_WAITS {
                self.cool(epoll, index);
            } else {
                index += 1;
            }
        }
        if !self.timers.is_empty() {
            let now = Instant::now();
            self.woken
                .extend(self.timers.extract_if(.., |(time, _)| *time <= now).map(|(_, key)| key));
        }
        let mut woken = std::mem::take(&mut self.woken);
        if woken.len() > 1 {
            woken.sort_by_cached_key(|key| {
                self.entries.get(key).map(|entry| arrival(&entry.socket))
            });
        }
        for key in woken.drain(..) {
            self.enqueue(key);
        }
        self.woken = woken;
    }

    /// Takes our own events out of what the kernel gave. Returns how many are left.
    pub fn sift(&mut self, events: &mut [epoll_event]) -> usize {
        let mut kept = 0;
        for index in 0..events.len() {
            match entry::key_of(&events[index]) {
                Some(WAKER_KEY) => self.take_knocks(),
                Some(BELL_KEY) => {
                    attachment::check();
                    self.woken.extend(self.keys(|entry| entry.bell.is_some()));
                }
                Some(key) if key & DOOR_BIT != 0 => self.enqueue(key & !DOOR_BIT),
                Some(key) => {
                    self.entries.entry(key).and_modify(|entry| entry.tcp_stirred = true);
                    self.enqueue(key);
                }
                None => (events[kept], kept) = (events[index], kept + 1),
            }
        }
        kept
    }

    /// The events of an entry that has been taken off the queue.
    fn examine(&mut self, epoll: Fd, key: Fd, moment: Moment) -> Option<(Edge, Wait)> {
        let entry = self.entries.get_mut(&key).filter(|entry| entry.is_emulated)?;
        let (socket, wanted) = (&*entry.socket, entry.wanted());
        let Some(end) = socket.enrolled() else {
            self.follow(epoll, key);
            return None;
        };
        if entry.is_deleted || entry.is_spent {
            return None;
        }
        let fd = socket.open_number(moment)?;
        let is_tcp_stirred = std::mem::take(&mut entry.tcp_stirred);
        let question = Question { wanted, is_tcp_stirred, deadline: self.deadline };
        let (events, wait) = readiness::of(socket, end, fd, question);
        if socket.enrolled().is_none() {
            self.follow(epoll, key);
            return None;
        }
        if wait.watch.announcement.is_some() {
            self.peer_cpu = spin::peer_cpu(socket);
            spin::note_cpu(socket);
        }
        let mut edge = Edge { events, ..entry.last_edge.unwrap_or_default() };
        if entry.event.events & EDGE != 0 && events != 0 {
            (edge.arrived, edge.refusals) = (wait.arrived, end.refusals.load(Relaxed));
            if (is_tcp_stirred || (wait.from_tcp != 0 && entry.last_edge.is_none()))
                && let Some(info) = tcp::info(fd)
            {
                edge.tcp_bytes = [info.bytes_written, info.bytes_received];
            }
        }
        let is_repeat = entry.last_edge == Some(edge);
        (entry.watch, entry.last_edge) = (Some(wait.watch), entry.last_edge.filter(|_| is_repeat));
        let _ = entry.ask_kernel_for(epoll, key, wait.from_tcp | entry::SENTINELS);
        entry.listen_to(epoll, key, wait.bell);
        Some((if is_repeat { Edge::default() } else { edge }, wait))
    }

    fn await_news(&mut self, key: Fd, wait: Wait) {
        let Some(entry) = self.entries.get_mut(&key) else { return };
        entry.hot_at = Some(self.hot.len());
        self.hot.push(Hot { key, socket: entry.socket.clone(), watch: wait.watch, waits: 0 });
        if let Some(time) = wait.look_again {
            self.timers.retain(|(_, other)| *other != key);
            self.timers.push((Instant::now() + time, key));
        }
    }

    /// Looks at each queued entry once. `report` says whether to go on, and `consume` whether a
    /// report counts as the program's.
    fn look(
        &mut self,
        (epoll, moment): (Fd, Moment),
        consume: bool,
        mut report: impl FnMut(epoll_event) -> bool,
    ) {
        self.take_news(epoll);
        for _ in 0..self.queue.len() {
            let Some(key) = self.queue.pop_front() else { return };
            if !self.entries.get_mut(&key).is_some_and(|entry| std::mem::take(&mut entry.is_queued))
            {
                continue;
            }
            let Some((edge @ Edge { events, .. }, wait)) = self.examine(epoll, key, moment) else {
                continue;
            };
            let Some(entry) = self.entries.get_mut(&key).filter(|_| events != 0) else {
                self.await_news(key, wait);
                continue;
            };
            let mode = entry.event.events;
            let event = epoll_event { events: u32::from(events as u16), ..entry.event };
            if !consume || mode & (EDGE | ONE_SHOT) == 0 {
                self.enqueue(key);
            } else if mode & ONE_SHOT != 0 {
                entry.is_spent = true;
            } else {
                entry.last_edge = Some(edge);
                self.await_news(key, wait);
            }
            if !report(event) {
                return;
            }
        }
    }

    pub fn collect(&mut self, epoll: Fd, moment: Moment, out: &mut [epoll_event]) -> usize {
        let mut count = 0;
        if !out.is_empty() {
            self.look((epoll, moment), true, |event| {
                (out[count], count) = (event, count + 1);
                count < out.len()
            });
        }
        count
    }

    pub fn has_ready_entry(&mut self, epoll: Fd) -> bool {
        let mut found = false;
        self.look((epoll, Moment::enter()), false, |_| {
            found = true;
            false
        });
        found
    }
}
