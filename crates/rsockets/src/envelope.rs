//! What goes before each datagram, over UDP and over UD alike. No I/O.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

const MAGIC: [u8; 3] = *b"sD1";

/// How to reach a socket's QP.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Station {
    pub qpn: u32,
    /// Random, so that a QP which has the same number later or elsewhere drops the message.
    pub qkey: u32,
    /// 0 on RoCE.
    pub lid: u16,
    pub gid: [u8; 16],
}

/// The header of a datagram, over UD or UDP.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Envelope {
    /// Without data it only shows that UD gets through.
    pub has_data: bool,
    pub sender: Station,
    /// The sender as the receiver knows it. Over UDP the kernel says that.
    pub from: SocketAddr,
    /// The receiver as the sender knows it.
    pub to: SocketAddr,
}

impl Envelope {
    /// Its size on the wire.
    pub const LENGTH: usize = 66;

    /// Its bytes.
    pub fn emit(&self) -> Vec<u8> {
        let Station { qpn, qkey, lid, gid } = self.sender;
        let kind = [self.has_data.into()];
        let qpn = qpn.to_be_bytes();
        let qkey = qkey.to_be_bytes();
        let lid = lid.to_be_bytes();
        let mut bytes = [&MAGIC[..], &kind, &qpn, &qkey, &lid, &gid].concat();
        for address in [self.from, self.to] {
            bytes.extend(as_ipv6(address.ip()).octets());
            bytes.extend(address.port().to_be_bytes());
        }
        bytes
    }

    /// Splits a datagram into its envelope and its payload.
    pub fn parse(bytes: &[u8]) -> Option<(Self, &[u8])> {
        let rest = &mut bytes.strip_prefix(&MAGIC)?;
        let has_data = take(rest)? != [0];
        let sender = Station {
            qpn: u32::from_be_bytes(take(rest)?),
            qkey: u32::from_be_bytes(take(rest)?),
            lid: u16::from_be_bytes(take(rest)?),
            gid: take(rest)?,
        };
        let mut address = || {
            let host = Ipv6Addr::from(take::<16>(rest)?).to_canonical();
            Some(SocketAddr::new(host, u16::from_be_bytes(take(rest)?)))
        };
        Some((Self { has_data, sender, from: address()?, to: address()? }, *rest))
    }
}

fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    let (first, rest) = bytes.split_first_chunk()?;
    *bytes = rest;
    Some(*first)
}

/// The address itself, or an IPv4 one as mapped.
pub fn as_ipv6(host: IpAddr) -> Ipv6Addr {
    match host {
        IpAddr::V4(host) => host.to_ipv6_mapped(),
        IpAddr::V6(host) => host,
    }
}

/// One form for an IPv4 address, whichever kind of socket names it.
pub fn canonical(mut address: SocketAddr) -> SocketAddr {
    address.set_ip(address.ip().to_canonical());
    address
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_envelope_round_trips_only_whole() {
        let sender = Station { qpn: 0x41, qkey: 99, lid: 3, gid: [7; 16] };
        let [from, to] = ["127.0.0.1:5", "[::1]:65535"].map(|text| text.parse().unwrap());
        let envelope = Envelope { has_data: true, sender, from, to };
        let bytes = [&envelope.emit()[..], b"data"].concat();
        assert_eq!(Envelope::parse(&bytes), Some((envelope, &bytes[Envelope::LENGTH..])));
        assert!((0..Envelope::LENGTH).all(|length| Envelope::parse(&bytes[..length]).is_none()));
        assert_eq!(Envelope::parse(&[0; 100]), None);
    }
}
