//! Hosts in pairs, 0 with 1 and 2 with 3, and what happens to packets between them.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::time::Duration;

use fastrand::Rng;
use softib_transport::QueuePair;
use softib_transport::packets::Time;
use softib_wire::packet::Header;
use softib_wire::{Gid, Grh, Network as Carrier, ROCE_PORT};

use crate::host::{Host, Packet};

pub const LATENCY: Duration = Duration::from_micros(20);

/// Each is a probability for each packet.
#[derive(Clone, Copy, Default)]
pub struct Faults {
    pub loss: f64,
    pub duplication: f64,
    /// Of a delay of a few round trips.
    pub reordering: f64,
    /// Of one that can outlast a timeout.
    pub delay: f64,
    pub corruption: f64,
}

impl Faults {
    pub const ALL: Self =
        Self { loss: 0.05, duplication: 0.02, reordering: 0.05, delay: 0.005, corruption: 0.01 };

    /// Any of them may be absent, so that each is also met alone.
    pub fn draw(rng: &mut Rng) -> Self {
        let mut up_to = |most: f64| if rng.bool() { rng.f64() * most } else { 0.0 };
        Self {
            loss: up_to(0.1),
            duplication: up_to(0.3),
            reordering: up_to(0.3),
            delay: up_to(0.02),
            corruption: up_to(0.02),
        }
    }
}

/// A queue that all packets to the odd hosts pass. It drops what does not fit.
pub struct Bottleneck {
    pub packets: u32,
    pub time_per_packet: Duration,
    pub empty_at: Time,
}

pub struct Network {
    pub hosts: Vec<Host>,
    pub now: Time,
    pub faults: Faults,
    pub bottleneck: Option<Bottleneck>,
    /// Everything that was sent, with the time and the source.
    pub sent: Vec<(Time, usize, Header)>,
    carrier: Carrier,
    in_flight: BTreeMap<(Time, usize), (usize, Vec<u8>)>,
    rng: Rng,
}

impl Network {
    pub fn new(qps: &[QueuePair], faults: Faults, mut rng: Rng) -> Self {
        let ip = |gid| Grh {
            source: gid,
            destination: gid,
            traffic_class: 0,
            flow_label: 0,
            hop_limit: 64,
        };
        let roce = |gid| Carrier::Roce { ip: ip(gid), source_port: ROCE_PORT, id: 0 };
        let carrier = [
            Carrier::InfiniBand { source_lid: 1, destination_lid: 2, sl: 0, grh: None },
            roce(Gid::from_ipv4(Ipv4Addr::LOCALHOST)),
            roce(Gid::link_local(1)),
        ][rng.usize(..3)];
        let mut hosts: Vec<_> = qps.iter().copied().map(Host::new).collect();
        hosts.iter_mut().for_each(|host| host.program.rng = rng.fork());
        let (sent, in_flight) = (Vec::new(), BTreeMap::new());
        Self { hosts, now: Time::ZERO, faults, bottleneck: None, sent, carrier, in_flight, rng }
    }

    pub fn perfect(qp: QueuePair) -> Self {
        Self::new(&[qp; 2], Faults::default(), Rng::with_seed(0))
    }

    fn transmit(&mut self, source: usize, (header, payload): Packet) {
        self.sent.push((self.now, source, header));
        let mut leaves = self.now;
        if let Some(queue) = self.bottleneck.as_mut().filter(|_| source.is_multiple_of(2)) {
            if queue.empty_at > self.now + queue.time_per_packet * queue.packets {
                return;
            }
            queue.empty_at = queue.empty_at.max(self.now) + queue.time_per_packet;
            leaves = queue.empty_at;
        }
        let (mut bytes, rng, faults) = (Vec::new(), &mut self.rng, self.faults);
        header.emit(&payload, &mut bytes);
        bytes.extend(self.carrier.icrc(&bytes).to_le_bytes());
        for copy in 0..1 + usize::from(rng.f64() < faults.duplication) {
            let (mut bytes, mut arrival) = (bytes.clone(), leaves + LATENCY);
            for (rate, micros) in [(faults.reordering, 200), (faults.delay, 100_000)] {
                if rng.f64() < rate {
                    arrival += Duration::from_micros(rng.u64(..micros));
                }
            }
            if rng.f64() < faults.corruption {
                let at = rng.usize(..bytes.len());
                bytes[at] ^= rng.u8(1..);
            }
            if rng.f64() >= faults.loss {
                self.in_flight.insert((arrival, self.sent.len() * 2 + copy), (source ^ 1, bytes));
            }
        }
    }

    /// Runs until nothing more happens, or until `limit`. False in the second case.
    pub fn run_until(&mut self, limit: Time) -> bool {
        for _ in 0..10_000_000 {
            let arrival = self.in_flight.first_key_value().map(|((time, _), _)| *time);
            let deadlines: Vec<_> = self.hosts.iter().map(Host::deadline).collect();
            match deadlines.iter().copied().flatten().chain(arrival).min() {
                None => return true,
                Some(next) if next > limit => return false,
                Some(next) => self.now = self.now.max(next),
            }
            // A host runs only when it has a reason, so a missing deadline shows as a hang.
            let is_due = |deadline: &Option<Time>| deadline.is_some_and(|at| at <= self.now);
            let mut is_woken: Vec<_> = deadlines.iter().map(is_due).collect();
            while let Some(due) = self.in_flight.first_entry().filter(|it| it.key().0 <= self.now) {
                let ((host, bytes), mut carrier) = (due.remove(), self.carrier);
                // Damage can pass for another IPv4 ID. A real wire has other checksums for that.
                if let Some(packet) = carrier.check(&bytes).filter(|_| carrier == self.carrier) {
                    let (header, payload) = Header::parse(packet).unwrap();
                    self.hosts[host].take(self.now, (&header, payload));
                    is_woken[host] = true;
                }
            }
            for host in (0..self.hosts.len()).filter(|host| is_woken[*host]) {
                for packet in self.hosts[host].run(self.now) {
                    self.transmit(host, packet);
                }
            }
        }
        panic!("the hosts spin");
    }

    pub fn run(&mut self) {
        assert!(self.run_until(self.now + Duration::from_secs(3600)), "the hosts never finish");
    }

    /// When host 0 sent packets.
    pub fn attempts(&self) -> Vec<Time> {
        self.sent.iter().filter(|sent| sent.1 == 0).map(|sent| sent.0).collect()
    }
}
