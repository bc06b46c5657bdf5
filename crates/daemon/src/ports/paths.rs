//! Paths between ports, and which addresses are on other hosts.

use std::net::{IpAddr, UdpSocket};

use softib_control::Failure;
use softib_transport::{AddressVector, GlobalRoute, Link, Port};
use softib_wire::cm::Path;
use softib_wire::{Gid, PERMISSIVE_LID, ROCE_PORT};

use super::Subnet;

/// About 0.5 s, as Linux has on RoCE. It is also the length of the timewait.
const ACK_TIMEOUT: u8 = 17;
/// 100 Gb/s, the port's speed.
const RATE: u8 = 16;

/// The path record from one port to another.
pub fn path_between(own: &Port, peer: &Port, traffic_class: u8) -> Path {
    let [local_gid, remote_gid] = match (own.link, own.ip_gid, peer.ip_gid) {
        (Link::Roce, Some(ours), Some(theirs))
            if ours.to_ipv4().is_some() == theirs.to_ipv4().is_some() =>
        {
            [ours, theirs]
        }
        _ => [own, peer].map(Port::default_gid),
    };
    let roce = own.link == Link::Roce;
    let [local_lid, remote_lid] = if roce { [PERMISSIVE_LID; 2] } else { [own.lid, peer.lid] };
    Path {
        local_lid,
        remote_lid,
        local_gid,
        remote_gid,
        rate: RATE,
        traffic_class,
        hop_limit: if roce { Port::ROCE_HOP_LIMIT } else { 0 },
        subnet_local: !roce,
        ack_timeout: ACK_TIMEOUT,
        ..Path::default()
    }
}

/// How `port` sends along a path that starts there.
pub fn address_vector(port: &Port, path: &Path) -> AddressVector {
    let roce = port.link == Link::Roce;
    let is_global = roce || path.hop_limit > 1 || path.remote_gid.is_multicast();
    AddressVector {
        global: is_global.then(|| GlobalRoute {
            dgid: path.remote_gid,
            flow_label: path.flow_label,
            sgid_index: port.gid_index(path.local_gid).unwrap_or(0) as u8,
            hop_limit: path.hop_limit,
            traffic_class: path.traffic_class,
        }),
        dlid: if roce { 0 } else { path.remote_lid },
        sl: path.sl,
        source_path_bits: 0,
        static_rate: path.rate,
        port: Port::NUMBER,
    }
}

impl Subnet {
    /// Whether packets from `port` to `address` leave the fabric.
    pub fn is_remote(&self, port: &Port, address: &AddressVector) -> bool {
        let is_routable = |route: GlobalRoute| {
            let source = port.gid(route.sgid_index.into()).filter(|gid| Some(*gid) == port.ip_gid);
            source
                .is_some_and(|source| source.to_ipv4().is_some() == route.dgid.to_ipv4().is_some())
        };
        let is_here = |other: &Port| other.answers_to(address);
        port.is_networked
            && address.global.is_some_and(is_routable)
            && !address.is_multicast()
            && self.find(is_here).is_none()
    }

    /// Whether packets from `port` for `address` leave the fabric, and the kernel knows a way there.
    pub fn has_route(&self, port: &Port, address: IpAddr) -> bool {
        let target = Port::remote(Gid::from_ip(address));
        let vector = address_vector(port, &path_between(port, &target, 0));
        self.is_remote(port, &vector) && self.check_route(port, &vector).is_ok()
    }

    /// The address that `port` uses for one that a program gives.
    pub fn route_from(
        &self,
        port: &Port,
        address: &AddressVector,
    ) -> Result<AddressVector, Failure> {
        let is_elsewhere = |_: &_| self.find(|other| other.answers_to(address)).is_none();
        let address = port.by_ipv4(address).filter(is_elsewhere).unwrap_or(*address);
        self.check_route(port, &address).map(|()| address)
    }

    /// Refuses an address on another host to which the kernel has no route. No packet is sent.
    fn check_route(&self, port: &Port, address: &AddressVector) -> Result<(), Failure> {
        let Some((source, route)) = port.ip_gid.zip(address.global) else { return Ok(()) };
        if !self.is_remote(port, address) {
            return Ok(());
        }
        let source = source.to_ip();
        let destination = route.dgid.to_ip();
        let connect = |socket: UdpSocket| socket.connect((destination, ROCE_PORT));
        let errno = match UdpSocket::bind((source, 0)).and_then(connect).map_err(Failure::from) {
            Ok(()) if source.is_loopback() == destination.is_loopback() => return Ok(()),
            Err(failure) if matches!(failure.errno, libc::EMFILE | libc::ENFILE | libc::ENOMEM) => {
                return Err(failure);
            }
            Err(Failure { errno: libc::EHOSTUNREACH, .. }) => libc::EHOSTUNREACH,
            _ => libc::ENETUNREACH,
        };
        Err(Failure::new(errno, format!("dgid: {source} has no route to {destination}")))
    }
}
