//! The counters of OFED's `/proc/net/sdpstats`. Each thread has its own.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use softib_shm::shared_struct;
use softib_wire::sdp::mid;
use strum::{IntoStaticStr, VariantArray};

use crate::{Ledger, Reason};

/// One of the counts that each thread keeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoStaticStr, VariantArray)]
pub enum Counter {
    #[strum(serialize = "sendmsg_calls")]
    SendCalls,
    #[strum(serialize = "bcopy_segments")]
    BcopySegments,
    #[strum(serialize = "bzcopy_segments")]
    BzcopySegments,
    #[strum(serialize = "post_send_credits")]
    PostSendCredits,
    #[strum(serialize = "memcpy_count")]
    BcopyBytes,
    #[strum(serialize = "post_send_disconn")]
    Disconn,
    #[strum(serialize = "post_send_chrcvbuf")]
    ChRcvBuf,
    #[strum(serialize = "post_send_chrcvbuf_ack")]
    ChRcvBufAck,
    #[strum(serialize = "post_send_abort")]
    Abort,
    #[strum(serialize = "post_send_data")]
    Data,
    #[strum(serialize = "post_recv")]
    PostRecv,
    #[strum(serialize = "send_wait_for_mem")]
    SendWaits,
    #[strum(serialize = "send_miss_no_credits")]
    NoCredits,
    #[strum(serialize = "rx_poll_miss")]
    ReceiveMisses,
    #[strum(serialize = "recvmsg_calls")]
    ReceiveCalls,
    #[strum(serialize = "tx_bytes")]
    TxBytes,
    #[strum(serialize = "rx_bytes")]
    RxBytes,
}

/// One of the distributions that each thread keeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoStaticStr, VariantArray)]
pub enum Histogram {
    #[strum(serialize = "sendmsg_seglen")]
    SegmentLength,
    #[strum(serialize = "send_size")]
    SendSize,
    #[strum(serialize = "credits_before_update")]
    CreditsBeforeUpdate,
}

const LOG_BUCKETS: usize = 25;
const CREDIT_BUCKETS: usize = 64;
const COUNTERS: usize = Counter::ALL.len();
const WORDS: usize = COUNTERS + 2 * LOG_BUCKETS + CREDIT_BUCKETS;

impl Counter {
    pub const ALL: &[Self] = Self::VARIANTS;

    /// Its name in `softib stat --json`.
    pub fn text(self) -> &'static str {
        self.into()
    }

    #[inline]
    pub(crate) fn for_message(mid: u8) -> Self {
        match mid {
            mid::DISCONN => Self::Disconn,
            mid::CH_RCV_BUF => Self::ChRcvBuf,
            mid::CH_RCV_BUF_ACK => Self::ChRcvBufAck,
            _ => Self::Data,
        }
    }
}

impl Histogram {
    pub const ALL: &[Self] = Self::VARIANTS;

    /// Its name in `softib stat --json`.
    pub fn text(self) -> &'static str {
        self.into()
    }

    /// Otherwise bucket N counts the values from 2 to the N.
    pub fn is_linear(self) -> bool {
        self == Self::CreditsBeforeUpdate
    }

    #[inline]
    fn words(self) -> std::ops::Range<usize> {
        let start = COUNTERS + self as usize * LOG_BUCKETS;
        start..start + if self.is_linear() { CREDIT_BUCKETS } else { LOG_BUCKETS }
    }
}

shared_struct! {
    /// One thread's counters and histograms.
    pub struct Statistics {
        words: [AtomicU64; WORDS],
    }
}

impl Default for Statistics {
    fn default() -> Self {
        Self { words: [const { AtomicU64::new(0) }; WORDS] }
    }
}

impl Statistics {
    #[inline]
    fn increase(&self, index: usize, amount: u64) {
        self.words[index].store(self.words[index].load(Relaxed).wrapping_add(amount), Relaxed);
    }

    #[inline]
    pub fn add(&self, counter: Counter, amount: u64) {
        self.increase(counter as usize, amount);
    }

    /// The last bucket takes all that is larger.
    #[inline]
    pub fn record(&self, histogram: Histogram, value: u64) {
        let bucket =
            if histogram.is_linear() { value as usize } else { value.max(1).ilog2() as usize };
        self.increase(histogram.words().start + bucket.min(histogram.words().len() - 1), 1);
    }
}

/// A sum over processes: those counters, and then the bytes sent and received on TCP, by reason.
#[derive(Clone, Copy)]
pub struct Totals([u64; WORDS + 2 * Reason::ALL.len()]);

impl Default for Totals {
    fn default() -> Self {
        Self([0; WORDS + 2 * Reason::ALL.len()])
    }
}

impl Totals {
    fn add<'a>(totals: &mut [u64], words: impl IntoIterator<Item = &'a AtomicU64>) {
        for (total, word) in totals.iter_mut().zip(words) {
            *total = total.wrapping_add(word.load(Relaxed));
        }
    }

    pub fn include(&mut self, statistics: &Statistics) {
        Self::add(&mut self.0, &statistics.words);
    }

    /// Adds the counts of all of a process's threads.
    pub fn include_process(&mut self, ledger: &Ledger) {
        for statistics in ledger.used_statistics() {
            self.include(statistics);
        }
        Self::add(&mut self.0[WORDS..], ledger.tcp_bytes.as_flattened());
    }

    #[must_use]
    pub fn since(&self, earlier: &Self) -> Self {
        Self(std::array::from_fn(|index| self.0[index].saturating_sub(earlier.0[index])))
    }

    pub fn counter(&self, counter: Counter) -> u64 {
        self.0[counter as usize]
    }

    pub fn buckets(&self, histogram: Histogram) -> &[u64] {
        &self.0[histogram.words()]
    }

    /// Sent, and received.
    pub fn tcp_bytes(&self, reason: Reason) -> [u64; 2] {
        [0, 1].map(|direction| self.0[WORDS + 2 * reason as usize + direction])
    }
}
