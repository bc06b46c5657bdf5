//! Path records and libibumad's structs, from `sa.h` and `umad.h`.

use core::ffi::{c_char, c_int, c_uint};

use crate::ibv_gid;

c_types! {
    /// A path between two ports. The LIDs, flow label and P_Key are big-endian.
    struct ibv_sa_path_rec {
        dgid: ibv_gid,
        sgid: ibv_gid,
        dlid: u16,
        slid: u16,
        raw_traffic: u32,
        flow_label: u32,
        hop_limit: u8,
        traffic_class: u8,
        reversible: u32,
        numb_path: u8,
        pkey: u16,
        sl: u8,
        mtu_selector: u8,
        mtu: u8,
        rate_selector: u8,
        rate: u8,
        packet_life_time_selector: u8,
        packet_life_time: u8,
        preference: u8,
    }

    /// The other end of a datagram. Wide integers but `pkey_index` are big-endian.
    struct ib_mad_addr {
        qpn: u32,
        qkey: u32,
        lid: u16,
        sl: u8,
        path_bits: u8,
        grh_present: u8,
        gid_index: u8,
        hop_limit: u8,
        traffic_class: u8,
        gid: [u8; 16],
        flow_label: u32,
        pkey_index: u16,
        reserved: [u8; 6],
    }

    /// What precedes the datagram in a program's buffer.
    struct ib_user_mad {
        agent_id: u32,
        status: u32,
        timeout_ms: u32,
        retries: u32,
        length: u32,
        addr: ib_mad_addr,
    }

    /// `capmask`, `gid_prefix` and `port_guid` are big-endian.
    struct umad_port {
        ca_name: [c_char; 20],
        portnum: c_int,
        base_lid: c_uint,
        lmc: c_uint,
        sm_lid: c_uint,
        sm_sl: c_uint,
        state: c_uint,
        phys_state: c_uint,
        rate: c_uint,
        capmask: u32,
        gid_prefix: u64,
        port_guid: u64,
        pkeys_size: c_uint,
        pkeys: *mut u16,
        link_layer: [c_char; 20],
    }

    /// The GUIDs are big-endian.
    struct umad_ca {
        ca_name: [c_char; 20],
        node_type: c_uint,
        numports: c_int,
        fw_ver: [c_char; 20],
        ca_type: [c_char; 40],
        hw_ver: [c_char; 20],
        node_guid: u64,
        system_guid: u64,
        ports: [*mut umad_port; 10],
    }

    struct umad_device_node {
        next: *mut umad_device_node,
        ca_name: *const c_char,
    }

    struct umad_reg_attr {
        mgmt_class: u8,
        mgmt_class_version: u8,
        flags: u32,
        method_mask: [u64; 2],
        oui: u32,
        rmpp_version: u8,
    }
}
