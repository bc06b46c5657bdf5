//! `--topology`: dumps and shapes. A refusal must name a line that exists. What is accepted must
//! have cables with two ends, devices with usable names, and routes that lead where they should.

#![no_main]

use std::collections::HashSet;

use softib_control::check_name;
use softib_fuzz::{in_proportion, reads_back};
use softib_subnet::{End, Kind, Network, Node, Rate, Shape};

/// Larger ones take too long to be worth a try.
const MOST_ADAPTERS: u32 = 100;

/// Gives the adapters' ports, once the built-in manager has set them up.
fn check(network: &mut Network) -> Vec<End> {
    network.start_manager();
    network.settle();
    assert!(network.cables().all(|[one, other]| network[other].peer == Some(one)));
    let (mut names, mut ends) = (HashSet::new(), Vec::new());
    for host in network.hosts() {
        check_name(&host.name).unwrap();
        for (device, end) in host.devices {
            assert!(names.insert((host.name.clone(), check_name(&device).unwrap())));
            assert_eq!(network.node(end).kind, Kind::Adapter);
            ends.push(end);
        }
    }
    let guids: HashSet<_> = ends.iter().map(|end| network[*end].guid).collect();
    assert!(!ends.is_empty() && guids.len() == ends.len(), "ports share a GUID");
    assert!(network.to_dot().ends_with("}\n"));
    ends
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    // A line of ten bytes makes a node with 254 ports.
    let factor = size_of::<softib_subnet::Port>() * 26 + size_of::<Node>();
    match in_proportion(data, factor, || Network::from_dump(data)) {
        Ok(mut network) => {
            let ends = check(&mut network);
            for to in &ends {
                let there = network.reach(ends[0], *to);
                assert_eq!(there.is_ok(), network.reach(*to, ends[0]).is_ok(), "{there:?}");
            }
        }
        Err(error) => {
            let breaks = data.iter().filter(|byte| b"\r\n".contains(byte)).count();
            assert!((1..=breaks + 1).contains(&error.line));
        }
    }

    let Ok(text) = str::from_utf8(data) else { return };
    reads_back::<Rate>(text);
    if let Ok(shape @ (Shape::Star { adapters } | Shape::FatTree { adapters, .. })) = text.parse() {
        assert!(Shape::is_named(text));
        if adapters <= MOST_ADAPTERS {
            let mut network = Network::generate(shape);
            let ends = check(&mut network);
            assert_eq!(ends.len(), adapters as usize);
            assert!(ends.iter().all(|to| network.reach(ends[0], *to).is_ok()));
        }
    }
});
