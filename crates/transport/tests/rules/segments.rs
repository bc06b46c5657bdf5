//! A message fares the same whether a link carries it whole or in packets.

use proptest::collection::vec;
use proptest::prelude::*;
use softib_transport::{
    Access, DropCause, Fault, Nak, Opcode, QpType, QueuePair, Region, Segment, Sge, Span, Spans,
};
use softib_wire::{Mtu, Psn};

use crate::{Table, any_access, message, one_of, queue_pair, region, seeded};

const IOVA: u64 = 0x1000;

#[derive(Debug)]
struct Responder {
    qp: QueuePair,
    regions: [Region; 2],
    receive: Vec<Sge>,
}

impl Responder {
    fn check(&self, segment: &Segment, spans: &mut Spans) -> Result<(), Nak> {
        let keys = &mut Table(&self.regions);
        self.qp.check_operation(segment)?;
        self.qp.check_mtu(segment)?;
        if segment.opcode.is_send() {
            return self.qp.check_receive(segment, false, &self.receive, keys, spans);
        }
        self.qp.check_remote_key(segment, keys).map(|span| spans.push(span))
    }

    /// The memory that is written and the next PSN, or else what both ends report.
    fn accept(
        &self,
        segments: &[Segment],
    ) -> Result<(Vec<Span>, Psn), impl PartialEq + std::fmt::Debug + use<>> {
        let (qp_type, mut expected) = (self.qp.qp_type, segments[0].psn);
        let mut written = Vec::<Span>::new();
        for segment in segments {
            self.qp.check_sequence(segment, expected).unwrap();
            let mut spans = Spans::new();
            if let Err(nak) = self.check(segment, &mut spans) {
                return Err((Fault::Nak(nak).status(qp_type), nak.reaction(qp_type)));
            }
            assert_eq!(spans.iter().map(|span| span.length).sum::<u32>(), segment.length);
            for span in spans {
                match written.last_mut() {
                    Some(last) if last.address + u64::from(last.length) == span.address => {
                        last.length += span.length;
                    }
                    _ => written.push(span),
                }
            }
            expected = segment.next_psn();
        }
        Ok((written, expected))
    }
}

fn cut(whole: Segment, packets_each: u32) -> Vec<Segment> {
    let step = whole.mtu.bytes() * packets_each;
    let piece = |index: u32| Segment {
        psn: Psn::new(whole.psn.value() + index * packets_each),
        offset: index * step,
        length: step.min(whole.length - index * step),
        ends_message: (index + 1) * step >= whole.length,
        ..whole
    };
    (0..whole.length.div_ceil(step).max(1)).map(piece).collect()
}

/// Mostly within a byte of a packet's end.
fn lengths(packets: u32) -> impl Strategy<Value = u32> {
    let near = (0..=packets, -1..=1).prop_map(|(n, step)| (n * 256).saturating_add_signed(step));
    prop_oneof![3 => near, 1 => 0..packets * 256]
}

fn places() -> impl Strategy<Value = Sge> {
    let keys = one_of(&[1, 1, 1, 1, 1, 2, 2, 3]);
    (lengths(8), lengths(12), keys).prop_map(|(offset, length, key)| Sge {
        address: IOVA - 1 + u64::from(offset),
        length,
        key,
    })
}

prop_compose! {
    fn responders()(
        qp_type in one_of(&[QpType::Rc, QpType::Uc]),
        path_mtu in one_of(&Mtu::ALL),
        enabled in proptest::bool::weighted(0.9),
        (access, size) in (any_access(), lengths(24)),
        receive in vec(places(), 0..6),
    ) -> Responder {
        let mut qp = queue_pair(qp_type);
        qp.attributes.path_mtu = path_mtu;
        qp.attributes.access.set(Access::REMOTE_WRITE, enabled);
        let regions = [region(1, Access::all(), IOVA, 8192), region(2, access, IOVA, size.into())];
        Responder { qp, regions, receive }
    }
}

proptest! {
    #![proptest_config(seeded(5000))]

    #[test]
    fn cutting_changes_neither_the_verdict_nor_the_bytes(
        responder in responders(),
        opcode in one_of(&[Opcode::Send, Opcode::Write]),
        other_mtu in proptest::option::weighted(0.3, one_of(&Mtu::ALL)),
        (length, target) in (lengths(33), places()),
        psn in 0xff_fff0..0x100_0010u32,
        packets_each in 1..4u32,
    ) {
        let whole = Segment {
            psn: Psn::new(psn),
            mtu: other_mtu.unwrap_or(responder.qp.mtu()),
            remote: Sge { length, ..target },
            ..message(opcode, length)
        };
        prop_assert_eq!(responder.accept(&[whole]), responder.accept(&cut(whole, packets_each)));
    }
}

#[test]
fn different_mtus_go_unnoticed_just_while_a_message_fits_the_smaller() {
    for (own, mtu) in Mtu::ALL.into_iter().flat_map(|own| Mtu::ALL.map(|peer| (own, peer))) {
        let mut qp = queue_pair(QpType::Rc);
        qp.attributes.path_mtu = own;
        let smaller = own.min(mtu).bytes();
        for length in [0, smaller, smaller + 1, 1 << 31] {
            let passes = own == mtu || length <= smaller;
            let verdict = |opcode| qp.check_mtu(&Segment { mtu, ..message(opcode, length) });
            assert_eq!(verdict(Opcode::Send).is_ok(), passes);
            // A READ's bytes are in the response.
            assert_eq!(verdict(Opcode::Read), Ok(()));
            assert_eq!(qp.check_response_mtu(length, mtu).is_ok(), passes);
        }
    }
}

#[test]
fn psns_count_packets_and_wrap_at_24_bits() {
    let cases = [(0, 0xff_ffff), (256, 0xff_ffff), (257, 0), (513, 1), (1 << 31, 0x7f_fffe)];
    for (length, next) in cases {
        let segment = Segment { psn: Psn::new(0xff_fffe), ..message(Opcode::Read, length) };
        assert_eq!(segment.next_psn().value(), next, "after {length} bytes");
    }
}

#[test]
fn each_service_checks_its_own_kind_of_sequence() {
    let (sent, expected) = (Psn::new(0), Psn::new(0xff_ffff));
    let check = |qp_type, offset, qkey| {
        let segment = Segment { offset, qkey, ..message(Opcode::Send, 8) };
        queue_pair(qp_type).check_sequence(&segment, expected)
    };
    assert_eq!(check(QpType::Rc, 0, 0), Err(DropCause::Psn { sent, expected }));
    assert_eq!(check(QpType::Uc, 0, 5), Ok(()));
    assert_eq!(check(QpType::Uc, 256, 0), Err(DropCause::Psn { sent, expected }));
    assert_eq!(check(QpType::Ud, 0, 0), Ok(()));
    assert_eq!(check(QpType::Ud, 0, 5), Err(DropCause::Qkey { sent: 5, expected: 0 }));
}

#[test]
fn a_write_may_not_exceed_the_length_that_it_announced() {
    let (qp, regions) = (queue_pair(QpType::Rc), [region(1, Access::all(), 0, 4096)]);
    for announced in [0, 299] {
        let segment = Segment { offset: 256, length: 44, ..message(Opcode::Write, announced) };
        let verdict = qp.check_remote_key(&segment, &mut Table(&regions));
        assert_eq!(verdict, Err(Nak::BeyondAnnouncedLength(announced)));
    }
    let empty = qp.check_remote_key(&message(Opcode::Write, 0), &mut Table(&[]));
    assert_eq!(empty, Ok(Span::default()));
}

#[test]
fn a_datagram_lands_after_40_bytes_with_a_grh_or_without() {
    let regions = [region(1, Access::LOCAL_WRITE, 0, 100)];
    let deliver = |length, has_grh| {
        let (list, mut spans) = ([Sge { address: 0, length: 100, key: 1 }], Spans::new());
        let (qp, segment) = (queue_pair(QpType::Ud), message(Opcode::Send, length));
        qp.check_receive(&segment, has_grh, &list, &mut Table(&regions), &mut spans)
            .map(|()| (spans[0].address - regions[0].address, spans[0].length))
    };
    assert_eq!([deliver(60, true), deliver(60, false)], [Ok((0, 100)), Ok((40, 60))]);
    let too_short = Err(Nak::ReceiveTooShort { needed: 101, room: 100, datagram: true });
    assert_eq!([deliver(61, true), deliver(61, false)], [too_short; 2]);
}
