//! The pcap file of `--capture`.

use std::fs::{File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use softib_control::Failure;
use softib_transport::Link;
use softib_wire::{Gid, Network, internet_checksum};

use super::frames::Frames;

/// It holds payloads and keys.
const MODE: u32 = 0o600;
const NANOSECOND_MAGIC: u32 = 0xa1b2_3c4d;
const LINKTYPE_ETHERNET: u32 = 1;
const LINKTYPE_ERF: u32 = 197;
const ERF_INFINIBAND: u8 = 21;
const ERF_VARYING_LENGTH: u8 = 4;
const ERF_LENGTH: usize = 16;

pub struct Capture {
    pub path: PathBuf,
    file: File,
    unwritten: Vec<u8>,
    /// Why the file ends early.
    pub error: Option<io::Error>,
}

impl Capture {
    /// Unless it starts `afresh`, it goes on with a capture of this kind that is there.
    pub fn open(path: &Path, link: Link, afresh: bool) -> Result<Self, Failure> {
        let kind = if link == Link::Roce { LINKTYPE_ETHERNET } else { LINKTYPE_ERF };
        let header =
            [NANOSECOND_MAGIC, 4 << 16 | 2, 0, 0, u16::MAX.into(), kind].map(u32::to_le_bytes);
        let open = || {
            let mut options = File::options();
            options.read(true).append(true).create(true).mode(MODE).custom_flags(libc::O_NONBLOCK);
            let (mut file, mut found) = (options.open(path)?, [[0; 4]; 6]);
            if !file.metadata()?.is_file() {
                return Err(io::Error::other("it is not a regular file"));
            }
            if afresh || file.read_exact_at(found.as_flattened_mut(), 0).is_err() || found != header
            {
                // It may have been there, for others to read. Not every file system has modes.
                let _ = file.set_permissions(Permissions::from_mode(MODE));
                file.set_len(0)?;
                file.write_all(header.as_flattened())?;
            }
            Ok(file)
        };
        let file = open().map_err(|error| Failure {
            cause: format!("cannot capture to {path:?}: {error}"),
            ..error.into()
        })?;
        Ok(Self { path: path.to_owned(), file, unwritten: Vec::new(), error: None })
    }

    pub fn record_all(&mut self, frames: &Frames) {
        for (envelope, range) in &frames.list {
            self.record(&envelope.network(), &frames.bytes[range.clone()]);
        }
        self.flush();
    }

    pub fn record(&mut self, network: &Network, packet: &[u8]) {
        let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let (seconds, nanoseconds) = (time.as_secs() as u32, time.subsec_nanos());
        let mut headers = network.emit(packet.len());
        let frame = match network {
            Network::Roce { ip, .. } => {
                let kind = if ip.is_ipv4() { [0x08, 0x00] } else { [0x86, 0xdd] };
                if !ip.is_ipv4() {
                    // IPv6 needs it. It covers the addresses, the protocol and the length twice.
                    let even = &packet[..packet.len() & !1];
                    let sum = internet_checksum(
                        &[&headers[8..], &[0, 17], &headers[4..6], even].concat(),
                    );
                    headers[46..].copy_from_slice(&if sum == 0 { !0 } else { sum }.to_be_bytes());
                }
                [&mac(ip.destination)[..], &mac(ip.source), &kind, &headers, packet].concat()
            }
            Network::InfiniBand { .. } => {
                let packet = [&headers, packet].concat();
                let stamp =
                    (u64::from(seconds) << 32) + (u64::from(nanoseconds) << 32) / 1_000_000_000;
                let on_wire = packet.len() + size_of::<u16>();
                let lengths =
                    [ERF_LENGTH + on_wire, 0, on_wire].map(|field| (field as u16).to_be_bytes());
                let (kind, vcrc) =
                    ([ERF_INFINIBAND, ERF_VARYING_LENGTH], variant_crc(&packet).to_le_bytes());
                [&stamp.to_le_bytes()[..], &kind, lengths.as_flattened(), &packet, &vcrc].concat()
            }
        };
        let record = [seconds, nanoseconds, frame.len() as u32, frame.len() as u32];
        self.unwritten.extend(record.into_iter().flat_map(u32::to_le_bytes).chain(frame));
    }

    /// Before a packet has any effect, so that the file is complete whenever a program ends.
    pub fn flush(&mut self) {
        if self.error.is_none() && !self.unwritten.is_empty() {
            self.error = self.file.write_all(&self.unwritten).err();
        }
        self.unwritten.clear();
    }
}

/// A UDP socket sees no MAC address, so this is a locally administered one made from the IP address.
fn mac(Gid([.., a, b, c, d]): Gid) -> [u8; 6] {
    [2, 0, a, b, c, d]
}

/// InfiniBand's, which ends each packet on a link.
fn variant_crc(packet: &[u8]) -> u16 {
    const ALGORITHM: crc::Algorithm<u16> = crc::Algorithm {
        poly: 0x100b,
        init: !0,
        refin: true,
        refout: true,
        xorout: !0,
        check: 0,
        ..crc::CRC_16_ARC
    };
    static CRC: crc::Crc<u16, crc::Table<16>> = crc::Crc::<u16, crc::Table<16>>::new(&ALGORITHM);
    CRC.checksum(packet)
}
