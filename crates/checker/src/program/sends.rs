//! `abandoned-send` and `send-queue-full`.

use softib_transport::QpState;

use super::{Host, SendQueue, Teardown};
use crate::{Finding, Request, Rule};

/// Reports a send that is dropped before its execution.
pub fn dropped(oldest: Option<Request>, cause: Teardown, host: &impl Host) {
    let Some(send) = oldest else { return };
    let message = format!(
        "{send} had not been executed when {}: an adapter need not send it",
        cause.clause()
    );
    let finding = Finding::new(Rule::AbandonedSend, message).about_qp(send.qpn);
    host.report(finding.at("abandoned", host.site()).at("posted", send.posted));
}

/// Reports a send queue that lacks `wanted` slots, if no completion will ever free one.
pub fn refused(queue: SendQueue, wanted: usize, host: &impl Host) {
    let SendQueue { qpn, state, depth, used, has_signalled } = queue;
    // Another thread may have polled since the post failed.
    let is_still_full = used as usize + wanted > depth as usize;
    if state == QpState::Rts && is_still_full && !has_signalled {
        let message = format!(
            "the send queue of QP {qpn:#x} has no room left in its {depth} entries, and none of its requests is signalled, so no completion will free any"
        );
        let finding = Finding::new(Rule::SendQueueFull, message).about_qp(qpn);
        host.report(finding.at("posted", host.site()));
    }
}
