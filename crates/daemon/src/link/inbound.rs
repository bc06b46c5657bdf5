//! The checks that a packet passes before it reaches a QP. None of it is trusted.

use std::net::IpAddr;

use softib_transport::packets::Verdict;
use softib_transport::{DropCause, Fault, Nak, Origin, QueuePair};
use softib_wire::Network;
use softib_wire::packet::Header;

use super::frames::Frames;
use super::socket::Inbox;
use super::{Envelope, PacketLink};

/// Who has sent a packet to `qp`. On a connection to another host, only the address says so.
pub fn origin_of(qp: &QueuePair, envelope: &Envelope, header: &Header) -> Origin {
    let qpn = if qp.qp_type.is_datagram() {
        header.source_qpn
    } else if envelope.is_local {
        envelope.source_qpn.0
    } else {
        qp.attributes.dest_qpn
    };
    Origin {
        qpn,
        qp_type: header.service.into(),
        port: envelope.source,
        pkey: header.pkey,
        destination: envelope.destination,
    }
}

/// Whether a packet may reach `qp`. One from another host must have the peer's address.
pub fn check_origin(qp: &QueuePair, envelope: &Envelope, header: &Header) -> Result<(), DropCause> {
    let Envelope { source, destination, is_local, .. } = *envelope;
    qp.check_path(&origin_of(qp, envelope, header))?;
    if is_local {
        return Ok(());
    }
    if !qp.port.is_networked {
        return Err(DropCause::OtherPort(destination));
    }
    if qp.qp_type.is_connected() && !source.answers_to(&qp.attributes.address) {
        return Err(DropCause::AnswersElsewhere(qp.attributes.address));
    }
    Ok(())
}

impl PacketLink {
    /// Lends the buffers that [`Self::receive`] fills, until [`Self::keep_inbox`].
    pub fn take_inbox(&mut self) -> Inbox {
        self.inbox.take().unwrap_or_else(Inbox::new)
    }

    pub fn keep_inbox(&mut self, inbox: Inbox) {
        self.inbox = Some(inbox);
    }

    /// Reads what has come to one of [`Self::addresses`].
    pub fn receive(&self, address: IpAddr, inbox: &mut Inbox) {
        self.sockets[&address].receive(inbox);
    }

    /// Takes the packets that have been sent within the fabric.
    pub fn take_local(&mut self) -> Frames {
        let frames = std::mem::take(&mut self.local);
        if let Some(capture) = &mut self.capture {
            capture.record_all(&frames);
        }
        frames
    }

    /// Checks, counts and parses a packet. `None` if it is dropped.
    pub fn admit<'a>(
        &mut self,
        envelope: &Envelope,
        network: &mut Network,
        packet: &'a [u8],
    ) -> Option<(Header, &'a [u8])> {
        let checked = network.check(packet);
        if !envelope.is_local
            && let Some(capture) = &mut self.capture
        {
            capture.record(network, packet);
            capture.flush();
        }
        if self.bars(envelope) {
            self.counters.injected_drops += 1;
            return None;
        }
        self.counters.received += 1;
        let Some(packet) = checked else {
            self.counters.bad_icrc += 1;
            return None;
        };
        let parsed = Header::parse(packet);
        if parsed.is_none() {
            self.counters.malformed += 1;
        }
        parsed
    }

    /// Counts what has become of a packet.
    pub fn count(&mut self, verdict: Verdict) {
        use DropCause::{AnswersElsewhere, ConnectedElsewhere, Partition, Psn, Qkey};
        let counters = &mut self.counters;
        let counter = match verdict {
            Verdict::Accepted => return,
            Verdict::Duplicate => &mut counters.duplicate,
            Verdict::Dropped => &mut counters.out_of_sequence,
            Verdict::Fault(Fault::Unanswered(cause)) => match cause {
                Partition { .. } => &mut counters.wrong_partition,
                AnswersElsewhere(_) | ConnectedElsewhere(_) => &mut counters.wrong_source,
                Qkey { .. } => &mut counters.wrong_key,
                Psn { .. } => &mut counters.out_of_sequence,
                _ => &mut counters.unmatched,
            },
            Verdict::Fault(Fault::Nak(Nak::RemoteKey(_) | Nak::ImmediateKey(_))) => {
                &mut counters.wrong_key
            }
            Verdict::Fault(Fault::ReceiverNotReady(_)) => &mut counters.not_ready,
            Verdict::Fault(Fault::Nak(_) | Fault::Local(_)) => &mut counters.refused,
        };
        *counter += 1;
    }
}
