//! Answers `softib status`, `softib trace` and the call for a drawing of the subnet.

use softib_control::{FabricStatus, Failure};
use softib_transport::Link;

use super::Registry;
use crate::answer::{Answer, in_file};
use crate::status;

impl Registry {
    pub fn write_status(&self) -> Result<Answer, Failure> {
        let objects = self.objects.inventory(&self.subnet);
        let status = FabricStatus {
            daemon_pid: std::process::id() as i32,
            link: self.subnet.link,
            kept_up: self.kept_up,
            subnet: (self.subnet.link != Link::Roce).then(|| self.subnet.topology.status()),
            capture: self.link.capture.as_ref().map(|capture| capture.path.display().to_string()),
            capture_error: self
                .link
                .capture
                .as_ref()
                .and_then(|capture| Some(capture.error.as_ref()?.to_string())),
            faults: self.link.faults().map(|faults| faults.to_string()),
            packets: self.link.counters,
            reserved_bytes: self.objects.store.heap().reserved,
            adapters: status::adapters(&objects, &self.managers),
            processes: status::processes(&objects),
            qps: status::qps(&objects),
            sdp_sockets: self.sdp.statuses(),
            listeners: self.cm.listeners(&self.objects.members),
            connections: self.cm.connections(&self.objects.members, &self.managers),
            cm_ids: self.cm.count() as u64,
            communication_ids: self.managers.ids() as u64,
            injected: self.faults.statuses(&self.objects.members),
            errors: self.objects.recorder.errors(self.timers.now()),
        };
        in_file(&postcard::to_allocvec(&status).map_err(std::io::Error::other)?)
    }

    pub fn answer_trace(&mut self, switch: Option<bool>, clear: bool) -> Result<Answer, Failure> {
        let of_sdp = self.sdp.trace(switch, clear);
        let is_member = |member| self.objects.members.contains_key(&member);
        let log = self.objects.recorder.read_trace(
            self.objects.fabric.trace,
            of_sdp,
            switch,
            clear,
            is_member,
        );
        self.renew_attention();
        in_file(&postcard::to_allocvec(&log).map_err(std::io::Error::other)?)
    }

    pub fn draw(&self) -> Result<Answer, Failure> {
        match self.subnet.link {
            Link::Roce => Err(Failure::invalid("a RoCE fabric has no subnet to draw")),
            _ => in_file(self.subnet.topology.network.to_dot().as_bytes()),
        }
    }
}
