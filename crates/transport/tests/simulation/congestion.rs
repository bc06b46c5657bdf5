//! What a bounded queue carries that is of use.

use std::time::Duration;

use fastrand::Rng;
use softib_transport::packets::Time;
use softib_transport::{Opcode, QpType};
use softib_wire::Mtu;

use crate::host::{queue_pair, work};
use crate::network::{Bottleneck, Faults, Network};

const TIME_PER_PACKET: Duration = Duration::from_micros(2);
const PACKETS_PER_MESSAGE: u32 = 16;

/// The part of the queue's rate that arrives as new bytes, until the last sender has finished.
fn goodput(senders: u32, packets: u32, opcode: Opcode, loss: f64) -> f64 {
    let mut rng = Rng::with_seed(1);
    let qps = vec![queue_pair(QpType::Rc, Mtu::Bytes256); 2 * senders as usize];
    let mut network = Network::new(&qps, Faults { loss, ..Faults::default() }, rng.fork());
    let (time_per_packet, empty_at) = (TIME_PER_PACKET, Time::ZERO);
    network.bottleneck = Some(Bottleneck { packets, time_per_packet, empty_at });
    let messages = 4096 / senders;
    // A READ's bytes come the other way.
    let first = usize::from(opcode == Opcode::Read);
    for host in network.hosts.iter_mut().skip(first).step_by(2) {
        let start = Duration::from_micros(rng.u64(..100));
        (0..messages).for_each(|_| host.post(start, work(opcode, PACKETS_PER_MESSAGE * 256)));
    }
    network.run();
    for host in network.hosts.iter().skip(first).step_by(2) {
        assert_eq!((host.failure, host.completed.len()), (None, messages as usize));
    }
    let repeated: u64 = network.hosts.iter().map(|host| host.requester.repeated_packets).sum();
    let share = repeated as f64 / f64::from(PACKETS_PER_MESSAGE * messages * senders);
    assert!(share < 1.5, "{senders} senders of {opcode:?} repeat each packet {share} times");
    (TIME_PER_PACKET * PACKETS_PER_MESSAGE * messages * senders).div_duration_f64(network.now)
}

#[test]
fn many_senders_share_one_queue_without_collapse() {
    for opcode in [Opcode::Write, Opcode::Read] {
        for (senders, packets) in [(1, 64), (4, 64), (16, 256), (64, 256)] {
            let goodput = goodput(senders, packets, opcode, 0.0);
            assert!(goodput > 0.4, "{senders} senders of {opcode:?}: {goodput}");
        }
    }
}

#[test]
fn one_loss_in_a_thousand_leaves_half_of_the_rate() {
    for opcode in [Opcode::Write, Opcode::Read] {
        let [whole, lossy] = [0.0, 0.001].map(|loss| goodput(1, 1024, opcode, loss));
        assert!(whole > 0.95 && lossy > 0.5, "{opcode:?}: {whole} and {lossy}");
    }
}
