//! Each port's counters: those in its QPs' records, and what the daemon has kept of the rest.

use rustc_hash::FxHashMap;
use softib_adapter::fabric::{Fabric, QpRecord, Side};
use softib_control::PortCounters;
use softib_transport::Status;

use super::qps::Qps;
use crate::handles::{AdapterId, ByAdapter, Qpn};
use crate::ports::Subnet;

/// Shared memory may hold garbage, so sums wrap.
fn add_qp(counters: &mut PortCounters, record: &QpRecord) {
    let requester = &*record.requester;
    let ([requests, responses], [served, answered]) =
        (requester.traffic.flows(), record.served.flows());
    for (counter, amount) in [
        (&mut counters.sent_bytes, requests.bytes.wrapping_add(answered.bytes)),
        (&mut counters.sent_packets, requests.packets.wrapping_add(answered.packets)),
        (&mut counters.received_bytes, served.bytes.wrapping_add(responses.bytes)),
        (&mut counters.received_packets, served.packets.wrapping_add(responses.packets)),
        (&mut counters.requests_completed, requester.traffic.messages()),
        (&mut counters.requests_served, record.served.messages()),
        (&mut counters.rnr_waits, requester.stalls.waits().0),
        (&mut counters.rnr_wait_ns, requester.stalls.time_lost().as_nanos() as u64),
    ] {
        *counter = counter.wrapping_add(amount);
    }
}

/// Counts a CQE that tells of an error.
pub fn add_completion(counters: &mut PortCounters, side: Side, status: Status) {
    match (status, side) {
        (Status::Success, _) => {}
        (Status::Flushed, _) => counters.flushes += 1,
        (_, Side::Send) => counters.send_errors += 1,
        (_, Side::Receive) => counters.receive_errors += 1,
    }
    counters.retries_exhausted += u64::from(status == Status::RetriesExhausted);
    counters.rnr_retries_exhausted += u64::from(status == Status::RnrRetriesExhausted);
}

/// Outlasts its QP for as long as the record does: a sender counts a message there only after its
/// completion, on which the receiver may already have destroyed the QP.
struct Meter {
    qpn: Qpn,
    adapter: AdapterId,
    /// The bytes and packets, sent and received, that the performance agents have got.
    accounted: [(u64, u64); 2],
}

/// Carries the traffic in QPs' records over to their ports.
pub struct Meters {
    fabric: &'static Fabric,
    /// By the QP's index.
    meters: FxHashMap<u32, Meter>,
}

impl Meters {
    pub fn new(fabric: &'static Fabric) -> Self {
        Self { fabric, meters: FxHashMap::default() }
    }

    pub fn open(&mut self, qpn: Qpn, adapter: AdapterId) {
        self.meters.insert(qpn.index(), Meter { qpn, adapter, accounted: Default::default() });
    }

    /// Gives the performance agents what all QPs have moved since they last got it.
    pub fn account_all(&mut self, qps: &Qps, subnet: &mut Subnet) {
        for meter in self.meters.values_mut() {
            meter.account(self.fabric, qps, subnet);
        }
    }

    /// The same for the QP that has this index.
    pub fn account(&mut self, index: u32, qps: &Qps, subnet: &mut Subnet) {
        if let Some(meter) = self.meters.get_mut(&index) {
            meter.account(self.fabric, qps, subnet);
        }
    }

    /// Leaves the counts of a QP whose record is about to be free with its port.
    pub fn close(&mut self, index: u32, qps: &Qps, subnet: &mut Subnet) {
        if let Some(mut meter) = self.meters.remove(&index) {
            meter.account(self.fabric, qps, subnet);
            add_qp(&mut subnet.adapters[meter.adapter].counters, self.fabric.qp(meter.qpn.0));
        }
    }

    /// Each port's counters, by adapter.
    pub fn totals(&self, subnet: &Subnet) -> ByAdapter<PortCounters> {
        let mut all = subnet.adapters.map(|adapter| adapter.counters);
        for meter in self.meters.values() {
            add_qp(&mut all[meter.adapter], self.fabric.qp(meter.qpn.0));
        }
        all
    }

    pub fn clear(&mut self) {
        self.meters.clear();
    }

    pub fn shrink(&mut self) {
        self.meters.shrink_to_fit();
    }
}

impl Meter {
    /// Counts the new traffic along the route that the QP's packets take now.
    fn account(&mut self, fabric: &Fabric, qps: &Qps, subnet: &mut Subnet) {
        let mut total = PortCounters::default();
        add_qp(&mut total, fabric.qp(self.qpn.0));
        let now = [
            (total.sent_bytes, total.sent_packets),
            (total.received_bytes, total.received_packets),
        ];
        let before = std::mem::replace(&mut self.accounted, now);
        let Some(end) = subnet.adapters[self.adapter].end else { return };
        if now == before {
            return;
        }
        let [sent, received] = [0, 1].map(|way| {
            (now[way].0.saturating_sub(before[way].0), now[way].1.saturating_sub(before[way].1))
        });
        let connected =
            qps.get(self.qpn).map(|qp| &qp.config.qp).filter(|qp| qp.qp_type.is_connected());
        let network = &mut subnet.topology.network;
        network.count_sent(end, connected.map(|qp| qp.attributes.address.dlid), sent);
        network.count_received(end, received);
    }
}
