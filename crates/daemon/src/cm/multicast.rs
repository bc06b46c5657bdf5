//! Joining groups. They are kept with the built-in subnet administrator's, whoever is master.

use softib_control::{CmEvent, CmEventKind, Detail, Failure, IdHandle};
use softib_subnet::Joiner;
use softib_transport::{Link, QpType, limits};
use softib_wire::cm::Path;
use softib_wire::sa::MemberRecord;
use softib_wire::{Gid, Host};

use super::id::Phase;
use super::ids::Ids;
use crate::ports::Subnet;
use crate::ports::{address_vector, path_between};

pub fn join(
    ids: &mut Ids,
    subnet: &mut Subnet,
    handle: IdHandle,
    membership: u32,
    group: Host,
) -> Result<(), Failure> {
    let id = &ids[handle];
    id.require(&[Phase::Bound, Phase::AddressResolved])?;
    let (Some(adapter), QpType::Ud) = (id.adapter, id.qp_type) else {
        return Err(Failure::invalid("only a datagram id on a device can join"));
    };
    let port = subnet.port(adapter);
    let space = id.space;
    let own = path_between(&port, &port, id.type_of_service);
    let gid = match port.link {
        Link::Ib | Link::Any if group.is_wildcard() => subnet.topology.groups.assign(),
        _ if !group.is_multicast() => {
            return Err(Failure::invalid(format!("{group} is not a multicast address")));
        }
        Link::Ib | Link::Any => group.infiniband_group(space),
        Link::Roce => group.to_gid(),
    };
    let wanted = MemberRecord {
        group: gid,
        port_gid: port.default_gid(),
        qkey: space.qkey(),
        ..MemberRecord::default()
    };
    let joined = subnet.topology.groups.join(Joiner::Id(handle.0, membership), wanted);
    let full = || {
        Failure::new(
            libc::ENOMEM,
            format!("the fabric has all its {} multicast groups", limits::MULTICAST_GROUPS),
        )
    };
    let lid = joined.ok_or_else(full)?.lid;
    ids[handle].memberships.push((membership, gid));

    // On RoCE the source must be of the group's IP version.
    let same_version = own.local_gid.to_ipv4().is_some() == gid.to_ipv4().is_some();
    let local_gid = if same_version { own.local_gid } else { port.default_gid() };
    let path = Path { local_gid, remote_gid: gid, remote_lid: lid, hop_limit: 1, ..own };
    let address = address_vector(&port, &path);
    let detail = Detail::Group { address, qkey: space.qkey(), membership };
    ids.notify(CmEvent { detail, ..CmEvent::new(handle, CmEventKind::MulticastJoin) });
    Ok(())
}

pub fn leave(ids: &mut Ids, subnet: &mut Subnet, handle: IdHandle, number: u32) {
    ids.withdraw(handle, |cm_event| {
            matches!(cm_event.detail, Detail::Group { membership, .. } if membership == number)
        });
    let memberships = &mut ids[handle].memberships;
    if let Some(index) = memberships.iter().position(|(membership, _)| *membership == number) {
        let membership = memberships.swap_remove(index);
        end_membership(subnet, handle, membership);
    }
}

pub fn end_membership(subnet: &mut Subnet, handle: IdHandle, (number, group): (u32, Gid)) {
    subnet.topology.groups.leave(Joiner::Id(handle.0, number), group, u8::MAX);
}
