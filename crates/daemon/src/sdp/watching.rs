//! The rounds that the daemon makes while rings have traffic, and never while they are idle.
//!
//! Bytes that lie unread may be awaited by a reader that no hook sees, so they go back to TCP. A
//! busy connection's TCP path is checked now and then, and an idle ring gives back its pages.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use softib_sdp_link::{Announcement, EndFlags, IDLE_RING_BYTES, Link, Outbound, Reason};
use softib_shm::byte_ring::{RING_BYTES, Unread};

use super::kept::Kept;

pub const PERIOD: Duration = Duration::from_millis(50);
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
pub const CHECKS_PER_ROUND: u32 = 8;
/// An end's record, its half of the link with an idle ring, and the page tables for those.
pub const IDLE_CHARGE: u64 = 32 << 10;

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

    pub fn note_loan(&mut self, now: Instant) {
        let is_recent = |time: Instant| now - time < PERIOD * RENEWED_LOAN_ROUNDS;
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
    fn check_path(&mut self, now: Instant, budget: &mut u32) {
        let (parts, activity) = (self.parts.clone(), &mut self.activity);
        let is_due = activity.check_rounds == 0
            && activity.quiet_rounds == 0
            && *budget > 0
            && now - activity.checked_at > CHECK_PERIOD
            && self.socket.bridge.is_none()
            && parts.end().outbound() == Outbound::Ring;
        let is_answered = activity.check_rounds == 1;
        activity.check_rounds = activity.check_rounds.saturating_sub(1);
        if is_due {
            (activity.checked_at, activity.check_rounds, *budget) =
                (now, CHECK_ROUNDS, *budget - 1);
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
    pub fn watch(&mut self, now: Instant, budget: &mut u32) -> bool {
        if !self.parts.is_current() {
            return false;
        }
        let unread = self.unread_now();
        self.note_stall(unread);
        let has_changed = std::mem::replace(&mut self.activity.unread, unread) != unread;
        self.activity.quiet_rounds = if has_changed { 0 } else { self.activity.quiet_rounds + 1 };
        self.check_path(now, budget);
        if self.lent.is_some() && self.activity.has_loan_lapsed() {
            self.end_loan_if_idle(now);
            self.activity.loan_lapsed_at = Some(now);
        }
        let is_leaving = self.parts.end().has(EndFlags::LEAVING);
        let has_unread = unread.iter().flatten().any(|unread| unread.length() > 0) && !is_leaving;
        self.trim() || has_changed || has_unread || self.activity.check_rounds > 0
    }

    pub fn current_charge(&self) -> u64 {
        let extents = [self.parts.end().extent.load(Relaxed), self.activity.inbound_extent];
        let beyond_idle =
            |extent: u32| u64::from(extent.min(RING_BYTES).saturating_sub(IDLE_RING_BYTES));
        IDLE_CHARGE + extents.map(beyond_idle).iter().sum::<u64>()
    }
}
