//! The optional verbs that softib has: XRC, device memory, on-demand paging, parent domains and
//! atomic write. The cases use the conformance suite's harness.

#[path = "../support/mod.rs"]
mod support;

use std::io::Write;
use std::process::Stdio;

use support::{Fabric, Port};

fn compile(fabric: &Fabric) -> String {
    let harness = ["end", "harness", "runner", "work"];
    let harness = harness.map(|name| format!("tests/conformance/{name}.c"));
    let mut arguments: Vec<_> = harness.iter().map(String::as_str).collect();
    arguments.extend(["-Itests/conformance", "-lrdmacm", "-libverbs"]);
    fabric.compile_with("tests/extensions", &arguments)
}

fn passes(options: &str, groups: &str) {
    let fabric = Fabric::new();
    let line = format!("run --quiet {options} -- {} {groups}", compile(&fabric));
    assert!(fabric.start(&line).for_suite().success().stdout.ends_with(" passed, 0 failed\n"));
}

#[test]
fn all_work_on_the_direct_link() {
    passes("", "dm. odp. parent_domain. atomic_write. xrc.");
}

#[test]
fn faults_pass_over_the_qps_that_xrc_makes_for_itself() {
    passes("--faults qp-fatal@1,nth-qp=3", "xrc_faults.");
}

#[test]
fn all_work_on_the_packet_link() {
    passes("--faults drop=0", "dm. odp. parent_domain. atomic_write. xrc.");
}

#[test]
fn xrc_and_atomic_write_survive_packet_loss() {
    passes("--faults drop=5%", "atomic_write. xrc.");
}

#[test]
fn a_roce_datagram_tells_its_kind_of_header() {
    passes("--link roce", "-g 0 roce.");
    passes("--link roce", "-g 1 roce.");
    passes("--link roce --faults drop=0", "roce.");
}

#[test]
fn the_checker_takes_on_demand_memory_as_it_is() {
    passes("--check", "odp.follows_the_mapping odp.implicit");
}

/// The program opens /tmp/xrc_domain, and hangs if that is another user's. So all three run in a
/// namespace that has the test's home as its /tmp.
#[test]
fn xsrq_pingpong_serves_two_clients() {
    let (fabric, port) = (Fabric::polling(), Port::free());
    let script = format!(
        r#"mount --bind . /tmp
        cd /tmp
        export HOME=/tmp TMPDIR=/tmp XDG_CACHE_HOME=/tmp/.cache XDG_RUNTIME_DIR=/tmp
        trap './softib down >&2' EXIT
        pingpong="./softib run --require-traffic -- ibv_xsrq_pingpong -n 200 -p {port}"
        $pingpong -c 2 & server=$!
        read listening
        $pingpong 127.0.0.1 & client=$!
        $pingpong 127.0.0.1
        wait $client
        wait $server"#
    );
    let mut command = fabric.command("unshare");
    command.args(["--map-root-user", "--mount", "sh", "-ec", &script]).stdin(Stdio::piped());
    let mut ends = fabric.spawn(&mut command);
    ends.wait_until_listening(&port);
    writeln!(ends.stdin()).unwrap();
    assert_eq!(
        ends.success()
            .stdout
            .matches(
                "success
"
            )
            .count(),
        3
    );
    assert!(fabric.home().join("xrc_domain").exists());
}
