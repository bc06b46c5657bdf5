//! The state machine.

use proptest::prelude::*;
use softib_transport::QpState::{Init, Reset, Rtr, Rts, Sqd, Sqe};
use softib_transport::QpType::{Rc, Uc, Ud};
use softib_transport::{
    Access, AddressVector, AttributeMask as M, Modification, ModifyError, QpAttributes, QpState,
    QpType, QueuePair, limits,
};
use softib_wire::{Mtu, Psn};

use crate::{by_lid, one_of, queue_pair, seeded};

/// The tables in the notes of ibv_modify_qp(3), without `IBV_QP_STATE`.
const REQUIRED: [(QpType, QpState, QpState, &str); 9] = [
    (Ud, Reset, Init, "PKEY_INDEX | PORT | QKEY"),
    (Ud, Init, Rtr, ""),
    (Ud, Rtr, Rts, "SQ_PSN"),
    (Uc, Reset, Init, "PKEY_INDEX | PORT | ACCESS_FLAGS"),
    (Uc, Init, Rtr, "AV | PATH_MTU | DEST_QPN | RQ_PSN"),
    (Uc, Rtr, Rts, "SQ_PSN"),
    (Rc, Reset, Init, "PKEY_INDEX | PORT | ACCESS_FLAGS"),
    (Rc, Init, Rtr, "AV | PATH_MTU | DEST_QPN | RQ_PSN | MAX_DEST_RD_ATOMIC | MIN_RNR_TIMER"),
    (Rc, Rtr, Rts, "SQ_PSN | MAX_QP_RD_ATOMIC | RETRY_CNT | RNR_RETRY | TIMEOUT"),
];

fn required(qp_type: QpType, from: QpState, to: QpState) -> M {
    let row = REQUIRED.iter().find(|row| (row.0, row.1, row.2) == (qp_type, from, to));
    bitflags::parser::from_str(row.map_or("", |row| row.3)).unwrap()
}

fn in_state(qp_type: QpType, state: QpState) -> QueuePair {
    let mut qp = queue_pair(qp_type);
    // Every field differs from the change's, so that copying one too many shows.
    qp.attributes = QpAttributes { state, port: 0, ..qp.attributes };
    qp
}

/// A change to the highest legal value of every attribute.
fn change(qp: &QueuePair, state: QpState, mask: M) -> Modification {
    let attributes = QpAttributes {
        state,
        access: Access::REMOTE_READ,
        pkey_index: 7,
        port: 1,
        qkey: u32::MAX,
        address: AddressVector { sl: 15, ..by_lid(9) },
        path_mtu: Mtu::Bytes4096,
        dest_qpn: 0xff_ffff,
        rq_psn: Psn::new(0xff_ffff),
        sq_psn: Psn::new(0xff_fffe),
        timeout: 31,
        retry_count: 7,
        rnr_retry: 7,
        min_rnr_timer: 31,
        max_rd_atomic: limits::OUTSTANDING_READS,
        max_dest_rd_atomic: limits::OUTSTANDING_READS,
    };
    Modification { mask, attributes, assumed_state: qp.state(), notify_when_drained: false }
}

fn differences(old: &QpAttributes, new: &QpAttributes) -> M {
    let fields = [
        (M::STATE, old.state != new.state),
        (M::ACCESS_FLAGS, old.access != new.access),
        (M::PKEY_INDEX, old.pkey_index != new.pkey_index),
        (M::PORT, old.port != new.port),
        (M::QKEY, old.qkey != new.qkey),
        (M::AV, old.address != new.address),
        (M::PATH_MTU, old.path_mtu != new.path_mtu),
        (M::DEST_QPN, old.dest_qpn != new.dest_qpn),
        (M::RQ_PSN, old.rq_psn != new.rq_psn),
        (M::SQ_PSN, old.sq_psn != new.sq_psn),
        (M::TIMEOUT, old.timeout != new.timeout),
        (M::RETRY_CNT, old.retry_count != new.retry_count),
        (M::RNR_RETRY, old.rnr_retry != new.rnr_retry),
        (M::MIN_RNR_TIMER, old.min_rnr_timer != new.min_rnr_timer),
        (M::MAX_QP_RD_ATOMIC, old.max_rd_atomic != new.max_rd_atomic),
        (M::MAX_DEST_RD_ATOMIC, old.max_dest_rd_atomic != new.max_dest_rd_atomic),
    ];
    fields.into_iter().filter(|field| field.1).map(|field| field.0).collect()
}

#[test]
fn each_attribute_that_the_manual_requires_is_needed_and_they_suffice() {
    for (qp_type, from, to, _) in REQUIRED {
        let (qp, needed) = (in_state(qp_type, from), required(qp_type, from, to));
        let with = |mask| qp.modified(&change(&qp, to, mask | M::STATE));
        assert_eq!(differences(&qp.attributes, &with(needed).unwrap()), needed | M::STATE);
        for missing in needed {
            assert_eq!(with(needed - missing), Err(ModifyError::Missing(missing)));
        }
        for surplus in [M::CAP, M::from_bits_retain(1 << 30)] {
            assert_eq!(with(needed | surplus), Err(ModifyError::Surplus(surplus)));
        }
    }
}

#[test]
fn only_the_arrows_of_the_state_diagram_are_taken() {
    // Columns in the same order as the rows.
    let arrows = [
        (Reset, "xx....."),
        (Init, "xxx...x"),
        (Rtr, "x..x..x"),
        (Rts, "x..xx.x"),
        (Sqd, "x..xx.x"),
        (Sqe, "x..x..x"),
        (QpState::Err, "x.....x"),
    ];
    for (qp_type, (from, row)) in QpType::ALL.into_iter().flat_map(|t| arrows.map(|row| (t, row))) {
        let qp = in_state(qp_type, from);
        for ((to, _), mark) in arrows.into_iter().zip(row.chars()) {
            let result = qp.modified(&change(&qp, to, M::STATE | required(qp_type, from, to)));
            let expected =
                if mark == 'x' { Ok(to) } else { Err(ModifyError::Transition(from, to)) };
            assert_eq!(result.map(|attributes| attributes.state), expected);
        }
    }
}

#[test]
fn one_value_out_of_range_refuses_the_whole_change_but_only_if_it_is_masked() {
    type Spoil = fn(&mut QpAttributes);
    let cases: [(QpState, QpState, Spoil); 12] = [
        (Reset, Init, |new| new.port = 0),
        (Reset, Init, |new| new.port += 1),
        (Reset, Init, |new| new.pkey_index += 1),
        (Init, Rtr, |new| new.address.port += 1),
        (Init, Rtr, |new| new.address.sl += 1),
        (Init, Rtr, |new| new.dest_qpn += 1),
        (Init, Rtr, |new| new.min_rnr_timer += 1),
        (Init, Rtr, |new| new.max_dest_rd_atomic += 1),
        (Rtr, Rts, |new| new.timeout += 1),
        (Rtr, Rts, |new| new.retry_count += 1),
        (Rtr, Rts, |new| new.rnr_retry += 1),
        (Rtr, Rts, |new| new.max_rd_atomic += 1),
    ];
    for (from, to, spoil) in cases {
        let attempt = |from, to| {
            let qp = in_state(Rc, from);
            let mut change = change(&qp, to, M::STATE | required(Rc, from, to));
            spoil(&mut change.attributes);
            qp.modified(&change)
        };
        assert!(matches!(attempt(from, to), Err(ModifyError::Value { .. })));
        assert!(attempt(Rts, Sqd).is_ok());
    }
}

#[test]
fn a_wrong_assumption_about_the_state_is_refused() {
    let qp = in_state(Rc, Sqd);
    let right = change(&qp, Rts, M::STATE | M::CUR_STATE);
    assert!(qp.modified(&right).is_ok());
    assert!(qp.modified(&Modification { assumed_state: Rts, ..right }).is_err());
}

proptest! {
    #![proptest_config(seeded(10_000))]

    #[test]
    fn a_change_sets_the_masked_attributes_and_no_others(
        qp_type in one_of(&QpType::ALL),
        from in one_of(&QpState::ALL),
        to in one_of(&QpState::ALL),
        names_state in any::<bool>(),
        extras in proptest::collection::vec(1..26u32, 0..3),
    ) {
        let qp = in_state(qp_type, from);
        let mut mask = M::from_iter(extras.iter().map(|bit| M::from_bits_retain(1 << bit)));
        if names_state {
            mask |= M::STATE | required(qp_type, from, to);
        }
        let change = change(&qp, to, mask);
        let Ok(result) = qp.modified(&change) else { return Ok(()) };
        prop_assert_eq!(result.state, if names_state { to } else { from });
        if result.state == Reset {
            prop_assert_eq!(result, QpAttributes::default());
        } else {
            prop_assert!(mask.contains(differences(&qp.attributes, &result)));
            prop_assert!(!mask.intersects(differences(&change.attributes, &result)));
        }
    }
}
