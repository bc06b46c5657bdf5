//! What a pretend process makes of its CQEs and their events.

use softib_adapter::fabric::{Cqe, Side};
use softib_transport::{Opcode, QpType, Status};

use super::Program;
use super::buffers::check_untouched;
use super::objects::HEADER_WORDS;
use crate::model::{Arrival, RequestId, word_of};

/// What a process may expect of a CQ's channel.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Notification {
    #[default]
    Unarmed,
    /// It is armed, but what a poll finds may have come before.
    Armed,
    /// A poll has found it empty since.
    Drained,
    /// A CQE has come after that, so an event must too.
    Owed,
}

impl Program {
    /// Polls the CQ at `place`, and counts the CQEs.
    pub(super) fn poll(&mut self, place: usize, most: usize) -> usize {
        let mut found = Vec::new();
        self.world.is_polling[self.index].set(true);
        self.objects.cqs[place].0.poll(most, |_, completion| found.push(*completion)).unwrap();
        self.world.is_polling[self.index].set(false);
        let notification = &mut self.notifications[place];
        *notification = match *notification {
            Notification::Armed if found.is_empty() => Notification::Drained,
            Notification::Drained if !found.is_empty() => Notification::Owed,
            same => same,
        };
        for completion in &found {
            let place = self.objects.qps.iter().position(|(_, qp)| qp.number == completion.qpn);
            let place = place.expect("a CQE names one of its process's QPs");
            assert!(!self.is_ended[place], "a QP has a CQE after its reset or destruction");
            match completion.side {
                Side::Send => self.take_send(place, &completion.cqe),
                Side::Receive => self.take_receive(place, &completion.cqe),
            }
        }
        found.len()
    }

    fn take_send(&mut self, place: usize, cqe: &Cqe) {
        let mut model = self.world.model.borrow_mut();
        let qp = self.objects.qps[place].0;
        for (id, status) in model.complete_send(qp, RequestId(cqe.token as u32), cqe.status) {
            let buffer = self.sends.remove(&id).unwrap().buffer;
            let request = model.request(id);
            let (used, rest) = buffer.split_at(request.words);
            check_untouched(rest);
            match (request.opcode, status) {
                (Opcode::Read, Status::Success) => model.read(id, used),
                (Opcode::FetchAdd, Status::Success) => model.fetch(id, used[0].get()),
                (Opcode::LocalInvalidate, Status::Success) => {
                    model.invalidate(qp, &self.objects.slots)
                }
                _ => {}
            }
            self.pool.give_back(buffer);
        }
    }

    fn take_receive(&mut self, place: usize, cqe: &Cqe) {
        let mut model = self.world.model.borrow_mut();
        let (index, qp) = &self.objects.qps[place];
        let wr_id = cqe.token;
        let Some(receive) = self.receives.remove(&wr_id) else {
            panic!("receive {wr_id} completes, and is not outstanding");
        };
        assert!(receive.place.is_none_or(|own| own == place), "receive {wr_id} has changed its QP");
        if cqe.status == Status::Success {
            let header = if qp.qp_type == QpType::Ud { HEADER_WORDS } else { 0 };
            let length = cqe.length as usize - header * 8;
            let mut arrival = Arrival { opcode: cqe.opcode, immediate: cqe.immediate, length };
            if cqe.opcode == Opcode::SendWithInvalidate {
                assert_eq!(std::mem::take(&mut arrival.immediate), self.objects.window_of(*index));
                model.invalidate(*index, &self.objects.slots);
            }
            let id = model.complete_receive(*index, wr_id, arrival);
            if let Some(buffer) = receive.buffer.filter(|_| cqe.opcode.is_send()) {
                for (at, word) in buffer[header..][..length / 8].iter().enumerate() {
                    let word = word.get();
                    assert!(word == word_of(id, at), "word {at} of {id} arrives as {word:#x}");
                }
            }
            model.look(self.index, &self.objects.slots);
        } else {
            model.fail_receive(*index, wr_id, cqe.status);
            self.has_failed[place] = true;
        }
        if let Some(buffer) = receive.buffer {
            self.pool.give_back(buffer);
        }
    }

    /// Arms the CQ at `place`, unless its last event is still to come.
    pub(super) fn arm(&mut self, place: usize) {
        if self.objects.channel.is_some() && self.notifications[place] == Notification::Unarmed {
            self.objects.cqs[place].0.arm(false).unwrap();
            self.notifications[place] = Notification::Armed;
        }
    }

    pub(super) fn read_events(&mut self) {
        let Some(channel) = &self.objects.channel else { return };
        let mut event = [0; 8];
        while rustix::io::read(channel, &mut event).is_ok() {
            let handle = u64::from_ne_bytes(event) as u32;
            let place = self.objects.cqs.iter().position(|(cq, _)| cq.handle == handle);
            self.notifications[place.expect("an event names a CQ")] = Notification::Unarmed;
        }
    }
}
