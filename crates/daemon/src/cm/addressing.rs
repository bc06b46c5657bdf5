//! Binding, listening, and resolving addresses and routes.

use std::net::{IpAddr, Ipv4Addr};

use softib_control::{CmEvent, CmEventKind, Failure, IdHandle, IdOption, Place};
use softib_transport::limits;
use softib_wire::cm::Path;
use softib_wire::{Endpoint, Host, Mtu};

use super::id::{Phase, Target, XrcHalf};
use super::locate::Locator;
use super::{Cm, View};
use crate::handles::AdapterId;
use crate::ports::path_between;

impl Cm {
    pub(super) fn locator<'a>(&'a self, view: &'a View) -> Locator<'a> {
        Locator { ids: &self.ids, spaces: &self.spaces, subnet: view.subnet, members: view.members }
    }

    fn rebind(&mut self, view: &View, handle: IdHandle, listening: bool) -> Result<(), Failure> {
        let id = &self.ids[handle];
        let (host, local) = id.bound.zip(id.local).ok_or_else(|| id.wrong_phase())?;
        self.spaces.take(
            view.subnet,
            id.node(view.members),
            (handle, id),
            Endpoint { host, ..local },
            listening,
        )?;
        Ok(())
    }

    pub(super) fn set_option(
        &mut self,
        view: &View,
        handle: IdHandle,
        option: IdOption,
    ) -> Result<(), Failure> {
        let id = &mut self.ids[handle];
        match (option, id.phase) {
            (IdOption::TypeOfService(class), _) => id.type_of_service = class,
            (IdOption::AckTimeout(code), _) if id.qp_type.is_reliable() => {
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
            let _ = self.rebind(view, handle, false);
        }
        Ok(())
    }

    pub(super) fn bind(
        &mut self,
        view: &View,
        handle: IdHandle,
        place: Place,
    ) -> Result<(), Failure> {
        let id = &self.ids[handle];
        let host = place.endpoint.host;
        id.require(&[Phase::Idle])?;
        let adapter = self.locator(view).adapter_at(id, place)?;
        let port = self.spaces.take(
            view.subnet,
            id.node(view.members),
            (handle, id),
            place.endpoint,
            false,
        )?;
        let own = adapter.map(|adapter| view.subnet.port(adapter));
        let id = &mut self.ids[handle];
        id.path.local_gid =
            own.map(|own| path_between(&own, &own, 0).local_gid).unwrap_or_default();
        id.phase = Phase::Bound;
        id.adapter = adapter;
        id.local = Some(Endpoint { host, port });
        id.bound = Some(host);
        Ok(())
    }

    fn bind_wildcard(
        &mut self,
        view: &View,
        handle: IdHandle,
        family: Host,
    ) -> Result<(), Failure> {
        let endpoint = Endpoint { host: family.wildcard(), port: 0 };
        self.bind(view, handle, Place { endpoint, is_local: true })
    }

    pub(super) fn listen(
        &mut self,
        view: &mut View,
        handle: IdHandle,
        interfaces: Vec<IpAddr>,
    ) -> Result<(), Failure> {
        if self.ids[handle].phase == Phase::Idle {
            self.bind_wildcard(view, handle, Host::Ip(Ipv4Addr::UNSPECIFIED.into()))?;
        }
        self.ids[handle].require(&[Phase::Bound])?;
        self.rebind(view, handle, true)?;
        let id = &mut self.ids[handle];
        id.phase = Phase::Listening;
        id.interfaces = interfaces;
        self.retry_early_requests(view);
        Ok(())
    }

    pub(super) fn resolve_address(
        &mut self,
        view: &View,
        handle: IdHandle,
        source: Option<Place>,
        mut destination: Place,
    ) -> Result<(), Failure> {
        let id = &self.ids[handle];
        let host = destination.endpoint.host;
        id.require(&[Phase::Idle, Phase::Bound])?;
        let own = id.local.or(source.map(|source| source.endpoint)).map(|local| local.host);
        match (id.phase, source) {
            (Phase::Idle, Some(source)) => self.bind(view, handle, source)?,
            (Phase::Idle, None) => self.bind_wildcard(view, handle, host)?,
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

        let id = &self.ids[handle];
        let adapter = id.adapter.unwrap_or(view.members[&id.member].adapters[0]);
        let target = match self.locator(view).resolve(id, adapter, destination) {
            Ok(target) => target,
            Err(why) => {
                let cause = format!("cannot resolve {host}: {why}");
                let failed = CmEvent::new(handle, CmEventKind::AddressError);
                self.ids.notify(CmEvent { status: -libc::EHOSTUNREACH, cause, ..failed });
                return Ok(());
            }
        };
        let source = own.unwrap_or_else(|| self.locator(view).source_for(id, adapter, destination));
        let id = &mut self.ids[handle];
        id.phase = Phase::AddressResolved;
        id.adapter = Some(adapter);
        id.local = id.local.map(|local| Endpoint { host: source, ..local });
        id.remote = Some(destination.endpoint);
        self.aim(view, handle, adapter, (destination, target));
        self.ids.notify(self.ids[handle].event_with_route(
            view.members,
            handle,
            CmEventKind::AddressResolved,
        ));
        Ok(())
    }

    pub(super) fn aim(
        &mut self,
        view: &View,
        handle: IdHandle,
        own: AdapterId,
        destination: (Place, Target),
    ) {
        let own = view.subnet.port(own);
        let target = destination.1.port(view.subnet);
        let id = &mut self.ids[handle];
        id.destination = Some(destination);
        id.path = path_between(&own, &target, id.type_of_service);
    }

    pub(super) fn resolve_route(
        &mut self,
        view: &View,
        handle: IdHandle,
        chosen: Option<(Path, Mtu)>,
    ) -> Result<(), Failure> {
        let id = &self.ids[handle];
        let ports = id
            .adapter
            .map(Target::Adapter)
            .into_iter()
            .chain(id.destination.map(|(_, target)| target));
        let mtu =
            ports.map(|target| target.port(view.subnet).mtu).min().unwrap_or(limits::PORT_MTU);
        let id = &mut self.ids[handle];
        id.require(&[Phase::AddressResolved])?;
        let own = Path { traffic_class: id.type_of_service, ..id.path };
        let (path, mtu) = chosen.unwrap_or((own, mtu));
        id.phase = Phase::RouteResolved;
        id.path = path;
        id.mtu = Some(mtu);
        self.ids.notify(self.ids[handle].event_with_route(
            view.members,
            handle,
            CmEventKind::RouteResolved,
        ));
        Ok(())
    }
}
