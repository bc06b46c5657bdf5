//! The rounds that the daemon makes while rings have traffic, and never while they are idle.
//!
//! Bytes that lie unread may be awaited by a reader that no hook sees, so they go back to TCP. A
//! busy connection's TCP path is checked now and then, and an idle ring gives back its pages.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use rustix::process::{Resource, getrlimit};
use softib_sdp_link::{Announcement, Crossing, EndFlags, IDLE_RING_BYTES, Link, Outbound, Reason};
use softib_shm::byte_ring::{RING_BYTES, Unread};

use super::kept::Kept;
use super::{Sdp, publish};
use crate::registry::Registry;
use crate::timers::Timer;

const PERIOD: Duration = Duration::from_millis(50);
/// Rounds for which bytes may lie unread: by a reader that has waited in the library or is far
/// behind, and by any other. They are counted, since a busy machine delays us as much as the reader.
const UNREAD_ROUNDS: [u32; 2] = [10, 2];
/// Rounds without traffic after which a loan ends. A close past libc takes effect only then, but
/// each loan costs as much as a write on TCP. So one that is needed again soon lasts longer.
const LOAN_ROUNDS: u32 = 2;
const RENEWED_LOAN_ROUNDS: u32 = 24;
/// Rounds without traffic after which a ring is trimmed.
const TRIM_ROUNDS: u32 = 8;
const CHECK_PERIOD: Duration = Duration::from_millis(1500);
const CHECK_ROUNDS: u32 = 2;
const CHECKS_PER_ROUND: u32 = 8;
/// An end's record, its half of the link with an idle ring, and the page tables for those.
pub const IDLE_CHARGE: u64 = 32 << 10;
/// Linux allows a process 65,530 mappings by default.
const MOST_MAPPINGS: usize = 60_000;

/// What the rounds have seen of one end.
pub struct Activity {
    /// Of its outbound ring, and of the inbound one if we write that.
    unread: [Option<Unread>; 2],
    stalled_rounds: u32,
    quiet_rounds: u32,
    /// How far the inbound ring has pages, if we write that.
    pub inbound_extent: u32,
    checked_at: Instant,
    /// Until the answer to a check of its path is due.
    check_rounds: u32,
    /// When a loan last ended for lack of traffic.
    loan_lapsed_at: Option<Instant>,
    is_loan_renewed: bool,
}

impl Activity {
    pub fn new(now: Instant) -> Self {
        Self {
            unread: [None; 2],
            stalled_rounds: 0,
            quiet_rounds: 0,
            inbound_extent: 0,
            checked_at: now,
            check_rounds: 0,
            loan_lapsed_at: None,
            is_loan_renewed: false,
        }
    }

    pub fn note_loan(&mut self) {
        let is_recent = |time: Instant| time.elapsed() < PERIOD * RENEWED_LOAN_ROUNDS;
        self.is_loan_renewed = self.loan_lapsed_at.is_some_and(is_recent);
    }

    fn has_loan_lapsed(&self) -> bool {
        let rounds = if self.is_loan_renewed { RENEWED_LOAN_ROUNDS } else { LOAN_ROUNDS };
        self.quiet_rounds >= rounds && self.check_rounds == 0
    }
}

impl Kept {
    fn unread_now(&self) -> [Option<Unread>; 2] {
        let (link, is_bridged) = (self.parts.link(), self.socket.bridge.is_some());
        let of = |link: Link| link.own().ring.observe().ok().filter(|it| !it.head.is_marked());
        [of(link), of(link.reversed()).filter(|_| is_bridged)]
    }

    /// The net. Between hosts it is the reader's daemon that sees what is unread.
    fn note_stall(&mut self, unread: [Option<Unread>; 2]) {
        let (link, side) = (self.parts.link(), usize::from(self.socket.bridge.is_some()));
        let is_stalled = |(old, new): (Unread, Unread)| old.length() > 0 && old.head == new.head;
        let stalled = self.activity.unread[side].zip(unread[side]).filter(|both| is_stalled(*both));
        let Some((_, unread)) = stalled else { return self.activity.stalled_rounds = 0 };
        self.activity.stalled_rounds += 1;
        let is_patient = side == 1
            || link.theirs().announcement().has(Announcement::WAITS)
            || unread.length() > link.own().low_water.load(Relaxed);
        if self.activity.stalled_rounds == UNREAD_ROUNDS[usize::from(!is_patient)] {
            self.verdict = Some([Reason::PeerUnread, Reason::Unread][side]);
        }
    }

    /// A firewall rule that comes after the move would not stop the ring.
    fn check_path(&mut self, budget: &mut u32) {
        let (parts, activity) = (self.parts.clone(), &mut self.activity);
        let is_due = activity.check_rounds == 0
            && activity.quiet_rounds == 0
            && *budget > 0
            && activity.checked_at.elapsed() > CHECK_PERIOD
            && self.socket.bridge.is_none()
            && parts.end().outbound() == Outbound::Ring;
        let is_answered = activity.check_rounds == 1;
        activity.check_rounds = activity.check_rounds.saturating_sub(1);
        if is_due {
            (activity.checked_at, activity.check_rounds, *budget) =
                (Instant::now(), CHECK_ROUNDS, *budget - 1);
        }
        if (is_due || is_answered)
            && let Some(socket) = self.lent_socket()
            && let Ok(_locked) = parts.lock()
        {
            if is_due {
                let _ = parts.end().begin_path_check(socket);
            } else if parts.end().end_path_check(socket) {
                self.verdict = Some(Reason::Firewall);
            }
        }
    }

    /// Gives whether some pages are left to give back.
    fn trim(&mut self) -> bool {
        let (parts, inbound) = (&self.parts, &mut self.activity.inbound_extent);
        let (end, link) = (parts.end(), parts.link());
        let is_spread = end.extent.load(Relaxed) > IDLE_RING_BYTES;
        if self.activity.quiet_rounds < TRIM_ROUNDS {
            return is_spread || *inbound > IDLE_RING_BYTES;
        }
        if is_spread
            && let Some(_locked) = end.lock.try_lock()
            && parts.is_current()
            && link.trim()
        {
            end.extent.store(0, Relaxed);
        }
        if *inbound > IDLE_RING_BYTES && link.reversed().trim() {
            *inbound = 0;
        }
        false
    }

    /// One round. True if it needs another.
    fn watch(&mut self, budget: &mut u32) -> bool {
        if !self.parts.is_current() {
            return false;
        }
        let unread = self.unread_now();
        self.note_stall(unread);
        let has_changed = std::mem::replace(&mut self.activity.unread, unread) != unread;
        self.activity.quiet_rounds = if has_changed { 0 } else { self.activity.quiet_rounds + 1 };
        self.check_path(budget);
        if self.lent.is_some() && self.activity.has_loan_lapsed() {
            self.end_loan_if_idle();
            self.activity.loan_lapsed_at = Some(Instant::now());
        }
        let is_leaving = self.parts.end().has(EndFlags::LEAVING);
        let has_unread = unread.iter().flatten().any(|unread| unread.length() > 0) && !is_leaving;
        self.trim() || has_changed || has_unread || self.activity.check_rounds > 0
    }

    fn current_charge(&self) -> u64 {
        let extents = [self.parts.end().extent.load(Relaxed), self.activity.inbound_extent];
        let beyond_idle =
            |extent: u32| u64::from(extent.min(RING_BYTES).saturating_sub(IDLE_RING_BYTES));
        IDLE_CHARGE + extents.map(beyond_idle).iter().sum::<u64>()
    }
}

impl Sdp {
    pub(super) fn publish_limits(&self) {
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
}

impl Registry {
    pub(super) fn plan_sdp_round(&mut self) {
        self.timers.set(Timer::SdpRound, PERIOD);
    }

    pub fn make_sdp_round(&mut self) {
        let sdp = &mut self.sdp;
        for process in sdp.processes.values() {
            if process.ledger.closing.load(Relaxed) != 0 {
                process.ledger.heartbeat.fetch_add(1, Relaxed);
            }
        }
        let mut budget = CHECKS_PER_ROUND;
        for serial in std::mem::take(&mut sdp.unsettled) {
            let sdp = &mut self.sdp;
            let Some(kept) = sdp.kept.get_mut(&serial) else { continue };
            if kept.watch(&mut budget) {
                sdp.unsettled.insert(serial);
            }
            let charge = kept.current_charge();
            if charge != kept.charge {
                let change = charge.wrapping_sub(std::mem::replace(&mut kept.charge, charge));
                sdp.board.memory_in_use.fetch_add(change, Relaxed);
            }
            self.tend(serial);
        }
        self.sdp.publish_limits();
        if !self.sdp.unsettled.is_empty() {
            self.plan_sdp_round();
        }
    }

    /// Does what is due for a link, and lets it go when that is all.
    pub fn tend(&mut self, serial: u64) {
        let sdp = &mut self.sdp;
        let Some(kept) = sdp.kept.get_mut(&serial) else { return };
        if kept.socket.bridge.is_some() && kept.bridge.is_none() {
            Crossing::await_announcement(kept.parts.link());
        }
        let before = kept.parts.link().own().announcement();
        if let Some(delay) = kept.advance() {
            self.timers.set(Timer::SdpLink(serial), delay);
        }
        let link = kept.parts.link();
        if kept.bridge.is_none() || link.own().ring.head().is_marked() {
            for process in kept.awaited_by.drain(..).filter_map(|id| sdp.processes.get(&id)) {
                process.ledger.closing.fetch_sub(1, Relaxed);
            }
        }
        let announcement = link.own().announcement();
        let (has_news, is_current) = (announcement != before, kept.parts.is_current());
        let needs_rounds = !kept.awaited_by.is_empty() || kept.lent.is_some();
        match kept.bridge {
            Some(qpn) if has_news || !is_current => self.touch(qpn),
            Some(_) => {}
            None if kept.socket.bridge.is_some()
                && announcement.has(Announcement::LEAVING | Announcement::RECALLING) =>
            {
                self.refuse_bridge(serial, Reason::PeerLeft);
            }
            None => {}
        }
        if self.sdp.kept.get(&serial).is_some_and(Kept::is_over) {
            self.let_go(serial);
        } else if needs_rounds {
            self.sdp.unsettled.insert(serial);
            self.plan_sdp_round();
        }
    }

    fn let_go(&mut self, serial: u64) {
        let sdp = &mut self.sdp;
        let Some(kept) = sdp.kept.remove(&serial) else { return };
        self.timers.cancel(Timer::SdpLink(serial));
        for id in &kept.holders {
            sdp.processes.entry(*id).and_modify(|process| _ = process.links.remove(&serial));
        }
        if sdp.offers.get(&kept.socket.addresses) == Some(&serial) {
            sdp.offers.remove(&kept.socket.addresses);
        }
        sdp.kept_files -= usize::from(kept.file.is_some());
        sdp.board.memory_in_use.fetch_sub(kept.charge, Relaxed);
        drop(kept);
        sdp.pages.retain(|_, page| page.strong_count() > 0);
        sdp.publish_limits();
    }
}
