//! Storms of connections and lookups. Each id's consumer follows what it has seen and done in an
//! automaton of its own, which refuses any event that rdma_get_cm_event(3) would not allow there.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use softib_management::cm::{CommId, IbCmEvent, RESPONSE_TIMEOUT, RETRIES};
use softib_management::{Event, Time};
use softib_wire::Padded;
use softib_wire::cm::{Path, Rej, Rep, Req, SidrRep, SidrReq, reason};

use crate::for_each_seed;
use crate::network::{Faults, Network, address};

const PORTS: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Seen {
    Connecting,
    Replied,
    Requested,
    Accepted,
    Established,
    Disconnecting,
    /// By the peer, which waits for our answer.
    Disconnected,
    /// Only the end of a timewait may follow.
    Ended,
    /// Nothing may follow.
    Closed,
    LookingUp,
    Asked,
}

struct Consumer {
    seen: Seen,
    /// The active side draws it, and private data carries it there and back.
    tag: u64,
}

struct Storm {
    network: Network,
    consumers: BTreeMap<(usize, CommId), Consumer>,
    /// The transitions that events have caused.
    covered: BTreeSet<(Seen, Seen)>,
    rng: Rng,
    last_qpn: u32,
}

pub fn request(qpn: u32, tag: u64) -> Req {
    Req {
        qpn,
        mtu: 5,
        local_response_timeout: RESPONSE_TIMEOUT,
        remote_response_timeout: RESPONSE_TIMEOUT,
        max_cm_retries: RETRIES,
        primary: Path { ack_timeout: 17, ..Path::default() },
        private_data: tagged(tag),
        ..Req::default()
    }
}

fn tagged<const N: usize>(tag: u64) -> Padded<N> {
    Padded::new(&tag.to_be_bytes()).unwrap()
}

fn tag_of<const N: usize>(data: Padded<N>) -> u64 {
    u64::from_be_bytes(*data.0.first_chunk().unwrap())
}

impl Storm {
    fn new(faults: Faults, rng: &mut Rng) -> Self {
        let network = Network::new(PORTS, faults, rng.fork());
        let (consumers, covered) = Default::default();
        Self { network, consumers, covered, rng: rng.fork(), last_qpn: 0 }
    }

    /// Now and then a QP is used again at once, which makes stale connections.
    fn qpn(&mut self) -> u32 {
        self.last_qpn += u32::from(self.rng.u32(..10) > 0);
        self.last_qpn
    }

    fn begin(&mut self) {
        // One past the last port is nobody.
        let (from, to) = (self.rng.usize(..PORTS), address(self.rng.usize(..=PORTS * 4) / 4));
        let (tag, qpn) = (self.rng.u64(..), self.qpn());
        let port = &mut self.network.ports[from];
        let (id, seen) = if self.rng.u32(..5) == 0 {
            let lookup = SidrReq { private_data: tagged(tag), ..SidrReq::default() };
            (port.look_up(to, lookup), Seen::LookingUp)
        } else {
            let max_cm_retries = self.rng.u8(..=RETRIES);
            (port.connect(to, Req { max_cm_retries, ..request(qpn, tag) }, 0), Seen::Connecting)
        };
        assert!(self.consumers.insert((from, id), Consumer { seen, tag }).is_none());
    }

    fn observe(&mut self, (port, event): (usize, Event)) {
        use Seen::*;
        let Event::Cm(id, event) = event else { panic!("{event:?} is for no agent") };
        let new = match &event {
            IbCmEvent::Request(req, _) => Some((Requested, tag_of(req.private_data))),
            IbCmEvent::Lookup(lookup) => Some((Asked, tag_of(lookup.private_data))),
            _ => None,
        };
        if let Some((seen, tag)) = new {
            return assert!(self.consumers.insert((port, id), Consumer { seen, tag }).is_none());
        }
        let consumer = self.consumers.get_mut(&(port, id)).expect("an event after destroy");
        let intact = self.network.faults.damage == 0.0;
        let next = match (consumer.seen, &event) {
            (Connecting, IbCmEvent::Reply(rep, _)) => {
                assert!(!intact || tag_of(rep.private_data) == consumer.tag, "another's reply");
                Replied
            }
            (LookingUp, IbCmEvent::LookupReply(reply)) => {
                assert!(!intact || reply.status != 0 || tag_of(reply.private_data) == consumer.tag);
                Closed
            }
            (Accepted, IbCmEvent::Established) => Established,
            (Connecting | Accepted | LookingUp, IbCmEvent::TimedOut) => Closed,
            (Connecting | Replied | Requested | Accepted, IbCmEvent::Rejected(_)) => Ended,
            // The first is for an RTU that was lost.
            (Accepted | Established, IbCmEvent::Disconnected) => Disconnected,
            (Disconnecting, IbCmEvent::Disconnected) => Ended,
            (Disconnected | Ended, IbCmEvent::TimewaitExit) => Closed,
            (seen, event) => panic!("{event:?} after {seen:?}"),
        };
        self.covered.insert((consumer.seen, next));
        consumer.seen = next;
    }

    /// Makes any call on any id. Only those that the consumer's state allows may succeed.
    fn meddle(&mut self) {
        use Seen::*;
        let Some(&(port, id)) = self.consumers.keys().nth(self.rng.usize(..=self.consumers.len()))
        else {
            return;
        };
        let (now, qpn, choice) = (self.network.now, self.qpn(), self.rng.u32(..24));
        // Only a destroy may overtake events: after any other call the automaton would be behind.
        while let Some(event) = (choice > 0).then(|| self.network.poll(port)).flatten() {
            self.observe((port, event));
        }
        let Consumer { seen, tag } = self.consumers[&(port, id)];
        let sends = |other: &Consumer| other.tag == tag && other.seen == Established;
        let data_has_arrived = self.consumers.values().any(sends);
        let manager = &mut self.network.ports[port];
        let rep = Rep { qpn, private_data: tagged(tag), ..Rep::default() };
        let rej = Rej { reason: reason::CONSUMER, ..Rej::default() };
        let answer = SidrRep { private_data: tagged(tag), ..SidrRep::default() };
        let (outcome, allowed): (_, &[_]) = match choice {
            0 => {
                self.consumers.remove(&(port, id));
                return manager.destroy(now, id);
            }
            1 => (
                manager.reject(now, id, rej),
                &[(Connecting, Closed), (Replied, Closed), (Requested, Closed), (Accepted, Ended)],
            ),
            2 if data_has_arrived => (manager.notify_established(now, id), &[(Accepted, Accepted)]),
            2..6 => (
                manager.disconnect(now, id),
                &[(Established, Disconnecting), (Disconnected, Ended)],
            ),
            6..8 => (manager.answer_lookup(now, id, answer), &[(Asked, Closed)]),
            8..16 => (manager.accept(id, rep, 0), &[(Requested, Accepted)]),
            _ => (manager.establish(now, id), &[(Replied, Established)]),
        };
        if outcome.is_ok() {
            let next = allowed.iter().find(|(from, _)| *from == seen);
            let (_, next) = next.unwrap_or_else(|| panic!("call {choice} worked after {seen:?}"));
            self.consumers.get_mut(&(port, id)).unwrap().seen = *next;
        }
    }

    fn rage(&mut self, steps: usize) {
        for _ in 0..steps {
            match self.rng.u32(..40) {
                0 => self.begin(),
                1..10 => self.meddle(),
                _ => self.network.step().into_iter().for_each(|event| self.observe(event)),
            }
        }
    }

    /// Lets all timers run out. Whoever waits for the other side must have had an answer by then.
    fn settle(&mut self) {
        while let Some(event) = self.network.next_event(Time::MAX) {
            self.observe(event);
        }
        for consumer in self.consumers.values() {
            use Seen::{Accepted, Connecting, Disconnecting, LookingUp};
            let waits = matches!(consumer.seen, Connecting | Accepted | Disconnecting | LookingUp);
            assert!(!waits, "an id is {:?} for ever", consumer.seen);
        }
    }

    fn tear_down(&mut self) {
        // A late copy of a request can still make an id.
        loop {
            for (port, id) in std::mem::take(&mut self.consumers).into_keys() {
                self.network.ports[port].destroy(self.network.now, id);
            }
            self.settle();
            if self.consumers.is_empty() {
                return;
            }
        }
    }
}

fn storm(faults: Faults, rng: &mut Rng) -> BTreeSet<(Seen, Seen)> {
    let mut storm = Storm::new(faults, rng);
    storm.rage(rng.usize(..1500));
    if rng.bool() {
        storm.settle();
    }
    storm.tear_down();
    storm.network.assert_empty();
    storm.covered
}

#[test]
fn every_consumer_sees_a_legal_sequence_and_nothing_leaks() {
    for_each_seed(400, |rng| drop(storm(Faults::draw(rng), rng)));
}

#[test]
fn damaged_messages_change_none_of_that() {
    for_each_seed(200, |rng| drop(storm(Faults { damage: 0.3, ..Faults::draw(rng) }, rng)));
}

/// Otherwise the storms could pass by never getting anywhere.
#[test]
fn storms_reach_every_transition() {
    let mut rng = Rng::with_seed(0);
    let covered: BTreeSet<_> =
        (0..100).flat_map(|_| storm(Faults::draw(&mut rng), &mut rng)).collect();
    assert_eq!(covered.len(), 14, "{covered:?}");
}

/// With no loss, a consumer hears of it whenever its peer goes.
#[test]
fn nobody_is_left_connected_to_a_port_whose_ids_are_all_destroyed() {
    for_each_seed(200, |rng| {
        let mut storm = Storm::new(Faults::default(), rng);
        storm.rage(rng.usize(..1000));
        for (port, id) in storm.consumers.split_off(&(1, CommId(0))).into_keys() {
            storm.network.ports[port].destroy(storm.network.now, id);
        }
        storm.settle();
        // The two ends of a connection share their tag.
        let has_peer = |tag| storm.consumers.values().filter(|other| other.tag == tag).count() > 1;
        for Consumer { seen, tag } in storm.consumers.values() {
            assert!(*seen != Seen::Established || has_peer(*tag));
        }
    });
}
