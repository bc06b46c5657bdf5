//! How RoCEv2's invariant CRC depends on IPv4's ID, which a UDP socket neither chooses nor sees.
//!
//! A CRC is linear: the ID adds its own polynomial, times x to the number of bits from there to
//! the end. Polynomials are reflected, so 1 is the highest bit.

const POLYNOMIAL: u32 = 0xedb8_8320;
const ONE: u32 = 1 << 31;
/// From the ID to the end of the UDP header, less the ICRC.
const WORDS_BESIDES_PACKET: usize = 5;
/// Enough for the longest packet.
const WORDS: usize = 1056;

const fn times_x(value: u32) -> u32 {
    value >> 1 ^ POLYNOMIAL & (value & 1).wrapping_neg()
}

const fn over_x(value: u32) -> u32 {
    if value & ONE == 0 { value << 1 } else { (value ^ POLYNOMIAL) << 1 | 1 }
}

/// For each number of words, x to that many bits, and its inverse.
static POWERS: [(u32, u32); WORDS] = {
    let mut powers = [(0, 0); WORDS];
    let mut now = (ONE, ONE);
    let mut bit = 0;
    while bit < WORDS * 32 {
        if bit % 32 == 0 {
            powers[bit / 32] = now;
        }
        now = (times_x(now.0), over_x(now.1));
        bit = bit + 1;
    }
    powers
};

fn multiply(first: u32, mut second: u32) -> u32 {
    (0..32).rev().fold(0, |product, bit| {
        let term = second & (first >> bit & 1).wrapping_neg();
        second = times_x(second);
        product ^ term
    })
}

fn powers(length: usize) -> Option<(u32, u32)> {
    if !length.is_multiple_of(4) {
        return None;
    }
    POWERS.get(length / 4 + WORDS_BESIDES_PACKET).copied()
}

/// Changes the ICRC at the end of `packet` from that for ID 0 to that for `id`, or back.
pub fn toggle_id(packet: &mut [u8], id: u16) {
    if let Some(((power, _), icrc)) = powers(packet.len()).zip(packet.last_chunk_mut()) {
        *icrc = (u32::from_le_bytes(*icrc) ^ multiply(id.swap_bytes().into(), power)).to_le_bytes();
    }
}

/// The change of ID that makes this `difference` to the ICRC of a packet of `length` bytes.
pub(crate) fn id_for(difference: u32, length: usize) -> Option<u16> {
    u16::try_from(multiply(difference, powers(length)?.1)).ok().map(u16::swap_bytes)
}
