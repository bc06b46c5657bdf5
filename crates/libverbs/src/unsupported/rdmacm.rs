//! The connection manager and rsockets.

use libc::{c_int, c_void};

unsupported! {
    null:
        rdma_create_event_channel;
    minus_one:
        rdma_accept, rdma_ack_cm_event, rdma_bind_addr, rdma_connect, rdma_create_ep,
        rdma_create_id, rdma_create_qp, rdma_create_qp_ex, rdma_create_srq, rdma_create_srq_ex,
        rdma_destroy_id, rdma_disconnect, rdma_establish, rdma_get_cm_event, rdma_get_remote_ece,
        rdma_get_request, rdma_getaddrinfo, rdma_init_qp_attr, rdma_join_multicast,
        rdma_join_multicast_ex, rdma_leave_multicast, rdma_listen, rdma_migrate_id, rdma_notify,
        rdma_query_addrinfo, rdma_reject, rdma_reject_ece, rdma_resolve_addr, rdma_resolve_addrinfo,
        rdma_resolve_route, rdma_set_local_ece, rdma_set_option, rdma_write_cm_event;
    nothing:
        rdma_destroy_ep, rdma_destroy_event_channel, rdma_destroy_qp, rdma_destroy_srq,
        rdma_free_devices, rdma_freeaddrinfo;
}

unsupported! {
    minus_one:
        raccept, rbind, rclose, rconnect, repoll_create, repoll_ctl, repoll_wait, rfcntl,
        rgetpeername, rgetsockname, rgetsockopt, riomap, riounmap, riowrite, rlisten, rpoll, rread,
        rreadv, rrecv, rrecvfrom, rrecvmsg, rselect, rsend, rsendmsg, rsendto, rsetsockopt,
        rshutdown, rsocket, rwrite, rwritev;
}

// No `rdma_cm_id` can exist, and zero is the port of one that is not bound.
unsupported!(zero: rdma_get_dst_port, rdma_get_src_port;);

/// # Safety
/// `count` is null or writable.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_get_devices(count: *mut c_int) -> *mut c_void {
    // SAFETY: the caller's promise.
    if let Some(count) = unsafe { count.as_mut() } {
        *count = 0;
    }
    super::fail(std::ptr::null_mut())
}
