//! The largest numbers and sizes. scripts/benchmark-scale times the same program.

use crate::conclude;
use crate::support::Fabric;

/// The records of QP numbers and keys stay for reuse.
const SLACK_KIB: u64 = 128 << 10;

fn run(fabric: &Fabric, arguments: &str) {
    let line = format!("run -- {} {arguments}", fabric.program("scale.c"));
    fabric.start(&line).for_suite().success();
}

#[test]
fn a_mesh_of_128_processes_fits_into_1024_descriptors() {
    mesh(127);
}

#[test]
#[ignore = "long"]
fn so_do_a_hundred_thousand_qps_and_mrs() {
    mesh(782);
}

fn mesh(qps_each: usize) {
    let fabric = Fabric::new();
    let (program, before) = (fabric.program("scale.c"), fabric.baseline(1024));
    let line = format!("run -- {program} mesh 128 {qps_each}");
    let mut mesh = fabric.start_limited(1024, &line).for_suite();
    mesh.wait_for_output("full");
    assert!(fabric.ok("status").contains(&format!("{} more", 128 * qps_each - 40)));
    conclude(mesh);
    fabric.wait_for_baseline(&before, SLACK_KIB);
}

#[test]
#[ignore = "long"]
fn thousands_of_qps_wait_for_one_srq_and_leave_their_events_unread() {
    run(&Fabric::new(), "crowd 10000");
}

#[test]
fn sixteen_pollers_share_two_cores() {
    run(&Fabric::polling(), "pollers 16 500");
}

#[test]
#[ignore = "long"]
fn a_send_a_write_and_a_read_of_2_gib() {
    run(&Fabric::new(), &format!("message {}", 2u64 << 30));
}

#[test]
#[ignore = "long"]
fn a_region_of_16_gib() {
    run(&Fabric::new(), &format!("region {}", 16u64 << 30));
}
