//! `softib stat`, `trace` and `top`.

use std::fs;
use std::process::Stdio;

use serde_json::Value;

use crate::assert_fails;
use crate::support::{Fabric, Port, Process, wait_until};

const ODD_NAME: &str = "a\"\\\n\x1b[31m";
const ESCAPED_NAME: &str = r#"\n\u{1b}[31m"#;

fn json(text: &str) -> Value {
    serde_json::from_str(text).unwrap()
}

fn pingpong(fabric: &Fabric) {
    let port = Port::free();
    let program = format!("ibv_rc_pingpong -e -n 10 -s 4096 -m 1024 -p {port}");
    let [server, client] = ["a", "b"].map(|node| format!("run --node {node} -- {program}"));
    fabric.pair(&port, &server, &format!("{client} 127.0.0.1"));
}

/// A program with an odd name, whose one request has failed.
fn failed_send(fabric: &Fabric) -> Process<'_> {
    let compiled = fabric.compile("tests/command/failed_send.c");
    fs::rename(fabric.home().join(compiled), fabric.home().join(ODD_NAME)).unwrap();
    let mut command = fabric.softib("run");
    let mut program = fabric.spawn(command.arg(format!("./{ODD_NAME}")).stdin(Stdio::piped()));
    program.wait_for_output("failed");
    program
}

#[test]
fn every_form_of_the_counters_has_what_a_pingpong_moved() {
    for wiring in ["", "--faults drop=0"] {
        let fabric = Fabric::new();
        fabric.ok(&format!("up {wiring}"));
        pingpong(&fabric);
        let report = json(&fabric.ok("stat --json"));
        assert_eq!(report["ports"].as_array().unwrap().len(), 2);
        for port in report["ports"].as_array().unwrap() {
            assert_eq!([&port["sent_bytes"], &port["received_bytes"]], [40960; 2], "{wiring}");
            assert_eq!([&port["sent_packets"], &port["received_packets"]], [40; 2], "{wiring}");
            assert_eq!([&port["requests_completed"], &port["requests_served"]], [10; 2]);
        }
        let text = fabric.ok("stat");
        let row = text.lines().find(|row| row.starts_with("sent_bytes")).unwrap();
        assert_eq!(row.split_whitespace().collect::<Vec<_>>(), ["sent_bytes", "40960", "40960"]);
        let labels = format!(r#"fabric="{}",node="a",device="softib0""#, fabric.dir().display());
        let sample = format!("\nsoftib_port_sent_bytes_total{{{labels}}} 40960\n");
        assert!(fabric.ok("stat --prometheus").contains(&sample));
        let counters = "/sys/class/infiniband/softib0/ports/1/counters";
        let files = format!("{counters}/port_xmit_data {counters}/port_rcv_packets");
        assert_eq!(fabric.ok(&format!("run --node a -- cat {files}")), "10240\n40\n");
    }
}

#[test]
fn prometheus_own_parser_reads_the_metrics() {
    let fabric = Fabric::new();
    let _program = failed_send(&fabric);
    let script = r#"softib stat --prometheus | /usr/bin/python3 -c '
import sys
from prometheus_client.parser import text_string_to_metric_families as parse
for family in parse(sys.stdin.read()):
    for sample in family.samples:
        print(family.type, sample.name, sample.value, sample.labels.get("program"))'"#;
    let samples = fabric.script(script);
    assert!(samples.contains("counter softib_port_retries_exhausted_total 1"), "{samples}");
    let failed = samples.lines().find(|line| line.starts_with("gauge softib_qp_failed 1"));
    assert!(failed.is_some_and(|line| line.ends_with(ESCAPED_NAME)), "{samples}");
    assert!(!samples.contains("unknown ") && !samples.contains("untyped "), "{samples}");
}

#[test]
fn a_program_s_name_stays_text() {
    let fabric = Fabric::new();
    fabric.ok("up");
    fabric.ok("trace --on");
    let _program = failed_send(&fabric);
    for command in ["stat", "trace"] {
        let text = fabric.ok(command);
        assert!(text.contains(ESCAPED_NAME) && !text.contains('\x1b'), "{text:?}");
    }
    assert_eq!(json(&fabric.ok("stat --json"))["qps"][0]["program"], ODD_NAME);
    assert_eq!(json(&fabric.ok("trace --json"))["events"][0]["program"], ODD_NAME);
}

#[test]
fn the_trace_records_only_while_it_is_on() {
    let fabric = Fabric::new();
    fabric.ok("up");
    pingpong(&fabric);
    fabric.ok("trace --on");
    pingpong(&fabric);
    fabric.ok("trace --off");
    pingpong(&fabric);
    let log = json(&fabric.ok("trace --json --reset"));
    let count = |name: &str, detail: &str| {
        let events = log["events"].as_array().unwrap().iter();
        events.filter(|event| event["name"] == name && event["detail"] == detail).count()
    };
    assert_eq!([count("ibv_post_send", "SEND"), count("ibv_create_qp", "")], [20, 2]);
    assert_eq!([count("completion", "SEND SUCCESS"), count("completion", "RECV SUCCESS")], [20; 2]);
    assert!(fabric.ok("trace").starts_with("No events"));
}

#[test]
fn one_clock_orders_the_layers_of_several_processes() {
    let (fabric, port) = (Fabric::new(), Port::free());
    let script = format!(
        "rping -s -C 2 & until softib status --json | grep -q port_space; do sleep 0.05; done
         rping -c -C 2 -a 127.0.0.1; wait
         softib sdp --mode sdp -- python3 -c 'import socket
listener = socket.create_server((\"127.0.0.1\", {port}))
client = socket.create_connection(listener.getsockname())
server = listener.accept()[0]
client.send(b\"hello\")
server.recv(5)'"
    );
    fs::write(fabric.home().join("script"), script).unwrap();
    fabric.script("softib trace --json -o log --perfetto timeline -- bash -e script");
    let read = |name| json(&fs::read_to_string(fabric.home().join(name)).unwrap());
    let log = read("log");
    let events = log["events"].as_array().unwrap();
    let first = |category: &str, word: &str| {
        let text = |event: &Value| format!("{} {}", event["name"], event["detail"]);
        let found = events.iter().find(|e| e["category"] == category && text(e).contains(word));
        found.unwrap_or_else(|| panic!("no {category} {word} in {log:#}"))
    };
    let steps = [
        first("verbs", "rdma_listen"),
        first("verbs", "rdma_connect"),
        first("cm", "CONNECT_REQUEST"),
        first("cm", "ESTABLISHED"),
        first("verbs", "ibv_post_send"),
        first("verbs", "RECV SUCCESS"),
        first("sdp", "DATA"),
    ];
    assert!(steps.is_sorted_by_key(|event| event["time_ns"].as_u64()), "{steps:#?}");
    assert!(steps[0]["pid"] != steps[1]["pid"] && steps[0]["pid"] == steps[2]["pid"]);

    let timeline = read("timeline");
    let records = timeline["traceEvents"].as_array().unwrap();
    let count = |phase: &str| records.iter().filter(|record| record["ph"] == phase).count();
    assert_eq!(count("X") + count("i"), events.len());
    assert!(count("b") >= 16 && count("b") == count("e"));
}

#[test]
fn trace_ends_as_its_program_does() {
    let fabric = Fabric::new();
    assert_fails(fabric.shell("softib trace -- sh -c 'exit 7'"), 7, "");
    assert_fails(fabric.start("trace -o no/such/file -- true"), 1, "cannot create no/such/file");
}

#[test]
fn top_fits_a_small_terminal() {
    let fabric = Fabric::new();
    let program = failed_send(&fabric);
    assert_fails(fabric.start("top"), 2, "needs a terminal");
    // In the foreground, the terminal's server ends with the test.
    let mut terminal = fabric.shell("SHELL=/bin/sh exec tmux -u -S terminal -D");
    wait_until("the terminal", || fabric.home().join("terminal").exists());
    let tmux = |words: &str| fabric.script(&format!("tmux -u -S terminal {words}"));
    tmux("new-session -d -x 80 -y 24 \"$HOME/softib top; echo ended $?; cat\"");
    wait_until("the error", || tmux("capture-pane -p").contains("retries exhausted"));
    let screen = tmux("capture-pane -p");
    for expected in [&program.pid().to_string(), "node0/softib0", "ERR", "q quit", r"\n\u{1b}"] {
        assert!(screen.contains(expected), "no {expected} in\n{screen}");
    }
    tmux("send-keys q");
    wait_until("top to end", || tmux("capture-pane -p").starts_with("ended 0"));
    assert!(terminal.is_running());
}
