//! The measurements of one step, and its progress bar.

use std::time::{Duration, Instant};

use hdrhistogram::Histogram;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::format_size;
use crate::plan::{Step, Test};

const LONGEST: Duration = Duration::from_secs(3600);

/// Collects one step's times and verified bytes.
pub struct Meter {
    pub verified_bytes: u64,
    pub(super) elapsed: Duration,
    pub(super) nanoseconds: Histogram<u64>,
    started: Instant,
    /// It draws on standard error, and only if that is a terminal.
    bar: ProgressBar,
    stride: u64,
    next_update: u64,
}

impl Meter {
    pub fn new(test: Test, step: Step) -> Self {
        let style = ProgressStyle::with_template("{msg} {bar:30} {percent}%, {eta} left");
        let bar = ProgressBar::new(step.count)
            .with_style(style.expect("the template is valid"))
            .with_message(format!("{test}, {}", format_size(step.size)))
            .with_finish(ProgressFinish::AndClear);
        // Sized now, so that recording never allocates.
        let nanoseconds = Histogram::new_with_max(LONGEST.as_nanos() as u64, 3);
        let stride = (step.count / 100).clamp(1, 1 << 16);
        Self {
            verified_bytes: 0,
            elapsed: Duration::ZERO,
            nanoseconds: nanoseconds.expect("the bounds are valid"),
            started: Instant::now(),
            bar,
            stride,
            next_update: stride,
        }
    }

    pub fn start(&mut self) {
        self.started = Instant::now();
    }

    pub fn stop(&mut self) {
        self.elapsed = self.started.elapsed();
        self.bar.finish_and_clear();
    }

    pub fn record(&mut self, latency: Duration) {
        self.nanoseconds.saturating_record(latency.min(LONGEST).as_nanos() as u64);
    }

    /// Notes how many messages are done. Most calls cost one comparison.
    pub fn advance(&mut self, done: u64) {
        if done >= self.next_update {
            self.next_update = done + self.stride;
            self.bar.set_position(done);
        }
    }
}
