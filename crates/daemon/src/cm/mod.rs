//! rdma_cm: what Linux has between librdmacm and the communication manager.

mod addressing;
mod early;
mod events;
mod handshake;
mod id;
mod incoming;
mod injected;
mod multicast;
mod status;

use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;

use rustix::event::epoll;
use softib_adapter::fabric::MemberId;
use softib_control::{
    CmEvent, CmEventKind, Detail, Failure, IdHandle, IdRequest, Location, NewId, Reply,
};
use softib_management::cm::CommId;
use softib_management::{Bindings, Ephemeral};
use softib_transport::limits;

use crate::allocation::check_limit;
use crate::channels::open_fifo;
pub use crate::ports::{address_vector, path_between};
use crate::recorder::Recorder;
use crate::registry::{Answer, Registry};
use events::EventChannel;
use id::Id;
pub use id::Phase;

pub struct Cm {
    ids: BTreeMap<IdHandle, Id>,
    /// By adapter and communication id.
    connections: BTreeMap<(usize, CommId), IdHandle>,
    /// By node.
    bindings: BTreeMap<String, Bindings<IdHandle>>,
    ephemeral: Ephemeral,
    channels: BTreeMap<u32, EventChannel>,
    /// An epoll descriptor that is readable when a channel's full FIFO has room again.
    pub drained: OwnedFd,
    early: early::Early,
    last_channel: u32,
    last_request: u32,
    recorder: Recorder,
}

impl Cm {
    pub fn new(recorder: Recorder) -> io::Result<Self> {
        Ok(Self {
            ids: BTreeMap::new(),
            connections: BTreeMap::new(),
            bindings: BTreeMap::new(),
            ephemeral: Ephemeral::default(),
            channels: BTreeMap::new(),
            drained: epoll::create(epoll::CreateFlags::CLOEXEC)?,
            early: early::Early::default(),
            last_channel: 0,
            last_request: 0,
            recorder,
        })
    }

    pub fn ids(&self) -> impl Iterator<Item = (IdHandle, &Id)> {
        self.ids.iter().map(|(handle, id)| (*handle, id))
    }

    /// For handles that the daemon holds itself, or has checked.
    fn id(&mut self, handle: IdHandle) -> &mut Id {
        self.ids.get_mut(&handle).expect("the daemon's own handles are live")
    }

    fn insert(&mut self, handle: IdHandle, id: Id) {
        self.channels.entry(id.channel).and_modify(|channel| _ = channel.ids.insert(handle));
        self.ids.insert(handle, id);
    }

    fn remove(&mut self, handle: IdHandle) -> Option<Id> {
        let id = self.ids.remove(&handle)?;
        self.channels.entry(id.channel).and_modify(|channel| _ = channel.ids.remove(&handle));
        Some(id)
    }

    fn check_channel(&self, member: MemberId, channel: u32) -> Result<(), Failure> {
        match self.channels.get(&channel) {
            Some(channel) if channel.member == member => Ok(()),
            _ => Err(Failure::new(libc::EBADF, "the event channel does not exist")),
        }
    }

    fn notify(&mut self, cm_event: CmEvent) {
        if let Some(id) = self.ids.get(&cm_event.id) {
            let ends = || {
                [id.local, id.remote]
                    .iter()
                    .flatten()
                    .map(ToString::to_string)
                    .collect::<Vec<_>>()
                    .join(" to ")
            };
            self.recorder
                .note("cm", (Some(id.member), id.qpn), || (cm_event.kind.name().into(), ends()));
            if !cm_event.cause.is_empty() {
                self.recorder.note_error(id.member, id.qpn, &cm_event.cause);
            }
        }
        self.queue(cm_event);
    }

    fn queue(&mut self, cm_event: CmEvent) {
        let channel = self.ids.get(&cm_event.id).and_then(|id| self.channels.get_mut(&id.channel));
        if let Some(channel) = channel {
            channel.push(cm_event);
        }
    }

    fn withdraw(&mut self, handle: IdHandle, wanted: impl Fn(&CmEvent) -> bool) -> Vec<CmEvent> {
        let channel = self.ids.get(&handle).and_then(|id| self.channels.get_mut(&id.channel));
        channel.map(|channel| channel.withdraw(handle, wanted)).unwrap_or_default()
    }

    pub fn refill_channels(&mut self) {
        let mut ready = Vec::with_capacity(64);
        let at_once = Some(&rustix::time::Timespec::default());
        let _ = epoll::wait(&self.drained, rustix::buffer::spare_capacity(&mut ready), at_once);
        for event in ready {
            self.channels.entry(event.data.u64() as u32).and_modify(EventChannel::flush);
        }
    }

    /// Unread events move too, and with a listener's the ids of its requests.
    fn migrate(&mut self, handle: IdHandle, channel: u32) {
        let unread = self.withdraw(handle, |_| true);
        for moved in unread.iter().map(|cm_event| cm_event.id).chain([handle]) {
            if let Some(id) = self.remove(moved) {
                self.insert(moved, Id { channel, ..id });
            }
        }
        unread.into_iter().for_each(|cm_event| self.queue(cm_event));
    }
}

impl Registry {
    pub fn create_event_channel(&mut self, member: MemberId) -> Result<Answer, Failure> {
        let cm = &mut self.cm;
        let mut numbers = (1..).map(|step| cm.last_channel.wrapping_add(step));
        let number = numbers.find(|number| !cm.channels.contains_key(number)).unwrap_or_default();
        // Only the daemon writes to it, so it needs no name.
        let path = Location::channel_path(&self.home, number).with_extension("cm");
        let (fifo, reader) = open_fifo(&path)?;
        std::fs::remove_file(path)?;
        let flags = epoll::EventFlags::OUT | epoll::EventFlags::ET;
        epoll::add(&cm.drained, &fifo, epoll::EventData::new_u64(number.into()), flags)?;
        cm.last_channel = number;
        cm.channels.insert(number, EventChannel::new(member, fifo));
        Ok(Answer { reply: Reply::Handle(number), descriptors: vec![reader] })
    }

    /// Its ids go with it.
    pub fn destroy_event_channel(&mut self, member: MemberId, channel: u32) -> Result<(), Failure> {
        self.cm.check_channel(member, channel)?;
        let channel = self.cm.channels.remove(&channel);
        self.destroy_ids_of(channel);
        Ok(())
    }

    pub fn remove_ids_of(&mut self, member: MemberId) {
        let channels = &mut self.cm.channels;
        let own = channels.iter().filter(|(_, channel)| channel.member == member);
        let numbers: Vec<_> = own.map(|(number, _)| *number).collect();
        let own: Vec<_> = numbers.iter().filter_map(|number| channels.remove(number)).collect();
        self.destroy_ids_of(own);
        self.forget_vacated(member);
        self.run_managers();
    }

    fn destroy_ids_of(&mut self, channels: impl IntoIterator<Item = EventChannel>) {
        let handles = channels.into_iter().flat_map(|channel| channel.ids);
        handles.for_each(|handle| self.destroy_id(handle));
        self.run_managers();
    }

    fn destroy_id(&mut self, handle: IdHandle) {
        let unread = self.cm.withdraw(handle, |_| true);
        self.unbind(handle);
        let Some(id) = self.cm.remove(handle) else { return };
        self.note_vacated(&id);
        id.memberships.iter().for_each(|membership| self.end_membership(handle, *membership));
        if let Some((adapter, comm)) = id.connection() {
            self.cm.connections.remove(&(adapter, comm));
            let now = self.managers.now();
            self.manager(adapter).destroy(now, comm);
        }
        // Nobody else knows of the requests that a listener never read.
        for request in unread.into_iter().filter(|cm_event| cm_event.id != handle) {
            self.destroy_id(request.id);
        }
    }

    pub fn answer_id(
        &mut self,
        member: MemberId,
        (handle, new): (IdHandle, Option<NewId>),
        request: IdRequest,
    ) -> Result<Reply, Failure> {
        if let Some(new) =
            new.filter(|_| handle.is_of(member) && !self.cm.ids.contains_key(&handle))
        {
            self.cm.check_channel(member, new.channel)?;
            check_limit("rdma_cm ids", self.cm.ids.len(), limits::CM_IDS)?;
            self.cm.insert(handle, Id::new(member, new));
        }
        if self.cm.ids.get(&handle).is_none_or(|id| id.member != member) {
            return Err(Failure::new(libc::ENOENT, "the id does not exist"));
        }
        let outcome = self.carry_out(member, handle, request);
        self.run_managers();
        outcome
    }

    fn carry_out(
        &mut self,
        member: MemberId,
        handle: IdHandle,
        request: IdRequest,
    ) -> Result<Reply, Failure> {
        match request {
            IdRequest::Bind(place) => {
                self.bind(handle, place)?;
                return Ok(Reply::Route(self.route_of(handle)));
            }
            IdRequest::Listen { interfaces } => {
                self.listen(handle, interfaces)?;
                return Ok(Reply::Route(self.route_of(handle)));
            }
            IdRequest::Transition(state) => {
                return self.transition(handle, state).map(Reply::Transition);
            }
            IdRequest::SetOption(option) => self.set_option(handle, option)?,
            IdRequest::ResolveAddress { source, destination } => {
                self.resolve_address(handle, source, destination)?;
            }
            IdRequest::ResolveRoute(chosen) => self.resolve_route(handle, chosen)?,
            IdRequest::CreateQp(request) => {
                return self.create_qp_for(handle, request).map(Reply::Handle);
            }
            IdRequest::Connect(conn_param) => {
                self.connect(handle, &conn_param).map(|()| self.provoke_connection(handle))?
            }
            IdRequest::Accept { conn_param, qp } => {
                self.accept(handle, &conn_param, qp).map(|()| self.provoke_connection(handle))?
            }
            IdRequest::Establish { qp } => self.send_ready_to_use(handle, qp)?,
            IdRequest::Reject { reason, private_data } => {
                self.reject(handle, reason, &private_data)?;
            }
            IdRequest::NotifyEstablished => self.notify_established(handle)?,
            IdRequest::Disconnect { qp } => self.disconnect(handle, qp)?,
            IdRequest::Join { membership, group } => self.join_group(handle, membership, group)?,
            IdRequest::Leave { membership } => self.leave_group(handle, membership),
            IdRequest::Migrate { channel } => {
                self.cm.check_channel(member, channel)?;
                self.cm.migrate(handle, channel);
            }
            IdRequest::Post { kind, status, argument } => {
                let detail = Detail::Argument(argument);
                self.cm.notify(CmEvent { status, detail, ..CmEvent::new(handle, kind) });
            }
            IdRequest::Destroy => self.destroy_id(handle),
        }
        Ok(Reply::Done)
    }

    /// An event that also brings the id's route up to date.
    fn event_with_route(&self, handle: IdHandle, kind: CmEventKind) -> CmEvent {
        CmEvent { route: Some(self.route_of(handle)), ..CmEvent::new(handle, kind) }
    }
}
