//! What each end reports when a responder turns a request down.

use softib_transport::AsyncEvent::QpAccessError;
use softib_transport::Reaction::{FailReceive, Raise};
use softib_transport::Status::{
    LocalLength, LocalProtection, RemoteAccess, RemoteInvalidRequest, RemoteOperation,
};
use softib_transport::{Access, DropCause, Fault, KeyFault, Nak, Opcode, QpType, Reaction, Status};

use crate::{message, queue_pair};

#[test]
fn only_a_reliable_requester_hears_of_a_refusal() {
    let too_short = Nak::ReceiveTooShort { needed: 2, room: 1, datagram: false };
    let cases = [
        (too_short, RemoteInvalidRequest, FailReceive(LocalLength)),
        (Nak::ReceiveKey(KeyFault::Unknown(1)), RemoteOperation, FailReceive(LocalProtection)),
        (Nak::RemoteKey(KeyFault::Unknown(1)), RemoteAccess, Raise(QpAccessError)),
        (Nak::Misaligned(4), RemoteInvalidRequest, Raise(QpAccessError)),
    ];
    for (nak, status, reaction) in cases {
        let fault = Fault::Nak(nak);
        assert_eq!((fault.status(QpType::Rc), nak.reaction(QpType::Rc)), (status, reaction));
        assert!(!fault.is_silent_loss(QpType::Rc));

        let lost = matches!(reaction, Raise(_));
        assert_eq!(fault.status(QpType::Uc), Status::Success);
        let unreliable = match reaction {
            Raise(_) => Reaction::Drop,
            FailReceive(LocalLength) => Reaction::SpoilReceive(LocalLength),
            same => same,
        };
        assert_eq!(nak.reaction(QpType::Uc), unreliable);
        assert_eq!(fault.is_silent_loss(QpType::Uc), lost);
    }
}

#[test]
fn what_a_reliable_requester_retries_an_unreliable_one_loses() {
    for (fault, status) in [
        (Fault::Unanswered(DropCause::NoSuchQp), Status::RetriesExhausted),
        (Fault::ReceiverNotReady(12), Status::RnrRetriesExhausted),
    ] {
        assert_eq!(fault.status(QpType::Rc), status);
        assert_eq!(QpType::ALL.map(|qp_type| fault.is_silent_loss(qp_type)), [false, true, true]);
    }
}

#[test]
fn an_operation_needs_its_right_resources_and_alignment() {
    use Opcode::{AtomicWrite, CompareSwap, FetchAdd, Read, Write, WriteWithImmediate};
    let refused = |access, resources, address| {
        let mut qp = queue_pair(QpType::Rc);
        (qp.attributes.access, qp.attributes.max_dest_rd_atomic) = (access, resources);
        Vec::from_iter(Opcode::ALL.into_iter().filter(|opcode| {
            let mut segment = message(*opcode, 8);
            segment.remote.address = address;
            qp.check_operation(&segment).is_err()
        }))
    };
    assert_eq!(refused(!Access::REMOTE_WRITE, 1, 8), [Write, WriteWithImmediate, AtomicWrite]);
    assert_eq!(refused(!Access::REMOTE_READ, 1, 8), [Read]);
    assert_eq!(refused(!Access::REMOTE_ATOMIC, 1, 8), [CompareSwap, FetchAdd]);
    assert_eq!(refused(Access::REMOTE, 0, 8), [Read, CompareSwap, FetchAdd]);
    assert_eq!(refused(Access::REMOTE, 1, 4), [CompareSwap, FetchAdd, AtomicWrite]);
}
