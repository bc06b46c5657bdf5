//! What the checker finds out about a request without executing it.

use softib_shm::Buffer;
use softib_transport::{Opcode, QpType, SendFlags, Sge, Spans};

use super::route::Route;
use super::{Agent, Executor, Halt};
use crate::fabric::{Keys, Wqe};

/// The daemon hashes no more at once, so nobody does.
const PIECE: usize = 64 << 10;

impl Executor {
    /// Whether the request would get through now, as far as its peer's state and receives tell.
    pub fn finds_peer_ready(&self, wqe: &Wqe) -> bool {
        let takes_receive = wqe.opcode.is_send() || wqe.opcode == Opcode::WriteWithImmediate;
        let is_ready = |route: &Route| !takes_receive || route.receives.ring.peek().is_ok();
        let qp_type: QpType = self.own.config.qp.qp_type;
        match self.route.as_deref().filter(|route| route.serves(qp_type, wqe)) {
            _ if wqe.opcode.is_local() => true,
            Some(route) => is_ready(route),
            None => match Route::find(self.fabric, &self.own.config, wqe) {
                Ok(route) => is_ready(&route),
                Err(halt) => !matches!(halt, Halt::Fault(_)),
            },
        }
    }

    /// A hash of the bytes that the request sends from registered memory, which is never 0.
    /// `None` if it sends none, or they are out of reach.
    pub fn digest(&self, agent: &mut impl Agent, wqe: &Wqe, list: &[Sge]) -> Option<u32> {
        let Wqe { opcode, flags, .. } = *wqe;
        if opcode.fetches() || opcode.is_local() || flags.contains(SendFlags::INLINE) {
            return None;
        }
        let (mut spans, mut keys, mut copy, mut hash) =
            (Spans::new(), Keys::new(self.fabric), Vec::new(), 0);
        self.own.config.qp.check_buffers(opcode, flags, list, &mut keys, &mut spans).ok()?;
        for span in spans {
            (!keys.are_on_demand() || agent.pages_in(span, false)).then_some(())?;
            for done in (0..span.length as usize).step_by(PIECE) {
                let (address, length) =
                    (span.address + done as u64, PIECE.min(span.length as usize - done));
                hash = match agent.borrow(address, length) {
                    Some(bytes) => bytes.digest(hash),
                    None => {
                        copy.resize(length, 0);
                        let bytes = Buffer::from(copy.as_mut_slice());
                        agent.load(address, bytes).ok()?;
                        bytes.digest(hash)
                    }
                };
            }
        }
        Some((hash as u32).max(1))
    }

    /// Whether the request's bytes differ from those that had `digest`.
    pub fn has_changed(
        &self,
        agent: &mut impl Agent,
        wqe: &Wqe,
        list: &[Sge],
        digest: u32,
    ) -> bool {
        digest != 0 && self.digest(agent, wqe, list).is_some_and(|now| now != digest)
    }
}
