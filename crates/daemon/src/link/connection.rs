//! Both halves of a QP on the packet link, and its share of the way to another host.

use std::collections::VecDeque;
use std::time::Duration;

use softib_adapter::fabric::Cqe;
use softib_adapter::packets::ConnectionState;
use softib_transport::packets::Requester;
use softib_transport::{DropCause, Nak, QueuePair};
use softib_wire::Gid;

use super::{Envelope, KeptPacket, PacketLink};
use crate::handles::Qpn;
use crate::timers::{Timer, Timers};

/// Packets that have had no answer for this long have left the peer's buffer, one way or another.
const LAPSE: Duration = Duration::from_millis(20);
/// A QP waits rather than send in driblets.
const LEAST_ALLOWANCE: u32 = 8;
const LEAST_SHARE: u32 = 32;

/// A QP's two halves on the packet link, and its way to its peer.
pub struct Connection {
    pub state: ConnectionState,
    pub path: Path,
}

/// What a program's QP has on the packet link.
pub struct ProgramEnd {
    pub connection: Connection,
    /// What a local peer made of our packets.
    pub drop_cause: Option<DropCause>,
    pub nak: Option<Nak>,
    pub postponed: Postponed,
}

/// What is put off while a QP is held for revoked copies.
#[derive(Default)]
pub struct Postponed {
    /// The CQE of the SEND whose invalidation has revoked them, its QP, and whether it is
    /// solicited.
    pub completion: Option<(Qpn, Cqe, bool)>,
    /// The atomic that has revoked them, if one has, and the packets that have come since.
    pub packets: Vec<KeptPacket>,
}

/// Whether a connection leaves the fabric, and its standing in the share of that way.
pub struct Path {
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
    waiting: VecDeque<Qpn>,
}

impl Connection {
    pub fn new(qp: &QueuePair, is_local: bool) -> Self {
        Self {
            state: ConnectionState::new(qp),
            path: Path { is_local, counted: 0, is_waiting: false },
        }
    }
}

impl Path {
    /// The ends of a packet to the QP's peer.
    pub fn envelope(&self, qp: &QueuePair) -> Envelope {
        let (source, destination) = (qp.port, qp.attributes.address);
        Envelope {
            source,
            source_qpn: Qpn(qp.number),
            destination,
            is_local: self.is_local,
            adapter: None,
        }
    }

    fn host(&self, qp: &QueuePair) -> Option<Gid> {
        if self.is_local || !qp.qp_type.is_reliable() {
            return None;
        }
        qp.attributes.address.global.map(|route| route.dgid)
    }
}

impl PacketLink {
    fn capacity(&self) -> u32 {
        self.sockets.values().next().map_or(u32::MAX, |socket| socket.capacity)
    }

    /// How many packets the QP may send now. If none, it is visited when that changes.
    pub fn allowance(
        &mut self,
        timers: &mut Timers,
        qp: &QueuePair,
        path: &mut Path,
        requester: &Requester,
    ) -> u32 {
        let Some(host) = path.host(qp) else { return u32::MAX };
        let capacity = self.capacity();
        let share = self.shares.entry(host).or_default();
        share.in_flight = (share.in_flight + requester.in_flight()).saturating_sub(path.counted);
        path.counted = requester.in_flight();
        let allowance = capacity.saturating_sub(share.restraint.saturating_add(share.in_flight));
        if allowance >= LEAST_ALLOWANCE {
            return allowance;
        }
        let is_listed = path.is_waiting && share.waiting.contains(&Qpn(qp.number));
        if !is_listed && !requester.has_sent_all() {
            path.is_waiting = true;
            share.waiting.push_back(Qpn(qp.number));
            timers.set(Timer::Share(host), LAPSE);
        }
        0
    }

    /// Gives back what the QP no longer has under way, to those that wait, and sets its timer.
    pub fn conclude_sending(
        &mut self,
        timers: &mut Timers,
        qp: &QueuePair,
        connection: &mut Connection,
    ) {
        let repeated = std::mem::take(&mut connection.state.requester.repeated_packets);
        self.counters.repeated += repeated;
        if let Some(deadline) = connection.state.requester.deadline(qp) {
            timers.set_at(Timer::Sends(Qpn(qp.number)), self.origin + deadline);
        }
        let Some(host) = connection.path.host(qp) else { return };
        let spare = self.capacity().saturating_sub(LEAST_SHARE);
        if let Some(Share { restraint, waiting, .. }) = self.shares.get_mut(&host) {
            *restraint = if repeated > 0 && !waiting.is_empty() {
                restraint.midpoint(spare)
            } else {
                restraint.saturating_sub(1)
            };
        }
        let has_room =
            self.allowance(timers, qp, &mut connection.path, &connection.state.requester) > 0;
        let Some(share) = self.shares.get_mut(&host) else { return };
        match share.waiting.pop_front() {
            Some(next) if has_room => {
                self.touched.push(next);
                timers.cancel(Timer::Share(host));
                timers.set(Timer::Share(host), LAPSE);
            }
            Some(next) => share.waiting.push_front(next),
            None if share.in_flight == 0 => drop(self.shares.remove(&host)),
            None => {}
        }
    }

    /// Lets those that have waited for that long go on.
    pub fn lapse_share(&mut self, host: Gid) {
        let share = self.shares.get_mut(&host).filter(|share| !share.waiting.is_empty());
        if let Some(share) = share {
            share.in_flight = 0;
            self.touched.extend(share.waiting.drain(..));
        }
    }
}
