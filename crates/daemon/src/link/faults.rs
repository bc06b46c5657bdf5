//! Losing, doubling, delaying and damaging the packets that this fabric sends.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use softib_control::{Faults, PacketCounters, Rate};

use super::frames::{Envelope, Frames};

/// How much later than the others a reordered packet leaves.
const REORDER_DELAY: Duration = Duration::from_micros(100);
/// As in a switch whose buffer is full, further ones are lost.
const MOST_HELD: usize = 1 << 16;

pub struct Injector {
    pub faults: Faults,
    random: fastrand::Rng,
    /// By when they leave, and then by arrival.
    held: BTreeMap<(Instant, u64), (Envelope, Vec<u8>)>,
}

impl Injector {
    pub fn new(faults: Faults) -> Self {
        Self { faults, random: fastrand::Rng::with_seed(faults.seed), held: BTreeMap::new() }
    }

    pub fn tamper_with_last(
        &mut self,
        now: Instant,
        frames: &mut Frames,
        counters: &mut PacketCounters,
    ) {
        let Faults { drop, dup, reorder, corrupt, delay, .. } = self.faults;
        let chosen =
            [drop, dup, reorder, corrupt].map(|Rate(rate)| self.random.u32(..Rate::ALL) < rate);
        let is_touched = chosen.contains(&true) || !delay.is_zero();
        let Some((envelope, mut packet)) = is_touched.then(|| frames.pop()).flatten() else {
            return;
        };
        let [drops, doubles, reorders, corrupts] = chosen;
        if drops || self.held.len() >= MOST_HELD {
            counters.injected_drops += 1;
            return;
        }
        if corrupts {
            counters.injected_corruptions += 1;
            self.damage(&envelope, &mut packet);
        }
        counters.injected_duplicates += u64::from(doubles);
        counters.injected_reorders += u64::from(reorders);
        let delay = delay + if reorders { REORDER_DELAY } else { Duration::ZERO };
        for copy in 0..=u64::from(doubles) {
            if delay.is_zero() {
                frames.push(envelope, &packet);
            } else {
                self.held
                    .insert((now + delay, counters.sent * 2 + copy), (envelope, packet.clone()));
            }
        }
    }

    /// Flips a bit that the ICRC is sure to notice. A real wire's damage would fail UDP's checksum
    /// as well, which ours does not.
    fn damage(&mut self, envelope: &Envelope, packet: &mut [u8]) {
        loop {
            let bit = self.random.usize(..packet.len() * 8);
            packet[bit / 8] ^= 1 << (bit % 8);
            if envelope.network().check(packet).is_none() {
                return;
            }
            packet[bit / 8] ^= 1 << (bit % 8);
        }
    }

    /// Lets go of those that are due, and says when the next is.
    pub fn release(
        &mut self,
        now: Instant,
        local: &mut Frames,
        remote: &mut Frames,
    ) -> Option<Instant> {
        while let Some(due) = self.held.first_entry().filter(|entry| entry.key().0 <= now) {
            let (envelope, packet) = due.remove();
            if envelope.is_local { &mut *local } else { &mut *remote }.push(envelope, &packet);
        }
        self.held.first_key_value().map(|((due, _), _)| *due)
    }
}
