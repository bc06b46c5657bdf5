//! The model of completions: each comes once, in order, and fails only for a cause.

use std::collections::BTreeSet;

use softib_transport::{Opcode, QpType, Status};

use super::{Model, Posted, Qp, Request, RequestId};

/// The successful CQE of a receive.
#[derive(Clone, Copy, Debug)]
pub struct Arrival {
    pub opcode: Opcode,
    pub immediate: u32,
    /// Without the room for a GRH.
    pub length: usize,
}

impl Model {
    /// Takes a send's CQE. Gives the requests that it shows to be over, each with its status.
    pub fn complete_send(
        &mut self,
        qp: usize,
        id: RequestId,
        status: Status,
    ) -> Vec<(RequestId, Status)> {
        let now = self.event(format_args!("QP {qp}: {id} completes with {status:?}"));
        let state = &self.qps[qp];
        let open = &state.sends[state.completed_sends..];
        let Some(place) = open.iter().position(|open| *open == id) else {
            panic!("{id} completes on QP {qp}, where it is not outstanding");
        };
        let mut over = Vec::new();
        for &earlier in &open[..place] {
            assert!(
                !self.request(earlier).is_signalled && !state.has_failed_send,
                "{id} completes before {earlier}"
            );
            over.push((earlier, Status::Success));
        }
        over.push((id, status));
        if state.has_failed_send {
            assert!(status == Status::Flushed, "{id} gets {status:?} after its QP has failed");
        } else if status == Status::Success {
            assert!(self.request(id).is_signalled, "{id} completes, though it is not signalled");
        } else {
            assert!(state.is_disturbed, "{id} fails with {status:?}, and nothing has caused that");
        }

        self.qps[qp].completed_sends += over.len();
        self.qps[qp].has_failed_send |= status != Status::Success;
        for &(id, status) in &over {
            self.posted_mut(id).completed = Some((status, now));
            if status == Status::Success
                && self.is_reliable(qp)
                && !self.request(id).opcode.is_local()
            {
                // A SEND's bytes may wait for the receiver's poll, and an empty WRITE has none.
                let Request { opcode, words, .. } = self.request(id);
                self.note_executed(id, opcode.fetches() || (opcode.is_write() && words > 0));
            }
        }
        over
    }

    /// Takes the CQE of a receive that has failed.
    pub fn fail_receive(&mut self, qp: usize, wr_id: u64, status: Status) {
        self.event(format_args!("QP {qp}: receive {wr_id} fails with {status:?}"));
        assert!(
            self.qps[qp].is_disturbed,
            "receive {wr_id} fails with {status:?}, and nothing has caused that"
        );
        self.retire_receive(qp, wr_id);
        self.qps[qp].has_failed_receive = true;
    }

    /// Takes the CQE of a receive that has succeeded. Gives the request whose message that is.
    pub fn complete_receive(&mut self, qp: usize, wr_id: u64, arrival: Arrival) -> RequestId {
        self.event(format_args!("QP {qp}: receive {wr_id} completes: {arrival:?}"));
        self.retire_receive(qp, wr_id);
        let Qp { messages, arrivals, .. } = &self.qps[qp];
        let place = if self.is_reliable(qp) {
            assert!(
                !self.qps[qp].has_failed_receive,
                "receive {wr_id} succeeds after a failed one"
            );
            Some(*arrivals).filter(|next| *next < messages.len())
        } else {
            messages.iter().position(|id| id.0 == arrival.immediate)
        };
        let place =
            place.unwrap_or_else(|| panic!("receive {wr_id} has a message that nobody sent"));
        let id = messages[place];
        let request = self.request(id);
        let immediate = if request.opcode.has_immediate() { id.0 } else { 0 };
        assert!(
            (arrival.opcode, arrival.immediate, arrival.length)
                == (request.opcode, immediate, request.words * 8),
            "receive {wr_id} has {arrival:?}, and {id} is due: {request:?}"
        );
        if !self.plan.is_disorderly() {
            assert!(!self.posted(id).is_received, "{id} arrives twice");
            let is_connected = self.plan.qps[qp].qp_type != QpType::Ud;
            assert!(!is_connected || place >= *arrivals, "{id} arrives after a later one");
        }
        self.qps[qp].arrivals = place + 1;
        self.posted_mut(id).is_received = true;
        if self.is_reliable(qp) {
            self.note_executed(id, true);
        }
        id
    }

    fn retire_receive(&mut self, qp: usize, wr_id: u64) {
        if self.has_srq(qp) {
            return;
        }
        let state = &self.qps[qp];
        let oldest = state.receives.get(state.completed_receives).map(|receive| receive.wr_id);
        // A receive that an unreliable sender took and did not fill goes to the back of the queue.
        assert!(
            oldest == Some(wr_id) || !self.is_reliable(qp),
            "receive {wr_id} completes, and the oldest is {oldest:?}"
        );
        self.qps[qp].completed_receives += 1;
    }

    /// Takes the value that a fetch-and-add of 1 has found.
    pub fn fetch(&mut self, id: RequestId, value: u64) {
        let process = self.process_of(self.request(id).to);
        let possible = self.additions(process).len() as u64;
        assert!(value < possible, "{id} finds {value}, after at most {possible} additions");
        let fetched = &mut self.processes[process].fetched;
        assert!(!fetched.contains(&value), "{id} finds {value}, as another has");
        fetched.push(value);
    }

    fn additions(&self, process: usize) -> Vec<&Posted> {
        let adds = |posted: &&Posted| {
            posted.request.opcode == Opcode::FetchAdd
                && self.process_of(posted.request.to) == process
        };
        self.requests.iter().filter(adds).collect()
    }

    /// Takes a look at a process's counter.
    pub fn look_at_counter(&self, process: usize, value: u64) {
        let additions = self.additions(process);
        let least = additions.iter().filter(|posted| posted.executed_at.is_some()).count() as u64;
        let most = additions.iter().filter(|posted| !posted.is_doomed).count() as u64;
        assert!(
            (least..=most).contains(&value),
            "the counter of process {process} is {value}, after {least} to {most} additions"
        );
    }

    /// Whether the newest request of a QP will give a CQE.
    pub fn ends_signalled(&self, qp: usize) -> bool {
        self.qps[qp].sends.last().is_none_or(|id| self.request(*id).is_signalled)
    }

    /// A request whose CQE, or whose receive's, has yet to be polled.
    pub fn owed_completion(&self) -> Option<RequestId> {
        let mut owed = BTreeSet::new();
        for (qp, state) in self.qps.iter().enumerate() {
            if state.is_gone {
                continue;
            }
            owed.extend(state.sends.get(state.completed_sends));
            if self.is_reliable(qp) {
                let next = state.messages.get(state.arrivals);
                owed.extend(next.filter(|id| self.posted(**id).executed_at.is_some()));
            }
        }
        owed.first().copied()
    }
}
