//! Each port's counters: those in its QPs' records, and what the daemon has kept of the rest.

use softib_adapter::fabric::{MemberId, QpRecord, Side};
use softib_control::{Failure, PortCounters};
use softib_transport::{QpType, Status};

use crate::registry::Registry;

/// Outlasts its QP for as long as the record does: a sender counts a message there only after its
/// completion, on which the receiver may already have destroyed the QP.
pub struct Meter {
    pub qpn: u32,
    pub adapter: usize,
    /// The bytes and packets, sent and received, that the performance agents have got.
    pub accounted: [(u64, u64); 2],
}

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

/// Those beyond the standard ones. The names are mlx5's, where it has the counter.
pub fn driver_counters(counters: &PortCounters) -> [(&'static str, u64); 10] {
    [
        ("requests_completed", counters.requests_completed),
        ("requests_served", counters.requests_served),
        ("rnr_waits", counters.rnr_waits),
        ("rnr_wait_ns", counters.rnr_wait_ns),
        ("req_cqe_error", counters.send_errors),
        ("resp_cqe_error", counters.receive_errors),
        ("flushes", counters.flushes),
        ("req_transport_retries_exceeded", counters.retries_exhausted),
        ("req_rnr_retries_exceeded", counters.rnr_retries_exhausted),
        ("cq_overruns", counters.cq_overruns),
    ]
}

impl Registry {
    /// Gives the performance agents what all QPs have moved since they last got it.
    pub fn account_traffic(&mut self) {
        self.meters
            .keys()
            .copied()
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|index| self.account_traffic_of(index));
    }

    /// Counts it along the route that its packets take now.
    pub fn account_traffic_of(&mut self, index: u32) {
        let Some(meter) = self.meters.get_mut(&index) else { return };
        let mut total = PortCounters::default();
        add_qp(&mut total, self.fabric.qp(meter.qpn));
        let now = [
            (total.sent_bytes, total.sent_packets),
            (total.received_bytes, total.received_packets),
        ];
        let before = std::mem::replace(&mut meter.accounted, now);
        let Some(end) = self.subnet.adapters[meter.adapter].end.filter(|_| now != before) else {
            return;
        };
        let [sent, received] = [0, 1].map(|way| {
            (now[way].0.saturating_sub(before[way].0), now[way].1.saturating_sub(before[way].1))
        });
        let connected =
            self.qps.get(meter.qpn).map(|qp| &qp.config.qp).filter(|qp| qp.qp_type != QpType::Ud);
        let network = &mut self.subnet.topology.network;
        network.count_sent(end, connected.map(|qp| qp.attributes.address.dlid), sent);
        network.count_received(end, received);
    }

    /// For a QP whose record is about to be free.
    pub fn close_meter(&mut self, index: u32) {
        self.account_traffic_of(index);
        if let Some(Meter { qpn, adapter, .. }) = self.meters.remove(&index) {
            add_qp(&mut self.subnet.adapters[adapter].counters, self.fabric.qp(qpn));
        }
    }

    /// By adapter.
    pub fn port_counters(&self) -> Vec<PortCounters> {
        let mut all: Vec<_> = self.subnet.adapters.iter().map(|adapter| adapter.counters).collect();
        self.meters
            .values()
            .for_each(|meter| add_qp(&mut all[meter.adapter], self.fabric.qp(meter.qpn)));
        all
    }

    pub fn write_counters(&mut self, member: MemberId) -> Result<(), Failure> {
        self.write_counters_of(&self.members[&member].adapters.clone())
    }

    /// For the view that shows these adapters.
    pub fn write_counters_of(&mut self, adapters: &[usize]) -> Result<(), Failure> {
        let counters = self.port_counters();
        let root = self.home.join(self.subnet.sysfs_tree(&self.home, adapters)?);
        for (index, adapter) in (0..).zip(adapters) {
            let name = &self.subnet.adapters[*adapter].info.name;
            crate::sysfs::write_counters(&root, (index, name), &counters[*adapter])?;
        }
        Ok(())
    }
}
