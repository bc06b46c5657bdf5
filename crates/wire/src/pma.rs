//! Performance management. Data is counted in four-byte words.

pub const CLASS_VERSION: u8 = 1;
/// Where the attribute starts.
pub const DATA: usize = 64;
/// Selects the sum of a switch's ports.
pub const ALL_PORTS: u8 = 0xff;

pub mod capability {
    pub const ALL_PORTS: u16 = 1 << 8;
    /// The 64-bit counters, without those that tell unicast from multicast.
    pub const EXTENDED: u16 = 1 << 10;
}

layout! {
    /// Without the counters of errors that no software link has.
    struct PortCounters [44] {
        port: u8 = [1],
        /// In a Set, a bit for each counter that is to be cleared.
        select: u16 = [2],
        link_downed: u8 = [7],
        sent_words: u32 = [24],
        received_words: u32 = [28],
        sent_packets: u32 = [32],
        received_packets: u32 = [36],
    }

    struct ExtendedCounters [72] {
        port: u8 = [1],
        select: u16 = [2],
        sent_words: u64 = [8],
        received_words: u64 = [16],
        sent_packets: u64 = [24],
        received_packets: u64 = [32],
    }
}

impl PortCounters {
    pub const ATTRIBUTE: u16 = 0x12;
    pub const SELECT_LINK_DOWNED: u16 = 1 << 2;
    /// From this bit on they are in the order of the extended ones.
    pub const FIRST_TRAFFIC_BIT: u32 = 12;
}

impl ExtendedCounters {
    pub const ATTRIBUTE: u16 = 0x1d;
}
