//! The calls that make and end connections, and that take an id's QP through its states.

use softib_control::{ConnParam, Failure, IdHandle, QpRequest};
use softib_management::cm::{CommId, RESPONSE_TIMEOUT, RETRIES, State, Terms, WrongState};
use softib_management::mad::Address;
use softib_transport::{AttributeMask, Modification, QpAttributes, QpState, QpType};
use softib_wire::cm::{Rej, Rep, Req, SidrRep, SidrReq, reason, sidr_status};
use softib_wire::mad::GSI_QPN;
use softib_wire::{DEFAULT_PKEY, Endpoint, IpHeader, Padded};

use super::id::{Id, Phase, Target};
use crate::management::address_of;
use crate::registry::Registry;

fn area<const N: usize>(header: &[u8], private_data: &[u8]) -> Result<Padded<N>, Failure> {
    Padded::new(&[header, private_data].concat()).ok_or_else(|| {
        let (length, room) = (private_data.len(), N - header.len());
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

impl Registry {
    fn connection_of(&self, handle: IdHandle) -> Result<(usize, CommId), Failure> {
        let id = &self.cm.ids[&handle];
        id.connection().ok_or_else(|| id.wrong_phase())
    }

    pub(super) fn state_of(&self, id: &Id) -> State {
        let state = |(adapter, comm)| Some(self.managers.get(adapter)?.state(comm));
        id.connection().and_then(state).unwrap_or(State::Idle)
    }

    fn require_state(&self, handle: IdHandle, wanted: State) -> Result<(usize, CommId), Failure> {
        match self.state_of(&self.cm.ids[&handle]) {
            state if state == wanted => self.connection_of(handle),
            State::Idle | State::Timewait if self.connection_of(handle).is_ok() => Err(
                Failure::invalid("the peer has given up or ended, or the id has had its answer"),
            ),
            state => Err(invalid(WrongState(state))),
        }
    }

    /// What takes the id's QP to `state`.
    pub(super) fn transition(
        &self,
        handle: IdHandle,
        state: QpState,
    ) -> Result<Modification, Failure> {
        use AttributeMask as M;
        use State::{Established, RepReceived, RepSent, ReqReceived};
        let id = &self.cm.ids[&handle];
        let port = self.subnet.port(id.adapter.ok_or_else(|| id.wrong_phase())?);
        let own = |mask| {
            let attributes = QpAttributes { state, ..id.own_attributes(&port) };
            Some(Modification { mask: M::STATE | mask, attributes, ..Modification::default() })
        };
        let change = match (id.qp_type, id.terms, state, self.state_of(id)) {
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

    fn move_qp(
        &mut self,
        handle: IdHandle,
        qp: Option<u32>,
        states: &[QpState],
    ) -> Result<(), Failure> {
        let (Some(qpn), member) = (qp, self.cm.ids[&handle].member) else { return Ok(()) };
        states
            .iter()
            .try_for_each(|state| self.modify_qp(member, qpn, &self.transition(handle, *state)?))
    }

    fn fail_qp(&mut self, handle: IdHandle, qp: Option<u32>) -> Result<(), Failure> {
        let attributes = QpAttributes { state: QpState::Err, ..QpAttributes::default() };
        let change =
            Modification { mask: AttributeMask::STATE, attributes, ..Modification::default() };
        qp.map_or(Ok(()), |qpn| self.modify_qp(self.cm.ids[&handle].member, qpn, &change))
    }

    pub(super) fn create_qp_for(
        &mut self,
        handle: IdHandle,
        request: QpRequest,
    ) -> Result<u32, Failure> {
        let qpn = self.create_qp(self.cm.ids[&handle].member, request)?;
        let states = [QpState::Init, QpState::Rtr, QpState::Rts];
        let count = if self.cm.id(handle).qp_type == QpType::Ud { 3 } else { 1 };
        self.move_qp(handle, Some(qpn), &states[..count]).inspect_err(|_| self.destroy_qp(qpn))?;
        Ok(qpn)
    }

    pub(super) fn connect(
        &mut self,
        handle: IdHandle,
        conn_param: &ConnParam,
    ) -> Result<(), Failure> {
        let id = &self.cm.ids[&handle];
        let (Phase::RouteResolved, Some(adapter), Some(local), Some((place, resolved))) =
            (id.phase, id.adapter, id.local, id.destination)
        else {
            return Err(id.wrong_phase());
        };
        // A listener that has appeared since may be on another of the adapters that share the address.
        let moved =
            || matches!(resolved, Target::Adapter(_)).then(|| self.locate(id, adapter, place))?;
        let target = moved().unwrap_or(resolved);
        if target != resolved {
            self.aim(handle, adapter, (place, target));
        }

        let (id, port) = (&self.cm.ids[&handle], self.subnet.port(adapter));
        let to = Address { port: address_of(&self.port_of(target)), qpn: GSI_QPN };
        let (service_id, pkey) = (id.space.service_id(place.endpoint.port), DEFAULT_PKEY);
        let header = ip_header(local, place.endpoint);
        let (comm, terms) = if id.qp_type == QpType::Ud {
            let private_data = area(&header, &conn_param.private_data)?;
            let request = SidrReq { pkey, service_id, private_data, ..SidrReq::default() };
            (self.manager(adapter).look_up(to, request), None)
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
            (self.manager(adapter).connect(to, req, conn_param.vendor_options), Some(terms))
        };
        let id = self.cm.id(handle);
        (id.phase, id.terms, id.qpn) = (Phase::Connected(comm), terms, Some(conn_param.qpn));
        self.cm.connections.insert((adapter, comm), handle);
        Ok(())
    }

    /// One that fails rejects the request, so that the peer does not wait.
    pub(super) fn accept(
        &mut self,
        handle: IdHandle,
        conn_param: &ConnParam,
        qp: Option<u32>,
    ) -> Result<(), Failure> {
        let accepted = self.send_reply(handle, conn_param, qp);
        let state = self.state_of(&self.cm.ids[&handle]);
        if accepted.is_err() && matches!(state, State::ReqReceived | State::LookupReceived) {
            let _ = self.reject(handle, reason::CONSUMER, &[]);
        }
        accepted
    }

    fn send_reply(
        &mut self,
        handle: IdHandle,
        conn_param: &ConnParam,
        qp: Option<u32>,
    ) -> Result<(), Failure> {
        let id = self.cm.id(handle);
        if id.qp_type == QpType::Ud {
            let (qpn, qkey) = (conn_param.qpn, id.space.qkey());
            let reply = SidrRep { qpn, qkey, ..SidrRep::default() };
            return self.answer_lookup(handle, reply, &conn_param.private_data);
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
        let (adapter, comm) = self.require_state(handle, State::ReqReceived)?;
        // As on Linux, the access flags follow what the REQ asked for, not what we grant.
        self.move_qp(handle, qp, &[QpState::Init])?;
        let id = self.cm.id(handle);
        if let Some(Terms(terms)) = &mut id.terms {
            terms.max_dest_rd_atomic = conn_param.responder_resources;
            terms.max_rd_atomic = conn_param.initiator_depth;
        }
        self.move_qp(handle, qp, &[QpState::Rtr, QpState::Rts])?;
        self.cm.id(handle).qpn = Some(conn_param.qpn);
        self.manager(adapter).accept(comm, rep, conn_param.vendor_options).map_err(invalid)
    }

    fn answer_lookup(
        &mut self,
        handle: IdHandle,
        reply: SidrRep,
        private_data: &[u8],
    ) -> Result<(), Failure> {
        let ((adapter, comm), now) = (self.connection_of(handle)?, self.managers.now());
        let reply = SidrRep { private_data: area(&[], private_data)?, ..reply };
        self.manager(adapter).answer_lookup(now, comm, reply).map_err(invalid)
    }

    pub(super) fn send_ready_to_use(
        &mut self,
        handle: IdHandle,
        qp: Option<u32>,
    ) -> Result<(), Failure> {
        let ready = self.require_state(handle, State::RepReceived).and_then(|connection| {
            self.move_qp(handle, qp, &[QpState::Init, QpState::Rtr, QpState::Rts])?;
            Ok(connection)
        });
        let now = self.managers.now();
        let (adapter, comm) = ready.inspect_err(|_| drop(self.fail_qp(handle, qp)))?;
        self.manager(adapter).establish(now, comm).map_err(invalid)
    }

    pub(super) fn reject(
        &mut self,
        handle: IdHandle,
        reason: u16,
        private_data: &[u8],
    ) -> Result<(), Failure> {
        if self.cm.id(handle).qp_type == QpType::Ud {
            let reply = SidrRep { status: sidr_status::REJECTED, ..SidrRep::default() };
            return self.answer_lookup(handle, reply, private_data);
        }
        let ((adapter, comm), now) = (self.connection_of(handle)?, self.managers.now());
        let rej = Rej { reason, private_data: area(&[], private_data)?, ..Rej::default() };
        self.manager(adapter).reject(now, comm, rej).map_err(invalid)
    }

    pub(super) fn notify_established(&mut self, handle: IdHandle) -> Result<(), Failure> {
        let ((adapter, comm), now) = (self.connection_of(handle)?, self.managers.now());
        self.manager(adapter).notify_established(now, comm).map_err(|state| match state {
            WrongState(State::Established) => Failure::new(libc::EISCONN, state.to_string()),
            _ => invalid(state),
        })
    }

    pub(super) fn disconnect(&mut self, handle: IdHandle, qp: Option<u32>) -> Result<(), Failure> {
        self.fail_qp(handle, qp)?;
        if self.cm.id(handle).phase == Phase::Listening {
            return Ok(());
        }
        let ((adapter, comm), now) = (self.connection_of(handle)?, self.managers.now());
        // Both sides call this, in any order, so a connection that has ended is no error.
        let _ = self.manager(adapter).disconnect(now, comm);
        Ok(())
    }
}
