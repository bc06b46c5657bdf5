//! The links that the daemon keeps, and the processes that hold them.

use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::rc::{Rc, Weak};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use rustc_hash::{FxHashMap, FxHashSet};
use rustix::process::{Resource, getrlimit};
use softib_control::SdpSocket;
use softib_sdp_link::{Announcement, Board, Crossing, EndPage, Reason};
use softib_shm::{Interest, Sealed};

use super::kept::Kept;
use super::process::{Process, ProcessId};
use super::returns::Returns;
use super::view::View;
use super::watching::{CHECKS_PER_ROUND, PERIOD};
use crate::handles::LinkSerial;
use crate::timers::Timer;

/// Linux allows a process 65,530 mappings by default.
const MOST_MAPPINGS: usize = 60_000;

/// Sets a switch on the board. Every process reads those, so one that stays is not written.
pub fn publish(switch: &AtomicU32, is_on: bool) {
    if switch.load(Relaxed) != u32::from(is_on) {
        switch.store(is_on.into(), Relaxed);
    }
}

/// The ends of links, their holders, and the board that tells of the room that they take.
pub struct Links {
    pub board: Sealed<Board>,
    pub processes: FxHashMap<ProcessId, Process>,
    pub kept: FxHashMap<LinkSerial, Kept>,
    /// Those that wait for a bridge, by own and peer's address.
    pub offers: FxHashMap<[SocketAddr; 2], LinkSerial>,
    pub returns: Returns,
    /// By the inodes of their files.
    pages: FxHashMap<u64, Weak<Sealed<EndPage>>>,
    /// How many links have a file open.
    kept_files: usize,
    /// Those to look at in the next round.
    unsettled: FxHashSet<LinkSerial>,
}

impl Links {
    pub fn new(board: Sealed<Board>) -> Self {
        Self {
            board,
            processes: FxHashMap::default(),
            kept: FxHashMap::default(),
            offers: FxHashMap::default(),
            returns: Returns::default(),
            pages: FxHashMap::default(),
            kept_files: 0,
            unsettled: FxHashSet::default(),
        }
    }

    /// Starts to keep a new link. `files` are its end's page and its memory.
    pub fn keep(
        &mut self,
        now: Instant,
        id: ProcessId,
        serial: LinkSerial,
        socket: SdpSocket,
        files: Vec<OwnedFd>,
    ) -> Option<()> {
        let mut files = files.into_iter();
        let page = files.next()?;
        let process = self.processes.get_mut(&id)?;
        let known = self.pages.entry(rustix::fs::fstat(&page).ok()?.st_ino).or_default();
        let page = known.upgrade().or_else(|| Sealed::<EndPage>::map(page).ok().map(Rc::new))?;
        *known = Rc::downgrade(&page);
        let end = page.ends.get(socket.index as usize)?;
        if self.kept.contains_key(&serial) {
            return None;
        }
        let Some((memory, file)) =
            files.next().and_then(|file| Some((Sealed::map(&file).ok()?, file)))
        else {
            if end.serial.load(Relaxed) == serial.0 {
                end.keeper.store(0, Relaxed);
                end.ask_to_leave(Reason::Limit);
                end.stir(&process.knocker);
            }
            return None;
        };
        let mut kept = Kept::new(serial, socket, (page, memory), (id, process), now);
        kept.file = socket.is_shared.then_some(file);
        process.links.insert(serial);
        self.kept_files += usize::from(socket.is_shared);
        self.board.memory_in_use.fetch_add(kept.charge, Relaxed);
        self.kept.insert(serial, kept);
        self.publish_limits();
        Some(())
    }

    pub fn publish_limits(&self) {
        const SPARE_DESCRIPTORS: usize = 256;
        // Every link with a loan is among the unsettled.
        let for_links = self.unsettled.len() + self.kept_files;
        let descriptors = self.processes.len() * 3 + for_links + SPARE_DESCRIPTORS;
        let lacks_descriptors =
            getrlimit(Resource::Nofile).current.is_some_and(|limit| descriptors as u64 > limit);
        let mappings = self.kept.len() + self.pages.len() + self.processes.len();
        publish(&self.board.lacks_descriptors, lacks_descriptors);
        publish(&self.board.is_full, lacks_descriptors || mappings > MOST_MAPPINGS);
    }

    /// Has the next round look at a link.
    pub fn unsettle(&mut self, view: &mut View, serial: LinkSerial) {
        self.unsettled.insert(serial);
        view.timers.set(Timer::SdpRound, PERIOD);
    }

    pub fn make_round(&mut self, view: &mut View) {
        for process in self.processes.values() {
            if process.ledger.closing.load(Relaxed) != 0 {
                process.ledger.heartbeat.fetch_add(1, Relaxed);
            }
        }
        let mut budget = CHECKS_PER_ROUND;
        for serial in std::mem::take(&mut self.unsettled) {
            let Some(kept) = self.kept.get_mut(&serial) else { continue };
            let needs_round = kept.watch(view.now(), &mut budget);
            let charge = kept.current_charge();
            if charge != kept.charge {
                let change = charge.wrapping_sub(std::mem::replace(&mut kept.charge, charge));
                self.board.memory_in_use.fetch_add(change, Relaxed);
            }
            if needs_round {
                self.unsettle(view, serial);
            }
            self.tend(view, serial);
        }
        self.publish_limits();
    }

    /// Does what is due for a link, and lets it go when that is all.
    pub fn tend(&mut self, view: &mut View, serial: LinkSerial) {
        let Some(kept) = self.kept.get_mut(&serial) else { return };
        if kept.socket.bridge.is_some() && kept.bridge.is_none() {
            Crossing::await_announcement(kept.parts.link());
        }
        let before = kept.parts.link().own().announcement();
        if let Some(delay) = kept.advance(view.now()) {
            view.timers.set(Timer::SdpLink(serial), delay);
        }
        if let Some(closing) = kept.closing.take() {
            self.returns.await_close(view.timers, closing);
        }
        let link = kept.parts.link();
        if kept.bridge.is_none() || link.own().ring.head().is_marked() {
            for process in kept.awaited_by.drain(..).filter_map(|id| self.processes.get(&id)) {
                process.ledger.closing.fetch_sub(1, Relaxed);
            }
        }
        let announcement = link.own().announcement();
        let needs_rounds = !kept.awaited_by.is_empty() || kept.lent.is_some();
        match kept.bridge {
            Some(qpn) if announcement != before || !kept.parts.is_current() => view.link.touch(qpn),
            Some(_) => {}
            None if kept.socket.bridge.is_some()
                && announcement.has(Announcement::LEAVING | Announcement::RECALLING) =>
            {
                self.refuse_bridge(serial, Reason::PeerLeft);
            }
            None => {}
        }
        if self.kept.get(&serial).is_some_and(Kept::is_over) {
            view.timers.cancel(Timer::SdpLink(serial));
            self.let_go(serial);
        } else if needs_rounds {
            self.unsettle(view, serial);
        }
    }

    /// Tells a link that nothing further will cross.
    pub fn refuse_bridge(&mut self, serial: LinkSerial, reason: Reason) {
        let Some(kept) = self.kept.get_mut(&serial) else { return };
        let linked = kept.parts.linked();
        if !linked.link.theirs().announcement().has(Announcement::BROKEN) {
            Crossing::finish(linked.link, reason);
            linked.link.own().signal(Interest::NEWS, |sleeper| linked.bell.knock(sleeper));
        }
        if self.offers.get(&kept.socket.addresses) == Some(&serial) {
            self.offers.remove(&kept.socket.addresses);
        }
        kept.bridge = None;
    }

    fn let_go(&mut self, serial: LinkSerial) {
        let Some(kept) = self.kept.remove(&serial) else { return };
        for id in &kept.holders {
            if let Some(process) = self.processes.get_mut(id) {
                process.links.remove(&serial);
            }
        }
        if self.offers.get(&kept.socket.addresses) == Some(&serial) {
            self.offers.remove(&kept.socket.addresses);
        }
        self.kept_files -= usize::from(kept.file.is_some());
        self.board.memory_in_use.fetch_sub(kept.charge, Relaxed);
        drop(kept);
        self.pages.retain(|_, page| page.strong_count() > 0);
        self.publish_limits();
    }
}
