//! Ports and agents for management datagrams.

unsupported! {
    null:
        umad_get_ca_device_list;
    minus_one:
        umad_get_cas_names, umad_get_smi_gsi_pairs;
    errno:
        umad_get_smi_gsi_pair_by_ca_name, umad_register2, umad_sort_ca_device_list;
    negative_errno:
        umad_close_port, umad_get_ca, umad_get_ca_portguids, umad_get_fd, umad_get_issm_path,
        umad_get_port, umad_open_port, umad_open_smi_port, umad_poll, umad_recv, umad_register,
        umad_register_oui, umad_release_ca, umad_release_port, umad_send, umad_unregister;
    nothing:
        umad_free_ca_device_list;
}
