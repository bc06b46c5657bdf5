//! The formats against what two Soft-RoCE hosts sent. The expected fields are Wireshark's reading.

use softib_wire::cm::{Body, Message, Path};
use softib_wire::mad::MAD_LENGTH;
use softib_wire::{Endpoint, Gid, Host, IpHeader, PortSpace};

/// Ethernet, IPv4, UDP, BTH and DETH.
const HEADERS: usize = 14 + 20 + 8 + 12 + 8;
const ICRC: usize = 4;

/// The messages in a little-endian pcap file. Each must give back the bytes that it came from.
fn messages(capture: &[u8]) -> Vec<Body> {
    let (mut rest, mut found) = (&capture[24..], Vec::new());
    while !rest.is_empty() {
        let length = u32::from_le_bytes(rest[8..12].try_into().unwrap()) as usize;
        let packet;
        (packet, rest) = rest[16..].split_at(length);
        if length == HEADERS + MAD_LENGTH + ICRC {
            let mad = &packet[HEADERS..][..MAD_LENGTH];
            let message = Message::parse(mad).unwrap();
            assert_eq!(message.emit(), mad);
            found.push(message.body);
        }
    }
    found
}

fn host(text: &str) -> Host {
    Host::Ip(text.parse().unwrap())
}

#[test]
fn a_connection_reads_as_in_wireshark() {
    let [Body::Req(req), Body::Rep(rep), Body::Rtu(rtu), Body::Dreq(dreq), Body::Drep(drep)] =
        messages(include_bytes!("captures/cm-rping.pcap"))[..]
    else {
        panic!("the messages are not those of one connection");
    };
    let (client, server) = (0xbd89_6317, 0xf21e_3de4);
    assert_eq!((req.local_id, req.guid), (client, 0xc0ff_fe00_0202));
    assert_eq!(PortSpace::of_service(req.service_id), Some((PortSpace::Tcp, 0x1c06)));
    assert_eq!((req.qpn, req.starting_psn, req.pkey, req.mtu), (0x11, 0x64_6402, 0xffff, 3));
    assert_eq!([req.responder_resources, req.initiator_depth], [1, 1]);
    assert_eq!([req.local_response_timeout, req.remote_response_timeout], [20, 20]);
    assert_eq!([req.retry_count, req.rnr_retry, req.max_cm_retries], [7, 7, 15]);
    let path = Path {
        local_lid: 0xffff,
        remote_lid: 0xffff,
        local_gid: Gid::from_ipv4([192, 0, 2, 2].into()),
        remote_gid: Gid::from_ipv4([192, 0, 2, 3].into()),
        // Linux hashes the two ports. Wireshark 4.0 reads this field one byte early.
        flow_label: (0xa8fb * 31 + 0x1c06) & 0xf_ffff,
        hop_limit: 64,
        ack_timeout: 19,
        ..Path::default()
    };
    assert_eq!((req.primary, req.alternate), (path, Path::default()));
    let source = Endpoint { host: host("192.0.2.2"), port: 0xa8fb };
    let header = IpHeader::parse(&req.private_data.0).unwrap();
    assert_eq!(header.ends(), Some((source, host("192.0.2.3"))));
    assert_eq!(IpHeader::between(source, host("192.0.2.3")), Some(header));

    assert_eq!((rep.local_id, rep.remote_id, rep.guid), (server, client, 0xc0ff_fe00_0203));
    assert_eq!((rep.qpn, rep.starting_psn), (0x11, 0xf6_f1d7));
    assert_eq!([rep.responder_resources, rep.ack_delay, rep.rnr_retry], [1, 15, 7]);
    assert_eq!((rtu.local_id, rtu.remote_id), (client, server));
    assert_eq!((dreq.local_id, dreq.remote_id, dreq.remote_qpn), (client, server, 0x11));
    assert_eq!((drep.local_id, drep.remote_id), (server, client));
}

#[test]
fn a_lookup_names_the_qp_that_the_datagrams_went_to() {
    let [Body::SidrReq(request), Body::SidrRep(reply)] =
        messages(include_bytes!("captures/cm-sidr-udaddy.pcap"))[..]
    else {
        panic!("the messages are not those of one lookup");
    };
    assert_eq!(request.service_id, PortSpace::Udp.service_id(7174));
    assert_eq!((reply.request_id, reply.service_id), (request.request_id, request.service_id));
    assert_eq!((reply.status, reply.qpn, reply.qkey), (0, 0x19, PortSpace::Udp.qkey()));
    let (_, destination) = IpHeader::parse(&request.private_data.0).unwrap().ends().unwrap();
    assert_eq!(destination, host("192.0.2.3"));
}
