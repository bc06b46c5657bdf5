//! One QP with its memory, driven as the daemon drives it.

use std::collections::VecDeque;
use std::sync::LazyLock;

use fastrand::Rng;
use softib_transport::packets::{
    Answer, Obstacle, RequestError, Requester, Responder, Target, Time, Verdict, Work,
};
use softib_transport::{
    Access, Atomic, Fault, KeyTable, Opcode, Port, QpAttributes, QpState, QpType, QueuePair,
    Region, RegionKind, Segment, SendFlags,
};
use softib_wire::packet::{Header, Operation};
use softib_wire::{Gid, Mtu, Psn};

pub const KEY: u32 = 0x1234;
/// Requests name the first byte so. The region crosses a boundary of 32 bits.
pub const IOVA: u64 = 0xffff_0000;
pub const MEMORY_BYTES: usize = 512 << 10;

pub type Packet = (Header, Vec<u8>);

static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut bytes = vec![0; 2 * MEMORY_BYTES];
    Rng::with_seed(0).fill(&mut bytes);
    bytes
});

/// What a SEND or a WRITE carries. Its immediate data chooses, whether or not that is sent.
pub fn payload(work: &Work) -> &'static [u8] {
    &NOISE[work.immediate as usize % MEMORY_BYTES..][..work.length as usize]
}

pub fn work(opcode: Opcode, length: u32) -> Work {
    Work { opcode, length, address: IOVA, key: KEY, ..Work::default() }
}

pub fn queue_pair(qp_type: QpType, path_mtu: Mtu) -> QueuePair {
    let attributes = QpAttributes {
        state: QpState::Rts,
        access: Access::REMOTE,
        path_mtu,
        dest_qpn: 0x41,
        timeout: 14,
        retry_count: 7,
        rnr_retry: 7,
        min_rnr_timer: 12,
        max_rd_atomic: 16,
        max_dest_rd_atomic: 16,
        ..QpAttributes::default()
    };
    let port = Port::remote(Gid::link_local(1));
    QueuePair { number: 0x41, qp_type, pd: 1, receive_pd: 1, port, attributes }
}

/// A receive's completion, with the bytes of its message.
#[derive(Clone, PartialEq)]
pub struct Received {
    pub opcode: Opcode,
    pub immediate: u32,
    pub solicited: bool,
    pub bytes: Vec<u8>,
}

impl Received {
    /// `None` if it takes no receive.
    pub fn of(work: &Work) -> Option<Self> {
        let opcode = work.opcode;
        (opcode.is_send() || opcode.has_immediate()).then(|| Self {
            opcode,
            immediate: if opcode == Opcode::Send { 0 } else { work.immediate },
            solicited: work.flags.contains(SendFlags::SOLICITED),
            bytes: payload(work).to_vec(),
        })
    }
}

struct Keys;

impl KeyTable for Keys {
    fn region(&mut self, key: u32) -> Option<Region> {
        let (kind, access, length) = (RegionKind::Memory, Access::REMOTE, MEMORY_BYTES as u64);
        (key == KEY).then_some(Region { key, kind, pd: 1, access, iova: IOVA, length, address: 0 })
    }
}

pub struct Program {
    qp: QueuePair,
    pub memory: Vec<u8>,
    pub receives: usize,
    holds_receive: bool,
    pub received: Vec<Received>,
    /// What has been carried out, be it twice.
    pub placed_bytes: usize,
    pub atomics: usize,
    /// How likely a packet is to meet [`Obstacle::Busy`].
    pub busy: f64,
    pub rng: Rng,
    message: Vec<u8>,
}

impl Program {
    fn pass(&mut self) -> Result<(), Obstacle> {
        if self.rng.f64() < self.busy { Err(Obstacle::Busy) } else { Ok(()) }
    }

    fn range(&mut self, segment: &Segment) -> Result<std::ops::Range<usize>, Obstacle> {
        self.pass()?;
        let span = self.qp.check_remote_key(segment, &mut Keys)?;
        Ok(span.address as usize..span.address as usize + span.length as usize)
    }
}

impl Target for Program {
    fn place(&mut self, segment: &Segment, header: &Header, bytes: &[u8]) -> Result<(), Obstacle> {
        let Segment { opcode, offset, .. } = *segment;
        if opcode != Opcode::Write && !self.holds_receive {
            self.receives = self.receives.checked_sub(1).ok_or(Obstacle::NoReceive)?;
            self.holds_receive = true;
        }
        if opcode.is_write() {
            let range = self.range(segment)?;
            self.memory[range].copy_from_slice(bytes);
        } else {
            self.pass()?;
        }
        self.placed_bytes += bytes.len();
        self.message.resize(offset as usize, 0);
        self.message.extend_from_slice(bytes);
        if header.last && opcode != Opcode::Write {
            let (Header { immediate, solicited, .. }, bytes) = (*header, self.message.clone());
            self.received.push(Received { opcode, immediate, solicited, bytes });
            self.holds_receive = false;
        }
        Ok(())
    }

    fn check_read(&mut self, segment: &Segment) -> Result<(), Obstacle> {
        self.range(segment).map(drop)
    }

    fn update(&mut self, segment: &Segment, atomic: Atomic) -> Result<u64, Obstacle> {
        let range = self.range(segment)?;
        let original = u64::from_ne_bytes(self.memory[range.clone()].try_into().unwrap());
        self.memory[range].copy_from_slice(&atomic.apply(original).to_ne_bytes());
        self.atomics += 1;
        Ok(original)
    }
}

pub struct Host {
    pub qp: QueuePair,
    pub requester: Requester,
    pub responder: Responder,
    pub program: Program,
    /// What the program has yet to post, and when it will.
    pub sends: VecDeque<(Time, Work)>,
    pub receives: VecDeque<Time>,
    /// With the bytes that came back.
    pub completed: Vec<(Work, Vec<u8>)>,
    pub failure: Option<(Time, RequestError)>,
    /// It has refused a request, which puts an RC QP in ERR.
    has_refused: bool,
    /// The requests under way, with their buffers.
    posted: VecDeque<(Work, Vec<u8>)>,
    /// The last PSN of each READ and atomic on the wire.
    fetches: Vec<Psn>,
}

impl Host {
    pub fn new(qp: QueuePair) -> Self {
        let program = Program {
            qp,
            memory: NOISE[MEMORY_BYTES..].to_vec(),
            receives: usize::MAX,
            holds_receive: false,
            received: Vec::new(),
            placed_bytes: 0,
            atomics: 0,
            busy: 0.0,
            rng: Rng::with_seed(0),
            message: Vec::new(),
        };
        Self {
            qp,
            requester: Requester::new(qp.attributes.sq_psn),
            responder: Responder::new(qp.attributes.rq_psn),
            program,
            sends: VecDeque::new(),
            receives: VecDeque::new(),
            completed: Vec::new(),
            failure: None,
            has_refused: false,
            posted: VecDeque::new(),
            fetches: Vec::new(),
        }
    }

    pub fn post(&mut self, at: Time, work: Work) {
        self.sends.push_back((at, work));
    }

    pub fn deadline(&self) -> Option<Time> {
        let (send, receive) = (self.sends.front().map(|send| send.0), self.receives.front());
        [self.requester.deadline(&self.qp), send, receive.copied()].into_iter().flatten().min()
    }

    /// `None` for a response.
    pub fn take(&mut self, now: Time, (header, bytes): (&Header, &[u8])) -> Option<Verdict> {
        if self.has_refused {
            return None;
        }
        if !header.operation.is_response() {
            let verdict = self.responder.handle(&self.qp, (header, bytes), &mut self.program);
            self.has_refused =
                self.qp.qp_type == QpType::Rc && matches!(verdict, Verdict::Fault(Fault::Nak(_)));
            return Some(verdict);
        }
        if header.operation != Operation::Acknowledge {
            self.fetches.retain(|psn| *psn != header.psn);
        }
        self.requester.handle(&self.qp, now, (header, bytes), |index, offset, bytes| {
            let buffer = &mut self.posted[index].1;
            assert_eq!(buffer.len(), offset as usize, "each byte comes back once, in order");
            let is_ready = self.program.pass().is_ok();
            buffer.extend_from_slice(if is_ready { bytes } else { &[] });
            Ok(is_ready)
        });
        None
    }

    /// Goes on from the connection's bytes alone, as the next holder of its lease would.
    fn change_hands(&mut self) {
        if self.program.rng.u8(..16) == 0 {
            let bytes = postcard::to_allocvec(&(&self.requester, &self.responder)).unwrap();
            (self.requester, self.responder) = postcard::from_bytes(&bytes).unwrap();
        }
    }

    /// Does all that is due, and gives the packets that leave.
    pub fn run(&mut self, now: Time) -> Vec<Packet> {
        self.change_hands();
        let mut packets = Vec::new();
        while self.receives.front().is_some_and(|at| *at <= now) {
            self.receives.pop_front();
            self.program.receives += 1;
        }
        while let Some(&(_, work)) = self.sends.front().filter(|(at, _)| *at <= now) {
            self.sends.pop_front();
            self.requester.push(&self.qp, work);
            self.posted.push_back((work, Vec::new()));
        }
        self.answer(&mut packets);
        self.requester.handle_timeout(&self.qp, now);
        self.transmit(now, &mut packets);
        while self.failure.is_none() {
            match self.requester.poll_completion() {
                Some(Ok(work)) => self.completed.push((work, self.posted.pop_front().unwrap().1)),
                Some(Err(failure)) => self.failure = Some((now, failure)),
                None => break,
            }
        }
        packets
    }

    fn answer(&mut self, packets: &mut Vec<Packet>) {
        if self.responder.awaits_receive() && self.program.receives > 0 {
            self.responder.note_receive_posted(&self.qp);
        }
        while let Some(answer) = self.responder.poll_answer() {
            match answer {
                Answer::Acknowledge(header) => packets.push((header, Vec::new())),
                Answer::Read(segment, burst) => {
                    let span = self.qp.check_remote_key(&segment, &mut Keys).unwrap();
                    let bytes = &self.program.memory[span.address as usize..];
                    packets.extend(burst.packets().map(|(one, part)| (one, bytes[part].to_vec())));
                }
            }
        }
    }

    fn transmit(&mut self, now: Time, packets: &mut Vec<Packet>) {
        // A host's other QPs leave this one varying room, so bursts end anywhere.
        let allowance = if self.program.rng.u8(..4) == 0 { 9 } else { u32::MAX };
        while let Some((index, burst)) = self.requester.next_burst(&self.qp, allowance) {
            let work = self.posted[index].0;
            let bytes = &payload(&work)[burst.offset as usize..];
            packets.extend(burst.packets().map(|(header, part)| (header, bytes[part].to_vec())));
            self.requester.note_sent(&self.qp, &burst, now);
            if work.opcode.has_response() {
                let Header { psn, length, .. } = packets[packets.len() - 1].0;
                let last = psn.advance(self.qp.mtu().packets(length) - 1);
                self.fetches.retain(|psn| *psn != last);
                self.fetches.push(last);
                assert!(self.fetches.len() <= self.qp.attributes.max_rd_atomic.into());
            }
        }
    }
}
