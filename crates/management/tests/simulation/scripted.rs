//! Single exchanges, with the figures that Linux has for them.

use std::time::Duration;

use softib_management::cm::{CommId, IbCmEvent, MOST_HALF_OPEN, State};
use softib_management::mad::{
    Agent, Claim, Completion, MadEvent, Outcome, Outgoing, RegisterError, SendError,
};
use softib_management::{Event, Time};
use softib_wire::cm::{Body, Message, Rep, Req, reason};
use softib_wire::mad::{Header, RmppHeader, class, method, rmpp_status, status};

use crate::connections::request;
use crate::network::{Faults, Network, address};
use crate::transactions::{client, message, server};

fn next_cm(network: &mut Network) -> (usize, CommId, IbCmEvent) {
    match network.next_event(Time::MAX) {
        Some((port, Event::Cm(id, event))) => (port, id, event),
        other => panic!("{other:?}"),
    }
}

fn next_mad(network: &mut Network) -> MadEvent {
    match network.next_event(Time::MAX) {
        Some((_, Event::Mad(event))) => event,
        other => panic!("{other:?}"),
    }
}

fn sent_kinds(network: &Network) -> Vec<u16> {
    network.sent.iter().map(|(.., sent)| Header::parse(&sent.mad).unwrap().attribute).collect()
}

/// From port 0 to port 1.
fn connected(network: &mut Network, qpn: u32) -> [CommId; 2] {
    let active = network.ports[0].connect(address(1), request(qpn, 0), 0);
    let (_, passive, _) = next_cm(network);
    network.ports[1].accept(passive, Rep { qpn: qpn + 1, ..Rep::default() }, 0).unwrap();
    assert!(matches!(next_cm(network), (0, _, IbCmEvent::Reply(..))));
    network.ports[0].establish(network.now, active).unwrap();
    assert!(matches!(next_cm(network), (1, _, IbCmEvent::Established)));
    [active, passive]
}

fn ask(message: Vec<u8>, retries: u32) -> Outgoing {
    Outgoing { to: address(1), message, timeout: Duration::from_secs(1), retries }
}

#[test]
fn a_connection_has_the_messages_of_the_capture() {
    let mut network = Network::perfect(2);
    let [active, passive] = connected(&mut network, 7);
    network.ports[0].disconnect(network.now, active).unwrap();
    assert!(matches!(next_cm(&mut network), (1, _, IbCmEvent::Disconnected)));
    network.ports[1].disconnect(network.now, passive).unwrap();
    assert!(matches!(next_cm(&mut network), (0, _, IbCmEvent::Disconnected)));
    assert_eq!(sent_kinds(&network), [0x10, 0x13, 0x14, 0x15, 0x16]);
    let tids: Vec<_> =
        network.sent.iter().map(|(.., sent)| Message::parse(&sent.mad).unwrap().tid).collect();
    assert!(tids[0] == tids[1] && tids[0] == tids[2] && tids[3] == tids[4]);
    for _ in 0..2 {
        assert!(matches!(next_cm(&mut network), (.., IbCmEvent::TimewaitExit)));
        assert_eq!(network.now.as_millis(), 512);
    }
}

#[test]
fn a_request_that_nobody_hears_is_sent_sixteen_times() {
    let mut network = Network::perfect(1);
    network.ports[0].connect(address(1), request(7, 0), 0);
    assert!(matches!(next_cm(&mut network), (0, _, IbCmEvent::TimedOut)));
    assert_eq!(sent_kinds(&network), [0x10; 16]);
    assert_eq!(network.now.as_millis(), 16 * (4096 + 512));
}

#[test]
fn a_slow_listener_gains_time_by_an_mra() {
    let mut network = Network::perfect(2);
    network.ports[0].connect(address(1), Req { max_cm_retries: 1, ..request(7, 0) }, 0);
    let (_, passive, _) = next_cm(&mut network);
    assert!(network.next_event(Duration::from_secs(60)).is_none());
    assert_eq!(sent_kinds(&network), [0x10, 0x10, 0x11]);
    network.ports[1].accept(passive, Rep::default(), 0).unwrap();
    assert!(matches!(next_cm(&mut network), (0, _, IbCmEvent::Reply(..))));
}

#[test]
fn a_qp_that_connects_again_is_refused_and_ends_its_stale_connection() {
    let mut network = Network::perfect(2);
    let [_, passive] = connected(&mut network, 7);
    let again = network.ports[0].connect(address(1), request(7, 0), 0);
    assert!(matches!(next_cm(&mut network), (0, _, IbCmEvent::Disconnected)));
    assert_eq!(network.ports[1].state(passive), State::DreqSent);
    let (0, id, IbCmEvent::Rejected(rej)) = next_cm(&mut network) else { panic!() };
    assert_eq!((id, rej.reason), (again, reason::STALE_CONNECTION));
}

#[test]
fn a_requester_that_gives_up_is_found_by_its_guid() {
    let mut network = Network::perfect(2);
    let active = network.ports[0].connect(address(1), request(7, 0), 0);
    let (_, passive, _) = next_cm(&mut network);
    network.ports[0].destroy(network.now, active);
    let (1, id, IbCmEvent::Rejected(rej)) = next_cm(&mut network) else { panic!() };
    assert_eq!((id, rej.reason), (passive, reason::TIMEOUT));
}

#[test]
fn a_third_port_cannot_end_a_connection() {
    let mut network = Network::perfect(3);
    let [active, passive] = connected(&mut network, 7);
    network.ports[0].disconnect(network.now, active).unwrap();
    let dreq = network.ports[0].mads.poll_transmit(network.now).unwrap();
    network.ports[1].mads.handle_datagram(network.now, 1, address(2), &dreq.mad);
    assert!(network.poll(1).is_none());
    assert_eq!(network.ports[1].state(passive), State::Established);
}

#[test]
fn half_open_requests_are_bounded() {
    let mut port = Network::perfect(1).ports.remove(0);
    for number in 1..=MOST_HALF_OPEN as u32 + 5 {
        let body = Body::Req(Req { local_id: number, ..request(number, 0) });
        let mad = Message { tid: 0, modifier: 0, body }.emit();
        port.mads.handle_datagram(Time::ZERO, 1, address(1), &mad);
        assert_eq!(port.poll_event(Time::ZERO).is_some(), number as usize <= MOST_HALF_OPEN);
    }
    assert_eq!((port.ids(), port.mads.counters.unmatched), (MOST_HALF_OPEN, 5));
}

#[test]
fn malformed_mads_are_counted_and_dropped() {
    let mut network = Network::perfect(1);
    let good = Message { tid: 0, modifier: 0, body: Body::Req(request(7, 0)) }.emit();
    let with = |offset: usize, value| {
        let mut mad = good.to_vec();
        mad[offset] = value;
        mad
    };
    let (version, attribute, long) = (with(0, 2), with(17, 0x77), [&good[..], &[0]].concat());
    let bad = [
        (1, &good[..0]),
        (1, &good[..255]),
        (1, &long),
        (1, &version),
        (1, &attribute),
        (0, &good),
    ];
    for (qpn, mad) in bad {
        network.ports[0].mads.handle_datagram(Time::ZERO, qpn, address(1), mad);
    }
    assert!(network.next_event(Time::MAX).is_none() && network.sent.is_empty());
    assert_eq!(network.ports[0].mads.counters.malformed, 6);
}

#[test]
fn a_method_has_one_owner() {
    let mads = &mut Network::perfect(1).ports[0].mads;
    let claim = server().claim.unwrap();
    let claiming = |claim| Agent { claim: Some(claim), ..server() };
    let first = mads.register(server()).unwrap();
    assert_eq!(mads.register(server()), Err(RegisterError::Taken));
    assert!(mads.register(claiming(Claim { methods: 1 << method::SET, ..claim })).is_ok());
    assert_eq!(mads.register(claiming(Claim { class: 0x30, ..claim })), Err(RegisterError::Oui));
    let subnet = Claim { class: class::SUBNET, ..claim };
    assert_eq!(mads.register(claiming(subnet)), Err(RegisterError::WrongQp(1)));
    assert!(mads.register(Agent { qpn: 0, ..claiming(subnet) }).is_ok());
    mads.unregister(first);
    assert_ne!(mads.register(server()).unwrap(), first);
    assert_eq!(mads.send(first, ask(message(method::GET, 1, None), 0)), Err(SendError::NoAgent));
}

#[test]
fn a_get_that_nobody_serves_is_answered_and_reaches_its_agent_by_tid() {
    let mut network = Network::perfect(2);
    let mads = &mut network.ports[0].mads;
    let (_, asker) = (mads.register(client()), mads.register(client()).unwrap());
    let send = mads.send(asker, ask(message(method::GET, u64::MAX, None), 0)).unwrap();
    assert_eq!(
        mads.send(asker, ask(message(method::GET, u64::MAX, None), 0)),
        Err(SendError::Duplicate)
    );
    let MadEvent::Received { agent, message, request, .. } = next_mad(&mut network) else {
        panic!()
    };
    let header = Header::parse(&message).unwrap();
    assert_eq!((agent, request, header.tid), (asker, Some(send), asker.tid(u32::MAX)));
    assert_eq!(
        (header.method, header.status),
        (method::GET_RESPONSE, status::UNSUPPORTED_ATTRIBUTE)
    );
    let MadEvent::Completed(completion) = next_mad(&mut network) else { panic!() };
    assert_eq!(completion, Completion { agent, send, outcome: Outcome::Answered });
}

/// The order that once made Linux complete a MAD that it had freed.
#[test]
fn a_response_may_overtake_a_retry_that_is_still_queued() {
    let mut network = Network::perfect(2);
    let mads = &mut network.ports[0].mads;
    let agent = mads.register(client()).unwrap();
    let send = mads.send(agent, ask(message(method::GET, 1, None), 3)).unwrap();
    mads.poll_transmit(Time::ZERO).unwrap();
    let later = Duration::from_secs(1);
    mads.handle_timeout(later);
    mads.handle_datagram(later, 1, address(1), &message(method::GET_RESPONSE, agent.tid(1), None));
    mads.cancel(send);
    mads.unregister(agent);
    assert!(matches!(next_mad(&mut network), MadEvent::Received { .. }));
    assert!(matches!(
        next_mad(&mut network),
        MadEvent::Completed(Completion { outcome: Outcome::Answered, .. })
    ));
    assert!(network.next_event(Time::MAX).is_none());
    assert!(network.sent.is_empty());
}

#[test]
fn rmpp_has_the_lengths_and_windows_of_linux() {
    let mut network = Network::perfect(2);
    let sender = network.ports[0].mads.register(client()).unwrap();
    network.ports[1].mads.register(server()).unwrap();
    let outgoing = ask(message(method::GET, 1, Some(69 * 200 + 30)), 0);
    network.ports[0].mads.send(sender, Outgoing { timeout: Duration::ZERO, ..outgoing }).unwrap();
    assert!(matches!(next_mad(&mut network), MadEvent::Received { .. }));
    assert!(matches!(
        next_mad(&mut network),
        MadEvent::Completed(Completion { outcome: Outcome::Sent, .. })
    ));
    let from = |port| {
        let sent = network.sent.iter().filter(|(_, source, _)| *source == port);
        let headers = sent.map(|(.., datagram)| RmppHeader::of(&datagram.mad).unwrap());
        headers.map(|header| (header.segment, header.length_or_window)).collect::<Vec<_>>()
    };
    let data = from(0);
    assert_eq!([data[0], data[1], data[69]], [(1, 220 * 70 - 170), (2, 0), (70, 220 - 170)]);
    assert_eq!((data.len(), from(1)), (70, vec![(1, 65), (65, 129), (70, 129)]));
}

#[test]
fn rmpp_gets_through_a_lossy_network() {
    let faults = Faults { loss: 0.02, duplication: 0.1, ..Faults::default() };
    let mut network = Network::new(2, faults, fastrand::Rng::with_seed(1));
    let sender = network.ports[0].mads.register(client()).unwrap();
    network.ports[1].mads.register(server()).unwrap();
    let sent = message(method::GET, 1, Some(100_000));
    network.ports[0].mads.send(sender, ask(sent.clone(), 10)).unwrap();
    let MadEvent::Received { message, .. } = next_mad(&mut network) else { panic!() };
    assert_eq!(message[RmppHeader::END..], sent[RmppHeader::END..]);
    assert!(network.ports[0].mads.counters.retried > 0);
}

#[test]
fn a_transfer_that_stalls_is_aborted_after_forty_seconds() {
    let mut network = Network::perfect(2);
    let sender = network.ports[0].mads.register(client()).unwrap();
    network.ports[1].mads.register(server()).unwrap();
    let send =
        network.ports[0].mads.send(sender, ask(message(method::GET, 1, Some(999)), 0)).unwrap();
    network.transmit(0);
    network.ports[0].mads.cancel(send);
    while network.next_event(Time::MAX).is_some() {}
    let (time, _, last) = network.sent.last().unwrap();
    let header = RmppHeader::of(&last.mad).unwrap();
    assert_eq!(
        (time.as_secs(), header.kind, header.status),
        (40, RmppHeader::ABORT, rmpp_status::TOO_SLOW)
    );
    network.assert_empty();
}
