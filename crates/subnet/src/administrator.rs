//! The built-in manager's subnet administrator.

use std::ops::Range;

use softib_wire::mad::{self, BASE_VERSION, ClassPortInfo, RmppHeader, method};
use softib_wire::sa::{
    self, Header, LinkRecord, MemberRecord, NodeRecord, PathRecord, PortRecord, SmRecord,
    SwitchRecord, TableRecord, attribute, status,
};
use softib_wire::smp::PortInfo;
use softib_wire::{Gid, Padded};

use crate::manager::Manager;
use crate::tables::LIDS_PER_BLOCK;
use crate::{End, Groups, Joiner, Lane, Network};

/// A bit of the component mask, and the bytes of the record that must then be as in the query.
type Component = (u32, Range<usize>);

const NODE: &[Component] = &[
    (0, 0..2),
    (4, 6..7),
    (5, 7..8),
    (6, 8..16),
    (7, 16..24),
    (8, 24..32),
    (10, 34..36),
    (12, 40..41),
    (13, 41..44),
    (14, 44..108),
];
const PORT: &[Component] = &[(0, 0..2), (1, 2..3), (5, 20..22), (6, 22..24)];
const LINK: &[Component] = &[(0, 0..2), (1, 2..3), (2, 3..4), (3, 4..6)];
const TABLE: &[Component] = &[(0, 0..2), (1, 2..4)];
const PKEYS: &[Component] = &[(0, 0..2), (1, 2..4), (2, 4..5)];
const BY_LID: &[Component] = &[(0, 0..2)];
const MEMBER: &[Component] = &[(0, 0..16), (1, 16..32), (2, 32..36), (3, 36..38), (7, 40..42)];
const PORT_CAPABILITIES: u64 = 1 << 7;
/// The port and the join state; and to create a group, its Q_Key, class, P_Key, SL and flow label.
const TO_JOIN: u64 = 1 << 1 | 1 << 16;
const TO_CREATE: u64 = 1 << 2 | 1 << 6 | 1 << 7 | 1 << 12 | 1 << 13;
const GROUP_GID: u64 = 1;
const GROUP_QKEY: u64 = 1 << 2;
/// Multicast, and matching by a port's capabilities.
const CAPABILITIES: u16 = 1 << 9 | 1 << 13;

/// The length of a record, and the records.
type Table = (usize, Vec<u8>);

struct Query<'a> {
    components: u64,
    record: &'a [u8],
}

impl Query<'_> {
    fn matching<const N: usize>(
        &self,
        known: &[Component],
        records: impl Iterator<Item = [u8; N]>,
    ) -> Table {
        let named = || known.iter().filter(|(bit, _)| self.components >> bit & 1 != 0);
        let fits = |record: &[u8; N]| {
            named().all(|(_, bytes)| record[bytes.clone()] == self.record[bytes.clone()])
        };
        (N, records.filter(fits).flatten().collect())
    }
}

impl Network {
    /// Gives the whole response to a request from the port with LID `requester`.
    pub fn administer(
        &self,
        groups: &mut Groups,
        requester: u16,
        request: &[u8],
    ) -> Option<Vec<u8>> {
        if request.len() < mad::MAD_LENGTH {
            return None;
        }
        let header = Header::parse(request)?;
        let manager = self.manager.as_ref()?;
        let query = Query { components: header.components, record: &request[Header::LENGTH..] };
        let common = header.common;
        let outcome = match (common.method, common.attribute) {
            (method::GET, ClassPortInfo::ATTRIBUTE) => {
                let info = ClassPortInfo {
                    base_version: BASE_VERSION,
                    class_version: sa::CLASS_VERSION,
                    capabilities: CAPABILITIES,
                    response_time: 16,
                };
                Ok((ClassPortInfo::LENGTH, info.emit().to_vec()))
            }
            (method::GET_TABLE, _) => self.records(manager, groups, common.attribute, &query),
            (method::GET, _) => self.records(manager, groups, common.attribute, &query).and_then(
                |(length, records)| match records.len() / length {
                    0 => Err(status::NO_RECORDS),
                    1 => Ok((length, records)),
                    _ => Err(status::TOO_MANY_RECORDS),
                },
            ),
            (method::SET | method::DELETE, attribute::MEMBER) => {
                let port = manager.owner(self, requester).map(|end| self[end].gid());
                change_membership(groups, port, common.method, &query)
                    .map(|record| (MemberRecord::LENGTH, record.emit().to_vec()))
            }
            _ => Err(mad::status::UNSUPPORTED_ATTRIBUTE),
        };
        let common = common.answered(outcome.as_ref().err().copied().unwrap_or(0));
        let (length, records) = outcome.unwrap_or_default();
        let is_table = header.common.method == method::GET_TABLE;
        let rmpp = RmppHeader { active: is_table, ..RmppHeader::default() };
        Some(
            [
                &Header { common, rmpp, record_words: (length / 8) as u16, ..header }.emit()[..],
                &records,
            ]
            .concat(),
        )
    }

    fn records(
        &self,
        manager: &Manager,
        groups: &Groups,
        attribute: u16,
        query: &Query<'_>,
    ) -> Result<Table, u16> {
        // Most queries name a LID, and a switch's tables take time to work out.
        let is_named =
            |lid: u16| query.components & 1 == 0 || lid.to_be_bytes() == query.record[..2];
        let named =
            manager.owners.iter().map(|(lid, end)| (*lid, *end)).filter(|(lid, _)| is_named(*lid));
        let switches = named
            .clone()
            .filter_map(|(lid, end)| Some((lid, end.node, self.node(end).switch.as_ref()?.info)));
        let ports = named.clone().flat_map(|(lid, own)| {
            self.ends_of(own.node)
                .filter(move |end| own.port == 0 || *end == own)
                .map(move |end| (lid, end))
        });
        Ok(match attribute {
            attribute::NODE => query.matching(NODE, named.map(|at| self.node_record(at).emit())),
            attribute::PORT => {
                let wanted = match PortRecord::parse(query.record) {
                    Some(record) if query.components & PORT_CAPABILITIES != 0 => {
                        record.info.capabilities
                    }
                    _ => 0,
                };
                let capable =
                    ports.filter(|(_, end)| self[*end].info.capabilities & wanted == wanted);
                query.matching(PORT, capable.map(|at| self.port_record(at).emit()))
            }
            attribute::LINK => {
                query.matching(LINK, ports.filter_map(|at| Some(self.link_record(at)?.emit())))
            }
            attribute::SWITCH => query
                .matching(BY_LID, switches.map(|(lid, _, info)| SwitchRecord { lid, info }.emit())),
            attribute::LINEAR_TABLE => {
                let blocks = switches.flat_map(|(lid, node, info)| {
                    (0..=info.linear_top / LIDS_PER_BLOCK as u16).map(move |block| {
                        let entries = Padded(self.linear_block(node, block));
                        TableRecord { lid, block, port: 0, entries }.emit()
                    })
                });
                query.matching(TABLE, blocks)
            }
            attribute::PKEY_TABLE => {
                query.matching(PKEYS, named.map(|at| self.pkey_record(at).emit()))
            }
            attribute::SM => {
                let own = self.manager_port().zip(self.sm_info());
                let record =
                    own.map(|(end, info)| SmRecord { lid: self[end].info.lid, info }.emit());
                query.matching(BY_LID, record.into_iter())
            }
            attribute::MEMBER => {
                query.matching(MEMBER, groups.records().map(|record| record.emit()))
            }
            attribute::PATH => {
                let paths = self.paths(
                    manager,
                    PathRecord::parse(query.record).unwrap_or_default(),
                    query.components,
                )?;
                query.matching(&[], paths.iter().map(PathRecord::emit))
            }
            _ => return Err(mad::status::UNSUPPORTED_ATTRIBUTE),
        })
    }

    fn node_record(&self, (lid, end): (u16, End)) -> NodeRecord {
        NodeRecord { lid, info: self.node_info(end), description: Padded(self.description(end)) }
    }

    fn port_record(&self, (lid, end): (u16, End)) -> PortRecord {
        let info = PortInfo { m_key: 0, local_port: end.port, ..self[end].info };
        PortRecord { lid, port: end.port, info }
    }

    fn link_record(&self, (from_lid, end): (u16, End)) -> Option<LinkRecord> {
        let peer = self.cross(end, Lane::Management).ok()?;
        let to_lid = self.lid_of(peer);
        Some(LinkRecord { from_lid, from_port: end.port, to_port: peer.port, to_lid })
    }

    fn pkey_record(&self, (lid, end): (u16, End)) -> TableRecord {
        TableRecord { lid, block: 0, port: end.port, entries: Padded(self.pkey_block(end)) }
    }
}

/// `port` is the requester's, which may speak only for itself.
fn change_membership(
    groups: &mut Groups,
    port: Option<Gid>,
    method: u8,
    query: &Query<'_>,
) -> Result<MemberRecord, u16> {
    let mut wanted = MemberRecord::parse(query.record).unwrap_or_default();
    let has = |components| query.components & components == components;
    if !has(TO_JOIN) {
        return Err(status::INSUFFICIENT_COMPONENTS);
    }
    if port != Some(wanted.port_gid) || wanted.join_state == 0 {
        return Err(status::INVALID_REQUEST);
    }
    let joiner = Joiner::Port(wanted.port_gid);
    if method == method::DELETE {
        return groups
            .leave(joiner, wanted.group, wanted.join_state)
            .ok_or(status::INVALID_REQUEST);
    }
    let named = if has(GROUP_GID) { groups.get(wanted.group) } else { None };
    match named {
        Some(group) if has(GROUP_QKEY) && group.qkey != wanted.qkey => {
            return Err(status::INVALID_REQUEST);
        }
        Some(_) => {}
        None if !has(TO_CREATE) => return Err(status::INSUFFICIENT_COMPONENTS),
        None if !has(GROUP_GID) || wanted.group == Gid::default() => wanted.group = groups.assign(),
        None if wanted.group.0[0] != 0xff => return Err(status::INVALID_GID),
        None => {}
    }
    groups.join(joiner, wanted).ok_or(status::NO_RESOURCES)
}
