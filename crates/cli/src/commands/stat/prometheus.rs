//! Prometheus's text format 0.0.4, which the textfile collector and the Pushgateway read.
//!
//! The `prometheus-client` crate writes only OpenMetrics, whose counters they take for untyped.

use std::fmt::Display;

use super::metrics::{self, Metric};
use super::{Port, Qp, Report};
use crate::output::escape;

/// The report in Prometheus's text format.
pub fn exposition(Report { fabric, ports, qps, .. }: &Report) -> String {
    let port_labels = |Port { node, device, .. }: &Port| {
        labels(&[("fabric", fabric), ("node", node), ("device", device)])
    };
    let qp_labels = |Qp { program, status: qp }: &Qp| {
        labels(&[
            ("fabric", fabric),
            ("node", &qp.node),
            ("device", &qp.device),
            ("qpn", &format!("{:#x}", qp.qpn)),
            ("type", &qp.qp_type),
            ("pid", &qp.pid),
            ("program", program),
        ])
    };
    let active = ports.iter().map(|port| (port_labels(port), u8::from(port.state == "active")));
    let mut text = family("port_active", "gauge", "Whether the port is active", active);
    let ports: Vec<_> = ports.iter().map(|port| (port_labels(port), &port.counters)).collect();
    text.extend(metrics::PORT.iter().map(|metric| counter("port", metric, &ports)));

    let qps: Vec<_> = qps.iter().map(|qp| (qp_labels(qp), qp.status)).collect();
    let failed = qps.iter().map(|(labels, qp)| (labels, u8::from(qp.error.is_some())));
    text += &family("qp_failed", "gauge", "Whether the QP has had an error", failed);
    text.extend(metrics::QP.iter().map(|metric| counter("qp", metric, &qps)));
    for Metric { name, help, read } in metrics::QUEUES {
        let samples = qps.iter().map(|(labels, qp)| (labels, read(qp)));
        text += &family(&format!("qp_{name}"), "gauge", help, samples);
    }
    text
}

fn counter<T>(subject: &str, metric: &Metric<T>, all: &[(String, &T)]) -> String {
    let samples = all.iter().map(|(labels, one)| (labels, (metric.read)(one)));
    match metric.name.strip_suffix("_ns") {
        Some(stem) => {
            let seconds = samples.map(|(labels, time)| (labels, time as f64 / 1e9));
            family(&format!("{subject}_{stem}_seconds_total"), "counter", metric.help, seconds)
        }
        None => {
            family(&format!("{subject}_{}_total", metric.name), "counter", metric.help, samples)
        }
    }
}

/// Nothing if there are no samples.
fn family(
    name: &str,
    kind: &str,
    help: &str,
    samples: impl Iterator<Item = (impl Display, impl Display)>,
) -> String {
    let lines: String =
        samples.map(|(labels, value)| format!("softib_{name}{{{labels}}} {value}\n")).collect();
    if lines.is_empty() {
        return lines;
    }
    format!("# HELP softib_{name} {help}.\n# TYPE softib_{name} {kind}\n{lines}")
}

fn labels(pairs: &[(&str, &dyn Display)]) -> String {
    let label = |(name, value): &(&str, &dyn Display)| {
        let value = escape(&value.to_string()).replace('\\', r"\\").replace('"', r#"\""#);
        format!("{name}=\"{value}\"")
    };
    pairs.iter().map(label).collect::<Vec<_>>().join(",")
}
