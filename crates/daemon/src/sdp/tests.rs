use std::net::{TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::time::Duration;

use rustix::net::{AddressFamily, SocketFlags, SocketType};
use softib_adapter::fabric::Fabric;
use softib_control::{SdpMessage, SdpProcess, SdpSocket};
use softib_sdp_link::{EndPage, Ledger, LinkMemory};
use softib_shm::Arena;

use super::watching::IDLE_CHARGE;
use super::*;
use crate::allocation::QpNumbers;
use crate::management::Managers;
use crate::ports::Subnet;
use crate::timers::{Timer, Timers};

const RUN: u64 = 9;
const SERIAL: u64 = 5;

/// SDP with one process, on a clock that stands still.
struct Bench {
    sdp: Sdp,
    fabric: &'static Fabric,
    timers: Timers,
    channel: Option<OwnedFd>,
}

impl Bench {
    fn new() -> Self {
        let mut sdp = Sdp::new(Chance::with_seed(1)).unwrap();
        let (family, _) = sdp.attach(0, "a".into(), "softib0".into()).unwrap();
        let (own, theirs) = rustix::net::socketpair(
            AddressFamily::UNIX,
            SocketType::SEQPACKET,
            SocketFlags::CLOEXEC,
            None,
        )
        .unwrap();
        let ledger = Sealed::<Ledger>::create_file(c"ledger").unwrap();
        let waker = waker::unix_socket(SocketType::DGRAM).unwrap();
        sdp.join(&family, SdpProcess { run: RUN }, vec![theirs, ledger, waker]).unwrap();
        let fabric = Fabric::map(Arena::create_file().unwrap()).unwrap();
        Self { sdp, fabric, timers: Timers::new(softib_shm::clock::now()), channel: Some(own) }
    }

    fn serve(&mut self) -> Vec<Event> {
        self.with_view(Sdp::serve)
    }

    fn with_view(&mut self, act: impl FnOnce(&mut Sdp, &mut View)) -> Vec<Event> {
        let mut view = View {
            fabric: self.fabric,
            subnet: &mut Subnet::with_nodes(&["a"]),
            managers: &mut Managers::new(self.timers.now(), Chance::with_seed(2)),
            timers: &mut self.timers,
            link: &mut PacketLink::new(
                epoll::create(epoll::CreateFlags::CLOEXEC).unwrap(),
                crate::clock::Clock::default(),
            ),
            qp_numbers: &mut QpNumbers::default(),
            live_qps: 0,
            events: Vec::new(),
        };
        act(&mut self.sdp, &mut view);
        view.events
    }

    fn say(&mut self, message: SdpMessage, files: &[OwnedFd]) {
        let files: Vec<_> = files.iter().map(AsFd::as_fd).collect();
        softib_control::send_now(self.channel.as_ref().unwrap(), &message, &files).unwrap();
        self.serve();
    }

    /// Gives the daemon a link, whose end is the first of the page.
    fn link(&mut self) -> Sealed<EndPage> {
        self.link_with_files().0
    }

    /// The same, and gives the files of the page and of the link too.
    fn link_with_files(&mut self) -> (Sealed<EndPage>, [OwnedFd; 2]) {
        let file = Sealed::<EndPage>::create_file(c"page").unwrap();
        let page = Sealed::<EndPage>::map(&file).unwrap();
        page.ends[0].serial.store(SERIAL, Relaxed);
        let socket = SdpSocket {
            index: 0,
            cookie: 1,
            inode: 1,
            addresses: ["127.0.0.1:1", "127.0.0.1:2"].map(|address| address.parse().unwrap()),
            is_passive: false,
            is_shared: false,
            bridge: None,
        };
        let memory = Sealed::<LinkMemory>::create_file(c"link").unwrap();
        let files = [file, memory];
        self.say(SdpMessage::Linked(SERIAL, socket), &files);
        (page, files)
    }
}

#[test]
fn a_link_is_charged_for_until_its_end_lets_go() {
    let mut bench = Bench::new();
    let page = bench.link();
    assert!(bench.sdp.has_sockets());
    assert_eq!(bench.sdp.links.board.memory_in_use.load(Relaxed), IDLE_CHARGE);
    page.ends[0].serial.store(0, Relaxed);
    bench.say(SdpMessage::Released(SERIAL), &[]);
    assert!(!bench.sdp.has_sockets());
    assert_eq!(bench.sdp.links.board.memory_in_use.load(Relaxed), 0);
}

#[test]
fn a_recall_that_finds_the_end_locked_is_tried_again_by_a_timer() {
    let mut bench = Bench::new();
    let page = bench.link();
    assert_eq!(bench.timers.next(), None);
    let _locked = page.ends[0].recall_lock.try_lock().unwrap();
    // A loan without its socket is a reason to leave.
    bench.say(SdpMessage::Lend(SERIAL), &[]);
    let now = bench.timers.now();
    assert_eq!(bench.timers.pop_due(now), None);
    let later = now + Duration::from_millis(2);
    assert_eq!(bench.timers.pop_due(later), Some(Timer::SdpLink(LinkSerial(SERIAL))));
}

#[test]
fn a_process_that_ends_hands_its_traffic_to_its_run() {
    let mut bench = Bench::new();
    assert_eq!(bench.sdp.traffic_of(RUN).count(), 1);
    bench.channel = None;
    assert!(matches!(bench.serve()[..], [Event::Traffic(RUN, _)]));
    assert_eq!(bench.sdp.traffic_of(RUN).count(), 0);
}

#[test]
fn a_lingering_socket_is_closed_before_its_process_hears_that_the_loan_has_ended() {
    let mut bench = Bench::new();
    let page = bench.link();
    let loan = &page.ends[0].loan;
    let socket = rustix::net::socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
    rustix::net::sockopt::set_socket_linger(&socket, Some(Duration::from_secs(5))).unwrap();
    bench.sdp.links.kept.get_mut(&LinkSerial(SERIAL)).unwrap().lent = Some(socket);
    loan.store(SERIAL, Relaxed);
    let unhandled =
        |bench: &Bench| bench.sdp.links.processes.values().next().unwrap().ledger.unhandled(2);

    bench.say(SdpMessage::Reclaim(SERIAL), &[]);
    // A writer must not count on it, and a closer must wait for it.
    assert!(![0, SERIAL].contains(&loan.load(Relaxed)));
    assert_eq!(unhandled(&bench), 1);

    let later = bench.timers.now() + Duration::from_millis(1);
    bench.timers.advance(later);
    assert_eq!(bench.timers.pop_due(later), Some(Timer::SdpReturns));
    bench.sdp.links.returns.advance(&mut bench.timers, &bench.sdp.links.processes);
    assert_eq!(loan.load(Relaxed), 0);
    assert_eq!(unhandled(&bench), 0);
}

#[test]
fn a_link_with_garbage_in_it_is_let_go_after_its_last_holder() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut bench = Bench::new();
    for seed in 0..300 {
        let (page, files) = bench.link_with_files();
        let socket = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let _peer = listener.accept().unwrap();
        bench.sdp.links.kept.get_mut(&LinkSerial(SERIAL)).unwrap().lent = Some(socket.into());
        let mut random = fastrand::Rng::with_seed(seed);
        for (file, length) in files.iter().zip([size_of_val(&page.ends[0]), 4096]) {
            for offset in (0..length as u64).step_by(4) {
                let word = match random.u8(..4) {
                    0 => random.u32(..),
                    1 => random.u32(..8),
                    _ => continue,
                };
                rustix::io::pwrite(file, &word.to_ne_bytes(), offset).unwrap();
            }
        }
        page.ends[0].serial.store(SERIAL, Relaxed);
        bench.say(SdpMessage::Released(SERIAL), &[]);
        for _ in 0..40 {
            if !bench.sdp.has_sockets() {
                break;
            }
            bench.timers.advance(bench.timers.now() + Duration::from_millis(50));
            bench.with_view(Sdp::make_round);
        }
        assert!(!bench.sdp.has_sockets(), "seed {seed}");
    }
}
