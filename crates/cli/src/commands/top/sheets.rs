//! What `top` says about one status. Every name is escaped here.

use std::collections::BTreeMap;

use ratatui::style::{Style, Stylize};
use ratatui::text::{Line, Span};
use softib_control::{ErrorStatus, FabricStatus, QpStatus};
use softib_transport::QpState;

use super::rates::{Rates, abbreviate};
use super::table::{Column, Row, Table};
use crate::output::escape;

pub const ALARM: Style = Style::new().red().bold();
const WARNING: Style = Style::new().yellow();

const PROCESS_COLUMNS: &[Column] = &[
    Column::number("PID", 0),
    Column::text("PROGRAM", 0),
    Column::text("NODE", 4),
    Column::number("QPS", 2),
    Column::number("CQS", 5),
    Column::number("MRS", 5),
    Column::number("SOCKETS", 3),
    Column::number("MSG/S", 1),
    Column::number("BYTES/S", 0),
];
const QP_COLUMNS: &[Column] = &[
    Column::word("QP", 0),
    Column::number("PID", 4),
    Column::text("PROGRAM", 3),
    Column::word("PORT", 7),
    Column::word("TYPE", 6),
    Column::word("STATE", 0),
    Column::word("PEER", 5),
    Column::number("MSG/S", 1),
    Column::number("BYTES/S", 1),
    Column::number("SEND Q", 2),
    Column::number("RECV Q", 2),
    Column::number("CQ", 2),
    Column::number("RNR", 7),
];
const SOCKET_COLUMNS: &[Column] = &[
    Column::number("PID", 2),
    Column::text("PROGRAM", 4),
    Column::word("LOCAL", 0),
    Column::word("PEER", 1),
    Column::word("OVER", 0),
    Column::number("OUT B/S", 0),
    Column::number("IN B/S", 0),
    Column::text("WHY TCP", 3),
];

/// The text of every pane, for one status.
pub struct Snapshot {
    pub summary: String,
    /// Those that are not active come first.
    pub ports: Vec<Span<'static>>,
    pub faults: Vec<Span<'static>>,
    /// Processes, QPs and sockets.
    pub tables: [Table; 3],
    /// Newest first: who and when, and the explanation.
    errors: Vec<(String, String)>,
}

#[derive(Default)]
struct Process {
    program: String,
    node: String,
    /// QPs, CQs, MRs and sockets.
    counts: [u32; 4],
    /// Messages and bytes.
    rates: [f64; 2],
    has_failed: bool,
}

type Processes = BTreeMap<i32, Process>;

impl Snapshot {
    pub fn new(status: &FabricStatus, rates: &Rates) -> Self {
        let processes = processes(status, rates);
        Self {
            summary: format!("link {}, daemon pid {}", status.link, status.daemon_pid),
            ports: ports(status, rates),
            faults: faults(status),
            tables: [
                process_table(&processes),
                qp_table(status, rates, &processes),
                socket_table(status, rates, &processes),
            ],
            errors: status.errors.iter().rev().map(error).collect(),
        }
    }

    pub fn error_count(&self) -> usize {
        self.errors.len()
    }

    pub fn error_lines(&self, width: usize) -> Vec<Line<'static>> {
        let mut lines = Vec::new();
        for (origin, cause) in &self.errors {
            let text = format!("{origin} {cause}");
            let wrapped =
                textwrap::wrap(&text, textwrap::Options::new(width).subsequent_indent("  "));
            lines.extend(wrapped.iter().map(|line| match line.strip_prefix(origin) {
                Some(rest) => Line::from(vec![origin.clone().red(), rest.to_owned().into()]),
                None => Line::raw(line.to_string()),
            }));
        }
        lines
    }
}

fn ports(status: &FabricStatus, rates: &Rates) -> Vec<Span<'static>> {
    let mut ports: Vec<_> = status.adapters.iter().zip(&rates.ports).collect();
    ports
        .sort_by_key(|(port, [sent, received])| (port.state == "active", busiest(sent + received)));
    let spans = ports.into_iter().map(|(port, rates)| {
        let name = escape(&format!("{}/{}", port.node, port.device));
        let [sent, received] = rates.map(abbreviate);
        match port.state.as_str() {
            "active" => Span::raw(format!("{name} out {sent} in {received} B/s")),
            state => Span::styled(format!("{name} {}", state.to_uppercase()), ALARM),
        }
    });
    spans.collect()
}

fn faults(status: &FabricStatus) -> Vec<Span<'static>> {
    let injected = status.injected.iter().map(|fault| match fault.fired {
        0 => format!("{} (waiting)", fault.spec),
        fired => format!("{} (fired {fired})", fault.spec),
    });
    let all = injected.chain(status.faults.clone());
    all.map(|fault| Span::styled(escape(&fault), WARNING)).collect()
}

fn processes(status: &FabricStatus, rates: &Rates) -> Processes {
    let mut processes = Processes::new();
    for member in &status.processes {
        let process = processes.entry(member.pid).or_default();
        process.program = escape(&member.program);
        process.node = escape(&member.node);
        process.counts = [member.qps, member.cqs, member.mrs, 0];
    }
    for (qp, [messages, bytes]) in status.qps.iter().zip(&rates.qps) {
        let process = processes.entry(qp.pid).or_default();
        process.rates = [process.rates[0] + messages, process.rates[1] + bytes];
        process.has_failed |= qp.error.is_some();
    }
    for (socket, [sent, received]) in status.sdp_sockets.iter().zip(&rates.sockets) {
        // The daemon has no name for a process that only uses SDP.
        let process = processes.entry(socket.pid as i32).or_insert_with(|| {
            let name = std::fs::read(format!("/proc/{}/comm", socket.pid)).unwrap_or("?".into());
            let program = escape(&String::from_utf8_lossy(name.trim_ascii_end()));
            Process { program, node: "-".into(), ..Process::default() }
        });
        process.counts[3] += 1;
        process.rates[1] += sent + received;
    }
    processes
}

/// Orders rates from high to low, by their power of two so that like rows keep their places.
fn busiest(rate: f64) -> u32 {
    (rate.ceil() as u64).leading_zeros()
}

fn process_table(processes: &Processes) -> Table {
    let mut processes: Vec<_> = processes.iter().collect();
    processes.sort_by_key(|(_, process)| {
        (!process.has_failed, busiest(process.rates[1]), busiest(process.rates[0]))
    });
    let rows = processes.into_iter().map(|(pid, process)| {
        let mut cells = vec![pid.to_string(), process.program.clone(), process.node.clone()];
        cells.extend(process.counts.map(|count| count.to_string()));
        cells.extend(process.rates.map(abbreviate));
        Row { cells, style: if process.has_failed { ALARM } else { Style::new() } }
    });
    Table { columns: PROCESS_COLUMNS, rows: rows.collect() }
}

fn qp_table(status: &FabricStatus, rates: &Rates, processes: &Processes) -> Table {
    let mut qps: Vec<_> = status.qps.iter().zip(&rates.qps).collect();
    qps.sort_by_key(|(qp, [messages, bytes])| {
        (qp.error.is_none(), busiest(*bytes), busiest(*messages), qp.queued_sends == 0)
    });
    let rows = qps.into_iter().map(|(qp, [messages, bytes])| {
        let (completions, cq_depth) = fuller_cq(qp);
        let shared = if qp.srq.is_some() { "s" } else { "" };
        let cells = vec![
            format!("{:#x}", qp.qpn),
            qp.pid.to_string(),
            processes[&qp.pid].program.clone(),
            escape(&format!("{}/{}", qp.node, qp.device)),
            qp.qp_type.to_string(),
            qp.state.to_string(),
            qp.peer_qpn.map_or("-".into(), |qpn| format!("{qpn:#x}")),
            abbreviate(*messages),
            abbreviate(*bytes),
            filling(qp.queued_sends, qp.send_depth),
            filling(qp.posted_receives, qp.receive_depth) + shared,
            filling(completions, cq_depth),
            abbreviate(qp.rnr_waits as f64),
        ];
        let style = match qp.state {
            _ if qp.error.is_some() => ALARM,
            QpState::Rts | QpState::Rtr => Style::new(),
            _ => WARNING,
        };
        Row { cells, style }
    });
    Table { columns: QP_COLUMNS, rows: rows.collect() }
}

/// As wide when it is empty as when it is full, so that the columns stay still.
fn filling(used: u32, depth: u32) -> String {
    format!("{used:width$}/{depth}", width = depth.to_string().len())
}

fn fuller_cq(qp: &QpStatus) -> (u32, u32) {
    let cqs =
        [(qp.receive_cq_entries, qp.receive_cq_depth), (qp.send_cq_entries, qp.send_cq_depth)];
    let [receive, send] = cqs.map(|(entries, depth)| f64::from(entries) / f64::from(depth.max(1)));
    cqs[usize::from(send >= receive)]
}

fn socket_table(status: &FabricStatus, rates: &Rates, processes: &Processes) -> Table {
    let mut sockets: Vec<_> = status.sdp_sockets.iter().zip(&rates.sockets).collect();
    sockets.sort_by_key(|(socket, [sent, received])| {
        (busiest(sent + received), socket.peer.is_none(), socket.pid, socket.local)
    });
    let rows = sockets.into_iter().map(|(socket, rates)| {
        // Only what goes over SDP is counted.
        let [sent, received] =
            rates.map(|rate| if socket.transport == "sdp" { abbreviate(rate) } else { "-".into() });
        let cells = vec![
            socket.pid.to_string(),
            processes[&(socket.pid as i32)].program.clone(),
            socket.local.to_string(),
            socket.peer.map_or("-".into(), |peer| peer.to_string()),
            socket.transport.clone(),
            sent,
            received,
            socket.reason.clone().unwrap_or_default(),
        ];
        Row { cells, style: Style::new() }
    });
    Table { columns: SOCKET_COLUMNS, rows: rows.collect() }
}

fn error(ErrorStatus { age_ms, pid, program, qpn, cause }: &ErrorStatus) -> (String, String) {
    let age = match age_ms / 1000 {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ 120..7200 => format!("{}m", seconds / 60),
        seconds => format!("{}h", seconds / 3600),
    };
    let qp = qpn.map(|qpn| format!(" QP {qpn:#x}")).unwrap_or_default();
    (format!("{age} ago, {} ({pid}){qp}:", escape(program)), escape(cause))
}
