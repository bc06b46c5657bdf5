//! The port numbers of one host, in each of rdma_cm's port spaces.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::ops::RangeInclusive;

use softib_wire::{Endpoint, Host, PortSpace};

/// Linux's default range, and what is tried once that is full.
const EPHEMERAL: [RangeInclusive<u16>; 3] = [32_768..=60_999, 61_000..=65_535, 1024..=32_767];

/// One id's hold on a port number.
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

/// Why a port is taken, and by whom.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BindError<Owner> {
    SameAddress(Owner),
    /// One of the two is a wildcard.
    Overlap(Owner),
}

/// The port numbers that are bound on one host.
pub struct Bindings<Owner> {
    ports: BTreeMap<(PortSpace, u16), Vec<Binding<Owner>>>,
}

/// Chooses the ports for port 0.
#[derive(Default)]
pub struct Ephemeral {
    /// It is the last choice of the next search, which starts in its range.
    last: u16,
}

impl Ephemeral {
    /// The search starts where `random` says. If hosts gave out the same ports, a request that went
    /// to the wrong one would find a listener.
    pub fn choose(&mut self, random: u32, is_free: impl Fn(u16) -> bool) -> Option<u16> {
        let last = self.last;
        let in_turn = |range: RangeInclusive<u16>| {
            let first = range.start() + (random % range.len() as u32) as u16;
            let others = (first..=*range.end()).chain(*range.start()..first);
            others.filter(move |port| *port != last).chain(range.contains(&last).then_some(last))
        };
        // Once the usual range is full, looking through it each time would take too long.
        let current = EPHEMERAL.iter().position(|range| range.contains(&last)).unwrap_or(0);
        let ranges = EPHEMERAL.into_iter().cycle().skip(current).take(EPHEMERAL.len());
        self.last = ranges.flat_map(in_turn).find(|port| is_free(*port))?;
        Some(self.last)
    }

    /// Starts the search for free ports afresh, when the usual range may have room again.
    pub fn return_to_usual_range(&mut self) {
        if !EPHEMERAL[0].contains(&self.last) {
            self.last = 0;
        }
    }
}

impl<Owner> Default for Bindings<Owner> {
    fn default() -> Self {
        Self { ports: BTreeMap::new() }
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
    /// An owner that has the port already has its binding replaced.
    pub fn bind(
        &mut self,
        space: PortSpace,
        port: u16,
        binding: Binding<Owner>,
    ) -> Result<(), BindError<Owner>> {
        let sharers = self.ports.entry((space, port)).or_default();
        if let Some(conflict) = sharers.iter().find_map(|other| binding.conflict(other)) {
            return Err(conflict);
        }
        sharers.retain(|other| other.owner != binding.owner);
        sharers.push(binding);
        Ok(())
    }

    pub fn is_bound(&self, space: PortSpace, port: u16) -> bool {
        self.ports.contains_key(&(space, port))
    }

    /// Ends `owner`'s hold on a port.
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
        let mut ephemeral = Ephemeral::default();
        let mut taken = vec![false; 1 << 16];
        let mut ports = Vec::new();
        while let Some(port) =
            ephemeral.choose(ports.len() as u32 * 7919, |port| !taken[usize::from(port)])
        {
            taken[usize::from(port)] = true;
            ports.push(port);
        }
        assert!(ports[..28_232].iter().all(|port| EPHEMERAL[0].contains(port)));
        assert_eq!(ephemeral.choose(0, |port| port == 2000), Some(2000));
        ephemeral.return_to_usual_range();
        assert_eq!(ephemeral.choose(0, |_| true), Some(ports[0]));
        ports.sort_unstable();
        assert!(ports.into_iter().eq(1024..=u16::MAX));
    }

    #[test]
    fn chance_chooses_the_port_but_not_the_same_twice() {
        let mut ephemeral = Ephemeral::default();
        let ports = [500, 28_232 + 7, 7].map(|random| ephemeral.choose(random, |_| true));
        assert_eq!(ports, [33_268, 32_775, 32_776].map(Some));
        assert_eq!(ephemeral.choose(7, |port| port == 32_776), Some(32_776));
    }
}
