//! Finding the adapter, or the other host, behind an address.
//!
//! An address from `--addr` leads to its node. The machine's own addresses are shared by the nodes
//! that have none, and lead to whichever of those listens.

use std::net::{Ipv4Addr, Ipv6Addr};

use softib_control::{Failure, Place};
use softib_transport::same_partition;
use softib_wire::{Gid, Host};

use super::id::{Id, Target};
use super::ids::Ids;
use super::spaces::PortSpaces;
use crate::handles::AdapterId;
use crate::members::Members;
use crate::ports::Subnet;

/// What decides where an address leads.
pub struct Locator<'a> {
    pub ids: &'a Ids,
    pub spaces: &'a PortSpaces,
    pub subnet: &'a Subnet,
    pub members: &'a Members,
}

impl Locator<'_> {
    /// The adapter that an id gets by binding to `place`.
    pub fn adapter_at(&self, id: &Id, place: Place) -> Result<Option<AdapterId>, Failure> {
        let host = place.endpoint.host;
        let adapters = &self.members[&id.member].adapters;
        let own = self.subnet.address_of(id.node(self.members));
        let foreign =
            || Failure::new(libc::EADDRNOTAVAIL, format!("this node does not have {host}"));
        match host.canonical() {
            Host::Ip(address) if own == Some(address) => Ok(Some(adapters[0])),
            // libfabric takes a loopback that has a device for the address to give to its peers.
            _ if host.is_wildcard() || host.is_loopback() => Ok(None),
            Host::Gid(gid) => {
                let has_it =
                    |adapter: &&AdapterId| self.subnet.port(**adapter).gid_index(gid).is_some();
                adapters.iter().find(has_it).map(|adapter| Some(*adapter)).ok_or_else(foreign)
            }
            Host::Ip(_) if !place.is_local => Err(foreign()),
            Host::Ip(_) => match own.filter(|own| !own.is_loopback()) {
                // Other hosts could not reach it there, and may have that address themselves.
                Some(own) if self.subnet.port(adapters[0]).is_networked => Err(Failure::new(
                    libc::ENODEV,
                    format!("{host} has no RDMA device: this node's is at its --addr, {own}"),
                )),
                _ => Ok(Some(adapters[0])),
            },
        }
    }

    /// Where a request from `id` on adapter `own` has to go to.
    pub fn locate(&self, id: &Id, own: AdapterId, destination: Place) -> Option<Target> {
        let here = self.locate_adapter(id, own, destination);
        let address = match destination.endpoint.host.canonical() {
            Host::Ip(address) => address,
            Host::Gid(gid) => gid.to_ip(),
        };
        // Another of this machine's addresses may be another fabric's.
        let is_served = |adapter: &AdapterId| {
            self.spaces
                .listener(&self.subnet.adapters[*adapter].node, id.space, destination.endpoint)
                .is_some()
        };
        let is_remote = !here.as_ref().is_some_and(is_served)
            && self.subnet.has_route(&self.subnet.port(own), address);
        if is_remote { Some(Target::Host(address)) } else { here.map(Target::Adapter) }
    }

    fn locate_adapter(&self, id: &Id, own: AdapterId, destination: Place) -> Option<AdapterId> {
        let Place { endpoint, is_local } = destination;
        let own_node = id.node(self.members);
        let address = match endpoint.host.canonical() {
            host if host.is_multicast() => return Some(own),
            Host::Ip(address) => address,
            host @ Host::Gid(gid) => {
                let is_own = host.is_loopback() || self.subnet.port(own).gid_index(gid).is_some();
                return is_own
                    .then_some(own)
                    .or(self.subnet.find(|port| port.gid_index(gid).is_some()));
            }
        };
        let listening =
            |node: &str| Some(&self.ids[self.spaces.listener(node, id.space, endpoint)?]);
        let adapter_of = |listener: &Id| {
            let adapters = &self.members[&listener.member].adapters;
            listener.adapter.unwrap_or(if adapters.contains(&own) { own } else { adapters[0] })
        };
        if let Some(node) = self.subnet.node_with(address) {
            return listening(node).map(adapter_of).or(self.subnet.first_adapter_of(node));
        }
        // A node with an address is a host of its own, with a loopback of its own.
        let isolated = address.is_loopback() && self.subnet.address_of(own_node).is_some();
        let shares = |node: &&str| !isolated && self.subnet.address_of(node).is_none();
        let sharers = self.spaces.nodes().filter(shares);
        let mut listeners = [own_node].into_iter().chain(sharers).filter_map(listening);
        let listener =
            listeners.find(|listener| is_local || listener.interfaces.contains(&address));
        let expects = |node: &str| self.spaces.expects_listener(node, id.space, endpoint.port);
        let likeliest = || {
            let other =
                self.subnet.adapters.find(|it| shares(&it.node.as_str()) && expects(&it.node));
            if expects(own_node) { own } else { other.unwrap_or(own) }
        };
        listener.map(adapter_of).or_else(|| is_local.then(likeliest))
    }

    /// The address that a request for `destination` comes from, if the program named none.
    pub fn source_for(&self, id: &Id, own: AdapterId, destination: Place) -> Host {
        let host = destination.endpoint.host;
        let port = self.subnet.port(own);
        let Host::Ip(address) = host.canonical() else {
            return Host::Gid(port.default_gid());
        };
        let own_address = self.subnet.address_of(id.node(self.members));
        let interface = port.ip_gid.and_then(Gid::to_ipv4).unwrap_or(Ipv4Addr::LOCALHOST);
        let is_a_node = self.subnet.node_with(address).is_some();
        let source = match own_address.filter(|own| own.is_ipv4() == address.is_ipv4()) {
            Some(own) if is_a_node || !address.is_loopback() || own.is_loopback() => own,
            _ if destination.is_local && !is_a_node => address,
            _ if address.is_ipv4() => interface.into(),
            _ => Ipv6Addr::LOCALHOST.into(),
        };
        // The program may have written an IPv4 address as IPv6.
        Host::Ip(if host == host.canonical() { source } else { Gid::from_ip(source).0.into() })
    }

    /// [`Self::locate`], if the way there is open. Otherwise it says why not.
    pub fn resolve(&self, id: &Id, own: AdapterId, destination: Place) -> Result<Target, String> {
        let port = self.subnet.port(own);
        let Some(target) = self.locate(id, own, destination) else {
            let beyond = match port.ip_gid { Some(gid) if port.is_networked => format!("{} has no route to it", gid.to_ip()),
_ => "other hosts are reached only with --link roce and an --addr that this machine has".into(), };
            return Err(format!(
                "this machine does not have it, no node of the fabric has it as its --addr, and {beyond}"
            ));
        };
        let far = if let Target::Adapter(far) = target { far } else { own };
        if let Some(why) = self.subnet.blockage(own, far).or_else(|| self.subnet.blockage(far, own))
        {
            return Err(why);
        }
        let [ours, theirs] = [own, far].map(|end| self.subnet.port(end).pkey(0));
        if own != far && !same_partition(ours, theirs) {
            return Err(format!(
                "the ports' first P_Keys, {ours:#06x} and {theirs:#06x}, do not admit each other"
            ));
        }
        Ok(target)
    }
}
