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
    assert!(last.starts_with("ok") && last.ends_with("two processes on softib0"), "{output:?}");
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
        ("ulimit -f 1000000;", "shared_memory"),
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
        ("ulimit -f 200000;", "shared_memory"),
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

/// A prefix that runs the doctor after `mounting`, in namespaces of its own.
fn after(mounting: &str) -> String {
    format!("unshare -rm sh -ec '{mounting}; \"$@\"' -")
}

#[test]
fn a_noexec_cache_a_small_cgroup_and_a_real_adapter_are_warnings() {
    let fabric = Fabric::new();
    let cgroup = "mount -t tmpfs none /sys/fs/cgroup; cd /sys/fs/cgroup; mkdir memory; \
                  echo 67108864 | tee memory.max >memory/memory.limit_in_bytes";
    for (mounting, name, detail) in [
        ("mkdir -p .cache; mount -t tmpfs -o noexec none .cache", "library_cache", "noexec"),
        (cgroup, "shared_memory", "64 MiB"),
        (
            "mount -t tmpfs none /sys/class; mkdir -p /sys/class/infiniband/mlx5_0",
            "real_adapters",
            "mlx5_0",
        ),
    ] {
        let (_, check) = examine(&fabric, &after(mounting), name);
        assert_eq!(check["result"], "warning", "{check}");
        assert!(check["detail"].as_str().unwrap().contains(detail), "{check}");
    }
}

#[test]
fn yama_and_a_small_rmem_max_are_warnings() {
    let fabric = Fabric::new();
    for (name, file, values) in [
        ("yama", "kernel/yama/ptrace_scope", [0, 1]),
        ("rmem_max", "net/core/rmem_max", [8 << 20, 212_992]),
    ] {
        for (value, result) in values.into_iter().zip(["ok", "warning"]) {
            let mounting = format!(
                "mount -t tmpfs none /proc/sys; mkdir -p /proc/sys/kernel/yama /proc/sys/net/core; \
                 echo {value} >/proc/sys/{file}"
            );
            let (code, check) = examine(&fabric, &after(&mounting), name);
            assert_eq!((code, &check["result"]), (0, &result.into()), "{check}");
        }
    }
}

#[test]
fn the_self_test_fails_where_data_cannot_move() {
    let fabric = Fabric::new();
    let sandbox = fabric.compile("tests/support/without_process_vm.c");
    let read_only = "unshare -rmpf --mount-proc sh -ec 'mount -o remount,bind,ro /proc; \"$@\"' -";
    let (code, check) = examine(&fabric, &format!("{read_only} {sandbox}"), "self_test");
    assert_eq!((code, &check["result"]), (1, &"failure".into()), "{check}");
}

#[test]
fn programs_that_ignore_the_preload_are_named_by_doctor_and_run() {
    let fabric = Fabric::new();
    fabric.script(
        r"echo 'int main(void) { return 0; }' >main.c
          cc -static main.c -o static; cc -static-pie main.c -o pie
          printf '#! ./static -x\n' >script; printf '#!./loop\n' >loop; chmod +x script loop
          cp /bin/true foreign; printf '\1' | dd of=foreign bs=1 seek=4 conv=notrunc
          cp /bin/true own; chmod u+s own",
    );
    for (program, reason) in [
        ("./static", "./static is statically linked"),
        ("pie", "pie is statically linked"),
        ("./script", "./static is statically linked"),
        ("./foreign", "is built for another architecture"),
        ("mount", "mount is setuid"),
    ] {
        let warning = fabric.shell(&format!("softib run -- {program} --version")).finish().stderr;
        assert!(warning.contains(reason), "{program}: {warning}");
    }
    for line in ["-- ./own", "-- ld.so /bin/true", "-- ldd /bin/true", "--quiet -- ./static"] {
        assert_eq!(fabric.shell(&format!("softib run {line}")).success().stderr, "");
    }

    for (program, works) in [("./static", false), ("./absent", false), ("./loop", true)] {
        let output = fabric.start(&format!("doctor --json {program}")).finish();
        let report: Value = serde_json::from_str(&output.stdout).unwrap();
        let check = report["checks"].as_array().unwrap().last().unwrap();
        assert_eq!((&check["name"], &report["works"]), (&"program".into(), &works.into()));
        assert_eq!(output.status.success(), works);
    }
}

#[test]
fn a_programs_fault_is_not_blamed_on_the_machine() {
    let fabric = Fabric::new();
    fabric.script("touch plain; mkdir folder");
    for (program, detail) in [
        ("./absent", "found no program ./absent"),
        ("./plain", "./plain is not executable"),
        ("plain", "/plain is not executable"),
        ("./folder", "./folder is a directory"),
    ] {
        let doctor = fabric.shell(&format!("softib doctor {program}"));
        let output = crate::assert_fails(doctor, 1, "softib works here, but this program");
        assert!(output.stdout.contains(detail), "{output:?}");
    }
}
