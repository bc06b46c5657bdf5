//! Multicast groups.

use rustc_hash::FxHashMap;
use softib_adapter::fabric::MemberId;
use softib_control::Failure;
use softib_subnet::End;
use softib_transport::{AddressVector, Link, Port, limits};
use softib_wire::{Gid, MULTICAST_LIDS};

use super::Registry;
use crate::allocation::check_limit;
use crate::ports::Topology;

/// For each group, the attached QPs with the LID that each named.
pub type Groups = FxHashMap<Gid, Vec<(u32, u16)>>;

impl Registry {
    fn check_attachment(
        &self,
        member: MemberId,
        qpn: u32,
        gid: Gid,
        lid: u16,
    ) -> Result<(), Failure> {
        let valid_lid = match self.subnet.link {
            Link::Ib => MULTICAST_LIDS.contains(&lid),
            Link::Any => MULTICAST_LIDS.contains(&lid) || lid == 0,
            Link::Roce => true,
        };
        let needs = [
            (self.qps.owned(member, qpn)?.config.qp.qp_type.is_datagram(), "qp is not a UD QP"),
            (gid.is_multicast(), "gid is not a multicast GID"),
            (valid_lid, "lid is not a multicast LID"),
        ];
        needs
            .iter()
            .find(|(is_met, _)| !is_met)
            .map_or(Ok(()), |(_, cause)| Err(Failure::invalid(*cause)))
    }

    pub(super) fn attach_multicast(
        &mut self,
        member: MemberId,
        qpn: u32,
        gid: Gid,
        lid: u16,
    ) -> Result<(), Failure> {
        self.check_attachment(member, qpn, gid, lid)?;
        match self.groups.get(&gid) {
            Some(group) if group.contains(&(qpn, lid)) => return Ok(()),
            Some(group) => check_limit(
                "QPs in a multicast group",
                group.len(),
                limits::QPS_PER_MULTICAST_GROUP,
            )?,
            None => check_limit("multicast groups", self.groups.len(), limits::MULTICAST_GROUPS)?,
        }
        let adapter = usize::from(self.qps[qpn].config.adapter);
        let port = self.subnet.port(adapter);
        let interface = self.subnet.interface_of(adapter).filter(|_| port.meets_hosts_in(gid));
        if let Some((own, interface)) = port.ip_gid.zip(interface) {
            self.link.join(gid.to_ip(), own.to_ip(), interface.index)?;
        }
        self.groups.entry(gid).or_default().push((qpn, lid));
        self.qps[qpn].users += 1;
        Ok(())
    }

    pub(super) fn detach_multicast(
        &mut self,
        member: MemberId,
        qpn: u32,
        gid: Gid,
        lid: u16,
    ) -> Result<(), Failure> {
        self.check_attachment(member, qpn, gid, lid)?;
        let group = self.groups.get_mut(&gid).filter(|group| group.contains(&(qpn, lid)));
        let group =
            group.ok_or_else(|| Failure::invalid("the QP is not attached to that group"))?;
        group.retain(|attached| *attached != (qpn, lid));
        if group.is_empty() {
            self.groups.remove(&gid);
            self.link.close(gid.to_ip());
        }
        self.qps[qpn].users -= 1;
        Ok(())
    }

    pub(super) fn leave_all_groups(&mut self, qpn: u32) {
        self.groups.retain(|gid, group| {
            group.retain(|(attached, _)| *attached != qpn);
            if group.is_empty() {
                self.link.close(gid.to_ip());
            }
            !group.is_empty()
        });
    }

    /// Where the switches' tables lead, if a subnet manager that programs them knows the group.
    fn multicast_arrivals(&self, source: &Port, address: &AddressVector) -> Option<Vec<End>> {
        let Topology { network, groups, .. } = &self.subnet.topology;
        if network.manager_port().is_some()
            || address.dlid == 0
            || groups.has_ids(address.global?.dgid)
        {
            return None;
        }
        let own = self.subnet.adapters[self.subnet.find(|port| port.guid == source.guid)?].end?;
        Some([network.multicast_arrivals(own, address.dlid), vec![own]].concat())
    }

    /// The QPs that get a copy of a datagram from `source` for `address`.
    pub fn multicast_receivers(&self, source: &Port, address: &AddressVector) -> Vec<u32> {
        let group = address.global.and_then(|route| self.groups.get(&route.dgid));
        let reached = |lid: u16| match self.subnet.link {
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
        if let Some(arrivals) = self.multicast_arrivals(source, address) {
            receivers.retain(|qpn| {
                let end = self.subnet.adapters[usize::from(self.qps[*qpn].config.adapter)].end;
                end.is_some_and(|end| arrivals.contains(&end))
            });
        }
        receivers.sort_unstable();
        receivers.dedup();
        receivers
    }
}
