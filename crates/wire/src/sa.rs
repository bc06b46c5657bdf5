//! Subnet administration: queries, and the records that answer them.

use crate::smp::{NodeInfo, PortInfo, SmInfo, SwitchInfo};
use crate::{Gid, Padded};

pub const CLASS_VERSION: u8 = 2;
/// The selector that goes with an MTU, a rate or a lifetime in an answer.
pub const EXACTLY: u8 = 2;

pub mod attribute {
    pub const NODE: u16 = 0x11;
    pub const PORT: u16 = 0x12;
    pub const SWITCH: u16 = 0x14;
    pub const LINEAR_TABLE: u16 = 0x15;
    pub const SM: u16 = 0x18;
    pub const LINK: u16 = 0x20;
    pub const PKEY_TABLE: u16 = 0x33;
    pub const PATH: u16 = 0x35;
    pub const MEMBER: u16 = 0x38;
}

pub mod status {
    pub const NO_RESOURCES: u16 = 0x100;
    pub const INVALID_REQUEST: u16 = 0x200;
    pub const NO_RECORDS: u16 = 0x300;
    pub const TOO_MANY_RECORDS: u16 = 0x400;
    pub const INVALID_GID: u16 = 0x500;
    pub const INSUFFICIENT_COMPONENTS: u16 = 0x600;
}

layout! {
    /// From the start of the MAD. Records follow it.
    struct Header [56] {
        common: crate::mad::Header = [0],
        rmpp: crate::mad::RmppHeader = [24],
        /// A record's length, in eight-byte words.
        record_words: u16 = [44],
        /// A bit for each field of the record that a query means.
        components: u64 = [48],
    }

    struct NodeRecord [112] {
        lid: u16 = [0],
        info: NodeInfo = [4],
        description: Padded<64> = [44],
    }

    struct PortRecord [72] {
        lid: u16 = [0],
        port: u8 = [2],
        info: PortInfo = [4],
    }

    struct SwitchRecord [24] {
        lid: u16 = [0],
        info: SwitchInfo = [4],
    }

    /// A block of a forwarding table, or of a port's P_Keys.
    struct TableRecord [72] {
        lid: u16 = [0],
        block: u16 = [2],
        port: u8 = [4],
        entries: Padded<64> = [8],
    }

    struct SmRecord [32] {
        lid: u16 = [0],
        info: SmInfo = [4],
    }

    struct LinkRecord [8] {
        from_lid: u16 = [0],
        from_port: u8 = [2],
        to_port: u8 = [3],
        to_lid: u16 = [4],
    }

    struct PathRecord [64] {
        service_id: u64 = [0],
        destination_gid: Gid = [8],
        source_gid: Gid = [24],
        destination_lid: u16 = [40],
        source_lid: u16 = [42],
        flow_label: u32 = [44, 4, 20],
        traffic_class: u8 = [48],
        reversible: bool = [49, 0, 1],
        pkey: u16 = [50],
        sl: u8 = [53, 4, 4],
        mtu_selector: u8 = [54, 0, 2],
        mtu: u8 = [54, 2, 6],
        rate_selector: u8 = [55, 0, 2],
        rate: u8 = [55, 2, 6],
        lifetime_selector: u8 = [56, 0, 2],
        lifetime: u8 = [56, 2, 6],
    }

    struct MemberRecord [56] {
        group: Gid = [0],
        port_gid: Gid = [16],
        qkey: u32 = [32],
        lid: u16 = [36],
        mtu_selector: u8 = [38, 0, 2],
        mtu: u8 = [38, 2, 6],
        traffic_class: u8 = [39],
        pkey: u16 = [40],
        rate_selector: u8 = [42, 0, 2],
        rate: u8 = [42, 2, 6],
        lifetime_selector: u8 = [43, 0, 2],
        lifetime: u8 = [43, 2, 6],
        sl: u8 = [44, 0, 4],
        flow_label: u32 = [44, 4, 20],
        hop_limit: u8 = [47],
        scope: u8 = [48, 0, 4],
        join_state: u8 = [48, 4, 4],
    }
}
