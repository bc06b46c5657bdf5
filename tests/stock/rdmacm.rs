//! The programs that connect through librdmacm: rdmacm-utils, perftest with -R, and qperf.

use serde_json::Value;

use crate::support::{Fabric, Output, Port, Process, wait_until};

/// A port space and a port. Each fabric has its own, so the programs' defaults never collide.
pub type Service = (&'static str, u16);

pub const RPING: Service = ("tcp", 7174);
pub const UDADDY: Service = ("udp", 7174);
pub const PERFTEST: Service = ("tcp", 18515);
/// That of ucmatose, cmtime and rdma_server.
pub const EXAMPLES: Service = ("tcp", 7471);

const PINGS: usize = 20;

/// Starts a server, and waits until it listens.
pub fn serve<'a>(fabric: &'a Fabric, (space, port): Service, line: &str) -> Process<'a> {
    let mut server = fabric.start(line);
    wait_until(&format!("a listener on {space} port {port}"), || {
        assert!(server.is_running(), "`{line}` ended: {}{}", server.stdout(), server.stderr());
        // There is no status until the server has brought the fabric up.
        let status = fabric.start("status --json").finish().stdout;
        let status: Value = serde_json::from_str(&status).unwrap_or_default();
        let mut listeners = status["listeners"].as_array().into_iter().flatten();
        listeners.any(|listener| listener["port_space"] == space && listener["port"] == port)
    });
    server
}

/// Runs a server and its client. Both must succeed.
pub fn pair(fabric: &Fabric, service: Service, server: &str, client: &str) -> [Output; 2] {
    let server = serve(fabric, service, server);
    let client = fabric.start(client).success();
    [server.success(), client]
}

#[track_caller]
fn assert_prints(end: &Output, lines: &[&str]) {
    for line in lines {
        assert!(end.stdout.lines().any(|printed| printed == *line), "no {line:?}");
    }
    assert!(!end.stderr.contains("softib:"), "softib complained");
}

/// Each end takes its options for `softib run`, and the client connects to `address`.
fn rping([server, client]: [&str; 2], address: &str, options: &str) {
    let program = format!("-- rping -v -V -C {PINGS} -a {address} {options}");
    let [server, client] = pair(
        &Fabric::new(),
        RPING,
        &format!("run --require-traffic {server} {program} -s"),
        &format!("run --require-traffic {client} {program} -c"),
    );
    check_pings(&server, "server ping data");
    check_pings(&client, "ping data");
}

fn check_pings(end: &Output, label: &str) {
    let pings: Vec<_> = end.stdout.lines().filter(|line| line.starts_with(label)).collect();
    assert_eq!(pings.len(), PINGS);
    for (number, ping) in pings.iter().enumerate() {
        assert!(ping.starts_with(&format!("{label}: rdma-ping-{number}: ")), "{ping}");
    }
    // With -q rping itself flushes its QP.
    let complaint =
        |line: &str| line.starts_with("softib:") && !line.ends_with("moved the QP to ERR");
    assert!(!end.stderr.contains("mismatch") && !end.stderr.lines().any(complaint));
}

#[test]
fn rping_validates_its_data_over_ipv4_and_ipv6() {
    for address in ["127.0.0.1", "::1"] {
        rping(["", ""], address, "");
    }
}

#[test]
fn rping_manages_its_own_qp() {
    rping(["", ""], "127.0.0.1", "-q");
}

#[test]
fn rping_reaches_another_node_by_its_address_on_each_link() {
    for link in ["any", "ib", "roce"] {
        let server = format!("--link {link} --node a --addr 10.1.0.1");
        let client = format!("--link {link} --node b --addr 10.1.0.2");
        rping([&server, &client], "10.1.0.1", "");
    }
}

#[test]
fn rping_runs_within_a_node_on_each_link() {
    for link in ["--link ib", "--link roce"] {
        rping([link, link], "127.0.0.1", "");
    }
}

#[test]
fn a_persistent_rping_serves_clients_in_turn() {
    let fabric = Fabric::new();
    let mut server = serve(&fabric, RPING, "run -- rping -s -P");
    for _ in 0..5 {
        let client = fabric.start(&format!("run -- rping -c -v -V -C {PINGS} -a 127.0.0.1"));
        check_pings(&client.success(), "ping data");
    }
    wait_until("five disconnections", || server.stderr().matches("DISCONNECT EVENT").count() == 5);
    assert!(server.is_running());
}

fn ucmatose(options: &str) -> [Output; 2] {
    let server = format!("run --require-traffic -- ucmatose {options}");
    let ends = pair(&Fabric::polling(), EXAMPLES, &server, &format!("{server} -s 127.0.0.1"));
    for end in &ends {
        assert_prints(end, &["data transfers complete", "test complete", "return status 0"]);
    }
    assert_prints(&ends[0], &["disconnected"]);
    ends
}

#[test]
fn ucmatose_makes_one_connection_or_fifty() {
    ucmatose("");
    ucmatose("-c 50");
}

#[test]
fn ucmatose_migrates_its_ids() {
    for end in ucmatose("-m") {
        assert_prints(&end, &["migrating to new event channel"]);
    }
}

#[test]
fn udaddy_exchanges_datagrams() {
    let server = "run --require-traffic -- udaddy";
    for end in pair(&Fabric::polling(), UDADDY, server, &format!("{server} -s 127.0.0.1")) {
        assert_prints(&end, &["data transfers complete", "test complete", "return status 0"]);
    }
}

#[test]
fn mckey_reaches_a_group() {
    let fabric = Fabric::polling();
    // A member is no listener, so only its own output tells when it has joined.
    let program = "stdbuf -oL mckey -m 239.1.2.3 -b 127.0.0.1";
    let mut receiver = fabric.start(&format!("run -- {program}"));
    receiver.wait_for_output("mckey: joined dgid: ");
    let sender = fabric.start(&format!("run --require-traffic -- {program} -s")).success();
    for (end, part) in [(sender, "initiating"), (receiver.success(), "receiving")] {
        let part = format!("{part} data transfers");
        assert_prints(&end, &[&part, "data transfers complete", "return status 0"]);
    }
}

#[test]
fn cmtime_times_every_step() {
    let fabric = Fabric::new();
    let mut server = serve(&fabric, EXAMPLES, "run -- cmtime");
    let client = fabric.start("run -- cmtime -s 127.0.0.1 -c 200").success();
    for step in [
        "create id",
        "resolve addr",
        "resolve route",
        "create qp",
        "connect",
        "disconnect",
        "destroy",
    ] {
        let mut rows = client.stdout.lines().filter_map(|line| line.split_once(':'));
        assert!(rows.any(|(name, _)| name.trim() == step), "no {step:?}");
    }
    // A connection that fails is printed, but leaves the exit status alone.
    assert!(!client.stdout.contains("error") && client.stderr.is_empty());
    assert!(server.is_running() && server.stderr().is_empty());
}

#[test]
fn rdma_client_and_rdma_server_use_synchronous_ids() {
    let [server, client] = pair(
        &Fabric::new(),
        EXAMPLES,
        "run --require-traffic -- rdma_server",
        "run --require-traffic -- rdma_client -s 127.0.0.1",
    );
    assert_prints(&server, &["rdma_server: end 0"]);
    assert_prints(&client, &["rdma_client: end 0"]);
}

#[test]
fn rdma_xclient_and_rdma_xserver_connect_by_xrc() {
    let [server, client] = pair(
        &Fabric::new(),
        ("ib", 7471),
        "run --require-traffic -- rdma_xserver -c x",
        "run --require-traffic -- rdma_xclient -c x -s 127.0.0.1",
    );
    assert_prints(&server, &["rdma_xserver: end 0"]);
    assert_prints(&client, &["rdma_xclient: end 0"]);
}

/// One test for each line: its name, the program and the message size that it must report.
macro_rules! perftest {
    ($($name:ident: $program:literal => $size:literal;)*) => {$(
        #[test]
        fn $name() {
            perftest($program, $size);
        }
    )*};
}

fn perftest(program: &str, size: &str) {
    let program = format!("-- {program} -R -F -n 1000");
    // The server of a one-sided test posts only the set-up exchange.
    let client = format!("run --require-traffic {program} 127.0.0.1");
    let ends = pair(&Fabric::polling(), PERFTEST, &format!("run {program}"), &client);
    let words = ends[1].stdout.split_whitespace().collect::<Vec<_>>().join(" ");
    for text in ["Device : softib0", "rdma_cm QPs : ON", &format!(" {size} 1000 ")] {
        assert!(words.contains(text), "no {text:?}");
    }
    ends.iter().for_each(|end| assert_prints(end, &[]));
}

perftest! {
    perftest_send_lat: "ib_send_lat" => "2";
    perftest_write_lat: "ib_write_lat" => "2";
    perftest_read_lat: "ib_read_lat" => "2";
    perftest_atomic_lat: "ib_atomic_lat" => "8";
    perftest_send_bw: "ib_send_bw" => "65536";
    perftest_write_bw: "ib_write_bw" => "65536";
    perftest_read_bw: "ib_read_bw" => "65536";
    perftest_atomic_bw: "ib_atomic_bw" => "8";
}

const QPERF_RC: &str = "rc_bw rc_bi_bw rc_lat rc_rdma_read_bw rc_rdma_read_lat rc_rdma_write_bw \
    rc_rdma_write_lat rc_rdma_write_poll_lat rc_compare_swap_mr rc_fetch_add_mr";

/// Runs each test for a second, which is qperf's least. Each must report a figure above zero.
fn qperf(options: &str, tests: &str) {
    let (fabric, port) = (Fabric::polling(), Port::free());
    let mut server = fabric.start(&format!("run -- qperf -lp {port}"));
    server.wait_until_listening(&port);
    let line =
        format!("run --require-traffic -- qperf 127.0.0.1 -lp {port} -t 1 {options} {tests}");
    let client = fabric.start(&line).success();
    for test in tests.split_whitespace() {
        let mut report = client.stdout.lines().skip_while(|line| *line != format!("{test}:"));
        let figure = report.find_map(|line| line.split_once('=')?.1.split_whitespace().next());
        let figure = figure.and_then(|figure| figure.replace(',', "").parse::<f64>().ok());
        assert!(figure > Some(0.0), "{test} reported {figure:?}");
    }
    assert!(!client.stdout.contains("errors"));
    assert_eq!(client.stderr, "");
}

#[test]
#[ignore = "long"]
fn qperf_rc() {
    qperf("", QPERF_RC);
}

#[test]
#[ignore = "long"]
fn qperf_rc_through_the_connection_manager() {
    qperf("-cm1", QPERF_RC);
}

#[test]
fn qperf_uc() {
    qperf("", "uc_bw uc_bi_bw uc_lat uc_rdma_write_bw uc_rdma_write_lat uc_rdma_write_poll_lat");
}

#[test]
fn qperf_ud() {
    qperf("", "ud_bw ud_bi_bw ud_lat");
}
