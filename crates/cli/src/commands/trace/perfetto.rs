//! The trace in Chrome's trace-event JSON, which ui.perfetto.dev opens.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::json;
use softib_control::{TraceEvent, TraceLog};

use super::requests::{self, Request};
use crate::output::escape;

/// Times are in microseconds.
#[derive(Serialize)]
struct Record<'a> {
    #[serde(flatten)]
    phase: Phase,
    name: String,
    cat: &'a str,
    ts: f64,
    pid: i32,
    tid: u32,
    args: Arguments,
}

#[derive(Serialize)]
#[serde(tag = "ph")]
enum Phase {
    #[serde(rename = "X")]
    Slice { dur: f64 },
    /// On the thread's track (`t`) or the process's (`p`).
    #[serde(rename = "i")]
    Instant { s: char },
    #[serde(rename = "b")]
    Begin { id2: Id },
    #[serde(rename = "e")]
    End { id2: Id },
}

/// Without `local`, an async slice would belong to no process.
#[derive(Serialize)]
struct Id {
    local: String,
}

#[derive(Default, Serialize)]
struct Arguments {
    #[serde(skip_serializing_if = "Option::is_none")]
    qpn: Option<String>,
    /// Text, because JavaScript rounds large numbers.
    #[serde(skip_serializing_if = "Option::is_none")]
    wr_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    bytes: Option<u32>,
    #[serde(skip_serializing_if = "String::is_empty")]
    detail: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    outcome: String,
}

/// The events of the fabric as a whole go to the daemon's process.
pub fn timeline(TraceLog { events, lost, .. }: &TraceLog, daemon_pid: i32) -> String {
    let origin = events.first().map_or(0, |event| event.time_ns);
    let pid_of = |event: &TraceEvent| if event.pid == 0 { daemon_pid } else { event.pid };
    let record = |phase, name: &str, cat, event: &TraceEvent, args| {
        let pid = pid_of(event);
        let tid = if event.tid == 0 { pid as u32 } else { event.tid };
        let name = escape(name);
        let ts = micros(event.time_ns - origin);
        serde_json::to_string(&Record { phase, name, cat, ts, pid, tid, args })
            .expect("a record is plain data")
    };

    let named = events.iter().filter(|event| event.pid == 0 || !event.program.is_empty());
    let programs: BTreeMap<_, _> = named.map(|event| (pid_of(event), &event.program)).collect();
    let names = programs.into_iter().map(|(pid, program)| {
        let name = if pid == daemon_pid { "softib fabric".into() } else { escape(program) };
        json!({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}}).to_string()
    });
    let steps = events.iter().map(|event| {
        let phase = match event.duration_ns {
            Some(duration @ 1..) => Phase::Slice { dur: micros(duration) },
            _ => Phase::Instant { s: if event.tid == 0 { 'p' } else { 't' } },
        };
        record(phase, &event.name, &event.category, event, arguments(event))
    });
    let spans = requests::pair(events).into_iter().flat_map(|request| {
        let Request { post, completion, is_own } = request;
        let id = || Id { local: format!("{post:#x}") };
        let post = &events[post];
        let completion = &events[completion];
        let kind = if post.name == "ibv_post_send" { &post.detail } else { "RECV" };
        let name = format!("QP {:#x} {kind}", completion.qpn.unwrap_or_default());
        let outcome = if is_own { completion.detail.clone() } else { "unsignalled".into() };
        let outcome = Arguments { outcome, ..Arguments::default() };
        [
            record(Phase::Begin { id2: id() }, &name, "request", post, arguments(post)),
            record(Phase::End { id2: id() }, &name, "request", completion, outcome),
        ]
    });

    let other = json!({"lost_events": lost, "origin_monotonic_ns": origin.to_string()});
    let mut text = format!(r#"{{"displayTimeUnit":"ns","otherData":{other},"traceEvents":["#);
    for (index, record) in names.chain(steps).chain(spans).enumerate() {
        text.extend([if index == 0 { "\n" } else { ",\n" }, &record]);
    }
    text + "\n]}\n"
}

fn micros(nanoseconds: u64) -> f64 {
    nanoseconds as f64 / 1e3
}

fn arguments(event: &TraceEvent) -> Arguments {
    Arguments {
        qpn: event.qpn.map(|qpn| format!("{qpn:#x}")),
        wr_id: event.wr_id.map(|wr_id| format!("{wr_id:#x}")),
        bytes: event.bytes,
        detail: escape(&event.detail),
        outcome: String::new(),
    }
}
