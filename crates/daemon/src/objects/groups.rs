//! Multicast groups.

use rustc_hash::FxHashMap;
use softib_adapter::fabric::MemberId;
use softib_control::Failure;
use softib_subnet::End;
use softib_transport::{AddressVector, Link, Port, limits};
use softib_wire::{Gid, MULTICAST_LIDS};

use super::qps::Qps;
use crate::allocation::check_limit;
use crate::handles::{AdapterId, Qpn};
use crate::ports::{Subnet, Topology};

/// For each group, the attached QPs with the LID that each named.
#[derive(Default)]
pub struct Groups(FxHashMap<Gid, Vec<(Qpn, u16)>>);

fn check_attachment(
    subnet: &Subnet,
    qps: &Qps,
    member: MemberId,
    qpn: Qpn,
    gid: Gid,
    lid: u16,
) -> Result<(), Failure> {
    let valid_lid = match subnet.link {
        Link::Ib => MULTICAST_LIDS.contains(&lid),
        Link::Any => MULTICAST_LIDS.contains(&lid) || lid == 0,
        Link::Roce => true,
    };
    let needs = [
        (qps.owned(member, qpn)?.config.qp.qp_type.is_datagram(), "qp is not a UD QP"),
        (gid.is_multicast(), "gid is not a multicast GID"),
        (valid_lid, "lid is not a multicast LID"),
    ];
    needs
        .iter()
        .find(|(is_met, _)| !is_met)
        .map_or(Ok(()), |(_, cause)| Err(Failure::invalid(*cause)))
}

/// Where the switches' tables lead, if a subnet manager that programs them knows the group.
fn arrivals(subnet: &Subnet, source: &Port, address: &AddressVector) -> Option<Vec<End>> {
    let Topology { network, groups, .. } = &subnet.topology;
    if network.manager_port().is_some() || address.dlid == 0 || groups.has_ids(address.global?.dgid)
    {
        return None;
    }
    let own = subnet.adapters[subnet.find(|port| port.guid == source.guid)?].end?;
    Some([network.multicast_arrivals(own, address.dlid), vec![own]].concat())
}

impl Groups {
    /// Attaches a QP. `listen` opens the way from other hosts for the adapter, and may refuse.
    pub fn attach(
        &mut self,
        subnet: &Subnet,
        qps: &mut Qps,
        member: MemberId,
        qpn: Qpn,
        (gid, lid): (Gid, u16),
        listen: impl FnOnce(AdapterId) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        check_attachment(subnet, qps, member, qpn, gid, lid)?;
        match self.0.get(&gid) {
            Some(group) if group.contains(&(qpn, lid)) => return Ok(()),
            Some(group) => check_limit(
                "QPs in a multicast group",
                group.len(),
                limits::QPS_PER_MULTICAST_GROUP,
            )?,
            None => check_limit("multicast groups", self.0.len(), limits::MULTICAST_GROUPS)?,
        }
        listen(qps[qpn].adapter())?;
        self.0.entry(gid).or_default().push((qpn, lid));
        qps[qpn].users += 1;
        Ok(())
    }

    /// Detaches a QP. True if that has ended the group.
    pub fn detach(
        &mut self,
        subnet: &Subnet,
        qps: &mut Qps,
        member: MemberId,
        qpn: Qpn,
        (gid, lid): (Gid, u16),
    ) -> Result<bool, Failure> {
        check_attachment(subnet, qps, member, qpn, gid, lid)?;
        let group = self.0.get_mut(&gid).filter(|group| group.contains(&(qpn, lid)));
        let group =
            group.ok_or_else(|| Failure::invalid("the QP is not attached to that group"))?;
        group.retain(|attached| *attached != (qpn, lid));
        qps[qpn].users -= 1;
        let has_ended = group.is_empty();
        if has_ended {
            self.0.remove(&gid);
        }
        Ok(has_ended)
    }

    /// Detaches a QP that is gone from every group, and gives those that have ended.
    pub fn forget(&mut self, qpn: Qpn) -> Vec<Gid> {
        let ended = self.0.extract_if(|_, group| {
            group.retain(|(attached, _)| *attached != qpn);
            group.is_empty()
        });
        ended.map(|(gid, _)| gid).collect()
    }

    /// The groups that a QP is attached to.
    pub fn of(&self, qpn: Qpn) -> impl Iterator<Item = Gid> {
        let own = self.0.iter().filter(move |(_, qps)| qps.iter().any(|(other, _)| *other == qpn));
        own.map(|(gid, _)| *gid)
    }

    /// The QPs that get a copy of a datagram from `source` for `address`.
    pub fn receivers(
        &self,
        subnet: &Subnet,
        qps: &Qps,
        source: &Port,
        address: &AddressVector,
    ) -> Vec<Qpn> {
        let group = address.global.and_then(|route| self.0.get(&route.dgid));
        let reached = |lid: u16| match subnet.link {
            Link::Ib => lid == address.dlid,
            Link::Any => lid == address.dlid || lid == 0 || address.dlid == 0,
            Link::Roce => true,
        };
        let mut receivers: Vec<_> = group
            .into_iter()
            .flatten()
            .filter(|(_, lid)| reached(*lid))
            .map(|(qpn, _)| *qpn)
            .collect();
        if let Some(arrivals) = arrivals(subnet, source, address) {
            receivers.retain(|qpn| {
                let end = subnet.adapters[qps[*qpn].adapter()].end;
                end.is_some_and(|end| arrivals.contains(&end))
            });
        }
        receivers.sort_unstable();
        receivers.dedup();
        receivers
    }
}
