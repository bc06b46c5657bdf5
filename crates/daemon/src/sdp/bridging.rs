//! Hello and HelloAck for a connection on the packet link, whose ends each get a bridge.

use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::sync::atomic::Ordering::Relaxed;

use softib_adapter::control::Failure;
use softib_management::cm::{CmEvent, CommId, Terms};
use softib_management::mad::Address;
use softib_sdp::INITIAL_BUFFERS;
use softib_sdp_link::{Crossing, EndId, EndState, LINKS, Reason, flag};
use softib_transport::packets::Requester;
use softib_transport::{Port, QpAttributes, QpState, QpType, QueuePair};
use softib_wire::cm::{Rej, Rep, Req, reason};
use softib_wire::mad::GSI_QPN;
use softib_wire::sdp::{Buffers, Hello, HelloAck, PORT_SPACE};
use softib_wire::{Mtu, Padded, Psn};

use super::bridge::Bridge;
use super::handshake::request_for;
use super::namespace::{AdapterName, Linked};
use crate::cm::address_vector;
use crate::link::Connection;
use crate::management::{address_of, random};
use crate::registry::Registry;

/// A Hello is repeated after about 0.5 s, and given up after 4.
const RESPONSE_TIMEOUT: u8 = 17;
/// The same for a packet.
const ACK_TIMEOUT: u8 = 17;
const RETRIES: u8 = 7;
/// As Linux has for a listener's backlog.
const MOST_UNCLAIMED: usize = 4096;
/// The byte of a REP's private data, well behind the HelloAck, that says that the backlog is full.
const CROWDED_AT: usize = 195;

impl Registry {
    /// The node's own address, if SDP to `peer` goes to another fabric.
    pub(super) fn source_towards(
        &mut self,
        key: u64,
        (node, device): &AdapterName,
        peer: SocketAddr,
    ) -> Result<Option<IpAddr>, Failure> {
        let port = self.adapter(node, device).map(|adapter| self.subnet.port(adapter))?;
        let is_served_here = || {
            UdpSocket::bind((peer.ip(), 0)).is_ok()
                && self.sdp.namespaces[&key].listener(peer).is_ok()
        };
        let leaves =
            key == self.sdp.own_namespace && self.has_route(&port, peer.ip()) && !is_served_here();
        Ok(port.ip_gid.filter(|_| leaves).map(|gid| gid.to_ip()))
    }

    fn add_bridge(
        &mut self,
        (namespace, end): (u64, EndId),
        cm: (usize, CommId),
        (number, incarnation): (u32, u32),
        (terms, is_local): (Terms, bool),
    ) {
        let (port, node) = (self.subnet.port(cm.0), self.subnet.adapters[cm.0].node.clone());
        let attributes = QpAttributes {
            state: QpState::Rts,
            timeout: ACK_TIMEOUT,
            retry_count: RETRIES,
            ..terms.0
        };
        let qp = QueuePair { number, qp_type: QpType::Rc, pd: 0, receive_pd: 0, port, attributes };
        self.socket_users.push(node.clone());
        self.sdp.namespace(namespace).region.start_carrying();
        let bridge = Bridge {
            namespace,
            end,
            node,
            cm,
            qp,
            incarnation,
            connection: Connection::new(&qp, is_local),
            stale_hellos: 0,
            proxy: None,
            crossing: None,
            may_send: false,
            is_closed: false,
            has_arrivals: false,
            silent_since: None,
            outgoing: Default::default(),
            incoming: Vec::new(),
        };
        self.sdp.bridges.insert(number, Box::new(bridge));
        self.sdp.bridges_by_cm.insert(cm, number);
    }

    /// Sends the Hello of an end that has offered, to an adapter of this fabric or else to its peer's host.
    pub(super) fn open_bridge(
        &mut self,
        key: u64,
        end: EndId,
        own: &AdapterName,
        target: Option<&AdapterName>,
    ) -> Result<(), Failure> {
        let adapter = self.adapter(&own.0, &own.1)?;
        let target = target.map(|(node, device)| self.adapter(node, device)).transpose()?;
        self.send_hello((key, end), adapter, target).map(drop)
    }

    /// Gives the number of the new bridge.
    fn send_hello(
        &mut self,
        (key, end): (u64, EndId),
        adapter: usize,
        target: Option<usize>,
    ) -> Result<u32, Failure> {
        let addresses = self.sdp.namespace(key).in_state(end, EndState::Offered)?.end.addresses();
        let far = || Port::remote(softib_wire::Gid::from_ip(addresses[1].ip()));
        let ports =
            [self.subnet.port(adapter), target.map_or_else(far, |target| self.subnet.port(target))];
        let number = self.take_qp_number()?;
        let mut req = Req {
            qpn: number.0,
            starting_psn: Psn::new(random()).value(),
            remote_response_timeout: RESPONSE_TIMEOUT - 1,
            local_response_timeout: RESPONSE_TIMEOUT,
            max_cm_retries: RETRIES,
            retry_count: RETRIES,
            ..request_for(ports, addresses)
        };
        // The manager waits for the sum of the two.
        req.primary.ack_timeout = req.remote_response_timeout;
        let comm = self.manager(adapter).connect(
            Address { port: address_of(&ports[1]), qpn: GSI_QPN },
            req,
            0,
        );
        let own = QpAttributes {
            address: address_vector(&ports[0], &req.primary),
            ..QpAttributes::default()
        };
        self.add_bridge(
            (key, end),
            (adapter, comm),
            number,
            (Terms::offered(&req, own), target.is_some()),
        );
        Ok(number.0)
    }

    /// One host remembers a QP of the other's last daemon that had the same number. It has now ended
    /// that connection, and a new Hello has new numbers.
    fn repeat_stale_hello(&mut self, qpn: u32) -> Option<()> {
        let old = self.sdp.bridges.get(&qpn).filter(|old| {
            old.crossing.is_none() && !old.connection.is_local && old.stale_hellos < LINKS
        })?;
        let (end, adapter, stale_hellos) =
            ((old.namespace, old.end), old.cm.0, old.stale_hellos + 1);
        self.sdp.namespaces.get(&old.namespace)?;
        let new = self.send_hello(end, adapter, None).ok()?;
        self.sdp.bridges.get_mut(&new)?.stale_hellos = stale_hellos;
        self.sdp.bridges.remove(&qpn).map(|old| self.release_bridge(old))
    }

    /// The end that a Hello is for, and the listener whose accept that waits for.
    fn find_passive(
        &mut self,
        (adapter, comm): (usize, CommId),
        req: &Req,
        addresses: [SocketAddr; 2],
    ) -> Option<(u64, EndId, Option<EndId>)> {
        let (port, [client, server]) = (self.subnet.port(adapter), addresses);
        let key = match self.remote_peer(adapter, comm) {
            // Another host may speak only for its own address, and only to ours.
            Some(gid)
                if [Some(gid), port.ip_gid].map(|gid| gid.map(|gid| gid.to_ip()))
                    != addresses.map(|address| Some(address.ip())) =>
            {
                return None;
            }
            Some(_) => self.sdp.own_namespace,
            None => {
                let key = self.sdp.bridges.get(&req.qpn)?.namespace;
                if let Some((end, _)) = self.sdp.namespace(key).offers.remove(&[server, client]) {
                    return Some((key, end, None));
                }
                key
            }
        };
        let namespace = self.sdp.namespaces.get(&key)?;
        let is_unclaimed = |end: &EndId| namespace.in_state(*end, EndState::Unclaimed).is_ok();
        if self.sdp.bridges.len() >= MOST_UNCLAIMED
            && self.sdp.bridges.values().map(|bridge| bridge.end).filter(is_unclaimed).count()
                >= MOST_UNCLAIMED
        {
            return None;
        }
        let listener = namespace.listener(server).ok()?.end;
        Some((key, namespace.await_accept(listener, addresses).ok()?, Some(listener)))
    }

    /// Whether so many wait for the listener's `accept` that its kernel has no room for one more.
    fn is_crowded(&self, key: u64, listener: EndId) -> bool {
        let namespace = &self.sdp.namespaces[&key];
        let backlog = namespace
            .region
            .handle(listener)
            .map_or(0, |listener| listener.end.backlog.load(Relaxed) as usize);
        let waits = |linked: &&Linked| {
            linked.listener == Some(listener)
                && namespace.in_state(linked.ends[1], EndState::Unclaimed).is_ok()
        };
        namespace.links.len() > backlog && namespace.links.values().filter(waits).count() > backlog
    }

    fn answer_hello(&mut self, cm: (usize, CommId), req: &Req) -> Result<(), u16> {
        let (port, remote) = (self.subnet.port(cm.0), self.remote_peer(cm.0, cm.1));
        let hello = Hello::parse(&req.private_data.0)
            .and_then(|hello| Some((hello.ends(), hello.buffers()?)));
        let ((client, server), buffers) = hello.ok_or(reason::CONSUMER)?;
        Mtu::from_code(req.mtu.into()).filter(|mtu| *mtu <= port.mtu).ok_or(reason::INVALID_MTU)?;
        let mut path = req.primary.reversed();
        path.remote_gid = remote.unwrap_or(path.remote_gid);
        let (qpn, incarnation) = self.take_qp_number().map_err(|_| reason::CONSUMER)?;
        let found =
            self.find_passive(cm, req, [client, SocketAddr::new(server, req.service_id as u16)]);
        let (key, end, listener) = found
            .ok_or(reason::INVALID_SERVICE_ID)
            .inspect_err(|_| self.give_back_qp_number(qpn, incarnation))?;
        let own = QpAttributes {
            address: address_vector(&port, &path),
            rq_psn: Psn::new(random()),
            ..QpAttributes::default()
        };
        self.add_bridge(
            (key, end),
            cm,
            (qpn, incarnation),
            (Terms::requested(req, own), remote.is_none()),
        );
        let is_crowded = listener.is_some_and(|listener| self.is_crowded(key, listener));
        match self.link_to_proxy(qpn, buffers, listener) {
            Some(()) => {
                let mut private_data = Padded(HelloAck::new(INITIAL_BUFFERS).emit());
                private_data.0[CROWDED_AT] = is_crowded.into();
                let rep =
                    Rep { qpn, starting_psn: own.rq_psn.value(), private_data, ..Rep::default() };
                let _ = self.manager(cm.0).accept(cm.1, rep, 0);
            }
            None => self.end_bridge(qpn),
        }
        Ok(())
    }

    /// `None` if the end has gone back to TCP, or no link is left.
    fn link_to_proxy(&mut self, qpn: u32, peer: Buffers, listener: Option<EndId>) -> Option<()> {
        let bridge = self.sdp.bridges.get_mut(&qpn)?;
        let namespace = self.sdp.namespaces.get_mut(&bridge.namespace)?;
        let region = &namespace.region;
        let (program, proxy) = (region.handle(bridge.end)?, region.allocate()?);
        let index = namespace.link_indices.take(namespace.links.len(), LINKS).ok();
        let Some((index, link)) =
            index.and_then(|(index, _)| Some((index, region.blank_link(index)?)))
        else {
            region.free(proxy);
            return None;
        };
        proxy.end.set_flag(flag::PROXY, true);
        proxy.end.set_flag(flag::REMOTE, !bridge.connection.is_local);
        proxy.end.cpu.store(u32::MAX, Relaxed);
        proxy.end.run.store(0, Relaxed);
        for (side, handle) in [program, proxy].into_iter().enumerate() {
            link.set_up(side, handle.id, peer);
            handle.end.set_link(index, side);
        }
        proxy.end.set_state(EndState::Linked);
        let state = if listener.is_some() { EndState::Unclaimed } else { EndState::Linked };
        // A client that has only offered may still go back to TCP, and would never read what was sent.
        if listener.is_some() || !program.end.has(flag::PASSIVE) {
            link.go_live_if(true);
        }
        let has_joined = program.end.change_state(EndState::Offered, state);
        program.stir();
        (bridge.crossing, bridge.proxy) = (has_joined.then(Crossing::default), Some(proxy.id));
        let linked = Linked {
            ends: [proxy.id, program.id],
            connections: Vec::new(),
            bridge: Some(qpn),
            listener,
            sent: [0; 2],
        };
        namespace.links.insert(index, linked);
        has_joined.then_some(())
    }

    /// False if the event is not a bridge's.
    pub fn on_bridge_event(&mut self, cm: (usize, CommId), event: &CmEvent) -> bool {
        let now = self.managers.now();
        if let CmEvent::Request(req, _) = event
            && req.service_id >> 16 == PORT_SPACE
        {
            if let Err(reason) = self.answer_hello(cm, req) {
                let _ = self.manager(cm.0).reject(now, cm.1, Rej { reason, ..Rej::default() });
                self.manager(cm.0).destroy(now, cm.1);
            }
            return true;
        }
        let Some(&qpn) = self.sdp.bridges_by_cm.get(&cm) else { return false };
        if matches!(event, CmEvent::Rejected(Rej { reason: reason::STALE_CONNECTION, .. }))
            && self.repeat_stale_hello(qpn).is_some()
        {
            return true;
        }
        let Some(bridge) = self.sdp.bridges.get_mut(&qpn) else { return false };
        let is_established = match event {
            CmEvent::Established => true,
            CmEvent::Reply(rep, _) => {
                bridge.qp.attributes = Terms(bridge.qp.attributes).replied(rep).0;
                bridge.connection.requester = Requester::new(bridge.qp.attributes.sq_psn);
                let end = self
                    .sdp
                    .namespaces
                    .get(&bridge.namespace)
                    .and_then(|namespace| namespace.region.handle(bridge.end));
                end.inspect(|end| {
                    end.end.set_flag(flag::CROWDED, rep.private_data.0[CROWDED_AT] != 0)
                });
                let buffers = HelloAck::parse(&rep.private_data.0).and_then(|ack| ack.buffers());
                buffers.and_then(|buffers| self.link_to_proxy(qpn, buffers, None)).is_some()
                    && self.manager(cm.0).establish(now, cm.1).is_ok()
            }
            _ => {
                let reason = match event {
                    CmEvent::Rejected(Rej { reason: reason::INVALID_MTU, .. }) => Reason::Mtu,
                    CmEvent::TimedOut => Reason::Unanswered,
                    _ => Reason::Refused,
                };
                let end =
                    self.sdp.namespaces.get(&bridge.namespace).and_then(|namespace| {
                        namespace.in_state(bridge.end, EndState::Offered).ok()
                    });
                end.inspect(|end| end.end.give_reason(reason));
                false
            }
        };
        match self.sdp.bridges.get_mut(&qpn).filter(|_| is_established) {
            Some(bridge) => {
                bridge.may_send = true;
                self.touch(qpn);
            }
            None => self.end_bridge(qpn),
        }
        true
    }

    pub(super) fn end_bridge(&mut self, qpn: u32) {
        let Some(bridge) = self.sdp.bridges.remove(&qpn) else { return };
        let end = self
            .sdp
            .namespaces
            .get(&bridge.namespace)
            .and_then(|namespace| namespace.region.handle(bridge.end));
        let proxy = self
            .sdp
            .namespaces
            .get(&bridge.namespace)
            .and_then(|namespace| namespace.region.handle(bridge.proxy?));
        match (end, &bridge.crossing) {
            (Some(end), Some(_)) if end.end.link().is_some() => Crossing::finish(end),
            // Its program has yet to learn that, and to make its TCP connection or fail.
            (Some(end), None) if end.end.has(flag::CONNECTING) => {
                end.end.change_state(EndState::Offered, EndState::Pinned);
                end.stir();
            }
            (Some(end), _) => end.return_to_tcp(Reason::Unavailable),
            (None, _) => {}
        }
        proxy.inspect(|proxy| proxy.end.set_flag(flag::NATIVE, true));
        self.release_bridge(bridge);
    }

    fn release_bridge(&mut self, mut bridge: Box<Bridge>) {
        self.sdp.bridges_by_cm.remove(&bridge.cm);
        bridge.connection.requester = Requester::default();
        self.conclude_sending(&bridge.qp, &mut bridge.connection);
        self.end_sdp_connections([bridge.cm]);
        self.give_back_qp_number(bridge.qp.number, bridge.incarnation);
        self.release_node(&bridge.node);
        self.plan_sdp_sweep();
    }
}
