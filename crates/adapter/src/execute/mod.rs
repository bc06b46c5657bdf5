//! The direct link: the sender carries out a whole request, the responder's part included.
//!
//! The same code runs in the program that posts and in the daemon. It only ever succeeds or
//! halts: whatever changes a QP's state, raises an event or waits on a timer is the daemon's to
//! do, so that a stopped or killed program never leaves such a change half made.

mod agent;
mod attempt;
mod delivery;
mod express;
mod foresight;
mod one_sided;
mod order;
mod passage;
mod queue;
mod responder;
mod route;

use softib_checker::Site;
use softib_shm::atomic::AtomicU32;
use softib_shm::atomic::Ordering::Relaxed;
use softib_shm::completion_ring::Unavailable;
use softib_transport::{
    DropCause, Fault, LocalFault, Nak, Opcode, QueuePair, Segment, SendFlags, Sge, Spans, Status,
};

pub use agent::{Agent, MoveError, Peer, announce};

use crate::fabric::{
    CqView, Cqe, Early, Fabric, Keys, Note, Progress, QpRecord, Requester, Side, Wqe, timestamp,
};
use attempt::Attempt;
use order::Search;
pub use order::ensure_showing;
pub use queue::{Queued, SendQueue, Standing};
pub use responder::{Source, update_word};
pub use route::Own;
use route::Route;

/// How often a request starts over because something changed under it, before it waits.
const RESTARTS: usize = 8;

/// Why a request did not finish.
#[derive(Clone, Copy, Debug)]
pub enum Halt {
    /// Something that it relied on has changed.
    Restart,
    Wait(Wait),
    Needs(DeferredWork),
    Fault(Fault),
}

/// What normally passes by itself. The daemon steps in if it does not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    /// The daemon is changing a record.
    Change,
    /// The receiver has yet to poll the CQ with this handle, to make room in its stage.
    Poll(u32),
    /// An unreliable message finds no receive, but only because it outran the receiver's polling.
    Repost,
    /// Another datagram sender has the previous receive.
    Turn,
}

/// Work that a poster defers to the daemon, which alone may do it.
#[derive(Clone, Copy, Debug)]
pub enum DeferredWork {
    /// Tell the peer's owner that its first packet has come.
    Establish,
    SrqLimit,
    /// Place the payloads that wait in the CQ with this handle.
    Settle(u32),
    /// Place the payloads of this QP's earlier SENDs.
    Land,
    /// Find room in the CQ with this handle, or declare it overrun.
    Room(u32, Side),
    /// Take an atomic's lock from a holder that is slow to release it.
    Lock(&'static AtomicU32),
    /// Invalidate the peer's key for a SEND.
    Invalidate,
    /// The whole request: it binds, invalidates, multicasts or is a MAD.
    Perform,
    /// Send it over the packet link.
    Packets,
    /// Copy where this process cannot.
    Reach,
}

bitflags::bitflags! {
    /// The steps that the daemon has already taken for the oldest WQE.
    #[derive(Clone, Copy, Debug, Default)]
    pub struct StepsDone: u8 {
        const INVALIDATED = 1;
        const TURN = 1 << 1;
        /// All payloads are placed that can be: the rest are with a receiver that is stopped.
        const SETTLED = 1 << 2;
    }
}

impl From<LocalFault> for Halt {
    fn from(fault: LocalFault) -> Self {
        Self::Fault(Fault::Local(fault))
    }
}

impl From<DropCause> for Halt {
    fn from(drop_cause: DropCause) -> Self {
        Self::Fault(Fault::Unanswered(drop_cause))
    }
}

impl From<Nak> for Halt {
    fn from(nak: Nak) -> Self {
        Self::Fault(Fault::Nak(nak))
    }
}

impl Halt {
    fn for_lack_of_room(shortage: Unavailable, cq: &CqView, side: Side) -> Self {
        match shortage {
            Unavailable::Closed => Self::Restart,
            Unavailable::NoStage => Self::Wait(Wait::Poll(cq.config.handle)),
            Unavailable::AtLimit | Unavailable::NoSlot => {
                Self::Needs(DeferredWork::Room(cq.config.handle, side))
            }
        }
    }
}

/// Carries out one QP's requests. All but [`Self::refresh`] need the QP's lease.
pub struct Executor {
    fabric: &'static Fabric,
    record: &'static QpRecord,
    own: Own,
    route: Option<Box<Route>>,
    pub steps_done: StepsDone,
    /// Where the oldest request was posted.
    pub site: Site,
}

impl Executor {
    pub fn new(fabric: &'static Fabric, own: Own) -> Self {
        Self {
            fabric,
            record: fabric.qp(own.config.qp.number),
            own,
            route: None,
            steps_done: StepsDone::empty(),
            site: Site::default(),
        }
    }

    #[inline]
    pub fn own(&self) -> &Own {
        &self.own
    }

    /// Catches up with changes to the QP and its send CQ. False while one is being made.
    #[inline]
    pub fn refresh(&mut self) -> bool {
        self.own.is_current() || self.reload()
    }

    #[cold]
    fn reload(&mut self) -> bool {
        self.route = None;
        Own::read(self.fabric, self.own.config.qp.number).map(|own| self.own = own).is_some()
    }

    /// Executes and completes the oldest request, which the caller has read.
    #[inline(always)]
    pub fn run(&mut self, agent: &mut impl Agent, wqe: &Wqe, list: &[Sge]) -> Result<(), Halt> {
        let length = match self.express(agent, wqe, list) {
            Some(length) => length,
            None if self.record.requester.progress() == Progress::Executed => {
                wqe.opcode.length_of(list) as u32
            }
            None => self.execute(agent, wqe, list)?,
        };
        self.finish(agent, wqe, length)
    }

    /// As [`Self::run`], for the commonest requests only. If it gives false, that must follow.
    #[inline(always)]
    pub fn run_express(&mut self, agent: &mut impl Agent, wqe: &Wqe, sge: Sge) -> bool {
        // A WRITE to pages that are not shared would fail here, and then once more.
        if wqe.opcode.is_write() && self.route.as_ref().is_none_or(|it| it.share.is_none()) {
            return false;
        }
        let Some(length) = self.express(agent, wqe, &[sge]) else { return false };
        self.finish(agent, wqe, length).is_ok()
    }

    #[inline(always)]
    fn finish(&mut self, agent: &mut impl Agent, wqe: &Wqe, length: u32) -> Result<(), Halt> {
        let requester = &*self.record.requester;
        if wqe.flags.contains(SendFlags::SIGNALED) {
            self.complete(agent, (wqe.wr_id, wqe.opcode), length)
                .inspect_err(|_| requester.set_progress(Progress::Executed))?;
        }
        requester.retire_oldest(wqe.opcode, length, self.own.config.qp.mtu());
        self.steps_done = StepsDone::empty();
        Ok(())
    }

    /// Does all that a request asks for, short of its own completion. Gives its length.
    #[cold]
    pub fn execute(
        &mut self,
        agent: &mut impl Agent,
        wqe: &Wqe,
        list: &[Sge],
    ) -> Result<u32, Halt> {
        let length = wqe.opcode.length_of(list) as u32;
        for _ in 0..RESTARTS {
            let mut keys = Keys::new(self.fabric);
            match self.attempt(agent, wqe, list, &mut keys) {
                Ok(()) => {}
                Err(Halt::Restart) => continue,
                Err(Halt::Fault(_)) if keys.met_change => break,
                Err(Halt::Fault(fault)) => {
                    self.note_stall(wqe, fault);
                    if !self.may_lose(fault) {
                        return Err(Halt::Fault(fault));
                    }
                    self.record.requester.stalls.end_wait();
                }
                Err(halt) => return Err(halt),
            }
            let psn = &self.record.requester.psn;
            psn.store(
                psn.load(Relaxed).wrapping_add(self.own.config.qp.mtu().packets(length)),
                Relaxed,
            );
            return Ok(length);
        }
        Err(Halt::Wait(Wait::Change))
    }

    fn note_stall(&self, wqe: &Wqe, fault: Fault) {
        let (qp, requester) = (&self.own.config.qp, &*self.record.requester);
        let peer =
            if qp.qp_type.is_datagram() { wqe.datagram_target().0 } else { qp.attributes.dest_qpn };
        requester
            .stalls
            .note(fault, Early { peer, position: requester.head.load(Relaxed), site: self.site });
    }

    /// A receive that the request holds must first be given back, which is the daemon's job.
    fn may_lose(&self, fault: Fault) -> bool {
        fault.is_silent_loss(self.own.config.qp.qp_type)
            && self.record.requester.held.load(Relaxed) == 0
    }

    #[inline]
    fn attempt(
        &mut self,
        agent: &mut impl Agent,
        wqe: &Wqe,
        list: &[Sge],
        keys: &mut Keys,
    ) -> Result<(), Halt> {
        let qp = &self.own.config.qp;
        if wqe.opcode.is_local() {
            return Err(Halt::Needs(DeferredWork::Perform));
        }
        let mut spans = Spans::new();
        let (opcode, mut unusable) = (wqe.opcode, None);
        match qp.check_buffers(opcode, wqe.flags, list, keys, &mut spans) {
            Err(LocalFault::Key(fault)) if opcode.fetches() && !keys.met_change => {
                // The responder acts first, and only once.
                if self.record.requester.progress() == Progress::Placed {
                    return Err(LocalFault::Key(fault).into());
                }
                unusable = Some(fault);
                spans.clear();
            }
            checked => drop(checked?),
        }
        let length = opcode.length_of(list) as u32;
        // A page that is missing must fail the request, and not the program.
        if keys.are_on_demand()
            && !spans.iter().all(|span| agent.pages_in(*span, wqe.opcode.fetches()))
        {
            return Err(Halt::Needs(DeferredWork::Reach));
        }
        if opcode.fetches() {
            let in_the_way = |cq| Halt::Needs(DeferredWork::Settle(cq));
            let search = Search { targets: &spans, steps_done: self.steps_done, in_the_way };
            search.through_all(self.fabric, keys, 0)?;
        }
        keys.forget();
        if self.own.config.by_packets {
            return Err(Halt::Needs(DeferredWork::Packets));
        }
        let route = match &mut self.route {
            Some(route) if route.serves(qp.qp_type, wqe) => route,
            stale => {
                let fresh = Route::find(self.fabric, &self.own.config, wqe)?;
                match stale {
                    Some(route) => {
                        **route = fresh;
                        route
                    }
                    None => stale.insert(Box::new(fresh)),
                }
            }
        };
        let segment = segment_of(qp, &self.record.requester, wqe, length);
        let (fabric, requester, steps_done) =
            (self.fabric, &*self.record.requester, self.steps_done);
        Attempt {
            fabric,
            qp,
            requester,
            steps_done,
            route,
            wqe,
            segment,
            spans: &spans,
            unusable,
            keys,
            agent,
        }
        .run()
    }

    #[inline(never)]
    fn complete(
        &mut self,
        agent: &mut impl Agent,
        (wr_id, opcode): (u64, Opcode),
        length: u32,
    ) -> Result<(), Halt> {
        // A reference would make every post build its request in memory.
        let wqe = &Wqe { wr_id, opcode, ..Wqe::default() };
        for _ in 0..RESTARTS {
            let cq = &self.own.send_cq;
            if cq.config.failed {
                return Ok(());
            }
            match cq.reserve(Side::Send, 0) {
                Ok(slot) => {
                    if slot.publish(self.cqe(wqe, Status::Success, length).pack(), false) {
                        announce(agent, cq, false);
                        return Ok(());
                    }
                }
                Err(Unavailable::Closed) => drop(self.refresh()),
                Err(shortage) => return Err(Halt::for_lack_of_room(shortage, cq, Side::Send)),
            }
        }
        Err(Halt::Wait(Wait::Change))
    }

    /// The completion of the oldest request.
    #[inline]
    pub fn cqe(&self, wqe: &Wqe, status: Status, length: u32) -> Cqe {
        let tag = self.own.config.tag;
        let mut cqe = self.record.requester.cqe(tag, wqe.wr_id, wqe.opcode, status, length);
        if self.own.send_cq.config.timestamps {
            cqe.note = Note::Timestamp(timestamp());
        }
        cqe
    }
}

/// The whole message, as the responder's checks take it.
#[inline(always)]
fn segment_of(qp: &QueuePair, requester: &Requester, wqe: &Wqe, length: u32) -> Segment {
    Segment {
        opcode: wqe.opcode,
        psn: softib_wire::Psn::new(requester.psn.load(Relaxed)),
        offset: 0,
        length,
        ends_message: true,
        mtu: qp.mtu(),
        qkey: if qp.qp_type.is_datagram() { qp.outgoing_qkey(wqe.datagram_target().1) } else { 0 },
        srqn: wqe.srqn(),
        remote: wqe.remote(length),
    }
}
