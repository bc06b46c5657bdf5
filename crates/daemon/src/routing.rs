//! Takes what has changed in the subnet to the QPs, the open devices and the packet link.

use std::time::{Duration, Instant};

use softib_control::Failure;
use softib_transport::Port;

use crate::handles::AdapterId;
use crate::link::PacketLink;
use crate::management;
use crate::management::{Managers, Reached, Switch};
use crate::objects::Objects;
use crate::ports::{Break, PortChange, Subnet};
use crate::timers::{Timer, Timers};

/// With more adapters in use, the routes between them are followed for a batch of changes.
const FOLLOWED_AT_ONCE: usize = 16;
const BATCH_TIME_PER_PAIR: Duration = Duration::from_micros(1);
const TRAP_PERIOD: Duration = Duration::from_millis(250);

/// Carries MADs through the subnet, and makes QPs and open devices follow its changes.
pub struct Routing<'a> {
    pub objects: &'a mut Objects,
    pub subnet: &'a mut Subnet,
    pub timers: &'a mut Timers,
    pub link: &'a mut PacketLink,
    pub managers: &'a mut Managers,
    pub switch: &'a mut Switch,
}

impl Routing<'_> {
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
    pub fn apply_outages(&mut self, breaks: Vec<(Break, String)>) {
        self.account_traffic();
        self.link.barred = self.subnet.set_breaks(breaks);
        self.follow_ports();
        self.follow_all_routes();
        self.send_traps(false);
    }

    fn follow_ports(&mut self) {
        // Before and after the built-in manager, so that a link which it repairs at once is seen to
        // drop.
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

    /// Publishes which adapters reach which.
    pub fn follow_all_routes(&mut self) {
        self.timers.cancel(Timer::Routes);
        if self.subnet.publish_all_routes(self.objects.fabric) {
            self.objects.renew_routes();
        }
    }

    fn account_traffic(&mut self) {
        self.objects.meters.account_all(&self.objects.qps, self.subnet);
    }

    /// Brings the counters up to date in the view that shows these adapters.
    pub fn write_counters(&mut self, adapters: &[AdapterId]) -> Result<(), Failure> {
        let counters = self.objects.meters.totals(self.subnet);
        self.subnet.write_counters(adapters, &counters)
    }

    /// Gives the QPs of a port what has changed there.
    fn follow_port(&mut self, change: &PortChange) {
        if let Some(port) = change.port {
            for qpn in self.objects.qps.handles_where(|qp| qp.adapter() == change.adapter) {
                self.objects.qps[qpn].config.qp.port = port;
                self.objects.publish_qp(qpn);
            }
        }
        if change.is_readdressed {
            self.objects.renew_routes();
        }
    }

    /// Sends the traps that are new, and with `again` those that have not been repressed.
    pub fn send_traps(&mut self, again: bool) {
        for (from, lid, trap) in self.subnet.topology.network.send_traps(again) {
            self.carry_mad(self.timers.now(), |switch, view| {
                switch.carry_smp(view, from, lid, trap)
            });
        }
        if self.subnet.topology.network.has_traps() {
            self.timers.set(Timer::Traps, TRAP_PERIOD);
        }
    }

    /// Lends the switch what a MAD passes through, and follows what that has changed.
    pub fn carry_mad(
        &mut self,
        now: Instant,
        carry: impl FnOnce(&mut Switch, &mut management::View) -> Reached,
    ) {
        let mut view = management::View {
            now,
            fabric: self.objects.fabric,
            subnet: self.subnet,
            managers: self.managers,
            link: self.link,
            recorder: &self.objects.recorder,
            account_traffic: &mut |subnet| {
                self.objects.meters.account_all(&self.objects.qps, subnet)
            },
        };
        if carry(self.switch, &mut view) == Reached::SubnetAgent {
            self.follow_network();
        }
    }
}
