//! Packets and their ICRCs against what two Soft-RoCE hosts sent.

use softib_wire::packet::{Header, Operation, Service};
use softib_wire::{Gid, Grh, Network, ROCE_PORT, icrc};

const ETHERNET: usize = 14;
const IP_AND_UDP: usize = 28;

/// The IPv4 packets for port 4791 in a little-endian pcap file.
fn roce_packets(name: &str) -> Vec<Vec<u8>> {
    let capture = std::fs::read(format!("tests/captures/{name}.pcap")).unwrap();
    let (mut rest, mut found) = (&capture[24..], Vec::new());
    while !rest.is_empty() {
        let length = u32::from_le_bytes(rest[8..12].try_into().unwrap()) as usize;
        let frame;
        (frame, rest) = rest[16..].split_at(length);
        let ip = &frame[ETHERNET..];
        if frame[12..ETHERNET] == [8, 0] && ip[9] == 17 && ip[22..24] == ROCE_PORT.to_be_bytes() {
            found.push(ip[..usize::from(u16::from_be_bytes([ip[2], ip[3]]))].to_vec());
        }
    }
    found
}

/// As a UDP socket would see it: without the ID.
fn network_of(ip: &[u8]) -> Network {
    let gid = |at: usize| Gid::from_ipv4(<[u8; 4]>::try_from(&ip[at..at + 4]).unwrap().into());
    let (source, destination) = (gid(12), gid(16));
    let grh = Grh { source, destination, traffic_class: ip[1], flow_label: 0, hop_limit: ip[8] };
    Network::Roce { ip: grh, source_port: u16::from_be_bytes([ip[20], ip[21]]), id: 0 }
}

#[test]
fn every_packet_parses_encodes_to_the_same_bytes_and_has_our_icrc() {
    use Operation::*;
    let mut count = 0;
    for (name, operation) in [
        ("cm-rping", Send),
        ("cm-sidr-udaddy", Send),
        ("rc-cmp-swap", CompareSwap),
        ("rc-fetch-add", FetchAdd),
        ("rc-read", ReadResponse),
        ("rc-send", Acknowledge),
        ("rc-write", Write),
        ("uc-send", Send),
        ("ud-send", Send),
    ] {
        let mut operations = Vec::new();
        for ip in roce_packets(name) {
            let (blind, bytes) = (network_of(&ip), &ip[IP_AND_UDP..]);
            let mut network = blind;
            let (header, payload) = Header::parse(network.check(bytes).unwrap()).unwrap();
            assert_eq!(network.emit(bytes.len())[..], ip[..IP_AND_UDP], "{name}");

            let mut again = Vec::new();
            header.emit(payload, &mut again);
            assert_eq!(network.icrc(&again).to_le_bytes(), *bytes.last_chunk().unwrap(), "{name}");
            again.extend(blind.icrc(&again).to_le_bytes());
            icrc::toggle_id(&mut again, u16::from_be_bytes([ip[4], ip[5]]));
            assert_eq!(again, bytes, "{name}");
            operations.push(header.operation);
        }
        assert!(operations.contains(&operation), "{name}: {operations:?}");
        count += operations.len();
    }
    assert_eq!(count, 117);
}

#[test]
fn a_flipped_bit_or_a_missing_byte_is_noticed() {
    let ip = roce_packets("rc-fetch-add").swap_remove(0);
    let bytes = &ip[IP_AND_UDP..];
    // Routers may mark congestion in the BTH's fifth byte.
    for bit in (0..bytes.len() * 8).filter(|bit| bit / 8 != 4) {
        let mut damaged = bytes.to_vec();
        damaged[bit / 8] ^= 1 << (bit % 8);
        assert_eq!(network_of(&ip).check(&damaged), None, "bit {bit}");
    }
    for length in 0..bytes.len() - 4 {
        assert_eq!(Header::parse(&bytes[..length]), None, "{length} bytes");
    }
}

#[test]
fn a_packet_too_long_for_its_headers_fails_the_check() {
    let gid = Gid::from_ipv4(std::net::Ipv4Addr::LOCALHOST);
    let ip = Grh { source: gid, destination: gid, traffic_class: 0, flow_label: 0, hop_limit: 1 };
    for length in 65_500..65_540 {
        assert_eq!(Network::Roce { ip, source_port: 1, id: 0 }.check(&vec![0; length]), None);
    }
}

fn emitted(header: Header, payload: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    header.emit(payload, &mut bytes);
    assert_eq!(Header::parse(&bytes), Some((header, payload)));
    bytes
}

#[test]
fn every_xrc_request_names_its_srq_after_the_bth_and_no_response_does() {
    let xrc = Header { service: Service::Xrc, srqn: 0x12_3456, ..Header::default() };
    let middle = emitted(Header { operation: Operation::Send, ..xrc }, b"data");
    assert_eq!((middle[0], &middle[12..]), (0xa1, &b"\0\x12\x34\x56data"[..]));

    let only = Header { first: true, last: true, ..xrc };
    let read = emitted(Header { operation: Operation::Read, key: 7, length: 9, ..only }, &[]);
    assert_eq!((read[0], &read[12..16]), (0xac, &[0, 0x12, 0x34, 0x56][..]));
    assert_eq!(read[24..], [0, 0, 0, 7, 0, 0, 0, 9]);

    let ack = emitted(Header { operation: Operation::Acknowledge, srqn: 0, msn: 5, ..only }, &[]);
    assert_eq!((ack[0], &ack[12..]), (0xb1, &[0, 0, 0, 5][..]));
}

#[test]
fn an_atomic_write_is_a_reth_and_its_word() {
    let only =
        Header { first: true, last: true, address: 8, key: 7, length: 8, ..Header::default() };
    let bytes = emitted(Header { operation: Operation::AtomicWrite, ..only }, b"one word");
    assert_eq!(bytes[0], 0x1d);
    assert_eq!(bytes[12..], *b"\0\0\0\0\0\0\0\x08\0\0\0\x07\0\0\0\x08one word");
}
