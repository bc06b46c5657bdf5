//! Finds the adapter and the peers of a process, and closes a device with all that it has.

use softib_adapter::fabric::MemberId;
use softib_control::{Condition, Failure};
use softib_shm::PeerMemory;

use super::Verbs;
use crate::answer::Answer;
use crate::handles::{AdapterId, ContextId, OpeningId};
use crate::objects::fit_for_answer;

impl Verbs<'_> {
    /// The adapter behind a member's device.
    pub fn present_adapter(&self, member: MemberId, device: u32) -> Result<AdapterId, Failure> {
        let adapter = *self.objects.members[&member]
            .adapters
            .get(device as usize)
            .ok_or(rustix::io::Errno::NODEV)?;
        match self.subnet.adapters[adapter].info.condition {
            Condition::Removed => {
                Err(Failure::new(libc::ENODEV, "the device has been removed by a fault"))
            }
            _ => Ok(adapter),
        }
    }

    /// Closes an opening, and lets go of the targets that it still holds.
    pub(super) fn close_xrc_domain(&mut self, opening: OpeningId) {
        while let Some(qpn) = self.objects.xrc.held_by(opening) {
            self.release_xrc_target(opening, qpn);
        }
        self.objects.xrc.close(&mut self.objects.devices, &mut self.objects.cqs, opening);
    }

    /// Destroys whatever is left. Gives the ranges that its regions had set aside.
    pub fn close_device(&mut self, context: ContextId) -> Vec<(u64, u64)> {
        self.objects.devices.silence(context);
        for opening in self.objects.xrc.openings.handles_in(context) {
            self.close_xrc_domain(opening);
        }
        for qpn in self.objects.qps.handles_in(context) {
            self.destroy_qp(qpn);
        }
        for srq in self.objects.srqs.handles_in(context) {
            self.objects.destroy_srq(srq);
        }
        for cq in self.objects.cqs.handles_in(context) {
            self.objects.cqs.destroy(&mut self.objects.store, &mut self.objects.devices, cq);
        }
        for window in self.objects.keys.windows.handles_in(context) {
            self.objects.change_keys(|keys, view| keys.deallocate_window(view, window));
        }
        let mut unused = Vec::new();
        for region in self.objects.keys.regions.handles_in(context) {
            unused.extend(self.objects.change_keys(|keys, view| keys.deregister(view, region)));
        }
        self.objects.devices.close(context);
        fit_for_answer(unused)
    }

    pub(super) fn memory_of(&self, id: MemberId) -> Result<Answer, Failure> {
        match self.objects.members.get(&id).map(|member| &member.by_descriptor) {
            Some(PeerMemory::Descriptor(file)) => Answer::lending(file),
            _ => Err(Failure::new(libc::ESRCH, "that process has left")),
        }
    }

    pub(super) fn pages_of(&self, id: MemberId) -> Result<Answer, Failure> {
        match self.objects.members.get(&id).and_then(|member| member.page_file.as_ref()) {
            Some(file) => Answer::lending(file),
            None => Err(Failure::new(libc::ESRCH, "that process shares no pages")),
        }
    }
}
