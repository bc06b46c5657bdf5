//! Open devices, protection domains and event channels.

use std::collections::BTreeSet;
use std::os::fd::OwnedFd;
use std::path::Path;

use softib_adapter::fabric::MemberId;
use softib_control::{Failure, decode_async_event, encode_async_event};
use softib_transport::{AsyncEvent, Subject, limits};

use super::table::{Owner, Table};
use crate::allocation::check_limit;
use crate::channels::Channels;
use crate::handles::{AdapterId, CompletionChannelId, ContextId, PdId, Qpn};
use crate::recorder::Recorder;

/// An open device.
pub struct Context {
    pub adapter: AdapterId,
    /// Why it is good only for destroying things.
    pub failure: Option<String>,
}

/// The objects that have no record in shared memory, and the FIFOs of their events.
pub struct Devices {
    pub contexts: Table<ContextId, Context>,
    pub pds: Table<PdId, ()>,
    pub completion_channels: Table<CompletionChannelId, ()>,
    pub fifos: Channels,
    last_handle: u32,
    recorder: Recorder,
}

impl Devices {
    pub fn new(home: &Path, recorder: Recorder) -> Self {
        Self {
            contexts: Table::new("device"),
            pds: Table::new("PD"),
            completion_channels: Table::new("completion channel"),
            fifos: Channels::new(home),
            last_handle: 0,
            recorder,
        }
    }

    pub(super) fn new_handle(&mut self) -> u32 {
        loop {
            self.last_handle = self.last_handle.wrapping_add(1);
            let handle = self.last_handle;
            let taken = self.contexts.get(ContextId(handle)).is_some()
                || self.pds.get(PdId(handle)).is_some()
                || self.completion_channels.get(CompletionChannelId(handle)).is_some();
            if !taken {
                return handle;
            }
        }
    }

    pub fn adapter_of(&self, owner: Owner) -> AdapterId {
        self.contexts[owner.context].adapter
    }

    /// Opens a device, and gives the descriptor that its program reads events from.
    pub fn open(
        &mut self,
        member: MemberId,
        adapter: AdapterId,
    ) -> Result<(ContextId, OwnedFd), Failure> {
        let context = ContextId(self.new_handle());
        let events = self.fifos.create(context.0)?;
        self.contexts.insert(
            context,
            Owner { member, context },
            Context { adapter, failure: None },
        );
        Ok((context, events))
    }

    /// Ends the events of a device that is closing, so that no object has any to withdraw.
    pub fn silence(&mut self, context: ContextId) {
        for channel in self.completion_channels.handles_in(context) {
            self.fifos.destroy(channel.0);
        }
        self.fifos.destroy(context.0);
    }

    /// Removes a silenced device that has only channels and PDs left.
    pub fn close(&mut self, context: ContextId) {
        for channel in self.completion_channels.handles_in(context) {
            self.completion_channels.remove(channel);
        }
        for pd in self.pds.handles_in(context) {
            self.pds.remove(pd);
        }
        self.contexts.remove(context);
    }

    pub fn allocate_pd(&mut self, member: MemberId, context: ContextId) -> Result<PdId, Failure> {
        let owner = self.contexts.owned(member, context)?.owner;
        check_limit("PDs", self.pds.count(), limits::PDS)?;
        let pd = PdId(self.new_handle());
        self.pds.insert(pd, owner, ());
        Ok(pd)
    }

    pub fn deallocate_pd(&mut self, member: MemberId, pd: PdId) -> Result<(), Failure> {
        self.pds.check_unused(member, pd)?;
        self.pds.remove(pd);
        Ok(())
    }

    /// Makes a completion channel, and gives the descriptor that its program reads.
    pub fn create_channel(
        &mut self,
        member: MemberId,
        context: ContextId,
    ) -> Result<(CompletionChannelId, OwnedFd), Failure> {
        let owner = self.contexts.owned(member, context)?.owner;
        let channel = CompletionChannelId(self.new_handle());
        let events = self.fifos.create(channel.0)?;
        self.completion_channels.insert(channel, owner, ());
        Ok((channel, events))
    }

    pub fn destroy_channel(
        &mut self,
        member: MemberId,
        channel: CompletionChannelId,
    ) -> Result<(), Failure> {
        self.completion_channels.check_unused(member, channel)?;
        self.fifos.destroy(channel.0);
        self.completion_channels.remove(channel);
        Ok(())
    }

    /// Sends an asynchronous event to an open device, and to the `others` that share its object.
    pub fn raise(
        &mut self,
        context: ContextId,
        others: impl Iterator<Item = ContextId>,
        event: AsyncEvent,
        handle: u32,
    ) {
        let member = self.contexts.get(context).map(|context| context.owner.member);
        let qpn = (event.subject() == Subject::Qp).then_some(Qpn(handle));
        self.recorder.note("adapter", (member, qpn), || {
            let detail = match event.subject() {
                Subject::Cq => format!("CQ {handle:#x}"),
                Subject::Srq => format!("SRQ {handle:#x}"),
                Subject::Qp | Subject::Device => String::new(),
            };
            (event.name().into(), detail)
        });
        for context in others.chain([context]).collect::<BTreeSet<_>>() {
            self.fifos.send(context.0, encode_async_event(event, handle));
        }
    }

    /// Takes back the unread asynchronous events of an object that is being destroyed.
    pub(super) fn withdraw_events(&mut self, context: ContextId, subject: Subject, handle: u32) {
        let concerns =
            |token| decode_async_event(token).is_some_and(|(event, _)| event.subject() == subject);
        self.fifos.withdraw(context.0, handle, concerns);
    }
}
