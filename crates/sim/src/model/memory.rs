//! The model of memory. Each word says which request wrote it, so a look can tell a byte that is
//! invented, misplaced, missing or older than it may be.

use std::cell::Cell;

use softib_transport::Opcode;

use super::{Key, Model, Posted, RequestId, Tick};

/// Each process has so many slots, which all its peers and its own receives share.
pub const SHARED_SLOTS: usize = 2;

/// Memory of a pretend process.
pub type Words = &'static [Cell<u64>];

/// The word that a request sends at an index. Slots begin as if request 0 had filled them.
pub fn word_of(id: RequestId, index: usize) -> u64 {
    u64::from(id.0) << 32 | index as u64
}

/// What a process's slots held when it learnt of the end of some requests' access to them.
pub(super) struct Fence {
    ends: Ended,
    slots: Vec<Vec<u64>>,
}

#[derive(Clone, Copy, Debug)]
enum Ended {
    All,
    WritesTo(usize),
    WindowOf(usize),
}

impl Model {
    /// A reliable request is known to be executed, and so are those before it. If it `shows` at its
    /// responder, so do the SENDs that it follows.
    pub(super) fn note_executed(&mut self, id: RequestId, shows: bool) {
        let now = self.tick;
        let Posted { request, is_doomed, posted_at, .. } = *self.posted(id);
        assert!(!is_doomed, "{id} is executed, though its responder can no longer serve it");
        let ends = [request.from, request.to].map(|qp| self.process_of(qp));
        for index in 0..id.0 as usize {
            let earlier = &self.requests[index];
            let is_ahead = earlier.request.from == request.from;
            let was_complete = earlier.executed_at.is_some()
                && earlier.completed.is_some_and(|(_, time)| time < posted_at)
                && [earlier.request.from, earlier.request.to].map(|qp| self.process_of(qp)) == ends;
            let earlier = &mut self.requests[index];
            if is_ahead {
                earlier.executed_at.get_or_insert(now);
            }
            if (is_ahead && !earlier.request.opcode.is_send())
                || (shows && (is_ahead || was_complete))
            {
                earlier.visible_at.get_or_insert(now);
            }
        }
    }

    /// For a fabric that has had long enough: each request that waited for nothing is in memory,
    /// although nobody has polled.
    pub fn expect_progress(&mut self, can_send: &[bool], can_receive: &[bool]) {
        self.event(format_args!("the fabric has rested"));
        for from in 0..self.qps.len() {
            let to = from ^ 1;
            if !self.is_reliable(from)
                || self.qps[from].is_disturbed
                || !can_send[self.process_of(from)]
                || !can_receive[self.process_of(to)]
            {
                continue;
            }
            let served = &self.qps[to].messages;
            let has_receive = |id: &RequestId| {
                let place = served.iter().position(|message| message == id);
                place.is_none_or(|place| place < self.qps[to].offered_receives)
            };
            let is_free = |id: &&RequestId| {
                let posted = self.posted(**id);
                posted.is_with_adapter && (posted.executed_at.is_some() || has_receive(id))
            };
            let free: Vec<_> = self.qps[from].sends.iter().take_while(is_free).copied().collect();
            for id in free {
                let now = self.tick;
                let posted = self.posted_mut(id);
                posted.executed_at.get_or_insert(now);
                posted.visible_at.get_or_insert(now);
            }
        }
    }

    /// Takes a process's look at its own slots.
    pub fn look(&mut self, process: usize, slots: &[Words]) {
        self.event(format_args!("process {process} looks at its slots"));
        for (slot, words) in slots.iter().enumerate() {
            self.check_slot((process, slot), words, |write| write.visible_at.is_some());
            for fence in &self.processes[process].fences {
                self.check_fence(fence, slot, words);
            }
        }
    }

    /// Takes what a READ has brought.
    pub fn read(&self, id: RequestId, words: Words) {
        let read = self.posted(id);
        let place = (self.process_of(read.request.to), read.request.slot.unwrap_or_default());
        self.check_slot(place, words, |write| precedes(write, read));
    }

    /// `is_seen` says which writes the observer cannot have missed.
    fn check_slot(
        &self,
        (process, slot): (usize, usize),
        words: Words,
        is_seen: impl Fn(&Posted) -> bool,
    ) {
        let mut writes = Vec::new();
        for (id, posted) in (1..).zip(&self.requests) {
            let request = &posted.request;
            if request.slot == Some(slot)
                && request.opcode != Opcode::Read
                && self.process_of(request.to) == process
                && !posted.is_doomed
            {
                writes.push((RequestId(id), posted));
            }
        }
        let mut previous = None;
        for (index, word) in words.iter().map(Cell::get).enumerate() {
            let place = format_args!("word {index} of slot {slot} of process {process}");
            let id = RequestId((word >> 32) as u32);
            let writer = writes.iter().find(|(write, _)| *write == id).map(|(_, posted)| *posted);
            let is_written = id.0 == 0 || writer.is_some_and(|it| index < it.request.words);
            assert!(
                word == word_of(id, index) && is_written,
                "{place} is {word:#x}, which nobody has sent there"
            );
            if previous.replace(id) == Some(id) {
                continue;
            }
            for (later, write) in &writes {
                let replaces = index < write.request.words
                    && writer.is_none_or(|writer| precedes(writer, write));
                assert!(
                    !(replaces && is_seen(write)),
                    "{place} is from {id}, which {later} has replaced"
                );
            }
        }
    }

    /// Comes once a QP has been moved to ERR, or destroyed.
    pub fn close(&mut self, qp: usize, slots: &[Words]) {
        self.event(format_args!("QP {qp} is closed"));
        self.qps[qp].is_closed = true;
        let process = self.process_of(qp);
        self.processes[process].fences.push(Fence::new(Ended::WritesTo(qp), slots));
    }

    /// Comes once a process has deregistered its slots.
    pub fn deregister(&mut self, process: usize, slots: &[Words]) {
        self.event(format_args!("process {process} has deregistered its slots"));
        self.processes[process].has_deregistered = true;
        self.processes[process].fences.push(Fence::new(Ended::All, slots));
    }

    /// Comes once a CQE has told a QP's owner that its window is invalid.
    pub fn invalidate(&mut self, qp: usize, slots: &[Words]) {
        self.qps[qp].has_lost_window = true;
        let process = self.process_of(qp);
        self.processes[process].fences.push(Fence::new(Ended::WindowOf(qp), slots));
    }

    fn check_fence(&self, fence: &Fence, slot: usize, words: Words) {
        for (word, before) in words.iter().map(Cell::get).zip(&fence.slots[slot]) {
            if word == *before {
                continue;
            }
            let id = RequestId((word >> 32) as u32);
            let request = self.request(id);
            let is_late = match fence.ends {
                Ended::All => true,
                Ended::WritesTo(qp) => request.to == qp && !request.opcode.is_send(),
                Ended::WindowOf(qp) => request.to == qp && request.key == Key::Window,
            };
            assert!(!is_late, "{id} has changed slot {slot} after the end of {:?}", fence.ends);
        }
    }
}

impl Fence {
    fn new(ends: Ended, slots: &[Words]) -> Self {
        let copy = |words: &Words| words.iter().map(Cell::get).collect();
        Self { ends, slots: slots.iter().map(copy).collect() }
    }
}

/// Whether an adapter executes `first` before `second`.
fn precedes(first: &Posted, second: &Posted) -> bool {
    let is_before = |time: Tick| time < second.posted_at;
    (first.request.from == second.request.from && is_before(first.posted_at))
        || first.executed_at.is_some_and(is_before)
}
