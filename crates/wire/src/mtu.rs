use serde::{Deserialize, Serialize};

/// The largest payload of one packet. The discriminants are InfiniBand's codes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Mtu {
    #[default]
    Bytes256 = 1,
    Bytes512,
    Bytes1024,
    Bytes2048,
    Bytes4096,
}

impl Mtu {
    pub const ALL: [Self; 5] =
        [Self::Bytes256, Self::Bytes512, Self::Bytes1024, Self::Bytes2048, Self::Bytes4096];

    pub fn from_code(code: u32) -> Option<Self> {
        Self::ALL.into_iter().find(|mtu| *mtu as u32 == code)
    }

    /// The largest whose RoCEv2 packets fit an interface, with the room for headers that Linux leaves.
    pub fn within(interface: u32) -> Self {
        Self::ALL.into_iter().rfind(|mtu| mtu.bytes() + 96 <= interface).unwrap_or_default()
    }

    #[inline]
    pub const fn bytes(self) -> u32 {
        128 << self as u32
    }

    /// How many packets a message takes. An empty one still takes one.
    #[inline]
    pub const fn packets(self, length: u32) -> u32 {
        (length.saturating_sub(1) >> (7 + self as u32)) + 1
    }
}
