//! Shared receive queues.

use softib_adapter::fabric::{MemberId, ReceivePlace, ReceiveView};
use softib_control::Failure;
use softib_shm::atomic::Ordering::Relaxed;
use softib_transport::{AsyncEvent, Subject, limits};

use super::{Part, Registry, Retired};
use crate::allocation::Purpose;

pub struct Srq {
    pub pd: u32,
    pub place: ReceivePlace,
    pub view: ReceiveView,
}

/// `queue` is what the fields' names have after `max_`.
pub(super) fn check_queue_size(queue: &str, depth: u32, sges: u32) -> Result<(), Failure> {
    for (field, value, most) in
        [("wr", depth, limits::QUEUE_DEPTH), ("sge", sges, limits::SGES as u32)]
    {
        if value > most {
            return Err(Failure::invalid(format!(
                "max_{queue}{field} is {value}, and the adapter's limit is {most}"
            )));
        }
    }
    Ok(())
}

impl Registry {
    /// The memory of a receive queue, shared or not, whose id is yet to be set.
    pub(super) fn allocate_receives(
        &mut self,
        depth: u32,
        sges: u32,
    ) -> Result<(ReceivePlace, ReceiveView), Failure> {
        let mut place = ReceivePlace { id: 0, offset: 0, depth, sges: sges.max(1) as u8 };
        place.offset = self.allocate(ReceiveView::bytes(place), Purpose::Growth)?;
        let Some(view) = ReceiveView::open(&self.fabric.arena, place) else {
            self.heap.free(place.offset, ReceiveView::bytes(place));
            return Err(rustix::io::Errno::NOMEM.into());
        };
        Ok((place, view))
    }

    pub(super) fn retire_receives(&mut self, place: ReceivePlace) {
        self.receive_waiters.remove(&place.id);
        self.retire(Retired::Memory {
            of: Part::Queue(place.id),
            offset: place.offset,
            bytes: ReceiveView::bytes(place),
        });
    }

    pub(super) fn create_srq(
        &mut self,
        member: MemberId,
        pd: u32,
        depth: u32,
        sges: u32,
    ) -> Result<ReceivePlace, Failure> {
        let owner = self.pds.owned(member, pd)?.owner;
        check_queue_size("", depth, sges)?;
        if depth == 0 {
            return Err(Failure::invalid("max_wr: an SRQ needs at least one entry"));
        }
        let (id, _) = self.srq_ids.take(self.srqs.count(), limits::SRQS)?;
        let (place, view) =
            self.allocate_receives(depth, sges).inspect_err(|_| self.retire(Retired::Srq(id)))?;
        let place = ReceivePlace { id, ..place };
        self.pds[pd].users += 1;
        self.srqs.insert(id, owner, Srq { pd, place, view });
        Ok(place)
    }

    pub(super) fn arm_srq(&mut self, member: MemberId, id: u32, limit: u32) -> Result<(), Failure> {
        let srq = self.srqs.owned(member, id)?;
        if limit > srq.place.depth {
            return Err(Failure::invalid(format!(
                "srq_limit {limit} exceeds the SRQ's {} entries",
                srq.place.depth
            )));
        }
        srq.view.watch.limit.store(limit, Relaxed);
        Ok(())
    }

    /// Disarms the limit of a QP's receive queue, and raises its event.
    pub fn srq_limit_reached(&mut self, qpn: u32) {
        let Some(qp) = self.qps.get(qpn) else { return };
        qp.receives.watch.limit.store(0, Relaxed);
        if qp.config.has_srq {
            self.raise(qp.owner.context, AsyncEvent::SrqLimitReached, qp.config.receives.id);
        }
    }

    pub(super) fn destroy_srq(&mut self, id: u32) {
        let Some(srq) = self.srqs.remove(id) else { return };
        self.pds[srq.pd].users -= 1;
        self.withdraw_events(srq.owner.context, Subject::Srq, id);
        self.retire_receives(srq.place);
        self.retire(Retired::Srq(id));
    }
}
