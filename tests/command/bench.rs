//! Which fabric and library `softib bench` uses.

use crate::assert_fails;
use crate::support::Fabric;

const BRIEF: &str = "lat -s 8 -n 10";

#[test]
fn both_ends_meet_on_a_private_fabric() {
    let fabric = Fabric::polling();
    for prefix in ["SOFTIB_FABRIC= softib bench", "softib bench --fabric private"] {
        let output = fabric.shell(&format!("{prefix} --require-traffic {BRIEF}")).success();
        assert!(output.stdout.contains("Verified") && output.stderr.is_empty(), "{output:?}");
    }
    assert!(fabric.files().is_empty());
}

#[test]
fn the_default_is_private_only_when_no_fabric_is_named() {
    let fabric = Fabric::polling();
    let mut bench = fabric.shell("SOFTIB_FABRIC= exec softib bench bw -s 1,64M -n 5000");
    bench.wait_for_output(" 1 B ");
    let environment = std::fs::read_to_string(format!("/proc/{}/environ", bench.pid())).unwrap();
    assert!(environment.contains("SOFTIB_FABRIC=private-"), "{environment}");
    drop(bench);

    fabric.ok("up");
    fabric.script(&format!("softib bench --node named {BRIEF}"));
    assert_eq!(fabric.status()["adapters"][0]["node"], "named");
}

#[test]
fn native_does_not_see_softibs_device_even_under_run() {
    let fabric = Fabric::new();
    let script = format!("softib run --device ours0 softib bench --native -d ours0 {BRIEF}");
    assert_fails(fabric.shell(&script), 1, "RDMA device");
}
