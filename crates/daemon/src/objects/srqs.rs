//! Shared receive queues.

use softib_adapter::fabric::{Fabric, INDEX_BITS, MemberId, ReceivePlace, ReceiveView};
use softib_control::Failure;
use softib_shm::atomic::Ordering::Relaxed;
use softib_transport::{Subject, limits};

use super::devices::Devices;
use super::qps::Qps;
use super::store::{Freed, Part, Store};
use super::table::{Table, is_table};
use crate::allocation::{Indices, Purpose};
use crate::handles::{PdId, ReceiveQueueId};

/// A shared receive queue.
pub struct Srq {
    pub pd: PdId,
    pub place: ReceivePlace,
    pub view: ReceiveView,
}

/// Checks a queue against the limits. `queue` is what the fields' names have after `max_`.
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

/// Allocates the memory of a receive queue, shared or not.
pub(super) fn allocate_receives(
    fabric: &'static Fabric,
    store: &mut Store,
    qps: &Qps,
    id: ReceiveQueueId,
    depth: u32,
    sges: u32,
) -> Result<(ReceivePlace, ReceiveView), Failure> {
    let mut place = ReceivePlace { id: id.0, offset: 0, depth, sges: sges.max(1) as u8 };
    place.offset = store.allocate(qps, ReceiveView::bytes(place), Purpose::Growth)?;
    let Some(view) = ReceiveView::open(&fabric.arena, place) else {
        store.free(place.offset, ReceiveView::bytes(place));
        return Err(rustix::io::Errno::NOMEM.into());
    };
    Ok((place, view))
}

pub(super) fn retire_receives(store: &mut Store, place: ReceivePlace) {
    store.retire_memory(Part::Queue(place.id), place.offset, ReceiveView::bytes(place));
}

/// All SRQs.
pub struct Srqs {
    fabric: &'static Fabric,
    table: Table<ReceiveQueueId, Srq>,
    ids: Indices,
}

is_table!(Srqs, ReceiveQueueId, Srq);

impl Srqs {
    pub fn new(fabric: &'static Fabric) -> Self {
        // The lower ids are the QPs' own.
        let ids = Indices::new("SRQs", 1 << INDEX_BITS..2 << INDEX_BITS);
        Self { fabric, table: Table::new("SRQ"), ids }
    }

    pub fn create(
        &mut self,
        store: &mut Store,
        qps: &Qps,
        devices: &mut Devices,
        member: MemberId,
        pd: PdId,
        (depth, sges): (u32, u32),
    ) -> Result<ReceivePlace, Failure> {
        let owner = devices.pds.owned(member, pd)?.owner;
        check_queue_size("", depth, sges)?;
        if depth == 0 {
            return Err(Failure::invalid("max_wr: an SRQ needs at least one entry"));
        }
        let id = ReceiveQueueId(self.ids.take(self.count(), limits::SRQS)?.0);
        let (place, view) = allocate_receives(self.fabric, store, qps, id, depth, sges)
            .inspect_err(|_| store.retire_number(Freed::Srq(id)))?;
        devices.pds[pd].users += 1;
        self.insert(id, owner, Srq { pd, place, view });
        Ok(place)
    }

    pub fn arm(&self, member: MemberId, id: ReceiveQueueId, limit: u32) -> Result<(), Failure> {
        let srq = self.owned(member, id)?;
        if limit > srq.place.depth {
            return Err(Failure::invalid(format!(
                "srq_limit {limit} exceeds the SRQ's {} entries",
                srq.place.depth
            )));
        }
        srq.view.watch.limit.store(limit, Relaxed);
        Ok(())
    }

    pub fn destroy(&mut self, store: &mut Store, devices: &mut Devices, id: ReceiveQueueId) {
        let Some(srq) = self.remove(id) else { return };
        devices.pds[srq.pd].users -= 1;
        devices.withdraw_events(srq.owner.context, Subject::Srq, id.0);
        retire_receives(store, srq.place);
        store.retire_number(Freed::Srq(id));
    }

    /// Takes back an id that the store has freed.
    pub fn reuse(&mut self, id: ReceiveQueueId) {
        self.ids.give_back(id.0, 0);
    }
}
