//! Faults as rdma_cm shows them.

use crate::{Bench, on_both_links};

const LISTEN: &str = "id; listen 127.0.0.1";
const ROUTE: &str = "id; resolve 127.0.0.1; cm -> ADDR_RESOLVED 0; route; cm -> ROUTE_RESOLVED 0";

on_both_links! {
    a_connect_fails_and_the_next_succeeds
    an_accept_fails_at_both_ends
}

fn a_connect_fails_and_the_next_succeeds(bench: &Bench) {
    let mut server = bench.start("");
    server.expect(LISTEN);
    let mut client = bench.start("--faults cm-reject,cm-reject@2:8,cm-timeout@3:10ms");
    for event in ["REJECTED 28", "REJECTED 8", "UNREACHABLE -110"] {
        client.expect(&format!("{ROUTE}; dial; cm -> {event}; peek-cm -> none"));
        server.expect("peek-cm -> none");
    }
    client.expect(&format!("{ROUTE}; dial"));
    server.expect("cm -> CONNECT_REQUEST 0; accept");
    client.expect("cm -> ESTABLISHED 0");
    server.expect("cm -> ESTABLISHED 0");
    let stderr = client.exit().stderr;
    assert!(stderr.contains("the fault cm-reject@1:28 has fired") && !stderr.contains("never"));
}

fn an_accept_fails_at_both_ends(bench: &Bench) {
    let (mut server, mut client) = (bench.start(""), bench.start(""));
    server.expect(LISTEN);
    let pid = server.ask("pid");
    for (fault, event) in [("cm-reject", "REJECTED 28"), ("cm-timeout:10ms", "UNREACHABLE -110")] {
        bench.fault(&format!("{fault} --pid {pid}"));
        client.expect(&format!("{ROUTE}; dial"));
        server.expect(&format!("cm -> CONNECT_REQUEST 0; accept; cm -> {event}"));
        assert!(client.ask("cm").starts_with("REJECTED"));
    }
}

#[test]
fn a_synchronous_connect_gives_the_errno() {
    let bench = Bench::direct();
    let mut client = bench.start("--faults cm-reject,cm-timeout@2:10ms");
    for errno in ["ECONNREFUSED", "ETIMEDOUT"] {
        client.expect(&format!("id synchronous; resolve 127.0.0.1; route; dial -> {errno}"));
    }
}

#[test]
fn an_address_behind_an_outage_does_not_resolve() {
    let bench = Bench::direct();
    let _server = bench.client("--node a --addr 10.1.0.1");
    let mut client = bench.client("--node b --addr 10.1.0.2");
    for fault in ["port-down --node a", "port-down --node b", "partition=10.1.0.1/b"] {
        bench.fault(&format!("--clear {fault}"));
        client.expect("id; resolve 10.1.0.1; cm -> ADDR_ERROR -113");
    }
    bench.fault("--clear");
    client.expect("id; resolve 10.1.0.1; cm -> ADDR_RESOLVED 0");
}

#[test]
fn rdma_cm_works_again_once_a_failed_device_is_back() {
    let bench = Bench::direct();
    let (mut server, mut client) = (bench.start("--node a"), bench.start("--node a"));
    client.expect(ROUTE);
    bench.fault("device-removal");
    client.expect("cm -> DEVICE_REMOVAL 0");
    bench.fault("--clear");
    server.expect(LISTEN);
    client.expect(&format!("{ROUTE}; dial"));
    server.expect("cm -> CONNECT_REQUEST 0; accept");
    client.expect("cm -> ESTABLISHED 0");
}

#[test]
fn a_default_pd_that_cannot_be_had_is_explained() {
    let bench = Bench::direct();
    let mut client = bench.start("--faults fail=ibv_alloc_pd");
    client.expect("id; resolve 127.0.0.1; cm -> ADDR_ERROR -12");
    assert!(client.exit().stderr.contains("cannot allocate the device's default PD"));
}
