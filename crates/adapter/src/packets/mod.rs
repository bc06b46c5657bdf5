//! The packet link's engine: a QP's send queue as packets, and packets as its responder's work.
//!
//! `softib_transport::packets` has the protocol. This module joins it to the queues, keys and CQs
//! of a program. It has no socket, timer or way into memory of its own: its [`Host`] brings those.

mod requests;
mod responses;
mod state;

use std::time::Duration;

use softib_transport::packets::{Burst, Requester, Time};
use softib_transport::{Atomic, QueuePair, Sge, Span, WindowFault};
use softib_wire::packet::Header;

pub use requests::{Hindrance, Sending};
pub use responses::{Arrival, Receiving};
pub use state::ConnectionState;

use crate::execute::{MoveError, Queued};
use crate::fabric::{Cqe, Keys, QpConfig, ReceiveView, Side};

/// Why a program's memory cannot be read or written.
#[derive(Clone, Copy, Debug)]
pub enum Unreachable {
    /// The pages are frozen, or their process is ending and its QPs are about to go.
    Passing,
    Unmapped,
}

impl From<MoveError> for Unreachable {
    fn from(error: MoveError) -> Self {
        match error {
            MoveError::OutOfReach | MoveError::Responder(softib_shm::CopyError::Gone) => {
                Self::Passing
            }
            _ => Self::Unmapped,
        }
    }
}

/// Bytes of one packet, and where they go.
#[derive(Clone, Copy)]
pub struct Payload<'a> {
    pub header: &'a Header,
    pub bytes: &'a [u8],
    /// The QP whose owner has the memory.
    pub receiver: u32,
    /// As long as `bytes`, in all.
    pub spans: &'a [Span],
}

/// Whoever runs the engine for one QP. A `qpn` or `receiver` is that QP's number or, for XRC,
/// that of an SRQ's proxy.
pub trait Host {
    fn now(&self) -> Time;

    /// Has the engine run again for this QP within `delay`.
    fn come_back(&mut self, delay: Duration);

    /// How many packets the QP may send now. If none, the engine runs again when that changes.
    fn allowance(&mut self, requester: &Requester) -> u32;

    /// Sends one packet to the QP's peer.
    fn send(&mut self, header: Header, bytes: &[u8]);

    /// Sends a burst with the bytes at `spans`, in the memory of `qpn`'s owner.
    fn send_burst(&mut self, burst: Burst, qpn: u32, spans: &[Span]) -> Result<(), Unreachable>;

    /// Accepts a packet's bytes. They are in memory on return if the packet ends its message, and
    /// otherwise before any packet tells of them.
    fn place(&mut self, payload: Payload<'_>) -> Result<(), Unreachable>;

    /// Whether [`Self::place`] would not have to wait for this memory.
    fn can_place(&self, receiver: u32, spans: &[Span]) -> bool;

    /// Carries out an atomic under its lock, and gives the word as it was. `None` if the host has
    /// to wait for the lock: it then brings the packet again.
    fn update(
        &mut self,
        receiver: u32,
        address: u64,
        atomic: Atomic,
    ) -> Result<Option<u64>, Unreachable>;

    /// Places the direct link's staged payloads for the memory behind `keys`, so that they do not
    /// land on later bytes. False if some still could.
    fn settle(&mut self, keys: &Keys) -> bool;

    /// A QP's configuration and receives, if it exists.
    fn qp(&self, qpn: u32) -> Option<(&QpConfig, &ReceiveView)>;

    /// Adds a CQE to one of a QP's CQs, and sends its event.
    fn complete(&mut self, qpn: u32, side: Side, cqe: Cqe, solicited: bool);

    fn raise_srq_limit(&mut self, receiver: u32);

    /// Invalidates a key for a SEND with invalidate.
    fn invalidate(&mut self, receiver: &QueuePair, key: u32) -> Result<(), WindowFault>;

    /// Shows the checker a WQE that has a digest, just before its bytes are read.
    fn check_unchanged(&mut self, queued: &Queued, list: &[Sge]);
}
