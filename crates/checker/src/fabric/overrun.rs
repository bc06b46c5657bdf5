//! `cq-overrun`.

use std::collections::BTreeSet;

use super::{Feeder, QueueKind};
use crate::{Finding, Rule, Site};

const KINDS: [(QueueKind, &str); 3] = [
    (QueueKind::Send, "send queue"),
    (QueueKind::Receive, "receive queue"),
    (QueueKind::SharedReceive, "SRQ"),
];

/// Lists the queues that feed a CQ, and adds up the size that they need.
pub fn overrun(cq: u32, depth: u32, created: Site, feeders: &[Feeder]) -> Finding {
    let mut needed = 0;
    let mut parts = Vec::new();
    for (kind, name) in KINDS {
        let queues: BTreeSet<_> = feeders.iter().filter(|queue| queue.kind == kind).collect();
        if queues.is_empty() {
            continue;
        }
        let entries: u64 = queues.iter().map(|queue| u64::from(queue.depth)).sum();
        let plural = if queues.len() == 1 { "" } else { "s" };
        parts.push(format!("{} {name}{plural} with {entries} entries", queues.len()));
        needed += entries;
    }
    let message = format!(
        "CQ {cq:#x} overran its {depth} entries: it is fed by {}, so it needs {needed}",
        parts.join(" and ")
    );
    Finding::new(Rule::CqOverrun, message).about(format!("CQ {cq:#x}")).at("CQ created", created)
}
