//! The scheduler and the fake clock. Threads are coroutines, so a seed decides every switch.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::fmt;
use std::io::{Write, stdout};
use std::ptr;
use std::time::Duration;

use corosensei::{Coroutine, CoroutineResult, Yielder};
use fastrand::Rng;
use softib_shm::simulated::{self, Step};

use crate::plan::{Mishap, Pace, Plan, any_time};

const STEP_TIME: Duration = Duration::from_nanos(20);
const SPIN_TIME: Duration = Duration::from_nanos(200);
/// A seed takes about a thousandth of this, so one that gets here is going round in circles.
const MOST_STEPS: u64 = 300_000_000;

/// Names a thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ThreadId(usize);

struct Thread {
    /// `None` while it runs, and once it has ended.
    coroutine: Option<Coroutine<(), (), ()>>,
    /// `None` for the daemon and the director, which are neither stopped nor killed.
    process: Option<usize>,
    /// `Duration::MAX` while only [`Machine::wake`] can bring it back.
    sleeps_until: Duration,
    is_in_kernel: bool,
}

/// What has befallen a process, and what is yet to.
#[derive(Default)]
struct Fate {
    stores: u32,
    mishaps: VecDeque<(u32, Mishap)>,
    stopped_until: Duration,
    is_dead: bool,
}

/// How much a simulation has done. The same seed gives the same.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Effort {
    pub steps: u64,
    pub switches: u64,
    pub stops: u64,
    pub kills: u64,
}

/// A computer with as many processors as threads, each of which can stall at any step.
pub struct Machine {
    rng: RefCell<Rng>,
    time: Cell<Duration>,
    threads: RefCell<Vec<Thread>>,
    fates: RefCell<Vec<Fate>>,
    /// `None` until the processes are connected. Nothing befalls them before.
    pace: Cell<Option<Pace>>,
    current: Cell<ThreadId>,
    yielder: Cell<*const Yielder<(), ()>>,
    steps_left: Cell<u32>,
    effort: Cell<Effort>,
    on_death: RefCell<Box<dyn Fn(usize)>>,
    is_traced: bool,
}

impl Machine {
    /// Makes one, and puts this thread under it.
    pub fn install(plan: &Plan, rng: Rng, is_traced: bool) -> &'static Self {
        let mut fates = Vec::new();
        for process in &plan.processes {
            fates.push(Fate { mishaps: process.mishaps.clone().into(), ..Fate::default() });
        }
        let machine = Box::leak(Box::new(Self {
            rng: RefCell::new(rng),
            time: Cell::default(),
            threads: RefCell::default(),
            fates: RefCell::new(fates),
            pace: Cell::new(None),
            current: Cell::new(ThreadId(0)),
            yielder: Cell::new(ptr::null()),
            steps_left: Cell::new(0),
            effort: Cell::default(),
            on_death: RefCell::new(Box::new(|_| {})),
            is_traced,
        }));
        simulated::install(machine);
        machine
    }

    pub fn spawn(&'static self, process: Option<usize>, body: impl FnOnce() + 'static) -> ThreadId {
        let coroutine = Some(Coroutine::new(move |yielder: &Yielder<(), ()>, ()| {
            self.yielder.set(yielder);
            body();
        }));
        let mut threads = self.threads.borrow_mut();
        let sleeps_until = Duration::ZERO;
        threads.push(Thread { coroutine, process, sleeps_until, is_in_kernel: false });
        ThreadId(threads.len() - 1)
    }

    /// Runs threads until `last` has ended.
    pub fn run(&self, last: ThreadId) -> Effort {
        loop {
            let id = self.choose();
            let mut coroutine = self.threads.borrow_mut()[id.0].coroutine.take().unwrap();
            let quantum = self.pace.get().map_or(u32::MAX, |pace| pace.quantum);
            self.steps_left.set(self.rng.borrow_mut().u32(..quantum));
            self.current.set(id);
            self.count(|effort| effort.switches += 1);
            match coroutine.resume(()) {
                CoroutineResult::Yield(()) => {
                    self.threads.borrow_mut()[id.0].coroutine = Some(coroutine);
                }
                CoroutineResult::Return(()) if id == last => return self.effort.get(),
                CoroutineResult::Return(()) => {}
            }
        }
    }

    /// Picks a thread that can run, and lets time pass until there is one.
    fn choose(&self) -> ThreadId {
        let threads = self.threads.borrow();
        let fates = self.fates.borrow();
        let ready_at = |thread: &Thread| match thread.process.map(|process| &fates[process]) {
            _ if thread.coroutine.is_none() => Duration::MAX,
            Some(fate) if fate.is_dead && !thread.is_in_kernel => Duration::MAX,
            Some(fate) if !thread.is_in_kernel => thread.sleeps_until.max(fate.stopped_until),
            _ => thread.sleeps_until,
        };
        let earliest = threads.iter().map(ready_at).min().unwrap_or(Duration::MAX);
        assert!(earliest != Duration::MAX, "every thread waits for another");
        self.time.set(self.time.get().max(earliest));
        let ready = || (0..threads.len()).filter(|id| ready_at(&threads[*id]) <= self.time.get());
        let choice = self.rng.borrow_mut().usize(..ready().count());
        ThreadId(ready().nth(choice).unwrap())
    }

    fn switch(&self) {
        let yielder = self.yielder.get();
        // SAFETY: it is the running coroutine's, which set it when it last began to run.
        unsafe { &*yielder }.suspend(());
        self.yielder.set(yielder);
    }

    fn count(&self, change: impl FnOnce(&mut Effort)) {
        let mut effort = self.effort.get();
        change(&mut effort);
        self.effort.set(effort);
    }

    pub fn now(&self) -> Duration {
        self.time.get()
    }

    pub fn current(&self) -> ThreadId {
        self.current.get()
    }

    /// Returns after `time`, or once another thread has woken this one.
    pub fn sleep(&self, time: Duration) {
        let until = self.now().saturating_add(time);
        self.threads.borrow_mut()[self.current().0].sleeps_until = until;
        self.switch();
    }

    /// Sleeps until `condition` holds, which it looks at ever more rarely. False after `patience`.
    pub fn wait_until(&self, patience: Duration, mut condition: impl FnMut() -> bool) -> bool {
        let start = self.now();
        while !condition() {
            let waited = self.now() - start;
            if waited > patience {
                return false;
            }
            self.sleep(waited / 4 + Duration::from_micros(5));
        }
        true
    }

    pub fn wake(&self, thread: ThreadId) {
        self.threads.borrow_mut()[thread.0].sleeps_until = Duration::ZERO;
    }

    /// From now on threads switch and stall, and the plan's mishaps come.
    pub fn unleash(&self, pace: Pace, on_death: impl Fn(usize) + 'static) {
        self.pace.set(Some(pace));
        *self.on_death.borrow_mut() = Box::new(on_death);
    }

    /// Calls off the mishaps that have not come.
    pub fn spare_all(&self) {
        for fate in self.fates.borrow_mut().iter_mut() {
            fate.mishaps.clear();
        }
    }

    pub fn resume_all(&self) {
        for fate in self.fates.borrow_mut().iter_mut() {
            fate.stopped_until = Duration::ZERO;
        }
    }

    /// Whether a process is stopped until [`Self::resume_all`].
    pub fn is_stopped(&self, process: usize) -> bool {
        self.fates.borrow()[process].stopped_until == Duration::MAX
    }

    pub fn is_dead(&self, process: usize) -> bool {
        self.fates.borrow()[process].is_dead
    }

    pub fn is_in_kernel(&self, process: usize) -> bool {
        let threads = self.threads.borrow();
        threads.iter().any(|thread| thread.process == Some(process) && thread.is_in_kernel)
    }

    /// Prints an event, under `--trace`.
    pub fn trace(&self, event: fmt::Arguments) {
        if self.is_traced {
            // Its reader may be `head`.
            let _ = writeln!(stdout(), "{:>14.3} us  {event}", self.now().as_secs_f64() * 1e6);
        }
    }

    /// Mishaps come before stores, since nobody can tell two moments apart that only loads divide.
    fn before_store(&self, pace: Pace) {
        let process = self.threads.borrow()[self.current().0].process;
        if let Some(process) = process
            && let Some(mishap) = self.next_mishap(process)
        {
            self.trace(format_args!("process {process}: {mishap:?}"));
            self.befall(process, mishap);
            self.switch();
        } else if self.rng.borrow_mut().u32(..pace.stores_per_stall) == 0 {
            let time = any_time(&mut self.rng.borrow_mut(), Duration::from_millis(4));
            self.sleep(time);
        }
    }

    fn next_mishap(&self, process: usize) -> Option<Mishap> {
        let fate = &mut self.fates.borrow_mut()[process];
        fate.stores += 1;
        let (due, mishap) = *fate.mishaps.front()?;
        if due > fate.stores {
            return None;
        }
        fate.mishaps.pop_front();
        Some(mishap)
    }

    fn befall(&self, process: usize, mishap: Mishap) {
        let time = match mishap {
            Mishap::Pause(time) => time,
            Mishap::Stop => Duration::MAX,
            Mishap::Kill => {
                self.fates.borrow_mut()[process].is_dead = true;
                self.count(|effort| effort.kills += 1);
                return self.on_death.borrow()(process);
            }
        };
        self.fates.borrow_mut()[process].stopped_until = self.now().saturating_add(time);
        self.count(|effort| effort.stops += 1);
    }

    fn set_in_kernel(&self, is_in_kernel: bool) {
        self.threads.borrow_mut()[self.current().0].is_in_kernel = is_in_kernel;
    }
}

impl simulated::Machine for Machine {
    fn before(&self, step: Step) {
        self.time.set(self.now() + if step == Step::Spin { SPIN_TIME } else { STEP_TIME });
        self.count(|effort| effort.steps += 1);
        assert!(self.effort.get().steps < MOST_STEPS, "the threads run, and get nowhere");
        let pace = self.pace.get();
        match (step, pace) {
            (Step::Sleep(time), _) => return self.sleep(time),
            (Step::Store, Some(pace)) => self.before_store(pace),
            (Step::EnterKernel, Some(pace)) => {
                self.set_in_kernel(true);
                let time = any_time(&mut self.rng.borrow_mut(), pace.longest_copy);
                return self.sleep(time);
            }
            (Step::LeaveKernel, Some(_)) => {
                self.set_in_kernel(false);
                return self.switch();
            }
            _ => {}
        }
        match self.steps_left.get().checked_sub(1) {
            Some(left) => self.steps_left.set(left),
            None => self.switch(),
        }
    }

    fn elapsed(&self) -> Duration {
        self.now()
    }
}
