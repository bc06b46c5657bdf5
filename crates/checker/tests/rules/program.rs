//! The rules that one process can judge.

use std::ops::Range;

use rustix::io::Errno;
use softib_checker::program::{Event, REMEMBERED, SendQueue, Teardown, Verdict};
use softib_checker::{Finding, Rule, Site, verb};
use softib_transport::{QpState, SendFlags, Sge};

use crate::process::{HERE, Process, Qp};
use crate::{BUFFER, POSTED, QPN, SEND, assert_none, only, stacks};

const PLAIN: SendFlags = SendFlags::empty();

fn emit(event: Event<'_>) -> Vec<Finding> {
    Process::with([]).emit(event)
}

fn free(qps: impl IntoIterator<Item = Qp>, bytes: Range<u64>) -> Vec<Finding> {
    Process::with(qps).emit(Event::MemoryReleased { bytes, how: "freed" })
}

fn created(address: usize, device: Option<u32>) -> Event<'static> {
    Event::Created { address, kind: "CQ", device }
}

fn destroyed(address: usize) -> Event<'static> {
    Event::Destroyed { address, kind: "CQ", handle: Some(3) }
}

#[test]
fn freed_while_a_send_is_posted() {
    let qp = Qp::sending(PLAIN, BUFFER);
    for neighbour in [0xf00..0x1000, 0x1040..0x1100] {
        assert_none(free([qp.clone()], neighbour));
    }
    assert_none(free([Qp::idle()], 0x1000..0x1040));
    assert_none(free([Qp::sending(SendFlags::INLINE, BUFFER)], 0x1000..0x1040));
    assert_none(free([Qp::sending(PLAIN, Sge { key: 0xbad, ..BUFFER })], 0x1000..0x1040));
    assert!(qp.is_send_watched.get());

    let message = "8 bytes at 0x103f were freed while SEND wr_id 7 on QP 0x41 still used them";
    let finding = only(free([qp.clone()], 0x103f..0x1047), Rule::FreedWhilePosted, message);
    assert_eq!(stacks(&finding), [("freed", HERE), ("posted", POSTED)]);
    assert!(!qp.is_send_watched.get(), "the same mistake would be modified-while-posted too");
}

#[test]
fn freed_while_a_receive_is_posted() {
    let bytes = || 0x1000..0x1040;
    assert_none(free([Qp::receiving()], 0x2000..0x2040));
    for state in [QpState::Reset, QpState::Err] {
        assert_none(free([Qp { state, ..Qp::receiving() }], bytes()));
    }

    let message = "64 bytes at 0x1000 were freed while receive wr_id 8 for QP 0x41 could still be written to them";
    only(free([Qp::receiving()], bytes()), Rule::FreedWhilePosted, message);

    // An SRQ counts once, and for as long as any of its QPs receives.
    let sharing = |state| Qp { state, srq: Some(1), ..Qp::receiving() };
    let qps = [QpState::Err, QpState::Rts, QpState::Rts].map(sharing);
    only(free(qps, bytes()), Rule::FreedWhilePosted, message);
}

#[test]
fn deregistered_while_posted() {
    let deregister =
        |qp, key| Process::with([qp]).emit(Event::KeyReleased { key, how: "deregistered" });
    assert_none(deregister(Qp::idle(), BUFFER.key));
    assert_none(deregister(Qp::receiving(), BUFFER.key));
    assert_none(deregister(Qp::sending(PLAIN, BUFFER), 0x200));
    assert_none(deregister(Qp::sending(SendFlags::INLINE, BUFFER), BUFFER.key));
    assert_none(deregister(Qp::sending(PLAIN, Sge { length: 0, ..BUFFER }), BUFFER.key));

    let findings = deregister(Qp::sending(PLAIN, BUFFER), BUFFER.key);
    let message = "MR 0x100 was deregistered while SEND wr_id 7 on QP 0x41 still used it";
    let finding = only(findings, Rule::DeregisteredWhilePosted, message);
    assert_eq!(stacks(&finding), [("deregistered", HERE), ("posted", POSTED)]);
}

#[test]
fn abandoned_send() {
    let destroy = |oldest| emit(Event::SendsDropped { oldest, cause: Teardown::QpDestroyed });
    assert_none(destroy(None));
    let message = "SEND wr_id 7 on QP 0x41 had not been executed when the QP was destroyed: an adapter need not send it";
    let finding = only(destroy(Some(SEND)), Rule::AbandonedSend, message);
    assert_eq!(stacks(&finding), [("abandoned", HERE), ("posted", POSTED)]);
}

#[test]
fn send_queue_full() {
    let refuse = |queue, wanted| emit(Event::SendRefused { queue, wanted });
    let full = SendQueue { qpn: QPN, state: QpState::Rts, depth: 4, used: 4, has_signalled: false };
    assert_none(refuse(SendQueue { has_signalled: true, ..full }, 1));
    assert_none(refuse(SendQueue { state: QpState::Err, ..full }, 1));
    assert_none(refuse(SendQueue { used: 3, ..full }, 1));

    let message = "the send queue of QP 0x41 has no room left in its 4 entries, and none of its requests is signalled, so no completion will free any";
    only(refuse(full, 1), Rule::SendQueueFull, message);
    only(refuse(SendQueue { used: 3, ..full }, 2), Rule::SendQueueFull, message);
}

#[test]
fn unacked_events() {
    let wait = |outstanding| {
        emit(Event::AcksAwaited { action: "destroying", object: "CQ 0x3", outstanding })
    };
    assert_none(wait(0));
    for (outstanding, events) in [(1, "an event that was"), (2, "2 events that were")] {
        let message = format!(
            "destroying CQ 0x3 is stuck behind {events} read and not acknowledged; only --check lets it go on"
        );
        assert_eq!(only(wait(outstanding), Rule::UnackedEvents, &message).objects, ["CQ 0x3"]);
    }
}

#[test]
fn surplus_acks_of_cq_events() {
    let acknowledge = |count| emit(Event::CqEventsAcknowledged { cq: 3, count, outstanding: 2 });
    assert_none(acknowledge(2));
    let message = "ibv_ack_cq_events acknowledged 3 more than the events that were read for CQ 0x3; with rdma-core, ibv_destroy_cq would then hang";
    only(acknowledge(5), Rule::SurplusAcks, message);
}

#[test]
fn surplus_acks_of_a_cm_event() {
    let process = Process::with([]);
    // The allocator gives the next event the same address.
    for _ in 0..2 {
        assert_none(process.emit(Event::CmEventRead { address: 16 }));
        assert_none(process.emit(Event::CmEventAcknowledged { address: 16 }));
    }
    only(
        process.expect(Verdict::Refuse, Event::CmEventAcknowledged { address: 16 }),
        Rule::SurplusAcks,
        "an rdma_cm event was acknowledged twice; with rdma-core, that frees it twice",
    );
}

#[test]
fn use_after_destroy() {
    let mut process = Process::with([]);
    process.emit(created(16, Some(1)));
    // Another thread may still acknowledge the events that the destruction waits for.
    process.emit(Event::Withdrawn { address: 16 });
    assert_none(process.emit(Event::UnknownObject { address: 16 }));

    process.emit(destroyed(16));
    process.site = Site(10);
    assert_none(process.emit(Event::UnknownObject { address: 32 }));
    let findings = process.expect(Verdict::Refuse, Event::UnknownObject { address: 16 });
    let finding = only(findings, Rule::UseAfterDestroy, "CQ 0x3 was used after it was destroyed");
    assert_eq!(stacks(&finding), [("used", Site(10)), ("destroyed", HERE)]);
}

#[test]
fn only_the_latest_destroyed_objects_are_remembered() {
    let process = Process::with([]);
    for address in 0..=REMEMBERED {
        process.emit(destroyed(address));
    }
    assert_none(process.emit(Event::UnknownObject { address: 0 }));
    assert_eq!(process.expect(Verdict::Refuse, Event::UnknownObject { address: 1 }).len(), 1);
}

#[test]
fn leaked_resource() {
    let process = Process::with([]);
    let close = |device, internal| process.emit(Event::Closing { device, internal });
    for (address, device) in [(16, Some(1)), (32, Some(1)), (48, Some(2)), (64, None)] {
        process.emit(created(address, device));
    }
    let message = "CQ not destroyed before its device was closed";
    let finding = only(close(Some(1), &[]), Rule::LeakedResource, message);
    assert_eq!((finding.count, stacks(&finding)), (2, vec![("created", HERE)]));
    let message = "CQ not destroyed before the process exited";
    assert_eq!(only(close(None, &[]), Rule::LeakedResource, message).count, 4);

    process.emit(destroyed(16));
    process.emit(destroyed(32));
    process.emit(Event::Withdrawn { address: 48 });
    assert_none(close(None, &[64]));
}

#[test]
fn failed_call() {
    let fail = |verb, errno: Errno| {
        let errno = errno.raw_os_error();
        emit(Event::CallFailed { verb, errno, errno_name: "ESOME", cause: "the cause" })
    };
    assert_none(fail(verb!(rdma_get_cm_event), Errno::AGAIN));

    let message = "ibv_create_qp failed with ESOME: the cause";
    assert_eq!(only(fail(verb!(ibv_create_qp), Errno::INVAL), Rule::FailedCall, message).fix, None);
    for (verb, advice) in [(verb!(ibv_create_qp), "Destroy"), (verb!(ibv_post_recv), "Poll")] {
        assert!(fail(verb, Errno::NOMEM)[0].fix.as_ref().unwrap().starts_with(advice));
    }
}

#[test]
fn oversized_value() {
    let set = |given| emit(Event::FieldSet { name: "retry_cnt", given, taken: given & 7 });
    assert_none(set(7));
    let message = "retry_cnt is 8, which does not fit its field and counts as 0";
    only(set(8), Rule::OversizedValue, message);
}
