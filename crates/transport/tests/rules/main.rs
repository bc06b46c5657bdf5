//! The transport's rules, against tables from outside and against naive oracles.

mod addressing;
mod constants;
mod faults;
mod keys;
mod modify;
mod retry;
mod segments;
mod windows;

use std::net::Ipv4Addr;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use softib_transport::{
    Access, AddressVector, KeyTable, Link, Opcode, Port, QpAttributes, QpState, QpType, QueuePair,
    Region, RegionKind, Segment, Sge,
};
use softib_wire::{Gid, Mtu, Psn};

const PD: u32 = 7;

fn seeded(cases: u32) -> ProptestConfig {
    let rng_seed = RngSeed::Fixed(0x1b);
    ProptestConfig { cases, rng_seed, failure_persistence: None, ..ProptestConfig::default() }
}

fn port(link: Link, node: u8) -> Port {
    Port {
        lid: if link == Link::Roce { 0 } else { node.into() },
        ip_gid: (link != Link::Ib).then(|| Gid::from_ipv4(Ipv4Addr::new(192, 0, 2, node))),
        ..Port::new(link, 0x0200_0000_0000_0000 + u64::from(node))
    }
}

fn by_lid(dlid: u16) -> AddressVector {
    AddressVector { dlid, port: 1, ..AddressVector::default() }
}

/// QP 0x41 on node 1, ready to send to QP 0x42 on node 2 and to serve any operation.
fn queue_pair(qp_type: QpType) -> QueuePair {
    let attributes = QpAttributes {
        state: QpState::Rts,
        access: Access::REMOTE,
        port: 1,
        address: by_lid(2),
        dest_qpn: 0x42,
        max_dest_rd_atomic: 1,
        ..QpAttributes::default()
    };
    let port = port(Link::Any, 1);
    QueuePair { number: 0x41, qp_type, pd: PD, receive_pd: PD, port, attributes }
}

fn region(key: u32, access: Access, iova: u64, length: u64) -> Region {
    let address = u64::from(key) << 32;
    Region { key, kind: RegionKind::Memory, pd: PD, access, iova, length, address }
}

fn message(opcode: Opcode, length: u32) -> Segment {
    Segment {
        srqn: 0,
        opcode,
        psn: Psn::new(0),
        offset: 0,
        length,
        ends_message: true,
        mtu: Mtu::Bytes256,
        qkey: 0,
        remote: Sge { address: 0, length, key: 1 },
    }
}

fn any_access() -> impl Strategy<Value = Access> {
    any::<u8>().prop_map(Access::from_bits_truncate)
}

fn one_of<T: Copy + std::fmt::Debug + 'static>(values: &[T]) -> impl Strategy<Value = T> + use<T> {
    proptest::sample::select(values.to_vec())
}

struct Table<'a>(&'a [Region]);

impl KeyTable for Table<'_> {
    fn region(&mut self, key: u32) -> Option<Region> {
        self.0.iter().find(|region| region.key == key).copied()
    }
}
