//! Answering a member's calls.

use softib_adapter::fabric::MemberId;
use softib_control::{Call, Failure, Reply};

use super::Registry;
use crate::answer::Answer;
use crate::cm::ChannelId;
use crate::handles::{
    AdapterId, CompletionChannelId, ContextId, CqId, KeyIndex, OpeningId, PdId, ReceiveQueueId,
};
use crate::management::MadPortId;
use crate::objects::{Objects, Used};

impl Registry {
    /// Carries a call out at once.
    pub(super) fn answer(&mut self, member: MemberId, call: Call) -> Result<Answer, Failure> {
        self.objects.inventory(&self.subnet).check_device(&call)?;
        let used = Used::of(&call);
        self.dispatch(member, call).map_err(|failure| match used {
            Some(used) if failure.errno == libc::EBUSY => {
                self.objects.inventory(&self.subnet).name_users(used, failure)
            }
            _ => failure,
        })
    }

    fn dispatch(&mut self, member: MemberId, call: Call) -> Result<Answer, Failure> {
        match call {
            Call::OpenMadPort { adapter } => {
                self.mad_ports.open(self.present_adapter(member, adapter)?)
            }
            Call::ClaimSm { adapter } => self.claim_sm(self.present_adapter(member, adapter)?),
            Call::OpenNetlink => self.netlink.open(&self.objects.members[&member]),
            Call::MemoryOf(peer) => self.memory_of(peer),
            Call::PagesOf(peer) => self.pages_of(peer),
            Call::OpenDevice { adapter } => {
                let adapter = self.present_adapter(member, adapter)?;
                let (context, events) = self.objects.devices.open(member, adapter)?;
                Ok(Answer { reply: Reply::Handle(context.0), descriptors: vec![events] })
            }
            Call::CreateChannel { context } => {
                let (channel, events) =
                    self.objects.devices.create_channel(member, ContextId(context))?;
                Ok(Answer { reply: Reply::Handle(channel.0), descriptors: vec![events] })
            }
            Call::CreateEventChannel => self.cm.create_channel(member),
            call => self.reply(member, call).map(Answer::from),
        }
    }

    /// The calls that are answered without a descriptor.
    fn reply(&mut self, member: MemberId, call: Call) -> Result<Reply, Failure> {
        Ok(match call {
            Call::Consult(occasion) => self.consult(member, occasion)?,
            Call::Unfired => Reply::Texts(self.faults.unfired(member)),
            Call::Adapters => {
                let info = |adapter: &AdapterId| self.subnet.adapters[*adapter].info.clone();
                Reply::Adapters(self.objects.members[&member].adapters.iter().map(info).collect())
            }
            Call::RegisterAgent { port, request } => {
                Reply::Handle(self.register_agent(MadPortId(port), request)?)
            }
            Call::Id { id, new, request } => self.answer_id(member, id, new, request)?,
            Call::CloseDevice { context } => {
                self.objects.devices.contexts.owned(member, ContextId(context))?;
                Reply::Ranges(self.close_device(ContextId(context)))
            }
            Call::AllocatePd { context } => {
                Reply::Handle(self.objects.devices.allocate_pd(member, ContextId(context))?.0)
            }
            Call::Register(registration) => {
                let site = self.objects.call_site(member);
                Reply::Handle(
                    self.objects.change_keys(|keys, view| {
                        keys.register(view, member, registration, site)
                    })?,
                )
            }
            Call::Reregister { key, registration, same_pages } => {
                Reply::Ranges(self.objects.change_keys(|keys, view| {
                    keys.reregister(view, member, key, registration, same_pages)
                })?)
            }
            Call::Deregister { key } => {
                let index = KeyIndex::of(key);
                self.objects.keys.regions.check_unused(member, index)?;
                Reply::Ranges(self.objects.change_keys(|keys, view| keys.deregister(view, index)))
            }
            Call::AllocateWindow { pd, window_type } => {
                Reply::Handle(self.objects.change_keys(|keys, view| {
                    keys.allocate_window(view, member, PdId(pd), window_type)
                })?)
            }
            Call::Freeze { address, length } => Reply::Ranges(
                self.objects.change_keys(|keys, view| keys.freeze(view, member, (address, length))),
            ),
            Call::CreateCq(request) => {
                let site = self.objects.call_site(member);
                let Objects { cqs, store, qps, devices, .. } = &mut self.objects;
                Reply::Handle(cqs.create(store, qps, devices, member, request, site)?.0)
            }
            Call::CreateSrq { pd, depth, sges } => {
                let Objects { srqs, store, qps, devices, .. } = &mut self.objects;
                Reply::Srq(srqs.create(store, qps, devices, member, PdId(pd), (depth, sges))?)
            }
            Call::CreateQp(request) => Reply::Handle(self.create_qp(member, request)?),
            Call::ResolveAddress { context, address } => {
                let adapter =
                    self.objects.devices.contexts.owned(member, ContextId(context))?.adapter;
                Reply::Address(self.subnet.route_from(&self.subnet.port(adapter), &address)?)
            }
            Call::QueryQp { qpn } => {
                self.query_qp(self.objects.xrc.acting_for(&self.objects.qps, member, qpn), qpn)?
            }
            Call::OpenXrcDomain { pd, cq, file, may_create, must_create } => {
                let Objects { xrc, devices, cqs, .. } = &mut self.objects;
                let on = (PdId(pd), CqId(cq));
                Reply::Handle(
                    xrc.open(devices, cqs, member, on, file, (may_create, must_create))?.0,
                )
            }
            call => self.obey(member, call).map(|()| Reply::Done)?,
        })
    }

    /// The calls that only succeed or fail.
    fn obey(&mut self, member: MemberId, call: Call) -> Result<(), Failure> {
        match call {
            Call::Ping => Ok(()),
            Call::UnregisterAgent { port, agent } => self.unregister_agent(MadPortId(port), agent),
            Call::WriteCounters => {
                self.write_counters(&self.objects.members[&member].adapters.clone())
            }
            Call::ServeNetlink => {
                self.serve_netlink();
                Ok(())
            }
            Call::DestroyEventChannel { channel } => {
                self.destroy_event_channel(member, ChannelId(channel))
            }
            Call::DeallocatePd { pd } => self.objects.devices.deallocate_pd(member, PdId(pd)),
            Call::DeallocateWindow { key } => {
                let index = KeyIndex::of(key);
                self.objects.keys.windows.check_unused(member, index)?;
                self.objects.change_keys(|keys, view| keys.deallocate_window(view, index));
                Ok(())
            }
            Call::Thaw(moves) => {
                let site = self.objects.call_site(member);
                if self.objects.change_keys(|keys, view| keys.thaw(view, member, moves, site)) {
                    self.arrivals().deliver_waiting(member);
                }
                Ok(())
            }
            Call::Guard { key, views } => {
                self.objects.change_keys(|keys, view| keys.guard(view, member, key, views));
                Ok(())
            }
            Call::Unguard { key } => {
                self.objects.change_keys(|keys, view| keys.unguard(view, member, key));
                Ok(())
            }
            Call::DestroyChannel { channel } => {
                self.objects.devices.destroy_channel(member, CompletionChannelId(channel))
            }
            Call::ResizeCq { cq, depth } => self.objects.cqs.resize(
                &mut self.objects.store,
                &self.objects.qps,
                member,
                CqId(cq),
                depth,
            ),
            Call::DestroyCq { cq } => {
                self.objects.cqs.check_unused(member, CqId(cq))?;
                self.objects.cqs.destroy(
                    &mut self.objects.store,
                    &mut self.objects.devices,
                    CqId(cq),
                );
                Ok(())
            }
            Call::ArmSrq { srq, limit } => {
                self.objects.srqs.arm(member, ReceiveQueueId(srq), limit)
            }
            Call::DestroySrq { srq } => {
                let id = ReceiveQueueId(srq);
                self.objects.srqs.check_unused(member, id).map(|()| self.objects.destroy_srq(id))
            }
            Call::ModifyQp { qpn, change } => self.modify_qp(
                self.objects.xrc.acting_for(&self.objects.qps, member, qpn),
                qpn,
                &change,
            ),
            Call::DestroyQp { qpn } => {
                self.objects.qps.check_unused(member, qpn).map(|()| self.destroy_qp(qpn))
            }
            Call::CloseXrcDomain { opening } => {
                let opening = OpeningId(opening);
                let unused = self.objects.xrc.openings.check_unused(member, opening);
                unused.map(|()| self.close_xrc_domain(opening))
            }
            Call::HoldXrcTarget { opening, qpn } => {
                self.objects.xrc.hold(&self.objects.qps, member, OpeningId(opening), qpn)
            }
            Call::ReleaseXrcTarget { opening, qpn } => {
                let opening = OpeningId(opening);
                let unused = self.objects.xrc.openings.check_unused(member, opening);
                unused.map(|()| self.release_xrc_target(opening, qpn))
            }
            Call::AttachMulticast { qpn, gid, lid } => self.attach_multicast(member, qpn, gid, lid),
            Call::DetachMulticast { qpn, gid, lid } => self.detach_multicast(member, qpn, gid, lid),
            // The server answers the rest, but for a second join.
            _ => Err(Failure::new(libc::EPROTO, "this process has joined already")),
        }
    }
}
