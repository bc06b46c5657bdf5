//! The connection manager, from `rdma_cma.h` and `ib.h`.

use libc::{c_char, c_int, c_void, sockaddr, sockaddr_storage, socklen_t};

use crate::{
    ibv_ah_attr, ibv_comp_channel, ibv_context, ibv_cq, ibv_gid, ibv_pd, ibv_qp, ibv_sa_path_rec,
    ibv_srq,
};

c_types! {
    /// Where the events of ids arrive.
    struct rdma_event_channel {
        fd: c_int,
    }

    /// The two ports of an id. The P_Key is big-endian.
    struct rdma_ib_addr {
        sgid: ibv_gid,
        dgid: ibv_gid,
        pkey: u16,
    }

    /// What the link layer calls the two ends.
    struct rdma_addr_link in rdma_addr.addr {
        ibaddr: rdma_ib_addr,
    }

    /// The two ends of an id.
    struct rdma_addr {
        src_storage: sockaddr_storage,
        dst_storage: sockaddr_storage,
        addr: rdma_addr_link,
    }

    /// The two ends, and the paths between them.
    struct rdma_route {
        addr: rdma_addr,
        path_rec: *mut ibv_sa_path_rec,
        num_paths: c_int,
    }

    /// What a socket is to TCP.
    struct rdma_cm_id {
        verbs: *mut ibv_context,
        channel: *mut rdma_event_channel,
        context: *mut c_void,
        qp: *mut ibv_qp,
        route: rdma_route,
        ps: u32,
        port_num: u8,
        event: *mut rdma_cm_event,
        send_cq_channel: *mut ibv_comp_channel,
        send_cq: *mut ibv_cq,
        recv_cq_channel: *mut ibv_comp_channel,
        recv_cq: *mut ibv_cq,
        srq: *mut ibv_srq,
        pd: *mut ibv_pd,
        qp_type: u32,
    }

    /// What one side offers for a connection.
    struct rdma_conn_param {
        private_data: *const c_void,
        private_data_len: u8,
        responder_resources: u8,
        initiator_depth: u8,
        flow_control: u8,
        retry_count: u8,
        rnr_retry_count: u8,
        srq: u8,
        qp_num: u32,
    }

    /// How to send datagrams to a service or a group.
    struct rdma_ud_param {
        private_data: *const c_void,
        private_data_len: u8,
        ah_attr: ibv_ah_attr,
        qp_num: u32,
        qkey: u32,
    }

    /// The details of an event.
    union rdma_cm_event_param in rdma_cm_event.param {
        conn: rdma_conn_param,
        ud: rdma_ud_param,
    }

    /// Something that happened to an id.
    struct rdma_cm_event {
        id: *mut rdma_cm_id,
        listen_id: *mut rdma_cm_id,
        event: u32,
        status: c_int,
        param: rdma_cm_event_param,
    }

    /// The hints and the result of `rdma_getaddrinfo`.
    struct rdma_addrinfo {
        ai_flags: u32,
        ai_family: c_int,
        ai_qp_type: u32,
        ai_port_space: u32,
        ai_src_len: socklen_t,
        ai_dst_len: socklen_t,
        ai_src_addr: *mut sockaddr,
        ai_dst_addr: *mut sockaddr,
        ai_src_canonname: *mut c_char,
        ai_dst_canonname: *mut c_char,
        ai_route_len: usize,
        ai_route: *mut c_void,
        ai_connect_len: usize,
        ai_connect: *mut c_void,
        ai_next: *mut rdma_addrinfo,
    }

    /// The argument of `rdma_join_multicast_ex`.
    struct rdma_cm_join_mc_attr_ex {
        comp_mask: u32,
        join_flags: u32,
        addr: *mut sockaddr,
    }

    /// A GID and a service id as a socket address. All but the family and the scope are big-endian.
    struct sockaddr_ib {
        sib_family: u16,
        sib_pkey: u16,
        sib_flowinfo: u32,
        sib_addr: ibv_gid,
        sib_sid: u64,
        sib_sid_mask: u64,
        sib_scope_id: u64,
    }

    /// A path as the subnet administrator sends it, and so big-endian.
    struct ibv_path_record {
        service_id: u64,
        dgid: ibv_gid,
        sgid: ibv_gid,
        dlid: u16,
        slid: u16,
        flowlabel_hoplimit: u32,
        tclass: u8,
        reversible_numpath: u8,
        pkey: u16,
        qosclass_sl: u16,
        mtu: u8,
        rate: u8,
        packetlifetime: u8,
        preference: u8,
        reserved: [u8; 6],
    }

    /// A path, and what it is for.
    struct ibv_path_data {
        flags: u32,
        reserved: u32,
        path: ibv_path_record,
    }
}

c_constants! {
    /// `enum rdma_cm_event_type`
    u32 {
        RDMA_CM_EVENT_ADDR_RESOLVED = 0,
        RDMA_CM_EVENT_ADDR_ERROR = 1,
        RDMA_CM_EVENT_ROUTE_RESOLVED = 2,
        RDMA_CM_EVENT_ROUTE_ERROR = 3,
        RDMA_CM_EVENT_CONNECT_REQUEST = 4,
        RDMA_CM_EVENT_CONNECT_RESPONSE = 5,
        RDMA_CM_EVENT_CONNECT_ERROR = 6,
        RDMA_CM_EVENT_UNREACHABLE = 7,
        RDMA_CM_EVENT_REJECTED = 8,
        RDMA_CM_EVENT_ESTABLISHED = 9,
        RDMA_CM_EVENT_DISCONNECTED = 10,
        RDMA_CM_EVENT_DEVICE_REMOVAL = 11,
        RDMA_CM_EVENT_MULTICAST_JOIN = 12,
        RDMA_CM_EVENT_MULTICAST_ERROR = 13,
        RDMA_CM_EVENT_ADDR_CHANGE = 14,
        RDMA_CM_EVENT_TIMEWAIT_EXIT = 15,
    }

    /// `enum rdma_port_space`
    u32 {
        RDMA_PS_IPOIB = 0x0002,
        RDMA_PS_TCP = 0x0106,
        RDMA_PS_UDP = 0x0111,
        RDMA_PS_IB = 0x013f,
    }

    /// A depth that stands for the most that is possible.
    u8 {
        RDMA_MAX_RESP_RES = 0xff,
        RDMA_MAX_INIT_DEPTH = 0xff,
    }

    /// `rdma_addrinfo.ai_flags`
    u32 {
        RAI_PASSIVE = 1 << 0,
        RAI_NUMERICHOST = 1 << 1,
        RAI_NOROUTE = 1 << 2,
        RAI_FAMILY = 1 << 3,
    }

    /// `enum rdma_cm_join_mc_attr_mask` and `enum rdma_cm_mc_join_flags`
    u32 {
        RDMA_CM_JOIN_MC_ATTR_ADDRESS = 1 << 0,
        RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS = 1 << 1,
        RDMA_CM_JOIN_MC_ATTR_RESERVED = 1 << 2,
        RDMA_MC_JOIN_FLAG_FULLMEMBER = 0,
        RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER = 1,
    }

    /// The levels and names of `rdma_set_option`
    c_int {
        RDMA_OPTION_ID = 0,
        RDMA_OPTION_IB = 1,
        RDMA_OPTION_ID_TOS = 0,
        RDMA_OPTION_ID_REUSEADDR = 1,
        RDMA_OPTION_ID_AFONLY = 2,
        RDMA_OPTION_ID_ACK_TIMEOUT = 3,
        RDMA_OPTION_IB_PATH = 1,
    }

    /// `ibv_path_data.flags`
    u32 {
        IBV_PATH_FLAG_GMP = 1 << 0,
        IBV_PATH_FLAG_PRIMARY = 1 << 1,
        IBV_PATH_FLAG_BIDIRECTIONAL = 1 << 3 | 1 << 5,
    }

    /// The family of `sockaddr_ib`
    c_int {
        AF_IB = 27,
    }
}

impl rdma_cm_event {
    /// The errno of the failure that it tells of, or 0.
    pub fn errno(&self) -> c_int {
        match self.event {
            RDMA_CM_EVENT_REJECTED => libc::ECONNREFUSED,
            // A lookup's refusal has a status that is no errno.
            RDMA_CM_EVENT_UNREACHABLE if self.status > 0 => libc::ECONNREFUSED,
            RDMA_CM_EVENT_DEVICE_REMOVAL => libc::ENODEV,
            _ => self.status.saturating_abs(),
        }
    }
}
