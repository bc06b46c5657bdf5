//! Carries packets from the link to QPs and bridges, and gives those their turns.

use std::time::Duration;

use softib_wire::Network;

use crate::link::Envelope;
use crate::registry::Registry;
use crate::timers::Timer;

/// How long local packets may keep the daemon from its other work.
const TURN: Duration = Duration::from_millis(2);
/// After this many bytes a receiver answers, so that its sender's window keeps moving.
const BYTES_PER_ANSWER: usize = 120 << 10;

impl Registry {
    /// Gives a turn to the QP or the bridge that has this number.
    pub fn visit(&mut self, qpn: u32) {
        if self.sdp.has_bridge(qpn) {
            self.with_sdp(|sdp, view| sdp.cross_bridge(view, qpn));
        } else {
            self.deferred().visit(qpn);
        }
    }

    /// Carries MADs and packets until nothing more is to be done, or the turn is over.
    pub fn carry_packets(&mut self) {
        let started = self.read_clock();
        for qpn in self.link.answer_marks() {
            if self.objects.qps.get(qpn).is_some() {
                self.timers.set(Timer::Sends(qpn), Duration::ZERO);
            }
        }
        loop {
            self.run_managers();
            self.answer_touched();
            if !self.link.flush(&mut self.timers) {
                break;
            }
            self.deliver_local();
            if self.read_clock() - started > TURN {
                self.timers.set(Timer::Packets, Duration::ZERO);
                break;
            }
        }
        if let Some(capture) = &mut self.link.capture {
            capture.flush();
        }
    }

    /// Takes the packets that have come from other hosts.
    pub fn receive_packets(&mut self) {
        let mut inbox = self.link.take_inbox();
        for address in self.link.addresses().collect::<Vec<_>>() {
            self.link.receive(address, &mut inbox);
            let mut unanswered = 0;
            for datagram in &inbox.datagrams {
                let envelope = Envelope::from_host(datagram.ip.source, datagram.ip.destination);
                let network =
                    Network::Roce { ip: datagram.ip, source_port: datagram.source_port, id: 0 };
                for packet in inbox.packets(datagram) {
                    self.route_packet(&envelope, network, packet);
                    unanswered += packet.len();
                }
                if unanswered >= BYTES_PER_ANSWER {
                    unanswered = 0;
                    self.answer_touched();
                    self.link.send_remote();
                }
            }
        }
        self.arrivals().finish_placement();
        self.link.keep_inbox(inbox);
    }

    fn deliver_local(&mut self) {
        let frames = self.link.take_local();
        for (envelope, range) in &frames.list {
            self.route_packet(envelope, envelope.network(), &frames.bytes[range.clone()]);
        }
        self.arrivals().finish_placement();
    }

    fn route_packet(&mut self, envelope: &Envelope, mut network: Network, bytes: &[u8]) {
        let Some((header, payload)) = self.link.admit(envelope, &mut network, bytes) else {
            return;
        };
        let qpn = header.dest_qpn;
        let packet = (&header, payload);
        if self.sdp.has_bridge(qpn) {
            self.arrivals().finish_placement();
            let outcome = self.with_sdp(|sdp, view| sdp.deliver(view, qpn, envelope, packet));
            self.arrivals().conclude(qpn, envelope, &header, outcome);
        } else {
            self.arrivals().arrive((envelope, network.grh()), packet);
        }
    }

    fn answer_touched(&mut self) {
        self.arrivals().deliver_overdue();
        self.arrivals().finish_placement();
        for qpn in self.link.take_touched() {
            self.visit(qpn);
        }
    }
}
