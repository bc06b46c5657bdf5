//! Hello and HelloAck, which go through the communication manager on behalf of two sockets.

use std::net::SocketAddr;

use softib_adapter::control::Failure;
use softib_management::cm::{CmEvent, CommId, RESPONSE_TIMEOUT, RETRIES};
use softib_management::mad::Address;
use softib_sdp::INITIAL_BUFFERS;
use softib_sdp_link::{EndId, EndState, LINKS, Reason, flag};
use softib_transport::Port;
use softib_wire::cm::{Rep, Req};
use softib_wire::mad::GSI_QPN;
use softib_wire::sdp::{Buffers, Hello, HelloAck, PORT_SPACE};
use softib_wire::{DEFAULT_PKEY, Padded, QPN_MASK};

use super::namespace::{AdapterName, Connections, Linked};
use crate::cm::path_between;
use crate::management::address_of;
use crate::registry::Registry;

/// The handshake that is under way. On one fabric it ends within the call that began it.
pub struct Exchange {
    /// The client's and the server's.
    addresses: [SocketAddr; 2],
    active: (usize, CommId),
    passive: Option<(usize, CommId)>,
    /// What the Hello and the HelloAck said.
    buffers: [Option<Buffers>; 2],
    qpn: u32,
    is_established: bool,
}

/// From the first port and the client's address to the second and the server's.
pub(super) fn request_for(ports: [Port; 2], [client, server]: [SocketAddr; 2]) -> Req {
    Req {
        service_id: PORT_SPACE << 16 | u64::from(server.port()),
        remote_response_timeout: RESPONSE_TIMEOUT,
        local_response_timeout: RESPONSE_TIMEOUT,
        retry_count: 5,
        pkey: DEFAULT_PKEY,
        mtu: ports[0].mtu.min(ports[1].mtu) as u8,
        max_cm_retries: RETRIES,
        primary: path_between(&ports[0], &ports[1], 0),
        private_data: Padded(Hello::new(client, server.ip(), INITIAL_BUFFERS).emit()),
        ..Req::default()
    }
}

impl Registry {
    /// False if the event is not SDP's.
    pub fn on_sdp_event(&mut self, adapter: usize, comm: CommId, event: &CmEvent) -> bool {
        let Some(mut exchange) = self.sdp.exchange.take() else { return false };
        let (now, [client, server]) = (self.managers.now(), exchange.addresses);
        let is_ours = match event {
            CmEvent::Request(req, _)
                if req.service_id == PORT_SPACE << 16 | u64::from(server.port()) =>
            {
                let hello = Hello::parse(&req.private_data.0)
                    .filter(|hello| hello.ends() == (client, server.ip()));
                (exchange.passive, exchange.buffers[0]) =
                    (Some((adapter, comm)), hello.and_then(|hello| hello.buffers()));
                let private_data = Padded(HelloAck::new(INITIAL_BUFFERS).emit());
                let _ = self.manager(adapter).accept(
                    comm,
                    Rep { qpn: exchange.qpn + 1, private_data, ..Rep::default() },
                    0,
                );
                true
            }
            CmEvent::Reply(rep, _) if (adapter, comm) == exchange.active => {
                exchange.buffers[1] =
                    HelloAck::parse(&rep.private_data.0).and_then(|ack| ack.buffers());
                let _ = self.manager(adapter).establish(now, comm);
                true
            }
            CmEvent::Established if Some((adapter, comm)) == exchange.passive => {
                exchange.is_established = true;
                true
            }
            _ => false,
        };
        self.sdp.exchange = Some(exchange);
        is_ours
    }

    fn exchange_hellos(
        &mut self,
        adapters: [&AdapterName; 2],
        addresses: [SocketAddr; 2],
    ) -> Result<(Connections, [Buffers; 2]), Failure> {
        let [own, target] = adapters.map(|(node, device)| self.adapter(node, device));
        let (own, target) = (own?, target?);
        let ports = [own, target].map(|adapter| self.subnet.port(adapter));
        // These QPs have no record, and their numbers only have to differ from those in use. One
        // that does not is refused as stale, and the connection stays on TCP.
        self.sdp.last_qpn = self.sdp.last_qpn.wrapping_add(2);
        let qpn = (QPN_MASK - 2).wrapping_sub(self.sdp.last_qpn % (QPN_MASK / 2 + 1));
        let req = Req { qpn, ..request_for(ports, addresses) };
        let active = (
            own,
            self.manager(own).connect(
                Address { port: address_of(&ports[1]), qpn: GSI_QPN },
                req,
                0,
            ),
        );
        self.sdp.exchange = Some(Exchange {
            addresses,
            active,
            passive: None,
            buffers: [None; 2],
            qpn,
            is_established: false,
        });
        self.run_managers();
        match self.sdp.exchange.take() {
            Some(Exchange {
                passive: Some(passive),
                buffers: [Some(hello), Some(ack)],
                is_established: true,
                ..
            }) => Ok(([active, passive], [hello, ack])),
            failed => {
                self.end_sdp_connections(
                    [active].into_iter().chain(failed.and_then(|failed| failed.passive)),
                );
                Err(Failure::new(libc::ENETUNREACH, "the communication manager refused the Hello"))
            }
        }
    }

    pub(super) fn end_sdp_connections(
        &mut self,
        connections: impl IntoIterator<Item = (usize, CommId)>,
    ) {
        let now = self.managers.now();
        for (adapter, comm) in connections {
            if self.managers.get(adapter).is_some() {
                self.manager(adapter).destroy(now, comm);
            }
        }
    }

    /// `ends` have offered, the active one first. Either may have gone back to TCP meanwhile.
    fn link(
        &mut self,
        key: u64,
        ends: [EndId; 2],
        adapters: [&AdapterName; 2],
        listener: Option<EndId>,
    ) -> Result<(), Failure> {
        let addresses =
            self.sdp.namespace(key).in_state(ends[0], EndState::Offered)?.end.addresses();
        let (connections, [hello, ack]) = self.exchange_hellos(adapters, addresses)?;
        let namespace = self.sdp.namespace(key);
        let index =
            namespace.link_indices.take(namespace.links.len(), LINKS).map(|(index, _)| index);
        let region = &namespace.region;
        let parts = index.ok().and_then(|index| {
            Some((
                index,
                region.blank_link(index)?,
                region.handle(ends[0])?,
                region.handle(ends[1])?,
            ))
        });
        let Some((index, link, active, passive)) = parts else {
            self.end_sdp_connections(connections);
            return Err(Failure::new(
                libc::ENOBUFS,
                format!(
                    "the daemon is out of address space, or at its limit of {LINKS} SDP connections"
                ),
            ));
        };
        link.set_up(0, ends[0], ack);
        link.set_up(1, ends[1], hello);
        [active, passive]
            .iter()
            .enumerate()
            .for_each(|(side, handle)| handle.end.set_link(index, side));
        let passive_state = if listener.is_some() { EndState::Unclaimed } else { EndState::Linked };
        let joined = [(active, EndState::Linked), (passive, passive_state)]
            .map(|(handle, state)| handle.end.change_state(EndState::Offered, state));
        link.go_live_if(joined == [true; 2]);
        if joined != [true; 2] {
            [active, passive].iter().for_each(|handle| handle.end.give_reason(Reason::PeerLeft));
        }
        [active, passive].iter().for_each(|handle| handle.stir());
        namespace.links.insert(
            index,
            Linked { ends, connections: connections.into(), bridge: None, listener, sent: [0; 2] },
        );
        Ok(())
    }

    pub(super) fn offer_sdp(
        &mut self,
        key: u64,
        end: EndId,
        adapter: AdapterName,
    ) -> Result<(), Failure> {
        let namespace = self.sdp.namespace(key);
        let own = namespace.in_state(end, EndState::Offered)?.end;
        let ([local, peer], is_passive) = (own.addresses(), own.has(flag::PASSIVE));
        let waiting = namespace.offers.remove(&[peer, local]);
        let Some((other, its_adapter)) =
            waiting.filter(|(other, _)| namespace.is_same_connection([end, *other]))
        else {
            namespace.offers.insert([local, peer], (end, adapter));
            return Ok(());
        };
        let mut ends = [(end, adapter), (other, its_adapter)];
        if is_passive {
            ends.reverse();
        }
        let [active, passive] = ends;
        if !self.link.carries_all() {
            return self.link(key, [active.0, passive.0], [&active.1, &passive.1], None);
        }
        self.open_bridge(key, active.0, &active.1, Some(&passive.1))?;
        self.sdp
            .namespace(key)
            .offers
            .insert(if is_passive { [local, peer] } else { [peer, local] }, passive);
        Ok(())
    }

    pub(super) fn connect_sdp(
        &mut self,
        key: u64,
        end: EndId,
        adapter: AdapterName,
    ) -> Result<(), Failure> {
        let own = self.sdp.namespace(key).in_state(end, EndState::Offered)?.end;
        let addresses @ [_, server] = own.addresses();
        if own.has(flag::WANTS_SDP) && self.source_towards(key, &adapter, server)?.is_some() {
            return self.open_bridge(key, end, &adapter, None);
        }
        let namespace = self.sdp.namespace(key);
        let (listener, its_adapter) =
            namespace.listener(server).map(|listener| (listener.end, listener.adapter.clone()))?;
        if self.link.carries_all() {
            return self.open_bridge(key, end, &adapter, Some(&its_adapter));
        }
        let passive = self.sdp.namespace(key).await_accept(listener, addresses)?;
        self.link(key, [end, passive], [&adapter, &its_adapter], Some(listener))
    }
}
