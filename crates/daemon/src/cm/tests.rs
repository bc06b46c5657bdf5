use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use softib_control::{ConnParam, Place};
use softib_management::mad::Address;
use softib_wire::mad::GSI_QPN;
use softib_wire::{Endpoint, Host, PortSpace};

use super::*;
use crate::management::{Event, address_of};
use crate::members::Member;

const MEMBER: MemberId = MemberId(1);

/// rdma_cm on one adapter whose MADs come back to it, with a clock that stands still.
struct Bench {
    cm: Cm,
    now: Instant,
    members: Members,
    subnet: Subnet,
    managers: Managers,
    timers: Timers,
    channel: u32,
    events: OwnedFd,
    _home: tempfile::TempDir,
}

fn place(port: u16) -> Place {
    Place {
        endpoint: Endpoint { host: Host::Ip(IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1))), port },
        is_local: true,
    }
}

impl Bench {
    fn new() -> Self {
        let home = tempfile::tempdir().unwrap();
        let subnet = Subnet::with_nodes(&["a"]);
        let member = Member::pretend(MEMBER, "a", subnet.named("a", "softib0").unwrap());
        let mut cm = Cm::new(home.path(), Recorder::default(), Chance::with_seed(2)).unwrap();
        let (ChannelId(channel), events) = cm.ids.create_channel(MEMBER).unwrap();
        let now = softib_shm::clock::now();
        Self {
            cm,
            now,
            members: Members::from_iter([(MEMBER, member)]),
            subnet,
            managers: Managers::new(now, Chance::with_seed(1)),
            timers: Timers::new(now),
            channel,
            events,
            _home: home,
        }
    }

    fn lend<T>(&mut self, act: impl FnOnce(&mut Cm, &mut View) -> T) -> T {
        let mut view = View {
            now: self.now,
            members: &self.members,
            subnet: &mut self.subnet,
            managers: &mut self.managers,
            timers: &mut self.timers,
        };
        act(&mut self.cm, &mut view)
    }

    fn call(&mut self, number: u32, request: IdRequest) -> Result<Reply, Failure> {
        let handle = IdHandle::of_member(MEMBER, number);
        let new = NewId { channel: self.channel, space: PortSpace::Tcp, qp_type: QpType::Rc };
        self.cm.open_id(MEMBER, handle, Some(new))?;
        self.lend(|cm, view| cm.handle_request(view, handle, request))
    }

    fn connect(&mut self, number: u32, port: u16) {
        self.call(number, IdRequest::ResolveAddress { source: None, destination: place(port) })
            .unwrap();
        self.call(number, IdRequest::ResolveRoute(None)).unwrap();
        assert_eq!(self.events(), [CmEventKind::AddressResolved, CmEventKind::RouteResolved]);
        let conn_param = ConnParam { qpn: 0x100, ..ConnParam::default() };
        self.lend(|cm, view| cm.connect(view, IdHandle::of_member(MEMBER, number), &conn_param))
            .unwrap();
    }

    /// Carries the MADs, and reads the channel.
    fn events(&mut self) -> Vec<CmEventKind> {
        while self.managers.is_busy() {
            match self.managers.poll(self.now, &mut self.subnet) {
                Some((adapter, Event::Cm(comm, event))) => {
                    self.lend(|cm, view| cm.handle_event(view, adapter, comm, event));
                }
                Some((adapter, Event::Transmit(datagram))) => {
                    let from =
                        Address { port: address_of(&self.subnet.port(adapter)), qpn: GSI_QPN };
                    self.managers.handle_mad(
                        self.now,
                        &self.subnet,
                        from,
                        (adapter, GSI_QPN),
                        &datagram.mad,
                    );
                }
                _ => {}
            }
        }
        let mut kinds = Vec::new();
        while rustix::io::ioctl_fionread(&self.events).unwrap() > 0 {
            let mut record = [0; CmEvent::LENGTH];
            rustix::io::read(&self.events, &mut record).unwrap();
            kinds.push(CmEvent::decode(&record).unwrap().kind);
        }
        kinds
    }
}

#[test]
fn a_port_is_free_again_once_its_id_is_destroyed() {
    let mut bench = Bench::new();
    bench.call(1, IdRequest::Bind(place(7))).unwrap();
    assert_eq!(bench.call(2, IdRequest::Bind(place(7))).err().unwrap().errno, libc::EADDRINUSE);
    bench.call(1, IdRequest::Destroy).unwrap();
    bench.call(2, IdRequest::Bind(place(7))).unwrap();
}

#[test]
fn a_request_for_an_unbound_port_is_rejected_at_once() {
    let mut bench = Bench::new();
    bench.connect(1, 7);
    assert_eq!(bench.events(), [CmEventKind::Rejected]);
}

#[test]
fn a_request_waits_for_a_bound_id_to_listen() {
    let mut bench = Bench::new();
    bench.call(1, IdRequest::Bind(place(7))).unwrap();
    bench.connect(2, 7);
    assert_eq!(bench.events(), []);
    bench.call(1, IdRequest::Listen { interfaces: Vec::new() }).unwrap();
    assert_eq!(bench.events(), [CmEventKind::ConnectRequest]);
}

#[test]
fn a_request_waits_for_one_second_and_no_longer() {
    let mut bench = Bench::new();
    bench.call(1, IdRequest::Bind(place(7))).unwrap();
    bench.connect(2, 7);
    assert_eq!(bench.events(), []);
    bench.now += Duration::from_millis(999);
    bench.lend(Cm::expire_early_requests);
    assert_eq!(bench.events(), []);
    bench.now += Duration::from_millis(1);
    bench.lend(Cm::expire_early_requests);
    assert_eq!(bench.events(), [CmEventKind::Rejected]);
}
