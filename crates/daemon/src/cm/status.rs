//! Listeners and connections, for `softib status`.

use softib_control::{ConnectionStatus, IdStatus};
use softib_management::cm::State;
use softib_wire::Host;

use super::id::{Id, Phase};
use crate::registry::Registry;

fn text(host: Host) -> String {
    match host {
        Host::Ip(address) => address.to_string(),
        Host::Gid(gid) => gid.to_string(),
    }
}

fn name(state: State) -> &'static str {
    match state {
        State::Idle => "CLOSED",
        State::ReqSent => "REQ_SENT",
        State::ReqReceived => "REQ_RCVD",
        State::RepSent => "REP_SENT",
        State::RepReceived => "REP_RCVD",
        State::Established => "ESTABLISHED",
        State::DreqSent => "DREQ_SENT",
        State::DreqReceived => "DREQ_RCVD",
        State::Timewait => "TIMEWAIT",
        State::LookupSent => "SIDR_REQ_SENT",
        State::LookupReceived => "SIDR_REQ_RCVD",
    }
}

impl Registry {
    fn id_status(&self, id: &Id) -> Option<IdStatus> {
        let (member, local) = (&self.members[&id.member], id.local?);
        Some(IdStatus {
            pid: member.pid(),
            node: member.node.clone(),
            port_space: id.space,
            address: text(local.host),
            port: local.port,
        })
    }

    pub fn listener_statuses(&self) -> Vec<IdStatus> {
        let listeners = self.cm.ids.values().filter(|id| id.phase == Phase::Listening);
        listeners.filter_map(|id| self.id_status(id)).collect()
    }

    pub fn connection_statuses(&self) -> Vec<ConnectionStatus> {
        let status = |id: &Id| {
            let (remote, _) = id.remote.zip(id.connection())?;
            Some(ConnectionStatus {
                local: self.id_status(id)?,
                peer_address: text(remote.host),
                peer_port: remote.port,
                active: id.destination.is_some(),
                state: name(self.state_of(id)).into(),
                qpn: id.qpn,
            })
        };
        self.cm.ids.values().filter_map(status).collect()
    }

    pub fn rdma_cm_ids(&self) -> usize {
        self.cm.ids.len()
    }
}
