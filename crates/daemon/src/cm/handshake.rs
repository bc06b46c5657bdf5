//! The calls that make and end connections.
//!
//! It says what takes an id's QP to each state, and leaves doing that to its caller.

use std::time::Duration;

use softib_control::{
    CmEvent, CmEventKind, ConnParam, Detail, Failure, FaultEffect, IdHandle, InjectedFault,
};
use softib_management::cm::{CommId, RESPONSE_TIMEOUT, RETRIES, State, Terms, WrongState};
use softib_management::mad::Address;
use softib_transport::{AttributeMask, Modification, QpAttributes, QpState, QpType};
use softib_wire::cm::{Rej, Rep, Req, SidrRep, SidrReq, reason, sidr_status};
use softib_wire::mad::GSI_QPN;
use softib_wire::{DEFAULT_PKEY, Endpoint, IpHeader, Padded};

use super::id::{Phase, Target};
use super::{Cm, View};
use crate::handles::{AdapterId, Qpn};
use crate::management::address_of;
use crate::timers::Timer;

fn area<const N: usize>(header: &[u8], private_data: &[u8]) -> Result<Padded<N>, Failure> {
    Padded::new(&[header, private_data].concat()).ok_or_else(|| {
        let length = private_data.len();
        let room = N - header.len();
        Failure::invalid(format!("{length} bytes of private data exceed the {room} that fit"))
    })
}

fn invalid(state: WrongState) -> Failure {
    Failure::invalid(state.to_string())
}

/// What tells the listener both addresses. Ids that are addressed by GID have none.
fn ip_header(local: Endpoint, remote: Endpoint) -> Vec<u8> {
    let canonical = Endpoint { host: local.host.canonical(), ..local };
    let header = IpHeader::between(canonical, remote.host.canonical());
    let header = header.or(IpHeader::between(local, remote.host));
    header.map(|header| header.emit().to_vec()).unwrap_or_default()
}

impl Cm {
    /// Fails unless the id's connection is in the `wanted` state.
    pub fn require_state(
        &self,
        view: &View,
        handle: IdHandle,
        wanted: State,
    ) -> Result<(AdapterId, CommId), Failure> {
        match self.ids[handle].state(view.managers) {
            state if state == wanted => self.ids[handle].require_connection(),
            State::Idle | State::Timewait if self.ids[handle].require_connection().is_ok() => Err(
                Failure::invalid("the peer has given up or ended, or the id has had its answer"),
            ),
            state => Err(invalid(WrongState(state))),
        }
    }

    /// What takes the id's QP to `state`.
    pub fn transition(
        &self,
        view: &View,
        handle: IdHandle,
        state: QpState,
    ) -> Result<Modification, Failure> {
        use AttributeMask as M;
        use State::{Established, RepReceived, RepSent, ReqReceived};
        let id = &self.ids[handle];
        let port = view.subnet.port(id.adapter.ok_or_else(|| id.wrong_phase())?);
        let own = |mask| {
            let attributes = QpAttributes { state, ..id.own_attributes(&port) };
            Some(Modification { mask: M::STATE | mask, attributes, ..Modification::default() })
        };
        let change = match (id.qp_type, id.terms, state, id.state(view.managers)) {
            (QpType::Ud, _, QpState::Init, _) => own(M::PKEY_INDEX | M::PORT | M::QKEY),
            (QpType::Ud, _, QpState::Rtr, _) => own(M::empty()),
            (QpType::Ud, _, QpState::Rts, _) => own(M::SQ_PSN),
            (_, None, QpState::Init, _) => own(M::PKEY_INDEX | M::PORT | M::ACCESS_FLAGS),
            (_, Some(terms), QpState::Init, _)
            | (_, Some(terms), _, ReqReceived | RepSent | RepReceived | Established) => {
                let timeout = id.ack_timeout.unwrap_or(terms.0.timeout);
                Terms(QpAttributes { timeout, ..terms.0 }).transition(id.qp_type, state)
            }
            _ => None,
        };
        change.ok_or_else(|| Failure::invalid(format!("the id cannot take a QP to {state} now")))
    }

    pub fn connect(
        &mut self,
        view: &mut View,
        handle: IdHandle,
        conn_param: &ConnParam,
    ) -> Result<(), Failure> {
        let id = &self.ids[handle];
        let (Phase::RouteResolved, Some(adapter), Some(local), Some((place, resolved))) =
            (id.phase, id.adapter, id.local, id.destination)
        else {
            return Err(id.wrong_phase());
        };
        // A listener that has appeared since may be on another of the adapters that share the address.
        let moved = || {
            matches!(resolved, Target::Adapter(_))
                .then(|| self.locator(view).locate(id, adapter, place))?
        };
        let target = moved().unwrap_or(resolved);
        if target != resolved {
            self.aim(view, handle, adapter, (place, target));
        }

        let id = &self.ids[handle];
        let port = view.subnet.port(adapter);
        let to = Address { port: address_of(&target.port(view.subnet)), qpn: GSI_QPN };
        let service_id = id.space.service_id(place.endpoint.port);
        let pkey = DEFAULT_PKEY;
        let header = ip_header(local, place.endpoint);
        let (comm, terms) = if id.qp_type.is_datagram() {
            let private_data = area(&header, &conn_param.private_data)?;
            let request = SidrReq { pkey, service_id, private_data, ..SidrReq::default() };
            (view.manager(adapter).look_up(to, request), None)
        } else {
            let (transport, extended_transport) = id.transport()?;
            let req = Req {
                vendor_id: conn_param.vendor_id,
                service_id,
                qpn: conn_param.qpn,
                responder_resources: conn_param.responder_resources,
                initiator_depth: conn_param.initiator_depth,
                remote_response_timeout: RESPONSE_TIMEOUT,
                transport,
                extended_transport,
                flow_control: conn_param.flow_control,
                starting_psn: id.psn.value(),
                local_response_timeout: RESPONSE_TIMEOUT,
                retry_count: conn_param.retry_count,
                pkey,
                mtu: id.mtu.unwrap_or_default() as u8,
                rnr_retry: conn_param.rnr_retry,
                max_cm_retries: RETRIES,
                srq: conn_param.srq,
                primary: id.path,
                private_data: area(&header, &conn_param.private_data)?,
                ..Req::default()
            };
            let terms = Terms::offered(&req, id.own_attributes(&port));
            (view.manager(adapter).connect(to, req, conn_param.vendor_options), Some(terms))
        };
        let id = &mut self.ids[handle];
        id.phase = Phase::Connected(comm);
        id.terms = terms;
        id.qpn = Some(Qpn(conn_param.qpn));
        self.connections.insert((adapter, comm), handle);
        Ok(())
    }

    /// Makes the REP with which an id accepts. A datagram id needs none: its answer is sent here.
    pub fn prepare_reply(
        &mut self,
        view: &mut View,
        handle: IdHandle,
        conn_param: &ConnParam,
    ) -> Result<Option<Rep>, Failure> {
        let id = &self.ids[handle];
        if id.qp_type.is_datagram() {
            let reply =
                SidrRep { qpn: conn_param.qpn, qkey: id.space.qkey(), ..SidrRep::default() };
            self.answer_lookup(view, handle, reply, &conn_param.private_data)?;
            return Ok(None);
        }
        let mut rep = Rep {
            qpn: conn_param.qpn,
            starting_psn: id.psn.value(),
            responder_resources: conn_param.responder_resources,
            initiator_depth: conn_param.initiator_depth,
            flow_control: conn_param.flow_control,
            rnr_retry: conn_param.rnr_retry,
            srq: conn_param.srq,
            private_data: area(&[], &conn_param.private_data)?,
            ..Rep::default()
        };
        rep.set_vendor_id(conn_param.vendor_id);
        self.require_state(view, handle, State::ReqReceived)?;
        Ok(Some(rep))
    }

    /// Has later transitions use the READ depths that a REP grants.
    pub fn grant(&mut self, handle: IdHandle, rep: &Rep) {
        if let Some(Terms(terms)) = &mut self.ids[handle].terms {
            terms.max_dest_rd_atomic = rep.responder_resources;
            terms.max_rd_atomic = rep.initiator_depth;
        }
    }

    pub fn send_reply(
        &mut self,
        view: &mut View,
        handle: IdHandle,
        rep: Rep,
        vendor_options: u32,
    ) -> Result<(), Failure> {
        let id = &mut self.ids[handle];
        let (adapter, comm) = id.require_connection()?;
        id.qpn = Some(Qpn(rep.qpn));
        view.manager(adapter).accept(comm, rep, vendor_options).map_err(invalid)
    }

    /// Rejects a request whose accept has failed, so that the peer does not wait.
    pub fn abandon_request(&mut self, view: &mut View, handle: IdHandle) {
        if matches!(
            self.ids[handle].state(view.managers),
            State::ReqReceived | State::LookupReceived
        ) {
            let _ = self.reject(view, handle, reason::CONSUMER, &[]);
        }
    }

    pub fn send_ready_to_use(&mut self, view: &mut View, handle: IdHandle) -> Result<(), Failure> {
        let (adapter, comm) = self.ids[handle].require_connection()?;
        let now = view.time();
        view.manager(adapter).establish(now, comm).map_err(invalid)
    }

    /// Takes back a REQ or REP that has yet to leave, and plans the event that a fault gives instead.
    pub fn inject(&mut self, view: &mut View, handle: IdHandle, fault: &InjectedFault) {
        let id = &self.ids[handle];
        let why = format!("the fault {fault} has fired");
        let (cm_event, delay) = match fault.effect {
            FaultEffect::CmReject(code) => {
                let conn_param = ConnParam {
                    private_data: Rej::default().private_data.0.to_vec(),
                    ..ConnParam::default()
                };
                let cm_event = id.failure(handle, CmEventKind::Rejected, code.into(), &why);
                (CmEvent { detail: Detail::ConnParam(conn_param), ..cm_event }, Duration::ZERO)
            }
            FaultEffect::CmTimeout(delay) => {
                (id.failure(handle, CmEventKind::Unreachable, -libc::ETIMEDOUT, &why), delay)
            }
            _ => return,
        };
        let _ = self.reject(view, handle, reason::TIMEOUT, &[]);
        self.ids[handle].injected_event = Some(Box::new(cm_event));
        view.timers.set_at(Timer::InjectedCmEvent(handle), view.now + delay);
    }

    fn answer_lookup(
        &mut self,
        view: &mut View,
        handle: IdHandle,
        reply: SidrRep,
        private_data: &[u8],
    ) -> Result<(), Failure> {
        let (adapter, comm) = self.ids[handle].require_connection()?;
        let now = view.time();
        let reply = SidrRep { private_data: area(&[], private_data)?, ..reply };
        view.manager(adapter).answer_lookup(now, comm, reply).map_err(invalid)
    }

    pub fn reject(
        &mut self,
        view: &mut View,
        handle: IdHandle,
        reason: u16,
        private_data: &[u8],
    ) -> Result<(), Failure> {
        if self.ids[handle].qp_type.is_datagram() {
            let reply = SidrRep { status: sidr_status::REJECTED, ..SidrRep::default() };
            return self.answer_lookup(view, handle, reply, private_data);
        }
        let (adapter, comm) = self.ids[handle].require_connection()?;
        let now = view.time();
        let rej = Rej { reason, private_data: area(&[], private_data)?, ..Rej::default() };
        view.manager(adapter).reject(now, comm, rej).map_err(invalid)
    }

    pub fn notify_established(&mut self, view: &mut View, handle: IdHandle) -> Result<(), Failure> {
        let (adapter, comm) = self.ids[handle].require_connection()?;
        let now = view.time();
        view.manager(adapter).notify_established(now, comm).map_err(|state| match state {
            WrongState(State::Established) => Failure::new(libc::EISCONN, state.to_string()),
            _ => invalid(state),
        })
    }

    pub fn disconnect(&mut self, view: &mut View, handle: IdHandle) -> Result<(), Failure> {
        if self.ids[handle].phase == Phase::Listening {
            return Ok(());
        }
        let (adapter, comm) = self.ids[handle].require_connection()?;
        let now = view.time();
        // Both sides call this, in any order, so a connection that has ended is no error.
        let _ = view.manager(adapter).disconnect(now, comm);
        Ok(())
    }
}
