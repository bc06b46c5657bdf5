//! What arriving messages do. Each handler gives `None` for one that concerns no id in a fitting
//! state, which is counted.

use softib_wire::Mtu;
use softib_wire::cm::{
    Body, Confirmation, Dreq, Message, Mra, Rej, Rep, Req, SidrRep, SidrReq, reason, subject,
    transport,
};

use super::connections::{Alias, Connection};
use super::{CommId, IbCmEvent, MOST_HALF_OPEN, SERVICE_TIMEOUT, State, duration_of};
use crate::mad::Address;
use crate::{Manager, Time};

/// When and whence a message came, and its header.
#[derive(Clone, Copy)]
struct Arrival {
    now: Time,
    from: Address,
    tid: u64,
    options: u32,
}

impl Manager {
    pub(crate) fn handle_message(&mut self, now: Time, from: Address, mad: &[u8]) {
        let Some(Message { tid, modifier, body }) = Message::parse(mad) else {
            self.mads.counters.malformed += 1;
            return;
        };
        let arrival = Arrival { now, from, tid, options: modifier };
        let handled = match body {
            Body::Req(req) => self.on_req(arrival, req),
            Body::Mra(mra) => self.on_mra(arrival, &mra),
            Body::Rej(rej) => self.on_rej(arrival, rej),
            Body::Rep(rep) => self.on_rep(arrival, rep),
            Body::Rtu(rtu) => self.on_rtu(arrival, &rtu),
            Body::Dreq(dreq) => self.on_dreq(arrival, &dreq),
            Body::Drep(drep) => self.on_drep(arrival, &drep),
            Body::SidrReq(request) => self.on_sidr_req(arrival, request),
            Body::SidrRep(reply) => self.on_sidr_rep(arrival, reply),
        };
        self.mads.counters.unmatched += u64::from(handled.is_none());
    }

    /// The id that a message names, if it is from that id's peer.
    fn addressed(&self, from: Address, theirs: u32, ours: u32) -> Option<(CommId, Connection)> {
        let fits = |connection: &Connection| {
            connection.peer.port == from.port
                && (connection.remote_id == theirs || connection.state == State::ReqSent)
        };
        Some((CommId(ours), self.connections.get(CommId(ours)).filter(fits)?))
    }

    /// The peer has repeated itself while our consumer is still deciding.
    fn ask_for_time(&mut self, id: CommId, connection: &Connection, subject: u8) {
        let local_id = id.0;
        let remote_id = connection.remote_id;
        let mra = Mra {
            local_id,
            remote_id,
            subject,
            service_timeout: SERVICE_TIMEOUT,
            ..Mra::default()
        };
        self.tell(connection.peer, connection.tid, Body::Mra(mra));
    }

    /// Whether the peer's QP is connected already. If so the peer has forgotten that connection,
    /// so we end it.
    fn end_stale(&mut self, from: Address, guid: u64, qpn: u32) -> bool {
        let stale = self.connections.find(Alias::RemoteQp(guid, qpn));
        if let Some((id, connection)) = stale
            && (connection.state, connection.peer.port) == (State::Established, from.port)
        {
            self.send_dreq(id, connection);
        }
        stale.is_some()
    }

    fn on_req(&mut self, arrival: Arrival, req: Req) -> Option<()> {
        let objection = match self.connections.find(Alias::RemoteId(req.guid, req.local_id)) {
            Some((id, known)) if known.state == State::ReqReceived => {
                self.ask_for_time(id, &known, subject::REQ);
                return Some(());
            }
            Some((_, known)) if known.state == State::Timewait => Some(reason::STALE_CONNECTION),
            Some(_) => return None,
            None if req.transport > transport::UC && !req.is_xrc() => {
                Some(reason::INVALID_TRANSPORT)
            }
            None if Mtu::from_code(req.mtu.into()).is_none() => Some(reason::INVALID_MTU),
            None => {
                self.end_stale(arrival.from, req.guid, req.qpn).then_some(reason::STALE_CONNECTION)
            }
        };
        if let Some(reason) = objection {
            let rej =
                Rej { remote_id: req.local_id, subject: subject::REQ, reason, ..Rej::default() };
            self.tell(arrival.from, arrival.tid, Body::Rej(rej));
            return Some(());
        }
        let connection = Connection {
            remote_id: req.local_id,
            remote_guid: req.guid,
            remote_qpn: req.qpn,
            timeout: duration_of(req.local_response_timeout),
            retries: req.max_cm_retries,
            ack_timeout: duration_of(req.primary.ack_timeout),
            ..Connection::new(State::ReqReceived, arrival.from, arrival.tid)
        };
        self.admit(connection, IbCmEvent::Request(req, arrival.options))
    }

    fn admit(&mut self, connection: Connection, event: IbCmEvent) -> Option<()> {
        (self.connections.half_open < MOST_HALF_OPEN).then(|| {
            let id = self.connections.unused_id();
            self.connections.store(id, connection);
            self.raise(id, event);
        })
    }

    fn on_mra(&mut self, arrival: Arrival, mra: &Mra) -> Option<()> {
        let (id, connection) = self.addressed(arrival.from, mra.local_id, mra.remote_id)?;
        let fits = matches!(
            (connection.state, mra.subject),
            (State::ReqSent, subject::REQ) | (State::RepSent, subject::REP)
        );
        if !fits || connection.prolonged {
            return None;
        }
        let send = connection.waiting?;
        let timeout = duration_of(mra.service_timeout) + connection.ack_timeout;
        self.mads.set_timeout(arrival.now, send, timeout);
        self.connections.store(id, Connection { prolonged: true, ..connection });
        Some(())
    }

    fn on_rej(&mut self, arrival: Arrival, rej: Rej) -> Option<()> {
        let by_guid = || {
            let guid = u64::from_be_bytes(*rej.info.0.first_chunk()?);
            let (id, _) = self.connections.find(Alias::RemoteId(guid, rej.local_id))?;
            (rej.reason == reason::TIMEOUT).then_some(id.0)
        };
        let ours = by_guid().unwrap_or(rej.remote_id);
        let (id, connection) = self.addressed(arrival.from, rej.local_id, ours)?;
        let (next, event) = match connection.state {
            State::ReqSent | State::ReqReceived | State::RepSent
                if rej.reason != reason::STALE_CONNECTION =>
            {
                (State::Idle, IbCmEvent::Rejected(rej))
            }
            State::ReqSent | State::ReqReceived | State::RepSent | State::RepReceived => {
                (State::Timewait, IbCmEvent::Rejected(rej))
            }
            State::Established | State::DreqSent => (State::Timewait, IbCmEvent::Disconnected),
            _ => return None,
        };
        self.enter(arrival.now, id, connection, next);
        self.raise(id, event);
        Some(())
    }

    fn on_rep(&mut self, arrival: Arrival, rep: Rep) -> Option<()> {
        let (id, connection) = self.addressed(arrival.from, rep.local_id, rep.remote_id)?;
        match connection.state {
            State::ReqSent => self.take_rep(arrival, id, connection, rep),
            State::RepReceived => self.ask_for_time(id, &connection, subject::REP),
            State::Established => self.confirm(id, &connection, Body::Rtu),
            _ => return None,
        }
        Some(())
    }

    fn take_rep(&mut self, arrival: Arrival, id: CommId, connection: Connection, rep: Rep) {
        let remote_id = rep.local_id;
        let remote_guid = rep.guid;
        let remote_qpn = rep.qpn;
        let connection = Connection { remote_id, remote_guid, remote_qpn, ..connection };
        if self.end_stale(arrival.from, rep.guid, rep.qpn) {
            let rej =
                Rej { subject: subject::REP, reason: reason::STALE_CONNECTION, ..Rej::default() };
            self.send_rej(id, &connection, rej);
            self.enter(arrival.now, id, connection, State::Idle);
            self.raise(id, IbCmEvent::Rejected(rej));
        } else {
            self.enter(arrival.now, id, connection, State::RepReceived);
            self.raise(id, IbCmEvent::Reply(rep, arrival.options));
        }
    }

    fn on_rtu(&mut self, arrival: Arrival, rtu: &Confirmation) -> Option<()> {
        let (id, _) = self.addressed(arrival.from, rtu.local_id, rtu.remote_id)?;
        self.notify_established(arrival.now, id).ok()
    }

    fn on_dreq(&mut self, arrival: Arrival, dreq: &Dreq) -> Option<()> {
        let found = self.addressed(arrival.from, dreq.local_id, dreq.remote_id);
        let live = |(_, connection): &(_, Connection)| {
            !matches!(connection.state, State::Idle | State::Timewait)
        };
        let Some((id, connection)) = found.filter(live) else {
            // Our DREP was lost, or we have forgotten the connection: either way it is over.
            let local_id = dreq.remote_id;
            let remote_id = dreq.local_id;
            let drep = Confirmation { local_id, remote_id, ..Confirmation::default() };
            self.tell(arrival.from, arrival.tid, Body::Drep(drep));
            return Some(());
        };
        let connection = Connection { tid: arrival.tid, ..connection };
        let next = match connection.state {
            _ if dreq.remote_qpn != connection.local_qpn => return None,
            State::Established | State::RepSent => State::DreqReceived,
            // The two DREQs crossed, and our consumer has had its say.
            State::DreqSent => {
                self.confirm(id, &connection, Body::Drep);
                State::Timewait
            }
            _ => return None,
        };
        self.enter(arrival.now, id, connection, next);
        self.raise(id, IbCmEvent::Disconnected);
        Some(())
    }

    fn on_drep(&mut self, arrival: Arrival, drep: &Confirmation) -> Option<()> {
        let (id, connection) = self.addressed(arrival.from, drep.local_id, drep.remote_id)?;
        (connection.state == State::DreqSent).then(|| {
            self.enter(arrival.now, id, connection, State::Timewait);
            self.raise(id, IbCmEvent::Disconnected);
        })
    }

    fn on_sidr_req(&mut self, arrival: Arrival, request: SidrReq) -> Option<()> {
        if self.connections.find(Alias::Lookup(arrival.from.port, request.request_id)).is_some() {
            return None;
        }
        let connection = Connection {
            remote_id: request.request_id,
            service_id: request.service_id,
            ..Connection::new(State::LookupReceived, arrival.from, arrival.tid)
        };
        self.admit(connection, IbCmEvent::Lookup(request))
    }

    fn on_sidr_rep(&mut self, arrival: Arrival, reply: SidrRep) -> Option<()> {
        let (id, connection) = self.addressed(arrival.from, 0, reply.request_id)?;
        (connection.state == State::LookupSent).then(|| {
            self.enter(arrival.now, id, connection, State::Idle);
            self.raise(id, IbCmEvent::LookupReply(reply));
        })
    }
}
