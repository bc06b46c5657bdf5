//! Ports that go down, partitions, and adapters that are removed.

use rustix::process::{Pid, Signal, kill_process};

use crate::{BRIEF, Bench, FOR_EVER, on_both_links};

const DOWN: &str = "port -> down 2; sysfs softib0/ports/1/state -> 1: DOWN; \
                    sysfs softib0/ports/1/phys_state -> 2: Polling";
const UP: &str = "port -> active 5; sysfs softib0/ports/1/state -> 4: ACTIVE; \
                  sysfs softib0/ports/1/phys_state -> 5: LinkUp";

on_both_links! {
    a_port_that_is_down_carries_nothing
    a_request_outlives_a_short_outage
    a_partition_parts_just_two_nodes
    a_removed_device_fails_and_disappears
}

fn a_port_that_is_down_carries_nothing(bench: &Bench) {
    let [mut a, mut b] = bench.pair("", BRIEF);
    a.connect(&mut b, "rc", BRIEF);
    a.connect(&mut b, "rc", BRIEF);
    a.connect(&mut b, "ud", BRIEF);
    a.reaches(&mut b, 0, 1);
    bench.fault("port-down --node a");
    a.expect(&format!("event -> PORT_ERR; {DOWN}; state 0 -> RTS; recv 1"));
    b.expect(&format!("peek-event -> none; {UP}; recv 0; recv 3"));
    a.expect("send 3; poll 3 -> SUCCESS 1; send 0; poll 0 -> RETRY_EXC_ERR 2");
    b.expect("send 1; poll 1 -> RETRY_EXC_ERR 1; peek 0 -> none; peek 3 -> none");

    bench.fault("port-up --node a");
    a.expect(&format!(
        "event -> PORT_ACTIVE; {UP}; sysfs softib0/ports/1/counters/link_downed -> 1"
    ));
    a.reaches(&mut b, 2, 1);
    assert!(a.exit().stderr.contains("the fault port-down,node=a has fired"));
}

fn a_request_outlives_a_short_outage(bench: &Bench) {
    // Its three attempts are 1.07 s apart.
    let [mut a, mut b] = bench.pair("--faults port-down@2,for=50ms", 18);
    a.reaches(&mut b, 0, 1);
    a.reaches(&mut b, 0, 2);
    a.expect("event -> PORT_ERR; event -> PORT_ACTIVE");
}

fn a_partition_parts_just_two_nodes(bench: &Bench) {
    let [mut a, mut b] = bench.pair("", BRIEF);
    let mut c = bench.client("--node c");
    a.connect(&mut b, "rc", BRIEF);
    a.connect(&mut b, "rc", FOR_EVER);
    c.connect(&mut a, "rc", BRIEF);
    bench.fault("partition=a/b");
    a.expect("recv 1; recv 3");
    b.expect("recv 0; send 1; poll 1 -> RETRY_EXC_ERR 1");
    a.expect(&format!("send 0; poll 0 -> RETRY_EXC_ERR 1; peek-event -> none; {UP}"));
    c.expect("send 0; poll 0 -> SUCCESS 1");
    bench.fault("heal");
    a.reaches(&mut b, 2, 1);
}

fn a_removed_device_fails_and_disappears(bench: &Bench) {
    let [mut a, mut b] = bench.pair("", BRIEF);
    a.expect("recv 0; id; resolve 127.0.0.1; cm -> ADDR_RESOLVED 0");
    bench.fault("device-removal --node a");
    a.expect("event -> DEVICE_FATAL; cm -> DEVICE_REMOVAL 0; poll 0 -> WR_FLUSH_ERR 0");
    a.expect("try mrs 1 -> EIO; sysfs softib0/node_guid -> ENOENT; close; open 0 -> none");
    bench.start("--node a").expect("open 0 -> none; sysfs softib0/node_guid -> ENOENT");
    b.expect("send 0; poll 0 -> RETRY_EXC_ERR 1; peek-event -> none");
    bench.fault("--clear");
    a.expect(&format!("open 0; {UP}; try mrs 1"));
}

#[test]
fn an_outage_can_be_aimed_at_one_adapter_of_two() {
    let bench = Bench::direct();
    let mut client = bench.client("--device softib0,softib1 --faults port-down,device=softib1");
    client.expect(&format!("{UP}; sysfs softib1/ports/1/state -> 1: DOWN; open 1; port -> down 2"));
    bench.fault("device-removal --device softib0");
    client.expect("peek-event -> none; open 1 -> none; open 0; port -> down 2");
}

#[test]
fn an_outage_ends_with_its_process() {
    let bench = Bench::direct();
    let mut witness = bench.client("");
    let mut client = bench.client("--faults port-down");
    client.expect(DOWN);
    witness.expect("event -> PORT_ERR");
    let pid = Pid::from_raw(client.ask("pid").parse().unwrap()).unwrap();
    kill_process(pid, Signal::KILL).unwrap();
    witness.expect(&format!("event -> PORT_ACTIVE; {UP}"));

    let [mut a, mut b] = bench.pair("", BRIEF);
    a.connect(&mut b, "rc", 18);
    let parting = bench.client("--node a --faults partition=a/b");
    b.expect("recv 0");
    a.expect("send 0; poll 0 -> RETRY_EXC_ERR 1");
    parting.exit();
    a.reaches(&mut b, 1, 1);
}

#[test]
fn a_partition_of_a_node_that_does_not_exist_has_not_fired() {
    let bench = Bench::direct();
    let [a, _b] = bench.pair("--faults partition=a/typo", BRIEF);
    let refusal = bench.fabric.start("fault partition=a/typo").finish();
    assert!(!refusal.status.success() && refusal.stderr.contains("found nothing to act on"));
    assert!(a.exit().stderr.contains("partition=a/typo never fired"));

    // It does when that node comes.
    let mut c = bench.client("--node c --faults partition=c/d");
    let mut d = bench.client("--node d");
    c.connect(&mut d, "rc", BRIEF);
    d.expect("recv 0");
    c.expect("send 0; poll 0 -> RETRY_EXC_ERR 1");
    assert!(!c.exit().stderr.contains("never fired"));
}

#[test]
fn packet_faults_can_be_changed_and_cleared() {
    let bench = Bench::packets();
    let [mut a, mut b] = bench.pair("", BRIEF);
    a.connect(&mut b, "rc", BRIEF);
    bench.fault("drop=100%");
    b.expect("recv 0");
    a.expect("send 0; poll 0 -> RETRY_EXC_ERR 1");
    bench.fault("--clear");
    a.reaches(&mut b, 1, 1);
}
