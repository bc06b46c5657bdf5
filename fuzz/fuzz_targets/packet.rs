//! Feeds bytes to the packet parsers, and packets to both halves of a live QP. Nothing may panic,
//! what parses must survive a round trip, and no packet may reach memory that it has no right to.

#![no_main]

use std::collections::VecDeque;
use std::net::Ipv4Addr;
use std::ops::Range;
use std::time::Duration;

use libfuzzer_sys::arbitrary::{Result, Unstructured};
use softib_transport::packets::{
    Answer, BURST_BYTES, Obstacle, Requester, Responder, Target, Time, Verdict, Work,
};
use softib_transport::{
    Access, Atomic, Fault, KeyTable, Nak, Opcode, Port, QpAttributes, QpState, QpType, QueuePair,
    Reaction, Region, RegionKind, Segment, SendFlags, Sge, Span, Spans,
};
use softib_wire::packet::{Header, LONGEST_PAYLOAD, Service};
use softib_wire::{Gid, Grh, Mtu, Network, Psn};

const PD: u32 = 1;
const REGION_BYTES: u64 = 200_000;
/// The domain and the rights of each key. Requests name a region's bytes from 0.
const REGIONS: [(u32, Access); 5] = [
    (PD, Access::REMOTE_WRITE),
    (PD, Access::REMOTE_READ),
    (PD, Access::REMOTE_ATOMIC),
    (PD, Access::LOCAL_WRITE),
    (PD + 1, Access::all()),
];
const RECEIVE: [Sge; 2] =
    [Sge { address: 100, length: 300, key: 3 }, Sge { address: 1000, length: 9000, key: 3 }];

/// Where the bytes of a region are.
fn memory(key: u32, bytes: Range<u64>) -> Range<u64> {
    let start = u64::from(key + 1) << 32;
    start + bytes.start..start + bytes.end
}

fn is_within(span: Span, memory: &Range<u64>) -> bool {
    span.length == 0
        || (memory.start <= span.address && span.address + u64::from(span.length) <= memory.end)
}

struct Keys;

impl KeyTable for Keys {
    fn region(&mut self, key: u32) -> Option<Region> {
        let (&(pd, access), kind) = (REGIONS.get(key as usize)?, RegionKind::Memory);
        let address = memory(key, 0..0).start;
        Some(Region { key, kind, pd, access, iova: 0, length: REGION_BYTES, address })
    }
}

struct Program {
    qp: QueuePair,
    obstacle: Option<Obstacle>,
    /// How much of the current message has been placed.
    placed: u32,
}

impl Program {
    /// Only region `key` grants what the segment needs.
    fn touch(&self, segment: &Segment, key: u32) -> Result<Span, Obstacle> {
        let span = self.qp.check_remote_key(segment, &mut Keys)?;
        assert!(self.qp.attributes.access.contains(REGIONS[key as usize].1));
        assert!(is_within(span, &memory(key, 0..REGION_BYTES)));
        assert_eq!(span.length, segment.length);
        Ok(span)
    }
}

impl Target for Program {
    fn place(&mut self, segment: &Segment, header: &Header, bytes: &[u8]) -> Result<(), Obstacle> {
        self.obstacle.map_or(Ok(()), Err)?;
        assert_eq!(segment.offset, if header.first { 0 } else { self.placed });
        assert_eq!(segment.length as usize, bytes.len());
        assert!(segment.length <= self.qp.mtu().bytes());
        self.placed = segment.offset;
        if segment.opcode.is_write() {
            self.touch(segment, 0)?;
            assert!(!header.last || segment.offset + segment.length == segment.remote.length);
        } else {
            let (mut spans, grh) = (Spans::new(), self.qp.header_room());
            self.qp.check_receive(segment, grh > 0, &RECEIVE, &mut Keys, &mut spans)?;
            let posted =
                RECEIVE.map(|it| memory(it.key, it.address..it.address + it.length as u64));
            assert!(spans.iter().all(|span| posted.iter().any(|one| is_within(*span, one))));
            assert_eq!(spans.iter().map(|span| span.length).sum::<u32>(), grh + segment.length);
        }
        self.placed += segment.length;
        Ok(())
    }

    fn check_read(&mut self, segment: &Segment) -> Result<(), Obstacle> {
        self.obstacle.map_or(Ok(()), Err)?;
        self.touch(segment, 1).map(drop)
    }

    fn update(&mut self, segment: &Segment, atomic: Atomic) -> Result<u64, Obstacle> {
        self.obstacle.map_or(Ok(()), Err)?;
        let span = self.touch(segment, if matches!(atomic, Atomic::Write(_)) { 0 } else { 2 })?;
        assert!(span.length == 8 && span.address.is_multiple_of(8));
        Ok(atomic.apply(0))
    }
}

fn parse(bytes: &[u8]) -> Option<(Header, &[u8])> {
    let (header, payload) = Header::parse(bytes)?;
    let mut again = Vec::new();
    header.emit(payload, &mut again);
    assert_eq!(Header::parse(&again), Some((header, payload)));
    Some((header, payload))
}

fn check_raw(bytes: &[u8]) {
    bytes.first_chunk().and_then(Grh::parse);
    let grh =
        |gid| Grh { source: gid, destination: gid, traffic_class: 0, flow_label: 0, hop_limit: 1 };
    let (v4, v6) = (grh(Gid::from_ipv4(Ipv4Addr::LOCALHOST)), grh(Gid::link_local(1)));
    let local = |grh| Network::InfiniBand { source_lid: 1, destination_lid: 2, sl: 0, grh };
    let roce = |ip| Network::Roce { ip, source_port: 1, id: 0 };
    for mut network in [local(None), local(Some(v6)), roce(v4), roce(v6)] {
        if let Some(packet) = network.check(bytes) {
            assert_eq!(network.icrc(packet).to_le_bytes(), bytes[packet.len()..]);
        }
        if parse(bytes).is_some() {
            let sealed = [bytes, &network.icrc(bytes).to_le_bytes()].concat();
            assert_eq!(network.check(&sealed), Some(bytes));
        }
    }
}

/// Mostly small or a few whole packets, so that fields agree often enough to get past the checks.
fn number(input: &mut Unstructured, mtu: Mtu) -> Result<u64> {
    Ok(match input.arbitrary::<u8>()? {
        small @ ..64 => small.into(),
        packets @ ..192 => u64::from(packets % 64) * u64::from(mtu.bytes()),
        near @ ..224 => REGION_BYTES - u64::from(near % 32),
        near @ ..240 => u64::MAX - u64::from(near % 16),
        _ => input.arbitrary()?,
    })
}

struct End {
    qp: QueuePair,
    now: Time,
    program: Program,
    responder: Responder,
    requester: Requester,
    /// The requests under way, each with the bytes that have come back.
    posted: VecDeque<(Work, u32)>,
    /// The last PSN that the requester has sent.
    sent: Psn,
}

impl End {
    fn new(input: &mut Unstructured) -> Result<Self> {
        let psn = Psn::new(u32::from(input.arbitrary::<u8>()?).wrapping_neg());
        let attributes = QpAttributes {
            state: QpState::Rts,
            access: Access::from_bits_truncate(!input.arbitrary::<u8>()?),
            path_mtu: *input.choose(&Mtu::ALL)?,
            timeout: input.int_in_range(0..=31)?,
            retry_count: input.int_in_range(0..=7)?,
            rnr_retry: input.int_in_range(0..=7)?,
            max_rd_atomic: input.int_in_range(0..=16)?,
            max_dest_rd_atomic: input.int_in_range(0..=16)?,
            ..QpAttributes::default()
        };
        let (qp_type, port) = (*input.choose(&QpType::ALL)?, Port::remote(Gid::link_local(1)));
        let qp = QueuePair { number: 2, qp_type, pd: PD, receive_pd: PD, port, attributes };
        Ok(Self {
            qp,
            now: Time::ZERO,
            program: Program { qp, obstacle: None, placed: 0 },
            responder: Responder::new(psn),
            requester: Requester::new(psn),
            posted: VecDeque::new(),
            sent: psn,
        })
    }

    fn forge(&mut self, input: &mut Unstructured) -> Result<()> {
        let (mtu, service) = (self.qp.mtu(), Service::from(self.qp.qp_type));
        let [opcode, distance, syndrome] = input.arbitrary::<[u8; 3]>()?;
        // The parser knows which lengths of header an opcode has.
        let mut bytes = [0; 40];
        bytes[0] = service as u8 | opcode & 0x1f;
        let Some((blank, rest)) =
            (3..=10).rev().find_map(|words| Header::parse(&bytes[..words * 4]))
        else {
            return Ok(());
        };
        let base = match blank.operation.is_response() {
            true => self.sent,
            false => self.responder.expected_psn(),
        };
        let header = Header {
            psn: match distance {
                u8::MAX => Psn::new(input.arbitrary()?),
                near => base.advance(i32::from(near as i8) as u32),
            },
            wants_ack: opcode & 0x20 != 0,
            syndrome,
            key: u32::from(syndrome % 8),
            address: number(input, mtu)?,
            length: number(input, mtu)? as u32,
            ..blank
        };
        let length = if rest.is_empty() { 0 } else { number(input, mtu)? as usize };
        let mut packet = Vec::new();
        header.emit(&[0; LONGEST_PAYLOAD][..length.min(LONGEST_PAYLOAD)], &mut packet);
        self.take(&packet);
        Ok(())
    }

    fn take(&mut self, bytes: &[u8]) {
        let is_ours = |(header, _): &(Header, _)| header.service == self.qp.qp_type.into();
        let Some((header, payload)) = parse(bytes).filter(is_ours) else { return };
        if header.operation.is_response() {
            self.requester.handle(
                &self.qp,
                self.now,
                (&header, payload),
                |index, offset, bytes| {
                    let (work, stored) = &mut self.posted[index];
                    assert!(work.opcode.fetches() && offset == *stored);
                    assert!(offset as usize + bytes.len() <= work.length as usize);
                    let is_ready = self.program.obstacle.is_none();
                    *stored += if is_ready { bytes.len() as u32 } else { 0 };
                    Ok(is_ready)
                },
            );
            return;
        }
        let verdict = self.responder.handle(&self.qp, (&header, payload), &mut self.program);
        if let Verdict::Fault(Fault::Nak(nak)) = verdict
            && nak.reaction(self.qp.qp_type) != Reaction::Drop
        {
            // The QP fails, and is connected again.
            self.answer();
            self.responder = Responder::new(header.psn);
        }
    }

    fn answer(&mut self) {
        let mut bytes = Vec::new();
        for (count, answer) in std::iter::from_fn(|| self.responder.poll_answer()).enumerate() {
            assert!(self.qp.qp_type == QpType::Rc && count < 1000);
            match answer {
                Answer::Acknowledge(header) => header.emit(&[], &mut bytes),
                Answer::Read(segment, burst) => {
                    let span = self.program.touch(&segment, 1).expect("it was checked");
                    assert!(span.length == burst.length && burst.length <= BURST_BYTES);
                    burst.packets().for_each(|(header, _)| header.emit(&[], &mut bytes));
                }
            }
        }
    }

    fn post(&mut self, input: &mut Unstructured) -> Result<()> {
        let (opcode, qp) = (*input.choose(&Opcode::ALL)?, &self.qp);
        let length = if opcode.is_atomic() { 8 } else { number(input, qp.mtu())? as u32 };
        let flags = SendFlags::from_bits_truncate(input.arbitrary()?);
        if qp.qp_type != QpType::Ud && qp.qp_type.allows(opcode) && opcode.operation().is_some() {
            let work = Work { opcode, flags, length: length.min(1 << 31), ..Work::default() };
            self.requester.push(qp, work);
            self.posted.push_back((work, 0));
        }
        Ok(())
    }

    fn transmit(&mut self, allowance: u32) {
        if let Some((index, burst)) = self.requester.next_burst(&self.qp, allowance) {
            assert!(burst.offset + burst.length <= self.posted[index].0.length);
            for (header, _) in burst.packets() {
                header.emit(&[], &mut Vec::new());
                self.sent = header.psn;
            }
            self.requester.note_sent(&self.qp, &burst, self.now);
        }
    }

    fn step(&mut self, input: &mut Unstructured) -> Result<()> {
        let control: u8 = input.arbitrary()?;
        let argument = u32::from(control >> 4);
        match control & 0xf {
            0 => {
                let length = input.arbitrary::<u8>()?.into();
                self.take(input.bytes(length)?);
            }
            1 => self.answer(),
            2 | 3 => self.post(input)?,
            4 | 5 => self.transmit(argument * argument),
            6 => {
                self.now += Duration::from_micros(1 << (2 * argument));
                self.requester.handle_timeout(&self.qp, self.now);
                assert!(self.requester.deadline(&self.qp).is_none_or(|next| next > self.now));
            }
            7 => {
                let obstacles = [Obstacle::Busy, Obstacle::NoReceive, Nak::TargetMemory.into()];
                self.program.obstacle = obstacles.get(argument as usize).copied();
                if self.responder.awaits_receive() {
                    self.responder.note_receive_posted(&self.qp);
                }
            }
            _ => self.forge(input)?,
        }
        while let Some(outcome) = self.requester.poll_completion() {
            let (work, stored) = self.posted.pop_front().expect("a request has this outcome");
            if outcome.is_ok() {
                assert_eq!(stored, if work.opcode.fetches() { work.length } else { 0 });
            } else {
                (self.requester, self.posted) = (Requester::new(self.sent), VecDeque::new());
            }
        }
        Ok(())
    }
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    check_raw(data);
    let mut input = Unstructured::new(data);
    let Ok(mut end) = End::new(&mut input) else { return };
    while !input.is_empty() && end.step(&mut input).is_ok() {}
    end.answer();
});
