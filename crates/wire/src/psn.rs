use std::fmt;

use serde::{Deserialize, Serialize};

/// A packet sequence number: 24 bits, wrapping.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "u32")]
pub struct Psn(u32);

impl From<u32> for Psn {
    fn from(value: u32) -> Self {
        Self::new(value)
    }
}

impl Psn {
    /// Drops the upper eight bits, as adapters do.
    #[inline]
    pub const fn new(value: u32) -> Self {
        Self(value & 0xff_ffff)
    }

    #[inline]
    pub const fn value(self) -> u32 {
        self.0
    }

    #[inline]
    #[must_use]
    pub const fn advance(self, packets: u32) -> Self {
        Self::new(self.0.wrapping_add(packets))
    }

    #[must_use]
    pub const fn previous(self) -> Self {
        self.advance(u32::MAX)
    }

    /// How many packets it takes to get here from `earlier`.
    #[inline]
    pub const fn since(self, earlier: Self) -> u32 {
        Self::new(self.0.wrapping_sub(earlier.0)).0
    }

    /// Half of all numbers are before any one.
    pub const fn is_before(self, other: Self) -> bool {
        self.since(other) >= 1 << 23
    }
}

impl fmt::Display for Psn {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:#08x}", self.0)
    }
}

#[cfg(test)]
mod tests {
    use serde::de::value::{Error, U32Deserializer};

    use super::*;

    #[test]
    fn one_from_another_process_has_24_bits_too() {
        assert_eq!(Psn::deserialize(U32Deserializer::<Error>::new(0x100_0007)), Ok(Psn::new(7)));
    }
}
