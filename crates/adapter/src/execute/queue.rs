//! A send queue, as whoever holds its lease sees it: a program or the daemon, on either link.

use std::time::Duration;

use softib_shm::atomic::Ordering::Relaxed;
use softib_transport::Status;

use crate::fabric::{Fabric, QpConfig, Requester, SendRing, SgeList, Wqe, WqeMeta};

/// The WQEs that wait in a QP's send ring. Index 0 is the oldest.
#[derive(Clone, Copy)]
pub struct SendQueue {
    ring: SendRing,
    requester: &'static Requester,
    depth: u32,
}

/// A queued WQE, without its scatter/gather list.
#[derive(Clone, Copy, Debug)]
pub struct Queued {
    pub wqe: Wqe,
    pub meta: WqeMeta,
    pub standing: Standing,
}

/// What is to become of a queued WQE.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    /// Its slot holds garbage.
    Corrupt,
    /// The checker or an injected fault holds it back for this long.
    Held(Duration),
    /// An injected fault makes it fail with this status.
    Failing(Status),
    Due,
}

impl SendQueue {
    /// `None` if the ring cannot be mapped.
    pub fn open(fabric: &Fabric, config: &QpConfig) -> Option<Self> {
        Some(Self {
            ring: SendRing::open(&fabric.arena, config.sends)?,
            requester: &fabric.qp(config.qp.number).requester,
            depth: config.sends.depth,
        })
    }

    /// The ring, for its owner to write.
    #[inline]
    pub fn ring(&self) -> &SendRing {
        &self.ring
    }

    /// How many WQEs wait. None do if garbage says that it is more than fit.
    pub fn queued(&self) -> u32 {
        let queued = self.requester.queued();
        if queued <= self.depth { queued } else { 0 }
    }

    /// The oldest WQE's position in the ring.
    #[inline]
    pub fn head(&self) -> u32 {
        self.requester.head.load(Relaxed)
    }

    /// Reads a WQE, and appends its entries to `list`. `None` if its slot holds garbage.
    #[inline]
    pub fn read(&self, index: usize, list: &mut SgeList) -> Option<Wqe> {
        self.ring.read(self.head().wrapping_add(index as u32), list)
    }

    /// Reads a WQE, and judges whether it can be executed.
    #[inline]
    pub fn peek(&self, index: usize, list: &mut SgeList) -> Queued {
        let position = self.head().wrapping_add(index as u32);
        let wqe = self.ring.read(position, list);
        let meta = self.ring.meta(position);
        let standing = if wqe.is_none() {
            Standing::Corrupt
        } else if let Some(left) = meta.wait() {
            Standing::Held(left)
        } else if meta.status != Status::Success {
            Standing::Failing(meta.status)
        } else {
            Standing::Due
        };
        Queued { wqe: wqe.unwrap_or_default(), meta, standing }
    }
}
