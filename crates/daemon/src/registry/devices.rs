//! Open devices, protection domains and event channels.

use std::collections::BTreeSet;

use softib_adapter::fabric::MemberId;
use softib_control::{
    Call, Condition, Failure, IdRequest, Reply, decode_async_event, encode_async_event,
};
use softib_transport::AddressVector;
use softib_transport::{AsyncEvent, Subject, limits};

use super::regions::fit_for_answer;
use super::table::Owner;
use super::{Answer, Registry};
use crate::allocation::check_limit;

/// An open device. Its handle also names the channel of its asynchronous events.
pub struct Context {
    pub adapter: usize,
    /// Why it is good only for destroying things.
    pub failure: Option<String>,
}

impl Registry {
    /// The adapter behind a member's device.
    pub fn present_adapter(&self, member: MemberId, device: u32) -> Result<usize, Failure> {
        let adapter =
            *self.members[&member].adapters.get(device as usize).ok_or(rustix::io::Errno::NODEV)?;
        match self.subnet.adapters[adapter].info.condition {
            Condition::Removed => {
                Err(Failure::new(libc::ENODEV, "the device has been removed by a fault"))
            }
            _ => Ok(adapter),
        }
    }

    pub(super) fn open_device(
        &mut self,
        member: MemberId,
        adapter: u32,
    ) -> Result<Answer, Failure> {
        let adapter = self.present_adapter(member, adapter)?;
        let context = self.new_handle();
        let events = self.channels.create(context)?;
        self.contexts.insert(
            context,
            Owner { member, context },
            Context { adapter, failure: None },
        );
        Ok(Answer { reply: Reply::Handle(context), descriptors: vec![events] })
    }

    /// Refuses a call that needs a device which has failed.
    pub(super) fn check_device(&self, call: &Call) -> Result<(), Failure> {
        let of_pd = |pd| self.pds.get(pd).map(|pd| pd.owner.context);
        let context = match *call {
            Call::AllocatePd { context } | Call::CreateChannel { context } => Some(context),
            Call::CreateCq(request) => Some(request.context),
            Call::Register(registration) | Call::Reregister { registration, .. } => {
                of_pd(registration.pd)
            }
            Call::AllocateWindow { pd, .. } | Call::CreateSrq { pd, .. } => of_pd(pd),
            Call::CreateQp(request) | Call::Id { request: IdRequest::CreateQp(request), .. } => {
                of_pd(request.pd)
            }
            Call::ResizeCq { cq, .. } => self.cqs.get(cq).map(|cq| cq.owner.context),
            Call::ArmSrq { srq, .. } => self.srqs.get(srq).map(|srq| srq.owner.context),
            Call::ModifyQp { qpn, .. }
            | Call::QueryQp { qpn }
            | Call::AttachMulticast { qpn, .. } => self.qps.get(qpn).map(|qp| qp.owner.context),
            _ => None,
        };
        match context.and_then(|context| self.contexts.get(context)?.failure.as_ref()) {
            Some(cause) => Err(Failure::new(libc::EIO, format!("the device has failed: {cause}"))),
            None => Ok(()),
        }
    }

    /// Destroys whatever is left. Gives the ranges that its regions had set aside.
    pub(super) fn close_device(&mut self, context: u32) -> Vec<(u64, u64)> {
        // First, so that no object has events to withdraw.
        let channels = self.completion_channels.handles_in(context);
        channels.iter().chain([&context]).for_each(|channel| self.channels.destroy(*channel));
        self.xrc
            .openings
            .handles_in(context)
            .into_iter()
            .for_each(|opening| self.close_xrc_domain(opening));
        self.qps.handles_in(context).into_iter().for_each(|qpn| self.destroy_qp(qpn));
        self.srqs.handles_in(context).into_iter().for_each(|srq| self.destroy_srq(srq));
        self.cqs.handles_in(context).into_iter().for_each(|cq| self.destroy_cq(cq));
        channels.into_iter().for_each(|channel| self.destroy_channel(channel));
        self.windows
            .handles_in(context)
            .into_iter()
            .for_each(|window| self.deallocate_window(window));
        let unused = self
            .regions
            .handles_in(context)
            .into_iter()
            .flat_map(|region| self.deregister(region))
            .collect();
        self.pds.handles_in(context).into_iter().for_each(|pd| self.deallocate_pd(pd));
        self.contexts.remove(context);
        fit_for_answer(unused)
    }

    pub(super) fn allocate_pd(&mut self, member: MemberId, context: u32) -> Result<u32, Failure> {
        let owner = self.contexts.owned(member, context)?.owner;
        check_limit("PDs", self.pds.count(), limits::PDS)?;
        let pd = self.new_handle();
        self.pds.insert(pd, owner, ());
        Ok(pd)
    }

    pub(super) fn deallocate_pd(&mut self, pd: u32) {
        self.pds.remove(pd);
    }

    pub(super) fn create_channel(
        &mut self,
        member: MemberId,
        context: u32,
    ) -> Result<Answer, Failure> {
        let owner = self.contexts.owned(member, context)?.owner;
        let channel = self.new_handle();
        let events = self.channels.create(channel)?;
        self.completion_channels.insert(channel, owner, ());
        Ok(Answer { reply: Reply::Handle(channel), descriptors: vec![events] })
    }

    pub(super) fn destroy_channel(&mut self, channel: u32) {
        self.channels.destroy(channel);
        self.completion_channels.remove(channel);
    }

    pub fn raise(&mut self, context: u32, event: AsyncEvent, handle: u32) {
        let (member, qpn) = (
            self.contexts.get(context).map(|context| context.owner.member),
            (event.subject() == Subject::Qp).then_some(handle),
        );
        self.recorder.note("adapter", (member, qpn), || {
            (
                event.name().into(),
                match event.subject() {
                    Subject::Cq => format!("CQ {handle:#x}"),
                    Subject::Srq => format!("SRQ {handle:#x}"),
                    Subject::Qp | Subject::Device => String::new(),
                },
            )
        });
        let holders = qpn.into_iter().flat_map(|qpn| self.xrc.holders(qpn));
        let contexts: BTreeSet<_> = holders.map(|holder| holder.context).chain([context]).collect();
        contexts
            .into_iter()
            .for_each(|context| self.channels.send(context, encode_async_event(event, handle)));
    }

    pub(super) fn withdraw_events(&mut self, context: u32, subject: Subject, handle: u32) {
        let concerns =
            |token| decode_async_event(token).is_some_and(|(event, _)| event.subject() == subject);
        self.channels.withdraw(context, handle, concerns);
    }

    /// The address that an address handle of an open device uses for the one that its program gives.
    pub fn route_for_handle(
        &self,
        member: MemberId,
        context: u32,
        address: &AddressVector,
    ) -> Result<AddressVector, Failure> {
        self.subnet
            .route_from(&self.subnet.port(self.contexts.owned(member, context)?.adapter), address)
    }
}
