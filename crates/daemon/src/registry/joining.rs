//! What programs must agree on: the fabric's link, capture and faults, and each node's address.

use std::fmt::Display;
use std::fs::File;
use std::net::IpAddr;
use std::time::Duration;

use softib_control::{Failure, LinkSettings, NodeSettings, SubnetPlan, check_name};
use softib_transport::Link;

use super::Registry;
use crate::link::Capture;
use crate::management::{Managers, Switch};
use crate::ports::Topology;
use crate::timers::Timer;

/// How long a node keeps its UDP port after its last program, for the last messages of its connections.
const PORT_LINGER: Duration = Duration::from_millis(300);

fn agree<T: PartialEq + Display>(
    option: &str,
    wanted: Option<T>,
    current: Option<T>,
) -> Result<(), Failure> {
    let Some(wanted) = wanted.filter(|wanted| Some(wanted) != current.as_ref()) else {
        return Ok(());
    };
    let how =
        current.map_or(format!("without {option}"), |current| format!("with {option} {current}"));
    Err(Failure::invalid(format!(
        "the fabric is in use {how}, so it cannot have {option} {wanted}: use another --fabric"
    )))
}

impl Registry {
    pub fn has_users(&self) -> bool {
        self.kept_up || !self.objects.members.is_empty() || self.sdp.nodes().next().is_some()
    }

    fn is_in_use(&self, node: &str) -> bool {
        self.objects
            .members
            .values()
            .map(|member| member.node.as_str())
            .chain(self.sdp.nodes())
            .any(|used| used == node)
    }

    /// Whether all that uses the node is bridges, which outlast their programs by a moment.
    fn has_only_bridges(&self, node: &str) -> bool {
        let users = self.sdp.nodes().filter(|used| *used == node).count();
        users > 0
            && users == self.sdp.bridged_nodes().filter(|used| *used == node).count()
            && self.objects.members.values().all(|member| member.node != node)
    }

    /// Has the caller try again, as for a busy port, if the obstacle `is_passing`.
    fn retried_if(&self, failure: Failure, is_passing: bool) -> Failure {
        if !is_passing {
            return failure;
        }
        Failure { errno: libc::EADDRINUSE, ..failure }
    }

    /// A launcher starts a capture `afresh`, and the programs under it go on with that.
    pub fn adopt_link_settings(
        &mut self,
        wanted: &LinkSettings,
        afresh: bool,
    ) -> Result<(), Failure> {
        self.change_link_settings(wanted, afresh)
            .map_err(|failure| self.retried_if_closing(failure))
    }

    fn retried_if_closing(&self, failure: Failure) -> Failure {
        let is_passing = !self.kept_up
            && self.objects.members.is_empty()
            && (1..=self.sdp.bridged_nodes().count()).contains(&self.sdp.nodes().count());
        self.retried_if(failure, is_passing)
    }

    fn change_link_settings(&mut self, wanted: &LinkSettings, afresh: bool) -> Result<(), Failure> {
        if self.has_users() {
            let shown = |path: &std::path::Path| format!("{path:?}");
            let capture = self.link.capture.as_ref().map(|capture| shown(&capture.path));
            agree("--link", wanted.link, Some(self.subnet.link))?;
            agree("--capture", wanted.capture.as_deref().map(shown), capture)?;
            return agree("--faults", wanted.faults, self.link.agreed_faults);
        }
        let link = wanted.link.unwrap_or_default();
        self.link.capture =
            wanted.capture.as_deref().map(|path| Capture::open(path, link, afresh)).transpose()?;
        self.link.set_faults(wanted.faults);
        if link != self.subnet.link {
            self.rebuild(link, Topology::default());
        }
        Ok(())
    }

    fn rebuild(&mut self, link: Link, topology: Topology) {
        for address in self.link.addresses().collect::<Vec<_>>() {
            self.link.close(address);
        }
        self.forget_faults(None);
        self.mad_ports.clear();
        self.objects.meters.clear();
        self.subnet.rebuild(link, topology);
        self.managers = Managers::new(self.timers.now(), self.chance.clone());
        self.switch = Switch::default();
    }

    pub fn keep_up(
        &mut self,
        link_settings: &LinkSettings,
        plan: SubnetPlan,
        dump: Option<File>,
    ) -> Result<(), Failure> {
        let link_in_use = self.has_users().then_some(self.subnet.link);
        let topology = self
            .subnet
            .topology
            .plan(link_settings.link, link_in_use, plan, dump)
            .map_err(|failure| self.retried_if_closing(failure))?;
        // Whoever asks for a subnet expects ports as InfiniBand has them.
        let link = link_settings.link.or(topology.is_some().then_some(Link::Ib));
        self.adopt_link_settings(&LinkSettings { link, ..link_settings.clone() }, true)?;
        if let Some(topology) = topology {
            self.rebuild(self.subnet.link, topology);
        }
        self.kept_up = true;
        Ok(())
    }

    /// The address that the node of a program has which asks for `node_settings`.
    fn check_address(&self, node_settings: &NodeSettings) -> Result<Option<IpAddr>, Failure> {
        let (node, current) = (&node_settings.node, self.subnet.address_of(&node_settings.node));
        let Some(wanted) = node_settings.address else {
            return Ok(current.filter(|_| self.kept_up || self.is_in_use(node)));
        };
        let holder =
            self.subnet.node_with(wanted).filter(|holder| holder != node && self.is_in_use(holder));
        if let Some(holder) = holder {
            return Err(Failure::invalid(format!("--addr {wanted} is in use by node {holder}")));
        }
        if current != Some(wanted) && self.is_in_use(node) {
            let how =
                current.map_or("without --addr".into(), |other| format!("with --addr {other}"));
            return Err(Failure::invalid(format!(
                "node {node} is in use {how}, so it cannot have --addr {wanted}: use another --node"
            )));
        }
        Ok(Some(wanted))
    }

    pub fn join_node(&mut self, node_settings: &NodeSettings, afresh: bool) -> Result<(), Failure> {
        check_name(&node_settings.node).map_err(Failure::invalid)?;
        let address = self.check_address(node_settings).map_err(|failure| {
            let holder = node_settings.address.and_then(|address| self.subnet.node_with(address));
            let is_passing = self.has_only_bridges(&node_settings.node)
                || holder.is_some_and(|node| self.has_only_bridges(node));
            self.retried_if(failure, is_passing)
        })?;
        self.adopt_link_settings(&node_settings.link_settings, afresh)?;
        if !self.is_in_use(&node_settings.node) {
            let on_network = address.filter(|_| self.subnet.link == Link::Roce);
            let is_networked = on_network.map_or(Ok(false), |address| self.link.open(address))?;
            self.subnet
                .set_address(&node_settings.node, address.map(|address| (address, is_networked)));
            self.follow_interfaces();
            self.plan_closing_sockets();
        }
        Ok(())
    }

    pub fn plan_closing_sockets(&mut self) {
        if self.link.addresses().next().is_some() {
            self.timers.cancel(Timer::Sockets);
            self.timers.set(Timer::Sockets, PORT_LINGER);
        }
    }

    pub fn close_idle_sockets(&mut self) {
        let of_nodes = self.link.addresses().filter(|address| !address.is_multicast());
        for address in of_nodes.collect::<Vec<_>>() {
            let node = self.subnet.node_with(address).map(str::to_owned);
            if !node.as_ref().is_some_and(|node| self.kept_up || self.is_in_use(node)) {
                self.link.close(address);
                node.inspect(|node| self.subnet.set_address(node, None));
            }
        }
        self.follow_interfaces();
    }
}
