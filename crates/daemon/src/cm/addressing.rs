//! Binding, listening, and finding the adapter behind an address.
//!
//! Each node has port spaces of its own. An address from `--addr` leads to its node. The machine's
//! own addresses are shared by the nodes that have none, and lead to whichever of those listens.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use softib_control::{CmEvent, CmEventKind, Failure, IdHandle, IdOption, Place};
use softib_management::{BindError, Binding};
use softib_transport::{QpType, limits, same_partition};
use softib_wire::cm::Path;
use softib_wire::{Endpoint, Gid, Host, Mtu, PortSpace};

use super::id::{Id, Phase, Target, XrcHalf};
use crate::management::random;
use crate::ports::path_between;
use crate::registry::Registry;

impl Registry {
    pub(super) fn set_option(&mut self, handle: IdHandle, option: IdOption) -> Result<(), Failure> {
        let id = self.cm.id(handle);
        match (option, id.phase) {
            (IdOption::TypeOfService(class), _) => id.type_of_service = class,
            (IdOption::AckTimeout(code), _) if id.qp_type == QpType::Rc => {
                id.ack_timeout = Some(code)
            }
            (IdOption::ReuseAddress(reusable), phase)
                if phase == Phase::Idle || (reusable && phase != Phase::Listening) =>
            {
                id.reusable = reusable;
            }
            (IdOption::FamilyOnly(only), Phase::Idle | Phase::Bound) => id.family_only = Some(only),
            (IdOption::XrcSend, Phase::Idle) => id.xrc = Some(XrcHalf::Send),
            (IdOption::XrcReceive, Phase::Idle) => id.xrc = Some(XrcHalf::Receive),
            _ => return Err(Failure::invalid("the option does not apply to the id as it is")),
        }
        if id.phase == Phase::Bound {
            // The option holds for later binds and for the listen, whatever it clashes with now.
            let _ = self.rebind(handle, false);
        }
        Ok(())
    }

    fn node_of(&self, id: &Id) -> &str {
        &self.members[&id.member].node
    }

    /// The adapter that an id gets by binding to `place`.
    fn adapter_at(&self, id: &Id, place: Place) -> Result<Option<usize>, Failure> {
        let (host, adapters) = (place.endpoint.host, &self.members[&id.member].adapters);
        let own = self.subnet.address_of(self.node_of(id));
        let foreign =
            || Failure::new(libc::EADDRNOTAVAIL, format!("this node does not have {host}"));
        match host.canonical() {
            Host::Ip(address) if own == Some(address) => Ok(Some(adapters[0])),
            // libfabric takes a loopback that has a device for the address to give to its peers.
            _ if host.is_wildcard() || host.is_loopback() => Ok(None),
            Host::Gid(gid) => {
                let has_it =
                    |adapter: &&usize| self.subnet.port(**adapter).gid_index(gid).is_some();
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

    pub(super) fn bind(&mut self, handle: IdHandle, place: Place) -> Result<(), Failure> {
        let (id, host) = (&self.cm.ids[&handle], place.endpoint.host);
        id.require(&[Phase::Idle])?;
        let adapter = self.adapter_at(id, place)?;
        let port = self.take_port(handle, place.endpoint, false)?;
        let own = adapter.map(|adapter| self.subnet.port(adapter));
        let id = self.cm.id(handle);
        id.path.local_gid =
            own.map(|own| path_between(&own, &own, 0).local_gid).unwrap_or_default();
        (id.phase, id.adapter) = (Phase::Bound, adapter);
        (id.local, id.bound) = (Some(Endpoint { host, port }), Some(host));
        Ok(())
    }

    fn take_port(
        &mut self,
        owner: IdHandle,
        at: Endpoint,
        listening: bool,
    ) -> Result<u16, Failure> {
        let (id, Endpoint { host, port }) = (&self.cm.ids[&owner], at);
        let family_only = id.family_only.unwrap_or(!matches!(host, Host::Ip(IpAddr::V6(_))));
        let binding = Binding { owner, host, reusable: id.reusable, family_only, listening };
        let (space, node) = (id.space, self.node_of(id).to_owned());
        let port = if port == 0 { self.free_port(&node, space)? } else { port };
        let taken = self.cm.bindings.entry(node).or_default().bind(space, port, binding);
        // The errnos are Linux's.
        taken.map(|()| port).map_err(|error| match error {
            BindError::SameAddress(_) => Failure::new(libc::EADDRINUSE, format!("{at} is in use")),
            BindError::Overlap(_) => Failure::new(libc::EADDRNOTAVAIL, format!("{at} is in use")),
        })
    }

    /// Among the nodes that share the machine's addresses, only the port tells listeners apart.
    fn free_port(&mut self, own: &str, space: PortSpace) -> Result<u16, Failure> {
        let shares = |node: &str| self.subnet.address_of(node).is_none();
        let is_rival = |node: &str| node == own || (shares(own) && shares(node));
        let is_free = |port| {
            let mut nodes = self.cm.bindings.iter();
            !nodes.any(|(node, bindings)| bindings.is_bound(space, port) && is_rival(node))
        };
        let port = self.cm.ephemeral.choose(random(), is_free);
        port.ok_or_else(|| Failure::new(libc::EADDRNOTAVAIL, "every port is in use"))
    }

    fn rebind(&mut self, handle: IdHandle, listening: bool) -> Result<(), Failure> {
        let id = &self.cm.ids[&handle];
        let (host, local) = id.bound.zip(id.local).ok_or_else(|| id.wrong_phase())?;
        self.take_port(handle, Endpoint { host, ..local }, listening).map(drop)
    }

    pub(super) fn unbind(&mut self, handle: IdHandle) {
        let Some(id) = self.cm.ids.get(&handle) else { return };
        let node = &self.members[&id.member].node;
        if let (Some(_), Some(local), Some(bindings)) =
            (id.bound, id.local, self.cm.bindings.get_mut(node))
        {
            bindings.release(id.space, local.port, handle);
            if bindings.is_empty() {
                self.cm.bindings.remove(node);
                self.cm.ephemeral.return_to_usual_range();
            }
        }
    }

    fn bind_wildcard(&mut self, handle: IdHandle, family: Host) -> Result<(), Failure> {
        let endpoint = Endpoint { host: family.wildcard(), port: 0 };
        self.bind(handle, Place { endpoint, is_local: true })
    }

    pub(super) fn listen(
        &mut self,
        handle: IdHandle,
        interfaces: Vec<IpAddr>,
    ) -> Result<(), Failure> {
        if self.cm.id(handle).phase == Phase::Idle {
            self.bind_wildcard(handle, Host::Ip(Ipv4Addr::UNSPECIFIED.into()))?;
        }
        self.cm.id(handle).require(&[Phase::Bound])?;
        self.rebind(handle, true)?;
        let id = self.cm.id(handle);
        (id.phase, id.interfaces) = (Phase::Listening, interfaces);
        self.retry_early_requests();
        Ok(())
    }

    pub(super) fn listener(&self, node: &str, space: PortSpace, at: Endpoint) -> Option<IdHandle> {
        self.cm.bindings.get(node)?.listener(space, at)
    }

    /// Where a request from `id` on adapter `own` has to go to.
    pub(super) fn locate(&self, id: &Id, own: usize, destination: Place) -> Option<Target> {
        let here = self.locate_adapter(id, own, destination);
        let address = match destination.endpoint.host.canonical() {
            Host::Ip(address) => address,
            Host::Gid(gid) => gid.to_ip(),
        };
        // Another of this machine's addresses may be another fabric's.
        let is_served = |adapter: &usize| {
            self.listener(&self.subnet.adapters[*adapter].node, id.space, destination.endpoint)
                .is_some()
        };
        let is_remote = !here.as_ref().is_some_and(is_served)
            && self.subnet.has_route(&self.subnet.port(own), address);
        if is_remote { Some(Target::Host(address)) } else { here.map(Target::Adapter) }
    }

    fn locate_adapter(&self, id: &Id, own: usize, destination: Place) -> Option<usize> {
        let (Place { endpoint, is_local }, own_node) = (destination, self.node_of(id));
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
        let listening = |node: &str| Some(&self.cm.ids[&self.listener(node, id.space, endpoint)?]);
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
        let sharers = self.cm.bindings.keys().map(String::as_str).filter(shares);
        let mut listeners = [own_node].into_iter().chain(sharers).filter_map(listening);
        let listener =
            listeners.find(|listener| is_local || listener.interfaces.contains(&address));
        let expects = |node: &str| self.expects_listener(node, id.space, endpoint.port);
        let likeliest = || {
            let mut nodes = self.subnet.adapters.iter().map(|adapter| adapter.node.as_str());
            let other = nodes.position(|node| shares(&node) && expects(node));
            other.filter(|_| !expects(own_node)).unwrap_or(own)
        };
        listener.map(adapter_of).or_else(|| is_local.then(likeliest))
    }

    /// The address that a request for `destination` comes from, if the program named none.
    fn source_for(&self, id: &Id, own: usize, destination: Place) -> Host {
        let (host, port) = (destination.endpoint.host, self.subnet.port(own));
        let Host::Ip(address) = host.canonical() else {
            return Host::Gid(port.default_gid());
        };
        let own_address = self.subnet.address_of(self.node_of(id));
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

    pub(super) fn resolve_address(
        &mut self,
        handle: IdHandle,
        source: Option<Place>,
        mut destination: Place,
    ) -> Result<(), Failure> {
        let (id, host) = (self.cm.id(handle), destination.endpoint.host);
        id.require(&[Phase::Idle, Phase::Bound])?;
        let own = id.local.or(source.map(|source| source.endpoint)).map(|local| local.host);
        match (id.phase, source) {
            (Phase::Idle, Some(source)) => self.bind(handle, source)?,
            (Phase::Idle, None) => self.bind_wildcard(handle, host)?,
            _ => {}
        }
        if own.is_some_and(|own| !own.has_family_of(host)) {
            return Err(Failure::invalid("the source and the destination differ in family"));
        }
        let own = own.filter(|own| !own.is_wildcard());
        if host.is_wildcard() {
            destination.endpoint.host = own.unwrap_or(host.loopback());
            destination.is_local = true;
        }

        let id = &self.cm.ids[&handle];
        let adapter = id.adapter.unwrap_or(self.members[&id.member].adapters[0]);
        let Some(target) = self.locate(id, adapter, destination) else {
            let beyond = match self.subnet.port(adapter).ip_gid.filter(|_| self.subnet.port(adapter).is_networked) {
                Some(own) => format!("{} has no route to it", own.to_ip()),
                None => "other hosts are reached only with --link roce and an --addr that this machine has".into(),
            };
            let cause = format!(
                "cannot resolve {host}: this machine does not have it, no node of the fabric has it as its --addr, and {beyond}"
            );
            let failed = CmEvent::new(handle, CmEventKind::AddressError);
            self.cm.notify(CmEvent { status: -libc::EHOSTUNREACH, cause, ..failed });
            return Ok(());
        };
        let far_end = if let Target::Adapter(target) = target { target } else { adapter };
        let [ours, theirs] = [adapter, far_end].map(|end| self.subnet.port(end).pkey(0));
        let foreign = || {
            (adapter != far_end && !same_partition(ours, theirs)).then(|| format!("the ports' first P_Keys, {ours:#06x} and {theirs:#06x}, do not admit each other"))
        };
        if let Some(why) = self
            .subnet
            .blockage(adapter, far_end)
            .or_else(|| self.subnet.blockage(far_end, adapter))
            .or_else(foreign)
        {
            let (cause, failed) = (
                format!("cannot resolve {host}: {why}"),
                CmEvent::new(handle, CmEventKind::AddressError),
            );
            self.cm.notify(CmEvent { status: -libc::EHOSTUNREACH, cause, ..failed });
            return Ok(());
        }
        let source = own.unwrap_or_else(|| self.source_for(id, adapter, destination));
        let id = self.cm.id(handle);
        (id.phase, id.adapter) = (Phase::AddressResolved, Some(adapter));
        id.local = id.local.map(|local| Endpoint { host: source, ..local });
        id.remote = Some(destination.endpoint);
        self.aim(handle, adapter, (destination, target));
        self.cm.notify(self.event_with_route(handle, CmEventKind::AddressResolved));
        Ok(())
    }

    pub(super) fn aim(&mut self, handle: IdHandle, own: usize, destination: (Place, Target)) {
        let (own, target) = (self.subnet.port(own), self.port_of(destination.1));
        let id = self.cm.id(handle);
        id.destination = Some(destination);
        id.path = path_between(&own, &target, id.type_of_service);
    }

    pub(super) fn resolve_route(
        &mut self,
        handle: IdHandle,
        chosen: Option<(Path, Mtu)>,
    ) -> Result<(), Failure> {
        let id = &self.cm.ids[&handle];
        let ports = id
            .adapter
            .map(Target::Adapter)
            .into_iter()
            .chain(id.destination.map(|(_, target)| target));
        let mtu = ports.map(|target| self.port_of(target).mtu).min().unwrap_or(limits::PORT_MTU);
        let id = self.cm.id(handle);
        id.require(&[Phase::AddressResolved])?;
        let own = Path { traffic_class: id.type_of_service, ..id.path };
        let (path, mtu) = chosen.unwrap_or((own, mtu));
        (id.phase, id.path, id.mtu) = (Phase::RouteResolved, path, Some(mtu));
        self.cm.notify(self.event_with_route(handle, CmEventKind::RouteResolved));
        Ok(())
    }
}
