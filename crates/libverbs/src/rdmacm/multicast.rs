//! Joining and leaving multicast groups.

use std::ffi::{c_int, c_void};

use libc::sockaddr;
use softib_abi::*;
use softib_control::{Call, Failure, IdRequest};
use softib_transport::AddressVector;
use softib_wire::{Gid, Host};

use super::id::Id;
use super::socket_address;
use super::zero_on_success;
use crate::verbs::{argument, require, unsupported};

/// An id's place in a multicast group.
pub struct Membership {
    number: u32,
    group: Host,
    context: *mut c_void,
    send_only: bool,
    /// The QP that was attached, and to what.
    attached: Option<(u32, Gid, u16)>,
}

impl Id {
    fn join(
        &self,
        address: SocketAddress,
        context: *mut c_void,
        send_only: bool,
    ) -> Result<(), Failure> {
        let group = socket_address::endpoint(&address).host;
        let mut private = self.private();
        private.last_membership = private.last_membership.wrapping_add(1);
        let number = private.last_membership;
        private.memberships.push(Membership { number, group, context, send_only, attached: None });
        drop(private);
        let forget =
            |_: &Failure| self.private().memberships.retain(|other| other.number != number);
        self.call(IdRequest::Join { membership: number, group }).inspect_err(forget)?;
        self.complete()
    }

    /// Attaches the QP as the program reads the event. Gives the program's context for the group.
    pub fn joined(
        &self,
        number: u32,
        address: &AddressVector,
    ) -> Option<(*mut c_void, Result<(), Failure>)> {
        let mut private = self.private();
        let membership =
            private.memberships.iter_mut().find(|membership| membership.number == number)?;
        let qp = if membership.send_only { None } else { self.qp() };
        let attach = |(qpn, gid, lid)| {
            self.attachment.session.call(&Call::AttachMulticast { qpn, gid, lid })?;
            membership.attached = Some((qpn, gid, lid));
            Ok(())
        };
        let wanted =
            qp.zip(address.global).map(|(qp, route)| (qp.handle, route.dgid, address.dlid));
        let attached = wanted.map_or(Ok(()), attach);
        Some((membership.context, attached))
    }

    fn leave(&self, membership: &Membership) -> Result<(), Failure> {
        if let Some((qpn, gid, lid)) = membership.attached {
            // The program may have detached it, or another membership of the same group has.
            let _ = self.attachment.session.call(&Call::DetachMulticast { qpn, gid, lid });
        }
        self.call(IdRequest::Leave { membership: membership.number }).map(drop)
    }

    /// Leaves every group that the id has joined.
    pub fn leave_all_groups(&self) {
        let memberships = std::mem::take(&mut self.private().memberships);
        for membership in &memberships {
            let _ = self.leave(membership);
        }
    }
}

/// Starts joining a multicast group as a full member.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_join_multicast(
    id: *mut rdma_cm_id,
    address: *const sockaddr,
    context: *mut c_void,
) -> c_int {
    zero_on_success(verb!(rdma_join_multicast), || {
        // SAFETY: the caller passes an address.
        Id::live(id)?.join(unsafe { socket_address::read(address) }?, context, false)
    })
}

/// Starts joining a multicast group, perhaps only to send.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_join_multicast_ex(
    id: *mut rdma_cm_id,
    attributes: *mut rdma_cm_join_mc_attr_ex,
    context: *mut c_void,
) -> c_int {
    zero_on_success(verb!(rdma_join_multicast), || {
        // SAFETY: the caller passes valid attributes.
        let rdma_cm_join_mc_attr_ex { comp_mask, join_flags, addr } =
            *unsafe { argument(attributes) }?;
        if comp_mask >= RDMA_CM_JOIN_MC_ATTR_RESERVED {
            return Err(unsupported("a bit of comp_mask"));
        }
        let both = RDMA_CM_JOIN_MC_ATTR_ADDRESS | RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS;
        require(comp_mask == both, "comp_mask needs both the address and the flags")?;
        require(join_flags <= RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER, "join_flags are unknown")?;
        let send_only = join_flags == RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER;
        // SAFETY: the caller passes an address.
        Id::live(id)?.join(unsafe { socket_address::read(addr) }?, context, send_only)
    })
}

/// Leaves a multicast group, and detaches the id's QP.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_leave_multicast(
    id: *mut rdma_cm_id,
    address: *const sockaddr,
) -> c_int {
    zero_on_success(verb!(rdma_leave_multicast), || {
        let id = Id::live(id)?;
        // SAFETY: the caller passes an address.
        let group = socket_address::endpoint(&unsafe { socket_address::read(address) }?).host;
        let mut private = id.private();
        let index = private.memberships.iter().position(|membership| membership.group == group);
        let membership = private.memberships.remove(index.ok_or_else(|| {
            Failure::new(libc::EADDRNOTAVAIL, "addr: the id has not joined that group")
        })?);
        drop(private);
        id.leave(&membership)
    })
}
