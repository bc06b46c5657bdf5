//! What a seed decides before anything runs: the link, the processes, their QPs and their fates.

use std::time::Duration;

use fastrand::Rng;
use softib_control::{Faults, Rate};
use softib_transport::QpType;
use softib_wire::Mtu;

/// One simulation.
#[derive(Debug)]
pub struct Plan {
    /// `None` for the direct link.
    pub packet_faults: Option<Faults>,
    pub mtu: Mtu,
    /// The length of the longest message, in words of 8 bytes.
    pub most_words: usize,
    pub pace: Pace,
    pub processes: Vec<ProcessPlan>,
    /// QPs 0 and 1 are peers, and so on. A UD QP sends to any other.
    pub qps: Vec<QpPlan>,
}

/// How roughly the scheduler treats threads.
#[derive(Clone, Copy, Debug)]
pub struct Pace {
    /// A thread takes fewer steps than this before another may run.
    pub quantum: u32,
    /// About so many stores lie between two losses of the processor.
    pub stores_per_stall: u32,
    pub longest_copy: Duration,
}

/// What can befall a process at any store.
#[derive(Clone, Copy, Debug)]
pub enum Mishap {
    Pause(Duration),
    /// It stays stopped until the others' work has been judged.
    Stop,
    Kill,
}

/// What a process's second thread does while the first posts and polls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Upset {
    /// It moves one of its QPs to ERR.
    Fail,
    /// It deregisters the memory that its peers use.
    Deregister,
    ResizeCq,
}

/// How often a process does each thing, against the others.
#[derive(Clone, Copy, Debug)]
pub struct Habits {
    pub post_send: u32,
    pub post_receive: u32,
    pub poll: u32,
    pub look: u32,
    pub events: u32,
    pub sleep: u32,
    /// Posting a bad request, invalidating a window, and resetting or destroying a QP.
    pub misbehave: u32,
}

#[derive(Clone, Debug)]
pub struct ProcessPlan {
    /// Of each of its work queues. Its CQs have no entry to spare.
    pub depth: u32,
    pub has_srq: bool,
    pub has_channel: bool,
    /// Otherwise each QP has one CQ for its sends and one for its receives.
    pub has_one_cq: bool,
    /// Otherwise others reach its memory only through its descriptor.
    pub is_reached_by_pid: bool,
    /// Each of its RC QPs has a type 2 window over its slots.
    pub has_windows: bool,
    pub actions: u32,
    pub habits: Habits,
    /// Each after its pause.
    pub upsets: Vec<(Duration, Upset)>,
    /// Each before the store with this number.
    pub mishaps: Vec<(u32, Mishap)>,
}

#[derive(Clone, Copy, Debug)]
pub struct QpPlan {
    pub process: usize,
    pub qp_type: QpType,
}

pub fn one_of<T: Copy, const N: usize>(rng: &mut Rng, choices: [T; N]) -> T {
    choices[rng.usize(..N)]
}

/// A time up to `longest`, with each order of magnitude down to a thousandth of it as likely.
pub fn any_time(rng: &mut Rng, longest: Duration) -> Duration {
    longest.mul_f64(0.001f64.powf(rng.f64()))
}

impl Plan {
    pub fn draw(rng: &mut Rng) -> Self {
        let packet_faults = (rng.u32(..4) == 0).then(|| draw_faults(rng));
        let mut processes = Vec::new();
        for _ in 0..rng.usize(2..=3) {
            processes.push(ProcessPlan::draw(rng));
        }
        let mut qps = Vec::new();
        for _ in 0..rng.usize(1..=4) {
            let qp_type = match rng.u32(..10) {
                0 => QpType::Uc,
                1 | 2 => QpType::Ud,
                _ => QpType::Rc,
            };
            // Most connections meet in process 0. Some have both ends there.
            let first = if rng.u32(..4) == 0 { rng.usize(..processes.len()) } else { 0 };
            let least = usize::from(rng.u32(..8) != 0);
            let second = rng.usize(least..processes.len());
            qps.extend([first, second].map(|process| QpPlan { process, qp_type }));
        }
        // A UC message that loses its end keeps its receive for the next, which could starve an SRQ.
        for qp in &qps {
            if qp.qp_type == QpType::Uc && packet_faults.is_some() {
                processes[qp.process].has_srq = false;
            }
        }
        Self {
            packet_faults,
            mtu: one_of(rng, Mtu::ALL),
            most_words: one_of(rng, [2, 8, 8, 200, 200, 2500]),
            pace: Pace {
                quantum: one_of(rng, [4, 40, 400]),
                stores_per_stall: one_of(rng, [30, 300, u32::MAX]),
                longest_copy: Duration::from_micros(one_of(rng, [2, 2000])),
            },
            processes,
            qps,
        }
    }

    pub fn has_window(&self, qp: usize) -> bool {
        let QpPlan { process, qp_type } = self.qps[qp];
        qp_type == QpType::Rc && self.processes[process].has_windows
    }

    /// Whether the link can repeat a packet, or let it overtake another.
    pub fn is_disorderly(&self) -> bool {
        self.packet_faults.is_some_and(|faults| faults.dup.0 > 0 || faults.reorder.0 > 0)
    }
}

/// At these rates, eight losses in a row are too unlikely ever to be met.
fn draw_faults(rng: &mut Rng) -> Faults {
    let mut rate = |percent| Rate(one_of(rng, [0, percent]) * (Rate::ALL / 100));
    Faults {
        drop: rate(4),
        dup: rate(5),
        reorder: rate(5),
        corrupt: rate(1),
        delay: Duration::from_micros(one_of(rng, [0, 20, 300])),
        seed: rng.u64(..),
    }
}

impl ProcessPlan {
    fn draw(rng: &mut Rng) -> Self {
        let actions = one_of(rng, [40, 300, 1000]);
        let mut upsets = Vec::new();
        for _ in 0..one_of(rng, [0, 0, 0, 1, 2]) {
            let upset = one_of(rng, [Upset::Fail, Upset::Fail, Upset::Deregister, Upset::ResizeCq]);
            upsets.push((any_time(rng, Duration::from_millis(20)), upset));
        }
        let mut mishaps = Vec::new();
        for _ in 0..one_of(rng, [0, 1, 1, 3]) {
            let pause = Mishap::Pause(any_time(rng, Duration::from_millis(300)));
            let mishap = one_of(rng, [pause, pause, Mishap::Stop, Mishap::Kill]);
            mishaps.push((rng.u32(..actions * 5), mishap));
        }
        mishaps.sort_by_key(|(store, _)| *store);
        Self {
            depth: one_of(rng, [1, 2, 4, 16, 16, 64]),
            has_srq: rng.u32(..4) == 0,
            has_channel: rng.bool(),
            has_one_cq: rng.bool(),
            is_reached_by_pid: rng.u32(..5) != 0,
            // A region that has windows cannot be deregistered.
            has_windows: rng.bool() && !upsets.iter().any(|(_, upset)| *upset == Upset::Deregister),
            actions,
            habits: Habits {
                post_send: one_of(rng, [4, 40, 40]),
                post_receive: one_of(rng, [8, 30]),
                poll: one_of(rng, [0, 8, 40, 40]),
                look: 10,
                events: 6,
                sleep: one_of(rng, [1, 10]),
                misbehave: one_of(rng, [0, 0, 0, 1]),
            },
            upsets,
            mishaps,
        }
    }
}
