//! The figures of a port and of a QP, by name.

use softib_control::{PortCounters, QpStatus};

/// One figure: its name, its help text, and how to read it from a `T`.
pub struct Metric<T> {
    /// As in the JSON.
    pub name: &'static str,
    pub help: &'static str,
    pub read: fn(&T) -> u64,
}

macro_rules! metrics {
    ($($field:ident: $help:literal,)*) => {
        &[$(Metric { name: stringify!($field), help: $help, read: |of| of.$field.into() }),*]
    };
}

pub const PORT: &[Metric<PortCounters>] = metrics! {
    sent_bytes: "Payload sent, answers to READs included",
    sent_packets: "Packets that the path MTU makes of what was sent",
    received_bytes: "Payload received, answers to READs included",
    received_packets: "Packets that the path MTU makes of what was received",
    requests_completed: "Own send requests that succeeded",
    requests_served: "Requests of peers that were carried out",
    rnr_waits: "Requests that found no receive at their peer",
    rnr_wait_ns: "Time spent waiting for a receive at the peer",
    send_errors: "Send completions with an error other than a flush",
    receive_errors: "Receive completions with an error other than a flush",
    flushes: "Requests that were flushed",
    retries_exhausted: "Send errors because the peer did not answer",
    rnr_retries_exhausted: "Send errors because the peer had no receive",
    cq_overruns: "CQs that overflowed",
    link_downed: "Times that the link went down",
};

pub const QP: &[Metric<QpStatus>] = metrics! {
    requests_completed: "Own send requests that succeeded",
    request_bytes: "Payload of own requests, in either direction",
    requests_served: "Requests of peers that were carried out",
    served_bytes: "Payload of peers' requests, in either direction",
    rnr_waits: "Requests that found no receive at their peer",
    rnr_wait_ns: "Time spent waiting for a receive at the peer",
};

pub const QUEUES: &[Metric<QpStatus>] = metrics! {
    queued_sends: "Send requests that are not finished",
    send_depth: "Size of the send queue",
    posted_receives: "Receives on offer, in the SRQ if there is one",
    receive_depth: "Size of the receive queue or SRQ",
    send_cq_entries: "Completions that wait in the send CQ",
    send_cq_depth: "Size of the send CQ",
    receive_cq_entries: "Completions that wait in the receive CQ",
    receive_cq_depth: "Size of the receive CQ",
};
