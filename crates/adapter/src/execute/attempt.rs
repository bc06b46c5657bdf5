//! One attempt at a request: the responder's checks in order, then the work.

use softib_shm::Direction;
use softib_transport::{KeyFault, LocalFault, Nak, Opcode, QueuePair, Segment, Span};

use super::route::Route;
use super::{Agent, Halt, Peer, StepsDone};
use crate::fabric::{Fabric, Keys, Progress, Requester, Wqe};

pub(super) struct Attempt<'a, A> {
    pub fabric: &'static Fabric,
    pub qp: &'a QueuePair,
    pub requester: &'a Requester,
    pub steps_done: StepsDone,
    pub route: &'a Route,
    pub wqe: &'a Wqe,
    pub segment: Segment,
    /// The request's own buffers.
    pub spans: &'a [Span],
    /// Why a READ or an atomic has none, which it finds out only when the answer comes.
    pub unusable: Option<KeyFault>,
    /// The responder's keys that the attempt has used.
    pub keys: &'a mut Keys,
    pub agent: &'a mut A,
}

impl<A: Agent> Attempt<'_, A> {
    #[inline]
    pub fn run(&mut self) -> Result<(), Halt> {
        let peer = &self.route.config;
        peer.qp.check_sequence(&self.segment, self.route.expected_psn())?;
        peer.qp.check_operation(&self.segment)?;
        peer.qp.check_mtu(&self.segment)?;
        match self.segment.opcode {
            opcode if opcode.is_send() => self.send()?,
            opcode if opcode.is_write() => self.write()?,
            Opcode::Read => self.read()?,
            Opcode::AtomicWrite => self.write()?,
            _ => self.atomic()?,
        }
        self.route.served(&self.segment);
        let Some(fault) = self.unusable else { return Ok(()) };
        self.requester.set_progress(Progress::Placed);
        Err(LocalFault::Key(fault).into())
    }

    /// Copies between the request's buffers and `targets`, which are as long in all.
    pub fn copy(&mut self, direction: Direction, targets: &[Span], nak: Nak) -> Result<(), Halt> {
        let (route, keys) = (self.route, &*self.keys);
        let allowed = || route.version.is_current() && keys.are_current();
        let mut left = self.segment.length;
        for (own, address) in pair_up(self.spans, targets) {
            left -= own.length;
            let ordered = left == 0
                && direction == Direction::ToPeer
                && self.segment.opcode != Opcode::AtomicWrite;
            let peer = Peer {
                member: route.config.owner,
                address,
                ordered,
                atomic: false,
                pinned: !keys.are_on_demand(),
                allowed: &allowed,
            };
            self.agent.transfer(direction, own, peer).map_err(|error| error.halt(nak))?;
        }
        Ok(())
    }
}

/// Cuts two lists at each other's boundaries: each piece of `own`, with its address in `targets`.
fn pair_up<'a>(own: &'a [Span], targets: &'a [Span]) -> impl Iterator<Item = (Span, u64)> + 'a {
    let mut lists = [own.iter(), targets.iter()];
    let mut rests = [Span::default(); 2];
    std::iter::from_fn(move || {
        for (rest, list) in rests.iter_mut().zip(&mut lists) {
            while rest.length == 0 {
                *rest = *list.next()?;
            }
        }
        let length = rests[0].length.min(rests[1].length);
        let piece = (Span { length, ..rests[0] }, rests[1].address);
        rests = rests.map(|rest| Span {
            address: rest.address.wrapping_add(length.into()),
            length: rest.length - length,
        });
        Some(piece)
    })
}
