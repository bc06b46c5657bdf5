//! A QP, a CQ or a device fails.

use crate::{BRIEF, Bench, on_both_links};

on_both_links! {
    a_fatal_qp_is_flushed_and_falls_silent
    a_fatal_qp_comes_with_the_nth_request
    a_fatal_cq_takes_its_qps_with_it
    a_fatal_device_is_good_only_for_closing
}

fn a_fatal_qp_is_flushed_and_falls_silent(bench: &Bench) {
    let [mut a, mut b] = bench.pair("", BRIEF);
    let qpn = a.connect(&mut b, "rc", BRIEF);
    a.expect("recv 1");
    assert!(bench.fault(&format!("qp-fatal --qp {qpn}")).starts_with("1 fired"));
    a.expect("event -> QP_FATAL 1; state 1 -> ERR; poll 1 -> WR_FLUSH_ERR 0; peek-event -> none");
    b.expect("send 1; poll 1 -> RETRY_EXC_ERR 1");
    a.reaches(&mut b, 0, 1);
}

fn a_fatal_qp_comes_with_the_nth_request(bench: &Bench) {
    let [mut a, mut b] = bench.pair("--faults qp-fatal@2", BRIEF);
    a.reaches(&mut b, 0, 1);
    b.expect("recv 0");
    a.expect("send 0; poll 0 -> WR_FLUSH_ERR 2; event -> QP_FATAL 0");
    b.expect("peek 0 -> none");
    assert!(!a.exit().stderr.contains("never fired"));
}

fn a_fatal_cq_takes_its_qps_with_it(bench: &Bench) {
    let [mut a, mut b] = bench.pair("--faults cq-fatal@1,nth-qp=2", BRIEF);
    a.connect(&mut b, "rc", BRIEF);
    a.expect("send 1; event -> CQ_ERR 1; event -> QP_FATAL 1; state 1 -> ERR");
    a.reaches(&mut b, 0, 1);

    bench.fault("cq-fatal --node b");
    b.expect("event -> CQ_ERR 0; event -> CQ_ERR 1");
    let mut events = [b.ask("event"), b.ask("event")];
    events.sort();
    assert_eq!(events, ["QP_FATAL 0", "QP_FATAL 1"]);
    a.expect("peek-event -> none; close");
    b.expect("close");
    assert!(a.exit().stderr.contains("the fault cq-fatal has failed it"));
}

fn a_fatal_device_is_good_only_for_closing(bench: &Bench) {
    let [mut a, mut b] = bench.pair("", BRIEF);
    let mut neighbour = bench.client("--node a");
    a.expect("recv 0; send 0");
    bench.fault(&format!("device-fatal --pid {}", a.ask("pid")));
    a.expect("event -> DEVICE_FATAL; peek-event -> none");
    let mut flushed = [a.ask("poll 0"), a.ask("poll 0")];
    flushed.sort();
    assert_eq!(flushed, ["WR_FLUSH_ERR 0", "WR_FLUSH_ERR 1"]);
    for kind in ["pds 2", "cqs 1", "mrs 1", "mws 1", "srqs 1"] {
        a.expect(&format!("try {kind} -> EIO"));
    }
    // They share the adapter.
    neighbour.expect("event -> DEVICE_FATAL");
    b.expect("send 0; poll 0 -> RETRY_EXC_ERR 1; peek-event -> none; close; open 0");
    a.expect("state 0 -> EIO; close; open 0");
    (a.ends, b.ends) = (0, 0);
    a.connect(&mut b, "rc", BRIEF);
    a.reaches(&mut b, 0, 1);
}

#[test]
fn a_fault_with_a_time_needs_no_request() {
    let bench = Bench::direct();
    let mut client = bench.client("");
    bench.fault("device-fatal@10ms");
    client.expect("event -> DEVICE_FATAL");
}

#[test]
fn at_start_a_fault_without_a_time_waits_for_a_victim() {
    let bench = Bench::direct();
    for (fault, event) in
        [("qp-fatal", "QP_FATAL 0"), ("cq-fatal", "CQ_ERR 0"), ("device-fatal", "DEVICE_FATAL")]
    {
        let [mut a, _b] = bench.pair(&format!("--faults {fault}"), BRIEF);
        a.expect(&format!("send 0; event -> {event}"));
    }
}
