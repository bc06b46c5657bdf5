//! One end of a test: its queues, and a wait for completions that never becomes a hang.

use std::time::{Duration, Instant};
use std::{hint, thread};

use anyhow::{Context, Result, bail, ensure};
use softib_abi::{IBV_WC_SUCCESS, ibv_wc};

use crate::channel::Channel;
use crate::plan::Step;
use crate::verbs::{Endpoint, Span};

/// Far more empty polls than a round trip between two cores takes.
const SPINS: u32 = 2000;
pub const CHECK_PERIOD: Duration = Duration::from_millis(20);
pub const STALL: Duration = Duration::from_secs(60);

/// How many empty polls to make before giving the core away.
pub fn spins() -> u32 {
    if thread::available_parallelism().is_ok_and(|cores| cores.get() == 1) { 1 } else { SPINS }
}

/// One end's queues, with its channel to the other.
pub struct Session<'a> {
    pub endpoint: Endpoint<'a>,
    pub channel: &'a mut Channel,
    spins: u32,
}

impl<'a> Session<'a> {
    pub fn new(endpoint: Endpoint<'a>, channel: &'a mut Channel) -> Self {
        Self { endpoint, channel, spins: spins() }
    }

    /// Returns one or more successful completions.
    pub fn wait<'b>(&mut self, batch: &'b mut [ibv_wc]) -> Result<&'b [ibv_wc]> {
        let count = self.poll_until_some(batch)?;
        if let Some(failed) = batch[..count].iter().find(|wc| wc.status != IBV_WC_SUCCESS) {
            // The peer's fate is the better explanation.
            self.channel.check_peer().context("the test was cut short")?;
            bail!("a request on QP {:#x} failed: {}", failed.qp_num, self.endpoint.status(failed));
        }
        Ok(&batch[..count])
    }

    fn poll_until_some(&mut self, batch: &mut [ibv_wc]) -> Result<usize> {
        let mut idle_since = None;
        let mut next_check = CHECK_PERIOD;
        loop {
            for _ in 0..self.spins {
                match self.endpoint.poll(batch)? {
                    0 => hint::spin_loop(),
                    count => return Ok(count),
                }
            }
            // The peer may be waiting for this very core.
            thread::yield_now();
            let idle = idle_since.get_or_insert_with(Instant::now).elapsed();
            if idle >= next_check {
                self.channel.check_peer().context("the test was cut short")?;
                ensure!(
                    idle < STALL,
                    "nothing completed for {STALL:?}, though the peer is connected"
                );
                next_check = idle + CHECK_PERIOD;
            }
        }
    }
}

/// Hands out a step's receives: as many as it has messages, so that none is left for the next.
pub struct Receives {
    step: Step,
    posted: u64,
}

impl Receives {
    pub fn new(step: Step) -> Self {
        Self { step, posted: 0 }
    }

    /// Posts a receive, if the step needs another. Its completion's `wr_id` is the slot.
    pub fn offer(&mut self, endpoint: &mut Endpoint, slot: u32) -> Result<()> {
        if self.posted < self.step.count {
            self.posted += 1;
            endpoint.post_receive(slot.into(), Span::slot(slot, self.step.size))?;
        }
        Ok(())
    }

    /// The slot that a receive completion filled.
    pub fn filled(&self, wc: &ibv_wc) -> Result<u32> {
        let length = wc.byte_len;
        let size = self.step.size;
        ensure!(length == size, "a {size}-byte message arrived with {length} bytes");
        let slot = u32::try_from(wc.wr_id).ok().filter(|&slot| slot < self.step.slots);
        slot.with_context(|| format!("a receive that was never posted completed: {}", wc.wr_id))
    }
}
