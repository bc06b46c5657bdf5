//! The sending side of an RMPP transfer.

use softib_wire::mad::{Header, MAD_LENGTH, Mad, RmppHeader, rmpp_status};

/// The window over one outgoing RMPP transfer.
pub struct Segmenter {
    data_offset: usize,
    segments: u32,
    acknowledged: u32,
    /// The highest segment that has ever gone out.
    highest: u32,
    next: u32,
    window_end: u32,
}

impl Segmenter {
    /// Starts on a message of `length` bytes. `length` is at least `data_offset`.
    pub fn new(length: usize, data_offset: usize) -> Self {
        let segments = (length - data_offset).div_ceil(MAD_LENGTH - data_offset).max(1) as u32;
        Self { data_offset, segments, acknowledged: 0, highest: 0, next: 1, window_end: 1 }
    }

    pub fn can_send(&self) -> bool {
        self.next <= self.window_end.min(self.segments)
    }

    pub fn is_finished(&self) -> bool {
        self.acknowledged == self.segments
    }

    /// The next segment of `message`, if the window has room for it.
    pub fn next_segment(&mut self, message: &[u8]) -> Option<Mad> {
        if !self.can_send() {
            return None;
        }
        let segment = self.next;
        let room = MAD_LENGTH - self.data_offset;
        self.next = segment + 1;
        self.highest = self.highest.max(segment);
        let (headers, data) = message.split_at(self.data_offset);
        let padding = (self.segments as usize * room - data.len()) as u32;
        let payload = (MAD_LENGTH - RmppHeader::END) as u32;
        let first = segment == 1;
        let last = segment == self.segments;
        let header = RmppHeader {
            kind: RmppHeader::DATA,
            first,
            last,
            segment,
            length_or_window: match (first, last) {
                (_, true) => payload - padding,
                (true, _) => payload * self.segments - padding,
                _ => 0,
            },
            ..active_header()
        };
        let data = &data[(segment as usize - 1) * room..];
        let data = &data[..data.len().min(room)];
        let mut mad = [0; MAD_LENGTH];
        mad[..self.data_offset].copy_from_slice(headers);
        mad[Header::LENGTH..RmppHeader::END].copy_from_slice(&header.emit());
        mad[self.data_offset..][..data.len()].copy_from_slice(data);
        Some(mad)
    }

    /// Whether the ACK is progress, or the status with which to abort.
    pub fn acknowledge(&mut self, ack: &RmppHeader) -> Result<bool, u8> {
        if ack.status != 0 {
            return Err(rmpp_status::BAD_STATUS);
        }
        if ack.length_or_window < ack.segment {
            return Err(rmpp_status::WINDOW_TOO_SMALL);
        }
        if ack.segment > self.highest {
            return Err(rmpp_status::SEGMENT_TOO_BIG);
        }
        let progress = ack.segment > self.acknowledged;
        self.acknowledged = self.acknowledged.max(ack.segment);
        self.next = self.next.max(self.acknowledged + 1);
        self.window_end = self.window_end.max(ack.length_or_window);
        Ok(progress)
    }

    /// After a timeout: goes back to the first segment that is not acknowledged.
    pub fn rewind(&mut self) {
        self.next = self.acknowledged + 1;
    }
}

/// An RMPP header with the fields that all of ours have.
pub fn active_header() -> RmppHeader {
    RmppHeader {
        version: RmppHeader::VERSION,
        response_time: RmppHeader::NO_RESPONSE_TIME,
        active: true,
        ..RmppHeader::default()
    }
}
