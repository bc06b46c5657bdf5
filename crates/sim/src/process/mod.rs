//! A pretend process: a random program on the same queues and engine as libverbs uses.

mod buffers;
mod objects;
mod polling;
mod posting;

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use softib_control::Call;
use softib_transport::{Opcode, QpState};

pub use objects::Objects;

use crate::director::{Phase, World};
use crate::model::{Request, RequestId, Words};
use crate::plan::{ProcessPlan, Upset, any_time};
use buffers::Pool;
use objects::{HEADER_WORDS, change_to};
use polling::Notification;

/// A request that is not known to be over. A `place` counts the process's own QPs.
struct OpenSend {
    place: usize,
    buffer: Words,
}

struct OpenReceive {
    /// `None` in an SRQ.
    place: Option<usize>,
    /// `None` if it is for a shared slot.
    buffer: Option<Words>,
}

/// The thread that posts and polls.
struct Program {
    world: &'static World,
    index: usize,
    plan: &'static ProcessPlan,
    objects: &'static Objects,
    rng: Rng,
    pool: Pool,
    sends: BTreeMap<RequestId, OpenSend>,
    receives: BTreeMap<u64, OpenReceive>,
    last_receive: u64,
    /// For each QP.
    is_ended: Vec<bool>,
    has_failed: Vec<bool>,
    /// For each CQ.
    notifications: Vec<Notification>,
}

/// Something that a program does, with the places of a QP and of a CQ.
type Action = fn(&mut Program, usize, usize);

/// The life of a process's first thread.
pub fn run(world: &'static World, index: usize, mut rng: Rng) {
    let objects = world.publish(index, Objects::create(world, index));
    world.await_phase(index, Phase::Connecting);
    objects.connect(world, &mut rng);
    world.await_phase(index, Phase::Working);
    if objects.qps.is_empty() {
        return world.await_phase(index, Phase::Over);
    }
    let mut program = Program {
        world,
        index,
        plan: &world.plan.processes[index],
        objects,
        pool: Pool::new(objects.private, HEADER_WORDS + world.plan.most_words),
        sends: BTreeMap::new(),
        receives: BTreeMap::new(),
        last_receive: 0,
        is_ended: vec![false; objects.qps.len()],
        has_failed: vec![false; objects.qps.len()],
        notifications: vec![Notification::Unarmed; objects.cqs.len()],
        rng,
    };
    program.work();
    world.await_phase(index, Phase::Finishing);
    program.finish();
    world.await_phase(index, Phase::Closing);
    program.close();
    world.await_phase(index, Phase::Over);
}

/// The life of its second thread.
fn upset(world: &World, index: usize, mut rng: Rng) {
    let objects = world.objects(index);
    let mut keys = objects.shared_keys.to_vec();
    for (pause, upset) in &world.plan.processes[index].upsets {
        world.machine.sleep(*pause);
        match upset {
            Upset::Fail => objects.fail(world, rng.usize(..objects.qps.len())),
            Upset::Deregister => {
                world.model.borrow_mut().disturb_process(index);
                for key in keys.drain(..) {
                    objects.session.call(&Call::Deregister { key }).unwrap();
                }
                world.model.borrow_mut().deregister(index, &objects.slots);
            }
            Upset::ResizeCq => {
                let (cq, depth) = &objects.cqs[rng.usize(..objects.cqs.len())];
                depth.set(depth.get() * 50);
                objects
                    .session
                    .call(&Call::ResizeCq { cq: cq.handle, depth: depth.get() })
                    .unwrap();
            }
        }
    }
}

impl Program {
    fn work(&mut self) {
        let Self { world, index, .. } = *self;
        let rng = self.rng.fork();
        let is_done = &*Box::leak(Box::new(std::cell::Cell::new(false)));
        world.machine.spawn(Some(index), move || {
            upset(world, index, rng);
            is_done.set(true);
        });
        for _ in 0..self.plan.actions {
            self.act();
        }
        world.machine.wait_until(Duration::MAX, || is_done.get());
    }

    fn act(&mut self) {
        let habits = self.plan.habits;
        let actions: [(u32, Action); 7] = [
            (habits.post_send, |own, qp, _| {
                own.make_room(qp);
                own.post_any(qp, false);
            }),
            (
                habits.post_receive,
                |own, qp, _| while own.post_receive(qp) && own.rng.u32(..4) != 0 {},
            ),
            (habits.poll, |own, _, cq| {
                let most = own.rng.usize(1..=4);
                own.poll(cq, most);
            }),
            (habits.look, |own, _, _| own.look()),
            (habits.events, |own, _, cq| {
                own.read_events();
                own.arm(cq);
            }),
            (habits.sleep, |own, _, _| {
                own.world.machine.sleep(any_time(&mut own.rng, Duration::from_millis(6)));
            }),
            (habits.misbehave, |own, qp, _| own.misbehave(qp)),
        ];
        let qp = self.rng.usize(..self.objects.qps.len());
        let cq = self.rng.usize(..self.objects.cqs.len());
        let mut draw = self.rng.u32(..actions.iter().map(|(weight, _)| weight).sum::<u32>());
        for (weight, action) in actions {
            if draw < weight {
                return action(self, qp, cq);
            }
            draw -= weight;
        }
    }

    /// Mostly polls for a QP's sends, unless that would break a habit of not polling for receives.
    fn make_room(&mut self, place: usize) {
        if (self.plan.habits.poll > 0 || !self.plan.has_one_cq) && self.rng.u32(..4) != 0 {
            self.poll(2 * place % self.objects.cqs.len(), 2);
        }
    }

    fn look(&self) {
        let mut model = self.world.model.borrow_mut();
        model.look(self.index, &self.objects.slots);
        model.look_at_counter(self.index, self.objects.counter[0].get());
    }

    fn misbehave(&mut self, place: usize) {
        let index = self.objects.qps[place].0;
        let plan = self.world.plan;
        match self.rng.u32(..4) {
            0 if plan.has_window(index) => {
                self.post(place, Request::empty(index, Opcode::LocalInvalidate));
            }
            1 if plan.has_window(index ^ 1) => {
                self.post(place, Request::empty(index, Opcode::SendWithInvalidate));
            }
            // The receives that such a QP has taken from an SRQ are lost, and nobody says which.
            2 if !self.plan.has_srq && !self.is_ended[place] => self.end_qp(place),
            _ => self.post_any(place, true),
        }
    }

    /// Resets or destroys a QP, whose buffers are then the program's again.
    fn end_qp(&mut self, place: usize) {
        let (index, qp) = &self.objects.qps[place];
        self.world.model.borrow_mut().forget(*index);
        if self.rng.bool() {
            qp.destroy().unwrap();
        } else {
            qp.modify(change_to(QpState::Reset)).unwrap();
        }
        self.world.model.borrow_mut().close(*index, &self.objects.slots);
        self.is_ended[place] = true;
        self.sends.retain(|_, send| {
            if send.place == place {
                self.pool.give_back(send.buffer);
            }
            send.place != place
        });
        self.receives.retain(|_, receive| {
            if receive.place == Some(place)
                && let Some(buffer) = receive.buffer
            {
                self.pool.give_back(buffer);
            }
            receive.place != Some(place)
        });
    }

    fn poll_all(&mut self) {
        for cq in 0..self.objects.cqs.len() {
            while self.poll(cq, 8) > 0 {}
        }
    }

    /// Polls and posts receives until nobody has a request outstanding.
    fn finish(&mut self) {
        let Self { world, index, .. } = *self;
        while world.phase() < Phase::Closing {
            self.poll_all();
            for (place, (from, _)) in self.objects.qps.iter().enumerate() {
                while !self.has_failed[place] && self.post_receive(place) {}
                if !world.model.borrow().ends_signalled(*from) {
                    self.post(place, Request::empty(*from, Opcode::SendWithImmediate));
                }
            }
            world.report(index, Phase::Closing);
            world.machine.sleep(any_time(&mut self.rng, Duration::from_millis(100)));
        }
    }

    /// Fails all QPs, which must give every receive back.
    fn close(&mut self) {
        let machine = self.world.machine;
        for place in 0..self.objects.qps.len() {
            self.objects.fail(self.world, place);
        }
        let is_flushed = machine.wait_until(Duration::from_secs(2), || {
            self.poll_all();
            self.plan.has_srq || self.receives.is_empty()
        });
        assert!(is_flushed, "receives {:?} are never flushed", self.receives.keys());
        let has_events = machine.wait_until(Duration::from_secs(2), || {
            self.read_events();
            !self.notifications.contains(&Notification::Owed)
        });
        assert!(
            has_events,
            "a CQE has come to an armed CQ, and no event: {:?}",
            self.notifications
        );
        self.look();
        self.pool.check();
    }
}
