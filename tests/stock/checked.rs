//! The stock programs and `softib bench` under `--check`: each succeeds, and so has no error finding.

use crate::rdmacm::{EXAMPLES, PERFTEST, RPING, UDADDY, pair, serve};
use crate::support::{Fabric, Port, Signal};

const RUN: &str = "run --check --";

fn over_tcp(programs: &[&str], options: &str) {
    let fabric = Fabric::polling();
    for program in programs {
        let port = Port::free();
        let server = format!("{RUN} {program} {options} -p {port}");
        fabric.pair(&port, &server, &format!("{server} 127.0.0.1"));
    }
}

#[test]
fn pingpongs() {
    let programs = [
        "ibv_rc_pingpong -c",
        "ibv_rc_pingpong -e -N",
        "ibv_uc_pingpong",
        "ibv_ud_pingpong -e",
        "ibv_srq_pingpong --num-qp=255",
    ];
    over_tcp(&programs, "-n 300");
}

#[test]
fn perftest() {
    let programs = [
        "ib_send_lat -e",
        "ib_write_lat",
        "ib_read_lat",
        "ib_atomic_lat",
        "ib_send_bw -b",
        "ib_send_bw -e --use-srq -q 2",
        "ib_send_bw -c UD -s 1024",
        "ib_write_bw -b",
        "ib_read_bw",
        "ib_atomic_bw",
    ];
    over_tcp(&programs, "-F -n 50");
}

#[test]
fn rdma_cm_programs() {
    let fabric = Fabric::polling();
    for (service, server, client) in [
        (PERFTEST, "ib_send_bw -R -F -n 50", "ib_send_bw -R -F -n 50 127.0.0.1"),
        (RPING, "rping -s -V -C 12", "rping -c -V -C 12 -a 127.0.0.1"),
        (EXAMPLES, "ucmatose -c 3", "ucmatose -c 3 -s 127.0.0.1"),
        (UDADDY, "udaddy", "udaddy -s 127.0.0.1"),
        (EXAMPLES, "rdma_server", "rdma_client -s 127.0.0.1"),
    ] {
        pair(&fabric, service, &format!("{RUN} {server}"), &format!("{RUN} {client}"));
    }

    let mut server = serve(&fabric, EXAMPLES, &format!("{RUN} cmtime"));
    fabric.ok(&format!("{RUN} cmtime -s 127.0.0.1 -c 20"));
    server.signal(Signal::TERM);
    assert!(!server.finish().stderr.contains("softib: error"));
}

/// Its sender destroys its QP right after posting, without a completion: a true warning.
#[test]
fn mckey() {
    let fabric = Fabric::new();
    let program = format!("{RUN} stdbuf -oL mckey -m 239.1.2.3 -b 127.0.0.1");
    let mut receiver = fabric.start(&program);
    receiver.wait_for_output("mckey: joined dgid: ");
    fabric.ok(&format!("{program} -s"));
    receiver.success();
}

#[test]
fn qperf() {
    let (fabric, port) = (Fabric::polling(), Port::free());
    let server = format!("{RUN} qperf -lp {port}");
    let tests = "rc_bi_bw rc_rdma_write_poll_lat uc_bw ud_lat -cm1 rc_rdma_read_bw quit";
    fabric.pair(&port, &server, &format!("{server} 127.0.0.1 -t 1 {tests}"));
}

#[test]
fn bench() {
    let fabric = Fabric::polling();
    for test in ["lat -s 8,64K", "bw -s 8,64K", "bw -o send -s 4K", "bw -o read -s 4K", "srq -s 64"]
    {
        fabric.ok(&format!("bench --check -n 200 {test}"));
    }
    fabric.ok("bench --check cm -q 10 -n 2");
}
