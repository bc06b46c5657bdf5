//! Data follows what the subnet manager has set, on the direct link and on the packet link.

use std::fs;

use crate::support::steered::{BRIEF, Bench, Client};
use crate::support::{Port, Signal, wait_until};
use crate::{SMALL_TREE, assert_has};

/// Three attempts, 4.3 s apart.
const PATIENT: u8 = 20;

fn on_each_link(test: impl Fn(&Bench)) {
    for link in ["", "--faults drop=0"] {
        test(&Bench::up(&format!("{SMALL_TREE} --sm external {link}")));
    }
}

fn far_apart(bench: &Bench) -> [Client<'_>; 2] {
    ["node0", "node7"].map(|node| bench.client(&format!("--node {node}")))
}

fn events(client: &mut Client) -> Vec<String> {
    std::iter::repeat_with(|| client.ask("peek-event"))
        .take_while(|event| event != "none")
        .collect()
}

/// Disables the link by which node7's leaf gets what node0 sends.
fn cut_spine_link(bench: &Bench) {
    let fabric = &bench.fabric;
    let route = fabric.tool(&format!("ibtracert {} {}", fabric.lid("node0"), fabric.lid("node7")));
    let spine = route.split('"').find(|name| name.starts_with("spine")).unwrap();
    fabric.tool(&format!("ibportstate {} 4 disable", fabric.switch_lid(spine)));
}

#[test]
fn nothing_moves_before_the_ports_are_active() {
    on_each_link(|bench| {
        let [mut a, mut b] = far_apart(bench);
        a.connect(&mut b, "rc", BRIEF);
        a.expect("port -> init 5; send 0; poll 0 -> RETRY_EXC_ERR 1");
        let _opensm = bench.fabric.opensm("node3", "");
        assert_eq!(events(&mut a), ["LID_CHANGE", "SM_CHANGE", "CLIENT_REREGISTER", "PORT_ACTIVE"]);
        a.connect(&mut b, "rc", BRIEF);
        a.reaches(&mut b, 1, 1);
        assert_has(&a.exit().stderr, "is in INIT: no subnet manager has made it ACTIVE");
    });
}

#[test]
fn a_request_waits_for_opensm_to_route_around_a_lost_link() {
    on_each_link(|bench| {
        let (mut opensm, [mut a, mut b]) =
            (bench.fabric.opensm("node1", "--sweep 0"), far_apart(bench));
        a.connect(&mut b, "rc", PATIENT);
        a.connect(&mut b, "rc", BRIEF);
        a.reaches(&mut b, 0, 1);
        opensm.signal(Signal::STOP);
        cut_spine_link(bench);
        b.expect("recv 0; recv 1");
        a.expect("send 1; poll 1 -> RETRY_EXC_ERR 1; send 0; peek 0 -> none");
        opensm.signal(Signal::CONT);
        a.expect("poll 0 -> SUCCESS 2; peek-event -> none");
        b.expect("poll 0 -> SUCCESS 0");
        assert_has(&a.exit().stderr, "is disabled");
    });
}

#[test]
fn a_stream_survives_the_loss_of_a_spine_link() {
    let (bench, port) = (Bench { fabric: crate::Fabric::polling(), link: "" }, Port::free());
    let fabric = &bench.fabric;
    fabric.ok(&format!("up {SMALL_TREE} --sm external"));
    let _opensm = fabric.opensm("node1", "--sweep 0");
    let program = format!("ib_write_bw -F -u 18 --run_infinitely -D 1 -p {port}");
    let mut server = fabric.start(&format!("run --node node7 -- {program}"));
    server.wait_until_listening(&port);
    let mut client = fabric.start(&format!("run -- {program} 127.0.0.1"));
    let moved = || {
        serde_json::from_str::<serde_json::Value>(&fabric.ok("stat --json")).unwrap()["qps"]
            .as_array()
            .unwrap()
            .iter()
            .map(|qp| qp["request_bytes"].as_u64().unwrap())
            .sum::<u64>()
    };
    wait_until("traffic", || moved() > 0);
    cut_spine_link(&bench);
    let before = moved();
    wait_until("more traffic", || moved() > before + (100 << 20));
    assert!(client.is_running() && !client.stderr().contains("softib:"), "{}", client.stderr());
    assert_eq!(fabric.subnet()["active_links"], 15);
}

#[test]
fn a_request_fails_when_its_only_link_is_disabled() {
    on_each_link(|bench| {
        let (_opensm, [mut a, mut b]) = (bench.fabric.opensm("node1", ""), far_apart(bench));
        a.connect(&mut b, "rc", BRIEF);
        a.reaches(&mut b, 0, 1);
        let leaf = bench.fabric.switch_lid("leaf3");
        bench.fabric.tool(&format!("ibportstate {leaf} 2 disable"));
        b.expect("event -> PORT_ERR; port -> down 2; recv 0");
        a.expect("send 0; poll 0 -> RETRY_EXC_ERR 2");
        bench.fabric.tool(&format!("ibportstate {leaf} 2 enable"));
        while b.ask("event") != "PORT_ACTIVE" {}
        wait_until("both ends of the link", || bench.fabric.subnet()["active_links"] == 16);
        a.connect(&mut b, "rc", PATIENT);
        a.reaches(&mut b, 1, 1);
        assert_has(&a.exit().stderr, "port 2 of \"leaf3\" is disabled");
    });
}

#[test]
fn the_builtin_manager_routes_around_a_lost_link_at_once() {
    let bench = Bench::up(SMALL_TREE);
    let [mut a, mut b] = far_apart(&bench);
    a.connect(&mut b, "rc", BRIEF);
    cut_spine_link(&bench);
    a.reaches(&mut b, 0, 1);
    bench.fabric.tool(&format!("ibportstate {} 2 reset", bench.fabric.switch_lid("leaf3")));
    b.expect("event -> PORT_ERR; event -> PORT_ACTIVE");
}

#[test]
fn a_route_that_is_missing_stops_traffic() {
    let bench = Bench::up(&format!("{SMALL_TREE} --sm external"));
    let fabric = &bench.fabric;
    let (opensm, [mut a, mut b]) = (fabric.opensm("node1", ""), far_apart(&bench));
    let tables = fabric.tool("dump_fts");
    drop(opensm);
    let kept: String =
        tables.split_inclusive('\n').filter(|line| !line.contains("node7")).collect();
    fs::write(fabric.home().join("tables"), kept).unwrap();
    let _opensm = fabric.opensm("node1", "-R file -U tables");
    a.connect(&mut b, "rc", BRIEF);
    b.expect("recv 0");
    a.expect("send 0; poll 0 -> RETRY_EXC_ERR 1");
    assert_has(&a.exit().stderr, "switch \"leaf0\" has no route to LID");
}

#[test]
fn partitions_keep_strangers_apart() {
    on_each_link(|bench| {
        let [mut a, mut b] = far_apart(bench);
        let mut c = bench.client("--node node6");
        let partitions = "Default=0x7fff : ALL=limited, SELF=full;\n\
            red=0x11 : 0x251b00100000000=full, 0x251b00100000070=limited;\n\
            blue=0x22 : 0x251b00100000060=full;\n";
        fs::write(bench.fabric.home().join("partitions"), partitions).unwrap();
        let _opensm = bench.fabric.opensm("node3", "-P partitions");
        assert!(events(&mut a).contains(&"PKEY_CHANGE".into()));
        a.expect(
            "sysfs softib0/ports/1/pkeys/0 -> 0x7fff; sysfs softib0/ports/1/pkeys/1 -> 0x8011",
        );
        a.connect(&mut b, "rc 1", BRIEF);
        a.reaches(&mut b, 0, 1);
        // Two limited members, and then two partitions.
        a.connect(&mut b, "rc 0", BRIEF);
        a.connect(&mut c, "rc 1", BRIEF);
        b.expect("recv 1");
        c.expect("recv 0");
        a.expect("send 1; poll 1 -> RETRY_EXC_ERR 1; send 2; poll 2 -> RETRY_EXC_ERR 1");
        assert_has(&a.exit().stderr, "0x8022");
    });
}

#[test]
fn rdma_cm_connects_across_the_tree_once_it_is_up() {
    let bench = Bench::up(&format!("{SMALL_TREE} --sm external"));
    let (mut server, mut client) =
        (bench.start("--node node7 --addr 10.1.0.7"), bench.start("--node node0"));
    server.expect("id; listen 10.1.0.7");
    client.expect("id; resolve 10.1.0.7; cm -> ADDR_ERROR -113");
    let _opensm = bench.fabric.opensm("node3", "");
    client
        .expect("id; resolve 10.1.0.7; cm -> ADDR_RESOLVED 0; route; cm -> ROUTE_RESOLVED 0; dial");
    server.expect("cm -> CONNECT_REQUEST 0; accept");
    client.expect("cm -> ESTABLISHED 0");
    server.expect("cm -> ESTABLISHED 0");
}

#[test]
fn a_connection_ends_when_its_peer_gets_another_lid() {
    for link in ["", "--faults drop=0"] {
        let bench = Bench::up(&format!("{SMALL_TREE} {link}"));
        let ([mut a, mut b], old) = (far_apart(&bench), bench.fabric.lid("node7"));
        a.connect(&mut b, "rc", BRIEF);
        a.reaches(&mut b, 0, 1);
        bench.fabric.tool(&format!("ibportstate {old} 1 lid 900"));
        b.expect("event -> LID_CHANGE; recv 0");
        a.expect("send 0; poll 0 -> RETRY_EXC_ERR 2");
        a.connect(&mut b, "rc", BRIEF);
        a.reaches(&mut b, 1, 1);
        assert_has(&a.exit().stderr, &format!("LID {old}"));
    }
}
