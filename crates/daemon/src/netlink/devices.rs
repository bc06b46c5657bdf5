//! nldev's commands, and its descriptions of devices, ports and counters.

use rustix::io::Errno;
use softib_control::{AdapterInfo, Condition};
use softib_transport::{Link, Port};
use softib_wire::netlink::{Attributes, Request};

use super::View;
use super::codes::attribute::*;
use super::codes::{NLDEV, command, table};
use super::resources::Kind;
use crate::handles::AdapterId;
use crate::sysfs::Node;

const CHANNEL_ADAPTER: u8 = 1;
const SHARED_BY_NAMESPACES: u8 = 1;
const NO_AUTOMATIC_COUNTERS: u32 = 0;

/// An adapter as one socket sees it.
#[derive(Clone, Copy)]
pub struct Device<'a> {
    index: u32,
    pub adapter: AdapterId,
    info: &'a AdapterInfo,
}

impl Device<'_> {
    /// How every message about it begins.
    pub fn handle(self) -> Attributes {
        Attributes::default().u32(DEV_INDEX, self.index).text(DEV_NAME, &self.info.name)
    }

    fn port_handle(self) -> Attributes {
        self.handle().u32(PORT_INDEX, Port::NUMBER.into())
    }

    fn describe(self) -> Attributes {
        // Here the port's number stands for the count of ports.
        self.port_handle()
            .text(FW_VERSION, AdapterInfo::FIRMWARE)
            .u64(NODE_GUID, self.info.node_guid)
            .u64(SYS_IMAGE_GUID, self.info.system_guid)
            .u8(DEV_NODE_TYPE, CHANNEL_ADAPTER)
            .text(DEV_PROTOCOL, if self.info.port.link == Link::Roce { "roce" } else { "ib" })
    }

    fn describe_port(self) -> Attributes {
        let AdapterInfo { port, state, interface, .. } = self.info;
        let mut reply = self.port_handle();
        if port.link != Link::Roce {
            let second = u64::from(state.second_capabilities) << 32;
            reply = reply
                .u64(CAP_FLAGS, second | u64::from(state.capabilities))
                .u64(SUBNET_PREFIX, port.subnet_prefix)
                .u32(LID, port.lid.into())
                .u32(SM_LID, state.sm_lid.into())
                .u8(LMC, port.lmc);
        }
        reply = reply.u8(PORT_STATE, state.logical).u8(PORT_PHYS_STATE, state.physical);
        match interface {
            Some((name, index)) => reply.u32(NDEV_INDEX, *index).text(NDEV_NAME, name),
            None => reply,
        }
    }
}

impl View<'_> {
    /// The bodies of the replies. `adapters` are those that the asker has.
    pub(super) fn answer_nldev(
        &self,
        adapters: &[AdapterId],
        request: &Request,
    ) -> Result<Vec<Attributes>, Errno> {
        if !request.is_command() {
            return Ok(Vec::new());
        }
        let present = (0..).zip(adapters).filter_map(|(index, &adapter)| {
            let info = &self.objects.subnet.adapters.get(adapter)?.info;
            (info.condition != Condition::Removed).then_some(Device { index, adapter, info })
        });
        let all: Vec<_> = present.collect();
        let named = all.iter().copied().find(|device| request.u32(DEV_INDEX) == Some(device.index));
        let device = named.ok_or(Errno::INVAL);
        let port = match request.u32(PORT_INDEX) {
            Some(number) if number == u32::from(Port::NUMBER) => device,
            _ => Err(Errno::INVAL),
        };

        let code = request.kind.wrapping_sub(NLDEV);
        if let Some(kind) = Kind::listed_by(code) {
            let device = if request.attribute(PORT_INDEX).is_some() { port } else { device };
            return self.list_resources(device?, kind, request);
        }
        Ok(match (code, request.is_dump()) {
            (command::GET, true) => all.into_iter().map(Device::describe).collect(),
            (command::GET, false) => vec![device?.describe()],
            (command::PORT_GET, true) => vec![device?.describe_port()],
            (command::PORT_GET, false) => vec![port?.describe_port()],
            (command::RES_GET, true) => all.iter().map(|one| self.count_resources(*one)).collect(),
            (command::RES_GET, false) => vec![self.count_resources(device?)],
            (command::SYS_GET, false) => vec![describe_system()],
            (command::GET_CHARDEV, false) => vec![describe_node(named, request)?],
            // No QP or region has counters of its own.
            (command::STAT_GET, true) => device.map(|_| Vec::new())?,
            (command::STAT_GET, false) if request.attribute(STAT_RES).is_some() => {
                vec![port?.port_handle().u32(STAT_MODE, NO_AUTOMATIC_COUNTERS)]
            }
            (command::STAT_GET | command::STAT_GET_STATUS, false) => vec![self.statistics(port?)],
            _ => return Err(Errno::OPNOTSUPP),
        })
    }

    fn statistics(&self, device: Device) -> Attributes {
        let counters = crate::sysfs::driver_counters(
            &self.objects.meters.totals(self.objects.subnet)[device.adapter],
        );
        let rows = (0..).zip(counters).map(|(index, (name, value))| {
            Attributes::default()
                .text(STAT_HWCOUNTER_ENTRY_NAME, name)
                .u64(STAT_HWCOUNTER_ENTRY_VALUE, value)
                .u32(STAT_HWCOUNTER_INDEX, index)
        });
        device.port_handle().table(table::STAT_HWCOUNTERS, rows)
    }
}

fn describe_system() -> Attributes {
    Attributes::default()
        .u8(SYS_NETNS_MODE, SHARED_BY_NAMESPACES)
        .u8(SYS_MONITOR_MODE, 0)
        .u8(SYS_COPY_ON_FORK, 1)
}

fn describe_node(device: Option<Device>, request: &Request) -> Result<Attributes, Errno> {
    let kind = request.text(CHARDEV_TYPE).ok_or(Errno::INVAL)?;
    let mut nodes = vec![Node::rdma_cm()];
    if request.attribute(DEV_INDEX).is_some() {
        let device = device.ok_or(Errno::INVAL)?;
        nodes.extend(Node::of_adapter(device.index, device.info));
    }
    let node = nodes.into_iter().find(|node| node.kind == kind).ok_or(Errno::NOENT)?;
    Ok(Attributes::default()
        .u64(CHARDEV, rustix::fs::makedev(node.major, node.minor))
        .u64(CHARDEV_ABI, node.abi.into())
        .text(CHARDEV_NAME, &node.name))
}
