use softib_transport::AsyncEvent;

use super::*;

impl Subnet {
    /// An InfiniBand subnet in which each node has one active adapter.
    pub fn with_nodes(nodes: &[&str]) -> Self {
        let mut subnet = Self::default();
        subnet.rebuild(Link::Ib, Topology::default());
        for node in nodes {
            subnet.add_adapter(node, "softib0").unwrap();
        }
        subnet.topology.network.settle();
        subnet.update_ports();
        subnet
    }
}

fn events(subnet: &mut Subnet) -> Vec<AsyncEvent> {
    let mut changes = subnet.update_ports();
    subnet.topology.network.settle();
    changes.extend(subnet.update_ports());
    changes.into_iter().flat_map(|change| change.events).collect()
}

#[test]
fn a_port_that_goes_down_and_comes_back_gives_an_event_each_time() {
    let mut subnet = Subnet::with_nodes(&["a", "b"]);
    let a = subnet.named("a", "softib0").unwrap();
    assert_eq!(events(&mut subnet), []);
    subnet.set_breaks(vec![(Break::Adapters([a].into(), Condition::Down), "port-down".into())]);
    assert_eq!(events(&mut subnet), [AsyncEvent::PortError]);
    subnet.set_breaks(Vec::new());
    assert!(events(&mut subnet).contains(&AsyncEvent::PortActive));
    assert_eq!(subnet.adapters[a].counters.link_downed, 1);
}

#[test]
fn a_partition_blocks_both_ways_and_spares_other_nodes() {
    let mut subnet = Subnet::with_nodes(&["a", "b", "c"]);
    let [a, b, c] = ["a", "b", "c"].map(|node| subnet.named(node, "softib0").unwrap());
    subnet.set_breaks(vec![(Break::Between("a".into(), "b".into()), "partition".into())]);
    assert_eq!(subnet.blockage(a, b).unwrap(), "the fault partition has fired");
    assert!(subnet.blockage(b, a).is_some());
    assert_eq!(subnet.blockage(a, c), None);
}
