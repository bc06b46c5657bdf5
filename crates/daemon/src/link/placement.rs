//! Putting payloads into a program's memory, with one system call for many packets.
//!
//! While a program moves registered pages, its packets wait here. An adapter would lose none.

use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use softib_adapter::execute::MoveError;
use softib_adapter::fabric::{Keys, MemberId};
use softib_shm::{CopyError, Direction};
use softib_transport::{Span, ack_timeout};
use softib_wire::Grh;
use softib_wire::packet::Header;

use super::Envelope;
use crate::registry::Registry;
use crate::timers::Timer;

const LONGEST: usize = 128 << 10;
/// How long a QP's packets wait for a thaw. After that, those that need frozen pages are lost.
const SHORTEST_WAIT: Duration = Duration::from_millis(2);
const LONGEST_WAIT: Duration = Duration::from_secs(1);
/// For all QPs together.
const MOST_WAITING: usize = 16 << 10;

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
    /// By QP.
    waiting: FxHashMap<u32, Waiting>,
    waiting_packets: usize,
}

/// The packets for one QP that have come during a freeze.
struct Waiting {
    member: MemberId,
    /// `None` once they have waited long enough.
    until: Option<Instant>,
    packets: Vec<(Envelope, Option<Grh>, Header, Vec<u8>)>,
}

#[derive(Clone, Copy, Debug)]
pub enum Unreachable {
    /// The pages are frozen, or their process is ending and its QPs are about to go.
    Passing,
    Unmapped,
}

impl From<MoveError> for Unreachable {
    fn from(error: MoveError) -> Self {
        match error {
            MoveError::OutOfReach | MoveError::Responder(CopyError::Gone) => Self::Passing,
            _ => Self::Unmapped,
        }
    }
}

impl Registry {
    /// True if the packet is kept until its QP's owner has finished moving pages.
    pub(super) fn wait_for_thaw(
        &mut self,
        qpn: u32,
        (envelope, grh): (&Envelope, Option<Grh>),
        (header, payload): (&Header, &[u8]),
    ) -> bool {
        let Some(known) = self.qps.get(qpn) else { return false };
        // An XRC request goes to the memory of its SRQ's owner.
        let proxy = known.config.xrc.and_then(|_| self.qps.get(header.srqn));
        let member = proxy.unwrap_or(known).owner.member;
        let qp = &known.config.qp;
        if self.members[&member].displaced.frozen.is_none() {
            return false;
        }
        // The peer's timeout is likely to be the same.
        let patience = if qp.qp_type.is_reliable() {
            ack_timeout(qp.attributes.timeout).unwrap_or_default() / 2
        } else {
            LONGEST_WAIT
        };
        let placement = &mut self.link.placement;
        let waiting = placement.waiting.entry(qpn).or_insert_with(|| {
            let until = Instant::now() + patience.clamp(SHORTEST_WAIT, LONGEST_WAIT);
            Waiting { member, until: Some(until), packets: Vec::new() }
        });
        let Some(until) = waiting.until else { return false };
        if placement.waiting_packets == MOST_WAITING {
            self.end_wait(qpn);
            return false;
        }
        placement.waiting_packets += 1;
        waiting.packets.push((*envelope, grh, *header, payload.to_vec()));
        self.timers.set_at(Timer::Packets, until);
        true
    }

    fn end_wait(&mut self, qpn: u32) {
        let Some(waiting) = self.link.placement.waiting.get_mut(&qpn) else { return };
        waiting.until = None;
        let packets = std::mem::take(&mut waiting.packets);
        self.link.placement.waiting_packets -= packets.len();
        for (envelope, grh, header, payload) in packets {
            self.deliver(qpn, (&envelope, grh), (&header, &payload));
        }
        self.finish_placement();
    }

    /// For a member that has finished moving pages, or is gone.
    pub fn deliver_waiting(&mut self, member: MemberId) {
        let all = self.link.placement.waiting.iter();
        let own = all.filter(|(_, waiting)| waiting.member == member).map(|(qpn, _)| *qpn);
        for qpn in own.collect::<Vec<_>>() {
            self.end_wait(qpn);
            self.link.placement.waiting.remove(&qpn);
        }
    }

    /// A program that is stopped during a freeze must not hold up its other pages.
    pub(super) fn deliver_overdue(&mut self) {
        let all = self.link.placement.waiting.iter();
        let waits: Vec<_> =
            all.map(|(qpn, waiting)| (*qpn, waiting.member, waiting.until)).collect();
        for (qpn, member, until) in waits {
            match until {
                _ if !self.members.contains_key(&member) => self.deliver_waiting(member),
                Some(until) if until <= Instant::now() => self.end_wait(qpn),
                Some(until) => self.timers.set_at(Timer::Packets, until),
                None => {}
            }
        }
    }

    /// Bytes are written after they have been accepted, so this has to be known before.
    pub(super) fn check_thawed(&self, qpn: u32, spans: &[Span]) -> Result<(), Unreachable> {
        let displaced = &self.members[&self.qps[qpn].owner.member].displaced;
        match spans.iter().any(|span| displaced.is_frozen((span.address, span.length.into()))) {
            true => Err(Unreachable::Passing),
            false => Ok(()),
        }
    }

    /// Puts `payload` into the `spans` of QP `receiver`'s owner, which are as long. It is in memory
    /// when this returns, if it `ends` its message.
    pub(super) fn place_payload(
        &mut self,
        stream: Stream,
        receiver: u32,
        spans: &[Span],
        mut payload: &[u8],
        ends: bool,
    ) -> Result<(), Unreachable> {
        self.check_thawed(receiver, spans)?;
        for span in spans {
            let placement = &self.link.placement;
            let end = placement.address.wrapping_add(placement.bytes.len() as u64);
            if placement.stream.is_none() || span.address != end || placement.bytes.len() >= LONGEST
            {
                self.write_placement()?;
                let (member, placement) =
                    (self.qps[receiver].owner.member, &mut self.link.placement);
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
        let Placement { stream, member, address, bytes, .. } = &mut self.link.placement;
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
        let member = &self.members[&self.qps[qpn].owner.member];
        Ok(member.copy_spans(Direction::FromPeer, &mut bytes.into(), spans, false)?)
    }

    /// Payloads from the direct link that wait for a poll must not land on later bytes. False if
    /// some still could.
    pub(super) fn settle_for_keys(&mut self, keys: &Keys) -> bool {
        self.link.carries_all() || keys.staging_cqs().filter(|cq| !self.settle(*cq)).count() == 0
    }
}
