//! The port numbers of one host, in each of rdma_cm's port spaces.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::ops::RangeInclusive;

use softib_wire::{Endpoint, Host, PortSpace};

/// Linux's default range, and what is tried once that is full.
const EPHEMERAL: [RangeInclusive<u16>; 3] = [32_768..=60_999, 61_000..=65_535, 1024..=32_767];

#[derive(Clone, Copy, Debug)]
pub struct Binding<Owner> {
    pub owner: Owner,
    pub host: Host,
    /// It may share its address with others that say so, unless it listens.
    pub reusable: bool,
    /// A wildcard stands for addresses of its own family only.
    pub family_only: bool,
    pub listening: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BindError<Owner> {
    SameAddress(Owner),
    /// One of the two is a wildcard.
    Overlap(Owner),
    NoPortLeft,
}

pub struct Bindings<Owner> {
    ports: BTreeMap<(PortSpace, u16), Vec<Binding<Owner>>>,
    /// The search for a free port goes on from here, so that none is reused soon.
    last_ephemeral: u16,
}

impl<Owner> Default for Bindings<Owner> {
    fn default() -> Self {
        Self { ports: BTreeMap::new(), last_ephemeral: 0 }
    }
}

impl<Owner: Copy + PartialEq> Binding<Owner> {
    fn conflict(&self, other: &Self) -> Option<BindError<Owner>> {
        let shares = |binding: &Self| binding.reusable && !binding.listening;
        let apart = self.family_only && other.family_only && !self.host.has_family_of(other.host);
        if self.owner == other.owner || (shares(self) && shares(other)) || apart {
            None
        } else if self.host.is_wildcard() || other.host.is_wildcard() {
            Some(BindError::Overlap(other.owner))
        } else {
            (self.host.canonical() == other.host.canonical())
                .then_some(BindError::SameAddress(other.owner))
        }
    }

    fn accepts(&self, host: Host) -> bool {
        let dual_stack = !self.family_only
            && matches!((self.host, host), (Host::Ip(IpAddr::V6(_)), Host::Ip(_)));
        match self.host.is_wildcard() {
            true => self.host.has_family_of(host) || dual_stack,
            false => self.host.canonical() == host.canonical(),
        }
    }
}

impl<Owner: Copy + PartialEq> Bindings<Owner> {
    /// Port 0 takes a free one. An owner that has the port already has its binding replaced.
    pub fn bind(
        &mut self,
        space: PortSpace,
        port: u16,
        binding: Binding<Owner>,
    ) -> Result<u16, BindError<Owner>> {
        let port = if port == 0 { self.free_port(space)? } else { port };
        let sharers = self.ports.entry((space, port)).or_default();
        if let Some(conflict) = sharers.iter().find_map(|other| binding.conflict(other)) {
            return Err(conflict);
        }
        sharers.retain(|other| other.owner != binding.owner);
        sharers.push(binding);
        Ok(port)
    }

    fn free_port(&mut self, space: PortSpace) -> Result<u16, BindError<Owner>> {
        let last = self.last_ephemeral;
        let from_last = |range: RangeInclusive<u16>| {
            let turn = if range.contains(&last) { last } else { *range.start() };
            (turn..=*range.end()).skip(1).chain(*range.start()..=turn)
        };
        // Once the usual range is full, looking through it each time would take too long.
        let current = EPHEMERAL.iter().position(|range| range.contains(&last)).unwrap_or(0);
        let ranges = EPHEMERAL.into_iter().cycle().skip(current).take(EPHEMERAL.len());
        let free =
            ranges.flat_map(from_last).find(|port| !self.ports.contains_key(&(space, *port)));
        self.last_ephemeral = free.ok_or(BindError::NoPortLeft)?;
        Ok(self.last_ephemeral)
    }

    pub fn release(&mut self, space: PortSpace, port: u16, owner: Owner) {
        if let Some(sharers) = self.ports.get_mut(&(space, port)) {
            sharers.retain(|binding| binding.owner != owner);
            if sharers.is_empty() {
                self.ports.remove(&(space, port));
            }
        }
    }

    /// Who takes requests for `endpoint`.
    pub fn listener(&self, space: PortSpace, endpoint: Endpoint) -> Option<Owner> {
        let mut sharers = self.ports.get(&(space, endpoint.port))?.iter();
        sharers.find(|binding| binding.listening && binding.accepts(endpoint.host)).map(|b| b.owner)
    }

    /// Whether anyone listens on the port, at whatever address.
    pub fn is_served(&self, space: PortSpace, port: u16) -> bool {
        self.ports.get(&(space, port)).into_iter().flatten().any(|binding| binding.listening)
    }

    pub fn is_empty(&self) -> bool {
        self.ports.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_unprivileged_port_is_given_out_once() {
        let host = Host::Ip([127, 0, 0, 1].into());
        let binding =
            |owner| Binding { owner, host, reusable: false, family_only: true, listening: false };
        let mut bindings = Bindings::default();
        let mut ports: Vec<_> = (0..)
            .map_while(|owner| bindings.bind(PortSpace::Tcp, 0, binding(owner)).ok())
            .collect();
        assert!(ports[..28_232].iter().all(|port| EPHEMERAL[0].contains(port)));
        assert!(bindings.bind(PortSpace::Udp, 0, binding(0)).is_ok());
        bindings.release(PortSpace::Tcp, ports[7], 7);
        assert_eq!(bindings.bind(PortSpace::Tcp, 0, binding(7)), Ok(ports[7]));
        ports.sort_unstable();
        assert!(ports.into_iter().eq(1024..=u16::MAX));
    }
}
