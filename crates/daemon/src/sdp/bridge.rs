//! An RC queue pair of the daemon's own, which carries one socket's SDP messages as packets.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use softib_adapter::fabric::timestamp;
use softib_management::cm::CommId;
use softib_sdp_link::{Announcement, Crossing, IDLE_RING_BYTES, Link, Reason, Statistics};
use softib_shm::Interest;
use softib_transport::packets::{Answer, Obstacle, Target, Verdict, Work};
use softib_transport::{Atomic, DropCause, Fault, Nak, QueuePair, Segment};
use softib_wire::packet::Header;

use super::kept::Parts;
use super::links::Links;
use super::view::View;
use crate::clock::Chance;
use crate::handles::{AdapterId, LinkSerial, Qpn};
use crate::link::{Connection, Envelope, check_origin};
use crate::timers::Timer;

/// For an answer from the other host. We have no packet under way then that could time out.
const PATIENCE: Duration = Duration::from_secs(15);
/// For the `accept` that a Hello waits for.
const ACCEPT_PATIENCE: Duration = Duration::from_secs(60);
/// How long the other host may be left not knowing of a little reading.
const REPORT_PERIOD: Duration = Duration::from_millis(20);

/// All bridges.
pub struct Bridges {
    pub by_qpn: FxHashMap<Qpn, Box<Bridge>>,
    pub by_cm: FxHashMap<(AdapterId, CommId), Qpn>,
    /// Those that wait for a link, by own and peer's address.
    pub hellos: FxHashMap<[SocketAddr; 2], Qpn>,
    /// The network namespace that the daemon's UDP sockets are in.
    pub own_namespace: u64,
    /// Of the messages that only bridges send.
    pub statistics: Statistics,
    pub chance: Chance,
}

/// One connection's QP, and the messages on their way through it.
pub struct Bridge {
    /// The serial of its link. `None` until the connection is accepted.
    pub link: Option<LinkSerial>,
    /// Its own socket's, and the peer's.
    pub addresses: [SocketAddr; 2],
    pub node: String,
    pub cm: (AdapterId, CommId),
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
            // Programs compare it with stamps of their own.
            let now = timestamp();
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

impl Bridges {
    pub fn new(chance: Chance) -> Self {
        Self {
            by_qpn: FxHashMap::default(),
            by_cm: FxHashMap::default(),
            hellos: FxHashMap::default(),
            own_namespace: rustix::fs::stat("/proc/self/ns/net")
                .map_or(0, |namespace| namespace.st_ino),
            statistics: Statistics::default(),
            chance,
        }
    }

    pub fn nodes(&self) -> impl Iterator<Item = &str> {
        self.by_qpn.values().map(|bridge| bridge.node.as_str())
    }

    /// Takes a packet for a bridge.
    pub fn deliver(
        &mut self,
        links: &mut Links,
        view: &mut View,
        qpn: Qpn,
        envelope: &Envelope,
        packet: (&Header, &[u8]),
    ) -> Result<Verdict, DropCause> {
        let bridge = self.by_qpn.get_mut(&qpn).ok_or(DropCause::NoSuchQp)?;
        let link = bridge.link.and_then(|serial| Some(links.kept.get(&serial)?.parts.link()));
        let Bridge {
            qp, connection, crossing: Some(crossing), incoming: message, arrivals, ..
        } = &mut **bridge
        else {
            return Err(DropCause::NoSuchQp);
        };
        if connection.path.is_local != envelope.is_local {
            return Err(DropCause::ConnectedElsewhere(qp.attributes.dest_qpn));
        }
        check_origin(qp, envelope, packet.0)?;
        let verdict = match packet.0.operation.is_response() {
            true if connection.state.requester.handle(
                qp,
                view.link.now(),
                packet,
                |_, _, _| Ok(false),
            ) =>
            {
                Verdict::Accepted
            }
            true => Verdict::Duplicate,
            false => {
                let statistics = &self.statistics;
                let mut inflow = Inflow { link, crossing, message, arrivals, statistics };
                connection.state.responder.handle(qp, packet, &mut inflow)
            }
        };
        bridge.may_send = true;
        match verdict {
            Verdict::Fault(Fault::Nak(_)) => self.end(links, view, qpn, Reason::Broken),
            _ => view.link.touch(qpn),
        }
        Ok(verdict)
    }

    /// Moves a bridge on, if the QP is one's.
    pub fn cross(&mut self, links: &mut Links, view: &mut View, qpn: Qpn) {
        let Some(mut bridge) = self.by_qpn.remove(&qpn) else { return };
        let kept = bridge.link.and_then(|serial| links.kept.get_mut(&serial));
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
                links.unsettle(view, parts.serial);
            }
        }
        if let Some(parts) = &parts {
            links.tend(view, parts.serial);
        }
        let is_over = match (&bridge.crossing, parts.as_deref()) {
            (Some(_), parts) => {
                !bridge.collect(view.now(), parts, &self.statistics) || bridge.carry(view, parts)
            }
            (None, parts) => parts.is_none_or(|parts| !parts.is_current()),
        };
        self.by_qpn.insert(qpn, bridge);
        if is_over {
            self.end(links, view, qpn, Reason::Broken);
        }
    }
}

impl Bridge {
    /// Queues what the program's link has for the other host. False if that is garbage.
    fn collect(&mut self, now: Instant, parts: Option<&Parts>, statistics: &Statistics) -> bool {
        let Self { qp, connection, outgoing, crossing: Some(crossing), may_send: true, .. } = self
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
        let is_thorough = self.next_report.take_if(|time| *time <= now).is_some();
        let collected = crossing.collect(link, is_thorough, statistics, |message| {
            connection
                .state
                .requester
                .push(qp, Work { length: message.len() as u32, ..Work::default() });
            outgoing.push_back(message);
        });
        collected.is_ok()
    }

    /// True if nothing more is to cross, or can.
    fn carry(&mut self, view: &mut View, parts: Option<&Parts>) -> bool {
        let Self { qp, connection, outgoing, crossing: Some(crossing), .. } = self else {
            return false;
        };
        let (envelope, now) = (connection.path.envelope(qp), view.link.now());
        while let Some(Answer::Acknowledge(header)) = connection.state.responder.poll_answer() {
            view.link.send(&envelope, header, &[]);
        }
        connection.state.requester.handle_timeout(qp, now);
        while let Some(outcome) = connection.state.requester.poll_completion() {
            if outcome.is_err() {
                return true;
            }
            if let (Some(message), Some(parts)) = (outgoing.pop_front(), parts) {
                Crossing::note_acknowledged(parts.link(), &message);
            }
        }
        while self.may_send
            && let allowance = view.link.allowance(
                view.timers,
                qp,
                &mut connection.path,
                &connection.state.requester,
            )
            && let Some((index, burst)) = connection.state.requester.next_burst(qp, allowance)
        {
            let bytes = &outgoing[index][burst.offset as usize..][..burst.length as usize];
            view.link.send_burst(&envelope, burst, bytes);
            connection.state.requester.note_sent(qp, &burst, now);
        }
        view.link.conclude_sending(view.timers, qp, connection);
        let (link, timer) = (parts.map(Parts::link), Timer::Sends(Qpn(qp.number)));
        if link.is_some_and(|link| crossing.has_news_to_come(link)) {
            let time = self.next_report.get_or_insert(view.now() + REPORT_PERIOD);
            view.timers.set_at(timer, *time);
        }
        let patience = match link {
            _ if !outgoing.is_empty() => return false,
            None if crossing.is_peer_leaving() => return true,
            None => ACCEPT_PATIENCE,
            Some(link) if crossing.is_over(link) => return true,
            Some(link) if crossing.awaits_answer(link) => PATIENCE,
            Some(_) => return false,
        };
        let deadline = *self.silent_since.get_or_insert(view.now()) + patience;
        view.timers.set_at(timer, deadline);
        deadline <= view.now()
    }
}
