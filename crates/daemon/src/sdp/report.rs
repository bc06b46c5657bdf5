//! SDP's statistics and trace, as OFED prints them and as JSON.

use std::fmt::Write as _;
use std::sync::atomic::Ordering::Relaxed;

use serde_json::{Map, Value, json};
use softib_control::{Failure, SdpFile, SdpQuery, TraceEvent};
use softib_sdp_link::{Counter, Event, EventKind, Histogram, Reason, Totals};
use softib_wire::sdp::{Bsdh, mid};

use super::Sdp;
use super::status::Row;
use crate::registry::Registry;

const BAR: u64 = 50;
pub const KEPT_EVENTS: usize = 1 << 16;

/// In OFED's order, with its labels. `None` is a line that has nothing to count here.
const LINES: &[(&str, Option<Counter>)] = &[
    ("sdp_sendmsg() calls", Some(Counter::SendCalls)),
    ("bcopy segments", Some(Counter::BcopySegments)),
    ("bzcopy segments", Some(Counter::BzcopySegments)),
    ("post_send_credits", Some(Counter::PostSendCredits)),
    ("memcpy_count", Some(Counter::BcopyBytes)),
    ("post_send SDP_MID_HELLO", None),
    ("post_send SDP_MID_HELLO_ACK", None),
    ("post_send SDP_MID_DISCONN", Some(Counter::Disconn)),
    ("post_send SDP_MID_CHRCVBUF", Some(Counter::ChRcvBuf)),
    ("post_send SDP_MID_CHRCVBUF_ACK", Some(Counter::ChRcvBufAck)),
    ("post_send SDP_MID_DATA", Some(Counter::Data)),
    ("\npost_recv", Some(Counter::PostRecv)),
    ("BZCopy poll miss", None),
    ("send_wait_for_mem", Some(Counter::SendWaits)),
    ("send_miss_no_credits", Some(Counter::NoCredits)),
    ("rx_poll_miss", Some(Counter::ReceiveMisses)),
    ("sdp_recvmsg() calls", Some(Counter::ReceiveCalls)),
    ("tx_bytes", Some(Counter::TxBytes)),
    ("rx_bytes", Some(Counter::RxBytes)),
];

/// The reasons that have had bytes, with those sent and received.
fn on_tcp(totals: &Totals) -> impl Iterator<Item = (Reason, [u64; 2])> {
    let all = Reason::ALL.iter().map(|reason| (*reason, totals.tcp_bytes(*reason)));
    all.filter(|(_, bytes)| *bytes != [0; 2])
}

fn statistics_text(totals: &Totals) -> String {
    let mut text = "SDP statistics:\n".to_owned();
    for &histogram in Histogram::ALL {
        let buckets = totals.buckets(histogram);
        let _ = writeln!(text, "{}:", histogram.text());
        let used = buckets
            .iter()
            .position(|count| *count > 0)
            .zip(buckets.iter().rposition(|count| *count > 0));
        let Some((first, last)) = used else {
            text += " - all values are 0\n";
            continue;
        };
        let largest = buckets.iter().max().copied().unwrap_or(1);
        for (index, count) in buckets.iter().enumerate().take(last + 1).skip(first) {
            let label = match index {
                _ if histogram.is_linear() => index,
                _ if index + 1 == buckets.len() => 0,
                _ => 1 << index,
            };
            let bar =
                "*".repeat((u128::from(*count) * u128::from(BAR) / u128::from(largest)) as usize);
            let _ = writeln!(text, "{label:10} | {bar:width$} - {count}", width = BAR as usize);
        }
    }
    for (label, counter) in LINES {
        let tabs = "\t".repeat(4usize.saturating_sub(label.trim().len() / 8).max(1));
        let _ = writeln!(
            text,
            "{label}{tabs}: {}",
            counter.map_or(0, |counter| totals.counter(counter))
        );
    }
    if on_tcp(totals).next().is_some() {
        text += "\nBytes left on TCP (sent, received, reason):\n";
    }
    for (reason, [sent, received]) in on_tcp(totals) {
        let _ = writeln!(text, "{sent:14} {received:14}  {}", reason.text());
    }
    text
}

fn statistics_json(totals: &Totals) -> Value {
    let counters =
        Counter::ALL.iter().map(|counter| (counter.text().into(), totals.counter(*counter).into()));
    let histograms = Histogram::ALL
        .iter()
        .map(|histogram| (histogram.text().into(), totals.buckets(*histogram).into()));
    let left = on_tcp(totals).map(|(reason, [sent, received])| {
        (
            reason.key(),
            json!({"reason": reason.text(), "sent_bytes": sent, "received_bytes": received}),
        )
    });
    json!({
        "counters": counters.collect::<Map<_, _>>(),
        "histograms": histograms.collect::<Map<_, _>>(),
        "tcp_bytes": left.collect::<Map<_, _>>(),
    })
}

fn describe(event: &Event) -> String {
    let Event { header, credits: [before, after], .. } = event;
    let (name, bufs, mseq, ack) =
        (mid::name(header.mid), header.bufs, header.mseq, header.mseq_ack);
    match event.kind {
        EventKind::Sent => format!("TX: {name} bufs: {bufs} mseq:{mseq} ack:{ack}"),
        EventKind::Received => {
            format!("RX {name} +{bufs} c:{before}->{after} mseq:{mseq} ack:{ack}")
        }
        EventKind::Read => format!("READ finished. mseq: {mseq} mseq_ack:{ack}"),
    }
}

fn trace_text(events: &[Event]) -> String {
    let Some(first) = events.first() else { return "No performance logs\n".into() };
    let line = |(index, event): (usize, &Event)| {
        let (micros, Event { pid, cpu, ports: [local, peer], .. }) =
            ((event.nanoseconds - first.nanoseconds) / 1000, event);
        let (seconds, micros, text) = (micros / 1_000_000, micros % 1_000_000, describe(event));
        format!(
            "{index:<6}: [{seconds:5}.{micros:06}] {text:50} - [{pid}{{{cpu}}} {local}:{peer}]\n"
        )
    };
    events.iter().enumerate().map(line).collect()
}

fn trace_json(on: bool, events: &[Event]) -> Value {
    let object = |event: &Event| {
        let Event { nanoseconds, pid, cpu, ports: [local, peer], header, .. } = event;
        let (kind, is_message) = (<&str>::from(event.kind), event.kind != EventKind::Read);
        json!({
            "time_ns": nanoseconds, "pid": pid, "cpu": cpu, "local_port": local, "peer_port": peer,
            "event": kind, "mid": is_message.then(|| mid::name(header.mid)),
            "length": is_message.then_some(header.length), "bufs": is_message.then_some(header.bufs),
            "mseq": header.mseq, "mseq_ack": header.mseq_ack,
        })
    };
    json!({"on": on, "events": events.iter().map(object).collect::<Vec<_>>()})
}

fn trace_event(event: &Event) -> TraceEvent {
    let Event { ports: [local, peer], header, credits: [before, after], .. } = event;
    let message = mid::name(header.mid).trim_start_matches("SDP_MID_");
    let (name, credits) = match event.kind {
        EventKind::Sent => (format!("TX {message}"), format!(", bufs {}", header.bufs)),
        EventKind::Received => (format!("RX {message}"), format!(", credits {before}->{after}")),
        EventKind::Read => ("read".into(), String::new()),
    };
    let (mseq, ack) = (header.mseq, header.mseq_ack);
    TraceEvent {
        time_ns: event.nanoseconds,
        pid: event.pid as i32,
        category: "sdp".into(),
        name,
        bytes: (event.kind != EventKind::Read)
            .then(|| header.length.saturating_sub(Bsdh::LENGTH as u32)),
        detail: format!("port {local}, peer {peer}, mseq {mseq}, ack {ack}{credits}"),
        ..TraceEvent::default()
    }
}

impl Sdp {
    fn totals(&self) -> Totals {
        let mut totals = self.ended;
        totals.include(&self.statistics);
        for process in self.processes.values() {
            totals.include_process(&process.ledger);
        }
        totals
    }

    fn events(&self) -> Vec<Event> {
        let live = self.processes.values().flat_map(|process| process.ledger.trace.events());
        let mut events: Vec<_> = self.old_events.iter().copied().chain(live).collect();
        events.sort_by_key(|event| event.nanoseconds);
        events.split_off(events.len().saturating_sub(KEPT_EVENTS))
    }

    fn read_log(&mut self, switch: Option<bool>, clear: bool) -> Vec<Event> {
        switch.inspect(|on| self.board.is_tracing.store((*on).into(), Relaxed));
        let events = self.events();
        if clear {
            self.processes.values().for_each(|process| process.ledger.trace.clear());
            self.old_events.clear();
        }
        events
    }

    /// The log, as a part of the whole fabric's trace. It knows no programs' names.
    pub fn trace(&mut self, switch: Option<bool>, clear: bool) -> Vec<TraceEvent> {
        self.read_log(switch, clear).iter().map(trace_event).collect()
    }

    pub fn query(&mut self, query: SdpQuery) -> String {
        match query {
            SdpQuery::Statistics { json, reset } => {
                let all = self.totals();
                let totals = all.since(&self.at_reset);
                self.at_reset = if reset { all } else { self.at_reset };
                if json {
                    format!("{:#}\n", statistics_json(&totals))
                } else {
                    statistics_text(&totals)
                }
            }
            SdpQuery::Trace { json, clear, switch } => {
                let events = self.read_log(switch, clear);
                if json {
                    format!("{:#}\n", trace_json(self.board.is_tracing.load(Relaxed) != 0, &events))
                } else {
                    trace_text(&events)
                }
            }
        }
    }

    /// `/proc/net/sdp`. Addresses are written as in `/proc/net/tcp`.
    fn sockets_text(&self) -> String {
        let hex = |address: std::net::SocketAddr| {
            let bytes = match address.ip() {
                std::net::IpAddr::V4(address) => address.octets().to_vec(),
                std::net::IpAddr::V6(address) => address.octets().to_vec(),
            };
            let words =
                bytes.as_chunks().0.iter().map(|word| format!("{:08X}", u32::from_ne_bytes(*word)));
            format!("{}:{:04X}", words.collect::<String>(), address.port())
        };
        let mut lines = vec![
            "  sl  local_address rem_address        uid inode   rx_queue tx_queue state".to_owned(),
        ];
        let uid = rustix::process::geteuid().as_raw();
        for Row { status, inode, on_sdp } in self.rows() {
            let Some((state, unread)) = on_sdp else { continue };
            let nobody = if status.local.is_ipv4() { [0; 4].into() } else { [0u8; 16].into() };
            let peer = status.peer.unwrap_or(std::net::SocketAddr::new(nobody, 0));
            let (index, local, peer) = (lines.len() - 1, hex(status.local), hex(peer));
            lines.push(format!(
                "{index:4}: {local} {peer} {uid:5} {inode}\t{unread:08X}:{:08X} {state:X}",
                0
            ));
        }
        lines.iter().map(|line| format!("{line:149}\n")).collect()
    }
}

impl Registry {
    /// A reader that has the old file keeps it whole.
    pub fn write_sdp_file(&mut self, file: SdpFile) -> Result<(), Failure> {
        let text = match file {
            SdpFile::Sockets => self.sdp.sockets_text(),
            SdpFile::Statistics => {
                self.sdp.query(SdpQuery::Statistics { json: false, reset: false })
            }
            SdpFile::Trace => {
                self.sdp.query(SdpQuery::Trace { json: false, clear: false, switch: None })
            }
        };
        let (path, draft) = (self.home.join(&file.path()[1..]), self.home.join("draft"));
        std::fs::create_dir_all(path.parent().unwrap_or(&self.home))?;
        std::fs::write(&draft, text)?;
        std::fs::set_permissions(&draft, std::os::unix::fs::PermissionsExt::from_mode(0o400))?;
        Ok(std::fs::rename(draft, path)?)
    }
}
