//! `fail=request` and `delay-completions`.

use crate::support::Fabric;
use crate::{BRIEF, Bench, on_both_links};

on_both_links! {
    the_nth_request_fails_and_the_rest_are_flushed
    a_remote_error_fails_the_peer_too
    a_live_failure_strikes_one_qp
    a_datagram_fails_only_as_a_datagram_can
    a_delayed_request_holds_back_those_behind_it
}

fn the_nth_request_fails_and_the_rest_are_flushed(bench: &Bench) {
    for status in ["RETRY_EXC_ERR", "RNR_RETRY_EXC_ERR", "LOC_PROT_ERR", "GENERAL_ERR"] {
        let [mut a, mut b] = bench.pair(&format!("--faults fail=request@2:{status}"), BRIEF);
        // The first still waits for its receive when the second is posted.
        a.expect("send 0; send 0; send 0; peek 0 -> none; state 0 -> RTS");
        b.expect("recv 0; recv 0; poll 0 -> SUCCESS 0");
        a.expect(&format!("poll 0 -> SUCCESS 1; poll 0 -> {status} 2; state 0 -> ERR"));
        a.expect("poll 0 -> WR_FLUSH_ERR 3; recv 0; poll 0 -> WR_FLUSH_ERR 0; peek-event -> none");
        b.expect("peek 0 -> none; state 0 -> RTS; peek-event -> none");
        assert!(a.exit().stderr.contains(&format!("wr_id 2: a fault has failed it with {status}")));
    }
}

fn a_remote_error_fails_the_peer_too(bench: &Bench) {
    for (status, event) in [
        ("REM_ACCESS_ERR", "QP_ACCESS_ERR"),
        ("REM_INV_REQ_ERR", "QP_REQ_ERR"),
        ("REM_OP_ERR", "QP_FATAL"),
    ] {
        let [mut a, mut b] = bench.pair(&format!("--faults fail=request:{status}"), BRIEF);
        b.expect("recv 0");
        a.expect(&format!("send 0; poll 0 -> {status} 1"));
        b.expect(&format!("event -> {event} 0; state 0 -> ERR; poll 0 -> WR_FLUSH_ERR 0"));
    }
}

fn a_live_failure_strikes_one_qp(bench: &Bench) {
    let [mut a, mut b] = bench.pair("", BRIEF);
    let qpn = a.connect(&mut b, "rc", BRIEF);
    a.reaches(&mut b, 1, 1);
    bench.fault(&format!("fail=request@2:RETRY_EXC_ERR --qp {qpn}"));
    a.reaches(&mut b, 1, 2);
    a.reaches(&mut b, 0, 1);
    a.expect("send 1; poll 1 -> RETRY_EXC_ERR 3");
    a.reaches(&mut b, 0, 2);
}

fn a_datagram_fails_only_as_a_datagram_can(bench: &Bench) {
    let mut a = bench.client("--faults fail=request:RETRY_EXC_ERR,fail=request@2:LOC_PROT_ERR");
    let mut b = bench.client("");
    a.connect(&mut b, "ud", BRIEF);
    a.reaches(&mut b, 0, 1);
    a.expect("send 0; poll 0 -> LOC_PROT_ERR 2; state 0 -> SQE");
    assert!(a.exit().stderr.contains("fail=request@1:RETRY_EXC_ERR never fired"));
}

fn a_delayed_request_holds_back_those_behind_it(bench: &Bench) {
    let [mut a, mut b] = bench.pair("--faults delay-completions=20ms", BRIEF);
    a.reaches(&mut b, 0, 1);
    bench.fault("delay-completions=3600s@1 --node a");
    b.expect("recv 0; recv 0");
    a.expect("send 0; send 0");
    // The other direction is not delayed.
    a.expect("recv 0");
    b.expect("send 0; poll 0 -> SUCCESS 1; peek 0 -> none");
    a.expect("poll 0 -> SUCCESS 0; peek 0 -> none; state 0 -> RTS");
    bench.fault("qp-fatal --node a");
    a.expect("poll 0 -> WR_FLUSH_ERR 2; poll 0 -> WR_FLUSH_ERR 3");
}

/// `ib_send_lat -e` relies on it. On one core, a wake-up often takes the processor from the daemon.
#[test]
fn a_delayed_send_completes_before_its_receiver_wakes() {
    let fabric = Fabric::new();
    let program = fabric.compile("tests/faults/overtaking.c");
    let mut command = fabric.command("taskset");
    command.args(["-c", &rustix::thread::sched_getcpu().to_string()]).arg(fabric.binary());
    command.args(["run", "--faults", "delay-completions=200us", "--fabric"]).arg(fabric.dir());
    fabric.spawn(command.arg(program)).success();
}
