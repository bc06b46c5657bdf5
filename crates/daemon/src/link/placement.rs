//! Putting payloads into a program's memory, with one system call for many packets.

use softib_adapter::execute::MoveError;
use softib_adapter::fabric::{Keys, MemberId};
use softib_shm::{CopyError, Direction};
use softib_transport::Span;

use crate::registry::Registry;

const LONGEST: usize = 128 << 10;

/// Whose bytes they are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stream {
    pub qpn: u32,
    pub is_response: bool,
}

/// Bytes that have been accepted. They are written before anything tells of them.
#[derive(Default)]
pub struct Placement {
    pub stream: Option<Stream>,
    member: MemberId,
    address: u64,
    bytes: Vec<u8>,
}

#[derive(Clone, Copy, Debug)]
pub enum Unreachable {
    /// Its process is ending, and its QPs are about to go.
    Dying,
    Unmapped,
}

impl From<MoveError> for Unreachable {
    fn from(error: MoveError) -> Self {
        if matches!(error, MoveError::Responder(CopyError::Gone)) {
            Self::Dying
        } else {
            Self::Unmapped
        }
    }
}

impl Registry {
    /// `spans` are as long as `payload`. It is in memory when this returns, if it `ends` its message.
    pub(super) fn place_payload(
        &mut self,
        stream: Stream,
        spans: &[Span],
        mut payload: &[u8],
        ends: bool,
    ) -> Result<(), Unreachable> {
        for span in spans {
            let placement = &self.link.placement;
            let end = placement.address.wrapping_add(placement.bytes.len() as u64);
            if placement.stream.is_none() || span.address != end || placement.bytes.len() >= LONGEST
            {
                self.write_placement()?;
                let (member, placement) =
                    (self.qps[stream.qpn].owner.member, &mut self.link.placement);
                (placement.stream, placement.member, placement.address) =
                    (Some(stream), member, span.address);
            }
            self.link
                .placement
                .bytes
                .extend_from_slice(payload.split_off(..span.length as usize).unwrap_or_default());
        }
        if ends { self.write_placement() } else { Ok(()) }
    }

    pub(super) fn write_placement(&mut self) -> Result<(), Unreachable> {
        let Placement { stream, member, address, bytes } = &mut self.link.placement;
        let copy = |_| {
            self.members[member].copy(
                Direction::ToPeer,
                bytes.as_mut_slice().into(),
                *address,
                true,
            )
        };
        let outcome = stream.take().map_or(Ok(()), copy);
        bytes.clear();
        Ok(outcome?)
    }

    /// Fills `bytes` from the `spans` of a QP's owner.
    pub(super) fn load_spans(
        &self,
        qpn: u32,
        spans: &[Span],
        bytes: &mut [u8],
    ) -> Result<(), Unreachable> {
        let (member, mut rest) =
            (&self.members[&self.qps[qpn].owner.member], softib_shm::Buffer::from(bytes));
        let mut load = |span: &Span| {
            member.copy(
                Direction::FromPeer,
                rest.split_off(span.length as usize),
                span.address,
                false,
            )
        };
        Ok(spans.iter().try_for_each(&mut load)?)
    }

    /// Payloads from the direct link that wait for a poll must not land on later bytes. False if
    /// some still could.
    pub(super) fn settle_for_keys(&mut self, keys: &Keys) -> bool {
        self.link.carries_all() || keys.staging_cqs().filter(|cq| !self.settle(*cq)).count() == 0
    }
}
