//! The packet link's part of the transport: cutting messages up, acknowledging, and going back N.
//!
//! The checks are those of the direct link, applied to one packet at a time.

mod congestion;
mod requester;
mod responder;

use std::ops::Range;

use serde::{Deserialize, Serialize};
use softib_wire::packet::{Header, Operation};
use softib_wire::{Mtu, Psn};

pub use requester::{RequestError, Requester, Work};
pub use responder::{Answer, Obstacle, Responder, Target, Verdict};

use crate::{Opcode, QueuePair};

/// Since any fixed moment.
pub type Time = std::time::Duration;

/// The most that is moved between memory and packets at once.
pub const BURST_BYTES: u32 = 64 << 10;

/// Consecutive packets of one message, or of one READ's response.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Burst {
    /// That of a message which is one packet, with the burst's first PSN.
    whole: Header,
    mtu: Mtu,
    /// Which of the message's bytes.
    pub offset: u32,
    pub length: u32,
    ends_message: bool,
    /// It answers a duplicate READ, whose key may rightly be gone by now. If its bytes cannot be
    /// had, it is to be left out and not refused.
    pub is_repeat: bool,
}

impl Burst {
    pub fn psn(&self) -> Psn {
        self.whole.psn
    }

    /// Each with its part of the burst's bytes.
    pub fn packets(self) -> impl Iterator<Item = (Header, Range<usize>)> {
        let (count, size, whole) = (self.mtu.packets(self.length), self.mtu.bytes(), self.whole);
        (0..count).map(move |index| {
            let (ends_burst, start) = (index + 1 == count, index * size);
            let last = ends_burst && self.ends_message;
            let operation = match whole.operation {
                Operation::SendWithImmediate | Operation::SendWithInvalidate if !last => {
                    Operation::Send
                }
                Operation::WriteWithImmediate if !last => Operation::Write,
                same => same,
            };
            let header = Header {
                operation,
                first: self.offset + start == 0,
                last,
                solicited: whole.solicited && last,
                wants_ack: whole.wants_ack && ends_burst,
                psn: whole.psn.advance(index),
                ..whole
            };
            (header, start as usize..(start + size).min(self.length) as usize)
        })
    }
}

const OPERATIONS: [(Opcode, Operation); 9] = [
    (Opcode::Send, Operation::Send),
    (Opcode::Write, Operation::Write),
    (Opcode::SendWithImmediate, Operation::SendWithImmediate),
    (Opcode::SendWithInvalidate, Operation::SendWithInvalidate),
    (Opcode::WriteWithImmediate, Operation::WriteWithImmediate),
    (Opcode::Read, Operation::Read),
    (Opcode::CompareSwap, Operation::CompareSwap),
    (Opcode::FetchAdd, Operation::FetchAdd),
    (Opcode::AtomicWrite, Operation::AtomicWrite),
];

impl Opcode {
    /// Its operation on the wire. `None` if it never leaves the adapter.
    pub fn operation(self) -> Option<Operation> {
        OPERATIONS.iter().find(|pair| pair.0 == self).map(|pair| pair.1)
    }

    /// Converts immediate data between a program's form and a header's, in either direction.
    /// Programs have it in network order, but a key to invalidate in their own.
    pub fn convert_immediate(self, immediate: u32) -> u32 {
        if self.has_immediate() { immediate.to_be() } else { immediate }
    }

    /// The opcode of a request's operation. `None` for a response.
    pub fn of(operation: Operation) -> Option<Self> {
        OPERATIONS.iter().find(|pair| pair.1 == operation).map(|pair| pair.0)
    }
}

impl QueuePair {
    /// Of a packet to its peer that is a whole message.
    pub fn header(&self, operation: Operation, psn: Psn) -> Header {
        Header {
            service: self.qp_type.into(),
            operation,
            first: true,
            last: true,
            pkey: self.pkey(),
            dest_qpn: self.attributes.dest_qpn,
            psn,
            ..Header::default()
        }
    }
}
