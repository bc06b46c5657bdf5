//! Each node's port spaces: who is bound to which port, and who listens.

use std::collections::BTreeMap;
use std::net::IpAddr;

use softib_adapter::fabric::MemberId;
use softib_control::{Failure, IdHandle};
use softib_management::{BindError, Binding, Bindings, Ephemeral};
use softib_wire::{Endpoint, Host, PortSpace};

use super::id::{Id, Phase};
use crate::clock::Chance;
use crate::ports::Subnet;

/// The ports that ids have taken.
pub struct PortSpaces {
    /// By node.
    bindings: BTreeMap<String, Bindings<IdHandle>>,
    ephemeral: Ephemeral,
    /// By node, the ports on which a living process has stopped listening.
    vacated: BTreeMap<(String, PortSpace, u16), MemberId>,
    chance: Chance,
}

impl PortSpaces {
    pub fn new(chance: Chance) -> Self {
        Self {
            bindings: BTreeMap::new(),
            ephemeral: Ephemeral::default(),
            vacated: BTreeMap::new(),
            chance,
        }
    }

    /// Binds an id to the port of `at`, or to a free one if that is 0, and gives the port.
    pub fn take(
        &mut self,
        subnet: &Subnet,
        node: &str,
        (owner, id): (IdHandle, &Id),
        at: Endpoint,
        listening: bool,
    ) -> Result<u16, Failure> {
        let Endpoint { host, port } = at;
        let family_only = id.family_only.unwrap_or(!matches!(host, Host::Ip(IpAddr::V6(_))));
        let binding = Binding { owner, host, reusable: id.reusable, family_only, listening };
        let port = if port == 0 { self.free_port(subnet, node, id.space)? } else { port };
        let taken = self.bindings.entry(node.to_owned()).or_default().bind(id.space, port, binding);
        // The errnos are Linux's.
        taken.map(|()| port).map_err(|error| match error {
            BindError::SameAddress(_) => Failure::new(libc::EADDRINUSE, format!("{at} is in use")),
            BindError::Overlap(_) => Failure::new(libc::EADDRNOTAVAIL, format!("{at} is in use")),
        })
    }

    /// Among the nodes that share the machine's addresses, only the port tells listeners apart.
    fn free_port(&mut self, subnet: &Subnet, own: &str, space: PortSpace) -> Result<u16, Failure> {
        let shares = |node: &str| subnet.address_of(node).is_none();
        let is_rival = |node: &str| node == own || (shares(own) && shares(node));
        let is_free = |port| {
            let mut nodes = self.bindings.iter();
            !nodes.any(|(node, bindings)| bindings.is_bound(space, port) && is_rival(node))
        };
        let port = self.ephemeral.choose(self.chance.draw(), is_free);
        port.ok_or_else(|| Failure::new(libc::EADDRNOTAVAIL, "every port is in use"))
    }

    /// Frees the port of an id that is destroyed.
    pub fn release(&mut self, node: &str, handle: IdHandle, id: &Id) {
        let Some(local) = id.local else { return };
        if id.bound.is_some()
            && let Some(bindings) = self.bindings.get_mut(node)
        {
            bindings.release(id.space, local.port, handle);
            if bindings.is_empty() {
                self.bindings.remove(node);
                self.ephemeral.return_to_usual_range();
            }
        }
        if id.phase == Phase::Listening {
            self.vacated.insert((node.to_owned(), id.space, local.port), id.member);
        }
    }

    /// Expects no more listeners from a member that has left.
    pub fn forget_vacated(&mut self, member: MemberId) {
        self.vacated.retain(|_, owner| *owner != member);
    }

    /// The nodes that have an id bound.
    pub fn nodes(&self) -> impl Iterator<Item = &str> {
        self.bindings.keys().map(String::as_str)
    }

    pub fn listener(&self, node: &str, space: PortSpace, at: Endpoint) -> Option<IdHandle> {
        self.bindings.get(node)?.listener(space, at)
    }

    /// Whether the port has a listener, for whatever address.
    pub fn is_served(&self, node: &str, space: PortSpace, port: u16) -> bool {
        self.bindings.get(node).is_some_and(|bindings| bindings.is_served(space, port))
    }

    /// Whether the port has no listener, but is likely to get one.
    pub fn expects_listener(&self, node: &str, space: PortSpace, port: u16) -> bool {
        match self.bindings.get(node).filter(|bindings| bindings.is_bound(space, port)) {
            Some(bindings) => !bindings.is_served(space, port),
            None => self.vacated.contains_key(&(node.to_owned(), space, port)),
        }
    }
}
