//! Sends, from being accepted to their one completion.
//!
//! A [`Send`] lives in one table and cannot be cloned, and only consuming it makes a completion.
//! The send queue and the timers hold ids, which are never reused, and the QP gets a copy of the
//! bytes. So whichever of response, timeout, cancel and teardown comes first ends the send, and
//! the others find nothing.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use softib_wire::mad::{Header, MAD_LENGTH, RmppHeader, class, method};

use super::segmenter::Segmenter;
use super::{Address, Agent, AgentId, Datagram, LONGEST_MESSAGE, PortAddress};
use crate::Time;
use crate::deadlines::Deadlines;

const LONGEST_WAIT_FOR_ACK: Duration = Duration::from_secs(2);

/// Names a send. It is never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SendId(u64);

/// A message to send, with its timeout and retries.
pub struct Outgoing {
    pub to: Address,
    /// A MAD, which is padded if it is short; or its headers and any amount of data, for RMPP.
    pub message: Vec<u8>,
    /// For each try. Zero: finished once sent.
    pub timeout: Duration,
    pub retries: u32,
}

/// Why a send was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SendError {
    #[error("the agent is not registered")]
    NoAgent,
    #[error("the message is shorter than its headers")]
    TooShort,
    #[error("the message is too long")]
    TooLong,
    #[error("the class does not belong on the agent's QP")]
    WrongQp,
    #[error("a message with this transaction id is still under way")]
    Duplicate,
}

/// How a send ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// It needed no response.
    Sent,
    Answered,
    TimedOut,
    /// It was cancelled, or its agent left.
    Flushed,
    /// The transfer was ended with this RMPP status.
    Aborted(u8),
}

/// The one report of a send's end.
#[derive(Debug, PartialEq, Eq)]
pub struct Completion {
    pub agent: AgentId,
    pub send: SendId,
    pub outcome: Outcome,
}

/// What a response or an ACK is matched by.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Transaction {
    tid: u64,
    class: u8,
    /// A directed route does not say who is at its end.
    peer: Option<PortAddress>,
    is_response: bool,
}

impl Transaction {
    /// The transaction of a MAD that goes to or comes from `peer`.
    pub fn of(header: &Header, peer: PortAddress) -> Self {
        let peer = (header.class != class::SUBNET_DIRECTED).then_some(peer);
        Self { tid: header.tid, class: header.class, peer, is_response: header.is_response() }
    }

    /// The same transaction, in the other direction.
    pub fn opposite(self) -> Self {
        Self { is_response: !self.is_response, ..self }
    }
}

struct Send {
    agent: AgentId,
    source_qpn: u32,
    outgoing: Outgoing,
    retries_left: u32,
    /// Set if anything will be matched against it.
    transaction: Option<Transaction>,
    wants_response: bool,
    transfer: Option<Segmenter>,
    queued: bool,
}

/// The sends that have not completed.
#[derive(Default)]
pub struct Sends {
    live: BTreeMap<SendId, Send>,
    by_transaction: BTreeMap<Transaction, SendId>,
    queue: VecDeque<SendId>,
    deadlines: Deadlines<SendId>,
    last_id: u64,
}

/// What an ACK leads to.
pub enum Acknowledged {
    Partly,
    /// The request has arrived whole; its response is still to come.
    Request,
    Wholly(Completion),
}

impl Sends {
    pub fn count(&self) -> usize {
        self.live.len()
    }

    /// Checks a send and queues it.
    pub fn accept(
        &mut self,
        id: AgentId,
        agent: &Agent,
        mut outgoing: Outgoing,
    ) -> Result<SendId, SendError> {
        let message = &mut outgoing.message;
        let mut header = Header::parse(message).ok_or(SendError::TooShort)?;
        if class::qpn(header.class) != agent.qpn {
            return Err(SendError::WrongQp);
        }
        let is_rmpp = agent.rmpp && RmppHeader::of(message).is_some();
        let data_offset = if is_rmpp { class::rmpp_data_offset(header.class) } else { None };
        if message.len() < data_offset.unwrap_or(0) {
            return Err(SendError::TooShort);
        }
        if message.len() > data_offset.map_or(MAD_LENGTH, |_| LONGEST_MESSAGE) {
            return Err(SendError::TooLong);
        }
        // A Send has no response, and may carry on the peer's transaction, as the CM's REP does.
        let is_request = !header.is_response() && header.method != method::SEND;
        if is_request {
            header.tid = id.tid(header.tid as u32);
            message[..Header::LENGTH].copy_from_slice(&header.emit());
        }
        let wants_response = is_request && !outgoing.timeout.is_zero();
        let transfer = data_offset.map(|offset| Segmenter::new(message.len(), offset));
        let transaction = (wants_response || transfer.is_some())
            .then(|| Transaction::of(&header, outgoing.to.port));
        if transaction.is_some_and(|transaction| self.by_transaction.contains_key(&transaction)) {
            return Err(SendError::Duplicate);
        }

        self.last_id += 1;
        let send_id = SendId(self.last_id);
        self.by_transaction.extend(transaction.map(|transaction| (transaction, send_id)));
        let send = Send {
            agent: id,
            source_qpn: agent.qpn,
            retries_left: outgoing.retries,
            outgoing,
            transaction,
            wants_response,
            transfer,
            queued: true,
        };
        self.live.insert(send_id, send);
        self.queue.push_back(send_id);
        Ok(send_id)
    }

    /// The only source of completions. `None` if the send has had its own.
    pub fn finish(&mut self, id: SendId, outcome: Outcome) -> Option<Completion> {
        let Send { agent, transaction, .. } = self.live.remove(&id)?;
        self.deadlines.clear(id);
        transaction.and_then(|transaction| self.by_transaction.remove(&transaction));
        Some(Completion { agent, send: id, outcome })
    }

    pub fn of_agent(&self, agent: AgentId) -> Vec<SendId> {
        self.live.iter().filter(|(_, send)| send.agent == agent).map(|(id, _)| *id).collect()
    }

    pub fn awaiting_response(&self, transaction: Transaction) -> Option<SendId> {
        self.by_transaction.get(&transaction).copied().filter(|id| self.live[id].wants_response)
    }

    pub fn transferring(&self, transaction: Transaction) -> Option<SendId> {
        self.by_transaction.get(&transaction).copied().filter(|id| self.live[id].transfer.is_some())
    }

    /// The next datagram, and its send's completion if that was all.
    pub fn transmit(&mut self, now: Time) -> Option<(Datagram, Option<Completion>)> {
        loop {
            let id = self.queue.pop_front()?;
            let Some(send) = self.live.get_mut(&id) else { continue };
            let Outgoing { to, ref message, mut timeout, .. } = send.outgoing;
            send.queued = false;
            let mut mad = [0; MAD_LENGTH];
            if let Some(transfer) = &mut send.transfer {
                let Some(segment) = transfer.next_segment(message) else { continue };
                mad = segment;
                send.queued = transfer.can_send();
                if timeout.is_zero() || timeout > LONGEST_WAIT_FOR_ACK {
                    timeout = LONGEST_WAIT_FOR_ACK;
                }
            } else {
                mad[..message.len()].copy_from_slice(message);
            }
            self.queue.extend(send.queued.then_some(id));
            let datagram = Datagram { qpn: send.source_qpn, peer: to, mad };
            if timeout.is_zero() {
                return Some((datagram, self.finish(id, Outcome::Sent)));
            }
            self.deadlines.set(id, now + timeout);
            return Some((datagram, None));
        }
    }

    /// An error is the status with which to abort.
    pub fn acknowledge(
        &mut self,
        now: Time,
        id: SendId,
        ack: &RmppHeader,
    ) -> Result<Acknowledged, u8> {
        let Some(send) = self.live.get_mut(&id) else { return Ok(Acknowledged::Partly) };
        let Some(transfer) = &mut send.transfer else { return Ok(Acknowledged::Partly) };
        let progress = transfer.acknowledge(ack)?;
        if progress {
            send.retries_left = send.outgoing.retries;
        }
        if transfer.can_send() && !std::mem::replace(&mut send.queued, true) {
            self.queue.push_back(id);
        }
        if !transfer.is_finished() {
            return Ok(Acknowledged::Partly);
        }
        if !send.wants_response {
            let completion = self.finish(id, Outcome::Sent);
            return Ok(completion.map_or(Acknowledged::Partly, Acknowledged::Wholly));
        }
        if progress {
            self.deadlines.set(id, now + send.outgoing.timeout);
        }
        Ok(Acknowledged::Request)
    }

    /// Changes a send's timeout: for this try from now, and for the later ones.
    pub fn set_timeout(&mut self, now: Time, id: SendId, timeout: Duration) {
        if let Some(send) = self.live.get_mut(&id) {
            send.outgoing.timeout = timeout;
            if self.deadlines.clear(id) {
                self.deadlines.set(id, now + timeout);
            }
        }
    }

    pub fn next_deadline(&self) -> Option<Time> {
        self.deadlines.next()
    }

    pub fn pop_overdue(&mut self, now: Time) -> Option<SendId> {
        self.deadlines.pop_due(now)
    }

    /// Queues a send again. False if it has no try left.
    pub fn retry(&mut self, now: Time, id: SendId) -> bool {
        let Some(send) = self.live.get_mut(&id).filter(|send| send.retries_left > 0) else {
            return false;
        };
        send.retries_left -= 1;
        if let Some(transfer) = &mut send.transfer {
            transfer.rewind();
            // It may have nothing to send: all has arrived, or the receiver's window is shut.
            self.deadlines.set(id, now + send.outgoing.timeout.max(LONGEST_WAIT_FOR_ACK));
        }
        if !std::mem::replace(&mut send.queued, true) {
            self.queue.push_back(id);
        }
        true
    }
}
