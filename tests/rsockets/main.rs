//! rsockets: Debian's programs, librspreload, and cases whose answers come from the kernel.

#[path = "../support/mod.rs"]
mod support;

use std::fs;
use std::process::Command;

use serde_json::Value;
use support::{Fabric, Output, Port, Process, wait_until};

const RUN: &str = "run --require-traffic";
/// Each fabric has its own ports, so the programs' defaults never collide.
const STREAM_PORT: u16 = 7471;
const RCOPY_PORT: u16 = 7427;
const TRANSFERS: &str = "-T v -I 2 -C 5 -S 300000";
const TRANSFERRED: u64 = 2 * 5 * 300_000;

fn json(fabric: &Fabric, line: &str) -> Value {
    serde_json::from_str(&fabric.start(line).finish().stdout).unwrap_or_default()
}

/// A fabric that keeps its counters after its programs have ended.
fn counting() -> Fabric {
    let fabric = Fabric::polling();
    fabric.ok("up");
    fabric
}

fn sent_bytes(fabric: &Fabric) -> u64 {
    let stat = json(fabric, "stat --json");
    stat["ports"].as_array().unwrap().iter().map(|port| port["sent_bytes"].as_u64().unwrap()).sum()
}

fn listening<'a>(fabric: &Fabric, port: u16, mut server: Process<'a>) -> Process<'a> {
    wait_until(&format!("a listener on port {port}"), || {
        assert!(server.is_running());
        let status = json(fabric, "status --json");
        status["listeners"].as_array().into_iter().flatten().any(|found| found["port"] == port)
    });
    server
}

/// The programs report some failures only in words.
fn quiet_success(process: Process<'_>) -> Output {
    let output = process.success();
    assert!(output.stderr.is_empty() && !output.stdout.contains("failed"));
    output
}

fn stream_pair(fabric: &Fabric, server: &str, client: &str) {
    let before = sent_bytes(fabric);
    let server = listening(fabric, STREAM_PORT, fabric.start(server));
    assert!(quiet_success(fabric.start(client)).stdout.contains("custom"));
    quiet_success(server);
    assert!(sent_bytes(fabric) - before >= 2 * TRANSFERRED);
}

fn in_each_mode(program: &str) {
    let fabric = counting();
    for (mode, host) in [("-T b", "127.0.0.1"), ("-T n", "127.0.0.1"), ("-T a", "::1")] {
        let line = format!("{RUN} -- {program} {TRANSFERS} {mode}");
        stream_pair(&fabric, &format!("{line} -b {host}"), &format!("{line} -s {host}"));
    }
}

fn preloaded(fabric: &Fabric, line: &str) -> Command {
    let found = Command::new("cc").arg("-print-file-name=rsocket/librspreload.so").output();
    let library = String::from_utf8(found.unwrap().stdout).unwrap();
    let mut command = fabric.softib(line);
    command.env("LD_PRELOAD", fs::canonicalize(library.trim_end()).unwrap());
    command
}

#[test]
fn rstream_verifies_its_data_in_each_mode() {
    in_each_mode("rstream");
}

#[test]
fn riostream_verifies_its_data_in_each_mode() {
    in_each_mode("riostream");
}

#[test]
fn rstream_crosses_a_faulty_packet_link_between_nodes() {
    let fabric = Fabric::polling();
    fabric.ok("up --link roce --faults reorder=1%,dup=1%");
    let program = format!("-- rstream {TRANSFERS} -T b -T r");
    let server = format!("{RUN} --addr 127.0.77.1 {program}");
    stream_pair(&fabric, &server, &format!("{RUN} --addr 127.0.77.2 {program} -s 127.0.77.1"));
}

#[test]
fn rstream_forks_under_librspreload() {
    let (fabric, port) = (counting(), Port::free());
    let start = |options: &str| {
        let line = format!("{RUN} -- rstream {TRANSFERS} -T b -T f -p {port} {options}");
        fabric.spawn(preloaded(&fabric, &line).env("RDMAV_FORK_SAFE", "1"))
    };
    let mut server = start("");
    server.wait_until_listening(&port);
    quiet_success(start("-s 127.0.0.1"));
    quiet_success(server);
    assert!(sent_bytes(&fabric) >= 2 * TRANSFERRED);
}

#[test]
fn iperf3_runs_under_librspreload() {
    let (fabric, port) = (counting(), Port::free());
    let start = |options: &str| {
        fabric.spawn(&mut preloaded(&fabric, &format!("{RUN} -- iperf3 -p {port} {options}")))
    };
    let server = listening(&fabric, port.number(), start("-s -1"));
    start("-c 127.0.0.1 -P 2 -n 20M").success();
    server.success();
    assert!(sent_bytes(&fabric) >= 16 << 20);
}

#[test]
fn rcopy_copies_a_file() {
    let fabric = counting();
    let data: Vec<_> = (0..3_000_001u32).map(|index| (index % 251) as u8).collect();
    fs::write(fabric.home().join("original"), &data).unwrap();
    let _server = listening(&fabric, RCOPY_PORT, fabric.start("run -- rcopy"));
    fabric.ok(&format!("{RUN} -- rcopy original 127.0.0.1:copy"));
    assert!(fs::read(fabric.home().join("copy")).unwrap() == data);
    assert!(sent_bytes(&fabric) >= data.len() as u64);
}

#[test]
fn udpong_echoes_over_ud_in_each_mode() {
    let (fabric, port) = (counting(), Port::free());
    let mut server = fabric.start(&format!("run -- udpong -T b -b 127.0.0.1 -p {port}"));
    wait_until("the server's UDP port", || {
        assert!(server.is_running());
        fs::read_to_string("/proc/net/udp").unwrap().contains(&format!(":{:04X} ", port.number()))
    });
    for mode in ["b", "n", "a"] {
        let before = sent_bytes(&fabric);
        let line = format!("{RUN} -- udpong -s 127.0.0.1 -p {port} -T {mode} -T e -C 100 -S 1000");
        assert!(quiet_success(fabric.start(&line)).stdout.contains("custom"));
        assert!(sent_bytes(&fabric) - before >= 100 * 1000);
    }
}

const CASES: &str = "tests/rsockets/cases.c";

#[test]
fn the_cases_hold_on_the_kernel() {
    let fabric = Fabric::new();
    let program = fabric.compile_with(CASES, &["-DKERNEL"]);
    fabric.spawn(&mut fabric.command(fabric.home().join(program))).success();
}

#[test]
fn the_cases_hold_on_rsockets_on_each_link() {
    for options in ["", "--link roce --faults drop=0"] {
        let fabric = Fabric::new();
        fabric.ok(&format!("{RUN} {options} -- {}", fabric.compile(CASES)));
    }
}
