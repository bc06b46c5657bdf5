//! An RC queue pair of the daemon's own, which carries one socket's SDP messages as packets.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use softib_management::cm::CommId;
use softib_sdp_link::{Announcement, Crossing, IDLE_RING_BYTES, Link, Reason, Statistics};
use softib_shm::Interest;
use softib_transport::packets::{Answer, Obstacle, Target, Verdict, Work};
use softib_transport::{Atomic, DropCause, Fault, Nak, QueuePair, Segment};
use softib_wire::packet::Header;

use super::kept::Parts;
use crate::link::{Connection, Envelope, check_origin};
use crate::registry::Registry;
use crate::timers::Timer;

/// For an answer from the other host. We have no packet under way then that could time out.
const PATIENCE: Duration = Duration::from_secs(15);
/// For the `accept` that a Hello waits for.
const ACCEPT_PATIENCE: Duration = Duration::from_secs(60);
/// How long the other host may be left not knowing of a little reading.
const REPORT_PERIOD: Duration = Duration::from_millis(20);
/// For the bytes that are unsent when the daemon is told to stop.
const LAST_CHANCE: Duration = Duration::from_secs(5);

pub struct Bridge {
    /// The serial of its link. `None` until the connection is accepted.
    pub link: Option<u64>,
    /// Its own socket's, and the peer's.
    pub addresses: [SocketAddr; 2],
    pub node: String,
    pub cm: (usize, CommId),
    pub qp: QueuePair,
    pub incarnation: u32,
    pub connection: Connection,
    /// How many of its link's earlier Hellos were refused as stale.
    pub stale_hellos: u32,
    /// `None` until the Hello is answered.
    pub crossing: Option<Crossing>,
    /// Whether the peer's QP is known to be ready.
    pub may_send: bool,
    /// What has arrived that the program's sleepers have not been told of.
    pub arrivals: Option<Interest>,
    pub next_report: Option<Instant>,
    /// While it waits for the other host: since when that has sent nothing.
    pub silent_since: Option<Instant>,
    /// Each until it is acknowledged.
    pub outgoing: VecDeque<Vec<u8>>,
    pub incoming: Vec<u8>,
}

struct Inflow<'a> {
    link: Option<Link<'a>>,
    crossing: &'a mut Crossing,
    message: &'a mut Vec<u8>,
    arrivals: &'a mut Option<Interest>,
    statistics: &'a Statistics,
}

/// The QP grants no remote access, so only SENDs get this far.
impl Target for Inflow<'_> {
    fn place(&mut self, _: &Segment, header: &Header, payload: &[u8]) -> Result<(), Obstacle> {
        self.message.extend_from_slice(payload);
        let (needed, room) = (self.message.len() as u64, Crossing::LONGEST_MESSAGE as u64);
        if needed > room {
            return Err(Nak::ReceiveTooShort { needed, room, datagram: false }.into());
        }
        if header.last {
            let time = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
            let now = time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64;
            let delivered = self.crossing.deliver(self.link, self.message, self.statistics, now);
            self.arrivals.get_or_insert(Interest(0)).0 |= delivered.map_err(|_| Nak::Disorder)?.0;
            self.message.clear();
        }
        Ok(())
    }

    fn check_read(&mut self, _: &Segment) -> Result<(), Obstacle> {
        Err(Nak::NoResponderResources.into())
    }

    fn update(&mut self, _: &Segment, _: Atomic) -> Result<u64, Obstacle> {
        Err(Nak::NoResponderResources.into())
    }
}

impl Registry {
    /// `None` if the QP is not a bridge's.
    pub fn deliver_to_bridge(
        &mut self,
        qpn: u32,
        envelope: &Envelope,
        packet: (&Header, &[u8]),
    ) -> Option<Result<Verdict, DropCause>> {
        let bridge = self.sdp.bridges.get_mut(&qpn)?;
        let link = bridge.link.and_then(|serial| Some(self.sdp.kept.get(&serial)?.parts.link()));
        let Bridge {
            qp, connection, crossing: Some(crossing), incoming: message, arrivals, ..
        } = &mut **bridge
        else {
            return Some(Err(DropCause::NoSuchQp));
        };
        if connection.is_local != envelope.is_local {
            return Some(Err(DropCause::ConnectedElsewhere(qp.attributes.dest_qpn)));
        }
        if let Err(drop_cause) = check_origin(qp, envelope, packet.0) {
            return Some(Err(drop_cause));
        }
        let verdict = match packet.0.operation.is_response() {
            true if connection
                .requester
                .handle(qp, self.link.now(), packet, |_, _, _| Ok(false)) =>
            {
                Verdict::Accepted
            }
            true => Verdict::Duplicate,
            false => {
                let statistics = &self.sdp.statistics;
                let mut inflow = Inflow { link, crossing, message, arrivals, statistics };
                connection.responder.handle(qp, packet, &mut inflow)
            }
        };
        bridge.may_send = true;
        match verdict {
            Verdict::Fault(Fault::Nak(_)) => self.end_bridge(qpn, Reason::Broken),
            _ => self.touch(qpn),
        }
        Some(Ok(verdict))
    }

    /// Moves a bridge on, if the QP is one's.
    pub fn cross_bridge(&mut self, qpn: u32) {
        let Some(mut bridge) = self.sdp.bridges.remove(&qpn) else { return };
        let kept = bridge.link.and_then(|serial| self.sdp.kept.get_mut(&serial));
        let parts = kept.map(|kept| {
            let offset = kept.parts.link().theirs().ring.tail().offset();
            let extent = &mut kept.activity.inbound_extent;
            *extent = offset.next_multiple_of(IDLE_RING_BYTES).max(*extent);
            kept.parts.clone()
        });
        if let Some(arrivals) = bridge.arrivals.take() {
            bridge.silent_since = None;
            if let Some(parts) = &parts {
                parts.link().own().signal(arrivals, |sleeper| parts.linked().bell.knock(sleeper));
                self.sdp.unsettled.insert(parts.serial);
                self.plan_sdp_round();
            }
        }
        parts.as_ref().inspect(|parts| self.tend(parts.serial));
        let is_over = match (&bridge.crossing, parts.as_deref()) {
            (Some(_), parts) => !self.collect(&mut bridge, parts) || self.carry(&mut bridge, parts),
            (None, parts) => parts.is_none_or(|parts| !parts.is_current()),
        };
        self.sdp.bridges.insert(qpn, bridge);
        if is_over {
            self.end_bridge(qpn, Reason::Broken);
        }
    }

    /// Queues what the program's link has for the other host. False if that is garbage.
    fn collect(&mut self, bridge: &mut Bridge, parts: Option<&Parts>) -> bool {
        let Bridge { qp, connection, outgoing, crossing: Some(crossing), may_send: true, .. } =
            bridge
        else {
            return true;
        };
        let Some((link, is_current)) = parts.map(|parts| (parts.link(), parts.is_current())) else {
            return true;
        };
        if !is_current {
            // Nobody is left to repeat anything. Unread bytes with no word about them mean a reset.
            let is_empty = link.own().ring.observe().is_ok_and(|unread| unread.length() == 0);
            if !is_empty
                && !link.own().announcement().has(Announcement::RECALLING | Announcement::SEALING)
            {
                return false;
            }
            link.own().announce(Announcement::SEALING);
        }
        let is_thorough = bridge.next_report.take_if(|time| *time <= Instant::now()).is_some();
        let collected = crossing.collect(link, is_thorough, &self.sdp.statistics, |message| {
            connection.requester.push(qp, Work { length: message.len() as u32, ..Work::default() });
            outgoing.push_back(message);
        });
        collected.is_ok()
    }

    /// True if nothing more is to cross, or can.
    fn carry(&mut self, bridge: &mut Bridge, parts: Option<&Parts>) -> bool {
        let Bridge { qp, connection, outgoing, crossing: Some(crossing), .. } = bridge else {
            return false;
        };
        let (envelope, now) = (connection.envelope(qp), self.link.now());
        while let Some(Answer::Acknowledge(header)) = connection.responder.poll_answer() {
            self.link.send(&envelope, header, &[]);
        }
        connection.requester.handle_timeout(qp, now);
        while let Some(outcome) = connection.requester.poll_completion() {
            if outcome.is_err() {
                return true;
            }
            if let (Some(message), Some(parts)) = (outgoing.pop_front(), parts) {
                Crossing::note_acknowledged(parts.link(), &message);
            }
        }
        while bridge.may_send
            && let allowance = self.allowance(qp, connection)
            && let Some((index, burst)) = connection.requester.next_burst(qp, allowance)
        {
            let bytes = &outgoing[index][burst.offset as usize..][..burst.length as usize];
            self.link.send_burst(&envelope, burst, bytes);
            connection.requester.note_sent(qp, &burst, now);
        }
        self.conclude_sending(qp, connection);
        let (link, timer) = (parts.map(Parts::link), Timer::Sends(qp.number));
        if link.is_some_and(|link| crossing.has_news_to_come(link)) {
            let time = bridge.next_report.get_or_insert_with(|| Instant::now() + REPORT_PERIOD);
            self.timers.set_at(timer, *time);
        }
        let patience = match link {
            _ if !outgoing.is_empty() => return false,
            None if crossing.is_peer_leaving() => return true,
            None => ACCEPT_PATIENCE,
            Some(link) if crossing.is_over(link) => return true,
            Some(link) if crossing.awaits_answer(link) => PATIENCE,
            Some(_) => return false,
        };
        let deadline = *bridge.silent_since.get_or_insert_with(Instant::now) + patience;
        self.timers.set_at(timer, deadline);
        deadline <= Instant::now()
    }

    /// For a daemon that is stopping: sends what programs have written, and tells the peers.
    pub fn close_bridges(&mut self) {
        let deadline = Instant::now() + LAST_CHANCE;
        // A socket that has gone closes in order, and only the others are reset.
        self.serve_sdp();
        loop {
            let numbers: Vec<u32> = self.sdp.bridges.keys().copied().collect();
            numbers.into_iter().for_each(|qpn| self.touch(qpn));
            self.receive_packets();
            self.run_timers();
            let is_closing =
                |serial| self.sdp.kept.get(&serial).is_some_and(|it| it.holders.is_empty());
            let is_busy = |bridge: &Bridge| {
                !bridge.outgoing.is_empty() || bridge.link.is_some_and(is_closing)
            };
            if !self.sdp.bridges.values().any(|bridge| is_busy(bridge)) || Instant::now() > deadline
            {
                break;
            }
            std::thread::sleep(Duration::from_micros(200));
        }
        let numbers: Vec<u32> = self.sdp.bridges.keys().copied().collect();
        numbers.into_iter().for_each(|qpn| self.end_bridge(qpn, Reason::Broken));
        self.carry_packets();
    }
}
