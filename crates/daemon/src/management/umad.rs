//! The ports that programs have open through libibumad, and the `issm` devices.

use std::collections::VecDeque;
use std::io::ErrorKind;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use rustc_hash::FxHashMap;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use softib_control::{AgentRequest, Failure, MadLabel, Reply, SubnetManager};
use softib_management::mad::{
    Address, Agent, AgentId, Claim, Completion, LONGEST_MESSAGE, MadEvent, Outcome, Outgoing,
    PortAddress, SendId,
};
use softib_subnet::Lane;
use softib_transport::Link;
use softib_wire::mad::{Header, class};
use softib_wire::{Gid, UNICAST_LIDS};

use super::{Managers, address_of};
use crate::answer::Answer;
use crate::handles::AdapterId;
use crate::ports::Subnet;

/// Beyond this many messages that a program has not read, further ones are lost.
const LONGEST_BACKLOG: usize = 1 << 16;
const FOR_EVER: Duration = Duration::from_secs(365 * 86_400);

/// Names an open port, in calls and to the event loop.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct MadPortId(pub u32);

impl MadPortId {
    /// The upper half of its token in the event loop.
    const TOKEN: u64 = 1 << 62;

    pub fn from_token(token: u64) -> Option<Self> {
        token.checked_sub(Self::TOKEN)?.try_into().ok().map(Self)
    }

    fn token(self) -> EventData {
        EventData::new_u64(Self::TOKEN + u64::from(self.0))
    }
}

/// What has come of reading from a port.
#[derive(PartialEq, Eq)]
pub enum Taken {
    /// No message was there.
    Nothing,
    /// A MAD, which its adapter's manager now has.
    Sent,
    /// The end of the `issm` device, which changes the network.
    ManagerLeft,
    /// Something that concerns nobody else.
    Other,
}

struct MadPort {
    adapter: AdapterId,
    socket: OwnedFd,
    /// It stands for the `issm` device, and carries nothing.
    is_sm: bool,
    agents: [Option<AgentId>; MadLabel::AGENTS],
    /// What the program gets back if the send fails.
    sends: FxHashMap<SendId, (MadLabel, [u8; Header::LENGTH])>,
    backlog: VecDeque<(MadLabel, Vec<u8>)>,
}

/// The ports that programs have open.
pub struct MadPorts {
    ports: FxHashMap<MadPortId, MadPort>,
    last_handle: u32,
    epoll: OwnedFd,
    scratch: Vec<u8>,
}

impl MadPorts {
    pub fn new(epoll: OwnedFd) -> Self {
        Self { ports: FxHashMap::default(), last_handle: 0, epoll, scratch: Vec::new() }
    }

    pub fn clear(&mut self) {
        self.ports.clear();
    }

    /// Opens a port for MADs.
    pub fn open(&mut self, adapter: AdapterId) -> Result<Answer, Failure> {
        self.add(adapter, false)
    }

    fn add(&mut self, adapter: AdapterId, is_sm: bool) -> Result<Answer, Failure> {
        let (socket, theirs) = rustix::net::socketpair(
            AddressFamily::UNIX,
            SocketType::SEQPACKET,
            SocketFlags::CLOEXEC,
            None,
        )?;
        rustix::io::ioctl_fionbio(&socket, true)?;
        self.last_handle = self.last_handle.wrapping_add(1);
        let handle = MadPortId(self.last_handle);
        epoll::add(&self.epoll, &socket, handle.token(), EventFlags::IN)?;
        let (agents, sends, backlog) = Default::default();
        self.ports.insert(handle, MadPort { adapter, socket, is_sm, agents, sends, backlog });
        Ok(Answer { reply: Reply::Handle(self.last_handle), descriptors: vec![theirs] })
    }

    fn get(&mut self, handle: MadPortId) -> Result<&mut MadPort, Failure> {
        self.ports.get_mut(&handle).ok_or_else(|| Failure::invalid("the port is not open"))
    }

    /// Passes a MAD, or the failure of a send, to the program that has its agent.
    pub fn deliver(&mut self, adapter: AdapterId, event: MadEvent) {
        let (MadEvent::Received { agent, .. } | MadEvent::Completed(Completion { agent, .. })) =
            event;
        let found = self.ports.iter_mut().filter(|(_, port)| port.adapter == adapter).find_map(
            |(handle, port)| {
                Some((*handle, port.agents.iter().position(|own| *own == Some(agent))?, port))
            },
        );
        let Some((handle, number, port)) = found else { return };
        match event {
            MadEvent::Received { from: Address { port: peer, qpn }, message, request, .. } => {
                let label = MadLabel { agent: number as u32, qpn, ..MadLabel::default() };
                let asked = request.and_then(|send| port.sends.get(&send)).map(|(own, _)| own.lid);
                let label = match peer {
                    PortAddress::Lid(lid) => MadLabel { lid: asked.unwrap_or(lid), ..label },
                    PortAddress::Gid(gid, _) => MadLabel { has_gid: 1, gid: gid.0, ..label },
                };
                self.give(handle, label, message);
            }
            MadEvent::Completed(Completion { send, outcome, .. }) => {
                if let (Some((label, header)), Outcome::TimedOut | Outcome::Aborted(_)) =
                    (port.sends.remove(&send), outcome)
                {
                    self.give(handle, MadLabel { status: libc::ETIMEDOUT, ..label }, header.into());
                }
            }
        }
    }

    fn give(&mut self, handle: MadPortId, label: MadLabel, message: Vec<u8>) {
        let Ok(port) = self.get(handle) else { return };
        if port.backlog.len() < LONGEST_BACKLOG {
            port.backlog.push_back((label, message));
        }
        if port.backlog.len() == 1 {
            self.flush(handle, false);
        }
    }

    /// `was_waiting` is whether the event loop looks out for room in the socket.
    fn flush(&mut self, handle: MadPortId, was_waiting: bool) {
        let Some(MadPort { socket, backlog, .. }) = self.ports.get_mut(&handle) else { return };
        while let Some((label, message)) = backlog.front()
            && !label
                .send(socket.as_fd(), message)
                .is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
        {
            backlog.pop_front();
        }
        if was_waiting == backlog.is_empty() {
            let flags = if was_waiting { EventFlags::IN } else { EventFlags::IN | EventFlags::OUT };
            let _ = epoll::modify(&self.epoll, socket, handle.token(), flags);
        }
    }

    pub fn handles(&self) -> Vec<MadPortId> {
        self.ports.keys().copied().collect()
    }

    /// The `issm` device that is open at this adapter.
    pub fn sm_at(&self, adapter: AdapterId) -> Option<MadPortId> {
        let (handle, _) =
            self.ports.iter().find(|(_, port)| port.is_sm && port.adapter == adapter)?;
        Some(*handle)
    }

    /// Opens the `issm` device, and stops the built-in subnet manager.
    pub fn claim_sm(&mut self, subnet: &mut Subnet, adapter: AdapterId) -> Result<Answer, Failure> {
        let end = subnet.adapters[adapter].end.ok_or(Errno::NOENT)?;
        if self.sm_at(adapter).is_some() {
            return Err(Failure::new(libc::EAGAIN, "another subnet manager runs at this port"));
        }
        let answer = self.add(adapter, true)?;
        subnet.topology.network.stop_manager();
        subnet.topology.network.set_is_sm(end, true);
        Ok(answer)
    }

    /// Gives the new agent's number.
    pub fn register_agent(
        &mut self,
        subnet: &Subnet,
        managers: &mut Managers,
        handle: MadPortId,
        request: AgentRequest,
    ) -> Result<u32, Failure> {
        let AgentRequest { class, class_version, oui, methods, rmpp } = request;
        let port = self.get(handle)?;
        let qpn = class::qpn(class);
        let Some(number) = port.agents.iter().position(Option::is_none) else {
            return Err(Failure::new(libc::ENOMEM, "the port has all the agents that it can"));
        };
        if qpn == 0 && subnet.link == Link::Roce {
            return Err(Failure::new(
                libc::EPROTONOSUPPORT,
                "a RoCE port has no subnet management",
            ));
        }
        let oui = class::VENDOR.contains(&class).then_some(oui);
        let claim = (methods != 0).then_some(Claim { class, class_version, oui, methods });
        let agent = managers.at(subnet, port.adapter).mads.register(Agent { qpn, claim, rmpp });
        port.agents[number] = Some(agent.map_err(|error| Failure::invalid(error.to_string()))?);
        Ok(number as u32)
    }

    pub fn unregister_agent(
        &mut self,
        subnet: &Subnet,
        managers: &mut Managers,
        handle: MadPortId,
        number: u32,
    ) -> Result<(), Failure> {
        let port = self.get(handle)?;
        let agent = port.agents.get_mut(number as usize).and_then(Option::take);
        port.sends.retain(|_, (label, _)| label.agent != number);
        let agent = agent.ok_or_else(|| Failure::invalid("the port has no such agent"))?;
        managers.at(subnet, port.adapter).mads.unregister(agent);
        Ok(())
    }

    /// Writes out what has waited for room in the port's socket.
    pub fn flush_backlog(&mut self, handle: MadPortId) {
        if self.ports.get(&handle).is_some_and(|port| !port.backlog.is_empty()) {
            self.flush(handle, true);
        }
    }

    /// Reads one message from a port's program.
    pub fn take_message(
        &mut self,
        subnet: &mut Subnet,
        managers: &mut Managers,
        handle: MadPortId,
    ) -> Taken {
        let Some(port) = self.ports.get(&handle) else { return Taken::Nothing };
        let mut long = Vec::new();
        self.scratch.resize(MadLabel::LONGEST_INLINE, 0);
        let received = MadLabel::receive(port.socket.as_fd(), &mut self.scratch, |_, length| {
            long.resize(length.min(LONGEST_MESSAGE), 0);
            long.get_mut(..length)
        });
        match received.map(|(label, message)| (label, message.to_vec())) {
            Ok((label, message)) => self.send(subnet, managers, handle, label, message),
            Err(error) if error.kind() == ErrorKind::WouldBlock => Taken::Nothing,
            // Its owner has left answers unread. What it sent before is still there.
            Err(error) if error.kind() == ErrorKind::ConnectionReset => Taken::Other,
            Err(_) => self.close(subnet, managers, handle),
        }
    }

    fn send(
        &mut self,
        subnet: &Subnet,
        managers: &mut Managers,
        handle: MadPortId,
        label: MadLabel,
        message: Vec<u8>,
    ) -> Taken {
        let Some(port) = self.ports.get_mut(&handle) else { return Taken::Other };
        let Some(&Some(agent)) = port.agents.get(label.agent as usize) else { return Taken::Other };
        let Some(&header) = message.first_chunk() else { return Taken::Other };
        let outgoing = Outgoing {
            to: Address { port: destination(subnet, port.adapter, &label), qpn: label.qpn },
            message,
            timeout: label.timeout_ms.try_into().map_or(FOR_EVER, Duration::from_millis),
            retries: label.retries,
        };
        match managers.at(subnet, port.adapter).mads.send(agent, outgoing) {
            Ok(send) => _ = port.sends.insert(send, (label, header)),
            Err(_) => self.give(handle, MadLabel { status: libc::EINVAL, ..label }, header.into()),
        }
        Taken::Sent
    }

    fn close(&mut self, subnet: &mut Subnet, managers: &mut Managers, handle: MadPortId) -> Taken {
        let Some(port) = self.ports.remove(&handle) else { return Taken::Other };
        for agent in port.agents.into_iter().flatten() {
            managers.at(subnet, port.adapter).mads.unregister(agent);
        }
        if port.is_sm
            && let Some(end) = subnet.adapters[port.adapter].end
        {
            let topology = &mut subnet.topology;
            topology.network.set_is_sm(end, false);
            if topology.manager == SubnetManager::Builtin
                && !self.ports.values().any(|other| other.is_sm)
            {
                topology.network.start_manager();
            }
            return Taken::ManagerLeft;
        }
        Taken::Other
    }
}

/// The port that a program's MAD is for.
fn destination(subnet: &Subnet, adapter: AdapterId, label: &MadLabel) -> PortAddress {
    let own = subnet.port(adapter);
    let gid = Gid(label.gid);
    match own.link {
        Link::Roce if own.gid_index(gid).is_some() => address_of(&own),
        Link::Roce => {
            let local = subnet.find(|port| port.gid_index(gid).is_some());
            local.map_or(PortAddress::Gid(gid, 0), |local| address_of(&subnet.port(local)))
        }
        _ => PortAddress::Lid(first_lid(subnet, adapter, label.lid)),
    }
}

/// The first LID of the port that `lid` leads to. Programs answer from that one, whichever was asked for.
fn first_lid(subnet: &Subnet, adapter: AdapterId, lid: u16) -> u16 {
    let network = &subnet.topology.network;
    if UNICAST_LIDS.contains(&lid)
        && let Some(from) = subnet.adapters[adapter].end
        && let Ok(at) = network.route(from, lid, Lane::Management)
    {
        return network.lid_of(at);
    }
    lid
}
