//! Debian's opensm as the subnet manager.

use crate::support::{Fabric, Signal, wait_until};
use crate::{SMALL_TREE, assert_has, field};

fn comes_up(topology: &str, links: u32) {
    let fabric = Fabric::with(&format!("{topology} --sm external"));
    let port = fabric.tool("ibstat");
    assert_eq!([field(&port, "State"), field(&port, "Base lid")], ["Initializing", "0"]);
    assert_eq!(fabric.subnet()["active_links"], 0);

    let _opensm = fabric.opensm("node0", "");
    let subnet = fabric.subnet();
    assert_eq!([&subnet["links"], &subnet["active_links"]], [links; 2]);
    assert_eq!(field(&fabric.tool("ibstat"), "State"), "Active");
    let nodes = subnet["adapters"].as_u64().unwrap() + subnet["switches"].as_u64().unwrap();
    assert_eq!(fabric.tool("saquery NR").matches("NodeRecord dump").count() as u64, nodes);
    assert!(!fabric.log("node0").contains("ERR"), "{}", fabric.log("node0"));
}

#[test]
fn brings_up_one_switch() {
    comes_up("--topology star:4", 4);
}

#[test]
fn brings_up_a_fat_tree() {
    comes_up(SMALL_TREE, 16);
}

#[test]
fn brings_up_648_adapters() {
    comes_up("--topology fat-tree:648", 1296);
}

#[test]
fn brings_up_a_dump() {
    let fabric = Fabric::new();
    fabric.ok(&format!("up --sm external --topology {}", fabric.cluster()));
    let _opensm = fabric.opensm("gpu02", "--lmc 1");
    assert_eq!(fabric.subnet()["active_links"], 10);
    assert_eq!(field(&fabric.tool("ibstat"), "LMC"), "1");
    assert!(!fabric.log("gpu02").contains("ERR"), "{}", fabric.log("gpu02"));
}

#[test]
fn recognises_a_generated_fat_tree_as_one() {
    let fabric = Fabric::with("--topology fat-tree:32:8 --sm external");
    let _opensm = fabric.opensm("node0", "-R ftree,no_fallback");
    assert_has(&fabric.log("node0"), "ftree tables configured");
}

#[test]
fn finds_an_adapter_that_comes_later() {
    let fabric = Fabric::with("--sm external");
    let _opensm = fabric.opensm("a", "--sweep 0");
    wait_until("its port", || fabric.ok("run --node b -- ibstat").contains("State: Active"));
    assert_ne!(fabric.lid("b"), fabric.lid("a"));
}

#[test]
fn a_standby_takes_over_from_a_master_that_is_killed() {
    let fabric = Fabric::with(&format!("{SMALL_TREE} --sm external"));
    std::fs::write(
        fabric.home().join("quick"),
        "sminfo_polling_timeout 200\npolling_retry_number 8\n",
    )
    .unwrap();
    let mut master = fabric.opensm("node0", "-p 5");
    let _standby = fabric.start_opensm("node7", "-p 1 -F quick");
    fabric.wait_for_log("node7", "Entering STANDBY state", 1);
    let manager = || fabric.ok("run --node node3 -- sminfo");
    assert_has(&manager(), &format!("sm lid {} ", fabric.lid("node0")));

    master.signal(Signal::KILL);
    fabric.wait_for_log("node7", "SUBNET UP", 1);
    assert_has(&manager(), &format!("sm lid {} ", fabric.lid("node7")));
    assert_has(&manager(), "priority 1 state 3 SMINFO_MASTER");
}

#[test]
fn the_builtin_manager_gives_way_and_comes_back() {
    let fabric = Fabric::with(SMALL_TREE);
    let (builtin, lid) = (fabric.tool("sminfo"), fabric.lid("node5"));
    let opensm = fabric.opensm("node2", "");
    assert_has(&fabric.tool("sminfo"), &format!("sm lid {} ", fabric.lid("node2")));
    assert_eq!((&fabric.subnet()["sm"], fabric.lid("node5")), (&"external".into(), lid));
    drop(opensm);
    wait_until("the built-in manager", || fabric.subnet()["sm"] == "builtin");
    assert_eq!(fabric.tool("sminfo").split(',').next(), builtin.split(',').next());
}

#[test]
fn does_not_flood_its_log_when_the_fabric_goes() {
    let fabric = Fabric::with("--sm external");
    let (_opensm, start) = (fabric.opensm("node0", ""), std::time::Instant::now());
    fabric.start("down").success();
    fabric.wait_for_log("node0", "recv error", 2);
    let errors = fabric.log("node0").matches("recv error").count();
    assert!(errors as u64 <= start.elapsed().as_secs(), "{errors} errors");
}

#[test]
fn programs_answer_at_every_lid_of_their_port() {
    let fabric = Fabric::with(&format!("{SMALL_TREE} --sm external"));
    let _opensm = fabric.opensm("node3", "--lmc 2");
    let last = fabric.lid("node3") + 3;
    assert_has(&fabric.tool(&format!("sminfo {last}")), "SMINFO_MASTER");
    let _server = fabric.start("run --node node3 -- ibping -S");
    let ping = || fabric.start(&format!("run -- ibping -f -c 1 {last}")).finish().stdout;
    wait_until("the server", || ping().contains("1 received"));
}

#[test]
fn an_m_key_lasts_until_the_builtin_manager_is_back() {
    let fabric = Fabric::with(SMALL_TREE);
    std::fs::write(fabric.home().join("keyed"), "m_key 0x1234\nm_key_protection_level 2\n")
        .unwrap();
    let opensm = fabric.opensm("node2", "-F keyed");
    assert_has(&fabric.tool("smpquery -y 0x1234 -D nodedesc 0,1"), "leaf0");
    assert!(!fabric.start("run -- smpquery -t 20 -D nodedesc 0,1").finish().status.success());
    drop(opensm);
    wait_until("the built-in manager", || fabric.subnet()["sm"] == "builtin");
    assert_has(&fabric.tool("smpquery -D nodedesc 0,1"), "leaf0");
}
