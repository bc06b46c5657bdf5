//! The MAD layer of one port: agents, transactions, retries and RMPP.

mod agents;
mod reassembly;
mod rmpp;
mod segmenter;
mod sends;

use std::collections::VecDeque;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use softib_wire::Gid;
use softib_wire::mad::{BASE_VERSION, Header, Mad, RmppHeader, class, method, status};

pub use agents::{Agent, AgentId, Claim, RegisterError};
pub use sends::{Completion, Outcome, Outgoing, SendError, SendId};

use crate::Time;
use agents::Agents;
use rmpp::Transfers;
use sends::{Sends, Transaction};

/// Of an RMPP transfer: enough for every path of 1,000 ports.
pub const LONGEST_MESSAGE: usize = 64 << 20;

/// A port, by LID or by GID.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum PortAddress {
    Lid(u16),
    /// On RoCE. The GUID tells apart ports that share an IP address, as a MAC address would.
    Gid(Gid, u64),
}

/// The source or destination of a MAD: a port and a QP.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Address {
    pub port: PortAddress,
    pub qpn: u32,
}

/// A MAD between our QP0 or QP1 and a peer, in either direction.
#[derive(Clone, Copy, Debug)]
pub struct Datagram {
    pub qpn: u32,
    pub peer: Address,
    pub mad: Mad,
}

/// What the MAD layer tells its agents.
#[derive(Debug)]
pub enum MadEvent {
    /// A response comes before the completion of its `request`.
    Received { agent: AgentId, from: Address, message: Vec<u8>, request: Option<SendId> },
    /// Exactly one for each accepted send, also after its agent has left.
    Completed(Completion),
}

/// The field names are part of `softib status --json`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counters {
    pub sent: u64,
    pub received: u64,
    pub retried: u64,
    pub timed_out: u64,
    /// Dropped for their length, version, QP or contents.
    pub malformed: u64,
    /// Dropped because no agent, request or connection was waiting for them.
    pub unmatched: u64,
}

/// One port's MAD layer. The caller brings the clock and carries the datagrams.
#[derive(Default)]
pub struct MadLayer {
    agents: Agents,
    sends: Sends,
    transfers: Transfers,
    /// The layer's own MADs, which have no agent and no completion.
    answers: VecDeque<Datagram>,
    events: VecDeque<MadEvent>,
    pub counters: Counters,
}

impl MadLayer {
    pub fn register(&mut self, agent: Agent) -> Result<AgentId, RegisterError> {
        self.agents.register(agent)
    }

    /// Flushes the agent's sends.
    pub fn unregister(&mut self, agent: AgentId) {
        self.agents.remove(agent);
        self.transfers.remove_agent(agent);
        for send in self.sends.of_agent(agent) {
            self.cancel(send);
        }
    }

    /// A request's transaction id gets the agent's upper half.
    pub fn send(&mut self, agent: AgentId, outgoing: Outgoing) -> Result<SendId, SendError> {
        self.sends.accept(agent, self.agents.get(agent).ok_or(SendError::NoAgent)?, outgoing)
    }

    /// Does nothing to a send that has ended.
    pub fn cancel(&mut self, send: SendId) {
        self.finish(send, Outcome::Flushed);
    }

    pub fn set_timeout(&mut self, now: Time, send: SendId, timeout: Duration) {
        self.sends.set_timeout(now, send, timeout);
    }

    /// Takes what arrived on QP `qpn`, whatever it is.
    pub fn handle_datagram(&mut self, now: Time, qpn: u32, from: Address, bytes: &[u8]) {
        self.counters.received += 1;
        let valid = |header: &Header| {
            header.base_version == BASE_VERSION && class::qpn(header.class) == qpn
        };
        let (Ok(mad), Some(header)) = (Mad::try_from(bytes), Header::parse(bytes).filter(valid))
        else {
            self.counters.malformed += 1;
            return;
        };
        let datagram = Datagram { qpn, peer: from, mad };
        let route = self.agents.route(&header, &mad);
        let ends_own_transfer =
            || self.sends.transferring(Transaction::of(&header, from.port).opposite()).is_some();
        match (RmppHeader::of(&mad), route) {
            (Some(rmpp), Some((id, Agent { rmpp: true, .. }))) => {
                self.handle_rmpp(now, Some(id), &datagram, (header, rmpp));
            }
            (Some(rmpp), _) if rmpp.kind != RmppHeader::DATA && ends_own_transfer() => {
                self.handle_rmpp(now, None, &datagram, (header, rmpp));
            }
            (_, Some((id, _))) => self.deliver(id, from, &header, mad.to_vec()),
            (_, None) => self.refuse(header, datagram),
        }
    }

    fn deliver(&mut self, agent: AgentId, from: Address, header: &Header, message: Vec<u8>) {
        let transaction = Transaction::of(header, from.port).opposite();
        let request =
            if header.is_response() { self.sends.awaiting_response(transaction) } else { None };
        // An agent that does its own RMPP needs the segments after the first too.
        let is_segment = RmppHeader::of(&message).is_some()
            && self.agents.get(agent).is_some_and(|agent| !agent.rmpp);
        if header.is_response() && request.is_none() && !is_segment {
            self.counters.unmatched += 1;
            return;
        }
        self.events.push_back(MadEvent::Received { agent, from, message, request });
        request.inspect(|request| self.finish(*request, Outcome::Answered));
    }

    /// For a MAD that no agent wants. Whoever waits for a response is spared the timeout.
    fn refuse(&mut self, header: Header, mut datagram: Datagram) {
        self.counters.unmatched += 1;
        if matches!(header.method, method::GET | method::SET) {
            let header = header.answered(status::UNSUPPORTED_ATTRIBUTE);
            if RmppHeader::of(&datagram.mad).is_some() {
                datagram.mad[Header::LENGTH..RmppHeader::END].fill(0);
            }
            datagram.mad[..Header::LENGTH].copy_from_slice(&header.emit());
            self.answers.push_back(datagram);
        }
    }

    /// Retries or ends the sends that are overdue, and drops stale transfers.
    pub fn handle_timeout(&mut self, now: Time) {
        while let Some(send) = self.sends.pop_overdue(now) {
            if self.sends.retry(now, send) {
                self.counters.retried += 1;
            } else {
                self.counters.timed_out += 1;
                self.finish(send, Outcome::TimedOut);
            }
        }
        self.expire_transfers(now);
    }

    pub fn next_deadline(&self) -> Option<Time> {
        self.sends.next_deadline().into_iter().chain(self.transfers.deadlines.next()).min()
    }

    /// A send's timeout runs from here.
    pub fn poll_transmit(&mut self, now: Time) -> Option<Datagram> {
        let answer = self.answers.pop_front().map(|answer| (answer, None));
        let (datagram, completion) = answer.or_else(|| self.sends.transmit(now))?;
        self.counters.sent += 1;
        self.report(completion);
        Some(datagram)
    }

    pub fn poll_event(&mut self) -> Option<MadEvent> {
        self.events.pop_front()
    }

    /// The sends and incoming transfers that hold memory.
    pub fn outstanding(&self) -> usize {
        self.sends.count() + self.transfers.count()
    }

    fn finish(&mut self, send: SendId, outcome: Outcome) {
        let completion = self.sends.finish(send, outcome);
        self.report(completion);
    }

    fn report(&mut self, completion: Option<Completion>) {
        self.events.extend(completion.map(MadEvent::Completed));
    }
}
