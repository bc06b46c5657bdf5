//! When a reliable requester tries again, and when it gives up.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::QpAttributes;

/// The `rnr_retry` that means "without limit".
const RNR_FOR_EVER: u8 = 7;

/// What to do about a request that did not get through.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Retry {
    After(Duration),
    /// As soon as a receive is posted.
    WhenReady,
    /// Wait, then fail without another attempt.
    FailAfter(Duration),
    /// The timer is switched off, so the request stays outstanding.
    Never,
}

/// The retries that the oldest request has used.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Retries {
    timeouts: u8,
    not_ready: u8,
}

impl Retries {
    /// An attempt went unanswered.
    pub fn after_silence(&mut self, attributes: &QpAttributes) -> Retry {
        let Some(timeout) = ack_timeout(attributes.timeout) else { return Retry::Never };
        if self.timeouts >= attributes.retry_count {
            return Retry::FailAfter(timeout);
        }
        self.timeouts += 1;
        Retry::After(timeout)
    }

    /// An attempt was answered with an RNR NAK that carries `timer`.
    pub fn after_not_ready(&mut self, attributes: &QpAttributes, timer: u8) -> Retry {
        self.timeouts = 0;
        if attributes.waits_for_receives() {
            return Retry::WhenReady;
        }
        if self.not_ready >= attributes.rnr_retry {
            return Retry::FailAfter(Duration::ZERO);
        }
        self.not_ready += 1;
        Retry::After(rnr_delay(timer))
    }
}

impl QpAttributes {
    #[inline]
    pub fn waits_for_receives(&self) -> bool {
        self.rnr_retry == RNR_FOR_EVER
    }
}

/// 4.096 µs × 2^code; code 0 switches the timer off.
pub fn ack_timeout(code: u8) -> Option<Duration> {
    (code != 0).then(|| Duration::from_nanos(4096 << (code & 31)))
}

/// The codes run from 10 µs (1) to 491.52 ms (31), doubling every second step; 0 is the longest.
pub fn rnr_delay(code: u8) -> Duration {
    let tens_of_microseconds = match code & 31 {
        0 => 1 << 16,
        1 => 1,
        even if even % 2 == 0 => 1 << (even / 2),
        odd => 3 << (odd / 2 - 1),
    };
    Duration::from_micros(10 * tens_of_microseconds)
}
