//! `softib status`.

use anyhow::Result;
use serde::Serialize;
use softib_control::{
    AdapterStatus, Call, ConnectionStatus, FabricStatus, FaultStatus, IdStatus, ProcessStatus,
    QpStatus, SocketStatus, SubnetStatus,
};

use super::observe::{connect, json_text};
use crate::options::FabricOption;
use crate::output::{self, escape};

/// Of each list, in the text form.
const ROWS_SHOWN: usize = 40;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    fabric: FabricOption,

    /// Print everything as one JSON object
    #[arg(long)]
    json: bool,

    /// Print the subnet as a graph, for Graphviz's dot
    #[arg(long, conflicts_with = "json")]
    dot: bool,
}

#[derive(Serialize)]
struct Report {
    fabric: String,
    running: bool,
    #[serde(flatten)]
    status: Option<FabricStatus>,
}

pub fn main(args: Args) -> Result<()> {
    let location = args.fabric.resolve()?;
    if args.dot {
        return output::print(connect(&location)?.fetch(&Call::Draw)?);
    }
    let status = crate::daemon::open(&location)?.map(|mut daemon| daemon.status()).transpose()?;
    let fabric = location.to_string();
    match status {
        status if args.json => {
            output::print(json_text(&Report { fabric, running: status.is_some(), status })?)
        }
        Some(status) => output::print(describe(&fabric, status)),
        None => output::print(format!("Fabric {fabric} is not running.\n")),
    }
}

fn describe(fabric: &str, mut status: FabricStatus) -> String {
    let FabricStatus { link, daemon_pid, .. } = status;
    let until = if status.kept_up { "`softib down`" } else { "its last program leaves" };
    let reserved = status.reserved_bytes.div_ceil(1 << 20);
    // Those with an error come first, so that they are among the rows shown.
    status.qps.sort_by_key(|qp| (qp.error.is_none(), qp.qpn));
    let errors = status.qps.iter().filter_map(error_row);
    [
        format!("Fabric {fabric} runs until {until}.\n"),
        format!("Link {link}, daemon pid {daemon_pid}, {reserved} MiB reserved.\n"),
        status.subnet.iter().map(describe_subnet).collect(),
        packet_link(&status),
        status.adapters.iter().filter_map(outage).collect(),
        table("faults", "FAULT\tFROM\tFIRED", status.injected.iter().map(fault_row)),
        table("adapters", ADAPTER_HEADING, status.adapters.iter().map(adapter_row)),
        table("processes", PROCESS_HEADING, status.processes.iter().map(process_row)),
        table("QPs", QP_HEADING, status.qps.iter().map(qp_row)),
        table("listeners", LISTENER_HEADING, status.listeners.iter().map(id_row)),
        table("connections", CONNECTION_HEADING, status.connections.iter().map(connection_row)),
        table("sockets", SOCKET_HEADING, status.sdp_sockets.iter().map(socket_row)),
        table("errors", "QP\tERROR", errors),
    ]
    .concat()
}

/// One line about the subnet.
pub fn describe_subnet(subnet: &SubnetStatus) -> String {
    let SubnetStatus { sm, adapters, switches, links, active_links, .. } = subnet;
    let name =
        subnet.topology.as_ref().map(|name| format!(" {}", escape(name))).unwrap_or_default();
    format!(
        "Subnet{name}: adapters {adapters}, switches {switches}, links active {active_links} of {links}, manager {sm}.\n"
    )
}

/// Nothing if it is not in use.
fn packet_link(status: &FabricStatus) -> String {
    let networked = status.adapters.iter().filter(|adapter| adapter.networked);
    let ports = networked.map(|adapter| {
        format!(
            "{} is on UDP port 4791, with MTU {}",
            adapter.addr.as_deref().unwrap_or(""),
            adapter.mtu
        )
    });
    let counters = serde_json::json!(status.packets);
    let counters = counters.as_object().into_iter().flatten().filter(|(_, count)| **count != 0);
    let counters: Vec<_> =
        counters.map(|(name, count)| format!("{count} {}", name.replace('_', " "))).collect();
    let lines = [
        status.capture.as_ref().map(|path| format!("Capturing to {}", escape(path))),
        status.capture_error.as_ref().map(|error| format!("The capture has ended early: {error}")),
        status.faults.as_ref().map(|faults| format!("Faults: {faults}")),
        (!counters.is_empty()).then(|| format!("Packets: {}", counters.join(", "))),
    ];
    ports.chain(lines.into_iter().flatten()).map(|line| line + ".\n").collect()
}

/// Nothing if there are no rows.
fn table(what: &str, heading: &str, mut rows: impl Iterator<Item = String>) -> String {
    let shown: String = rows.by_ref().take(ROWS_SHOWN).map(|row| row + "\n").collect();
    let rest = match rows.count() {
        _ if shown.is_empty() => return shown,
        0 => String::new(),
        more => format!("... and {more} more; --json lists all {what}\n"),
    };
    output::align(&format!("\n{heading}\n{shown}")) + &rest
}

fn outage(AdapterStatus { node, device, state, .. }: &AdapterStatus) -> Option<String> {
    let port = escape(&format!("{node}/{device}"));
    (state != "active")
        .then(|| format!("Port {port} is {}.\n", if state == "init" { "in INIT" } else { state }))
}

fn fault_row(FaultStatus { spec, pid, fired }: &FaultStatus) -> String {
    let origin = pid.map_or("softib fault".into(), |pid| format!("pid {pid}"));
    format!("{}\t{origin}\t{fired}", escape(spec))
}

const ADAPTER_HEADING: &str = "NODE\tDEVICE\tGUID\tLID\tADDR\tMADS IN\tMALFORMED\tGIDS";

fn adapter_row(adapter: &AdapterStatus) -> String {
    let AdapterStatus { node, device, guid, lid, gids, addr, mads, .. } = adapter;
    let node = escape(node);
    let device = escape(device);
    let addr = addr.as_deref().unwrap_or("-");
    let received = mads.received;
    let malformed = mads.malformed;
    let gids = gids.join(" ");
    format!("{node}\t{device}\t{guid}\t{lid}\t{addr}\t{received}\t{malformed}\t{gids}")
}

const PROCESS_HEADING: &str = "PID\tPROGRAM\tNODE\tMEMORY ACCESS\tPDS\tMRS\tCQS\tSRQS\tQPS";

fn process_row(process: &ProcessStatus) -> String {
    let ProcessStatus { pid, program, node, memory_access, pds, mrs, cqs, srqs, qps } = process;
    let program = escape(program);
    let node = escape(node);
    format!("{pid}\t{program}\t{node}\t{memory_access}\t{pds}\t{mrs}\t{cqs}\t{srqs}\t{qps}")
}

const QP_HEADING: &str =
    "QP\tPID\tADAPTER\tTYPE\tSTATE\tPEER\tQUEUED\tCOMPLETED\tBYTES\tSERVED\tBYTES";

fn qp_row(qp: &QpStatus) -> String {
    [
        format!("{:#x}", qp.qpn),
        qp.pid.to_string(),
        escape(&format!("{}/{}", qp.node, qp.device)),
        qp.qp_type.to_string(),
        qp.state.to_string(),
        qp.peer_qpn.map_or("-".into(), |qpn| format!("{qpn:#x}")),
        qp.queued_sends.to_string(),
        qp.requests_completed.to_string(),
        qp.request_bytes.to_string(),
        qp.requests_served.to_string(),
        qp.served_bytes.to_string(),
    ]
    .join("\t")
}

const LISTENER_HEADING: &str = "PID\tNODE\tSPACE\tLISTENS ON";
const CONNECTION_HEADING: &str = "PID\tNODE\tSPACE\tLOCAL\tPEER\tSIDE\tSTATE\tQP";

fn endpoint(address: &str, port: u16) -> String {
    if address.contains(':') { format!("[{address}]:{port}") } else { format!("{address}:{port}") }
}

fn id_row(id: &IdStatus) -> String {
    let IdStatus { pid, node, port_space, address, port } = id;
    format!("{pid}\t{}\t{port_space}\t{}", escape(node), endpoint(address, *port))
}

fn connection_row(connection: &ConnectionStatus) -> String {
    let ConnectionStatus { local, peer_address, peer_port, active, state, qpn } = connection;
    let peer = endpoint(peer_address, *peer_port);
    let side = if *active { "active" } else { "passive" };
    let qp = qpn.map_or("-".into(), |qpn| format!("{qpn:#x}"));
    format!("{}\t{peer}\t{side}\t{state}\t{qp}", id_row(local))
}

const SOCKET_HEADING: &str = "PID\tLOCAL\tPEER\tOVER\tSDP BYTES OUT\tIN\tWHY TCP";

fn socket_row(socket: &SocketStatus) -> String {
    let SocketStatus { pid, local, peer, transport, reason, sent_bytes, received_bytes } = socket;
    let peer = peer.map_or("-".into(), |peer| peer.to_string());
    let reason = reason.as_deref().unwrap_or("-");
    format!("{pid}\t{local}\t{peer}\t{transport}\t{sent_bytes}\t{received_bytes}\t{reason}")
}

fn error_row(qp: &QpStatus) -> Option<String> {
    Some(format!("{:#x}\t{}", qp.qpn, escape(qp.error.as_ref()?)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::commands::observe::tests::idle_qp;

    #[test]
    fn a_long_list_is_cut_but_keeps_its_errors() {
        let qp = |qpn| QpStatus {
            error: (qpn == 0xff).then(|| "peer \x1b[2J\twas gone".into()),
            ..idle_qp(qpn)
        };
        let status = FabricStatus { qps: (1..=0xff).map(qp).collect(), ..FabricStatus::default() };
        let text = describe("default", status);
        assert_eq!(text.matches("node0/softib0").count(), ROWS_SHOWN, "{text}");
        assert!(text.contains("and 215 more"), "{text}");
        assert!(text.contains("\n0xff  7 "), "{text}");
        assert!(text.ends_with("0xff  peer \\u{1b}[2J\\twas gone\n"), "{text}");
    }
}
