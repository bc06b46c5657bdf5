//! What an adapter would allow. Each process tells the model what it does and sees, and the model
//! panics at the first thing that no adapter would have shown it.
//!
//! It knows nothing of rings, stages or links.

mod completions;
mod memory;

use std::fmt;

use softib_transport::{Opcode, QpType, Status};

pub use completions::Arrival;
pub use memory::{SHARED_SLOTS, Words, word_of};

use crate::machine::Machine;
use crate::plan::Plan;
use memory::Fence;

/// Counts the model's events, and so orders them.
type Tick = u64;

/// Names a request, from 1. It is its `wr_id`, its immediate data, and half of each word it sends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RequestId(pub u32);

impl fmt::Display for RequestId {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "request {}", self.0)
    }
}

/// A work request, as it is posted. QPs go by their place in the plan.
#[derive(Clone, Copy, Debug)]
pub struct Request {
    pub from: usize,
    pub to: usize,
    pub opcode: Opcode,
    pub words: usize,
    /// The responder's shared slot that it reads or writes. A SEND gets that of its receive.
    pub slot: Option<usize>,
    pub is_signalled: bool,
    pub key: Key,
}

/// The key by which a request names its responder's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Key {
    Region,
    Window,
    Wrong,
}

impl Request {
    /// One that is signalled, and has no bytes.
    pub fn empty(from: usize, opcode: Opcode) -> Self {
        Self {
            from,
            to: from ^ 1,
            opcode,
            words: 0,
            slot: None,
            is_signalled: true,
            key: Key::Region,
        }
    }

    fn takes_receive(&self) -> bool {
        self.opcode.is_send() || self.opcode.has_immediate()
    }
}

/// A request, with what has been seen of it.
struct Posted {
    request: Request,
    posted_at: Tick,
    /// Its post has returned.
    is_with_adapter: bool,
    /// It was posted after its responder had stopped serving such.
    is_doomed: bool,
    /// From then on it is known to have been executed, so that later requests follow it.
    executed_at: Option<Tick>,
    /// From then on a look at memory must show it.
    visible_at: Option<Tick>,
    /// Its status, and when its requester learnt that.
    completed: Option<(Status, Tick)>,
    is_received: bool,
}

/// A receive, as it is posted.
#[derive(Clone, Copy, Debug)]
pub struct Receive {
    pub wr_id: u64,
    /// `None` for a buffer of its own.
    pub slot: Option<usize>,
}

#[derive(Default)]
struct Qp {
    sends: Vec<RequestId>,
    completed_sends: usize,
    /// The requests for it that take a receive, and how many of them it has seen or passed over.
    messages: Vec<RequestId>,
    arrivals: usize,
    /// Unless it has an SRQ. Of these, so many posts have returned, and so many have completed.
    receives: Vec<Receive>,
    offered_receives: usize,
    completed_receives: usize,
    has_failed_send: bool,
    has_failed_receive: bool,
    /// Something has been done to it or its peer that can fail them.
    is_disturbed: bool,
    /// It is known to be in ERR.
    is_closed: bool,
    /// Its window is known to be invalid.
    has_lost_window: bool,
    /// It was reset or destroyed, or its process has died.
    is_gone: bool,
}

#[derive(Default)]
struct Process {
    /// The values that fetch-and-adds have found in its counter.
    fetched: Vec<u64>,
    has_deregistered: bool,
    fences: Vec<Fence>,
}

/// What the processes have done and seen.
pub struct Model {
    plan: &'static Plan,
    machine: &'static Machine,
    tick: Tick,
    requests: Vec<Posted>,
    qps: Vec<Qp>,
    processes: Vec<Process>,
}

impl Model {
    pub fn new(plan: &'static Plan, machine: &'static Machine) -> Self {
        Self {
            plan,
            machine,
            tick: 0,
            requests: Vec::new(),
            qps: plan.qps.iter().map(|_| Qp::default()).collect(),
            processes: plan.processes.iter().map(|_| Process::default()).collect(),
        }
    }

    fn event(&mut self, text: fmt::Arguments) -> Tick {
        self.machine.trace(text);
        self.tick += 1;
        self.tick
    }

    fn posted(&self, id: RequestId) -> &Posted {
        &self.requests[id.0 as usize - 1]
    }

    fn posted_mut(&mut self, id: RequestId) -> &mut Posted {
        &mut self.requests[id.0 as usize - 1]
    }

    fn process_of(&self, qp: usize) -> usize {
        self.plan.qps[qp].process
    }

    fn is_reliable(&self, qp: usize) -> bool {
        self.plan.qps[qp].qp_type == QpType::Rc
    }

    fn has_srq(&self, qp: usize) -> bool {
        self.plan.processes[self.process_of(qp)].has_srq
    }

    pub fn request_count(&self) -> usize {
        self.requests.len()
    }

    pub fn request(&self, id: RequestId) -> Request {
        self.posted(id).request
    }

    /// Comes before the post.
    pub fn post_send(&mut self, request: Request) -> RequestId {
        let id = RequestId(self.requests.len() as u32 + 1);
        let posted_at = self.event(format_args!("{id}: {request:?}"));
        let needs_key =
            request.opcode == Opcode::FetchAdd || (request.slot.is_some() && request.words > 0);
        let responder = &self.qps[request.to];
        let has_no_key = match request.key {
            Key::Region => self.processes[self.process_of(request.to)].has_deregistered,
            Key::Window => responder.has_lost_window,
            Key::Wrong => true,
        };
        let is_doomed =
            (responder.is_closed && !request.opcode.is_local()) || (needs_key && has_no_key);
        self.requests.push(Posted {
            request,
            posted_at,
            is_with_adapter: false,
            is_doomed,
            executed_at: None,
            visible_at: None,
            completed: None,
            is_received: false,
        });
        self.qps[request.from].sends.push(id);
        if request.takes_receive() {
            self.qps[request.to].messages.push(id);
            self.pair_up(request.to);
        }
        let invalidates =
            matches!(request.opcode, Opcode::LocalInvalidate | Opcode::SendWithInvalidate);
        if request.key == Key::Wrong || invalidates {
            self.disturb(request.from);
        }
        id
    }

    pub fn send_is_posted(&mut self, id: RequestId) {
        self.posted_mut(id).is_with_adapter = true;
    }

    /// Comes before a post to a QP's own receive queue.
    pub fn post_receive(&mut self, qp: usize, receive: Receive) {
        self.event(format_args!("QP {qp}: {receive:?}"));
        self.qps[qp].receives.push(receive);
        self.pair_up(qp);
    }

    pub fn receive_is_posted(&mut self, qp: usize) {
        self.qps[qp].offered_receives += 1;
    }

    /// On a reliable connection, the messages take the receives in order.
    fn pair_up(&mut self, qp: usize) {
        let Qp { messages, receives, .. } = &self.qps[qp];
        if let Some(last) = messages.len().min(receives.len()).checked_sub(1)
            && self.is_reliable(qp)
        {
            let slot = receives[last].slot;
            let request = &mut self.posted_mut(messages[last]).request;
            if request.opcode.is_send() {
                request.slot = slot;
            }
        }
    }

    /// Comes before anything that can fail a QP or its peer.
    pub fn disturb(&mut self, qp: usize) {
        self.event(format_args!("QP {qp} is disturbed"));
        self.qps[qp].is_disturbed = true;
        if self.is_reliable(qp) {
            self.qps[qp ^ 1].is_disturbed = true;
        }
    }

    pub fn disturb_process(&mut self, process: usize) {
        for qp in self.qps_of(process) {
            self.disturb(qp);
        }
    }

    /// Comes before a QP is reset or destroyed.
    pub fn forget(&mut self, qp: usize) {
        self.disturb(qp);
        self.qps[qp].is_gone = true;
    }

    pub fn is_gone(&self, qp: usize) -> bool {
        self.qps[qp].is_gone
    }

    pub fn forget_process(&mut self, process: usize) {
        for qp in self.qps_of(process) {
            self.forget(qp);
        }
    }

    pub fn qps_of(&self, process: usize) -> Vec<usize> {
        (0..self.qps.len()).filter(|qp| self.process_of(*qp) == process).collect()
    }
}
