//! A send queue on the packet link: WQEs become packets, and responses complete them.

use std::time::Duration;

use softib_shm::atomic::Ordering::{Relaxed, SeqCst};
use softib_shm::atomic::fence;
use softib_transport::packets::{RequestError, Requester, Work};
use softib_transport::{
    Access, KeyTable, LocalFault, Opcode, QueuePair, SendFlags, Sge, Span, Spans, Status,
};
use softib_wire::Psn;
use softib_wire::packet::Header;

use super::{Host, Payload, Unreachable};
use crate::execute::{SendQueue, Standing};
use crate::fabric::{self, Fabric, Keys, QpConfig, QpTag, SgeList, Side, Wqe};

/// How much an unreliable QP sends before others get a turn. A reliable one has its window.
const BURSTS_PER_TURN: usize = 64;
const BYTES_PER_TURN: u32 = 512 << 10;
/// For a key that the daemon is changing.
const RETRY_PERIOD: Duration = Duration::from_millis(1);

/// Why a WQE's own bytes cannot be moved.
#[derive(Clone, Copy, Debug)]
pub enum Hindrance {
    Passing,
    Fault(LocalFault),
}

impl From<Unreachable> for Hindrance {
    fn from(unreachable: Unreachable) -> Self {
        match unreachable {
            Unreachable::Passing => Self::Passing,
            Unreachable::Unmapped => Self::Fault(LocalFault::Memory),
        }
    }
}

/// The sending side of a QP, for one turn of the holder of its lease.
pub struct Sending {
    fabric: &'static Fabric,
    record: &'static fabric::Requester,
    queue: SendQueue,
    qp: QueuePair,
    tag: QpTag,
    is_xrc: bool,
}

impl Sending {
    /// `None` if the send ring cannot be mapped.
    pub fn open(fabric: &'static Fabric, config: &QpConfig) -> Option<Self> {
        Some(Self {
            fabric,
            record: &fabric.qp(config.qp.number).requester,
            queue: SendQueue::open(fabric, config)?,
            qp: config.qp,
            tag: config.tag,
            is_xrc: config.xrc.is_some(),
        })
    }

    /// Completes what has been answered, and sends what can be sent. It stops before position
    /// `end`, and before a WQE that is not for the wire: a local operation, or a bad one.
    ///
    /// An error is the oldest WQE's, and the caller is to fail that.
    pub fn run(
        &self,
        host: &mut impl Host,
        requester: &mut Requester,
        end: Option<u32>,
    ) -> Result<(), RequestError> {
        requester.handle_timeout(&self.qp, host.now());
        let outcome = self.send_all(host, requester, end);
        self.record.psn.store(requester.next_psn().value(), Relaxed);
        outcome
    }

    fn send_all(
        &self,
        host: &mut impl Host,
        requester: &mut Requester,
        end: Option<u32>,
    ) -> Result<(), RequestError> {
        self.complete_finished(host, requester)?;
        loop {
            self.record.watched.store(1, Relaxed);
            let has_sent_all = self.transmit(host, requester, end);
            self.complete_finished(host, requester)?;
            if !has_sent_all {
                return Ok(());
            }
            // The owner queues and then sets the flag; we clear it and then look again.
            self.record.watched.store(0, SeqCst);
            fence(SeqCst);
            if !self.admit(host, requester, end) {
                return Ok(());
            }
        }
    }

    /// Gives the requester the next WQE, if that is one for it.
    fn admit(&self, host: &mut impl Host, requester: &mut Requester, end: Option<u32>) -> bool {
        let index = requester.requests();
        let before_end = end.map_or(u32::MAX, |end| end.wrapping_sub(self.queue.head()));
        if index as u32 >= self.queue.queued().min(before_end) {
            return false;
        }
        let mut list = SgeList::new();
        let queued = self.queue.peek(index, &mut list);
        match queued.standing {
            Standing::Due => {}
            Standing::Held(left) => {
                host.come_back(left);
                return false;
            }
            Standing::Corrupt | Standing::Failing(_) => return false,
        }
        if queued.meta.digest != 0 {
            host.check_unchanged(&queued, &list);
        }
        let Wqe { opcode, flags, .. } = queued.wqe;
        if opcode.is_local() || !self.qp.qp_type.allows(opcode) {
            return false;
        }
        let mut keys = Keys::new(self.fabric);
        let length = match self.qp.check_buffers(opcode, flags, &list, &mut keys, &mut Spans::new())
        {
            Ok(length) => length,
            // That key is needed only when the answer comes.
            Err(LocalFault::Key(_)) if opcode.fetches() => opcode.length_of(&list) as u32,
            Err(_) => return false,
        };
        if opcode.fetches() && !host.settle(&keys) {
            host.come_back(RETRY_PERIOD);
            return false;
        }
        requester.push(&self.qp, self.work_of(&queued.wqe, length));
        true
    }

    fn work_of(&self, wqe: &Wqe, length: u32) -> Work {
        let [_, _, compare_or_add, swap] = wqe.operands;
        let Sge { address, key, .. } = wqe.remote(length);
        Work {
            opcode: wqe.opcode,
            flags: wqe.flags,
            length,
            immediate: wqe.opcode.convert_immediate(wqe.immediate),
            address,
            key,
            compare_or_add,
            swap,
            srqn: self.is_xrc.then(|| wqe.srqn()),
        }
    }

    /// False if some packets have to wait. Something will then bring the host back.
    fn transmit(&self, host: &mut impl Host, requester: &mut Requester, end: Option<u32>) -> bool {
        let now = host.now();
        let mut sent = 0;
        for _ in 0..BURSTS_PER_TURN {
            if requester.has_sent_all() && !self.admit(host, requester, end) {
                return true;
            }
            let allowance = host.allowance(requester);
            let Some((index, burst)) = requester.next_burst(&self.qp, allowance) else {
                return false;
            };
            let outcome = self
                .own_spans(index, burst.offset, burst.length)
                .and_then(|spans| Ok(host.send_burst(burst, self.qp.number, &spans)?));
            match outcome {
                Ok(()) => requester.note_sent(&self.qp, &burst, now),
                Err(Hindrance::Fault(fault)) if index == 0 => {
                    requester.fail(RequestError::Local(fault));
                    return false;
                }
                Err(_) => {
                    host.come_back(RETRY_PERIOD);
                    return false;
                }
            }
            sent += burst.length;
            if sent >= BYTES_PER_TURN {
                break;
            }
        }
        host.come_back(Duration::ZERO);
        false
    }

    /// The memory of a part of a queued WQE, whose keys may have gone since they were checked.
    fn own_spans(&self, index: usize, offset: u32, length: u32) -> Result<Spans, Hindrance> {
        let mut list = SgeList::new();
        let wqe = self.queue.read(index, &mut list).ok_or(Hindrance::Fault(LocalFault::Corrupt))?;
        let mut spans = Spans::new();
        if length == 0 {
            return Ok(spans);
        }
        if wqe.flags.contains(SendFlags::INLINE) {
            if let Some(copy) = list.first() {
                spans.push(Span { address: copy.address.wrapping_add(offset.into()), length });
            }
            return Ok(spans);
        }
        let need = if wqe.opcode.fetches() { Access::LOCAL_WRITE } else { Access::empty() };
        let mut keys = Keys::new(self.fabric);
        match keys.resolve_list(self.qp.local_user(), need, &list, (offset, length), &mut spans) {
            Err(_) if keys.met_change => Err(Hindrance::Passing),
            Err(fault) => Err(Hindrance::Fault(fault.into())),
            Ok(()) if spans.iter().map(|span| span.length).sum::<u32>() == length => Ok(spans),
            Ok(()) => Err(Hindrance::Fault(LocalFault::Corrupt)),
        }
    }

    fn complete_finished(
        &self,
        host: &mut impl Host,
        requester: &mut Requester,
    ) -> Result<(), RequestError> {
        while let Some(work) = requester.poll_completion().transpose()? {
            // Once the CQE is polled, the slot can be written again.
            let wr_id = self.oldest().wr_id;
            let cqe = self.record.cqe(self.tag, wr_id, work.opcode, Status::Success, work.length);
            self.record.stalls.end_wait();
            self.record.retire_oldest(work.opcode, work.length, self.qp.mtu());
            if work.flags.contains(SendFlags::SIGNALED) {
                host.complete(self.qp.number, Side::Send, cqe, false);
            }
        }
        Ok(())
    }

    /// The oldest WQE, or an empty one if its slot holds garbage.
    pub fn oldest(&self) -> Wqe {
        self.queue.read(0, &mut SgeList::new()).unwrap_or_default()
    }

    /// Takes an ACK, a NAK or a response. False if it answers nothing that is under way.
    pub fn take_response(
        &self,
        host: &mut impl Host,
        requester: &mut Requester,
        header: &Header,
        payload: &[u8],
    ) -> bool {
        requester.handle(&self.qp, host.now(), (header, payload), |index, offset, bytes| {
            let placed = self.own_spans(index, offset, bytes.len() as u32).and_then(|spans| {
                Ok(host.place(Payload {
                    header,
                    bytes,
                    receiver: self.qp.number,
                    spans: &spans,
                })?)
            });
            match placed {
                Ok(()) => Ok(true),
                Err(Hindrance::Passing) => Ok(false),
                Err(Hindrance::Fault(fault)) => Err(fault),
            }
        })
    }

    /// The packet for the oldest WQE of a datagram QP. `load` fills its payload from memory.
    pub fn datagram(
        &self,
        wqe: &Wqe,
        load: impl FnOnce(&[Span], &mut [u8]) -> Result<(), Unreachable>,
    ) -> Result<(Header, Vec<u8>), Hindrance> {
        let mut list = SgeList::new();
        self.queue.read(0, &mut list);
        let length = Sge::total_length(&list).min(self.qp.mtu().bytes().into()) as u32;
        let mut bytes = vec![0; length as usize];
        load(&self.own_spans(0, 0, length)?, &mut bytes)?;
        let operation = self.qp.qp_type.allows(wqe.opcode).then_some(wqe.opcode);
        let operation = operation.and_then(Opcode::operation);
        let operation = operation.ok_or(Hindrance::Fault(LocalFault::Corrupt))?;
        let (dest_qpn, qkey) = wqe.datagram_target();
        let header = Header {
            solicited: wqe.flags.contains(SendFlags::SOLICITED),
            dest_qpn,
            qkey: self.qp.outgoing_qkey(qkey),
            source_qpn: self.qp.number,
            immediate: wqe.opcode.convert_immediate(wqe.immediate),
            ..self.qp.header(operation, Psn::new(self.record.psn.fetch_add(1, Relaxed)))
        };
        Ok((header, bytes))
    }
}
