//! An RC queue pair of the daemon's own, which carries one socket's SDP messages as packets.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use softib_management::cm::CommId;
use softib_sdp_link::{Crossing, EndId, Handle};
use softib_transport::packets::{Answer, Obstacle, Target, Verdict, Work};
use softib_transport::{Fault, QueuePair, Refusal, Segment, Silence};
use softib_wire::packet::Header;

use crate::link::{Connection, Envelope, check_origin};
use crate::registry::Registry;
use crate::timers::Timer;

/// For an end whose lock is taken.
const RETRY_PERIOD: Duration = Duration::from_micros(200);
/// For the peer's last messages. We have no packet under way then that could time out.
const PATIENCE: Duration = Duration::from_secs(15);
const PATIENCE_PERIOD: Duration = Duration::from_secs(1);
/// For the bytes that are unsent when the daemon is told to stop.
const LAST_CHANCE: Duration = Duration::from_secs(5);

pub struct Bridge {
    pub namespace: u64,
    pub end: EndId,
    pub node: String,
    pub cm: (usize, CommId),
    pub qp: QueuePair,
    pub incarnation: u32,
    pub connection: Connection,
    /// How many of its end's earlier Hellos were refused as stale.
    pub stale_hellos: u32,
    /// Both are `None` until the end is linked.
    pub proxy: Option<EndId>,
    pub crossing: Option<Crossing>,
    /// Whether the peer's QP is known to be ready.
    pub may_send: bool,
    /// The socket's last descriptor has gone.
    pub is_closed: bool,
    pub has_arrivals: bool,
    /// Once all that we had to send is acknowledged: since when the peer has sent nothing.
    pub silent_since: Option<Instant>,
    /// Each until it is acknowledged.
    pub outgoing: VecDeque<Vec<u8>>,
    pub incoming: Vec<u8>,
}

struct Inflow<'a> {
    end: Handle<'a>,
    crossing: &'a mut Crossing,
    message: &'a mut Vec<u8>,
}

/// The QP grants no remote access, so only SENDs get this far.
impl Target for Inflow<'_> {
    fn place(&mut self, _: &Segment, header: &Header, payload: &[u8]) -> Result<(), Obstacle> {
        self.message.extend_from_slice(payload);
        let (needed, room) = (self.message.len() as u64, Crossing::LONGEST_MESSAGE as u64);
        if needed > room {
            return Err(Refusal::ReceiveTooShort { needed, room, datagram: false }.into());
        }
        if header.last {
            self.crossing.deliver(self.end, self.message).map_err(|_| Refusal::Disorder)?;
            self.message.clear();
        }
        Ok(())
    }

    fn check_read(&mut self, _: &Segment) -> Result<(), Obstacle> {
        Err(Refusal::NoResponderResources.into())
    }

    fn update(&mut self, _: &Segment, _: impl FnOnce(u64) -> u64) -> Result<u64, Obstacle> {
        Err(Refusal::NoResponderResources.into())
    }
}

impl Registry {
    /// `None` if the QP is not a bridge's.
    pub fn deliver_to_bridge(
        &mut self,
        qpn: u32,
        envelope: &Envelope,
        packet: (&Header, &[u8]),
    ) -> Option<Result<Verdict, Silence>> {
        let bridge = self.sdp.bridges.get_mut(&qpn)?;
        let end = self.sdp.namespaces.get(&bridge.namespace)?.region.handle(bridge.end)?;
        let Bridge { qp, connection, crossing: Some(crossing), incoming: message, .. } =
            &mut **bridge
        else {
            return Some(Err(Silence::NoSuchQp));
        };
        if connection.is_local != envelope.is_local {
            return Some(Err(Silence::ConnectedElsewhere(qp.attributes.dest_qpn)));
        }
        if let Err(silence) = check_origin(qp, envelope, packet.0) {
            return Some(Err(silence));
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
                connection.responder.handle(qp, packet, &mut Inflow { end, crossing, message })
            }
        };
        (bridge.may_send, bridge.has_arrivals) =
            (true, bridge.has_arrivals || !packet.0.operation.is_response());
        match verdict {
            Verdict::Fault(Fault::Refused(_)) => self.end_bridge(qpn),
            _ => self.touch(qpn),
        }
        Some(Ok(verdict))
    }

    /// Moves a bridge on, if the QP is one's.
    pub fn cross_bridge(&mut self, qpn: u32) {
        let Some(mut bridge) = self.sdp.bridges.remove(&qpn) else { return };
        let is_over = bridge.crossing.is_some() && self.carry(&mut bridge);
        self.sdp.bridges.insert(qpn, bridge);
        if is_over {
            self.end_bridge(qpn);
        }
    }

    /// True if nothing more is to cross, or can.
    fn carry(&mut self, bridge: &mut Bridge) -> bool {
        let Bridge { qp, connection, outgoing, crossing: Some(crossing), .. } = bridge else {
            return false;
        };
        let Some(end) = self
            .sdp
            .namespaces
            .get(&bridge.namespace)
            .and_then(|namespace| namespace.region.handle(bridge.end))
            // It was never accepted, and its listener has gone.
            .filter(|end| end.end.link().is_some())
        else {
            return true;
        };
        end.region.note_carrying();
        if bridge.may_send {
            Crossing::go_live(end);
        }
        if std::mem::take(&mut bridge.has_arrivals) {
            bridge.silent_since = None;
            Crossing::interrupt(end);
        }
        crossing.collect(end, bridge.is_closed, |message| {
            connection.requester.push(qp, Work { length: message.len() as u32, ..Work::default() });
            outgoing.push_back(message);
        });
        if crossing.is_peer_sealed() && !crossing.is_sealed() {
            self.timers.set(Timer::Sends(qp.number), RETRY_PERIOD);
        }
        let (envelope, now) = (connection.envelope(qp), self.link.now());
        while let Some(Answer::Acknowledge(header)) = connection.responder.poll_answer() {
            self.link.send(&envelope, header, &[]);
        }
        connection.requester.handle_timeout(qp, now);
        while let Some(outcome) = connection.requester.poll_completion() {
            if outcome.is_err() {
                return true;
            }
            outgoing.pop_front();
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
        if !crossing.is_sealed() || !outgoing.is_empty() {
            return false;
        }
        let silence = bridge.silent_since.get_or_insert_with(Instant::now).elapsed();
        let is_over = crossing.is_peer_sealed() || silence > PATIENCE;
        if !is_over {
            self.timers.set(Timer::Sends(qp.number), PATIENCE_PERIOD);
        }
        is_over
    }

    /// For a daemon that is stopping: sends what programs have written, and tells the peers.
    pub fn close_bridges(&mut self) {
        if self.sdp.bridges.is_empty() {
            return;
        }
        let numbers: Vec<u32> = self.sdp.bridges.keys().copied().collect();
        // A socket that has gone closes in order, and only the others are reset.
        self.sweep_sdp();
        numbers.into_iter().for_each(|qpn| self.touch(qpn));
        self.run_timers();
        let deadline = Instant::now() + LAST_CHANCE;
        while self.sdp.bridges.values().any(|bridge| !bridge.outgoing.is_empty())
            && Instant::now() < deadline
        {
            std::thread::sleep(RETRY_PERIOD);
            self.receive_packets();
            self.run_timers();
        }
        let numbers: Vec<u32> = self.sdp.bridges.keys().copied().collect();
        numbers.into_iter().for_each(|qpn| self.end_bridge(qpn));
        self.carry_packets();
    }

    /// For the ends that have posted since their bridges last looked.
    pub fn answer_sdp_bells(&mut self) {
        let mut rung = Vec::new();
        for namespace in self.sdp.namespaces.values() {
            namespace.region.take_bells(|link| {
                rung.extend(namespace.links.get(&link).and_then(|linked| linked.bridge))
            });
        }
        rung.into_iter().for_each(|qpn| self.touch(qpn));
        if self.sdp.namespaces.values().any(|namespace| namespace.region.has_alerted_daemon()) {
            self.plan_sdp_sweep();
        }
    }
}
