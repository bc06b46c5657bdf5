//! Random requests in both directions, against carrying them out one after another.

use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;
use softib_transport::packets::{BURST_BYTES, RequestError, Time, Work};
use softib_transport::{Opcode, QpType, SendFlags, Status};
use softib_wire::{Mtu, Psn};

use crate::for_each_seed;
use crate::host::{IOVA, KEY, MEMORY_BYTES, Received, payload, queue_pair, work};
use crate::network::{Faults, Network};

const REQUESTS: usize = 60;

fn connect(qp_type: QpType, faults: Faults, rng: &mut Rng) -> Network {
    let mtu = rng.choice(Mtu::ALL).unwrap();
    // Most are about to wrap, or to cross the middle.
    let mut psn =
        || Psn::new([0, 0, 1 << 23, rng.u32(..)][rng.usize(..4)].wrapping_sub(rng.u32(..200)));
    let (psns, depths) = ([psn(), psn()], [rng.u8(1..=16), rng.u8(1..=16)]);
    let qps = [0, 1].map(|side| {
        let mut qp = queue_pair(qp_type, mtu);
        let attributes = &mut qp.attributes;
        (attributes.sq_psn, attributes.rq_psn) = (psns[side], psns[side ^ 1]);
        (attributes.max_rd_atomic, attributes.max_dest_rd_atomic) =
            (depths[side], depths[side ^ 1]);
        attributes.min_rnr_timer = rng.u8(1..20);
        qp
    });
    Network::new(&qps, faults, rng.fork())
}

/// Around the ends of packets, of bursts, and of a long READ's parts.
fn draw_length(mtu: Mtu, rng: &mut Rng) -> u32 {
    let near = match rng.u8(..20) {
        0 => BURST_BYTES * rng.u32(1..=2),
        1 => mtu.bytes() * 32 * rng.u32(1..=2),
        2..6 => rng.u32(..mtu.bytes() * 8),
        _ => mtu.bytes() * rng.u32(..4),
    };
    (near + [0, 1, 2, 2, 3, 6][rng.usize(..6)]).saturating_sub(2)
}

fn range(work: &Work) -> Range<usize> {
    let start = (work.address - IOVA) as usize;
    start..start + work.length as usize
}

fn draw_requests(qp_type: QpType, mtu: Mtu, rng: &mut Rng) -> Vec<Work> {
    let is_on_wire = |opcode: &Opcode| !opcode.is_local() && qp_type.allows(*opcode);
    // An uneven mix gives long runs of one kind.
    let all: Vec<_> = Opcode::ALL.into_iter().filter(is_on_wire).collect();
    let mix: Vec<_> = (0..rng.usize(1..16)).map(|_| all[rng.usize(..all.len())]).collect();
    let mut unfenced_reads: Vec<Range<usize>> = Vec::new();
    let draw = |_| {
        let opcode = mix[rng.usize(..mix.len())];
        let length = if opcode.takes_word() { 8 } else { draw_length(mtu, rng) };
        let offset = match opcode.takes_word() || rng.u8(..4) == 0 {
            true => rng.usize(..3) * 8,
            false => rng.usize(..=MEMORY_BYTES - length as usize),
        };
        let mut work = Work {
            address: IOVA + offset as u64,
            immediate: rng.u32(..),
            compare_or_add: rng.u64(..),
            swap: rng.u64(..),
            ..work(opcode, length)
        };
        // Without a fence, a READ that is repeated may see what later requests wrote.
        let own = range(&work);
        let needs_fence = (opcode.is_write() || opcode.takes_word())
            && unfenced_reads.iter().any(|read| read.start < own.end && own.start < read.end);
        if needs_fence || rng.u8(..20) == 0 {
            work.flags |= SendFlags::FENCE;
            unfenced_reads.clear();
        }
        work.flags.set(SendFlags::SOLICITED, rng.bool());
        unfenced_reads.extend((opcode == Opcode::Read).then_some(own));
        work
    };
    (0..REQUESTS).map(draw).collect()
}

/// Gives the bytes that come back. Makes half of all comparisons succeed.
fn carry_out(work: &mut Work, memory: &mut [u8]) -> Vec<u8> {
    let target = &mut memory[range(work)];
    let before = if work.opcode.fetches() { target.to_vec() } else { Vec::new() };
    let word = before.first_chunk().copied().map_or(0, u64::from_ne_bytes);
    match work.opcode {
        Opcode::Write | Opcode::WriteWithImmediate | Opcode::AtomicWrite => {
            target.copy_from_slice(payload(work))
        }
        Opcode::FetchAdd => {
            target.copy_from_slice(&word.wrapping_add(work.compare_or_add).to_ne_bytes())
        }
        Opcode::CompareSwap if work.swap.is_multiple_of(2) => {
            work.compare_or_add = word;
            target.copy_from_slice(&work.swap.to_ne_bytes());
        }
        _ => {}
    }
    before
}

/// Mostly in clumps.
fn times(rng: &mut Rng) -> impl Iterator<Item = Time> + use<> {
    let mut rng = rng.fork();
    std::iter::successors(Some(Time::ZERO), move |last| {
        Some(*last + Duration::from_micros(if rng.u8(..10) == 0 { rng.u64(..3000) } else { 0 }))
    })
}

/// Responders that `hinder` post their receives late, or are busy at times.
fn exchange(faults: Faults, hinder: bool, rng: &mut Rng) -> Network {
    let mut network = connect(QpType::Rc, faults, rng);
    let plans = [0, 1].map(|side| {
        let mut requests = draw_requests(QpType::Rc, network.hosts[side].qp.mtu(), rng);
        let peer = &mut network.hosts[side ^ 1];
        let mut memory = peer.program.memory.clone();
        let results: Vec<_> = requests.iter_mut().map(|it| carry_out(it, &mut memory)).collect();
        let received: Vec<_> = requests.iter().filter_map(Received::of).collect();
        if hinder && rng.bool() {
            peer.program.receives = 0;
            peer.receives = times(rng).map(|at| at * 10).skip(5).take(received.len()).collect();
        }
        peer.program.busy = if hinder && rng.bool() { 0.02 } else { 0.0 };
        network.hosts[side].sends = times(rng).zip(requests.iter().copied()).collect();
        (requests, results, received, memory)
    });
    network.run();
    for (side, (requests, results, received, memory)) in plans.into_iter().enumerate() {
        let (host, peer) = (&network.hosts[side], &network.hosts[side ^ 1].program);
        assert_eq!((host.failure, host.completed.len()), (None, requests.len()));
        for (index, (done, bytes)) in host.completed.iter().enumerate() {
            assert_eq!(done.immediate, requests[index].immediate, "completion {index}");
            assert!(*bytes == results[index], "request {index} fetched other bytes: {done:?}");
        }
        assert!(peer.received == received, "the receives differ");
        assert!(peer.memory == memory, "the memory differs");
        let placed = requests.iter().filter(|work| !work.opcode.has_response());
        assert_eq!(peer.placed_bytes, placed.map(|work| work.length as usize).sum());
        assert_eq!(peer.atomics, requests.iter().filter(|work| work.opcode.takes_word()).count());
    }
    network
}

#[test]
fn rc_is_exact_under_5_percent_loss_and_every_other_fault() {
    for_each_seed(100, |rng| drop(exchange(Faults::ALL, true, rng)));
}

#[test]
fn rc_is_exact_under_any_mix_of_faults() {
    for_each_seed(100, |rng| drop(exchange(Faults::draw(rng), true, rng)));
}

#[test]
fn a_perfect_link_repeats_nothing() {
    for_each_seed(40, |rng| {
        let network = exchange(Faults::default(), false, rng);
        assert!(network.hosts.iter().all(|host| host.requester.repeated_packets == 0));
    });
}

#[test]
fn a_wrong_key_fails_its_own_request_and_stops_the_rest() {
    for_each_seed(40, |rng| {
        let mut network = connect(QpType::Rc, Faults::default(), rng);
        let mut requests = draw_requests(QpType::Rc, network.hosts[0].qp.mtu(), rng);
        let (bad, mut memory) = (rng.usize(..REQUESTS), network.hosts[1].program.memory.clone());
        let opcode = rng.choice([Opcode::Write, Opcode::Read, Opcode::FetchAdd]).unwrap();
        requests[bad] = Work { key: KEY + 1, ..work(opcode, 8) };
        requests[..bad].iter_mut().for_each(|work| drop(carry_out(work, &mut memory)));
        network.hosts[0].sends = times(rng).zip(requests).collect();
        network.run();
        let host = &network.hosts[0];
        assert_eq!(host.completed.len(), bad);
        assert_eq!(host.failure.unwrap().1, RequestError::Nak(Status::RemoteAccess));
        assert!(network.hosts[1].program.memory == memory);
    });
}

#[test]
fn uc_messages_arrive_whole_or_not_at_all() {
    for_each_seed(100, |rng| {
        let faults = [Faults::ALL, Faults::draw(rng), Faults::default()][rng.usize(..3)];
        let mut network = connect(QpType::Uc, faults, rng);
        let requests = draw_requests(QpType::Uc, network.hosts[0].qp.mtu(), rng);
        let sent: Vec<_> = requests.iter().filter_map(Received::of).collect();
        network.hosts[0].sends = times(rng).zip(requests).collect();
        network.run();
        assert_eq!(network.hosts[0].completed.len(), REQUESTS);
        assert!(network.sent.iter().all(|sent| sent.1 == 0), "UC has no answers");
        let received = &network.hosts[1].program.received;
        assert!(received.iter().all(|message| sent.contains(message)));
        // Any first packet starts a message, so only the network keeps them single and in order.
        if faults.duplication + faults.reordering + faults.delay == 0.0 {
            let mut rest = sent.iter();
            assert!(received.iter().all(|message| rest.any(|next| next == message)));
            assert!(faults.loss + faults.corruption > 0.0 || *received == sent);
        }
    });
}
