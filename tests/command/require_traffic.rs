//! `--require-traffic`, with which softib stays as the program's parent.

use crate::support::{Fabric, Signal, wait_until};
use crate::{assert_fails, is_alive};

const TRAFFIC: &str = "softib bench lat -s 8 -n 10";
const VERDICT: &str = "succeeded, but no RDMA request completed";

#[test]
fn a_success_without_traffic_fails() {
    let fabric = Fabric::new();
    assert_fails(fabric.start("run --require-traffic true"), 1, &format!("softib: true {VERDICT}"));
    assert_fails(fabric.shell("SOFTIB_REQUIRE_TRAFFIC=1 softib run true"), 1, VERDICT);
}

#[test]
fn the_traffic_of_children_counts_for_every_enclosing_run() {
    let script =
        format!("softib run --require-traffic softib run --require-traffic sh -c '{TRAFFIC}; :'");
    assert_eq!(Fabric::polling().shell(&script).success().stderr, "");
}

#[test]
fn the_variable_is_not_passed_on_so_an_idle_child_does_not_fail() {
    let script = format!("SOFTIB_REQUIRE_TRAFFIC=1 softib run sh -ec 'softib run true; {TRAFFIC}'");
    assert_eq!(Fabric::polling().shell(&script).success().stderr, "");
}

#[test]
fn other_programs_traffic_does_not_count() {
    let fabric = Fabric::polling();
    let mut idle = fabric
        .shell("mkfifo go; softib run --require-traffic sh -c 'ibv_devinfo; echo waiting; cat go'");
    idle.wait_for_output("waiting");
    fabric.script(&format!("{TRAFFIC}; echo >go"));
    assert_fails(idle, 1, VERDICT);
}

#[test]
fn a_fabric_that_went_down_gives_no_verdict() {
    let fabric = Fabric::new();
    let run = fabric.shell("softib run --require-traffic softib down");
    assert_fails(run, 1, "softib: cannot tell whether there was traffic");
}

#[test]
fn termination_signals_reach_the_program() {
    let fabric = Fabric::new();
    for signal in [Signal::TERM, Signal::INT, Signal::HUP, Signal::QUIT, Signal::USR1] {
        let program = format!(
            "import os, time, signal as s; s.signal({}, lambda *_: os._exit(9))\n\
             print('ready', flush=True)\nwhile True: time.sleep(0.05)",
            signal.as_raw()
        );
        let mut command = fabric.softib("run --require-traffic python3 -c");
        let mut run = fabric.spawn(command.arg(program));
        run.wait_for_output("ready");
        run.signal(signal);
        assert_eq!(run.finish().status.code(), Some(9), "{signal:?}");
    }
}

#[test]
fn killing_softib_kills_the_program() {
    let fabric = Fabric::new();
    let mut command = fabric.softib("run --require-traffic sh -c");
    let mut run = fabric.spawn(command.arg("echo $$; exec sleep 300"));
    run.wait_for_output("\n");
    let program = run.stdout().trim().parse().unwrap();
    assert!(is_alive(program));
    run.signal(Signal::KILL);
    wait_until("the program to die", || !is_alive(program));
}

#[test]
fn a_threshold_counts_each_byte_once() {
    let fabric = Fabric::polling();
    fabric.compile("tests/command/guest.c");
    // It writes and reads 1 MiB, 200 times.
    let run = |size| fabric.start(&format!("run --require-traffic={size} ./guest reuses_queues"));
    assert_eq!(
        run("400MiB").success().stderr,
        "softib: traffic: 419430400 bytes, of 419430400 required\n"
    );
    assert_fails(run("419430401"), 1, "moved only 419430400 bytes, and 419430401 are required");
    assert_fails(run("much"), 2, "10MiB");
    assert_fails(
        fabric.shell(&format!("SOFTIB_REQUIRE_TRAFFIC=1GB softib run {TRAFFIC}")),
        1,
        "moved only",
    );
}

#[test]
fn sdps_bytes_count_towards_a_threshold() {
    let fabric = Fabric::polling();
    let program = "import socket
listener = socket.create_server(('127.0.0.1', 0))
sender = socket.create_connection(listener.getsockname())
receiver = listener.accept()[0]
for _ in range(100):
    sender.sendall(bytes(1000))
    receiver.recv(1000, socket.MSG_WAITALL)";
    let mut command = fabric.softib("sdp --mode sdp --require-traffic=1MB python3 -c");
    assert_fails(fabric.spawn(command.arg(program)), 1, "moved only 100000 bytes");
}

#[test]
fn a_size_after_a_space_gets_a_hint() {
    let fabric = Fabric::new();
    assert_fails(fabric.start("run --require-traffic 1MiB -- true"), 127, "--require-traffic=1MiB");
    let output = assert_fails(fabric.start("run --require-traffic absent"), 127, "cannot run");
    assert!(!output.stderr.contains('='), "{output:?}");
}
