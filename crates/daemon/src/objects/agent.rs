//! Executing requests in the daemon, which reaches both ends' memory from outside.

use std::os::fd::OwnedFd;

use rustc_hash::FxHashMap;
use softib_adapter::execute::{Agent, MoveError, Peer};
use softib_adapter::fabric::{Bell, Fabric, MemberId};
use softib_shm::{Buffer, CopyError, Direction};
use softib_transport::Span;

use super::Objects;
use crate::channels::Channels;
use crate::handles::Qpn;
use crate::members::Member;

/// The daemon as the engine's agent.
pub struct DaemonAgent<'a> {
    fabric: &'static Fabric,
    doorbell: &'a OwnedFd,
    members: &'a FxHashMap<MemberId, Member>,
    channels: &'a mut Channels,
    bounce: Buffer<'a>,
    requester: MemberId,
    /// Channels and CQs whose events wait for the end of the request. A receiver that woke before
    /// the sender had its completion could overtake that with a reply, which on a wire it cannot.
    events: Vec<(u32, u32)>,
}

impl Drop for DaemonAgent<'_> {
    fn drop(&mut self) {
        self.events.iter().for_each(|&(channel, cq)| self.channels.send(channel, cq.into()));
    }
}

impl Objects {
    /// Lends the engine the way into memory, for the requests of QP `qpn`.
    pub fn agent(&mut self, qpn: Qpn) -> DaemonAgent<'_> {
        DaemonAgent {
            fabric: self.fabric,
            doorbell: &self.doorbell,
            members: &self.members,
            channels: &mut self.devices.fifos,
            bounce: self.bounce.as_mut_slice().into(),
            requester: self.qps[qpn].owner.member,
            events: Vec::new(),
        }
    }
}

impl DaemonAgent<'_> {
    fn copy_own(
        &self,
        direction: Direction,
        here: Buffer<'_>,
        address: u64,
    ) -> Result<(), MoveError> {
        self.members[&self.requester].copy(direction, here, address, false).map_err(|error| {
            match error {
                // A requester that is dying is about to be cleaned up.
                MoveError::OutOfReach | MoveError::Responder(CopyError::Gone) => {
                    MoveError::OutOfReach
                }
                _ => MoveError::Requester,
            }
        })
    }
}

impl Agent for DaemonAgent<'_> {
    fn load(&mut self, address: u64, into: Buffer<'_>) -> Result<(), MoveError> {
        self.copy_own(Direction::FromPeer, into, address)
    }

    fn store(&mut self, address: u64, bytes: Buffer<'_>) -> Result<(), MoveError> {
        self.copy_own(Direction::ToPeer, bytes, address)
    }

    fn exchange(
        &mut self,
        direction: Direction,
        here: Buffer<'_>,
        peer: Peer<'_>,
    ) -> Result<(), MoveError> {
        let member = self.members.get(&peer.member).ok_or(MoveError::Responder(CopyError::Gone))?;
        member.copy(direction, here, peer.address, peer.ordered)
    }

    fn transfer(
        &mut self,
        direction: Direction,
        span: Span,
        peer: Peer<'_>,
    ) -> Result<(), MoveError> {
        let length = span.length as usize;
        for done in (0..length).step_by(self.bounce.length()) {
            let mut bounce = self.bounce;
            let piece = bounce.split_off(length - done);
            let own = span.address.wrapping_add(done as u64);
            let ordered = peer.ordered && done + piece.length() == length;
            let peer = Peer { address: peer.address.wrapping_add(done as u64), ordered, ..peer };
            if direction == Direction::ToPeer {
                self.load(own, piece)?;
                self.exchange(direction, piece, peer)?;
            } else {
                self.exchange(direction, piece, peer)?;
                self.store(own, piece)?;
            }
        }
        Ok(())
    }

    fn send_event(&mut self, channel: u32, cq: u32) -> bool {
        self.events.push((channel, cq));
        true
    }

    fn ring(&mut self, bell: Bell) {
        self.fabric.ring(bell);
        let _ = rustix::io::write(self.doorbell, &1u64.to_ne_bytes());
    }
}
