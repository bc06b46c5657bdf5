//! When a requester tries again, and when it gives up.

use std::time::Duration;

use softib_transport::packets::{RequestError, Time};
use softib_transport::{Opcode, QpType, rnr_delay};
use softib_wire::Mtu;

use crate::for_each_seed;
use crate::host::{queue_pair, work};
use crate::network::{Faults, LATENCY, Network};

/// 4.096 µs × 2^code, with a floor of 4 ms.
fn timeout(code: u8) -> Duration {
    Duration::from_nanos(4096 << code).max(Duration::from_millis(4))
}

#[test]
fn a_cut_link_gets_one_attempt_for_each_retry() {
    for (code, retries) in (1..=22).flat_map(|code| (0..=7).map(move |retries| (code, retries))) {
        let mut qp = queue_pair(QpType::Rc, Mtu::Bytes1024);
        (qp.attributes.timeout, qp.attributes.retry_count) = (code, retries);
        let mut network = Network::perfect(qp);
        network.faults.loss = 1.0;
        network.hosts[0].post(Time::ZERO, work(Opcode::Send, 8));
        network.run();
        let (timeout, attempts) = (timeout(code), u32::from(retries) + 1);
        assert_eq!(network.attempts(), Vec::from_iter((0..attempts).map(|n| timeout * n)));
        assert_eq!(network.hosts[0].failure, Some((timeout * attempts, RequestError::Unanswered)));
    }
}

/// After losses a requester also probes, and it has used retries before.
#[test]
fn a_cut_link_fails_on_time_whatever_came_before() {
    for_each_seed(100, |rng| {
        let mut qp = queue_pair(QpType::Rc, Mtu::Bytes1024);
        (qp.attributes.timeout, qp.attributes.retry_count) = (rng.u8(10..18), rng.u8(1..=7));
        let mut network = Network::new(&[qp; 2], Faults::default(), rng.fork());
        let opcode = rng.choice([Opcode::Send, Opcode::Write, Opcode::Read]).unwrap();
        network.faults.loss = 1.0;
        (0..3).for_each(|_| network.hosts[0].post(Time::ZERO, work(opcode, 100_000)));
        network.run_until(Time::ZERO);
        network.faults.loss = 0.0;
        network.run();

        let cut = network.now + Duration::from_micros(rng.u64(..1000));
        network.faults.loss = 1.0;
        // Later requests do not restart the timer.
        for later in 0..3 {
            network.hosts[0].post(cut + Duration::from_millis(later), work(opcode, 3000));
        }
        network.run();
        let end = cut + timeout(qp.attributes.timeout) * (qp.attributes.retry_count + 1).into();
        assert_eq!(network.hosts[0].completed.len(), 3);
        assert_eq!(network.hosts[0].failure, Some((end, RequestError::Unanswered)));
    });
}

#[test]
fn timeout_0_never_gives_up() {
    let mut qp = queue_pair(QpType::Rc, Mtu::Bytes1024);
    qp.attributes.timeout = 0;
    let mut network = Network::perfect(qp);
    network.faults.loss = 1.0;
    network.hosts[0].post(Time::ZERO, work(Opcode::Send, 8));
    network.run();
    assert_eq!((network.hosts[0].failure, network.hosts[0].requester.requests()), (None, 1));
}

#[test]
fn rnr_retries_wait_for_the_responders_timer_and_run_out() {
    for (timer, retries) in (0..32).flat_map(|timer| (0..7).map(move |retries| (timer, retries))) {
        let mut qp = queue_pair(QpType::Rc, Mtu::Bytes1024);
        (qp.attributes.rnr_retry, qp.attributes.retry_count) = (retries, 0);
        let mut network = Network::perfect(qp);
        network.hosts[1].qp.attributes.min_rnr_timer = timer;
        network.hosts[1].program.receives = 0;
        let opcode = [Opcode::Send, Opcode::WriteWithImmediate][usize::from(timer % 2)];
        network.hosts[0].post(Time::ZERO, work(opcode, 8));
        network.run();
        let (period, retries) = (rnr_delay(timer) + LATENCY * 2, u32::from(retries));
        assert_eq!(network.attempts(), Vec::from_iter((0..=retries).map(|n| period * n)));
        let end = period * retries + LATENCY * 2;
        assert_eq!(network.hosts[0].failure, Some((end, RequestError::NotReady)));
    }
}

#[test]
fn rnr_retry_7_waits_for_ever_and_resumes_at_once() {
    let mut qp = queue_pair(QpType::Rc, Mtu::Bytes1024);
    qp.attributes.min_rnr_timer = 0;
    let (mut network, posted) = (Network::perfect(qp), Duration::from_secs(100));
    network.hosts[1].program.receives = 0;
    network.hosts[1].receives.push_back(posted);
    network.hosts[0].post(Time::ZERO, work(Opcode::Send, 8));
    network.run();
    assert_eq!((network.hosts[0].completed.len(), network.now), (1, posted + LATENCY * 3));
}

#[test]
fn a_busy_responder_costs_no_timeout() {
    for code in [0, 14] {
        let mut qp = queue_pair(QpType::Rc, Mtu::Bytes1024);
        qp.attributes.timeout = code;
        let mut network = Network::perfect(qp);
        network.hosts[1].program.busy = 1.0;
        network.hosts[0].post(Time::ZERO, work(Opcode::Send, 8));
        network.run_until(Duration::from_millis(1));
        network.hosts[1].program.busy = 0.0;
        network.run_until(Duration::from_millis(5));
        assert_eq!(network.hosts[0].completed.len(), 1);
    }
}
