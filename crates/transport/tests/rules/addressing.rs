//! Which addresses a port can use, and which reach it, in the three forms of link.

use softib_transport::{
    AddressVector, DropCause, GlobalRoute, Link, ModifyError, Origin, QpState, QpType,
};
use softib_wire::{DEFAULT_PKEY, Gid};

use crate::{by_lid, port, queue_pair};

const LINKS: [Link; 3] = [Link::Ib, Link::Roce, Link::Any];

fn by_gid(dlid: u16, dgid: Gid, sgid_index: u8) -> AddressVector {
    let route = GlobalRoute { dgid, sgid_index, ..GlobalRoute::default() };
    AddressVector { global: Some(route), ..by_lid(dlid) }
}

/// The peer that `queue_pair` is connected to.
fn origin(qp_type: QpType) -> Origin {
    let (port, destination) = (port(Link::Any, 2), by_lid(1));
    Origin { qpn: 0x42, qp_type, port, pkey: DEFAULT_PKEY, destination }
}

#[test]
fn infiniband_goes_by_lid_roce_by_gid_and_any_by_either() {
    let gid = |node, index| port(Link::Any, node).gid(index).unwrap();
    let cases = [
        (by_lid(1), [true, false, true]),
        (by_lid(2), [false; 3]),
        (by_lid(0), [false; 3]),
        (by_gid(1, gid(1, 0), 0), [true; 3]),
        (by_gid(0, gid(1, 0), 0), [false, true, true]),
        (by_gid(0, gid(1, 1), 0), [false, true, true]),
        (by_gid(1, gid(1, 1), 0), [false, true, true]),
        (by_gid(2, gid(1, 0), 0), [false, true, false]),
        (by_gid(1, gid(2, 0), 0), [false; 3]),
        (by_gid(0, gid(2, 1), 0), [false; 3]),
        (by_gid(1, Gid::default(), 0), [false; 3]),
    ];
    for (address, expected) in cases {
        assert_eq!(LINKS.map(|link| port(link, 1).answers_to(&address)), expected, "{address}");
    }
}

#[test]
fn a_source_gid_must_exist_and_roce_needs_one() {
    let check = |address| LINKS.map(|link| port(link, 1).check_address(&address).err());
    let from_gid = |index| check(by_gid(2, Gid::link_local(2), index));
    assert_eq!(check(by_lid(2)), [None, Some(ModifyError::GrhRequired), None]);
    assert_eq!(from_gid(0), [None; 3]);
    assert_eq!(from_gid(1), [Some(ModifyError::EmptyGid(1)), None, None]);
    assert_eq!(from_gid(7), [Some(ModifyError::EmptyGid(7)); 3]);
    assert_eq!(from_gid(8), [Some(ModifyError::Value { name: "grh.sgid_index", value: 8 }); 3]);
}

#[test]
fn roce_alone_routes_a_unicast_address() {
    let hops = |dgid, sgid_index| {
        let resolve = |link| port(link, 1).resolve(&by_gid(2, dgid, sgid_index));
        [Link::Roce, Link::Any].map(|link| Some(resolve(link).ok()?.global?.hop_limit))
    };
    let [ipv6, ipv4] = [0, 1].map(|index| port(Link::Roce, 2).gid(index).unwrap());
    assert_eq!([hops(ipv6, 0), hops(ipv4, 1)], [[Some(64), Some(0)]; 2]);
    assert_eq!([hops(ipv6, 1), hops(ipv4, 0), hops(Gid::default(), 0)], [[None, Some(0)]; 3]);
    assert_eq!(hops(Gid::assigned_group(1), 1), [Some(0); 2]);
}

#[test]
fn only_a_reliable_connection_needs_the_way_back() {
    for qp_type in QpType::ALL {
        let (qp, peer) = (queue_pair(qp_type), origin(qp_type));
        let if_reliable = |drop_cause| if qp_type == QpType::Rc { Err(drop_cause) } else { Ok(()) };
        assert_eq!(qp.check_path(&peer), Ok(()));
        assert_eq!(
            qp.check_path(&Origin { qpn: 0x43, ..peer }),
            if_reliable(DropCause::ConnectedElsewhere(0x42))
        );
        assert_eq!(
            qp.check_path(&Origin { port: port(Link::Any, 3), ..peer }),
            if_reliable(DropCause::AnswersElsewhere(by_lid(2)))
        );
    }
}

#[test]
fn a_packet_needs_the_right_port_service_and_partition() {
    let (qp, peer) = (queue_pair(QpType::Ud), origin(QpType::Ud));
    let to = |destination| qp.check_path(&Origin { destination, ..peer });
    assert_eq!(to(by_lid(3)), Err(DropCause::OtherPort(by_lid(3))));
    assert_eq!(to(by_gid(0xc001, Gid([0xff; 16]), 0)), Ok(()));
    assert_eq!(qp.check_path(&origin(QpType::Uc)), Err(DropCause::OtherType(QpType::Ud)));

    let admitted = |pkey_index| {
        let mut qp = qp;
        qp.attributes.pkey_index = pkey_index;
        Vec::from_iter((0..=0xffff).filter(|&pkey| qp.check_path(&Origin { pkey, ..peer }).is_ok()))
    };
    assert_eq!([admitted(0), admitted(1)], [vec![0x7fff, 0xffff], vec![]]);
}

#[test]
fn a_qp_receives_from_rtr_until_it_fails() {
    let deaf = QpState::ALL.into_iter().filter(|state| {
        let mut qp = queue_pair(QpType::Uc);
        qp.attributes.state = *state;
        qp.check_path(&origin(QpType::Uc)) == Err(DropCause::NotReceiving(*state))
    });
    assert!(deaf.eq([QpState::Reset, QpState::Init, QpState::Err]));
}
