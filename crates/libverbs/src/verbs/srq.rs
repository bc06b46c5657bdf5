//! Shared receive queues.

use std::ffi::c_int;
use std::sync::Arc;

use softib_abi::*;
use softib_adapter::control::{Call, Failure, Limit};
use softib_adapter::member::ReceiveQueue;
use softib_transport::Subject;

use super::events::Unacknowledged;
use super::memory::Pd;
use super::object::{Object, State};
use super::{argument, errno_of, null_on_failure, require, unsupported};

pub struct Srq {
    pub queue: Arc<ReceiveQueue>,
    pub unacknowledged: Unacknowledged,
}

impl State for Srq {
    type Public = ibv_srq;
    const NAME: &str = "SRQ";
    const SUBJECT: Option<Subject> = Some(Subject::Srq);

    fn handle(public: &ibv_srq) -> Option<u32> {
        Some(public.handle)
    }
}

fn attributes_of(queue: &ReceiveQueue) -> ibv_srq_attr {
    ibv_srq_attr {
        max_wr: queue.place.depth,
        max_sge: queue.place.sges.into(),
        srq_limit: queue.limit(),
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_create_srq(
    pointer: *mut ibv_pd,
    init: *mut ibv_srq_init_attr,
) -> *mut ibv_srq {
    null_on_failure(verb!(ibv_create_srq), || {
        // SAFETY: the caller passes valid attributes.
        let (pd, init) = (Object::<Pd>::live(pointer)?, unsafe { argument(init) }?);
        let attachment = pd.context.attachment;
        attachment.limits.check(Limit::SrqDepth, "max_wr", init.attr.max_wr.into())?;
        attachment.limits.check(Limit::SrqSges, "max_sge", init.attr.max_sge.into())?;
        attachment.check_room::<Srq>(Limit::Srqs)?;
        let queue = ReceiveQueue::create_shared(
            pd.session(),
            pd.handle,
            init.attr.max_wr,
            init.attr.max_sge,
        )?;
        init.attr = ibv_srq_attr { srq_limit: init.attr.srq_limit, ..attributes_of(&queue) };
        let handle = queue.place.id;
        let public = ibv_srq {
            context: pd.context.pointer(),
            srq_context: init.srq_context,
            pd: pointer,
            handle,
            ..ibv_srq::default()
        };
        Ok(Object::create(
            pd.context,
            handle,
            public,
            Srq { queue, unacknowledged: Unacknowledged::default() },
        ))
    })
}

/// The header handles a basic SRQ by itself, so most callers want a kind that we lack.
pub unsafe extern "C" fn create_srq_ex(
    _context: *mut ibv_context,
    init: *mut ibv_srq_init_attr_ex,
) -> *mut ibv_srq {
    null_on_failure(verb!(ibv_create_srq_ex), || {
        // SAFETY: the caller passes valid attributes.
        let ibv_srq_init_attr_ex { comp_mask, srq_type, pd, .. } = *unsafe { argument(init) }?;
        if comp_mask & IBV_SRQ_INIT_ATTR_TYPE != 0 && srq_type != IBV_SRQT_BASIC {
            return Err(unsupported("this srq_type or comp_mask"));
        }
        if comp_mask & IBV_SRQ_INIT_ATTR_PD == 0 || comp_mask >= IBV_SRQ_INIT_ATTR_RESERVED {
            return Err(Failure::invalid("comp_mask lacks the PD, or has unknown bits"));
        }
        // SAFETY: the extended attributes start like the basic ones.
        Ok(unsafe { ibv_create_srq(pd, init.cast()) })
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_modify_srq(
    pointer: *mut ibv_srq,
    attributes: *mut ibv_srq_attr,
    mask: c_int,
) -> c_int {
    errno_of(verb!(ibv_modify_srq), || {
        // SAFETY: the caller passes valid attributes.
        let (srq, limit) =
            (Object::<Srq>::live(pointer)?, unsafe { argument(attributes) }?.srq_limit);
        require(
            mask as u32 & !(IBV_SRQ_MAX_WR | IBV_SRQ_LIMIT) == 0,
            "srq_attr_mask has unknown bits",
        )?;
        match mask as u32 {
            0 => Ok(()),
            IBV_SRQ_LIMIT => srq.session().call(&Call::ArmSrq { srq: srq.handle, limit }).map(drop),
            _ => Err(unsupported("max_wr: resizing an SRQ")),
        }
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_query_srq(pointer: *mut ibv_srq, out: *mut ibv_srq_attr) -> c_int {
    errno_of(verb!(ibv_query_srq), || {
        // SAFETY: the caller passes room for the attributes.
        *unsafe { argument(out) }? = attributes_of(&Object::<Srq>::live(pointer)?.queue);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_destroy_srq(pointer: *mut ibv_srq) -> c_int {
    errno_of(verb!(ibv_destroy_srq), || {
        let srq = Object::<Srq>::live(pointer)?;
        srq.session().destroy(&Call::DestroySrq { srq: srq.handle })?;
        // SAFETY: it is live, and this is its last use.
        unsafe {
            Object::<Srq>::destroy(pointer, |srq| {
                srq.unacknowledged.wait(format_args!("destroying SRQ {:#x}", srq.handle))
            })
        };
        Ok(())
    })
}
