//! Work requests, as findings name them.

use std::fmt;

use softib_transport::Opcode;

use crate::Site;

/// A work request that was posted to a send queue.
#[derive(Clone, Copy, Debug)]
pub struct Request {
    pub qpn: u32,
    pub wr_id: u64,
    pub opcode: Opcode,
    pub posted: Site,
}

impl fmt::Display for Request {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} wr_id {} on QP {:#x}", self.opcode.name(), self.wr_id, self.qpn)
    }
}
