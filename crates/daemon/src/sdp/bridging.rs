//! Hello and HelloAck for a connection on the packet link, whose ends each get a bridge.

use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::Ordering::Relaxed;

use rustix::net::SocketType;
use softib_adapter::fabric::index_of;
use softib_control::{Failure, SdpBridge};
use softib_management::cm::{CommId, IbCmEvent, Terms};
use softib_management::mad::Address;
use softib_sdp::INITIAL_BUFFERS;
use softib_sdp_link::advert::Listener;
use softib_sdp_link::{Crossing, Reason, identity, tcp, waker};
use softib_shm::Interest;
use softib_transport::packets::Requester;
use softib_transport::{Port, QpAttributes, QpState, QpType, QueuePair};
use softib_wire::cm::{Rej, Rep, Req, reason};
use softib_wire::mad::GSI_QPN;
use softib_wire::sdp::{Hello, HelloAck, PORT_SPACE};
use softib_wire::{DEFAULT_PKEY, Mtu, Padded, Psn};

use super::bridge::{Bridge, Bridges};
use super::kept::Kept;
use super::links::Links;
use super::view::{Event, Family, View};
use crate::handles::{AdapterId, LinkSerial, Qpn};
use crate::link::Connection;
use crate::management::address_of;
use crate::ports::{address_vector, path_between};
use crate::timers::Timer;

/// A Hello is repeated after about 0.5 s, and given up after 4.
const RESPONSE_TIMEOUT: u8 = 17;
/// The same for a packet.
const ACK_TIMEOUT: u8 = 17;
const RETRIES: u8 = 7;
/// As Linux has for a listener's backlog.
const MOST_UNACCEPTED: usize = 4096;
const MOST_STALE_HELLOS: u32 = 1 << 16;
/// The last byte of a Hello's and a HelloAck's room says what the other messages mean.
const REVISION: u8 = 2;
/// The byte of a Hello's room that says that its TCP connection is there already.
const IS_CONNECTED_AT: usize = 90;

/// Whether the kernel has the link's socket as a connection of our network namespace.
fn is_connected(kept: &Kept) -> bool {
    identity::look_up(kept.socket.addresses)
        .is_some_and(|found| (found.cookie, found.state) == (kept.socket.cookie, tcp::ESTABLISHED))
}

fn revised<const N: usize>(mut bytes: [u8; N]) -> [u8; N] {
    bytes[N - 1] = REVISION;
    bytes
}

/// The link that a Hello is for, or `Some(None)` if it is to wait for one.
fn find_passive(
    links: &Links,
    view: &View,
    (adapter, comm): (AdapterId, CommId),
    req: &Req,
    addresses @ [server, client]: [SocketAddr; 2],
) -> Option<Option<LinkSerial>> {
    let offer = links.offers.get(&addresses).and_then(|serial| links.kept.get(serial));
    let Some(gid) = view.managers.remote_peer(adapter, comm) else {
        return Some(Some(offer?.parts.serial));
    };
    // Another host may speak only for its own address, and only to ours.
    let hosts = [view.subnet.port(adapter).ip_gid?, gid].map(|gid| gid.to_ip());
    (hosts == [server.ip(), client.ip()]).then_some(())?;
    // An offer may be of an earlier connection between the same addresses.
    if req.private_data.0[IS_CONNECTED_AT] != 0 {
        let is_open = identity::look_up(addresses).is_some_and(|it| it.state == tcp::ESTABLISHED);
        return is_open.then(|| offer.filter(|it| is_connected(it)).map(|it| it.parts.serial));
    }
    let listener = Listener::at(server, waker::unix_socket(SocketType::DGRAM).ok()?);
    matches!(listener, Listener::Advertised(_)).then_some(None)
}

impl Bridges {
    /// The node's own address, if SDP to `peer` goes to another fabric.
    pub fn source_towards(
        &self,
        view: &mut View,
        family: &Family,
        peer: SocketAddr,
    ) -> Option<IpAddr> {
        let adapter = view.adapter_of(family).ok()?;
        let port = view.subnet.port(adapter);
        if family.namespace != self.own_namespace || !view.subnet.has_route(&port, peer.ip()) {
            return None;
        }
        port.ip_gid.map(|gid| gid.to_ip())
    }

    /// For a new link that is to be bridged: sends its Hello, or gives it one that has come.
    pub fn find(&mut self, links: &mut Links, view: &mut View, serial: LinkSerial) {
        let Some(Kept { socket, family, .. }) = links.kept.get(&serial) else { return };
        let [local, peer] = socket.addresses;
        let outcome = match socket.bridge {
            Some(SdpBridge::Local(cookie)) => {
                let is_peer = |other: &LinkSerial| {
                    links.kept.get(other).is_some_and(|it| it.socket.cookie == cookie)
                };
                match links.offers.get(&[peer, local]).copied().filter(is_peer) {
                    Some(other) if socket.is_passive => {
                        links.offers.remove(&[peer, local]);
                        links.offers.insert([local, peer], serial);
                        self.send_hello(links, view, other, Some(serial)).map(drop)
                    }
                    Some(other) => self.send_hello(links, view, serial, Some(other)).map(drop),
                    None => {
                        links.offers.insert([local, peer], serial);
                        Ok(())
                    }
                }
            }
            _ if family.namespace != self.own_namespace => Err(Failure::invalid("not our network")),
            _ if !socket.is_passive => self.send_hello(links, view, serial, None).map(drop),
            _ => {
                match self.take_hello(links, [local, peer]) {
                    Some(qpn) => self.join(links, view, qpn, serial),
                    None => _ = links.offers.insert([local, peer], serial),
                }
                Ok(())
            }
        };
        if outcome.is_err() {
            links.refuse_bridge(serial, Reason::Limit);
        }
    }

    /// The bridge that waits for this connection's `accept`, which then waits no more.
    fn take_hello(&mut self, links: &Links, addresses: [SocketAddr; 2]) -> Option<Qpn> {
        let qpn = self.hellos.remove(&addresses)?;
        links.board.hellos[usize::from(addresses[1].port())].fetch_sub(1, Relaxed);
        Some(qpn)
    }

    fn join(&mut self, links: &mut Links, view: &mut View, qpn: Qpn, serial: LinkSerial) {
        let Some((bridge, kept)) = self.by_qpn.get_mut(&qpn).zip(links.kept.get_mut(&serial))
        else {
            return;
        };
        (bridge.link, kept.bridge) = (Some(serial), Some(qpn));
        if let Some(crossing) = &bridge.crossing {
            crossing.present(kept.parts.link());
            bridge.arrivals = Some(Interest::NEWS);
            view.link.touch(qpn);
        }
    }

    fn add(
        &mut self,
        view: &View,
        addresses: [SocketAddr; 2],
        cm: (AdapterId, CommId),
        (qpn, incarnation): (Qpn, u32),
        (terms, is_local): (Terms, bool),
    ) -> &mut Bridge {
        let port = view.subnet.port(cm.0);
        let node = view.subnet.adapters[cm.0].node.clone();
        let attributes = QpAttributes {
            state: QpState::Rts,
            timeout: ACK_TIMEOUT,
            retry_count: RETRIES,
            ..terms.0
        };
        let qp = QueuePair {
            number: qpn.0,
            qp_type: QpType::Rc,
            pd: 0,
            receive_pd: 0,
            port,
            attributes,
        };
        let bridge = Bridge {
            link: None,
            addresses,
            node,
            cm,
            qp,
            incarnation,
            connection: Connection::new(&qp, is_local),
            stale_hellos: 0,
            crossing: None,
            may_send: false,
            arrivals: None,
            next_report: None,
            silent_since: None,
            outgoing: Default::default(),
            incoming: Vec::new(),
        };
        self.by_cm.insert(cm, qpn);
        self.by_qpn.entry(qpn).insert_entry(Box::new(bridge)).into_mut()
    }

    /// Sends a link's Hello, to the adapter of another link or else to its peer's host. Gives the
    /// new bridge's number.
    fn send_hello(
        &mut self,
        links: &mut Links,
        view: &mut View,
        serial: LinkSerial,
        target: Option<LinkSerial>,
    ) -> Result<Qpn, Failure> {
        let mut adapter_of = |serial| {
            let kept =
                links.kept.get(&serial).ok_or_else(|| Failure::invalid("the link has gone"))?;
            view.adapter_of(&kept.family)
        };
        let adapter = adapter_of(serial)?;
        let target = target.map(adapter_of).transpose()?;
        let kept = &links.kept[&serial];
        let addresses @ [client, server] = kept.socket.addresses;
        let mut hello = revised(Hello::new(client, server.ip(), INITIAL_BUFFERS).emit());
        hello[IS_CONNECTED_AT] = is_connected(kept).into();
        let far = || Port::remote(softib_wire::Gid::from_ip(server.ip()));
        let ports =
            [view.subnet.port(adapter), target.map_or_else(far, |target| view.subnet.port(target))];
        let number @ (qpn, _) = view.qp_numbers.take(view.live_qps)?;
        let mut req = Req {
            service_id: PORT_SPACE << 16 | u64::from(server.port()),
            qpn: qpn.0,
            starting_psn: Psn::new(self.chance.draw()).value(),
            remote_response_timeout: RESPONSE_TIMEOUT - 1,
            local_response_timeout: RESPONSE_TIMEOUT,
            max_cm_retries: RETRIES,
            retry_count: RETRIES,
            pkey: DEFAULT_PKEY,
            mtu: ports[0].mtu.min(ports[1].mtu) as u8,
            primary: path_between(&ports[0], &ports[1], 0),
            private_data: Padded(hello),
            ..Req::default()
        };
        // The manager waits for the sum of the two.
        req.primary.ack_timeout = req.remote_response_timeout;
        let address = Address { port: address_of(&ports[1]), qpn: GSI_QPN };
        let comm = view.manager(adapter).connect(address, req, 0);
        let own = QpAttributes {
            address: address_vector(&ports[0], &req.primary),
            ..QpAttributes::default()
        };
        self.add(
            view,
            addresses,
            (adapter, comm),
            number,
            (Terms::offered(&req, own), target.is_some()),
        );
        self.join(links, view, qpn, serial);
        Ok(qpn)
    }

    /// One host remembers a QP of the other's last daemon that had the same number. It has now ended
    /// that connection, and a new Hello has new numbers.
    fn repeat_stale_hello(&mut self, links: &mut Links, view: &mut View, qpn: Qpn) -> Option<()> {
        let old = self.by_qpn.get(&qpn).filter(|old| {
            old.crossing.is_none()
                && !old.connection.path.is_local
                && old.stale_hellos < MOST_STALE_HELLOS
        })?;
        let (serial, stale_hellos) = (old.link?, old.stale_hellos + 1);
        let new = self.send_hello(links, view, serial, None).ok()?;
        self.by_qpn.get_mut(&new)?.stale_hellos = stale_hellos;
        self.by_qpn.remove(&qpn).map(|old| self.release(view, old))
    }

    fn answer_hello(
        &mut self,
        links: &mut Links,
        view: &mut View,
        cm: (AdapterId, CommId),
        req: &Req,
    ) -> Result<(), u16> {
        let port = view.subnet.port(cm.0);
        let remote = view.managers.remote_peer(cm.0, cm.1);
        let hello = Hello::parse(&req.private_data.0)
            .filter(|_| req.private_data.0.last() == Some(&REVISION))
            .and_then(|hello| Some((hello.ends(), hello.buffers()?)));
        let ((client, server), buffers) = hello.ok_or(reason::CONSUMER)?;
        Mtu::from_code(req.mtu.into()).filter(|mtu| *mtu <= port.mtu).ok_or(reason::INVALID_MTU)?;
        let addresses = [SocketAddr::new(server, req.service_id as u16), client];
        let serial =
            find_passive(links, view, cm, req, addresses).ok_or(reason::INVALID_SERVICE_ID)?;
        if let Some(earlier) = self.take_hello(links, addresses) {
            self.end(links, view, earlier, Reason::PeerLeft);
        }
        let same_port = links.board.hellos[usize::from(client.port())].load(Relaxed);
        if serial.is_none() && (self.hellos.len() >= MOST_UNACCEPTED || same_port == u8::MAX) {
            return Err(reason::INVALID_SERVICE_ID);
        }
        let mut path = req.primary.reversed();
        path.remote_gid = remote.unwrap_or(path.remote_gid);
        let number @ (qpn, _) =
            view.qp_numbers.take(view.live_qps).map_err(|_| reason::CONSUMER)?;
        let own = QpAttributes {
            address: address_vector(&port, &path),
            rq_psn: Psn::new(self.chance.draw()),
            ..QpAttributes::default()
        };
        let terms = (Terms::requested(req, own), remote.is_none());
        self.add(view, addresses, cm, number, terms).crossing = Some(Crossing::new(buffers));
        if let Some(serial) = serial {
            links.offers.remove(&addresses);
            self.join(links, view, qpn, serial);
        } else {
            self.hellos.insert(addresses, qpn);
            links.board.hellos[usize::from(client.port())].fetch_add(1, Relaxed);
        }
        let private_data = Padded(revised(HelloAck::new(INITIAL_BUFFERS).emit()));
        let rep =
            Rep { qpn: qpn.0, starting_psn: own.rq_psn.value(), private_data, ..Rep::default() };
        let _ = view.manager(cm.0).accept(cm.1, rep, 0);
        Ok(())
    }

    fn take_reply(
        &mut self,
        links: &mut Links,
        view: &mut View,
        qpn: Qpn,
        rep: &Rep,
    ) -> Option<()> {
        let bridge = self.by_qpn.get_mut(&qpn)?;
        bridge.qp.attributes = Terms(bridge.qp.attributes).replied(rep).0;
        bridge.connection.state.requester = Requester::new(bridge.qp.attributes.sq_psn);
        let ack = HelloAck::parse(&rep.private_data.0);
        let buffers = ack.filter(|_| rep.private_data.0.last() == Some(&REVISION))?.buffers()?;
        bridge.crossing = Some(Crossing::new(buffers));
        let serial = bridge.link?;
        let cm = bridge.cm;
        let now = view.time();
        view.manager(cm.0).establish(now, cm.1).ok()?;
        self.join(links, view, qpn, serial);
        Some(())
    }

    /// False if the event is not a bridge's.
    pub fn handle_cm_event(
        &mut self,
        links: &mut Links,
        view: &mut View,
        cm: (AdapterId, CommId),
        event: &IbCmEvent,
    ) -> bool {
        let now = view.time();
        if let IbCmEvent::Request(req, _) = event
            && req.service_id >> 16 == PORT_SPACE
        {
            if let Err(reason) = self.answer_hello(links, view, cm, req) {
                let _ = view.manager(cm.0).reject(now, cm.1, Rej { reason, ..Rej::default() });
                view.manager(cm.0).destroy(now, cm.1);
            }
            return true;
        }
        let Some(&qpn) = self.by_cm.get(&cm) else { return false };
        let outcome = match event {
            IbCmEvent::Rejected(Rej { reason: reason::STALE_CONNECTION, .. })
                if self.repeat_stale_hello(links, view, qpn).is_some() =>
            {
                return true;
            }
            IbCmEvent::Established => Ok(()),
            IbCmEvent::Reply(rep, _) => {
                self.take_reply(links, view, qpn, rep).ok_or(Reason::Refused)
            }
            IbCmEvent::Rejected(Rej { reason: reason::INVALID_MTU, .. }) => Err(Reason::Mtu),
            IbCmEvent::Rejected(_) => Err(Reason::Refused),
            IbCmEvent::TimedOut => Err(Reason::Unanswered),
            _ => Err(Reason::PeerLeft),
        };
        match outcome {
            Ok(()) => {
                self.by_qpn.entry(qpn).and_modify(|bridge| bridge.may_send = true);
                view.link.touch(qpn);
            }
            Err(reason) => self.end(links, view, qpn, reason),
        }
        true
    }

    pub fn end(&mut self, links: &mut Links, view: &mut View, qpn: Qpn, reason: Reason) {
        let Some(bridge) = self.by_qpn.remove(&qpn) else { return };
        if self.hellos.get(&bridge.addresses) == Some(&qpn) {
            self.take_hello(links, bridge.addresses);
        }
        if let Some(serial) = bridge.link {
            links.refuse_bridge(serial, reason);
            links.tend(view, serial);
        }
        self.release(view, bridge);
    }

    fn release(&mut self, view: &mut View, mut bridge: Box<Bridge>) {
        self.by_cm.remove(&bridge.cm);
        bridge.connection.state.requester = Requester::default();
        view.link.conclude_sending(view.timers, &bridge.qp, &mut bridge.connection);
        let (adapter, comm) = bridge.cm;
        let now = view.time();
        if view.managers.get(adapter).is_some() {
            view.manager(adapter).destroy(now, comm);
        }
        view.timers.cancel(Timer::Sends(Qpn(bridge.qp.number)));
        view.qp_numbers.give_back(index_of(bridge.qp.number), bridge.incarnation);
        view.events.push(Event::NodeReleased);
    }
}
