//! Keeps a storm's waits from becoming hangs.
//!
//! An end may work alone for long, as when it creates its queue pairs. So each tells the other
//! that it is busy, and the run has stalled only when neither gets anywhere.

use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result, anyhow, ensure};

use crate::channel::{Channel, Message, out_of_turn};
use crate::session::{CHECK_PERIOD, STALL};

const BUSY_PERIOD: Duration = Duration::from_secs(1);
/// How far the news of the peer's fate may lag behind its effects.
const LAG: Duration = Duration::from_millis(500);

/// Ends a storm whose peer has gone, or that makes no progress.
pub struct Watch<'a> {
    pub channel: &'a mut Channel,
    progressed: Instant,
    told: Instant,
}

impl<'a> Watch<'a> {
    pub fn new(channel: &'a mut Channel) -> Self {
        Self { channel, progressed: Instant::now(), told: Instant::now() }
    }

    /// Notes that this end got something done.
    pub fn progress(&mut self) -> Result<()> {
        self.progressed = Instant::now();
        if self.progressed - self.told >= BUSY_PERIOD {
            self.told = self.progressed;
            self.channel.check_peer().context("the test was cut short")?;
            self.channel.send(&Message::Busy)?;
        }
        Ok(())
    }

    /// How long ago this end last got something done.
    pub fn idle(&self) -> Duration {
        self.progressed.elapsed()
    }

    /// Fails if the peer has failed or gone, or the run has stalled.
    pub fn check(&mut self) -> Result<()> {
        self.channel.check_peer().context("the test was cut short")?;
        self.check_stall()
    }

    /// Waits for the peer's next message, for as long as the storm makes progress.
    pub fn receive(&mut self) -> Result<Message> {
        loop {
            if let Some(message) = self.channel.receive_within(CHECK_PERIOD)? {
                self.progressed = Instant::now();
                return Ok(message);
            }
            self.check_stall().context("waiting for the peer")?;
        }
    }

    pub fn expect(&mut self, expected: &Message) -> Result<()> {
        if self.receive()? == *expected { Ok(()) } else { Err(out_of_turn()) }
    }

    /// An error for something that the peer's failure or death may have caused.
    pub fn explain(&mut self, symptom: String) -> Error {
        let started = Instant::now();
        while started.elapsed() < LAG {
            if let Err(fate) = self.channel.receive_within(CHECK_PERIOD) {
                return fate.context(symptom);
            }
        }
        anyhow!(symptom)
    }

    fn check_stall(&self) -> Result<()> {
        let latest = self.channel.peer_busy.map_or(self.progressed, |at| at.max(self.progressed));
        ensure!(
            latest.elapsed() < STALL,
            "nothing happened for {STALL:?}, though the peer is connected"
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::channel::loopback;

    #[test]
    fn a_run_stalls_only_when_neither_end_is_busy() {
        let [near, far] = loopback().unwrap();
        let far = std::thread::spawn(|| Channel::greet(far).unwrap());
        let mut near = Channel::greet(near).unwrap();
        let mut far = far.join().unwrap();
        let long_ago = Instant::now() - STALL;
        let [mut near, mut far] = [&mut near, &mut far].map(|channel| Watch {
            channel,
            progressed: long_ago,
            told: long_ago,
        });

        assert!(near.check().unwrap_err().to_string().starts_with("nothing happened for 60s"));
        assert!(near.receive().is_err());
        far.progress().unwrap();
        assert_eq!(near.channel.receive_within(STALL).unwrap(), None);
        near.check().unwrap();
    }
}
