//! What SDP needs of the other parts, and what it has for the event loop.

use std::time::Instant;

use softib_adapter::fabric::Fabric;
use softib_control::{Failure, Tally};
use softib_management::{Manager, Time};

use crate::allocation::QpNumbers;
use crate::handles::AdapterId;
use crate::link::PacketLink;
use crate::management::Managers;
use crate::ports::Subnet;
use crate::timers::Timers;

/// What a process has in common with the children that it forks.
#[derive(Clone)]
pub struct Family {
    /// The inode of its network namespace.
    pub(super) namespace: u64,
    /// Its adapter goes by names, as an index would not outlast a change of the fabric's link.
    pub(super) node: String,
    pub(super) device: String,
}

/// Something that concerns the other parts.
#[derive(Debug)]
pub enum Event {
    /// The subnet has a new adapter.
    PluggedIn,
    /// A bridge has stopped using its node.
    NodeReleased,
    /// What a process that has ended moved for this `--require-traffic` run.
    Traffic(u64, Tally),
}

/// The other parts, for one call, packet or timeout.
pub struct View<'a> {
    pub fabric: &'a Fabric,
    pub timers: &'a mut Timers,
    pub subnet: &'a mut Subnet,
    pub managers: &'a mut Managers,
    pub link: &'a mut PacketLink,
    pub qp_numbers: &'a mut QpNumbers,
    /// How many QPs programs have.
    pub live_qps: usize,
    pub events: Vec<Event>,
}

impl View<'_> {
    pub(super) fn now(&self) -> Instant {
        self.timers.now()
    }

    /// The same on the managers' clock.
    pub(super) fn time(&self) -> Time {
        self.managers.time(self.now())
    }

    pub(super) fn manager(&mut self, adapter: AdapterId) -> &mut Manager {
        self.managers.at(self.subnet, adapter)
    }

    /// A family's adapter, which is plugged in again if the subnet has been rebuilt.
    pub(super) fn adapter_of(&mut self, family: &Family) -> Result<AdapterId, Failure> {
        if let Some(known) = self.subnet.named(&family.node, &family.device) {
            return Ok(known);
        }
        let new = self.subnet.plug_in(self.fabric, &family.node, &family.device)?;
        self.events.push(Event::PluggedIn);
        Ok(new)
    }
}
