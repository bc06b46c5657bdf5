//! What an executor remembers about both ends, for as long as their records don't change.

use softib_transport::{Origin, QpType, QueuePair, Silence};
use softib_wire::MULTICAST_QPN;

use super::{Chore, Halt, Wait};
use crate::fabric::{CqView, Fabric, QpConfig, QpRecord, ReceiveView, Request, Version};

/// The requester.
#[derive(Clone, Copy)]
pub struct Own {
    pub config: QpConfig,
    version: Version<'static>,
    pub send_cq: CqView,
}

impl Own {
    pub fn read(fabric: &Fabric, number: u32) -> Option<Self> {
        let (config, version) = fabric.qp_config(number)?;
        let config = config?;
        Some(Self { config, version, send_cq: CqView::open(fabric, config.send_cq)? })
    }

    #[inline]
    pub fn is_current(&self) -> bool {
        self.version.is_current() && self.send_cq.version.is_current()
    }
}

/// A responder that this requester's packets reach.
pub(super) struct Route {
    pub config: QpConfig,
    pub version: Version<'static>,
    pub record: &'static QpRecord,
    pub receives: ReceiveView,
    pub cq: CqView,
    pub origin: Origin,
    /// The operands of the datagram that it was found for.
    found_for: [u64; 4],
}

impl Route {
    #[cold]
    pub fn find(fabric: &Fabric, qp: &QueuePair, request: &Request) -> Result<Self, Halt> {
        let (destination, qpn) = match qp.qp_type {
            QpType::Ud => (request.datagram_address(), request.datagram_target().0),
            _ => (qp.attributes.address, qp.attributes.dest_qpn),
        };
        if qp.qp_type == QpType::Ud && qpn == MULTICAST_QPN {
            return Err(Halt::Needs(Chore::Perform));
        }
        let origin = Origin {
            qpn: qp.number,
            qp_type: qp.qp_type,
            port: qp.port,
            pkey: qp.pkey(),
            destination,
        };
        let (config, version) = fabric.qp_config(qpn).ok_or(Halt::Wait(Wait::Change))?;
        let config = config.ok_or(Silence::NoSuchQp)?;
        config.qp.check_path(&origin)?;
        if config.awaits_first_packet {
            return Err(Halt::Needs(Chore::Establish));
        }
        let receives = ReceiveView::open(&fabric.arena, config.receives);
        let (receives, cq) = receives
            .zip(CqView::open(fabric, config.receive_cq))
            .ok_or(Halt::Needs(Chore::Reach))?;
        Ok(Self {
            config,
            version,
            record: fabric.qp(qpn),
            receives,
            cq,
            origin,
            found_for: request.operands,
        })
    }

    #[inline]
    pub fn serves(&self, qp_type: QpType, request: &Request) -> bool {
        self.version.is_current()
            && self.cq.version.is_current()
            && (qp_type != QpType::Ud || self.found_for == request.operands)
    }
}
