//! What `softib trace` gets from the daemon. The field names are its JSON, which users rely on.

use serde::{Deserialize, Serialize};

/// The trace of a whole fabric.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TraceLog {
    pub on: bool,
    /// Older events that newer ones have replaced.
    pub lost: u64,
    /// In order of time.
    pub events: Vec<TraceEvent>,
}

/// One event of the trace.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TraceEvent {
    /// On `CLOCK_MONOTONIC`. For a call, when it began.
    pub time_ns: u64,
    pub duration_ns: Option<u64>,
    /// The process that it concerns, or 0 for the fabric as a whole.
    pub pid: i32,
    /// 0 for what the adapter did.
    pub tid: u32,
    pub program: String,
    /// `verbs`, `cm`, `adapter` or `fault`.
    pub category: String,
    pub name: String,
    pub qpn: Option<u32>,
    pub wr_id: Option<u64>,
    pub bytes: Option<u32>,
    pub detail: String,
}
