//! `--topology`, `--node` and `status --dot`.

use std::fs;

use crate::support::{Fabric, wait_until};
use crate::{SMALL_TREE, assert_has, field};

const CLUSTER: &str = include_str!("../../crates/subnet/tests/cluster.dump");

impl Fabric {
    pub fn cluster(&self) -> &'static str {
        fs::write(self.home().join("cluster"), CLUSTER).unwrap();
        "cluster"
    }
}

/// The nodes of a dump, in an order that does not depend on where the search began.
fn nodes(dump: &str) -> Vec<String> {
    let lines = |node: &str| {
        node.lines().filter(|line| !line.starts_with('#')).collect::<Vec<_>>().join("\n")
    };
    let mut nodes: Vec<_> =
        dump.split("\n\n").map(lines).filter(|node| node.contains('"')).collect();
    nodes.sort();
    nodes
}

#[test]
fn ibnetdiscover_s_output_loads_as_the_same_fabric() {
    for topology in ["cluster", "fat-tree:648", "fat-tree:16:4"] {
        let first = Fabric::new();
        first.cluster();
        first.ok(&format!("up --topology {topology}"));
        let dump = first.tool("ibnetdiscover");
        for form in [&dump, &first.tool("ibnetdiscover -g -f")] {
            let second = Fabric::new();
            fs::write(second.home().join("dump"), form).unwrap();
            second.ok("up --topology dump");
            assert_eq!(nodes(&second.tool("ibnetdiscover")), nodes(&dump));
        }
    }
}

#[test]
fn a_dump_comes_back_with_its_addresses_and_speeds() {
    let fabric = Fabric::new();
    fabric.ok(&format!("up --topology {}", fabric.cluster()));
    let dump = fabric.tool("ibnetdiscover");
    // Chassis are for -g, and the tool asks only switches that it knows about FDR10.
    let is_plain =
        |line: &&str| line.contains('"') && !line.contains("[ext") && !line.contains("FDR10");
    CLUSTER.lines().filter(is_plain).for_each(|line| assert_has(&dump, line));
}

#[test]
fn ibsim_shows_the_same_links_for_its_own_example() {
    let (fabric, example) =
        (Fabric::new(), "/usr/share/doc/ibsim-utils/net-examples/net.2sw2path4hca");
    let links = |dump: &str| {
        let named = dump.lines().filter(|line| line.starts_with('[')).map(|line| {
            (line.split(']').next().unwrap().to_owned(), line.split('"').nth(3).unwrap().to_owned())
        });
        let mut links: Vec<_> = named.collect();
        links.sort();
        links
    };
    let socket = format!("softib-test-{}", std::process::id());
    let _ibsim = fabric
        .spawn(fabric.command("ibsim").args(["-s", "-n", example]).env("IBSIM_SOCKNAME", &socket));
    wait_until("ibsim", || fs::read_to_string("/proc/net/unix").unwrap().contains(&socket));
    let theirs = fabric
        .spawn(fabric.command("ibsim-run").arg("ibnetdiscover").env("IBSIM_SOCKNAME", &socket))
        .success()
        .stdout;
    fabric.ok(&format!("up --topology {example}"));
    assert_eq!(links(&fabric.tool("ibnetdiscover")), links(&theirs));
    assert_eq!(links(&theirs).len(), 12);
}

#[test]
fn a_node_is_a_host_of_the_topology() {
    let fabric = Fabric::new();
    fabric.ok(&format!("up --topology {}", fabric.cluster()));
    assert_eq!(fabric.ok("run --node gpu01 -- ibstat -l"), "mlx5_0\nmlx5_1\n");
    let port = fabric.ok("run --node gpu01 --device mlx5_1 -- ibstat");
    assert_eq!(
        ["Rate", "Base lid", "System image GUID"].map(|name| field(&port, name)),
        ["100", "31", "0x0c42a10300004440"]
    );
    assert_eq!([fabric.lid("H-0002c90300002220"), fabric.lid("0x2c90300003331")], [20, 21]);
    assert_eq!(field(&fabric.tool("ibstat"), "Base lid"), "16");
    assert_has(&fabric.start("run --node gpu03 -- true").finish().stderr, "has no node gpu03");
    let refused = fabric.start("run --node gpu01 --device mlx5_2 -- ibv_devinfo").finish();
    assert_has(&refused.stderr, "has no device mlx5_2, but mlx5_0, mlx5_1");
}

#[test]
fn a_wrong_topology_is_refused_before_anything_starts() {
    let fabric = Fabric::new();
    fs::write(fabric.home().join("short"), &CLUSTER[..CLUSTER.find("Non-Chassis").unwrap()])
        .unwrap();
    for (topology, complaint) in [
        ("short", "short: line 27: no node has the id \"H-0002c90300001110\""),
        ("missing", "cannot read missing"),
        ("/dev/zero", "longer than the limit of 256 MiB"),
        ("fat-tree:11665", "from 1 to 11664"),
        ("star:0", "from 1 to 254"),
    ] {
        let output = fabric.start(&format!("up --topology {topology}")).finish();
        assert!(!output.status.success());
        assert_has(&output.stderr, complaint);
    }
    assert_eq!(fs::read_dir(fabric.dir()).unwrap().count(), 0);
}

#[test]
fn a_fabric_that_is_up_keeps_its_subnet() {
    let fabric = Fabric::with(SMALL_TREE);
    fabric.ok(&format!("up {SMALL_TREE} --sm builtin"));
    assert_has(&fabric.start("up --topology star:8").finish().stderr, "with another topology");
    assert_has(&fabric.start("up --sm external").finish().stderr, "with --sm builtin");
    assert_eq!(fabric.subnet()["topology"], "fat-tree:8:4");
}

#[test]
fn graphviz_draws_it_with_descriptions_as_text() {
    let fabric = Fabric::new();
    fs::write(fabric.home().join("odd"), CLUSTER.replace("gpu02 HCA-1", "<b>\\N &amp; \"x\""))
        .unwrap();
    fabric.ok("up --topology odd");
    fs::write(fabric.home().join("graph"), fabric.ok("status --dot")).unwrap();
    let picture = fabric.spawn(fabric.command("dot").args(["-Tsvg", "graph"])).success().stdout;
    assert_eq!(["\"node\"", "\"edge\""].map(|class| picture.matches(class).count()), [9, 10]);
    assert_has(&picture, ">&lt;b&gt;\\N &amp;amp; &quot;x&quot;<");
}
