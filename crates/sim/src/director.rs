//! The course of one simulation.

use std::cell::{Cell, OnceCell, RefCell};
use std::path::Path;
use std::time::Duration;

use fastrand::Rng;

use crate::daemon::Daemon;
use crate::machine::{Effort, Machine};
use crate::model::Model;
use crate::plan::Plan;
use crate::process::{self, Objects};

/// Longer than a QP's retries take, and than any of the daemon's back-offs.
const REST: Duration = Duration::from_secs(1);
/// After so long, what has not happened counts as a hang.
const PATIENCE: Duration = Duration::from_secs(30);

/// The parts of a simulation, in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    Creating,
    Connecting,
    /// The processes act at random, and mishaps befall them. Then all but the daemon rest.
    Working,
    /// Those that live see all their requests through.
    Finishing,
    Closing,
    Over,
}

/// All that the threads of a simulation share.
pub struct World {
    pub plan: &'static Plan,
    pub machine: &'static Machine,
    pub daemon: &'static Daemon,
    pub model: RefCell<Model>,
    /// For each process.
    pub is_polling: Vec<Cell<bool>>,
    objects: Vec<OnceCell<Objects>>,
    ready_for: Vec<Cell<Phase>>,
    phase: Cell<Phase>,
}

/// What one seed has come to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Outcome {
    pub effort: Effort,
    pub requests: u64,
    pub has_loss: bool,
}

/// Runs a seed, and panics at the first fault. It leaks all that it makes, so it needs a process
/// of its own.
pub fn simulate(seed: u64, home: &Path, is_traced: bool) -> Outcome {
    let mut rng = Rng::with_seed(seed);
    let plan = &*Box::leak(Box::new(Plan::draw(&mut rng)));
    let machine = Machine::install(plan, rng.fork(), is_traced);
    machine.trace(format_args!("{plan:#?}"));
    let count = plan.processes.len();
    let world: &World = Box::leak(Box::new(World {
        plan,
        machine,
        daemon: Daemon::start(machine, home, count, seed),
        model: RefCell::new(Model::new(plan, machine)),
        is_polling: vec![Cell::new(false); count],
        objects: (0..count).map(|_| OnceCell::new()).collect(),
        ready_for: vec![Cell::new(Phase::Creating); count],
        phase: Cell::new(Phase::Creating),
    }));
    for index in 0..count {
        let rng = rng.fork();
        machine.spawn(Some(index), move || process::run(world, index, rng));
    }
    let effort = machine.run(machine.spawn(None, move || world.direct()));
    let requests = world.model.borrow().request_count() as u64;
    Outcome { effort, requests, has_loss: plan.packet_faults.is_some_and(|it| it.drop.0 > 0) }
}

impl World {
    pub fn phase(&self) -> Phase {
        self.phase.get()
    }

    pub fn publish(&self, process: usize, objects: Objects) -> &Objects {
        self.objects[process].get_or_init(|| objects)
    }

    pub fn objects(&self, process: usize) -> &Objects {
        self.objects[process].get().unwrap()
    }

    /// The number of the QP at this place in the plan.
    pub fn qpn(&self, qp: usize) -> u32 {
        let own = &self.objects(self.plan.qps[qp].process).qps;
        own.iter().find(|(index, _)| *index == qp).unwrap().1.number
    }

    /// Says that a process has no more need of the phases before this one.
    pub fn report(&self, process: usize, phase: Phase) {
        self.ready_for[process].set(phase);
    }

    pub fn await_phase(&self, process: usize, phase: Phase) {
        self.report(process, phase);
        self.machine.wait_until(Duration::MAX, || self.phase() >= phase);
    }

    fn await_processes(&self, phase: Phase) {
        let machine = self.machine;
        for (process, ready_for) in self.ready_for.iter().enumerate() {
            let is_ready = || {
                ready_for.get() >= phase || machine.is_dead(process) || machine.is_stopped(process)
            };
            assert!(
                machine.wait_until(PATIENCE, is_ready),
                "process {process} hangs before {phase:?}"
            );
        }
    }

    fn begin(&self, phase: Phase) {
        self.await_processes(phase);
        self.machine.trace(format_args!("{phase:?}"));
        self.phase.set(phase);
    }

    fn direct(&'static self) {
        let machine = self.machine;
        self.begin(Phase::Connecting);
        self.begin(Phase::Working);
        machine.unleash(self.plan.pace, move |process| self.bury(process));
        self.await_processes(Phase::Finishing);
        machine.spare_all();
        machine.sleep(REST);
        self.check_progress();

        machine.resume_all();
        self.begin(Phase::Finishing);
        self.await_processes(Phase::Closing);
        let owed = || self.model.borrow().owed_completion();
        if !machine.wait_until(PATIENCE, || owed().is_none()) {
            panic!("{} never completes, or never arrives", owed().unwrap());
        }
        self.begin(Phase::Closing);
        self.begin(Phase::Over);

        for process in self.living() {
            self.daemon.hang_up(process);
        }
        let is_idle = machine.wait_until(PATIENCE, || self.daemon.is_idle());
        assert!(is_idle, "the daemon never rests, though all processes have gone");
    }

    fn living(&self) -> impl Iterator<Item = usize> {
        (0..self.objects.len()).filter(|process| !self.machine.is_dead(*process))
    }

    /// Requests get through with no help from either program.
    fn check_progress(&self) {
        let mut can_send = Vec::new();
        let mut can_receive = Vec::new();
        for (process, is_polling) in self.is_polling.iter().enumerate() {
            // One that is stopped may hold its own QPs' leases, or be placing a payload.
            let is_stopped = self.machine.is_stopped(process);
            can_send.push(!is_stopped);
            can_receive.push(!(is_stopped && is_polling.get()));
        }
        let mut model = self.model.borrow_mut();
        model.expect_progress(&can_send, &can_receive);
        for process in self.living() {
            let objects = self.objects(process);
            model.look(process, &objects.slots);
            model.look_at_counter(process, objects.counter[0].get());
        }
    }

    /// Does what the kernel does for a process that was killed.
    fn bury(&'static self, process: usize) {
        self.model.borrow_mut().forget_process(process);
        self.machine.spawn(None, move || {
            self.machine.wait_until(Duration::MAX, || !self.machine.is_in_kernel(process));
            let page = self.objects(process).identity.cookie_address;
            // SAFETY: only the kernel reads that page, for others who copy by pid.
            unsafe { rustix::mm::munmap(page as _, 1) }.unwrap();
            self.machine.sleep(Duration::from_micros(100));
            self.daemon.hang_up(process);
        });
    }
}
