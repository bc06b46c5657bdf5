//! Sequences of binds and invalidations, against a record of what is open.

use proptest::collection::vec;
use proptest::prelude::*;
use softib_transport::{Access, Binding, QpType, QueuePair, Region, Window, WindowType};

use crate::{PD, any_access, one_of, queue_pair, region, seeded};

const INDEX: u32 = 0x1200;
const IOVA: u64 = 100;
const SIZE: u64 = 8;

#[derive(Clone, Copy, Debug)]
enum Step {
    Bind(Binding),
    Invalidate(u32),
}

/// Two QPs of the window's domain, and one of another.
fn queue_pairs() -> [QueuePair; 3] {
    [(1, PD), (2, PD), (3, PD + 1)].map(|(number, pd)| QueuePair {
        number,
        pd,
        ..queue_pair(QpType::Rc)
    })
}

fn steps() -> impl Strategy<Value = Step> {
    let keys = one_of(&[INDEX, INDEX + 1, 0x7701]);
    let bind = (keys, IOVA - 1..IOVA + SIZE, 0..6u64, any_access()).prop_map(
        |(new_key, iova, length, access)| {
            Step::Bind(Binding { new_key, region_key: 1, iova, length, access })
        },
    );
    prop_oneof![bind, (INDEX..INDEX + 2).prop_map(Step::Invalidate)]
}

fn region_permits(region: &Region, binding: &Binding) -> bool {
    let writes = binding.access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC);
    region.access.contains(Access::MW_BIND)
        && (!writes || region.access.contains(Access::LOCAL_WRITE))
        && binding.iova >= IOVA
        && binding.iova + binding.length <= IOVA + SIZE
}

/// Tries every right on every byte nearby, through every QP.
fn assert_opens(window: &Window, region: &Region, open: Option<(Binding, u32)>) {
    assert_eq!(window.bound.is_some(), open.is_some());
    let (Some(bound), Some((binding, binder))) = (window.bound, open) else { return };
    assert_eq!([window.key, bound.key], [INDEX | binding.new_key & 0xff; 2]);
    let base = if binding.access.contains(Access::ZERO_BASED) { 0 } else { binding.iova };
    for qp in queue_pairs() {
        let served = qp.pd == PD && (window.window_type == WindowType::One || qp.number == binder);
        for need in Access::REMOTE {
            for iova in (0..SIZE).chain(IOVA - 1..=IOVA + SIZE) {
                let inside = (base..base + binding.length).contains(&iova);
                let expected = (served && inside && binding.access.contains(need))
                    .then(|| region.address + (binding.iova - IOVA) + (iova - base));
                assert_eq!(bound.check(qp.remote_user(), need, iova, 1).ok(), expected);
            }
        }
        assert!(bound.check(qp.local_user(), Access::empty(), base, 1).is_err());
    }
}

proptest! {
    #![proptest_config(seeded(500))]

    #[test]
    fn a_window_opens_just_what_its_last_bind_named(
        window_type in one_of(&[WindowType::One, WindowType::Two]),
        lacking in one_of(&[Access::empty(), Access::REMOTE, Access::LOCAL_WRITE, Access::MW_BIND]),
        script in vec((one_of(&queue_pairs()), steps()), 0..40),
    ) {
        let region = region(1, Access::all() - Access::ZERO_BASED - lacking, IOVA, SIZE);
        let mut window = Window { window_type, pd: PD, key: INDEX, bound: None };
        let mut open = None;
        for (qp, step) in script {
            let (result, legal, next) = match step {
                Step::Bind(binding) => {
                    let empty = binding.length == 0;
                    let suits_type = match window_type {
                        WindowType::One => !binding.access.contains(Access::ZERO_BASED),
                        WindowType::Two => open.is_none() && !empty,
                    };
                    let permitted = empty || region_permits(&region, &binding);
                    let legal = qp.pd == PD && suits_type && permitted;
                    let next = (!empty).then_some((binding, qp.number));
                    (window.bind(&qp, &binding, Some(region)), legal, next)
                }
                Step::Invalidate(key) => {
                    let by_binder = open.is_some_and(|(_, binder)| binder == qp.number);
                    let legal = window_type == WindowType::Two && by_binder && key == window.key;
                    (window.invalidate(&qp, key), legal, None)
                }
            };
            prop_assert_eq!(result.is_ok(), legal, "{:?} gave {:?}", step, result);
            if let Ok(changed) = result {
                (window, open) = (changed, next);
                assert_opens(&window, &region, open);
            }
        }
    }
}

#[test]
fn a_window_is_bound_only_to_a_memory_region_of_its_domain() {
    let [qp, ..] = queue_pairs();
    let window = Window { window_type: WindowType::One, pd: PD, key: INDEX, bound: None };
    let binding =
        Binding { iova: IOVA, length: SIZE, access: Access::REMOTE, ..Binding::default() };
    let region = region(1, Access::all(), IOVA, SIZE);
    let other_window = window.bind(&qp, &binding, Some(region)).unwrap().bound;
    for target in [None, Some(Region { pd: PD + 1, ..region }), other_window] {
        assert!(window.bind(&qp, &binding, target).is_err());
    }
}
