//! The messages of the Sockets Direct Protocol.

use std::net::{IpAddr, SocketAddr};

use crate::Padded;

/// The upper part of its service ids.
pub const PORT_SPACE: u64 = 0x0001;
pub const VERSION: u8 = 0x22;

/// Message ids.
pub mod mid {
    pub const HELLO: u8 = 0x00;
    pub const HELLO_ACK: u8 = 0x01;
    pub const DISCONN: u8 = 0x02;
    pub const ABORT_CONN: u8 = 0x03;
    pub const CH_RCV_BUF: u8 = 0x0b;
    pub const CH_RCV_BUF_ACK: u8 = 0x0c;
    pub const SUSP_COMM: u8 = 0x0d;
    pub const SUSP_COMM_ACK: u8 = 0x0e;
    pub const DATA: u8 = 0xff;

    /// A message id's name, as OFED's statistics have it.
    pub fn name(mid: u8) -> &'static str {
        match mid {
            HELLO => "SDP_MID_HELLO",
            HELLO_ACK => "SDP_MID_HELLO_ACK",
            DISCONN => "SDP_MID_DISCONN",
            ABORT_CONN => "SDP_MID_ABORT",
            CH_RCV_BUF => "SDP_MID_CHRCVBUF",
            CH_RCV_BUF_ACK => "SDP_MID_CHRCVBUF_ACK",
            DATA => "SDP_MID_DATA",
            _ => "unknown",
        }
    }
}

/// The base header of every message. It is on the data path, and so spelled out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Bsdh {
    pub mid: u8,
    pub flags: u8,
    /// The receive buffers that the sender has posted now.
    pub bufs: u16,
    /// With this header.
    pub length: u32,
    pub mseq: u32,
    pub mseq_ack: u32,
}

impl Bsdh {
    pub const LENGTH: usize = 16;
    /// The last byte of the payload is urgent.
    pub const OOB_PRESENT: u8 = 1;
    pub const OOB_PENDING: u8 = 2;

    #[inline]
    pub fn from_bytes(bytes: [u8; Self::LENGTH]) -> Self {
        let all = u128::from_be_bytes(bytes);
        Self {
            mid: (all >> 120) as u8,
            flags: (all >> 112) as u8,
            bufs: (all >> 96) as u16,
            length: (all >> 64) as u32,
            mseq: (all >> 32) as u32,
            mseq_ack: all as u32,
        }
    }

    #[inline]
    pub fn emit(&self) -> [u8; Self::LENGTH] {
        let front = u32::from(self.mid) << 24 | u32::from(self.flags) << 16 | u32::from(self.bufs);
        let words = [front, self.length, self.mseq, self.mseq_ack];
        words.into_iter().fold(0, |all, word| all << 32 | u128::from(word)).to_be_bytes()
    }
}

layout! {
    /// The private data of the REQ. Sizes include the BSDH.
    struct Hello [92] {
        bsdh: Padded<16> = [0],
        version: u8 = [16],
        ip_version: u8 = [17, 0, 4],
        max_adverts: u8 = [19],
        desired_remote_size: u32 = [20],
        local_size: u32 = [24],
        source_port: u16 = [28],
        source: Padded<16> = [32],
        destination: Padded<16> = [48],
    }

    /// The private data of the REP.
    struct HelloAck [196] {
        bsdh: Padded<16> = [0],
        version: u8 = [16],
        max_adverts: u8 = [19],
        local_size: u32 = [20],
    }
}

/// What one side tells the other of its receive buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Buffers {
    pub count: u16,
    pub size: u32,
}

fn greeting(mid: u8, length: usize, buffers: Buffers) -> Padded<16> {
    Padded(Bsdh { mid, bufs: buffers.count, length: length as u32, ..Bsdh::default() }.emit())
}

/// `None` unless it is the expected message, of major version 2.
fn buffers_of(bsdh: Padded<16>, mid: u8, version: u8, size: u32) -> Option<Buffers> {
    let bsdh = Bsdh::from_bytes(bsdh.0);
    let valid = bsdh.mid == mid && version >> 4 == VERSION >> 4 && size as usize > Bsdh::LENGTH;
    valid.then_some(Buffers { count: bsdh.bufs, size })
}

impl Hello {
    pub fn new(source: SocketAddr, destination: IpAddr, buffers: Buffers) -> Self {
        let padded = |address| match address {
            IpAddr::V4(address) => Padded(address.to_ipv6_compatible().octets()),
            IpAddr::V6(address) => Padded(address.octets()),
        };
        Self {
            bsdh: greeting(mid::HELLO, Self::LENGTH, buffers),
            version: VERSION,
            ip_version: if destination.is_ipv4() { 4 } else { 6 },
            max_adverts: 1,
            desired_remote_size: buffers.size,
            local_size: buffers.size,
            source_port: source.port(),
            source: padded(source.ip()),
            destination: padded(destination),
        }
    }

    pub fn buffers(&self) -> Option<Buffers> {
        buffers_of(self.bsdh, mid::HELLO, self.version, self.local_size)
    }

    /// The source, and the destination's address.
    pub fn ends(&self) -> (SocketAddr, IpAddr) {
        let address = |Padded(bytes): Padded<16>| match (self.ip_version, bytes) {
            (4, [.., a, b, c, d]) => IpAddr::from([a, b, c, d]),
            _ => IpAddr::from(bytes),
        };
        (SocketAddr::new(address(self.source), self.source_port), address(self.destination))
    }
}

impl HelloAck {
    pub fn new(buffers: Buffers) -> Self {
        let bsdh = greeting(mid::HELLO_ACK, Self::LENGTH, buffers);
        Self { bsdh, version: VERSION, max_adverts: 1, local_size: buffers.size }
    }

    pub fn buffers(&self) -> Option<Buffers> {
        buffers_of(self.bsdh, mid::HELLO_ACK, self.version, self.local_size)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn headers_have_the_bytes_of_ofed() {
        let bsdh = Bsdh { mid: 0xff, flags: 3, bufs: 64, length: 17, mseq: 2, mseq_ack: 1 };
        let bytes = [0xff, 3, 0, 64, 0, 0, 0, 17, 0, 0, 0, 2, 0, 0, 0, 1];
        assert_eq!((bsdh.emit(), Bsdh::from_bytes(bytes)), (bytes, bsdh));

        let source = "10.0.0.1:258".parse().unwrap();
        let buffers = Buffers { count: 64, size: 32_784 };
        let bytes = Hello::new(source, [10, 0, 0, 2].into(), buffers).emit();
        assert_eq!(bytes[..8], [0, 0, 0, 64, 0, 0, 0, 92]);
        assert_eq!(bytes[16..30], [0x22, 0x40, 0, 1, 0, 0, 0x80, 0x10, 0, 0, 0x80, 0x10, 1, 2]);
        assert_eq!((&bytes[44..48], &bytes[60..64]), (&[10, 0, 0, 1][..], &[10, 0, 0, 2][..]));
        let hello = Hello::parse(&bytes).unwrap();
        assert_eq!(
            (hello.ends(), hello.buffers()),
            ((source, [10, 0, 0, 2].into()), Some(buffers))
        );
        assert_eq!(Hello { version: 0x11, ..hello }.buffers(), None);
    }
}
