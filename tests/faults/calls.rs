//! `fail=VERB`, and what all faults share: counting, aiming, seeds, and the report at exit.

use std::fs;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::{BRIEF, Bench};

#[test]
fn the_nth_call_fails_once_or_from_then_on() {
    let bench = Bench::direct();
    let mut once = bench.client("--faults fail=ibv_reg_mr@3:EFAULT");
    once.expect("try mrs 2; try mrs 1 -> EFAULT; try mrs 5");
    let stderr = once.exit().stderr;
    assert_eq!(stderr, "softib: ibv_reg_mr: the fault fail=ibv_reg_mr@3:EFAULT has fired\n");

    let mut always = bench.client("--faults fail=ibv_create_cq@2+");
    always.expect("try cqs 1; try cqs 1 -> ENOMEM; try cqs 1 -> ENOMEM; try mrs 1");
}

#[test]
fn each_verb_fails_in_its_own_way() {
    let bench = Bench::direct();
    bench
        .start("--faults fail=ibv_get_device_list:ENOSYS,fail=ibv_open_device:EACCES")
        .expect("open 0 -> ENOSYS; open 0 -> EACCES; open 0");
    bench
        .start("--faults fail=rdma_create_event_channel:EMFILE,fail=rdma_listen:EADDRINUSE")
        .expect("id -> EMFILE; id; listen 127.0.0.1 -> EADDRINUSE");

    let faults = "fail=ibv_post_send,fail=ibv_post_recv:EINVAL,fail=ibv_poll_cq:EIO,\
                  fail=ibv_query_qp:EPERM";
    let [mut a, mut b] = bench.pair(&format!("--faults {faults}"), BRIEF);
    a.expect("send 0 -> ENOMEM; recv 0 -> EINVAL; peek 0 -> EIO; state 0 -> EPERM");
    // None of them has had an effect.
    a.expect("peek 0 -> none; state 0 -> RTS");
    a.reaches(&mut b, 0, 2);
}

#[test]
fn a_live_fault_counts_from_then_and_strikes_only_its_target() {
    let bench = Bench::direct();
    let (mut a, mut b) = (bench.client("--node a"), bench.client("--node b --device mlx5_0"));
    a.expect("try mrs 3");
    let pid = a.ask("pid");
    assert!(bench.fault(&format!("fail=ibv_reg_mr@2 --pid {pid}")).starts_with("0 fired, 1 wait"));
    b.expect("try mrs 3");
    a.expect("try mrs 1; try mrs 1 -> ENOMEM; try mrs 1");

    for target in ["--node b", "--device mlx5_0", "--program ./steered --node b"] {
        bench.fault(&format!("--clear fail=ibv_reg_mr@1+:EIO {target}"));
        a.expect("try mrs 1");
        b.expect("try mrs 1 -> EIO");
    }
    let status: Value = serde_json::from_str(&bench.fault("--json")).unwrap();
    assert_eq!(status["provoked"][0]["fired"], 1);

    bench.fault("--clear fail=ibv_reg_mr@1+ --program other");
    b.expect("try mrs 1");
    // It waits for programs that come later, and counts for each by itself.
    bench.fault("--clear fail=ibv_reg_mr@2");
    for _ in 0..2 {
        bench.client("--node a").expect("try mrs 1; try mrs 1 -> ENOMEM");
    }
    assert_eq!(bench.fault("--clear"), "No fault is in force.\n");
}

#[test]
fn a_post_fails_on_the_qp_that_is_named() {
    let bench = Bench::direct();
    let [mut a, mut b] = bench.pair("--faults fail=ibv_post_recv,nth-qp=2", BRIEF);
    let qpn = a.connect(&mut b, "rc", BRIEF);
    a.expect("recv 0; recv 1 -> ENOMEM; recv 1");
    bench.fault(&format!("fail=ibv_post_send --qp {qpn}"));
    a.reaches(&mut b, 0, 1);
    a.expect("send 1 -> ENOMEM");
}

#[test]
fn a_seed_repeats_a_run() {
    let bench = Bench::direct();
    let run = |seed: u64| {
        let mut client = bench.client(&format!("--faults fail=ibv_reg_mr@50%,seed={seed}"));
        [(); 32].map(|()| client.ask("try mrs 1") == "ok")
    };
    let first = run(7);
    assert!(first.contains(&true) && first.contains(&false));
    assert_eq!(first, run(7));
    assert_ne!(first, run(8));
}

const TWO_FAULTS: &str = "--faults fail=ibv_reg_mr@1,fail=ibv_reg_mr@9";

#[track_caller]
fn assert_one_never_fired(stderr: &str) {
    let lines: Vec<_> = stderr.lines().filter(|line| line.contains("never fired")).collect();
    assert!(matches!(lines[..], [line] if line.contains("fail=ibv_reg_mr@9:ENOMEM")), "{stderr}");
}

#[test]
fn a_fault_that_never_fired_is_reported_however_the_program_ends() {
    let bench = Bench::direct();
    let mut client = bench.client(&format!("{TWO_FAULTS} --report report.jsonl"));
    client.expect("try mrs 1 -> ENOMEM; close");
    assert_one_never_fired(&client.exit().stderr);
    let report = fs::read_to_string(bench.fabric.home().join("report.jsonl")).unwrap();
    let finding: Value = serde_json::from_str(&report).expect("not one finding");
    assert_eq!([&finding["rule"], &finding["severity"]], ["fault-never-fired", "warning"]);

    let mut client = bench.client(TWO_FAULTS);
    client.expect("try mrs 1 -> ENOMEM");
    let pid = Pid::from_raw(client.ask("pid").parse().unwrap()).unwrap();
    kill_process(pid, Signal::KILL).unwrap();
    let killed = client.process.finish();
    assert!(!killed.status.success());
    assert_one_never_fired(&killed.stderr);

    let unattached = bench.fabric.start("run --faults port-down -- true").success();
    assert!(unattached.stderr.contains("the fault port-down never fired"));
}

#[test]
fn under_env_the_program_reports_what_never_fired() {
    let bench = Bench::direct();
    let exports = bench.fabric.ok(&format!("env {TWO_FAULTS}"));
    let script = format!("{exports}exec ./steered");
    let mut client = bench.spawn(bench.fabric.command("sh").args(["-c", &script]));
    client.expect("open 0; try mrs 1 -> ENOMEM");
    assert_one_never_fired(&client.exit().stderr);
}

#[test]
fn a_live_fault_that_finds_no_victim_is_refused() {
    let bench = Bench::direct();
    let _client = bench.client("");
    for fault in ["qp-fatal", "cq-fatal", "port-down --node b", "device-fatal --pid 1"] {
        let refusal = bench.fabric.start(&format!("fault {fault}")).finish();
        assert!(!refusal.status.success() && refusal.stderr.contains("found nothing to act on"));
    }
    let refusal = bench.fabric.start("fault drop=1%").finish();
    assert!(!refusal.status.success() && refusal.stderr.contains("on the packet link"));
}
