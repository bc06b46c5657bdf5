//! Completion queues, their channels and their entries.

use libc::{c_int, c_void, pthread_cond_t, pthread_mutex_t};

use crate::{OpaqueOp, ibv_context, ibv_pd};

c_types! {
    /// A descriptor that becomes readable when an armed CQ gets an entry.
    struct ibv_comp_channel {
        context: *mut ibv_context,
        fd: c_int,
        refcnt: c_int,
    }

    /// A completion queue.
    struct ibv_cq {
        context: *mut ibv_context,
        channel: *mut ibv_comp_channel,
        cq_context: *mut c_void,
        handle: u32,
        cqe: c_int,
        mutex: pthread_mutex_t,
        cond: pthread_cond_t,
        comp_events_completed: u32,
        async_events_completed: u32,
    }

    /// A completion queue read field by field. It starts as [`ibv_cq`] does.
    struct ibv_cq_ex {
        context: *mut ibv_context,
        channel: *mut ibv_comp_channel,
        cq_context: *mut c_void,
        handle: u32,
        cqe: c_int,
        mutex: pthread_mutex_t,
        cond: pthread_cond_t,
        comp_events_completed: u32,
        async_events_completed: u32,
        comp_mask: u32,
        status: u32,
        wr_id: u64,
        start_poll: c_fn!((*mut ibv_cq_ex, *mut ibv_poll_cq_attr) -> c_int),
        next_poll: c_fn!((*mut ibv_cq_ex) -> c_int),
        end_poll: c_fn!((*mut ibv_cq_ex)),
        read_opcode: c_fn!((*mut ibv_cq_ex) -> u32),
        read_vendor_err: c_fn!((*mut ibv_cq_ex) -> u32),
        read_byte_len: c_fn!((*mut ibv_cq_ex) -> u32),
        read_imm_data: c_fn!((*mut ibv_cq_ex) -> u32),
        read_qp_num: c_fn!((*mut ibv_cq_ex) -> u32),
        read_src_qp: c_fn!((*mut ibv_cq_ex) -> u32),
        read_wc_flags: c_fn!((*mut ibv_cq_ex) -> u32),
        read_slid: c_fn!((*mut ibv_cq_ex) -> u32),
        read_sl: c_fn!((*mut ibv_cq_ex) -> u8),
        read_dlid_path_bits: c_fn!((*mut ibv_cq_ex) -> u8),
        read_completion_ts: c_fn!((*mut ibv_cq_ex) -> u64),
        read_cvlan: c_fn!((*mut ibv_cq_ex) -> u16),
        read_flow_tag: c_fn!((*mut ibv_cq_ex) -> u32),
        read_tm_info: OpaqueOp,
        read_completion_wallclock_ns: c_fn!((*mut ibv_cq_ex) -> u64),
    }

    /// The argument of `ibv_create_cq_ex`.
    struct ibv_cq_init_attr_ex {
        cqe: u32,
        cq_context: *mut c_void,
        channel: *mut ibv_comp_channel,
        comp_vector: u32,
        wc_flags: u64,
        comp_mask: u32,
        flags: u32,
        parent_domain: *mut ibv_pd,
    }

    /// The argument of `ibv_start_poll`.
    struct ibv_poll_cq_attr {
        comp_mask: u32,
    }

    /// How many entries, or microseconds, an event may wait for.
    struct ibv_moderate_cq {
        cq_count: u16,
        cq_period: u16,
    }

    /// The argument of `ibv_modify_cq`.
    struct ibv_modify_cq_attr {
        attr_mask: u32,
        moderate: ibv_moderate_cq,
    }

    /// A work completion.
    struct ibv_wc {
        wr_id: u64,
        status: u32,
        opcode: u32,
        vendor_err: u32,
        byte_len: u32,
        /// Big-endian. With `IBV_WC_WITH_INV` it is `invalidated_rkey`, in host order.
        imm_data: u32,
        qp_num: u32,
        src_qp: u32,
        wc_flags: u32,
        pkey_index: u16,
        slid: u16,
        sl: u8,
        dlid_path_bits: u8,
    }
}

c_constants! {
    /// `enum ibv_wc_status`
    u32 {
        IBV_WC_SUCCESS = 0,
        IBV_WC_LOC_LEN_ERR = 1,
        IBV_WC_LOC_QP_OP_ERR = 2,
        IBV_WC_LOC_EEC_OP_ERR = 3,
        IBV_WC_LOC_PROT_ERR = 4,
        IBV_WC_WR_FLUSH_ERR = 5,
        IBV_WC_MW_BIND_ERR = 6,
        IBV_WC_BAD_RESP_ERR = 7,
        IBV_WC_LOC_ACCESS_ERR = 8,
        IBV_WC_REM_INV_REQ_ERR = 9,
        IBV_WC_REM_ACCESS_ERR = 10,
        IBV_WC_REM_OP_ERR = 11,
        IBV_WC_RETRY_EXC_ERR = 12,
        IBV_WC_RNR_RETRY_EXC_ERR = 13,
        IBV_WC_LOC_RDD_VIOL_ERR = 14,
        IBV_WC_REM_INV_RD_REQ_ERR = 15,
        IBV_WC_REM_ABORT_ERR = 16,
        IBV_WC_INV_EECN_ERR = 17,
        IBV_WC_INV_EEC_STATE_ERR = 18,
        IBV_WC_FATAL_ERR = 19,
        IBV_WC_RESP_TIMEOUT_ERR = 20,
        IBV_WC_GENERAL_ERR = 21,
        IBV_WC_TM_ERR = 22,
        IBV_WC_TM_RNDV_INCOMPLETE = 23,
    }

    /// `enum ibv_wc_opcode`
    u32 {
        IBV_WC_SEND = 0,
        IBV_WC_RDMA_WRITE = 1,
        IBV_WC_RDMA_READ = 2,
        IBV_WC_COMP_SWAP = 3,
        IBV_WC_FETCH_ADD = 4,
        IBV_WC_BIND_MW = 5,
        IBV_WC_LOCAL_INV = 6,
        IBV_WC_TSO = 7,
        IBV_WC_ATOMIC_WRITE = 9,
        IBV_WC_RECV = 128,
        IBV_WC_RECV_RDMA_WITH_IMM = 129,
    }

    /// `enum ibv_wc_flags`
    u32 {
        IBV_WC_GRH = 1 << 0,
        IBV_WC_WITH_IMM = 1 << 1,
        IBV_WC_IP_CSUM_OK = 1 << 2,
        IBV_WC_WITH_INV = 1 << 3,
    }

    /// `enum ibv_create_cq_wc_flags`, as wide as the field that holds it
    u64 {
        IBV_WC_EX_WITH_BYTE_LEN = 1 << 0,
        IBV_WC_EX_WITH_IMM = 1 << 1,
        IBV_WC_EX_WITH_QP_NUM = 1 << 2,
        IBV_WC_EX_WITH_SRC_QP = 1 << 3,
        IBV_WC_EX_WITH_SLID = 1 << 4,
        IBV_WC_EX_WITH_SL = 1 << 5,
        IBV_WC_EX_WITH_DLID_PATH_BITS = 1 << 6,
        IBV_WC_EX_WITH_COMPLETION_TIMESTAMP = 1 << 7,
        IBV_WC_EX_WITH_CVLAN = 1 << 8,
        IBV_WC_EX_WITH_FLOW_TAG = 1 << 9,
        IBV_WC_EX_WITH_TM_INFO = 1 << 10,
        IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK = 1 << 11,
    }

    /// The fields that [`ibv_wc`] also has.
    u64 {
        IBV_WC_STANDARD_FLAGS = 0x7f,
    }

    /// `enum ibv_cq_init_attr_mask`
    u32 {
        IBV_CQ_INIT_ATTR_MASK_FLAGS = 1 << 0,
        IBV_CQ_INIT_ATTR_MASK_PD = 1 << 1,
    }

    /// `enum ibv_create_cq_attr_flags`
    u32 {
        IBV_CREATE_CQ_ATTR_SINGLE_THREADED = 1 << 0,
        IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN = 1 << 1,
    }

    /// `enum ibv_cq_attr_mask`
    u32 {
        IBV_CQ_ATTR_MODERATE = 1 << 0,
    }
}
