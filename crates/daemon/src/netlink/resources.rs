//! An adapter's objects, as `rdma resource` lists them.

use std::hash::Hash;
use std::net::IpAddr;

use rustix::io::Errno;
use softib_adapter::fabric::{MemberId, Xrc};
use softib_transport::Port;
use softib_wire::netlink::{Attributes, Request};
use softib_wire::{Endpoint, Host};

use super::View;
use super::codes::attribute::*;
use super::codes::{command, table};
use super::devices::Device;
use crate::cm::Phase;
use crate::handles::{AdapterId, Qpn};
use crate::objects::{Object, Qp, Table};

/// Readers offer a page, which this many of the longest entries fit.
const ENTRIES_PER_MESSAGE: usize = 8;
const XRC_INITIATOR: u8 = 9;
const XRC_TARGET: u8 = 10;
const BASIC_SRQ: u8 = 0;

/// An object's number, its process, and what else there is to say about it.
type Entry = (u32, MemberId, Attributes);

/// A kind of object.
pub struct Kind {
    name: &'static str,
    command: u16,
    table: [u16; 2],
    /// The attribute that holds an object's number.
    number: u16,
    list: fn(&View, AdapterId) -> Vec<Entry>,
}

#[rustfmt::skip]
const KINDS: [Kind; 7] = [
    Kind { name: "pd", command: command::RES_PD_GET, table: table::RES_PD, number: RES_PDN, list: pds },
    Kind { name: "cq", command: command::RES_CQ_GET, table: table::RES_CQ, number: RES_CQN, list: cqs },
    Kind { name: "qp", command: command::RES_QP_GET, table: table::RES_QP, number: RES_LQPN, list: qps },
    Kind { name: "cm_id", command: command::RES_CM_ID_GET, table: table::RES_CM_ID, number: RES_CM_IDN, list: ids },
    Kind { name: "mr", command: command::RES_MR_GET, table: table::RES_MR, number: RES_MRN, list: regions },
    Kind { name: "ctx", command: command::RES_CTX_GET, table: table::RES_CTX, number: RES_CTXN, list: contexts },
    Kind { name: "srq", command: command::RES_SRQ_GET, table: table::RES_SRQ, number: RES_SRQN, list: srqs },
];

impl Kind {
    pub fn listed_by(command: u16) -> Option<&'static Self> {
        KINDS.iter().find(|kind| kind.command == command)
    }
}

impl View<'_> {
    pub(super) fn count_resources(&self, device: Device) -> Attributes {
        let rows = KINDS.iter().map(|kind| {
            let count = (kind.list)(self, device.adapter).len() as u64;
            let row = Attributes::default().text(RES_SUMMARY_ENTRY_NAME, kind.name);
            row.u64(RES_SUMMARY_ENTRY_CURR, count)
        });
        device.handle().table(table::RES_SUMMARY, rows)
    }

    /// All for a dump, or else the one that the request names.
    pub(super) fn list_resources(
        &self,
        device: Device,
        kind: &Kind,
        request: &Request,
    ) -> Result<Vec<Attributes>, Errno> {
        let mut entries = (kind.list)(self, device.adapter);
        let row = |(number, member, details): &Entry| {
            let row = Attributes::default().u32(kind.number, *number).append(details);
            row.u32(RES_PID, self.objects.members[member].pid() as u32)
        };
        if !request.is_dump() {
            let wanted = request.u32(kind.number).ok_or(Errno::INVAL)?;
            let entry = entries.iter().find(|entry| entry.0 == wanted).ok_or(Errno::NOENT)?;
            return Ok(vec![device.handle().append(&row(entry))]);
        }
        entries.sort_by_key(|entry| entry.0);
        let message = |part: &[Entry]| device.handle().table(kind.table, part.iter().map(row));
        Ok(entries.chunks(ENTRIES_PER_MESSAGE).map(message).collect())
    }

    /// Describes those of `objects` that are on `adapter`.
    fn entries<H: Copy + Eq + Hash + Into<u32>, T>(
        &self,
        objects: &Table<H, T>,
        adapter: AdapterId,
        describe: impl Fn(&Object<T>) -> Attributes,
    ) -> Vec<Entry> {
        let handles = objects
            .handles_where(|object| self.objects.devices.adapter_of(object.owner) == adapter);
        let entry =
            |handle: H| (handle.into(), objects[handle].owner.member, describe(&objects[handle]));
        handles.into_iter().map(entry).collect()
    }
}

fn contexts(view: &View, adapter: AdapterId) -> Vec<Entry> {
    view.entries(&view.objects.devices.contexts, adapter, |_| Attributes::default())
}

fn pds(view: &View, adapter: AdapterId) -> Vec<Entry> {
    view.entries(&view.objects.devices.pds, adapter, |pd| {
        Attributes::default().u64(RES_USECNT, pd.users().into()).u32(RES_CTXN, pd.owner.context.0)
    })
}

fn cqs(view: &View, adapter: AdapterId) -> Vec<Entry> {
    view.entries(view.objects.cqs, adapter, |cq| {
        Attributes::default()
            .u32(RES_CQE, cq.config.depth)
            .u64(RES_USECNT, cq.users().into())
            .u32(RES_CTXN, cq.owner.context.0)
    })
}

fn regions(view: &View, adapter: AdapterId) -> Vec<Entry> {
    view.entries(&view.objects.keys.regions, adapter, |object| {
        let region = &object.region;
        Attributes::default()
            .u32(RES_RKEY, region.key)
            .u32(RES_LKEY, region.key)
            .u64(RES_IOVA, region.iova)
            .u64(RES_MRLEN, region.length)
            .u32(RES_PDN, region.pd)
    })
}

fn srqs(view: &View, adapter: AdapterId) -> Vec<Entry> {
    view.entries(view.objects.srqs, adapter, |srq| {
        Attributes::default().u8(RES_TYPE, BASIC_SRQ).u32(RES_PDN, srq.pd.0)
    })
}

fn qps(view: &View, adapter: AdapterId) -> Vec<Entry> {
    let mut entries = view.entries(view.objects.qps, adapter, |qp| describe_qp(view, qp));
    entries.retain(|(qpn, ..)| !view.objects.qps[Qpn(*qpn)].is_internal());
    entries
}

fn describe_qp(view: &View, object: &Object<Qp>) -> Attributes {
    let qp = &object.config.qp;
    let attributes = view.objects.qps.attributes(Qpn(qp.number));
    let qp_type = match object.config.xrc {
        None => qp.qp_type as u8,
        Some(Xrc::Initiator) => XRC_INITIATOR,
        Some(_) => XRC_TARGET,
    };
    let mut row = Attributes::default()
        .u32(PORT_INDEX, Port::NUMBER.into())
        .u8(RES_TYPE, qp_type)
        .u8(RES_STATE, qp.state() as u8)
        .u32(RES_SQ_PSN, attributes.sq_psn.value())
        .u32(RES_PDN, qp.pd);
    if qp.qp_type.is_connected() {
        row = row.u32(RES_RQPN, attributes.dest_qpn).u32(RES_RQ_PSN, attributes.rq_psn.value());
    }
    row
}

/// As on Linux, an id that listens on a wildcard shows on each device, and an unbound one on none.
fn ids(view: &View, adapter: AdapterId) -> Vec<Entry> {
    let mut entries = Vec::new();
    for (handle, id) in view.cm.ids() {
        let is_here = match id.adapter {
            Some(own) => own == adapter,
            None if id.phase != Phase::Listening => false,
            None => view.objects.members[&id.member].adapters.contains(&adapter),
        };
        if !is_here {
            continue;
        }
        let mut row = Attributes::default()
            .u32(PORT_INDEX, Port::NUMBER.into())
            .u32(RES_PS, id.space as u32)
            .u8(RES_STATE, state_code(id.phase));
        if let Some(qpn) = id.qpn {
            row = row.u32(RES_LQPN, qpn.0).u8(RES_TYPE, id.qp_type as u8);
        }
        for (attribute, endpoint) in [(RES_SRC_ADDR, id.local), (RES_DST_ADDR, id.remote)] {
            if let Some(address) = endpoint.and_then(socket_address) {
                row = row.bytes(attribute, &address);
            }
        }
        // The handle's halves are a member and a count, and the number has room for a part of each.
        let number = ((handle.0 >> 32) << 20 ^ handle.0) as u32;
        entries.push((number, id.member, row));
    }
    entries
}

/// Linux's `enum rdma_cm_state`.
fn state_code(phase: Phase) -> u8 {
    match phase {
        Phase::Idle => 0,
        Phase::AddressResolved => 2,
        Phase::RouteResolved => 4,
        Phase::Connected(_) => 5,
        Phase::Bound => 7,
        Phase::Listening => 8,
    }
}

/// A `sockaddr_storage`, if the host has an IP address.
fn socket_address(Endpoint { host, port }: Endpoint) -> Option<Vec<u8>> {
    let (family, rest) = match host {
        Host::Ip(IpAddr::V4(address)) => (libc::AF_INET, address.octets().to_vec()),
        Host::Ip(IpAddr::V6(address)) => {
            (libc::AF_INET6, [&[0; 4], &address.octets()[..]].concat())
        }
        Host::Gid(_) => return None,
    };
    let mut bytes = [&(family as u16).to_ne_bytes(), &port.to_be_bytes(), &rest[..]].concat();
    bytes.resize(size_of::<libc::sockaddr_storage>(), 0);
    Some(bytes)
}
