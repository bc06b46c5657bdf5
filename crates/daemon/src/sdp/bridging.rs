//! Hello and HelloAck for a connection on the packet link, whose ends each get a bridge.

use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::Ordering::Relaxed;

use rustix::net::SocketType;
use softib_control::{Failure, SdpBridge};
use softib_management::cm::{CommId, IbCmEvent, Terms};
use softib_management::mad::Address;
use softib_sdp::INITIAL_BUFFERS;
use softib_sdp_link::advert::Listener;
use softib_sdp_link::{Announcement, Crossing, Reason, identity, tcp, waker};
use softib_shm::Interest;
use softib_transport::packets::Requester;
use softib_transport::{Port, QpAttributes, QpState, QpType, QueuePair};
use softib_wire::cm::{Rej, Rep, Req, reason};
use softib_wire::mad::GSI_QPN;
use softib_wire::sdp::{Hello, HelloAck, PORT_SPACE};
use softib_wire::{DEFAULT_PKEY, Mtu, Padded, Psn};

use super::Family;
use super::bridge::Bridge;
use super::kept::Kept;
use crate::cm::{address_vector, path_between};
use crate::link::Connection;
use crate::management::{address_of, random};
use crate::registry::Registry;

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

impl Registry {
    /// The node's own address, if SDP to `peer` goes to another fabric.
    pub(super) fn source_towards(&mut self, family: &Family, peer: SocketAddr) -> Option<IpAddr> {
        let adapter = self.adapter(&family.adapter.0, &family.adapter.1).ok()?;
        let port = self.subnet.port(adapter);
        let leaves = family.namespace == self.sdp.own_namespace && self.has_route(&port, peer.ip());
        port.ip_gid.filter(|_| leaves).map(|gid| gid.to_ip())
    }

    /// For a new link that is to be bridged: sends its Hello, or gives it one that has come.
    pub(super) fn find_bridge(&mut self, serial: u64) {
        let sdp = &mut self.sdp;
        let Some(Kept { socket, family, .. }) = sdp.kept.get(&serial) else { return };
        let [local, peer] = socket.addresses;
        let outcome = match socket.bridge {
            Some(SdpBridge::Local(cookie)) => {
                let is_peer =
                    |other: &u64| sdp.kept.get(other).is_some_and(|it| it.socket.cookie == cookie);
                match sdp.offers.get(&[peer, local]).copied().filter(is_peer) {
                    Some(other) if socket.is_passive => {
                        sdp.offers.remove(&[peer, local]);
                        sdp.offers.insert([local, peer], serial);
                        self.send_hello(other, Some(serial)).map(drop)
                    }
                    Some(other) => self.send_hello(serial, Some(other)).map(drop),
                    None => {
                        sdp.offers.insert([local, peer], serial);
                        Ok(())
                    }
                }
            }
            _ if family.namespace != sdp.own_namespace => Err(Failure::invalid("not our network")),
            _ if !socket.is_passive => self.send_hello(serial, None).map(drop),
            _ => {
                match self.take_hello([local, peer]) {
                    Some(qpn) => self.join_bridge(qpn, serial),
                    None => _ = self.sdp.offers.insert([local, peer], serial),
                }
                Ok(())
            }
        };
        if outcome.is_err() {
            self.refuse_bridge(serial, Reason::Limit);
        }
    }

    /// The bridge that waits for this connection's `accept`, which then waits no more.
    fn take_hello(&mut self, addresses: [SocketAddr; 2]) -> Option<u32> {
        let qpn = self.sdp.hellos.remove(&addresses)?;
        self.sdp.board.hellos[usize::from(addresses[1].port())].fetch_sub(1, Relaxed);
        Some(qpn)
    }

    fn join_bridge(&mut self, qpn: u32, serial: u64) {
        let sdp = &mut self.sdp;
        let Some((bridge, kept)) = sdp.bridges.get_mut(&qpn).zip(sdp.kept.get_mut(&serial)) else {
            return;
        };
        (bridge.link, kept.bridge) = (Some(serial), Some(qpn));
        if let Some(crossing) = &bridge.crossing {
            crossing.present(kept.parts.link());
            bridge.arrivals = Some(Interest::NEWS);
            self.touch(qpn);
        }
    }

    /// Tells a link that nothing further will cross.
    pub(super) fn refuse_bridge(&mut self, serial: u64, reason: Reason) {
        let Some(kept) = self.sdp.kept.get_mut(&serial) else { return };
        let linked = kept.parts.linked();
        if !linked.link.theirs().announcement().has(Announcement::BROKEN) {
            Crossing::finish(linked.link, reason);
            linked.link.own().signal(Interest::NEWS, |sleeper| linked.bell.knock(sleeper));
        }
        if self.sdp.offers.get(&kept.socket.addresses) == Some(&serial) {
            self.sdp.offers.remove(&kept.socket.addresses);
        }
        kept.bridge = None;
    }

    fn add_bridge(
        &mut self,
        addresses: [SocketAddr; 2],
        cm: (usize, CommId),
        (number, incarnation): (u32, u32),
        (terms, is_local): (Terms, bool),
    ) -> &mut Bridge {
        let (port, node) = (self.subnet.port(cm.0), self.subnet.adapters[cm.0].node.clone());
        let attributes = QpAttributes {
            state: QpState::Rts,
            timeout: ACK_TIMEOUT,
            retry_count: RETRIES,
            ..terms.0
        };
        let qp = QueuePair { number, qp_type: QpType::Rc, pd: 0, receive_pd: 0, port, attributes };
        self.socket_users.push(node.clone());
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
        self.sdp.bridges_by_cm.insert(cm, number);
        self.sdp.bridges.entry(number).insert_entry(Box::new(bridge)).into_mut()
    }

    fn adapter_of(&mut self, serial: u64) -> Result<usize, Failure> {
        let kept =
            self.sdp.kept.get(&serial).ok_or_else(|| Failure::invalid("the link has gone"))?;
        let (node, device) = kept.family.adapter.clone();
        self.adapter(&node, &device)
    }

    /// Sends a link's Hello, to the adapter of another link or else to its peer's host. Gives the
    /// new bridge's number.
    fn send_hello(&mut self, serial: u64, target: Option<u64>) -> Result<u32, Failure> {
        let adapter = self.adapter_of(serial)?;
        let target = target.map(|other| self.adapter_of(other)).transpose()?;
        let kept = &self.sdp.kept[&serial];
        let addresses @ [client, server] = kept.socket.addresses;
        let mut hello = revised(Hello::new(client, server.ip(), INITIAL_BUFFERS).emit());
        hello[IS_CONNECTED_AT] = is_connected(kept).into();
        let far = || Port::remote(softib_wire::Gid::from_ip(server.ip()));
        let ports =
            [self.subnet.port(adapter), target.map_or_else(far, |target| self.subnet.port(target))];
        let number = self.take_qp_number()?;
        let mut req = Req {
            service_id: PORT_SPACE << 16 | u64::from(server.port()),
            qpn: number.0,
            starting_psn: Psn::new(random()).value(),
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
        let comm = self.manager(adapter).connect(address, req, 0);
        let own = QpAttributes {
            address: address_vector(&ports[0], &req.primary),
            ..QpAttributes::default()
        };
        self.add_bridge(
            addresses,
            (adapter, comm),
            number,
            (Terms::offered(&req, own), target.is_some()),
        );
        self.join_bridge(number.0, serial);
        Ok(number.0)
    }

    /// One host remembers a QP of the other's last daemon that had the same number. It has now ended
    /// that connection, and a new Hello has new numbers.
    fn repeat_stale_hello(&mut self, qpn: u32) -> Option<()> {
        let old = self.sdp.bridges.get(&qpn).filter(|old| {
            old.crossing.is_none()
                && !old.connection.is_local
                && old.stale_hellos < MOST_STALE_HELLOS
        })?;
        let (serial, stale_hellos) = (old.link?, old.stale_hellos + 1);
        let new = self.send_hello(serial, None).ok()?;
        self.sdp.bridges.get_mut(&new)?.stale_hellos = stale_hellos;
        self.sdp.bridges.remove(&qpn).map(|old| self.release_bridge(old))
    }

    /// The link that a Hello is for, or `Some(None)` if it is to wait for one.
    fn find_passive(
        &mut self,
        (adapter, comm): (usize, CommId),
        req: &Req,
        addresses @ [server, client]: [SocketAddr; 2],
    ) -> Option<Option<u64>> {
        let offer = self.sdp.offers.get(&addresses).and_then(|serial| self.sdp.kept.get(serial));
        let Some(gid) = self.remote_peer(adapter, comm) else {
            return Some(Some(offer?.parts.serial));
        };
        // Another host may speak only for its own address, and only to ours.
        let hosts = [self.subnet.port(adapter).ip_gid?, gid].map(|gid| gid.to_ip());
        (hosts == [server.ip(), client.ip()]).then_some(())?;
        // An offer may be of an earlier connection between the same addresses.
        if req.private_data.0[IS_CONNECTED_AT] != 0 {
            let is_open =
                identity::look_up(addresses).is_some_and(|it| it.state == tcp::ESTABLISHED);
            return is_open.then(|| offer.filter(|it| is_connected(it)).map(|it| it.parts.serial));
        }
        let listener = Listener::at(server, waker::unix_socket(SocketType::DGRAM).ok()?);
        matches!(listener, Listener::Advertised(_)).then_some(None)
    }

    fn answer_hello(&mut self, cm: (usize, CommId), req: &Req) -> Result<(), u16> {
        let (port, remote) = (self.subnet.port(cm.0), self.remote_peer(cm.0, cm.1));
        let hello = Hello::parse(&req.private_data.0)
            .filter(|_| req.private_data.0.last() == Some(&REVISION))
            .and_then(|hello| Some((hello.ends(), hello.buffers()?)));
        let ((client, server), buffers) = hello.ok_or(reason::CONSUMER)?;
        Mtu::from_code(req.mtu.into()).filter(|mtu| *mtu <= port.mtu).ok_or(reason::INVALID_MTU)?;
        let addresses = [SocketAddr::new(server, req.service_id as u16), client];
        let serial = self.find_passive(cm, req, addresses).ok_or(reason::INVALID_SERVICE_ID)?;
        self.take_hello(addresses).inspect(|earlier| self.end_bridge(*earlier, Reason::PeerLeft));
        let same_port = self.sdp.board.hellos[usize::from(client.port())].load(Relaxed);
        if serial.is_none() && (self.sdp.hellos.len() >= MOST_UNACCEPTED || same_port == u8::MAX) {
            return Err(reason::INVALID_SERVICE_ID);
        }
        let mut path = req.primary.reversed();
        path.remote_gid = remote.unwrap_or(path.remote_gid);
        let number @ (qpn, _) = self.take_qp_number().map_err(|_| reason::CONSUMER)?;
        let own = QpAttributes {
            address: address_vector(&port, &path),
            rq_psn: Psn::new(random()),
            ..QpAttributes::default()
        };
        let terms = (Terms::requested(req, own), remote.is_none());
        self.add_bridge(addresses, cm, number, terms).crossing = Some(Crossing::new(buffers));
        if let Some(serial) = serial {
            self.sdp.offers.remove(&addresses);
            self.join_bridge(qpn, serial);
        } else {
            self.sdp.hellos.insert(addresses, qpn);
            self.sdp.board.hellos[usize::from(client.port())].fetch_add(1, Relaxed);
        }
        let private_data = Padded(revised(HelloAck::new(INITIAL_BUFFERS).emit()));
        let rep = Rep { qpn, starting_psn: own.rq_psn.value(), private_data, ..Rep::default() };
        let _ = self.manager(cm.0).accept(cm.1, rep, 0);
        Ok(())
    }

    fn take_reply(&mut self, qpn: u32, rep: &Rep) -> Option<()> {
        let bridge = self.sdp.bridges.get_mut(&qpn)?;
        bridge.qp.attributes = Terms(bridge.qp.attributes).replied(rep).0;
        bridge.connection.requester = Requester::new(bridge.qp.attributes.sq_psn);
        let ack = HelloAck::parse(&rep.private_data.0);
        let buffers = ack.filter(|_| rep.private_data.0.last() == Some(&REVISION))?.buffers()?;
        bridge.crossing = Some(Crossing::new(buffers));
        let (serial, cm, now) = (bridge.link?, bridge.cm, self.managers.now());
        self.manager(cm.0).establish(now, cm.1).ok()?;
        self.join_bridge(qpn, serial);
        Some(())
    }

    /// False if the event is not a bridge's.
    pub fn on_bridge_event(&mut self, cm: (usize, CommId), event: &IbCmEvent) -> bool {
        let now = self.managers.now();
        if let IbCmEvent::Request(req, _) = event
            && req.service_id >> 16 == PORT_SPACE
        {
            if let Err(reason) = self.answer_hello(cm, req) {
                let _ = self.manager(cm.0).reject(now, cm.1, Rej { reason, ..Rej::default() });
                self.manager(cm.0).destroy(now, cm.1);
            }
            return true;
        }
        let Some(&qpn) = self.sdp.bridges_by_cm.get(&cm) else { return false };
        let outcome = match event {
            IbCmEvent::Rejected(Rej { reason: reason::STALE_CONNECTION, .. })
                if self.repeat_stale_hello(qpn).is_some() =>
            {
                return true;
            }
            IbCmEvent::Established => Ok(()),
            IbCmEvent::Reply(rep, _) => self.take_reply(qpn, rep).ok_or(Reason::Refused),
            IbCmEvent::Rejected(Rej { reason: reason::INVALID_MTU, .. }) => Err(Reason::Mtu),
            IbCmEvent::Rejected(_) => Err(Reason::Refused),
            IbCmEvent::TimedOut => Err(Reason::Unanswered),
            _ => Err(Reason::PeerLeft),
        };
        match outcome {
            Ok(()) => {
                self.sdp.bridges.entry(qpn).and_modify(|bridge| bridge.may_send = true);
                self.touch(qpn);
            }
            Err(reason) => self.end_bridge(qpn, reason),
        }
        true
    }

    pub(super) fn end_bridge(&mut self, qpn: u32, reason: Reason) {
        let Some(bridge) = self.sdp.bridges.remove(&qpn) else { return };
        if self.sdp.hellos.get(&bridge.addresses) == Some(&qpn) {
            self.take_hello(bridge.addresses);
        }
        if let Some(serial) = bridge.link {
            self.refuse_bridge(serial, reason);
            self.tend(serial);
        }
        self.release_bridge(bridge);
    }

    fn release_bridge(&mut self, mut bridge: Box<Bridge>) {
        self.sdp.bridges_by_cm.remove(&bridge.cm);
        bridge.connection.requester = Requester::default();
        self.conclude_sending(&bridge.qp, &mut bridge.connection);
        let ((adapter, comm), now) = (bridge.cm, self.managers.now());
        if self.managers.get(adapter).is_some() {
            self.manager(adapter).destroy(now, comm);
        }
        self.give_back_qp_number(bridge.qp.number, bridge.incarnation);
        self.release_node(&bridge.node);
    }
}
