//! Turns the communication manager's events into those of rdma_cm ids.

use softib_control::{CmEvent, CmEventKind, ConnParam, Detail, IdHandle, NewId};
use softib_management::cm::{CommId, IbCmEvent, Terms};
use softib_transport::{QpType, limits};
use softib_wire::cm::{Rej, Rep, Req, SidrRep, SidrReq, reason, sidr_status, transport};
use softib_wire::{Endpoint, Gid, Host, IpHeader, Mtu, Padded, PortSpace};

use super::early::Pending;
use super::id::{Id, Phase, Target, XrcHalf};
use super::{Cm, View};
use crate::handles::AdapterId;
use crate::ports::Subnet;
use crate::ports::{address_vector, path_between};

/// The additional information of a REJ that no program caused.
const MISMATCH: &str = "that port's listener is for another address, family, device or QP type";

/// What a REQ and a SIDR_REQ have in common.
struct Request<'a> {
    adapter: AdapterId,
    comm: CommId,
    service_id: u64,
    qp_type: QpType,
    /// The half that it asks for.
    xrc: Option<XrcHalf>,
    /// The requester's and ours, for ids that are addressed by GID.
    gids: [Gid; 2],
    private_data: &'a [u8],
}

impl Cm {
    /// Looks again at the requests that wait for a listener.
    pub fn retry_early_requests(&mut self, view: &mut View) {
        for pending in self.early.take_all() {
            self.offer(view, pending);
        }
    }

    /// Answers the requests whose listener has not come in time.
    pub fn expire_early_requests(&mut self, view: &mut View) {
        while let Some(pending) = self.early.pop_expired(view) {
            self.offer(view, pending);
        }
    }

    fn offer(&mut self, view: &mut View, pending: Pending) {
        let Some(Pending { adapter, comm, request, .. }) =
            self.early.screen(view, &self.spaces, pending)
        else {
            return;
        };
        match request {
            IbCmEvent::Request(req, options) => self.on_req(view, adapter, comm, &req, options),
            IbCmEvent::Lookup(lookup) => self.on_lookup(view, adapter, comm, &lookup),
            _ => {}
        }
    }

    /// Takes an event of an adapter's communication manager.
    pub fn handle_event(
        &mut self,
        view: &mut View,
        adapter: AdapterId,
        comm: CommId,
        event: IbCmEvent,
    ) {
        // As on Linux, a request that ends before it is accepted has no event: the accept fails.
        let has_offered = |handle: &IdHandle| self.ids[*handle].qpn.is_some();
        let handle = self.connections.get(&(adapter, comm)).copied().filter(has_offered);
        let cm_event = match (event, handle) {
            (request @ (IbCmEvent::Request(..) | IbCmEvent::Lookup(_)), _) => {
                return self.offer(view, Pending::new(view.now, adapter, comm, request));
            }
            (_, None) => return,
            (IbCmEvent::Reply(rep, options), Some(handle)) => {
                self.on_rep(view, handle, &rep, options)
            }
            (IbCmEvent::LookupReply(reply), Some(handle)) => {
                self.on_lookup_reply(view, handle, &reply)
            }
            (IbCmEvent::Established, Some(handle)) => {
                CmEvent::new(handle, CmEventKind::Established)
            }
            (IbCmEvent::Disconnected, Some(handle)) => {
                CmEvent::new(handle, CmEventKind::Disconnected)
            }
            (IbCmEvent::TimewaitExit, Some(handle)) => {
                CmEvent::new(handle, CmEventKind::TimewaitExit)
            }
            (IbCmEvent::Rejected(rej), Some(handle)) => {
                let conn_param =
                    ConnParam { private_data: rej.private_data.0.to_vec(), ..ConnParam::default() };
                let why = match rej.info.0.starts_with(MISMATCH.as_bytes()) {
                    true => MISMATCH.into(),
                    false => describe_rejection(view.subnet, &self.ids[handle], rej.reason),
                };
                let failed = self.ids[handle].failure(
                    handle,
                    CmEventKind::Rejected,
                    rej.reason.into(),
                    &why,
                );
                CmEvent { detail: Detail::ConnParam(conn_param), ..failed }
            }
            (IbCmEvent::TimedOut, Some(handle)) => {
                let why = match self.ids[handle].destination {
                    Some((_, Target::Host(_))) => {
                        "that host never answered: is it up, with RoCE on UDP port 4791, and does its firewall allow that?"
                    }
                    _ => "the program there never answered: does it read its event channel?",
                };
                self.ids[handle].failure(handle, CmEventKind::Unreachable, -libc::ETIMEDOUT, why)
            }
        };
        self.ids.notify(cm_event);
    }

    /// Makes the id for a request that a listener wants. Gives its event and the private data that
    /// is the program's.
    fn admit(&mut self, view: &View, request: &Request) -> Option<(CmEvent, Vec<u8>)> {
        let Request { adapter, comm, qp_type, xrc, private_data, .. } = *request;
        let (space, port) = PortSpace::of_service(request.service_id)?;
        let by_ip = IpHeader::parse(private_data).and_then(|header| header.ends());
        let by_ip = by_ip.map(|(remote, host)| (remote, host, IpHeader::LENGTH));
        let [theirs, ours] = request.gids.map(Host::Gid);
        let by_gid = (Endpoint { host: theirs, port: 0 }, ours, 0);
        let node = &view.subnet.adapters[adapter].node;
        let (listener, local, remote, header) =
            by_ip.into_iter().chain([by_gid]).find_map(|(remote, host, header)| {
                let local = Endpoint { host, port };
                // Another host must not reach a listener on the loopback.
                let is_addressed = view.managers.remote_peer(adapter, comm).is_none()
                    || Some(host.to_gid()) == view.subnet.port(adapter).ip_gid;
                let listener = self.spaces.listener(node, space, local)?;
                is_addressed.then_some((listener, local, remote, header))
            })?;
        let parent = &self.ids[listener];
        let reachable = parent.adapter.is_none_or(|bound| bound == adapter)
            && view.members[&parent.member].adapters.contains(&adapter);
        let fits = (parent.qp_type, parent.xrc) == (qp_type, xrc);
        if !reachable || !fits || self.ids.count() >= limits::CM_IDS as usize {
            return None;
        }

        let id = Id {
            xrc,
            phase: Phase::Connected(comm),
            adapter: Some(adapter),
            local: Some(local),
            remote: Some(remote),
            type_of_service: parent.type_of_service,
            ..Id::new(
                parent.member,
                NewId { channel: parent.channel.0, space, qp_type },
                self.starting_psn(),
            )
        };

        let mut handles = (1..).map(|step| IdHandle(self.last_request.wrapping_add(step).into()));
        let handle = handles.find(|handle| self.ids.get(*handle).is_none())?;
        self.last_request = handle.0 as u32;
        self.ids.insert(handle, id);
        self.connections.insert((adapter, comm), handle);
        let cm_event = CmEvent::new(handle, CmEventKind::ConnectRequest);
        Some((CmEvent { listener: Some(listener), ..cm_event }, private_data[header..].to_vec()))
    }

    /// As on Linux, reason 8 is only for a port that has no listener at all.
    fn rejection(&self, view: &View, request: &Request) -> Rej {
        let node = &view.subnet.adapters[request.adapter].node;
        let service = PortSpace::of_service(request.service_id);
        if !service.is_some_and(|(space, port)| self.spaces.is_served(node, space, port)) {
            return Rej { reason: reason::INVALID_SERVICE_ID, ..Rej::default() };
        }
        Rej {
            reason: reason::CONSUMER,
            info: Padded::new(MISMATCH.as_bytes()).unwrap_or_default(),
            info_length: MISMATCH.len() as u8,
            ..Rej::default()
        }
    }

    fn on_req(
        &mut self,
        view: &mut View,
        adapter: AdapterId,
        comm: CommId,
        req: &Req,
        vendor_options: u32,
    ) {
        let port = view.subnet.port(adapter);
        let mut path = req.primary.reversed();
        let remote = view.managers.remote_peer(adapter, comm);
        path.remote_gid = remote.unwrap_or(path.remote_gid);
        let request = Request {
            adapter,
            comm,
            service_id: req.service_id,
            qp_type: if req.transport == transport::UC { QpType::Uc } else { QpType::Rc },
            xrc: req.is_xrc().then_some(XrcHalf::Receive),
            gids: [path.remote_gid, path.local_gid],
            private_data: &req.private_data.0,
        };
        let admitted = match port.gid_index(path.local_gid) {
            Some(_) if req.mtu > port.mtu as u8 && remote.is_some() => {
                Err(Rej { reason: reason::INVALID_MTU, ..Rej::default() })
            }
            Some(_) => self.admit(view, &request).ok_or_else(|| self.rejection(view, &request)),
            None => Err(Rej { reason: reason::INVALID_GID, ..Rej::default() }),
        };
        let (cm_event, private_data) = match admitted {
            Ok(admitted) => admitted,
            Err(rej) => {
                let now = view.time();
                let manager = view.manager(adapter);
                let _ = manager.reject(now, comm, rej);
                return manager.destroy(now, comm);
            }
        };
        let id = &mut self.ids[cm_event.id];
        id.path = path;
        id.mtu = Mtu::from_code(req.mtu.into());
        id.terms = Some(Terms::requested(req, id.own_attributes(&port)));
        let conn_param = ConnParam {
            qpn: req.qpn,
            responder_resources: req.initiator_depth,
            initiator_depth: req.responder_resources,
            flow_control: req.flow_control,
            retry_count: req.retry_count,
            rnr_retry: req.rnr_retry,
            srq: req.srq,
            vendor_id: req.vendor_id,
            vendor_options,
            private_data,
        };
        let route = Some(self.ids[cm_event.id].route(view.members));
        self.ids.notify(CmEvent { route, detail: Detail::ConnParam(conn_param), ..cm_event });
    }

    fn on_lookup(&mut self, view: &mut View, adapter: AdapterId, comm: CommId, lookup: &SidrReq) {
        let port = view.subnet.port(adapter);
        let own = path_between(&port, &port, 0).local_gid;
        let request = Request {
            adapter,
            comm,
            service_id: lookup.service_id,
            qp_type: QpType::Ud,
            xrc: None,
            // A lookup does not say which GID it comes from.
            gids: [Gid::default(), own],
            private_data: &lookup.private_data.0,
        };
        let Some((cm_event, private_data)) = self.admit(view, &request) else {
            let now = view.time();
            let manager = view.manager(adapter);
            let reply = SidrRep { status: sidr_status::UNSUPPORTED, ..SidrRep::default() };
            let _ = manager.answer_lookup(now, comm, reply);
            return manager.destroy(now, comm);
        };
        self.ids[cm_event.id].path.local_gid = own;
        let detail = Detail::ConnParam(ConnParam { private_data, ..ConnParam::default() });
        self.ids.notify(CmEvent {
            route: Some(self.ids[cm_event.id].route(view.members)),
            detail,
            ..cm_event
        });
    }

    fn on_rep(&mut self, view: &View, handle: IdHandle, rep: &Rep, vendor_options: u32) -> CmEvent {
        let id = &mut self.ids[handle];
        id.terms = id.terms.map(|terms| terms.replied(rep));
        let conn_param = ConnParam {
            qpn: rep.qpn,
            responder_resources: rep.initiator_depth,
            initiator_depth: rep.responder_resources,
            flow_control: rep.flow_control,
            retry_count: 0,
            rnr_retry: rep.rnr_retry,
            srq: rep.srq,
            vendor_id: rep.vendor_id(),
            vendor_options,
            private_data: rep.private_data.0.to_vec(),
        };
        let cm_event =
            self.ids[handle].event_with_route(view.members, handle, CmEventKind::ConnectResponse);
        CmEvent { detail: Detail::ConnParam(conn_param), ..cm_event }
    }

    fn on_lookup_reply(&self, view: &View, handle: IdHandle, reply: &SidrRep) -> CmEvent {
        let id = &self.ids[handle];
        let address =
            id.adapter.map(|adapter| address_vector(&view.subnet.port(adapter), &id.path));
        let detail = Detail::Service {
            address: address.unwrap_or_default(),
            qpn: reply.qpn,
            qkey: reply.qkey,
            private_data: reply.private_data.0.to_vec(),
        };
        let unreachable = |like| {
            let why = describe_rejection(view.subnet, &self.ids[handle], like);
            self.ids[handle].failure(handle, CmEventKind::Unreachable, reply.status.into(), &why)
        };
        let cm_event = match reply.status {
            sidr_status::SUCCESS => {
                self.ids[handle].event_with_route(view.members, handle, CmEventKind::Established)
            }
            sidr_status::UNSUPPORTED => unreachable(reason::INVALID_SERVICE_ID),
            _ => unreachable(reason::CONSUMER),
        };
        CmEvent { detail, ..cm_event }
    }
}

/// Why a request was rejected, in words.
fn describe_rejection(subnet: &Subnet, id: &Id, reason: u16) -> String {
    match reason {
        reason::INVALID_SERVICE_ID => {
            let place = match id.destination {
                Some((_, Target::Adapter(target))) => {
                    format!("node {}", subnet.adapters[target].node)
                }
                _ => "that host".into(),
            };
            let qp_type = if id.xrc.is_some() { "XRC".into() } else { id.qp_type.to_string() };
            let space = id.space;
            format!("nothing on {place} listens there for {qp_type} in port space {space}")
        }
        reason::CONSUMER => "the peer rejected it, destroyed its id or has ended".into(),
        reason::TIMEOUT => "the peer destroyed its id, or ended, before it had an answer".into(),
        reason::STALE_CONNECTION => {
            "one of the two QP numbers is still in another connection".into()
        }
        reason::INVALID_MTU => "the peer's network interface has a smaller MTU than ours".into(),
        reason::VENDOR_OPTION => "the peer does not support the ECE options".into(),
        _ => format!("rejected with reason {reason}"),
    }
}
