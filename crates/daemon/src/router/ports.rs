//! Takes what has changed in the subnet to the QPs, the open devices and the packet link.

use std::time::Duration;

use softib_control::{Failure, NodeSettings};
use softib_transport::Port;

use crate::handles::AdapterId;
use crate::ports::PortChange;
use crate::registry::Registry;
use crate::timers::Timer;

/// With more adapters in use, the routes between them are followed for a batch of changes.
const FOLLOWED_AT_ONCE: usize = 16;
const BATCH_TIME_PER_PAIR: Duration = Duration::from_micros(1);

impl Registry {
    /// A node's adapter, which is plugged in if it is new.
    pub fn adapter(&mut self, node: &str, name: &str) -> Result<AdapterId, Failure> {
        if let Some(known) = self.subnet.named(node, name) {
            return Ok(known);
        }
        let new = self.subnet.plug_in(self.objects.fabric, node, name)?;
        self.send_traps(false);
        Ok(new)
    }

    /// Follows the network, after anything that may have changed it.
    pub fn follow_network(&mut self) {
        if self.subnet.topology.network.has_changed() {
            self.follow_ports();
            self.send_traps(false);
        }
    }

    /// Makes the ports that reach other hosts follow their network interfaces.
    pub fn follow_interfaces(&mut self) {
        if self.subnet.update_interfaces(|before| self.link.interfaces(before)) {
            self.account_traffic();
            self.follow_ports();
        }
    }

    /// Makes ports, routes and the packet link follow the outages.
    pub fn apply_outages(&mut self) {
        self.account_traffic();
        self.link.barred = self.subnet.set_breaks(self.faults.breaks());
        self.follow_ports();
        self.follow_all_routes();
        self.send_traps(false);
    }

    fn follow_ports(&mut self) {
        // Before and after the built-in manager, so that a link which it repairs at once is seen to drop.
        let mut changes = self.update_ports();
        self.subnet.topology.network.settle();
        changes.extend(self.update_ports());
        let count = self.subnet.adapters.count();
        if count <= FOLLOWED_AT_ONCE || changes.iter().any(|change| !change.events.is_empty()) {
            self.follow_all_routes();
        } else {
            self.timers.set(Timer::Routes, BATCH_TIME_PER_PAIR * (count * count) as u32);
        }
        for PortChange { adapter, events, .. } in changes {
            for event in events {
                for context in self.objects.devices.contexts.handles_where(|context| {
                    context.adapter == adapter && context.failure.is_none()
                }) {
                    self.objects.raise(context, event, Port::NUMBER.into());
                }
            }
        }
    }

    fn update_ports(&mut self) -> Vec<PortChange> {
        let changes = self.subnet.update_ports();
        for change in &changes {
            self.follow_port(change);
        }
        changes
    }

    pub fn follow_all_routes(&mut self) {
        self.timers.cancel(Timer::Routes);
        if self.subnet.publish_all_routes(self.objects.fabric) {
            self.objects.renew_routes();
        }
    }

    pub fn account_traffic(&mut self) {
        self.objects.meters.account_all(&self.objects.qps, &mut self.subnet);
    }

    /// Brings the counters up to date in the view that shows these adapters.
    pub fn write_counters(&mut self, adapters: &[AdapterId]) -> Result<(), Failure> {
        let counters = self.objects.meters.totals(&self.subnet);
        self.subnet.write_counters(adapters, &counters)
    }

    /// Writes a tree for a program that only looks at `/sys` or `/dev`, and gives its directory.
    pub fn show_view(
        &mut self,
        node_settings: &NodeSettings,
        devices: &[String],
        with_counters: bool,
    ) -> Result<String, Failure> {
        let devices = self.subnet.devices_of(&node_settings.node, devices)?;
        self.join_node(node_settings, false)?;
        let adapters: Vec<_> = devices
            .iter()
            .map(|name| self.adapter(&node_settings.node, name))
            .collect::<Result<_, _>>()?;
        if with_counters {
            self.write_counters(&adapters)?;
        }
        self.subnet.sysfs_tree(&adapters)
    }
}
