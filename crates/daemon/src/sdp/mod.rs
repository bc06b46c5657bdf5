//! SDP: the daemon pairs sockets through the communication manager, and frees what is closed. It has
//! a part in a connection's traffic only if that takes the packet link.

mod bridge;
mod bridging;
mod handshake;
mod namespace;
mod report;
mod status;
mod sweep;

use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;

use rustc_hash::FxHashMap;
use rustix::event::EventfdFlags;
use softib_adapter::control::{Failure, Reply, SdpCall, SdpRequest};
use softib_management::cm::CommId;
use softib_sdp_link::{EndId, EndState, Totals};

use crate::registry::{Answer, Registry};
use bridge::Bridge;
use handshake::Exchange;
use namespace::Namespace;

pub struct Sdp {
    /// By the inode of the network namespace, within which addresses and ports name a connection.
    namespaces: BTreeMap<u64, Namespace>,
    pub doorbell: OwnedFd,
    exchange: Option<Exchange>,
    last_qpn: u32,
    /// By QP number.
    bridges: FxHashMap<u32, Box<Bridge>>,
    bridges_by_cm: FxHashMap<(usize, CommId), u32>,
    /// The one that the daemon's UDP sockets are in.
    own_namespace: u64,
    /// Of the links that are gone, and of all at the last reset.
    ended: Totals,
    at_reset: Totals,
    is_tracing: bool,
    /// Of the namespaces that are gone.
    old_events: Vec<softib_sdp_link::Event>,
}

impl Sdp {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            namespaces: BTreeMap::new(),
            doorbell: rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
            exchange: None,
            last_qpn: 0,
            bridges: FxHashMap::default(),
            bridges_by_cm: FxHashMap::default(),
            own_namespace: rustix::fs::stat("/proc/self/ns/net")
                .map_or(0, |namespace| namespace.st_ino),
            ended: Totals::default(),
            at_reset: Totals::default(),
            is_tracing: false,
            old_events: Vec::new(),
        })
    }

    fn namespace(&mut self, key: u64) -> &mut Namespace {
        self.namespaces.get_mut(&key).expect("the daemon's own keys are live")
    }

    pub fn bridge_count(&self) -> usize {
        self.bridges.len()
    }

    pub fn bridges_of(&self, node: &str) -> usize {
        self.bridges.values().filter(|bridge| bridge.node == node).count()
    }

    /// Whether a socket may still need the daemon, although its process has no connection to it.
    pub fn has_sockets(&self) -> bool {
        self.namespaces.values().any(|namespace| !namespace.links.is_empty())
    }
}

impl Registry {
    /// `sender` is a socket of the caller's network namespace.
    pub fn attach_sdp(&mut self, key: u64, sender: OwnedFd) -> Result<Answer, Failure> {
        if !self.sdp.namespaces.contains_key(&key) {
            let namespace = Namespace::new(sender, self.sdp.doorbell.try_clone()?)?;
            namespace.region.tables.trace.switch(self.sdp.is_tracing);
            self.sdp.namespaces.insert(key, namespace);
        }
        let doorbell = self.sdp.doorbell.try_clone()?;
        let namespace = self.sdp.namespace(key);
        let descriptors = namespace.descriptors(doorbell)?;
        Ok(Answer { reply: Reply::Count(namespace.region.nonce), descriptors })
    }

    /// The key of the namespace that a call is about.
    pub fn sdp_namespace(&self, call: &SdpCall) -> Result<u64, Failure> {
        let found =
            self.sdp.namespaces.iter().find(|(_, namespace)| namespace.region.nonce == call.region);
        found
            .map(|(key, _)| *key)
            .ok_or_else(|| Failure::new(libc::EIO, "the fabric has been restarted"))
    }

    pub fn add_sdp_client(&mut self, key: u64, pid: i32, node: &str) {
        self.sdp.namespace(key).clients.push(pid);
        self.socket_users.push(node.to_owned());
    }

    pub fn remove_sdp_client(&mut self, key: u64, pid: i32, node: &str) {
        let clients = &mut self.sdp.namespace(key).clients;
        clients.iter().position(|client| *client == pid).map(|index| clients.swap_remove(index));
        self.release_node(node);
        self.plan_sdp_sweep();
    }

    fn release_node(&mut self, node: &str) {
        let nodes = &mut self.socket_users;
        nodes.iter().rposition(|used| used == node).map(|index| nodes.swap_remove(index));
        self.plan_closing_sockets();
    }

    pub fn answer_sdp(&mut self, key: u64, call: SdpCall) -> Result<Reply, Failure> {
        let node = softib_adapter::control::check_name(&call.node).map_err(Failure::invalid)?;
        let device = self.subnet.devices_of(&node, call.device.as_slice())?.swap_remove(0);
        let adapter = (node, device);
        // A Hello from another host needs an adapter to arrive at.
        self.adapter(&adapter.0, &adapter.1)?;
        let namespace = self.sdp.namespace(key);
        match call.request {
            SdpRequest::Offer { end } => self.offer_sdp(key, end.into(), adapter)?,
            SdpRequest::Listen { end, dual_stack } => {
                namespace.listen(end.into(), dual_stack, adapter)?
            }
            SdpRequest::FindListener { address, anywhere } => {
                let source = anywhere
                    .then(|| self.source_towards(key, &adapter, address))
                    .transpose()?
                    .flatten();
                let here = || self.sdp.namespace(key).listener(address).map(|_| Reply::Done);
                return source.map_or_else(here, |source| Ok(Reply::Source(source)));
            }
            SdpRequest::Connect { end } => self.connect_sdp(key, end.into(), adapter)?,
            SdpRequest::Find { inode } => {
                let is_needed = |id: &EndId| {
                    let end = namespace.region.handle(*id).map(|handle| handle.end);
                    end.is_some_and(|end| {
                        end.state() == EndState::Linked && !end.has(softib_sdp_link::flag::NATIVE)
                    })
                };
                let found = namespace
                    .open_sockets()?
                    .into_iter()
                    .find(|(id, its)| *its == inode && is_needed(id));
                return Ok(found.map_or(Reply::Done, |(id, _)| Reply::Count(id.into())));
            }
        }
        Ok(Reply::Done)
    }
}
