//! What carries a packet: InfiniBand's route headers, or RoCEv2's IP and UDP. And the invariant
//! CRC, which covers them too.

use arrayvec::ArrayVec;

use crate::packet::BTH_LENGTH;
use crate::{GRH_LENGTH, Grh, icrc};

pub const ROCE_PORT: u16 = 4791;
pub const ICRC_LENGTH: usize = 4;
const LRH_LENGTH: usize = 8;
const UDP_LENGTH: usize = 8;
const IPV4_LENGTH: usize = 20;
/// Without its ICRC. The headers' lengths could not say more.
const LONGEST_PACKET: usize = u16::MAX as usize - IPV4_LENGTH - UDP_LENGTH - ICRC_LENGTH;

/// The headers in front of a packet's BTH.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Network {
    InfiniBand {
        source_lid: u16,
        destination_lid: u16,
        sl: u8,
        grh: Option<Grh>,
    },
    /// `id` is IPv4's.
    Roce {
        ip: Grh,
        source_port: u16,
        id: u16,
    },
}

type Headers = ArrayVec<u8, { LRH_LENGTH + GRH_LENGTH + UDP_LENGTH }>;

impl Network {
    /// The GRH, or on RoCE what the IP header has in its place.
    pub fn grh(&self) -> Option<Grh> {
        match *self {
            Self::InfiniBand { grh, .. } => grh,
            Self::Roce { ip, .. } => Some(ip),
        }
    }

    pub fn is_ipv4(&self) -> bool {
        matches!(self, Self::Roce { ip, .. } if ip.is_ipv4())
    }

    /// The headers for a packet of `length` bytes from its BTH to its ICRC. The UDP checksum is
    /// left zero.
    pub fn emit(&self, length: usize) -> Headers {
        let mut headers = Headers::new();
        match *self {
            Self::InfiniBand { source_lid, destination_lid, sl, grh } => {
                let (next, route) = if grh.is_some() { (3, GRH_LENGTH) } else { (2, 0) };
                let words = ((LRH_LENGTH + route + length) / 4) as u16;
                let fields = [u16::from(sl) << 4 | next, destination_lid, words, source_lid];
                headers.extend(fields.into_iter().flat_map(u16::to_be_bytes));
                headers.extend(grh.iter().flat_map(|grh| grh.emit_before(length as u16, None)));
            }
            Self::Roce { ip, source_port, id } => {
                let length = (UDP_LENGTH + length) as u16;
                let unused = if ip.is_ipv4() { GRH_LENGTH - IPV4_LENGTH } else { 0 };
                headers.extend(ip.emit_before(length, Some(id))[unused..].iter().copied());
                let udp = [source_port, ROCE_PORT, length, 0];
                headers.extend(udp.into_iter().flat_map(u16::to_be_bytes));
            }
        }
        headers
    }

    /// The invariant CRC of a packet that has at least a BTH, and no ICRC yet.
    pub fn icrc(&self, packet: &[u8]) -> u32 {
        let mut headers = self.emit(packet.len() + ICRC_LENGTH);
        let mut crc = crc32fast::Hasher::new();
        // What switches and routers may change counts as ones.
        let mask_grh = |grh: &mut [u8]| {
            grh[0] |= 0x0f;
            for at in [1, 2, 3, 7] {
                grh[at] = 0xff;
            }
        };
        match self {
            Self::InfiniBand { grh: None, .. } => headers[0] |= 0xf0,
            Self::InfiniBand { .. } => {
                headers[..LRH_LENGTH].fill(0xff);
                mask_grh(&mut headers[LRH_LENGTH..]);
            }
            Self::Roce { .. } => {
                crc.update(&[0xff; LRH_LENGTH]);
                if self.is_ipv4() {
                    for at in [1, 8, 10, 11] {
                        headers[at] = 0xff;
                    }
                } else {
                    mask_grh(&mut headers);
                }
                let checksum = headers.len() - 2;
                headers[checksum..].fill(0xff);
            }
        }
        crc.update(&headers);
        let mut bth = [0; BTH_LENGTH];
        bth.copy_from_slice(&packet[..BTH_LENGTH]);
        bth[4] = 0xff;
        crc.update(&bth);
        crc.update(&packet[BTH_LENGTH..]);
        crc.finalize()
    }

    /// Gives the packet without its ICRC, if that is right.
    ///
    /// A UDP socket does not see IPv4's ID, so this accepts any that fits, and sets it. That
    /// leaves 16 bits of protection.
    pub fn check<'a>(&mut self, bytes: &'a [u8]) -> Option<&'a [u8]> {
        let (packet, found) = bytes.split_last_chunk()?;
        if !(BTH_LENGTH..=LONGEST_PACKET).contains(&packet.len()) {
            return None;
        }
        let difference = self.icrc(packet) ^ u32::from_le_bytes(*found);
        match self {
            _ if difference == 0 => {}
            Self::Roce { ip, id, .. } if ip.is_ipv4() => {
                *id ^= icrc::id_for(difference, bytes.len())?
            }
            _ => return None,
        }
        Some(packet)
    }
}
