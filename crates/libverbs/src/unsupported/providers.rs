//! What rdma-core's providers import from libibverbs, so that any vendor's library loads.
//!
//! A provider registers its driver when it is loaded, and uses the rest only on a device that it
//! has been given. None is ever given one. The version of these symbols changes with the release,
//! so they are exported without any.

use std::sync::atomic::AtomicBool;

/// Forgets the driver. The build script also exports this as each `verbs_register_driver_N`.
#[unsafe(no_mangle)]
pub extern "C" fn verbs_register_driver() {}

/// A variable of libibverbs that other vendors' libraries link to.
#[unsafe(no_mangle)]
pub static verbs_allow_disassociate_destroy: AtomicBool = AtomicBool::new(false);

unsupported! {
    null:
        _verbs_init_and_alloc_context, ibv_dmabuf_heap_alloc, ibv_dmabuf_heap_cc_shared_init,
        verbs_open_device;
    minus_one:
        ibv_read_ibdev_sysfs_file;
    zero:
        __ioctl_final_num_attrs;
    errno:
        execute_ioctl, ibv_cmd_advise_mr, ibv_cmd_alloc_dm, ibv_cmd_alloc_dmah, ibv_cmd_alloc_mw,
        ibv_cmd_alloc_pd, ibv_cmd_attach_mcast, ibv_cmd_close_xrcd, ibv_cmd_create_ah,
        ibv_cmd_create_comp_cntr, ibv_cmd_create_counters, ibv_cmd_create_cq, ibv_cmd_create_cq_ex,
        ibv_cmd_create_cq_ex2, ibv_cmd_create_flow, ibv_cmd_create_flow_action_esp,
        ibv_cmd_create_qp, ibv_cmd_create_qp_ex, ibv_cmd_create_qp_ex2,
        ibv_cmd_create_rwq_ind_table, ibv_cmd_create_srq, ibv_cmd_create_srq_ex, ibv_cmd_create_wq,
        ibv_cmd_dealloc_mw, ibv_cmd_dealloc_pd, ibv_cmd_dereg_mr, ibv_cmd_destroy_ah,
        ibv_cmd_destroy_comp_cntr, ibv_cmd_destroy_counters, ibv_cmd_destroy_cq,
        ibv_cmd_destroy_flow, ibv_cmd_destroy_flow_action, ibv_cmd_destroy_qp,
        ibv_cmd_destroy_rwq_ind_table, ibv_cmd_destroy_srq, ibv_cmd_destroy_wq,
        ibv_cmd_detach_mcast, ibv_cmd_export_dmabuf_fd, ibv_cmd_free_dm, ibv_cmd_free_dmah,
        ibv_cmd_get_context, ibv_cmd_inc_comp_cntr, ibv_cmd_inc_err_comp_cntr, ibv_cmd_modify_cq,
        ibv_cmd_modify_flow_action_esp, ibv_cmd_modify_qp, ibv_cmd_modify_qp_ex,
        ibv_cmd_modify_srq, ibv_cmd_modify_wq, ibv_cmd_open_qp, ibv_cmd_open_xrcd, ibv_cmd_poll_cq,
        ibv_cmd_post_recv, ibv_cmd_post_send, ibv_cmd_post_srq_recv, ibv_cmd_qp_attach_comp_cntr,
        ibv_cmd_query_comp_cntr_caps, ibv_cmd_query_context, ibv_cmd_query_device,
        ibv_cmd_query_device_any, ibv_cmd_query_device_ex, ibv_cmd_query_mr, ibv_cmd_query_port,
        ibv_cmd_query_port_speed, ibv_cmd_query_qp, ibv_cmd_query_srq, ibv_cmd_read_comp_cntr,
        ibv_cmd_read_counters, ibv_cmd_read_err_comp_cntr, ibv_cmd_reg_dm_mr,
        ibv_cmd_reg_dmabuf_mr, ibv_cmd_reg_mr, ibv_cmd_reg_mr_ex, ibv_cmd_req_notify_cq,
        ibv_cmd_rereg_mr, ibv_cmd_resize_cq, ibv_cmd_set_comp_cntr, ibv_cmd_set_err_comp_cntr;
    nothing:
        __verbs_log, ibv_dmabuf_heap_destroy, ibv_dmabuf_heap_free, ibv_register_driver,
        verbs_init_cq, verbs_set_ops, verbs_uninit_context;
}
