//! The calls of rdma_cm, some of which take a QP through its states on the way.

use softib_adapter::fabric::MemberId;
use softib_control::{ConnParam, Failure, IdHandle, IdRequest, NewId, Occasion, QpRequest, Reply};
use softib_management::cm::State;
use softib_transport::{AttributeMask, Modification, QpAttributes, QpState, QpType};

use crate::cm::{self, ChannelId, Cm};
use crate::registry::Registry;

/// An id that a call has named, and that is the caller's.
#[derive(Clone, Copy)]
struct CalledId {
    member: MemberId,
    handle: IdHandle,
    qp_type: QpType,
}

impl Registry {
    /// Lends rdma_cm what it needs of the other parts.
    pub fn with_cm<T>(&mut self, act: impl FnOnce(&mut Cm, &mut cm::View) -> T) -> T {
        let mut view = cm::View {
            now: self.timers.now(),
            members: &self.objects.members,
            subnet: &mut self.subnet,
            managers: &mut self.managers,
            timers: &mut self.timers,
        };
        act(&mut self.cm, &mut view)
    }

    pub fn destroy_event_channel(
        &mut self,
        member: MemberId,
        channel: ChannelId,
    ) -> Result<(), Failure> {
        self.with_cm(|cm, view| cm.destroy_channel(view, member, channel))?;
        self.run_managers();
        Ok(())
    }

    pub fn remove_ids_of(&mut self, member: MemberId) {
        self.with_cm(|cm, view| cm.destroy_channels_of(view, member));
        self.run_managers();
        self.with_cm(|cm, view| cm.forget_member(view, member));
        self.run_managers();
    }

    pub fn answer_id(
        &mut self,
        member: MemberId,
        handle: IdHandle,
        new: Option<NewId>,
        request: IdRequest,
    ) -> Result<Reply, Failure> {
        let qp_type = self.cm.open_id(member, handle, new)?;
        let outcome = self.carry_out(CalledId { member, handle, qp_type }, request);
        self.run_managers();
        outcome
    }

    fn carry_out(&mut self, id: CalledId, request: IdRequest) -> Result<Reply, Failure> {
        match request {
            IdRequest::CreateQp(request) => {
                return self.create_qp_for(id, request).map(Reply::Handle);
            }
            IdRequest::Connect(conn_param) => {
                self.with_cm(|cm, view| cm.connect(view, id.handle, &conn_param))?;
                self.provoke_connection(id);
            }
            IdRequest::Accept { conn_param, qp } => {
                if let Err(failure) = self.accept(id, &conn_param, qp) {
                    self.with_cm(|cm, view| cm.abandon_request(view, id.handle));
                    return Err(failure);
                }
                self.provoke_connection(id);
            }
            IdRequest::Establish { qp } => {
                if let Err(failure) = self.ready_qp(id, qp) {
                    let _ = self.fail_qp(id, qp);
                    return Err(failure);
                }
                self.with_cm(|cm, view| cm.send_ready_to_use(view, id.handle))?;
            }
            IdRequest::Disconnect { qp } => {
                self.fail_qp(id, qp)?;
                self.with_cm(|cm, view| cm.disconnect(view, id.handle))?;
            }
            request => return self.with_cm(|cm, view| cm.handle_request(view, id.handle, request)),
        }
        Ok(Reply::Done)
    }

    fn create_qp_for(&mut self, id: CalledId, request: QpRequest) -> Result<u32, Failure> {
        let qpn = self.create_qp(id.member, request)?;
        let states: &[QpState] = match id.qp_type {
            QpType::Ud => &[QpState::Init, QpState::Rtr, QpState::Rts],
            _ => &[QpState::Init],
        };
        if let Err(failure) = self.move_qp(id, Some(qpn), states) {
            self.destroy_qp(qpn);
            return Err(failure);
        }
        Ok(qpn)
    }

    fn accept(
        &mut self,
        id: CalledId,
        conn_param: &ConnParam,
        qp: Option<u32>,
    ) -> Result<(), Failure> {
        let rep = self.with_cm(|cm, view| cm.prepare_reply(view, id.handle, conn_param))?;
        let Some(rep) = rep else { return Ok(()) };
        // As on Linux, the access flags follow what the REQ asked for, not what we grant.
        self.move_qp(id, qp, &[QpState::Init])?;
        self.cm.grant(id.handle, &rep);
        self.move_qp(id, qp, &[QpState::Rtr, QpState::Rts])?;
        self.with_cm(|cm, view| cm.send_reply(view, id.handle, rep, conn_param.vendor_options))
    }

    /// Takes the QP of an id that has got its REP to RTS.
    fn ready_qp(&mut self, id: CalledId, qp: Option<u32>) -> Result<(), Failure> {
        self.with_cm(|cm, view| cm.require_state(view, id.handle, State::RepReceived))?;
        self.move_qp(id, qp, &[QpState::Init, QpState::Rtr, QpState::Rts])
    }

    fn move_qp(
        &mut self,
        id: CalledId,
        qp: Option<u32>,
        states: &[QpState],
    ) -> Result<(), Failure> {
        let Some(qpn) = qp else { return Ok(()) };
        for state in states {
            let change = self.with_cm(|cm, view| cm.transition(view, id.handle, *state))?;
            self.modify_qp(id.member, qpn, &change)?;
        }
        Ok(())
    }

    fn fail_qp(&mut self, id: CalledId, qp: Option<u32>) -> Result<(), Failure> {
        let Some(qpn) = qp else { return Ok(()) };
        let attributes = QpAttributes { state: QpState::Err, ..QpAttributes::default() };
        let change =
            Modification { mask: AttributeMask::STATE, attributes, ..Modification::default() };
        self.modify_qp(id.member, qpn, &change)
    }

    /// Fires the faults that wait for a connection, before its REQ or REP leaves.
    fn provoke_connection(&mut self, id: CalledId) {
        if id.qp_type.is_connected()
            && let Some(fault) = self.faults_at(id.member, Occasion::Connection).pop()
        {
            self.with_cm(|cm, view| cm.inject(view, id.handle, &fault));
        }
    }
}
