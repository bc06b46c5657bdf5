//! Lends the objects' parts to each other, and closes a device with all that it has.

use softib_adapter::fabric::MemberId;
use softib_control::{Condition, Failure};
use softib_transport::{AsyncEvent, Binding, QueuePair, Subject, WindowFault};

use super::Registry;
use crate::handles::{AdapterId, ContextId, OpeningId, ReceiveQueueId};
use crate::netlink;
use crate::objects::{Freed, Inventory, KeyView, MemoryKeys, Stages, fit_for_answer};
use crate::revocation::Revocation;

/// Makes an [`Inventory`], and borrows no other part.
macro_rules! inventory {
    ($router:ident) => {
        Inventory {
            fabric: $router.fabric,
            subnet: &$router.subnet,
            members: &$router.members,
            devices: &$router.devices,
            keys: &$router.keys,
            cqs: &$router.cqs,
            srqs: &$router.srqs,
            qps: &$router.qps,
            groups: &$router.groups,
            meters: &$router.meters,
        }
    };
}

impl Registry {
    pub fn inventory(&self) -> Inventory<'_> {
        inventory!(self)
    }

    pub fn serve_netlink(&mut self) {
        self.netlink.serve(&netlink::View { objects: inventory!(self), cm: &self.cm });
    }

    pub fn stages(&self) -> Stages<'_> {
        Stages { fabric: self.fabric, cqs: &self.cqs, qps: &self.qps, members: &self.members }
    }

    /// Changes keys for a call, whose answer then waits for the copies that this revokes.
    pub(super) fn change_keys<T>(
        &mut self,
        change: impl FnOnce(&mut MemoryKeys, &mut KeyView) -> T,
    ) -> T {
        let mut view = KeyView {
            members: &mut self.members,
            devices: &mut self.devices,
            cqs: &self.cqs,
            qps: &self.qps,
            revoked: &mut self.revoked,
        };
        change(&mut self.keys, &mut view)
    }

    /// Changes keys for a request, whose completion must follow the copies that this revokes.
    fn change_keys_now<T>(&mut self, change: impl FnOnce(&mut MemoryKeys, &mut KeyView) -> T) -> T {
        let of_call = std::mem::take(&mut self.revoked);
        let outcome = self.change_keys(change);
        let own = std::mem::replace(&mut self.revoked, of_call);
        own.wait(self.fabric, &self.members, &self.clock);
        outcome
    }

    pub fn bind_window(
        &mut self,
        qp: &QueuePair,
        key: u32,
        binding: &Binding,
    ) -> Result<(), WindowFault> {
        self.change_keys_now(|keys, view| keys.bind_window(view, qp, key, binding))
    }

    pub fn invalidate_window(&mut self, qp: &QueuePair, key: u32) -> Result<(), WindowFault> {
        self.change_keys_now(|keys, view| keys.invalidate_window(view, qp, key))
    }

    /// Ends the copies whose subject `matches`, and waits for them.
    pub fn revoke(&self, matches: impl Fn(u64) -> bool) {
        let mut revocation = Revocation::default();
        revocation.revoke(self.fabric, &self.members, matches);
        revocation.wait(self.fabric, &self.members, &self.clock);
    }

    /// The adapter behind a member's device.
    pub fn present_adapter(&self, member: MemberId, device: u32) -> Result<AdapterId, Failure> {
        let adapter =
            *self.members[&member].adapters.get(device as usize).ok_or(rustix::io::Errno::NODEV)?;
        match self.subnet.adapters[adapter].info.condition {
            Condition::Removed => {
                Err(Failure::new(libc::ENODEV, "the device has been removed by a fault"))
            }
            _ => Ok(adapter),
        }
    }

    /// Raises an asynchronous event. All that hold an XRC target get its events.
    pub fn raise(&mut self, context: ContextId, event: AsyncEvent, handle: u32) {
        let qpn = (event.subject() == Subject::Qp).then_some(handle);
        let holders = qpn.into_iter().flat_map(|qpn| self.xrc.holders(qpn));
        self.devices.raise(context, holders.map(|holder| holder.context), event, handle);
    }

    pub(super) fn destroy_srq(&mut self, id: ReceiveQueueId) {
        self.waiters.forget(id);
        self.srqs.destroy(&mut self.store, &mut self.devices, id);
    }

    /// Closes an opening, and lets go of the targets that it still holds.
    pub(super) fn close_xrc_domain(&mut self, opening: OpeningId) {
        while let Some(qpn) = self.xrc.held_by(opening) {
            self.release_xrc_target(opening, qpn);
        }
        self.xrc.close(&mut self.devices, &mut self.cqs, opening);
    }

    /// Destroys whatever is left. Gives the ranges that its regions had set aside.
    pub(super) fn close_device(&mut self, context: ContextId) -> Vec<(u64, u64)> {
        self.devices.silence(context);
        for opening in self.xrc.openings.handles_in(context) {
            self.close_xrc_domain(opening);
        }
        for qpn in self.qps.handles_in(context) {
            self.destroy_qp(qpn);
        }
        for srq in self.srqs.handles_in(context) {
            self.destroy_srq(srq);
        }
        for cq in self.cqs.handles_in(context) {
            self.cqs.destroy(&mut self.store, &mut self.devices, cq);
        }
        for window in self.keys.windows.handles_in(context) {
            self.change_keys(|keys, view| keys.deallocate_window(view, window));
        }
        let mut unused = Vec::new();
        for region in self.keys.regions.handles_in(context) {
            unused.extend(self.change_keys(|keys, view| keys.deregister(view, region)));
        }
        self.devices.close(context);
        fit_for_answer(unused)
    }

    /// Gives the numbers that no program can still be using back to their parts.
    pub(super) fn reclaim(&mut self) {
        for freed in self.store.reclaim(&self.qps) {
            match freed {
                Freed::Qp { index, incarnation } => {
                    self.meters.close(index, &self.qps, &mut self.subnet);
                    self.qps.numbers.give_back(index, incarnation);
                }
                Freed::Cq(handle) => self.cqs.reuse(handle),
                Freed::Srq(id) => self.srqs.reuse(id),
            }
        }
    }
}
