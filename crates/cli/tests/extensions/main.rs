//! The optional verbs that softib has: XRC, device memory, on-demand paging, parent domains and
//! atomic write. The cases use the conformance suite's harness.

#[path = "../support/mod.rs"]
mod support;

use support::{Fabric, Port};

fn compile(fabric: &Fabric) -> String {
    let harness = ["end", "harness", "runner", "work"];
    let harness = harness.map(|name| format!("../../tests/conformance/{name}.c"));
    let mut arguments: Vec<_> = harness.iter().map(String::as_str).collect();
    arguments.extend(["-I../../tests/conformance", "-lrdmacm", "-libverbs"]);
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

#[test]
fn xsrq_pingpong_serves_two_clients() {
    let (fabric, port) = (Fabric::polling(), Port::free());
    let line = format!("run --require-traffic -- ibv_xsrq_pingpong -n 200 -p {port}");
    let mut server = fabric.start(&format!("{line} -c 2"));
    server.wait_until_listening(&port);
    let clients = [(); 2].map(|()| fabric.start(&format!("{line} 127.0.0.1")));
    for end in clients.into_iter().chain([server]) {
        assert!(end.success().stdout.ends_with("success\n"));
    }
}
