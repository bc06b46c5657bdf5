//! The receiving side of an RMPP transfer.

use std::collections::BTreeMap;

use softib_wire::mad::{MAD_LENGTH, Mad, RmppHeader, rmpp_status};

use super::LONGEST_MESSAGE;
use super::segmenter::active_header;

/// How many segments each ACK at a window's end allows.
const WINDOW: u32 = 64;

/// The segments of one RMPP transfer that have arrived.
pub struct Reassembly {
    data_offset: usize,
    /// The first segment's headers, and the data of all that are in order.
    message: Vec<u8>,
    in_order: u32,
    acknowledged: u32,
    window_end: u32,
    early: BTreeMap<u32, (RmppHeader, Mad)>,
    finished: bool,
}

/// What a segment leads to.
pub enum Step {
    Wait,
    Acknowledge,
    /// Acknowledge too.
    Deliver(Vec<u8>),
    Abort(u8),
}

impl Reassembly {
    pub fn new(data_offset: usize) -> Self {
        Self {
            data_offset,
            message: Vec::new(),
            in_order: 0,
            acknowledged: 0,
            window_end: 1,
            early: BTreeMap::new(),
            finished: false,
        }
    }

    /// A finished transfer is only remembered, in case its last ACK was lost.
    pub fn is_finished(&self) -> bool {
        self.finished
    }

    pub fn buffered(&self) -> usize {
        self.message.len()
    }

    /// Takes a segment, and says what to do next.
    pub fn add(&mut self, header: RmppHeader, mad: &Mad) -> Step {
        if header.segment <= self.acknowledged {
            return Step::Acknowledge;
        }
        if self.finished || !(self.in_order + 1..=self.window_end).contains(&header.segment) {
            return Step::Wait;
        }
        self.early.insert(header.segment, (header, *mad));
        while let Some((header, mad)) = self.early.remove(&(self.in_order + 1)) {
            self.in_order += 1;
            let end = match header.last {
                true => RmppHeader::END.saturating_add(header.length_or_window as usize),
                false => MAD_LENGTH,
            };
            if !(self.data_offset..=MAD_LENGTH).contains(&end) {
                return Step::Abort(rmpp_status::BAD_LENGTH);
            }
            self.message.extend(&mad[if header.first { 0 } else { self.data_offset }..end]);
            if self.message.len() > LONGEST_MESSAGE {
                return Step::Abort(rmpp_status::OUT_OF_RESOURCES);
            }
            if header.last {
                self.finished = true;
                self.acknowledged = self.in_order;
                self.early.clear();
                return Step::Deliver(std::mem::take(&mut self.message));
            }
        }
        if self.in_order < self.window_end {
            return Step::Wait;
        }
        self.acknowledged = self.in_order;
        self.window_end += WINDOW;
        Step::Acknowledge
    }

    /// The RMPP header that acknowledges all segments that have arrived in order.
    pub fn ack(&self) -> RmppHeader {
        RmppHeader {
            kind: RmppHeader::ACK,
            segment: self.in_order,
            length_or_window: self.window_end,
            ..active_header()
        }
    }
}
