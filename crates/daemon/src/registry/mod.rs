//! Every object on the fabric. This is the truth; shared memory holds copies of it.

mod calls;
mod cqs;
mod devices;
mod joining;
mod membership;
mod meters;
mod multicast;
mod netlink;
mod qps;
mod reclaim;
mod regions;
mod srqs;
mod table;
mod trim;
mod windows;
mod xrc;

use std::collections::BTreeSet;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use rustix::event::EventfdFlags;
use softib_adapter::fabric::{
    Bell, Fabric, INDEX_BITS, KEY_INDEX_BITS, MEMBER_INDEX_BITS, MemberId,
};
use softib_shm::Arena;

pub use crate::answer::Answer;
pub use meters::add_completion;
pub use netlink::NETLINK_TOKEN;
pub use qps::Qp;
pub use reclaim::{Part, Retired};

use crate::allocation::{Heap, Indices, QpNumbers};
use crate::channels::Channels;
use crate::clock::{Chance, Clock};
use crate::cm::Cm;
use crate::deferred::{Waiters, WatchedCqs};
use crate::faults::InjectedFaults;
use crate::link::PacketLink;
use crate::management::{MadPorts, Managers, Switch};
use crate::members::Member;
use crate::ports::Subnet;
use crate::recorder::Recorder;
use crate::sdp::Sdp;
use crate::timers::{Timer, Timers};

pub use cqs::Cq;
pub use devices::Context;
pub use table::{Owner, Table};

const BACKLOG_PERIOD: Duration = Duration::from_millis(50);

pub struct Registry {
    pub fabric: &'static Fabric,
    pub home: PathBuf,
    pub doorbell: OwnedFd,
    pub heap: Heap,
    pub clock: Clock,
    chance: Chance,
    pub timers: Timers,
    pub channels: Channels,
    pub subnet: Subnet,
    pub managers: Managers,
    pub switch: Switch,
    pub mad_ports: MadPorts,
    netlink: netlink::Netlink,
    pub link: PacketLink,
    pub cm: Cm,
    pub sdp: Sdp,
    pub kept_up: bool,
    pub recorder: Recorder,
    pub faults: InjectedFaults,
    /// The members that run under `--check`.
    pub checked: BTreeSet<MemberId>,
    pub members: FxHashMap<MemberId, Member>,
    /// For each `--require-traffic` run, the traffic of its QPs that are gone.
    pub runs: membership::Runs,
    pub contexts: Table<devices::Context>,
    pub pds: Table<()>,
    pub completion_channels: Table<()>,
    /// Regions and windows go by the index in their key.
    pub regions: Table<regions::MemoryRegion>,
    pub windows: Table<windows::MemoryWindow>,
    pub cqs: Table<cqs::Cq>,
    pub srqs: Table<srqs::Srq>,
    pub qps: Table<Qp>,
    pub xrc: xrc::XrcDomains,
    /// From an index, as bells and claims have it, to the number.
    pub qp_numbers: FxHashMap<u32, u32>,
    pub meters: meters::Meters,
    /// For each receive queue, the QPs that the next post concerns.
    pub receive_waiters: FxHashMap<u32, Waiters>,
    pub watched_cqs: WatchedCqs,
    pub groups: multicast::Groups,
    /// Carries bytes from one member to another.
    pub bounce: Vec<u8>,
    last_handle: u32,
    member_indices: Indices,
    key_indices: Indices,
    cq_indices: Indices,
    pub qp_numbers_free: QpNumbers,
    srq_ids: Indices,
    staged_bytes: u64,
    /// The most objects that there have been since the last trim.
    most_objects: usize,
    graveyard: reclaim::Graveyard,
}

impl Registry {
    /// `epoll` is the event loop's.
    pub fn new(home: &Path, epoll: OwnedFd, clock: Clock, chance: Chance) -> io::Result<Self> {
        let file = Arena::create_file()
            .map_err(|error| io::Error::other(format!("cannot make its shared memory: {error}")))?;
        let fabric = Fabric::map(&file)?;
        let recorder = Recorder::new(clock.clone());
        let now = clock.read();
        Ok(Self {
            fabric,
            home: home.to_owned(),
            doorbell: rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
            heap: Heap::new(file, &fabric.arena, fabric.heap_start),
            timers: Timers::new(now),
            channels: Channels::new(home),
            subnet: Subnet::new(home),
            managers: Managers::new(now, chance.clone()),
            switch: Switch::default(),
            mad_ports: MadPorts::new(epoll.try_clone()?),
            netlink: netlink::Netlink::new(&epoll)?,
            link: PacketLink::new(epoll),
            cm: Cm::new(home, recorder.clone(), chance.clone())?,
            faults: InjectedFaults::new(recorder.clone()),
            recorder,
            checked: BTreeSet::new(),
            sdp: Sdp::new(chance.clone())?,
            clock,
            chance,
            kept_up: false,
            members: FxHashMap::default(),
            runs: FxHashMap::default(),
            contexts: Table::new("device"),
            pds: Table::new("PD"),
            completion_channels: Table::new("completion channel"),
            regions: Table::new("MR"),
            windows: Table::new("memory window"),
            cqs: Table::new("CQ"),
            srqs: Table::new("SRQ"),
            qps: Table::new("QP"),
            xrc: xrc::XrcDomains::default(),
            qp_numbers: FxHashMap::default(),
            meters: meters::Meters::new(fabric),
            receive_waiters: FxHashMap::default(),
            watched_cqs: WatchedCqs::default(),
            groups: multicast::Groups::default(),
            bounce: vec![0; 256 << 10],
            last_handle: 0,
            member_indices: Indices::new("processes", 1..1 << MEMBER_INDEX_BITS),
            // The lowest records are the members' own.
            key_indices: Indices::new(
                "memory regions and windows",
                1 << MEMBER_INDEX_BITS..1 << KEY_INDEX_BITS,
            ),
            cq_indices: Indices::new("CQs", 1..(1 << INDEX_BITS) - 1),
            qp_numbers_free: QpNumbers::default(),
            // A QP's own receive queue has the QP's index as its id.
            srq_ids: Indices::new("SRQs", 1 << INDEX_BITS..2 << INDEX_BITS),
            staged_bytes: 0,
            most_objects: 0,
            graveyard: reclaim::Graveyard::default(),
        })
    }

    /// For objects that have no record in shared memory.
    fn new_handle(&mut self) -> u32 {
        loop {
            self.last_handle = self.last_handle.wrapping_add(1);
            let handle = self.last_handle;
            let taken = self.contexts.get(handle).is_some()
                || self.pds.get(handle).is_some()
                || self.xrc.openings.get(handle).is_some()
                || self.completion_channels.get(handle).is_some();
            if !taken {
                return handle;
            }
        }
    }

    /// Reads the clock. All parts go by that time until the next reading.
    pub fn read_clock(&mut self) -> Instant {
        let now = self.clock.read();
        self.timers.advance(now);
        now
    }

    pub fn answer_bells(&mut self) {
        for bell in self.fabric.take_bells() {
            match bell {
                Bell::Sends(index) => {
                    self.qp_numbers.get(&index).copied().into_iter().for_each(|qpn| self.visit(qpn))
                }
                Bell::Receives(id) => self.receives_posted(id),
                Bell::Staged(index) => self.watch_stage(index),
                Bell::Land(index) => self.land_now(index),
                Bell::EventUnsent(index) => self.watch_event(index, Duration::ZERO),
                // Long enough that a sender which merely lost its processor is not doubled.
                Bell::EventUnderway(index) => self.watch_event(index, Duration::from_millis(100)),
            }
        }
    }

    pub fn run_timers(&mut self) {
        let now = self.read_clock();
        while let Some(timer) = self.timers.pop_due(now) {
            // What this one sets for at once is then left for the next turn.
            self.read_clock();
            match timer {
                Timer::Sends(qpn) => self.visit(qpn),
                Timer::Receives(id) => self.recheck_receives(id),
                Timer::Event(cq, ticket) => self.send_overdue_event(cq, ticket),
                Timer::Landing => self.land_payloads(),
                Timer::Overrun(cq) => self.fail_qps_of(cq),
                Timer::Backlog => self.channels.flush_backlogs(),
                Timer::Manager(adapter) => {
                    self.managers.handle_timeout(now, adapter);
                    self.with_cm(Cm::expire_early_requests);
                }
                Timer::Packets => {}
                Timer::Routes => self.follow_all_routes(),
                Timer::Traps => self.send_traps(true),
                Timer::Share(host) => self.link.lapse_share(host),
                Timer::Sockets => self.close_idle_sockets(),
                Timer::Fault(id) => self.fault_timeout(id),
                Timer::InjectedCmEvent(handle) => self.cm.deliver_injected_event(handle),
                Timer::Reclaim => self.reclaim(),
                Timer::SdpRound => self.with_sdp(Sdp::make_round),
                Timer::SdpKnocks => self.with_sdp(Sdp::answer_knocks),
                Timer::SdpLink(serial) => self.with_sdp(|sdp, view| sdp.tend(view, serial)),
                Timer::Trim => self.trim(),
            }
        }
        self.carry_packets();
        self.report_unmapped(None);
        self.plan_trim();
        if self.channels.has_backlog() {
            self.timers.set(Timer::Backlog, BACKLOG_PERIOD);
        }
    }
}
