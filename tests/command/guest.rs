//! softib in a container, a sandbox or under limits, and beside a program that minds its children.

use crate::support::{Fabric, Output};

const DATA_MOVES: &str = "softib bench bw -s 8,1M -n 20; softib bench stream -n 200";

fn with_cases() -> Fabric {
    let fabric = Fabric::polling();
    fabric.compile("tests/command/guest.c");
    fabric
}

/// Runs `script` as root of new namespaces.
fn contained(fabric: &Fabric, script: &str) -> Output {
    let namespaces = "unshare -rmnpf --mount-proc";
    fabric.shell(&format!("{namespaces} sh -e <<'END'\nip link set lo up\n{script}\nEND")).success()
}

#[test]
fn the_daemon_is_nobodys_child() {
    let fabric = Fabric::new();
    fabric.compile("tests/command/adopter.c");
    let first_process = "unshare -rpf --mount-proc";
    let by_library = r#"eval "$(softib env)";"#;
    for line in [
        format!("{first_process} softib run ./adopter plain"),
        format!("{first_process} softib run ./adopter late"),
        format!("{by_library} {first_process} ./adopter plain"),
        format!("{by_library} ./adopter subreaper"),
        format!("{by_library} valgrind -q --error-exitcode=9 ./adopter plain"),
    ] {
        fabric.script(&line);
        fabric.ok("down");
    }
}

#[test]
fn a_program_keeps_its_address_space_under_a_limit() {
    let script = "softib run ./guest takes_little_address_space";
    with_cases().script(&format!("ulimit -v 600000; {script}; {DATA_MOVES}"));
}

#[test]
fn a_fabric_fits_under_a_limit_on_the_size_of_files() {
    let fabric = with_cases();
    fabric.script(
        "ulimit -f 589824; softib bench bw -s 8,1M -n 20
         softib run ./guest fills_the_fabric; softib down",
    );
    let too_low = fabric.shell("ulimit -f 589823; softib run true");
    crate::assert_fails(too_low, 1, "`ulimit -f` is below 576 MiB");
}

#[test]
fn running_out_of_memory_gives_enomem() {
    let fabric = with_cases();
    fabric.script("softib run ./guest runs_out_of_memory; softib down");
    fabric.script("ulimit -v 1000000; softib run ./guest runs_out_of_memory; softib down");
    fabric.script("ulimit -v 1000000; softib run ./guest fills_the_fabric; softib down");
    let filling =
        fabric.shell("ulimit -v 200000; softib run ./guest fills_the_daemon; softib down");
    assert!(filling.success().stderr.contains("the daemon has no memory for more"));
    fabric.script("softib up; ulimit -v 300000; softib run ./guest fills_the_fabric");
}

#[test]
fn data_moves_on_older_kernels() {
    let fabric = with_cases();
    let sandbox = fabric.compile("tests/support/older_kernel.c");
    for kernel in ["5.10", "gvisor"] {
        let script = format!(
            "{DATA_MOVES}; softib bench cm -q 10; softib bench --share-memory bw -s 1M -n 20
             softib run ./guest reuses_queues; softib run ./guest prefetches; softib down
             softib bench --faults drop=0 bw -s 1M -n 20; softib doctor"
        );
        let output = contained(&fabric, &format!("{sandbox} {kernel} sh -ec '{script}'"));
        assert_eq!(output.stderr.contains("needs Linux 5.14"), kernel == "5.10", "{output:?}");
    }
}

#[test]
fn data_moves_with_a_read_only_proc() {
    let script = format!("mount -o remount,bind,ro /proc; {DATA_MOVES}; softib doctor");
    contained(&Fabric::polling(), &script);
}

#[test]
fn data_moves_with_a_read_only_tmp() {
    // The test's own home may be in /tmp too.
    let script = format!(
        "mount -t tmpfs none /dev/shm; cp softib /dev/shm; cd /dev/shm; PATH=/dev/shm:$PATH
         unset SOFTIB_FABRIC TMPDIR XDG_CACHE_HOME HOME; mount -t tmpfs -o ro none /tmp
         {DATA_MOVES}; softib run --check ibv_devices; softib doctor"
    );
    let output = contained(&Fabric::polling(), &script);
    assert!(output.stdout.contains("is running in /dev/shm/softib-0.default"), "{output:?}");
}

#[test]
fn a_private_fabrics_directory_goes_although_its_container_was_killed() {
    let script =
        "mount -t tmpfs none /dev/shm; cp softib /dev/shm; cd /dev/shm; PATH=/dev/shm:$PATH
        unset TMPDIR XDG_CACHE_HOME HOME; mount -t tmpfs none /tmp
        unshare -pf --mount-proc softib run --fabric private true
        left=$(ls -d /tmp/softib-0.private-*)
        softib run --fabric private true
        while [ -e $left ]; do sleep 0.1; done";
    contained(&Fabric::new(), script);
}

#[test]
fn a_sender_that_is_stopped_in_another_pid_namespace_holds_up_nobody() {
    // A daemon that took it for running would answer nothing for ten seconds.
    let script = "unshare -pf --mount-proc sh -c 'softib up; exec sleep 300' &
        until softib status --json | grep -q '\"kept_up\": true'; do sleep 0.1; done
        softib bench --listen=127.0.0.1 & target=$!
        until ss -ltn | grep -q 18515; do sleep 0.1; done
        softib bench bw 127.0.0.1 -s 16M -n 1000000 & sender=$!
        until softib status --json | grep -q '\"requests_completed\": [1-9]'; do sleep 0.1; done
        kill -STOP $sender; sleep 0.3; kill -KILL $target; wait $target || :
        timeout 8 softib run ibv_devices";
    contained(&Fabric::polling(), script);
}

#[test]
fn a_busy_object_names_its_users() {
    let output = with_cases().start("run --check ./guest destroys_what_is_in_use").success();
    assert_eq!(output.stdout.lines().count(), 5);
    assert_eq!(output.stderr.matches("fix: First destroy or detach").count(), 5);
    for message in output.stdout.lines() {
        assert!(output.stderr.contains(message), "no {message:?} in {}", output.stderr);
    }
}

#[test]
fn the_trace_has_only_the_programs_own_calls() {
    let printed = with_cases().ok("trace --json -- ./guest has_the_library_call_verbs");
    let trace: serde_json::Value = serde_json::from_str(&printed).unwrap();
    let events = trace["events"].as_array().unwrap().iter();
    let calls = events.filter(|event| event["category"] == "verbs");
    let names = calls.map(|event| event["name"].as_str().unwrap());
    let names: Vec<_> = names.skip_while(|name| *name != "rdma_getaddrinfo").collect();
    assert_eq!(names, ["rdma_getaddrinfo", "rdma_create_ep"]);
}
