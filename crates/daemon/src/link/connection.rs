//! Both halves of a QP on the packet link, and its share of the way to another host.

use std::collections::VecDeque;
use std::time::Duration;

use softib_transport::QueuePair;
use softib_transport::packets::{Requester, Responder};
use softib_wire::Gid;

use super::{Envelope, PacketLink};
use crate::registry::Registry;
use crate::timers::Timer;

/// Packets that have had no answer for this long have left the peer's buffer, one way or another.
const LAPSE: Duration = Duration::from_millis(20);
/// A QP waits rather than send in driblets.
const LEAST_ALLOWANCE: u32 = 8;
const LEAST_SHARE: u32 = 32;

pub struct Connection {
    pub requester: Requester,
    pub responder: Responder,
    pub is_local: bool,
    /// What its share counts for it.
    counted: u32,
    is_waiting: bool,
}

/// Each QP's window keeps many hosts from flooding one. This does the same for one host's many QPs.
#[derive(Default)]
pub struct Share {
    in_flight: u32,
    /// How far it stays below the socket's capacity. It halves its room when packets are repeated:
    /// a repeated READ costs a slow peer all its work again, so repeats breed more.
    restraint: u32,
    waiting: VecDeque<u32>,
}

impl Connection {
    pub fn new(qp: &QueuePair, is_local: bool) -> Self {
        Self {
            requester: Requester::new(qp.attributes.sq_psn),
            responder: Responder::new(qp.attributes.rq_psn),
            is_local,
            counted: 0,
            is_waiting: false,
        }
    }

    pub fn envelope(&self, qp: &QueuePair) -> Envelope {
        let (source, destination) = (qp.port, qp.attributes.address);
        Envelope {
            source,
            source_qpn: qp.number,
            destination,
            is_local: self.is_local,
            adapter: None,
        }
    }

    fn host(&self, qp: &QueuePair) -> Option<Gid> {
        qp.attributes
            .address
            .global
            .filter(|_| !self.is_local && qp.qp_type.is_reliable())
            .map(|route| route.dgid)
    }
}

impl PacketLink {
    fn capacity(&self) -> u32 {
        self.sockets.values().next().map_or(u32::MAX, |socket| socket.capacity)
    }
}

impl Registry {
    /// How many packets the QP may send now. If none, it is visited when that changes.
    pub fn allowance(&mut self, qp: &QueuePair, connection: &mut Connection) -> u32 {
        let (Some(host), capacity) = (connection.host(qp), self.link.capacity()) else {
            return u32::MAX;
        };
        let (share, in_flight) =
            (self.link.shares.entry(host).or_default(), connection.requester.in_flight());
        share.in_flight = (share.in_flight + in_flight).saturating_sub(connection.counted);
        connection.counted = in_flight;
        let allowance = capacity.saturating_sub(share.restraint.saturating_add(share.in_flight));
        if allowance >= LEAST_ALLOWANCE {
            return allowance;
        }
        let is_listed = connection.is_waiting && share.waiting.contains(&qp.number);
        if !is_listed && !connection.requester.has_sent_all() {
            connection.is_waiting = true;
            share.waiting.push_back(qp.number);
            self.timers.set(Timer::Share(host), LAPSE);
        }
        0
    }

    /// Gives back what the QP no longer has under way, to those that wait, and sets its timer.
    pub fn conclude_sending(&mut self, qp: &QueuePair, connection: &mut Connection) {
        let repeated = std::mem::take(&mut connection.requester.repeated_packets);
        self.link.counters.repeated += repeated;
        if let Some(deadline) = connection.requester.deadline(qp) {
            self.timers.set_at(Timer::Sends(qp.number), self.link.origin + deadline);
        }
        let Some(host) = connection.host(qp) else { return };
        let spare = self.link.capacity().saturating_sub(LEAST_SHARE);
        if let Some(Share { restraint, waiting, .. }) = self.link.shares.get_mut(&host) {
            *restraint = if repeated > 0 && !waiting.is_empty() {
                restraint.midpoint(spare)
            } else {
                restraint.saturating_sub(1)
            };
        }
        let has_room = self.allowance(qp, connection) > 0;
        let Some(share) = self.link.shares.get_mut(&host) else { return };
        match share.waiting.pop_front() {
            Some(next) if has_room => {
                self.link.touched.push(next);
                self.timers.cancel(Timer::Share(host));
                self.timers.set(Timer::Share(host), LAPSE);
            }
            Some(next) => share.waiting.push_front(next),
            None if share.in_flight == 0 => drop(self.link.shares.remove(&host)),
            None => {}
        }
    }

    /// Lets those that have waited for that long go on.
    pub fn lapse_share(&mut self, host: Gid) {
        let share = self.link.shares.get_mut(&host).filter(|share| !share.waiting.is_empty());
        if let Some(share) = share {
            share.in_flight = 0;
            self.link.touched.extend(share.waiting.drain(..));
        }
    }
}
