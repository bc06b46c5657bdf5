//! ConnectX-3's direct verbs. The real ones take any device for theirs, and would write to ours.

unsupported! {
    null: mlx4dv_create_qp;
    errno: mlx4dv_init_obj, mlx4dv_query_device, mlx4dv_set_context_attr;
}
