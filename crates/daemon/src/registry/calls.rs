//! Answering a member's calls.

use softib_adapter::fabric::MemberId;
use softib_control::{Call, Failure, IdRequest, Reply};

use super::Registry;
use crate::answer::Answer;
use crate::cm::ChannelId;
use crate::management::MadPortId;

impl Registry {
    pub fn answer(&mut self, member: MemberId, call: Call) -> Result<Answer, Failure> {
        self.check_device(&call)?;
        self.catch_up_before(&call);
        match call {
            Call::OpenMadPort { adapter } => {
                self.mad_ports.open(self.present_adapter(member, adapter)?)
            }
            Call::ClaimSm { adapter } => self.claim_sm(self.present_adapter(member, adapter)?),
            Call::OpenNetlink => self.open_netlink(member),
            Call::MemoryOf(peer) => self.memory_of(peer),
            Call::PagesOf(peer) => self.pages_of(peer),
            Call::OpenDevice { adapter } => self.open_device(member, adapter),
            Call::CreateChannel { context } => self.create_channel(member, context),
            Call::CreateEventChannel => self.cm.create_channel(member),
            call => self.reply(member, call).map(Answer::from),
        }
    }

    /// What was posted before a call must meet the QP as it was.
    fn catch_up_before(&mut self, call: &Call) {
        let affected = match *call {
            Call::ModifyQp { qpn, .. }
            | Call::DestroyQp { qpn }
            | Call::Id { request: IdRequest::Disconnect { qp: Some(qpn) }, .. } => vec![qpn],
            Call::CloseDevice { context } => self.qps.handles_in(context),
            Call::Ping => Vec::new(),
            _ => return,
        };
        self.answer_bells();
        affected.into_iter().for_each(|qpn| self.catch_up(qpn));
        self.carry_packets();
    }

    /// The calls that are answered without a descriptor.
    fn reply(&mut self, member: MemberId, call: Call) -> Result<Reply, Failure> {
        Ok(match call {
            Call::Consult(occasion) => self.consult(member, occasion)?,
            Call::Unfired => Reply::Texts(self.unfired_faults(member)),
            Call::Adapters => {
                let info = |adapter: &usize| self.subnet.adapters[*adapter].info.clone();
                Reply::Adapters(self.members[&member].adapters.iter().map(info).collect())
            }
            Call::RegisterAgent { port, request } => {
                Reply::Handle(self.register_agent(MadPortId(port), request)?)
            }
            Call::Id { id, new, request } => self.answer_id(member, id, new, request)?,
            Call::CloseDevice { context } => {
                self.contexts.owned(member, context)?;
                Reply::Ranges(self.close_device(context))
            }
            Call::AllocatePd { context } => Reply::Handle(self.allocate_pd(member, context)?),
            Call::Register(registration) => Reply::Handle(self.register(member, registration)?),
            Call::Reregister { key, registration, same_pages } => {
                Reply::Ranges(self.reregister(member, key, registration, same_pages)?)
            }
            Call::Deregister { key } => {
                self.regions.check_unused(member, key >> 8)?;
                Reply::Ranges(self.deregister(key >> 8))
            }
            Call::AllocateWindow { pd, window_type } => {
                Reply::Handle(self.allocate_window(member, pd, window_type)?)
            }
            Call::Freeze { address, length } => {
                Reply::Ranges(self.freeze(member, (address, length)))
            }
            Call::CreateCq(request) => Reply::Handle(self.create_cq(member, request)?),
            Call::CreateSrq { pd, depth, sges } => {
                Reply::Srq(self.create_srq(member, pd, depth, sges)?)
            }
            Call::CreateQp(request) => Reply::Handle(self.create_qp(member, request)?),
            Call::ResolveAddress { context, address } => {
                Reply::Address(self.route_for_handle(member, context, &address)?)
            }
            Call::QueryQp { qpn } => self.query_qp(self.acting_for(member, qpn), qpn)?,
            Call::OpenXrcDomain { pd, cq, file, may_create, must_create } => Reply::Handle(
                self.open_xrc_domain(member, (pd, cq), file, (may_create, must_create))?,
            ),
            call => self.obey(member, call).map(|()| Reply::Done)?,
        })
    }

    /// The calls that only succeed or fail.
    fn obey(&mut self, member: MemberId, call: Call) -> Result<(), Failure> {
        match call {
            Call::Ping => Ok(()),
            Call::UnregisterAgent { port, agent } => self.unregister_agent(MadPortId(port), agent),
            Call::WriteCounters => self.write_counters(&self.members[&member].adapters.clone()),
            Call::ServeNetlink => {
                self.serve_netlink();
                Ok(())
            }
            Call::DestroyEventChannel { channel } => {
                self.destroy_event_channel(member, ChannelId(channel))
            }
            Call::DeallocatePd { pd } => {
                self.pds.check_unused(member, pd).map(|()| self.deallocate_pd(pd))
            }
            Call::DeallocateWindow { key } => {
                let index = key >> 8;
                self.windows.check_unused(member, index).map(|()| self.deallocate_window(index))
            }
            Call::Thaw(moves) => {
                self.thaw(member, moves);
                Ok(())
            }
            Call::Guard { key, views } => {
                self.guard(member, key, views);
                Ok(())
            }
            Call::Unguard { key } => {
                self.unguard(member, key);
                Ok(())
            }
            Call::DestroyChannel { channel } => {
                let unused = self.completion_channels.check_unused(member, channel);
                unused.map(|()| self.destroy_channel(channel))
            }
            Call::ResizeCq { cq, depth } => self.resize_cq(member, cq, depth),
            Call::DestroyCq { cq } => {
                self.cqs.check_unused(member, cq).map(|()| self.destroy_cq(cq))
            }
            Call::ArmSrq { srq, limit } => self.arm_srq(member, srq, limit),
            Call::DestroySrq { srq } => {
                self.srqs.check_unused(member, srq).map(|()| self.destroy_srq(srq))
            }
            Call::ModifyQp { qpn, change } => {
                self.modify_qp(self.acting_for(member, qpn), qpn, &change)
            }
            Call::DestroyQp { qpn } => {
                self.qps.check_unused(member, qpn).map(|()| self.destroy_qp(qpn))
            }
            Call::CloseXrcDomain { opening } => {
                let unused = self.xrc.openings.check_unused(member, opening);
                unused.map(|()| self.close_xrc_domain(opening))
            }
            Call::HoldXrcTarget { opening, qpn } => self.hold_xrc_target(member, opening, qpn),
            Call::ReleaseXrcTarget { opening, qpn } => {
                let unused = self.xrc.openings.check_unused(member, opening);
                unused.map(|()| self.release_xrc_target(opening, qpn))
            }
            Call::AttachMulticast { qpn, gid, lid } => self.attach_multicast(member, qpn, gid, lid),
            Call::DetachMulticast { qpn, gid, lid } => self.detach_multicast(member, qpn, gid, lid),
            // The server answers the rest, but for a second join.
            _ => Err(Failure::new(libc::EPROTO, "this process has joined already")),
        }
    }
}
