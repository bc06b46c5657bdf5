//! The requests that a pretend process posts.

use softib_adapter::fabric::Wqe;
use softib_transport::{Opcode, QpType, SendFlags};

use super::buffers::{address_of, list_of, poison};
use super::objects::{HEADER_WORDS, INLINE_WORDS, QKEY};
use super::{OpenReceive, OpenSend, Program};
use crate::model::{Key, Receive, Request, RequestId, SHARED_SLOTS, word_of};
use crate::plan::one_of;

/// The words that fit into a datagram.
const DATAGRAM_WORDS: usize = 512;

impl Program {
    /// Posts any request to the QP at `place`, unless its queue is full.
    pub(super) fn post_any(&mut self, place: usize, is_bad: bool) {
        let plan = self.world.plan;
        let (from, qp) = &self.objects.qps[place];
        let rng = &mut self.rng;
        let words = match rng.u32(..8) {
            0 => 0,
            1..4 => plan.most_words,
            _ => rng.usize(1..=plan.most_words),
        };
        let mut request = Request {
            from: *from,
            to: from ^ 1,
            opcode: Opcode::SendWithImmediate,
            words,
            slot: None,
            is_signalled: rng.u32(..3) != 0,
            key: Key::Region,
        };
        if qp.qp_type == QpType::Ud {
            let others = (0..plan.qps.len()).filter(|qp| plan.qps[*qp].qp_type == QpType::Ud);
            request.to = rng.choice(others.collect::<Vec<_>>()).unwrap();
            request.words = words.min(DATAGRAM_WORDS);
        } else if qp.qp_type == QpType::Rc {
            use Opcode::{FetchAdd, Read, Send, SendWithImmediate, Write, WriteWithImmediate};
            request.opcode = one_of(
                rng,
                [
                    Send,
                    Send,
                    Send,
                    SendWithImmediate,
                    Write,
                    Write,
                    WriteWithImmediate,
                    Read,
                    FetchAdd,
                ],
            );
            if request.opcode == FetchAdd {
                request.words = 1;
            } else if !request.opcode.is_send() {
                request.slot = Some(rng.usize(..SHARED_SLOTS));
                if is_bad && words > 0 {
                    request.key = Key::Wrong;
                } else if plan.has_window(request.to) && rng.bool() {
                    request.key = Key::Window;
                }
            }
        }
        self.post(place, request);
    }

    pub(super) fn post(&mut self, place: usize, mut request: Request) {
        let open = self.sends.values().filter(|send| send.place == place).count() as u32;
        if open == self.plan.depth || self.is_ended[place] {
            return;
        }
        // Only a CQE makes room in the queue.
        request.is_signalled |= open + 1 == self.plan.depth;
        let id = self.world.model.borrow_mut().post_send(request);
        let buffer = self.pool.take();
        self.sends.insert(id, OpenSend { place, buffer });
        let used = &buffer[..request.words];
        if !request.opcode.fetches() {
            for (index, word) in used.iter().enumerate() {
                word.set(word_of(id, index));
            }
        }
        let wqe = self.wqe_of(id, request);
        let list = list_of(used, self.objects.private_key, self.cut(used.len()));
        let mut posting = self.objects.qps[place].1.begin_sends();
        // SAFETY: the buffer is never freed, and stays the request's until that is over.
        unsafe {
            if !matches!(list[..], [only] if posting.post_express(&wqe, only)) {
                posting.post(&wqe, &list).unwrap();
            }
        }
        drop(posting);
        if wqe.flags.contains(SendFlags::INLINE) {
            poison(buffer);
        }
        self.world.model.borrow_mut().send_is_posted(id);
    }

    /// Where to cut a buffer in two. Most stay whole.
    fn cut(&mut self, words: usize) -> usize {
        if self.rng.u32(..4) == 0 { self.rng.usize(..=words) } else { 0 }
    }

    fn wqe_of(&mut self, id: RequestId, request: Request) -> Wqe {
        let peer = self.world.objects(self.world.plan.qps[request.to].process);
        let key = match request.key {
            Key::Region => one_of(&mut self.rng, peer.shared_keys),
            Key::Window => peer.window_of(request.to),
            Key::Wrong => peer.shared_keys[0] ^ 1,
        };
        let immediate = match request.opcode {
            Opcode::LocalInvalidate => self.objects.window_of(request.from),
            Opcode::SendWithInvalidate => peer.window_of(request.to),
            _ => id.0,
        };
        let operands = match request.slot {
            Some(slot) => Wqe::memory_operands(address_of(peer.slots[slot]), key),
            None if request.opcode == Opcode::FetchAdd => {
                Wqe::atomic_operands(address_of(peer.counter), key, 1, 0)
            }
            None if self.world.plan.qps[request.to].qp_type == QpType::Ud => {
                Wqe::datagram_operands(&peer.address(), self.world.qpn(request.to), QKEY)
            }
            None => [0; 4],
        };
        let mut flags = SendFlags::empty();
        flags.set(SendFlags::SIGNALED, request.is_signalled);
        let may_be_inline =
            !request.opcode.fetches() && (1..=INLINE_WORDS).contains(&request.words);
        flags.set(SendFlags::INLINE, may_be_inline && self.rng.u32(..3) == 0);
        Wqe { wr_id: id.0.into(), opcode: request.opcode, flags, immediate, operands }
    }

    /// Posts a receive for the QP at `place`. False if its queue is full.
    pub(super) fn post_receive(&mut self, place: usize) -> bool {
        let (index, qp) = &self.objects.qps[place];
        let owner = self.objects.srq.is_none().then_some(place);
        let open = self.receives.values().filter(|receive| receive.place == owner).count() as u32;
        if open == self.plan.depth || self.is_ended[place] {
            return false;
        }
        // Only there is it known beforehand which message a receive gets.
        let may_share = owner.is_some() && qp.qp_type == QpType::Rc;
        let slot = (may_share && self.rng.bool()).then(|| self.rng.usize(..SHARED_SLOTS));
        let (words, key) = match slot {
            Some(slot) => {
                (self.objects.slots[slot], one_of(&mut self.rng, self.objects.shared_keys))
            }
            None => (self.pool.take(), self.objects.private_key),
        };
        let list = list_of(words, key, self.cut(words.len().saturating_sub(HEADER_WORDS)));
        self.last_receive += 1;
        let wr_id = self.last_receive;
        self.receives
            .insert(wr_id, OpenReceive { place: owner, buffer: slot.is_none().then_some(words) });
        if owner.is_some() {
            self.world.model.borrow_mut().post_receive(*index, Receive { wr_id, slot });
        }
        // SAFETY: the memory is never freed, and the model knows that it may be written.
        unsafe { qp.receives.begin_posting().unwrap().post(wr_id, &list, Default::default()) }
            .unwrap();
        if owner.is_some() {
            self.world.model.borrow_mut().receive_is_posted(*index);
        }
        true
    }
}
