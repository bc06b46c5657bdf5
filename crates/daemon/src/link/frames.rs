//! Packets that are on their way out, with where each goes.

use std::ops::Range;

use softib_transport::{AddressVector, GlobalRoute, Link, Port};
use softib_wire::packet::Header;
use softib_wire::{Gid, Grh, Network, ROCE_PORT};

use super::pacing::Ends;
use crate::handles::{AdapterId, Qpn};

/// A packet's ends. Within the fabric it says more than headers do, for explanations.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Envelope {
    pub source: Port,
    /// Known only for a local packet.
    pub source_qpn: Qpn,
    pub destination: AddressVector,
    pub is_local: bool,
    /// Which of the adapters that share an IP address a MAD is for, as a MAC address would say.
    pub adapter: Option<AdapterId>,
}

impl Envelope {
    /// The ends of a packet from another host, as its IP header has them.
    pub fn from_host(source: Gid, destination: Gid) -> Self {
        let route = GlobalRoute { dgid: destination, ..GlobalRoute::default() };
        Self {
            source: Port::remote(source),
            source_qpn: Qpn(0),
            destination: AddressVector { global: Some(route), ..AddressVector::default() },
            is_local: false,
            adapter: None,
        }
    }

    /// The two hosts' addresses, for a unicast that leaves the fabric.
    pub fn hosts(&self) -> Option<Ends> {
        let (own, route) = self.source.ip_gid.zip(self.destination.global)?;
        (!self.is_local && !route.dgid.is_multicast()).then(|| (own.to_ip(), route.dgid.to_ip()))
    }

    /// Whether it is a multicast that other hosts get too.
    pub fn is_for_all_hosts(&self) -> bool {
        self.destination.global.is_some_and(|route| {
            self.source.meets_hosts_in(route.dgid)
                && self.source.gid(route.sgid_index.into()) == self.source.ip_gid
        })
    }

    pub fn network(&self) -> Network {
        let source = self.source;
        let AddressVector { dlid, sl, .. } = self.destination;
        let grh = source.grh_towards(&self.destination);
        match grh.filter(|_| source.link == Link::Roce) {
            Some(ip) => Network::Roce { ip, source_port: ROCE_PORT, id: 0 },
            None => Network::InfiniBand { source_lid: source.lid, destination_lid: dlid, sl, grh },
        }
    }
}

/// A packet that has passed the link's checks, and is kept for later.
pub struct KeptPacket {
    pub envelope: Envelope,
    pub grh: Option<Grh>,
    pub header: Header,
    pub payload: Vec<u8>,
}

impl KeptPacket {
    pub fn new(
        (envelope, grh): (&Envelope, Option<Grh>),
        (header, payload): (&Header, &[u8]),
    ) -> Self {
        Self { envelope: *envelope, grh, header: *header, payload: payload.to_vec() }
    }
}

pub type Frame = (Envelope, Range<usize>);

/// One after another in one buffer, each from its BTH to its ICRC.
#[derive(Default)]
pub struct Frames {
    pub bytes: Vec<u8>,
    pub list: Vec<Frame>,
}

impl Frames {
    pub fn emit(&mut self, envelope: &Envelope, header: Header, payload: &[u8]) {
        let start = self.bytes.len();
        header.emit(payload, &mut self.bytes);
        let icrc = envelope.network().icrc(&self.bytes[start..]);
        self.bytes.extend_from_slice(&icrc.to_le_bytes());
        self.list.push((*envelope, start..self.bytes.len()));
    }

    pub fn push(&mut self, envelope: Envelope, packet: &[u8]) {
        let start = self.bytes.len();
        self.bytes.extend_from_slice(packet);
        self.list.push((envelope, start..self.bytes.len()));
    }

    pub fn pop(&mut self) -> Option<(Envelope, Vec<u8>)> {
        self.list.pop().map(|(envelope, range)| (envelope, self.bytes.split_off(range.start)))
    }

    pub fn clear(&mut self) {
        self.bytes.clear();
        self.list.clear();
    }
}
