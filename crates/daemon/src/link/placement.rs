//! Putting payloads into a program's memory, with one system call for many packets.

use softib_adapter::fabric::MemberId;
use softib_adapter::packets::{Payload, Unreachable};
use softib_shm::Direction;

use crate::handles::Qpn;
use crate::members::Members;

const LONGEST: usize = 128 << 10;

/// The requests or the responses that come to one QP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stream {
    pub qpn: Qpn,
    pub is_response: bool,
}

/// Bytes that have been accepted. They are written before anything tells of them.
#[derive(Default)]
pub struct Placement {
    stream: Option<Stream>,
    member: MemberId,
    address: u64,
    bytes: Vec<u8>,
}

impl Placement {
    /// Whose bytes are yet to be written, if any are.
    pub fn stream(&self) -> Option<Stream> {
        self.stream
    }

    /// Accepts a payload for `member`. It is in memory on return if it ends its message.
    pub fn add(
        &mut self,
        members: &Members,
        stream: Stream,
        member: MemberId,
        payload: Payload<'_>,
    ) -> Result<(), Unreachable> {
        let mut rest = payload.bytes;
        for span in payload.spans {
            let end = self.address.wrapping_add(self.bytes.len() as u64);
            if self.stream.is_none() || span.address != end || self.bytes.len() >= LONGEST {
                self.write(members)?;
                self.stream = Some(stream);
                self.member = member;
                self.address = span.address;
            }
            self.bytes
                .extend_from_slice(rest.split_off(..span.length as usize).unwrap_or_default());
        }
        if payload.header.last { self.write(members) } else { Ok(()) }
    }

    /// Writes what has been accepted.
    pub fn write(&mut self, members: &Members) -> Result<(), Unreachable> {
        if self.stream.take().is_none() {
            return Ok(());
        }
        let bytes = self.bytes.as_mut_slice().into();
        let outcome = members[&self.member].copy(Direction::ToPeer, bytes, self.address, true);
        self.bytes.clear();
        Ok(outcome?)
    }
}
