//! Turns counters into rates.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::time::Instant;

use softib_control::{AdapterStatus, FabricStatus, QpStatus, SocketStatus};

/// Rates for each second, in the order of the status's lists.
pub struct Rates {
    /// Bytes sent and received.
    pub ports: Vec<[f64; 2]>,
    /// Messages and bytes, as requester and as responder together.
    pub qps: Vec<[f64; 2]>,
    /// Bytes sent and received.
    pub sockets: Vec<[f64; 2]>,
}

/// Remembers one daemon's last counters.
#[derive(Default)]
pub struct Meter {
    time: Option<Instant>,
    counts: HashMap<Subject, [u64; 2]>,
}

#[derive(PartialEq, Eq, Hash)]
enum Subject {
    Port(String),
    Qp(u32, i32),
    Socket(SocketAddr, Option<SocketAddr>),
}

impl Meter {
    /// The first rates are all zero.
    pub fn measure(&mut self, status: &FabricStatus, now: Instant) -> Rates {
        let seconds = self.time.replace(now).map(|then| (now - then).as_secs_f64());
        let earlier = std::mem::take(&mut self.counts);
        let mut rate = |(subject, counts): (Subject, [u64; 2])| {
            // What is new, or has begun again, did all its work in this interval.
            let before = earlier.get(&subject).copied().unwrap_or_default();
            self.counts.insert(subject, counts);
            [0, 1].map(|index| {
                let growth = counts[index].checked_sub(before[index]).unwrap_or(counts[index]);
                seconds.map_or(0.0, |seconds| growth as f64 / seconds)
            })
        };
        Rates {
            ports: status.adapters.iter().map(port_counts).map(&mut rate).collect(),
            qps: status.qps.iter().map(qp_counts).map(&mut rate).collect(),
            sockets: status.sdp_sockets.iter().map(socket_counts).map(&mut rate).collect(),
        }
    }
}

fn port_counts(AdapterStatus { guid, counters, .. }: &AdapterStatus) -> (Subject, [u64; 2]) {
    (Subject::Port(guid.clone()), [counters.sent_bytes, counters.received_bytes])
}

fn qp_counts(qp: &QpStatus) -> (Subject, [u64; 2]) {
    let messages = qp.requests_completed.wrapping_add(qp.requests_served);
    (Subject::Qp(qp.qpn, qp.pid), [messages, qp.request_bytes.wrapping_add(qp.served_bytes)])
}

fn socket_counts(socket: &SocketStatus) -> (Subject, [u64; 2]) {
    (Subject::Socket(socket.local, socket.peer), [socket.sent_bytes, socket.received_bytes])
}

/// A number in at most five characters, with a decimal prefix.
pub fn abbreviate(amount: f64) -> String {
    if amount < 999.5 {
        // A trickle must not look like silence.
        return format!("{:.0}", if amount > 0.0 { amount.max(1.0) } else { 0.0 });
    }
    let mut scaled = amount;
    for prefix in ['k', 'M', 'G', 'T', 'P', 'E'] {
        scaled /= 1e3;
        match scaled {
            ..9.995 => return format!("{scaled:.2}{prefix}"),
            9.995..99.95 => return format!("{scaled:.1}{prefix}"),
            99.95..999.5 => return format!("{scaled:.0}{prefix}"),
            _ => {}
        }
    }
    "huge".into()
}
