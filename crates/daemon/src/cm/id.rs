//! The daemon's side of an `rdma_cm_id`.

use std::net::IpAddr;

use softib_adapter::fabric::MemberId;
use softib_control::{CmEvent, CmEventKind, Failure, IdHandle, IdRoute, NewId, Place};
use softib_management::cm::{CommId, State, Terms};
use softib_transport::{Port, QpAttributes, QpType};
use softib_wire::cm::{Path, transport};
use softib_wire::{Endpoint, Gid, Host, Mtu, PERMISSIVE_LID, PortSpace, Psn};

use crate::handles::{AdapterId, Qpn};
use crate::management::Managers;
use crate::members::Members;
use crate::ports::Subnet;
use crate::ports::address_vector;

/// Names an event channel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ChannelId(pub u32);

/// How far an id has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Idle,
    Bound,
    Listening,
    AddressResolved,
    RouteResolved,
    /// From here on the communication manager has the state.
    Connected(CommId),
}

/// Where an address leads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    Adapter(AdapterId),
    Host(IpAddr),
}

impl Target {
    pub fn port(self, subnet: &Subnet) -> Port {
        match self {
            Self::Adapter(adapter) => subnet.port(adapter),
            Self::Host(address) => Port::remote(Gid::from_ip(address)),
        }
    }
}

/// An XRC connection goes one way, from the side that connects.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum XrcHalf {
    Send,
    Receive,
}

/// An `rdma_cm_id`.
pub struct Id {
    pub member: MemberId,
    pub channel: ChannelId,
    pub space: PortSpace,
    pub qp_type: QpType,
    pub xrc: Option<XrcHalf>,
    pub phase: Phase,
    pub type_of_service: u8,
    pub reusable: bool,
    /// `None` leaves it to the family.
    pub family_only: Option<bool>,
    pub ack_timeout: Option<u8>,
    /// `None` for a wildcard or the loopback, until it resolves an address.
    pub adapter: Option<AdapterId>,
    pub local: Option<Endpoint>,
    /// What its port is bound to. The id of a request has no port of its own.
    pub bound: Option<Host>,
    pub remote: Option<Endpoint>,
    /// What an active id resolved, and where that led.
    pub destination: Option<(Place, Target)>,
    pub path: Path,
    pub mtu: Option<Mtu>,
    /// The first that its QP expects.
    pub psn: Psn,
    pub terms: Option<Terms>,
    /// From when it has connected or accepted.
    pub qpn: Option<Qpn>,
    pub interfaces: Vec<IpAddr>,
    pub memberships: Vec<(u32, Gid)>,
    /// The event with which a fault is about to end its connection.
    pub injected_event: Option<Box<CmEvent>>,
}

impl Id {
    pub fn new(member: MemberId, NewId { channel, space, qp_type }: NewId, psn: Psn) -> Self {
        Self {
            member,
            channel: ChannelId(channel),
            space,
            qp_type,
            xrc: None,
            phase: Phase::Idle,
            type_of_service: 0,
            reusable: false,
            family_only: None,
            ack_timeout: None,
            adapter: None,
            local: None,
            bound: None,
            remote: None,
            destination: None,
            path: Path::default(),
            mtu: None,
            injected_event: None,
            psn,
            terms: None,
            qpn: None,
            interfaces: Vec::new(),
            memberships: Vec::new(),
        }
    }

    pub fn require(&self, phases: &[Phase]) -> Result<(), Failure> {
        if phases.contains(&self.phase) { Ok(()) } else { Err(self.wrong_phase()) }
    }

    pub fn wrong_phase(&self) -> Failure {
        Failure::invalid(format!("the id is in state {:?}", self.phase))
    }

    /// What its REQ has as `transport` and `extended_transport`.
    pub fn transport(&self) -> Result<(u8, u8), Failure> {
        match (self.xrc, self.qp_type) {
            (Some(XrcHalf::Receive), _) => Err(Failure::invalid("an XRC_RECV id can only accept")),
            (Some(XrcHalf::Send), _) => Ok((transport::EXTENDED, transport::XRC)),
            (None, QpType::Uc) => Ok((transport::UC, 0)),
            (None, _) => Ok((transport::RC, 0)),
        }
    }

    /// Its adapter and its communication id there.
    pub fn connection(&self) -> Option<(AdapterId, CommId)> {
        let Phase::Connected(comm) = self.phase else { return None };
        Some((self.adapter?, comm))
    }

    /// What its QP gets from this side alone.
    pub fn own_attributes(&self, port: &Port) -> QpAttributes {
        QpAttributes {
            port: Port::NUMBER,
            qkey: self.space.qkey(),
            address: address_vector(port, &self.path),
            rq_psn: self.psn,
            timeout: self.path.ack_timeout,
            ..QpAttributes::default()
        }
    }

    pub fn node<'a>(&self, members: &'a Members) -> &'a str {
        &members[&self.member].node
    }

    pub fn require_connection(&self) -> Result<(AdapterId, CommId), Failure> {
        self.connection().ok_or_else(|| self.wrong_phase())
    }

    /// The state of its connection, which the communication manager has.
    pub fn state(&self, managers: &Managers) -> State {
        let state = |(adapter, comm)| Some(managers.get(adapter)?.state(comm));
        self.connection().and_then(state).unwrap_or(State::Idle)
    }

    /// What its program sees in `id->route`.
    pub fn route(&self, members: &Members) -> IdRoute {
        let Self { member, adapter, local, remote, mut path, mtu, .. } = *self;
        let known = members[&member].adapters.iter().position(|own| Some(*own) == adapter);
        if path.local_lid == PERMISSIVE_LID {
            path.local_lid = 0;
            path.remote_lid = 0;
        }
        IdRoute { adapter: known.map(|index| index as u32), local, remote, path, mtu }
    }

    /// An event that also brings its route up to date.
    pub fn event_with_route(
        &self,
        members: &Members,
        handle: IdHandle,
        kind: CmEventKind,
    ) -> CmEvent {
        CmEvent { route: Some(self.route(members)), ..CmEvent::new(handle, kind) }
    }

    /// The event for a connection that has failed.
    pub fn failure(&self, handle: IdHandle, kind: CmEventKind, status: i32, why: &str) -> CmEvent {
        let direction = if self.destination.is_some() { "to" } else { "from" };
        let peer = self.remote.map(|remote| remote.to_string()).unwrap_or_default();
        let cause = format!("connection {direction} {peer} failed: {why}");
        CmEvent { status, cause, ..CmEvent::new(handle, kind) }
    }
}
