//! What a consumer does to its ids. The manager fills in ids and GUIDs; the rest of each message
//! is the consumer's.

use softib_wire::cm::{
    Body, Message, Rej, Rep, Req, SidrRep, SidrReq, reason, sidr_status, subject,
};

use super::connections::Connection;
use super::{CommId, RESPONSE_TIMEOUT, RETRIES, State, WrongState, duration_of};
use crate::mad::Address;
use crate::{Manager, Time};

impl Manager {
    pub fn state(&self, id: CommId) -> State {
        self.connections.get(id).map_or(State::Idle, |connection| connection.state)
    }

    pub fn peer(&self, id: CommId) -> Option<Address> {
        self.connections.get(id).map(|connection| connection.peer)
    }

    fn in_state(&self, id: CommId, states: &[State]) -> Result<Connection, WrongState> {
        let fits = |connection: &Connection| states.contains(&connection.state);
        self.connections.get(id).filter(fits).ok_or_else(|| WrongState(self.state(id)))
    }

    /// Sends a REQ.
    pub fn connect(&mut self, to: Address, req: Req, options: u32) -> CommId {
        let id = self.connections.unused_id();
        let tid = self.agent.tid(id.0);
        let ack_timeout = duration_of(req.primary.ack_timeout);
        let connection = Connection {
            local_qpn: req.qpn,
            timeout: ack_timeout + duration_of(req.remote_response_timeout),
            retries: req.max_cm_retries,
            ack_timeout,
            ..Connection::new(State::Idle, to, tid)
        };
        let body = Body::Req(Req { local_id: id.0, guid: self.guid, ..req });
        self.ask(id, connection, State::ReqSent, Message { tid, modifier: options, body });
        id
    }

    /// Sends the REP.
    pub fn accept(&mut self, id: CommId, rep: Rep, options: u32) -> Result<(), WrongState> {
        let connection =
            Connection { local_qpn: rep.qpn, ..self.in_state(id, &[State::ReqReceived])? };
        let rep = Rep { local_id: id.0, remote_id: connection.remote_id, guid: self.guid, ..rep };
        let message = Message { tid: connection.tid, modifier: options, body: Body::Rep(rep) };
        self.ask(id, connection, State::RepSent, message);
        Ok(())
    }

    /// Sends the RTU.
    pub fn establish(&mut self, now: Time, id: CommId) -> Result<(), WrongState> {
        let connection = self.in_state(id, &[State::RepReceived])?;
        self.confirm(id, &connection, Body::Rtu);
        self.enter(now, id, connection, State::Established);
        Ok(())
    }

    /// Data has arrived, so the RTU is not needed.
    pub fn notify_established(&mut self, now: Time, id: CommId) -> Result<(), WrongState> {
        let connection = self.in_state(id, &[State::RepSent])?;
        self.enter(now, id, connection, State::Established);
        self.raise(id, super::IbCmEvent::Established);
        Ok(())
    }

    /// Ends a handshake with a REJ.
    pub fn reject(&mut self, now: Time, id: CommId, rej: Rej) -> Result<(), WrongState> {
        use State::{RepReceived, RepSent, ReqReceived, ReqSent};
        let connection = self.in_state(id, &[ReqSent, ReqReceived, RepSent, RepReceived])?;
        let (subject, next) = match connection.state {
            ReqReceived => (subject::REQ, State::Idle),
            RepReceived => (subject::REP, State::Idle),
            RepSent => (subject::OTHER, State::Timewait),
            _ => (subject::OTHER, State::Idle),
        };
        // Before the REP we do not know the peer's id, and only this reason is matched without it.
        let reason = if connection.state == ReqSent { reason::TIMEOUT } else { rej.reason };
        let rej = Rej { subject, reason, ..rej };
        self.send_rej(id, &connection, rej);
        self.enter(now, id, connection, next);
        Ok(())
    }

    /// Sends a DREQ, or the DREP that is owed.
    pub fn disconnect(&mut self, now: Time, id: CommId) -> Result<(), WrongState> {
        let connection = self.in_state(id, &[State::Established, State::DreqReceived])?;
        if connection.state == State::Established {
            self.send_dreq(id, connection);
        } else {
            self.confirm(id, &connection, Body::Drep);
            self.enter(now, id, connection, State::Timewait);
        }
        Ok(())
    }

    /// Sends a SIDR_REQ.
    pub fn look_up(&mut self, to: Address, request: SidrReq) -> CommId {
        let id = self.connections.unused_id();
        let tid = self.agent.tid(id.0);
        let connection = Connection {
            timeout: duration_of(RESPONSE_TIMEOUT),
            retries: RETRIES,
            ..Connection::new(State::Idle, to, tid)
        };
        let body = Body::SidrReq(SidrReq { request_id: id.0, ..request });
        self.ask(id, connection, State::LookupSent, Message { tid, modifier: 0, body });
        id
    }

    /// Sends the SIDR_REP.
    pub fn answer_lookup(
        &mut self,
        now: Time,
        id: CommId,
        reply: SidrRep,
    ) -> Result<(), WrongState> {
        let connection = self.in_state(id, &[State::LookupReceived])?;
        let Connection { peer, tid, remote_id: request_id, service_id, .. } = connection;
        self.tell(peer, tid, Body::SidrRep(SidrRep { request_id, service_id, ..reply }));
        self.enter(now, id, connection, State::Idle);
        Ok(())
    }

    /// Tells the peer whatever ends its side too. No event for the id follows.
    pub fn destroy(&mut self, now: Time, id: CommId) {
        let nak = SidrRep { status: sidr_status::REJECTED, ..SidrRep::default() };
        let _ = self
            .disconnect(now, id)
            .or_else(|_| self.reject(now, id, Rej { reason: reason::CONSUMER, ..Rej::default() }))
            .or_else(|_| self.answer_lookup(now, id, nak));
        match self.connections.get(id).map(|connection| Connection { orphan: true, ..connection }) {
            Some(orphan @ Connection { state: State::DreqSent | State::Timewait, .. }) => {
                self.connections.store(id, orphan);
            }
            Some(orphan) => self.enter(now, id, orphan, State::Idle),
            None => {}
        }
    }
}
