//! Joining groups, which the subnet administrator would otherwise number.

use std::collections::{BTreeMap, BTreeSet};

use softib_adapter::control::{Detail, Failure, IdHandle, Notice, NoticeKind};
use softib_transport::{Link, QpType, limits};
use softib_wire::cm::Path;
use softib_wire::{Gid, Host, MULTICAST_LIDS};

use super::Cm;
use super::id::{Phase, address_vector, path_between};
use crate::allocation::check_limit;
use crate::registry::Registry;

struct Group {
    lid: u16,
    members: u32,
}

#[derive(Default)]
pub struct Groups {
    groups: BTreeMap<Gid, Group>,
    lids: BTreeSet<u16>,
    last_assigned: u32,
}

impl Groups {
    /// Gives the group's LID.
    fn join(&mut self, gid: Gid) -> Result<u16, Failure> {
        if !self.groups.contains_key(&gid) {
            check_limit("multicast groups", self.groups.len(), limits::MULTICAST_GROUPS)?;
        }
        let group = self.groups.entry(gid).or_insert_with(|| {
            // There are more LIDs than groups.
            let lid = { MULTICAST_LIDS }.find(|lid| self.lids.insert(*lid)).unwrap_or_default();
            Group { lid, members: 0 }
        });
        group.members += 1;
        Ok(group.lid)
    }

    pub fn leave(&mut self, gid: Gid) {
        let Some(group) = self.groups.get_mut(&gid) else { return };
        group.members -= 1;
        if group.members == 0 {
            self.lids.remove(&group.lid);
            self.groups.remove(&gid);
        }
    }
}

impl Registry {
    pub(super) fn join_group(
        &mut self,
        handle: IdHandle,
        membership: u32,
        group: Host,
    ) -> Result<(), Failure> {
        let id = &self.cm.ids[&handle];
        id.require(&[Phase::Bound, Phase::AddressResolved])?;
        let adapter = id.adapter.filter(|_| id.qp_type == QpType::Ud);
        let adapter =
            adapter.ok_or_else(|| Failure::invalid("only a datagram id on a device can join"))?;
        let (port, space) = (self.subnet.port(adapter), id.space);
        let own = path_between(&port, &port, id.type_of_service);
        let gid = match port.link {
            Link::Ib | Link::Any if group.is_wildcard() => {
                let groups = &mut self.cm.groups;
                groups.last_assigned = groups.last_assigned.wrapping_add(1);
                Gid::assigned_group(groups.last_assigned)
            }
            _ if !group.is_multicast() => {
                return Err(Failure::invalid(format!("{group} is not a multicast address")));
            }
            Link::Ib | Link::Any => group.infiniband_group(space),
            Link::Roce => group.to_gid(),
        };
        let lid = self.cm.groups.join(gid)?;
        self.cm.id(handle).memberships.push((membership, gid));

        // On RoCE the source must be of the group's IP version.
        let same_version = own.local_gid.to_ipv4().is_some() == gid.to_ipv4().is_some();
        let local_gid = if same_version { own.local_gid } else { Gid::link_local(port.guid) };
        let path = Path { local_gid, remote_gid: gid, remote_lid: lid, hop_limit: 1, ..own };
        let address = address_vector(&port, &path);
        let detail = Detail::Group { address, qkey: space.qkey(), membership };
        self.cm.notify(Notice { detail, ..Notice::new(handle, NoticeKind::MulticastJoin) });
        Ok(())
    }
}

impl Cm {
    pub(super) fn leave_group(&mut self, handle: IdHandle, number: u32) {
        self.withdraw(handle, |notice| {
            matches!(notice.detail, Detail::Group { membership, .. } if membership == number)
        });
        let memberships = &mut self.id(handle).memberships;
        if let Some(index) = memberships.iter().position(|(membership, _)| *membership == number) {
            let (_, gid) = memberships.swap_remove(index);
            self.groups.leave(gid);
        }
    }
}
