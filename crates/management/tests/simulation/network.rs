//! Ports with LIDs from 1, and what happens to datagrams between them.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use softib_management::mad::{Address, Datagram, PortAddress};
use softib_management::{Event, Manager, Time};

/// Each is a probability for each datagram.
#[derive(Clone, Copy, Default)]
pub struct Faults {
    pub loss: f64,
    pub duplication: f64,
    /// Of a delay of up to 20 s, which is several timeouts.
    pub delay: f64,
    pub damage: f64,
}

impl Faults {
    /// Any of them may be absent, so that each is also met alone.
    pub fn draw(rng: &mut Rng) -> Self {
        let mut up_to = |most: f64| if rng.bool() { rng.f64() * most } else { 0.0 };
        Self { loss: up_to(0.7), duplication: up_to(0.4), delay: up_to(0.3), damage: 0.0 }
    }
}

pub struct Network {
    pub ports: Vec<Manager>,
    pub now: Time,
    pub faults: Faults,
    /// Everything that was sent, with the time and the source.
    pub sent: Vec<(Time, usize, Datagram)>,
    in_flight: BTreeMap<(Time, u64), (usize, Datagram)>,
    rng: Rng,
}

pub fn address(port: usize) -> Address {
    Address { port: PortAddress::Lid(port as u16 + 1), qpn: 1 }
}

impl Network {
    pub fn new(ports: usize, faults: Faults, mut rng: Rng) -> Self {
        // Some seeds are about to wrap, and some are equal.
        let seeds = [0, u32::MAX - 2, rng.u32(..)];
        let ports = (0..ports).map(|port| Manager::new(port as u64 + 1, seeds[rng.usize(..3)]));
        let (ports, in_flight) = (ports.collect(), BTreeMap::new());
        Self { ports, now: Time::ZERO, faults, sent: Vec::new(), in_flight, rng }
    }

    pub fn perfect(ports: usize) -> Self {
        Self::new(ports, Faults::default(), Rng::with_seed(0))
    }

    /// Takes one datagram off a port's send queue.
    pub fn transmit(&mut self, port: usize) -> bool {
        let Some(datagram) = self.ports[port].mads.poll_transmit(self.now) else { return false };
        self.sent.push((self.now, port, datagram));
        let (rng, faults) = (&mut self.rng, self.faults);
        for copy in 0..1 + u64::from(rng.f64() < faults.duplication) {
            let mut datagram = datagram;
            let micros = if rng.f64() < faults.delay { rng.u64(..20_000_000) } else { 1 };
            if rng.f64() < faults.damage {
                datagram.mad[rng.usize(..96)] = rng.u8(..);
            }
            if rng.f64() >= faults.loss {
                let order = self.sent.len() as u64 * 2 + copy;
                let arrival = self.now + Duration::from_micros(micros);
                self.in_flight.insert((arrival, order), (port, datagram));
            }
        }
        true
    }

    /// Moves the clock to the next arrival or deadline, if there is one by `limit`.
    pub fn advance(&mut self, limit: Time) -> bool {
        let arrival = self.in_flight.first_key_value().map(|((time, _), _)| *time);
        let next = self.ports.iter().filter_map(Manager::next_deadline).chain(arrival).min();
        let Some(next) = next.filter(|next| *next <= limit) else { return false };
        self.now = self.now.max(next);
        if arrival == Some(next) {
            let (_, (source, Datagram { qpn, peer, mad })) = self.in_flight.pop_first().unwrap();
            let target = (0..self.ports.len()).find(|port| address(*port).port == peer.port);
            if let Some(target) = target {
                let from = Address { qpn, ..address(source) };
                self.ports[target].mads.handle_datagram(self.now, peer.qpn, from, &mad);
            }
        } else {
            self.ports.iter_mut().for_each(|port| port.handle_timeout(self.now));
        }
        true
    }

    pub fn poll(&mut self, port: usize) -> Option<Event> {
        self.ports[port].poll_event(self.now)
    }

    /// Runs until something happens at a port, or until nothing more can by `limit`.
    pub fn next_event(&mut self, limit: Time) -> Option<(usize, Event)> {
        loop {
            let mut busy = false;
            for port in 0..self.ports.len() {
                if let Some(event) = self.poll(port) {
                    return Some((port, event));
                }
                busy |= self.transmit(port);
            }
            if !busy && !self.advance(limit) {
                return None;
            }
        }
    }

    /// One small step, so that a caller can act between any two.
    pub fn step(&mut self) -> Option<(usize, Event)> {
        let port = self.rng.usize(..self.ports.len());
        match self.rng.u32(..40) {
            0 => _ = self.advance(Time::MAX),
            1..12 => _ = self.advance(self.now + Duration::from_millis(1)),
            12..26 => _ = self.transmit(port),
            _ => return self.poll(port).map(|event| (port, event)),
        }
        None
    }

    pub fn assert_empty(&self) {
        assert!(self.in_flight.is_empty());
        for (index, port) in self.ports.iter().enumerate() {
            let (ids, mads) = (port.ids(), port.mads.outstanding());
            assert!(port.is_empty(), "port {index} still has {ids} ids and {mads} MADs");
        }
    }
}
