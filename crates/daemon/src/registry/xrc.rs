//! XRC domains, and the targets that the processes of a node share through them.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;
use softib_adapter::fabric::{MemberId, Xrc};
use softib_control::Failure;
use softib_transport::{AttributeMask, Modification, QpAttributes, QpState};

use super::table::Table;
use super::{Owner, Registry};

/// One process's handle on a domain.
pub struct Opening {
    domain: u32,
    pd: u32,
    cq: u32,
}

struct Domain {
    /// The adapter, and the file's device and inode.
    name: Option<(usize, (u64, u64))>,
    openings: u32,
    proxies: BTreeSet<u32>,
}

pub struct XrcDomains {
    pub openings: Table<Opening>,
    domains: FxHashMap<u32, Domain>,
    /// The openings that hold each target. It lives in the first.
    holders: FxHashMap<u32, Vec<u32>>,
}

impl Default for XrcDomains {
    fn default() -> Self {
        Self {
            openings: Table::new("XRC domain"),
            domains: FxHashMap::default(),
            holders: FxHashMap::default(),
        }
    }
}

impl XrcDomains {
    pub fn proxies(&self, domain: u32) -> impl Iterator<Item = u32> {
        self.domains.get(&domain).into_iter().flat_map(|domain| domain.proxies.iter().copied())
    }

    /// Of a target; none for any other QP.
    pub fn holders(&self, qpn: u32) -> impl Iterator<Item = Owner> {
        self.holders.get(&qpn).into_iter().flatten().map(|opening| self.openings[*opening].owner)
    }

    /// The role that a program asks for, with the domain in place of its opening.
    pub fn resolve(&self, owner: Owner, role: Xrc) -> Result<Xrc, Failure> {
        let domain = |opening| self.openings.beside(owner, opening).map(|opening| opening.domain);
        Ok(match role {
            Xrc::Initiator | Xrc::StandIn => role,
            Xrc::Target(opening) => Xrc::Target(domain(opening)?),
            Xrc::SrqProxy(opening) => Xrc::SrqProxy(domain(opening)?),
        })
    }

    /// For a new QP, with the role that its program asked for.
    pub fn add(&mut self, qpn: u32, role: Xrc) {
        match role {
            Xrc::Initiator | Xrc::StandIn => {}
            Xrc::Target(opening) => self.holders.entry(qpn).or_default().push(opening),
            Xrc::SrqProxy(opening) => {
                self.domains
                    .entry(self.openings[opening].domain)
                    .and_modify(|domain| _ = domain.proxies.insert(qpn));
            }
        }
    }

    pub fn remove(&mut self, qpn: u32, role: Xrc) {
        self.holders.remove(&qpn);
        if let Xrc::SrqProxy(domain) = role {
            self.domains.entry(domain).and_modify(|domain| _ = domain.proxies.remove(&qpn));
        }
    }
}

/// Each half ignores the attributes of the other, whether the program gives them or not.
pub fn for_half(role: Option<Xrc>, from: QpState, change: &Modification) -> Modification {
    use AttributeMask as M;
    let Modification { mask, attributes, .. } = *change;
    let (ignored, attributes) = match (role, from, attributes.state) {
        (Some(Xrc::Initiator), QpState::Init, QpState::Rtr) => (
            M::MAX_DEST_RD_ATOMIC | M::MIN_RNR_TIMER,
            QpAttributes { max_dest_rd_atomic: 0, min_rnr_timer: 0, ..attributes },
        ),
        (Some(Xrc::Target(_)), QpState::Rtr, QpState::Rts) => (
            M::MAX_QP_RD_ATOMIC | M::RETRY_CNT | M::RNR_RETRY,
            QpAttributes { max_rd_atomic: 0, retry_count: 0, rnr_retry: 0, ..attributes },
        ),
        _ => return *change,
    };
    Modification { mask: mask | ignored, attributes, ..*change }
}

impl Registry {
    pub(super) fn open_xrc_domain(
        &mut self,
        member: MemberId,
        (pd, cq): (u32, u32),
        file: Option<(u64, u64)>,
        (may_create, must_create): (bool, bool),
    ) -> Result<u32, Failure> {
        let owner = self.pds.owned(member, pd)?.owner;
        self.cqs.beside(owner, cq)?;
        let name = file.map(|file| (self.contexts[owner.context].adapter, file));
        let known =
            self.xrc.domains.iter().find(|(_, domain)| name.is_some() && domain.name == name);
        let (known, handle) = (known.map(|(domain, _)| *domain), self.new_handle());
        let domain = match known {
            Some(_) if must_create => {
                return Err(Failure::invalid("oflags has O_EXCL, and that file has an XRC domain"));
            }
            None if !may_create => {
                return Err(Failure::new(
                    libc::EAGAIN,
                    "oflags lacks O_CREAT, and there is no such XRC domain",
                ));
            }
            _ => known.unwrap_or(handle),
        };
        self.xrc
            .domains
            .entry(domain)
            .or_insert(Domain { name, openings: 0, proxies: BTreeSet::new() })
            .openings += 1;
        self.xrc.openings.insert(handle, owner, Opening { domain, pd, cq });
        self.pds[pd].users += 1;
        self.cqs[cq].users += 1;
        Ok(handle)
    }

    /// Lets go of the targets that it still holds.
    pub(super) fn close_xrc_domain(&mut self, handle: u32) {
        while let Some((&qpn, _)) =
            self.xrc.holders.iter().find(|(_, holders)| holders.contains(&handle))
        {
            self.release_xrc_target(handle, qpn);
        }
        let Some(opening) = self.xrc.openings.remove(handle) else { return };
        self.pds[opening.pd].users -= 1;
        self.cqs[opening.cq].users -= 1;
        self.xrc.domains.entry(opening.domain).and_modify(|domain| domain.openings -= 1);
        self.xrc.domains.retain(|_, domain| domain.openings > 0);
    }

    pub(super) fn hold_xrc_target(
        &mut self,
        member: MemberId,
        opening: u32,
        qpn: u32,
    ) -> Result<(), Failure> {
        let role = Some(Xrc::Target(self.xrc.openings.owned(member, opening)?.domain));
        if self.qps.get(qpn).is_none_or(|qp| qp.config.xrc != role) {
            return Err(Failure::invalid(format!(
                "qp_num {qpn:#x} is not an XRC_RECV QP of this domain"
            )));
        }
        self.xrc.add(qpn, Xrc::Target(opening));
        Ok(())
    }

    pub(super) fn release_xrc_target(&mut self, opening: u32, qpn: u32) {
        let Some(holders) = self.xrc.holders.get_mut(&qpn) else { return };
        holders.iter().position(|holder| *holder == opening).map(|index| holders.remove(index));
        let Some(heir) = holders.first().map(|heir| &self.xrc.openings[*heir]) else {
            return self.destroy_qp(qpn);
        };
        let (owner, pd, cq, mut config) = (heir.owner, heir.pd, heir.cq, self.qps[qpn].config);
        self.count_users(&config, -1);
        (config.owner, config.send_cq, config.receive_cq) = (owner.member, cq, cq);
        (config.qp.pd, config.qp.receive_pd) = (pd, pd);
        self.count_users(&config, 1);
        (self.qps[qpn].owner, self.qps[qpn].config) = (owner, config);
        self.publish_qp(qpn);
    }

    /// Whoever holds a target acts for its owner.
    pub(super) fn acting_for(&self, member: MemberId, qpn: u32) -> MemberId {
        if self.xrc.holders(qpn).any(|holder| holder.member == member) {
            self.qps[qpn].owner.member
        } else {
            member
        }
    }

    /// Ends the copies that a target's connection has under way.
    pub fn stop_xrc_senders(&self, qpn: u32) {
        if let Some(Xrc::Target(domain)) = self.qps[qpn].config.xrc {
            self.xrc
                .proxies(domain)
                .for_each(|proxy| self.revoke_copies(self.qps[proxy].owner.member));
        }
    }
}
