//! Agents that ask and answer, in single MADs and by RMPP, and that cancel and leave at any step.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use fastrand::Rng;
use softib_management::mad::{
    Address, Agent, AgentId, Claim, Completion, MadEvent, Outcome, Outgoing, SendId,
};
use softib_management::{Event, Time};
use softib_wire::mad::{BASE_VERSION, Header, MAD_LENGTH, RmppHeader, class, method};

use crate::for_each_seed;
use crate::network::{Faults, Network, address};

const DATA_OFFSET: usize = 56;

pub fn server() -> Agent {
    let (class, methods) = (class::SUBNET_ADMINISTRATION, 1 << method::GET);
    let claim = Claim { class, class_version: 2, oui: None, methods };
    Agent { qpn: 1, claim: Some(claim), rmpp: true }
}

pub fn client() -> Agent {
    Agent { claim: None, ..server() }
}

/// The data is a function of the header, so that whoever gets it can check it. With no length it
/// is a single MAD.
pub fn message(method: u8, tid: u64, length: Option<u32>) -> Vec<u8> {
    let header = Header {
        base_version: BASE_VERSION,
        class: class::SUBNET_ADMINISTRATION,
        class_version: 2,
        method,
        tid,
        modifier: length.unwrap_or(u32::MAX),
        ..Header::default()
    };
    let rmpp = RmppHeader { active: length.is_some(), ..RmppHeader::default() };
    let mut bytes = [&header.emit()[..], &rmpp.emit()].concat();
    bytes.resize(DATA_OFFSET, 0x5a);
    let mut data = Rng::with_seed(u64::from(tid as u32) << 8 | u64::from(method));
    let length = length.map_or(MAD_LENGTH - DATA_OFFSET, |length| length as usize);
    bytes.extend((0..length).map(|_| data.u8(..)));
    bytes
}

struct Traffic {
    network: Network,
    agents: Vec<(usize, AgentId)>,
    /// By port; each goes at its completion.
    open: BTreeMap<(usize, SendId), AgentId>,
    answered: BTreeSet<(usize, SendId)>,
    cancelled: BTreeSet<(usize, SendId)>,
    outcomes: BTreeSet<String>,
    rng: Rng,
}

impl Traffic {
    fn send(&mut self, (port, agent): (usize, AgentId), to: Address, method: u8, tid: u64) {
        // A request that is repeated gets the same response.
        let (rng, mut fixed) = (&mut self.rng, Rng::with_seed(tid));
        let lengths =
            [None, None, Some(0), Some(200), Some(fixed.u32(..1000)), Some(fixed.u32(..15_000))];
        let outgoing = Outgoing {
            to,
            message: message(method, tid, fixed.choice(lengths).unwrap()),
            timeout: Duration::from_millis(rng.choice([0, 1, 200, 5000]).unwrap()),
            retries: rng.u32(..4),
        };
        if let Ok(send) = self.network.ports[port].mads.send(agent, outgoing) {
            assert!(self.open.insert((port, send), agent).is_none());
        }
    }

    fn observe(&mut self, (port, event): (usize, Event)) {
        match event {
            Event::Mad(MadEvent::Completed(Completion { agent, send, outcome })) => {
                assert_eq!(self.open.remove(&(port, send)), Some(agent), "a second completion");
                assert_eq!(self.answered.remove(&(port, send)), outcome == Outcome::Answered);
                assert!(self.cancelled.remove(&(port, send)) || outcome != Outcome::Flushed);
                self.outcomes.insert(format!("{outcome:?}"));
            }
            Event::Mad(MadEvent::Received { agent, from, message: bytes, request }) => {
                let header = Header::parse(&bytes).unwrap();
                if self.network.faults.damage == 0.0 && header.status == 0 {
                    let length = Some(header.modifier).filter(|length| *length != u32::MAX);
                    let expected = message(header.method, header.tid, length);
                    assert_eq!(bytes[RmppHeader::END..], expected[RmppHeader::END..]);
                    assert_eq!(request.is_some(), header.is_response());
                }
                if let Some(send) = request {
                    assert_eq!(self.open.get(&(port, send)), Some(&agent), "after its completion");
                    assert!(self.answered.insert((port, send)), "a second response");
                } else if self.rng.u32(..8) > 0 {
                    self.send((port, agent), from, method::GET_RESPONSE, header.tid);
                }
            }
            Event::Cm(id, _) => self.network.ports[port].destroy(self.network.now, id),
        }
    }

    fn act(&mut self) {
        let (rng, now) = (&mut self.rng, self.network.now);
        let agent = rng.choice(&self.agents).copied();
        let send = rng.choice(self.open.keys().copied().collect::<Vec<_>>());
        match (rng.u32(..12), agent, send) {
            (0, Some((port, agent)), _) => {
                self.network.ports[port].mads.unregister(agent);
                let own = self.open.iter().filter(|(key, owner)| (key.0, **owner) == (port, agent));
                self.cancelled.extend(own.map(|(key, _)| *key));
                // It stays in the list now and then, to be used after it has left.
                self.agents.retain(|other| *other != (port, agent) || rng.u32(..4) == 0);
            }
            (1, _, Some((port, send))) => {
                self.network.ports[port].mads.cancel(send);
                self.cancelled.insert((port, send));
            }
            (2, _, Some((port, send))) => {
                let timeout = Duration::from_millis(rng.u64(..3000));
                self.network.ports[port].mads.set_timeout(now, send, timeout);
            }
            (6.., Some(agent), _) => {
                let (to, tid) = (address(rng.usize(..2)), rng.u64(..));
                self.send(agent, to, method::GET, tid);
            }
            _ => {
                let (port, kind) = (rng.usize(..2), if rng.bool() { server() } else { client() });
                self.agents
                    .extend(self.network.ports[port].mads.register(kind).map(|id| (port, id)));
            }
        }
    }
}

fn traffic(faults: Faults, rng: &mut Rng) -> BTreeSet<String> {
    let (agents, open, answered, cancelled, outcomes) = Default::default();
    let network = Network::new(2, faults, rng.fork());
    let mut traffic =
        Traffic { network, agents, open, answered, cancelled, outcomes, rng: rng.fork() };
    let calm = rng.u32(3..60);
    for _ in 0..rng.usize(..2000) {
        match rng.u32(..calm) {
            0 => traffic.act(),
            _ => traffic.network.step().into_iter().for_each(|event| traffic.observe(event)),
        }
    }
    while let Some(event) = traffic.network.next_event(Time::MAX) {
        traffic.observe(event);
    }
    assert_eq!(traffic.open, BTreeMap::new(), "sends without a completion");
    traffic.network.assert_empty();
    traffic.outcomes
}

#[test]
fn each_send_has_exactly_one_completion() {
    for_each_seed(200, |rng| drop(traffic(Faults::draw(rng), rng)));
}

#[test]
fn also_when_datagrams_are_damaged() {
    for_each_seed(200, |rng| drop(traffic(Faults { damage: 0.1, ..Faults::draw(rng) }, rng)));
}

#[test]
fn traffic_reaches_every_outcome() {
    let mut rng = Rng::with_seed(0);
    let run = |_| traffic(Faults { damage: 0.05, ..Faults::draw(&mut rng) }, &mut rng);
    let outcomes: BTreeSet<_> = (0..50).flat_map(run).collect();
    for outcome in ["Sent", "Answered", "TimedOut", "Flushed", "Aborted(121)"] {
        assert!(outcomes.contains(outcome), "{outcomes:?}");
    }
}
