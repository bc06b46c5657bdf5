//! An adapter's objects, as `rdma resource` lists them.

use rustix::io::Errno;
use softib_adapter::control::Reply;
use softib_adapter::fabric::{MemberId, Xrc};
use softib_transport::{Port, QpType};
use softib_wire::netlink::{Attributes, Request};

use super::codes::attribute::*;
use super::codes::{command, table};
use super::devices::Device;
use crate::registry::table::{Object, Table};
use crate::registry::{Qp, Registry};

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
    list: fn(&Registry, usize) -> Vec<Entry>,
}

#[rustfmt::skip]
const KINDS: [Kind; 6] = [
    Kind { name: "pd", command: command::RES_PD_GET, table: table::RES_PD, number: RES_PDN, list: pds },
    Kind { name: "cq", command: command::RES_CQ_GET, table: table::RES_CQ, number: RES_CQN, list: cqs },
    Kind { name: "qp", command: command::RES_QP_GET, table: table::RES_QP, number: RES_LQPN, list: qps },
    Kind { name: "mr", command: command::RES_MR_GET, table: table::RES_MR, number: RES_MRN, list: regions },
    Kind { name: "ctx", command: command::RES_CTX_GET, table: table::RES_CTX, number: RES_CTXN, list: contexts },
    Kind { name: "srq", command: command::RES_SRQ_GET, table: table::RES_SRQ, number: RES_SRQN, list: srqs },
];

impl Kind {
    pub fn listed_by(command: u16) -> Option<&'static Self> {
        KINDS.iter().find(|kind| kind.command == command)
    }
}

impl Registry {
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
            row.u32(RES_PID, self.members[member].pid() as u32)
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
    fn entries<T>(
        &self,
        objects: &Table<T>,
        adapter: usize,
        describe: impl Fn(&Object<T>) -> Attributes,
    ) -> Vec<Entry> {
        let handles =
            objects.handles_where(|object| self.contexts[object.owner.context].adapter == adapter);
        let entry = |handle| (handle, objects[handle].owner.member, describe(&objects[handle]));
        handles.into_iter().map(entry).collect()
    }
}

fn contexts(registry: &Registry, adapter: usize) -> Vec<Entry> {
    registry.entries(&registry.contexts, adapter, |_| Attributes::default())
}

fn pds(registry: &Registry, adapter: usize) -> Vec<Entry> {
    registry.entries(&registry.pds, adapter, |pd| {
        Attributes::default().u64(RES_USECNT, pd.users.into()).u32(RES_CTXN, pd.owner.context)
    })
}

fn cqs(registry: &Registry, adapter: usize) -> Vec<Entry> {
    registry.entries(&registry.cqs, adapter, |cq| {
        Attributes::default()
            .u32(RES_CQE, cq.config.depth)
            .u64(RES_USECNT, cq.users.into())
            .u32(RES_CTXN, cq.owner.context)
    })
}

fn regions(registry: &Registry, adapter: usize) -> Vec<Entry> {
    registry.entries(&registry.regions, adapter, |object| {
        let region = &object.region;
        Attributes::default()
            .u32(RES_RKEY, region.key)
            .u32(RES_LKEY, region.key)
            .u64(RES_IOVA, region.iova)
            .u64(RES_MRLEN, region.length)
            .u32(RES_PDN, region.pd)
    })
}

fn srqs(registry: &Registry, adapter: usize) -> Vec<Entry> {
    registry.entries(&registry.srqs, adapter, |srq| {
        Attributes::default().u8(RES_TYPE, BASIC_SRQ).u32(RES_PDN, srq.pd)
    })
}

fn qps(registry: &Registry, adapter: usize) -> Vec<Entry> {
    let mut entries = registry.entries(&registry.qps, adapter, |qp| describe_qp(registry, qp));
    entries.retain(|(qpn, ..)| !registry.qps[*qpn].is_internal());
    entries
}

fn describe_qp(registry: &Registry, object: &Object<Qp>) -> Attributes {
    let qp = &object.config.qp;
    let attributes = match registry.query_qp(object.owner.member, qp.number) {
        Ok(Reply::Attributes { attributes, .. }) => attributes,
        _ => qp.attributes,
    };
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
    if qp.qp_type != QpType::Ud {
        row = row.u32(RES_RQPN, attributes.dest_qpn).u32(RES_RQ_PSN, attributes.rq_psn.value());
    }
    row
}
