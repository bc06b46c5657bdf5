//! Reading, which urgent data makes more than counting. The rules are those of Linux's TCP.
//!
//! `inline` is SO_OOBINLINE: the urgent byte is read with the others.

use std::ops::Range;

use crate::Stream;
use crate::stream::flag;

impl Stream {
    /// Only the newest urgent byte is urgent.
    pub(crate) fn mark_urgent(&mut self, inline: bool) {
        if self.is_at_mark() && !inline {
            self.read_bytes += 1;
        }
        self.urgent_mark = self.arrived_bytes - 1;
        self.flags |= flag::MARKED | flag::URGENT_UNREAD;
    }

    #[inline]
    pub fn is_at_mark(&self) -> bool {
        self.has(flag::MARKED) && self.urgent_mark == self.read_bytes
    }

    /// Whether a read that has some bytes already must return them now.
    pub fn stops_at_mark(&self, position: u64) -> bool {
        self.has(flag::MARKED) && self.urgent_mark == position
    }

    /// The positions that a read which has no bytes yet may take.
    #[inline]
    pub fn readable(&self, inline: bool) -> Range<u64> {
        let (start, end) =
            (self.read_bytes, self.read_bytes + self.unread().min(crate::WINDOW.into()));
        match self.has(flag::MARKED) {
            true if self.is_at_mark() => (start + u64::from(!inline)).min(end)..end,
            true => start..self.urgent_mark.clamp(start, end),
            false => start..end,
        }
    }

    #[inline]
    pub fn consume_to(&mut self, position: u64) {
        self.read_bytes = position;
        if self.urgent_mark < position {
            self.flags &= !(flag::MARKED | flag::URGENT_UNREAD);
        }
    }

    /// What FIONREAD says.
    pub fn available(&self, inline: bool) -> u64 {
        match self.has(flag::MARKED) && !inline {
            true => self.urgent_mark.saturating_sub(self.read_bytes),
            false => self.unread(),
        }
    }

    /// The position of an urgent byte that MSG_OOB has yet to read.
    pub fn urgent(&self) -> Option<u64> {
        self.has(flag::URGENT_UNREAD).then_some(self.urgent_mark)
    }

    pub fn take_urgent(&mut self) {
        self.flags &= !flag::URGENT_UNREAD;
    }
}
