//! The ports that programs have open through libibumad, and the `issm` devices.

use std::collections::VecDeque;
use std::io::ErrorKind;
use std::ops::Range;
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

use crate::management::address_of;
use crate::registry::{Answer, Registry};

/// Of the event loop. The lower half is the port's handle.
pub const TOKENS: Range<u64> = 1 << 62..(1 << 62) + (1 << 32);
/// Beyond this many messages that a program has not read, further ones are lost.
const LONGEST_BACKLOG: usize = 1 << 16;
const MESSAGES_PER_TURN: usize = 64;
const FOR_EVER: Duration = Duration::from_secs(365 * 86_400);

struct MadPort {
    adapter: usize,
    socket: OwnedFd,
    /// It stands for the `issm` device, and carries nothing.
    is_sm: bool,
    agents: [Option<AgentId>; MadLabel::AGENTS],
    /// What the program gets back if the send fails.
    sends: FxHashMap<SendId, (MadLabel, [u8; Header::LENGTH])>,
    backlog: VecDeque<(MadLabel, Vec<u8>)>,
}

pub struct MadPorts {
    ports: FxHashMap<u32, MadPort>,
    last_handle: u32,
    epoll: OwnedFd,
    scratch: Vec<u8>,
}

fn token(handle: u32) -> EventData {
    EventData::new_u64(TOKENS.start + u64::from(handle))
}

impl MadPorts {
    pub fn new(epoll: OwnedFd) -> Self {
        Self { ports: FxHashMap::default(), last_handle: 0, epoll, scratch: Vec::new() }
    }

    pub fn clear(&mut self) {
        self.ports.clear();
    }

    fn open(&mut self, adapter: usize, is_sm: bool) -> Result<Answer, Failure> {
        let (socket, theirs) = rustix::net::socketpair(
            AddressFamily::UNIX,
            SocketType::SEQPACKET,
            SocketFlags::CLOEXEC,
            None,
        )?;
        rustix::io::ioctl_fionbio(&socket, true)?;
        self.last_handle = self.last_handle.wrapping_add(1);
        epoll::add(&self.epoll, &socket, token(self.last_handle), EventFlags::IN)?;
        let (agents, sends, backlog) = Default::default();
        self.ports
            .insert(self.last_handle, MadPort { adapter, socket, is_sm, agents, sends, backlog });
        Ok(Answer { reply: Reply::Handle(self.last_handle), descriptors: vec![theirs] })
    }

    fn get(&mut self, handle: u32) -> Result<&mut MadPort, Failure> {
        self.ports.get_mut(&handle).ok_or_else(|| Failure::invalid("the port is not open"))
    }

    pub fn deliver(&mut self, adapter: usize, event: MadEvent) {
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

    fn give(&mut self, handle: u32, label: MadLabel, message: Vec<u8>) {
        let Ok(port) = self.get(handle) else { return };
        if port.backlog.len() < LONGEST_BACKLOG {
            port.backlog.push_back((label, message));
        }
        if port.backlog.len() == 1 {
            self.flush(handle, false);
        }
    }

    /// `was_waiting` is whether the event loop looks out for room in the socket.
    fn flush(&mut self, handle: u32, was_waiting: bool) {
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
            let _ = epoll::modify(&self.epoll, socket, token(handle), flags);
        }
    }
}

impl Registry {
    pub fn open_mad_port(&mut self, adapter: usize) -> Result<Answer, Failure> {
        self.mad_ports.open(adapter, false)
    }

    pub fn claim_sm(&mut self, adapter: usize) -> Result<Answer, Failure> {
        let end = self.subnet.adapters[adapter].end.ok_or(Errno::NOENT)?;
        let holder = |ports: &MadPorts| {
            ports
                .ports
                .iter()
                .find(|(_, port)| port.is_sm && port.adapter == adapter)
                .map(|(handle, _)| *handle)
        };
        // It may have closed the device just now.
        holder(&self.mad_ports).into_iter().for_each(|handle| self.serve_mad_port(handle));
        if holder(&self.mad_ports).is_some() {
            return Err(Failure::new(libc::EAGAIN, "another subnet manager runs at this port"));
        }
        let (answer, network) =
            (self.mad_ports.open(adapter, true)?, &mut self.subnet.topology.network);
        network.stop_manager();
        network.set_is_sm(end, true);
        self.follow_network();
        Ok(answer)
    }

    pub fn register_agent(&mut self, handle: u32, request: AgentRequest) -> Result<u32, Failure> {
        let AgentRequest { class, class_version, oui, methods, rmpp } = request;
        // A port that was closed just now has given its methods up.
        let others: Vec<_> =
            self.mad_ports.ports.keys().copied().filter(|_| methods != 0).collect();
        others.into_iter().for_each(|other| self.serve_mad_port(other));
        let (port, qpn) = (self.mad_ports.get(handle)?, class::qpn(class));
        let (adapter, free) = (port.adapter, port.agents.iter().position(Option::is_none));
        let number = free
            .ok_or_else(|| Failure::new(libc::ENOMEM, "the port has all the agents that it can"))?;
        if qpn == 0 && self.subnet.link == Link::Roce {
            return Err(Failure::new(
                libc::EPROTONOSUPPORT,
                "a RoCE port has no subnet management",
            ));
        }
        let oui = class::VENDOR.contains(&class).then_some(oui);
        let claim = (methods != 0).then_some(Claim { class, class_version, oui, methods });
        let agent = self.manager(adapter).mads.register(Agent { qpn, claim, rmpp });
        let agent = agent.map_err(|error| Failure::invalid(error.to_string()))?;
        self.mad_ports.get(handle)?.agents[number] = Some(agent);
        Ok(number as u32)
    }

    pub fn unregister_agent(&mut self, handle: u32, number: u32) -> Result<(), Failure> {
        while self.take_message(handle) {}
        let port = self.mad_ports.get(handle)?;
        let (adapter, agent) =
            (port.adapter, port.agents.get_mut(number as usize).and_then(Option::take));
        port.sends.retain(|_, (label, _)| label.agent != number);
        let agent = agent.ok_or_else(|| Failure::invalid("the port has no such agent"))?;
        self.manager(adapter).mads.unregister(agent);
        Ok(())
    }

    pub fn serve_mad_port(&mut self, handle: u32) {
        if self.mad_ports.get(handle).is_ok_and(|port| !port.backlog.is_empty()) {
            self.mad_ports.flush(handle, true);
        }
        (0..MESSAGES_PER_TURN).take_while(|_| self.take_message(handle)).for_each(drop);
    }

    /// False if there is none.
    fn take_message(&mut self, handle: u32) -> bool {
        let MadPorts { ports, scratch, .. } = &mut self.mad_ports;
        let Some(port) = ports.get(&handle) else { return false };
        let mut long = Vec::new();
        scratch.resize(MadLabel::LONGEST_INLINE, 0);
        let received = MadLabel::receive(port.socket.as_fd(), scratch, |_, length| {
            long.resize(length.min(LONGEST_MESSAGE), 0);
            long.get_mut(..length)
        });
        match received.map(|(label, message)| (label, message.to_vec())) {
            Ok((label, message)) => self.send_mad_of(handle, label, message),
            Err(error) if error.kind() == ErrorKind::WouldBlock => return false,
            // Its owner has left answers unread. What it sent before is still there.
            Err(error) if error.kind() == ErrorKind::ConnectionReset => {}
            Err(_) => self.close_mad_port(handle),
        }
        true
    }

    fn send_mad_of(&mut self, handle: u32, label: MadLabel, message: Vec<u8>) {
        let Ok(port) = self.mad_ports.get(handle) else { return };
        let (adapter, agent) =
            (port.adapter, port.agents.get(label.agent as usize).copied().flatten());
        let (Some(agent), Some(header)) = (agent, message.first_chunk().copied()) else { return };
        let (own, gid) = (self.subnet.port(adapter), Gid(label.gid));
        let peer = match own.link {
            Link::Roce if own.gid_index(gid).is_some() => address_of(&own),
            Link::Roce => {
                let local = self.subnet.find(|port| port.gid_index(gid).is_some());
                local.map_or(PortAddress::Gid(gid, 0), |local| address_of(&self.subnet.port(local)))
            }
            _ => PortAddress::Lid(self.first_lid(adapter, label.lid)),
        };
        let outgoing = Outgoing {
            to: Address { port: peer, qpn: label.qpn },
            message,
            timeout: label.timeout_ms.try_into().map_or(FOR_EVER, Duration::from_millis),
            retries: label.retries,
        };
        match (self.manager(adapter).mads.send(agent, outgoing), self.mad_ports.get(handle)) {
            (Ok(send), Ok(port)) => _ = port.sends.insert(send, (label, header)),
            _ => self.mad_ports.give(
                handle,
                MadLabel { status: libc::EINVAL, ..label },
                header.into(),
            ),
        }
        self.run_managers();
    }

    /// Of the port that `lid` leads to. Programs answer from that one, whichever was asked for.
    fn first_lid(&self, adapter: usize, lid: u16) -> u16 {
        let network = &self.subnet.topology.network;
        let from = self.subnet.adapters[adapter].end.filter(|_| UNICAST_LIDS.contains(&lid));
        from.and_then(|from| network.route(from, lid, Lane::Management).ok())
            .map_or(lid, |at| network.lid_of(at))
    }

    fn close_mad_port(&mut self, handle: u32) {
        let Some(port) = self.mad_ports.ports.remove(&handle) else { return };
        for agent in port.agents.into_iter().flatten() {
            self.manager(port.adapter).mads.unregister(agent);
        }
        if let Some(end) = self.subnet.adapters[port.adapter].end.filter(|_| port.is_sm) {
            let topology = &mut self.subnet.topology;
            topology.network.set_is_sm(end, false);
            if topology.manager == SubnetManager::Builtin
                && !self.mad_ports.ports.values().any(|other| other.is_sm)
            {
                topology.network.start_manager();
            }
            self.follow_network();
        }
    }
}
