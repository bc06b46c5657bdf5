//! WRITE, READ and atomics: straight to and from the responder's memory.

use softib_shm::atomic::AtomicU32;
use softib_shm::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use softib_shm::{Buffer, Direction, clock};
use softib_transport::{FLUSH_BYTES, Fault, Nak, Span};

use super::attempt::Attempt;
use super::{Agent, DeferredWork, Halt, MoveError, Peer, update_word};
use crate::fabric::Progress;

/// A few times what an atomic takes.
const LOCK_SPINS: u32 = 2000;

impl<A: Agent> Attempt<'_, A> {
    fn target(&mut self) -> Result<Span, Halt> {
        let target = self.route.config.qp.check_remote_key(&self.segment, self.keys)?;
        // An empty READ is how programs wait for their earlier requests to land.
        if target.length > 0 || self.segment.opcode.fetches() {
            self.follow_earlier_sends()?;
        }
        if target.length > 0 {
            self.check_no_unplaced(&[target], |cq| Halt::Needs(DeferredWork::Settle(cq)))?;
        }
        Ok(target)
    }

    pub(super) fn write(&mut self) -> Result<(), Halt> {
        let target = match self.target() {
            Err(refused @ Halt::Fault(Fault::Nak(Nak::ImmediateKey(_)))) => {
                let (_, offer) = self.find_receive()?;
                return self.take_receive(offer).and(Err(refused));
            }
            target => target?,
        };
        if !self.segment.opcode.has_immediate() {
            return self.copy(Direction::ToPeer, &[target], Nak::TargetMemory);
        }
        let (receive, offer) = self.find_receive()?;
        self.take_receive(offer)?;
        if self.requester.progress() == Progress::Fresh {
            self.copy(Direction::ToPeer, &[target], Nak::TargetMemory)?;
            self.requester.set_progress(Progress::Placed);
        }
        self.complete_receive(receive, None)
    }

    pub(super) fn read(&mut self) -> Result<(), Halt> {
        let target = self.target()?;
        self.qp.check_response_mtu(self.segment.length, self.route.config.qp.mtu())?;
        if self.segment.reads_flush_key() {
            return self.each_piece([0; FLUSH_BYTES], A::store);
        }
        self.copy(Direction::FromPeer, &[target], Nak::TargetMemory)
    }

    pub(super) fn atomic(&mut self) -> Result<(), Halt> {
        let target = self.target()?;
        // Once the target has changed there is no second attempt, so find out now whether the
        // result can be stored.
        self.each_piece([0; 8], A::load)?;
        let lock = self.fabric.atomic_lock(self.route.config.qp.port.guid, target.address);
        let holder = self.qp.number;
        let take = || {
            clock::spin();
            let now = lock.load(Acquire);
            now == holder || now == 0 && lock.compare_exchange(0, holder, SeqCst, Relaxed).is_ok()
        };
        if !(0..LOCK_SPINS).any(|_| take()) {
            return Err(Halt::Needs(DeferredWork::Lock(lock)));
        }
        let original = self.update(target.address, lock);
        let _ = lock.compare_exchange(holder, 0, Release, Relaxed);
        let original = original.map_err(|error| error.halt(Nak::TargetMemory))?;
        self.each_piece(original.to_ne_bytes(), A::store)
            .map_err(|_| softib_transport::LocalFault::Memory.into())
    }

    /// Reads, changes and writes the word, unless the daemon takes the lock away first.
    fn update(&mut self, address: u64, lock: &AtomicU32) -> Result<u64, MoveError> {
        let (route, keys, holder) = (self.route, &*self.keys, self.qp.number);
        let allowed =
            || route.version.is_current() && keys.are_current() && lock.load(Acquire) == holder;
        let peer = Peer {
            member: route.config.owner,
            address,
            ordered: false,
            atomic: true,
            pinned: !keys.are_on_demand(),
            allowed: &allowed,
        };
        update_word(self.wqe.atomic(), |direction, word| self.agent.exchange(direction, word, peer))
    }

    fn each_piece(
        &mut self,
        mut word: [u8; 8],
        copy: impl Fn(&mut A, u64, Buffer<'_>) -> Result<(), MoveError>,
    ) -> Result<(), Halt> {
        let mut rest = Buffer::from(word.as_mut_slice());
        self.spans
            .iter()
            .try_for_each(|span| {
                copy(self.agent, span.address, rest.split_off(span.length as usize))
            })
            .map_err(|error| error.halt(Nak::TargetMemory))
    }
}
