//! Synchronous endpoints: an id with its address, route and QP in one call.

use std::ffi::c_int;
use std::ptr;

use softib_abi::*;
use softib_control::Failure;

use super::addrinfo::Info;
use super::event::{next_event, verdict};
use super::id::Id;
use super::options::chosen_path;
use super::{silently, zero_on_success};
use crate::verbs::{argument, require};

impl Id {
    fn prepare(
        &self,
        info: Info,
        pd: *mut ibv_pd,
        init: Option<&mut ibv_qp_init_attr>,
    ) -> Result<(), Failure> {
        let missing = || Failure::invalid("res lacks the address");
        if info.flags & RAI_PASSIVE != 0 {
            self.bind(info.source.ok_or_else(missing)?)?;
            if !pd.is_null() {
                self.update(|id| id.pd = pd);
            }
            self.private().template = init.copied();
            return Ok(());
        }
        self.resolve_address(info.source, info.destination.ok_or_else(missing)?)?;
        if info.route.is_empty() {
            self.resolve_route()?;
        } else {
            self.call(chosen_path(&info.route)?)?;
            self.complete()?;
        }
        self.private().connect_data = info.connect_data;
        init.map_or(Ok(()), |init| self.create_basic_qp(pd, init))
    }

    fn destroy_endpoint(&self) {
        self.leave_all_groups();
        self.destroy_qp();
        self.destroy_srq();
        self.destroy();
    }
}

/// Creates a synchronous id from an `rdma_addrinfo`, ready to connect or to listen.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_create_ep(
    out: *mut *mut rdma_cm_id,
    info: *mut rdma_addrinfo,
    pd: *mut ibv_pd,
    init: *mut ibv_qp_init_attr,
) -> c_int {
    zero_on_success(verb!(rdma_create_ep), || {
        // SAFETY: the caller passes valid arguments, of which the attributes may be null.
        let out = unsafe { argument(out) }?;
        // SAFETY: as above.
        let info = unsafe { Info::read(argument(info)?) }?;
        // SAFETY: as above.
        let mut init = unsafe { init.as_mut() };
        let qp_type = Some(info.qp_type).filter(|code| *code != 0);
        let id = Id::create(ptr::null_mut(), ptr::null_mut(), info.space, qp_type)?;
        if let Some(init) = &mut init {
            init.qp_type = id.public().qp_type;
        }
        id.prepare(info, pd, init).inspect_err(|_| id.destroy_endpoint())?;
        *out = id.pointer();
        Ok(())
    })
}

/// Destroys an id with its queues.
#[unsafe(no_mangle)]
pub extern "C" fn rdma_destroy_ep(id: *mut rdma_cm_id) {
    silently(|| {
        if let Ok(id) = Id::live(id) {
            id.destroy_endpoint();
        }
    });
}

/// Waits for a synchronous listener's next connection request.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_get_request(
    listener: *mut rdma_cm_id,
    out: *mut *mut rdma_cm_id,
) -> c_int {
    zero_on_success(verb!(rdma_get_request), || {
        let listener = Id::live(listener)?;
        // SAFETY: the caller passes room for the result.
        let out = unsafe { argument(out) }?;
        require(listener.is_synchronous(), "the listener has an event channel")?;
        listener.acknowledge_own_event();
        let pointer = next_event(listener.public().channel)?;
        // SAFETY: it has just been made.
        let event = unsafe { *pointer };
        let take = || {
            verdict(&event)?;
            require(event.event == RDMA_CM_EVENT_CONNECT_REQUEST, "the event is no request")?;
            let id = Id::live(event.id)?;
            let template = listener.private().template;
            if let Some(mut init) = template {
                id.create_basic_qp(listener.public().pd, &mut init)
                    .inspect_err(|_| id.destroy())?;
            }
            Ok(id)
        };
        let id = take().inspect_err(|_: &Failure| listener.update(|id| id.event = pointer))?;
        id.update(|id| id.event = pointer);
        *out = id.pointer();
        Ok(())
    })
}
