//! Takes programs under libsdp to their nodes, and packets to and from SDP's bridges.

use softib_control::{Failure, NodeSettings};

use crate::answer::Answer;
use crate::registry::Registry;
use crate::sdp;
use crate::sdp::{Event, Family, Sdp};

impl Registry {
    /// Lends SDP what it needs of the other parts, and follows up its events.
    pub fn with_sdp<T>(&mut self, act: impl FnOnce(&mut Sdp, &mut sdp::View) -> T) -> T {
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
                Event::PluggedIn => self.send_traps(false),
                Event::NodeReleased => self.plan_closing_sockets(),
                Event::Traffic(run, tally) => {
                    self.runs.entry(run).and_modify(|total| total.add(tally));
                }
            }
        }
        outcome
    }

    /// Admits a family of processes, and answers with the board.
    pub fn attach_sdp(
        &mut self,
        namespace: u64,
        node_settings: NodeSettings,
        device: Option<String>,
    ) -> Result<(Family, Answer), Failure> {
        self.join_node(&node_settings, false)?;
        let device = self.subnet.devices_of(&node_settings.node, device.as_slice())?.swap_remove(0);
        // A Hello from another host needs an adapter to arrive at.
        self.adapter(&node_settings.node, &device)?;
        self.publish_link_settings();
        self.sdp.attach(namespace, node_settings.node, device)
    }

    pub fn detach_sdp(&mut self, family: &Family) {
        self.sdp.detach(family);
        self.plan_closing_sockets();
    }

    pub fn publish_link_settings(&self) {
        self.sdp.publish_link_settings(&self.link);
    }

    pub fn serve_sdp(&mut self) {
        self.with_sdp(Sdp::serve);
    }

    /// Gives every bridge a turn. True if some have more to send.
    pub fn flush_bridges(&mut self) -> bool {
        for qpn in self.sdp.bridge_numbers() {
            self.link.touch(qpn);
        }
        self.receive_packets();
        self.run_timers();
        self.sdp.has_unsent()
    }

    /// Resets the connections that are left, and tells their peers.
    pub fn end_bridges(&mut self) {
        self.with_sdp(Sdp::end_bridges);
        self.carry_packets();
    }
}
