//! `unacked-events` and `surplus-acks`.

use std::collections::BTreeSet;
use std::sync::Mutex;
use std::time::Duration;

use super::{Host, Verdict};
use crate::{Finding, Rule, lock};

/// How long a call waits for acknowledgements. Another thread may be handling the event.
pub const ACK_PATIENCE: Duration = Duration::from_secs(3);

/// Reports a call that would have waited for ever.
pub fn awaited(action: &str, object: &str, outstanding: u64, host: &impl Host) {
    let events = match outstanding {
        0 => return,
        1 => "an event that was".into(),
        _ => format!("{outstanding} events that were"),
    };
    let message = format!(
        "{action} {object} is stuck behind {events} read and not acknowledged; only --check lets it go on"
    );
    host.report(Finding::new(Rule::UnackedEvents, message).about(object).at("called", host.site()));
}

/// Reports acknowledgements of CQ events that were never read.
pub fn cq_events_acknowledged(cq: u32, count: u64, outstanding: u64, host: &impl Host) {
    if count > outstanding {
        let message = format!(
            "ibv_ack_cq_events acknowledged {} more than the events that were read for CQ {cq:#x}; with rdma-core, ibv_destroy_cq would then hang",
            count - outstanding
        );
        let finding = Finding::new(Rule::SurplusAcks, message).about(format!("CQ {cq:#x}"));
        host.report(finding.at("called", host.site()));
    }
}

/// The addresses of acknowledged rdma_cm events, until new events have them.
#[derive(Default)]
pub struct CmEvents(Mutex<BTreeSet<usize>>);

impl CmEvents {
    /// Notes that an address is an event's again.
    pub fn read(&self, address: usize) {
        lock(&self.0).remove(&address);
    }

    /// Reports and refuses an event's second acknowledgement.
    pub fn acknowledged(&self, address: usize, host: &impl Host) -> Verdict {
        if lock(&self.0).insert(address) {
            return Verdict::Proceed;
        }
        let message =
            "an rdma_cm event was acknowledged twice; with rdma-core, that frees it twice";
        let finding = Finding::new(Rule::SurplusAcks, message).about("rdma_cm event");
        host.report(finding.at("called", host.site()));
        Verdict::Refuse
    }
}
