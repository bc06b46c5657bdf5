//! An open device, and the tables through which the header's inline functions call.

use libc::{c_int, c_void, pthread_mutex_t, timespec};

use crate::*;

/// A slot whose signature softib has no use for. The inline functions treat null as unsupported.
pub type OpaqueOp = Option<unsafe extern "C" fn()>;

/// The value of [`ibv_context::abi_compat`] that says a [`verbs_context`] surrounds the context.
pub const VERBS_ABI_IS_EXTENDED: *mut c_void = std::ptr::without_provenance_mut(usize::MAX);

c_types! {
    /// An open device.
    struct ibv_context {
        device: *mut ibv_device,
        ops: ibv_context_ops,
        cmd_fd: c_int,
        async_fd: c_int,
        num_comp_vectors: c_int,
        mutex: pthread_mutex_t,
        abi_compat: *mut c_void,
    }

    /// The original operations. Only very old binaries call the `_compat` slots.
    struct ibv_context_ops {
        _compat_query_device: c_fn!((*mut ibv_context, *mut ibv_device_attr) -> c_int),
        _compat_query_port: c_fn!((*mut ibv_context, u8, *mut ibv_port_attr) -> c_int),
        _compat_alloc_pd: OpaqueOp,
        _compat_dealloc_pd: OpaqueOp,
        _compat_reg_mr: OpaqueOp,
        _compat_rereg_mr: OpaqueOp,
        _compat_dereg_mr: OpaqueOp,
        alloc_mw: c_fn!((*mut ibv_pd, u32) -> *mut ibv_mw),
        bind_mw: c_fn!((*mut ibv_qp, *mut ibv_mw, *mut ibv_mw_bind) -> c_int),
        dealloc_mw: c_fn!((*mut ibv_mw) -> c_int),
        _compat_create_cq: OpaqueOp,
        poll_cq: c_fn!((*mut ibv_cq, c_int, *mut ibv_wc) -> c_int),
        req_notify_cq: c_fn!((*mut ibv_cq, c_int) -> c_int),
        _compat_cq_event: OpaqueOp,
        _compat_resize_cq: OpaqueOp,
        _compat_destroy_cq: OpaqueOp,
        _compat_create_srq: OpaqueOp,
        _compat_modify_srq: OpaqueOp,
        _compat_query_srq: OpaqueOp,
        _compat_destroy_srq: OpaqueOp,
        post_srq_recv: c_fn!((*mut ibv_srq, *mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> c_int),
        _compat_create_qp: OpaqueOp,
        _compat_query_qp: OpaqueOp,
        _compat_modify_qp: OpaqueOp,
        _compat_destroy_qp: OpaqueOp,
        post_send: c_fn!((*mut ibv_qp, *mut ibv_send_wr, *mut *mut ibv_send_wr) -> c_int),
        post_recv: c_fn!((*mut ibv_qp, *mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> c_int),
        _compat_create_ah: OpaqueOp,
        _compat_destroy_ah: OpaqueOp,
        _compat_attach_mcast: OpaqueOp,
        _compat_detach_mcast: OpaqueOp,
        _compat_async_event: OpaqueOp,
    }

    /// The extended operations. It grows at its front, so `sz` must hold its size.
    struct verbs_context {
        query_port: c_fn!((*mut ibv_context, u8, *mut ibv_port_attr, usize) -> c_int),
        advise_mr: c_fn!((*mut ibv_pd, u32, u32, *mut ibv_sge, u32) -> c_int),
        alloc_null_mr: c_fn!((*mut ibv_pd) -> *mut ibv_mr),
        read_counters: OpaqueOp,
        attach_counters_point_flow: OpaqueOp,
        create_counters: OpaqueOp,
        destroy_counters: OpaqueOp,
        reg_dm_mr: c_fn!((*mut ibv_pd, *mut ibv_dm, u64, usize, u32) -> *mut ibv_mr),
        alloc_dm: c_fn!((*mut ibv_context, *mut ibv_alloc_dm_attr) -> *mut ibv_dm),
        free_dm: c_fn!((*mut ibv_dm) -> c_int),
        modify_flow_action_esp: OpaqueOp,
        destroy_flow_action: OpaqueOp,
        create_flow_action_esp: OpaqueOp,
        modify_qp_rate_limit: OpaqueOp,
        alloc_parent_domain: c_fn!((*mut ibv_context, *mut ibv_parent_domain_init_attr) -> *mut ibv_pd),
        dealloc_td: c_fn!((*mut ibv_td) -> c_int),
        alloc_td: c_fn!((*mut ibv_context, *mut ibv_td_init_attr) -> *mut ibv_td),
        modify_cq: c_fn!((*mut ibv_cq, *mut ibv_modify_cq_attr) -> c_int),
        post_srq_ops: OpaqueOp,
        destroy_rwq_ind_table: OpaqueOp,
        create_rwq_ind_table: OpaqueOp,
        destroy_wq: OpaqueOp,
        modify_wq: OpaqueOp,
        create_wq: OpaqueOp,
        query_rt_values: c_fn!((*mut ibv_context, *mut ibv_values_ex) -> c_int),
        create_cq_ex: c_fn!((*mut ibv_context, *mut ibv_cq_init_attr_ex) -> *mut ibv_cq_ex),
        priv_: *mut c_void,
        query_device_ex: c_fn!(
            (*mut ibv_context, *const ibv_query_device_ex_input, *mut ibv_device_attr_ex, usize) -> c_int
        ),
        ibv_destroy_flow: OpaqueOp,
        ABI_placeholder2: OpaqueOp,
        ibv_create_flow: OpaqueOp,
        ABI_placeholder1: OpaqueOp,
        open_qp: c_fn!((*mut ibv_context, *mut ibv_qp_open_attr) -> *mut ibv_qp),
        create_qp_ex: c_fn!((*mut ibv_context, *mut ibv_qp_init_attr_ex) -> *mut ibv_qp),
        get_srq_num: c_fn!((*mut ibv_srq, *mut u32) -> c_int),
        create_srq_ex: c_fn!((*mut ibv_context, *mut ibv_srq_init_attr_ex) -> *mut ibv_srq),
        open_xrcd: c_fn!((*mut ibv_context, *mut ibv_xrcd_init_attr) -> *mut ibv_xrcd),
        close_xrcd: c_fn!((*mut ibv_xrcd) -> c_int),
        _ABI_placeholder3: u64,
        sz: usize,
        context: ibv_context,
    }

    /// A reading of the adapter's clock.
    struct ibv_values_ex {
        comp_mask: u32,
        raw_clock: timespec,
    }
}

c_constants! {
    /// `enum ibv_values_mask`
    u32 {
        IBV_VALUES_MASK_RAW_CLOCK = 1 << 0,
        IBV_VALUES_MASK_RESERVED = 1 << 1,
    }

    /// `enum ibv_fork_status`
    u32 {
        IBV_FORK_DISABLED = 0,
        IBV_FORK_ENABLED = 1,
        IBV_FORK_UNNEEDED = 2,
    }
}
