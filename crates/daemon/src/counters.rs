//! Each port's counters: those of its living QPs, and what the daemon has kept of the rest.

use softib_adapter::control::{Failure, PortCounters};
use softib_adapter::fabric::{MemberId, QpRecord, Side};
use softib_transport::Status;

use crate::registry::Registry;

/// Shared memory may hold garbage, so sums wrap.
pub fn add_qp(counters: &mut PortCounters, record: &QpRecord) {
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

impl Registry {
    /// By adapter.
    pub fn port_counters(&self) -> Vec<PortCounters> {
        let mut all: Vec<_> = self.subnet.adapters.iter().map(|adapter| adapter.counters).collect();
        for qp in self.qps.values() {
            add_qp(&mut all[usize::from(qp.config.adapter)], self.fabric.qp(qp.config.qp.number));
        }
        all
    }

    pub fn write_counters(&mut self, member: MemberId) -> Result<(), Failure> {
        let (adapters, counters) = (&self.members[&member].adapters, self.port_counters());
        let root = self.home.join(self.subnet.sysfs_tree(&self.home, adapters)?);
        for (index, adapter) in (0..).zip(adapters) {
            let name = &self.subnet.adapters[*adapter].info.name;
            crate::sysfs::write_counters(&root, (index, name), &counters[*adapter])?;
        }
        Ok(())
    }
}
