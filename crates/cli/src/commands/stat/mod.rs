//! `softib stat`.

mod metrics;
mod prometheus;

use anyhow::Result;
use serde::Serialize;
use softib_control::{Call, FabricStatus, PacketCounters, PortCounters, QpStatus, SdpQuery};

use super::observe::{connect, json_text, programs};
use crate::options::FabricOption;
use crate::output::{self, escape};

#[derive(clap::Args)]
pub struct Args {
    /// Show SDP's counters and histograms instead
    #[arg(long)]
    sdp: bool,

    /// Print one JSON object
    #[arg(long)]
    json: bool,

    /// Print Prometheus's text format
    #[arg(long, conflicts_with_all = ["json", "sdp"])]
    prometheus: bool,

    /// With --sdp: count from zero again, after printing
    #[arg(long, requires = "sdp")]
    reset: bool,

    #[command(flatten)]
    fabric: FabricOption,
}

/// The field names are the JSON, which users rely on.
#[derive(Serialize)]
struct Report<'a> {
    fabric: String,
    ports: Vec<Port<'a>>,
    qps: Vec<Qp<'a>>,
    packets: PacketCounters,
}

#[derive(Serialize)]
struct Port<'a> {
    node: &'a str,
    device: &'a str,
    state: &'a str,
    #[serde(flatten)]
    counters: PortCounters,
}

#[derive(Serialize)]
struct Qp<'a> {
    program: &'a str,
    #[serde(flatten)]
    status: &'a QpStatus,
}

pub fn main(Args { sdp, json, prometheus, reset, fabric }: Args) -> Result<()> {
    let location = fabric.resolve()?;
    let mut daemon = connect(&location)?;
    if sdp {
        return output::print(daemon.fetch(&Call::QuerySdp(SdpQuery::Statistics { json, reset }))?);
    }
    let status = daemon.status()?;
    let report = Report::new(location.to_string(), &status);
    output::print(match (json, prometheus) {
        (true, _) => json_text(&report)?,
        (_, true) => prometheus::exposition(&report),
        _ => port_table(&report.ports) + &qp_table(&report.qps),
    })
}

impl<'a> Report<'a> {
    fn new(fabric: String, status: &'a FabricStatus) -> Self {
        let programs = programs(status);
        let ports = status.adapters.iter().map(|adapter| Port {
            node: &adapter.node,
            device: &adapter.device,
            state: &adapter.state,
            counters: adapter.counters,
        });
        let qp = |status: &'a QpStatus| Qp {
            program: programs.get(&status.pid).copied().unwrap_or_default(),
            status,
        };
        let qps = status.qps.iter().map(qp).collect();
        Self { fabric, ports: ports.collect(), qps, packets: status.packets }
    }
}

/// A column for each port, in groups that fit a terminal.
fn port_table(ports: &[Port]) -> String {
    if ports.is_empty() {
        return "No program has used an adapter yet.\n".into();
    }
    let group = |ports: &[Port]| {
        let row = |name: &str, cell: &dyn Fn(&Port) -> String| {
            format!("{name}\t{}\n", ports.iter().map(cell).collect::<Vec<_>>().join("\t"))
        };
        let mut table = row("PORT", &|port| escape(&format!("{}/{}", port.node, port.device)));
        table += &row("state", &|port| port.state.into());
        for metric in metrics::PORT {
            table += &row(metric.name, &|port| (metric.read)(&port.counters).to_string());
        }
        output::align(&table)
    };
    ports.chunks(3).map(group).collect::<Vec<_>>().join("\n")
}

fn qp_table(qps: &[Qp]) -> String {
    if qps.is_empty() {
        return String::new();
    }
    let row = |Qp { program, status: qp }: &Qp| {
        let cells = [
            format!("{:#x}", qp.qpn),
            qp.pid.to_string(),
            escape(program),
            qp.state.to_string(),
            qp.requests_completed.to_string(),
            qp.request_bytes.to_string(),
            qp.requests_served.to_string(),
            qp.served_bytes.to_string(),
            qp.rnr_waits.to_string(),
        ];
        cells.join("\t") + "\n"
    };
    let rows: String = qps.iter().map(row).collect();
    output::align(&format!(
        "\nQP\tPID\tPROGRAM\tSTATE\tCOMPLETED\tBYTES\tSERVED\tBYTES\tRNR\n{rows}"
    ))
}
