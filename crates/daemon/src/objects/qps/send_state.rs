//! What the daemon remembers of a send queue between its looks at it.

use std::time::Instant;

use softib_adapter::execute::StepsDone;
use softib_transport::{Retries, Status};

use crate::handles::Qpn;

/// What the daemon knows about a QP's send queue.
#[derive(Default)]
pub struct SendState {
    pub seen_head: u32,
    pub seen_heartbeat: u32,
    pub oldest: Oldest,
    /// When a datagram last gave up waiting for its receive.
    pub gave_up_at: Option<Instant>,
}

/// The state of the oldest request.
#[derive(Default)]
pub struct Oldest {
    pub stalled_since: Option<Instant>,
    pub retries: Retries,
    pub steps_done: StepsDone,
    /// It waits for a transport timer, with the lease in the daemon's hands.
    pub parked: Option<Parked>,
    /// For a multicast, the QPs that have yet to get their copy.
    pub copies: Option<Vec<Qpn>>,
}

/// A request that waits for a transport timer.
pub struct Parked {
    /// `None` if the timer is switched off.
    pub until: Option<Instant>,
    /// Instead of another attempt.
    pub verdict: Option<(Status, String)>,
}

/// A QP in SQD finishes the requests that it had begun.
#[derive(Clone, Copy)]
pub struct Drain {
    pub until: u32,
    pub notify: bool,
}
