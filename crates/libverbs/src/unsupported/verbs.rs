//! Verbs for shared contexts, dma-buf, vendor options and completion counters.

unsupported! {
    null:
        ibv_alloc_dmah, ibv_create_comp_cntr, ibv_import_device, ibv_import_dm,
        ibv_import_mr, ibv_import_pd, ibv_reg_dmabuf_mr;
    minus_one:
        ibv_dm_export_dmabuf_fd;
    errno:
        _ibv_query_comp_cntr_caps, ibv_dealloc_dmah, ibv_destroy_comp_cntr, ibv_inc_comp_cntr,
        ibv_inc_err_comp_cntr, ibv_qp_attach_comp_cntr, ibv_query_ece, ibv_query_port_speed,
        ibv_read_comp_cntr, ibv_read_err_comp_cntr, ibv_set_comp_cntr, ibv_set_ece,
        ibv_set_err_comp_cntr;
    nothing:
        ibv_unimport_dm, ibv_unimport_mr, ibv_unimport_pd;
}
