//! One end of a link, for which the daemon acts when its own processes do not.

use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use softib_control::SdpSocket;
use softib_sdp_link::{
    Announcement, End, EndFlags, EndPage, Link, LinkMemory, Linked, Locked, Means, Outbound,
    Reason, Recall, identity, tcp,
};
use softib_shm::Sealed;
use softib_shm::byte_ring::Head;

use super::process::{Knocker, Process, ProcessId};
use super::returns::Closing;
use super::view::Family;
use super::watching::{Activity, IDLE_CHARGE};
use crate::handles::{LinkSerial, Qpn};

/// For a lock that is taken, and for TCP to have room.
const RETRY_PERIOD: Duration = Duration::from_millis(2);
/// A distant reader that has not got on for this long is sent the rest on TCP.
const LONGEST_LULL: Duration = Duration::from_millis(50);
/// Between questions whether a process that we do not know still has the socket.
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

/// What [`Kept`] has that never changes.
pub struct Parts {
    pub serial: LinkSerial,
    index: usize,
    page: Rc<Sealed<EndPage>>,
    memory: Sealed<LinkMemory>,
    knocker: Knocker,
}

impl Parts {
    pub fn end(&self) -> &End {
        &self.page.ends[self.index]
    }

    pub fn link(&self) -> Link<'_> {
        Link::new(&self.memory, self.serial.0)
    }

    pub fn linked(&self) -> Linked<'_> {
        Linked { end: self.end(), link: self.link(), bell: &self.knocker }
    }

    /// False once the end has let go of the link. Its record may then be another socket's.
    pub fn is_current(&self) -> bool {
        self.end().serial.load(SeqCst) == self.serial.0
    }

    /// The right to change the end. `Err(true)` if it is worth trying again.
    pub fn lock(&self) -> Result<Locked<'_>, bool> {
        let locked = self.end().recall_lock.try_lock();
        if self.is_current() { locked.ok_or(true) } else { Err(false) }
    }
}

pub struct Kept {
    pub parts: Rc<Parts>,
    pub socket: SdpSocket,
    pub family: Family,
    pub pid: i32,
    /// The link's, for holders that were forked before it was made.
    pub file: Option<OwnedFd>,
    /// The processes that have it, and those that wait at their exit for its bytes to cross.
    pub holders: Vec<ProcessId>,
    pub awaited_by: Vec<ProcessId>,
    pub holder_lost_at: Instant,
    pub lent: Option<OwnedFd>,
    /// The close that has ended the loan, until the link is next tended.
    pub closing: Option<Closing>,
    /// The loan is to end at once if it can: a holder lets go of the socket, or the ring has ended.
    pub is_loan_due: bool,
    /// The number of the QP that carries its bytes.
    pub bridge: Option<Qpn>,
    /// Why we are to take it back to TCP.
    pub verdict: Option<Reason>,
    /// We have done all that its recall needs of us.
    pub is_recalled: bool,
    /// With no holder known: when to ask the kernel again, and how long that was put off.
    next_inquiry: (Instant, Duration),
    is_abandoned: bool,
    /// While it lingers: its head, and since when that has been there.
    lull: (Head, Instant),
    pub activity: Activity,
    /// Its part in the memory that is in use.
    pub charge: u64,
}

impl Kept {
    pub fn new(
        serial: LinkSerial,
        socket: SdpSocket,
        (page, memory): (Rc<Sealed<EndPage>>, Sealed<LinkMemory>),
        (id, process): (ProcessId, &Process),
        now: Instant,
    ) -> Self {
        let index = socket.index as usize;
        let knocker = process.knocker.clone();
        Self {
            parts: Rc::new(Parts { serial, index, page, memory, knocker }),
            socket,
            family: process.family.clone(),
            pid: process.pid,
            file: None,
            holders: vec![id],
            awaited_by: Vec::new(),
            holder_lost_at: now,
            lent: None,
            closing: None,
            is_loan_due: false,
            bridge: None,
            verdict: None,
            is_recalled: false,
            next_inquiry: (now, FIRST_PAUSE),
            is_abandoned: false,
            lull: (Head(u64::MAX), now),
            activity: Activity::new(now),
            charge: IDLE_CHARGE,
        }
    }

    pub fn lose_holder(&mut self, id: ProcessId, now: Instant) {
        self.holders.retain(|holder| *holder != id);
        self.holder_lost_at = now;
        self.next_inquiry = (self.holder_lost_at, FIRST_PAUSE);
        self.is_loan_due = true;
    }

    /// Finds out whether a link that has lost its last holder is still some forked child's.
    /// Gives when to ask again.
    fn inquire(&mut self, now: Instant) -> Option<Duration> {
        if !self.holders.is_empty() || self.is_abandoned {
            return None;
        }
        let (time, pause) = self.next_inquiry;
        if now < time {
            return Some(time - now);
        }
        let is_open =
            |found: identity::Found| found.cookie == self.socket.cookie && found.owner.is_some();
        let is_known_closed = self.parts.link().own().announcement().has(Announcement::CLOSED);
        if self.lent.is_none() && !is_known_closed {
            if identity::look_up(self.socket.addresses).is_some_and(is_open) {
                self.next_inquiry = (now + pause, (pause * 2).min(LONGEST_PAUSE));
                return Some(pause);
            }
            self.parts.link().own().announce(Announcement::CLOSED);
        }
        (self.is_abandoned, self.verdict) = (true, Some(Reason::Inherited));
        None
    }

    /// Whether a distant reader is still getting on with the bytes of a socket that is closing.
    fn lingers(&mut self, now: Instant) -> bool {
        let (end, head) = (self.parts.end(), self.parts.link().own().ring.head());
        if end.has(EndFlags::LINGERS) {
            if self.lull.0 != head {
                self.lull = (head, now);
            }
            if now - self.lull.1 < LONGEST_LULL && self.parts.linked().has_unread() {
                return true;
            }
            end.set_flag(EndFlags::LINGERS, false);
        }
        false
    }

    fn recall(&mut self, locked: &Locked) -> Option<Duration> {
        let (parts, socket) = (self.parts.clone(), self.lent_socket());
        let (linked, end) = (parts.linked(), parts.end());
        let is_last_chance = socket.is_none() && self.is_abandoned;
        let means = Means { socket, is_quiet: false, is_last_chance };
        let mut outcome = linked.recall(locked, means);
        if outcome == Ok(Recall::Pending) && end.outbound() == Outbound::Ending {
            let Some(_locked) = end.lock.try_lock() else { return Some(RETRY_PERIOD * 10) };
            outcome = linked.recall(locked, Means { is_quiet: true, ..means });
        }
        match outcome {
            Ok(Recall::Owed) => return Some(RETRY_PERIOD),
            // Its own next call will do it.
            Ok(Recall::NeedsSocket) => return Some(FIRST_PAUSE * 10),
            Ok(Recall::Pending) if self.bridge.is_some() || !self.is_abandoned => return None,
            Ok(Recall::Done) => {}
            // A FIN would pass the stream off as whole.
            _ => {
                socket.inspect(|socket| tcp::abort(*socket));
                self.end_loan();
            }
        }
        (self.is_recalled, self.is_loan_due) = (true, true);
        None
    }

    /// Does what is due. Gives when to try again, if nothing else would bring that about.
    pub fn advance(&mut self, now: Instant) -> Option<Duration> {
        let parts = self.parts.clone();
        let (linked, end) = (parts.linked(), parts.end());
        if !parts.is_current() {
            self.end_loan();
            return None;
        }
        // Only without our descriptor can the kernel say whether anybody else has one.
        if self.holders.is_empty() && self.lent.is_some() {
            self.end_loan_if_idle(now);
        }
        let inquiry = self.inquire(now);
        let is_asked = end.has(EndFlags::LEAVING)
            || linked.link.theirs().announcement().has(Announcement::LEAVING);
        let has_ended = !matches!(end.outbound(), Outbound::Tcp | Outbound::Ring);
        let must_leave = is_asked && !linked.link.own().announcement().has(Announcement::LEAVING);
        if self.verdict.is_some() || must_leave || (has_ended && !self.is_recalled) {
            let locked = match parts.lock() {
                Ok(locked) => locked,
                Err(is_busy) => return is_busy.then_some(RETRY_PERIOD),
            };
            linked.follow_leave();
            self.verdict.take().inspect(|reason| linked.leave(*reason));
            if self.lingers(now) {
                return Some(RETRY_PERIOD);
            }
            if let Some(delay) = self.recall(&locked) {
                return Some(delay);
            }
        }
        if self.is_loan_due && self.lent.is_some() && !self.end_loan_if_idle(now) {
            return Some(RETRY_PERIOD);
        }
        self.is_loan_due = false;
        inquiry
    }

    /// Whether nothing is left for us to do with it.
    pub fn is_over(&self) -> bool {
        self.bridge.is_none()
            && self.lent.is_none()
            && (!self.parts.is_current() || (self.is_abandoned && self.is_recalled))
    }
}
