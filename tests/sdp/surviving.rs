//! Without the daemon, or without the peer.

use std::io::Write;

use rustix::process::{Pid, kill_process};

use crate::support::{Fabric, Signal};
use crate::{Echo, TALKED, json, under_sdp};

#[test]
fn connections_outlive_the_daemon() {
    let fabric = Fabric::new();
    let start = || Echo::start(&fabric, under_sdp(&fabric, ""), under_sdp(&fabric, ""));
    let (mut moved, mut fresh) = (start(), start());
    moved.talk();
    let daemon = json(&fabric, "status --json")["daemon_pid"].as_i64().unwrap();
    kill_process(Pid::from_raw(daemon as i32).unwrap(), Signal::KILL).unwrap();
    assert_eq!(moved.talk(), 0);
    assert_eq!(fresh.talk(), TALKED);
}

#[test]
fn both_goes_on_if_no_daemon_can_start() {
    let fabric = Fabric::new();
    let homeless = || {
        let mut command = fabric.command(fabric.binary());
        command.args(["sdp", "--fabric", "/proc/none", "--", "python3"]);
        command
    };
    assert_eq!(Echo::start(&fabric, homeless(), homeless()).talk(), TALKED);
}

#[test]
fn a_killed_peer_ends_the_stream() {
    let fabric = Fabric::new();
    let mut echo = Echo::start(&fabric, under_sdp(&fabric, ""), under_sdp(&fabric, ""));
    echo.talk();
    echo.client.stdin().write_all(&[b'\n'; 10_000]).unwrap();
    echo.client.wait_for_output("talk 3 done");
    echo.client.signal(Signal::KILL);
    let output = echo.server.finish();
    let errors = ["ConnectionResetError", "BrokenPipeError"];
    assert!(output.status.success() || errors.iter().any(|error| output.stderr.contains(error)));
}

#[test]
fn the_bridges_of_programs_that_have_gone_do_not_keep_the_fabric_in_use() {
    for next in [
        "run --faults drop=1% -- true",
        "run --node node0 --addr 127.0.0.9 -- true",
        "up --link ib",
    ] {
        let fabric = Fabric::new();
        let bridged = || under_sdp(&fabric, "--mode sdp --faults drop=0");
        let mut echo = Echo::start(&fabric, bridged(), bridged());
        echo.talk();
        assert!(fabric.start(next).finish().stderr.contains("is in use"));
        drop(echo);
        fabric.ok(next);
    }
}
