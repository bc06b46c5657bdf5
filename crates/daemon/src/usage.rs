//! Who uses the fabric and its nodes, and what a newcomer must therefore agree to.

use std::fmt::Display;
use std::net::IpAddr;
use std::path::Path;

use softib_control::{Failure, LinkSettings, NodeSettings};

use crate::link::PacketLink;
use crate::members::Members;
use crate::ports::Subnet;
use crate::sdp::Sdp;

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

/// Has the caller try again, as for a busy port, if the obstacle `is_passing`.
fn retried_if(failure: Failure, is_passing: bool) -> Failure {
    if !is_passing {
        return failure;
    }
    Failure { errno: libc::EADDRINUSE, ..failure }
}

/// The users of the fabric, for those who only look.
pub struct Usage<'a> {
    pub kept_up: bool,
    pub members: &'a Members,
    pub sdp: &'a Sdp,
    pub subnet: &'a Subnet,
    pub link: &'a PacketLink,
}

impl Usage<'_> {
    pub fn has_users(&self) -> bool {
        self.kept_up || !self.members.is_empty() || self.sdp.nodes().next().is_some()
    }

    pub fn is_in_use(&self, node: &str) -> bool {
        self.members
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
            && self.members.values().all(|member| member.node != node)
    }

    /// Has the caller try again if only bridges are left on the fabric.
    pub fn retried_if_closing(&self, failure: Failure) -> Failure {
        let is_passing = !self.kept_up
            && self.members.is_empty()
            && (1..=self.sdp.bridged_nodes().count()).contains(&self.sdp.nodes().count());
        retried_if(failure, is_passing)
    }

    /// The address that the node of a program has which asks for `node_settings`.
    fn find_address(&self, node_settings: &NodeSettings) -> Result<Option<IpAddr>, Failure> {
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

    /// The same, with a refusal that has the caller try again if only bridges are in the way.
    pub fn check_address(&self, node_settings: &NodeSettings) -> Result<Option<IpAddr>, Failure> {
        self.find_address(node_settings).map_err(|failure| {
            let holder = node_settings.address.and_then(|address| self.subnet.node_with(address));
            let is_passing = self.has_only_bridges(&node_settings.node)
                || holder.is_some_and(|node| self.has_only_bridges(node));
            retried_if(failure, is_passing)
        })
    }

    /// Refuses settings other than those that the fabric has.
    pub fn check_link_settings(&self, wanted: &LinkSettings) -> Result<(), Failure> {
        let shown = |path: &Path| format!("{path:?}");
        let capture = self.link.capture.as_ref().map(|capture| shown(&capture.path));
        agree("--link", wanted.link, Some(self.subnet.link))?;
        agree("--capture", wanted.capture.as_deref().map(shown), capture)?;
        agree("--faults", wanted.faults, self.link.agreed_faults)
    }
}
