//! The rules about a program's queued requests and its events.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use softib_adapter::fabric::Keys;
use softib_adapter::member::{QueuePair, QueuedSend, ReceiveQueue};
use softib_checker::{Finding, Rule};
use softib_transport::{KeyTable, QpState, SendFlags, Sge};

use super::{BUSY, Observer, busy, lock};
use crate::verbs::qp::Qp;

/// Another thread may be handling the event.
const ACK_PATIENCE: Duration = Duration::from_secs(3);

fn describe(qp: &QueuePair, send: &QueuedSend) -> String {
    format!("{} wr_id {} on QP {:#x}", send.wqe.opcode.name(), send.wqe.wr_id, qp.number)
}

fn uses(send: &QueuedSend, matches: impl Fn(&Sge) -> bool) -> bool {
    !send.wqe.flags.contains(SendFlags::INLINE)
        && send.list.iter().any(|sge| sge.length > 0 && matches(sge))
}

impl Observer {
    pub(super) fn qps(self, wanted: impl Fn(u32) -> bool) -> Vec<Arc<QueuePair>> {
        let objects = self.attachment.objects();
        objects
            .all::<Qp>()
            .filter(|qp| wanted(qp.context.handle))
            .map(|qp| qp.queues.clone())
            .collect()
    }

    fn report_send(
        self,
        rule: Rule,
        message: String,
        (qp, send): (&QueuePair, &QueuedSend),
        what: &str,
    ) {
        let finding = Finding::new(rule, message).about(format!("QP {:#x}", qp.number));
        self.report(finding.at(what, self.site()).at("posted", send.meta.site));
    }
}

/// For memory that the program is about to give up. `what` becomes of it: "freed", "unmapped".
pub fn releasing(bytes: Range<usize>, what: &str) {
    if let Some(observer) = Observer::checking().filter(|_| !BUSY.get()) {
        busy(|| find_users(observer, bytes, what));
    }
}

fn find_users(observer: Observer, bytes: Range<usize>, what: &str) {
    // Without a valid key, the adapter cannot touch the memory.
    let overlaps = |sge: &Sge| {
        let region = Keys::new(observer.attachment.session.fabric).region(sge.key);
        let address = region.and_then(|region| region.translate(sge.address, sge.length.into()));
        address.is_some_and(|start| {
            start.max(bytes.start as u64) < (start + u64::from(sge.length)).min(bytes.end as u64)
        })
    };
    let gone = format!("{} bytes at {:#x} were {what}", bytes.len(), bytes.start);
    let mut searched: Vec<*const ReceiveQueue> = Vec::new();
    for qp in observer.qps(|_| true) {
        let mut affected = None;
        qp.find_queued(|send| {
            if uses(send, overlaps) {
                qp.forget_digest(send);
                affected.get_or_insert_with(|| send.clone());
            }
            false
        });
        if let Some(send) = affected {
            let message = format!("{gone} while {} still used them", describe(&qp, &send));
            observer.report_send(Rule::FreedWhilePosted, message, (&qp, &send), what);
        }
        let may_receive =
            qp.state().is_some_and(|state| !matches!(state, QpState::Reset | QpState::Err));
        if !may_receive || searched.contains(&Arc::as_ptr(&qp.receives)) {
            continue;
        }
        searched.extend(qp.receive_queue().is_none().then(|| Arc::as_ptr(&qp.receives)));
        if let Some(receive) = qp.receives.find_posted(|receive| receive.list.iter().any(overlaps))
        {
            let message = format!(
                "{gone} while receive wr_id {} for QP {:#x} could still be written to them",
                receive.wr_id, qp.number
            );
            let finding =
                Finding::new(Rule::FreedWhilePosted, message).about(format!("QP {:#x}", qp.number));
            observer.report(finding.at(what, observer.site()).at("posted", receive.site));
        }
    }
}

/// `what` becomes of the region: "deregistered", "reregistered".
pub fn deregistering(key: u32, what: &str) {
    let Some(observer) = Observer::checking() else { return };
    for qp in observer.qps(|_| true) {
        if let Some(send) = qp.find_queued(|send| uses(send, |sge| sge.key == key)) {
            let message =
                format!("MR {key:#x} was {what} while {} still used it", describe(&qp, &send));
            observer.report_send(Rule::DeregisteredWhilePosted, message, (&qp, &send), what);
        }
    }
}

/// For a QP that is about to change. What the checker alone has held back must not be lost to that.
pub fn hasten(qp: &Arc<QueuePair>) {
    if super::is_checking() {
        qp.hasten(true);
    }
}

/// For a QP whose requests are about to be dropped, because of `what`.
pub fn abandoning(qp: &Arc<QueuePair>, what: &str) {
    let Some(observer) = Observer::checking() else { return };
    lock(&observer.attachment.instrumentation.late).remove(&qp.number);
    if let Some(send) = qp.find_queued(|_| true) {
        let message = format!(
            "{} had not been executed when {what}: an adapter need not send it",
            describe(qp, &send)
        );
        observer.report_send(Rule::AbandonedSend, message, (qp, &send), "abandoned");
        qp.hasten(true);
    }
}

pub fn patience_for_acks() -> Duration {
    if super::is_checking() { ACK_PATIENCE } else { Duration::MAX }
}

pub fn stuck(purpose: fmt::Arguments<'_>, events: u64) {
    let Some(observer) = Observer::checking() else { return };
    let events =
        if events == 1 { "an event that was".into() } else { format!("{events} events that were") };
    let message = format!(
        "{purpose} is stuck behind {events} read and not acknowledged; only --check lets it go on"
    );
    let object = purpose.to_string().split_once(' ').map(|(_, object)| object.to_owned());
    observer.report(
        Finding::new(Rule::UnackedEvents, message)
            .about(object.unwrap_or_default())
            .at("called", observer.site()),
    );
}

#[cold]
pub fn surplus_acks(cq: u32, surplus: u64) {
    let Some(observer) = Observer::checking() else { return };
    let message = format!(
        "ibv_ack_cq_events acknowledged {surplus} more than the events that were read for CQ {cq:#x}; with rdma-core, ibv_destroy_cq would then hang"
    );
    observer.report(
        Finding::new(Rule::SurplusAcks, message)
            .about(format!("CQ {cq:#x}"))
            .at("called", observer.site()),
    );
}

#[cold]
pub fn acknowledged_twice() {
    let Some(observer) = Observer::checking() else { return };
    let message = "an rdma_cm event was acknowledged twice; with rdma-core, that frees it twice";
    observer.report(
        Finding::new(Rule::SurplusAcks, message.to_owned())
            .about("rdma_cm event")
            .at("called", observer.site()),
    );
}

/// Gives `taken`, which is what an adapter makes of the value `given` for the field `name`.
pub fn taken_as<T: Copy + PartialEq + fmt::Display>(name: &str, given: T, taken: T) -> T {
    if let Some(observer) = Observer::checking().filter(|_| given != taken) {
        let message =
            format!("{name} is {given}, which does not fit its field and counts as {taken}");
        let finding =
            Finding { variant: name.into(), ..Finding::new(Rule::OversizedValue, message) };
        observer.report(finding.at("called", observer.site()));
    }
    taken
}
