//! Listeners and connections, for `softib status`.

use softib_control::{ConnectionStatus, IdStatus};
use softib_management::cm::State;
use softib_wire::Host;

use super::id::{Id, Phase};
use super::ids::Ids;
use crate::management::Managers;
use crate::members::Members;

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

fn id_status(members: &Members, id: &Id) -> Option<IdStatus> {
    let member = &members[&id.member];
    let local = id.local?;
    Some(IdStatus {
        pid: member.pid(),
        node: member.node.clone(),
        port_space: id.space,
        address: text(local.host),
        port: local.port,
    })
}

pub fn listeners(ids: &Ids, members: &Members) -> Vec<IdStatus> {
    let listeners = ids.iter().map(|(_, id)| id).filter(|id| id.phase == Phase::Listening);
    listeners.filter_map(|id| id_status(members, id)).collect()
}

pub fn connections(ids: &Ids, members: &Members, managers: &Managers) -> Vec<ConnectionStatus> {
    let status = |id: &Id| {
        let (remote, _) = id.remote.zip(id.connection())?;
        Some(ConnectionStatus {
            local: id_status(members, id)?,
            peer_address: text(remote.host),
            peer_port: remote.port,
            active: id.destination.is_some(),
            state: name(id.state(managers)).into(),
            qpn: id.qpn.map(u32::from),
        })
    };
    ids.iter().map(|(_, id)| id).filter_map(status).collect()
}
