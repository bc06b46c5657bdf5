//! The daemon comes and goes unnoticed.

use std::collections::BTreeSet;
use std::fs;
use std::io::Write;
use std::process::Stdio;

use rustix::process::{Pid, kill_process};

use crate::is_alive;
use crate::support::{Fabric, Signal, wait_until};

/// The live processes that were started as this fabric's daemon, and the watchers of their ends.
fn daemons(fabric: &Fabric) -> Vec<i32> {
    let arguments = format!("\0daemon\0{}\0", fabric.dir().display());
    let pids = fs::read_dir("/proc").unwrap().flatten();
    pids.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .filter(|pid| {
            fs::read_to_string(format!("/proc/{pid}/cmdline"))
                .is_ok_and(|line| line.ends_with(&arguments))
        })
        .collect()
}

#[test]
fn fifty_programs_that_start_at_once_share_one_daemon() {
    // With the second, each program's library starts the daemon.
    for (setup, launcher) in [("", "softib run"), (r#"eval "$(softib env)""#, "")] {
        let fabric = Fabric::new();
        let script =
            format!("{setup}\nfor _ in $(seq 50); do {launcher} ibv_asyncwatch & done; wait");
        let mut programs = fabric.shell(&script);
        wait_until("every program to open its device", || {
            assert_eq!(programs.stderr(), "");
            programs.stdout().matches("async event FD").count() == 50
        });
        let status = fabric.status();
        let processes = status["processes"].as_array().unwrap();
        let pids: BTreeSet<_> = processes.iter().map(|process| process["pid"].as_i64()).collect();
        assert_eq!((pids.len(), status["adapters"].as_array().unwrap().len()), (50, 1));
        wait_until("the surplus daemons to leave", || daemons(&fabric).len() == 2);
        assert!(daemons(&fabric).contains(&fabric.daemon_pid()));
        assert!(programs.is_running());
    }
}

#[test]
fn it_leaves_no_process_or_file_behind() {
    let fabric = Fabric::new();
    let program = fabric.attach("");
    assert_eq!(daemons(&fabric).len(), 2);
    assert!(!fabric.files().is_empty());
    drop(program);
    wait_until("the daemon to leave", || daemons(&fabric).is_empty());
    assert!(fabric.files().is_empty(), "{:?}", fabric.files());
}

#[test]
fn it_holds_none_of_its_starters_descriptors() {
    for start in ["softib run ibv_devices", r#"eval "$(softib env)"; ibv_devices"#] {
        let fabric = Fabric::new();
        // `up` keeps the daemon, so the substitution ends only if the daemon has let go of the pipe.
        let script = format!("listing=$(exec 2>&1 7>&1 900>&1; {start}; softib up); echo $listing");
        assert!(fabric.script(&script).contains("softib0"));
        assert_eq!(fabric.status()["running"], true);
    }
}

#[test]
fn it_is_outside_its_starters_session_and_directory() {
    let fabric = Fabric::new();
    let _program = fabric.attach("");
    let daemon = fabric.daemon_pid();
    // A session whose leader is outside the pid namespace reads as 0, which `getsid` cannot return.
    let session = |process: &str| {
        let status = fs::read_to_string(format!("/proc/{process}/status")).unwrap();
        status.lines().find(|line| line.starts_with("NSsid:")).unwrap().to_owned()
    };
    assert_ne!(session(&daemon.to_string()), session("self"));
    assert_ne!(fs::read_link(format!("/proc/{daemon}/cwd")).unwrap(), fabric.home());
}

#[test]
fn a_killed_daemon_is_replaced_by_the_next_run() {
    let fabric = Fabric::new();
    let _orphan = fabric.attach("--device old0");
    let killed = fabric.daemon_pid();
    kill_process(Pid::from_raw(killed).unwrap(), Signal::KILL).unwrap();
    wait_until("the daemon to die", || daemons(&fabric).is_empty());
    assert_eq!(fabric.status()["running"], false);

    let _program = fabric.attach("");
    assert_ne!(fabric.daemon_pid(), killed);
    assert_eq!(fabric.ok("run ls /sys/class/infiniband"), "softib0\n");
    fabric.ok("down");
    assert!(fabric.files().is_empty(), "{:?}", fabric.files());
}

#[test]
fn a_program_that_waits_for_a_killed_daemon_is_told() {
    let fabric = Fabric::new();
    let program = fabric.compile("tests/command/stalled_send.c");
    let mut command = fabric.softib(&format!("run -- {program} polls_in_vain"));
    let mut program = fabric.spawn(command.stdin(Stdio::piped()));
    program.wait_for_output("ready");
    let killed = fabric.daemon_pid();
    kill_process(Pid::from_raw(killed).unwrap(), Signal::KILL).unwrap();
    wait_until("the daemon to die", || !is_alive(killed));
    program.stdin().write_all(b"\n").unwrap();
    assert!(program.success().stderr.contains("the fabric's daemon is gone"));
    wait_until("its files to go", || fabric.files().is_empty());
}

#[test]
fn it_keeps_none_of_its_starters_soft_limits() {
    let fabric = Fabric::new();
    fabric.script("ulimit -S -t 100 -v 600000 -d 600000 -f 100000 -n 100 -s 1000; softib up");
    let limits = fs::read_to_string(format!("/proc/{}/limits", fabric.daemon_pid())).unwrap();
    for name in ["cpu time", "address space", "data size", "file size", "open files", "stack size"]
    {
        let row = limits.lines().find_map(|line| line.strip_prefix(&format!("Max {name}")));
        let values: Vec<_> = row.unwrap().split_whitespace().collect();
        assert_eq!(values[0], values[1], "{name}");
    }
}

#[test]
fn its_last_words_are_where_the_error_and_the_doctor_point() {
    let fabric = Fabric::new();
    fabric.ok("up");
    // Its heap cannot grow, and a large subnet needs that.
    let failure = fabric
        .shell(&format!(
            "prlimit --pid {} --as=1; softib up --topology fat-tree:4000",
            fabric.daemon_pid()
        ))
        .finish();
    let log = fabric.dir().join("softib-fabric/daemon.log");
    let named = log.to_str().unwrap();
    assert!(failure.stderr.contains(named), "{failure:?}");

    // It outlasts the next daemon.
    fabric.script("softib up; softib down");
    assert!(fs::read_to_string(&log).unwrap().contains("memory allocation"));
    let report = fabric.ok("doctor");
    assert!(report.contains(named) && report.contains("memory allocation"), "{report}");
}

#[test]
fn commands_name_a_daemon_that_is_stopped() {
    let fabric = Fabric::new();
    fabric.ok("up");
    let pid = fabric.daemon_pid();
    let signal = |signal| kill_process(Pid::from_raw(pid).unwrap(), signal).unwrap();
    signal(Signal::STOP);
    let commands = ["doctor", "status", "env", "stat"]
        .map(|command| fabric.shell(&format!("timeout 25 softib {command} 2>&1")));
    let outputs = commands.map(|command| command.finish());
    signal(Signal::CONT);
    for output in outputs {
        assert_eq!(output.status.code(), Some(1), "{output:?}");
        assert!(output.stdout.contains(&format!("pid {pid}, does not answer")), "{output:?}");
    }
    assert_eq!(fabric.daemon_pid(), pid);
}
