//! Work requests, as lists and through the `ibv_wr_*` builder.

use libc::{c_int, c_void};

use crate::{ibv_ah, ibv_mw, ibv_mw_bind_info, ibv_qp};

c_types! {
    /// A piece of registered memory.
    struct ibv_sge {
        addr: u64,
        length: u32,
        lkey: u32,
    }

    /// A piece of inline data.
    struct ibv_data_buf {
        addr: *mut c_void,
        length: usize,
    }

    /// A receive request.
    struct ibv_recv_wr {
        wr_id: u64,
        next: *mut ibv_recv_wr,
        sg_list: *mut ibv_sge,
        num_sge: c_int,
    }

    /// A send request.
    struct ibv_send_wr {
        wr_id: u64,
        next: *mut ibv_send_wr,
        sg_list: *mut ibv_sge,
        num_sge: c_int,
        opcode: u32,
        send_flags: u32,
        /// Big-endian. For the invalidating opcodes it is `invalidate_rkey`, in host order.
        imm_data: u32,
        wr: ibv_send_wr_target,
        qp_type: ibv_send_wr_qp_type,
        bind_mw: ibv_send_wr_bind_mw,
    }

    /// Where a request goes; its opcode and the QP's type select the member.
    union ibv_send_wr_target in ibv_send_wr.wr {
        rdma: ibv_send_wr_rdma,
        atomic: ibv_send_wr_atomic,
        ud: ibv_send_wr_ud,
    }

    /// The target of a WRITE or READ.
    struct ibv_send_wr_rdma in ibv_send_wr.wr.rdma {
        remote_addr: u64,
        rkey: u32,
    }

    /// The target and operands of an atomic.
    struct ibv_send_wr_atomic in ibv_send_wr.wr.atomic {
        remote_addr: u64,
        compare_add: u64,
        swap: u64,
        rkey: u32,
    }

    /// The destination of a datagram.
    struct ibv_send_wr_ud in ibv_send_wr.wr.ud {
        ah: *mut ibv_ah,
        remote_qpn: u32,
        remote_qkey: u32,
    }

    /// What only some transports need.
    union ibv_send_wr_qp_type in ibv_send_wr.qp_type {
        xrc: ibv_send_wr_xrc,
    }

    /// The queue that receives an XRC message.
    struct ibv_send_wr_xrc in ibv_send_wr.qp_type.xrc {
        remote_srqn: u32,
    }

    /// The binding of a type 2 window.
    struct ibv_send_wr_bind_mw in ibv_send_wr.bind_mw {
        mw: *mut ibv_mw,
        rkey: u32,
        bind_info: ibv_mw_bind_info,
    }

    /// A queue pair with the builder. The caller sets `wr_id` and `wr_flags` before each request.
    struct ibv_qp_ex {
        qp_base: ibv_qp,
        comp_mask: u64,
        wr_id: u64,
        wr_flags: u32,
        wr_atomic_cmp_swp: c_fn!((*mut ibv_qp_ex, u32, u64, u64, u64)),
        wr_atomic_fetch_add: c_fn!((*mut ibv_qp_ex, u32, u64, u64)),
        wr_bind_mw: c_fn!((*mut ibv_qp_ex, *mut ibv_mw, u32, *const ibv_mw_bind_info)),
        wr_local_inv: c_fn!((*mut ibv_qp_ex, u32)),
        wr_rdma_read: c_fn!((*mut ibv_qp_ex, u32, u64)),
        wr_rdma_write: c_fn!((*mut ibv_qp_ex, u32, u64)),
        wr_rdma_write_imm: c_fn!((*mut ibv_qp_ex, u32, u64, u32)),
        wr_send: c_fn!((*mut ibv_qp_ex)),
        wr_send_imm: c_fn!((*mut ibv_qp_ex, u32)),
        wr_send_inv: c_fn!((*mut ibv_qp_ex, u32)),
        wr_send_tso: c_fn!((*mut ibv_qp_ex, *mut c_void, u16, u16)),
        wr_set_ud_addr: c_fn!((*mut ibv_qp_ex, *mut ibv_ah, u32, u32)),
        wr_set_xrc_srqn: c_fn!((*mut ibv_qp_ex, u32)),
        wr_set_inline_data: c_fn!((*mut ibv_qp_ex, *mut c_void, usize)),
        wr_set_inline_data_list: c_fn!((*mut ibv_qp_ex, usize, *const ibv_data_buf)),
        wr_set_sge: c_fn!((*mut ibv_qp_ex, u32, u64, u32)),
        wr_set_sge_list: c_fn!((*mut ibv_qp_ex, usize, *const ibv_sge)),
        wr_start: c_fn!((*mut ibv_qp_ex)),
        wr_complete: c_fn!((*mut ibv_qp_ex) -> c_int),
        wr_abort: c_fn!((*mut ibv_qp_ex)),
        wr_atomic_write: c_fn!((*mut ibv_qp_ex, u32, u64, *const c_void)),
    }
}

c_constants! {
    /// `enum ibv_wr_opcode`
    u32 {
        IBV_WR_RDMA_WRITE = 0,
        IBV_WR_RDMA_WRITE_WITH_IMM = 1,
        IBV_WR_SEND = 2,
        IBV_WR_SEND_WITH_IMM = 3,
        IBV_WR_RDMA_READ = 4,
        IBV_WR_ATOMIC_CMP_AND_SWP = 5,
        IBV_WR_ATOMIC_FETCH_AND_ADD = 6,
        IBV_WR_LOCAL_INV = 7,
        IBV_WR_BIND_MW = 8,
        IBV_WR_SEND_WITH_INV = 9,
        IBV_WR_TSO = 10,
        IBV_WR_DRIVER1 = 11,
        IBV_WR_ATOMIC_WRITE = 15,
    }

    /// `enum ibv_send_flags`
    u32 {
        IBV_SEND_FENCE = 1 << 0,
        IBV_SEND_SIGNALED = 1 << 1,
        IBV_SEND_SOLICITED = 1 << 2,
        IBV_SEND_INLINE = 1 << 3,
        IBV_SEND_IP_CSUM = 1 << 4,
    }
}
