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

#[cfg(test)]
mod tests {
    use softib_shm::atomic::AtomicU64;
    use softib_transport::packets::{Time, Work};
    use softib_transport::{Port, QpAttributes, QpType};
    use softib_wire::{Gid, Psn};

    use super::*;

    /// Sends up to `allowance` packets, and gives their PSNs.
    fn send(state: &mut ConnectionState, qp: &QueuePair, allowance: u32) -> Vec<u32> {
        let (_, burst) = state.requester.next_burst(qp, allowance).unwrap();
        state.requester.note_sent(qp, &burst, Time::ZERO);
        burst.packets().map(|(header, _)| header.psn.value()).collect()
    }

    #[test]
    fn the_next_holder_goes_on_in_the_middle_of_a_message() {
        let attributes = QpAttributes { sq_psn: Psn::new(70), ..QpAttributes::default() };
        let port = Port::remote(Gid::link_local(1));
        let qp =
            QueuePair { number: 9, qp_type: QpType::Rc, pd: 1, receive_pd: 1, port, attributes };
        let mut state = ConnectionState::new(&qp);
        state.requester.push(&qp, Work { length: 5 * qp.mtu().bytes(), ..Work::default() });
        assert_eq!(send(&mut state, &qp, 2), [70, 71]);

        let words: Vec<_> = (0..Checkpoint::words(256)).map(|_| AtomicU64::new(0)).collect();
        assert!(state.save(Checkpoint::new(&words).unwrap()));
        let mut state = ConnectionState::load(Checkpoint::new(&words).unwrap()).unwrap();
        assert_eq!(state.requester.in_flight(), 2);
        assert_eq!(send(&mut state, &qp, 9), [72, 73, 74]);
    }
}
