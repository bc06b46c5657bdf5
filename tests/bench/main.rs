//! `softib bench`.

#[path = "../support/mod.rs"]
mod support;

use std::fs;
use std::io::{Read, Write};
use std::net::TcpListener;

use serde_json::Value;
use support::{Fabric, Port, Process, Signal, wait_until};

/// The first size is soon over, and the second lasts far longer than any test.
const ENDLESS: &str = "-s 1,64M -n 5000";

const PHASES: [&str; 9] = [
    "create ids",
    "resolve address",
    "resolve route",
    "create QPs",
    "connect",
    "messages",
    "disconnect",
    "destroy",
    "total",
];

/// The rows of a JSON report, each checked for consistency.
fn rows(json: &str) -> Vec<Value> {
    let report: Value = serde_json::from_str(json).unwrap();
    let rows = report["results"].as_array().unwrap();
    for row in rows {
        let times = ["min", "p50", "p90", "p99", "p999", "max"];
        let times = times.map(|name| row["latency_ns"][name].as_u64().unwrap());
        assert!(times.is_sorted() && times[0] > 0, "{row}");
        assert!(row["verified_bytes"].as_u64() > row["size"].as_u64(), "{row}");
        assert_eq!(row["bytes_per_second"].is_null(), row["test"] == "lat", "{row}");
    }
    rows.clone()
}

fn column(rows: &[Value], name: &str) -> Vec<Value> {
    rows.iter().map(|row| row[name].clone()).collect()
}

/// A JSON report of `cm`, checked for consistency and against the test's parameters.
fn check_storm(json: &str, [connections, messages, size]: [u64; 3]) -> Value {
    let report: Value = serde_json::from_str(json).unwrap();
    assert_eq!(report["connections"], connections);
    assert_eq!(report["verified_bytes"], 2 * connections * messages * size);
    assert!(rows(json).is_empty());
    let phases = report["phases"].as_array().unwrap();
    assert_eq!(column(phases, "name"), PHASES);
    let seconds: Vec<_> = phases.iter().map(|phase| phase["seconds"].as_f64().unwrap()).collect();
    let (total, parts) = seconds.split_last().unwrap();
    assert!((total - parts.iter().sum::<f64>()).abs() < 1e-6, "{report}");
    for (phase, seconds) in phases.iter().zip(seconds) {
        let each = phase["seconds_per_connection"].as_f64().unwrap();
        assert!(each > 0.0 && (each * connections as f64 - seconds).abs() < 1e-6, "{phase}");
    }
    report
}

#[track_caller]
fn assert_fails(process: Process, complaint: &str) {
    let output = process.finish();
    assert_eq!(output.status.code(), Some(1));
    assert!(output.stderr.contains(complaint), "no {complaint:?}");
}

fn start_pair<'a>(fabric: &'a Fabric, port: &Port, test: &str) -> [Process<'a>; 2] {
    let mut server = fabric.start(&format!("bench --listen=127.0.0.1 -p {port}"));
    server.wait_until_listening(port);
    let mut client = fabric.start(&format!("bench {test} 127.0.0.1 -p {port} {ENDLESS}"));
    client.wait_for_output(" 1 B ");
    [server, client]
}

/// Whether any process on this fabric is a second end.
fn has_second_end(fabric: &Fabric) -> bool {
    let home = fabric.home().canonicalize().unwrap();
    fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.path()).any(|process| {
        fs::read_link(process.join("cwd")).is_ok_and(|cwd| cwd == home)
            && fs::read_to_string(process.join("cmdline")).is_ok_and(|c| c.contains("--second-end"))
    })
}

#[test]
fn with_no_arguments_it_prints_a_summary() {
    let fabric = Fabric::polling();
    let output = fabric.start("bench").success();
    assert!(output.stdout.starts_with("softib0 port 1"));
    for label in ["lat send", "bw send", "bw write", "bw read", "srq x16", "Verified "] {
        assert!(output.stdout.lines().any(|line| line.starts_with(label)), "no {label:?}");
    }
    assert_eq!(output.stderr, "", "progress is for terminals");
    assert!(!has_second_end(&fabric));
}

#[test]
fn lat_sweeps_sizes_and_verifies_every_message() {
    let rows = rows(&Fabric::polling().ok("bench lat -n 10 --json"));
    let sizes: Vec<u64> = (3..=20).map(|power| 1 << power).collect();
    assert_eq!(column(&rows, "size"), sizes);
    for (row, size) in rows.iter().zip(sizes) {
        assert!(row["verified_bytes"].as_u64().unwrap() >= 10 * size, "{row}");
    }
}

#[test]
fn bw_takes_size_count_and_depth_for_each_operation() {
    let fabric = Fabric::polling();
    for (option, operation) in [("", "write"), ("-o send", "send"), ("-o read", "read")] {
        for depth in [1, 7, 300] {
            let line = format!("bench bw {option} -s 1,4097,64K -n 2501 -t {depth} --json");
            let rows = rows(&fabric.ok(&line));
            assert_eq!(column(&rows, "size"), [1, 4097, 65_536]);
            assert_eq!(column(&rows, "operation"), [operation; 3]);
            assert_eq!(column(&rows, "messages"), [2501; 3]);
            assert_eq!(column(&rows, "depth"), [depth; 3]);
        }
    }
}

#[test]
fn srq_runs_with_more_and_fewer_messages_than_qps() {
    let fabric = Fabric::polling();
    for count in [3, 5000] {
        let rows = rows(&fabric.ok(&format!("bench srq -q 255 -s 8,4K -n {count} --json")));
        assert_eq!(column(&rows, "qps"), [255; 2]);
        assert_eq!(column(&rows, "messages"), [count; 2]);
    }
}

#[test]
fn a_client_drives_a_server_on_another_node_over_each_link() {
    for (link, layer) in [("any", "InfiniBand"), ("ib", "InfiniBand"), ("roce", "Ethernet")] {
        let (fabric, port) = (Fabric::polling(), Port::free());
        let server = format!("bench --link {link} --node a --listen=127.0.0.1 -p {port}");
        let client = format!("bench --link {link} --node b all 127.0.0.1 -p {port} -n 50 --json");
        let [_, client] = fabric.pair(&port, &server, &client);
        assert_eq!(rows(&client.stdout).len(), 9);
        assert_eq!(serde_json::from_str::<Value>(&client.stdout).unwrap()["link_layer"], layer);
    }
}

#[test]
fn it_uses_the_chosen_device_and_gid() {
    let json = Fabric::polling().ok("bench lat --device a0,b0 -d b0 -x 1 -s 8 -n 10 --json");
    assert_eq!(serde_json::from_str::<Value>(&json).unwrap()["device"], "b0");
}

#[test]
fn both_ends_can_share_one_core() {
    let fabric = Fabric::polling();
    let plain = fabric.softib("bench -n 2000 --json");
    let mut pinned = fabric.command("taskset");
    pinned.args(["-c", &rustix::thread::sched_getcpu().to_string()]);
    pinned.arg(plain.get_program()).args(plain.get_args());
    assert_eq!(rows(&fabric.spawn(&mut pinned).success().stdout).len(), 9);
}

#[test]
fn either_end_says_so_when_the_other_dies() {
    let fabric = Fabric::polling();
    for test in ["lat", "bw -t 2", "bw -t 2 -o send"] {
        for server_dies in [true, false] {
            let port = Port::free();
            let [server, client] = start_pair(&fabric, &port, test);
            let (mut victim, survivor) =
                if server_dies { (server, client) } else { (client, server) };
            victim.signal(Signal::KILL);
            assert_fails(survivor, "the peer closed the connection");
        }
    }
}

#[test]
fn the_second_end_leaves_when_the_first_is_killed() {
    let fabric = Fabric::polling();
    let mut first = fabric.start(&format!("bench bw {ENDLESS}"));
    first.wait_for_output(" 1 B ");
    assert!(has_second_end(&fabric));
    first.signal(Signal::KILL);
    wait_until("the second end to leave", || !has_second_end(&fabric));
}

#[test]
fn cm_prints_the_time_of_each_phase() {
    let fabric = Fabric::polling();
    let output = fabric.start("bench cm").success();
    assert!(output.stdout.starts_with("softib0 port 1 (InfiniBand). Connections: 1000.\n"));
    for label in PHASES.iter().chain(&["Verified 1.91 MiB"]) {
        assert!(output.stdout.lines().any(|line| line.starts_with(label)), "no {label:?}");
    }
    assert_eq!(output.stderr, "");
    assert!(!has_second_end(&fabric));
}

#[test]
fn cm_takes_connections_count_size_and_address() {
    let fabric = Fabric::polling();
    for (options, parameters) in [
        ("-q 1 -n 1 -s 1", [1, 1, 1]),
        ("--connections 7 -n 300 -s 4097", [7, 300, 4097]),
        ("-q 3 -s 1M --cm-addr ::1", [3, 10, 1 << 20]),
    ] {
        check_storm(&fabric.ok(&format!("bench cm {options} --json")), parameters);
    }
}

#[test]
#[ignore = "long"]
fn cm_makes_10_000_connections_with_1024_descriptors() {
    let fabric = Fabric::polling();
    let plain = fabric.softib("bench cm -q 10000 -n 2 --json");
    let mut limited = fabric.command("prlimit");
    limited.arg("--nofile=1024").arg(plain.get_program()).args(plain.get_args());
    check_storm(&fabric.spawn(&mut limited).success().stdout, [10_000, 2, 100]);
}

#[test]
fn cm_reaches_a_server_on_another_node_over_each_link() {
    for (link, layer) in [("any", "InfiniBand"), ("ib", "InfiniBand"), ("roce", "Ethernet")] {
        let (fabric, port) = (Fabric::polling(), Port::free());
        let end = format!("bench --link {link} -p {port}");
        let server = format!("{end} --node a --addr 10.1.0.1 --listen=127.0.0.1");
        let client = format!("{end} --node b cm 127.0.0.1 --cm-addr 10.1.0.1 -q 50 --json");
        let [_, client] = fabric.pair(&port, &server, &client);
        assert_eq!(check_storm(&client.stdout, [50, 10, 100])["link_layer"], layer);
    }
}

#[test]
fn either_end_of_cm_says_so_when_the_other_dies() {
    for server_dies in [true, false] {
        let (fabric, port) = (Fabric::polling(), Port::free());
        let mut server = fabric.start(&format!("bench --listen=127.0.0.1 -p {port}"));
        server.wait_until_listening(&port);
        let client = fabric.start(&format!("bench cm 127.0.0.1 -p {port} -n 1000000000"));
        wait_until("the server to listen on rdma_cm", || {
            let status: Value = serde_json::from_str(&fabric.ok("status --json")).unwrap();
            !status["listeners"][0].is_null()
        });
        let (mut victim, survivor) = if server_dies { (server, client) } else { (client, server) };
        victim.signal(Signal::KILL);
        assert_fails(survivor, "the peer closed the connection");
    }
}

#[test]
fn cm_names_an_address_that_the_server_lacks() {
    let fabric = Fabric::new();
    let bench = fabric.start("bench cm --cm-addr 192.0.2.77");
    assert_fails(bench, "cannot listen on rdma_cm address 192.0.2.77");
}

#[test]
fn a_server_that_is_something_else_or_hangs_up_is_named() {
    let fabric = Fabric::new();
    for (answer, complaint) in
        [("0001:0041:c27336", "is not softib bench"), ("", "the peer closed the connection")]
    {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        std::thread::spawn(move || {
            let (mut stream, _) = listener.accept().unwrap();
            stream.read_exact(&mut [0; 16]).unwrap();
            stream.write_all(answer.as_bytes()).unwrap();
        });
        assert_fails(fabric.start(&format!("bench lat 127.0.0.1 -p {port}")), complaint);
    }
}

#[test]
fn mistakes_are_explained() {
    let (fabric, port) = (Fabric::new(), Port::free());
    for (arguments, complaint) in [
        ("lat -d mlx9_9", "no RDMA device is called mlx9_9; found softib0"),
        ("lat -i 9", "cannot query port 9 of softib0"),
        ("lat -x 200", "has no GID at index 200"),
        ("bw -t 2000000000", "sends in a queue; softib0 allows"),
        ("lat --cm-addr 127.0.0.1", "--cm-addr applies only to cm"),
        ("cm -t 4", "--tx-depth applies only to bw"),
        ("cm -d softib0", "the address chooses the device"),
        ("cm -s 8,16", "cm takes one size"),
        ("cm -s 1G", "need more than 4 GiB of buffers"),
        (&format!("lat 127.0.0.1 -p {port}"), "is `softib bench --listen` running there?"),
    ] {
        assert_fails(fabric.start(&format!("bench {arguments}")), complaint);
    }
    assert!(!has_second_end(&fabric));
}
