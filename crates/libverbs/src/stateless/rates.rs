//! Conversions between `enum ibv_rate`, Mbit/s and multiples of 2.5 Gbit/s.

use libc::c_int;
use softib_abi::*;

/// Each rate, its signalling speed in Mbit/s, and its multiple if rdma-core gives it one.
const RATES: &[(u32, c_int, Option<c_int>)] = &[
    (IBV_RATE_2_5_GBPS, 2_500, Some(1)),
    (IBV_RATE_5_GBPS, 5_000, Some(2)),
    (IBV_RATE_10_GBPS, 10_000, Some(4)),
    (IBV_RATE_14_GBPS, 14_062, None),
    (IBV_RATE_20_GBPS, 20_000, Some(8)),
    (IBV_RATE_25_GBPS, 25_781, None),
    (IBV_RATE_28_GBPS, 28_125, Some(11)),
    (IBV_RATE_30_GBPS, 30_000, Some(12)),
    (IBV_RATE_40_GBPS, 40_000, Some(16)),
    (IBV_RATE_50_GBPS, 53_125, Some(20)),
    (IBV_RATE_56_GBPS, 56_250, None),
    (IBV_RATE_60_GBPS, 60_000, Some(24)),
    (IBV_RATE_80_GBPS, 80_000, Some(32)),
    (IBV_RATE_100_GBPS, 103_125, None),
    (IBV_RATE_112_GBPS, 112_500, None),
    (IBV_RATE_120_GBPS, 120_000, Some(48)),
    (IBV_RATE_168_GBPS, 168_750, None),
    (IBV_RATE_200_GBPS, 206_250, None),
    (IBV_RATE_300_GBPS, 309_375, None),
    (IBV_RATE_400_GBPS, 425_000, Some(160)),
    (IBV_RATE_600_GBPS, 637_500, Some(240)),
    (IBV_RATE_800_GBPS, 850_000, Some(320)),
    (IBV_RATE_1200_GBPS, 1_275_000, Some(480)),
];

/// A rate's code as Mb/s.
#[unsafe(no_mangle)]
pub extern "C" fn ibv_rate_to_mbps(rate: u32) -> c_int {
    RATES.iter().find(|(known, ..)| *known == rate).map_or(-1, |&(_, mbps, _)| mbps)
}

/// A rate's code as a multiple of 2.5 Gb/s.
#[unsafe(no_mangle)]
pub extern "C" fn ibv_rate_to_mult(rate: u32) -> c_int {
    RATES.iter().find(|(known, ..)| *known == rate).and_then(|&(.., mult)| mult).unwrap_or(-1)
}

/// The code of a rate in Mb/s.
#[unsafe(no_mangle)]
pub extern "C" fn mbps_to_ibv_rate(mbps: c_int) -> u32 {
    RATES.iter().find(|(_, known, _)| *known == mbps).map_or(IBV_RATE_MAX, |&(rate, ..)| rate)
}

/// The code of a multiple of 2.5 Gb/s.
#[unsafe(no_mangle)]
pub extern "C" fn mult_to_ibv_rate(mult: c_int) -> u32 {
    RATES.iter().find(|(.., known)| *known == Some(mult)).map_or(IBV_RATE_MAX, |&(rate, ..)| rate)
}
