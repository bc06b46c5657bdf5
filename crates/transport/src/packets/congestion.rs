//! How many packets a requester has under way, and how soon it suspects a loss.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Time;

const FIRST_WINDOW: u32 = 32;
const SMALLEST_WINDOW: u32 = 4;
const LARGEST_WINDOW: u32 = 256;
/// Packets for each round trip, once there has been a loss.
const GROWTH: u32 = 4;
const SHORTEST_PROBE: Duration = Duration::from_micros(300);

/// Additive increase and multiplicative decrease.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Congestion {
    pub window: u32,
    /// Below this the window doubles in each round trip.
    threshold: u32,
    credit: u32,
    round_trip: Option<Duration>,
    /// The number of a packet that has been sent only once, and when.
    timed: Option<(u64, Time)>,
    has_lost: bool,
    probes: u32,
}

impl Default for Congestion {
    fn default() -> Self {
        Self {
            window: FIRST_WINDOW,
            threshold: LARGEST_WINDOW,
            credit: 0,
            round_trip: None,
            timed: None,
            has_lost: false,
            probes: 0,
        }
    }
}

impl Congestion {
    /// For a packet that has never been sent before.
    pub fn note_sent(&mut self, number: u64, now: Time) {
        self.timed.get_or_insert((number, now));
    }

    /// `count` further packets are acknowledged, and so all before `until`.
    pub fn note_progress(&mut self, count: u32, until: u64, now: Time) {
        if let Some((_, sent)) = self.timed.take_if(|(number, _)| *number < until) {
            let sample = now.saturating_sub(sent);
            self.round_trip = Some(self.round_trip.map_or(sample, |old| (old * 7 + sample) / 8));
        }
        self.credit += count * if self.window < self.threshold { self.window } else { GROWTH };
        let growth = self.credit / self.window;
        (self.credit, self.probes) = (self.credit % self.window, 0);
        self.window = (self.window + growth).min(LARGEST_WINDOW);
    }

    /// For an answer that brings no progress. Without some round trip there would be no probes.
    pub fn note_answer(&mut self, now: Time) {
        self.round_trip = self.round_trip.or(self.timed.map(|(_, sent)| now.saturating_sub(sent)));
    }

    pub fn note_loss(&mut self) {
        self.window = (self.window / 2).max(SMALLEST_WINDOW);
        (self.threshold, self.timed, self.has_lost) = (self.window, None, true);
    }

    /// What follows the refused packet is thrown away, so little should.
    pub fn note_not_ready(&mut self) {
        (self.window, self.timed) = (SMALLEST_WINDOW, None);
    }

    pub fn note_probe(&mut self) {
        self.probes += 1;
    }

    /// How long a silence lasts before packets are repeated ahead of the QP's timeout, which is
    /// thousands of round trips. `None` on a path that has never lost one, or never carried one.
    pub fn probe_delay(&self) -> Option<Duration> {
        let round_trip = self.round_trip.filter(|_| self.has_lost && self.probes < 20)?;
        Some((round_trip * 2 + SHORTEST_PROBE) * (1 << self.probes))
    }
}
