//! Subnet management packets, and their attributes.

use crate::Padded;

pub const CLASS_VERSION: u8 = 1;
/// A locally administered OUI: no vendor has it, so no client takes a vendor's code path.
pub const VENDOR_ID: u32 = 0x02_51b0;
/// Where an SMP has its attribute.
pub const DATA: std::ops::Range<usize> = 64..128;
/// In a directed route, each hop's port out and port in. Both are indexed from 1.
pub const INITIAL_PATH: usize = 128;
pub const RETURN_PATH: usize = 192;
pub const MOST_HOPS: usize = 63;
pub const HOP_POINTER: usize = 6;

pub mod attribute {
    pub const NOTICE: u16 = 0x02;
    pub const NODE_DESCRIPTION: u16 = 0x10;
    pub const NODE_INFO: u16 = 0x11;
    pub const SWITCH_INFO: u16 = 0x12;
    pub const GUID_INFO: u16 = 0x14;
    pub const PORT_INFO: u16 = 0x15;
    pub const PKEY_TABLE: u16 = 0x16;
    pub const LINEAR_TABLE: u16 = 0x19;
    pub const MULTICAST_TABLE: u16 = 0x1b;
    pub const SM_INFO: u16 = 0x20;
    /// Mellanox's, which alone tells FDR10 from QDR.
    pub const VENDOR_PORT_INFO: u16 = 0xff90;
}

pub mod port_state {
    pub const DOWN: u8 = 1;
    pub const INIT: u8 = 2;
    pub const ARMED: u8 = 3;
    pub const ACTIVE: u8 = 4;

    pub fn name(state: u8) -> &'static str {
        ["NOP", "DOWN", "INIT", "ARMED", "ACTIVE"].get(usize::from(state)).unwrap_or(&"UNKNOWN")
    }
}

pub mod physical_state {
    pub const POLLING: u8 = 2;
    pub const DISABLED: u8 = 3;
    pub const LINK_UP: u8 = 5;

    pub fn name(state: u8) -> &'static str {
        match state {
            POLLING => "Polling",
            DISABLED => "Disabled",
            LINK_UP => "LinkUp",
            _ => "<unknown>",
        }
    }
}

pub mod capability {
    pub const IS_SM: u32 = 1 << 1;
    pub const TRAPS: u32 = 1 << 3;
    pub const SYSTEM_IMAGE_GUID: u32 = 1 << 11;
    pub const EXTENDED_SPEEDS: u32 = 1 << 14;
    pub const SECOND_MASK: u32 = 1 << 15;
    pub const CAPABILITY_NOTICE: u32 = 1 << 22;
    pub const CLIENT_REREGISTER: u32 = 1 << 25;
    pub const IP_BASED_GIDS: u32 = 1 << 26;
}

layout! {
    /// What a directed route adds to the common header.
    struct Route [36] {
        hop_count: u8 = [7],
        m_key: u64 = [24],
        /// Permissive, unless that end of the route goes by LID.
        source_lid: u16 = [32],
        destination_lid: u16 = [34],
    }

    struct NodeInfo [40] {
        base_version: u8 = [0],
        class_version: u8 = [1],
        kind: u8 = [2],
        ports: u8 = [3],
        system_guid: u64 = [4],
        node_guid: u64 = [12],
        port_guid: u64 = [20],
        partitions: u16 = [28],
        device_id: u16 = [30],
        revision: u32 = [32],
        /// The one that the SMP came in by.
        local_port: u8 = [36],
        vendor_id: u32 = [37, 0, 24],
    }

    struct PortInfo [64] {
        m_key: u64 = [0],
        subnet_prefix: u64 = [8],
        lid: u16 = [16],
        sm_lid: u16 = [18],
        capabilities: u32 = [20],
        m_key_lease: u16 = [26],
        local_port: u8 = [28],
        width_enabled: u8 = [29],
        width_supported: u8 = [30],
        width_active: u8 = [31],
        speed_supported: u8 = [32, 0, 4],
        state: u8 = [32, 4, 4],
        physical_state: u8 = [33, 0, 4],
        down_default: u8 = [33, 4, 4],
        m_key_protection: u8 = [34, 0, 2],
        lmc: u8 = [34, 5, 3],
        speed_active: u8 = [35, 0, 4],
        speed_enabled: u8 = [35, 4, 4],
        neighbour_mtu: u8 = [36, 0, 4],
        sm_sl: u8 = [36, 4, 4],
        vl_capability: u8 = [37, 0, 4],
        vl_high_limit: u8 = [38],
        mtu_capability: u8 = [41, 4, 4],
        stall_and_lifetime: u8 = [42],
        operational_vls: u8 = [43, 0, 4],
        m_key_violations: u16 = [44],
        guid_capability: u8 = [50],
        client_reregister: bool = [51, 0, 1],
        subnet_timeout: u8 = [51, 3, 5],
        response_time: u8 = [52, 3, 5],
        error_thresholds: u8 = [53],
        second_capabilities: u16 = [60],
        extended_active: u8 = [62, 0, 4],
        extended_supported: u8 = [62, 4, 4],
        extended_enabled: u8 = [63, 3, 5],
    }

    struct SwitchInfo [20] {
        linear_capacity: u16 = [0],
        multicast_capacity: u16 = [4],
        linear_top: u16 = [6],
        default_ports: Padded<3> = [8],
        lifetime: u8 = [11, 0, 5],
        port_state_changed: bool = [11, 5, 1],
        enhanced_port_0: bool = [16, 4, 1],
    }

    struct SmInfo [21] {
        guid: u64 = [0],
        activity: u32 = [16],
        priority: u8 = [20, 0, 4],
        state: u8 = [20, 4, 4],
    }

    /// With the details of traps 128 and 144.
    struct Notice [64] {
        is_generic: bool = [0, 0, 1],
        kind: u8 = [0, 1, 7],
        producer: u32 = [1, 0, 24],
        trap: u16 = [4],
        issuer_lid: u16 = [6],
        switch_lid: u16 = [10],
        changed_lid: u16 = [12],
        capabilities: u32 = [16],
    }
}

impl SmInfo {
    pub const MASTER: u8 = 3;
}

impl Notice {
    pub const URGENT: u8 = 1;
    pub const INFORMATIONAL: u8 = 4;
    pub const LINK_CHANGED: u16 = 128;
    pub const CAPABILITIES_CHANGED: u16 = 144;
}
