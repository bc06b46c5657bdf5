//! What the layer does with the MADs of RMPP transfers.

use std::collections::BTreeMap;
use std::time::Duration;

use softib_wire::mad::{Header, MAD_LENGTH, RmppHeader, class, method, rmpp_status};

use super::reassembly::{Reassembly, Step};
use super::segmenter::active_header;
use super::sends::{Acknowledged, Transaction};
use super::{AgentId, Datagram, LONGEST_MESSAGE, MadLayer, Outcome};
use crate::Time;
use crate::deadlines::Deadlines;

const LONGEST_TRANSFER: Duration = Duration::from_secs(40);
const REMEMBERED_FOR: Duration = Duration::from_secs(10);
const MOST_TRANSFERS: usize = 16_384;
const MOST_BUFFERED: usize = 4 * LONGEST_MESSAGE;

struct Incoming {
    agent: AgentId,
    reassembly: Reassembly,
    /// Its headers and its source are those of every answer.
    first: Datagram,
}

/// A port's incoming RMPP transfers.
#[derive(Default)]
pub struct Transfers {
    incoming: BTreeMap<Transaction, Incoming>,
    pub deadlines: Deadlines<Transaction>,
    buffered: usize,
}

impl Transfers {
    pub fn count(&self) -> usize {
        self.incoming.len()
    }

    fn remove(&mut self, transaction: Transaction) -> Option<Incoming> {
        self.deadlines.clear(transaction);
        self.incoming
            .remove(&transaction)
            .inspect(|gone| self.buffered -= gone.reassembly.buffered())
    }

    /// Drops the transfers to an agent.
    pub fn remove_agent(&mut self, agent: AgentId) {
        let of_agent = self.incoming.iter().filter(|(_, incoming)| incoming.agent == agent);
        for transaction in of_agent.map(|(transaction, _)| *transaction).collect::<Vec<_>>() {
            self.remove(transaction);
        }
    }
}

impl MadLayer {
    /// `agent` is whom the MAD is routed to. The ACK of a response has no one.
    pub(super) fn handle_rmpp(
        &mut self,
        now: Time,
        agent: Option<AgentId>,
        datagram: &Datagram,
        (header, rmpp): (Header, RmppHeader),
    ) {
        let transaction = Transaction::of(&header, datagram.peer.port);
        let send = self.sends.transferring(transaction.opposite());
        let handled = match (rmpp.kind, agent, send) {
            _ if rmpp.version != RmppHeader::VERSION => Err(rmpp_status::BAD_VERSION),
            (RmppHeader::DATA, Some(agent), _) => {
                self.handle_segment(now, agent, datagram, (header, rmpp))
            }
            (RmppHeader::ACK, _, Some(send)) => {
                self.sends.acknowledge(now, send, &rmpp).map(|acknowledged| match acknowledged {
                    Acknowledged::Partly => {}
                    Acknowledged::Request => self.invite_response(datagram),
                    Acknowledged::Wholly(completion) => self.report(Some(completion)),
                })
            }
            (RmppHeader::STOP | RmppHeader::ABORT, ..) => {
                self.transfers.remove(transaction);
                send.inspect(|send| self.finish(*send, Outcome::Aborted(rmpp.status)));
                Ok(())
            }
            // A late ACK, or the one that invites a response, whose window starts open anyway.
            (RmppHeader::DATA | RmppHeader::ACK, ..) => Ok(()),
            _ => Err(rmpp_status::BAD_TYPE),
        };
        if let Err(status) = handled {
            self.counters.malformed += u64::from(status != rmpp_status::OUT_OF_RESOURCES);
            self.transfers.remove(transaction);
            send.inspect(|send| self.finish(*send, Outcome::Aborted(status)));
            // An ABORT for an ABORT could go back and forth for ever.
            if !matches!(rmpp.kind, RmppHeader::STOP | RmppHeader::ABORT) {
                self.abort(datagram, status);
            }
        }
    }

    fn handle_segment(
        &mut self,
        now: Time,
        agent: AgentId,
        datagram: &Datagram,
        (header, rmpp): (Header, RmppHeader),
    ) -> Result<(), u8> {
        if rmpp.status != 0 {
            return Err(rmpp_status::BAD_STATUS);
        }
        if rmpp.first != (rmpp.segment == 1) || rmpp.segment == 0 {
            return Err(rmpp_status::BAD_SEGMENT);
        }
        let transaction = Transaction::of(&header, datagram.peer.port);
        let transfers = &mut self.transfers;
        if !transfers.incoming.contains_key(&transaction) {
            let wanted = !header.is_response()
                || self.sends.awaiting_response(transaction.opposite()).is_some();
            let offset = match class::rmpp_data_offset(header.class) {
                Some(offset) if wanted && rmpp.first => offset,
                _ => {
                    self.counters.unmatched += 1;
                    return Ok(());
                }
            };
            if transfers.count() >= MOST_TRANSFERS {
                return Err(rmpp_status::OUT_OF_RESOURCES);
            }
            let incoming =
                Incoming { agent, reassembly: Reassembly::new(offset), first: *datagram };
            transfers.incoming.insert(transaction, incoming);
            transfers.deadlines.set(transaction, now + LONGEST_TRANSFER);
        }
        let Some(Incoming { agent, reassembly, .. }) = transfers.incoming.get_mut(&transaction)
        else {
            return Ok(());
        };
        transfers.buffered -= reassembly.buffered();
        let step = reassembly.add(rmpp, &datagram.mad);
        transfers.buffered += reassembly.buffered();
        let agent = *agent;
        let ack = reassembly.ack();
        match step {
            Step::Abort(status) => return Err(status),
            Step::Deliver(message) => {
                transfers.deadlines.set(transaction, now + REMEMBERED_FOR);
                self.answer(datagram, ack);
                self.deliver(agent, datagram.peer, &header, message);
            }
            _ if transfers.buffered > MOST_BUFFERED => return Err(rmpp_status::OUT_OF_RESOURCES),
            Step::Acknowledge => self.answer(datagram, ack),
            Step::Wait => {}
        }
        Ok(())
    }

    pub(super) fn expire_transfers(&mut self, now: Time) {
        while let Some(transaction) = self.transfers.deadlines.pop_due(now) {
            let expired = self.transfers.remove(transaction);
            if let Some(expired) = expired.filter(|expired| !expired.reassembly.is_finished()) {
                self.abort(&expired.first, rmpp_status::TOO_SLOW);
            }
        }
    }

    /// An ACK of segment 0 turns a transaction round.
    fn invite_response(&mut self, last_ack: &Datagram) {
        let ack = RmppHeader { kind: RmppHeader::ACK, length_or_window: 1, ..active_header() };
        self.answer(last_ack, ack);
    }

    fn abort(&mut self, cause: &Datagram, status: u8) {
        let kind = match status {
            rmpp_status::OUT_OF_RESOURCES => RmppHeader::STOP,
            _ => RmppHeader::ABORT,
        };
        self.answer(cause, RmppHeader { kind, status, ..active_header() });
    }

    /// Sends back the headers of `received`, in the other direction and with no data.
    fn answer(&mut self, received: &Datagram, rmpp: RmppHeader) {
        let Some(mut header) = Header::parse(&received.mad) else { return };
        header.method ^= method::RESPONSE_BIT;
        let mut mad = received.mad;
        mad[..Header::LENGTH].copy_from_slice(&header.emit());
        mad[Header::LENGTH..RmppHeader::END].copy_from_slice(&rmpp.emit());
        mad[class::rmpp_data_offset(header.class).unwrap_or(MAD_LENGTH)..].fill(0);
        self.answers.push_back(Datagram { mad, ..*received });
    }
}
