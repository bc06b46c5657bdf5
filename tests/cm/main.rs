//! The connection manager: storms, addresses of nodes, and what only softib has.

#[path = "../support/mod.rs"]
mod support;

use std::io::Write;
use std::process::Stdio;

use serde_json::{Value, json};
use support::{Fabric, Holdings, Process, wait_until};

/// A destroyed QP's record stays in shared memory until its number is used again. A storm touches
/// those of 20,000 QPs, and of the 1,024 numbers that rest before reuse. A `QpRecord` has 768 bytes,
/// so this bound has to follow when that struct grows.
const RECORDS_KIB: u64 = (20_000 + 1024) * 768 / 1024;
/// All that the daemon may keep of the 140 MiB that a storm takes. Its heap keeps about 3 MiB.
const SLACK_KIB: u64 = RECORDS_KIB + (6 << 10);

fn status(fabric: &Fabric) -> Value {
    serde_json::from_str(&fabric.ok("status --json")).unwrap()
}

/// Runs a program up to its first checkpoint.
fn ready<'a>(fabric: &'a Fabric, options: &str, source: &str, arguments: &str) -> Process<'a> {
    let program = fabric.compile(&format!("tests/cm/{source}.c"));
    let mut command = fabric.softib(&format!("run {options} -- {program} {arguments}"));
    let mut process = fabric.spawn(command.stdin(Stdio::piped()));
    process.wait_for_output("ready");
    process
}

fn resume(process: &mut Process) {
    writeln!(process.stdin()).unwrap();
}

fn storm(arguments: &str) {
    let fabric = Fabric::polling();
    let mut survivor = ready(&fabric, "--quiet", "storm", arguments);
    let before = Holdings::baseline(&fabric);
    resume(&mut survivor);
    survivor.wait_for_output("done");
    before.wait_for_return(&fabric, |now| now.resident_kib <= before.resident_kib + SLACK_KIB);
    resume(&mut survivor);
    survivor.success();
}

#[test]
#[ignore = "long"]
fn ten_thousand_connections_leave_nothing_behind() {
    storm("client whole");
}

#[test]
fn nor_do_they_when_the_server_is_killed_midway() {
    storm("client killed");
}

#[test]
#[ignore = "long"]
fn nor_do_they_when_the_client_is_killed_midway() {
    storm("server killed");
}

#[test]
fn status_lists_listeners_and_connections_and_down_removes_their_device() {
    let fabric = Fabric::new();
    let mut process = ready(&fabric, "--addr 10.1.0.1", "cases", "stays_connected");
    let (status, pid) = (status(&fabric), process.pid());
    let end = |port: &Value| json!({"pid": pid, "node": "10.1.0.1", "port_space": "tcp", "address": "127.0.0.1", "port": port});
    let (port, connections) = (json!(7000), status["connections"].as_array().unwrap());
    assert_eq!(status["listeners"], json!([end(&port)]));
    let [passive, active] = &connections[..] else { panic!("{connections:?}") };
    assert_eq!((&passive["local"], &active["local"]), (&end(&port), &end(&passive["peer_port"])));
    assert_eq!((&active["active"], &active["peer_port"]), (&json!(true), &port));
    assert_eq!(
        (&active["state"], &active["qpn"]),
        (&json!("ESTABLISHED"), &status["qps"][0]["qpn"])
    );
    let adapter = &status["adapters"][0];
    assert_eq!(
        (&adapter["addr"], &adapter["gids"][1]),
        (&json!("10.1.0.1"), &json!("::ffff:10.1.0.1"))
    );
    assert_eq!(adapter["mads"]["sent"], 3);

    let text = fabric.ok("status");
    let words = text.split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(words.contains(&format!("LISTENS ON {pid} 10.1.0.1 tcp 127.0.0.1:7000")), "{text}");
    assert!(words.contains("127.0.0.1:7000 active ESTABLISHED 0x41"), "{text}");

    fabric.ok("down");
    resume(&mut process);
    assert!(process.success().stderr.contains("softib: the fabric's daemon is gone"));
}

#[test]
fn malformed_mads_are_counted_and_connections_still_work() {
    let fabric = Fabric::new();
    let _process = ready(&fabric, "", "cases", "sends_bad_mads");
    let mads = &status(&fabric)["adapters"][0]["mads"];
    assert_eq!(["received", "malformed", "unmatched"].map(|count| &mads[count]), [5 + 3, 4, 1]);
}

#[test]
fn an_address_belongs_to_one_node() {
    let fabric = Fabric::new();
    let _holder = ready(&fabric, "--node a --addr 10.1.0.1", "cases", "stays_connected");
    for (options, code, cause) in [
        ("--node b --addr 10.1.0.1", 1, "--addr 10.1.0.1 is in use by node a"),
        ("--node a --addr 10.1.0.2", 1, "node a is in use with --addr 10.1.0.1"),
        ("--addr 10.1.0.0/24", 2, "is not an IP address"),
        ("--addr 0.0.0.0", 2, "cannot be one node's address"),
        ("--addr ff02::1", 2, "cannot be one node's address"),
    ] {
        let output = fabric.start(&format!("run {options} -- true")).finish();
        assert!(output.status.code() == Some(code) && output.stderr.contains(cause), "{output:?}");
    }
    assert!(fabric.ok("run --node a -- ibv_devinfo -v").contains("::ffff:10.1.0.1"));
    assert!(fabric.ok("run --addr fd00::7 --link any -- ibv_devinfo -v").contains("fd00::7"));
}

#[test]
fn nodes_without_an_address_share_the_loopback_and_others_have_their_own() {
    let fabric = Fabric::new();
    let _server = fabric.start("run --node a --device mlx5_0 -- rping -s -P");
    wait_until("the listener", || status(&fabric)["listeners"][0].is_object());
    fabric.ok("run --node b -- rping -c -C 1 -a 127.0.0.1");
    fabric.ok("run --node a -- rping -c -C 1 -a 127.0.0.1");
    for (line, cause) in [
        ("--addr 10.1.0.2 -- rping -c -a 127.0.0.1", "nothing on node 10.1.0.2 listens there"),
        ("--node b -- rping -c -a 192.0.2.77", "cannot resolve 192.0.2.77"),
    ] {
        let output = fabric.start(&format!("run {line}")).finish();
        assert!(!output.status.success() && output.stderr.contains(cause), "{output:?}");
    }
}

#[test]
fn port_zero_differs_between_nodes_that_share_an_address() {
    let fabric = Fabric::new();
    let _first = fabric.start("run --node a -- rping -s -p 32769");
    wait_until("the listener", || status(&fabric)["listeners"][0].is_object());
    let _others =
        ["--node b", "--node c"].map(|node| ready(&fabric, node, "cases", "listens_on_any_port"));
    let status = status(&fabric);
    let [a, b, c] = [0, 1, 2].map(|index| status["listeners"][index]["port"].as_u64().unwrap());
    assert!(a != b && b != c && a != c, "{status}");
}

#[test]
fn an_address_that_a_socket_can_bind_is_not_thereby_local() {
    run_with_several_addresses("", "tells_own_addresses");
}

#[test]
fn on_roce_other_addresses_of_the_machine_have_no_device() {
    let options = "--link roce --addr 10.9.0.1";
    run_with_several_addresses(options, "only_the_nodes_address_has_a_device");
}

fn run_with_several_addresses(options: &str, case: &str) {
    let fabric = Fabric::new();
    let program = fabric.compile("tests/cm/cases.c");
    let script = format!(
        "ip link set lo up
         ip link add near type veth peer name far
         ip address add 10.9.0.1/24 broadcast + dev near
         ip address add 10.9.0.2/24 dev near
         ip address add fd09::1/64 dev near nodad
         ip link set near up
         ip link set far up
         for version in 4 6; do echo 1 > /proc/sys/net/ipv$version/ip_nonlocal_bind; done
         exec $0 run --fabric private {options} -- {program} {case}"
    );
    let mut command = fabric.command("unshare");
    command.args(["--map-root-user", "--net", "sh", "-ec", &script]).arg(fabric.binary());
    fabric.spawn(&mut command).success();
}

macro_rules! cases {
    ($($name:ident),+) => {$(
        #[test]
        fn $name() {
            let fabric = Fabric::new();
            let program = fabric.compile("tests/cm/cases.c");
            fabric.ok(&format!("run -- {program} {}", stringify!($name)));
        }
    )+};
}

cases!(
    by_gid,
    chosen_path,
    unreliable_connection,
    extended_connection,
    parent_domain_takes_the_newest_flag,
    newer_functions,
    readers_outlast_their_channels,
    late_call_does_not_revive_an_id,
    ids_go_with_the_channel_they_are_on,
    request_waits_for_a_likely_listener
);
