//! What to measure. The client sends these to the server, so both ends validate them.

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::verbs::Shape;

pub const MAX_SIZE: u32 = 1 << 31;
pub const MAX_MEMORY: u64 = 4 << 30;
const MAX_QPS: u32 = 1 << 16;
/// The most memory that a stream's warm-up spreads over, unless one message is larger.
/// It is half of what an unprivileged process may usually pin.
const CHECKED_BYTES: u64 = 4 << 20;

/// The verb that `bw` measures.
#[derive(clap::ValueEnum, Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Operation {
    Write,
    Send,
    Read,
}

/// A test on verbs, with its parameters.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Test {
    Lat,
    Bw { operation: Operation, depth: u32 },
    Srq { qps: u32 },
}

impl Test {
    pub fn qps(self) -> u32 {
        if let Self::Srq { qps } = self { qps } else { 1 }
    }

    /// The queues and memory that each end needs for messages up to `largest`.
    pub fn shape(self, largest: u32) -> Result<Shape> {
        let qps = self.qps();
        ensure!((1..=MAX_QPS).contains(&qps), "a test takes 1 to {MAX_QPS} queue pairs, not {qps}");
        let (send_depth, receive_depth, memory) = match self {
            // Spare receives let the sender run on while the receiver is descheduled.
            Self::Bw { depth, .. } => (depth, depth.max(1024), CHECKED_BYTES.max(largest.into())),
            Self::Lat | Self::Srq { .. } => (1, 2 * qps, u64::from(2 * qps) * u64::from(largest)),
        };
        ensure!(send_depth > 0 && (1..=MAX_SIZE).contains(&largest), "the test is malformed");
        ensure!(
            memory <= MAX_MEMORY,
            "{qps} queue pairs with {largest}-byte messages need more than 4 GiB of buffers"
        );
        let shared = matches!(self, Self::Srq { .. });
        Ok(Shape { qps, shared, send_depth, receive_depth, largest, memory: memory.try_into()? })
    }
}

/// A run of equal messages, which both ends start and finish together.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Step {
    pub size: u32,
    pub count: u64,
    /// How many buffers of `size` bytes the messages rotate through.
    pub slots: u32,
    /// The number of the first message's pattern.
    pub first: u64,
}

impl Step {
    /// Checks the step against the queues and memory that there are.
    pub fn check_fits(&self, shape: &Shape) -> Result<()> {
        let memory = u64::from(self.slots) * u64::from(self.size);
        let fits = (1..=shape.memory as u64).contains(&memory)
            && self.size <= shape.largest
            && self.slots <= shape.receive_depth
            && self.first.checked_add(self.count.max(self.slots.into())).is_some();
        ensure!(fits, "{self:?} does not fit the test's buffers");
        Ok(())
    }
}

/// One test over several sizes.
#[derive(Debug)]
pub struct Plan {
    pub test: Test,
    pub sizes: Vec<u32>,
    pub shape: Shape,
    count: Option<u64>,
}

impl Plan {
    pub fn new(test: Test, sizes: Vec<u32>, count: Option<u64>) -> Result<Self> {
        let shape = test.shape(sizes.iter().copied().max().unwrap_or(0))?;
        Ok(Self { test, sizes, shape, count })
    }

    /// The warm-up and the timed step for one size, with patterns numbered from `first`.
    pub fn steps(&self, size: u32, first: u64) -> [Step; 2] {
        let fitting = |bytes: u64, least, most| (bytes / u64::from(size)).clamp(least, most);
        let (slots, count) = match self.test {
            // The warm-up gives each message a buffer, so that all can be checked. The timed step
            // reuses one, as perftest does, or it would measure the memory and not the device.
            Test::Bw { depth, .. } => {
                let slots = fitting(CHECKED_BYTES, 1, depth.into()) as u32;
                ([slots, 1], fitting(1 << 30, 100, 200_000))
            }
            Test::Lat | Test::Srq { .. } => {
                let slots = self.shape.receive_depth;
                ([slots; 2], fitting(64 << 20, 100, 20_000).max(slots.into()))
            }
        };
        let warm_up = Step { size, count: slots[0].into(), slots: slots[0], first };
        let count = self.count.unwrap_or(count);
        [warm_up, Step { size, count, slots: slots[1], first: first + warm_up.count }]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WRITE: Test = Test::Bw { operation: Operation::Write, depth: 100 };

    #[test]
    fn every_step_of_a_plan_fits_it() {
        for test in [Test::Lat, WRITE, Test::Srq { qps: 1 }] {
            let plan = Plan::new(test, vec![1, 4097, 1 << 20, 17 << 20, MAX_SIZE], None).unwrap();
            for step in plan.sizes.iter().flat_map(|&size| plan.steps(size, 0)) {
                step.check_fits(&plan.shape).unwrap();
            }
        }
    }

    #[test]
    fn steps_outside_the_buffers_are_refused() {
        let shape = Test::Lat.shape(64).unwrap();
        let good = Step { size: 64, count: 10, slots: 2, first: 0 };
        good.check_fits(&shape).unwrap();
        for bad in [
            Step { size: 65, slots: 1, ..good },
            Step { size: 0, ..good },
            Step { size: 1, slots: 3, ..good },
            Step { slots: 0, ..good },
            Step { first: u64::MAX, ..good },
        ] {
            assert!(bad.check_fits(&shape).is_err(), "{bad:?}");
        }
    }

    #[test]
    fn absurd_tests_are_refused() {
        assert!(Test::Srq { qps: u32::MAX }.shape(8).is_err());
        assert!(Test::Srq { qps: 255 }.shape(1 << 30).is_err());
        assert!(Test::Bw { operation: Operation::Read, depth: 0 }.shape(8).is_err());
    }
}
