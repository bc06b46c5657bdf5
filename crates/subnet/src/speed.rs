//! Link widths and speeds, as dumps, PortInfo and path records spell them.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use softib_wire::smp::PortInfo;

/// The signalling speed of one lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Speed {
    Sdr,
    Ddr,
    Qdr,
    Fdr10,
    Fdr,
    Edr,
    Hdr,
    Ndr,
}

/// Each with its name, the bit of its basic and of its extended speed, and a lane's tenths of Gbit/s.
const SPEEDS: [(Speed, &str, u8, u8, u32); 8] = [
    (Speed::Sdr, "SDR", 1, 0, 25),
    (Speed::Ddr, "DDR", 2, 0, 50),
    (Speed::Qdr, "QDR", 4, 0, 100),
    (Speed::Fdr10, "FDR10", 4, 0, 100),
    (Speed::Fdr, "FDR", 4, 1, 140),
    (Speed::Edr, "EDR", 4, 2, 250),
    (Speed::Hdr, "HDR", 4, 4, 500),
    (Speed::Ndr, "NDR", 4, 8, 1000),
];
/// Lanes, and their bit.
const WIDTHS: [(u8, u8); 5] = [(1, 1), (2, 16), (4, 2), (8, 4), (12, 8)];
/// A path record's codes, from 2 on, in tenths of Gbit/s.
const PATH_RATES: [u32; 23] = [
    25, 100, 300, 50, 200, 400, 600, 800, 1200, 140, 560, 1120, 1680, 250, 1000, 2000, 3000, 280,
    500, 4000, 6000, 8000, 12000,
];

/// A link's width and speed, such as 4x EDR.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rate {
    pub lanes: u8,
    pub speed: Speed,
}

impl Default for Rate {
    fn default() -> Self {
        Self { lanes: 4, speed: Speed::Edr }
    }
}

impl Speed {
    pub fn name(self) -> &'static str {
        SPEEDS[self as usize].1
    }

    /// Of a mask such as PortInfo's LinkSpeedEnabled.
    pub(crate) fn fastest_basic_in(mask: u8) -> Option<Self> {
        [Self::Sdr, Self::Ddr, Self::Qdr].get(mask.checked_ilog2()? as usize).copied()
    }

    /// Of a mask such as PortInfo's LinkSpeedExtEnabled.
    pub(crate) fn fastest_extended_in(mask: u8) -> Option<Self> {
        [Self::Fdr, Self::Edr, Self::Hdr, Self::Ndr].get(mask.checked_ilog2()? as usize).copied()
    }

    /// Its bit in `ibv_port_attr`.
    pub fn verbs_bit(self) -> u8 {
        1 << self as u8
    }
}

impl Rate {
    /// The most lanes in a mask such as PortInfo's LinkWidthEnabled.
    pub(crate) fn widest_in(mask: u8) -> Option<u8> {
        WIDTHS.iter().rfind(|(_, bit)| mask < 32 && mask & bit != 0).map(|(lanes, _)| *lanes)
    }

    pub fn width_bit(self) -> u8 {
        WIDTHS.iter().find(|(lanes, _)| *lanes == self.lanes).map_or(1, |(_, bit)| *bit)
    }

    pub fn tenths_of_gbits(self) -> u32 {
        SPEEDS[self.speed as usize].4 * u32::from(self.lanes)
    }

    /// The rate as sysfs spells it.
    pub fn in_words(self) -> String {
        let gbits = f64::from(self.tenths_of_gbits()) / 10.0;
        format!("{gbits} Gb/sec ({}X {})", self.lanes, self.speed.name())
    }

    pub(crate) fn path_code(self) -> u8 {
        let fitting = (2..).zip(PATH_RATES).filter(|(_, rate)| *rate <= self.tenths_of_gbits());
        fitting.max_by_key(|(_, rate)| *rate).map_or(2, |(code, _)| code)
    }

    pub(crate) fn tenths_of_code(code: u8) -> u32 {
        PATH_RATES.get(usize::from(code).wrapping_sub(2)).copied().unwrap_or(0)
    }

    /// Makes this the best that a port can do.
    pub(crate) fn support(self, info: &mut PortInfo) {
        let (_, _, basic, extended, _) = SPEEDS[self.speed as usize];
        let up_to = |bit: u8| (bit * 2).saturating_sub(1);
        info.width_supported = 1 | self.width_bit() | if self.lanes > 4 { 2 } else { 0 };
        info.speed_supported = up_to(basic);
        info.extended_supported = up_to(extended);
        info.width_enabled = info.width_supported;
        info.speed_enabled = info.speed_supported;
        info.extended_enabled = info.extended_supported;
        self.activate(info);
    }

    pub(crate) fn activate(self, info: &mut PortInfo) {
        let (_, _, basic, extended, _) = SPEEDS[self.speed as usize];
        info.width_active = self.width_bit();
        info.speed_active = basic;
        info.extended_active = extended;
    }

    /// The best, up to a cable's own, that both its ports have enabled.
    pub(crate) fn negotiate(self, [one, other]: [&PortInfo; 2]) -> Option<Self> {
        let (lanes, _) =
            *WIDTHS.iter().rfind(|(_, bit)| one.width_enabled & other.width_enabled & bit != 0)?;
        let (speed, ..) = *SPEEDS.iter().rfind(|(speed, _, basic, extended, _)| {
            let is_enabled = match extended {
                0 => one.speed_enabled & other.speed_enabled & basic != 0,
                _ => one.extended_enabled & other.extended_enabled & extended != 0,
            };
            is_enabled
                && *speed <= self.speed
                && (*speed != Speed::Fdr10 || self.speed == Speed::Fdr10)
        })?;
        Some(Self { lanes, speed })
    }
}

impl FromStr for Rate {
    type Err = String;

    /// A speed that the tool which wrote it did not know gets the usual one. XDR, which the tools
    /// that read it may not know, gets NDR.
    fn from_str(text: &str) -> Result<Self, String> {
        let upper = text.to_uppercase();
        let (lanes, name) = upper.split_once('X').unwrap_or_default();
        let lanes =
            lanes.parse().ok().filter(|lanes| WIDTHS.iter().any(|(known, _)| known == lanes));
        let speed = match name {
            "" | "???" => Some(Self::default().speed),
            "XDR" => Some(Speed::Ndr),
            _ => SPEEDS.iter().find(|(_, known, ..)| *known == name).map(|(speed, ..)| *speed),
        };
        let rate = lanes.zip(speed).map(|(lanes, speed)| Self { lanes, speed });
        rate.ok_or_else(|| format!("{text:?} is not a link's width and speed, such as 4xEDR"))
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}x{}", self.lanes, self.speed.name())
    }
}
