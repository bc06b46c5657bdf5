//! XRC, device memory, thread and parent domains, and on-demand paging.

use libc::{c_int, c_void};

use crate::{OpaqueOp, ibv_context, ibv_pd};

c_types! {
    /// An XRC domain.
    struct ibv_xrcd {
        context: *mut ibv_context,
    }

    /// Processes that name the same file share the domain.
    struct ibv_xrcd_init_attr {
        comp_mask: u32,
        fd: c_int,
        oflags: c_int,
    }

    /// The argument of `ibv_open_qp`.
    struct ibv_qp_open_attr {
        comp_mask: u32,
        qp_num: u32,
        xrcd: *mut ibv_xrcd,
        qp_context: *mut c_void,
        qp_type: u32,
    }

    /// A piece of the adapter's own memory.
    struct ibv_dm {
        context: *mut ibv_context,
        memcpy_to_dm: c_fn!((*mut ibv_dm, u64, *const c_void, usize) -> c_int),
        memcpy_from_dm: c_fn!((*mut c_void, *mut ibv_dm, u64, usize) -> c_int),
        comp_mask: u32,
        handle: u32,
    }

    /// The argument of `ibv_alloc_dm`.
    struct ibv_alloc_dm_attr {
        length: usize,
        log_align_req: u32,
        comp_mask: u32,
    }

    /// A thread domain.
    struct ibv_td {
        context: *mut ibv_context,
    }

    /// The argument of `ibv_alloc_td`.
    struct ibv_td_init_attr {
        comp_mask: u32,
    }

    /// The argument of `ibv_alloc_parent_domain`. `comp_mask` says which later fields exist.
    struct ibv_parent_domain_init_attr {
        pd: *mut ibv_pd,
        td: *mut ibv_td,
        comp_mask: u32,
        alloc: OpaqueOp,
        free: OpaqueOp,
        pd_context: *mut c_void,
    }
}

c_constants! {
    /// `enum ibv_xrcd_init_attr_mask`
    u32 {
        IBV_XRCD_INIT_ATTR_FD = 1 << 0,
        IBV_XRCD_INIT_ATTR_OFLAGS = 1 << 1,
    }

    /// `enum ibv_qp_open_attr_mask`
    u32 {
        IBV_QP_OPEN_ATTR_NUM = 1 << 0,
        IBV_QP_OPEN_ATTR_XRCD = 1 << 1,
        IBV_QP_OPEN_ATTR_CONTEXT = 1 << 2,
        IBV_QP_OPEN_ATTR_TYPE = 1 << 3,
    }

    /// `enum ibv_parent_domain_init_attr_mask`
    u32 {
        IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS = 1 << 0,
        IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT = 1 << 1,
    }

    /// `enum ibv_odp_general_caps`
    u64 {
        IBV_ODP_SUPPORT = 1 << 0,
        IBV_ODP_SUPPORT_IMPLICIT = 1 << 1,
    }

    /// `enum ibv_odp_transport_cap_bits`
    u32 {
        IBV_ODP_SUPPORT_SEND = 1 << 0,
        IBV_ODP_SUPPORT_RECV = 1 << 1,
        IBV_ODP_SUPPORT_WRITE = 1 << 2,
        IBV_ODP_SUPPORT_READ = 1 << 3,
        IBV_ODP_SUPPORT_ATOMIC = 1 << 4,
        IBV_ODP_SUPPORT_SRQ_RECV = 1 << 5,
    }

    /// The advice and the flag of `ibv_advise_mr`
    u32 {
        IBV_ADVISE_MR_ADVICE_PREFETCH = 0,
        IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE = 1,
        IBV_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT = 2,
        IBV_ADVISE_MR_FLAG_FLUSH = 1,
    }
}
