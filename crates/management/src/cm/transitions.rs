//! Changes of state, and the messages that go with them.

use std::time::Duration;

use softib_wire::Padded;
use softib_wire::cm::{Body, Confirmation, Dreq, Message, Rej, reason, subject};

use super::connections::{Alias, Connection};
use super::{CommId, IbCmEvent, State};
use crate::mad::{Address, Completion, Outcome, Outgoing, SendId};
use crate::{Manager, Time};

impl Manager {
    /// Stops repeating the message of the state that ends.
    pub(super) fn enter(
        &mut self,
        now: Time,
        id: CommId,
        mut connection: Connection,
        state: State,
    ) {
        connection.waiting.take().inspect(|send| self.mads.cancel(*send));
        if state == State::Timewait {
            self.connections.timewaits.set(id, now + connection.ack_timeout);
        }
        self.connections.store(id, Connection { state, prolonged: false, ..connection });
    }

    /// Enters a state in which `message` is repeated until its answer comes.
    pub(super) fn ask(
        &mut self,
        id: CommId,
        connection: Connection,
        state: State,
        message: Message,
    ) {
        let Connection { peer, timeout, retries, waiting, .. } = connection;
        waiting.inspect(|send| self.mads.cancel(*send));
        let waiting = self.send(peer, &message, timeout, retries);
        self.connections.store(id, Connection { state, waiting, prolonged: false, ..connection });
    }

    /// Sends once. If it is lost, the peer repeats what it answers.
    pub(super) fn tell(&mut self, to: Address, tid: u64, body: Body) {
        self.send(to, &Message { tid, modifier: 0, body }, Duration::ZERO, 0);
    }

    fn send(
        &mut self,
        to: Address,
        message: &Message,
        timeout: Duration,
        retries: u8,
    ) -> Option<SendId> {
        let message = message.emit().to_vec();
        self.mads.send(self.agent, Outgoing { to, message, timeout, retries: retries.into() }).ok()
    }

    pub(super) fn raise(&mut self, id: CommId, event: IbCmEvent) {
        self.events.push_back((id, event));
    }

    pub(super) fn send_rej(&mut self, id: CommId, connection: &Connection, rej: Rej) {
        // A requester that has had no REP does not know our id.
        let local_id = if connection.state == State::ReqReceived { 0 } else { id.0 };
        let mut rej = Rej { local_id, remote_id: connection.remote_id, ..rej };
        if rej.reason == reason::TIMEOUT {
            rej.info = Padded::new(&self.guid.to_be_bytes()).unwrap_or_default();
            rej.info_length = size_of::<u64>() as u8;
        }
        self.tell(connection.peer, connection.tid, Body::Rej(rej));
    }

    /// An RTU or a DREP.
    pub(super) fn confirm(
        &mut self,
        id: CommId,
        connection: &Connection,
        kind: fn(Confirmation) -> Body,
    ) {
        let ids =
            Confirmation { local_id: id.0, remote_id: connection.remote_id, ..Default::default() };
        self.tell(connection.peer, connection.tid, kind(ids));
    }

    pub(super) fn send_dreq(&mut self, id: CommId, connection: Connection) {
        let Connection { remote_id, remote_qpn, .. } = connection;
        let body = Body::Dreq(Dreq { local_id: id.0, remote_id, remote_qpn, ..Dreq::default() });
        let message = Message { tid: self.agent.tid(id.0), modifier: 0, body };
        self.ask(id, connection, State::DreqSent, message);
    }

    pub(crate) fn handle_completion(&mut self, now: Time, completion: &Completion) {
        if completion.outcome != Outcome::TimedOut {
            return;
        }
        let Some((id, connection)) = self.connections.find(Alias::Send(completion.send)) else {
            return;
        };
        // The peer may only be slow, and would otherwise go on to a connection that we have dropped.
        if matches!(connection.state, State::ReqSent | State::RepSent) {
            let rej = Rej { subject: subject::OTHER, reason: reason::TIMEOUT, ..Rej::default() };
            self.send_rej(id, &connection, rej);
        }
        let (state, event) = match connection.state {
            State::DreqSent => (State::Timewait, IbCmEvent::Disconnected),
            _ => (State::Idle, IbCmEvent::TimedOut),
        };
        self.enter(now, id, connection, state);
        self.raise(id, event);
    }

    pub(crate) fn end_timewaits(&mut self, now: Time) {
        while let Some(id) = self.connections.timewaits.pop_due(now) {
            if let Some(connection) = self.connections.get(id) {
                self.enter(now, id, connection, State::Idle);
                self.raise(id, IbCmEvent::TimewaitExit);
            }
        }
    }
}
