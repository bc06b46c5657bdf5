//! The QP and the SRQ of an id, and the CQs that it makes for a program that brings none.

use std::ffi::c_int;
use std::ptr;

use softib_abi::*;
use softib_control::{Failure, IdRequest, Reply};

use super::id::Id;
use super::{created, devices, silently, zero_on_success};
use crate::instrumentation;
use crate::verbs::cq::{ibv_create_cq, ibv_destroy_cq};
use crate::verbs::domains::Pd;
use crate::verbs::events::{ibv_create_comp_channel, ibv_destroy_comp_channel};
use crate::verbs::object::Object;
use crate::verbs::qp::{create_extended, ibv_destroy_qp};
use crate::verbs::srq::{Srq, create_srq_ex, ibv_destroy_srq};
use crate::verbs::{argument, require};

const BASIC_QP_FIELDS: usize = std::mem::offset_of!(ibv_qp_init_attr_ex, comp_mask);

fn or<T>(named: *mut T, own: *mut T) -> *mut T {
    if named.is_null() { own } else { named }
}

impl Id {
    /// The PD that the program named, or else the id's.
    fn domain(&self, named: *mut ibv_pd) -> Result<*mut ibv_pd, Failure> {
        let rdma_cm_id { verbs, pd, .. } = self.public();
        require(!verbs.is_null(), "the id has no device")?;
        let pd = or(named, pd);
        require(Object::<Pd>::live(pd)?.context.pointer() == verbs, "the PD is another device's")?;
        Ok(pd)
    }

    /// A CQ with a channel of its own, whose context is the id.
    fn create_cq(&self, depth: u32) -> Result<(*mut ibv_comp_channel, *mut ibv_cq), Failure> {
        let verbs = self.public().verbs;
        let depth = depth.clamp(1, c_int::MAX as u32) as c_int;
        let channel = created(ibv_create_comp_channel(verbs))?;
        let cq = created(ibv_create_cq(verbs, depth, self.pointer().cast(), channel, 0));
        // SAFETY: nothing else knows the channel.
        Ok((channel, cq.inspect_err(|_| _ = unsafe { ibv_destroy_comp_channel(channel) })?))
    }

    /// The id's own CQ for receives, which is made if there is none.
    fn receive_cq(&self, depth: u32) -> Result<*mut ibv_cq, Failure> {
        if self.public().recv_cq.is_null() {
            let made = self.create_cq(depth)?;
            self.update(|id| (id.recv_cq_channel, id.recv_cq) = made);
        }
        Ok(self.public().recv_cq)
    }

    /// The XRC domain that the program named, or else the device's.
    fn xrc_domain(&self, named: *mut ibv_xrcd) -> Result<*mut ibv_xrcd, Failure> {
        if named.is_null() {
            devices::xrc_domain(self.attachment, self.public().verbs)
        } else {
            Ok(named)
        }
    }

    /// They stay while the id's QP or its XRC SRQ may use them.
    fn destroy_cqs(&self) {
        let id = self.public();
        if !id.qp.is_null() || Object::<Srq>::find(id.srq).is_some_and(|srq| srq.proxy.is_some()) {
            return;
        }
        for (channel, cq) in [(id.send_cq_channel, id.send_cq), (id.recv_cq_channel, id.recv_cq)] {
            // SAFETY: each is looked up, so null or a second mention does nothing.
            instrumentation::unseen(|| unsafe {
                (ibv_destroy_cq(cq), ibv_destroy_comp_channel(channel))
            });
        }
        self.update(|id| {
            id.send_cq_channel = ptr::null_mut();
            id.send_cq = ptr::null_mut();
            id.recv_cq_channel = ptr::null_mut();
            id.recv_cq = ptr::null_mut();
        });
    }

    /// Makes the id's QP, and any CQs that `init` lacks.
    ///
    /// # Safety
    /// `init` is valid, and has the fields that its mask names.
    pub unsafe fn create_qp(&self, init: *mut ibv_qp_init_attr_ex) -> Result<(), Failure> {
        require(self.public().qp.is_null(), "the id has a QP already")?;
        // SAFETY: the caller's promise. Every form of the struct reaches as far as the PD.
        let basic = unsafe {
            argument(init.cast::<ibv_qp_init_attr>())?;
            let has_pd = (*init).comp_mask & IBV_QP_INIT_ATTR_PD != 0;
            (*init).pd = self.domain(if has_pd { (*init).pd } else { ptr::null_mut() })?;
            (*init).comp_mask |= IBV_QP_INIT_ATTR_PD;
            if (*init).qp_type == IBV_QPT_XRC_RECV {
                let has_domain = (*init).comp_mask & IBV_QP_INIT_ATTR_XRCD != 0;
                (*init).xrcd =
                    self.xrc_domain(if has_domain { (*init).xrcd } else { ptr::null_mut() })?;
                (*init).comp_mask |= IBV_QP_INIT_ATTR_XRCD;
            }
            init.cast::<ibv_qp_init_attr>().read()
        };
        let own = self.public();
        for (named, own) in [(basic.send_cq, own.send_cq), (basic.recv_cq, own.recv_cq)] {
            require(own.is_null() || or(named, own) == own, "the id has another CQ of its own")?;
        }
        let create = || {
            let ibv_qp_init_attr { send_cq, recv_cq, srq, cap, qp_type, .. } = basic;
            if send_cq.is_null() && own.send_cq.is_null() && qp_type != IBV_QPT_XRC_RECV {
                let made = self.create_cq(cap.max_send_wr)?;
                self.update(|id| (id.send_cq_channel, id.send_cq) = made);
            }
            // XRC receives into an SRQ, which knows how deep its CQ must be.
            if recv_cq.is_null() && !matches!(qp_type, IBV_QPT_XRC_SEND | IBV_QPT_XRC_RECV) {
                self.receive_cq(cap.max_recv_wr)?;
            }
            let own = self.public();
            let send_cq = or(send_cq, own.send_cq);
            let recv_cq = or(recv_cq, own.recv_cq);
            let srq = or(srq, own.srq);
            let make = |_: &_, request| match self.call(IdRequest::CreateQp(request))? {
                Reply::Handle(number) => Ok(number),
                reply => Err(Failure::unexpected(&reply)),
            };
            // SAFETY: the caller's promise.
            let (qp, pd) = unsafe {
                (*init).send_cq = send_cq;
                (*init).recv_cq = recv_cq;
                (*init).srq = srq;
                (create_extended(init, &make)?, (*init).pd)
            };
            self.update(|id| {
                id.qp = qp;
                id.pd = pd;
            });
            Ok(())
        };
        create().inspect_err(|_| self.destroy_qp())
    }

    /// Like [`Self::create_qp`], from the basic attributes.
    pub fn create_basic_qp(
        &self,
        pd: *mut ibv_pd,
        init: &mut ibv_qp_init_attr,
    ) -> Result<(), Failure> {
        let mut extended =
            ibv_qp_init_attr_ex { comp_mask: IBV_QP_INIT_ATTR_PD, pd, ..Default::default() };
        let extended = &raw mut extended;
        // SAFETY: the extended attributes start like the basic ones, whose padding they may use.
        unsafe {
            extended.cast::<u8>().copy_from(ptr::from_ref(init).cast(), BASIC_QP_FIELDS);
            self.create_qp(extended)?;
            *init = extended.cast::<ibv_qp_init_attr>().read();
        }
        Ok(())
    }

    /// Destroys the id's QP, and the CQs that were made for it.
    pub fn destroy_qp(&self) {
        // SAFETY: it is looked up, and the program gives it up by this call.
        let busy =
            instrumentation::unseen(|| unsafe { ibv_destroy_qp(self.public().qp) }) == libc::EBUSY;
        if !busy {
            self.update(|id| id.qp = ptr::null_mut());
            self.destroy_cqs();
        }
    }

    /// # Safety
    /// `init` is valid, and has the fields that its mask names.
    unsafe fn create_srq(&self, init: *mut ibv_srq_init_attr_ex) -> Result<(), Failure> {
        // SAFETY: the caller's promise.
        let init = unsafe { argument(init) }?;
        let mask = init.comp_mask;
        let has = |field| mask & field != 0;
        require(has(IBV_SRQ_INIT_ATTR_TYPE), "comp_mask lacks the type")?;
        init.pd = self.domain(if has(IBV_SRQ_INIT_ATTR_PD) { init.pd } else { ptr::null_mut() })?;
        init.comp_mask |= IBV_SRQ_INIT_ATTR_PD;
        if init.srq_type == IBV_SRQT_XRC {
            init.xrcd = self.xrc_domain(if has(IBV_SRQ_INIT_ATTR_XRCD) {
                init.xrcd
            } else {
                ptr::null_mut()
            })?;
            if !has(IBV_SRQ_INIT_ATTR_CQ) || init.cq.is_null() {
                init.cq = self.receive_cq(init.attr.max_wr)?;
            }
            init.comp_mask |= IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ;
        }
        // SAFETY: the caller's promise.
        let srq = created(unsafe { create_srq_ex(self.public().verbs, init) })
            .inspect_err(|_| self.destroy_cqs())?;
        self.update(|id| (id.srq, id.pd) = (srq, init.pd));
        Ok(())
    }

    /// Destroys the id's SRQ.
    pub fn destroy_srq(&self) {
        // SAFETY: it is looked up, and the program gives it up by this call.
        if instrumentation::unseen(|| unsafe { ibv_destroy_srq(self.public().srq) }) != libc::EBUSY
        {
            self.update(|id| id.srq = ptr::null_mut());
            self.destroy_cqs();
        }
    }
}

/// Creates a QP whose states the id manages.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_create_qp(
    id: *mut rdma_cm_id,
    pd: *mut ibv_pd,
    init: *mut ibv_qp_init_attr,
) -> c_int {
    zero_on_success(verb!(rdma_create_qp), || {
        // SAFETY: the caller passes valid attributes.
        Id::live(id)?.create_basic_qp(pd, unsafe { argument(init) }?)
    })
}

/// Creates an id's QP from extended attributes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_create_qp_ex(
    id: *mut rdma_cm_id,
    init: *mut ibv_qp_init_attr_ex,
) -> c_int {
    // SAFETY: the caller passes valid attributes.
    zero_on_success(verb!(rdma_create_qp_ex), || unsafe { Id::live(id)?.create_qp(init) })
}

/// Destroys an id's QP.
#[unsafe(no_mangle)]
pub extern "C" fn rdma_destroy_qp(id: *mut rdma_cm_id) {
    silently(|| {
        if let Ok(id) = Id::live(id) {
            id.destroy_qp();
        }
    });
}

/// Creates an SRQ for an id.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_create_srq(
    id: *mut rdma_cm_id,
    pd: *mut ibv_pd,
    init: *mut ibv_srq_init_attr,
) -> c_int {
    zero_on_success(verb!(rdma_create_srq), || {
        // SAFETY: the caller passes valid attributes.
        let ibv_srq_init_attr { srq_context, attr } = unsafe { argument(init) }?;
        let id = Id::live(id)?;
        let is_xrc = id.public().qp_type == IBV_QPT_XRC_RECV;
        let mut extended = ibv_srq_init_attr_ex {
            srq_context: *srq_context,
            attr: *attr,
            comp_mask: IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD,
            srq_type: if is_xrc { IBV_SRQT_XRC } else { IBV_SRQT_BASIC },
            pd,
            ..Default::default()
        };
        // SAFETY: the attributes are whole.
        unsafe { id.create_srq(&mut extended) }?;
        *attr = extended.attr;
        Ok(())
    })
}

/// Creates an id's SRQ from extended attributes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_create_srq_ex(
    id: *mut rdma_cm_id,
    init: *mut ibv_srq_init_attr_ex,
) -> c_int {
    // SAFETY: the caller passes valid attributes.
    zero_on_success(verb!(rdma_create_srq_ex), || unsafe { Id::live(id)?.create_srq(init) })
}

/// Destroys an id's SRQ.
#[unsafe(no_mangle)]
pub extern "C" fn rdma_destroy_srq(id: *mut rdma_cm_id) {
    silently(|| {
        if let Ok(id) = Id::live(id) {
            id.destroy_srq();
        }
    });
}
