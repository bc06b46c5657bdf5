//! Path records and the header of a management datagram, from `sa.h` and `umad.h`.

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
}
