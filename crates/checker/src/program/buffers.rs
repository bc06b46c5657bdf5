//! `freed-while-posted` and `deregistered-while-posted`.

use std::ops::Range;

use softib_transport::{QpState, SendFlags, Sge};

use super::{Host, WorkQueues};
use crate::{Finding, Rule, Site};

/// Whether the adapter will go to the memory of an entry that `matches`, for a send.
fn uses(flags: SendFlags, list: &[Sge], matches: impl Fn(&Sge) -> bool) -> bool {
    !flags.contains(SendFlags::INLINE) && list.iter().any(|sge| sge.length > 0 && matches(sge))
}

/// Reports, for each queue, a request that still uses some of `bytes`.
pub fn memory_released(bytes: Range<u64>, how: &str, host: &impl Host) {
    let overlaps = |sge: &Sge| {
        // Without a valid key, the adapter cannot touch the memory.
        let Some(start) = host.locate(sge) else { return false };
        let end = start + u64::from(sge.length);
        start.max(bytes.start) < end.min(bytes.end)
    };
    let report = |qpn, posted: Site, user: String| {
        let length = bytes.end - bytes.start;
        let message = format!("{length} bytes at {:#x} were {how} while {user}", bytes.start);
        let finding = Finding::new(Rule::FreedWhilePosted, message).about_qp(qpn);
        host.report(finding.at(how, host.site()).at("posted", posted));
    };
    let mut searched_srqs = Vec::new();
    for qp in host.qps() {
        // What becomes of the bytes afterwards is no further finding.
        if let Some(send) = qp.unwatch_sends(|flags, list| uses(flags, list, overlaps)) {
            report(send.qpn, send.posted, format!("{send} still used them"));
        }
        if matches!(qp.state(), None | Some(QpState::Reset | QpState::Err)) {
            continue;
        }
        if let Some(srq) = qp.srq() {
            if searched_srqs.contains(&srq) {
                continue;
            }
            searched_srqs.push(srq);
        }
        if let Some(receive) = qp.find_receive(|list| list.iter().any(overlaps)) {
            let qpn = qp.qpn();
            let user = format!(
                "receive wr_id {} for QP {qpn:#x} could still be written to them",
                receive.wr_id
            );
            report(qpn, receive.posted, user);
        }
    }
}

/// Reports, for each QP, a send that still uses `key`.
pub fn key_released(key: u32, how: &str, host: &impl Host) {
    for qp in host.qps() {
        if let Some(send) = qp.find_send(|flags, list| uses(flags, list, |sge| sge.key == key)) {
            let message = format!("MR {key:#x} was {how} while {send} still used it");
            let finding = Finding::new(Rule::DeregisteredWhilePosted, message).about_qp(send.qpn);
            host.report(finding.at(how, host.site()).at("posted", send.posted));
        }
    }
}
