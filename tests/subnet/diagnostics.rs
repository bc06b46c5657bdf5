//! infiniband-diags and perftest, with each kind of subnet manager.

use crate::support::{Fabric, Port, wait_until};
use crate::{SMALL_TREE, assert_has, field};

fn with_each_manager(new: fn() -> Fabric, test: impl Fn(&Fabric)) {
    for manager in ["builtin", "external"] {
        let fabric = new();
        fabric.ok(&format!("up {SMALL_TREE} --sm {manager}"));
        let _opensm = (manager == "external").then(|| fabric.opensm("node3", ""));
        test(&fabric);
    }
}

#[test]
fn the_tools_agree_about_a_port() {
    with_each_manager(Fabric::new, |fabric| {
        let (port, verbs, lid) =
            (fabric.tool("ibstat"), fabric.tool("ibv_devinfo"), fabric.lid("node0"));
        let smp = fabric.tool(&format!("smpquery portinfo {lid}"));
        assert_eq!([field(&verbs, "port_lid"), field(&smp, "Lid")], [&*lid.to_string(); 2]);
        assert_eq!([field(&verbs, "sm_lid"), field(&smp, "SMLid")], [field(&port, "SM lid"); 2]);
        assert_eq!(field(&fabric.tool("ibstatus"), "base lid"), format!("{lid:#x}"));
        assert_has(&fabric.tool("ibaddr"), &format!("GID fe80::251:b001:0:0 LID start {lid:#x} "));
        assert_has(&fabric.tool("sminfo"), &format!("sm lid {} ", field(&port, "SM lid")));
        assert_has(&fabric.tool("smpquery -D nodedesc 0,1,3"), ".spine0");
        assert_eq!(
            field(&fabric.tool("smpquery -D nodeinfo 0"), "PortGuid"),
            field(&port, "Port GUID")
        );
        assert_has(&fabric.tool(&format!("smpquery pkeys {lid}")), "0xffff");
    });
}

#[test]
fn the_tools_see_the_whole_tree() {
    with_each_manager(Fabric::new, |fabric| {
        assert_eq!(["ibhosts", "ibswitches"].map(|tool| fabric.tool(tool).lines().count()), [8, 6]);
        assert_eq!(fabric.tool("iblinkinfo").matches("Active/  LinkUp").count(), 32);
        assert_has(&fabric.tool("ibqueryerrors"), "32 ports checked, 0 ports have errors");
        assert_has(
            &fabric.tool(&format!("ibroute {}", fabric.switch_lid("spine1"))),
            "14 valid lids",
        );
        let route =
            fabric.tool(&format!("ibtracert {} {}", fabric.lid("node0"), fabric.lid("node7")));
        let hops: Vec<_> =
            route.lines().filter_map(|line| line.split('"').nth(1)?.get(..5)).collect();
        assert_eq!(hops, ["node0", "leaf0", "spine", "leaf3", "node7", "node7"]);
    });
}

#[test]
fn the_administrator_has_nodes_ports_and_paths() {
    with_each_manager(Fabric::new, |fabric| {
        let (from, to) = (fabric.lid("node0"), fabric.lid("node7"));
        assert_eq!(
            field(&fabric.tool(&format!("saquery NR {to}")), "NodeDescription"),
            "node7 softib0"
        );
        assert_eq!(field(&fabric.tool(&format!("saquery PIR {to}")), "LinkState"), "Active");
        let path = fabric.tool(&format!("saquery --src-to-dst {from}:{to}"));
        let fields = ["dgid", "pkey", "mtu", "rate"].map(|name| field(&path, name));
        assert_eq!(fields, ["fe80::251:b001:0:70", "0xFFFF", "0x85", "0x90"]);
        assert_eq!(fabric.tool("saquery LR").matches("LinkRecord").count(), 32);
        // A tool that is given a GUID asks for the path to it.
        assert_has(&fabric.tool("smpquery -G nodedesc 0x251b00100000070"), "node7 softib0");
    });
}

#[test]
fn a_long_table_comes_whole() {
    let fabric = Fabric::with("--topology fat-tree:100");
    let nodes = 100 + fabric.subnet()["switches"].as_u64().unwrap() as usize;
    assert_eq!(fabric.tool("saquery -p").matches("PathRecord").count(), nodes * nodes);
}

#[test]
fn ibping_is_answered_by_its_server() {
    with_each_manager(Fabric::new, |fabric| {
        let (_server, lid) = (fabric.start("run --node node6 -- ibping -S"), fabric.lid("node6"));
        let ping = || fabric.start(&format!("run -- ibping -f -c 20 {lid}")).finish().stdout;
        wait_until("the server", || ping().contains("20 received, 0% packet loss"));
    });
}

#[test]
fn perfquery_counts_what_ib_write_bw_moved_at_every_hop() {
    with_each_manager(Fabric::polling, |fabric| {
        let port = Port::free();
        let program = format!("ib_write_bw -F -s 65536 -n 100 -p {port}");
        fabric.pair(
            &port,
            &format!("run --node node7 -- {program}"),
            &format!("run -- {program} 127.0.0.1"),
        );
        let count = |target: String, name| {
            field(&fabric.tool(&format!("perfquery -x {target}")), name).parse::<u64>().unwrap()
        };
        let (words, sender) = (65536 * 100 / 4, fabric.lid("node0"));
        assert_eq!(count(format!("{sender} 1"), "PortXmitData"), words);
        assert_eq!(count(sender.to_string(), "PortXmitPkts"), 1600);
        assert_eq!(count(format!("{} 1", fabric.lid("node7")), "PortRcvData"), words);
        assert_eq!(count(format!("{} 2", fabric.switch_lid("leaf3")), "PortXmitData"), words);
        let mut spines = ["spine0", "spine1"]
            .map(|spine| count(format!("{} 4", fabric.switch_lid(spine)), "PortXmitData"));
        spines.sort_unstable();
        assert_eq!(spines, [0, words]);

        assert_eq!(field(&fabric.tool("perfquery -r"), "PortXmitData"), words.to_string());
        assert_eq!(field(&fabric.tool("perfquery"), "PortXmitData"), "0");
    });
}

#[test]
fn perftest_runs_over_a_multicast_group() {
    with_each_manager(Fabric::polling, |fabric| {
        let port = Port::free();
        let program = format!("ib_send_bw -F -c UD -g -s 1024 -n 500 -p {port}");
        let [_, client] = fabric.pair(
            &port,
            &format!("run --node node7 -- {program}"),
            &format!("run -- {program} 127.0.0.1"),
        );
        assert_has(&client.stdout, "Multicast");
    });
}

#[test]
fn the_administrator_lists_the_members_of_a_group() {
    with_each_manager(Fabric::polling, |fabric| {
        let (port, members) =
            (Port::free(), || fabric.tool("saquery --smkey 1 MCMR --mgid ff01:0:2:c985::"));
        assert_eq!(members(), "");
        let _server = fabric
            .start(&format!("run --node node7 -- ib_send_lat -F -c UD -g -e -n 1000000 -p {port}"));
        wait_until("the server", || port.is_listening());
        let _client = fabric
            .start(&format!("run -- ib_send_lat -F -c UD -g -e -n 1000000 -p {port} 127.0.0.1"));
        wait_until("a member", || members().contains("fe80::251:b001:0:70"));
        assert_has(&members(), "0xc00");
    });
}

#[test]
fn a_port_of_either_kind_joins_with_either_gid() {
    let fabric = Fabric::polling();
    for group in ["-x 0", "-x 1 -M 255:14:0:0:0:0:0:0:0:0:255:255:239:1:2:3"] {
        let port = Port::free();
        let program = format!("run -- ib_send_bw -F -c UD -g {group} -s 1024 -n 500 -p {port}");
        fabric.pair(&port, &program, &format!("{program} 127.0.0.1"));
    }
}

#[test]
fn ibportstate_changes_links() {
    with_each_manager(Fabric::new, |fabric| {
        let leaf = fabric.switch_lid("leaf3");
        let link = || fabric.ok("run --node node7 -- ibstatus");
        fabric.tool(&format!("ibportstate {leaf} 2 disable"));
        assert_eq!(field(&link(), "state"), "1: DOWN");
        assert_has(&fabric.tool("iblinkinfo"), "Down/Disabled");
        assert_has(&fabric.start("run -- ibqueryerrors").finish().stdout, "LinkDownedCounter == 1");
        assert_has(&fabric.ok("status --dot"), "color=red");

        fabric.tool(&format!("ibportstate {leaf} 2 width 1"));
        fabric.tool(&format!("ibportstate {leaf} 2 enable"));
        wait_until("the link", || field(&link(), "state") == "4: ACTIVE");
        assert_eq!(field(&link(), "rate"), "25 Gb/sec (1X EDR)");
    });
}

#[test]
fn they_need_no_set_up() {
    let fabric = Fabric::new();
    assert_has(&fabric.tool("ibnetdiscover"), "\"node0 softib0\"");
    assert_has(&fabric.tool("sminfo"), "sm lid 1 ");
}

#[test]
fn a_roce_port_has_no_subnet() {
    let fabric = Fabric::with("--link roce");
    assert_eq!(field(&fabric.tool("ibstat"), "Link layer"), "Ethernet");
    assert!(fabric.subnet().is_null());
    assert!(!fabric.start("run -- ibnetdiscover").finish().status.success());
    assert_has(&fabric.start("up --topology star:2").finish().stderr, "has no subnet");
}

#[test]
fn port_1_of_a_device_is_its_own_on_an_adapters_second_port() {
    let fabric = Fabric::new();
    fabric.ok(&format!("up --topology {}", fabric.cluster()));
    let on = |device, line| fabric.ok(&format!("run --node head --device {device} -- {line}"));
    assert_has(&on("softib0", "ibaddr"), "LID start 0x12 ");
    on("softib0", "ibportstate -D 0 1 disable");
    let state = |device| field(&on(device, "ibstat"), "State").to_owned();
    assert_eq!(["mlx4_0", "softib0"].map(state), ["Active", "Down"]);
}

#[test]
fn a_pkey_table_record_is_of_the_port_that_was_named() {
    let fabric = Fabric::with(SMALL_TREE);
    let lid = fabric.switch_lid("leaf3");
    let has_keys = |port| fabric.tool(&format!("saquery PKTR {lid}/{port}")).contains("0xffff");
    assert_eq!([0, 1].map(has_keys), [true, false]);
}
