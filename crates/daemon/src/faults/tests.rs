use std::path::Path;

use softib_adapter::fabric::Fabric;
use softib_control::{Condition, FaultSpec};
use softib_shm::Arena;

use super::*;
use crate::members::Member;
use crate::objects::{Cqs, Devices, Qps};
use crate::ports::Subnet;

const A: MemberId = MemberId(1);
const B: MemberId = MemberId(2);

/// Runs a test on nodes `a` and `b`, which have a process each.
fn on_two_nodes(test: impl FnOnce(&mut InjectedFaults, &Scene)) {
    let subnet = Subnet::with_nodes(&["a", "b"]);
    let member =
        |(id, node)| (id, Member::pretend(id, node, subnet.named(node, "softib0").unwrap()));
    let members = Members::from_iter([(A, "a"), (B, "b")].map(member));
    let fabric = Fabric::map(Arena::create_file().unwrap()).unwrap();
    let scene = Scene {
        subnet: &subnet,
        members: &members,
        devices: &Devices::new(Path::new(""), Recorder::default()),
        cqs: &Cqs::new(fabric),
        qps: &Qps::new(fabric),
    };
    test(&mut InjectedFaults::new(Recorder::default()), &scene);
}

fn fault(text: &str) -> InjectedFault {
    text.parse::<FaultSpec>().unwrap().injected_faults.remove(0)
}

#[test]
fn a_process_takes_down_only_its_own_port_and_only_while_it_lives() {
    on_two_nodes(|faults, scene| {
        let id = faults.add(fault("port-down"), Some(B));
        assert!(faults.fire(scene, id, None).unwrap().changes_outages);
        let down = Break::Adapters([scene.members[&B].adapters[0]].into(), Condition::Down);
        assert_eq!(faults.breaks(), [(down, "port-down".into())]);
        assert!(!faults.forget(Some(A)));
        assert!(faults.forget(Some(B)));
        assert!(!faults.has_outages());
    });
}

#[test]
fn a_fault_that_finds_no_victim_has_not_fired() {
    on_two_nodes(|faults, scene| {
        let id = faults.add(fault("qp-fatal"), Some(A));
        assert!(faults.fire(scene, id, None).is_none());
        assert_eq!(faults.unfired(A), ["qp-fatal"]);
    });
}

#[test]
fn each_process_has_its_own_count_of_occasions() {
    on_two_nodes(|faults, scene| {
        let id = faults.add(InjectedFault { trigger: Trigger::Nth(2), ..fault("port-down") }, None);
        let due = [A, B, A, A, B].map(|member| faults.count(scene, id, member, None).is_some());
        assert_eq!(due, [false, false, true, false, true]);
    });
}
