//! The daemon's parts, and the bells and timers that set them going.

mod calls;
mod joining;
mod membership;
mod objects;
mod pending;
mod qps;
mod status;
#[cfg(test)]
mod tests;
mod trim;

use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use softib_adapter::fabric::{Bell, MEMBER_INDEX_BITS};

pub use pending::{Pending, Progress};

use crate::allocation::Indices;
use crate::arrivals::{Arrivals, Thaw};
use crate::checking::Observer;
use crate::clock::{Chance, Clock};
use crate::cm::Cm;
use crate::completions::Completions;
use crate::deferred::{Deferred, Landing, TURN};
use crate::endpoints::Endpoints;
use crate::failures::Failures;
use crate::faults::InjectedFaults;
use crate::handles::ReceiveQueueId;
use crate::link::PacketLink;
use crate::management::{MadPorts, Managers, Switch};
use crate::netlink::Netlink;
use crate::objects::Objects;
use crate::ports::Subnet;
use crate::recorder::Recorder;
use crate::sdp::Sdp;
use crate::timers::{Timer, Timers};

const BACKLOG_PERIOD: Duration = Duration::from_millis(50);

pub struct Registry {
    pub home: PathBuf,

    pub clock: Clock,
    chance: Chance,
    pub timers: Timers,
    pub subnet: Subnet,
    pub managers: Managers,
    pub switch: Switch,
    pub mad_ports: MadPorts,
    netlink: Netlink,
    pub link: PacketLink,
    pub cm: Cm,
    pub sdp: Sdp,
    pub kept_up: bool,

    pub faults: InjectedFaults,
    pub objects: Objects,
    /// For each `--require-traffic` run, the traffic of its QPs that are gone.
    pub runs: membership::Runs,
    member_indices: Indices,
    landing: Landing,
    thaw: Thaw,
    /// The most objects that there have been since the last trim.
    most_objects: usize,
}

impl Registry {
    /// `epoll` is the event loop's.
    pub fn new(home: &Path, epoll: OwnedFd, clock: Clock, chance: Chance) -> io::Result<Self> {
        let recorder = Recorder::new(clock.clone());
        let now = clock.read();
        Ok(Self {
            home: home.to_owned(),

            timers: Timers::new(now),

            subnet: Subnet::new(home),
            managers: Managers::new(now, chance.clone()),
            switch: Switch::default(),
            mad_ports: MadPorts::new(epoll.try_clone()?),
            netlink: Netlink::new(&epoll)?,
            link: PacketLink::new(epoll, clock.clone()),
            cm: Cm::new(home, recorder.clone(), chance.clone())?,
            faults: InjectedFaults::new(recorder.clone()),
            objects: Objects::new(home, recorder, clock.clone())?,
            sdp: Sdp::new(chance.clone())?,
            clock,
            chance,
            kept_up: false,

            runs: FxHashMap::default(),
            member_indices: Indices::new("processes", 1..1 << MEMBER_INDEX_BITS),
            landing: Landing::default(),
            thaw: Thaw::default(),

            most_objects: 0,
        })
    }

    pub(crate) fn completions(&mut self) -> Completions<'_> {
        let Self { objects, subnet, timers, .. } = self;
        Completions { objects, subnet, timers }
    }

    pub(crate) fn failures(&mut self) -> Failures<'_> {
        let Self { objects, subnet, timers, link, .. } = self;
        Failures { objects, subnet, timers, link }
    }

    pub(crate) fn endpoints(&mut self) -> Endpoints<'_> {
        let Self { objects, subnet, timers, link, .. } = self;
        Endpoints { objects, subnet, timers, link }
    }

    pub(crate) fn deferred(&mut self) -> Deferred<'_> {
        let Self { objects, subnet, timers, link, managers, clock, .. } = self;
        Deferred { objects, subnet, timers, link, managers, clock }
    }

    pub(crate) fn arrivals(&mut self) -> Arrivals<'_> {
        let Self { objects, subnet, timers, link, managers, thaw, .. } = self;
        Arrivals { objects, subnet, timers, link, managers, thaw }
    }

    /// Reads the clock. All parts go by that time until the next reading.
    pub fn read_clock(&mut self) -> Instant {
        let now = self.clock.read();
        self.timers.advance(now);
        now
    }

    /// When [`Self::run_timers`] next has work.
    pub fn next_deadline(&self) -> Option<Instant> {
        self.timers.next()
    }

    /// The eventfd that members write to when they have rung a bell.
    pub fn doorbell(&self) -> &OwnedFd {
        self.objects.doorbell()
    }

    pub fn answer_bells(&mut self) {
        for bell in self.objects.fabric.take_bells() {
            match bell {
                Bell::Sends(index) => {
                    if let Some(qpn) = self.objects.qps.number_at(index) {
                        self.visit(qpn);
                    }
                }
                Bell::Receives(id) => self.deferred().receives_posted(ReceiveQueueId(id)),
                Bell::Staged(index) => {
                    if let Some(cq) = self.objects.cqs.handle_at(index) {
                        let stages = self.objects.stages();
                        self.landing.watch(&stages, &mut self.timers, cq);
                    }
                }
                Bell::Land(index) => {
                    if let Some(cq) = self.objects.cqs.handle_at(index) {
                        self.objects.stages().settle(cq);
                    }
                }
                Bell::EventUnsent(index) => self.completions().watch_event(index, Duration::ZERO),
                // Long enough that a sender which merely lost its processor is not doubled.
                Bell::EventUnderway(index) => {
                    self.completions().watch_event(index, Duration::from_millis(100))
                }
            }
        }
    }

    fn land_payloads(&mut self) {
        let deadline = self.timers.now() + TURN;
        let stages = self.objects.stages();
        if let Some(delay) = self.landing.look(&stages, || self.clock.read() > deadline) {
            self.read_clock();
            self.timers.set(Timer::Landing, delay);
        }
    }

    pub fn run_timers(&mut self) {
        let now = self.read_clock();
        while let Some(timer) = self.timers.pop_due(now) {
            // What this one sets for at once is then left for the next turn.
            self.read_clock();
            match timer {
                Timer::Sends(qpn) => self.visit(qpn),
                Timer::Receives(id) => self.deferred().recheck_receives(id),
                Timer::Event(cq, ticket) => self.completions().send_overdue_event(cq, ticket),
                Timer::Landing => self.land_payloads(),
                Timer::Overrun(cq) => self.failures().fail_qps_of(cq),
                Timer::Backlog => self.objects.devices.fifos.flush_backlogs(),
                Timer::Manager(adapter) => {
                    self.managers.handle_timeout(now, adapter);
                    self.with_cm(Cm::expire_early_requests);
                }
                // Every turn sees to these.
                Timer::Packets | Timer::Calls => {}
                Timer::Routes => self.follow_all_routes(),
                Timer::Traps => self.send_traps(true),
                Timer::Share(host) => self.link.lapse_share(host),
                Timer::Sockets => self.close_idle_sockets(),
                Timer::Fault(id) => self.fault_timeout(id),
                Timer::InjectedCmEvent(handle) => self.cm.deliver_injected_event(handle),
                Timer::Reclaim => self.objects.reclaim(&mut self.subnet),
                Timer::SdpRound => self.with_sdp(Sdp::make_round),
                Timer::SdpKnocks => self.with_sdp(Sdp::answer_knocks),
                Timer::SdpLink(serial) => self.with_sdp(|sdp, view| sdp.tend(view, serial)),
                Timer::Trim => self.trim(),
            }
        }
        self.finish_turn();
    }

    /// Sends the packets that the turn has gathered, and plans the upkeep that it has made necessary.
    pub fn finish_turn(&mut self) {
        self.carry_packets();
        Observer::of(&self.objects).report_unmapped(None);
        self.plan_trim();
        if let Some(delay) = self.objects.store.poll_round(self.objects.qps.count()) {
            self.timers.set(Timer::Reclaim, delay);
        }
        if self.objects.devices.fifos.has_backlog() {
            self.timers.set(Timer::Backlog, BACKLOG_PERIOD);
        }
    }
}
