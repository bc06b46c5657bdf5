//! `stat`, `trace`, `status` and the files under `/proc/net`.

use crate::support::Fabric;
use crate::{Echo, TALKED, counter, json, under_sdp};

fn over_sdp(fabric: &Fabric) -> Echo<'_> {
    Echo::start(fabric, under_sdp(fabric, "--mode sdp"), under_sdp(fabric, "--mode sdp"))
}

#[test]
fn stat_counts_each_call_and_byte_until_it_is_reset() {
    let fabric = Fabric::new();
    let mut echo = over_sdp(&fabric);
    assert_eq!(echo.talk(), 0);
    let report = json(&fabric, "stat --sdp --json");
    assert_eq!(report["counters"]["sendmsg_calls"], 2000);
    assert_eq!(report["counters"]["rx_bytes"], 2 * TALKED);
    assert_eq!(report["histograms"]["sendmsg_seglen"][6], 2000);

    let text = fabric.ok("stat --sdp --reset");
    let row = format!("        64 | {} - 2000\n", "*".repeat(50));
    assert!(text.starts_with(&format!("SDP statistics:\nsendmsg_seglen:\n{row}")), "{text}");
    assert!(text.contains("\nsdp_sendmsg() calls\t\t: 2000\n"), "{text}");
    assert_eq!(counter(&fabric, "rx_bytes"), 0);
    echo.talk();
    assert_eq!(counter(&fabric, "rx_bytes"), 2 * TALKED);
}

#[test]
fn trace_records_only_while_it_is_on() {
    let fabric = Fabric::new();
    let mut echo = over_sdp(&fabric);
    echo.talk();
    assert_eq!(fabric.ok("trace --sdp"), "No performance logs\n");
    fabric.ok("trace --sdp --on");
    echo.talk();
    fabric.ok("trace --sdp --off");
    echo.talk();
    let report = json(&fabric, "trace --sdp --json");
    let events = report["events"].as_array().unwrap().iter();
    let sent = events.filter(|event| event["event"] == "sent" && event["length"] == 116);
    assert_eq!(sent.count(), 2000);
    assert!(fabric.ok("trace --sdp --reset").contains("TX: SDP_MID_DATA bufs: "));
    assert_eq!(fabric.ok("trace --sdp"), "No performance logs\n");
}

#[test]
fn programs_read_ofeds_files() {
    let fabric = Fabric::new();
    let mut echo = over_sdp(&fabric);
    echo.talk();
    for launcher in ["run", "sdp"] {
        let read = |name| fabric.ok(&format!("{launcher} -- cat /proc/net/{name}"));
        assert_eq!(read("sdpstats"), fabric.ok("stat --sdp"));
        assert_eq!(read("sdpprf"), "No performance logs\n");
        let (table, server) = (read("sdp"), format!(":{:04X} ", echo.port.number()));
        assert_eq!(table.lines().filter(|row| row.contains(&server)).count(), 3, "{table}");
    }
}

#[test]
fn status_says_which_way_a_connection_goes_and_why() {
    let fabric = Fabric::new();
    for (server, client, transport, reason) in [
        (under_sdp(&fabric, ""), "", "sdp", ""),
        (under_sdp(&fabric, ""), "--mode tcp", "tcp", "its mode is tcp"),
        (fabric.command("python3"), "", "tcp", "its peer has not offered SDP yet"),
    ] {
        let mut echo = Echo::start(&fabric, server, under_sdp(&fabric, client));
        echo.talk();
        let status = json(&fabric, "status --json");
        let mut sockets = status["sdp_sockets"].as_array().unwrap().iter();
        let socket = sockets.find(|socket| socket["pid"] == echo.client.pid()).unwrap();
        assert_eq!(socket["peer"], format!("127.0.0.1:{}", echo.port));
        assert_eq!(socket["transport"], transport);
        assert_eq!(socket["reason"].as_str().unwrap_or(""), reason);
        assert!(fabric.ok("status").contains(reason));
    }
}
