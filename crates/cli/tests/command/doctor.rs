//! `softib doctor`.

use serde_json::Value;

use crate::support::Fabric;

/// Runs the doctor after `prefix`, and returns its exit status and the named check.
#[track_caller]
fn examine(fabric: &Fabric, prefix: &str, name: &str) -> (i32, Value) {
    let output = fabric.shell(&format!("{prefix} softib doctor --json")).finish();
    let report: Value = serde_json::from_str(&output.stdout).unwrap();
    assert_eq!(report["works"], output.status.success());
    let check = report["checks"].as_array().unwrap().iter().find(|check| check["name"] == name);
    let check = check.unwrap().clone();
    assert_eq!(check["advice"].is_null(), check["result"] == "ok", "{check}");
    (output.status.code().unwrap(), check)
}

#[test]
fn this_machine_passes_and_the_chosen_fabric_is_left_alone() {
    let fabric = Fabric::new();
    let output = fabric.start("doctor").success();
    let last = output.stdout.lines().last().unwrap();
    assert!(last.starts_with("ok") && last.ends_with("loads and lists softib0"), "{output:?}");
    assert_eq!(output.stderr, "");
    assert!(fabric.files().is_empty());
}

#[test]
fn limits_that_softib_can_live_with_are_warnings() {
    let fabric = Fabric::new();
    let sandbox = fabric.compile("tests/support/without_process_vm.c");
    for (prefix, name) in [
        (&*sandbox, "memory_access"),
        ("ulimit -v 2000000;", "shared_memory"),
        ("ulimit -n 100;", "descriptors"),
        (&format!("taskset -c {}", rustix::thread::sched_getcpu()), "cpus"),
    ] {
        let (code, check) = examine(&fabric, prefix, name);
        assert_eq!((code, &check["result"]), (0, &"warning".into()), "{check}");
    }
}

#[test]
fn what_stops_softib_is_a_failure() {
    let fabric = Fabric::new();
    for (prefix, name) in [
        ("ulimit -v 400000;", "shared_memory"),
        ("mkdir -m 500 closed; SOFTIB_FABRIC=./closed", "fabric_directory"),
        ("mkdir -pm 777 open/softib-fabric; SOFTIB_FABRIC=./open", "fabric_directory"),
    ] {
        let (code, check) = examine(&fabric, prefix, name);
        assert_eq!((code, &check["result"]), (1, &"failure".into()), "{check}");
    }
}

#[test]
fn softibs_own_adapter_is_not_taken_for_a_real_one() {
    let fabric = Fabric::new();
    let inside = examine(&fabric, "softib run --device fake0", "real_adapters");
    assert_eq!(inside, examine(&fabric, "", "real_adapters"));
}
