//! Key checks, against arithmetic that cannot overflow.

use proptest::collection::vec;
use proptest::prelude::*;
use softib_transport::{
    Access, KeyTable, KeyUser, LocalFault, Opcode, QpType, Region, RegionKind, SendFlags, Sge,
    Span, Spans,
};

use crate::{PD, Table, any_access, one_of, queue_pair, region, seeded};

/// Numbers that are close to each other, or to where something overflows.
fn edgy() -> impl Strategy<Value = u64> {
    (one_of(&[0, 0, 0, 8, 1u64 << 32, 1 << 63]), -4..8i64)
        .prop_map(|(edge, step)| edge.wrapping_add_signed(step))
}

fn bytes_of(span: &Span) -> std::ops::Range<u128> {
    span.address.into()..u128::from(span.address) + u128::from(span.length)
}

proptest! {
    #![proptest_config(seeded(10_000))]

    #[test]
    fn a_range_is_granted_just_if_it_lies_inside(
        (start, size, iova, length) in (edgy(), edgy(), edgy(), edgy()),
    ) {
        let region = Region { address: 0, ..region(1, Access::empty(), start, size) };
        let granted = region.check(KeyUser::Local { pd: PD }, Access::empty(), iova, length);
        let [start, size, iova, length] = [start, size, iova, length].map(u128::from);
        let inside = start <= iova && iova + length <= start + size;
        prop_assert_eq!(granted.ok().map(u128::from), inside.then(|| iova - start));
    }

    #[test]
    fn a_key_serves_just_its_domain_its_qp_and_its_rights(
        (access, need) in (any_access(), any_access()),
        window in one_of(&[None, Some(None), Some(Some(0x41))]),
        pd in PD..PD + 2,
        qpn in one_of(&[None, Some(0x41), Some(0x42)]),
    ) {
        let kind = window.map_or(RegionKind::Memory, |qpn| RegionKind::Window { qpn });
        let user = qpn.map_or(KeyUser::Local { pd }, |qpn| KeyUser::Remote { pd, qpn });
        let right_user =
            window.is_none_or(|bound| qpn.is_some() && (bound.is_none() || bound == qpn));
        let expected = pd == PD && right_user && need.bits() & !access.bits() == 0;
        let granted = Region { kind, ..region(1, access, 0, 8) }.check(user, need, 0, 8);
        prop_assert_eq!(granted.is_ok(), expected);
    }

    #[test]
    fn part_of_a_list_resolves_as_its_bytes_do_one_by_one(
        entries in vec((98..112u64, 0..6u32, one_of(&[1, 1, 1, 2, 2, 2, 3])), 0..=30),
        (offset, length) in (0..40u32, 0..16u32),
    ) {
        let regions = [1, 2].map(|key| region(key, Access::empty(), 100, 14));
        let sge = |(address, length, key)| Sge { address, length, key };
        let list = Vec::from_iter(entries.into_iter().map(sge));
        let expected: Option<Vec<u128>> = list
            .iter()
            .flat_map(|sge| (0..u64::from(sge.length)).map(|byte| (sge.key, sge.address + byte)))
            .skip(offset as usize)
            .take(length as usize)
            .map(|(key, iova)| {
                let region = regions.get(key as usize - 1).filter(|_| (100..114).contains(&iova))?;
                Some((region.address + iova - 100).into())
            })
            .collect();
        let (user, mut spans) = (KeyUser::Local { pd: PD }, Spans::new());
        let result =
            Table(&regions).resolve_list(user, Access::empty(), &list, (offset, length), &mut spans);
        prop_assert_eq!(result.ok().map(|()| spans.iter().flat_map(bytes_of).collect()), expected);
    }

    #[test]
    fn spans_overlap_just_if_they_share_a_byte(
        spans in proptest::array::uniform2((0..12u64, 0..6u32)),
    ) {
        let [first, second] = spans.map(|(address, length)| Span { address, length });
        let shared = bytes_of(&first).any(|byte| bytes_of(&second).contains(&byte));
        prop_assert_eq!(first.overlaps(second), shared);
    }
}

#[test]
fn a_request_is_held_to_its_limits() {
    use LocalFault::{AtomicLength, TooLong};
    use Opcode::{FetchAdd, Send};
    const MOST: u32 = 1 << 31;
    let too_long = |length, limit| Err(TooLong { length, limit });
    let cases: [(_, _, &[u32], _); 9] = [
        (QpType::Rc, Send, &[], Ok(0)),
        (QpType::Rc, Send, &[MOST - 1, 1], Ok(MOST)),
        (QpType::Rc, Send, &[MOST, 1], too_long((1 << 31) + 1, MOST)),
        (QpType::Uc, Send, &[MOST, MOST], too_long(1 << 32, MOST)),
        (QpType::Ud, Send, &[4096], Ok(4096)),
        (QpType::Ud, Send, &[4096, 1], too_long(4097, 4096)),
        (QpType::Rc, FetchAdd, &[8], Ok(8)),
        (QpType::Rc, FetchAdd, &[4, 12], Ok(8)),
        (QpType::Rc, FetchAdd, &[4], Err(AtomicLength(4))),
    ];
    let keys = &mut Table(&[region(1, Access::LOCAL_WRITE, 0, 1 << 32)]);
    for (qp_type, opcode, lengths, expected) in cases {
        let list = Vec::from_iter(lengths.iter().map(|&length| Sge { address: 0, length, key: 1 }));
        let (qp, flags) = (queue_pair(qp_type), SendFlags::empty());
        assert_eq!(qp.check_buffers(opcode, flags, &list, keys, &mut Spans::new()), expected);
    }
}

#[test]
fn only_fetching_needs_a_writable_buffer_and_inline_bytes_need_no_key() {
    let accepts = |opcode, flags, key| {
        let (list, regions) =
            ([Sge { address: 0, length: 8, key }], [region(1, Access::REMOTE, 0, 8)]);
        let qp = queue_pair(QpType::Rc);
        qp.check_buffers(opcode, flags, &list, &mut Table(&regions), &mut Spans::new()).is_ok()
    };
    let refused = Opcode::ALL.into_iter().filter(|opcode| !accepts(*opcode, SendFlags::empty(), 1));
    assert!(refused.eq([Opcode::Read, Opcode::CompareSwap, Opcode::FetchAdd]));
    assert!(accepts(Opcode::Send, SendFlags::INLINE, 2));
    assert!(!accepts(Opcode::Send, SendFlags::empty(), 2));
}
