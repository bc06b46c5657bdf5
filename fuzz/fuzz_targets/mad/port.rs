//! Feeds datagrams to a port that has a connection under way, an RMPP request in flight and an
//! RMPP server. Nothing may panic, what parses must survive a round trip, and nothing may be left
//! once the timers have run out.

use std::time::Duration;

use softib_management::cm::{CommId, IbCmEvent};
use softib_management::mad::{Address, Agent, Claim, Outgoing, PortAddress};
use softib_management::{Event, Manager, Time};
use softib_wire::IpHeader;
use softib_wire::cm::{Message, Rep, Req};
use softib_wire::mad::{Header, MAD_LENGTH, RmppHeader, class, method};

const PEER: Address = Address { port: PortAddress::Lid(2), qpn: 1 };

/// A consumer that says yes to everything.
fn run(port: &mut Manager, now: Time, ids: &mut Vec<CommId>) {
    loop {
        match port.poll_event(now) {
            Some(Event::Cm(id, event)) => {
                ids.push(id);
                let _ = match event {
                    IbCmEvent::Request(req, _) => {
                        let _ = IpHeader::parse(&req.private_data.0).map(|header| header.ends());
                        port.accept(id, Rep::default(), 0)
                    }
                    IbCmEvent::Reply(..) => port.establish(now, id),
                    _ => Ok(()),
                };
            }
            Some(Event::Mad(_)) => {}
            None if port.mads.poll_transmit(now).is_some() => {}
            None => return,
        }
    }
}

fn busy_port() -> (Manager, CommId) {
    let mut port = Manager::new(1, 0);
    let class = class::SUBNET_ADMINISTRATION;
    let claim = Claim { class, class_version: 2, oui: None, methods: 1 << method::GET };
    let agent = port.mads.register(Agent { qpn: 1, claim: Some(claim), rmpp: true }).unwrap();
    let header = Header { base_version: 1, class, method: method::GET, ..Header::default() };
    let rmpp = RmppHeader { active: true, ..RmppHeader::default() };
    let message = [&header.emit()[..], &rmpp.emit(), &[0; 600]].concat();
    let timeout = Duration::from_secs(1);
    port.mads.send(agent, Outgoing { to: PEER, message, timeout, retries: 2 }).unwrap();
    let id = port.connect(PEER, Req { remote_response_timeout: 20, ..Req::default() }, 0);
    (port, id)
}

pub fn check(data: &[u8]) {
    let (mut port, id) = busy_port();
    let (mut now, mut ids, mut rest) = (Time::ZERO, vec![id], data);
    run(&mut port, now, &mut ids);
    // Each step is a control byte, a length, and that much of a datagram's front.
    while let [control, length, tail @ ..] = rest {
        let front;
        (front, rest) = tail.split_at(tail.len().min((*length).into()));
        let mut mad = front.to_vec();
        if control & 1 == 0 {
            mad.resize(MAD_LENGTH, 0);
        }
        // Few mutations would get past the four bytes that make a MAD the CM's.
        if control & 0xf8 == 0x08 && mad.len() >= Header::LENGTH {
            mad[..4].copy_from_slice(&[1, class::CM, 2, method::SEND]);
        }
        if let Some(message) = Message::parse(&mad) {
            assert_eq!(Message::parse(&message.emit()), Some(message));
        }
        port.mads.handle_datagram(now, u32::from(control & 2 == 0), PEER, &mad);
        if control & 4 != 0 {
            let _ = port.disconnect(now, ids[ids.len() - 1]);
        }
        now += Duration::from_millis(u64::from(control >> 3) * 200);
        port.handle_timeout(now);
        run(&mut port, now, &mut ids);
    }

    ids.drain(..).for_each(|id| port.destroy(now, id));
    run(&mut port, now, &mut ids);
    while let Some(deadline) = port.next_deadline() {
        port.handle_timeout(deadline);
        run(&mut port, deadline, &mut ids);
    }
    assert!(port.is_empty());
}
