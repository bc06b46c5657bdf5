//! XRC domains, and the targets that the processes of a node share through them.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;
use softib_adapter::fabric::{MemberId, Xrc};
use softib_control::Failure;
use softib_transport::{AttributeMask, Modification, QpAttributes, QpState};

use super::cqs::Cqs;
use super::devices::Devices;
use super::qps::Qps;
use super::table::{Owner, Table};
use crate::handles::{AdapterId, CqId, OpeningId, PdId, Qpn};

/// One process's handle on a domain.
pub struct Opening {
    domain: u32,
    pub(super) pd: PdId,
    pub(super) cq: CqId,
}

struct Domain {
    /// The adapter, and the file's device and inode.
    name: Option<(AdapterId, (u64, u64))>,
    openings: u32,
    proxies: BTreeSet<Qpn>,
}

/// All XRC domains, with their openings, SRQ proxies and targets.
pub struct XrcDomains {
    pub openings: Table<OpeningId, Opening>,
    domains: FxHashMap<u32, Domain>,
    /// The openings that hold each target. It lives in the first.
    holders: FxHashMap<Qpn, Vec<OpeningId>>,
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
    pub fn proxies(&self, domain: u32) -> impl Iterator<Item = Qpn> {
        self.domains.get(&domain).into_iter().flat_map(|domain| domain.proxies.iter().copied())
    }

    /// Of a target; none for any other QP.
    pub fn holders(&self, qpn: Qpn) -> impl Iterator<Item = Owner> {
        self.holders.get(&qpn).into_iter().flatten().map(|opening| self.openings[*opening].owner)
    }

    /// The role that a program asks for, with the domain in place of its opening.
    pub(super) fn resolve(&self, owner: Owner, role: Xrc) -> Result<Xrc, Failure> {
        let domain =
            |opening| self.openings.beside(owner, OpeningId(opening)).map(|opening| opening.domain);
        Ok(match role {
            Xrc::Initiator | Xrc::StandIn => role,
            Xrc::Target(opening) => Xrc::Target(domain(opening)?),
            Xrc::SrqProxy(opening) => Xrc::SrqProxy(domain(opening)?),
        })
    }

    /// For a new QP, with the role that its program asked for.
    pub(super) fn add(&mut self, qpn: Qpn, role: Xrc) {
        match role {
            Xrc::Initiator | Xrc::StandIn => {}
            Xrc::Target(opening) => self.holders.entry(qpn).or_default().push(OpeningId(opening)),
            Xrc::SrqProxy(opening) => {
                self.domains
                    .entry(self.openings[OpeningId(opening)].domain)
                    .and_modify(|domain| _ = domain.proxies.insert(qpn));
            }
        }
    }

    pub fn open(
        &mut self,
        devices: &mut Devices,
        cqs: &mut Cqs,
        member: MemberId,
        (pd, cq): (PdId, CqId),
        file: Option<(u64, u64)>,
        (may_create, must_create): (bool, bool),
    ) -> Result<OpeningId, Failure> {
        let owner = devices.pds.owned(member, pd)?.owner;
        cqs.beside(owner, cq)?;
        let name = file.map(|file| (devices.adapter_of(owner), file));
        let known = self.domains.iter().find(|(_, domain)| name.is_some() && domain.name == name);
        let known = known.map(|(domain, _)| *domain);
        let mut handle = OpeningId(devices.new_handle());
        while self.openings.get(handle).is_some() {
            handle = OpeningId(devices.new_handle());
        }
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
            _ => known.unwrap_or(handle.0),
        };
        self.domains
            .entry(domain)
            .or_insert(Domain { name, openings: 0, proxies: BTreeSet::new() })
            .openings += 1;
        self.openings.insert(handle, owner, Opening { domain, pd, cq });
        devices.pds[pd].users += 1;
        cqs[cq].users += 1;
        Ok(handle)
    }

    /// Ends an opening that holds no target.
    pub fn close(&mut self, devices: &mut Devices, cqs: &mut Cqs, handle: OpeningId) {
        let Some(opening) = self.openings.remove(handle) else { return };
        devices.pds[opening.pd].users -= 1;
        cqs[opening.cq].users -= 1;
        self.domains.entry(opening.domain).and_modify(|domain| domain.openings -= 1);
        self.domains.retain(|_, domain| domain.openings > 0);
    }

    /// One of the targets that an opening holds.
    pub fn held_by(&self, opening: OpeningId) -> Option<Qpn> {
        self.holders.iter().find(|(_, holders)| holders.contains(&opening)).map(|(qpn, _)| *qpn)
    }

    pub fn hold(
        &mut self,
        qps: &Qps,
        member: MemberId,
        opening: OpeningId,
        qpn: Qpn,
    ) -> Result<(), Failure> {
        let role = Some(Xrc::Target(self.openings.owned(member, opening)?.domain));
        if qps.get(qpn).is_none_or(|qp| qp.config.xrc != role) {
            return Err(Failure::invalid(format!(
                "qp_num {qpn:#x} is not an XRC_RECV QP of this domain"
            )));
        }
        self.add(qpn, Xrc::Target(opening.0));
        Ok(())
    }

    /// Lets go of a target, and gives the openings that still hold it. `None` for another QP.
    pub fn release(&mut self, opening: OpeningId, qpn: Qpn) -> Option<&[OpeningId]> {
        let holders = self.holders.get_mut(&qpn)?;
        if let Some(index) = holders.iter().position(|holder| *holder == opening) {
            holders.remove(index);
        }
        Some(holders)
    }

    /// Whoever holds a target acts for its owner.
    pub fn acting_for(&self, qps: &Qps, member: MemberId, qpn: Qpn) -> MemberId {
        if self.holders(qpn).any(|holder| holder.member == member) {
            qps[qpn].owner.member
        } else {
            member
        }
    }

    pub(super) fn remove(&mut self, qpn: Qpn, role: Xrc) {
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
