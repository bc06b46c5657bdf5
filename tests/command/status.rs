//! `softib status`, `up` and `down`.

use std::fs;
use std::process::Stdio;

use serde_json::{Value, json};

use crate::is_alive;
use crate::support::{Fabric, wait_until};

#[track_caller]
fn assert_fields(object: &Value, expected: &str) {
    let mut expected: Vec<_> = expected.split(' ').collect();
    expected.sort();
    assert_eq!(object.as_object().unwrap().keys().collect::<Vec<_>>(), expected);
}

#[test]
fn status_and_down_start_nothing() {
    let fabric = Fabric::new();
    let idle = format!("Fabric {} is not running.\n", fabric.dir().display());
    assert_eq!(fabric.ok("status"), idle);
    assert_eq!(fabric.ok("down"), idle);
    assert_eq!(fabric.status(), json!({"fabric": fabric.dir(), "running": false}));
    assert!(fabric.files().is_empty());
}

#[test]
fn up_keeps_a_fabric_until_down() {
    let fabric = Fabric::new();
    assert!(fabric.ok("up --link roce").ends_with("is up, with link roce.\n"));
    let daemon = fabric.daemon_pid();
    assert!(fabric.ok("up").ends_with("is up, with link roce.\n"));

    // By the time that a younger daemon has left, this one would have.
    let other = Fabric::new();
    other.ok("run true");
    wait_until("the other daemon to leave", || other.files().is_empty());
    let status = fabric.status();
    assert_eq!([&status["daemon_pid"], &status["kept_up"]], [&json!(daemon), &json!(true)]);

    let down = fabric.start("down").success();
    assert!(down.stdout.ends_with("is down.\n") && down.stderr.is_empty(), "{down:?}");
    assert!(fabric.files().is_empty());
    wait_until("the daemon to end", || !is_alive(daemon));
}

#[test]
fn down_counts_the_programs_that_lose_their_device() {
    let fabric = Fabric::new();
    let _programs = [fabric.attach(""), fabric.attach("")];
    let down = fabric.start("down").success();
    assert!(down.stderr.starts_with("softib: 2 programs were still attached"), "{down:?}");
    assert!(fabric.files().is_empty());
}

#[test]
fn status_shows_a_failed_qp_and_its_process() {
    let fabric = Fabric::new();
    let compiled = fabric.compile("tests/command/failed_send.c");
    let name = "red\x1b[31m";
    fs::rename(fabric.home().join(compiled), fabric.home().join(name)).unwrap();
    let mut command = fabric.softib(&format!("run --node a --device x0 ./{name}"));
    let mut program = fabric.spawn(command.stdin(Stdio::piped()));
    program.wait_for_output("failed");

    let status = fabric.status();
    assert_fields(
        &status,
        "fabric running daemon_pid link kept_up subnet reserved_bytes adapters processes qps \
         listeners connections cm_ids communication_ids sdp_sockets capture capture_error faults \
         packets provoked errors",
    );
    let [adapter, process, qp] = ["adapters", "processes", "qps"].map(|list| &status[list][0]);
    assert_fields(adapter, "node device guid lid gids addr networked mtu mads state counters");
    assert_fields(process, "pid program node memory_access pds mrs cqs srqs qps");
    assert_fields(
        qp,
        "qpn pid node device type xrc state peer_qpn queued_sends requests_completed request_bytes \
         requests_served served_bytes error send_depth posted_receives receive_depth srq \
         send_cq_entries send_cq_depth receive_cq_entries receive_cq_depth rnr_waits rnr_wait_ns",
    );
    assert_eq!([&process["pid"], &qp["pid"]], [program.pid(); 2]);
    assert_eq!([&process["program"], &process["node"]], [name, "a"]);
    assert_eq!([&process["pds"], &process["cqs"], &process["qps"]], [1; 3]);
    assert_eq!([&qp["device"], &qp["type"], &qp["state"]], ["x0", "RC", "ERR"]);
    let error = qp["error"].as_str().unwrap();
    assert!(error.contains("retries exhausted"), "{error}");

    let text = fabric.ok("status");
    for expected in [adapter["guid"].as_str().unwrap(), r"red\u{1b}[31m", "a/x0", "ERR", error] {
        assert!(text.contains(expected), "no {expected:?} in {text}");
    }
    assert!(!text.contains(['\x1b', '\t']), "{text:?}");
}
