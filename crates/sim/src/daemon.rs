//! The daemon's event loop, with queues in place of its sockets and the fake clock for its timer.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::event::epoll;
use softib_adapter::fabric::MemberId;
use softib_adapter::member::{Control, Session};
use softib_control::{Call, Failure, Hello, Reply};
use softib_daemon::{Answer, Chance, Clock, Pending, Progress, Registry, Threads};
use softib_shm::simulated::{Machine as _, Step};
use softib_shm::{PeerMemory, clock};

use crate::machine::{Machine, ThreadId};

/// What comes to the daemon over a process's socket.
enum Message {
    Call(Box<Call>),
    Closed,
}

/// One process's socket.
#[derive(Default)]
struct Socket {
    member: Cell<Option<MemberId>>,
    /// The thread whose call is under way.
    caller: Cell<Option<ThreadId>>,
    answer: RefCell<Option<Result<Answer, Failure>>>,
}

/// The daemon, as the other threads see it.
pub struct Daemon {
    machine: &'static Machine,
    home: PathBuf,
    thread: OnceCell<ThreadId>,
    sockets: Vec<Socket>,
    messages: RefCell<VecDeque<(usize, Message)>>,
    is_rung: Cell<bool>,
    /// It waits for an event, and it has no timer set either.
    is_waiting: Cell<bool>,
    is_idle: Cell<bool>,
}

impl Daemon {
    pub fn start(
        machine: &'static Machine,
        home: &Path,
        processes: usize,
        seed: u64,
    ) -> &'static Self {
        let daemon: &Self = Box::leak(Box::new(Self {
            machine,
            home: home.to_owned(),
            thread: OnceCell::new(),
            sockets: (0..processes).map(|_| Socket::default()).collect(),
            messages: RefCell::default(),
            is_rung: Cell::new(false),
            is_waiting: Cell::new(false),
            is_idle: Cell::new(false),
        }));
        daemon.thread.get_or_init(|| machine.spawn(None, move || daemon.run(seed)));
        daemon
    }

    /// Whether it sleeps with no timer set.
    pub fn is_idle(&self) -> bool {
        self.is_idle.get()
    }

    /// Joins the fabric, for a thread of `process`.
    pub fn join(&'static self, process: usize, hello: Hello) -> &'static Session {
        let line = Line { daemon: self, process };
        let (reply, descriptors) = line.exchange(&Call::Join(hello), &|| {}).unwrap();
        let Reply::Welcome(welcome) = reply else { panic!("a join is answered with {reply:?}") };
        let arena = descriptors.into_iter().next().unwrap();
        Box::leak(Box::new(
            Session::new(Box::new(line), welcome, arena, self.home.clone()).unwrap(),
        ))
    }

    /// Closes a process's socket, as its end does.
    pub fn hang_up(&self, process: usize) {
        self.send(process, Message::Closed);
    }

    fn send(&self, process: usize, message: Message) {
        self.messages.borrow_mut().push_back((process, message));
        self.wake();
    }

    fn wake(&self) {
        // A daemon that has lost its processor in the middle of a turn does not get it back sooner.
        if self.is_idle.replace(false) || self.is_waiting.get() {
            self.machine.wake(*self.thread.get().unwrap());
        }
    }

    fn run(&self, seed: u64) {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC).unwrap();
        let mut registry =
            Registry::new(&self.home, epoll, Clock::default(), Chance::with_seed(seed)).unwrap();
        let mut pending: Vec<(usize, Box<Pending>)> = Vec::new();
        loop {
            self.await_event(&registry);
            let messages = self.messages.take();
            for (process, message) in messages {
                registry.read_clock();
                let Message::Call(call) = message else {
                    pending.retain(|(caller, _)| *caller != process);
                    registry.remove_member(self.sockets[process].member.get().unwrap());
                    continue;
                };
                let progress = self.serve(&mut registry, process, *call);
                self.conclude(process, progress, &mut pending);
            }
            if self.is_rung.replace(false) {
                registry.read_clock();
                registry.answer_bells();
            }
            registry.run_timers();
            if !pending.is_empty() {
                for (process, call) in std::mem::take(&mut pending) {
                    registry.read_clock();
                    self.conclude(process, registry.resume(*call), &mut pending);
                }
                registry.finish_turn();
            }
        }
    }

    fn await_event(&self, registry: &Registry) {
        // The daemon rings itself through the real eventfd.
        if rustix::io::read(registry.doorbell(), &mut [0; 8]).is_ok() {
            self.is_rung.set(true);
        }
        let now = clock::now();
        if self.is_rung.get() || !self.messages.borrow().is_empty() {
            return;
        }
        let deadline = registry.next_deadline();
        self.is_idle.set(deadline.is_none());
        self.is_waiting.set(true);
        self.machine.sleep(deadline.map_or(Duration::MAX, |deadline| deadline - now));
        self.is_waiting.set(false);
    }

    fn serve(&self, registry: &mut Registry, process: usize, call: Call) -> Progress {
        let socket = &self.sockets[process];
        let Call::Join(hello) = call else {
            return registry.call(socket.member.get().unwrap(), call);
        };
        let memory = PeerMemory::open_own().unwrap();
        let threads = Box::new(ThreadsOf { machine: self.machine, process });
        let pid = hello.pid;
        let (member, answer) = registry.join(hello, pid, memory, threads, None).unwrap();
        socket.member.set(Some(member));
        Progress::Answered(Ok(answer))
    }

    fn conclude(
        &self,
        process: usize,
        progress: Progress,
        pending: &mut Vec<(usize, Box<Pending>)>,
    ) {
        let socket = &self.sockets[process];
        match progress {
            Progress::Pending(call) => pending.push((process, call)),
            Progress::Answered(answer) => {
                socket.answer.replace(Some(answer));
                self.machine.wake(socket.caller.get().unwrap());
            }
        }
    }
}

struct ThreadsOf {
    machine: &'static Machine,
    process: usize,
}

impl Threads for ThreadsOf {
    fn is_running(&self, _thread: u32) -> bool {
        self.machine.is_in_kernel(self.process)
    }
}

/// A process's end of its socket.
struct Line {
    daemon: &'static Daemon,
    process: usize,
}

// SAFETY: a simulation has one real thread.
unsafe impl Send for Line {}
// SAFETY: as above.
unsafe impl Sync for Line {}

impl Control for Line {
    fn exchange(&self, call: &Call, on_turn: &dyn Fn()) -> Result<(Reply, Vec<OwnedFd>), Failure> {
        let machine = self.daemon.machine;
        let socket = &self.daemon.sockets[self.process];
        machine.wait_until(Duration::MAX, || socket.caller.get().is_none());
        socket.caller.set(Some(machine.current()));
        on_turn();
        self.daemon.send(self.process, Message::Call(Box::new(call.clone())));
        machine.sleep(Duration::MAX);
        socket.caller.set(None);
        let answer = socket.answer.take().expect("only its answer wakes a caller")?;
        Ok((answer.reply, answer.descriptors))
    }

    fn wake(&self) {
        self.daemon.machine.before(Step::Store);
        self.daemon.is_rung.set(true);
        self.daemon.wake();
    }

    fn loss(&self) -> Option<String> {
        None
    }
}
