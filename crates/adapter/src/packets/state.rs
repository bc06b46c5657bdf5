//! A connection's state on the packet link, and its way through shared memory.

use serde::{Deserialize, Serialize};
use softib_shm::Checkpoint;
use softib_transport::QueuePair;
use softib_transport::packets::{Requester, Responder};

use super::Receiving;

/// All that the engine remembers of a QP between packets, beside its queues. It has no address in
/// it, so whoever holds the lease next can go on from it, in the middle of a message too.
#[derive(Serialize, Deserialize)]
pub struct ConnectionState {
    pub requester: Requester,
    pub responder: Responder,
    pub receiving: Receiving,
}

impl ConnectionState {
    /// That of a QP which has just reached RTR.
    pub fn new(qp: &QueuePair) -> Self {
        Self {
            requester: Requester::new(qp.attributes.sq_psn),
            responder: Responder::new(qp.attributes.rq_psn),
            receiving: Receiving::default(),
        }
    }

    /// Leaves it for the lease's next holder. False if it does not fit.
    #[must_use]
    pub fn save(&self, checkpoint: Checkpoint<'_>) -> bool {
        postcard::to_allocvec(self).is_ok_and(|bytes| checkpoint.save(&bytes))
    }

    /// What the last holder has left. `None` if garbage has hit it.
    pub fn load(checkpoint: Checkpoint<'_>) -> Option<Self> {
        postcard::from_bytes(&checkpoint.load()?).ok()
    }
}
