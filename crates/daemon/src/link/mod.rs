//! The packet link: to other hosts over RoCEv2, and within the fabric under a capture or faults.
//!
//! The daemon does all of its work. Packets are gathered during a turn of the event loop, and
//! leave at its end.

mod capture;
mod connection;
mod faults;
mod frames;
mod inbound;
mod interfaces;
mod pacing;
mod placement;

mod socket;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use rustix::event::epoll;
use softib_adapter::fabric::timestamp;
use softib_control::{Failure, Faults, PacketCounters};
use softib_transport::packets::{Burst, Time};
use softib_wire::Gid;
use softib_wire::mad::GSI_QPN;
use softib_wire::packet::Header;

pub use capture::Capture;
pub use connection::{Connection, Path, Postponed, ProgramEnd};
pub use frames::{Envelope, KeptPacket};
pub use inbound::{check_origin, origin_of};
pub use interfaces::Interface;
pub use placement::Stream;

use crate::clock::Clock;

use crate::handles::Qpn;
use crate::timers::{Timer, Timers};
use connection::Share;
use faults::Injector;
use frames::Frames;
use interfaces::Watch;
use pacing::Pacing;
use placement::Placement;
use socket::{Inbox, Socket};

/// What the event loop is told when a socket is readable.
pub const TOKEN: u64 = u64::MAX;
/// What it is told when a network interface has changed.
pub const INTERFACES_TOKEN: u64 = TOKEN - 1;
/// Packets for other hosts leave early once they are this many bytes, so that the receiver can start.
const EARLY_BYTES: usize = 60 << 10;

pub struct PacketLink {
    epoll: OwnedFd,
    sockets: BTreeMap<IpAddr, Socket>,
    /// Open while there are sockets, unless a sandbox forbids netlink.
    watch: Option<Watch>,
    pub capture: Option<Capture>,
    faults: Option<Injector>,
    /// What the fabric started with, and programs that join must agree to.
    pub agreed_faults: Option<Faults>,
    /// Own addresses that are cut off from another host, or from all.
    pub barred: Vec<(Gid, Option<Gid>)>,
    pub counters: PacketCounters,
    local: Frames,
    remote: Frames,
    /// What is under way to each other host.
    shares: FxHashMap<Gid, Share>,
    pacing: Pacing,
    /// The QPs that have got a packet since they last answered.
    touched: Vec<Qpn>,
    pub placement: Placement,

    inbox: Option<Inbox>,
    clock: Clock,
    origin: Instant,
}

impl PacketLink {
    pub fn new(epoll: OwnedFd, clock: Clock) -> Self {
        Self {
            epoll,
            sockets: BTreeMap::new(),
            watch: None,
            capture: None,
            faults: None,
            agreed_faults: None,
            barred: Vec::new(),
            counters: PacketCounters::default(),
            local: Frames::default(),
            remote: Frames::default(),
            shares: FxHashMap::default(),
            pacing: Pacing::default(),
            touched: Vec::new(),
            placement: Placement::default(),

            inbox: None,
            origin: clock.read() - Duration::from_nanos(timestamp()),
            clock,
        }
    }

    /// The time as the transport counts it: on the adapter's clock, which every process has.
    pub fn now(&self) -> Time {
        self.clock.read() - self.origin
    }

    /// Has the QP looked at before the end of this turn.
    pub fn touch(&mut self, qpn: Qpn) {
        if self.touched.last() != Some(&qpn) {
            self.touched.push(qpn);
        }
    }

    /// Takes the QPs that have been touched, each once.
    pub fn take_touched(&mut self) -> Vec<Qpn> {
        let mut touched = std::mem::take(&mut self.touched);
        touched.sort_unstable();
        touched.dedup();
        touched
    }

    /// Whether traffic within the fabric takes this link too.
    pub fn carries_all(&self) -> bool {
        self.capture.is_some() || self.faults.is_some()
    }

    pub fn faults(&self) -> Option<Faults> {
        self.faults.as_ref().map(|injector| injector.faults)
    }

    pub fn set_faults(&mut self, faults: Option<Faults>) {
        (self.agreed_faults, self.faults) = (faults, faults.map(Injector::new));
    }

    /// `None` goes back to the agreed ones.
    pub fn change_faults(&mut self, faults: Option<Faults>) {
        self.faults = faults.or(self.agreed_faults).map(Injector::new);
    }

    fn bars(&self, envelope: &Envelope) -> bool {
        let ends = [envelope.source.ip_gid, envelope.destination.global.map(|route| route.dgid)];
        let is_between = |(own, host): &(Gid, Option<Gid>)| {
            ends.contains(&Some(*own)) && (host.is_none() || ends.contains(host))
        };
        !envelope.is_local && self.barred.iter().any(is_between)
    }

    /// Those of nodes, and of multicast groups.
    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.sockets.keys().copied()
    }

    fn add(&mut self, address: IpAddr, socket: Socket) -> Result<(), Failure> {
        epoll::add(
            &self.epoll,
            &socket.fd,
            epoll::EventData::new_u64(TOKEN),
            epoll::EventFlags::IN,
        )?;
        self.sockets.insert(address, socket);
        Ok(())
    }

    /// Receives what other hosts send to `group` through the interface that has the address `own`.
    pub fn join(&mut self, group: IpAddr, own: IpAddr, interface: u32) -> Result<(), Failure> {
        if let Some(socket) = self.sockets.get(&group) {
            return socket.join(own, interface);
        }
        let Some(socket) = Socket::bind(group, interface)? else { return Ok(()) };
        socket.join(own, interface)?;
        self.add(group, socket)
    }

    /// False if the machine does not have the address, which then serves within the fabric alone.
    pub fn open(&mut self, address: IpAddr) -> Result<bool, Failure> {
        if !self.sockets.contains_key(&address) {
            let Some(socket) = Socket::bind(address, 0)? else { return Ok(false) };
            self.add(address, socket)?;
            ask_for_short_slices();
            if self.watch.is_none()
                && let Ok(watch) = Watch::open()
            {
                let (token, flags) = (
                    epoll::EventData::new_u64(INTERFACES_TOKEN),
                    epoll::EventFlags::IN | epoll::EventFlags::ET,
                );
                epoll::add(&self.epoll, &watch.0, token, flags)?;
                self.watch = Some(watch);
            }
        }
        Ok(true)
    }

    pub fn close(&mut self, address: IpAddr) {
        self.send_remote();
        self.sockets.remove(&address);
        self.pacing.forget(address);
        self.watch.take_if(|_| self.sockets.is_empty());
    }

    pub fn send(&mut self, envelope: &Envelope, header: Header, payload: &[u8]) {
        if envelope.is_local && envelope.is_for_all_hosts() {
            self.send(&Envelope { is_local: false, ..*envelope }, header, payload);
            if !self.carries_all() {
                return;
            }
        }
        if self.bars(envelope) {
            self.counters.injected_drops += 1;
            return;
        }
        self.counters.sent += 1;
        // The CM repeats what is lost.
        if !header.service.is_reliable()
            && header.dest_qpn != GSI_QPN
            && let Some(ends) = envelope.hosts()
        {
            self.pacing.note_sent(ends);
        }
        let frames = if envelope.is_local { &mut self.local } else { &mut self.remote };
        frames.emit(envelope, header, payload);
        if let Some(injector) = &mut self.faults {
            injector.tamper_with_last(self.clock.read(), frames, &mut self.counters);
        }
    }

    pub fn send_burst(&mut self, envelope: &Envelope, burst: Burst, bytes: &[u8]) {
        for (header, part) in burst.packets() {
            self.send(envelope, header, &bytes[part]);
        }
        if self.remote.bytes.len() >= EARLY_BYTES {
            self.send_remote();
        }
    }

    /// How many packets a UC or UD QP may send now. If none, it is visited when that changes.
    pub fn pace(&mut self, timers: &mut Timers, envelope: &Envelope) -> u32 {
        let Some(ends) = envelope.hosts() else { return u32::MAX };
        if self.bars(envelope) {
            return u32::MAX;
        }
        let allowance = self.pacing.allowance(self.clock.read(), ends, envelope.source_qpn);
        if allowance == 0 {
            timers.set(Timer::Sends(envelope.source_qpn), pacing::PATIENCE);
        }
        allowance
    }

    /// Sends the packets that are for other hosts.
    pub fn send_remote(&mut self) {
        if let Some(capture) = &mut self.capture {
            capture.record_all(&self.remote);
        }
        let Frames { bytes, list } = &mut self.remote;
        for run in list.chunk_by(|(one, _), (other, _)| one.source.ip_gid == other.source.ip_gid) {
            let socket = run[0].0.source.ip_gid.and_then(|gid| self.sockets.get_mut(&gid.to_ip()));
            // Segments get IPv4 IDs, which the capture would not have.
            let unsent = socket.map(|socket| socket.send(run, bytes, self.capture.is_none()));
            self.counters.unsent += unsent.unwrap_or(run.len()) as u64;
        }
        self.remote.clear();
        while self.pacing.may_have_marks()
            && let Some(((own, host), mark)) = self.pacing.poll_mark(self.clock.read())
        {
            self.sockets.get(&own).inspect(|socket| socket.send_mark(host, mark));
        }
    }

    /// Echoes the marks that have come, and gives the QPs that the echoes let go on.
    pub fn answer_marks(&mut self) -> Vec<Qpn> {
        for (ends, mark) in self.inbox.iter_mut().flat_map(|inbox| inbox.marks.drain(..)) {
            if let Some(socket) = self.sockets.get(&ends.0)
                && let Some(echo) =
                    self.pacing.handle(self.clock.read(), ends, mark, socket.capacity)
            {
                socket.send_mark(ends.1, echo);
            }
        }
        std::mem::take(&mut self.pacing.released)
    }

    /// Sends what is due to other hosts. True if local packets or touched QPs are left.
    pub fn flush(&mut self, timers: &mut Timers) -> bool {
        if let Some(injector) = &mut self.faults
            && let Some(due) =
                injector.release(self.clock.read(), &mut self.local, &mut self.remote)
        {
            timers.set_at(Timer::Packets, due);
        }
        self.send_remote();
        !self.local.list.is_empty() || !self.touched.is_empty()
    }
}

/// From Linux 6.12, a thread with a shorter slice takes the processor from a polling one when it wakes.
fn ask_for_short_slices() {
    const SLICE: Duration = Duration::from_micros(100);
    let size = size_of::<libc::sched_attr>();
    // SAFETY: zeroes are attributes, and the kernel reads and writes no more than their size.
    unsafe {
        let mut attributes: libc::sched_attr = std::mem::zeroed();
        if libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attributes, size, 0) == 0
            && attributes.sched_policy == libc::SCHED_OTHER as u32
        {
            attributes.sched_runtime = SLICE.as_nanos() as u64;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0);
        }
    }
}
