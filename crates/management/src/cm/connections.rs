//! Communication ids, and the ways to find one.

use std::collections::BTreeMap;
use std::time::Duration;

use super::{CommId, State};
use crate::deadlines::Deadlines;
use crate::mad::{Address, PortAddress, SendId};

/// The CM's state for one connection or lookup.
#[derive(Clone, Copy)]
pub struct Connection {
    pub state: State,
    pub peer: Address,
    /// Of the request, which the messages up to the RTU share; later, of the peer's DREQ.
    pub tid: u64,
    /// 0 until it is known.
    pub remote_id: u32,
    pub remote_guid: u64,
    pub local_qpn: u32,
    pub remote_qpn: u32,
    pub service_id: u64,
    pub timeout: Duration,
    pub retries: u8,
    pub ack_timeout: Duration,
    /// The message that is repeated until its answer comes.
    pub waiting: Option<SendId>,
    /// An MRA has prolonged that wait.
    pub prolonged: bool,
    /// It was destroyed, and stays only to disconnect and to see out its timewait.
    pub orphan: bool,
}

/// What a peer's message names, other than an id of ours.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Alias {
    /// By the peer's GUID; it reveals a duplicate.
    RemoteId(u64, u32),
    /// By the peer's GUID; it reveals a stale connection.
    RemoteQp(u64, u32),
    Lookup(PortAddress, u32),
    Send(SendId),
}

/// A port's connections and lookups, by id and by alias.
pub struct Connections {
    by_id: BTreeMap<CommId, Connection>,
    aliases: BTreeMap<Alias, CommId>,
    pub timewaits: Deadlines<CommId>,
    pub half_open: usize,
    last_id: u32,
}

impl Connection {
    pub fn new(state: State, peer: Address, tid: u64) -> Self {
        Self {
            state,
            peer,
            tid,
            remote_id: 0,
            remote_guid: 0,
            local_qpn: 0,
            remote_qpn: 0,
            service_id: 0,
            timeout: Duration::ZERO,
            retries: 0,
            ack_timeout: Duration::ZERO,
            waiting: None,
            prolonged: false,
            orphan: false,
        }
    }

    /// They follow from the state, so that no transition can forget one.
    fn aliases(&self) -> impl Iterator<Item = Alias> + use<> {
        let id = Alias::RemoteId(self.remote_guid, self.remote_id);
        let qp = Alias::RemoteQp(self.remote_guid, self.remote_qpn);
        let by_state = match self.state {
            State::Idle | State::ReqSent | State::LookupSent => [None, None],
            State::LookupReceived => [Some(Alias::Lookup(self.peer.port, self.remote_id)), None],
            State::Timewait => [Some(id), None],
            _ => [Some(id), Some(qp)],
        };
        by_state.into_iter().flatten().chain(self.waiting.map(Alias::Send))
    }

    fn is_half_open(&self) -> bool {
        matches!(self.state, State::ReqReceived | State::RepSent | State::LookupReceived)
    }
}

impl Connections {
    pub fn new(seed: u32) -> Self {
        Self {
            by_id: BTreeMap::new(),
            aliases: BTreeMap::new(),
            timewaits: Deadlines::default(),
            half_open: 0,
            last_id: seed,
        }
    }

    pub fn count(&self) -> usize {
        self.by_id.len()
    }

    pub fn is_empty(&self) -> bool {
        self.by_id.is_empty() && self.aliases.is_empty() && self.half_open == 0
    }

    /// The next id that is neither 0 nor in use.
    pub fn unused_id(&mut self) -> CommId {
        loop {
            self.last_id = self.last_id.wrapping_add(1);
            if self.last_id != 0 && !self.by_id.contains_key(&CommId(self.last_id)) {
                return CommId(self.last_id);
            }
        }
    }

    pub fn get(&self, id: CommId) -> Option<Connection> {
        self.by_id.get(&id).copied()
    }

    pub fn has_consumer(&self, id: CommId) -> bool {
        self.by_id.get(&id).is_some_and(|connection| !connection.orphan)
    }

    /// The connection that has this alias, with its id.
    pub fn find(&self, alias: Alias) -> Option<(CommId, Connection)> {
        let id = *self.aliases.get(&alias)?;
        Some((id, self.get(id)?))
    }

    /// Replaces what `id` stood for. An orphan that has ended is dropped.
    pub fn store(&mut self, id: CommId, connection: Connection) {
        if let Some(old) = self.by_id.remove(&id) {
            self.half_open -= usize::from(old.is_half_open());
            for alias in old.aliases() {
                if self.aliases.get(&alias) == Some(&id) {
                    self.aliases.remove(&alias);
                }
            }
        }
        if !(connection.orphan && connection.state == State::Idle) {
            self.half_open += usize::from(connection.is_half_open());
            self.aliases.extend(connection.aliases().map(|alias| (alias, id)));
            self.by_id.insert(id, connection);
        }
    }
}
