//! Amazon's direct verbs. Programs link them, and call them to learn that this is another device.

unsupported! {
    null:
        efadv_cq_from_ibv_cq_ex, efadv_create_comp_cntr, efadv_create_cq, efadv_create_driver_qp,
        efadv_create_qp_ex, efadv_qp_from_ibv_qp_ex;
    errno:
        efadv_query_ah, efadv_query_cq, efadv_query_device, efadv_query_mr, efadv_query_qp_wqs;
    negative_errno:
        efadv_get_max_rq_depth, efadv_get_max_sq_depth;
}
