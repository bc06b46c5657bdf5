//! The 40 bytes that open every datagram's receive buffer.

use std::net::Ipv4Addr;

use crate::Gid;

pub const GRH_LENGTH: usize = 40;

const IPV4_LENGTH: usize = 20;
const UDP_LENGTH: u16 = 8;
/// BTH, DETH and ICRC.
const DATAGRAM_OVERHEAD: u16 = 12 + 8 + 4;
const NEXT_HEADER_BTH: u8 = 0x1b;
const NEXT_HEADER_UDP: u8 = 17;
const DONT_FRAGMENT: u8 = 0x40;

/// A global route header or, on RoCE, the IP header that stands in for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grh {
    pub source: Gid,
    pub destination: Gid,
    pub traffic_class: u8,
    pub flow_label: u32,
    pub hop_limit: u8,
}

impl Grh {
    /// The header of a datagram with `payload` bytes after its DETH, immediate data included.
    pub fn emit(&self, payload: u16, roce: bool) -> [u8; GRH_LENGTH] {
        let udp = if roce { UDP_LENGTH } else { 0 };
        self.emit_before(payload.next_multiple_of(4) + DATAGRAM_OVERHEAD + udp, roce.then_some(0))
    }

    pub fn is_ipv4(&self) -> bool {
        self.source.to_ipv4().and(self.destination.to_ipv4()).is_some()
    }

    /// The header of `following` bytes. On RoCE it has an `id`, which only IPv4 uses.
    pub(crate) fn emit_before(&self, following: u16, id: Option<u16>) -> [u8; GRH_LENGTH] {
        let mut bytes = [0; GRH_LENGTH];
        if let (Some(id), Some(source), Some(destination)) =
            (id, self.source.to_ipv4(), self.destination.to_ipv4())
        {
            let header = &mut bytes[GRH_LENGTH - IPV4_LENGTH..];
            header[..2].copy_from_slice(&[0x45, self.traffic_class]);
            header[2..4].copy_from_slice(&(following + IPV4_LENGTH as u16).to_be_bytes());
            header[4..6].copy_from_slice(&id.to_be_bytes());
            header[6..10].copy_from_slice(&[DONT_FRAGMENT, 0, self.hop_limit, NEXT_HEADER_UDP]);
            header[12..16].copy_from_slice(&source.octets());
            header[16..].copy_from_slice(&destination.octets());
            let checksum = internet_checksum(header);
            header[10..12].copy_from_slice(&checksum.to_be_bytes());
            return bytes;
        }
        let first = 6 << 28 | u32::from(self.traffic_class) << 20 | self.flow_label & 0xf_ffff;
        bytes[..4].copy_from_slice(&first.to_be_bytes());
        bytes[4..6].copy_from_slice(&following.to_be_bytes());
        bytes[6] = if id.is_some() { NEXT_HEADER_UDP } else { NEXT_HEADER_BTH };
        bytes[7] = self.hop_limit;
        bytes[8..24].copy_from_slice(&self.source.0);
        bytes[24..].copy_from_slice(&self.destination.0);
        bytes
    }

    pub fn parse(bytes: &[u8; GRH_LENGTH]) -> Option<Self> {
        let header = &bytes[GRH_LENGTH - IPV4_LENGTH..];
        // The bytes before an IPv4 header are undefined, so only its checksum can identify it.
        if header[0] == 0x45 && internet_checksum(header) == 0 {
            let gid =
                |at: usize| Some(Gid::from_ipv4(Ipv4Addr::from(*header[at..].first_chunk()?)));
            return Some(Self {
                source: gid(12)?,
                destination: gid(16)?,
                traffic_class: header[1],
                flow_label: 0,
                hop_limit: header[8],
            });
        }
        let first = u32::from_be_bytes(*bytes.first_chunk()?);
        (first >> 28 == 6).then_some(Self {
            source: Gid(*bytes[8..].first_chunk()?),
            destination: Gid(*bytes.last_chunk()?),
            traffic_class: (first >> 20) as u8,
            flow_label: first & 0xf_ffff,
            hop_limit: bytes[7],
        })
    }
}

/// IP's checksum of an even number of bytes, up to 128 KiB.
pub fn internet_checksum(bytes: &[u8]) -> u16 {
    let words = bytes.as_chunks::<2>().0.iter().map(|pair| u32::from(u16::from_be_bytes(*pair)));
    let sum: u32 = words.sum();
    let folded = (sum & 0xffff) + (sum >> 16);
    !((folded + (folded >> 16)) as u16)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn between(source: Gid, destination: Gid) -> Grh {
        Grh { source, destination, traffic_class: 3, flow_label: 0, hop_limit: 64 }
    }

    #[test]
    fn checksum_matches_a_known_ipv4_header() {
        let header =
            [0x45, 0, 0, 0x73, 0, 0, 0x40, 0, 0x40, 0x11, 0, 0, 192, 168, 0, 1, 192, 168, 0, 199];
        assert_eq!(internet_checksum(&header), 0xb861);
    }

    #[test]
    fn headers_round_trip() {
        let mapped = |last| Gid::from_ipv4(Ipv4Addr::new(192, 0, 2, last));
        for grh in [between(Gid::link_local(1), Gid::link_local(2)), between(mapped(2), mapped(3))]
        {
            for roce in [false, true] {
                assert_eq!(Grh::parse(&grh.emit(100, roce)), Some(grh));
            }
        }
        assert_eq!(Grh::parse(&[0; GRH_LENGTH]), None);
    }

    #[test]
    fn ipv4_header_fills_the_second_half() {
        let gid = Gid::from_ipv4(Ipv4Addr::LOCALHOST);
        let bytes = between(gid, gid).emit(1024, true);
        assert_eq!(bytes[20], 0x45);
        assert_eq!(u16::from_be_bytes([bytes[22], bytes[23]]), 1076);
    }
}
