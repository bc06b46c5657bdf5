//! Single packets that a random network seldom or never brings.

use std::time::Duration;

use softib_transport::packets::{Answer, RequestError, Time, Verdict, Work};
use softib_transport::{LocalFault, Nak, Opcode, QpType, SendFlags, limits};
use softib_wire::packet::{Header, Operation, syndrome};
use softib_wire::{Mtu, Psn};

use crate::host::{Host, Packet, queue_pair, work};

/// A host that has sent `work`, its packets, and its peer.
fn begin(qp_type: QpType, work: Work) -> (Host, Vec<Packet>, Host) {
    let [mut host, peer] = [queue_pair(qp_type, Mtu::Bytes256); 2].map(Host::new);
    host.post(Time::ZERO, work);
    let packets = host.run(Time::ZERO);
    (host, packets, peer)
}

fn give(host: &mut Host, (header, bytes): &Packet) -> Option<Verdict> {
    host.take(Time::ZERO, (header, bytes))
}

#[test]
fn only_what_takes_a_receive_is_solicited() {
    for opcode in Opcode::ALL.into_iter().filter(|opcode| opcode.operation().is_some()) {
        let (_, packets, _) =
            begin(QpType::Rc, Work { flags: SendFlags::SOLICITED, ..work(opcode, 8) });
        assert_eq!(packets[0].0.solicited, opcode.is_send() || opcode.has_immediate());
    }
}

#[test]
fn the_rest_of_a_lost_uc_message_is_dropped_and_not_refused() {
    let (_, packets, mut peer) = begin(QpType::Uc, work(Opcode::Send, 700));
    for packet in &packets[1..] {
        assert_eq!(give(&mut peer, packet), Some(Verdict::Dropped));
    }
}

#[test]
fn a_uc_message_with_bytes_that_could_not_be_written_never_completes() {
    let (_, packets, mut peer) = begin(QpType::Uc, work(Opcode::WriteWithImmediate, 300));
    give(&mut peer, &packets[0]);
    peer.responder.refuse(&peer.qp, packets[0].0.psn, Nak::TargetMemory);
    give(&mut peer, &packets[1]);
    assert!(peer.program.received.is_empty());
}

#[test]
fn a_read_ends_only_with_a_last_packet() {
    let (mut host, _, _) = begin(QpType::Rc, work(Opcode::Read, 256));
    let first = Header { last: false, ..host.qp.header(Operation::ReadResponse, Psn::new(0)) };
    give(&mut host, &(first, vec![0; 256]));
    host.run(Time::ZERO);
    assert_eq!(host.failure, Some((Time::ZERO, RequestError::Local(LocalFault::Response))));
}

#[test]
fn a_response_with_a_meaningless_syndrome_is_ignored() {
    for (operation, syndrome) in
        [(Operation::Acknowledge, 0x40), (Operation::AtomicAcknowledge, syndrome::REMOTE_ACCESS)]
    {
        let (mut host, _, peer) = begin(QpType::Rc, work(Opcode::FetchAdd, 8));
        give(&mut host, &(Header { syndrome, ..peer.qp.header(operation, Psn::new(0)) }, vec![]));
        host.run(Time::ZERO);
        assert_eq!((host.failure, host.completed.len()), (None, 0));
    }
}

#[test]
fn an_ack_for_what_was_never_sent_completes_nothing() {
    let (mut host, _, peer) = begin(QpType::Rc, work(Opcode::Send, 8));
    for psn in [1, 1 << 23, 0xff_ffff] {
        give(&mut host, &(peer.qp.header(Operation::Acknowledge, Psn::new(psn)), vec![]));
    }
    host.run(Time::ZERO);
    assert_eq!((host.failure, host.completed.len()), (None, 0));
}

#[test]
fn a_retry_that_has_to_wait_for_its_turn_uses_up_no_others() {
    let (mut host, _, _) = begin(QpType::Rc, work(Opcode::Send, 8));
    for second in 1..20 {
        host.requester.handle_timeout(&host.qp, Duration::from_secs(second));
    }
    assert_eq!((host.run(Duration::from_secs(20)).len(), host.failure), (1, None));
}

#[test]
fn the_answer_to_a_duplicate_read_says_that_it_is_one() {
    let (_, packets, mut peer) = begin(QpType::Rc, work(Opcode::Read, 8));
    for is_repeat in [false, true] {
        give(&mut peer, &packets[0]);
        let answer = peer.responder.poll_answer();
        assert!(matches!(answer, Some(Answer::Read(_, burst)) if burst.is_repeat == is_repeat));
    }
}

#[test]
fn a_flood_of_duplicates_queues_few_answers() {
    let (_, packets, mut peer) = begin(QpType::Rc, work(Opcode::FetchAdd, 8));
    (0..10_000).for_each(|_| _ = give(&mut peer, &packets[0]));
    assert!(peer.run(Time::ZERO).len() <= 8 * usize::from(limits::OUTSTANDING_READS));
    assert_eq!(peer.program.atomics, 1);
}

#[test]
fn after_a_loss_a_read_keeps_its_old_parts_and_makes_new_ones_smaller() {
    let (mut host, first, _) = begin(QpType::Rc, work(Opcode::Read, 100 * 256));
    let (later, mut peer) = (Duration::from_secs(1), Host::new(host.qp));
    let again = host.run(later);
    assert_eq!(again, first);
    host.run(later * 2);
    give(&mut peer, &again[0]);
    let answers = peer.run(later);
    give(&mut host, &answers[0]);
    assert_eq!(host.run(later * 3)[0].0.length, 31 * 256);
    answers.iter().for_each(|answer| _ = give(&mut host, answer));
    assert!(host.run(later * 3)[0].0.length < 32 * 256);
}
