//! Carries packets, MADs and their events to the QPs, bridges and agents that they concern.

use std::time::Duration;

use softib_control::{AgentRequest, Failure};
use softib_wire::Network;

use super::Registry;
use crate::answer::Answer;
use crate::handles::{AdapterId, Qpn};
use crate::link::Envelope;
use crate::management::{Event, MadPortId, Taken};
use crate::sdp;
use crate::sdp::Sdp;
use crate::timers::Timer;

/// How long local packets may keep the daemon from its other work.
const TURN: Duration = Duration::from_millis(2);
/// After this many bytes a receiver answers, so that its sender's window keeps moving.
const BYTES_PER_ANSWER: usize = 120 << 10;
const MESSAGES_PER_TURN: usize = 64;

impl Registry {
    /// Gives a turn to the QP or the bridge that has this number.
    pub(super) fn visit(&mut self, qpn: Qpn) {
        if self.sdp.has_bridge(qpn) {
            self.with_sdp(|sdp, view| sdp.cross_bridge(view, qpn));
        } else {
            self.deferred().visit(qpn);
        }
    }

    /// Carries MADs and packets until nothing more is to be done, or the turn is over.
    pub(super) fn carry_packets(&mut self) {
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
    pub(crate) fn receive_packets(&mut self) {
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
        let qpn = Qpn(header.dest_qpn);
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

    /// Carries MADs and events until all ports are quiet.
    pub(super) fn run_managers(&mut self) {
        while self.managers.is_busy() {
            let now = self.read_clock();
            let Some((adapter, event)) = self.managers.poll(now, &mut self.subnet) else {
                continue;
            };
            match event {
                Event::Cm(comm, event) => {
                    if !self
                        .with_sdp(|sdp, view| sdp.handle_cm_event(view, (adapter, comm), &event))
                    {
                        self.with_cm(|cm, view| cm.handle_event(view, adapter, comm, event));
                    }
                }
                Event::Mad(event) => self.mad_ports.deliver(adapter, event),
                Event::Transmit(datagram) => {
                    self.routing()
                        .carry_mad(now, |switch, view| switch.carry(view, adapter, datagram));
                }
                Event::Deadline(time) => self.timers.set_at(Timer::Manager(adapter), time),
            }
        }
    }

    pub(super) fn claim_sm(&mut self, adapter: AdapterId) -> Result<Answer, Failure> {
        // It may have closed the device just now.
        if let Some(holder) = self.mad_ports.sm_at(adapter) {
            self.serve_mad_port(holder);
        }
        let answer = self.mad_ports.claim_sm(&mut self.subnet, adapter)?;
        self.routing().follow_network();
        Ok(answer)
    }

    pub(super) fn register_agent(
        &mut self,
        port: MadPortId,
        request: AgentRequest,
    ) -> Result<u32, Failure> {
        // A port that was closed just now has given its methods up.
        if request.methods != 0 {
            for other in self.mad_ports.handles() {
                self.serve_mad_port(other);
            }
        }
        self.mad_ports.register_agent(&self.subnet, &mut self.managers, port, request)
    }

    pub(super) fn unregister_agent(&mut self, port: MadPortId, agent: u32) -> Result<(), Failure> {
        while self.take_message(port) {}
        self.mad_ports.unregister_agent(&self.subnet, &mut self.managers, port, agent)
    }

    pub(crate) fn serve_mad_port(&mut self, port: MadPortId) {
        self.mad_ports.flush_backlog(port);
        for _ in 0..MESSAGES_PER_TURN {
            if !self.take_message(port) {
                break;
            }
        }
    }

    /// False if there is none.
    fn take_message(&mut self, port: MadPortId) -> bool {
        match self.mad_ports.take_message(&mut self.subnet, &mut self.managers, port) {
            Taken::Nothing => return false,
            Taken::Sent => self.run_managers(),
            Taken::ManagerLeft => self.routing().follow_network(),
            Taken::Other => {}
        }
        true
    }

    /// Lends SDP what it needs of the other parts, and follows up its events.
    pub(super) fn with_sdp<T>(&mut self, act: impl FnOnce(&mut Sdp, &mut sdp::View) -> T) -> T {
        let mut view = sdp::View {
            fabric: self.objects.fabric,
            timers: &mut self.timers,
            subnet: &mut self.subnet,
            managers: &mut self.managers,
            link: &mut self.link,
            live_qps: self.objects.qps.count(),
            qp_numbers: &mut self.objects.qps.numbers,
            events: Vec::new(),
        };
        let outcome = act(&mut self.sdp, &mut view);
        for event in view.events {
            match event {
                sdp::Event::PluggedIn => self.routing().send_traps(false),
                sdp::Event::NodeReleased => self.plan_closing_sockets(),
                sdp::Event::Traffic(run, tally) => self.runs.add(run, tally),
            }
        }
        outcome
    }

    pub(crate) fn publish_link_settings(&self) {
        self.sdp.publish_link_settings(&self.link);
    }

    pub(crate) fn serve_sdp(&mut self) {
        self.with_sdp(Sdp::serve);
    }

    /// Gives every bridge a turn. True if some have more to send.
    pub(crate) fn flush_bridges(&mut self) -> bool {
        for qpn in self.sdp.bridge_numbers() {
            self.link.touch(qpn);
        }
        self.receive_packets();
        self.run_timers();
        self.sdp.has_unsent()
    }

    /// Resets the connections that are left, and tells their peers.
    pub(crate) fn end_bridges(&mut self) {
        self.with_sdp(Sdp::end_bridges);
        self.carry_packets();
    }
}
