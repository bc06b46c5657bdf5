//! The traffic of each `--require-traffic` run.

use rustc_hash::FxHashMap;
use softib_adapter::fabric::MemberId;
use softib_control::Tally;

use crate::handles::Qpn;
use crate::objects::Objects;

/// For each run, the traffic of its QPs and its SDP processes that are gone.
#[derive(Default)]
pub struct Runs(FxHashMap<u64, Tally>);

fn tally_of(objects: &Objects, qpn: Qpn) -> Tally {
    let record = objects.fabric.qp(qpn.0);
    Tally {
        messages: record.messages(),
        requested_bytes: record.requester.traffic.bytes(),
        served_bytes: record.served.bytes(),
    }
}

impl Runs {
    /// Adds to a run, if that is being counted.
    pub fn add(&mut self, run: u64, tally: Tally) {
        if let Some(total) = self.0.get_mut(&run) {
            total.add(tally);
        }
    }

    /// Adds the traffic of a QP that is being destroyed to its owner's runs.
    pub fn add_qp(&mut self, objects: &Objects, owner: MemberId, qpn: Qpn) {
        for run in &objects.members[&owner].runs {
            self.add(*run, tally_of(objects, qpn));
        }
    }

    /// Starts to count for a run, and gives the count so far, with that of its living QPs.
    pub fn total(&mut self, objects: &Objects, run: u64) -> Tally {
        let mut total = *self.0.entry(run).or_default();
        for qpn in
            objects.qps.handles_where(|qp| objects.members[&qp.owner.member].runs.contains(&run))
        {
            total.add(tally_of(objects, qpn));
        }
        total
    }

    pub fn end(&mut self, run: u64) {
        self.0.remove(&run);
    }
}
